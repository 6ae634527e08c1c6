"""How near `gateway tune` comes to the best policy, on twenty simulated teams.

    python -m benchmarks.tune_teams

The requests and the judge's scores are drawn; see `rig/teams.py` and `rig/tuned_world.py`.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.rig import teams
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.tuned_world import POLICY, TunedWorld, record_of
from gateway.lab.tune.planning import add_kinds
from gateway.policy.compiled import Policy, Rule
from gateway.policy.levers import Levers
from gateway.records.record import Record
from gateway.reports.tuning import Tuning

MAX_LOSS, BUDGET = 0.05, 50_000_000
RECORDED = 1000  # requests, before the search begins


class Result(NamedTuple):
    gain: float
    loss: float
    requests: int
    tokens: int
    wrong: float
    is_unchanged: bool
    most_unproved: float


def settings_of(levers: Levers) -> teams.Settings:
    route = levers.route and ("all" if levers.route.always else "simple")
    moves = bool(levers.prefix and levers.prefix.move_volatile)
    effort = None if levers.max_effort == "high" else levers.max_effort
    return teams.Settings(moves, effort, bool(levers.brevity), levers.max_tokens, route)


def rule_for(kind: teams.Kind, policy: Policy) -> Rule:
    return next(rule for rule in policy.rules if rule.match.label in ((kind.label,), ()))


class World(TunedWorld):
    def __init__(self, kinds: list[teams.Kind], folder: Path, seed: int) -> None:
        super().__init__(folder, seed)
        self.kinds = kinds

    def record(self) -> Record:
        draw = (kind := self._next_kind()).draw(self.chance)
        record = record_of(kind.serve(draw, teams.Settings()), draw.input)
        record.label, record.looks_simple = kind.label, draw.is_simple
        record.prefix_edit = "moved" if kind.is_volatile else None
        record.cacheable_share = 0.95 * kind.is_volatile
        return record

    def request(self, policy: Policy) -> None:
        draw = (kind := self._next_kind()).draw(self.chance)
        again = draw._replace(jitter=self.chance.lognormvariate(0, 0.15))
        rule = rule_for(kind, policy)
        on, control = (
            kind.serve(draw, settings_of(rule.levers)),
            kind.serve(again, teams.Settings()),
        )
        noise, luck = min(kind.noise, (1 - on.loss) / 2), self.chance.random()
        score = 1 if luck < noise else -1 if luck < 2 * noise + on.loss else 0
        self.observe(rule.name, draw.input, on, control, score)

    def _next_kind(self) -> teams.Kind:
        return self.chance.choices(self.kinds, [kind.share for kind in self.kinds])[0]


def tune(kinds: list[teams.Kind], seed: int, budget: int = BUDGET, verbose: bool = False) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        world = World(kinds, Path(folder), seed)
        world.is_verbose, file = verbose, world.file()
        tuning = Tuning("default", "total", MAX_LOSS, budget, None, "", 1)
        records = [world.record() for _ in range(RECORDED)]
        add_kinds(tuning, file.policy, records, file.policy.models["small"])
        world.search(tuning)
        policy, is_unchanged = world.file().policy, world.path.read_text() == POLICY
        settings = [settings_of(rule_for(kind, policy).levers) for kind in kinds]
        figures = world.requests, tuning.spent, world.wrong, is_unchanged, world.most_unproved
        return Result(*teams.outcome(kinds, settings), *figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=BUDGET)
    parser.add_argument("--show", type=int, metavar="TEAM", help="follow one team's search")
    parser.add_argument("--first", type=int, default=0, help="for other teams than the fixed ones")
    arguments = parser.parse_args()
    rows, results, shares = [], [], []
    seeds = range(arguments.first, arguments.first + teams.TEAMS)
    for seed in seeds if arguments.show is None else [arguments.show]:
        kinds = teams.team(seed)
        result = tune(kinds, seed, arguments.budget, arguments.show is not None)
        best = teams.best_gain(kinds, MAX_LOSS)
        results.append(result)
        shares += [] if seed in teams.NOTHING_TO_GAIN else [result.gain / best]
        percents = (f"{share:.1%}" for share in (best, result.gain, result.loss))
        counts = (f"{count:,.0f}" for count in result[2:5])
        rows.append([str(seed), str(len(kinds)), *percents, *counts, str(result.is_unchanged)])
    head = [
        "Team",
        "Kinds",
        "Best gain",
        "Gain",
        "Loss",
        "Requests",
        "Tokens",
        "Wrong",
        "Unchanged",
    ]
    print_table(head, rows)
    for name in ("requests", "tokens", "wrong", "most_unproved"):
        values = [getattr(result, name) for result in results]
        print(f"{name}: median {median(values):,.2f}, most {max(values):,.2f}")
    targets = Targets()
    targets.at_least("Share of the best gain, at the median", median(shares or [0]), 0.9)
    targets.at_most("Teams over the loss", sum(r.loss > MAX_LOSS for r in results), 1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
