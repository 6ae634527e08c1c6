"""A short text, taken apart once for every test that follows."""

import re
from itertools import pairwise
from typing import Final

from gateway.levers.route.simplicity import words as vocabulary

_WORD: Final = re.compile(r"[a-z]+\b|\d+(?:[.,:/-]\d+)*|[^\W\d_]+")  # the first is only quicker


class Wording:
    __slots__ = ("distinct", "opening", "pairs", "text", "words")

    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[str] = _WORD.findall(text.lower().replace("'", "").replace("\u2019", ""))
        self.distinct = set(self.words)
        self.pairs = set(pairwise(self.words))
        self.opening = _opening(self.words)

    def has(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.distinct)

    def has_pair(self, pairs: frozenset[tuple[str, ...]]) -> bool:
        return not pairs.isdisjoint(self.pairs)

    def count_numbers(self) -> int:
        if not self.has(vocabulary.NUMBERS) and "".join(self.words).isalpha():
            return 0
        return sum(word[0].isdigit() or word in vocabulary.NUMBERS for word in self.words)


def _opening(words: list[str]) -> str:
    """The word that says what is wanted: `book` in "Hi, could you please book..."."""
    at = 0
    while at < len(words):
        if words[at] in vocabulary.LEAD_INS:
            at += 1
        elif words[at] in ("can", "could", "would", "will") and words[at + 1 : at + 2] == ["you"]:
            at += 2
        else:
            return words[at]
    return ""
