"""What `gateway tune` stores of a team's search, and how reports show it.

The field names are a stored format. It holds no prompt, and no judge's address.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from gateway.records.sketch import Sketch
from gateway.reports import trials as about_trials
from gateway.reports.content import Table
from gateway.reports.formatting import UNKNOWN, percent
from gateway.reports.schema import TunedChange, TuningReport
from gateway.store.base import EntryKind, Snapshot

if TYPE_CHECKING:
    from gateway.trials.summary import TrialSummary

TUNING = EntryKind("tuning1")  # by team
EDITED = "you have edited"

Goal = Literal["ttft", "total"]
# On pairs alone, then for a tenth of users, then proved and timed on half of them.
Phase = Literal["pairs", "users", "timing", "kept", "dropped"]


class Candidate(Struct):
    """One setting of one lever."""

    lever: str  # its name in the catalog
    text: str
    keys: dict[str, Any]  # to set in a rule
    gain: float  # predicted, as a share of the kind's time
    changes: float = 1  # the share of the kind's requests that it is expected to change
    learns: bool = False  # its pairs are stored, to train a router


class Attempt(Struct):
    """The trial of a candidate together with all that its kind has kept, against no tuning."""

    candidate: Candidate
    levers: list[str]
    keys: dict[str, Any]
    risk: float  # its part of the chance of a wrong pass
    margin: float  # the trial's `max_loss`
    allowance: int  # tokens
    moved_at: float  # when it last made progress, or ended
    phase: Phase = "pairs"
    allowed: float = 0  # the loss over all of its kind's requests, from which the margin follows
    wants_tokens: bool = False  # it was dropped, but might pass with more
    why: str = ""
    run: str | None = None
    progress: int = 0
    trained_at: int = 0  # pairs
    # Both arms' times when the timing began, by arm and measure.
    untimed: dict[str, Sketch] = {}
    saved: tuple[float, float] | None = None  # the share of time, and its standard error
    pairs: int = 0
    loss: float | None = None
    loss_at_most: float | None = None
    tokens: int = 0
    earlier_tokens: int = 0  # of runs that an edit has ended

    @property
    def is_open(self) -> bool:
        return self.phase not in ("kept", "dropped")


class Kind(Struct):
    """Some of a team's requests, which get a rule of their own."""

    title: str
    rule: str
    source: str  # the rule that they fall under without it
    source_digest: str
    match: dict[str, str]
    judge: str  # unless the command names one
    share: float  # of the team's requests
    time_share: float  # of the team's waiting
    waiting: list[Candidate]  # the most promising first
    attempts: list[Attempt] = []
    is_operators: bool = False  # its rule was edited by hand, and is never touched again

    @property
    def open(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.is_open), None)

    @property
    def best(self) -> Attempt | None:
        return next((a for a in reversed(self.attempts) if a.phase == "kept"), None)

    @property
    def is_done(self) -> bool:
        return not (self.waiting or self.open)


class Tuning(Struct):
    team: str
    goal: Goal
    max_loss: float
    budget: int  # tokens
    small: str | None
    judge: str | None  # a digest of the one that the command named
    round: int  # of searches for this team
    kinds: list[Kind] = []
    others: list[TunedChange] = []  # what needed no trial, and what is only proposed
    trials_begun: int = 0
    is_paused: bool = False  # then the policy has no open attempt
    # For each rule that the search has written, the digests that it may have. There are two
    # while the file is being replaced, and likewise two sets of changed lines.
    written: dict[str, list[str]] = {}
    edits: list[Any] = []
    version: int = 1

    @property
    def spent(self) -> int:
        return sum(attempt.tokens for kind in self.kinds for attempt in kind.attempts)

    @property
    def is_done(self) -> bool:
        return all(kind.is_done for kind in self.kinds)


def stored_tuning(snapshot: Snapshot, team: str) -> Tuning | None:
    body = snapshot.entry(TUNING, team)
    try:
        return msgspec.json.decode(body, type=Tuning) if body else None
    except ValueError:  # the rest of a report does not depend on it
        return None


def tuning_report(tuning: Tuning, trials: Iterable["TrialSummary"]) -> TuningReport:
    """What is kept speaks through its trial, which may have been stopped or ended since."""
    by_rule = {trial.rule: trial for trial in trials if trial.team == tuning.team}
    changes, saved = list(tuning.others), 0.0
    for kind in tuning.kinds:
        trial = by_rule.get(kind.rule)
        changes += [_change(kind, attempt, trial, tuning) for attempt in kind.attempts]
        best = kind.best
        if (
            best
            and best.saved
            and (tuning.is_paused or not kind.open)
            and trial
            and trial.state == "passed"
        ):
            saved += kind.time_share * best.saved[0] * trial.share
    time = "time to the first token" if tuning.goal == "ttft" else "total time"
    if not tuning.is_done:
        left = sum(len(kind.waiting) + bool(kind.open) for kind in tuning.kinds)
        text = (
            f"The search has up to {left} settings left to try. If `gateway tune` is not running,"
            " run it again to go on."
        )
    elif saved:
        text = (
            f"The search has ended. The passed changes save about {saved:.0%} of the team's {time},"
            f" and surely lose under {tuning.max_loss * 100:g}% of its answers."
        )
    else:
        text = "The search has ended, and none of its trials is in force."
    return TuningReport(
        f"{text} It has used {tuning.spent:,} of {tuning.budget:,} tokens.", changes
    )


def _change(
    kind: Kind, attempt: Attempt, trial: "TrialSummary | None", tuning: Tuning
) -> TunedChange:
    change = TunedChange(
        requests=kind.title,
        change=attempt.candidate.text,
        state="removed" if attempt.phase == "dropped" else "on trial",
        why=attempt.why,
        time_saved=attempt.saved and round(attempt.saved[0], 3),
        loss=attempt.loss,
        loss_at_most=attempt.loss_at_most,
        pairs=attempt.pairs,
        tokens=attempt.tokens,
    )
    if kind.is_operators and attempt.why.startswith(EDITED) and trial:
        change.state = about_trials.state(trial)
    elif kind.is_operators and attempt.why.startswith(EDITED):
        change.state, change.why = "permanent", f"{attempt.why}, which decides what is left of it"
    elif attempt.is_open and tuning.is_paused:
        change.state, change.why = "removed", "until the search goes on"
    elif attempt.phase == "kept" and kind.open and not tuning.is_paused:
        change.why = "kept, and now tried together with the next"
    elif attempt.phase == "kept" and trial:
        change.state = about_trials.state(trial)
        change.why = attempt.why if change.state == "passed" else "see its trial"
    elif attempt.phase == "kept":
        change.state, change.why = "removed", "its trial is not in the policy any more"
    elif attempt.is_open and trial and trial.blocked_by:
        change.state = "blocked"
    return change


def tuning_table(report: TuningReport) -> Table:
    def lost(change: TunedChange) -> str:
        if change.loss is None:
            return UNKNOWN
        return f"{change.loss:.1%} (at most {change.loss_at_most:.1%})"

    head = ["requests", "change", "state", "why", "time saved", "answers lost", "pairs", "tokens"]
    rows = [
        [
            *(change.requests, change.change, change.state, change.why),
            *(percent(change.time_saved), lost(change), f"{change.pairs:,}", f"{change.tokens:,}"),
        ]
        for change in report.changes
    ]
    return Table("What was tried", head, rows, labels=4)
