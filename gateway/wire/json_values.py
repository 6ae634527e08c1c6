"""Counting a JSON text's values without making them, since each takes far more memory than text."""

import json
from typing import Final

from gateway.errors import GatewayError

_AT_ONCE = 256 * 1024  # bytes, between which another thread may run
_SPACE: Final = b" \t\r\n"


def check_values(data: bytes, most: int) -> None:
    """Every object, array, string, number and literal is a value. An object's keys are not."""
    if count_values(data, most) > most:
        message = f"The request's JSON holds more than {most:,} values."
        raise GatewayError(
            400, "too_many_values", f"{message} The limit is GATEWAY_MAX_JSON_VALUES."
        )


def count_values(data: bytes, enough: int) -> int:
    """Counting stops once it is past `enough`. A value follows each comma and opening bracket."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    values, quotes, start, last = 1, 0, 0, b""
    while start < len(data) and values <= enough + 1:  # the last bracket may prove to be empty
        piece = data[start : start + _AT_ONCE]
        start += _AT_ONCE
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += piece.endswith(b"\\")  # what it escapes is skipped too
        parts = piece.split(b'"')
        bare = b"s".join(parts[quotes % 2 :: 2]).translate(None, _SPACE)  # `s` for each string
        quotes += len(parts) - 1
        bare += b"s" * (quotes % 2)
        values += bare.count(b",") + bare.count(b"[") + bare.count(b"{")
        values -= (last + bare).count(b"[]") + (last + bare).count(b"{}")
        values, last = max(values, quotes // 4), bare[-1:] or last  # only bad JSON has more quotes
    return values
