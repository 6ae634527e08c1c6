"""A live stream comes one event to a chunk and one chunk to a read, which needs no parser."""

from typing import Final

_DIGITS: Final = b"0123456789abcdef"


def only_chunk_of(data: bytes) -> bytes | None:
    """The content, if `data` is exactly one HTTP chunk of 16 to 4,095 bytes."""
    digits = 2 if len(data) < 256 + 6 else 3
    size = len(data) - digits - 4
    if not (16 <= size < 4096 and data[digits] == 13 and data[digits + 1] == 10):
        return None
    for place in range(digits):
        if data[digits - 1 - place] != _DIGITS[size >> 4 * place & 15]:
            return None
    return data[digits + 2 : -2] if data.endswith(b"\r\n") else None
