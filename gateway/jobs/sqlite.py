"""Jobs in a SQLite file of their own, since they hold text."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from gateway.jobs.base import Added, Job
from gateway.jobs.neighbours import Identity, Neighbours
from gateway.settings import Settings
from gateway.store.base import StoreError
from gateway.store.damage import Damage
from gateway.store.sqlite.file import open_database
from gateway.store.sqlite.thread import SqliteThread

log = logging.getLogger(__name__)

_MIGRATIONS = (
    (
        "CREATE TABLE jobs (id TEXT PRIMARY KEY, team TEXT NOT NULL, route TEXT NOT NULL,"
        " status TEXT NOT NULL, created_at REAL NOT NULL, finished_at REAL, due_at REAL,"
        " lease TEXT, tries INTEGER NOT NULL DEFAULT 0, repeatable INTEGER NOT NULL,"
        " request_id TEXT, status_code INTEGER, headers BLOB, request BLOB, result BLOB)",
        "CREATE INDEX jobs_due ON jobs (due_at) WHERE due_at IS NOT NULL",
        "CREATE INDEX jobs_by_team ON jobs (team, finished_at)",
        "CREATE INDEX jobs_by_end ON jobs (finished_at)",
    ),
    (
        "ALTER TABLE jobs ADD COLUMN gateway TEXT NOT NULL DEFAULT ''",  # which may run it
        "CREATE INDEX jobs_by_gateway ON jobs (gateway, due_at) WHERE due_at IS NOT NULL",
        "ALTER TABLE jobs ADD COLUMN size INTEGER AS (coalesce(length(request), 0)"
        " + coalesce(length(headers), 0) + coalesce(length(result), 0))",
        "CREATE TABLE sizes (team TEXT PRIMARY KEY, held INTEGER NOT NULL)",
        "INSERT INTO sizes SELECT team, sum(size) FROM jobs GROUP BY team",
        "CREATE TRIGGER added AFTER INSERT ON jobs BEGIN"
        " INSERT INTO sizes VALUES (new.team, new.size)"
        " ON CONFLICT (team) DO UPDATE SET held = held + new.size; END",
        "CREATE TRIGGER finished AFTER UPDATE OF result ON jobs BEGIN"
        " UPDATE sizes SET held = held + new.size - old.size WHERE team = old.team; END",
        "CREATE TRIGGER deleted AFTER DELETE ON jobs BEGIN"
        " UPDATE sizes SET held = held - old.size WHERE team = old.team; END",
    ),
)
_COLUMNS = ", ".join(Job.__slots__)
_HELD = """
SELECT (SELECT count(*) FROM jobs WHERE team = ?1 AND finished_at IS NULL),
    coalesce((SELECT held FROM sizes WHERE team = ?1), 0)
"""
_CLAIM = f"""
UPDATE jobs SET lease = :lease, due_at = :until, tries = tries + 1,
    status = iif(finished_at IS NULL, 'in_progress', status)
WHERE id IN (
    SELECT id FROM (
        SELECT id, due_at, finished_at,
            row_number() OVER (PARTITION BY team ORDER BY due_at <= :now, due_at) AS turn
        FROM jobs WHERE gateway = :gateway AND due_at IS NOT NULL
            AND (due_at <= :now OR lease IS NOT NULL)
    ) WHERE due_at <= :now AND (turn = 1 OR NOT :idle_teams_only)
    ORDER BY finished_at IS NULL, turn, due_at LIMIT :count
) RETURNING {_COLUMNS}
"""
_FINISH = """
UPDATE jobs SET status = :status, finished_at = :now, due_at = :now, lease = NULL, tries = 0,
    request_id = :request_id, status_code = :status_code, result = :result,
    request = NULL, headers = NULL
