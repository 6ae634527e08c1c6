"""What a proxy adds, on one core, in front of a backend that answers at once."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import uvloop

from benchmarks.rig import comparison, load, peers
from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.results import Targets, print_table

PROXIES = ("gateway", "vllm-router", "litellm")
OPEN_STREAMS = 5000


class Figures(NamedTuple):
    added_ms: float
    added_large_ms: float
    per_second: float
    cpu_us: float
    chunk_us: float
    memory_mb: float
    stream_kb: float | None


ROWS = {
    "added_ms": ("Added TTFT, p50", "{:.2f} ms"),
    "cpu_us": ("CPU per streamed request", "{:,.0f} µs"),
    "per_second": ("Requests a second", "{:,.0f}"),
    "added_large_ms": ("Added TTFT, 200 KB prompt", "{:.2f} ms"),
    "chunk_us": ("CPU per chunk", "{:,.0f} µs"),
    "memory_mb": ("Memory at rest", "{:.0f} MB"),
    "stream_kb": ("Memory per open stream", "{:.0f} KB"),
}


def start(name: str, backend_url: str, core: int) -> contextlib.AbstractContextManager[Server]:
    if name == "litellm":
        return peers.litellm(backend_url, load.KEY, core)
    if name == "vllm-router":
        return peers.vllm_router([backend_url], core)
    return gateway(load.policy(backend_url), core=core)


async def kb_per_stream(proxy: Server) -> float:
    await load.median_ttft_ms(proxy.port, load.requests(10), 0.2)
    before_mb = proxy.memory_mb()
    async with load.open_streams(proxy.port, OPEN_STREAMS, flowing=False):
        return (proxy.memory_mb() - before_mb) * 1024 / OPEN_STREAMS


async def measure(
    proxies: dict[str, Server], backend: Server, seconds: float, rounds: int
) -> dict[str, list[float]]:
    """The proxies take turns, so that a spell of noise on the machine does not fall on one."""
    sizes = small, _ = load.requests(20_000), load.requests(200, 200_000)
    for proxy in proxies.values():
        await load.median_ttft_ms(proxy.port, small, 0.2)
    await asyncio.sleep(1)
    memory_mb = {name: proxy.memory_mb() for name, proxy in proxies.items()}
    results: dict[str, list[list[float]]] = {name: [] for name in proxies}
    for proxy in proxies.values():
        await load.saturate(proxy, small, 2)  # warm up
    for _ in range(rounds):
        direct = [await load.median_ttft_ms(backend.port, supply, 0.5) for supply in sizes]
        for name, proxy in proxies.items():
            through = [await load.median_ttft_ms(proxy.port, s, seconds / 4) for s in sizes]
            added = [ms - base for ms, base in zip(through, direct, strict=True)]
            saturated = await load.saturate(proxy, small, seconds)
            await proxy.at_rest()
            results[name].append(
                [
                    *added,
                    *saturated,
                    await load.cpu_us_per_chunk(proxy, load.FLOWING_STREAMS, saturated[1]),
                ]
            )
            await proxy.at_rest()
    return {
        name: [*map(median, zip(*rows, strict=True)), memory_mb[name]]
        for name, rows in results.items()
    }


def check_levers_ran(proxy: Server) -> None:
    headers = {"authorization": f"Bearer {load.KEY}"}
    with httpx.Client(base_url=proxy.url, headers=headers, trust_env=False) as client:
        response = client.post("/v1/chat/completions", json=load.body(0))
        record = client.get(f"/gateway/requests/{response.headers['x-gateway-request-id']}").json()
    if record["levers"] != {"cap": "400", "route": "small", "prefix": "moved"}:
        sys.exit(f"The levers did not all run: {record['levers']}")


def judge(figures: dict[str, Figures]) -> int:
    targets, ours = Targets(), figures.get("gateway")
    if ours is None:
        return 0
    for peer, field, times in (
        ("litellm", "added_ms", 1 / 15),
        ("vllm-router", "added_ms", 1),
        ("litellm", "cpu_us", 1 / 45),
        ("vllm-router", "cpu_us", 1),
        ("vllm-router", "added_large_ms", 1),
        ("litellm", "chunk_us", 1 / 10),
        ("litellm", "memory_mb", 1 / 4),
    ):
        if peer in figures:
            ratio = getattr(ours, field) / getattr(figures[peer], field)
            targets.at_most(f"{ROWS[field][0]}, over {peer}'s", ratio, times)
    targets.at_most("MB at rest", ours.memory_mb, 90)
    targets.at_most("KB per open stream", ours.stream_kb or 0, 100)
    return targets.missed


def compare_with(name: str, rounds: int, **other: Any) -> None:
    """`other` says how the other gateway is started."""
    with contextlib.ExitStack() as stack:
        backend, core = stack.enter_context(load.instant_backend())
        policy = load.policy(backend.url)
        theirs = stack.enter_context(gateway(policy, core=core, **other))
        pair = theirs, stack.enter_context(gateway(policy, core=core))
        measured = uvloop.run(comparison.cpu_costs(pair, rounds))
        for field, supply in (
            ("added_ms", load.requests(20_000)),
            ("added_large_ms", load.requests(200, 200_000)),
        ):
            turns = uvloop.run(comparison.added_ttft(pair, backend, rounds, supply))
            measured[ROWS[field][0]] = turns
        for proxy in pair:
            check_levers_ran(proxy)
    rows = [[title, *turns.cells()] for title, turns in measured.items()]
    print_table(["Measure", name, "This checkout", "Ratio (quartiles)"], rows)


def add_trial(policy: dict[str, Any]) -> None:
    """Every request is in the arm with the levers, and no pair is made, which is other work."""
    policy["rules"][0]["trial"] = {"share": "100%", "compare": {"share": "0%"}}


def add_spend_limit(policy: dict[str, Any]) -> None:
    """It is far from being reached."""
    team = policy["teams"]["bench"]
    team["limits"] = team["limits"] | {"spend": {"amount": 1_000_000, "per": "month"}}
    for model in policy["models"].values():
        model["price"] = {"input": 1, "output": 10}


def cost_of(name: str, add: Callable[[dict[str, Any]], None], most: float, rounds: int) -> int:
    with contextlib.ExitStack() as stack:
        backend, core = stack.enter_context(load.instant_backend())
        plain, tried = load.policy(backend.url), load.policy(backend.url)
        add(tried)
        without = stack.enter_context(gateway(plain, core=core))
        pair = without, stack.enter_context(gateway(tried, core=core))
        measured = uvloop.run(comparison.cpu_costs(pair, rounds))
        waits = comparison.added_ttft(pair, backend, rounds, load.requests(20_000))
        measured[ROWS["added_ms"][0]] = uvloop.run(waits)
    rows = [[title, *turns.cells()] for title, turns in measured.items()]
    print_table(["Measure", "Without", f"With {name}", "Ratio (quartiles)"], rows)
    targets = Targets()
    for title, turns in measured.items():
        targets.at_most(f"{title}, over that without {name}", median(turns.ratios), most)
    return targets.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROXIES, default=PROXIES)
    parser.add_argument("--seconds", type=float, default=2, help="of full load, in each round")
    parser.add_argument("--rounds", type=int)
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="compare with it, not with other proxies"
    )
    parser.add_argument("--trial", action="store_true", help="compare with and without a trial")
    parser.add_argument("--spend", action="store_true", help="the same for a limit on spending")
    parser.add_argument("--interpreted", action="store_true", help="compare with nothing compiled")
    arguments = parser.parse_args()
    if arguments.interpreted:
        env = {"GATEWAY_NATIVE": "0"}
        compare_with("Interpreted", arguments.rounds or comparison.ROUNDS, env=env)
        return 0
    if arguments.trial:
        return cost_of("a trial", add_trial, 1.03, arguments.rounds or comparison.ROUNDS)
    if arguments.spend:
        return cost_of("a limit", add_spend_limit, 1.05, arguments.rounds or comparison.ROUNDS)
    if checkout := arguments.against:
        if not (checkout / "gateway/__main__.py").is_file():  # or the installed one would run
            parser.error(f"{checkout} is not a checkout of the gateway")
        compare_with(str(checkout), arguments.rounds or comparison.ROUNDS, checkout=checkout)
        return 0
    rounds = arguments.rounds or 3
    with contextlib.ExitStack() as stack:
        backend, core = stack.enter_context(load.instant_backend())
        stream_kb = {}
        for name in set(arguments.only) - {"litellm"}:  # which takes minutes to open them
            with start(name, backend.url, core) as fresh:  # with no freed memory to reuse
                stream_kb[name] = uvloop.run(kb_per_stream(fresh))
        proxies = {n: stack.enter_context(start(n, backend.url, core)) for n in arguments.only}
        measured = uvloop.run(measure(proxies, backend, arguments.seconds, rounds))
        if "gateway" in proxies:
            check_levers_ran(proxies["gateway"])
    figures = {name: Figures(*row, stream_kb.get(name)) for name, row in measured.items()}
    print_table(
        ["Measure", *figures],
        [
            [title, *(form.format(v) if (v := getattr(f, field)) else "" for f in figures.values())]
            for field, (title, form) in ROWS.items()
        ],
    )
    return judge(figures)


if __name__ == "__main__":
    sys.exit(main())
