"""What Redis adds to a request, and what a request costs Redis."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.rig import load
from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.redis_server import RedisServer
from benchmarks.rig.results import print_table
from gateway.settings import Settings
from gateway.store.choice import history_of

ROUNDS = 3
SECONDS = 8


def redis_cpu_s(redis: RedisServer) -> float:
    used = redis.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


async def measure(proxies: dict[str, Server], backend: Server, redis: RedisServer) -> None:
    supply = load.requests(20_000)
    rounds: dict[str, list[list[float]]] = {name: [] for name in proxies}
    for _ in range(ROUNDS):
        direct_ms = await load.median_ttft_ms(backend.port, supply, 0.5)
        for name, proxy in proxies.items():
            added_ms = await load.median_ttft_ms(proxy.port, supply, 1) - direct_ms
            before_s = redis_cpu_s(redis)
            per_second, cpu_us = await load.saturate(proxy, supply, SECONDS)
            await proxy.at_rest()
            redis_us = (redis_cpu_s(redis) - before_s) / (per_second * SECONDS) * 1e6
            rounds[name].append([added_ms, cpu_us, redis_us, proxy.memory_mb()])
    forms = ("{:.2f} ms", "{:.0f} µs", "{:.0f} µs", "{:.0f} MB")
    print_table(
        ["Store", "Added TTFT", "Gateway's CPU", "Redis's CPU", "Worker's memory"],
        [
            [name, *map(str.format, forms, map(median, zip(*rows, strict=True)))]
            for name, rows in rounds.items()
        ],
    )


def main() -> None:
    with contextlib.ExitStack() as stack:
        backend, core = stack.enter_context(load.instant_backend())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((redis := RedisServer(folder, "appendonly yes")).stop)
        limited = load.policy(backend.url)
        unlimited = limited | {"teams": {"bench": {"keys": [load.KEY]}}}
        env = {"GATEWAY_REDIS_URL": redis.url}
        proxies = {
            "SQLite": stack.enter_context(gateway(limited, core=core)),
            "Redis, no limits": stack.enter_context(gateway(unlimited, core=core, env=env)),
            "Redis, all three limits": stack.enter_context(gateway(limited, core=core, env=env)),
        }
        uvloop.run(measure(proxies, backend, redis))
        history_of(Settings(redis_url=redis.url)).roll_up()
        time.sleep(0.5)
        records = redis.client.hlen("gateway:1:{history}:records")
        if not records:
            sys.exit("No record reached Redis.")
        size = redis.client.info("memory")["used_memory"] / records
        print(f"Redis holds {records:,} records in {size:,.0f} bytes each.")


if __name__ == "__main__":
    main()
