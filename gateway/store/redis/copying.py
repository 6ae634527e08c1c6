"""Copying what SQLite's files hold into a Redis that may already be in use.

Each function can be interrupted and run again, and then adds nothing twice. Progress is recorded in
Redis, beside the copy, so the progress and the data are kept or lost together.
"""

import hashlib
import itertools
import logging
import sqlite3
import time
from collections.abc import Awaitable, Callable

import msgspec

from gateway.records.record import read_record
from gateway.records.rollup import Group, Rollup
from gateway.settings import Settings
from gateway.store.base import Entry, EntryKind, excess_records
from gateway.store.redis.history import HistorySession, rollup_name
from gateway.store.redis.store import RedisRows, RedisStore
from gateway.store.rows import KEPT_S, Row
from gateway.store.sqlite.store import newest_record_id

log = logging.getLogger(__name__)

# Redis names an entry's key differently if its kind has no `room`, and SQLite's file does not say
# which kinds those are. A test compares this list with the kinds in the source.
KINDS_WITHOUT_ROOM = frozenset(
    {"response-owner/1", "object-owner/1", "applied1", "undo1", "tuning1"}
)

_ANY_ROOM = 2**53  # the gateway's next writes cut each kind down to its real room
_BATCH = 200
_DONE = b"done"

# What to do with a row whose id Redis already has. It is given Redis's row and SQLite's body.
OnClash = Callable[[RedisRows, Row, bytes], Awaitable[bool]]


async def copy_history(
    db: sqlite3.Connection,
    store: RedisStore,
    settings: Settings,
    batch_size: int = _BATCH,
    batches_per_roll_up: int = 100,
) -> None:
    """Copy the records and rollups.

    A move is named after the file's newest record. The Redis hash `moves` maps that name to the
    last rollup copied, or to `done` once everything up to that record is there. So a duplicate of
    the folder adds nothing, and a file that has been used again adds only its newer records.
    """
    with store.history.session() as session:
        done = [name for name, state in session.call("HGETALL", "moves").items() if state == _DONE]
        sql = "SELECT seq FROM records WHERE id = ?"
        last = max((seq for name in done for (seq,) in db.execute(sql, [name.decode()])), default=0)
        if not last:
            name = newest_record_id(db) or _digest(db.execute("SELECT * FROM rollups").fetchone())
            (last,) = db.execute("SELECT seq FROM rolled_up").fetchone()
            _copy_rolled_records(db, session, last, settings.records_kept)
            _copy_rollups(db, session, name, batch_size)
        sql = "SELECT id, CAST(body AS BLOB) FROM records WHERE seq > ? ORDER BY seq"
        loose, previous = db.execute(sql, [last]), None
        for count, batch in enumerate(iter(lambda: loose.fetchmany(batch_size), []), 1):
            await store.add_records(dict(batch))
            session.call("HSET", "moves", batch[-1][0], _DONE)
            if previous:
                session.call("HDEL", "moves", previous)
            previous = batch[-1][0]
            if count % batches_per_roll_up == 0:  # or they could fill Redis's memory
                store.history.roll_up()
                while await store.prune(time.time() - settings.retention, settings.records_kept):
                    pass
        if newest := newest_record_id(db):
            session.call("HSET", "moves", newest, _DONE)


def _copy_rolled_records(
    db: sqlite3.Connection, session: HistorySession, last: int, room: int
) -> None:
    """Copy the records that are in the rollups: the newest, and only as many as Redis keeps."""
    held = dict(db.execute("SELECT team, held FROM record_counts WHERE held > 0"))
    excess = excess_records(held, room)
    (pruned_until,) = db.execute(
        "SELECT max(coalesce((SELECT max(pruned_until) FROM record_counts), -1),"
        # An earlier format did not record what it deleted.
        " iif((SELECT min(seq) FROM records) > 1, (SELECT min(at) FROM records) - 0.001, -1))"
    ).fetchone()
    for team in held:
        after = -1
        if team in excess:
            sql = "SELECT at FROM records WHERE team = ? ORDER BY at LIMIT 1 OFFSET ?"
            (after,) = db.execute(sql, (team, excess[team] - 1)).fetchone()
            pruned_until = max(pruned_until, after)
        sql = "SELECT id, CAST(body AS BLOB) FROM records WHERE team = ? AND at > ? AND +seq <= ?"
        rows = db.execute(sql, (team, after, last))
        while batch := rows.fetchmany(_BATCH):
            session.call("HSET", "records", *itertools.chain.from_iterable(batch))
            session.list_records(list(itertools.starmap(read_record, batch)))
    session.script("note_pruned", pruned_until)
    if excess:
        log.info(
            "Reports count all records, but only the newest %d can be looked up in Redis."
            " The limit is GATEWAY_MAX_RECORDS.",
            room,
        )


