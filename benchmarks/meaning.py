"""Whether a real model answers as well once the prefix lever has rearranged its prompt.

Forms are chosen on the `choosing` questions, and measured on the other two sets. With `--against
FOLDER`, a checkout of another version rearranges the same prompts. Answers are kept in a journal,
so a run can be resumed.
"""

import argparse
import hashlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import yaml

from benchmarks.rig.datasets import rows
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.templates import SLOT, Messages, Worker, filled
from gateway.lab.intervals import mean_difference
from tests.support.ollama import running_ollama

DATA = yaml.safe_load((Path(__file__).parent / "data/meaning.yaml").read_bytes())
# The arguments of each form's `Worker`.
FORMS: dict[str, dict[str, Any]] = {
    "system": {},
    "late": {"late_system": True},
    "user": {"in_user_turn": True},
}
KINDS = {"slot": "In a slot", "rule": "By a rule after it", "ahead": "By a rule before it"}
HISTORY = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
PROMPTS = {"choosing": 5, "measuring": 5, "short": 6}  # of each template
MOST_LOST = {"measuring": 3, "short": 5}  # points
LESSONS = 12
UNFINISHED = 3


class Case(NamedTuple):
    prompt: int
    kind: str
    messages: Messages
    expected: str

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.messages).encode()).hexdigest()[:20]

    def is_right(self, answer: str) -> bool:
        return re.search(rf"\b{self.expected}\b", answer, re.IGNORECASE) is not None


def draws(template: dict[str, Any], count: int, seed: int) -> list[dict[str, str]]:
    """Each slot goes through its list, so that no value comes twice in a row."""
    chance = random.Random(seed)
    lists = {kind: chance.sample(values, len(values)) for kind, values in DATA["kinds"].items()}
    names = set(SLOT.findall(template["template"])) - DATA["texts"].keys()
    return [
        {
            name: (values := lists[name.rstrip("2")])[(n + 5 * name.endswith("2")) % len(values)]
            for name in names
        }
        for n in range(count)
    ]


def cases(part: str, form: str | None) -> list[Case]:
    """In the order that lets the server's cache do the most. With no form the lever is off."""
    found = []
    for number, template in enumerate(DATA[part]):
        worker = Worker(**FORMS[form]) if form else None
        for at, values in enumerate(draws(template, LESSONS + PROMPTS[part], number)):
            system = filled(template, values | DATA["texts"])[0]
            # The lessons are one other conversation, whose form the questions' does not inherit.
            history = HISTORY if at >= LESSONS else [turn | {"content": "Hi."} for turn in HISTORY]
            # Text goes after a history only if that is long. So it is planned with a longer one.
            opening = [{"role": "system", "content": system}, *history, *history]
            if worker and at < LESSONS:
                worker.sent([*opening, {"role": "user", "content": "Hi."}])
            for kind in KINDS if at >= LESSONS else ():
                for question, name in template.get(kind, {}).items():
                    asked = [*opening, {"role": "user", "content": question}]
                    sent = worker.sent(asked) if worker else asked
                    del sent[1 : 1 + len(history)]
                    found.append(Case(number * 100 + at, kind, sent, values[name]))
    return found


def cases_of_version(folder: Path, part: str, form: str) -> list[Case]:
    command = [sys.executable, "-P", __file__, "cases", part, form]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder)})
    return [Case(*case) for case in json.loads(printed)]


