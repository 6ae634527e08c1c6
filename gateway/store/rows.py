"""Small rows that all workers and replicas edit by compare-and-swap: the interface, and SQLite's.

Trials, notices, spending and the present state of backends each have one such store.
"""

import sqlite3
import time
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from gateway.store.base import Damage
from gateway.store.sqlite.database import SqliteThread, open_database

KEPT_S = 90 * 86400  # after a row's last write. Workers rewrite the rows in use every day.

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS rows (id TEXT PRIMARY KEY, revision INTEGER NOT NULL,"
    " body BLOB NOT NULL)",
    "CREATE INDEX IF NOT EXISTS rows_by_revision ON rows (revision)",
    "CREATE TABLE IF NOT EXISTS spent (id TEXT, minute INTEGER, tokens INTEGER NOT NULL,"
    " PRIMARY KEY (id, minute))",
    "CREATE TABLE IF NOT EXISTS claims (key TEXT PRIMARY KEY, expires_at REAL NOT NULL)",
    "CREATE INDEX IF NOT EXISTS claims_by_expiry ON claims (expires_at)",
)


class Row(NamedTuple):
    id: str
    revision: int  # the microsecond of its last write, raised if needed to exceed all earlier ones
    body: bytes


class SpendRow(msgspec.Struct):
    """The body of a row of spending: what one worker has spent for one team."""

    team: str
    dollars: dict[int, float]  # by the number of the day since 1970
    version: int = 1


class Hold(msgspec.Struct, frozen=True):
    """An estimate that counts in those rows until the real cost is known."""

    day: int
    dollars: float


class RowStore(Protocol):
    async def changed_since(self, revision: int) -> list[Row]: ...

    async def get(self, row_id: str) -> Row | None: ...

    async def replace(self, row_id: str, revision: int, body: bytes) -> int | None:
        """Return the new revision, or None if the row is not at `revision` (0 for a new row)."""

    async def spend(self, row_id: str, tokens: int, allowed: int | None) -> bool:
        """Count tokens, unless they would take the last hour past what is allowed."""

    async def claim(self, key: str, ttl_s: float) -> bool:
        """Whether this is the first to ask for the key."""


class SqliteRows:
    def __init__(self, data_dir: Path, name: str) -> None:
        self._path = data_dir / f"{name}.sqlite3"
        self._thread = SqliteThread(self._path, _connect, Damage())

    async def changed_since(self, revision: int) -> list[Row]:
        if not self._path.exists():  # a gateway with no trials makes no file
            return []
        sql = "SELECT id, revision, body FROM rows WHERE revision > ? ORDER BY revision"
        return await self._thread.run(lambda db: [Row(*r) for r in db.execute(sql, [revision])])

    async def get(self, row_id: str) -> Row | None:
        sql = "SELECT id, revision, body FROM rows WHERE id = ?"
        row = await self._thread.run(lambda db: db.execute(sql, [row_id]).fetchone())
        return Row(*row) if row else None

    async def replace(self, row_id: str, revision: int, body: bytes) -> int | None:
        def write(db: sqlite3.Connection) -> int | None:
            db.execute("BEGIN IMMEDIATE")
            found = db.execute("SELECT revision FROM rows WHERE id = ?", [row_id]).fetchone()
            if (found[0] if found else 0) != revision:
                return None
            (last,) = db.execute("SELECT coalesce(max(revision), 0) FROM rows").fetchone()
            new: int = max(last + 1, time.time_ns() // 1000)
            db.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", (row_id, new, body))
            db.execute("DELETE FROM rows WHERE revision < ?", [new - KEPT_S * 10**6])
            return new

        return await self._thread.run(write)

    async def spend(self, row_id: str, tokens: int, allowed: int | None) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            minute = int(time.time() // 60)
            db.execute("BEGIN IMMEDIATE")
            db.execute("DELETE FROM spent WHERE minute < ?", [minute - 60])
            sql = "SELECT total(tokens) FROM spent WHERE id = ?"
            if allowed is not None and db.execute(sql, [row_id]).fetchone()[0] + tokens > allowed:
                return False
            db.execute(
                "INSERT INTO spent VALUES (?1, ?2, ?3)"
                " ON CONFLICT (id, minute) DO UPDATE SET tokens = tokens + ?3",
                (row_id, minute, tokens),
            )
            return True

        return await self._thread.run(write)

    async def claim(self, key: str, ttl_s: float) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            db.execute("DELETE FROM claims WHERE expires_at < ?", [time.time()])
            sql = "INSERT OR IGNORE INTO claims VALUES (?, ?)"
            return db.execute(sql, (key, time.time() + ttl_s)).rowcount == 1

        return await self._thread.run(write)

    async def aclose(self) -> None:
        await self._thread.close()


def _connect(path: Path) -> sqlite3.Connection:
    return open_database(path, (_SCHEMA,), "synchronous = NORMAL")
