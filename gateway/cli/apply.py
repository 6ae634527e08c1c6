"""`gateway apply`: making the change that a piece of advice asks for, and undoing it."""

import argparse
import asyncio
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from gateway.cli.common import (
    CommandError,
    confirmed,
    policy_file,
    share_argument,
    where_nothing_was,
)
from gateway.cli.trials import read_runs, read_trials
from gateway.policy.compiled import Policy
from gateway.policy.file import PolicyFile
from gateway.policy.guards import levers_on_trial
from gateway.policy.levers import EQUAL
from gateway.policy.problems import suggestion
from gateway.policy.team_rule import diff_for_team
from gateway.policy.undo import Undo, undo_of, undone
from gateway.reports.advice import entry_with, entry_with_undone
from gateway.reports.changes import AlreadyMadeError, ProposedChange, change_for
from gateway.reports.formatting import printable
from gateway.reports.reading import Period, PeriodError, parse_period
from gateway.reports.schema import Advice, AppliedAdvice, Forecast, Percentiles, TeamReport
from gateway.reports.states import Commands
from gateway.reports.summary import build_report
from gateway.settings import Settings
from gateway.store.base import Entry, EntryKind, History
from gateway.store.choice import history_of, open_store
from gateway.trials.evidence import BLOCKED_SHARE
from gateway.trials.stops import StopRegistry

_PERIODS_S = (3600, 86400, 7 * 86400, 30 * 86400)
_UNDO = EntryKind("undo1")  # by the id of the advice
_UNDO_KEPT_S = 366 * 86400
_NO_TIMES = Percentiles(None, None, None)


def add_apply_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("advice", metavar="ADVICE_ID", help="from the report or the dashboard")
    add("--policy", type=Path, metavar="FILE")
    add("--yes", "-y", action="store_true", help="do not ask")
    add("--share", type=share_argument, metavar="10%", help="where a trial begins")
    add("--judge", metavar="MODEL_OR_URL", help="or `equal`; default: the model that answers")
    add("--capture", action="store_true", help="keep the text of the pairs that a trial loses")
    add("--since", metavar="1h", help="the period that gave the advice")
    add("--until", metavar="now")
    add("--undo", action="store_true", help="take the change back")
    parser.set_defaults(usage_error=parser.error)


def run_apply(arguments: argparse.Namespace, settings: Settings) -> int:
    file, history = policy_file(settings), history_of(settings)
    if arguments.undo:
        return _undo(file, history, arguments, settings)
    team, advice = _find(history, arguments.advice, _periods(arguments))
    try:
        with history.snapshot() as snapshot:
            propose = partial(
                change_for, file, team, advice, snapshot, arguments.share, arguments.judge
            )
            change = propose(captures=arguments.capture)
            if _may_capture(change, file) and _asks_for_capture(arguments):
                change = propose(captures=True)
    except AlreadyMadeError as error:
        print(error)
        return 0
    if change.ended_trial:
        _require_passed_trial(settings, team.team, change.ended_trial)
    edited = file.compile(change.text)
    _refuse_stopped_levers(settings, edited, team.team, change.rule)
    whose = f"every team on backend {advice.backend}" if advice.backend else f"team {team.team}"
    print(printable(f"{advice.title}, for {whose}. {advice.gain.text}"), end="\n\n")
    print(*map(printable, change.diff.splitlines()), sep="\n", end="\n\n")
    can_judge = not change.is_trial or judge_works(change.judge, edited, team.team, settings)
    if not confirmed(f"Write this to {file.path}?", arguments):
        return 1
    make_change(file, team.team, advice, change, settings)
    print(f"Wrote {file.path}. A gateway that serves it follows within a second.")
    if change.is_trial:
        rises = "rises as judged pairs come in" if can_judge else "rises once a judge works"
        print(f"{change.share:.0%} of conversations get the change. That {rises}.")
        if change.is_undone_by_control:
            print(
                "This server caches one prompt for each slot, and the other conversations push the"
                " stable one out. So most of the gain comes only once the trial has passed."
            )
        if _may_capture(change, file):
            print("The rule has no `capture`, so the pairs that it loses are not kept to be read.")
        print("`gateway trials` shows how it is going.")
    if advice.forecast:
        print("The report will show the measured gain beside the predicted one.")
    undoing = Commands(file.path, history).line("apply", advice.id, "--undo")
    print(printable(f"To take it back: {undoing}"))
    return 0


def make_change(
    file: PolicyFile, team: str, advice: Advice, change: ProposedChange, settings: Settings
) -> None:
    """Save the change, and store what the report and `--undo` need to know of it."""
    at = time.time()
    undo = msgspec.json.encode(undo_of(file, change.text, change.rule, advice.backend))
    store_entry(Entry(_UNDO, advice.id, undo, at + _UNDO_KEPT_S, team), settings)
    file.save(change.text)
    forecast = advice.forecast or Forecast("total", _NO_TIMES, _NO_TIMES)
    rule = next((r for r in file.compile(change.text).rules if r.name == change.rule), None)
    applied = AppliedAdvice(
        id=advice.id,
        title=advice.title,
        at=at,
        rule=change.rule,
        is_trial=change.is_trial,
        measure=forecast.measure,
        before_ms=forecast.before_ms,
        predicted_ms=forecast.predicted_ms,
        backend=advice.backend,
        length=forecast.length,
        levers=advice.levers,
        backend_keys=advice.backend_keys,
        tried=[x.name for x in levers_on_trial(rule.levers)] if rule and change.is_trial else [],
    )
    with history_of(settings).snapshot() as snapshot:
        entry = entry_with(applied, file.policy.hash, team, snapshot, settings.retention)
    store_entry(entry, settings)


