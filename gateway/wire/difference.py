"""Where two prompts part, and so where a prefix cache stops helping."""

import os
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.tokens import estimate_tokens

_SHOWN = 70


class Parting(NamedTuple):
    place: str | None  # None if the second prompt only adds to the first
    first: str
    second: str
    shared_tokens: int
    total_tokens: int  # of the second


def where_they_part(first: Conversation, second: Conversation) -> Parting:
    shared, ours, theirs = 0, list(_sections(first)), list(_sections(second))
    total = sum(estimate_tokens(text) for _, texts in theirs for text in texts)
    for (name, these), (_, those) in zip(ours, theirs, strict=True):
        for number, (this, that) in enumerate(zip_longest(these, those), 1):
            if this is None and name == "message":
                break
            if this != that:
                common = os.path.commonprefix([this or "", that or ""])  # noqa: RUF071 (not paths)
                start = max(0, len(common) - _SHOWN // 2)
                texts = [(text or "(nothing)")[start : start + _SHOWN] for text in (this, that)]
                shared += estimate_tokens(common)
                return Parting(f"{name} {number}", texts[0], texts[1], shared, total)
            shared += estimate_tokens(this)
    return Parting(None, "", "", shared, total)


def _sections(request: Conversation) -> Iterator[tuple[str, list[str]]]:
    yield "tool", [encode(tool).decode() for tool in request.tools]
    yield "system line", "\n".join(request.system_texts()).split("\n")
    turns = request.items[request.opening_length() :]
    yield "message", [f"{request.role_of(item)}: {request.comparable(item)}" for item in turns]
