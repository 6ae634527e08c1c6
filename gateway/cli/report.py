"""The commands that read the records: `report` and `whatif`."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich.padding import Padding
from rich.text import Text

from gateway.cli.common import CommandError, duration_argument, where_nothing_was
from gateway.cli.trials import read_trials
from gateway.policy.loader import load_policy
from gateway.reports import requests
from gateway.reports.content import Table
from gateway.reports.formats import FORMATS
from gateway.reports.formatting import duration, percent, printable
from gateway.reports.reading import PARAMETERS, PeriodError, parse_period
from gateway.reports.sample import SpeedFit
from gateway.reports.schema import RANKS
from gateway.reports.summary import ReportSources, whole_report
from gateway.reports.terminal import plain_console, print_report, print_table
from gateway.settings import Settings
from gateway.store.choice import history_of

if TYPE_CHECKING:
    from gateway.reports.whatif import Prediction


# gateway report


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    when = "a duration ago, a date, or a date and time"
    parser.add_argument("--since", metavar="1h", help=f"{when}; an hour before the end if left out")
    parser.add_argument("--until", metavar="now", help=when)
    parser.add_argument("--week", metavar="last", help="last, this, or a week such as 2026-W10")
    parser.add_argument("--tz", metavar="UTC", help="the time zone, such as Europe/Berlin")
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument("--team")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="show advice as diffs to it")
    parser.add_argument("--format", choices=list(FORMATS), default="table")
    parser.add_argument("--demo", action="store_true", help="read the demo's simulated records")


def run_report(arguments: argparse.Namespace, settings: Settings) -> None:
    try:
        period = parse_period(*(getattr(arguments, name) for name in PARAMETERS))
    except PeriodError as error:
        arguments.usage_error(f"argument --{error.parameter}: {error.problem}")
    history = history_of(settings.for_demo() if arguments.demo else settings)
    trials = read_trials(settings.for_demo() if arguments.demo else settings, arguments.team)
    policy = None if arguments.demo else settings.policy
    report = whole_report(ReportSources(history, policy, trials), period, arguments.team)
    if arguments.format != "table":
        sys.stdout.writelines(FORMATS[arguments.format].write(report))
    else:
        console = plain_console()
        if arguments.demo:
            console.print("Simulated traffic from `gateway demo`.\n")
        print_report(report, console)
        if not report.teams:
            console.print(where_nothing_was(history, arguments.team))
            if not arguments.demo and history_of(settings.for_demo()) != history:
                console.print("For the demo's traffic, add --demo.")


# gateway requests


def add_requests_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--team")
    add("--since", metavar="1h", help="a duration ago, a date, or a date and time")
    add("--until", metavar="now")
    add("--tz", metavar="UTC", help="the time zone, such as Europe/Berlin")
    add("--key", metavar="NAME", help="as `gateway key TEAM --list` shows it")
    add("--user", metavar="ID", help="the end user's id, as the client sent it")
    add("--label")
    add("--status", metavar="5xx", help="also 429, or ok, error, blocked or abandoned")
    add("--slower-than", metavar="5s", help="by the time to the end of the answer")
    add("--limit", metavar=str(requests.USUAL_LIMIT))
    add("--format", choices=["table", "json"], default="table")
    parser.set_defaults(usage_error=parser.error)


def run_requests(arguments: argparse.Namespace, settings: Settings) -> None:
    asked = {name: getattr(arguments, name) for name in requests.PARAMETERS}
    try:
        query, limit = requests.parse_search(asked, arguments.team)
    except PeriodError as error:
        arguments.usage_error(f"argument --{error.parameter.replace('_', '-')}: {error.problem}")
    records, next_until = requests.find_requests(history := history_of(settings), query, limit)
    if arguments.format == "json":
        found = {"requests": msgspec.to_builtins(records), "next_until": next_until}
        print(json.dumps(found, indent=2))
        return
    print_table(requests.requests_table(records, arguments.tz or "UTC"), plain_console())
    if next_until:
        print(f"For earlier ones, add --until {next_until!r}")
    elif not records:
        print("No request matches.", where_nothing_was(history, arguments.team))


# gateway whatif


class _ProbedModel(msgspec.Struct):
    model: str
    speed: SpeedFit | None


class _Probed(msgspec.Struct):
    models: list[_ProbedModel]


def add_whatif_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("candidate", type=Path, metavar="NEW.yaml", help="the policy to try")
    parser.add_argument("--since", type=duration_argument, default="24h", metavar="24h")
    parser.add_argument("--team")
    parser.add_argument("--format", choices=["table", "json"], default="table")
    parser.add_argument(
        "--probe",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="from `gateway probe --format json`, for models that the records say little of",
    )
    parser.add_argument("--demo", action="store_true", help="read the demo's simulated records")


def run_whatif(arguments: argparse.Namespace, settings: Settings) -> None:
    from gateway.reports.whatif import predict  # it loads the planner and every lever

    candidate = load_policy(arguments.candidate, settings)
    probed = {
        name: speed for path in arguments.probe for name, speed in _probed_speeds(path).items()
    }
    history = history_of(settings.for_demo() if arguments.demo else settings)
    prediction = predict(history, candidate, arguments.since, arguments.team, probed)
    if arguments.format == "json":
        print(json.dumps(msgspec.to_builtins(prediction), indent=2))
    elif prediction.teams:
        _print_prediction(prediction)
    else:
        print("No requests to replay in this period.", where_nothing_was(history, arguments.team))


def _probed_speeds(path: Path) -> dict[str, SpeedFit]:
    try:
        probed = msgspec.json.decode(path.read_bytes(), type=_Probed)
    except OSError as error:
        raise CommandError(f"{path} cannot be read: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise CommandError(f"{path} is not from `gateway probe --format json`: {error}") from None
    if speeds := {found.model: found.speed for found in probed.models if found.speed}:
        return speeds
    raise CommandError(f"{path} holds no prefill speed; probe without --decode-only")


def _print_prediction(prediction: "Prediction") -> None:
    console = plain_console()
    for team in prediction.teams:
        small = " (small sample)" if team.small_sample else ""
        title = f"{printable(team.team)}: {team.requests:,} requests replayed{small}"
        console.print(Text(title, style="bold"), end="\n\n")
        old, new = team.recorded, team.predicted
        rows = []
        for label, was, will_be in (
            ("TTFT", old.ttft_ms, new.ttft_ms),
            ("total", old.total_ms, new.total_ms),
        ):
            for rank in RANKS:
                before, after = was.at(rank) or 0, will_be.at(rank) or 0
                change = f"{after / before - 1:+.0%}" if before and before != after else ""
                rows.append([f"{label} {rank}", duration(before), duration(after), change])
        rows.append(["cut off", percent(old.cut_off_share), percent(new.cut_off_share), ""])
        rows.append(["rerouted", "", percent(team.rerouted_share), ""])
        print_table(Table("", ["", "recorded", "predicted", "change"], rows), console)
        if within := team.ttft_range_ms:
            for rank in RANKS[:2]:
                low, high = duration(within.low.at(rank)), duration(within.high.at(rank))
                console.print(f"  TTFT {rank} should be between {low} and {high}.")
        for note in team.notes:
            console.print(Padding(Text(printable(note)), (0, 0, 0, 2), expand=False))
        if team.notes:
            console.print()
    for note in prediction.notes:
        console.print(Text(note))
