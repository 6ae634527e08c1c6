"""Reading a candidate's trial: whether its answers hold, and whether it is faster. No I/O."""

import math
from typing import NamedTuple

from gateway.records.sketch import Sketch, mean_and_error
from gateway.reports.tuning import Attempt, Goal
from gateway.trials import statistics
from gateway.trials.evidence import (
    NO_LEVER_ACTED,
    NOT_REPEATABLE,
    OTHER_ARM_FAILED,
    OUT_OF_TOKENS,
    REPEAT,
)
from gateway.trials.state import TrialRun

RISK = 0.05  # that any candidate of a search passes wrongly

_FEWEST_PAIRS = 20
_MOST_PAIRS = 5000
_OPTIMISM = 1.5  # standard errors, by which a candidate may be better than it looks
_LEANING = 0.1  # users get a candidate once its loss is surely below its margin plus this
_WIDEST_MARGIN = 4  # times `max_loss`, for a lever that changes few requests

_SURE = 2.5  # standard errors, which allows for looking many times
_NOTICEABLE = 0.03
_SLOWER = 0.1  # by which the measure that is not the goal may get worse
_FEWEST_TIMED, _MOST_TIMED = 30, 600  # requests in each arm

BUDGET_SPENT = "the budget is spent"
_RAN_OUT = "its tokens ran out before a verdict"
_TOO_DEAR = "a proof would take more tokens than it has"
FOR_WANT_OF_TOKENS = (BUDGET_SPENT, _RAN_OUT, _TOO_DEAR)
_NO_PAIRS = {
    NOT_REPEATABLE: "these requests cannot be sent twice",
    OTHER_ARM_FAILED: "the backend fails with it",
    NO_LEVER_ACTED: "it changes hardly any request",
}


class Verdict(NamedTuple):
    is_kept: bool
    why: str


# Answers


def risk_of(number: int) -> float:
    """For a search's trials, from 1. However many there are, these sum to RISK at most."""
    return RISK * 10 / ((number + 9) * (number + 10))


def margin_for(allowed: float, changed: float, max_loss: float) -> float:
    """Only changed requests give pairs, so the fewer they are, the more each may lose."""
    margin = min(allowed / max(changed, 0.01), _WIDEST_MARGIN * max_loss, 0.9)
    return math.floor(margin * 1e4 + 1e-6) / 1e4


def changed_share(run: TrialRun) -> float | None:
    """An upper estimate of the share of requests that the levers change."""
    changed = run.timed_changes
    if (count := changed + run.skipped.get(NO_LEVER_ACTED, 0)) < _FEWEST_PAIRS:
        return None
    share = (changed + 2) / (count + 2)
    return min(1, share + _SURE * math.sqrt(share * (1 - share) / count))


def leans_well(run: TrialRun, margin: float) -> bool:
    scores = run.evidence.at_worst
    is_good = scores.pairs >= _FEWEST_PAIRS and (scores.gain or 0) > -margin
    return is_good and statistics.is_surely_above(scores, -margin - _LEANING)


def is_proved(run: TrialRun, attempt: Attempt) -> bool:
    """The gateway has passed it too, and so will watch it."""
    has_passed = run.state == "passed" and math.isclose(run.terms.max_loss, attempt.margin)
    scores = run.evidence.at_worst
    return has_passed and statistics.is_surely_above(scores, -attempt.margin, attempt.risk)


def why_no_pairs(run: TrialRun) -> str | None:
    """A lasting reason. A busy backend or a judge that is away may pass, and is waited for."""
    pairs = run.evidence.scores.pairs
    if run.skipped.get(OUT_OF_TOKENS, 0) >= _FEWEST_PAIRS:
        return _RAN_OUT
    if run.skipped.get(REPEAT, 0) > 500 + 100 * pairs:
        return "the same few requests repeat, which proves nothing"
    causes = (
        why for cause, why in _NO_PAIRS.items() if run.skipped.get(cause, 0) > 200 + 30 * pairs
    )
    return next(causes, None)


