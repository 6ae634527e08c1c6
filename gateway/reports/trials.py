"""A trial's tables and sentences as plain text, which the terminal and the web pages share."""

from gateway.reports.content import Table
from gateway.reports.formatting import UNKNOWN, duration, number, percent
from gateway.reports.schema import ChangeState
from gateway.trials.evidence import (
    BLOCKED_SHARE,
    BUSY,
    JUDGE_AWAY,
    JUDGE_SLOW,
    NO_LEVER_ACTED,
    NOT_REPEATABLE,
    OTHER_ARM_FAILED,
    OUT_OF_TOKENS,
    REPEAT,
    SECOND_BEST,
    STORE_AWAY,
)
from gateway.trials.summary import SIGNAL_NAMES, TrialSummary

NO_TRIALS = "There are no trials. Add `trial` to a rule to try its levers on live traffic."

_ARMS = ("on", "control")
_SKIPPED = {
    NO_LEVER_ACTED: "no lever acted",
    NOT_REPEATABLE: "may not be sent twice",
    SECOND_BEST: "answered after a failure",
    BUSY: "no slot to spare",
    OUT_OF_TOKENS: "out of tokens",
    OTHER_ARM_FAILED: "the other arm failed",
    JUDGE_AWAY: "the judge was away",
    JUDGE_SLOW: "the judge was behind",
    REPEAT: "repeated a conversation",
    STORE_AWAY: "the store was away",
}


def title(trial: TrialSummary) -> str:
    return f"Trial of {', '.join(trial.levers)} in rule {trial.rule}"


def points(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share * 100:+.1f}"


def interval(trial: TrialSummary) -> str:
    return f"{points(trial.quality.low)} to {points(trial.quality.high)}"


def outcomes(trial: TrialSummary) -> str:
    quality = trial.quality
    unjudged = f", {quality.unjudged:,} not judged" if quality.unjudged else ""
    return f"{quality.wins:,} better, {quality.ties:,} the same, {quality.losses:,} worse{unjudged}"


def speed(trial: TrialSummary) -> str:
    if trial.speed is None:
        return "Too few requests have been changed to say whether the levers are faster."
    source = " in the pairs' model calls" if trial.speed.source == "pairs" else ""
    ttft, total = trial.speed.ttft_interval, trial.speed.total_interval
    return (
        f"The levers are {'faster' if trial.faster else 'not surely faster'}{source}: on requests"
        f" that they act on, the median first token takes {trial.speed.ttft:.0%} ({ttft[0]:.0%} to"
        f" {ttft[1]:.0%}) of the control's time, and the whole answer {trial.speed.total:.0%}"
        f" ({total[0]:.0%} to {total[1]:.0%})."
    )


def state(trial: TrialSummary) -> ChangeState:
    if trial.blocked_by:
        return "blocked"
    return "on trial" if trial.state == "running" else trial.state


def since(trial: TrialSummary) -> float | None:
    """When it came into its state."""
    return trial.blocked_at if trial.blocked_by else trial.decided_at or trial.started_at


def next_step(trial: TrialSummary) -> str:
    if trial.blocked_by:
        held = f"the levers reach at most {BLOCKED_SHARE:.0%} of conversations"
        return f"Until judged pairs come in, {held}. {trial.blocked_by.remedy}"
    finish = f"`gateway trials --finish {trial.rule}`"
    if trial.state == "stopped":
        return f"No request gets the levers any more. {finish} removes them from the policy."
    if trial.state == "passed":
        reach = f"{percent(trial.share)} of conversations get the levers, and are still watched"
        return f"{reach}. {finish} gives them to all, and ends the trial."
    return "There is nothing to do but wait."


def facts(trial: TrialSummary) -> list[tuple[str, str]]:
    judge = trial.judge
    checked = f": {judge.standing}, {judge.caught} of {judge.planted} planted pairs right"
    skipped = ", ".join(f"{n:,} {_SKIPPED.get(cause, cause)}" for cause, n in trial.skipped.items())
    said = {
        "Share with the levers": percent(trial.share),
        "Pairs": f"{trial.pairs:,}: {outcomes(trial)}",
        "Better less worse, of 100": f"{points(trial.quality.gain)} ({interval(trial)})",
        "Loss allowed, of 100": points(-trial.max_loss),
        "Judge": judge.name + (checked if judge.planted else ""),
        "Sampled with no pair": skipped,
    }
    return [(name, text) for name, text in said.items() if text]


def arms(trial: TrialSummary) -> Table:
    rows = [
        ["requests", *(f"{trial.requests[arm]:,}" for arm in _ARMS)],
        ["conversations", *(f"{trial.conversations[arm]:,}" for arm in _ARMS)],
    ]
    for name, times in (("first token", trial.ttft_ms), ("total", trial.total_ms)):
        for rank in ("p50", "p95"):
            rows.append([f"{name}, {rank}", *(duration(times[arm][rank]) for arm in _ARMS)])
    for name, tokens in (("input", trial.input_tokens), ("output", trial.output_tokens)):
        sizes = (tokens[arm]["p50"] for arm in _ARMS)
        rows.append([f"{name} tokens, p50", *(number(n and round(n)) for n in sizes)])
    for name, shares in trial.signals.items():
        rows.append([SIGNAL_NAMES[name], *(percent(shares[arm]) for arm in _ARMS)])
    rated = [trial.feedback[arm] for arm in _ARMS]
    if any(given["count"] for given in rated):
        scores = (f"{g['score']:.2f} of {g['count']:,}" if g["count"] else UNKNOWN for g in rated)
        rows.append(["mean feedback", *scores])
    return Table("Arms", ["", "levers on", "control"], rows)
