"""Moving a data folder's state from SQLite to Redis, before a gateway on Redis serves.

The SQLite files are left as they are. A small file beside them says that they have moved. With it,
a gateway on Redis can start while Redis is down, and one on SQLite refuses to serve stale data.
"""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gateway.jobs.sqlite import SqliteJobs, any_is_running
from gateway.settings import Settings
from gateway.store.base import StoreError
from gateway.store.choice import redis_address
from gateway.store.sqlite.database import connect, create_private, open_database, translating_errors
from gateway.store.sqlite.store import FILE_NAME, newest_record_id

if TYPE_CHECKING:
    from gateway.store.redis.address import RedisAddress

log = logging.getLogger(__name__)

MARKER = "moved-to-redis.json"

_TABLES = {
    FILE_NAME: ("records", "rollups", "entries"),
    "jobs.sqlite3": ("jobs",),
    "trials.sqlite3": ("rows",),
    "notices.sqlite3": ("rows",),
    "spend.sqlite3": ("rows",),
}
_REDIS_TIMEOUT_S = 10
_LONGEST_MOVE_MS = 3_600_000


class _Marker(msgspec.Struct):
    version: int = 1
    to: str = "Redis"  # without a password
    is_finished: bool = False
    newest_record: str | None = None  # shows whether an earlier release has used the files since


def prepare_store(settings: Settings, policy_hash: str = "") -> None:
    """Block until the store that the settings name holds all that is known, or raise StoreError."""
    folder, address = settings.data_dir, redis_address(settings)
    if address is None:
        if marker := _read_marker(folder):
            raise StoreError(_stale_files(folder, marker))
        return
    try:
        if _has_unmoved_data(folder):
            with _only_mover(folder):
                if _has_unmoved_data(folder):
                    _move(settings, address, policy_hash)
    except StoreError as error:
        raise StoreError(
            f"what is stored in {folder} has to move to Redis first, and could not:"
            f" {str(error).rstrip('.')}. Run `gateway serve` again to go on with the move."
            " To start without that data, set GATEWAY_DATA_DIR to an empty folder."
        ) from None


def missing_data(settings: Settings) -> str | None:
    """A warning for a command that reads the store, if some data is in the other kind of store."""
    folder, address = settings.data_dir, redis_address(settings)
    marker = _read_marker(folder)
    if address is None:
        return _stale_files(folder, marker) if marker else None
    try:
        if _has_unmoved_data(folder):
            return (
                f"what is stored in {folder} has not moved to Redis yet, and is left out here."
                " `gateway serve` moves it. Unset GATEWAY_REDIS_URL to read it where it is."
            )
    except StoreError as error:
        return str(error)
    if marker and marker.to != _name_of(address):
        return (
            f"what was stored in {folder} moved to {marker.to}. If this Redis does not have it,"
            f" delete {folder / MARKER}, and `gateway serve` moves it here."
        )
    return None


def _stale_files(folder: Path, marker: _Marker) -> str:
    moved = "has moved" if marker.is_finished else "has begun to move"
    return (
        f"what was stored in {folder} {moved} to {marker.to}, and the SQLite files lack all that"
        " has happened since. Set GATEWAY_REDIS_URL again. To go back to the files as they were,"
        f" where jobs that were waiting will run again, delete {folder / MARKER}."
    )


def _has_unmoved_data(folder: Path) -> bool:
    marker = _read_marker(folder)
    if marker and marker.is_finished:
        with contextlib.suppress(StoreError):  # the files are no longer needed, and may be damaged
            return _newest_record(folder) not in (None, marker.newest_record)
        return False
    for name, tables in _TABLES.items():
        with _reading(folder / name) as db:
            if db and any(db.execute(f"SELECT 1 FROM {table}").fetchone() for table in tables):
                return True
    return False


def _move(settings: Settings, address: "RedisAddress", policy_hash: str) -> None:
    from gateway.store.redis.history import RedisHistory

    folder = settings.data_dir
    with translating_errors(folder):
        if any_is_running(folder):  # it would go on writing there, and run the same jobs
            raise StoreError("another gateway is still running on those files, so stop it first")
        with RedisHistory(address).session() as session:  # a mistyped URL must leave no marker
            session.script("look", 0)
        log.info("Moving what is stored in %s to %s.", folder, address)
        marker = _Marker(to=_name_of(address), newest_record=_newest_record(folder))
        _write_marker(folder, marker)
        asyncio.run(_copy_everything(settings, address, policy_hash))
        marker.is_finished = True
        _write_marker(folder, marker)
    log.info("The move is complete. The SQLite files are kept, and are no longer used.")


async def _copy_everything(settings: Settings, address: "RedisAddress", policy_hash: str) -> None:
    from gateway.jobs.redis import RedisJobs
    from gateway.store.redis import copying
    from gateway.store.redis.connection import RedisConnection
    from gateway.store.redis.store import RedisRows, RedisStore

    folder = settings.data_dir
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((redis := RedisConnection(address, _REDIS_TIMEOUT_S)).aclose)
        await redis.open()
        clashes = {"trials": copying.keep_both, "notices": copying.join_lists}
        for name, on_clash in (clashes | {"spend": copying.keep_theirs}).items():
            with _reading(folder / f"{name}.sqlite3") as db:
                if db:
                    await copying.copy_rows(db, RedisRows(redis, name), on_clash)
        with _reading(folder / FILE_NAME) as db:
            if db:
                await copying.copy_entries(db, store := RedisStore(redis))
                await copying.copy_history(db, store, settings)
        # Last, since a running gateway takes them up at once, and they may need all of the above.
        stack.push_async_callback((jobs := SqliteJobs(settings)).close)
        async for job in jobs.handed_over(policy_hash):
            await RedisJobs(redis).adopt(job)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """A snapshot of one of the files, or None if nothing was ever stored in it."""
    # `Path.exists` raises if it may not look, and a gateway on Redis can do without the folder.
    if not os.path.exists(path):  # noqa: PTH110
        yield None
        return
    with translating_errors(path):
        db = connect(path) if path.name == FILE_NAME else open_database(path, None)
        with contextlib.closing(db):
            db.execute("BEGIN")
            yield db if db.execute("PRAGMA user_version").fetchone()[0] else None


def _newest_record(folder: Path) -> str | None:
    with _reading(folder / FILE_NAME) as db:
        return newest_record_id(db) if db else None


@contextlib.contextmanager
def _only_mover(folder: Path) -> Iterator[None]:
    """Other processes wait here. SQLite's lock works on every system, and ends with its process."""
    with translating_errors(path := folder / "moving.lock"):
        lock = open_database(path, (), f"busy_timeout = {_LONGEST_MOVE_MS}")
        with contextlib.closing(lock):
            lock.execute("BEGIN IMMEDIATE")
            yield


def _name_of(address: "RedisAddress") -> str:
    return f"{address} (database {address.options.get('db', 0)}, keys {address.prefix}*)"


def _read_marker(folder: Path) -> _Marker | None:
    try:
        return msgspec.json.decode((folder / MARKER).read_bytes(), type=_Marker)
    except OSError:
        return None
    except ValueError:  # moving again is always safe
        return _Marker()


def _write_marker(folder: Path, marker: _Marker) -> None:
    with create_private(draft := folder / f"{MARKER}.new").open("wb") as file:
        file.write(msgspec.json.encode(marker))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / MARKER)
