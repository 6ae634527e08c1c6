"""What is kept of one request. It holds no prompt or answer text."""

import os
from typing import Literal

import msgspec

RECORD_VERSION = 1

Outcome = Literal["ok", "error", "blocked", "abandoned"]


class Record(msgspec.Struct, omit_defaults=True):
    """A field that is absent from the JSON is unknown. New versions only add fields."""

    version: int
    id: str
    at: float  # arrival, in Unix seconds
    route: str
    policy: str
    team: str | None = None
    rule: str | None = None
    asked_model: str | None = None
    model: str | None = None
    backend: str | None = None
    replica: str | None = None
    streamed: bool = False  # whether the client asked for a stream

    status: int | None = None
    outcome: Outcome | None = None
    error: str | None = None  # a code, never a message: those can quote the prompt
    finish_reason: str | None = None
    limit_ignored: bool = False

    levers: dict[str, str] = {}
    observed: dict[str, str] = {}  # what the levers would have done, in observe mode
    reasons: dict[str, str] = {}

    stages_ms: dict[str, float] = {}
    starts_ms: dict[str, float] = {}  # since arrival; stages can overlap
    estimated: list[str] = []
    backend_ms: dict[str, float] = {}  # by the backend's own clock
    gateway_ms: float | None = None
    ttft_ms: float | None = None
    total_ms: float | None = None

    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    decode_tps: float | None = None


def new_record(now: float, route: str, policy_hash: str) -> Record:
    # Ids sort by time, so that the store's index only ever grows at its end.
    request_id = f"req_{int(now * 1000):011x}{os.urandom(8).hex()}"
    return Record(RECORD_VERSION, request_id, now, route, policy_hash)


encode_record = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode
