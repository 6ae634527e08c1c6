"""The store in Redis."""

import itertools
import os
import time
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, cast

from gateway.fairness import NO_TEAM
from gateway.records.rollup import expiry_by_span
from gateway.store.base import Entry, EntryKind
from gateway.store.damage import Damage
from gateway.store.redis import layout
from gateway.store.redis.connection import RedisConnection
from gateway.store.redis.history import RedisHistory
from gateway.store.shares import excess_records

_RECORDS_PER_SCRIPT = 200
# Requests wait behind these. After an outage, thousands at once would look like the next one.
_ENTRIES_AT_ONCE = 100
_KEYS_AT_ONCE = 5000

_PUT_WITHIN_ROOM = files(__package__).joinpath("entries.lua").read_text()
_KEYS_ADDED = """
local cursor = tonumber(ARGV[1])
if cursor > tonumber(redis.call('GET', KEYS[1] .. 'position') or 0) then cursor = 0 end
return redis.call(
  'ZRANGEBYSCORE', KEYS[1] .. 'order', cursor + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])
"""


class RedisStore:
    def __init__(self, connection: RedisConnection) -> None:
        self.history = RedisHistory(connection.address)
        self._connection = connection
        self._address = connection.address
        self.damage = Damage()
        self._mark: bytes | None = None

    @property
    def outage(self) -> str | None:
        return self._connection.outage

    async def add_records(self, encoded: Mapping[str, bytes]) -> None:
        pairs = iter(encoded.items())
        while some := list(itertools.islice(pairs, _RECORDS_PER_SCRIPT)):
            await self._script("add", *itertools.chain.from_iterable(some))

    async def record(self, request_id: str) -> bytes | None:
        key = layout.history_key(self._address, "records")
        found = await self._connection.ask("HGET", key, request_id.encode(errors="replace"))
        return cast("bytes | None", found)

    async def claim_roll_up(self, at_least: int) -> bool:
        # This is asked every few seconds, so it is also where an emptied Redis is noticed.
        known, self._mark = self._mark, await self._script("mark", os.urandom(8).hex())
        if known not in (None, self._mark):
            self.damage.note(f"{self._address} has lost the gateway's keys.")
        return bool(await self._script("claim", at_least))

    async def put_entries(self, entries: list[Entry], *, only_new: bool = False) -> None:
        for at in range(0, len(entries), _ENTRIES_AT_ONCE):
            some = entries[at : at + _ENTRIES_AT_ONCE]
            await self._connection.run(*(self._putting(entry, only_new) for entry in some))

    async def entry(self, kind: EntryKind, key: str) -> bytes | None:
        name = layout.entry_key(self._address, kind, key)
        return cast("bytes | None", await self._connection.ask("GET", name))

    async def keys_added(self, kind: EntryKind, cursor: int) -> tuple[list[str], int]:
        base = self._address.key(kind.name)
        (found,) = await self._connection.run(("EVAL", _KEYS_ADDED, 1, base, cursor, _KEYS_AT_ONCE))
        return [key.decode() for key in found[::2]], int(float(found[-1])) if found else cursor

    async def prune(self, records_before: float, max_records: int) -> bool:
        ranges = [
            edge
            for span, before in expiry_by_span(records_before, time.time()).items()
            for edge in (
                b"[" + layout.period_start(span, 0),
                b"(" + layout.period_start(span, before),
            )
        ]
        if await self._script("prune", records_before, layout.ID_STARTS_AT, *ranges):
            return True
        counts = await self._script("count", max_records, layout.TEAM_ENDS_AT)
        held = dict(zip(map(bytes.decode, counts[::2]), counts[1::2], strict=True))
        is_more = False
        for team, count in excess_records(held, max_records, layout.team_id(NO_TEAM)).items():
            kept = held[team] - count
            is_more |= bool(await self._script("cut", team, kept, layout.ID_STARTS_AT))
        return is_more

    async def _script(self, operation: str, *arguments: Any) -> Any:
        (result,) = await self._connection.run(
            layout.history_call(self._address, operation, *arguments)
        )
        return result

    def _putting(self, entry: Entry, only_new: bool) -> tuple[Any, ...]:
        kind, ttl_ms = entry.kind, max(1, int((entry.expires_at - time.time()) * 1000))
        condition = ["NX"] * only_new
        if not kind.room:
            name = layout.entry_key(self._address, kind, entry.key)
            return ("SET", name, entry.value, "PX", ttl_ms, *condition)
        arguments = (entry.key, entry.value, ttl_ms, entry.size, kind.room, entry.team, *condition)
        return ("EVAL", _PUT_WITHIN_ROOM, 1, self._address.key(kind.name), *arguments)
