"""Adding up a second's worth of figures, since prometheus-client takes a lock for each one."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

Labels = tuple[str, ...]


class Tally:
    """For the series that begin with the same labels. A family and a last label name each."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str | None], int] = {}
        self._values: dict[tuple[str, str | None], list[float]] = {}

    def count(self, family: str, last: str | None, amount: int = 1) -> None:
        self._counts[family, last] = self._counts.get((family, last), 0) + amount

    def observe(self, family: str, last: str | None, value: float) -> None:
        if (values := self._values.get((family, last))) is None:
            self._values[family, last] = [value]
        else:
            values.append(value)

    def publish(self, labels: Labels, series: Callable[..., Any]) -> None:
        def series_of(family: str, last: str | None) -> Any:
            return series(family, *labels) if last is None else series(family, *labels, last)

        for (family, last), amount in self._counts.items():
            series_of(family, last).inc(amount)
        for (family, last), values in self._values.items():
            _observe_all(series_of(family, last), sorted(values))


def _observe_all(histogram: Any, ordered: list[float]) -> None:
    """What `observe` does for each value. The library has no call for several."""
    histogram._sum.inc(sum(ordered))
    below = 0
    for bound, bucket in zip(histogram._upper_bounds, histogram._buckets, strict=True):
        if (within := bisect_right(ordered, bound)) > below:
            bucket.inc(within - below)
            below = within
