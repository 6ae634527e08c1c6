"""Mergeable summaries of records, so that a report's cost does not grow with the traffic.

A rollup holds sums and sketches for one group of records over one period. Each record is counted
in a rollup of every span, from ten seconds to a day, and a report reads the widest that fit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from gateway.records.sketch import Sketch, add_sketch
from gateway.records.timeline import APP

J = TypeVar("J", bound=Hashable)
K = TypeVar("K", bound=Hashable)

ROLLUP_VERSION = 1
# How long rollups of each span are kept, within the retention. Each span divides the next.
KEPT_S = {10: 3 * 3600, 60: 2 * 86400, 600: 15 * 86400} | dict.fromkeys(
    (3600, 6 * 3600, 86400), math.inf
)
OTHERS = "(others)"
REFUSED = "refused."  # followed by an edit, a dot and a model
UNREADABLE_ROWS = "unreadable"  # counts the stored records and rollups that had to be skipped
SLOWEST = 10
MAX_LABELS = 32  # in one rollup, and so for each team in a report
_MAX_APP_SPANS = 16
_MAX_CAUSES = 16  # of failure; a backend can make up any number of codes
_LATEST_FAILED = 3  # for each cause
_MAX_REFUSALS = 64  # pairs of a model and an edit

# Checked as a rollup is decoded, so that a damaged one cannot overflow a report's arithmetic.
_Amount = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]
_Start = Annotated[float, msgspec.Meta(ge=-1e100)]  # infinite while there is no record
_Sketch = dict[Annotated[int, msgspec.Meta(le=20_000)], Annotated[int, msgspec.Meta(ge=0)]]


class Group(NamedTuple):
    """What the records of one rollup have in common."""

    team: str  # empty where the key was refused
    rule: str
    model: str
    policy: str


class Failed(NamedTuple):
    """The requests that failed for one cause."""

    requests: int = 0
    latest: tuple[tuple[float, str], ...] = ()  # arrival and id

    def plus(self, other: "Failed") -> "Failed":
        latest = sorted(self.latest + other.latest, reverse=True)[:_LATEST_FAILED]
        return Failed(self.requests + other.requests, tuple(latest))


class Rollup(msgspec.Struct):
    version: int = ROLLUP_VERSION
    first: _Start = math.inf  # the earliest arrival
    last: _Amount = 0.0  # the latest end
    sums: dict[str, _Amount] = {}
    sketches: dict[str, _Sketch] = {}
    slowest: list[tuple[float, str]] = []  # total time and request id
    labels: dict[str, "Rollup"] = {}  # a few figures for the requests with each label
    failures: dict[str, Failed] = {}  # by status, a space and code; the commonest only

    def merge(self, other: "Rollup") -> None:
        if other.first < self.first:
            self.first = other.first
        if other.last > self.last:
            self.last = other.last
        if self.sums or self.sketches:
            self.add_sums(other.sums)
            self.add_sketches(other.sketches)
        else:  # the other's names are within their bounds already
            self.sums = other.sums.copy()
            self.sketches = {name: sketch.copy() for name, sketch in other.sketches.items()}
        if other.slowest:
            self.slowest = sorted(self.slowest + other.slowest, reverse=True)[:SLOWEST]
        if other.failures:
            self.add_failures(other.failures)
        if other.labels:
            for label, part in other.labels.items():
                self.labels.setdefault(label, Rollup()).merge(part)
            for label in excess_labels({n: r.count("requests") for n, r in self.labels.items()}):
                self.labels.setdefault(OTHERS, Rollup()).merge(self.labels.pop(label))

    def add_sums(self, amounts: dict[str, float]) -> None:
        sums = self.sums
        for name, amount in amounts.items():
            if name in sums:
                sums[name] += amount
            else:
                name = _bounded_name(name, sums)
                sums[name] = sums.get(name, 0) + amount

    def add_sketches(self, others: dict[str, Sketch]) -> None:
        sketches = self.sketches
        for name, sketch in others.items():
            if name not in sketches:
                name = _bounded_name(name, sketches)
            if name in sketches:
                add_sketch(sketches[name], sketch)
            else:
                sketches[name] = sketch.copy()

    def add_failures(self, failures: dict[str, Failed]) -> None:
        for cause, failed in failures.items():
            self.failures[cause] = self.failures.get(cause, Failed()).plus(failed)
        commonest = sorted(self.failures.items(), key=lambda item: -item[1].requests)
        self.failures = dict(commonest[:_MAX_CAUSES])

    @property
    def is_empty(self) -> bool:
        """Whether it counts no record that could be read."""
        return self.first == math.inf

    def count(self, name: str) -> int:
        return int(self.sums.get(name, 0))

    def sample_size(self, name: str) -> int:
        """The number of values in a sketch."""
        return sum(self.sketches.get(name, {}).values())

    def under(self, prefix: str) -> dict[str, float]:
        """The sums whose names begin with `prefix`, by the rest of their names."""
        return {n.removeprefix(prefix): v for n, v in self.sums.items() if n.startswith(prefix)}

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def decode(body: bytes) -> "Rollup":
        """A damaged body gives an empty rollup that counts one unreadable row."""
        try:
            return _decode(body)
        except ValueError:
            return Rollup(sums={UNREADABLE_ROWS: 1})

    @staticmethod
    def decode_headline(body: bytes) -> "Rollup":
        """Decode only the requests, errors, TTFT and total, which is several times quicker."""
        try:
            found = _decode_headline(body)
        except ValueError:
            return Rollup(sums={UNREADABLE_ROWS: 1})
        sketches = {"ttft": found.sketches.ttft, "total": found.sketches.total}
        sums = {"requests": found.sums.requests, "outcome.error": found.sums.errors}
        return Rollup(first=found.first, last=found.last, sums=sums, sketches=sketches)


class _HeadlineSums(msgspec.Struct):
    requests: _Amount = 0
    errors: _Amount = msgspec.field(default=0, name="outcome.error")


class _HeadlineSketches(msgspec.Struct):
    ttft: _Sketch = {}
    total: _Sketch = {}


class _Headline(msgspec.Struct):
    first: _Start
    last: _Amount
    sums: _HeadlineSums
    sketches: _HeadlineSketches


_decode = msgspec.msgpack.Decoder(Rollup).decode
_decode_headline = msgspec.msgpack.Decoder(_Headline).decode


def merged_by(rollups: dict[J, Rollup], key: Callable[[J], K]) -> dict[K, Rollup]:
    """Merge the rollups that get the same new key. One that is alone is passed on, not copied."""
    alike: defaultdict[K, list[Rollup]] = defaultdict(list)
    for old_key, rollup in rollups.items():
        alike[key(old_key)].append(rollup)
    return {new_key: merged(parts) for new_key, parts in alike.items()}


def merged(rollups: list[Rollup]) -> Rollup:
    if len(rollups) == 1:
        return rollups[0]
    whole = Rollup()
    for rollup in rollups:
        whole.merge(rollup)
    return whole


def _bounded_name(name: str, known: Collection[str]) -> str:
    """The name to count under. Clients name spans and models, so later ones share `(others)`."""
    if name.startswith(REFUSED):
        is_full = sum(other.startswith(REFUSED) for other in known) >= _MAX_REFUSALS
        return f"{REFUSED}{name.split('.')[1]}.{OTHERS}" if is_full else name
    if APP in name and sum(APP in other for other in known) >= _MAX_APP_SPANS:
        return name[: name.index(APP)] + APP + OTHERS
    return name


def excess_labels(requests: dict[str, int]) -> list[str]:
    """The labels to merge into `(others)`: the least used, so made-up ones hide no real one."""
    if len(requests) <= MAX_LABELS:
        return []
    return sorted(requests.keys() - {OTHERS}, key=lambda n: (-requests[n], n))[MAX_LABELS:]


def finest_span(at: float, now: float) -> int:
    """The shortest span whose rollups are still kept for this moment."""
    return next(span for span, kept in KEPT_S.items() if now - at < kept)


def expiry_by_span(records_before: float, now: float) -> dict[int, float]:
    """The start before which a rollup of each span is no longer kept."""
    return {span: max(records_before, now - kept) - span for span, kept in KEPT_S.items()}
