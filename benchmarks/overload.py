"""One worker under open-loop load at several times its capacity, beside a quiet team."""

import argparse
import asyncio
import gc
import sys

import uvloop

from benchmarks.rig import load
from benchmarks.rig.open_loop import Arrivals
from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.raw_client import encode_request
from benchmarks.rig.results import Targets, percentile, print_table

QUIET_KEY, QUIET_PER_SECOND = "sk-quiet-0123456789abcdef", 20
PROBE = b"GET /healthz HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n"
HEAD = (
    "Load|Capacity|Offered|Served|Refused|TTFT p50|Reported p50|TTFT p95|Quiet team|Its p95"
    "|/healthz p95"
)


async def measure(proxy: Server, options: argparse.Namespace) -> int:
    supply = load.requests(200, options.size)
    quiet_supply = [encode_request(load.body(n, options.size), QUIET_KEY) for n in range(20)]
    await load.saturate(proxy, supply, 1)
    after, _ = await load.saturate(proxy, supply, 3)
    rows, targets = [], Targets()
    for factor in options.loads:
        capacity = after  # what clients that wait for each answer get
        await proxy.at_rest()
        flood = Arrivals(proxy.port, supply, reuse=not options.new_connections)
        quiet = Arrivals(proxy.port, quiet_supply, reuse=False)
        probes = Arrivals(proxy.port, [PROBE], reuse=False)
        seconds, *_ = await asyncio.gather(
            flood.run(capacity * factor - QUIET_PER_SECOND, options.seconds),
            quiet.run(QUIET_PER_SECOND, options.seconds),
            probes.run(5, options.seconds),
        )
        await asyncio.sleep(3)  # the overload is over
        # The machine's speed drifts, so each load is judged by the capacity on either side of it.
        after, _ = await load.saturate(proxy, supply, 3)
        around = (capacity + after) / 2
        served = (flood.statuses[200] + quiet.statuses[200]) / seconds
        offered = (flood.sent + quiet.sent) / options.seconds
        p50, p95 = (percentile(flood.stopwatch_ms, rank) for rank in (50, 95))
        reported, answered = percentile(flood.reported_ms, 50), quiet.statuses[200] / quiet.sent
        tails = (percentile(team.stopwatch_ms, 95) for team in (quiet, probes))
        rows.append(
            [
                f"{factor:g}",
                *(f"{rate:.0f}/s" for rate in (around, offered, served)),
                f"{flood.statuses[503] / flood.sent:.0%}",
                *(f"{ms:.0f} ms" for ms in (p50, reported, p95)),
                f"{answered:.1%}",
                *(f"{ms:.0f} ms" for ms in tails),
            ]
        )
        at = f"At {factor:g} times,"
        targets.at_least(f"{at} offered of what was meant", offered / capacity / factor, 0.95)
        targets.at_least(f"{at} served of capacity", served / min(around, offered), 0.8)
        targets.at_most(f"{at} p95 TTFT in ms", p95, 500)
        targets.at_most(f"{at} error of the reported p50 in ms", abs(reported - p50), 50)
        targets.at_least(f"{at} the quiet team's answers", answered, 0.99)
        expected = flood.statuses[200] + (flood.statuses[503] if factor >= 1 else 0)
        targets.at_most(f"{at} failed or refused without cause", flood.sent - expected, 0)
    print_table(HEAD.split("|"), rows)
    return targets.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 1, 2.5, 5])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--size", type=int, default=40_000, help="of a prompt, in bytes")
    parser.add_argument("--new-connections", action="store_true", help="one for each request")
    options = parser.parse_args()
    gc.disable()  # its pauses would be on the stopwatches
    with load.instant_backend() as (backend, core):
        policy = load.policy(backend.url)
        policy["teams"]["quiet"] = {"keys": [QUIET_KEY]}
        policy["rules"][0]["match"] = {"team": "*"}
        with gateway(policy, core=core) as proxy:
            return uvloop.run(measure(proxy, options))


if __name__ == "__main__":
    sys.exit(main())
