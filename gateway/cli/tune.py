"""`gateway tune`: running, pausing and undoing the search for a team's fastest policy."""

import argparse
import asyncio
import contextlib
import importlib.util
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from gateway.cli.apply import judge_works, make_change, store_entry
from gateway.cli.common import (
    CommandError,
    as_command_errors,
    confirmed,
    policy_file,
    share_argument,
    where_nothing_was,
)
from gateway.cli.trials import dismiss_runs, read_runs, read_trials
from gateway.lab.tune import rules
from gateway.lab.tune.planning import add_kinds
from gateway.lab.tune.search import JudgeFailedError, Search
from gateway.policy.compiled import Model, Policy
from gateway.policy.editor import EditError
from gateway.policy.file import PolicyFile
from gateway.policy.levers import EQUAL, Compare, JudgeSpec
from gateway.policy.problems import PolicyError, suggestion
from gateway.policy.team_rule import diff_for_team
from gateway.records.record import Record
from gateway.reports.causes.cause import commonest
from gateway.reports.changes import change_for, small_model
from gateway.reports.formatting import printable
from gateway.reports.sample import has_first_token, percentile
from gateway.reports.schema import Advice, TunedChange
from gateway.reports.summary import build_report
from gateway.reports.terminal import plain_console, print_tuning
from gateway.reports.tuning import TUNING, Tuning, stored_tuning, tuning_report
from gateway.runtime.files import locked
from gateway.settings import Settings
from gateway.store.base import Entry, StoreError
from gateway.store.choice import history_of
from gateway.trials.design import digest
from gateway.trials.state import TrialRun

STEP_S = 0.5

_PERIOD_S = 7 * 86400
_SAMPLE = 2000
_FEWEST_REQUESTS = 40
_PROGRESS_EVERY_S = 30
_MOST_FAILED_WRITES = 10
_KEPT_S = 10 * 366 * 86400  # for as long as its rules may stay in the policy
_DEFAULTS: dict[str, Any] = {"goal": "total", "max_loss": 0.05, "budget": 50_000_000, "small": None}
_COSTS_MORE = ("speed", "hedge")
_SEARCHED = ("prefix", "effort", "cap", "trim", "route")


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("team", metavar="TEAM")
    add("--policy", type=Path, metavar="FILE")
    add("--judge", metavar="MODEL_OR_URL", help="or `equal`; default: the model that answers")
    add("--small", metavar="MODEL", help="route to it, and store pairs' text to train a router")
    add("--max-loss", type=_loss_argument, metavar="5%", help="of the team's answers, in all")
    add("--goal", choices=["ttft", "total"], help="the time to shorten; default: total")
    add("--budget", type=_tokens_argument, metavar="50M", help="tokens for pairs and the judge")
    add("--undo", action="store_true", help="remove the search's rules, and forget it")
    add("--yes", "-y", action="store_true", help="do not ask")


class _Store:
    """The search's way to the gateway's store, and to the console."""

    def __init__(self, settings: Settings) -> None:
        self.data_dir = settings.data_dir
        self._settings = settings

    def runs(self) -> list[TrialRun]:
        return read_runs(self._settings)

    def dismiss(self, runs: list[TrialRun]) -> None:
        asyncio.run(dismiss_runs(runs, self._settings))

    def save(self, tuning: Tuning) -> None:
        body, until = msgspec.json.encode(tuning), time.time() + _KEPT_S
        store_entry(Entry(TUNING, tuning.team, body, until, tuning.team), self._settings)

    def say(self, line: str) -> None:
        print(time.strftime("%H:%M:%S"), printable(line), flush=True)


