"""Everything that one worker keeps running, from start-up to shutdown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from gateway.downstream.client import api_key_in
from gateway.jobs.runner import JobRunner
from gateway.levers.prefix.upkeep import ask_about_templates, share_learned_lines
from gateway.pipeline import Pipeline
from gateway.policy.compiled import Caller
from gateway.policy.live import LivePolicy
from gateway.server.telemetry import telemetry
from gateway.settings import Settings
from gateway.shadow import shadowing
from gateway.store.bookkeeper import Bookkeeper
from gateway.store.sqlite import SqliteStore
from gateway.upstream.pool import Pool

_INDEXING_WAIT_S = 5


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    policy: LivePolicy
    pool: Pool
    books: Bookkeeper
    pipeline: Pipeline


@contextlib.asynccontextmanager
async def running(settings: Settings, policy: LivePolicy) -> AsyncIterator[Runtime]:
    pool = Pool(settings)
    books = Bookkeeper(SqliteStore(settings.data_dir), settings)
    pipeline = Pipeline(settings, policy, pool, books)
    chores = [asyncio.create_task(chore) for chore in _chores(settings, policy, books, pipeline)]
    try:
        # A small folder is searchable from the first request; a large one is not waited for.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_INDEXING_WAIT_S):
                for folder in pipeline.preparation.folders.match(policy.current):
                    await folder.is_indexed.wait()
        async with telemetry(settings, books, pipeline), shadowing(settings, pool, pipeline):
            yield Runtime(settings, policy, pool, books, pipeline)
    finally:
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        pipeline.preparation.prefetched.cancel_all()
        await pipeline.budgets.close()
        await pipeline.jobs.store.close()
        await pool.close()
        await books.flush()
        await books.store.close()


def _chores(
    settings: Settings, policy: LivePolicy, books: Bookkeeper, pipeline: Pipeline
) -> list[Coroutine[Any, Any, None]]:
    prefix, services = pipeline.planner.prefix, pipeline.services
    return [
        policy.follow_file(),
        books.run(),
        pipeline.fleet.keep_warm(policy),
        pipeline.preparation.folders.follow(policy),
        share_learned_lines(prefix, books),
        ask_about_templates(prefix, policy, services),
        pipeline.planner.trim.counter.load_when_needed(policy, offline=settings.offline),
        JobRunner(settings, policy, pipeline.jobs, services, pipeline.handle).run(),
    ]


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.state.runtime
    return runtime


CurrentRuntime = Annotated[Runtime, Depends(_runtime)]


async def _caller(request: Request, runtime: CurrentRuntime) -> Caller:
    return runtime.policy.current.identify(api_key_in(dict(request.scope["headers"])))


CurrentCaller = Annotated[Caller, Depends(_caller)]
