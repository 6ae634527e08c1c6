"""What-if's predictions against a real rerun, on fresh traffic of the same kind."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from benchmarks.rig.processes import llama_server, server
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.traffic import RERANKED, Team, play, policy_for, simulator_for, usual

GATEWAY = [sys.executable, "-m", "gateway"]
CHANGES = {
    "cap": {"max_tokens": 16},
    "route": {"route": {"simple": "small"}},
    "prefix": {"prefix": {"move_volatile": True}},
    "rerank": {"retrieval": RERANKED | {"rerank": False}},
}
Row = tuple[str, str, float, float, float]  # change, measure, before, predicted, rerun


def command(folder: Path, *arguments: object) -> Any:
    env = os.environ | {"GATEWAY_DATA_DIR": str(folder), "GATEWAY_OFFLINE": "1"}
    line = [*GATEWAY, *map(str, arguments), "--format", "json"]
    return json.loads(subprocess.run(line, env=env, check=True, capture_output=True).stdout)


@contextlib.contextmanager
def serving(folder: Path, policy: dict[str, Any]) -> Iterator[str]:
    folder.mkdir()
    (folder / "policy.yaml").write_text(yaml.safe_dump(policy))
    line = [*GATEWAY, "serve", "--policy", folder / "policy.yaml"]
    with server(line, "/readyz", env={"GATEWAY_DATA_DIR": str(folder)}) as started:
        yield started.url


async def compare(
    teams: dict[str, Team], url: str, count: int, probes: list[str], **sections: Any
) -> list[Row]:
    changed = {n: dataclasses.replace(team, levers=CHANGES[n]) for n, team in teams.items()}
    with tempfile.TemporaryDirectory() as scratch:
        before, after, probed = (Path(scratch, name) for name in ("before", "after", "probe.json"))
        for seed, (folder, run) in enumerate(((before, teams), (after, changed))):
            with serving(folder, policy_for(run, url, "small") | sections) as served:
                # Real models share the cores, so there the teams take turns.
                for turn in [{n: t} for n, t in run.items()] if sections else [run]:
                    await play(served, turn, count, seed)
        # No request has gone to the small model, so only a probe can tell its speed.
        policy = after / "policy.yaml"
        speeds = await asyncio.to_thread(command, before, "probe", *probes, "--policy", policy)
        probed.write_text(json.dumps(speeds))
        predictions = command(before, "whatif", policy, "--probe", probed)["teams"]
        reruns = {team["team"]: team for team in command(after, "report")["teams"]}
    return [
        (
            team["team"],
            measure,
            *(found[measure]["p95"] for found in (team["recorded"], team["predicted"])),
            reruns[team["team"]][measure]["p95"],
        )
        for team in predictions
        for measure in ("ttft_ms", "total_ms")
    ]


async def simulated(count: int, seed: int) -> list[Row]:
    shape = {"handbook_lines": (40, 240), "clients": 12}
    teams = {
        "cap": Team(usual(base_ms=150, answer_tokens=60, decode_tps=100), **shape),
        "route": Team(
            usual(base_ms=250, answer_tokens=30, decode_tps=80), simple_share=0.98, **shape
        ),
        "prefix": Team(usual(base_ms=150, answer_tokens=20), has_clock=True, **shape),
        "rerank": Team(
            usual(base_ms=150, answer_tokens=20), levers={"retrieval": RERANKED}, **shape
        ),
    }
    small = usual(base_ms=80, prefill_ms_per_token=0.05, answer_tokens=30, decode_tps=300)
    async with simulator_for(teams, seed, small=small).serving() as url:
        return await compare(teams, url, count, ["small", "--trials", "8", "--output-tokens", "30"])


def on_llama_server(count: int) -> list[Row]:
    shape = {"handbook_lines": (8, 16), "clients": 1}
    teams = {
        "cap": Team(usual(), levers={"max_tokens": 40}, **shape),
        "route": Team(usual(), levers={"max_tokens": 12}, simple_share=1, **shape),
        "prefix": Team(usual(), levers={"max_tokens": 4}, has_clock=True, **shape),
    }
    for name in ("route", "prefix"):
        CHANGES[name] |= teams[name].levers
    with llama_server("small", "-np", 1) as small, llama_server("large", "-np", 1) as large:
        backends = {
            name: {"kind": "llamacpp", "url": served.url}
            for name, served in (("small", small), ("large", large))
        }
        models = {name: {"backend": "large" if name == "route" else "small"} for name in CHANGES}
        models["small"] = {"backend": "small"}
        probes = ["small", "--lengths", "32,160", "--trials", "2", "--output-tokens", "12"]
        return asyncio.run(
            compare(teams, small.url, count, probes, backends=backends, models=models)
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="store_true", help="real models; no target applies")
    parser.add_argument("--requests", type=int, help="for each team in each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.llama:
        rows = on_llama_server(arguments.requests or 60)
    else:
        rows = asyncio.run(simulated(arguments.requests or 600, arguments.seed))
    print_table(
        ["Change", "p95 of", "Before", "Predicted", "Rerun", "Error"],
        [
            [
                name,
                measure[:-3],
                *(f"{ms:,.0f} ms" for ms in times),
                f"{times[1] / times[2] - 1:+.1%}",
            ]
            for name, measure, *times in rows
        ],
    )
    targets = Targets()
    if not arguments.llama:
        worst = max(abs(predicted / rerun - 1) for *_, predicted, rerun in rows)
        targets.at_most("the largest error", worst, 0.15)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
