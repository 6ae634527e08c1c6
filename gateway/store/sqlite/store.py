"""The store in one SQLite file, which workers and the command line share."""

import contextlib
import itertools
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gateway.records.record import Record, is_readable, read_record
from gateway.records.rollup import Group, Rollup, expiry_by_span
from gateway.records.search import Query
from gateway.records.summing import rollups_by_period
from gateway.store.base import MAX_RARITY, Damage, Entry, EntryKind, excess, excess_records, rarest
from gateway.store.sqlite.database import (
    SqliteThread,
    connect,
    connect_if_exists,
    last_to_evict,
    translating_errors,
)
from gateway.store.sqlite.search import matches_by_block, summarise_blocks

FILE_NAME = "gateway.sqlite3"

_BATCH = 5000
_ROWS_PER_INSERT = 256
# Loose records are spared, since no rollup counts them yet.
_DELETE_OLDEST = f"""
DELETE FROM records WHERE seq IN (
    SELECT seq FROM records INDEXED BY records_by_rarity
    WHERE team = ? AND rarity IN {tuple(range(MAX_RARITY + 1))}
        AND seq <= (SELECT seq FROM rolled_up)
    ORDER BY at LIMIT ?
)
"""
_ROLL_UP_BATCH = 20_000
_SUMMARISING_S = 10
_IN_PERIOD = "at >= ?1 AND at < ?2 AND (?3 IS NULL OR team = ?3)"
_LAST_ROLLED = "(SELECT seq FROM rolled_up)"
_ONE_ROLLUP = (
    "SELECT CAST(body AS BLOB) FROM rollups"
    " WHERE span = ? AND start = ? AND team = ? AND rule = ? AND model = ? AND policy = ?"
)


class _IndexedFields(msgspec.Struct):
    at: float
    team: str | None = None


_decode_indexed = msgspec.json.Decoder(_IndexedFields).decode


class SqliteStore:
    outage = None

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / FILE_NAME
        self.history = SqliteHistory(self.path)
        self.damage = Damage()
        # A request may wait for a read, which must not queue behind a write.
        self._writer = SqliteThread(self.path, _connect_writer, self.damage)
        self._reader = SqliteThread(self.path, connect, self.damage)

    async def add_records(self, encoded: Mapping[str, bytes]) -> None:
        await self._writer.run(lambda db: _insert_records(db, list(encoded.items())))

    async def record(self, request_id: str) -> bytes | None:
        return await self._one("SELECT CAST(body AS BLOB) FROM records WHERE id = ?", request_id)

    async def claim_roll_up(self, at_least: int) -> bool:
        sql = "SELECT coalesce((SELECT max(seq) FROM records), 0) - seq >= ? FROM rolled_up"
        return bool(await self._one(sql, at_least))

    async def put_entries(self, entries: list[Entry]) -> None:
        await self._writer.run(lambda db: _put_entries(db, entries))

    async def entry(self, kind: EntryKind, key: str) -> bytes | None:
        sql = "SELECT value FROM entries WHERE kind = ? AND key = ? AND expires_at > ?"
        return await self._one(sql, kind.name, key, time.time())

    async def keys_added(self, kind: EntryKind, cursor: int) -> tuple[list[str], int]:
        sql = "SELECT key, seq FROM entries WHERE kind = ? AND seq > ? ORDER BY seq LIMIT ?"
        values = (kind.name, cursor, _BATCH)
        rows = await self._reader.run(lambda db: db.execute(sql, values).fetchall())
        return [key for key, _ in rows], rows[-1][1] if rows else cursor

    async def prune(self, records_before: float, max_records: int) -> bool:
        now = time.time()
        expired = (
            ("records", "at < ?", records_before),
            ("blocks", "last_at < ?", records_before),
            ("entries", "expires_at < ?", now),
            *(
                ("rollups", f"span = {span} AND start < ?", before)
                for span, before in expiry_by_span(records_before, now).items()
            ),
        )

        def delete(db: sqlite3.Connection) -> bool:
            counts = [
                db.execute(
                    f"DELETE FROM {table} WHERE rowid IN"
                    f" (SELECT rowid FROM {table} WHERE {condition} LIMIT {_BATCH})",
                    [bound],
                ).rowcount
                for table, condition, bound in expired
            ]
            held = dict(db.execute("SELECT team, held FROM record_counts WHERE held > 0"))
            counts += [
                db.execute(_DELETE_OLDEST, (team, min(count, _BATCH))).rowcount
                for team, count in excess_records(held, max_records).items()
            ]
            return _BATCH in counts

        return await self._writer.run(delete)

    async def aclose(self) -> None:
        await self._reader.close()
        await self._writer.close()

    async def _one(self, sql: str, *arguments: object) -> bytes | None:
        row = await self._reader.run(lambda db: db.execute(sql, arguments).fetchone())
        return row[0] if row else None


