"""The one state of each change to a policy, from which reports, pages and commands all speak.

advised -> on trial <-> blocked         A change that cannot alter an answer has no trial,
             |-> passed -> permanent    and is permanent at once. `apply --undo` removes a
             '-> stopped -> removed     change in any state.
"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gateway.reports import trials as about_trials
from gateway.reports.schema import AppliedAdvice, ChangeState
from gateway.store.base import History
from gateway.store.sqlite.store import SqliteHistory

if TYPE_CHECKING:
    from gateway.trials.summary import TrialSummary


class Commands(NamedTuple):
    """Writes commands that run from any folder. The URL of a Redis is a secret, and is left out."""

    policy: Path | None
    history: History

    def line(self, *arguments: str) -> str | None:
        """None where there is no file to change, as in the demo."""
        if self.policy is None:
            return None
        where = ["--policy", str(self.policy.absolute())]
        if isinstance(self.history, SqliteHistory):
            where += ["--data-dir", str(self.history.path.parent.absolute())]
        return shlex.join(["gateway", *arguments, *where])

    def for_trial(self, trial: "TrialSummary") -> str | None:
        if about_trials.state(trial) not in ("passed", "stopped"):
            return None
        return self.line("trials", "--finish", trial.rule, "--team", trial.team)


class InPolicy(NamedTuple):
    """What the policy's file has of a change."""

    has_levers: bool
    has_trial: bool
    edited_at: float


def set_state(
    change: AppliedAdvice, found: InPolicy | None, trial: "TrialSummary | None", commands: Commands
) -> None:
    """`found` is None where there is no file to look at."""
    undo = commands.line("apply", change.id, "--undo")
    state: ChangeState
    since: float | None
    if change.undone_at or (found and not found.has_levers):
        state, since, command = "removed", change.undone_at or (found and found.edited_at), None
        how = "It was taken back." if change.undone_at else "The policy no longer has it."
        said = f"{how} No request gets it, and there is nothing to do."
    elif trial and (trial.state == "stopped" or not found or found.has_trial):
        state, since = about_trials.state(trial), about_trials.since(trial)
        said, command = f"{trial.reason} {about_trials.next_step(trial)}", trial.command or undo
    elif found.has_trial if found else change.is_trial:
        state, since, command = "on trial", change.at, undo
        said = "Its trial begins with the next request. This command takes it back."
    else:
        state, command = "permanent", undo
        since = found.edited_at if found and change.is_trial else change.at
        said = "Every request of the rule gets it, and no trial watches it."
        said = "It is in force for the backend." if change.backend else said
        said += " This command takes it back." * bool(undo)
    change.state, change.state_since, change.state_text, change.command = (
        state,
        since,
        said,
        command,
    )
    if state in ("removed", "stopped"):
        change.measured_ms, change.text = None, "It is not in force, so it gains nothing now."
