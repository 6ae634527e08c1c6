"""What a search of the records asks for, and the terms by which a store can skip most of them."""

import hashlib
import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gateway.records.record import Record

_SLOW_FROM = 5  # 32 ms, as a power of two. Nearly every request is slower than that.


def user_hash(user_id: str) -> str:
    """What a record holds in place of an end user's id."""
    return hashlib.sha256(user_id.encode(errors="replace")).hexdigest()[:16]


class Searchable(msgspec.Struct, gc=False):
    """The part of a record that a search looks at, which is quicker to decode than all of it."""

    at: float
    team: str | None = None
    key: str | None = None
    user: str | None = None
    label: str | None = None
    status: int | None = None
    outcome: str | None = None
    total_ms: float | None = None
    spent_on: str | None = None


decode_searchable = msgspec.json.Decoder(Searchable).decode


class Query(NamedTuple):
    since: float = 0
    until: float = math.inf
    team: str | None = None  # None for every team
    key: str | None = None
    user: str | None = None  # the id or its hash
    label: str | None = None
    status: str | None = None  # such as `429`, `5xx` or `error`
    slower_than_ms: float | None = None

    def matches(self, record: Searchable | Record) -> bool:
        return (
            self.since <= record.at < self.until
            and self.team in (None, record.team or "")
            and self.key in (None, record.key)
            and self.label in (None, record.label)
            and (self.status is None or self.status in _statuses(record))
            and (self.slower_than_ms is None or (record.total_ms or 0) > self.slower_than_ms)
            and not record.spent_on
            and (self.user is None or (bool(record.user) and record.user in self._users()))
        )

    def terms(self) -> list[list[bytes]]:
        """A group of records can hold a match only if it has one term of each list."""
        team = "" if self.team is None else f"{self.team} "
        wanted = [[f"team {self.team}"]] if self.team is not None else []
        wanted += [[f"key {self.key}"]] if self.key else []
        wanted += [[f"label {self.label}"]] if self.label else []
        wanted += [[f"user {user}" for user in self._users()]] if self.user else []
        wanted += [[f"{team}status {self.status}"]] if self.status else []
        if team and (power := _power_of(self.slower_than_ms)) >= _SLOW_FROM:
            wanted.append([f"{team}slow {power}"])
        return [list(map(_hashed, choices)) for choices in wanted]

    def _users(self) -> tuple[str, str]:
        return self.user or "", user_hash(self.user or "")


def terms_of(records: Iterable[Searchable]) -> bytes:
    """Four bytes for each term. A false match only makes a search read the group."""
    terms: set[str] = set()
    slowest: dict[str, float] = {}
    endings: dict[tuple[str, int | None, str | None], Searchable] = {}
    for record in records:
        team = record.team or ""
        slowest[team] = max(slowest.get(team, 0), record.total_ms or 0)
        endings[team, record.status, record.outcome] = record
        terms.update((f"key {record.key}", f"label {record.label}", f"user {record.user}"))
    for (team, _, _), record in endings.items():
        terms.update(f"{whose}status {s}" for s in _statuses(record) for whose in ("", f"{team} "))
    for team, ms in slowest.items():
        terms.add(f"team {team}")
        terms.update(f"{team} slow {power}" for power in range(_SLOW_FROM, _power_of(ms) + 1))
    return b"".join(map(_hashed, terms))


def _statuses(record: Searchable | Record) -> tuple[str, str, str | None]:
    return str(record.status), f"{(record.status or 0) // 100}xx", record.outcome


def _power_of(ms: float | None) -> int:
    return int(math.log2(min(max(ms or 0, 1), 2**40)))


def _hashed(term: str) -> bytes:
    return zlib.crc32(term.encode(errors="replace")).to_bytes(4)
