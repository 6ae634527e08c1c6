"""What all of the gateway's SQLite files share: opening, migrating, privacy and a thread.

`open_database` is the only way in which a file is opened.
"""

import asyncio
import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.store.base import MAX_RARITY, Damage, StoreError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Each migration is a few statements, and `PRAGMA user_version` counts those applied. A migration
# that has been released never changes; add another.
Migrations = tuple[tuple[str, ...], ...]

# The gateway's files are listed by name, because the folder may also hold others.
_DATABASES = "gateway jobs trials notices spend present stops shadow captured lost-pairs".split()
_OTHER_FILES = ("*.gateway", "gateways.lock", "moving.lock", "moved-to-redis.json", "evals/*.jsonl")
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_CHECK_INTERVAL_S = 1.0

_creating = threading.Lock()

# The format of the main file.
MIGRATIONS: Migrations = (
    (
        "CREATE TABLE records (seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,"
        " at REAL NOT NULL, team TEXT NOT NULL, body TEXT NOT NULL,"
        f" rarity INTEGER AS (min({MAX_RARITY}, length(id) - length(rtrim(id, '01234567')))))",
        "CREATE INDEX records_by_time ON records (at)",
        "CREATE INDEX records_by_rarity ON records (team, rarity, at)",
        "CREATE TABLE rollups (span INTEGER NOT NULL, start INTEGER NOT NULL, team TEXT NOT NULL,"
        " rule TEXT NOT NULL, model TEXT NOT NULL, policy TEXT NOT NULL, body BLOB NOT NULL,"
        " UNIQUE (span, start, team, rule, model, policy))",
        "CREATE TABLE rolled_up (seq INTEGER NOT NULL)",  # the last record that is in the rollups
        "INSERT INTO rolled_up VALUES (0)",
        "CREATE TABLE entries (seq INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL,"
        " key TEXT NOT NULL, value BLOB NOT NULL, expires_at REAL NOT NULL, UNIQUE (kind, key))",
        "CREATE INDEX entries_by_expiry ON entries (expires_at)",
        "CREATE INDEX entries_in_order ON entries (kind, seq)",
    ),
    (
        # The bytes of its kind that have been put so far.
        "ALTER TABLE entries ADD COLUMN position INTEGER NOT NULL DEFAULT 0",
        "CREATE INDEX entries_by_position ON entries (kind, position)",
    ),
    (
        # What each team holds, so that the largest can be cut down without counting.
        "CREATE TABLE record_counts (team TEXT PRIMARY KEY, held INTEGER NOT NULL,"
        " pruned_until REAL NOT NULL DEFAULT -1) WITHOUT ROWID",
        "INSERT INTO record_counts (team, held) SELECT team, count(*) FROM records GROUP BY team",
        "CREATE TRIGGER record_added AFTER INSERT ON records BEGIN"
        " INSERT INTO record_counts (team, held) VALUES (new.team, 1)"
        " ON CONFLICT (team) DO UPDATE SET held = held + 1; END",
        "CREATE TRIGGER record_deleted AFTER DELETE ON records BEGIN UPDATE record_counts"
        " SET held = held - 1, pruned_until = max(pruned_until, old.at) WHERE team = old.team; END",
        "DROP INDEX entries_by_position",
        "ALTER TABLE entries ADD COLUMN team TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE entries ADD COLUMN size INTEGER AS (length(key) + length(value) + 200)",
        "CREATE INDEX entries_by_team ON entries (kind, team, seq)",
        "CREATE TABLE entry_sizes (kind TEXT, team TEXT, held INTEGER NOT NULL,"
        " PRIMARY KEY (kind, team)) WITHOUT ROWID",
        "INSERT INTO entry_sizes SELECT kind, '', sum(size) FROM entries GROUP BY kind",
        # A row that OR REPLACE deletes fires no trigger.
        "CREATE TRIGGER entry_replaced BEFORE INSERT ON entries BEGIN"
        " DELETE FROM entries WHERE kind = new.kind AND key = new.key; END",
        "CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN"
        " INSERT INTO entry_sizes VALUES (new.kind, new.team, new.size)"
        " ON CONFLICT (kind, team) DO UPDATE SET held = held + new.size; END",
        "CREATE TRIGGER entry_deleted AFTER DELETE ON entries BEGIN UPDATE entry_sizes"
        " SET held = held - old.size WHERE kind = old.kind AND team = old.team; END",
    ),
    (
        # The summaries by which a search skips records; see search.py.
        "CREATE TABLE blocks (block INTEGER PRIMARY KEY, first_at REAL NOT NULL,"
        " last_at REAL NOT NULL, slowest_ms REAL NOT NULL, terms BLOB NOT NULL)",
        "CREATE INDEX blocks_by_time ON blocks (last_at)",
    ),
)


def connect(path: Path) -> sqlite3.Connection:
    """Open the main file, which holds the records, rollups and entries."""
    return open_database(
        path,
        MIGRATIONS,
        "synchronous = NORMAL",
        "secure_delete = FAST",  # an entry may be a cached answer
        "journal_size_limit = 67108864",
    )


