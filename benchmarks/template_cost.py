"""The prefix lever's time on the request path, for a known template and for one that is new.

With `--against FOLDER`, a checkout of another version is measured beside this one, in turns.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

ROOT = Path(__file__).parent.parent
SIZES = (2_000, 20_000, 200_000)
ROUNDS, WARM_UP, MEASURED = 5, 40, 100
# `#` is the request's number, and `@` a word that is new each time.
HEADS = {
    "Nothing changes": "You work in a bicycle shop.",
    "A clock": "Current time: 2026-03-04T09:15:00.#Z\nYou work in a bicycle shop.",
    "A clock and a customer": "Current time: 2026-03-04T09:15:00.#Z\nBe kind.\nCustomer: A@",
    "Three blocks": (
        "You work in a bicycle shop.\n\n<user>\nName: A@\nTier: gold\n</user>\n\nBe kind.\n\n"
        'State:\n{\n  "step": #\n}\n\nBe brief.\n\nLeaflets:\nThe @ is cheap.\n\nA @ is not.\n'
    ),
    "Never seen before": "@ @.",
}


def measure() -> dict[str, float]:
    """Microseconds, by whichever `gateway` is on the path. It uses only what both versions have."""
    try:
        from gateway.proxy.planner import Planner
        from gateway.records.timeline import Timeline
    except ImportError:
        from gateway.planning import Planner
        from gateway.timing.timeline import Timeline
    from gateway.policy.loader import parse_policy
    from gateway.settings import Settings
    from gateway.wire.chat.request import ChatRequest

    text = b"{version: 1, backends: {b: {url: 'http://127.0.0.1:9'}}, defaults: {prefix: {move_volatile: true}}}"  # noqa: E501
    policy = parse_policy(text, Path("policy.yaml"), Settings())
    found = {}
    for name, head in HEADS.items():
        for size in SIZES:
            planner, times = Planner(), []

            def timed(plan, apply=planner.prefix.apply, times=times):
                started = perf_counter()
                apply(plan)
                times.append(perf_counter() - started)

            planner.prefix.apply = timed
            is_new = head.startswith("@")
            rules = "\n".join(
                f"Orders of kind {n} ship from depot {n % 7} within a week{' @' * is_new}."
                for n in range(size // 52)
            )
            for number in range(WARM_UP + (5 if is_new else MEASURED)):
                word = "".join(chr(97 + int(digit)) for digit in f"{number:04}")
                system = f"{head}\n{rules}".replace("#", f"{number:03}").replace("@", word)
                turns = [{"role": "system", "content": system}, {"role": "user", "content": word}]
                request, model = ChatRequest({"model": "m", "messages": turns}), policy.model("m")
                levers = policy.rules[-1].levers
                planner.plan(policy, "default", levers, model, request, Timeline.unrecorded())
            found[f"{name}/{size}"] = median(times[WARM_UP:]) * 1e6
    return found


def main() -> int:
    from benchmarks.rig.results import Targets, print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    folders = [ROOT, *filter(None, [parser.parse_args().against])]
    runs: list[list[dict[str, float]]] = [[] for _ in folders]
    for _ in range(ROUNDS):
        for folder, results in zip(folders, runs, strict=True):
            command = [sys.executable, "-P", __file__, "measure"]
            env = {"PYTHONPATH": str(folder), "GATEWAY_NATIVE": "0"}  # compiled code takes no timer
            results.append(json.loads(subprocess.check_output(command, env=os.environ | env)))
    best = [{key: min(run[key] for run in results) for key in results[0]} for results in runs]
    print_table(
        ["Prompt", *(f"{size // 1000} KB" for size in SIZES)],
        (
            [name, *(" against ".join(f"{b[f'{name}/{s}']:,.0f}" for b in best) for s in SIZES)]
            for name in HEADS
        ),
    )
    targets = Targets()
    growth = max(best[0][f"{name}/{SIZES[2]}"] / best[0][f"{name}/{SIZES[1]}"] for name in HEADS)
    targets.at_most("Time for ten times the prompt", growth, 13)
    if len(best) > 1:
        known = [key for key in best[0] if not key.startswith("Never")]
        targets.at_most("A known template", max(best[0][k] / best[1][k] for k in known), 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(print(json.dumps(measure())) if sys.argv[1:] == ["measure"] else main())
