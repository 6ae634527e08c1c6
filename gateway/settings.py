"""Settings of the process, from `GATEWAY_*` variables. What concerns traffic is in the policy."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field, FilePath, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gateway.units import parse_duration

KB = 1024
MB = 1024 * KB

Seconds = Annotated[float, BeforeValidator(parse_duration)]
Wait = Annotated[float, BeforeValidator(lambda v: 0 if v in (0, "0", "0s") else parse_duration(v))]
Size = Annotated[ByteSize, Field(gt=0)]


def _split_origins(value: object) -> object:
    if isinstance(value, str):
        return [origin.rstrip("/") for origin in value.replace(",", " ").split()]
    return value


def _user_data_dir() -> Path:
    base = os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser()
    return Path(base, "latency-gateway")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="GATEWAY_", env_ignore_empty=True, validate_default=False
    )

    policy: Path | None = None
    upstream: SecretStr | None = None
    upstream_key: SecretStr | None = None
    data_dir: Path = Field(default_factory=_user_data_dir)
    redis_url: SecretStr | None = None
    redis_prefix: str = Field("gateway", pattern=r"^[\w.:-]{1,64}$")
    redis_timeout: Seconds = 0.25
    offline: bool = False

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=256)
    allow_open: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    # Names this gateway in `Via`, so that it knows its own requests. Workers share it.
    instance: str = Field(default_factory=lambda: os.urandom(6).hex(), pattern=r"^[\w.-]+$")

    proxy: SecretStr | None = None
    ca_bundle: FilePath | None = None
    cors_origins: Annotated[list[str], NoDecode, BeforeValidator(_split_origins)] = []

    hold_headers: Seconds = 10.0
    request_timeout: Seconds = 60.0
    drain_delay: Wait = 0.0
    grace_period: Wait = 30.0
    retention: Seconds = 30 * 86400.0
    max_records: int | None = Field(None, ge=1)
    max_pending_records: int = Field(50_000, ge=1)  # about 40 MB

    log_format: Literal["text", "json"] = "text"

    cache_size: Size = ByteSize(64 * MB)
    max_jobs: int = Field(1000, ge=1)
    max_job_storage: Size = ByteSize(512 * MB)
    job_concurrency: int = Field(8, ge=1, le=512)
    job_ttl: Seconds = 86400.0

    max_request_size: Size = ByteSize(32 * MB)
    max_upload_size: Size = ByteSize(513 * MB)  # OpenAI's largest file, and the form around it
    max_bodies_size: Size = ByteSize(256 * MB)
    max_sockets: int = Field(20_000, ge=1)
    max_socket_history: Size = ByteSize(256 * MB)
    max_json_values: int = Field(500_000, ge=1)
    max_messages: int = Field(20_000, ge=1)
    max_event_size: Size = ByteSize(16 * MB)
    max_reply_size: Size = ByteSize(128 * MB)
    max_policy_size: Size = ByteSize(2 * MB)
    max_policy_nodes: int = Field(200_000, ge=1)
    # The ceiling keeps code that walks a request well inside Python's recursion limit.
    max_json_depth: int = Field(128, ge=4, le=256)

    @property
    def records_kept(self) -> int:
        """The most records to keep. Redis holds them in memory, so its default is lower."""
        return self.max_records or (200_000 if self.redis_url else 10_000_000)

    def for_demo(self) -> "Settings":
        """Settings that keep simulated records apart from real ones, unless a folder was chosen."""
        folder = self.data_dir if "data_dir" in self.model_fields_set else self.data_dir / "demo"
        alone = {"redis_url": None, "workers": 1, "tls_cert": None}
        return self.model_copy(update={"data_dir": folder, **alone})
