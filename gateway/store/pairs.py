"""The pairs of answers from shadow traffic. They hold text, so they have a file of their own."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gateway.store.base import StoreError
from gateway.wire.jsoncodec import Json, decode, encode

FILE_NAME = "shadow.sqlite3"
MAX_PAIR_SIZE = 256 * 1024
MAX_PAIRS = 20_000

_VERSION = 1
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS pairs (seq INTEGER PRIMARY KEY AUTOINCREMENT, at REAL NOT NULL,"
    " expires_at REAL NOT NULL, team TEXT NOT NULL, body BLOB NOT NULL)",
    "CREATE INDEX IF NOT EXISTS pairs_by_expiry ON pairs (expires_at)",
    f"PRAGMA user_version = {_VERSION}",
)


class Side(msgspec.Struct):
    model: str
    answer: str
    total_ms: float | None  # from sending the request


class Pair(msgspec.Struct):
    id: str  # of the client's request
    at: float
    team: str
    rule: str
    api: str
    request: Json  # as the client sent it
    served: str  # the tier whose answer the client got
    small: Side
    large: Side


class PairStore:
    """Its methods block, so the server calls them in a thread."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FILE_NAME

    def add(self, pair: Pair, retention_s: float) -> None:
        if len(body := encode(pair)) > MAX_PAIR_SIZE:
            return
        with self._connected() as db:
            added = db.execute(
                "INSERT INTO pairs (at, expires_at, team, body) VALUES (?, ?, ?, ?)",
                (pair.at, pair.at + retention_s, pair.team, body),
            )
            db.execute("DELETE FROM pairs WHERE seq <= ? - ?", (added.lastrowid, MAX_PAIRS))

    def scan(self, since: float = 0, team: str | None = None) -> Iterator[Pair]:
        """Row by row, so that a slow reader never keeps the server from writing."""
        sql = (
            "SELECT seq, body FROM pairs WHERE seq > ?1 AND at >= ?2 AND expires_at > ?3"
            " AND (?4 IS NULL OR team = ?4) ORDER BY seq LIMIT 1"
        )
        if self.path.exists():
            with self._connected() as db:
                seq = 0
                while rows := db.execute(sql, (seq, since, time.time(), team)).fetchall():
                    seq, body = rows[0]
                    yield msgspec.convert(decode(body), Pair)

    def expire(self) -> None:
        if self.path.exists():
            with self._connected() as db:
                db.execute("DELETE FROM pairs WHERE expires_at <= ?", (time.time(),))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)
            with contextlib.closing(sqlite3.connect(self.path, timeout=5)) as db, db:
                db.execute("PRAGMA secure_delete = ON")  # expired text leaves the file too
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > _VERSION:
                    raise StoreError(f"{self.path} was written by a newer gateway")
                for statement in _SCHEMA if version < _VERSION else ():
                    db.execute(statement)
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{self.path}: {error}") from error