def run_tune(arguments: argparse.Namespace, settings: Settings) -> int:
    file, team, store = policy_file(settings), arguments.team, _Store(settings)
    if team not in (teams := file.policy.team_names):
        raise CommandError(printable(f"there is no team '{team}'{suggestion(team, teams)}"))
    with _only_search(settings, team):
        with history_of(settings).snapshot() as snapshot:
            earlier = stored_tuning(snapshot, team)
        if arguments.undo:
            return _undo(file, earlier, store, arguments)
        _check_models(file.policy, arguments)
        tuning: Tuning | None
        if earlier and (earlier.written or not earlier.is_done):
            tuning = _resume(earlier, file, arguments)
        elif not (tuning := _begin(earlier.round + 1 if earlier else 1, arguments, settings)):
            return 1
        code = _run(Search(tuning, arguments.judge, store), store, settings)
        _show_result(policy_file(settings), tuning, settings)
    return code


# Beginning


def _begin(number: int, arguments: argparse.Namespace, settings: Settings) -> Tuning | None:
    team, records = arguments.team, _wait_for_traffic(settings, arguments.team)
    file = policy_file(settings)
    given = {key: getattr(arguments, key) or usual for key, usual in _DEFAULTS.items()}
    judge = arguments.judge
    tuning = Tuning(team, **given, judge=judge and digest(judge), round=number)
    small = _small_model(file, tuning, records, settings)
    # A first look, since the changes that need no trial may give the team a rule of its own.
    planned = msgspec.structs.replace(tuning, kinds=[], others=[])
    add_kinds(planned, file.policy, records, small)
    reports = build_report(history_of(settings), _PERIOD_S, team).teams
    advised = [advice for shown in reports for advice in shown.advice if advice.can_be_applied]
    _show_plan(planned, len(records), list(filter(_is_free, advised)))
    for name in dict.fromkeys(judge or kind.judge for kind in planned.kinds if kind.waiting):
        if "://" in name:  # it may know only this team's answers, so it gets no planted pairs here
            print("The judge's address is written into the policy.", end="\n\n")
        else:
            judge_works(name, file.policy, team, settings)
    has_work = not planned.is_done or any(map(_is_free, advised))
    if has_work and not confirmed(f"Let it edit {file.path}?", arguments):
        return None
    for advice in advised:
        if _is_free(advice):
            with contextlib.suppress(EditError), history_of(settings).snapshot() as snapshot:
                change = change_for(file, reports[0], advice, snapshot)
                make_change(file, team, advice, change, settings)
                why = f"it changes no answer; `gateway apply {advice.id} --undo` takes it back"
                tuning.others.append(TunedChange("all", advice.title, "permanent", why))
            file = policy_file(settings)
        elif advice.lever not in _SEARCHED or _costs_more(advice):
            why = "it costs more" if _costs_more(advice) else "it is yours to decide"
            why += f"; `gateway apply {advice.id}` makes it"
            tuning.others.append(TunedChange("all", advice.title, "advised", why))
    add_kinds(tuning, file.policy, records, small)
    if tuning.small and not importlib.util.find_spec("sklearn"):
        print("No router can be learned without the `train` extra: pip install '.[train]'")
        for candidate in (candidate for kind in tuning.kinds for candidate in kind.waiting):
            candidate.learns = False
    return tuning


def _resume(tuning: Tuning, file: PolicyFile, arguments: argparse.Namespace) -> Tuning:
    """Fills in `arguments.judge`. Only its digest is stored, since a URL may hold a secret."""
    for key in ("goal", "max_loss", "small"):
        if getattr(arguments, key) not in (None, getattr(tuning, key)):
            flag = f"--{key.replace('_', '-')}"
            raise CommandError(f"the search began with another {flag}; end it first with --undo")
    tuning.budget = arguments.budget or tuning.budget
    known = (name for name in (EQUAL, *file.policy.models) if digest(name) == tuning.judge)
    arguments.judge = arguments.judge or next(known, None)
    if tuning.judge and not arguments.judge:
        raise CommandError("give --judge again, since a judge's address is not stored")
    tuning.judge = arguments.judge and digest(arguments.judge)
    print("This goes on with the team's earlier search.")
    return tuning


