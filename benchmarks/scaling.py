"""How the gateway's cost grows with prompts and policies, and whether one stalls other streams."""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

import httpx
import uvloop

from benchmarks.rig import load
from benchmarks.rig.instant_backend import CHUNKS
from benchmarks.rig.processes import Server, gateway, write_policy
from benchmarks.rig.raw_client import Connection, encode_request
from benchmarks.rig.results import Targets, print_table

SIZES = (20_000, 200_000, 2_000_000)
TEAMS = 1000
HUGE = 20_000_000
ROUNDS = 3


def with_history(number: int, size: int, turn_size: int = 400) -> dict[str, Any]:
    body = load.body(number)
    text = "We went over the order again, line by line. " * (turn_size // 44)
    roles = itertools.cycle(("user", "assistant"))
    turns = [{"role": next(roles), "content": f"{n} {text}"} for n in range(size // turn_size)]
    body["messages"][1:1] = turns
    return body


def with_image(number: int, size: int) -> dict[str, Any]:
    body = load.body(number)
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + "iVBO" * (size // 4)},
    }
    body["messages"][-1]["content"] = [{"type": "text", "text": "What is this?"}, image]
    return body


SHAPES = {"One long text": load.body, "Many turns": with_history, "An image": with_image}


def crowded_policy(backend_url: str, cap: int = 400) -> dict[str, Any]:
    policy, names = load.policy(backend_url), [f"team-{n}" for n in range(TEAMS - 1)]
    policy["teams"] |= {n: {"keys": [f"{load.KEY}-{n}"], "limits": {**load.LIMITS}} for n in names}
    levers = load.LEVERS | {"max_tokens": cap}
    policy["rules"][:0] = json.loads(
        json.dumps([{"name": name, "match": {"team": name}, **levers} for name in names])
    )
    return policy


async def by_prompt_size(proxy: Server, targets: Targets) -> None:
    rows = []
    for name, shape in SHAPES.items():
        costs = []
        for size in SIZES:
            supply = [encode_request(shape(n, size), load.KEY) for n in range(20)]
            costs.append((await load.saturate(proxy, supply, 2, clients=4))[1] / 1000)
        rows.append([name, *(f"{ms:.1f} ms" for ms in costs)])
        targets.at_most(f"{name}, CPU for 100 times the prompt", costs[-1] / costs[0], 100)
    print_table(["CPU per request", "20 KB", "200 KB", "2 MB"], rows)


async def by_policy_size(plain: Server, crowded: Server, targets: Targets) -> None:
    keys = [f"{load.KEY}-team-{n}" for n in range(TEAMS - 1)]
    cases = {
        "One team": (plain, load.requests(5000)),
        "One of 1,000 teams and rules": (crowded, load.requests(5000)),
        "All of them in turn": (
            crowded,
            [encode_request(load.body(n), keys[n % len(keys)]) for n in range(5000)],
        ),
    }
    costs: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, (proxy, supply) in cases.items():
            costs[name].append((await load.saturate(proxy, supply, 2))[1])
            await proxy.at_rest()
    one, among_many, _ = medians = [median(found[1:]) for found in costs.values()]
    print_table(
        ["Traffic from", "CPU per request"],
        [[n, f"{us:.0f} µs"] for n, us in zip(cases, medians, strict=True)],
    )
    targets.at_most("CPU under 1,000 teams and rules, over that under one", among_many / one, 1.15)


async def longest_wait_ms(proxy: Server, disturb: Callable[[], Awaitable[object]]) -> float:
    """Of a neighbour that asks again and again. Each request needs the gateway several times."""
    connection, longest = await Connection.open(proxy.port), 0.0
    supply, disturbance = itertools.cycle(load.requests(100)), asyncio.ensure_future(disturb())
    while not disturbance.done():
        longest = max(longest, await connection.ask(next(supply), CHUNKS))
    await disturbance
    connection.close()
    return longest * 1000


async def stalls(plain: Server, crowded: Server, backend: Server, targets: Targets) -> None:
    async def send(request: bytes) -> None:
        connection = await Connection.open(plain.port)
        await connection.ask(request, CHUNKS)
        connection.close()

    waits = {}
    for name, shape in SHAPES.items():
        request = encode_request(shape(0, HUGE), load.KEY)
        waits[f"A 20 MB request: {name.lower()}"] = [
            await longest_wait_ms(plain, lambda request=request: send(request))
            for _ in range(ROUNDS)
        ]
    async with httpx.AsyncClient(base_url=crowded.url, trust_env=False) as http:

        async def reloaded(before: str) -> None:
            deadline = time.monotonic() + 60
            while (await http.get("/readyz")).json()["policy"] == before:
                if time.monotonic() > deadline:
                    sys.exit("The policy was not reloaded.")
                await asyncio.sleep(0.2)

        found = waits["Reloading 1,000 teams and rules"] = []
        for cap in range(500, 500 + ROUNDS):
            before = (await http.get("/readyz")).json()["policy"]
            write_policy(crowded.folder, crowded_policy(backend.url, cap))
            found.append(await longest_wait_ms(crowded, lambda before=before: reloaded(before)))
    print_table(
        ["During", "A neighbour's longest wait"],
        [[n, f"{max(ms):.0f} ms"] for n, ms in waits.items()],
    )
    for name, ms in waits.items():
        targets.at_most(name, max(ms), 100)


def main() -> int:
    targets = Targets()
    with (
        load.instant_backend() as (backend, core),
        gateway(load.policy(backend.url), core=core) as plain,
        gateway(crowded_policy(backend.url), core=core) as crowded,
    ):
        uvloop.run(by_prompt_size(plain, targets))
        uvloop.run(stalls(plain, crowded, backend, targets))
        uvloop.run(by_policy_size(plain, crowded, targets))
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
