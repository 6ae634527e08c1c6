"""Percentiles from counts in logarithmic buckets, after DDSketch (Masson, Rim and Lee, 2019).

A sketch is a plain mapping of bucket to count, so two merge by addition, in any store. It is
written here because a library's sketch is an object, and this has to be stored as plain data.
"""

import functools
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Final

Sketch = dict[int, int]

RELATIVE_ERROR: Final = 0.008  # leaves room to round a figure and stay within 1%
_RATIO: Final = (1 + RELATIVE_ERROR) / (1 - RELATIVE_ERROR)
_BUCKETS_PER_LOG: Final = 1 / math.log(_RATIO)
_ZERO: Final = -1000  # the bucket of everything too small to have been measured
_SMALLEST: Final = 1e-4


def sketch_of(values: Iterable[float]) -> Sketch:
    sketch: Sketch = {}
    for value in values:
        bucket = math.ceil(math.log(value) * _BUCKETS_PER_LOG) if value > _SMALLEST else _ZERO
        sketch[bucket] = sketch.get(bucket, 0) + 1
    return sketch


def add_sketch(into: Sketch, other: Sketch) -> None:
    for bucket, count in other.items():
        into[bucket] = into.get(bucket, 0) + count


def values_at(sketch: Sketch, ranks: Sequence[int]) -> list[float | None]:
    """The percentile at each rank, by the nearest-rank method. An empty sketch gives Nones."""
    if not sketch:
        return [None] * len(ranks)
    buckets = sorted(sketch)
    seen = list(itertools.accumulate([sketch[bucket] for bucket in buckets]))
    return [_middle(buckets[bisect_left(seen, seen[-1] * rank / 100)]) for rank in ranks]


def quantiles(sketch: Sketch, ranks: Sequence[int]) -> dict[str, float | None]:
    """The same as `values_at`, keyed `p50` and so on."""
    return {f"p{rank}": value for rank, value in zip(ranks, values_at(sketch, ranks), strict=True)}


@functools.lru_cache(4096)
def _middle(bucket: int) -> float:
    """The value that stands for a bucket, to four significant digits."""
    return 0.0 if bucket == _ZERO else float(f"{2 * _RATIO**bucket / (_RATIO + 1):.4g}")


def mean_and_error(sketch: Sketch) -> tuple[float, float]:
    """The mean of a sketch that is not empty, and its standard error."""
    count = sum(sketch.values())
    mean = sum([_middle(bucket) * n for bucket, n in sketch.items()]) / count
    squares = sum([(_middle(bucket) - mean) ** 2 * n for bucket, n in sketch.items()])
    return mean, math.sqrt(squares) / count
