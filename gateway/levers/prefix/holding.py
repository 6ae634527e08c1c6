"""Holding a conversation's system text as it was, while it changes only in ways that do not matter.

Any change before the history costs the whole history. So a list that comes in another order keeps
its earlier order, and a clock that has barely moved keeps its earlier reading. Everything else must
be the same, so nothing can pass from one user to another, even if their conversations look alike.
"""

import re
from collections import Counter
from itertools import groupby, pairwise

from gateway.levers.prefix.sentences import label_of, words_of
from gateway.levers.prefix.structure import BULLET, HEADING, introduces
from gateway.levers.prefix.volatile import VolatileLines, is_clock
from gateway.policy.levers import Prefix

_TIME = re.compile(r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?")
_MOST_GROWTH = 8  # characters, as from 9:59 to 10:00
_LONGEST = 500_000  # characters


def can_hold(earlier: list[str], texts: list[str], options: Prefix) -> bool:
    """Whether the `earlier` pieces may be sent in the place of these."""
    return len(earlier) == len(texts) and all(
        old == new or _says_the_same(old, new, options)
        for old, new in zip(earlier, texts, strict=True)
    )


def _says_the_same(earlier: str, text: str, options: Prefix) -> bool:
    if abs(len(earlier) - len(text)) > _MOST_GROWTH or len(text) > _LONGEST:
        return False
    old, new = earlier.split("\n"), text.split("\n")
    if len(old) != len(new):
        return False
    changed = {at for at, line in enumerate(new) if line != old[at]}
    for start, end in VolatileLines(text, options).kept:
        first = text.count("\n", 0, start)
        if not changed.isdisjoint(range(first, first + text.count("\n", start, end) + 1)):
            return False
    changed -= {at for at in changed if _has_barely_moved(old[at], new[at], options.hold_clock)}
    if Counter(old[at].rstrip() for at in changed) != Counter(new[at].rstrip() for at in changed):
        return False
    for entries in _lists(new) if changed else ():
        moved = changed.intersection(entries)
        if sorted(old[at].rstrip() for at in moved) == sorted(new[at].rstrip() for at in moved):
            changed -= moved
    return not changed


def _has_barely_moved(earlier: str, line: str, most_s: float | None) -> bool:
    then, now = _TIME.search(earlier), _TIME.search(line)
    if not (most_s and then and now) or _TIME.sub("", earlier, 1) != _TIME.sub("", line, 1):
        return False
    return 0 <= _seconds(now) - _seconds(then) <= most_s and is_clock(line, now.start())


def _seconds(time: re.Match[str]) -> int:
    return 3600 * int(time[1]) + 60 * int(time[2]) + int(time[3] or 0)


def _lists(lines: list[str]) -> list[list[int]]:
    """The runs of lines whose order says nothing, as far as their form shows."""
    forms = [_form_of_entry(line, following) for line, following in pairwise([*lines, ""])]
    runs = (list(run) for form, run in groupby(range(len(lines)), forms.__getitem__) if form)
    # Labels that recur in turn are the fields of records.
    return [run for run in runs if not _has_records([label_of(lines[at]) for at in run])]


def _has_records(labels: list[str | None]) -> bool:
    named = [label for label in labels if label]
    return len(set(named)) < len(named) and len(set(labels)) > 1


def _form_of_entry(line: str, following: str) -> str:
    """Its bullet or its indent. A numbered line, a label or a line with children is no entry."""
    indent = len(line) - len(line.lstrip())
    has_children = following.strip() and len(following) - len(following.lstrip()) > indent
    if has_children or introduces(line) or HEADING.match(line) or line.lstrip()[:1].isdigit():
        return ""
    if bullet := BULLET.match(line):
        return bullet[0]
    return f"{indent}" if len(words_of(line)) > 1 and line[indent] not in "|>" else ""
