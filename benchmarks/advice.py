"""Whether the first advice names the cause planted in each of six simulated teams."""

import argparse
import asyncio
import sys

import httpx

from benchmarks.rig.processes import gateway
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.traffic import planted_teams, play, policy_for, simulator_for


async def first_advice(seed: int, count: int, jitter: float) -> dict[str, str | None]:
    teams = planted_teams()
    for team in teams.values():
        team.model.jitter = jitter
    async with simulator_for(teams, seed).serving() as url:
        with gateway(policy_for(teams, url)) as served:
            await play(served.url, teams, count, seed)
            headers = {"authorization": "Bearer key-admin"}
            report = httpx.get(f"{served.url}/gateway/report", headers=headers, trust_env=False)
    return {
        team["team"]: team["advice"][0]["lever"] if team["advice"] else None
        for team in report.json()["teams"]
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40, help="for each team in each run")
    parser.add_argument("--jitter", type=float, nargs="+", default=[0.1, 0.2, 0.3, 0.4, 0.5])
    arguments = parser.parse_args()
    runs = [
        asyncio.run(first_advice(seed, arguments.requests, jitter))
        for seed, jitter in enumerate(arguments.jitter)
    ]
    teams = planted_teams()
    print_table(
        ["Team", "Expected", *(f"Noise {jitter}" for jitter in arguments.jitter)],
        [[name, team.lever, *(run[name] for run in runs)] for name, team in teams.items()],
    )
    targets = Targets()
    wrong = sum(run[name] != team.lever for run in runs for name, team in teams.items())
    targets.at_most(f"wrong first advice, of {len(runs) * len(teams)}", wrong, 0)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
