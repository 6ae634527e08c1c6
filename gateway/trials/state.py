"""What is stored of a trial, and how a worker's observations change it.

This module does no I/O, and stores no prompts or answers. Its field names are a stored format.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from gateway.store.base import StoreError
from gateway.trials import statistics
from gateway.trials.evidence import (
    BLOCKED_SHARE,
    JUDGE_AWAY,
    MAX_UNPAIRED,
    PROMOTED_SHARE,
    REPEAT,
    Blocker,
    PairEvidence,
    commonest_blocker,
    earned_share,
    failed_judge,
    silent_judge,
)
from gateway.trials.judge import PairResult
from gateway.trials.signals import ArmStats, SignalCounts, are_all_harmless, harmful_signal
from gateway.trials.statistics import TrialState

VERSION = 2  # version 1 lacks some fields, and is read with their defaults
PAIRS, RECENT_PAIRS = "pairs", "recent_pairs"  # causes of a verdict, besides the signals

_RUNS_KEPT = 4  # beside those that were stopped
_RECENT_CONVERSATIONS = 2000
_POINT_EVERY = 1.12  # the history gets a point when the pairs have grown by this factor
_LATELY_PAIRED = 20  # conversations; a further pair from one of them counts as a repeat
_LATEST_OPINIONS = 5  # the judge may fail on one of this many pairs and still be relied on
_JUDGE_FAILURES_TO_BLOCK = 3
_BLOCK_NOTICES_PER_HOUR = 3
_NOTICES_KEPT = 10


class TrialTerms(Struct):
    """The policy's side of a trial, stored so that reports need no policy."""

    team: str
    rule: str
    levers: list[str]
    share: float
    max_loss: float
    promote: bool
    judge: str
    can_pair: bool  # a lever such as `hedge` changes no request, so there is nothing to compare
    compare_share: float = 0.1
    passed_share: float | None = None
    # It reaches nobody and stores every pair, so a loss does not end it.
    only_collects: bool = False

    @property
    def compares(self) -> bool:
        return self.can_pair and self.compare_share > 0


class StopScope(Struct):
    """What a stopped run keeps switched off, in terms that outlive its rule."""

    levers: dict[str, str]  # by name, a digest of each one's settings and of the models it uses
    models: dict[str, str]  # the backend's name for each that clients asked for; empty for any
    control: dict[str, Any]  # the values that the trial gave its control
    match: str  # a digest of the requests that its rule was for
    rules: dict[str, bool]  # those that it now applies to, and whether each still has the trial


class HistoryPoint(Struct, array_like=True):
    pairs: int
    gain: float
    low: float
    high: float


class TrialNotice(Struct):
    """A verdict, or a block, that the team's webhook has yet to get."""

    id: str
    state: Literal["passed", "stopped", "blocked"]
    at: float
    due_at: float
    tries: int = 0
    blocked_by: Blocker | None = None


class ScoredPair(Struct):
    compared: PairResult
    conversation: str
    unpaired: float = 0  # the changed requests between the pair before it and this one


class Observations(Struct):
    """What a worker has seen since it last wrote to the store."""

    on: ArmStats = field(default_factory=ArmStats)
    control: ArmStats = field(default_factory=ArmStats)
    pairs: list[ScoredPair] = []
    unpaired: float = 0  # the changed requests since the last of those pairs
    skipped: dict[str, int] = {}
    models: dict[str, str] = {}
    judge_trouble: str | None = None  # empty once the judge answers again
    judge_failures: int = 0
    tokens: int = 0

    def add(self, later: "Observations") -> None:
        self.on.add(later.on)
        self.control.add(later.control)
        if later.pairs:
            later.pairs[0].unpaired += self.unpaired
            self.unpaired = 0
        self.pairs += later.pairs
        self.unpaired += later.unpaired
        self.models |= later.models
        _add_counts(self.skipped, later.skipped)
        if later.judge_trouble is not None:
            self.judge_trouble = later.judge_trouble
        self.judge_failures += later.judge_failures
        self.tokens += later.tokens


