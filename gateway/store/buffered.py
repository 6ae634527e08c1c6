"""Writes to the store in batches, so that no request waits for it or fails with it."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping
from itertools import islice
from typing import Final, TypeVar

from gateway.records.record import Record, encode_record, is_readable, read_record
from gateway.runtime.background import BackgroundLoop
from gateway.runtime.fairness import NO_TEAM, FairBuffer, FairSemaphore, current_team
from gateway.runtime.log_once import LogOnce
from gateway.settings import MB, Settings
from gateway.store.base import Entry, EntryKind, History, Store, StoreError
from gateway.store.reader_process import ReaderProcess, call_in_subprocess

T = TypeVar("T")

log = logging.getLogger(__name__)

FLUSH_INTERVAL_S = 0.25
ROLL_UP_INTERVAL_S = 2.0

_MAX_PENDING_ENTRIES_SIZE: Final = 32 * MB
_BATCH: Final = 2000
_PRUNE_INTERVAL_S: Final = 10
_AFTER_FAILED_ROLL_UP_S: Final = 60
# Starting a process costs a third as much as a roll-up, so in heavy traffic one is kept.
_ROLL_UP_PROCESS_IDLE_S: Final = 15
# A report reads loose records one by one, and this many take it about a quarter of a second.
_MAX_LOOSE: Final = 10_000
_READING_AT_ONCE: Final = 2
_MAX_WAITING_READERS: Final = 64  # of each team
_SHUTDOWN_WAIT_S: Final = 5


class BufferedStore:
    """The store as a worker uses it. Writes wait in a bounded buffer, and reads look there first.

    Unlike a `BatchWriter`, it keeps what it could not write and tries again.

    `loops` flush the buffer, prune and make rollups for as long as the worker lives. Whoever
    opened the store closes it, after `flush_at_shutdown`.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self.on_record: Callable[[Record], None] | None = None  # gets even one that is dropped
        self.records_dropped = 0
        self.entries_dropped = 0
        self._settings = settings
        self._write_failure = LogOnce(
            log.error, "Records cannot be stored and are held in memory: %s"
        )
        self._records: dict[str, bytes] = {}
        self._entries: dict[tuple[EntryKind, str], Entry] = {}
        self._ids: defaultdict[str, deque[str]] = defaultdict(deque)  # of `_records`, by team
        self._in_doubt: set[str] = set()  # of `_records`: the store may have them already
        self._room = FairBuffer(_MAX_PENDING_ENTRIES_SIZE)
        self._flushing = asyncio.Lock()
        self._reading = FairSemaphore(_READING_AT_ONCE, per_team=1)

    @property
    def failure(self) -> str | None:
        return self._store.outage or self._write_failure.cause or self._store.damage.problem

    @property
    def history(self) -> History:
        return self._store.history

    def add_record(self, record: Record) -> None:
        if self.on_record:
            self.on_record(record)
        team = record.team or NO_TEAM
        if len(self._records) < self._settings.max_pending_records or self._make_room(team):
            self._records[record.id] = encode_record(record)
            self._ids[team].append(record.id)
        else:
            self._count_dropped(record)

    def put(
        self, kind: EntryKind, key: str, value: bytes, ttl_s: float, team: str | None = None
    ) -> None:
        """Pass `team` when calling from outside a request of that team."""
        entry = Entry(kind, key, value, time.time() + ttl_s, team or current_team.get())
        if not self._room.take(entry.team, entry.size):
            self.entries_dropped += 1
            return
        if replaced := self._entries.get((kind, key)):
            self._room.give_back(replaced.team, replaced.size)
        self._entries[kind, key] = entry

    async def put_now(self, kind: EntryKind, values: Mapping[str, bytes], ttl_s: float) -> None:
        """Bypass the buffer, for what must be stored before a client hears of it.

        Raises StoreError.
        """
        expires_at, team = time.time() + ttl_s, current_team.get()
        entries = [Entry(kind, key, value, expires_at, team) for key, value in values.items()]
        await self._store.put_entries(entries)

    async def record(self, request_id: str) -> bytes | None:
        """The encoded record, or None if there is none or it cannot be read."""
        found = self._records.get(request_id) or await self._poll(
            lambda: self._store.record(request_id)
        )
        return found if found and is_readable(read_record(request_id, found)) else None

    async def get(self, kind: EntryKind, key: str, *, expected: bool = False) -> bytes | None:
        """With `expected`, wait briefly in case another worker has not flushed it yet."""
        if entry := self._entries.get((kind, key)):
            return entry.value
        if expected:
            return await self._poll(lambda: self._store.entry(kind, key))
        return await self._store.entry(kind, key)

    async def keys_added(self, kind: EntryKind, cursor: int) -> tuple[list[str], int]:
        return await self._store.keys_added(kind, cursor)

    def has_too_many_readers(self, team: str) -> bool:
        return self._reading.waiting(team) >= _MAX_WAITING_READERS

    async def read(self, work: Callable[[], T], team: str = NO_TEAM) -> T:
        """Flush this worker's buffer, and then do `work` in another process."""
        await self._reading.take(team)
        try:
            await self.flush()
            if self._store.outage:
                raise StoreError(self._store.outage)
            return await call_in_subprocess(work)
        finally:
            self._reading.give_back(team)

    @property
    def loops(self) -> list[BackgroundLoop]:
        return [self._keep_writing, self._keep_pruning, self._keep_rolling_up]

    async def flush(self) -> None:
        """Write what is pending. What cannot be written stays pending."""
        async with self._flushing:
            if not (self._records or self._entries):
                return
            try:
                await self._write_pending()
            except StoreError as error:
                self._write_failure.report(error)
            else:
                if self._write_failure.cause is not None:
                    dropped = self.records_dropped
                    log.info("Records are being stored again; %d were dropped so far.", dropped)
                self._write_failure.clear()

    async def flush_at_shutdown(self) -> None:
        """Flush, and give a store that is unreachable a moment to come back."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(_SHUTDOWN_WAIT_S, max(1, self._settings.grace_period))):
                await self.flush()
                while self._records and self._store.outage:
                    await asyncio.sleep(FLUSH_INTERVAL_S)
                    await self.flush()
        if lost := self.records_dropped + len(self._records):
            log.error("This worker dropped %d records in all.", lost)

    def _make_room(self, team: str) -> bool:
        """Drop the newest record of callers with no key, or of whichever team has most waiting."""
        largest = self._ids[NO_TEAM] or max(self._ids.values(), key=len)
        is_crowding = largest is self._ids[NO_TEAM] or len(largest) > len(self._ids[team]) + 1
        if team == NO_TEAM or not is_crowding:
            return False
        if largest[-1] in self._in_doubt:
            # It may be stored already, so the buffer grows instead, by one batch at most.
            return len(self._records) < self._settings.max_pending_records + len(self._in_doubt)
        if dropped := self._records.pop(request_id := largest.pop(), None):
            self._count_dropped(read_record(request_id, dropped))
        return True

    def _count_dropped(self, record: Record) -> None:
        self.records_dropped += 1 + record.also_refused  # an overload's refusals share a record

    async def _keep_writing(self) -> None:
        while True:
            await self.flush()
            await asyncio.sleep(FLUSH_INTERVAL_S)

    async def _keep_pruning(self) -> None:
        settings = self._settings
        while True:
            with contextlib.suppress(StoreError):  # `flush` reports it
                while await self._store.prune(
                    time.time() - settings.retention, settings.records_kept
                ):
                    await asyncio.sleep(0.005)
            await asyncio.sleep(_PRUNE_INTERVAL_S)

    async def _keep_rolling_up(self) -> None:
        # Only records that are in the rollups can be pruned for being too many.
        due = min(_MAX_LOOSE, self._settings.records_kept // 4 + 1)
        process, idle_at = ReaderProcess(), 0.0
        try:
            while True:
                await asyncio.sleep(ROLL_UP_INTERVAL_S)
                if await self._roll_up_if_due(due, process):
                    idle_at = time.monotonic() + _ROLL_UP_PROCESS_IDLE_S
                elif time.monotonic() > idle_at:
                    await process.close()
        finally:
            await process.close()

    async def _roll_up_if_due(self, due: int, process: ReaderProcess) -> bool:
        try:
            if await self._store.claim_roll_up(due):
                await process.call(self._store.history.roll_up)
                return True
        except StoreError as error:
            if self.failure is None:
                log.warning("Records cannot be summarised, so reports are slower: %s", error)
            if self._store.outage is None:
                await asyncio.sleep(_AFTER_FAILED_ROLL_UP_S)
        return False

    async def _write_pending(self) -> None:
        for _ in range(0, len(self._entries), _BATCH):
            entries = list(islice(self._entries.values(), _BATCH))
            await self._store.put_entries(entries)
            for entry in entries:
                if self._entries[entry.kind, entry.key] is entry:
                    del self._entries[entry.kind, entry.key]
                    self._room.give_back(entry.team, entry.size)
        for _ in range(0, len(self._records), _BATCH):
            batch = dict(islice(self._records.items(), _BATCH))
            await self._write_batch(batch)
            for request_id in batch:
                self._records.pop(request_id, None)
            for ids in self._ids.values():
                while ids and ids[0] not in self._records:
                    ids.popleft()

    async def _write_batch(self, batch: dict[str, bytes]) -> None:
        before, self._in_doubt = self._in_doubt, set(batch)
        try:
            await self._store.add_records(batch)
        except StoreError as error:
            if not error.may_have_worked:
                self._in_doubt = before
            raise
        self._in_doubt = set()

    async def _poll(self, look_up: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
        """Look again for two flush intervals, by when any other worker has written it."""
        for _ in range(6):
            if (found := await look_up()) is not None:
                return found
            await asyncio.sleep(FLUSH_INTERVAL_S / 3)
        return None
