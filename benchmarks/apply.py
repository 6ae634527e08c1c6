"""Each kind of advice, applied: is the team faster, does a call fail, does another team change?

Each team has a simulated model with one planted cause. A bystander sends the same requests under
the same rule, and nobody applies its advice.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from typing import Any

import aiohttp

from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.traffic import Team, planted_teams, policy_for, send, simulator_for, usual

REQUESTS = 120
BYSTANDER = "bystander"
TEAMS = {
    name: team
    for name, team in planted_teams().items()
    if team.lever not in (None, "queue", "stream")  # which no policy can mend
} | {
    "slow": Team(usual(decode_tps=15, answer_tokens=12), "route", simple_share=1, clients=8),
    "moderated": Team(
        usual(base_ms=200), "moderation", {"moderation": {"backend": "main"}}, earlier_turns=2
    ),
    "stalling": Team(usual(stall_share=0.1, stall_factor=20), "hedge"),
    "long-history": Team(usual(prefill_ms_per_token=0.05), "trim", earlier_turns=40),
}


async def report_of(proxy: Server, team: str) -> Any:
    headers = {"authorization": f"Bearer key-{team}"}
    async with (
        aiohttp.ClientSession(headers=headers) as http,
        http.get(f"{proxy.url}/gateway/report") as reply,
    ):
        return (await reply.json())["teams"][0]


def shared_rule(name: str, url: str) -> dict[str, Any]:
    policy = policy_for({name: TEAMS[name]}, url, "small")
    policy["teams"][BYSTANDER] = {"keys": [f"key-{BYSTANDER}"]}
    del policy["rules"][0]["match"]
    return policy


async def try_advice(name: str, proxy: Server, targets: Targets) -> list[str]:
    team = TEAMS[name]

    async def traffic(seed: int) -> None:  # `send` fails on any error
        await asyncio.gather(
            send(proxy.url, f"key-{name}", team.bodies(name, REQUESTS, seed), team.clients),
            send(proxy.url, f"key-{BYSTANDER}", team.bodies(name, 20, -seed), 1),
        )

    await traffic(1)
    untouched = (await report_of(proxy, BYSTANDER))["levers"].keys()
    command = ["apply", f"{team.lever}-{name}", "--policy", proxy.folder / "policy.yaml", "-y"]
    command += ["--share", "50%", "--judge", "equal"]  # so that so few requests measure the gain
    env = os.environ | {"GATEWAY_DATA_DIR": str(proxy.folder)}
    await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "gateway", *command],
        env=env,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    await asyncio.sleep(1.5)
    await traffic(2)
    (applied,), other = (
        (await report_of(proxy, name))["applied"],
        await report_of(proxy, BYSTANDER),
    )
    rank = "p95" if team.lever == "hedge" else "p50"  # stalls are the tail
    before, predicted, measured = (
        applied[f"{n}_ms"][rank] for n in ("before", "predicted", "measured")
    )
    targets.at_most(f"{team.lever}: time after over time before", measured / before, 0.85)
    targets.at_most(
        "Levers that the other team gained or lost", len(untouched ^ other["levers"].keys()), 0
    )
    times = (f"{ms:.0f} ms" for ms in (before, predicted, measured))
    return [f"`{team.lever}`", f"{applied['measure']}, {rank}", *times]


async def main() -> int:
    targets, simulator = Targets(), simulator_for(TEAMS, seed=0, small=usual(answer_tokens=12))
    simulator.moderation_ms = 200
    async with simulator.serving() as url:
        with contextlib.ExitStack() as stack:
            proxies = {n: stack.enter_context(gateway(shared_rule(n, url))) for n in TEAMS}
            rows = await asyncio.gather(*(try_advice(*each, targets) for each in proxies.items()))
    print_table(["Advice", "Measure", "Before", "Predicted", "Measured"], rows)
    return targets.missed


if __name__ == "__main__":
    sys.exit(bool(asyncio.run(main())))
