"""The history in Redis: the names of its keys, reading it for reports, and keeping its rollups.

A listing is a record's entry in a sorted set: its team, rarity, time and id, in one string.
"""

import contextlib
import hashlib
import itertools
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, TypeVar, cast

import msgspec
import redis
import redis.retry
from redis import exceptions

from gateway.records.record import Record, is_readable, read_record
from gateway.records.rollup import Group, Rollup
from gateway.records.search import Query
from gateway.records.summing import by_group, rollups_by_period
from gateway.store.base import EntryKind, StoreError, rarest, rarity_of
from gateway.store.redis.address import FAILURES, RedisAddress

T = TypeVar("T")

# Offsets in a record's listing, and in a rollup's name.
TEAM_ENDS_AT, ID_STARTS_AT = 16, 31
_GROUP_STARTS_AT = 18

_TIMEOUT_S = 10
_ROLLED_AT_ONCE = 20_000
_PER_CALL = 200  # Redis does one thing at a time, and requests wait for their limits meanwhile
_ROLLUPS_PER_CALL = 1000  # which take it about 15 ms
_STAMP_SIZE = 12
_decode_group = msgspec.json.Decoder(Group).decode
_SCRIPT = files(__package__).joinpath("history.lua").read_text()


def history_key(address: RedisAddress, name: str) -> str:
    return address.key("history", name)


def history_call(address: RedisAddress, operation: str, *arguments: Any) -> tuple[Any, ...]:
    return ("EVAL", _SCRIPT, 1, history_key(address, ""), operation, *arguments)


def entry_key(address: RedisAddress, kind: EntryKind, key: str) -> str:
    if kind.room:
        return address.key(kind.name, f"entry:{key}")
    return f"{address.prefix}{kind.name}:{key}"  # spread over a Cluster


def team_id(team: str) -> str:
    return hashlib.blake2b(team.encode(errors="replace"), digest_size=8).hexdigest()


def _listing_start(team: str, rarity: int, at: float) -> str:
    """Listings sort by team, rarity and time, which makes a uniform sample a few ranges."""
    return f"{team_id(team)}{rarity:02}{int(min(max(at, 0), 9e9) * 1000):013}"


def _listing_of(record: Record) -> str:
    return _listing_start(record.team or "", rarity_of(record.id), record.at) + record.id


def period_start(span: int, start: float) -> bytes:
    return b"%06d%012d" % (span, min(max(start, 0), 9e11))


def rollup_name(span: int, start: int, group: Group) -> bytes:
    return period_start(span, start) + msgspec.json.encode(group)


class HistorySession:
    """Blocking calls on the keys of the history."""

    def __init__(self, client: Any, address: RedisAddress) -> None:
        self._client = client
        self._address = address

    def call(self, command: str, key: str, *arguments: Any) -> Any:
        return self._client.execute_command(command, history_key(self._address, key), *arguments)

    def script(self, operation: str, *arguments: Any) -> Any:
        return self._client.execute_command(*history_call(self._address, operation, *arguments))

    def entry(self, kind: EntryKind, key: str) -> Any:
        return self._client.execute_command("GET", entry_key(self._address, kind, key))

    def values(self, key: str, fields: Sequence[bytes]) -> Iterator[bytes | None]:
        for some in _in_parts(fields):
            yield from self.call("HMGET", key, *some)

    def records(self, ids: Sequence[bytes]) -> list[Record]:
        found = zip(ids, self.values("records", ids), strict=True)
        return [read_record(one.decode(errors="replace"), body) for one, body in found if body]

    def list_records(self, records: Sequence[Record]) -> None:
        """Add the records to the indexes. Doing so twice changes nothing, so it needs no lock."""
        for some in _in_parts(records):
            timed = [(record.at, _listing_of(record)) for record in some]
            self.call("ZADD", "by-time", *itertools.chain.from_iterable(timed))
            self.call("ZADD", "listings", *(part for _, name in timed for part in (0, name)))

    def merged(self, rollups: dict[bytes, Rollup]) -> list[bytes]:
        """Add the stored rollups of the same names to these, and return name, body, name, ..."""
        merged: list[bytes] = []
        for name, stored in zip(rollups, self.values("rollups", list(rollups)), strict=True):
            if stored:
                rollups[name].merge(Rollup.decode(stored[_STAMP_SIZE:]))
            merged += (name, rollups[name].encode())
        return merged


@dataclass(frozen=True)
class RedisHistory:
    address: RedisAddress

    def __str__(self) -> str:
        return str(self.address)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator["RedisSnapshot"]:
        with self.session() as session:
            name = os.urandom(8).hex()
            yield RedisSnapshot(session, *session.script("look", -1, name))
            session.call("ZREM", "readers", name)

    def roll_up(self) -> None:
        with self.session() as session:
            while _roll_up_batch(session) == _ROLLED_AT_ONCE:
                pass
            session.call("DEL", "rolling-up")

    @contextlib.contextmanager
    def session(self) -> Iterator[HistorySession]:
        address = self.address
        try:
            with contextlib.ExitStack() as stack:
                client = stack.enter_context(address.client(redis, _TIMEOUT_S))
                if address.mode == "server" and _is_cluster_node(client):
                    client = stack.enter_context(address.client(redis, _TIMEOUT_S, is_cluster=True))
                yield HistorySession(client, address)
        except FAILURES as error:
            raise StoreError(address.problem(error)) from None