class TrialRun(Struct):
    """A trial on one set of models, from its start to its verdict and beyond."""

    id: str
    started_at: float
    terms: TrialTerms
    state: TrialState = "running"
    cause: str | None = None
    decided_at: float | None = None
    is_retired: bool = False  # the policy no longer has it
    is_dismissed: bool = False  # an operator has restarted it, which also ends its stop
    stop: StopScope | None = None
    models: dict[str, str] = {}  # a digest of each that clients have asked for
    on: ArmStats = field(default_factory=ArmStats)
    control: ArmStats = field(default_factory=ArmStats)
    recent_on: SignalCounts = field(default_factory=SignalCounts)
    recent_control: SignalCounts = field(default_factory=SignalCounts)
    evidence: PairEvidence = field(default_factory=PairEvidence)
    watch: list[float] = []  # see `statistics.update_watch`
    history: list[HistoryPoint] = []
    skipped: dict[str, int] = {}  # sampled requests that gave no pair, by cause
    judge_trouble: str | None = None
    notices: list[TrialNotice] = []
    # By conversation, the oldest first: the sum and the number of its scores after the first.
    lately_paired: dict[str, tuple[int, int]] = {}
    opinions: list[bool] = []  # whether each of the latest pairs got a score
    unpaired: float = 0  # the changed requests since the last pair that was evidence
    skipped_lately: dict[str, int] = {}  # since that pair
    judge_failures: int = 0  # since that pair
    blocked_by: Blocker | None = None
    blocked_at: float | None = None  # when its present block began
    blocks_told_at: list[float] = []
    tokens: int = 0  # that its second answers and its judge have used

    @property
    def trial_id(self) -> str:
        """Its row in the store."""
        return self.id.rpartition("_")[0]

    @property
    def share(self) -> float:
        """The share in force."""
        share = self._earned_share()
        return min(share, BLOCKED_SHARE) if self.blocked_by else share

    @property
    def timed_changes(self) -> int:
        """The sampled requests, of both arms, that the levers change and that were timed."""
        arms = self.on, self.control
        return sum(sum(arm.sketches.get("acted_total_ms", {}).values()) for arm in arms)

    def copy(self) -> "TrialRun":
        """A deep copy, many times faster than `copy.deepcopy`."""
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=TrialRun)

    def fits(self, models: Mapping[str, str]) -> bool:
        """Whether the models that its clients asked for still have these digests."""
        return all(models.get(name, digest) == digest for name, digest in self.models.items())

    def update_terms(self, terms: TrialTerms) -> None:
        """Apply a policy edit that continues the same trial. No edit undoes a stop."""
        before, self.terms, self.is_retired = self.terms, terms, False
        if self.state == "passed" and terms.max_loss < before.max_loss:
            self.state, self.cause, self.decided_at, self.watch = "running", None, None, []
        if terms.judge != before.judge and self.state != "stopped":
            self.evidence.checks, self.judge_trouble, self.judge_failures = [], None, 0
            self.opinions, self.skipped_lately = [], {}
            if self.state == "running":
                self.evidence, self.history, self.lately_paired = PairEvidence(), [], {}

    def add_observations(self, seen: Observations, now: float) -> None:
        """A stopped trial keeps the figures that stopped it."""
        if self.state == "stopped":
            return
        self.models |= seen.models
        self.tokens += seen.tokens
        self.on.add(seen.on)
        self.control.add(seen.control)
        _add_counts(self.skipped, seen.skipped)
        if seen.judge_trouble is not None:
            self.judge_trouble = seen.judge_trouble or None
        self._check_signals(seen, now)
        for paired in seen.pairs:
            self._add_pair(paired, now)
        self.unpaired = max(self.unpaired + seen.unpaired, 0)
        self.judge_failures += seen.judge_failures
        _add_counts(self.skipped_lately, seen.skipped)
        self._decide(now)
        self._update_block(now)

    def _conclude(self, state: Literal["passed", "stopped"], cause: str | None, now: float) -> None:
        self.state, self.cause, self.decided_at = state, cause, now
        self._queue_notice(TrialNotice(f"evt_{self.id[6:]}_{state}_{now:.0f}", state, now, now))
        self._add_history_point()
        if state == "stopped":  # it is stored for good, so drop what only further pairs would need
            self.evidence.conversations, self.lately_paired = {}, {}

    def _earned_share(self) -> float:
        terms = self.terms
        if self.state == "stopped":
            return 0.0
        if self.state == "passed" and terms.passed_share is not None:
            return terms.passed_share
        if not terms.promote:
            return terms.share
        if self.state == "passed":
            return max(terms.share, PROMOTED_SHARE)
        return earned_share(terms.share, self.evidence, terms.max_loss)

    def _check_signals(self, seen: Observations, now: float) -> None:
        if self.recent_on.conversations >= _RECENT_CONVERSATIONS:
            self.recent_on, self.recent_control = SignalCounts(), SignalCounts()
        self.recent_on.add(seen.on.signals)
        self.recent_control.add(seen.control.signals)
        max_loss = self.terms.max_loss
        signal = harmful_signal(self.on.signals, self.control.signals, max_loss)
        if self.state == "passed" and not signal:
            signal = harmful_signal(self.recent_on, self.recent_control, max_loss)
        if signal:
            self._conclude("stopped", signal, now)

    def _add_pair(self, paired: ScoredPair, now: float) -> None:
        if self.state == "stopped":
            return
        compared, conversation = paired.compared, paired.conversation
        self.evidence.add(compared, conversation)
        self.opinions = [*self.opinions, compared.score is not None][-_LATEST_OPINIONS:]
        self.unpaired = max(self.unpaired + paired.unpaired, 0)
        if conversation in self.lately_paired:
            _add_counts(self.skipped_lately, {REPEAT: 1})
        elif self._is_evidence(compared):
            self.unpaired, self.skipped_lately, self.judge_failures = 0, {}, 0
        else:
            _add_counts(self.skipped_lately, {JUDGE_AWAY: 1})
        if compared.score is not None:
            self._watch(conversation, compared.score)
        if not self.history or self.evidence.scores.pairs >= self.history[-1].pairs * _POINT_EVERY:
            self._add_history_point()
        self._decide(now)

    def _is_evidence(self, compared: PairResult) -> bool:
        """A pair is no evidence if the judge often gives no opinion, or misses planted pairs."""
        checks = self.evidence.checks
        if compared.score is None or self.opinions.count(False) > 1:
            return False
        if not compared.is_judged:
            return self.evidence.judge != "failed"
        return self.evidence.judge != "failed" and checks[-1:] == [1]

    def _watch(self, conversation: str, score: int) -> None:
        """Feed a score to the test that watches a passed lever.

        A conversation's first score counts at once. Its later ones count as their mean, when it
        leaves `lately_paired`.
        """
        lately, scores = self.lately_paired, list[float]()
        if conversation in lately:
            total, count = lately[conversation]
            lately[conversation] = total + score, count + 1
        else:
            lately[conversation] = 0, 0
            scores.append(score)
        if len(lately) > _LATELY_PAIRED:
            total, count = lately.pop(next(iter(lately)))
            scores += [total / count] if count else []
        for counted in scores if self.state == "passed" else ():
            self.watch = statistics.update_watch(self.watch, counted, self.terms.max_loss)

    def _decide(self, now: float) -> None:
        max_loss, signals = self.terms.max_loss, (self.on.signals, self.control.signals)
        if self.state == "passed" and statistics.has_turned_harmful(self.watch):
            self._conclude("stopped", RECENT_PAIRS, now)
        elif self.state == "running" and self.terms.can_pair:
            verdict = self.evidence.verdict(max_loss)
            if verdict != "running" and not (verdict == "stopped" and self.terms.only_collects):
                self._conclude(verdict, PAIRS, now)
        elif self.state == "running" and are_all_harmless(*signals, max_loss):
            self._conclude("passed", None, now)

    def _update_block(self, now: float) -> None:
        was_blocked, self.blocked_by = self.blocked_by, self._blocker()
        if not (was_blocked and self.blocked_by):
            self.blocked_at = now if self.blocked_by else None
        if self.blocked_by:  # it stays blocked until a pair is evidence, whatever else changes
            self.unpaired = max(self.unpaired, MAX_UNPAIRED)
        told_at = [at for at in self.blocks_told_at if at > now - 3600]
        if self.blocked_by and not was_blocked and len(told_at) < _BLOCK_NOTICES_PER_HOUR:
            self.blocks_told_at = [*told_at, now]
            name = f"evt_{self.id[6:]}_blocked_{now * 1000:.0f}"
            self._queue_notice(TrialNotice(name, "blocked", now, now, blocked_by=self.blocked_by))

    def _blocker(self) -> Blocker | None:
        if self.state == "stopped" or not self.terms.compares:
            return None
        is_starved = self.unpaired >= MAX_UNPAIRED
        # If the share is small anyway, an early block takes the levers from nobody.
        blocks_early = (
            self.judge_failures >= _JUDGE_FAILURES_TO_BLOCK
            and self._earned_share() <= BLOCKED_SHARE
        )
        if self.judge_trouble and (is_starved or blocks_early):
            return silent_judge(self.judge_trouble)
        if self.evidence.judge == "failed":
            return failed_judge(self.evidence.checks)
        return commonest_blocker(self.skipped_lately) if is_starved else None

    def _queue_notice(self, notice: TrialNotice) -> None:
        self.notices = [*self.notices, notice][-_NOTICES_KEPT:]

    def _add_history_point(self) -> None:
        scores = self.evidence.scores
        if scores.gain is not None:
            figures = (round(value, 4) for value in (scores.gain, *self.evidence.interval()))
            earlier = [point for point in self.history if point.pairs < round(scores.pairs)]
            self.history = [*earlier, HistoryPoint(round(scores.pairs), *figures)]


