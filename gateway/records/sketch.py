"""Percentiles from counts in logarithmic buckets, after DDSketch (Masson, Rim and Lee, 2019).

A sketch is a plain mapping of bucket to count, so two merge by addition, in any store. It is
written here because a library's sketch is an object, and this has to be stored as plain data.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Final

Sketch = dict[int, int]

RELATIVE_ERROR: Final = 0.008  # leaves room to round a figure and stay within 1%
_RATIO: Final = (1 + RELATIVE_ERROR) / (1 - RELATIVE_ERROR)
_PER_DOUBLING: Final = 1 / math.log2(_RATIO)
_ZERO: Final = -1000  # the bucket of everything too small to have been measured
_SMALLEST: Final = 1e-4


def sketch_of(values: Iterable[float]) -> Sketch:
    ceil, log2, scale = math.ceil, math.log2, _PER_DOUBLING
    return dict(Counter([ceil(log2(v) * scale) if v > _SMALLEST else _ZERO for v in values]))


def add_sketch(into: Sketch, other: Sketch) -> None:
    count_in = into.get
    for bucket, count in other.items():
        into[bucket] = count_in(bucket, 0) + count


def quantiles(sketch: Sketch, ranks: Iterable[int]) -> dict[str, float | None]:
    """By nearest rank, keyed `p50` and so on. An empty sketch gives None for each."""
    figures: dict[str, float | None] = {f"p{rank}": None for rank in ranks}
    total, seen = sum(sketch.values()), 0
    wanted = sorted(((math.ceil(total * int(key[1:]) / 100), key) for key in figures), reverse=True)
    for bucket in sorted(sketch):
        seen += sketch[bucket]
        while wanted and wanted[-1][0] <= seen:
            middle = 0 if bucket == _ZERO else 2 * _RATIO**bucket / (_RATIO + 1)
            figures[wanted.pop()[1]] = float(f"{middle:.4g}")
    return figures
