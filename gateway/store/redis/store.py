"""The store and the shared rows in Redis, where every replica reads the same ones."""

import itertools
import os
import time
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, cast

from gateway.records.rollup import expiry_by_span
from gateway.runtime.fairness import NO_TEAM
from gateway.store.base import Damage, Entry, EntryKind, StoreError, excess_records
from gateway.store.redis.connection import RedisConnection
from gateway.store.redis.history import (
    ID_STARTS_AT,
    TEAM_ENDS_AT,
    RedisHistory,
    entry_key,
    history_call,
    history_key,
    period_start,
    team_id,
)
from gateway.store.rows import KEPT_S, Row

_RECORDS_PER_SCRIPT = 200
# Requests wait behind these writes. Thousands at once after an outage would cause another.
_ENTRIES_AT_ONCE = 100
_KEYS_AT_ONCE = 5000

_ROWS_SCRIPT = files(__package__).joinpath("rows.lua").read_text()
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
        self._mark: bytes | None = None  # a random value in Redis, which changes if that is emptied

    @property
    def outage(self) -> str | None:
        return self._connection.outage

    async def add_records(self, encoded: Mapping[str, bytes]) -> None:
        pairs, has_stored_some = iter(encoded.items()), False
        while some := list(itertools.islice(pairs, _RECORDS_PER_SCRIPT)):
            try:
                await self._script("add", *itertools.chain.from_iterable(some))
            except StoreError as error:
                error.may_have_worked |= has_stored_some  # or those could count as dropped too
                raise
            has_stored_some = True

    async def record(self, request_id: str) -> bytes | None:
        key = history_key(self._address, "records")
        found = await self._connection.ask("HGET", key, request_id.encode(errors="replace"))
        return cast("bytes | None", found)

    async def claim_roll_up(self, at_least: int) -> bool:
        # This is asked every few seconds, so it is also where an emptied Redis is noticed.
        known, self._mark = self._mark, await self._script("mark", os.urandom(8).hex())
        if known not in (None, self._mark):
            self.damage.report(f"{self._address} has lost the gateway's keys.")
        return bool(await self._script("claim", at_least))

    async def put_entries(self, entries: list[Entry], *, only_new: bool = False) -> None:
        for at in range(0, len(entries), _ENTRIES_AT_ONCE):
            some = entries[at : at + _ENTRIES_AT_ONCE]
            await self._connection.run(*(self._put_command(entry, only_new) for entry in some))

    async def entry(self, kind: EntryKind, key: str) -> bytes | None:
        name = entry_key(self._address, kind, key)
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
                b"[" + period_start(span, 0),
                b"(" + period_start(span, before),
            )
        ]
        if await self._script("prune", records_before, ID_STARTS_AT, *ranges):
            return True
        counts = await self._script("count", max_records, TEAM_ENDS_AT)
        held = dict(zip(map(bytes.decode, counts[::2]), counts[1::2], strict=True))
        is_more = False
        for team, count in excess_records(held, max_records, team_id(NO_TEAM)).items():
            kept = held[team] - count
            is_more |= bool(await self._script("cut", team, kept, ID_STARTS_AT))
        return is_more

    async def _script(self, operation: str, *arguments: Any) -> Any:
        (result,) = await self._connection.run(history_call(self._address, operation, *arguments))
        return result

    def _put_command(self, entry: Entry, only_new: bool) -> tuple[Any, ...]:
        kind, ttl_ms = entry.kind, max(1, int((entry.expires_at - time.time()) * 1000))
        condition = ["NX"] * only_new
        if not kind.room:
            name = entry_key(self._address, kind, entry.key)
            return ("SET", name, entry.value, "PX", ttl_ms, *condition)
        arguments = (entry.key, entry.value, ttl_ms, entry.size, kind.room, entry.team, *condition)
        return ("EVAL", _PUT_WITHIN_ROOM, 1, self._address.key(kind.name), *arguments)


class RedisRows:
    def __init__(self, connection: RedisConnection, name: str) -> None:
        self._connection = connection
        self._key = connection.address.key(name, "1:")  # the format's version

    async def changed_since(self, revision: int) -> list[Row]:
        rows = await self._call("changed_since", revision)
        return [Row(name.decode(), int(float(at)), body) for name, at, body in rows]

    async def get(self, row_id: str) -> Row | None:
        revision, body = await self._call("get", row_id)
        return Row(row_id, int(float(revision)), body) if float(revision) else None

    async def replace(self, row_id: str, revision: int, body: bytes) -> int | None:
        now = time.time_ns() // 1000
        new = await self._call("replace", row_id, revision, body, now, KEPT_S * 10**6)
        return int(new) if new else None

    async def spend(self, row_id: str, tokens: int, allowed: int | None) -> bool:
        limit = () if allowed is None else (allowed,)
        return bool(await self._call("spend", row_id, int(time.time() // 60), tokens, *limit))

    async def claim(self, key: str, ttl_s: float) -> bool:
        command = ("SET", f"{self._key}claim:{key}", 1, "NX", "EX", max(1, int(ttl_s)))
        return bool((await self._connection.run(command))[0])

    async def is_claimed(self, key: str) -> bool:
        return bool((await self._connection.run(("EXISTS", f"{self._key}claim:{key}")))[0])

    async def _call(self, operation: str, *arguments: Any) -> Any:
        (result,) = await self._connection.run(
            ("EVAL", _ROWS_SCRIPT, 1, self._key, operation, *arguments)
        )
        return result
