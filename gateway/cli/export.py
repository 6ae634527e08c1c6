"""The commands that export stored traffic for `eval` and `train`: `cases` and `shadow`."""

import argparse
import asyncio
import contextlib
import itertools
import sys
import time
from pathlib import Path

from gateway.cli.common import CommandError, as_command_errors, duration_argument, of_team
from gateway.policy.compiled import DEFAULT_TEAM
from gateway.policy.loader import load_policy
from gateway.policy.match import LABEL_HEADER
from gateway.runtime.files import write_whole
from gateway.settings import Settings
from gateway.store.texts import Captured, CaptureStore, Pair, PairStore
from gateway.wire.agent_context import own_words
from gateway.wire.apis import CONVERSATIONS
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json, encode

_VERSION = 1
_JUDGE_TIMEOUT_S = 300


# gateway cases


def add_cases_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", type=duration_argument, metavar="7d", help="default: all")
    add("--team")
    add("--rule")
    add("--label")
    add("--output", "-o", type=Path, metavar="FILE", help="default: standard output")
    parser.epilog = "Each line is a case for `eval`, which with --judge needs no checks."


def run_cases(arguments: argparse.Namespace, settings: Settings) -> None:
    store = CaptureStore(settings.data_dir)
    since = time.time() - arguments.since if arguments.since else 0
    wanted = (
        row
        for row in store.scan(since, arguments.team)
        if arguments.rule in (None, row.rule) and arguments.label in (None, row.label)
    )
    if (first := next(wanted, None)) is None:
        narrowed = " that fit" if arguments.rule or arguments.label or arguments.since else ""
        raise CommandError(
            f"no captured requests{of_team(arguments.team)}{narrowed} in {store.path}; a rule needs"
            " `capture`, and GATEWAY_DATA_DIR must be as the server has it"
        )
    lines = (encode(_case(row)) + b"\n" for row in itertools.chain([first], wanted))
    with as_command_errors():
        if arguments.output:
            write_whole(arguments.output, lines, mode=0o600)  # it holds users' text
        else:
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()


def _case(row: Captured) -> Json:
    """The served answer is given only as a note, not as a reference: a lever may have shaped it."""
    headers = {name: v for name, v in row.headers.items() if name != LABEL_HEADER.decode()}
    case = {
        "version": _VERSION,
        "id": row.id,
        "team": row.team,
        "rule": row.rule,
        "label": row.label,
        "headers": headers,
        "api": row.api,
        "request": row.request,
        "served": {"model": row.served.model, "levers": row.levers, "answer": row.served.answer},
    }
    return {key: value for key, value in case.items() if value}


# gateway shadow


def add_shadow_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", type=duration_argument, metavar="7d", help="default: all")
    parser.add_argument("--team")
    parser.add_argument("--judge", metavar="MODEL", help="grades small answers against large ones")
    parser.add_argument("--policy", type=Path, metavar="FILE", help="where the judge is served")
    parser.epilog = "Each line of the output is a case for `eval` and an outcome for `train`."


def run_shadow(arguments: argparse.Namespace, settings: Settings) -> None:
    store = PairStore(settings.data_dir)
    with as_command_errors():
        count = asyncio.run(_export_pairs(store, arguments, settings))
    if not count:
        raise CommandError(
            f"no pairs{of_team(arguments.team)} in {store.path}; a rule needs route.shadow,"
            " and GATEWAY_DATA_DIR must be as the server has it"
        )
    if not arguments.judge:
        note = "Without --judge MODEL, a small answer passes only if it equals the large one."
        print(note, file=sys.stderr)


async def _export_pairs(store: PairStore, arguments: argparse.Namespace, settings: Settings) -> int:
    """Grade and print each pair, and return how many were printed."""
    # These load a whole gateway, which `gateway cases` does without.
    from gateway.lab.evaluation.cases import normalised
    from gateway.lab.evaluation.gateways import NO_POLICY, CaseFailedError, private_gateway
    from gateway.lab.evaluation.judges import Grader
    from gateway.lab.evaluation.runner import MOST_FAILURES_IN_A_ROW

    count, failures, judge = 0, 0, None
    teams: tuple[str, ...] = (DEFAULT_TEAM,)
    async with contextlib.AsyncExitStack() as stack:
        if arguments.judge:
            if settings.policy is None:
                raise CommandError("--judge needs --policy FILE, or GATEWAY_POLICY")
            policy = load_policy(settings.policy, settings)
            policy.model(arguments.judge)
            gateway = private_gateway(policy, NO_POLICY, settings, _JUDGE_TIMEOUT_S)
            judge = Grader(await stack.enter_async_context(gateway), arguments.judge)
            teams = policy.team_names
        since = time.time() - arguments.since if arguments.since else 0
        for pair in store.scan(since, arguments.team):
            request = CONVERSATIONS[pair.api](pair.request)
            small, large = pair.small.answer, pair.large.answer
            passed, labeller = normalised(small) == normalised(large), "equal answers"
            if judge and not passed:
                team = pair.team if pair.team in teams else teams[0]  # it may have been removed
                try:
                    passed = await judge.passes(request, team, small, large)
                except CaseFailedError as error:
                    failures += 1
                    if failures >= MOST_FAILURES_IN_A_ROW:
                        raise CommandError(f"{pair.id} could not be graded: {error}") from None
                    print(f"{pair.id} is left out: {error}", file=sys.stderr)
                    continue
                failures, labeller = 0, f"judge {arguments.judge}"
            if own_words(request.question()).strip() and large.strip():
                sys.stdout.buffer.write(encode(_pair_row(pair, request, passed, labeller)) + b"\n")
                count += 1
    return count


def _pair_row(pair: Pair, request: Conversation, passed: bool, labeller: str) -> Json:
    """The large tier's answer is the standard, so it passes by definition."""
    from gateway.levers.route.lever import last_turn

    return {
        "version": _VERSION,
        "id": pair.id,
        "team": pair.team,
        "rule": pair.rule,
        "api": pair.api,
        "request": pair.request,
        **({"headers": pair.headers} if pair.headers else {}),
        "prompt": last_turn(request),
        "reference": pair.large.answer,
        "small_ok": passed,
        "large_ok": True,
        "labelled_by": labeller,
        "served": pair.served,
        "small": pair.small,
        "large": pair.large,
    }
