"""`gateway trials`: showing trials, and finishing or restarting one."""

import argparse
import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gateway.cli.common import CommandError, confirmed, policy_file
from gateway.policy.catalog import Lever
from gateway.policy.compiled import Policy, Rule
from gateway.policy.file import PolicyFile
from gateway.policy.guards import levers_on_trial, sections_of
from gateway.policy.levers import Control, Levers
from gateway.policy.match import matches_any
from gateway.policy.problems import suggestion
from gateway.policy.team_rule import REMOVE, diff_for_team, set_for_team
from gateway.reports.formatting import printable
from gateway.reports.states import Commands
from gateway.reports.terminal import plain_console, print_trial
from gateway.reports.trials import NO_TRIALS
from gateway.settings import Settings
from gateway.store.choice import history_of, open_store
from gateway.store.rows import RowStore, SqliteRows
from gateway.trials.design import TrialDesigns, rows_of
from gateway.trials.ledger import LOCAL_STOPS, change_row, stored_runs
from gateway.trials.state import TrialRow, TrialRun
from gateway.trials.stops import ActiveStop, StopRegistry, without_stopped
from gateway.trials.summary import TrialSummary, summary_of


class _TrialStatus(NamedTuple):
    """Where one team's trial in a rule stands."""

    team: str
    active_stops: list[ActiveStop]
    run: TrialRun | None  # its own, if the rule has a trial that has begun

    @property
    def state(self) -> str:
        return "stopped" if self.active_stops else self.run.state if self.run else "running"

    def has_verdict_on(self, lever: Lever) -> bool:
        return self.state == "passed" or any(lever in stop.levers for stop in self.active_stops)


def add_trials_arguments(parser: argparse.ArgumentParser) -> None:
    add, action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--team")
    add("--format", choices=["table", "json"], default="table")
    action("--finish", metavar="RULE", help="keep its passed levers, or remove its stopped ones")
    action("--restart", metavar="RULE", help="begin its trial again, even after a stop")
    add("--policy", type=Path, metavar="FILE", help="for --finish and --restart")
    add("--yes", "-y", action="store_true", help="do not ask")


