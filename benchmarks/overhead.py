"""What a proxy adds, on one core, in front of a backend that answers at once."""

import argparse
import asyncio
import contextlib
import itertools
import os
import sys
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import median

import httpx
import uvloop

from benchmarks.rig import peers
from benchmarks.rig.instant_backend import CHUNKS
from benchmarks.rig.processes import Server, gateway, server
from benchmarks.rig.raw_client import Connection, encode_request
from benchmarks.rig.results import Targets, percentile, print_table

KEY = "sk-benchmark-0123456789abcdef"
CLIENTS = 32
ROUNDS = 5
PROXIES = ("gateway", "vllm-router", "litellm")


@dataclass
class Figures:
    added_ms: float
    added_large_ms: float
    per_second: float
    cpu_us: float
    memory_mb: float


def policy(backend_url: str) -> dict[str, object]:
    levers = {"max_tokens": 400, "route": {"simple": "small"}, "prefix": {"move_volatile": True}}
    return {
        "backends": {"main": {"url": backend_url, "api_key": "none"}},
        "models": {"big": {}, "small": {"context_tokens": 128_000}},
        "teams": {"bench": {"keys": [KEY]}},
        "rules": [{"name": "bench", "match": {"team": "bench"}, **levers}],
    }


def body(number: int, size: int) -> dict[str, object]:
    """Each request has its own clock and question, so that no lever can answer from memory."""
    clock = datetime(2026, 1, 1) + timedelta(seconds=number)
    rules = (
        f"Orders of kind {n} ship within two days, and returns are free of charge.\n"
        for n in range(size // 73)
    )
    messages = [
        {"role": "system", "content": f"Current time: {clock.isoformat()}\n{''.join(rules)}"},
        {"role": "user", "content": f"Where is my order {number}?"},
    ]
    return {"model": "big", "messages": messages, "stream": True}


async def median_ttft_ms(port: int, requests: list[bytes], seconds: float) -> float:
    connection, times = await Connection.open(port), []
    deadline = time.monotonic() + seconds
    for request in itertools.cycle(requests):
        times.append(await connection.ask(request, CHUNKS) * 1000)
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(0.002)  # so that no request queues behind the last one's clean-up
    connection.close()
    return percentile(times, 50)


async def saturate(proxy: Server, requests: list[bytes], seconds: float) -> tuple[float, float]:
    """Requests per second, and the proxy's CPU microseconds for each."""
    supply, started, cpu_before = itertools.cycle(requests), time.monotonic(), proxy.cpu_s()

    async def client() -> int:
        connection, count = await Connection.open(proxy.port), 0
        while time.monotonic() < started + seconds:
            await connection.ask(next(supply), CHUNKS)
            count += 1
        connection.close()
        return count

    count = sum(await asyncio.gather(*(client() for _ in range(CLIENTS))))
    return count / (time.monotonic() - started), (proxy.cpu_s() - cpu_before) / count * 1e6


async def measure(
    proxies: dict[str, Server], backend: Server, seconds: float
) -> dict[str, Figures]:
    """The proxies take turns, so that a spell of noise on the machine does not fall on one."""
    small = [encode_request(body(n, 2000), KEY) for n in range(20_000)]
    large = [encode_request(body(n, 200_000), KEY) for n in range(200)]
    memory_mb = {name: proxy.memory_mb() for name, proxy in proxies.items()}
    rounds: dict[str, list[list[float]]] = {name: [] for name in proxies}
    for proxy in proxies.values():
        await saturate(proxy, small, 2)  # warm up
    for _ in range(ROUNDS):
        direct = [await median_ttft_ms(backend.port, requests, 0.5) for requests in (small, large)]
        for name, proxy in proxies.items():
            through = [await median_ttft_ms(proxy.port, r, seconds / 4) for r in (small, large)]
            added = [ms - base for ms, base in zip(through, direct, strict=True)]
            rounds[name].append([*added, *await saturate(proxy, small, seconds)])
    return {
        name: Figures(*map(median, zip(*rows, strict=True)), memory_mb[name])
        for name, rows in rounds.items()
    }


def check_levers_ran(proxy: Server) -> None:
    headers = {"authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=proxy.url, headers=headers, trust_env=False) as client:
        response = client.post("/v1/chat/completions", json=body(0, 2000))
        record = client.get(f"/gateway/requests/{response.headers['x-gateway-request-id']}").json()
    if record["levers"] != {"cap": "400", "route": "small", "prefix": "moved"}:
        sys.exit(f"The levers did not all run: {record['levers']}")


def start(name: str, backend_url: str, core: int) -> contextlib.AbstractContextManager[Server]:
    if name == "litellm":
        return peers.litellm(backend_url, KEY, core)
    if name == "vllm-router":
        return peers.vllm_router([backend_url], core)
    return gateway(policy(backend_url), core=core)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROXIES, default=PROXIES)
    parser.add_argument("--seconds", type=float, default=4, help="of full load, in each round")
    arguments = parser.parse_args()
    proxy_core, load_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {load_core})
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(
            server([sys.executable, "-m", "benchmarks.rig.instant_backend"], "/")
        )
        proxies = {
            n: stack.enter_context(start(n, backend.url, proxy_core)) for n in arguments.only
        }
        figures = uvloop.run(measure(proxies, backend, arguments.seconds))
        if "gateway" in proxies:
            check_levers_ran(proxies["gateway"])
    print_table(
        [
            "Proxy",
            "Added TTFT",
            "With a 200 KB prompt",
            "Requests/s",
            "CPU per request",
            "Memory at rest",
        ],
        [
            [
                name,
                f"{f.added_ms:.2f} ms",
                f"{f.added_large_ms:.2f} ms",
                f"{f.per_second:,.0f}",
                f"{f.cpu_us:,.0f} µs",
                f"{f.memory_mb:.0f} MB",
            ]
            for name, f in figures.items()
        ],
    )
    targets = Targets()
    if (ours := figures.get("gateway")) and (theirs := figures.get("litellm")):
        targets.at_least("LiteLLM's added TTFT over ours", theirs.added_ms / ours.added_ms, 12)
        targets.at_least("our requests/s over LiteLLM's", ours.per_second / theirs.per_second, 35)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