def _connect_writer(path: Path) -> sqlite3.Connection:
    db = connect(path)
    db.execute("PRAGMA temp_store = MEMORY")  # or each large statement is journalled in a file
    return db


def _insert_records(db: sqlite3.Connection, records: list[tuple[str, bytes]]) -> None:
    """Insert many rows with each statement.

    `executemany` would take the interpreter's lock from the event loop once for every row. The
    numbers of rows are powers of two, so that only a few statements have to be compiled.
    """
    while records:
        count = min(_ROWS_PER_INSERT, 2 ** (len(records).bit_length() - 1))
        values: list[object] = []
        for request_id, body in records[:count]:
            fields = _decode_indexed(body)
            values += (request_id, fields.at, fields.team or "", body.decode())
        rows = ",".join(["(?,?,?,?)"] * count)
        db.execute(f"INSERT OR IGNORE INTO records (id, at, team, body) VALUES {rows}", values)
        records = records[count:]


def _put_entries(db: sqlite3.Connection, entries: list[Entry]) -> None:
    db.executemany(
        "INSERT INTO entries (kind, key, value, expires_at, team) VALUES (?, ?, ?, ?, ?)",
        [(e.kind.name, e.key, e.value, e.expires_at, e.team) for e in entries],
    )
    for kind in {entry.kind for entry in entries if entry.kind.room}:
        held = dict(db.execute("SELECT team, held FROM entry_sizes WHERE kind = ?", [kind.name]))
        for team, size in excess(held, kind.room).items():
            _evict(db, kind, team, size)


def _evict(db: sqlite3.Connection, kind: EntryKind, team: str, size: int) -> None:
    """Delete the team's oldest entries, until at least `size` bytes have gone."""
    theirs = "FROM entries WHERE kind = ? AND team = ?"
    oldest = db.execute(f"SELECT seq, size {theirs} ORDER BY seq", (kind.name, team))
    db.execute(f"DELETE {theirs} AND seq <= ?", (kind.name, team, last_to_evict(oldest, size)))


