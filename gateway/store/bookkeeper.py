"""Writes to the store in batches, so that no request waits for it or fails with it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import TypeVar

from gateway.settings import Settings
from gateway.store.aside import run_aside
from gateway.store.base import Entry, Store, StoreError
from gateway.timing.record import Record, encode_record

T = TypeVar("T")

log = logging.getLogger(__name__)

FLUSH_INTERVAL_S = 0.25
_MAX_PENDING = 50_000  # about 40 MB of records
_BATCH = 2000
_PRUNE_INTERVAL_S = 60
_ROLL_UP_INTERVAL_S = 2
# A report reads loose records one by one, and this many take it about a quarter of a second.
_MAX_LOOSE = 10_000
_READING_AT_ONCE = 2
_MAX_READERS = 64


class Bookkeeper:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.dropped = 0
        self.failure: str | None = None
        self._settings = settings
        self._records: dict[str, bytes] = {}
        self._entries: dict[tuple[str, str], Entry] = {}
        self._flushing = asyncio.Lock()
        self._reading = asyncio.Semaphore(_READING_AT_ONCE)
        self._readers = 0

    def add_record(self, record: Record) -> None:
        if len(self._records) < _MAX_PENDING:
            self._records[record.id] = encode_record(record)
        else:
            self.dropped += 1

    def put(self, kind: str, key: str, value: bytes, ttl_s: float) -> None:
        if len(self._entries) < _MAX_PENDING:
            self._entries[kind, key] = Entry(kind, key, value, time.time() + ttl_s)
        else:
            self.dropped += 1

    async def record(self, request_id: str) -> bytes | None:
        return self._records.get(request_id) or await self._patiently(
            lambda: self.store.record(request_id)
        )

    async def get(self, kind: str, key: str, *, expected: bool = False) -> bytes | None:
        """With `expected`, allow for another worker not having flushed it yet."""
        if entry := self._entries.get((kind, key)):
            return entry.value
        if expected:
            return await self._patiently(lambda: self.store.entry(kind, key))
        return await self.store.entry(kind, key)

    @property
    def is_crowded(self) -> bool:
        return self._readers >= _MAX_READERS

    async def read(self, work: Callable[[], T]) -> T:
        """Do `work` in another process, once what this worker holds is in the store."""
        self._readers += 1
        try:
            async with self._reading:
                await self.flush()
                return await run_aside(work)
        finally:
            self._readers -= 1

    async def run(self) -> None:
        await asyncio.gather(self._keep_writing(), self._keep_rolling_up())

    async def _keep_rolling_up(self) -> None:
        while True:
            await asyncio.sleep(_ROLL_UP_INTERVAL_S)
            try:
                if self.failure is None and await self.store.count_loose() >= _MAX_LOOSE:
                    await run_aside(self.store.history.roll_up)
            except StoreError as error:
                log.warning("Records cannot be summarised, so reports will be slower: %s", error)
                await asyncio.sleep(_PRUNE_INTERVAL_S)

    async def _keep_writing(self) -> None:
        next_prune = 0.0
        while True:
            await self.flush()
            if time.monotonic() >= next_prune:
                before = time.time() - self._settings.retention
                with contextlib.suppress(StoreError):  # `flush` reports it
                    if not await self.store.prune(before, self._settings.max_records):
                        next_prune = time.monotonic() + _PRUNE_INTERVAL_S
            await asyncio.sleep(FLUSH_INTERVAL_S)

    async def flush(self) -> None:
        """Write what is pending. What cannot be written stays pending."""
        async with self._flushing:
            if not (self._records or self._entries):
                return
            try:
                await self._write_pending()
            except StoreError as error:
                if self.failure is None:  # once per outage, not once per batch
                    log.error("Records cannot be stored and are held in memory: %s", error)
                self.failure = str(error)
            else:
                if self.failure is not None:
                    log.info("Records are being stored again; %d were dropped.", self.dropped)
                self.failure = None

    async def _write_pending(self) -> None:
        if entries := list(self._entries.values()):
            await self.store.put_entries(entries)
            for entry in entries:
                if self._entries[entry.kind, entry.key] is entry:
                    del self._entries[entry.kind, entry.key]
        for _ in range(0, len(self._records), _BATCH):
            batch = dict(islice(self._records.items(), _BATCH))
            await self.store.add_records(list(batch.values()))
            for request_id in batch:
                del self._records[request_id]

    async def _patiently(self, look_up: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
        for _ in range(6):
            if (found := await look_up()) is not None:
                return found
            await asyncio.sleep(FLUSH_INTERVAL_S / 3)
        return None
