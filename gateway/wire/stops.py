"""Stop sequences that the gateway applies itself, because the backend cannot take them."""

from collections.abc import Sequence


class Stops:
    def __init__(self, sequences: Sequence[str]) -> None:
        self.matched: str | None = None
        self._sequences = sequences
        self._has_words = False
        self._held = ""

    def before_stop(self, text: str) -> str:
        """The text that can be sent now. What may be the start of a stop is held back."""
        text, words_at = self._held + text, 0
        if not self._has_words:  # Claude often opens with a blank line after it has thought
            words_at = len(text) - len(text.lstrip())
            self._has_words = words_at < len(text)
        end, self._held = len(text), ""
        for stop in self._sequences:
            at = text.find(stop, words_at if stop.isspace() else 0)
            if 0 <= at < end:
                end, self.matched = at, stop
        if self.matched is None:
            end = min([self._start_of_part(text, stop, words_at) for stop in self._sequences])
            self._held = text[end:]
        return text[:end]

    def take_held(self) -> str:
        held, self._held = self._held, ""
        return held

    def _start_of_part(self, text: str, stop: str, words_at: int) -> int:
        """Where the text's end begins to be this stop, or else the text's length."""
        at = text.find(stop[0], max(len(text) - len(stop) + 1, words_at if stop.isspace() else 0))
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        return len(text) if at < 0 else at
