"""Noticing that an answer was cut off at its limit, although the backend calls it complete.

vLLM ends a streamed tool call with `tool_calls` wherever it was cut, and Ollama ends every response
with `completed`. A client that believed them would run half a call or parse half a document.
"""

from typing import Final

from pydantic_core import from_json

from gateway.wire.jsoncodec import decode

_MOST_HELD_CHARS: Final = 1 << 20
_NEAR_THE_LIMIT: Final = 0.9  # some servers do not count the tokens that wrap a call


class CallArguments:
    """The JSON arguments of one answer's tool calls, held until the answer ends."""

    def __init__(self) -> None:
        self._fragments: dict[object, list[str]] = {}
        self._room = _MOST_HELD_CHARS

    def add(self, call: object, text: str) -> None:
        self._room -= len(text) + 1
        if self._room >= 0:
            self._fragments.setdefault(call, []).append(text)

    def forget(self, call: object) -> None:
        self._fragments.pop(call, None)

    def may_be_cut(self) -> bool:
        """Whether `were_cut` depends on the usage."""
        return self._ends_empty() or self._is_unfinished()

    def were_cut(self, used: int | None, limit: int | None) -> bool:
        """Broken JSON well within the limit is the model's own, which the client may put right."""
        if used is None or limit is None:
            return self._is_unfinished()
        if self._is_unfinished():
            return used >= limit * _NEAR_THE_LIMIT
        return used == limit and self._ends_empty()

    def _is_unfinished(self) -> bool:
        texts = map("".join, self._fragments.values())
        return self._room >= 0 and any(map(_is_start_of_json, texts))

    def _ends_empty(self) -> bool:
        """A call that was cut just after its name looks like one that takes no arguments."""
        if self._room < 0:
            return True  # too long to tell, so only the usage can
        last = next(reversed(self._fragments.values()), None)
        return last is not None and "".join(last).strip() in ("", "{}")


def is_whole_json(text: str) -> bool:
    try:
        return isinstance(decode(text), dict | list)
    except ValueError:
        return False


def json_so_far(text: str) -> object:
    """The members that are whole in JSON which may lack its end. Raises ValueError."""
    try:
        return decode(text)
    except ValueError:
        return from_json(text.encode(errors="replace"), allow_partial=True)


def _is_start_of_json(text: str) -> bool:
    try:
        from_json(text.encode(errors="replace"))
    except ValueError as error:
        return str(error).startswith("EOF") and bool(text.strip())
    return False