WHERE id = :id AND finished_at IS NULL
"""


class SqliteJobs:
    def __init__(self, settings: Settings) -> None:
        self._path = settings.data_dir / "jobs.sqlite3"
        self._damage = Damage()
        self._thread = SqliteThread(self._path, _connect, self._damage)
        self._gateway = settings.instance
        self._place = f"{settings.policy and settings.policy.absolute()} {settings.port}"
        self._neighbours = Neighbours(settings.data_dir, settings.instance)
        self._foreign: set[str] = set()

    @property
    def may_hold_jobs(self) -> bool:
        # `Path.exists` raises if it may not look.
        return self._thread.is_open or os.path.exists(self._path)  # noqa: PTH110

    @property
    def damage(self) -> str | None:
        return self._damage.problem

    async def add(self, job: Job, most_unfinished: int, most_bytes: int) -> Added:
        values = [*(getattr(job, name) for name in Job.__slots__), self._gateway]
        sql = f"INSERT INTO jobs ({_COLUMNS}, gateway) VALUES ({', '.join('?' * len(values))})"

        def insert(db: sqlite3.Connection) -> Added:
            db.execute("BEGIN IMMEDIATE")
            unfinished, held = db.execute(_HELD, [job.team]).fetchone()
            if unfinished >= most_unfinished:
                return "too_many"
            if held + len(job.request or b"") + len(job.headers or b"") > most_bytes:
                return "too_large"
            db.execute(sql, values)
            return "added"

        return await self._thread.run(insert, must_last=True)

    async def take_over(self, policy_hash: str, abandoned_before: float) -> None:
        sql, rows = "SELECT DISTINCT gateway FROM jobs WHERE due_at IS NOT NULL", []
        if self.may_hold_jobs:
            rows = await self._thread.run(lambda db: db.execute(sql).fetchall())
        own, with_jobs = Identity(self._place, policy_hash), [row[0] for row in rows]
        try:
            stopped = await asyncio.to_thread(self._neighbours.look, own, with_jobs)
        except OSError as error:
            raise StoreError(f"{self._path.parent}: {error}") from None
        theirs = "gateway = ? AND due_at IS NOT NULL"
        for gateway in stopped.ours:
            await self._change(
                f"UPDATE jobs SET gateway = ? WHERE {theirs}", [self._gateway, gateway]
            )
        for gateway in stopped.foreign:
            if gateway not in self._foreign:
                log.warning("Jobs in %s wait for a gateway with another policy.", self._path)
            await self._change(
                f"DELETE FROM jobs WHERE {theirs} AND created_at < ?", [gateway, abandoned_before]
            )
        self._foreign = set(stopped.foreign)

    async def handed_over(self, policy_hash: str) -> AsyncIterator[Job]:
        """Every job, for another store, except those that another policy has yet to run."""
        if not self.may_hold_jobs:
            return
        await self.take_over(policy_hash, abandoned_before=0)
        sql = (
            f"SELECT {_COLUMNS} FROM jobs WHERE id > ? AND (gateway = ? OR due_at IS NULL)"
            " ORDER BY id LIMIT 1"  # one at a time, since each may hold many megabytes
        )
        last = ""
        while found := await self._jobs(sql, [last, self._gateway]):
            yield found[0]
            last = found[0].id

    async def get(self, job_id: str, team: str) -> Job | None:
        sql = f"SELECT {_COLUMNS} FROM jobs WHERE id = ? AND team = ?"
        return next(iter(await self._jobs(sql, [job_id, team])), None)

    async def claim(
        self, lease: str, now: float, until: float, count: int, *, idle_teams_only: bool = False
    ) -> list[Job]:
        which = {"gateway": self._gateway, "count": count, "idle_teams_only": idle_teams_only}
        return await self._jobs(_CLAIM, {"lease": lease, "until": until, "now": now, **which})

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
        self._neighbours.close()

    async def _jobs(self, sql: str, values: Any) -> list[Job]:
        return await self._thread.run(
            lambda db: [Job(**row) for row in db.execute(sql, values).fetchall()]
        )

    async def _change(self, sql: str, values: Any) -> bool:
        return await self._thread.run(lambda db: db.execute(sql, values).rowcount > 0)


def _connect(path: Path) -> sqlite3.Connection:
    db = open_database(path, _MIGRATIONS, "synchronous = FULL", "secure_delete = ON")
    db.isolation_level = None  # each statement commits
    db.row_factory = sqlite3.Row
    return db
