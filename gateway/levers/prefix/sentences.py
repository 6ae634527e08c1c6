"""Cutting a system prompt into the sentences by which it is compared with others."""

import re
from collections.abc import Container
from itertools import islice
from typing import NamedTuple

from gateway.wire.fingerprint import digest

# The pieces of a system prompt, which are its messages or blocks, are read as one text.
PIECE_MARK = "\0"
PIECE_BREAK = f"\n{PIECE_MARK}\n"

_OTHER_STOPS = "\u0589\u061f\u06d4\u0964\u0965\u104b\u1362\u17d4"  # such as Hindi's and Urdu's
FULL_STOPS = tuple(f".!?\u3002\uff01\uff1f{_OTHER_STOPS}")

_DOUBTFUL_BREAK = re.compile(r"[.!?](?= )")
_MOST_DOUBTFUL = 4
_BREAK = re.compile(
    rf"[\n.!?\u3002\uff01\uff1f{_OTHER_STOPS}](?:(?<=\n)|(?<=[{_OTHER_STOPS}])(?= )"
    r"|(?<=[\u3002\uff01\uff1f])(?![\u201d\u300d\u300f\uff09\"])"
    r"|(?<=[.!?])(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\b[^\W\d]\.)"
    r"(?<!(?<!\S)\d\.)(?<!(?<!\S)\d\d\.)(?= ++[^\sa-z0-9])"
    r"|(?<=[a-z]{5}[.!?])(?= ++[a-z]))"
)
# Chinese, Japanese and Thai put no space between words, so there each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:@\w+)?")
_TERM = re.compile(rf"(?=([{_UNSPACED}\uac00-\ud7a3]{{2}}))|([^\W\d_{_UNSPACED}]{{4,}})")
_LABEL = re.compile(
    r"[\W_]*+([^\W\d][\w '/()-]{0,40}?)[*_\"' ]*(?!(?<=\d):\d|://)[:\uff1a=>][*_ ]*[^\s*_]"
)
_NUMBER = re.compile(r"\d+")
_LOOKED_AT = 300


class Sentence(NamedTuple):
    """A sentence, or a line if that ends first, without the space around it."""

    start: int
    end: int
    digest: int


def sentences_of(text: str, seed: int) -> list[Sentence]:
    found, start = [], 0
    for end in (*(match.end() for match in _BREAK.finditer(text)), len(text)):
        if words := text[start:end].lstrip():
            first, words = end - len(words), words.rstrip()
            found.append(Sentence(first, first + len(words), digest(words, seed)))
        start = end
    return found


def split_as_known(
    text: str, sentence: Sentence, known: Container[int], seed: int
) -> list[Sentence]:
    """Split a sentence where that gives a `known` one, since a value can hide a break.

    "You help Jo. Be kind." reads as one sentence, as if "Jo." were an abbreviation.
    """
    start, end, key = sentence
    stops = () if key in known else _DOUBTFUL_BREAK.finditer(text, start, end)
    for stop in islice(stops, _MOST_DOUBTFUL):
        head, tail = text[start : stop.end()], text[stop.end() : end].lstrip()
        first = Sentence(start, stop.end(), digest(head, seed))
        second = Sentence(end - len(tail), end, digest(tail, seed))
        if first.digest in known or second.digest in known:
            return [first, second]
    return [sentence]


def words_of(text: str) -> list[str]:
    """The first few dozen words."""
    return _WORD.findall(text, 0, _LOOKED_AT)


def terms_of(text: str) -> list[str]:
    """The words by which another sentence could name what this text holds, in lower case."""
    return list(dict.fromkeys(a or b for a, b in _TERM.findall(text[:_LOOKED_AT].lower())))


def label_of(line: str) -> str | None:
    """`customer`, of `Customer: Ada`, `- **Customer**: Ada` or `<customer>Ada</customer>`."""
    label = _LABEL.match(line, 0, _LOOKED_AT)
    return label[1].lower() if label else None


def likeness_of(sentence: str, seed: int) -> frozenset[int]:
    """Hashes of what a sentence keeps when its value changes: its label, or else its words."""
    label = label_of(sentence)
    words = [f"{label}:"] if label else words_of(_NUMBER.sub("0", sentence[:_LOOKED_AT]))
    return frozenset(digest(word, seed) for word in words or [sentence])


def are_alike(one: frozenset[int], other: frozenset[int]) -> bool:
    """Whether half of the words are shared."""
    return 4 * len(one & other) >= len(one) + len(other)


def line_start(text: str, at: int) -> int:
    return text.rfind("\n", 0, at) + 1


def line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    end = len(text) if end < 0 else end
    return end - (end > at and text[end - 1] == "\r")
