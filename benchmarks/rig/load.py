"""The workload of the speed benchmarks, and ways to put it on a proxy."""

import asyncio
import contextlib
import itertools
import os
import resource
import sys
import time
from collections.abc import AsyncIterator, Iterator
from datetime import datetime, timedelta
from typing import Any

from benchmarks.rig.instant_backend import CHUNKS, PACED_CHUNKS
from benchmarks.rig.processes import Server, server
from benchmarks.rig.raw_client import Connection, encode_request
from benchmarks.rig.results import percentile
from benchmarks.rig.stream_shapes import SHAPES
from gateway import native

KEY = "sk-benchmark-0123456789abcdef"
CLIENTS = 32
FLOWING_STREAMS = 200
LEVERS = {"max_tokens": 400, "route": {"simple": "small"}, "prefix": {"move_volatile": True}}
# They are checked and charged on every request, and never reached.
LIMITS = {"requests_per_minute": 10**7, "tokens_per_minute": 10**11, "concurrent": 10**5}


def policy(backend_url: str) -> dict[str, Any]:
    return {
        "backends": {"main": {"url": backend_url, "api_key": "none"}},
        "models": {"big": {}, "small": {"context_tokens": 128_000}},
        "teams": {"bench": {"keys": [KEY], "limits": LIMITS}},
        "rules": [{"name": "bench", "match": {"team": "bench"}, **LEVERS}],
    }


def body(number: int, size: int = 2000, remark: str = "") -> dict[str, Any]:
    """Each request has its own clock and question, so that no lever can answer from memory."""
    clock = datetime(2026, 1, 1) + timedelta(seconds=number)
    rules = (
        f"Orders of kind {n} ship within two days, and returns are free of charge.\n"
        for n in range(size // 73)
    )
    messages = [
        {
            "role": "system",
            "content": f"Current time: {clock.isoformat()}\n{''.join(rules)}{remark}",
        },
        {"role": "user", "content": f"Where is my order {number}?"},
    ]
    return {"model": "big", "messages": messages, "stream": True}


def requests(
    count: int, size: int = 2000, remark: str = "", shape: str = "plain", path: str = ""
) -> list[bytes]:
    """With a `path`, the client speaks another API than the backend's stream is in."""
    path = path or SHAPES[shape].path
    return [encode_request(_in_api(body(n, size, remark), path), KEY, path) for n in range(count)]


def _in_api(chat: dict[str, Any], path: str) -> dict[str, Any]:
    if path == "/v1/chat/completions":
        return chat
    system, *turns = chat.pop("messages")
    if path == "/v1/responses":
        return chat | {"instructions": system["content"], "input": turns}
    return chat | {"system": system["content"], "messages": turns, "max_tokens": 1000}


@contextlib.contextmanager
def instant_backend() -> Iterator[tuple[Server, int]]:
    """It shares a core with this process. Also gives the core that is left for a proxy."""
    if not native.is_in_use():
        print("The request path is interpreted. scripts/compile compiles it.", file=sys.stderr)
    proxy_core, load_core, *_ = cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {load_core})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with server([sys.executable, "-m", "benchmarks.rig.instant_backend"], "/") as backend:
        yield backend, proxy_core
    os.sched_setaffinity(0, cores)


async def median_ttft_ms(port: int, supply: list[bytes], seconds: float) -> float:
    connection, times = await Connection.open(port), []
    deadline = time.monotonic() + seconds
    for request in itertools.cycle(supply):
        times.append(await connection.ask(request, CHUNKS) * 1000)
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(0.002)  # so that no request queues behind the last one's clean-up
    connection.close()
    return percentile(times, 50)


async def saturate(
    proxy: Server, supply: list[bytes], seconds: float, clients: int = CLIENTS
) -> tuple[float, float]:
    """Requests per second, and the proxy's CPU microseconds for each."""
    endless, started, cpu_before = itertools.cycle(supply), time.monotonic(), proxy.cpu_s()

    async def client() -> int:
        connection, count = await Connection.open(proxy.port), 0
        while time.monotonic() < started + seconds:
            await connection.ask(next(endless), CHUNKS)
            count += 1
        connection.close()
        return count

    count = sum(await asyncio.gather(*(client() for _ in range(clients))))
    return count / (time.monotonic() - started), (proxy.cpu_s() - cpu_before) / count * 1e6


@contextlib.asynccontextmanager
async def open_streams(
    port: int, count: int, *, flowing: bool, shape: str = "plain", path: str = ""
) -> AsyncIterator[list[tuple[Connection, "asyncio.Task[float]"]]]:
    """Paced streams that each have their first token. Unless `flowing`, no more comes."""
    streams: list[tuple[Connection, asyncio.Task[float]]] = []
    try:
        pacing = f"paced({count + (not flowing)} {shape})"
        for request in requests(count, remark=pacing, shape=shape, path=path):
            connection = await Connection.open(port)
            streams.append((connection, asyncio.create_task(connection.ask(request, PACED_CHUNKS))))
            if len(streams) % 50 == 0 or len(streams) == count:
                async with asyncio.timeout(60):
                    while not all(connection.first_token for connection, _ in streams[-50:]):
                        await asyncio.sleep(0.002)
        yield streams
    finally:
        for connection, asking in streams:
            asking.cancel()
            connection.close()


async def cpu_us_per_chunk(
    proxy: Server, count: int, request_us: float, shape: str = "plain", path: str = ""
) -> float:
    """What long streams cost beyond as many short ones, for each chunk more that they have."""
    cpu_before = proxy.cpu_s()
    async with open_streams(proxy.port, count, flowing=True, shape=shape, path=path) as streams:
        await asyncio.gather(*(asking for _, asking in streams))
    return ((proxy.cpu_s() - cpu_before) / count * 1e6 - request_us) / (PACED_CHUNKS - CHUNKS)
