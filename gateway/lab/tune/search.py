"""One step of the search: read each kind's trial, move it on, and write the policy to match."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from gateway.lab.rows import LabError
from gateway.lab.tune import rules, shares, verdicts
from gateway.policy.compiled import Policy
from gateway.policy.editor import EditError
from gateway.policy.file import PolicyFile
from gateway.policy.problems import PolicyError
from gateway.reports.tuning import EDITED, Attempt, Kind, Phase, Tuning
from gateway.trials import statistics
from gateway.trials.design import TrialDesigns, rows_of
from gateway.trials.evidence import commonest_blocker, failed_judge, silent_judge
from gateway.trials.state import PAIRS, RECENT_PAIRS, TrialRun
from gateway.trials.stops import StopRegistry
from gateway.trials.summary import SIGNAL_NAMES

_LONGEST_STALL_S = 86400
# A stop is ended only once every gateway has dropped its trial, or the trial would begin again.
_POLICY_SPREADS_S = 5
_FEWEST_TOKENS = 1000
_JUDGE_FAILURES = 30  # in a row, after which the search pauses
_FIRST_TRAINING, _LAST_TRAINING = 600, 2400  # pairs


class JudgeFailedError(Exception):
    """Nothing can be proved. The message says why."""


class Surroundings(Protocol):
    data_dir: Path

    def runs(self) -> list[TrialRun]: ...

    def dismiss(self, runs: list[TrialRun]) -> None: ...

    def save(self, tuning: Tuning) -> None: ...

    def say(self, line: str) -> None: ...


class Search:
    def __init__(
        self,
        tuning: Tuning,
        judge: str | None,
        around: Surroundings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """With no `judge`, each kind's own model judges it."""
        self.tuning = tuning
        self._judge = judge
        self._around = around
        self._clock = clock
        self._saved = b""
        self._written_for: object = None
        self._judge_failures: dict[str, float] = {}  # by run
        # The search may have been paused for long, and may have a smaller budget now.
        tried = [(kind, kind.open) for kind in tuning.kinds if kind.open]
        for _, attempt in tried:
            attempt.moved_at, attempt.allowance = clock(), 0
        for kind, attempt in tried:
            attempt.allowance = shares.allowed_tokens(tuning, kind, attempt)

    def step(self, file: PolicyFile) -> bool:
        """Return whether the search has ended. Raises EditError if the file cannot be written."""
        self.tuning.is_paused = False
        self._notice_edits(file)
        if self._write(file):  # so that the trials that are read below are the attempts' own
            return False
        runs, stops = self._around.runs(), StopRegistry()
        stops.learn(runs)
        current = _current_runs(file.policy, self.tuning.team, runs, stops)
        ours = {kind.rule for kind in self.tuning.kinds if not kind.is_operators}
        held = stops.apply(self.tuning.team, file.policy)
        for kind in self.tuning.kinds:
            run = current.get(kind.rule)
            stopped = [stop.run.terms.rule for stop in held.get(kind.rule, ()) if stop.ends_trial]
            if other := next((name for name in stopped if name not in ours), None):
                self._drop(kind, f"a stop holds it off; see `gateway trials --restart {other}`")
            elif kind.open:
                self._follow(kind, kind.open, run, file.path)
            elif run and run.state == "stopped":
                self._drop(kind, _why_stopped(run))
        if self.tuning.is_done:
            self._retry_with_more_tokens(runs)
        for kind in self.tuning.kinds:
            while kind.waiting and not kind.open:
                self._begin(kind, file)
        self._write(file)
        return self._end_own_stops(stops) and self.tuning.is_done

    def pause(self, file: PolicyFile) -> None:
        """Leave each kind with the best that it has proved, until the next step."""
        self.tuning.is_paused = True
        self._notice_edits(file)
        self._write(file)

    def _write(self, file: PolicyFile) -> bool:
        """Return whether the file had to change."""
        attempts = [
            (a.phase, a.margin, a.allowance) for kind in self.tuning.kinds for a in kind.attempts
        ]
        wanted, text = (self.tuning.is_paused, attempts), file.text
        if (text.text, wanted) != self._written_for:
            text = rules.tuned(file, self.tuning, self._judge)
            if text.text != file.text.text:
                rules.write(file, text, self.tuning, self._save)
            self._written_for = text.text, wanted
        self._save()
        return text.text != file.text.text

    def _save(self) -> None:
        if (state := msgspec.json.encode(self.tuning)) != self._saved:
            self._around.save(self.tuning)
            self._saved = state

    # The operator's edits

    def _notice_edits(self, file: PolicyFile) -> None:
        tuning, digests = self.tuning, rules.digests_in(file, file.text)
        sources = {rule.name: rules.source_digest(rule, tuning.team) for rule in file.policy.rules}
        for kind in (kind for kind in tuning.kinds if not kind.is_operators):
            found = digests.get(kind.rule, rules.ABSENT)
            if found not in tuning.written.get(kind.rule, [rules.ABSENT]):
                kind.is_operators = found != rules.ABSENT
                tuning.written.pop(kind.rule, None)
                why = f"{EDITED if kind.is_operators else 'you have removed'} rule {kind.rule}"
            elif sources.get(kind.source) != kind.source_digest:
                why = f"you have changed the levers or the match of rule {kind.source}"
            else:
                continue
            kind.waiting = []
            for attempt in kind.attempts:
                attempt.wants_tokens = False
            while kind.open or kind.best:
                self._drop(kind, why)

    # Beginning and ending attempts

    def _begin(self, kind: Kind, file: PolicyFile) -> None:
        tuning, candidate, best = self.tuning, kind.waiting.pop(0), kind.best
        tuning.trials_begun += 1
        changes = max(candidate.changes, 1 if best else 0)
        attempt = Attempt(
            candidate=candidate,
            levers=list(
                dict.fromkeys([*(best.levers if best else ()), *_levers_in(candidate.lever)])
            ),
            keys=(best.keys if best else {}) | candidate.keys,
            risk=verdicts.risk_of(tuning.trials_begun),
            margin=verdicts.margin_for(
                shares.allowed_loss(self.tuning, kind), changes, tuning.max_loss
            ),
            allowance=0,
            moved_at=self._clock(),
            why="on pairs alone",
        )
        kind.attempts.append(attempt)
        attempt.allowance = shares.allowed_tokens(tuning, kind, attempt)
        if attempt.allowance < _FEWEST_TOKENS:
            self._drop(kind, verdicts.BUDGET_SPENT)
            return
        try:
            file.compile(rules.tuned(file, tuning, self._judge))
        except (EditError, PolicyError) as error:
            said = error.problems[0].message if isinstance(error, PolicyError) else error
            self._drop(kind, f"it cannot be written: {said}")
        else:
            self._say(kind, attempt, f"trying it on pairs, for a predicted {candidate.gain:.0%}")

    def _retry_with_more_tokens(self, runs: list[TrialRun]) -> None:
        """Tokens that are left over, or a raised budget, go to the best of what had too few."""
        left = self.tuning.budget - self.tuning.spent
        starved = [
            (kind, attempt)
            for kind in self.tuning.kinds
            for attempt in kind.attempts
            if attempt.wants_tokens and left > 2 * max(attempt.allowance, _FEWEST_TOKENS)
            if attempt.candidate.gain > _kept_gain(kind, attempt.candidate.lever)
        ]
        if starved:
            kind, attempt = max(starved, key=lambda s: s[0].time_share * s[1].candidate.gain)
            attempt.wants_tokens, kind.waiting = False, [attempt.candidate]
            self._around.dismiss([run for run in runs if run.id == attempt.run])

    def _drop(self, kind: Kind, why: str) -> None:
        """End the open attempt. With none, what was kept has failed, and all of it goes."""
        kept = [attempt for attempt in kind.attempts if attempt.phase == "kept"]
        for attempt in [kind.open] if kind.open else kept:
            attempt.phase, attempt.why, attempt.untimed = "dropped", why, {}
            attempt.moved_at = self._clock()
            attempt.wants_tokens = why in verdicts.FOR_WANT_OF_TOKENS and not attempt.trained_at
            self._say(kind, attempt, f"{'left' if kind.is_operators else 'removed'}: {why}")

    def _end_own_stops(self, stops: StopRegistry) -> bool:
        """A stop would hold the levers off for other kinds. Return whether none is left."""
        kinds = {kind.rule: kind for kind in self.tuning.kinds if not kind.is_operators}
        own = [
            run
            for run in stops.of_team(self.tuning.team)
            if run.terms.rule in kinds and not run.is_dismissed
        ]
        due = [
            run
            for run in own
            if not any(
                attempt.run == run.id
                and (attempt.is_open or self._clock() < attempt.moved_at + _POLICY_SPREADS_S)
                for attempt in kinds[run.terms.rule].attempts
            )
        ]
        if due:
            self._around.dismiss(due)
        return len(due) == len(own)

    # Following an attempt

    def _follow(self, kind: Kind, attempt: Attempt, run: TrialRun | None, path: Path) -> None:
        if run:
            self._take_figures(attempt, run)
        if run and run.state != "stopped":
            self._require_judge(run)
        if run and attempt.phase == "timing" and run.state == "passed":
            self._time(kind, attempt, run)
        elif run:
            self._weigh(kind, attempt, run, path)
        if attempt.is_open and self._clock() > attempt.moved_at + _LONGEST_STALL_S:
            cause = commonest_blocker(run.skipped).cause if run and run.skipped else ""
            self._drop(kind, f"nothing came of it for a day. {cause}".strip())

    def _require_judge(self, run: TrialRun) -> None:
        """Only failures since this process began count, since the judge may have been mended."""
        evidence = run.evidence
        is_distrusted = evidence.judge == "failed"
        failures = run.judge_failures + evidence.doubted.pairs
        before = min(failures, self._judge_failures.get(run.id, failures))
        self._judge_failures[run.id] = before if run.judge_trouble or is_distrusted else failures
        if failures - before >= _JUDGE_FAILURES and run.judge_trouble:
            raise JudgeFailedError(silent_judge(run.judge_trouble).cause)
        if failures - before >= _JUDGE_FAILURES and is_distrusted:
            raise JudgeFailedError(failed_judge(evidence.checks).cause)

    def _take_figures(self, attempt: Attempt, run: TrialRun) -> None:
        if attempt.run not in (None, run.id):  # an edit or a restart has set its evidence aside
            self.tuning.trials_begun += 1
            attempt.loss = attempt.loss_at_most = None
            attempt.risk = verdicts.risk_of(self.tuning.trials_begun)
            attempt.phase, attempt.earlier_tokens, attempt.trained_at = "pairs", attempt.tokens, 0
        scores = run.evidence.scores
        attempt.run, attempt.pairs = run.id, round(scores.pairs)
        attempt.tokens = attempt.earlier_tokens + run.tokens
        if scores.gain is not None:
            least = statistics.lower_bound(run.evidence.at_worst, attempt.risk)
            # The bounds hold at all looks together, so the tightest so far stands.
            earlier = 1 if attempt.loss_at_most is None else attempt.loss_at_most
            attempt.loss = round(0 - scores.gain, 4)
            attempt.loss_at_most = max(attempt.loss, min(earlier, round(0 - least, 4)))
        progress = attempt.pairs + run.on.requests * (attempt.phase == "timing")
        if progress != attempt.progress:
            attempt.progress, attempt.moved_at = progress, self._clock()

    def _weigh(self, kind: Kind, attempt: Attempt, run: TrialRun, path: Path) -> None:
        tuning, allowed = self.tuning, shares.allowed_loss(self.tuning, kind)
        if (tokens := shares.allowed_tokens(tuning, kind, attempt)) > 1.25 * attempt.allowance:
            attempt.allowance = tokens
        if (changed := verdicts.changed_share(run)) is not None:
            margin = verdicts.margin_for(allowed, changed, tuning.max_loss)
            if not 0.85 * margin <= attempt.margin <= margin:  # so that it is seldom rewritten
                attempt.margin = margin if changed == 1 else round(margin * 0.97, 4)
        is_stopped = run.state == "stopped"
        last_chance = _why_stopped(run) if is_stopped else verdicts.why_no_pairs(run)
        if not is_stopped and changed and verdicts.is_proved(run, attempt):
            attempt.untimed, attempt.allowed = verdicts.times_in(run), allowed
            self._move(kind, attempt, "timing", "proved, and being timed on half of users")
        elif verdicts.is_surely_no_faster(run, attempt, kind.best, tuning.goal):
            if attempt.candidate.lever == "route":  # then no router is worth trying
                kind.waiting = [each for each in kind.waiting if each.lever != "route"]
            self._drop(kind, "it is no faster")
        elif run.evidence.judge == "failed" and not last_chance:  # it says nothing of the levers
            self._move(kind, attempt, "pairs", "waiting for the judge")
        elif why := last_chance or verdicts.why_hopeless(run, attempt):
            if not attempt.candidate.learns or self._learn(kind, run, path, bool(last_chance)):
                self._drop(kind, why)
        elif verdicts.leans_well(run, attempt.margin):
            self._move(kind, attempt, "users", "promising, so a tenth of users get it")
        elif attempt.phase == "timing" or (attempt.loss or 0) > attempt.margin:
            self._move(kind, attempt, "pairs", "on pairs alone")

    def _time(self, kind: Kind, attempt: Attempt, run: TrialRun) -> None:
        verdict = verdicts.timed(run, attempt, kind.best, self.tuning.goal)
        if verdict and verdict.is_kept:
            attempt.untimed = {}
            kind.waiting = [each for each in kind.waiting if each.lever != attempt.candidate.lever]
            self._move(kind, attempt, "kept", verdict.why)
        elif verdict:
            self._drop(kind, verdict.why)

    def _learn(self, kind: Kind, run: TrialRun, path: Path, is_last: bool) -> bool:
        """Train a router each time that the pairs have doubled. Return whether to end the trial."""
        attempt = kind.attempts[-1]
        if not is_last and attempt.pairs < max(_FIRST_TRAINING, 2 * attempt.trained_at):
            self._move(kind, attempt, "pairs", "not for all, so its pairs are training a router")
            return False
        from gateway.lab.tune.learning import Learned  # it loads scikit-learn

        attempt.trained_at = attempt.pairs
        lost_already = max(0, kind.best.loss or 0) if kind.best else 0
        allowed = shares.allowed_loss(self.tuning, kind) - lost_already
        with contextlib.suppress(LabError):
            learned = Learned(self._around.data_dir, run, allowed)
            if not is_last and attempt.pairs < _LAST_TRAINING:
                return False
            found = learned.candidates(attempt.candidate, path)
            kind.waiting = sorted([*kind.waiting, *found], key=lambda each: -each.gain)
        return True

    def _move(self, kind: Kind, attempt: Attempt, phase: Phase, why: str) -> None:
        if (attempt.phase, attempt.why) != (phase, why):
            attempt.phase, attempt.why = phase, why
            self._say(kind, attempt, why)

    def _say(self, kind: Kind, attempt: Attempt, what: str) -> None:
        self._around.say(f"{kind.title}: {attempt.candidate.text}: {what}")


def _current_runs(
    policy: Policy, team: str, runs: list[TrialRun], stops: StopRegistry
) -> dict[str, TrialRun | None]:
    """By the name of its rule, the run of each trial that the policy has for the team."""
    designs, rows = TrialDesigns(policy).of_team(team), rows_of(runs, stops.runs)
    return {design.rule.name: rows[design.id].run_for(design.models) for design in designs}


def _kept_gain(kind: Kind, lever: str) -> float:
    kept = (each.candidate for each in kind.attempts if each.phase == "kept")
    return max((each.gain for each in kept if each.lever == lever), default=0)


def _levers_in(lever: str) -> list[str]:
    return ["trim", "selection"] if lever == "trim" else [lever]


def _why_stopped(run: TrialRun) -> str:
    if run.cause in (PAIRS, RECENT_PAIRS, None):
        return "the answers got worse"
    return f"it brought {SIGNAL_NAMES[run.cause or '']}"