def why_hopeless(run: TrialRun, attempt: Attempt) -> str | None:
    """Why it would not pass with the tokens that it has, even if it is better than it looks."""
    scores = run.evidence.at_best
    if scores.pairs < _FEWEST_PAIRS:
        return None
    gain = scores.gain or 0
    variance = max(0, (scores.wins + scores.losses + 1) / scores.pairs - gain**2)
    room = attempt.margin + min(gain + _OPTIMISM * math.sqrt(variance / scores.pairs), max(gain, 0))
    if room <= 0:
        return "the answers got worse"
    # A bettor's wealth grows by about room² / (2 variance + room) with each pair.
    needed = (2 - math.log(attempt.risk)) * (2 * variance + room) / room**2
    affordable = attempt.allowance * scores.pairs / max(1, run.tokens)
    if scores.pairs >= _MOST_PAIRS or needed > 2 * _MOST_PAIRS:
        return "its loss is too near the limit to prove"
    return _TOO_DEAR if needed > 2 * affordable else None


# Speed


def is_surely_no_faster(run: TrialRun, attempt: Attempt, best: Attempt | None, goal: Goal) -> bool:
    """By the pairs' own calls. They cannot show what a prefix gains once it stays cached."""
    sketches = [arm.sketches.get(f"call_{goal}_ms", {}) for arm in (run.on, run.control)]
    if "moved-lines" in attempt.levers or (saved := _saved(*sketches)) is None:
        return False
    at_most = (saved[0] + _SURE * saved[1]) * (changed_share(run) or 1)
    return at_most < _least_worth_keeping(best, errors=-_SURE)


def times_in(run: TrialRun) -> dict[str, Sketch]:
    arms = {"on": run.on, "control": run.control}
    return {
        f"{name}_{goal}": dict(arm.sketches.get(f"{goal}_ms", {}))
        for name, arm in arms.items()
        for goal in ("ttft", "total")
    }


def timed(run: TrialRun, attempt: Attempt, best: Attempt | None, goal: Goal) -> Verdict | None:
    """Compare the arms' live traffic since the timing began, and note the gain in `attempt`.

    Means are compared, since a cap or a router helps only some requests, which a median can miss.
    """
    since = {
        name: {at: n - attempt.untimed[name].get(at, 0) for at, n in sketch.items()}
        for name, sketch in times_in(run).items()
    }
    other = "total" if goal == "ttft" else "ttft"
    saved, beside = (
        _saved(since[f"on_{name}"], since[f"control_{name}"]) for name in (goal, other)
    )
    if saved is None:
        return None
    attempt.saved, (share, error) = saved, saved
    if beside and beside[0] + _SURE * beside[1] < -_SLOWER:
        return Verdict(
            False, f"it makes the {'whole answer' if goal == 'ttft' else 'start'} slower"
        )
    doubt = math.hypot(error, best.saved[1]) if best and best.saved else error
    ahead = share - _least_worth_keeping(best)
    is_last_look = sum(since[f"on_{goal}"].values()) >= _MOST_TIMED
    if share > _SURE * error and ahead > (0 if is_last_look else _SURE * doubt):
        return Verdict(True, "faster, and no worse")
    return Verdict(False, "it is no faster") if is_last_look or ahead < -_SURE * doubt else None


def _least_worth_keeping(best: Attempt | None, errors: float = 0) -> float:
    """The share of time that a candidate must save, to be noticeably faster than the best."""
    share, error = best.saved if best and best.saved else (0, 0)
    return 1 - (1 - share - errors * error) * (1 - _NOTICEABLE)


def _saved(on: Sketch, control: Sketch) -> tuple[float, float] | None:
    if min(sum(on.values()), sum(control.values())) < _FEWEST_TIMED:
        return None
    (mean, error), (usual, usual_error) = mean_and_error(on), mean_and_error(control)
    if not (mean and usual):
        return None
    return 1 - mean / usual, mean / usual * math.hypot(error / mean, usual_error / usual)