def _undo(
    file: PolicyFile, history: History, arguments: argparse.Namespace, settings: Settings
) -> int:
    advice_id, team = arguments.advice, arguments.advice.partition("-")[2]
    with history.snapshot() as snapshot:
        if not (stored := snapshot.entry(_UNDO, advice_id)):
            said = f"{history} knows of no change {advice_id!r} that could be taken back"
            raise CommandError(printable(f"{said}. Is --data-dir as the server has it?"))
        entry = entry_with_undone(advice_id, team, snapshot, settings.retention)
    undo = msgspec.json.decode(stored, type=Undo)
    text = undone(file, undo)
    if undo.backend:  # whose lines hold its address and its key
        keys = ", ".join(value.path[0] for value in undo.values)
        print(printable(f"This sets {keys} of backend {undo.backend} back."), end="\n\n")
    else:
        diff = diff_for_team(file.text, text, team, file.path.name)
        print(*map(printable, diff.splitlines()), sep="\n", end="\n\n")
    if not confirmed(f"Write this to {file.path}?", arguments):
        return 1
    file.save(text)
    store_entry(entry, settings)
    store_entry(Entry(_UNDO, advice_id, b"", time.time(), team), settings)
    print(f"Wrote {file.path}. The change is removed.")
    return 0


def _may_capture(change: ProposedChange, file: PolicyFile) -> bool:
    rules = file.compile(change.text).rules
    return change.is_trial and not any(r.levers.capture for r in rules if r.name == change.rule)


def _asks_for_capture(arguments: argparse.Namespace) -> bool:
    """Users' text is never stored unless a person says so."""
    if arguments.yes or not sys.stdin.isatty():
        return False
    question = "Keep the text of the pairs that the trial loses, for three days, to read them?"
    return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")


def _periods(arguments: argparse.Namespace) -> Sequence[Period | float]:
    try:
        is_given = arguments.since or arguments.until
        return [parse_period(arguments.since, arguments.until)] if is_given else _PERIODS_S
    except PeriodError as error:
        arguments.usage_error(f"argument --{error.parameter}: {error.problem}")
        raise


def _find(
    history: History, wanted: str, periods: Sequence[Period | float]
) -> tuple[TeamReport, Advice]:
    """The advice with this id, from the shortest period that gives it."""
    name = wanted.partition("-")[2] or None
    known: dict[str, tuple[TeamReport, Advice]] = {}
    teams: list[TeamReport] = []
    for period in periods:
        teams = build_report(history, period, name).teams
        known |= {advice.id: (team, advice) for team in teams for advice in team.advice}
        if wanted in known:
            return known[wanted]
    if known:
        raise CommandError(printable(f"there is no advice '{wanted}'{suggestion(wanted, known)}"))
    if teams:
        raise CommandError(
            f"{teams[0].requests:,} requests give no advice so far; `gateway report` lists it"
        )
    raise CommandError(f"there is no advice {wanted!r}. {where_nothing_was(history, name)}")


def _require_passed_trial(settings: Settings, team: str, rule: str) -> None:
    trials = [trial for trial in read_trials(settings, team) if trial.rule == rule]
    states, finish = {trial.state for trial in trials}, f"`gateway trials --finish {rule}`"
    if "stopped" in states:
        raise CommandError(printable(f"the rule's last trial was stopped; run {finish} first"))
    if states != {"passed"}:
        raise CommandError("the rule's present trial has to pass first; see `gateway trials`")
    if any(trial.blocked_by for trial in trials):
        said = f"the rule's present trial is blocked; mend that, or end it with {finish}"
        raise CommandError(printable(said))


def _refuse_stopped_levers(settings: Settings, edited: Policy, team: str, rule: str) -> None:
    stops = StopRegistry()
    stops.learn(read_runs(settings))
    if hold := next((h for h in stops.apply(team, edited).get(rule, ()) if h.ends_trial), None):
        names = ", ".join(lever.name for lever in hold.levers)
        raise CommandError(
            printable(
                f"a trial of {names} with these settings was stopped for this team, so the change"
                f" would stay off; `gateway trials --restart {hold.run.terms.rule}` ends that stop"
            )
        )


def judge_works(judge: str, policy: Policy, team: str, settings: Settings) -> bool:
    if judge == EQUAL:
        print("The judge is `equal`, so an answer that differs counts as worse.", end="\n\n")
        return True
    from gateway.lab.evaluation.judges import fault_of_judge  # it loads the request path

    name = f"'{judge}'" if judge in policy.models else "at that URL"
    print(printable(f"Testing the judge {name} on planted pairs ..."), flush=True)
    if (fault := asyncio.run(fault_of_judge(judge, policy, team, settings))) is None:
        print("It tells the bad answers from the good ones.", end="\n\n")
        return True
    print(printable(f"It failed. {fault.cause}"))
    print(
        f"With this judge the trial cannot pass answers that differ, and reaches at most"
        f" {BLOCKED_SHARE:.0%} of conversations. {fault.remedy} `--judge` sets it too.",
        end="\n\n",
    )
    return False


def store_entry(entry: Entry, settings: Settings) -> None:
    async def put() -> None:
        async with open_store(settings) as (store, _):
            await store.put_entries([entry])

    asyncio.run(put())
