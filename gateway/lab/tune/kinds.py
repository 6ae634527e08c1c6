"""Splitting the requests of one rule and model into kinds: by label, template and step."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gateway.records.record import Record

LEAST_SHARE = 0.05  # of the team's requests; a smaller kind would take too long to prove
_FEWEST_RECORDS = 10
_NEARLY_ALL = 0.9


class Part(NamedTuple):
    match: dict[str, str]
    share: float  # of the team's requests
    records: list[Record]

    @property
    def is_sizeable(self) -> bool:
        return self.share >= LEAST_SHARE and len(self.records) >= _FEWEST_RECORDS

    def subset(self, match: dict[str, str], records: list[Record], among: int) -> "Part":
        return Part(self.match | match, self.share * len(records) / among, records)


def parts_of(whole: Part) -> list[Part]:
    """In the order of their rules: a part takes only the requests that no earlier one has."""
    by_label = _split(whole, "label", whole.records, lambda record: record.label)
    parts = [step for each in by_label for part in _by_template(each) for step in _by_step(part)]
    return [part for part in parts if part.is_sizeable]


def may_overlap(one: dict[str, str], other: dict[str, str]) -> bool:
    return all(other.get(key, value) == value for key, value in one.items())


def _split(
    whole: Part, key: str, records: list[Record], value_of: Callable[[Record], str | None]
) -> list[Part]:
    """A part for each common value, and then one for the rest."""
    by_value = defaultdict(list)
    for record in records:
        by_value[value_of(record)].append(record)
    parts = (whole.subset({key: v}, own, len(records)) for v, own in by_value.items() if v)
    common = sorted((part for part in parts if part.is_sizeable), key=lambda part: -part.share)
    taken = {part.match[key] for part in common}
    rest = [record for record in records if value_of(record) not in taken]
    return [*common, whole.subset({}, rest, len(records))]


def _by_template(whole: Part) -> list[Part]:
    """Under load only a sample of records has the marks, and it speaks for the others."""
    known = [record for record in whole.records if record.template is not None]
    if not (marks := list(_telling_marks(known))):
        return [whole]

    def mark_of(record: Record) -> str | None:
        return next((mark for mark in marks if mark in (record.template or ())), None)

    parts = _split(whole, "template", known, mark_of)
    return parts if sum(part.is_sizeable for part in parts) > 1 else [whole]


def _telling_marks(records: list[Record]) -> Iterator[str]:
    """One mark for each template. One user's details, within a shared template, make none."""
    shared = _usual_marks(records)
    while len(records) >= _FEWEST_RECORDS:
        counts = Counter(m for record in records for m in record.template or () if m not in shared)
        mark, count = next(iter(counts.most_common(1)), ("", 0))
        if count < _FEWEST_RECORDS:
            return
        own = [record for record in records if mark in (record.template or ())]
        if len(_usual_marks(own) - shared) >= len(shared):
            yield mark
        records = [record for record in records if mark not in (record.template or ())]


def _usual_marks(records: list[Record]) -> set[str]:
    counts = Counter(mark for record in records for mark in record.template or ())
    return {mark for mark, count in counts.items() if count >= len(records) * _NEARLY_ALL}


def _by_step(whole: Part) -> list[Part]:
    """A prefix has to be the same at every step of a loop, so such requests stay together."""
    known = [record for record in whole.records if record.step]
    if not known or sum(record.prefix_edit == "moved" for record in known) > len(known) / 2:
        return [whole]
    parts = _split(whole, "step", known, lambda record: record.step)
    return parts if sum(part.is_sizeable for part in parts) > 1 else [whole]
