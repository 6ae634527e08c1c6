"""Recognising events that differ from the one before only in their text, without decoding them.

Most events of most streams are like that.
"""

import re
from typing import Any, Final

import msgspec

_decode_text: Final = msgspec.json.Decoder(str).decode
_STRING: Final = re.compile(rb': ?("(?:[^"\\]|\\.)*")')
# Responses numbers each event, and OpenAI pads it. Neither name can match within a string, where
# its quotes would be escaped.
_VARYING: Final = (
    (b'"sequence_number"', re.compile(rb": ?(\d+)")),
    (b'"obfuscation"', re.compile(rb': ?"([0-9A-Za-z]*)"')),
)
_MOST_MISSES: Final = 8  # in a row, after which the stream is taken to have no two events alike


class PlainEvents:
    def __init__(self) -> None:
        self.last = b""  # the frame of the last event, if that held a text and nothing else of note
        self.field = b""  # the name of its text, in quotes
        self.place: Any = None  # where the dialect keeps such text
        # That frame without its values: its two ends, and the rest on either side of the text.
        self._head = b""
        self._tail = b""
        self._before: list[bytes] = []
        self._after: list[bytes] = []  # the last first
        self._is_learned = False
        self._misses = 0

    def note(self, frame: bytes, field: bytes, place: object = None) -> None:
        if self._misses < _MOST_MISSES:
            self.last, self.field, self.place, self._is_learned = frame, field, place, False

    def forget(self) -> None:
        self.last, self._is_learned = b"", False

    def text_of(self, frame: bytes) -> str | None:
        """The text, if this is one frame like `last`. That is how a live stream arrives."""
        if not (self._is_learned or self._learn()):
            return None
        if not (frame.startswith(self._head) and frame.endswith(self._tail)):
            return None
        start, end = len(self._head), len(frame) - len(self._tail)
        for between in self._before:
            at = frame.find(between, start, end)
            if at < 0 or not _is_filler(frame[start:at]):
                return None
            start = at + len(between)
        for between in self._after:
            at = frame.rfind(between, start, end)
            if at < 0 or not _is_filler(frame[at + len(between) : end]):
                return None
            end = at
        if start >= end or not frame[start] == frame[end - 1] == 34:  # a quote
            return None
        try:
            return _decode_text(frame[start:end])
        except ValueError:  # there is more than a text
            return None

    def opening(self, frames: bytes) -> tuple[list[str], int]:
        """The texts of the frames like `last` that `frames` opens with, and where those end."""
        texts: list[str] = []
        start, is_learned = 0, self._is_learned or self._learn()
        while is_learned and (end := frames.find(b"\n\n", start + len(self._head)) + 2) > 1:
            if (text := self.text_of(frames[start:end])) is None:
                break
            texts.append(text)
            start = end
        self._misses = 0 if texts else self._misses + 1
        return texts, start

    def _learn(self) -> bool:
        frame = self.last
        at = frame.find(self.field) + len(self.field)
        found = _STRING.match(frame, at) if frame.count(self.field) == 1 else None
        if found is None:
            self.forget()
            return False
        text: tuple[int, int] = found.span(1)
        spans = [text]
        for name, pattern in _VARYING:
            if (at := frame.rfind(name)) >= 0 and (value := pattern.match(frame, at + len(name))):
                spans.append(value.span(1))
        spans.sort()
        self._head, self._tail = frame[: spans[0][0]], frame[spans[-1][1] :]
        self._before, self._after = [], []
        for number in range(1, len(spans)):
            between = frame[spans[number - 1][1] : spans[number][0]]
            if spans[number][0] <= text[0]:
                self._before.append(between)
            else:
                self._after.insert(0, between)
        self._is_learned = True
        return True


def _is_filler(value: bytes) -> bool:
    return len(value) == 0 or value.isalnum()
