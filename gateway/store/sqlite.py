"""The store in one SQLite file, which workers and the command line share."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.store.base import Entry
from gateway.store.rollup import KEPT_S
from gateway.store.sqlite_file import connect, translating_errors
from gateway.store.sqlite_history import SqliteHistory

T = TypeVar("T")

FILE_NAME = "gateway.sqlite3"
_BATCH = 5000


class SqliteStore:
    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FILE_NAME
        self.history = SqliteHistory(self.path)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._connection: sqlite3.Connection | None = None

    async def add_records(self, encoded: list[bytes]) -> None:
        # One statement takes the batch apart inside SQLite, so this thread does not compete with
        # the event loop for the interpreter once per row.
        sql = (
            "INSERT OR IGNORE INTO records (id, at, team, body) SELECT json_extract(value, '$.id'),"
            " json_extract(value, '$.at'), coalesce(json_extract(value, '$.team'), ''), value"
            " FROM json_each(?)"
        )
        await self.run(lambda db: db.execute(sql, [(b"[%b]" % b",".join(encoded)).decode()]))

    async def record(self, request_id: str) -> bytes | None:
        return await self._one("SELECT CAST(body AS BLOB) FROM records WHERE id = ?", request_id)

    async def count_loose(self) -> int:
        sql = "SELECT coalesce((SELECT max(seq) FROM records), 0) - seq FROM rolled_up"
        return int(await self.run(lambda db: db.execute(sql).fetchone()[0]))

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
        now = time.time()
        doomed = (
            ("records", "at < ?", records_before),
            ("records", "rowid <= (SELECT max(rowid) FROM records) - ?", max_records),
            ("entries", "expires_at < ?", now),
            *(
                ("rollups", f"span = {span} AND start < ?", max(records_before, now - kept) - span)
                for span, kept in KEPT_S.items()
            ),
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
            with translating_errors(self.path):
                self._connection = self._connection or connect(self.path)
                with self._connection:
                    return work(self._connection)

        return await asyncio.wrap_future(self._thread.submit(transaction))

    async def _one(self, sql: str, *arguments: object) -> bytes | None:
        row = await self.run(lambda db: db.execute(sql, arguments).fetchone())
        return row[0] if row else None
