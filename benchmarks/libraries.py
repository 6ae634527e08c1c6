"""What a library costs the whole gateway in CPU, beside code written by hand for the same job.

The commit that chose between them is compared with its parent. aiohttp has an adapter instead, and
then both sides are interpreted, since compiled code cannot be patched.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks.rig import comparison, load
from benchmarks.rig.processes import ROOT, gateway
from benchmarks.rig.results import Targets, print_table

MOST_FOR_A_LIBRARY = 1.15
IN_USE = {"prometheus-client": "Count metrics with prometheus-client"}
COMMITS = {"uvicorn": "Serve with a protocol that can be compiled", **IN_USE}
LIBRARIES = ("aiohttp", *COMMITS)


@contextlib.contextmanager
def unpacked(revision: str) -> Iterator[Path]:
    archive = subprocess.check_output(["git", "archive", revision, "gateway"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        if Path(folder, "gateway/native").is_dir():
            build = [sys.executable, "-m", "gateway.native.build"]
            subprocess.run(build, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        yield Path(folder)


def sides_of(library: str, stack: contextlib.ExitStack) -> list[dict[str, Any]]:
    """How to start the gateway without the library, and with it."""
    if library not in COMMITS:
        interpreted = {"env": {"GATEWAY_NATIVE": "0"}}
        return [interpreted, {**interpreted, "module": "benchmarks.rig.with_aiohttp"}]
    commit = f"HEAD^{{/^{COMMITS[library]}}}"
    revisions = (f"{commit}~", commit) if library in IN_USE else (commit, f"{commit}~")
    return [{"checkout": stack.enter_context(unpacked(revision))} for revision in revisions]


def weigh(sides: list[dict[str, Any]], rounds: int) -> dict[str, comparison.Turns]:
    with contextlib.ExitStack() as stack:
        backend, core = stack.enter_context(load.instant_backend())
        by_hand, with_library = (
            stack.enter_context(gateway(load.policy(backend.url), core=core, **side))
            for side in sides
        )
        return uvloop.run(comparison.cpu_costs((by_hand, with_library), rounds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--rounds", type=int, default=comparison.ROUNDS)
    arguments, targets = parser.parse_args(), Targets()
    with contextlib.ExitStack() as stack:
        for library in arguments.only:
            costs = weigh(sides_of(library, stack), arguments.rounds)
            rows = [[measure, *turns.cells()] for measure, turns in costs.items()]
            print_table(["Measure", "By hand", library, "Ratio (quartiles)"], rows)
            judge = targets.at_most if library in IN_USE else targets.at_least
            larger = max(median(turns.ratios) for turns in costs.values())
            judge(f"The larger ratio for {library}", larger, MOST_FOR_A_LIBRARY)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
