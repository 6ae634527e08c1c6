"""Two gateways on Redis, through faults, restarts, large bodies and overload. Is anything lost?"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from benchmarks.rig import load
from benchmarks.rig.echo_backend import answer_to
from benchmarks.rig.open_loop import Arrivals
from benchmarks.rig.processes import Server, gateway, server, write_policy
from benchmarks.rig.raw_client import encode_request
from benchmarks.rig.redis_server import RedisServer
from benchmarks.rig.results import Targets, print_table

CLIENTS = 32
HUNG_AFTER_S = 15
SLOWEST_PER_SECOND = 100  # below this, the run is given up
LIMIT = 1200  # requests a minute, for a team that sends many more
LARGE_SHARE, LARGE_SIZES = 0.001, (300_000, 3_000_000, 20_000_000)
FLOOD_PER_SECOND, FLOOD_S = 4000, 3  # of 40 KB each, at one gateway
# What the backend is told to do, and how many of a hundred requests tell it so.
FAULTS = {
    "whole": 90,
    "refused": 2,
    "reset": 2,
    "quiet": 1,
    "garbled": 1,
    "stalled": 2,
    "silent": 2,
}
SETTINGS = {
    "GATEWAY_DRAIN_DELAY": "1s",
    "GATEWAY_MAX_PENDING_RECORDS": "1000",  # so few that the outage overflows it
    "GATEWAY_CACHE_SIZE": "8MiB",  # so that it is full early, and hides no leak
}


def policy(backend_url: str, cap: int) -> dict[str, Any]:
    teams = {
        "free": {"keys": ["free"], "limits": load.LIMITS},
        "flood": {"keys": ["flood"], "priority": "batch"},
        "limited": {"keys": ["limited"], "limits": {"requests_per_minute": LIMIT}},
    }
    levers = load.LEVERS | {"max_tokens": cap, "cache": {"ttl": "1m"}}
    whole = load.policy(backend_url) | {"teams": teams, "admin_keys": ["admin"]}
    uncached = {"name": "flood", "match": {"team": "flood"}, **load.LEVERS}
    return whole | {"rules": [uncached, {"name": "soak", **levers}]}


class Soak:
    def __init__(
        self, http: aiohttp.ClientSession, backend: Server, redis: RedisServer, total: int
    ) -> None:
        self.http, self.backend, self.redis, self.total = http, backend, redis, total
        self.serving: list[tuple[Server, contextlib.ExitStack]] = []  # as a load balancer has it
        self.sent = self.reloads = self.dropped = self.large = 0
        self.flooded: Counter[int] = Counter()  # by status
        self.outcomes: Counter[str] = Counter()
        self.limited_at: list[float] = []
        self.limited_admitted = 0
        self.footprints: list[tuple[int, float, int]] = []
        self._chance = random.Random(1)

    async def add_gateway(self, outer: contextlib.ExitStack) -> None:
        own = outer.enter_context(contextlib.ExitStack())
        env = SETTINGS | {"GATEWAY_REDIS_URL": self.redis.url}
        starting = gateway(policy(self.backend.url, 400 + self.reloads), env=env)
        self.serving.append((await asyncio.to_thread(own.enter_context, starting), own))

    async def get(self, proxy: Server, path: str) -> Any:
        async with self.http.get(proxy.url + path, headers={"x-api-key": "admin"}) as reply:
            return await reply.json()

    async def client(self) -> None:
        chance = self._chance
        while self.sent < self.total:
            number, self.sent = self.sent, self.sent + 1
            (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
            if fault == "whole" and chance.random() < 0.1:
                number -= number % 500  # asked before, so it may come from the cache
            team = "limited" if fault == "whole" and chance.random() < 0.1 else "free"
            try:
                async with asyncio.timeout(HUNG_AFTER_S):
                    outcome = await self.ask(number, fault, team, chance.random() < 0.8)
            except TimeoutError:
                outcome = "hung"
            except aiohttp.ClientError as error:
                outcome = f"connection failed: {type(error).__name__}"
            self.outcomes[outcome] += 1
            if team == "limited":
                self.limited_at.append(time.monotonic())
                self.limited_admitted += outcome != "over its limit"

    async def ask(self, number: int, fault: str, team: str, stream: bool) -> str:
        stream = stream or fault == "stalled"
        body = load.body(number, 600, f"echo({number}, {fault})") | {"stream": stream}
        if is_large := self._chance.random() < LARGE_SHARE:
            body["messages"][-1]["content"] += " Well?" * (self._chance.choice(LARGE_SIZES) // 6)
        self.large += is_large
        url = f"{self._chance.choice(self.serving)[0].url}/v1/chat/completions"
        posting = self.http.post(url, json=body, headers={"x-api-key": team})
        if fault == "silent":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.3), posting:
                    return "an error that the backend did not cause"
            return "left before the first token"
        async with posting as reply:
            if fault == "stalled" and reply.ok:
                reply.close()
                return "left in mid-stream"
            content = await reply.text()
        if reply.status == 429 and team == "limited":
            return "over its limit"
        if reply.ok and stream:
            data = [line[6:] for line in content.splitlines() if line.startswith("data: ")]
            events = [json.loads(event) for event in data if event != "[DONE]"]
            text = "".join(
                c["delta"].get("content") or "" for e in events for c in e.get("choices", ())
            )
            was_told = "error" in events[-1]
        else:
            text = json.loads(content)["choices"][0]["message"]["content"] if reply.ok else ""
            was_told = not reply.ok
        expected = "".join(answer_to(number))
        if not expected.startswith(text):
            return "crossed"
        if was_told:
            return (
                "an error that the backend did not cause"
                if fault == "whole"
                else "told of the fault"
            )
        return "whole" if text == expected and fault == "whole" else "silently cut short"

    async def at(self, share: float) -> None:
        while self.sent < self.total * share:
            await asyncio.sleep(0.02)
        dropped = [(await self.get(p, "/readyz"))["records_dropped"] for p, _ in self.serving]
        print(f"{time.strftime('%X')} {self.sent:,} sent, {dropped} dropped", file=sys.stderr)

    async def keep_reloading(self) -> None:
        while self.sent < self.total:
            await asyncio.sleep(3)
            self.reloads += 1
            for proxy, _ in self.serving:
                write_policy(proxy.folder, policy(self.backend.url, 400 + self.reloads))

    async def disturb(self, stack: contextlib.ExitStack) -> None:
        await self.at(0.05)
        for old, own in list(self.serving):
            await self.add_gateway(stack)
            old.process.terminate()
            while (readiness := await self.get(old, "/readyz"))["status"] != "draining":
                await asyncio.sleep(0.05)
            self.serving.remove((old, own))
            self.dropped += readiness["records_dropped"]
            await asyncio.to_thread(own.close)
        await self.at(0.3)
        await asyncio.to_thread(self.redis.stop, signal.SIGTERM)
        await asyncio.sleep(5)
        await asyncio.to_thread(self.redis.start)
        await self.at(0.4)
        with self.redis.frozen():
            await asyncio.sleep(2)
        await self.at(0.5)
        await self.flood()
        for share in (0.6, 0.7, 0.8, 0.9, 1):
            await self.at(share)
            processes = [proxy.process for proxy, _ in self.serving]
            memory_mb = max(process.memory_info().rss for process in processes) / 2**20
            self.footprints.append((self.sent, memory_mb, max(p.num_fds() for p in processes)))

    async def flood(self) -> None:
        bodies = (load.body(n, 600, f"echo({n}, whole)") for n in range(200))
        padding = {"role": "user", "content": "And then? " * 4000}
        supply = [
            encode_request(b | {"messages": [*b["messages"], padding]}, "flood") for b in bodies
        ]
        arrivals = Arrivals(self.serving[0][0].port, supply)
        await arrivals.run(FLOOD_PER_SECOND, FLOOD_S)
        self.flooded = arrivals.statuses + Counter({0: arrivals.sent - arrivals.statuses.total()})

    async def reported(self) -> int:
        await asyncio.sleep(2)
        for proxy, _ in self.serving:
            self.dropped += (await self.get(proxy, "/readyz"))["records_dropped"]
        report = await self.get(self.serving[0][0], "/gateway/report?since=1d")
        if "teams" not in report:  # which counts as a miss, with the other figures still printed
            print(f"There is no report: {report}", file=sys.stderr)
            return 0
        return sum(team["requests"] for team in report["teams"])


async def run(total: int, stack: contextlib.ExitStack) -> int:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    stack.callback((redis := RedisServer(folder, "appendonly yes")).stop)
    backend = stack.enter_context(
        server([sys.executable, "-m", "benchmarks.rig.echo_backend"], "/")
    )
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        soak = Soak(http, backend, redis, total)
        for _ in range(2):
            await soak.add_gateway(stack)
        clients = (soak.client() for _ in range(CLIENTS))
        await asyncio.gather(soak.disturb(stack), soak.keep_reloading(), *clients)
        reported = await soak.reported()

    print_table(["Outcome", "Requests"], soak.outcomes.most_common())
    print_table(
        ["After", "Memory", "Sockets and files"],
        [[n, f"{mb:.0f} MB", fds] for n, mb, fds in soak.footprints],
    )
    seconds = soak.limited_at[-1] - soak.limited_at[0]
    allowed = LIMIT * (1 + seconds / 60)
    print(
        f"{seconds:.0f} s, {soak.reloads} reloads. Reported: {reported}. Dropped: {soak.dropped}."
    )
    print(
        f"Of {len(soak.limited_at)} limited, {soak.limited_admitted} admitted, {allowed:.0f} due."
    )
    print(f"{soak.large} large bodies. The flood, by status: {dict(soak.flooded)}.")
    total += soak.flooded.total()
    fine = ("whole", "told of", "left", "over its limit")
    (_, memory_mb, fds), *_, (_, last_memory_mb, last_fds) = soak.footprints
    targets = Targets()
    targets.at_most(
        "Hung, crossed, cut short or failed without cause",
        sum(n for o, n in soak.outcomes.items() if not o.startswith(fine)),
        0,
    )
    targets.at_most(
        "Requests neither reported nor counted as dropped", abs(total - reported - soak.dropped), 0
    )
    targets.at_least("Refusals of the flood", soak.flooded[503], 1)
    failed = soak.flooded.total() - soak.flooded[200] - soak.flooded[503]
    targets.at_most("Requests of the flood that were neither served nor refused", failed, 0)
    targets.at_most("Error of the shared limit", abs(soak.limited_admitted / allowed - 1), 0.05)
    targets.at_most("Memory at the end, over that at 60%", last_memory_mb / memory_mb, 1.05)
    targets.at_most("Sockets gained since 60%", last_fds - fds, CLIENTS)
    return targets.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)  # 200,000 only fill the caches
    total = parser.parse_args().requests
    with contextlib.ExitStack() as stack:
        return uvloop.run(asyncio.wait_for(run(total, stack), 300 + total / SLOWEST_PER_SECOND))


if __name__ == "__main__":
    sys.exit(main())
