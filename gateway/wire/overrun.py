"""Noticing that a backend has run well past its output limit.

The backend's tokenizer is unknown, so the count errs low: cutting an honest answer would be worse
than letting an ignored limit run a little longer.
"""

import re
from typing import Final

# Each match is rarely less than a token: two CJK characters, eight of a word, a run of blanks.
_PIECE: Final = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,2}|\S{1,8}|\s{32}")
_LONGEST_COMMON_TOKEN: Final = 16
_THINKING_OPENS: Final = "<think"
_THINKING_CLOSES: Final = "</think"


def tolerated(limit: int) -> int:
    """The most output that does not count as ignoring `limit`."""
    return limit + limit // 4 + 16


class OutputMeter:
    """It allows one choice's output, and more only as other choices show up.

    The request's `n` cannot be believed: Ollama ignores it, and llama.cpp lets `n_cmpl` win.
    """

    __slots__ = ("_batch", "_chars", "_left", "_limit", "_texts")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._left = tolerated(limit)
        self._texts: list[str] = []
        self._chars = 0
        self._batch = min(self._left, 512)

    def add_choice(self) -> None:
        self._left += self._limit + self._limit // 4

    @property
    def room(self) -> int:
        """How many more characters cannot hold an overrun, and so may be taken without a look."""
        return max(0, self._left - self._chars)

    def take(self, texts: list[str]) -> None:
        self._texts += texts
        self._chars += sum(len(text) for text in texts)

    def overran(self, text: str) -> bool:
        """Count one event's text. Text is judged in batches too short to hide an overrun."""
        self._texts.append(text)
        self._chars += len(text)
        if self._chars <= self._batch:
            return False
        # A short event may be a single token, however it splits into words.
        at_most = sum(1 if len(t) <= _LONGEST_COMMON_TOKEN else len(t) for t in self._texts)
        self._left -= min(at_most, len(_PIECE.findall("".join(self._texts))))
        self._texts.clear()
        self._chars = 0
        self._batch = min(max(self._left, 32), 512)
        return self._left < 0


class AnswerMeter:
    """Meters the visible answer of a call whose limit has headroom for reasoning.

    A server without a reasoning parser sends the thinking as the start of the answer, between
    tags. With `inline_thinking` that part is passed over, once for each choice.
    """

    __slots__ = ("_meter", "_opening", "_tail", "_thinks_inline", "_unclosed")

    def __init__(self, limit: int, *, inline_thinking: bool = False) -> None:
        self._meter = OutputMeter(limit)
        self._thinks_inline = inline_thinking
        self._unclosed = int(inline_thinking)
        self._opening = ""
        self._tail = ""  # a tag can be split between events

    def add_choice(self) -> None:
        self._meter.add_choice()
        self._unclosed += self._thinks_inline

    def overran(self, text: str) -> bool:
        if self._unclosed and len(self._opening) < len(_THINKING_OPENS):
            self._opening = (self._opening + text).lstrip()[: len(_THINKING_OPENS)]
            if not _THINKING_OPENS.startswith(self._opening):
                self._unclosed, self._thinks_inline = 0, False
        while self._unclosed:
            thinking, closed, text = (self._tail + text).partition(_THINKING_CLOSES)
            if not closed:
                self._tail = thinking[-len(_THINKING_CLOSES) :]
                return False
            self._tail = ""
            self._unclosed -= 1
        return self._meter.overran(text)
