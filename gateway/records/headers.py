"""A record as the client sees it: response headers, and a stream's closing comment."""

import re
from functools import lru_cache
from typing import Final
from urllib.parse import quote

import msgspec

from gateway.policy.catalog import CATALOG
from gateway.records.record import Record, encode_record

Headers = list[tuple[bytes, bytes]]
_Tags = tuple[tuple[str, str], ...]

TIMING_COMMENT: Final = b": gateway-timing "

_encode: Final = msgspec.json.Encoder().encode
_LEVER_ORDER: Final = {
    row.tag: row.header_place for row in CATALOG.values() if row.header_place is not None
}


def timing_headers(record: Record) -> Headers:
    names = (record.team, record.rule, record.model, record.policy, tuple(record.levers.items()))
    headers = [
        (b"server-timing", server_timing(record)),
        (b"x-gateway-request-id", record.id.encode()),
        *_naming_headers(*names),
    ]
    if record.observed:
        headers.append((b"x-gateway-observed", _lever_tags(tuple(record.observed.items()))))
    return headers


def server_timing(record: Record) -> bytes:
    entries = record.stages_ms.copy()
    totals = (("gateway", record.gateway_ms), ("ttft", record.ttft_ms), ("total", record.total_ms))
    for name, ms in totals:
        if ms is not None:
            entries[name] = ms
    # The JSON encoder writes numbers several times as quickly as Python does.
    text = _encode(entries)[2:-1].replace(b'":', b";dur=").replace(b',"', b", ")
    for stage in record.estimated:
        text = re.sub(rb"\b%b;dur=[^,]+" % stage.encode(), rb'\g<0>;desc="estimated"', text)
    return text


def timing_comment(record: Record) -> bytes:
    # A comment, because the SDKs hand any named event to the application as if it were a chunk.
    return b"%b%b\n\n" % (TIMING_COMMENT, encode_record(record))


@lru_cache(maxsize=4096)
def _naming_headers(
    team: str | None, rule: str | None, model: str | None, policy: str, tags: _Tags
) -> tuple[tuple[bytes, bytes], ...]:
    return (
        (b"x-gateway-team", _header_text(team)),
        (b"x-gateway-rule", _header_text(rule)),
        (b"x-gateway-model", _header_text(model)),
        (b"x-gateway-policy", policy.encode()),
        (b"x-gateway-levers", _lever_tags(tags)),
    )


def _header_text(name: str | None) -> bytes:
    """Names can hold anything, so what a header cannot carry is percent-encoded."""
    return quote(name.strip(), safe=" /:@+()[]*", errors="replace").encode() if name else b"none"


@lru_cache(maxsize=1024)
def _lever_tags(tags: _Tags) -> bytes:
    ordered = sorted(tags, key=lambda tag: _LEVER_ORDER.get(tag[0], len(_LEVER_ORDER)))
    return b", ".join(b"%b=%b" % (k.encode(), _header_text(v)) for k, v in ordered) or b"none"