@dataclass(frozen=True)
class SqliteHistory:
    """Reads the file for reports, and keeps its rollups."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator["SqliteSnapshot"]:
        with translating_errors(self.path), contextlib.closing(connect_if_exists(self.path)) as db:
            db.execute("BEGIN")
            yield SqliteSnapshot(db)

    def roll_up(self) -> None:
        with translating_errors(self.path), contextlib.closing(connect_if_exists(self.path)) as db:
            while _roll_up_batch(db) == _ROLL_UP_BATCH:
                pass
            summarise_blocks(db, _SUMMARISING_S)


def newest_record_id(db: sqlite3.Connection) -> str | None:
    return next((row[0] for row in db.execute("SELECT id FROM records ORDER BY seq DESC")), None)


def _roll_up_batch(db: sqlite3.Connection) -> int:
    """Roll up some records, and return how many. The write lock is taken only at the end."""
    with db:
        db.execute("BEGIN")
        (last,) = db.execute(f"SELECT {_LAST_ROLLED}").fetchone()
        sql = "SELECT seq, id, CAST(body AS BLOB) FROM records WHERE seq > ? ORDER BY seq LIMIT ?"
        rows = db.execute(sql, (last, _ROLL_UP_BATCH)).fetchall()
        records = (read_record(request_id, body) for _, request_id, body in rows)
        merged = []
        for (span, start, group), rollup in rollups_by_period(records, time.time()).items():
            key = (span, start, *group)
            if row := db.execute(_ONE_ROLLUP, key).fetchone():
                rollup.merge(Rollup.decode(row[0]))
            merged.append((*key, rollup.encode()))
    if not rows:
        return 0
    with db:
        claim = db.execute("UPDATE rolled_up SET seq = ? WHERE seq = ?", (rows[-1][0], last))
        if not claim.rowcount:
            return 0  # another worker got there first, and goes on from there
        db.executemany("INSERT OR REPLACE INTO rollups VALUES (?, ?, ?, ?, ?, ?, ?)", merged)
    return len(rows)


class SqliteSnapshot:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def rollups(
        self, span: int, since: float, until: float, team: str | None
    ) -> Iterator[tuple[int, Group, bytes]]:
        sql = (
            "SELECT start, team, rule, model, policy, CAST(body AS BLOB) FROM rollups"
            " WHERE span = ?4 AND start >= ?1 AND start < ?2 AND (?3 IS NULL OR team = ?3)"
        )
        for start, *group, body in self._db.execute(sql, (since, until, team, span)):
            yield start, Group(*group), body

    def loose_records(self, since: float, until: float, team: str | None) -> Iterator[Record]:
        where = f"NOT INDEXED WHERE seq > {_LAST_ROLLED} AND {_IN_PERIOD}"
        return self._records(where, since, until, team)

    def rolled_records(
        self, since: float, until: float, team: str | None, limit: int
    ) -> list[Record] | None:
        where = f"INDEXED BY records_by_time WHERE seq <= {_LAST_ROLLED} AND {_IN_PERIOD} LIMIT ?4"
        sql = f"SELECT count(*) FROM (SELECT 1 FROM records {where})"
        if self._db.execute(sql, (since, until, None, limit + 1)).fetchone()[0] > limit:
            return None
        sql = "SELECT (SELECT min(seq) FROM records) > 1 AND (SELECT min(at) FROM records) > ?"
        if self._db.execute(sql, [since]).fetchone()[0]:
            return None
        sql = "SELECT 1 FROM record_counts WHERE pruned_until >= ?1 AND (?2 IS NULL OR team = ?2)"
        if self._db.execute(sql, (since, team)).fetchone():
            return None
        return list(self._records(where, since, until, team, limit))

    def sample(self, since: float, until: float, team: str, size: int) -> list[Record]:
        where = (
            "INDEXED BY records_by_rarity WHERE team = ? AND rarity = ? AND at >= ? AND at < ?"
            " LIMIT ?"
        )
        return rarest(
            size, lambda rarity, most: self._records(where, team, rarity, since, until, most)
        )

    def search(self, query: Query) -> Iterator[tuple[float, list[Record]]]:
        return matches_by_block(self._db, query)

    def record(self, request_id: str) -> Record | None:
        return next(filter(is_readable, self._records("WHERE id = ?", request_id)), None)

    def entry(self, kind: EntryKind, key: str) -> bytes | None:
        sql = "SELECT value FROM entries WHERE kind = ? AND key = ? AND expires_at > ?"
        return next((row[0] for row in self._db.execute(sql, (kind.name, key, time.time()))), None)

    def _records(self, where: str, *arguments: object) -> Iterator[Record]:
        rows = self._db.execute(f"SELECT id, CAST(body AS BLOB) FROM records {where}", arguments)
        return itertools.starmap(read_record, rows)
