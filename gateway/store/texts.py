"""Keeping users' text, where a rule asks for it: in files of their own, bounded, and not for long.

Each kind of row has one file on the replica that answered. None of it goes to Redis.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from gateway.runtime.log_once import LogOnce
from gateway.settings import MB
from gateway.store.base import StoreError, excess
from gateway.store.sqlite.database import last_to_evict, open_database, translating_errors
from gateway.wire.jsoncodec import Json, decode, encode

log = logging.getLogger(__name__)

SWEEP_INTERVAL_S = 60.0
MAX_ROWS = 20_000  # in each file
MAX_PAIR_SIZE = 256 * 1024

# The table is called `pairs` whatever it holds, because that is part of the stored format.
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS pairs (seq INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL,"
    " expires_at REAL NOT NULL, team TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX IF NOT EXISTS pairs_by_expiry ON pairs (expires_at)",
)
_SIZES_INDEX = "CREATE INDEX IF NOT EXISTS sizes_by_team ON pairs (team, length(body))"


class StoredRequest(msgspec.Struct):
    """What every row begins with."""

    id: str  # of the client's request
    at: float
    team: str
    rule: str
    api: str
    request: Json  # as the client sent it


R = TypeVar("R", bound=StoredRequest)


class TextStore(Generic[R]):
    """Its methods block, so the server calls them in a thread."""

    file_name: ClassVar[str]
    row_type: type[R]
    max_row_size: ClassVar[int] = MB
    max_size: ClassVar[int] = 1024 * MB

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / self.file_name

    def add(self, row: R, retention_s: float) -> None:
        self.add_all([(row, retention_s)])

    def add_all(self, rows: Sequence[tuple[R, float]]) -> None:
        """Store rows, each with its retention in seconds. A row that is too large is left out."""
        values = [
            (row.at, row.at + retention_s, row.team, body)
            for row, retention_s in rows
            if len(body := encode(row)) <= self.max_row_size
        ]
        if values:
            with self._connected() as db:
                db.execute(_SIZES_INDEX)
                sql = "INSERT INTO pairs (at, expires_at, team, body) VALUES (?, ?, ?, ?)"
                db.executemany(sql, values)
                self._make_room(db)

    def scan(self, since: float = 0, team: str | None = None) -> Iterator[R]:
        """Oldest first and row by row, so that a slow reader never holds up the server."""
        sql = (
            "SELECT seq, body FROM pairs WHERE seq > ?1 AND at >= ?2 AND expires_at > ?3"
            " AND (?4 IS NULL OR team = ?4) ORDER BY seq LIMIT 1"
        )
        if self.path.exists():
            with self._connected() as db:
                seq = 0
                while rows := db.execute(sql, (seq, since, time.time(), team)).fetchall():
                    seq, body = rows[0]
                    try:
                        row = msgspec.convert(decode(body), self.row_type)
                    except ValueError:
                        log.warning("Row %d of %s cannot be read, and is skipped.", seq, self.path)
                    else:
                        yield row

    def expire(self) -> None:
        if self.path.exists():
            with self._connected() as db:
                db.execute("DELETE FROM pairs WHERE expires_at <= ?", (time.time(),))

    def _make_room(self, db: sqlite3.Connection) -> None:
        """Evict the oldest rows of the largest teams, to keep within the rows and the bytes."""
        for size, room in (("1", MAX_ROWS), ("length(body)", self.max_size)):
            held = dict(db.execute(f"SELECT team, sum({size}) FROM pairs GROUP BY team"))
            for team, amount in excess(held, room).items():
                sql = f"SELECT seq, {size} FROM pairs NOT INDEXED WHERE team = ? ORDER BY seq"
                last = last_to_evict(db.execute(sql, [team]), amount)
                db.execute(
                    "DELETE FROM pairs NOT INDEXED WHERE team = ? AND seq <= ?", (team, last)
                )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with translating_errors(self.path):
            # Expired text must leave the disk, so deleted rows are overwritten and there is no WAL.
            db = open_database(self.path, (_SCHEMA,), "secure_delete = ON", wal=False)
            with contextlib.closing(db), db:
                yield db


async def keep_expiring(*stores: TextStore[Any]) -> None:
    """Runs whatever the policy says, since stored text outlives the rule that asked for it."""
    message = "Text that has expired cannot be deleted: %s"
    failures = {store: LogOnce(log.warning, message, per_cause=True) for store in stores}
    while True:
        for store, failure in failures.items():
            try:
                if store.path.exists():
                    await asyncio.to_thread(store.expire)
                failure.clear()
            except (StoreError, OSError) as error:
                failure.report(error)
        await asyncio.sleep(SWEEP_INTERVAL_S)


# The kinds of text that a rule can have stored


class Side(msgspec.Struct):
    model: str
    answer: str
    total_ms: float | None  # from sending the request


class Pair(StoredRequest):
    """Both tiers' answers, from `route.shadow`."""

    served: str  # the tier whose answer the client got
    small: Side
    large: Side
    headers: dict[str, str] = msgspec.field(default_factory=dict)  # as in `Captured`


class PairStore(TextStore[Pair]):
    file_name = "shadow.sqlite3"
    row_type = Pair
    max_row_size = MAX_PAIR_SIZE
    max_size = MAX_ROWS * MAX_PAIR_SIZE


class TrialPair(StoredRequest):
    """A judged pair of a trial, from a rule with `capture`. By default only lost ones are kept."""

    trial: str
    on: Side
    control: Side
    score: int = -1  # for the levers


class TrialPairStore(TextStore[TrialPair]):
    file_name = "lost-pairs.sqlite3"
    row_type = TrialPair


class Captured(StoredRequest):
    """A request and the answer that its client got, from `capture`."""

    headers: dict[str, str]  # those that choose its rule or steer a lever
    label: str | None
    levers: dict[str, str]  # as in `x-gateway-levers`
    served: Side


class CaptureStore(TextStore[Captured]):
    file_name = "captured.sqlite3"
    row_type = Captured


TEXT_STORES = (PairStore, TrialPairStore, CaptureStore)
