"""Opening the SQLite file, and its format."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from gateway.store.base import StoreError
from gateway.store.sampling import MAX_RARITY

# `PRAGMA user_version` counts the steps applied. A released step never changes; add another.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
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
)


def connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    db = sqlite3.connect(path, timeout=5)
    try:
        migrate(db, path)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA secure_delete = FAST")  # an entry may be a cached answer
        db.execute("PRAGMA journal_size_limit = 67108864")
    except BaseException:
        db.close()
        raise
    return db


def migrate(db: sqlite3.Connection, path: Path) -> None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise StoreError(f"{path} was written by a newer gateway (format {version})")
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
def translating_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"{path}: {error}") from error