class TrialRow(Struct):
    """A trial's row in the store. Replicas that disagree about a model each use their own run."""

    version: int = VERSION
    runs: list[TrialRun] = []

    def run_for(self, models: Mapping[str, str]) -> TrialRun | None:
        return next((run for run in self.runs if run.fits(models) and not run.is_dismissed), None)

    def run_by_id(self, run_id: str) -> TrialRun | None:
        return next((run for run in self.runs if run.id == run_id), None)

    def put(self, run: TrialRun) -> TrialRun:
        """Add the run, in place of any other version of it."""
        runs = [*(other for other in self.runs if other.id != run.id), run]
        oldest = {other.id for other in [r for r in runs if r.state != "stopped"][:-_RUNS_KEPT]}
        self.runs = [other for other in runs if other.id not in oldest]
        return run

    def encode(self) -> bytes:
        return msgspec.json.encode(TrialRow(VERSION, self.runs))

    @classmethod
    def decode(cls, body: bytes) -> "TrialRow":
        try:
            stored = msgspec.json.decode(body, type=cls)
        except msgspec.DecodeError:
            raise StoreError("a trial's state is damaged, or from a newer gateway") from None
        if stored.version > VERSION:
            raise StoreError(f"a trial's state is from a newer gateway (format {stored.version})")
        return stored


def _add_counts(counts: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + count
