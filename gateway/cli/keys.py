"""`gateway key`: adding, listing and revoking keys. It needs none of the policy's secrets."""

import argparse
import sys
from pathlib import Path

from gateway.cli.common import CommandError, policy_path, team_argument
from gateway.policy.file import PolicyFile, new_key
from gateway.policy.keys import keys_of, teams_in, with_key, without_key
from gateway.policy.problems import closest
from gateway.reports.formatting import printable
from gateway.settings import Settings


def add_key_arguments(parser: argparse.ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group(required=True)
    whose.add_argument("team", nargs="?", type=team_argument, metavar="TEAM", help="old or new")
    whose.add_argument("--admin", action="store_true", help="a key that reads every team's reports")
    parser.add_argument("--policy", type=Path, metavar="FILE")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--name", type=team_argument, help="for the new key; records show it")
    action("--list", action="store_true", help="list the keys, and make none")
    action("--revoke", type=str.strip, metavar="NAME_OR_KEY", help="remove a key")


def run_key(arguments: argparse.Namespace, settings: Settings) -> None:
    file = PolicyFile(policy_path(settings), settings, needs_variables=False)
    if arguments.list:
        _list(file, arguments.team)
    elif arguments.revoke is not None:
        _revoke(file, arguments.team, arguments.revoke)
    else:
        _add(file, arguments.team, arguments.name)


def _add(file: PolicyFile, team: str | None, name: str | None) -> None:
    key, digest = new_key()
    file.save(with_key(file.text, team, digest, name))
    try:
        print(f"{team or 'admin'}: {key}", flush=True)
    except OSError as error:
        lost = f"its hash is in {file.path}, where it is of no use"
        raise CommandError(f"the key cannot be shown ({error.strerror}); {lost}") from None
    notes, teams = (
        [f"Only its hash is in {file.path}, so it cannot be shown again."],
        teams_in(file.text),
    )
    if team and not teams:
        notes.append("This is the first team: from now on, every call needs a key.")
    elif team and team not in teams:
        likely = closest(team, teams)
        notes.append("The team is new" + (f", and is not '{likely}'." if likely else "."))
    print(*notes, file=sys.stderr)


def _list(file: PolicyFile, team: str | None) -> None:
    keys = keys_of(file.text, team)
    for key in keys:
        source = f"read from {key.variable}" if key.variable else "in the policy"
        print(printable(f"{key.shown:<24} {source}"))
    if not keys:
        print("There are no keys.", file=sys.stderr)


def _revoke(file: PolicyFile, team: str | None, given: str) -> None:
    text, key = without_key(file.text, team, given)
    file.save(text)
    print(printable(f"Revoked {key.shown}. A gateway that serves {file.path} follows in a second."))
    if team and not keys_of(text, team):
        print(printable(f"Team {team} has no key left, so it cannot call until it gets one."))
