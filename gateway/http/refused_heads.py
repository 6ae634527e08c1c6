"""Knowing a flood's requests without parsing them.

Even parsing a head costs a good part of a refusal, and at several times capacity refusals take the
time that answers need. A client's heads mostly differ in their Content-Length alone. So a head that
was parsed and refused is remembered for a moment, and its like are known by comparing bytes.
"""

import re
from typing import Final

from gateway.http.backlog import Lane

_LENGTH: Final = re.compile(rb"\r\ncontent-length: ?(\d{1,9})\r\n", re.IGNORECASE)
_LONGEST: Final = 4096
_MOST: Final = 1024


def shape_of(data: bytes) -> tuple[bytes, int] | None:
    """A head without its length, and the bytes still to come. None unless `data` is one request."""
    end = data.find(b"\r\n\r\n", 0, _LONGEST) + 4
    if length := _LENGTH.search(data, 0, end):
        start, stop = length.span(1)
        if (to_come := end + int(length[1]) - len(data)) >= 0:
            return data[:start] + data[stop:end], to_come
    return None


def remember(heads: dict[bytes, tuple[Lane, str]], data: bytes, lane: Lane, path: str) -> None:
    if len(heads) < _MOST and (shape := shape_of(data)):
        heads[shape[0]] = lane, path
