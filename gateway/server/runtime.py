"""Everything that one worker keeps running, from start-up to shutdown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from gateway.downstream.client import api_key_in
from gateway.pipeline import Pipeline
from gateway.policy.compiled import Caller
from gateway.policy.live import LivePolicy
from gateway.server.telemetry import telemetry
from gateway.settings import Settings
from gateway.shadow import shadowing
from gateway.store.bookkeeper import Bookkeeper
from gateway.store.sqlite import SqliteStore
from gateway.upstream.pool import Pool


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
    chores = [asyncio.create_task(chore) for chore in (policy.follow_file(), books.run())]
    try:
        async with telemetry(settings, books, pipeline), shadowing(settings, pool, pipeline):
            yield Runtime(settings, policy, pool, books, pipeline)
    finally:
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        await pool.close()
        await books.flush()
        await books.store.close()


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.state.runtime
    return runtime


CurrentRuntime = Annotated[Runtime, Depends(_runtime)]


async def _caller(request: Request, runtime: CurrentRuntime) -> Caller:
    return runtime.policy.current.identify(api_key_in(dict(request.scope["headers"])))


CurrentCaller = Annotated[Caller, Depends(_caller)]