def run_trials(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.finish is not None:
        return _finish(arguments, settings)
    if arguments.restart is not None:
        return _restart(arguments, settings)
    trials, commands = (
        read_trials(settings, arguments.team),
        Commands(settings.policy, history_of(settings)),
    )
    for trial in trials:
        trial.command = commands.for_trial(trial)
    if arguments.format == "json":
        print(json.dumps({"trials": msgspec.to_builtins(trials)}, indent=2))
        return 0
    console = plain_console()
    for trial in trials:
        print_trial(trial, console)
    if not trials:
        console.print(NO_TRIALS)
    return 0


def read_trials(settings: Settings, team: str | None) -> list[TrialSummary]:
    """From the store, so no gateway need be running."""
    runs, stops = read_runs(settings), StopRegistry()
    stops.learn(runs)
    live = (r for r in runs if not (r.id in stops.runs or r.is_retired or r.is_dismissed))
    stopped = (run for name in stops.teams for run in stops.displayed_runs(name))
    trials = (summary_of(run) for run in (*stopped, *live) if team in (None, run.terms.team))
    return sorted(trials, key=lambda trial: (trial.team, trial.rule))


def read_runs(settings: Settings) -> list[TrialRun]:
    async def read() -> list[TrialRun]:
        async with _stores(settings) as stores:
            return [run for store in stores for run in await stored_runs(store)]

    return asyncio.run(read())


# --finish


def _finish(arguments: argparse.Namespace, settings: Settings) -> int:
    file, runs, stops = policy_file(settings), read_runs(settings), StopRegistry()
    rule = _rule_named(arguments.finish, file.policy)
    statuses = _statuses(rule, file.policy, arguments.team, runs, stops)
    status = statuses[0]
    if len({each.state for each in statuses}) > 1:
        listed = ", ".join(f"{each.state} for {each.team}" for each in statuses[:10])
        raise CommandError(printable(f"the trial has {listed}; choose one with --team"))
    if status.state == "running":
        raise CommandError("the trial has no verdict yet; `gateway trials` says what it needs")

    is_for_all = len(statuses) == len(_teams_of(rule, file.policy))
    if not is_for_all and len(statuses) > 1:
        raise CommandError("only some of the rule's teams have a verdict; choose one with --team")
    changes = _edits_to_finish(rule, status, file)
    text, name = set_for_team(file, rule, None if is_for_all else status.team, changes)
    edited = file.compile(text)
    _refuse_ending_others(rule, file.policy, edited, runs)
    # A lever that has passed alone must not be kept off by a stop that it once shared with others.
    active_stops = [
        stop for each in statuses for stop in stops.apply(each.team, edited).get(name, ())
    ]
    outdated = [stop.run for stop in active_stops if status.state == "passed"]
    if others := sorted({r for run in outdated if run.stop for r in run.stop.rules} - {name}):
        raise CommandError(printable(f"finish the stopped trial in rule '{others[0]}' first"))

    if status.active_stops:
        print(printable(f"The trial was stopped, so this removes {_names(status.active_stops)}."))
    else:
        print("The trial has passed, so every request gets its levers, and they are not watched.")
    for blocker in {each.run.blocked_by for each in statuses if each.run and not each.active_stops}:
        if blocker:
            print(printable(f"It has had no evidence lately. {blocker.cause}"))
    diff = diff_for_team(file.text, text, status.team, file.path.name)
    print("", *map(printable, diff.splitlines()), sep="\n", end="\n\n")
    if not confirmed(f"Write this to {file.path}?", arguments):
        return 1
    file.save(text)
    asyncio.run(dismiss_runs(outdated, settings))
    print(f"Wrote {file.path}. A gateway that serves it follows within a second.")
    return 0


def _refuse_ending_others(rule: Rule, policy: Policy, edited: Policy, runs: list[TrialRun]) -> None:
    """Finishing a trial in `defaults` also ends it in the rules that inherit it."""
    if rule is not policy.rules[-1]:
        return
    now = {other.name: other.levers for other in edited.rules}
    for other in policy.rules[:-1]:
        tried, after = levers_on_trial(other.levers), now.get(other.name, other.levers)
        left = [x for x in tried if x.is_on(after) and x not in levers_on_trial(after)]
        statuses = _statuses(other, policy, None, runs, StopRegistry()) if left else []
        if unproven := [x.name for x in left if not all(s.has_verdict_on(x) for s in statuses)]:
            raise CommandError(
                printable(
                    f"rule '{other.name}' inherits this trial and has no verdict on"
                    f" {', '.join(unproven)}; wait for one, or give that rule a `trial` of its own"
                )
            )


def _edits_to_finish(rule: Rule, status: _TrialStatus, file: PolicyFile) -> dict[str, Any]:
    """The edits to the rule that end its trial, and write down what its stops have put in force."""
    default = file.policy.rules[-1]
    inherited = None if rule is default else default.written
    on_trial = levers_on_trial(rule.levers)
    # A trial of other levers than the stopped ones goes on.
    ends_trial = not status.active_stops or any(stop.ends_trial for stop in status.active_stops)
    changes: dict[str, Any] = {}
    if on_trial and ends_trial:
        changes["trial"] = False if inherited and inherited.trial else REMOVE
    stopped = [(stop.levers, stop.control) for stop in status.active_stops]
    if status.active_stops and ends_trial and rule.levers.trial:
        stopped.append((on_trial, rule.levers.trial.control))
    arm = rule.control if status.active_stops and ends_trial else rule.levers
    in_force = without_stopped(arm, status.active_stops, rule)
    for levers, control in stopped:
        for lever in levers:
            for key, value in _edits_without(lever, control, in_force, inherited):
                section, _, inner = key.partition(".")
                earlier = changes.get(section)
                if not inner:
                    changes[section] = value
                elif earlier is None or isinstance(earlier, dict):
                    changes[section] = (earlier or {}) | {inner: value}
    before, after = rule.levers.budget, in_force.budget
    if before and after and "faster_model" in after.steps and after.model != before.model:
        changes.setdefault("budget", {"model": after.model})
    return changes


def _edits_without(
    lever: Lever, control: Control, in_force: Levers, inherited: Levers | None
) -> list[tuple[str, Any]]:
    """The keys and values that leave a stopped lever as it is in `in_force`."""
    given = control.model_dump(exclude_unset=True)
    if lever.is_set_in(given):
        section = sections_of([lever])
        return [(key, _as_written(key, value)) for key, value in given.items() if key in section]
    must_override = inherited and lever.is_on(inherited) and not lever.is_on(in_force)
    return [(key, False if must_override else REMOVE) for key in lever.keys]


def _as_written(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_written(name, inner) for name, inner in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return False if value is None else f"{value:g}s" if key == "timeout" else value


# --restart


def _restart(arguments: argparse.Namespace, settings: Settings) -> int:
    policy, runs, stops = policy_file(settings).policy, read_runs(settings), StopRegistry()
    stops.learn(runs)
    for each in stops.teams:
        stops.apply(each, policy)
    name, team = arguments.restart, arguments.team
    # A stop outlives its rule, and can still be ended by that rule's name.
    ended = [
        run
        for run in stops.runs.values()
        if run.terms.rule == name and team in (None, run.terms.team) and not run.is_dismissed
        if run.stop and not run.stop.rules
    ]
    rule = next((rule for rule in policy.rules if rule.name == name), None)
    if not ended or (rule and rule.levers.trial):
        statuses = _statuses(_rule_named(name, policy), policy, team, runs, stops)
        ended = [stop.run for status in statuses for stop in status.active_stops]
        ended += [status.run for status in statuses if status.run]
    ended = list({run.id: stops.runs.get(run.id, run) for run in ended}.values())
    if not ended:
        print("The trial has not begun, so there is nothing to restart.")
        return 0
    for run in ended:
        levers, whose = ", ".join(run.terms.levers), run.terms.team
        print(printable(f"Team {whose}: this sets aside the {run.state} trial of {levers}."))
        for rule_name, has_trial in run.stop.rules.items() if run.stop else ():
            if not has_trial:
                print(
                    printable(
                        f"  Rule '{rule_name}' has no trial, so all its requests get {levers}."
                    )
                )
    if not confirmed("Begin again?", arguments):
        return 1
    asyncio.run(dismiss_runs(ended, settings))
    print("Restarted. A gateway on this store follows within a second.")
    return 0


# What both need


def _rule_named(name: str, policy: Policy) -> Rule:
    rules = {rule.name: rule for rule in policy.rules}
    if name not in rules:
        raise CommandError(printable(f"there is no rule '{name}'{suggestion(name, rules)}"))
    return rules[name]


def _teams_of(rule: Rule, policy: Policy) -> list[str]:
    return [team for team in policy.team_names if matches_any(team, rule.match.team)]


def _statuses(
    rule: Rule, policy: Policy, team: str | None, runs: list[TrialRun], stops: StopRegistry
) -> list[_TrialStatus]:
    """For one team, or for every team with a trial or a stop in the rule. Never empty."""
    teams = _teams_of(rule, policy)
    if team is not None and team not in teams:
        raise CommandError(printable(f"the rule is not for team '{team}'{suggestion(team, teams)}"))
    stops.learn(runs)
    designs, rows = TrialDesigns(policy), rows_of(runs, stops.runs)
    statuses = []
    for each in [team] if team else teams:
        design = next((design for design in designs.of_team(each) if design.rule is rule), None)
        active_stops = stops.apply(each, policy).get(rule.name, [])
        if design or active_stops:
            own_run = rows[design.id].run_for(design.models) if design else None
            statuses.append(_TrialStatus(each, active_stops, own_run))
    if not statuses:
        raise CommandError(printable(f"rule '{rule.name}' has no trial, and no stopped lever"))
    return statuses


def _names(active_stops: list[ActiveStop]) -> str:
    return ", ".join(lever.name for stop in active_stops for lever in stop.levers)


async def dismiss_runs(runs: list[TrialRun], settings: Settings) -> None:
    def dismiss(run: TrialRun, stored: TrialRow) -> None:
        found = stored.run_by_id(run.id)
        (found if found and found.state == run.state else stored.put(run)).is_dismissed = True

    async with _stores(settings) as (local, shared):
        for run in runs:
            for store in (shared, local) if run.state == "stopped" else (shared,):
                await change_row(store, run.trial_id, partial(dismiss, run))


@contextlib.asynccontextmanager
async def _stores(settings: Settings) -> AsyncIterator[tuple[RowStore, RowStore]]:
    """This machine's copy of the stops, and the store of trials."""
    async with contextlib.AsyncExitStack() as stack:
        _, redis = await stack.enter_async_context(open_store(settings))
        stack.push_async_callback((local := SqliteRows(settings.data_dir, LOCAL_STOPS)).aclose)
        if redis:
            from gateway.store.redis.store import RedisRows

            yield local, RedisRows(redis, "trials")
        else:
            stack.push_async_callback((shared := SqliteRows(settings.data_dir, "trials")).aclose)
            yield local, shared
