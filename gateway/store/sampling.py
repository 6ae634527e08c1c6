"""A uniform sample of any size, without reading every record.

An id ends in random hex digits, so half of all records have a rarity of at least 1, a quarter at
least 2, and so on. A store indexes its records by rarity.
"""

from collections.abc import Callable, Iterable

from gateway.records.record import Record, is_readable

MAX_RARITY = 16


def rarity_of(request_id: str) -> int:
    return min(MAX_RARITY, len(request_id) - len(request_id.rstrip("01234567")))


def rarest(size: int, with_rarity: Callable[[int, int], Iterable[Record]]) -> list[Record]:
    """`with_rarity` takes a rarity, and the most records to give."""
    found: list[Record] = []
    for rarity in range(MAX_RARITY, -1, -1):
        if len(found) < size:
            found += with_rarity(rarity, 4 * size)
    return sorted(filter(is_readable, found), key=lambda record: record.at)
