"""The interface that every store offers, and the rules that SQLite and Redis have in common.

A store holds three things. A record describes one request. A rollup sums up many records, and a
record that is in no rollup yet is called loose. An entry is a small value that expires.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gateway.records.record import Record, is_readable
from gateway.records.rollup import Group
from gateway.records.search import Query
from gateway.runtime.fairness import NO_TEAM
from gateway.runtime.log_once import LogOnce

log = logging.getLogger(__name__)

MAX_RARITY = 16

# A deleted store is recreated at once, and a corrupt one fails only where it is corrupt. So one
# good call proves nothing, and damage is shown for long enough that a monitor sees it.
_DAMAGE_SHOWN_FOR_S = 300


class StoreError(Exception):
    """The store cannot be read or written. The message names the cause."""

    may_have_worked = False  # true if the call was sent and only its answer is missing


class Damage:
    """The latest sign that a store is corrupt or has been emptied, for `/readyz`."""

    def __init__(self) -> None:
        self._log = LogOnce(log.error, "The store is damaged: %s", per_cause=True)
        self._shown_until = -math.inf
        self._lock = threading.Lock()  # the reading and the writing thread both report damage

    @property
    def problem(self) -> str | None:
        return self._log.cause if time.monotonic() < self._shown_until else None

    def report(self, problem: str) -> None:
        with self._lock:
            if self.problem is None:
                self._log.clear()
            self._log.report(problem)
            self._shown_until = time.monotonic() + _DAMAGE_SHOWN_FOR_S


class EntryKind(NamedTuple):
    """Entries that one feature keeps. Its name ends in the version of their format."""

    name: str
    room: int = 0  # if set, a bound in bytes. Beyond it, the largest team loses its oldest entries


class Entry(NamedTuple):
    """A small fact that expires, such as which team owns a response."""

    kind: EntryKind
    key: str
    value: bytes
    expires_at: float
    team: str = NO_TEAM  # whose share of the room it takes

    @property
    def size(self) -> int:
        return len(self.key) + len(self.value) + 200


class Snapshot(Protocol):
    """The records at one moment. Each is either in the rollups or loose, never both.

    Periods include `since` and leave out `until`. A `team` of None means every team.
    A record that cannot be read is given as a placeholder (see `read_record`) where records are
    counted, and is left out of samples and look-ups.
    """

    def rollups(
        self, span: int, since: float, until: float, team: str | None
    ) -> Iterator[tuple[int, Group, bytes]]:
        """The encoded rollups of `span` seconds that start in the period, each with its start."""

    def loose_records(self, since: float, until: float, team: str | None) -> Iterator[Record]: ...

    def rolled_records(
        self, since: float, until: float, team: str | None, limit: int
    ) -> list[Record] | None:
        """None if there are more than `limit`, or some have been deleted."""

    def sample(self, since: float, until: float, team: str, size: int) -> list[Record]:
        """A uniform sample of between `size` and about twice as many, or all if they are fewer."""

    def search(self, query: Query) -> Iterator[tuple[float, list[Record]]]:
        """The matches in groups, the newest first. Each has a time that no later one passes."""

    def record(self, request_id: str) -> Record | None: ...

    def entry(self, kind: EntryKind, key: str) -> bytes | None: ...


class History(Protocol):
    """The side of a store that reports read. It blocks, and is pickled to another process."""

    def snapshot(self) -> AbstractContextManager[Snapshot]: ...

    def roll_up(self) -> None:
        """Add the loose records to the rollups, each exactly once, whoever else is doing so."""


class Store(Protocol):
    @property
    def history(self) -> History: ...

    @property
    def outage(self) -> str | None:
        """Why the store is unreachable, or None. During an outage every call fails at once."""

    @property
    def damage(self) -> Damage: ...

    async def add_records(self, encoded: Mapping[str, bytes]) -> None:
        """The keys are the records' ids. A record that is added twice is stored once."""

    async def record(self, request_id: str) -> bytes | None: ...

    async def claim_roll_up(self, at_least: int) -> bool:
        """Whether about that many records are loose, and this worker should roll them up."""

    async def put_entries(self, entries: list[Entry]) -> None: ...

    async def entry(self, kind: EntryKind, key: str) -> bytes | None: ...

    async def keys_added(self, kind: EntryKind, cursor: int) -> tuple[list[str], int]:
        """Some of the keys put since `cursor` (0 at first), and the cursor to go on from.

        The kind must have a `room`.
        """

    async def prune(self, records_before: float, max_records: int) -> bool:
        """Delete some of what is too old or too many, and return whether more is left."""


def rarity_of(request_id: str) -> int:
    """Stores index records by this, to draw a uniform sample without reading them all.

    An id ends in random hex digits, so half of all records have a rarity of at least 1, a quarter
    of at least 2, and so on.
    """
    return min(MAX_RARITY, len(request_id) - len(request_id.rstrip("01234567")))


def rarest(size: int, with_rarity: Callable[[int, int], Iterable[Record]]) -> list[Record]:
    """A sample of the rarest records. `with_rarity` is given a rarity and a limit, and fetches."""
    found: list[Record] = []
    for rarity in range(MAX_RARITY, -1, -1):
        if len(found) < size:
            found += with_rarity(rarity, 4 * size)
    return sorted(filter(is_readable, found), key=lambda record: record.at)


def excess(held: Mapping[str, int], room: int) -> dict[str, int]:
    """How much each team must lose for all to fit. The largest are cut down to the same level."""
    over, left = {}, len(held)
    for team, amount in sorted(held.items(), key=lambda pair: pair[1]):
        kept = min(amount, room // left)
        room, left = room - kept, left - 1
        if amount > kept:
            over[team] = amount - kept
    return over


def excess_records(held: Mapping[str, int], room: int, keyless: str = NO_TEAM) -> dict[str, int]:
    """Like `excess`, but callers whose key was refused get only the room that the teams leave."""
    of_teams = {team: count for team, count in held.items() if team != keyless}
    over = held.get(keyless, 0) - max(0, room - sum(of_teams.values()))
    return ({keyless: over} if over > 0 else {}) | excess(of_teams, room)
