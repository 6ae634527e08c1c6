"""URLs as people type them, and as they may be shown."""

import base64
import ipaddress
from dataclasses import dataclass, field, replace
from typing import Annotated
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

_ENDPOINTS = ("/chat/completions", "/completions", "/responses", "/messages", "/models")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, slots=True)
class Address:
    """A URL. Its text form leaves out the query and the password, which may be secrets."""

    origin: str
    host: str
    path: str
    query: str = field(default="", repr=False)
    basic_auth: str = field(default="", repr=False)

    def __str__(self) -> str:
        return self.origin + self.path

    def url(self, path: str = "", query: str = "") -> str:
        url = self.origin + self.path + path
        queries = f"{self.query}&{query}" if self.query and query else self.query or query
        return f"{url}?{queries}" if queries else url

    def secrets(self) -> list[str]:
        token = self.basic_auth.removeprefix("Basic ")
        password = base64.b64decode(token).decode().partition(":")[2]
        fields = parse_qsl(self.query)
        return [token, password, *(value for name, value in fields if name != "api-version")]

    def root(self) -> "Address":
        """The server's own routes, which stand beside /v1."""
        return replace(self, path=self.path.removesuffix("/v1"))

    def as_api_base(self, base_path: str, *, always_versioned: bool) -> "Address":
        """Complete a base URL that lacks `/v1`, and shorten one that names an endpoint."""
        path = self.path.rstrip("/")
        endpoint = next((end for end in _ENDPOINTS if path.endswith(end)), "")
        if endpoint:
            path = path.removesuffix(endpoint)
        elif f"{base_path}/".startswith(f"{path}/"):
            path = base_path
        elif always_versioned and not path.endswith(base_path):
            path += base_path
        return replace(self, path=path)


def parse_address(value: object) -> Address:
    example = "should be a URL such as https://host/v1 or http://127.0.0.1:8080"
    text = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(text)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:  # its message can quote a password
        raise ValueError(example) from None
    if parts.scheme not in ("http", "https") or not host or len(text.split()) != 1:
        raise ValueError(example)
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    login = unquote(f"{parts.username}:{parts.password or ''}") if parts.username else ""
    return Address(
        f"{parts.scheme}://{authority}",
        host,
        quote(parts.path, safe="/%:@!$&'()*+,;="),
        quote(parts.query, safe="/%:@!$&'()*+,;=?"),
        f"Basic {base64.b64encode(login.encode()).decode()}" if login else "",
    )


Url = Annotated[
    Address,
    PlainValidator(parse_address),
    PlainSerializer(lambda address: str(address).rstrip("/")),
    WithJsonSchema({"type": "string", "examples": ["http://127.0.0.1:8080/v1"]}),
]