def _check_models(policy: Policy, arguments: argparse.Namespace) -> None:
    judge = None if arguments.judge == EQUAL else arguments.judge
    if judge and "://" in judge:
        try:
            judge = JudgeSpec.model_validate({"url": judge}).model
        except ValidationError as error:
            said = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise CommandError(f"--judge: {said}") from None
    for flag, name in (("--judge", judge), ("--small", arguments.small)):
        if name is not None and name not in policy.models:
            hint = suggestion(name, policy.models)
            raise CommandError(printable(f"{flag}: the policy lists no model '{name[:80]}'{hint}"))
    if arguments.small and policy.refusal_of(arguments.team, policy.models[arguments.small]):
        raise CommandError("--small: the team may not use that model")


def _wait_for_traffic(settings: Settings, team: str) -> list[Record]:
    history, said = history_of(settings), None
    while True:
        with history.snapshot() as snapshot:
            sample = snapshot.sample(time.time() - _PERIOD_S, math.inf, team, _SAMPLE)
        records = list(filter(has_first_token, sample))
        if len(records) >= _FEWEST_REQUESTS:
            return records
        if said is None:
            said = f"Waiting for {_FEWEST_REQUESTS} answered requests; there are {len(records)}."
            print(said, "" if records else printable(where_nothing_was(history, team)), flush=True)
        time.sleep(STEP_S)


def _small_model(
    file: PolicyFile, tuning: Tuning, records: list[Record], settings: Settings
) -> Model | None:
    models = file.policy.models
    if tuning.small:
        return models[tuning.small]
    used = models.get(commonest(record.model for record in records) or "")
    speed = percentile([record.decode_tps or 0 for record in records], 50)
    with contextlib.suppress(EditError), history_of(settings).snapshot() as snapshot:
        small = models[small_model(file, [used] if used else [], speed, snapshot)]
        if not (small.is_glob or file.policy.refusal_of(tuning.team, small)):
            return small
    return None


def _is_free(advice: Advice) -> bool:
    """Whether it changes no answer, and costs no more."""
    return bool(advice.backend_keys) or advice.levers == {"prefix": True}


def _costs_more(advice: Advice) -> bool:
    return advice.lever in _COSTS_MORE or advice.levers == {"prefix": {"cache_for": "1h"}}


def _show_plan(tuning: Tuning, sampled: int, free: list[Advice]) -> None:
    lines = [f"From {sampled:,} requests of team {tuning.team}:"]
    for advice in free:
        whose = f", for every team on backend {advice.backend}" if advice.backend else ""
        lines.append(f"  At once, since it changes no answer{whose}: {advice.title}")
    for kind in tuning.kinds:
        tried = ", ".join(f"{each.text} ({each.gain:.0%})" for each in kind.waiting)
        lines.append(f"  {kind.title} ({kind.share:.0%} of requests): {tried or 'nothing to gain'}")
    if not tuning.is_done:
        lines.append(
            f"Gains in brackets are predicted. The search may lose {tuning.max_loss * 100:g}% of"
            f" answers, and may use {tuning.budget:,} tokens, which the team pays for. Watching"
            f" what it keeps then takes up to {Compare().tokens_per_hour:,} tokens an hour for"
            " each kind."
        )
    if any(each.learns for kind in tuning.kinds for each in kind.waiting):
        lines.append("To train a router, it stores the text of some requests for a few days.")
    print(*map(printable, lines), sep="\n", end="\n\n", flush=True)


# Running


def _run(search: Search, store: _Store, settings: Settings) -> int:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        _step_until_done(search, store, settings)
    except (KeyboardInterrupt, JudgeFailedError) as cause:
        search.pause(policy_file(settings))
        store.say(f"Paused. The search's rules hold only what is proved. {cause}".strip())
        return 130 if isinstance(cause, KeyboardInterrupt) else 1
    return 0


