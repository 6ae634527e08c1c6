"""The interface that a store offers."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from gateway.timing.record import Record


class StoreError(Exception):
    """The store cannot be read or written. The message names the cause."""


class Entry(NamedTuple):
    """A small fact that expires, such as which team owns a response."""

    kind: str
    key: str
    value: bytes
    expires_at: float


class Store(Protocol):
    async def add_records(self, encoded: list[bytes]) -> None:
        """Adding a record twice keeps one."""

    async def record(self, request_id: str) -> bytes | None: ...

    def scan_records(self, since: float, team: str | None) -> Iterator[Record]:
        """Blocks, so call it in a thread."""

    async def put_entries(self, entries: list[Entry]) -> None: ...

    async def entry(self, kind: str, key: str) -> bytes | None: ...

    async def keys_added(self, kind: str, cursor: int) -> tuple[list[str], int]:
        """Some of the keys put since `cursor` (0 at first), and the cursor to go on from."""

    async def prune(self, records_before: float, max_records: int) -> bool:
        """Delete some of what is past its time, and return whether more is left."""

    async def close(self) -> None: ...
