"""Holding a conversation's system text as it was, while it changes only in ways that do not matter.

Any change before the history costs the whole history. So a clock keeps its reading until the minute
changes, and a list that is shuffled again and again keeps one order. Everything else must be the
same, so no text can pass from one user to another, even if their conversations look alike.
"""

import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, pairwise

from gateway.levers.prefix.sentences import label_of, words_of
from gateway.levers.prefix.structure import BULLET, FENCE, HEADING, introduces
from gateway.levers.prefix.volatile import VolatileLines, is_clock
from gateway.policy.levers import Prefix

_TIME = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?")
_YEAR = re.compile(r"(?<!\d)20\d\d(?!\d)")
_NUMBERED = re.compile(r"^\s*+\d{1,3}[.)] ")
_SAYS_ORDER = re.compile(
    r"\b(?:first|last|order(?:ed)?|rank\w*|sorted|[a-z]{3,}est|steps?|queue|priorit\w+|log)\b", re.I
)
_FEWEST_ENTRIES = 3
_FEWEST_WORDS = 4  # of an entry with no bullet
_MOST_GROWTH = 8  # characters, as from 9:59 to 10:00
_LONGEST = 500_000  # characters


class Change(Enum):
    CLOCK = auto()  # within its grain
    ORDER = auto()  # of a list's entries, with or without a clock
    MEANING = auto()


def change_between(earlier: list[str], texts: list[str], options: Prefix) -> Change:
    """The largest change in any of the pieces."""
    if len(earlier) != len(texts):
        return Change.MEANING
    changes = {_change(a, b, options) for a, b in zip(earlier, texts, strict=True) if a != b}
    return max(changes, key=lambda change: change.value)


def _change(earlier: str, text: str, options: Prefix) -> Change:
    if abs(len(earlier) - len(text)) > _MOST_GROWTH or len(text) > _LONGEST:
        return Change.MEANING
    old, new = earlier.split("\n"), text.split("\n")
    if len(old) != len(new):
        return Change.MEANING
    changed = {at for at, line in enumerate(new) if line != old[at]}
    for start, end in VolatileLines(text, options).kept if options.keep else ():
        first = text.count("\n", 0, start)
        if not changed.isdisjoint(range(first, first + text.count("\n", start, end) + 1)):
            return Change.MEANING
    changed -= {at for at in changed if _is_in_same_grain(old[at], new[at], options.clock_grain)}
    if not changed:
        return Change.CLOCK

    def are_same(places: set[int]) -> bool:
        one, other = (
            Counter(_NUMBERED.sub("", lines[at]).rstrip() for at in places) for lines in (old, new)
        )
        return one == other

    for entries in _lists(new) if are_same(changed) else ():
        if are_same(moved := changed.intersection(entries)):
            changed -= moved
    return Change.MEANING if changed else Change.ORDER


def _is_in_same_grain(earlier: str, line: str, grain_s: float | None) -> bool:
    then, now = _TIME.search(earlier), _TIME.search(line)
    if not (grain_s and then and now) or _TIME.sub("", earlier, 1) != _TIME.sub("", line, 1):
        return False
    if not is_clock(line, now.start()):
        # It may be the time of something else. With a date beside it, its seconds say little.
        if not _YEAR.search(line):
            return False
        grain_s = min(grain_s, 60)
    return _seconds(now) // grain_s == _seconds(then) // grain_s


def _seconds(time: re.Match[str]) -> int:
    return 3600 * int(time[1]) + 60 * int(time[2]) + int(time[3] or 0)


def _lists(lines: list[str]) -> Iterator[list[int]]:
    """The runs of lines whose order says nothing, as far as their form and their label show."""
    forms, is_fenced = [], False
    for line, following in pairwise([*lines, ""]):
        is_fenced ^= FENCE.match(line) is not None
        forms.append("" if is_fenced else _form_of_entry(line, following))
    for form, places in groupby(range(len(lines)), forms.__getitem__):
        if not form or len(run := list(places)) < _FEWEST_ENTRIES:
            continue
        label = " ".join(lines[max(run[0] - 2, 0) : run[0]]).strip()[-120:]
        # Labels that recur in turn are the fields of records, or the speakers of a dialogue.
        labels = [label_of(lines[at]) for at in run]
        named = list(filter(None, labels))
        has_records = len(set(named)) < len(named) and len(set(labels)) > 1
        if not (has_records or _SAYS_ORDER.search(label.rpartition(". ")[2])):
            yield run


def _form_of_entry(line: str, following: str) -> str:
    """Its bullet or its indent. A label, a short line or a line with children is no entry."""
    indent = len(line) - len(line.lstrip())
    has_children = following.strip() and len(following) - len(following.lstrip()) > indent
    if has_children or introduces(line) or HEADING.match(line):
        return ""
    is_numbered, bullet = _NUMBERED.match(line), BULLET.match(line)
    if bullet and not is_numbered:
        return bullet[0]
    is_sentence = len(words_of(_NUMBERED.sub("", line))) >= _FEWEST_WORDS
    return f"{indent} {bool(is_numbered)}" if is_sentence and line[indent] not in "|>" else ""