def _step_until_done(search: Search, store: _Store, settings: Settings) -> None:
    """An invalid policy or an unreachable store is waited for, since either may soon be mended."""
    trouble, failed_writes, shown_at = None, 0, time.monotonic()
    file = None
    while True:
        try:
            with as_command_errors():
                file = file if file and file.is_current() else policy_file(settings)
                if search.step(file):
                    return
            trouble, failed_writes = None, 0
        except (PolicyError, StoreError) as error:
            if str(error) != trouble:
                store.say(f"Waiting, until this is mended: {(trouble := str(error))}")
        except EditError:  # usually, the file was saved by someone else at that moment
            if (failed_writes := failed_writes + 1) == _MOST_FAILED_WRITES:
                raise
        if time.monotonic() > shown_at + _PROGRESS_EVERY_S:
            shown_at = time.monotonic()
            for line in _progress(search.tuning):
                store.say(line)
        time.sleep(STEP_S)


def _progress(tuning: Tuning) -> Iterator[str]:
    for kind in tuning.kinds:
        if attempt := kind.open:
            figures = f"{attempt.pairs:,} pairs and {attempt.tokens:,} tokens so far"
            figures = figures if attempt.run else "no gateway has begun its trial yet"
            yield f"{kind.title}: {attempt.candidate.text}: {attempt.why}; {figures}"


@contextlib.contextmanager
def _only_search(settings: Settings, team: str) -> Iterator[None]:
    path = settings.data_dir / f"tune-{digest(team)}.lock"
    with contextlib.ExitStack() as stack:
        with as_command_errors():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.touch()
            try:
                stack.enter_context(locked(path))
            except BlockingIOError:
                raise CommandError("`gateway tune` is running for this team already") from None
        yield


# Ending


def _show_result(file: PolicyFile, tuning: Tuning, settings: Settings) -> None:
    diff = diff_for_team(rules.untuned(file, tuning), file.text, tuning.team, file.path.name)
    lines = diff.splitlines() if tuning.written else ["The search has no rule in the policy."]
    print("", *map(printable, lines), sep="\n", end="\n\n")
    if tuning.is_done:
        _delete_unused_routers(file, file.text.text, tuning)
    time.sleep(2 if tuning.written else 0)  # for the gateway to take up its last edit
    print_tuning(tuning_report(tuning, read_trials(settings, tuning.team)), plain_console())
    if tuning.written:
        print("What it has kept stays watched. `--undo` removes the rules above.")


def _undo(
    file: PolicyFile, tuning: Tuning | None, store: _Store, arguments: argparse.Namespace
) -> int:
    if tuning is None or not tuning.kinds:
        raise CommandError("the team has no search to take back. Is --data-dir as the server's?")
    text = rules.untuned(file, tuning)
    diff = diff_for_team(file.text, text, tuning.team, file.path.name)
    print(*map(printable, diff.splitlines()), sep="\n", end="\n\n")
    if not confirmed(f"Write this to {file.path}?", arguments):
        return 1
    file.save(text)
    _delete_unused_routers(file, text.text, tuning)
    store.save(msgspec.structs.replace(tuning, kinds=[], others=[], written={}, edits=[]))
    print(f"Wrote {file.path}. The next `gateway tune` begins a new search.")
    return 0


def _delete_unused_routers(file: PolicyFile, text: str, tuning: Tuning) -> None:
    for kind in tuning.kinds:
        for candidate in (*kind.waiting, *(attempt.candidate for attempt in kind.attempts)):
            if (name := candidate.keys.get("route", {}).get("router")) and name not in text:
                (file.path.parent / name).unlink(missing_ok=True)


# Arguments


def _loss_argument(text: str) -> float:
    if not 0.001 <= (share := share_argument(text)) < 1:
        raise argparse.ArgumentTypeError("should be from 0.1% to below 100%")
    return share


def _tokens_argument(text: str) -> int:
    plain = text.strip().lower().replace(",", "").replace("_", "")
    factor = {"k": 10**3, "m": 10**6}.get(plain[-1:], 1)
    with contextlib.suppress(ValueError, OverflowError):
        if 1 <= (tokens := round(float(plain[: -1 if factor > 1 else None]) * factor)) <= 10**9:
            return tokens
    raise argparse.ArgumentTypeError("should be a number of tokens, such as 500k or 20M")
