"""Noticing that a backend has run well past its output limit.

The backend's tokenizer is unknown, so the count errs low: cutting an honest answer would be worse
than letting an ignored limit run a little longer.
"""

import re

# Each match is rarely less than a token: two CJK characters, eight of a word, a run of blanks.
_PIECE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,2}|\S{1,8}|\s{32}")
_LONGEST_COMMON_TOKEN = 16


def tolerated(limit: int) -> int:
    """The most output that does not count as ignoring `limit`."""
    return limit + limit // 4 + 16


class OutputMeter:
    __slots__ = ("_batch", "_chars", "_left", "_texts")

    def __init__(self, limit: int) -> None:
        self._left = tolerated(limit)
        self._texts: list[str] = []
        self._chars = 0
        self._batch = min(self._left, 512)

    def took_whole(self, texts: list[str]) -> bool:
        """Count the texts of several events at once, unless they may hold an overrun."""
        size = sum(map(len, texts))
        if self._chars + size > self._left:
            return False
        self._texts += texts
        self._chars += size
        return True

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