def ask(wanted: list[Case], journal: Path, model: str, seconds: float) -> dict[str, str]:
    deadline = time.monotonic() + seconds
    answers = {row["key"]: row["answer"] for row in rows(journal)} if journal.exists() else {}
    if not (missing := [case for case in wanted if case.key not in answers]):
        return answers
    with (
        tempfile.TemporaryDirectory() as folder,
        running_ollama(Path(folder), [model]) as url,
        journal.open("a") as file,
    ):
        for done, case in enumerate(missing):
            if time.monotonic() > deadline:
                print(f"{len(missing) - done} questions are left. Run this again to go on.")
                sys.exit(UNFINISHED)
            body = {"model": model, "messages": case.messages, "max_tokens": 20, "temperature": 0}
            reply = httpx.post(
                f"{url}/v1/chat/completions", json=body, timeout=300, trust_env=False
            )
            answers[case.key] = reply.raise_for_status().json()["choices"][0]["message"]["content"]
            print(json.dumps({"key": case.key, "answer": answers[case.key]}), file=file, flush=True)
    return answers


def gain(off: list[Case], on: list[Case], answers: dict[str, str]) -> tuple[float, float, float]:
    """The points gained over the lever off, with a 95% interval."""
    gains = [
        100.0 * (b.is_right(answers[b.key]) - a.is_right(answers[a.key]))
        for a, b in zip(off, on, strict=True)
    ]
    estimate = mean_difference([points / 100 for points in gains])
    assert estimate
    # The questions about one prompt are not independent, so prompts are resampled too.
    by_prompt: dict[int, list[float]] = {}
    for case, points in zip(on, gains, strict=True):
        by_prompt.setdefault(case.prompt, []).append(points)
    chance, means = random.Random(1), [statistics.fmean(group) for group in by_prompt.values()]
    resampled = sorted(statistics.fmean(chance.choices(means, k=len(means))) for _ in range(2000))
    low, high = (100 * (bound or 0) for bound in (estimate.low, estimate.high))
    return 100 * estimate.value, min(low, resampled[50]), max(high, resampled[-51])


def row(off: list[Case], on: list[Case], answers: dict[str, str]) -> list[str]:
    groups = [on, *([case for case in on if case.kind == kind] for kind in KINDS)]
    shares = [
        f"{statistics.fmean(case.is_right(answers[case.key]) for case in group):.1%}"
        if group
        else ""
        for group in groups
    ]
    if on is off:
        return [*shares, "", ""]
    changed = statistics.fmean(a.messages != b.messages for a, b in zip(off, on, strict=True))
    return [
        *shares,
        f"{changed:.0%}",
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*gain(off, on, answers)),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(PROMPTS))
    parser.add_argument("--forms", nargs="*", choices=list(FORMS), default=list(FORMS))
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    parser.add_argument("--model", default="large", help="one of the test models")
    parser.add_argument("--prompts", type=int, default=100, help="at most this many a template")
    parser.add_argument("--journal", type=Path, help="default: .cache/meaning-MODEL.jsonl")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    arguments = parser.parse_args()
    part = arguments.part
    arms = {"As written": cases(part, None)} | {form: cases(part, form) for form in arguments.forms}
    if arguments.against:
        arms["The other version"] = cases_of_version(arguments.against, part, "system")
    for name, arm in arms.items():
        arms[name] = [case for case in arm if case.prompt % 100 < LESSONS + arguments.prompts]
    journal = arguments.journal or Path(f".cache/meaning-{arguments.model}.jsonl")
    journal.parent.mkdir(exist_ok=True)
    # By template, since its forms share their stable text.
    wanted = sorted((case for arm in arms.values() for case in arm), key=lambda c: c.prompt // 100)
    answers, off = ask(wanted, journal, arguments.model, arguments.seconds), arms["As written"]
    head = ["Form", f"Right, of {len(off)}", *KINDS.values(), "Rearranged", "Points gained"]
    print_table(head, [[name, *row(off, arm, answers)] for name, arm in arms.items()])
    targets = Targets()
    for form in ("system", "late"):
        if form in arms and part in MOST_LOST:
            targets.at_most(
                f"Points lost, {form}", -gain(off, arms[form], answers)[0], MOST_LOST[part]
            )
    return targets.missed


if __name__ == "__main__":
    sys.exit(print(json.dumps(cases(*sys.argv[2:]))) if sys.argv[1:2] == ["cases"] else main())