def _is_cluster_node(client: Any) -> bool:
    with contextlib.suppress(exceptions.NoPermissionError):
        return bool(client.info("cluster").get("cluster_enabled"))
    return False


def _roll_up_batch(session: HistorySession) -> int:
    version, ids = session.script("look", _ROLLED_AT_ONCE - 1)
    if not ids:
        return 0
    records = session.records(ids)
    session.list_records(records)
    loose = ids
    for uncounted, rollups in _in_short_commits(records):
        left = [one for one in loose if one.decode(errors="replace") in uncounted]
        arguments = (version, len(loose), len(left), *reversed(left), *session.merged(rollups))
        if not session.script("commit", *arguments):
            return 0  # another worker got there first, and goes on from there
        version, loose = version + 1, left
    return len(ids)


def _in_short_commits(records: list[Record]) -> Iterator[tuple[set[str], dict[bytes, Rollup]]]:
    """Yield the rollups a few groups at a time, each time with the ids that are still loose."""
    names: defaultdict[Group, dict[bytes, Rollup]] = defaultdict(dict)
    for (span, start, group), rollup in rollups_by_period(records, time.time()).items():
        names[group][rollup_name(span, start, group)] = rollup
    left = {record.id for record in records}
    part: dict[bytes, Rollup] = {}
    for group, members in by_group(records).items():
        if part and len(part) + len(names[group]) > _ROLLUPS_PER_CALL:
            yield left, part
            part = {}
        part |= names[group]
        left.difference_update(record.id for record in members)
    yield left, part


class RedisSnapshot:
    def __init__(self, session: HistorySession, version: int, loose_ids: list[bytes]) -> None:
        self._session = session
        self._version = version
        self._loose_ids = loose_ids

    def rollups(
        self, span: int, since: float, until: float, team: str | None
    ) -> Iterator[tuple[int, Group, bytes]]:
        first, end = (period_start(span, math.ceil(min(t, 9e11))) for t in (since, until))
        names = self._session.call("ZRANGEBYLEX", "periods", b"[" + first, b"(" + end)
        groups = {name: _decode_group(name[_GROUP_STARTS_AT:]) for name in names}
        names = [name for name in names if team is None or groups[name].team == team]
        for name, stored in zip(names, self._session.values("rollups", names), strict=True):
            if body := self._body_at_snapshot(name, stored):
                yield int(name[6:_GROUP_STARTS_AT]), groups[name], body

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
        loose = [r for r in self._loose_by_team.get(team, ()) if since <= r.at < until]

        def with_rarity(rarity: int, most: int) -> list[Record]:
            first, end = (_listing_start(team, rarity, at) for at in (since, until))
            period = (f"[{first}", f"({end}", "LIMIT", 0, most)
            listed = self._listed(self._session.call("ZRANGEBYLEX", "listings", *period))
            return [*listed, *(record for record in loose if rarity_of(record.id) == rarity)][:most]

        return rarest(size, with_rarity)

    def search(self, query: Query) -> Iterator[tuple[float, list[Record]]]:
        yield math.inf, [r for r in self._loose if query.matches(r) and is_readable(r)]
        whose, seen = b"" if query.team is None else team_id(query.team).encode(), set[bytes]()
        latest, skipped = min(query.until, 9e11), 0
        while page := self._session.call(
            *("ZREVRANGEBYSCORE", "by-time", latest, query.since, "LIMIT", skipped, _PER_CALL * 5)
        ):
            listings = [name for name in page if name.startswith(whose) and name not in seen]
            records = [r for r in self._listed(listings) if query.matches(r) and is_readable(r)]
            yield latest, records
            # The next page begins at this one's last time, which other records may share.
            last_at = float(self._session.call("ZSCORE", "by-time", page[-1]) or 0)
            latest, skipped = last_at, skipped + len(page) if last_at == latest else 1
            seen = set(page)

    def record(self, request_id: str) -> Record | None:
        found = self._session.records([request_id.encode(errors="replace")])
        return next(filter(is_readable, found), None)

    def entry(self, kind: EntryKind, key: str) -> bytes | None:
        return cast("bytes | None", self._session.entry(kind, key))

    @cached_property
    def _loose(self) -> list[Record]:
        return self._session.records(self._loose_ids)

    @cached_property
    def _loose_by_team(self) -> dict[str, list[Record]]:
        teams: dict[str, list[Record]] = {}
        for record in self._loose:
            teams.setdefault(record.team or "", []).append(record)
        return teams

    @cached_property
    def _is_loose(self) -> set[bytes]:
        return set(self._loose_ids)

    def _listed(self, listings: list[bytes]) -> list[Record]:
        ids = (listing[ID_STARTS_AT:] for listing in listings)
        return self._session.records([one for one in ids if one not in self._is_loose])

    def _body_at_snapshot(self, name: bytes, stored: bytes | None) -> bytes:
        """Go back to the snapshot's version: a newer one would count its loose records twice."""
        while stored and (stamp := stored[:_STAMP_SIZE]).isdigit():
            if int(stamp) <= self._version:
                return stored[_STAMP_SIZE:]
            stored = self._session.call("HGET", f"replaced:{stamp.decode()}", name)
            if stored is None:
                raise StoreError("the records changed while they were being read; try again")
        return stored or b""  # with no stamp it is damaged, and its reader will count it


def _is_within(record: Record, since: float, until: float, team: str | None) -> bool:
    return since <= record.at < until and team in (None, record.team or "")


def _in_parts(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + _PER_CALL] for at in range(0, len(items), _PER_CALL))
