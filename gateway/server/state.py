"""Opening the state that workers share: in Redis, or else in SQLite and shared memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from gateway.jobs.queue import JobStore
from gateway.jobs.sqlite import SqliteJobs
from gateway.limits.limiter import Limiter, LocalLimits, WorkerLimits
from gateway.records.timeline import now
from gateway.runtime.background import in_background
from gateway.runtime.worker_memory import WorkerMemory
from gateway.server.store_move import prepare_store
from gateway.settings import Settings
from gateway.store.buffered import BufferedStore
from gateway.store.choice import open_store
from gateway.store.rows import RowStore, SqliteRows
from gateway.store.shared_cache import SharedCache
from gateway.store.sqlite.database import restrict_stored_files

_ROW_STORES = ("trials", "notices", "spend", "present")


@dataclass(frozen=True)
class State:
    store: BufferedStore
    shared_cache: SharedCache
    limiter: Limiter
    jobs: JobStore
    trials: RowStore
    notices: RowStore
    spend: RowStore
    present: RowStore | None  # None for a worker that is alone


@contextlib.asynccontextmanager
async def shared_state(settings: Settings, memory: WorkerMemory | None) -> AsyncIterator[State]:
    jobs: JobStore
    limiter: Limiter
    rows: list[RowStore] = []
    restrict_stored_files(settings.data_dir)
    await asyncio.to_thread(prepare_store, settings)
    async with contextlib.AsyncExitStack() as stack:  # it closes these in reverse order
        opened, redis = await stack.enter_async_context(open_store(settings))
        if redis:
            from gateway.jobs.redis import RedisJobs
            from gateway.limits.redis import RedisLimits
            from gateway.store.redis.store import RedisRows

            jobs, limiter = RedisJobs(redis), RedisLimits(redis, settings.workers)
            rows += [RedisRows(redis, name) for name in _ROW_STORES]
            await stack.enter_async_context(in_background(limiter.keep_leases))
        else:
            jobs = SqliteJobs(settings)
            stack.push_async_callback(jobs.close)
            for name in _ROW_STORES:
                rows.append(file := SqliteRows(settings.data_dir, name))
                stack.push_async_callback(file.aclose)
            limiter = WorkerLimits(memory) if memory else LocalLimits(now, settings.workers)
        store, shared_cache = BufferedStore(opened, settings), SharedCache(opened, settings)
        await stack.enter_async_context(in_background(*store.loops))
        stack.push_async_callback(store.flush_at_shutdown)
        stack.push_async_callback(shared_cache.close)
        trials, notices, spend, present = rows
        shared = present if redis or settings.workers > 1 else None
        yield State(store, shared_cache, limiter, jobs, trials, notices, spend, shared)
