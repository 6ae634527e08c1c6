"""A SQLite connection with a thread of its own, so that the event loop never waits for a disk."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.store.sqlite.file import translating_errors

T = TypeVar("T")


class SqliteThread:
    def __init__(self, path: Path, connect: Callable[[Path], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=path.stem)
        self._db: sqlite3.Connection | None = None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Do `work` in one transaction. The file is opened on first use."""

        def transaction() -> T:
            with translating_errors(self._path):
                self._db = self._db or self._connect(self._path)
                with self._db:
                    return work(self._db)

        return await asyncio.wrap_future(self._thread.submit(transaction))

    async def close(self) -> None:
        if self._db is not None:
            await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown()
