"""Searching the records in SQLite, without an index that every write would have to keep.

Records are grouped into blocks by their order of arrival. A block's summary has its span of time
and its terms, so a search reads only the blocks that may hold a match. Summaries are made along
with the rollups. A block that has none yet is read whole.
"""

import math
import sqlite3
import time
from collections.abc import Iterator

from gateway.records.record import Record, is_readable, read_record
from gateway.records.search import Query, Searchable, decode_searchable, terms_of

BLOCK = 512
_SUMMARISED_AT_ONCE = 200
_READ_FIRST = 100  # blocks with no summary
_LATEST = "SELECT max(at) FROM records NOT INDEXED WHERE seq >= ?1 AND seq < ?2"
_ROWS = "SELECT id, CAST(body AS BLOB) FROM records NOT INDEXED WHERE seq >= ?1 AND seq < ?2"


def summarise_blocks(db: sqlite3.Connection, for_s: float) -> None:
    """The newest come first. The records of an earlier release are thus done bit by bit."""
    deadline, missing = (
        time.monotonic() + for_s,
        _without_summary(db)[1:],
    )  # the first may still grow
    for start in range(0, len(missing), _SUMMARISED_AT_ONCE):
        summaries = []
        for block in missing[start : start + _SUMMARISED_AT_ONCE]:
            records = [record for _, _, record in _read(db, block, None)]
            times = [record.at for record in records] or [0]
            slowest = max((record.total_ms or 0 for record in records), default=0)
            summaries.append((block, min(times), max(times), slowest, terms_of(records)))
        with db:
            db.executemany("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?, ?)", summaries)
        if time.monotonic() > deadline:
            return


def matches_by_block(db: sqlite3.Connection, query: Query) -> Iterator[tuple[float, list[Record]]]:
    sql = (
        "SELECT last_at, block FROM blocks WHERE last_at >= ? AND first_at < ? AND slowest_ms >= ?"
    )
    values: list[object] = [query.since, query.until, query.slower_than_ms or 0]
    for choices in query.terms():
        sql += f" AND ({' OR '.join(['instr(terms, ?)'] * len(choices))})"
        values += choices
    blocks = db.execute(sql, values).fetchall()
    missing, before = _without_summary(db), math.inf
    for block in missing[:_READ_FIRST]:
        blocks.append((db.execute(_LATEST, _span(block)).fetchone()[0] or 0, block))
    if older := missing[_READ_FIRST:]:  # too many to look at now, and older than all of those
        before = min(last_at for last_at, _ in blocks[-_READ_FIRST:])
    blocks += [(before, block) for block in older]
    for last_at, block in sorted(blocks, reverse=True):
        if last_at == before:
            last_at = db.execute(_LATEST, _span(block)).fetchone()[0] or before
        if last_at >= query.since:
            yield last_at, _matches(db, block, query)


def _matches(db: sqlite3.Connection, block: int, query: Query) -> list[Record]:
    found = _read(db, block, query.team)
    records = (read_record(name, body) for name, body, record in found if query.matches(record))
    return list(filter(is_readable, records))


def _read(
    db: sqlite3.Connection, block: int, team: str | None
) -> Iterator[tuple[str, bytes, Searchable]]:
    for name, body in db.execute(f"{_ROWS} AND (?3 IS NULL OR team = ?3)", (*_span(block), team)):
        try:
            record = decode_searchable(body)
        except (ValueError, RecursionError):
            continue
        yield name, body, record


def _without_summary(db: sqlite3.Connection) -> list[int]:
    """The newest first."""
    first, last = db.execute(
        "SELECT (SELECT min(seq) FROM records), max(seq) FROM records"
    ).fetchone()
    done = {block for (block,) in db.execute("SELECT block FROM blocks INDEXED BY blocks_by_time")}
    blocks = range(last // BLOCK, first // BLOCK - 1, -1) if last else ()
    return [block for block in blocks if block not in done]


def _span(block: int) -> tuple[int, int]:
    return block * BLOCK, (block + 1) * BLOCK
