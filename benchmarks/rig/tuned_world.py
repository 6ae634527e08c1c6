"""A stand-in for the gateway that `gateway tune` steers, which sends nothing anywhere.

The search, the policy's file and the trials' statistics are the real ones.
"""

import random
from abc import ABC, abstractmethod
from pathlib import Path

from benchmarks.rig.teams import Served
from gateway.lab.tune.search import Search
from gateway.policy.compiled import Policy
from gateway.policy.file import PolicyFile
from gateway.records.record import Record, new_record
from gateway.reports.tuning import Tuning
from gateway.settings import Settings
from gateway.trials.design import TrialDesign, TrialDesigns
from gateway.trials.evidence import NO_LEVER_ACTED, OUT_OF_TOKENS
from gateway.trials.judge import PairResult
from gateway.trials.signals import CUT_OFF
from gateway.trials.state import Observations, ScoredPair, TrialRun

POLICY = """\
version: 1
backends: {main: {kind: generic, url: "http://127.0.0.1:9/v1"}}
models: {big: {reasoning: true}, small: {}}
"""
_BETWEEN_STEPS = 50  # requests


class TunedWorld(ABC):
    def __init__(self, folder: Path, seed: int) -> None:
        self.data_dir, self.path, self.chance = folder, folder / "policy.yaml", random.Random(seed)
        self.path.write_text(POLICY)
        self.requests, self.is_verbose = 0, False
        self.wrong = 0.0  # answers that the search made worse for users, as expected
        self.most_unproved = 0.0  # the largest share of users that a trial had before it passed
        self.by_trial: dict[str, TrialRun] = {}
        self._trials: dict[str, tuple[TrialDesign, Observations]] = {}  # by rule

    @abstractmethod
    def request(self, policy: Policy) -> None:
        """Serve the next request, and tell `observe` of it."""

    def runs(self) -> list[TrialRun]:
        return list(self.by_trial.values())

    def dismiss(self, runs: list[TrialRun]) -> None:
        for run in runs:
            del self.by_trial[run.trial_id]

    def save(self, tuning: Tuning) -> None:
        self.tuning = tuning

    def say(self, line: str) -> None:
        if self.is_verbose:
            print(f"{self.requests:>7,} {line}")

    def file(self) -> PolicyFile:
        return PolicyFile(self.path, Settings.model_construct())

    def search(self, tuning: Tuning, most_requests: int = 10**6) -> None:
        search, file = Search(tuning, "big", self, lambda: self.requests), self.file()
        while not search.step(file):
            file = self.file() if self.path.read_text() != file.text.text else file
            if self.requests + _BETWEEN_STEPS > most_requests:
                search.pause(file)
                break
            self.serve(file, _BETWEEN_STEPS)

    def serve(self, file: PolicyFile, count: int) -> None:
        designs = TrialDesigns(file.policy).of_team("default")
        self._trials = {design.rule.name: (design, Observations()) for design in designs}
        for design, _ in self._trials.values():
            new = TrialRun(f"{design.id}_{self.requests}", 0, design.terms)
            self.by_trial.setdefault(design.id, new).update_terms(design.terms)
        for _ in range(count):
            self.requests += 1
            self.request(file.policy)
        for design, seen in self._trials.values():
            self.by_trial[design.id].add_observations(seen, self.requests)

    def observe(
        self, rule: str, input_tokens: int, on: Served, control: Served, score: int
    ) -> TrialRun | None:
        """Return the run, if the request gave it a pair."""
        if rule not in self._trials:
            return None
        design, seen = self._trials[rule]
        run, compare = self.by_trial[design.id], design.spec.compare
        self.most_unproved = max(self.most_unproved, run.share * (run.state != "passed"))
        is_on = self.chance.random() < run.share
        served, other, arm = (on, control, seen.on) if is_on else (control, on, seen.control)
        self.wrong += served.loss
        arm.requests += 1
        arm.signals.conversations += 1
        arm.signals.count(CUT_OFF, served.is_cut_off)
        arm.measure("total_ms", [served.total_ms])
        arm.measure("ttft_ms", [served.total_ms - served.decode_ms])
        if run.state == "stopped" or self.chance.random() >= compare.share:
            return None
        # The second answer, and a model that judges in both orders, with a fifth more for checks.
        tokens = input_tokens + other.output + other.thinking
        tokens += round(2.4 * (min(input_tokens, 4000) + on.output + control.output + 200))
        can_afford = run.tokens + seen.tokens + tokens <= (compare.total_tokens or 10**12)
        if on.is_changed:
            arm.measure("acted_total_ms", [served.total_ms])
        if not (on.is_changed and can_afford):
            cause = OUT_OF_TOKENS if on.is_changed else NO_LEVER_ACTED
            seen.skipped[cause] = seen.skipped.get(cause, 0) + 1
            return None
        seen.tokens += tokens
        seen.on.measure("call_total_ms", [on.total_ms])
        seen.control.measure("call_total_ms", [control.total_ms])
        seen.pairs.append(ScoredPair(PairResult(score, True, 1), str(self.requests)))
        return run


def record_of(served: Served, input_tokens: int) -> Record:
    record = new_record(0, "/v1/chat/completions", "")
    record.rule, record.outcome, record.status = "default", "ok", 200
    record.model = record.asked_model = "big"
    record.stages_ms = {"prefill": served.prefill_ms, "decode": served.decode_ms}
    record.stages_ms |= {"reasoning": served.reasoning_ms} if served.thinking else {}
    record.ttft_ms, record.total_ms = served.total_ms - served.decode_ms, served.total_ms
    record.input_tokens, record.cached_tokens, record.effort = input_tokens, 0, "high"
    record.output_tokens, record.reasoning_tokens = served.output + served.thinking, served.thinking
    return record