def _copy_rollups(
    db: sqlite3.Connection, session: HistorySession, name: str, batch_size: int
) -> None:
    """Each batch is added to Redis's rollups in the same script that records the progress."""
    sql = (
        "SELECT rowid, span, start, team, rule, model, policy, CAST(body AS BLOB) FROM rollups"
        " WHERE rowid > ? ORDER BY rowid LIMIT ?"
    )
    while True:
        version, _ = session.script("look", 0)
        state = session.call("HGET", "moves", name) or 0
        if state == _DONE or not (rows := db.execute(sql, (int(state), batch_size)).fetchall()):
            return
        rollups = {
            rollup_name(span, start, Group(*group)): Rollup.decode(body)
            for _, span, start, *group, body in rows
        }
        # If a running gateway has changed any rollup meanwhile, this does nothing and is repeated.
        session.script("move_rollups", version, name, rows[-1][0], *session.merged(rollups))


async def copy_entries(db: sqlite3.Connection, store: RedisStore) -> None:
    """An entry that Redis has stays as it is, so no team takes over another's objects."""
    sql = "SELECT kind, key, value, expires_at, team FROM entries WHERE expires_at > ? ORDER BY seq"
    rows = db.execute(sql, [time.time()])
    while batch := rows.fetchmany(_BATCH):
        entries = [
            Entry(EntryKind(kind, 0 if kind in KINDS_WITHOUT_ROOM else _ANY_ROOM), *rest)
            for kind, *rest in batch
        ]
        await store.put_entries(entries, only_new=True)


async def copy_rows(db: sqlite3.Connection, rows: RedisRows, on_clash: OnClash) -> None:
    for row_id, body in db.execute("SELECT id, CAST(body AS BLOB) FROM rows ORDER BY revision"):
        claim = f"copied {_digest(row_id, body)}"
        if await rows.is_claimed(claim):  # Redis's copy may have changed since
            continue
        while not await _copy_row(rows, row_id, body, on_clash):
            pass
        await rows.claim(claim, KEPT_S)
    now = time.time()
    for key, expires_at in db.execute("SELECT * FROM claims WHERE expires_at > ?", [now]):
        await rows.claim(key, expires_at - now)
    sql = "SELECT id, sum(tokens) FROM spent WHERE minute >= ? GROUP BY id"
    for row_id, tokens in db.execute(sql, [now // 60 - 60]):
        if await rows.claim(f"copied {_digest(row_id, tokens)}", 3600):
            await rows.spend(row_id, tokens, None)


async def _copy_row(rows: RedisRows, row_id: str, body: bytes, on_clash: OnClash) -> bool:
    """False if a running gateway wrote the row meanwhile."""
    theirs = await rows.get(row_id)
    if theirs is None:
        return await rows.replace(row_id, 0, body) is not None
    return theirs.body == body or await on_clash(rows, theirs, body)


async def keep_both(rows: RedisRows, theirs: Row, body: bytes) -> bool:
    """For trials, whose stops are read from every row whatever its id."""
    await rows.replace(f"{theirs.id}~{_digest(body)}", 0, body)
    return True


async def keep_theirs(rows: RedisRows, theirs: Row, body: bytes) -> bool:
    """For spending, where a row is one worker's own, and so has been copied before."""
    return True


async def join_lists(rows: RedisRows, theirs: Row, body: bytes) -> bool:
    """For notices, where a team has one row: its unsent notices and firing alerts join Redis's."""
    try:
        joined, ours = (msgspec.json.decode(one, type=dict) for one in (theirs.body, body))
    except ValueError:
        return await keep_both(rows, theirs, body)
    for name, items in ours.items():
        if isinstance(items, list) and isinstance(known := joined.setdefault(name, []), list):
            known += [item for item in items if item not in known]
    return await rows.replace(theirs.id, theirs.revision, msgspec.json.encode(joined)) is not None


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
