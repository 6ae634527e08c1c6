"""A trial as people and programs read it: in `/gateway/trials`, the report and the webhook."""

import math
import pickle
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from gateway.records.sketch import Sketch, quantiles
from gateway.trials import signals
from gateway.trials.evidence import NO_LEVER_ACTED, Blocker, silent_judge
from gateway.trials.judge import MIN_CHECKS
from gateway.trials.signals import ArmStats
from gateway.trials.state import PAIRS, RECENT_PAIRS, HistoryPoint, TrialRun
from gateway.trials.statistics import TrialState

Percentiles = dict[str, float | None]

SIGNAL_NAMES = {
    signals.ERRORS: "errors",
    signals.EMPTY: "empty answers",
    signals.CUT_OFF: "cut-off answers",
    signals.REFUSALS: "refusals",
    signals.INVALID: "invalid JSON or tool arguments",
    signals.FEEDBACK: "poor feedback",
}

_MIN_TIMED_REQUESTS = 20
_NOTICEABLE = 0.05
_NEARLY_ALL = 0.9


class QualitySummary(Struct):
    gain: float | None  # better answers less worse ones, as a share of the pairs
    low: float
    high: float
    wins: int
    ties: int
    losses: int
    unjudged: int


class JudgeSummary(Struct):
    name: str
    standing: str
    planted: int
    caught: int
    fooled: int
    trouble: str | None


class SpeedRatios(Struct):
    """The medians with the levers, as shares of the control's, on requests that they act on."""

    ttft: float
    total: float
    source: str  # `traffic`, or `pairs` where an arm has too little of it
    ttft_interval: tuple[float, float]  # about 95%
    total_interval: tuple[float, float]


class TrialSummary(Struct):
    id: str
    rule: str
    team: str
    levers: list[str]
    state: TrialState
    reason: str
    cause: str | None
    share: float  # the one in force
    blocked_by: Blocker | None
    blocked_at: float | None
    max_loss: float
    started_at: float
    decided_at: float | None
    pairs: int
    pairs_needed: int | None
    quality: QualitySummary
    judge: JudgeSummary
    faster: bool | None
    speed: SpeedRatios | None
    requests: dict[str, int]
    conversations: dict[str, int]
    ttft_ms: dict[str, Percentiles]
    total_ms: dict[str, Percentiles]
    input_tokens: dict[str, Percentiles]
    output_tokens: dict[str, Percentiles]
    signals: dict[str, dict[str, float | None]]  # by name and arm, as shares of conversations
    feedback: dict[str, dict[str, float | None]]
    skipped: dict[str, int]
    history: list[HistoryPoint]
    command: str | None = None  # that ends it, once it has a verdict and the policy's file is known


class PickledSummaries(Sequence[TrialSummary]):
    """Summaries on their way to the process that builds a report.

    Pickling thousands in one call would block the event loop, so each is pickled as it is added.
    """

    def __init__(self) -> None:
        self._pickles: list[bytes] = []

    def append(self, summary: TrialSummary) -> None:
        self._pickles.append(pickle.dumps(summary))

    def __len__(self) -> int:
        return len(self._pickles)

    def __getitem__(self, index: Any) -> Any:
        found = self._pickles[index]
        return pickle.loads(found) if isinstance(found, bytes) else list(map(pickle.loads, found))


def summary_of(run: TrialRun) -> TrialSummary:
    terms, evidence, arms = run.terms, run.evidence, {"on": run.on, "control": run.control}
    checks, speed = evidence.checks, _speed(run)
    needed = evidence.pairs_needed(terms.max_loss) if run.state == "running" else 0

    return TrialSummary(
        id=run.id,
        rule=terms.rule,
        team=terms.team,
        levers=terms.levers,
        state=run.state,
        reason=" ".join(filter(None, (_reason(run, needed), _about_judge(run), _about_stop(run)))),
        cause=run.cause,
        share=run.share,
        blocked_by=run.blocked_by,
        blocked_at=run.blocked_at,
        max_loss=terms.max_loss,
        started_at=run.started_at,
        decided_at=run.decided_at and round(run.decided_at, 3),
        pairs=round(evidence.scores.pairs),
        pairs_needed=needed,
        quality=quality_of(run),
        judge=JudgeSummary(
            *(terms.judge, evidence.judge, len(checks), checks.count(1), checks.count(-1)),
            trouble=run.judge_trouble,
        ),
        faster=_is_faster(speed) if speed else None,
        speed=speed,
        requests={side: arm.requests for side, arm in arms.items()},
        conversations={side: arm.signals.conversations for side, arm in arms.items()},
        ttft_ms=percentiles_by_arm(run, "ttft_ms"),
        total_ms=percentiles_by_arm(run, "total_ms"),
        input_tokens=percentiles_by_arm(run, "input_tokens"),
        output_tokens=percentiles_by_arm(run, "output_tokens"),
        signals={
            name: {side: _rounded(arm.signals.share(name)) for side, arm in arms.items()}
            for name in signals.SIGNALS
            if name != signals.FEEDBACK
        },
        feedback={side: _feedback(arm) for side, arm in arms.items()},
        skipped=run.skipped,
        history=run.history,
    )


