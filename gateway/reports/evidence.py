"""What advice about one team is drawn from."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from gateway.reports.speed import Speed, speed_of
from gateway.reports.trip import Trip, percentile
from gateway.store.rollup import Rollup
from gateway.timing.record import Record

_FEWEST_QUIET = 3


@dataclass(frozen=True)
class Load:
    """How a model's prefill depends on the number of requests in flight to it."""

    quiet_concurrency: int
    quiet_ms: float
    quiet_tokens: float


def load_of(rollup: Rollup) -> Load | None:
    """From the requests that had the least company, whichever team sent them."""
    counts, requests, ms, tokens = rollup.under("load.requests."), 0.0, 0.0, 0.0
    for load in sorted(counts, key=int):
        requests += counts[load]
        ms += rollup.sums.get(f"load.prefill.{load}", 0)
        tokens += rollup.sums.get(f"load.fresh.{load}", 0)
        if requests >= _FEWEST_QUIET:
            return Load(int(load), ms / requests, tokens / requests)
    return None


@dataclass
class Evidence:
    team: str
    is_batch: bool
    trips: list[Trip]  # a uniform sample
    loads: dict[str, Load | None] = field(default_factory=dict)  # by model

    @cached_property
    def records(self) -> list[Record]:
        return [trip.record for trip in self.trips]

    @cached_property
    def speeds(self) -> dict[str | None, Speed | None]:
        by_model = defaultdict(list)
        for record in self.records:
            by_model[record.model].append(record)
        return {model: speed_of(records) for model, records in by_model.items()}

    def judged(self, measure: str) -> list[Trip]:
        """The requests that the team is judged on: all of a batch, or else the slowest tenth."""
        if self.is_batch:
            return self.trips
        ordered = sorted(self.trips, key=lambda trip: value_of(trip, measure))
        return ordered[len(ordered) * 9 // 10 :]

    def figure(self, trips: list[Trip], measure: str) -> float:
        values = [value_of(trip, measure) for trip in trips]
        return fmean(values) if self.is_batch else percentile(values, 95)


def value_of(trip: Trip, measure: str) -> float:
    """`ttft` and `total` are the gateway's. `wait` is the user's, with the application's spans."""
    return trip.wait if measure == "wait" else trip.ttft if measure == "ttft" else trip.total
