"""The store in one SQLite file, which workers and the command line share."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.store.base import Entry, StoreError
from gateway.timing.record import Record, decode_record

T = TypeVar("T")

FILE_NAME = "gateway.sqlite3"
# `PRAGMA user_version` counts the steps applied. A released step never changes; add another.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE records (id TEXT NOT NULL UNIQUE, at REAL NOT NULL, team TEXT,"
        " body TEXT NOT NULL)",
        "CREATE INDEX records_by_time ON records (at)",
        "CREATE TABLE entries (seq INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL,"
        " key TEXT NOT NULL, value BLOB NOT NULL, expires_at REAL NOT NULL, UNIQUE (kind, key))",
        "CREATE INDEX entries_by_expiry ON entries (expires_at)",
        "CREATE INDEX entries_in_order ON entries (kind, seq)",
    ),
)
_BATCH = 5000


class SqliteStore:
    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FILE_NAME
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._connection: sqlite3.Connection | None = None

    async def add_records(self, encoded: list[bytes]) -> None:
        # One statement takes the batch apart inside SQLite, so this thread does not compete with
        # the event loop for the interpreter once per row.
        sql = (
            "INSERT OR IGNORE INTO records SELECT json_extract(value, '$.id'),"
            " json_extract(value, '$.at'), json_extract(value, '$.team'), value FROM json_each(?)"
        )
        await self.run(lambda db: db.execute(sql, [(b"[%b]" % b",".join(encoded)).decode()]))

    async def record(self, request_id: str) -> bytes | None:
        return await self._one("SELECT CAST(body AS BLOB) FROM records WHERE id = ?", request_id)

    def scan_records(self, since: float, team: str | None) -> Iterator[Record]:
        sql = "SELECT body FROM records WHERE at >= ?1 AND (?2 IS NULL OR team = ?2)"
        if self.path.exists():
            with self._translating_errors(), contextlib.closing(self._connect()) as db:
                rows = db.execute(sql, (since, team))
                while batch := rows.fetchmany(_BATCH):
                    yield from (decode_record(body) for (body,) in batch)

    async def put_entries(self, entries: list[Entry]) -> None:
        sql = "INSERT OR REPLACE INTO entries (kind, key, value, expires_at) VALUES (?, ?, ?, ?)"
        await self.run(lambda db: db.executemany(sql, entries))

    async def entry(self, kind: str, key: str) -> bytes | None:
        sql = "SELECT value FROM entries WHERE kind = ? AND key = ? AND expires_at > ?"
        return await self._one(sql, kind, key, time.time())

    async def keys_added(self, kind: str, cursor: int) -> tuple[list[str], int]:
        sql = "SELECT key, seq FROM entries WHERE kind = ? AND seq > ? ORDER BY seq LIMIT ?"
        rows = await self.run(lambda db: db.execute(sql, (kind, cursor, _BATCH)).fetchall())
        return [key for key, _ in rows], rows[-1][1] if rows else cursor

    async def prune(self, records_before: float, max_records: int) -> bool:
        doomed = (
            ("records", "at < ?", records_before),
            ("records", "rowid <= (SELECT max(rowid) FROM records) - ?", max_records),
            ("entries", "expires_at < ?", time.time()),
        )

        def delete(db: sqlite3.Connection) -> bool:
            counts = [
                db.execute(
                    f"DELETE FROM {table} WHERE rowid IN"
                    f" (SELECT rowid FROM {table} WHERE {condition} LIMIT {_BATCH})",
                    [bound],
                ).rowcount
                for table, condition, bound in doomed
            ]
            return _BATCH in counts

        return await self.run(delete)

    async def close(self) -> None:
        if self._connection is not None:
            await asyncio.wrap_future(self._thread.submit(self._connection.close))
        self._thread.shutdown()

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` in one transaction, in the store's own thread."""

        def transaction() -> T:
            with self._translating_errors():
                self._connection = self._connection or self._connect()
                with self._connection:
                    return work(self._connection)

        return await asyncio.wrap_future(self._thread.submit(transaction))

    async def _one(self, sql: str, *arguments: object) -> bytes | None:
        row = await self.run(lambda db: db.execute(sql, arguments).fetchone())
        return row[0] if row else None

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, timeout=5)
        try:
            self._migrate(db)
            db.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            db.close()
            raise
        return db

    def _migrate(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise StoreError(f"{self.path} was written by a newer gateway (format {version})")
        if version == len(MIGRATIONS):
            return
        db.execute("PRAGMA journal_mode = WAL")  # a report never blocks a writer
        with db:
            db.execute("BEGIN IMMEDIATE")  # another worker may be starting too
            (version,) = db.execute("PRAGMA user_version").fetchone()
            for statement in (statement for step in MIGRATIONS[version:] for statement in step):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{self.path}: {error}") from error
