"""The interface that a store offers."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from gateway.fairness import NO_TEAM
from gateway.records.record import Record
from gateway.records.rollup import Group
from gateway.store.damage import Damage


class StoreError(Exception):
    """The store cannot be read or written. The message names the cause."""

    may_have_worked = False


class EntryKind(NamedTuple):
    """Entries that one feature keeps. Its name ends in the version of their format."""

    name: str
    room: int = 0  # if set, the bytes beyond which the largest team loses its oldest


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
    A record that cannot be read is given as its stand-in (see `read_record`) where records are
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
        """Why no call is being tried, if none is."""

    @property
    def damage(self) -> Damage: ...

    async def add_records(self, encoded: Mapping[str, bytes]) -> None:
        """By id. Adding a record twice keeps one."""

    async def record(self, request_id: str) -> bytes | None: ...

    async def claim_roll_up(self, at_least: int) -> bool:
        """Whether about that many records are loose, and it falls to this worker to add them."""

    async def put_entries(self, entries: list[Entry]) -> None: ...

    async def entry(self, kind: EntryKind, key: str) -> bytes | None: ...

    async def keys_added(self, kind: EntryKind, cursor: int) -> tuple[list[str], int]:
        """Some of the keys put since `cursor` (0 at first), and the cursor to go on from.

        The kind must have a `room`.
        """

    async def prune(self, records_before: float, max_records: int) -> bool:
        """Delete some of what is past its time, and return whether more is left."""
