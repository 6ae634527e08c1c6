"""A job, the interface of its store, and the queue that accepts, finds and cancels jobs.

A job is stored before it is accepted, and is then leased to the worker that runs it.
"""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass
from typing import Final, Literal, Protocol
from urllib.parse import quote

from gateway.core.exchange import Exchange
from gateway.core.responder import Responder
from gateway.errors import NO_RETRY, GatewayError, too_many
from gateway.limits.admission import JOB_KEY_HEADER
from gateway.plan import SKIPPED, Plan
from gateway.settings import Settings
from gateway.store.base import StoreError
from gateway.upstream.headers import headers_that_matter
from gateway.upstream.retries import may_send_a_copy
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.request import Generation

log = logging.getLogger(__name__)

ROUTE: Final = "/gateway/jobs"

_FAILURE_SHOWN_FOR_S: Final = 10
_OWN_REFUSALS: Final = ("rate_limit_exceeded", "overloaded")

AddResult = Literal["added", "too_many", "too_large"]


@dataclass(slots=True)
class Job:
    id: str
    team: str
    route: str
    status: str  # queued, in_progress, completed, failed or cancelled
    created_at: float
    finished_at: float | None = None
    due_at: float | None = None  # when a worker may next take it up: to run it, or for its webhook
    lease: str | None = None
    tries: int = 0
    repeatable: bool = True
    request_id: str | None = None
    status_code: int | None = None
    headers: bytes | None = None
    request: bytes | None = None  # erased when the job ends
    result: bytes | None = None


class JobStore(Protocol):
    @property
    def may_hold_jobs(self) -> bool: ...

    @property
    def damage(self) -> str | None: ...

    async def add(self, job: Job, most_unfinished: int, most_bytes: int) -> AddResult:
        """The limits are per team. The bytes are those of waiting requests and of results."""

    async def take_over(self, policy_hash: str, abandoned_before: float) -> None:
        """Adopt the jobs that earlier runs of this gateway have left behind."""

    async def get(self, job_id: str, team: str) -> Job | None: ...

    async def claim(
        self, lease: str, now: float, until: float, count: int, *, idle_teams_only: bool = False
    ) -> list[Job]:
        """Lease jobs that are due, including any whose worker died and let its lease run out.

        Finished jobs that owe a webhook go first. Then teams take turns, and those with the fewest
        jobs running come earliest.
        """

    async def renew(self, lease: str, job_ids: list[str], until: float) -> set[str]:
        """Return the jobs that are still this worker's. The others were cancelled."""

    async def put_back(self, job: Job, due_at: float | None, tries: int) -> None: ...

    async def finish(self, job: Job, now: float) -> None:
        """A job that has already ended stays as it ended."""

    async def delete(self, job_id: str) -> None: ...

    async def expire(self, finished_before: float) -> None: ...


def is_waiting_its_turn(exchange: Exchange) -> bool:
    """Whether this is a job that a limit or a full queue held back, which is not a failure."""
    is_job = exchange.client.job_of is not None
    return is_job and exchange.call is None and exchange.record.error in _OWN_REFUSALS


class JobQueue:
    def __init__(self, settings: Settings, store: JobStore) -> None:
        self.store = store
        self.wake_runner = asyncio.Event()  # wakes this worker's runner; other workers poll
        # Jobs to delete: their write may have succeeded, but the request was answered directly.
        self.withdrawn: deque[str] = deque(maxlen=10_000)
        self._settings = settings
        self._failure: str | None = None
        self._failed_at = 0.0

    @property
    def failure(self) -> str | None:
        is_recent = time.monotonic() < self._failed_at + _FAILURE_SHOWN_FOR_S
        return self.store.damage or (self._failure if is_recent else None)

    def record_failure(self, error: StoreError | None) -> None:
        """Log and remember a SQLite failure, or clear it. The Redis connection reports its own."""
        if error and not (self.failure or self._settings.redis_url):
            log.error("No job can be accepted or run: %s", error)
        self._failure = str(error) if error and not self._settings.redis_url else None
        self._failed_at = time.monotonic()

    async def accept(self, responder: Responder, plan: Plan[Generation]) -> bool:
        """Store the request as a job and answer 202.

        Return False if it cannot be stored. `Prefer` is optional, so it is then answered directly.
        """
        exchange, request = responder.exchange, plan.origin.request
        record, settings = exchange.record, self._settings
        headers = headers_that_matter(exchange.client.headers, exchange.policy)
        headers[JOB_KEY_HEADER.decode()] = quote(record.key or "")
        body = {
            name: value
            for name, value in request.body.items()
            if name not in ("stream", "stream_options")
        }
        job = Job(
            id=record.id.replace("req_", "job_", 1),
            team=exchange.team,
            route=record.route,
            status="queued",
            created_at=record.at,
            due_at=record.at,
            repeatable=may_send_a_copy(request),
            headers=encode(headers),
            request=encode(body),
        )
        try:
            added = await self.store.add(job, settings.max_jobs, settings.max_job_storage)
        except StoreError as error:
            self.record_failure(error)
            if error.may_have_worked and not job.repeatable:
                message = f"It is not known whether job {job.id} was stored. Poll it to find out."
                raise GatewayError(503, "store_unavailable", message, headers=NO_RETRY) from None
            if error.may_have_worked:
                self.withdrawn.append(job.id)
            exchange.decide("jobs", SKIPPED, "the job could not be stored")
            return False
        record.route = ROUTE
        self.record_failure(None)
        if added == "too_many":
            raise too_many(f"{settings.max_jobs} unfinished jobs", 5)
        if added == "too_large":
            what = "bytes of stored jobs and results (GATEWAY_MAX_JOB_STORAGE)"
            raise too_many(f"{settings.max_job_storage} {what}", 5)
        self.wake_runner.set()
        location = f"{ROUTE}/{job.id}".encode()
        responder.extra_headers += [
            (b"location", location),
            (b"preference-applied", b"respond-async"),
        ]
        await responder.answer_json(202, encode(self.describe(job)))
        return True

    async def find(self, job_id: str, team: str | None) -> Job:
        job = await self.store.get(job_id, team) if team and self.store.may_hold_jobs else None
        if job is None or (
            job.finished_at and job.finished_at + self._settings.job_ttl < time.time()
        ):
            raise GatewayError(
                404, "job_not_found", "Your team has no such job, or it has expired."
            )
        return job

    async def cancel(self, job_id: str, team: str | None) -> Job:
        """A job that has already ended stays as it ended."""
        job = await self.find(job_id, team)
        job.status = "cancelled"
        await self.store.finish(job, time.time())
        self.wake_runner.set()
        return await self.find(job_id, team)

    def describe(self, job: Job) -> Json:
        outcome = decode(job.result) if job.result else {}
        return {
            "id": job.id,
            "object": "gateway.job",
            "status": job.status,
            "created_at": int(job.created_at),
            "finished_at": job.finished_at and int(job.finished_at),
            "expires_at": job.finished_at and int(job.finished_at + self._settings.job_ttl),
            "request_id": job.request_id,
            "status_code": job.status_code,
            "result": outcome if job.status == "completed" else None,
            "error": outcome.get("error") if job.status == "failed" else None,
        }
