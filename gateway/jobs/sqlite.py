"""Jobs in a SQLite file of their own, since they hold text."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from gateway.jobs.base import Job
from gateway.store.base import StoreError
from gateway.store.sqlite.thread import SqliteThread

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, team TEXT NOT NULL, route TEXT NOT NULL, status TEXT NOT NULL,
    created_at REAL NOT NULL, finished_at REAL, due_at REAL,
    lease TEXT, tries INTEGER NOT NULL DEFAULT 0, repeatable INTEGER NOT NULL,
    request_id TEXT, status_code INTEGER, headers BLOB, request BLOB, result BLOB
);
CREATE INDEX IF NOT EXISTS jobs_due ON jobs (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS jobs_by_team ON jobs (team, finished_at);
CREATE INDEX IF NOT EXISTS jobs_by_end ON jobs (finished_at);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_CLAIM = """
UPDATE jobs SET lease = :lease, due_at = :until, tries = tries + 1,
    status = iif(finished_at IS NULL, 'in_progress', status)
WHERE id IN (
    SELECT id FROM (
        SELECT id, due_at, finished_at,
            row_number() OVER (PARTITION BY team ORDER BY due_at <= :now, due_at) AS turn
        FROM jobs WHERE due_at <= :now OR (due_at > :now AND lease IS NOT NULL)
    ) WHERE due_at <= :now ORDER BY finished_at IS NULL, turn, due_at LIMIT :count
) RETURNING *
"""
_FINISH = """
UPDATE jobs SET status = :status, finished_at = :now, due_at = :now, lease = NULL, tries = 0,
    request_id = :request_id, status_code = :status_code, result = :result,
    request = NULL, headers = NULL
WHERE id = :id AND finished_at IS NULL
"""


class SqliteJobs:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "jobs.sqlite3"
        self._thread = SqliteThread(self._path, _connect)

    @property
    def may_hold_jobs(self) -> bool:
        return os.path.exists(self._path)  # noqa: PTH110 (`Path.exists` raises if it may not look)

    async def add(self, job: Job, most_unfinished: int) -> bool:
        names = Job.__slots__
        sql = (
            f"INSERT INTO jobs ({', '.join(names)}) SELECT {', '.join('?' * len(names))}"
            " WHERE (SELECT count(*) FROM jobs WHERE team = ? AND finished_at IS NULL) < ?"
        )
        values = [*(getattr(job, name) for name in names), job.team, most_unfinished]
        return await self._change(sql, values)

    async def get(self, job_id: str, team: str) -> Job | None:
        found = await self._jobs("SELECT * FROM jobs WHERE id = ? AND team = ?", [job_id, team])
        return found[0] if found else None

    async def claim(self, lease: str, now: float, until: float, count: int) -> list[Job]:
        return await self._jobs(
            _CLAIM, {"lease": lease, "until": until, "now": now, "count": count}
        )

    async def renew(self, lease: str, job_ids: list[str], until: float) -> set[str]:
        places = ", ".join("?" * len(job_ids))
        sql = f"UPDATE jobs SET due_at = ? WHERE lease = ? AND id IN ({places}) RETURNING id"
        rows = await self._thread.run(
            lambda db: db.execute(sql, [until, lease, *job_ids]).fetchall()
        )
        return {row["id"] for row in rows}

    async def put_back(self, job: Job, due_at: float | None, tries: int) -> None:
        sql = (
            "UPDATE jobs SET due_at = ?, tries = ?, lease = NULL,"
            " status = iif(finished_at IS NULL, 'queued', status) WHERE id = ? AND lease = ?"
        )
        await self._change(sql, [due_at, tries, job.id, job.lease])

    async def finish(self, job: Job, now: float) -> None:
        fields = ("id", "status", "request_id", "status_code", "result")
        await self._change(_FINISH, {"now": now, **{name: getattr(job, name) for name in fields}})

    async def delete(self, job_id: str) -> None:
        await self._change("DELETE FROM jobs WHERE id = ?", [job_id])

    async def expire(self, finished_before: float) -> None:
        await self._change("DELETE FROM jobs WHERE finished_at < ?", [finished_before])

    async def close(self) -> None:
        await self._thread.close()

    async def _jobs(self, sql: str, values: Any) -> list[Job]:
        return await self._thread.run(
            lambda db: [Job(**row) for row in db.execute(sql, values).fetchall()]
        )

    async def _change(self, sql: str, values: Any) -> bool:
        return await self._thread.run(lambda db: db.execute(sql, values).rowcount > 0)


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    db = sqlite3.connect(path, timeout=5, isolation_level=None)  # each statement commits
    try:
        db.row_factory = sqlite3.Row
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(f"{path} was written by a newer gateway (format {version})")
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
        )
        if version < FORMAT_VERSION:
            db.executescript(_SCHEMA)
    except BaseException:
        db.close()
        raise
    return db
