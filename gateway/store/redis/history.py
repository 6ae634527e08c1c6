"""Reading Redis for reports, and keeping its rollups."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import msgspec
import redis
import redis.retry
from redis import exceptions

from gateway.records.record import Record, decode_record
from gateway.records.rollup import Group, Rollup
from gateway.records.summing import rollups_by_period
from gateway.store.base import EntryKind, StoreError
from gateway.store.redis import layout
from gateway.store.redis.address import FAILURES, RedisAddress
from gateway.store.sampling import rarest, rarity_of

T = TypeVar("T")

_TIMEOUT_S = 10
_ROLLED_AT_ONCE = 20_000
_PER_CALL = 200  # Redis does one thing at a time, and requests wait for their limits meanwhile
_STAMP_SIZE = 12
_decode_group = msgspec.json.Decoder(Group).decode


class _Session:
    def __init__(self, client: Any, address: RedisAddress) -> None:
        self._client = client
        self._address = address

    def call(self, command: str, key: str, *arguments: Any) -> Any:
        return self._client.execute_command(
            command, layout.history_key(self._address, key), *arguments
        )

    def script(self, operation: str, *arguments: Any) -> Any:
        return self._client.execute_command(
            *layout.history_call(self._address, operation, *arguments)
        )

    def entry(self, kind: EntryKind, key: str) -> Any:
        return self._client.execute_command("GET", layout.entry_key(self._address, kind, key))

    def values(self, key: str, fields: Sequence[bytes]) -> Iterator[bytes | None]:
        for some in _in_parts(fields):
            yield from self.call("HMGET", key, *some)

    def records(self, ids: Sequence[bytes]) -> list[Record]:
        return [decode_record(body) for body in self.values("records", ids) if body]


@dataclass(frozen=True)
class RedisHistory:
    address: RedisAddress

    def __str__(self) -> str:
        return str(self.address)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator["RedisSnapshot"]:
        with self._session() as session:
            name = os.urandom(8).hex()
            yield RedisSnapshot(session, *session.script("look", -1, name))
            session.call("ZREM", "readers", name)

    def roll_up(self) -> None:
        with self._session() as session:
            while _roll_up_batch(session) == _ROLLED_AT_ONCE:
                pass
            session.call("DEL", "rolling-up")

    @contextlib.contextmanager
    def _session(self) -> Iterator[_Session]:
        address = self.address
        try:
            with contextlib.ExitStack() as stack:
                client = stack.enter_context(address.client(redis, _TIMEOUT_S))
                if address.mode == "server" and _is_cluster_node(client):
                    client = stack.enter_context(address.client(redis, _TIMEOUT_S, is_cluster=True))
                yield _Session(client, address)
        except FAILURES as error:
            raise StoreError(address.problem(error)) from None


def _is_cluster_node(client: Any) -> bool:
    with contextlib.suppress(exceptions.NoPermissionError):
        return bool(client.info("cluster").get("cluster_enabled"))
    return False


def _roll_up_batch(session: _Session) -> int:
    version, ids = session.script("look", _ROLLED_AT_ONCE - 1)
    if not ids:
        return 0
    records = session.records(ids)
    for some in _in_parts(records):  # listing one twice changes nothing, so this needs no lock
        timed = [(record.at, layout.listing_of(record)) for record in some]
        session.call("ZADD", "by-time", *itertools.chain.from_iterable(timed))
        session.call("ZADD", "listings", *(part for _, name in timed for part in (0, name)))
    fresh = rollups_by_period(records, time.time())
    names = [layout.rollup_name(*key) for key in fresh]
    merged: list[bytes] = []
    for name, rollup, stored in zip(
        names, fresh.values(), session.values("rollups", names), strict=True
    ):
        if stored:
            rollup.merge(Rollup.decode(stored[_STAMP_SIZE:]))
        merged += (name, rollup.encode())
    # If another worker got there first, it goes on from there.
    return len(ids) if session.script("commit", version, len(ids), *merged) else 0


class RedisSnapshot:
    def __init__(self, session: _Session, version: int, loose_ids: list[bytes]) -> None:
        self._session = session
        self._version = version
        self._loose_ids = loose_ids

    def rollups(
        self, span: int, since: float, until: float, team: str | None
    ) -> Iterator[tuple[int, Group, bytes]]:
        first, end = (layout.period_start(span, math.ceil(min(t, 9e11))) for t in (since, until))
        names = self._session.call("ZRANGEBYLEX", "periods", b"[" + first, b"(" + end)
        groups = {name: _decode_group(name[layout.GROUP_STARTS_AT :]) for name in names}
        names = [name for name in names if team is None or groups[name].team == team]
        for name, stored in zip(names, self._session.values("rollups", names), strict=True):
            if body := self._as_it_was(name, stored):
                yield int(name[6 : layout.GROUP_STARTS_AT]), groups[name], body

    def loose_records(self, since: float, until: float, team: str | None) -> Iterator[Record]:
        return (record for record in self._loose if _is_within(record, since, until, team))

    def rolled_records(
        self, since: float, until: float, team: str | None, limit: int
    ) -> list[Record] | None:
        period = (since, f"({until}", "LIMIT", 0, limit + 1)
        listings = self._session.call("ZRANGEBYSCORE", "by-time", *period)
        if len(listings) > limit or since <= float(self._session.call("GET", "pruned-until") or -1):
            return None
        return [r for r in self._listed(listings) if _is_within(r, since, until, team)]

    def sample(self, since: float, until: float, team: str, size: int) -> list[Record]:
        loose = list(self.loose_records(since, until, team))

        def with_rarity(rarity: int, most: int) -> list[Record]:
            first, end = (layout.listing_start(team, rarity, at) for at in (since, until))
            period = (f"[{first}", f"({end}", "LIMIT", 0, most)
            listed = self._listed(self._session.call("ZRANGEBYLEX", "listings", *period))
            return [*listed, *(record for record in loose if rarity_of(record.id) == rarity)][:most]

        return rarest(size, with_rarity)

    def record(self, request_id: str) -> Record | None:
        return next(iter(self._session.records([request_id.encode(errors="replace")])), None)

    def entry(self, kind: EntryKind, key: str) -> bytes | None:
        return cast("bytes | None", self._session.entry(kind, key))

    @cached_property
    def _loose(self) -> list[Record]:
        return self._session.records(self._loose_ids)

    @cached_property
    def _is_loose(self) -> set[bytes]:
        return set(self._loose_ids)

    def _listed(self, listings: list[bytes]) -> list[Record]:
        ids = (listing[layout.ID_STARTS_AT :] for listing in listings)
        return self._session.records([one for one in ids if one not in self._is_loose])

    def _as_it_was(self, name: bytes, stored: bytes | None) -> bytes:
        """A rollup that has changed since holds records that this snapshot counts as loose."""
        while stored and int(stamp := stored[:_STAMP_SIZE]) > self._version:
            stored = self._session.call("HGET", f"replaced:{stamp.decode()}", name)
            if stored is None:
                raise StoreError("the records changed while they were being read; try again")
        return (stored or b"")[_STAMP_SIZE:]


def _is_within(record: Record, since: float, until: float, team: str | None) -> bool:
    return since <= record.at < until and team in (None, record.team or "")


def _in_parts(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + _PER_CALL] for at in range(0, len(items), _PER_CALL))