def quality_of(run: TrialRun) -> QualitySummary:
    evidence, scores = run.evidence, run.evidence.scores
    low, high = (round(end, 4) for end in evidence.interval())
    wins, ties, losses, unjudged = map(round, (*scores, evidence.unjudged))
    return QualitySummary(_rounded(scores.gain), low, high, wins, ties, losses, unjudged)


def percentiles_by_arm(run: TrialRun, measure: str) -> dict[str, Percentiles]:
    arms = (("on", run.on), ("control", run.control))
    return {side: quantiles(arm.sketches.get(measure, {}), (50, 95)) for side, arm in arms}


def _reason(run: TrialRun, needed: int | None) -> str:
    margin = f"{run.terms.max_loss * 100:g}%"
    if run.cause == RECENT_PAIRS:
        return f"The levers had passed, but recent pairs show a loss above {margin}."
    if run.cause == PAIRS:
        return f"The loss is surely {'below' if run.state == 'passed' else 'above'} {margin}."
    if run.cause:
        return f"The levers surely add more than {margin} of {SIGNAL_NAMES[run.cause]}."
    if not run.terms.can_pair:
        found = "are" if run.state == "passed" else "are not yet surely"
        return f"These levers change no request, and their signals {found} within {margin}."
    if run.terms.only_collects and run.evidence.verdict(run.terms.max_loss) == "stopped":
        return f"The loss is surely above {margin}. It reaches nobody, and goes on to store pairs."
    if needed:
        return f"About {needed:,} more pairs are needed."
    if run.evidence.scores.pairs:
        return "More pairs like these would bring no verdict."
    return "There are no pairs yet."


def _about_judge(run: TrialRun) -> str | None:
    evidence, checks = run.evidence, run.evidence.checks
    if run.state == "stopped":
        return None
    if run.blocked_by:
        return run.blocked_by.cause
    if run.judge_trouble:
        return silent_judge(run.judge_trouble).cause
    if evidence.judge == "unchecked" and evidence.judged.pairs:
        return f"The judge has had {len(checks)} of its first {MIN_CHECKS} planted pairs."
    return None


def _about_stop(run: TrialRun) -> str | None:
    if run.stop is None or run.stop.rules.get(run.terms.rule, True):
        return None
    return (
        "The rule has these levers with no trial, and they stay off. Remove them with `gateway"
        " trials --finish`, or end the stop with `gateway trials --restart`."
    )


def _speed(run: TrialRun) -> SpeedRatios | None:
    """The arms' whole traffic is compared only where the levers act on nearly all of it."""
    on, unchanged = run.on, run.skipped.get(NO_LEVER_ACTED, 0)
    changed = run.timed_changes
    acts_on_all = on.acted >= on.requests * _NEARLY_ALL and unchanged <= changed * (1 - _NEARLY_ALL)
    sources = [("traffic", "acted_"), ("pairs", "call_")]
    if on.acted and (acts_on_all or not run.terms.can_pair):
        sources.insert(0, ("traffic", ""))
    for source, prefix in sources:
        ttft, total = (_ratio(run, prefix + name) for name in ("ttft_ms", "total_ms"))
        if ttft and total:
            return SpeedRatios(ttft[0], total[0], source, ttft[1], total[1])
    return None


def _ratio(run: TrialRun, name: str) -> tuple[float, tuple[float, float]] | None:
    """The ratio of the arms' medians, and its interval."""
    on, control = (_median(arm.sketches.get(name, {})) for arm in (run.on, run.control))
    if not (on and control):
        return None
    low, middle, high = (round(a / b, 3) for a, b in zip(on, reversed(control), strict=True))
    return middle, (low, high)


def _median(sketch: Sketch) -> tuple[float, ...] | None:
    """The median between the ends of its 84% interval.

    Two such intervals that do not overlap show a difference with about 95% confidence.
    """
    if (count := sum(sketch.values())) < _MIN_TIMED_REQUESTS:
        return None
    reach = math.ceil(70 / math.sqrt(count))  # in percentiles
    ends = tuple(value or 0 for value in quantiles(sketch, (50 - reach, 50, 50 + reach)).values())
    return ends if all(ends) else None


def _is_faster(speed: SpeedRatios) -> bool:
    """Surely and noticeably faster in one figure, and not noticeably slower in the other."""
    figures = (speed.ttft, speed.ttft_interval), (speed.total, speed.total_interval)
    gains = any(ratio <= 1 - _NOTICEABLE and high < 1 for ratio, (_, high) in figures)
    return gains and max(speed.ttft, speed.total) < 1 + _NOTICEABLE


def _feedback(arm: ArmStats) -> dict[str, float | None]:
    poor = arm.signals.share(signals.FEEDBACK)
    return {"count": arm.signals.ratings, "score": None if poor is None else round(1 - poor, 4)}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
