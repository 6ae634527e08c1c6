"""A worker's connection to Redis: calls go in batches, and fail at once during an outage."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, cast

import redis.asyncio
from redis import exceptions

from gateway.store.base import StoreError
from gateway.store.redis.address import FAILURES, RedisAddress

log = logging.getLogger(__name__)

_BULK_TIMEOUT_S = 5.0  # for calls that no request waits for
_GRACE_ITERATIONS = 20  # loop iterations. A call on a new connection takes about ten
_PROBE_INTERVAL_S = 0.25
_MOST_BATCHES = 8  # in flight at once; more calls than that join the next batch
_CALLS_PER_BATCH = 100  # a batch has one timeout, which thousands of calls would overrun
_MOST_BULK_CALLS = 8
# When one outage soon follows another, reconnecting is delayed, so that the log stays quiet. The
# delay is still short, because catching up after a long one can cause the next outage.
_STEADY_AFTER_S = 15.0
_LONGEST_PAUSE_S = 2.0

_Call = tuple[tuple[Any, ...], "asyncio.Future[Any]"]


class UnansweredError(StoreError):
    """The call was sent, and may have been carried out."""

    may_have_worked = True


class RedisConnection:
    """`open_store` opens and closes it. Records, limits and jobs all share it."""

    def __init__(self, address: RedisAddress, timeout_s: float) -> None:
        self.address = address
        self.outage: str | None = None  # why Redis is considered unreachable
        self.outages = 0
        self._timeout_s = timeout_s
        self._client: Any = None
        self._is_down = asyncio.Event()
        self._queued: deque[_Call] = deque()
        self._batches: set[asyncio.Task[None]] = set()
        self._is_gathering = False
        self._bulk_slots = asyncio.Semaphore(_MOST_BULK_CALLS)

    async def open(self) -> None:
        """A gateway starts whether Redis is there or not."""
        try:
            async with asyncio.timeout(max(2, self._timeout_s)):
                await self._connect()
        except FAILURES as error:
            self._begin_outage(error)

    async def keep_connected(self) -> None:
        loop, pause_s, back_at = asyncio.get_running_loop(), 0.0, -math.inf
        while True:
            await self._is_down.wait()
            is_flapping = loop.time() - back_at < _STEADY_AFTER_S
            pause_s = min(2 * pause_s + _PROBE_INTERVAL_S, _LONGEST_PAUSE_S) if is_flapping else 0
            await asyncio.sleep(pause_s)
            while self.outage:
                try:
                    async with asyncio.timeout(_BULK_TIMEOUT_S):
                        await self._connect()
                    self.outage = None
                except Exception as error:  # whatever it is, the next try may work
                    self.outage = self._described(error)
                    await asyncio.sleep(_PROBE_INTERVAL_S)
            self._is_down.clear()
            back_at = loop.time()
            log.info("%s is back.", self.address)

    def ask(self, *command: Any) -> "asyncio.Future[Any]":
        """For calls that a request waits for. Those of one loop iteration share a round trip."""
        answer = asyncio.get_running_loop().create_future()
        answer.add_done_callback(_mark_error_retrieved)
        if self.outage:
            answer.set_exception(StoreError(self.outage))
        else:
            self._queued.append((command, answer))
            self._start_batch()
        return answer

    async def run(self, *commands: tuple[Any, ...]) -> list[Any]:
        """For bulk work, which has a connection to itself and so holds up no request."""
        if self.outage:
            raise StoreError(self.outage)
        async with self._bulk_slots:
            results = await self._exchange(list(commands), _BULK_TIMEOUT_S)
        for result in results:
            if isinstance(result, StoreError):
                raise result
        return results

    async def aclose(self) -> None:
        while self._batches:
            await asyncio.wait(self._batches)
        await _discard(self._client)

    def _start_batch(self) -> None:
        if not self._is_gathering and len(self._batches) < _MOST_BATCHES:
            self._is_gathering = True
            self._batches.add(asyncio.create_task(self._send_batch()))

    async def _send_batch(self) -> None:
        calls = [self._queued.popleft() for _ in range(min(len(self._queued), _CALLS_PER_BATCH))]
        self._is_gathering = False
        if self._queued:
            self._start_batch()
        try:
            results = await self._exchange([command for command, _ in calls], self._timeout_s)
            for (_, answer), result in zip(calls, results, strict=True):
                if not answer.done():
                    is_error = isinstance(result, StoreError)
                    (answer.set_exception if is_error else answer.set_result)(result)
        finally:
            self._batches.discard(asyncio.current_task())
            if self._queued:
                self._start_batch()

    async def _exchange(self, commands: list[tuple[Any, ...]], timeout_s: float) -> list[Any]:
        """Each command's result, or its StoreError."""
        if self.outage:
            return [StoreError(self.outage) for _ in commands]
        client, task = self._client, cast("asyncio.Task[Any]", asyncio.current_task())
        cancellations = task.cancelling()
        try:
            async with _redis_timeout(timeout_s):
                pipeline = client.pipeline(transaction=False)
                for command in commands:
                    pipeline.execute_command(*command)
                results = await pipeline.execute(raise_on_error=False)
        except Exception as error:  # whatever the client raises, no request may fail with it
            results = [error] * len(commands)
        if task.cancelling() > cancellations:  # Python 3.11's `wait_for`, in the client, loses some
            raise asyncio.CancelledError
        return [self._failure(r, client) if isinstance(r, Exception) else r for r in results]

    def _failure(self, error: Exception, client: Any) -> StoreError:
        """A refusal such as "out of memory" fails only its call. Anything else is an outage."""
        has_moved = (exceptions.ReadOnlyError, exceptions.ClusterError, exceptions.AskError)
        if isinstance(error, exceptions.ResponseError) and not isinstance(error, has_moved):
            return StoreError(self._described(error))
        if client is self._client:
            self._begin_outage(error)
        return UnansweredError(self._described(error))

    def _begin_outage(self, error: Exception) -> None:
        if self.outage is None:  # once per outage, not once per request
            self.outage = self._described(error)
            self.outages += 1
            self._is_down.set()
            log.error("Each worker keeps its own limits and records for now. %s", self.outage)

    async def _connect(self) -> None:
        """Make a new client, which looks up the master again and has no dead connections."""
        client = self.address.client(redis.asyncio, _BULK_TIMEOUT_S)
        try:
            if self.address.mode == "server" and await _is_cluster_node(client):
                await _discard(client)
                client = self.address.client(redis.asyncio, _BULK_TIMEOUT_S, is_cluster=True)
            await client.ping()  # of a Cluster, every node that holds keys
            # Connections are opened now, so that no handshake counts against a request's timeout.
            pings = (client.ping() for _ in range(_MOST_BATCHES + 2))
            await asyncio.gather(*pings, return_exceptions=True)
            async with _redis_timeout(self._timeout_s):
                # A replica refuses this write, and a full server does not.
                await client.delete(self.address.key("probe"))
        except BaseException:
            await _discard(client)
            raise
        client, self._client = self._client, client
        await _discard(client)

    def _described(self, error: Exception) -> str:
        is_silence = isinstance(error, TimeoutError | exceptions.TimeoutError)
        return self.address.problem("it did not answer in time" if is_silence else error)


@contextlib.asynccontextmanager
async def _redis_timeout(timeout_s: float) -> AsyncIterator[None]:
    """A timeout that does not blame Redis for this process being busy.

    Once the time is up, the loop gets a few more iterations to read an answer that has arrived.
    They take a millisecond each if it is idle.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def count_down(iterations: int) -> None:
        nonlocal timer
        if iterations:
            timer = loop.call_later(0.001, count_down, iterations - 1)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        timer = loop.call_later(timeout_s, count_down, _GRACE_ITERATIONS)
        try:
            yield
        finally:
            timer.cancel()


async def _is_cluster_node(client: Any) -> bool:
    try:
        return bool((await client.info("cluster")).get("cluster_enabled"))
    except exceptions.NoPermissionError:
        return False


async def _discard(client: Any) -> None:
    if client is None:
        return
    manager = getattr(getattr(client, "connection_pool", None), "sentinel_manager", None)
    for part in (client, *(manager.sentinels if manager else ())):
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(1):
                await part.aclose()


def _mark_error_retrieved(answer: "asyncio.Future[Any]") -> None:
    if not answer.cancelled():
        answer.exception()