def open_database(
    path: Path, migrations: Migrations | None, *pragmas: str, wal: bool = True
) -> sqlite3.Connection:
    """Open a file, make it private to this user, and migrate it unless `migrations` is None.

    With `wal`, a reader never blocks a writer, but what is deleted stays in the log for a while.
    """
    create_private(path)  # SQLite gives the file's mode to the WAL and the others that it makes
    for suffix in _SQLITE_SUFFIXES:
        _restrict(Path(f"{path}{suffix}"))
    db = sqlite3.connect(path, timeout=5)
    try:
        if migrations is not None:
            _migrate(db, path, migrations, wal=wal)
        for pragma in pragmas:
            db.execute(f"PRAGMA {pragma}")
    except BaseException:
        db.close()
        raise
    return db


def connect_if_exists(path: Path) -> sqlite3.Connection:
    """Open the main file, or else an empty database in memory, so that reading creates no file."""
    if path.exists():
        return connect(path)
    db = sqlite3.connect(":memory:")
    _migrate(db, path, MIGRATIONS, wal=False)
    return db


def _migrate(db: sqlite3.Connection, path: Path, steps: Migrations, *, wal: bool) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(steps):
        raise StoreError(f"{path} was written by a newer gateway (format {version})")
    if version == len(steps):
        return
    if wal:
        db.execute("PRAGMA journal_mode = WAL")
    with db:
        db.execute("BEGIN IMMEDIATE")  # another worker may be starting too
        (version,) = db.execute("PRAGMA user_version").fetchone()
        for statement in (statement for step in steps[version:] for statement in step):
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(steps)}")


def create_private(path: Path) -> Path:
    """Make an empty file that only this user can read, unless the file exists."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing any descriptor of a file drops all of the process's SQLite locks on it. So one that
    # exists is not opened, and no other thread gets to a new one before it is closed.
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
    return path


def restrict_stored_files(data_dir: Path) -> None:
    """Make files from an earlier release or a backup private, even if they are never opened."""
    databases = (f"{name}.sqlite3{suffix}" for name in _DATABASES for suffix in _SQLITE_SUFFIXES)
    for pattern in (*databases, *_OTHER_FILES):
        with contextlib.suppress(OSError):  # an unusable folder is reported by its first user
            for path in data_dir.glob(pattern):
                if not _restrict(path):
                    log.warning("Other users can read %s, and its mode cannot be changed.", path)


def _restrict(path: Path) -> bool:
    """Make a file private. Returns False if that fails, as when another user owns it."""
    try:
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o600)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def last_to_evict(oldest_first: sqlite3.Cursor, amount: int) -> int:
    """Given rows of `seq` and size, the last `seq` that has to go to free `amount`."""
    last = 0
    with contextlib.closing(oldest_first):
        while amount > 0 and (row := oldest_first.fetchone()):
            last, amount = row[0], amount - row[1]
    return last


@contextlib.contextmanager
def translating_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"{path}: {error}") from error


class SqliteThread:
    """A SQLite connection with a thread of its own, so that the event loop never waits for a disk.

    SQLite would not notice that its file was deleted, or overwritten behind its page cache. So the
    thread checks the file and drops the cache every second, and reports what it finds as damage.
    """

    def __init__(
        self, path: Path, connect: Callable[[Path], sqlite3.Connection], damage: Damage
    ) -> None:
        self._path = path
        self._connect = connect
        self._damage = damage
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=path.stem)
        self._db: sqlite3.Connection | None = None
        self._opened_inodes: list[int | None] = []
        self._checked_at = -math.inf

    @property
    def is_open(self) -> bool:
        return self._db is not None

    async def run(self, work: Callable[[sqlite3.Connection], T], *, must_last: bool = False) -> T:
        """Do `work` in one transaction. The file is opened on first use.

        With `must_last`, it raises unless the change is in the file that is on the disk now.
        """

        def transaction() -> T:
            with translating_errors(self._path):
                try:
                    with self._connection(checks=must_last) as db:
                        result = work(db)
                except sqlite3.DatabaseError as error:
                    if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPT:
                        self._damage.report(f"{self._path}: {error}. Restore or remove the file.")
                    raise
            if must_last and self._inodes() != self._opened_inodes:
                raise StoreError(f"{self._path} was deleted while it was being written")
            return result

        return await asyncio.wrap_future(self._thread.submit(transaction))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    def _connection(self, *, checks: bool) -> sqlite3.Connection:
        if self._db and (checks or time.monotonic() > self._checked_at + _CHECK_INTERVAL_S):
            self._checked_at = time.monotonic()
            if self._inodes() == self._opened_inodes:
                self._db.execute("PRAGMA shrink_memory")
            else:
                self._damage.report(f"{self._path} was deleted or replaced while it was in use.")
                self._disconnect()
        if self._db is None:
            self._db = self._connect(self._path)
            self._opened_inodes = self._inodes()
        return self._db

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    def _inodes(self) -> list[int | None]:
        return [_inode(Path(f"{self._path}{suffix}")) for suffix in ("", "-wal")]


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
