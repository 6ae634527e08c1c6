"""What the commands share: their errors, the console, and kinds of argument."""

import argparse
import codecs
import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.lab.rows import LabError
from gateway.settings import Settings
from gateway.store.base import History
from gateway.units import parse_duration, parse_share

if TYPE_CHECKING:
    from gateway.policy.file import PolicyFile

_STAND_INS = {"\u2013": "-", "\u2026": "~"}  # of the same width, so that tables stay aligned


class CommandError(Exception):
    """Ends a command. Its message is shown as it is, without a traceback."""


@contextlib.contextmanager
def as_command_errors() -> Iterator[None]:
    """Turn the failures of the lab's tools, and of files, into one-line messages."""
    try:
        yield
    except LabError as error:
        raise CommandError(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""  # a failed write names no file
        raise CommandError(f"{where}{error.strerror}") from None


# The console


def prepare_console(output_format: str | None) -> None:
    """Write characters that the console cannot show as JSON escapes, so JSON keeps its meaning."""
    codecs.register_error("gateway.json", lambda error: _escape(error, {}))
    codecs.register_error("gateway.text", lambda error: _escape(error, _STAND_INS))
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    # CSV and HTML have no such escapes, and are saved as files, so they are always UTF-8.
    encoding = "utf-8" if output_format in ("csv", "html") else None
    errors = "gateway.json" if output_format == "json" else "gateway.text"
    sys.stdout.reconfigure(encoding=encoding, errors=errors)


def _escape(error: UnicodeError, stand_ins: dict[str, str]) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    refused = error.object[error.start : error.end]
    return "".join(stand_ins.get(c) or json.dumps(c)[1:-1] for c in refused), error.end


def confirmed(question: str, arguments: argparse.Namespace) -> bool:
    """Ask the question, unless `--yes` was given."""
    if arguments.yes:
        return True
    print(f"{question} [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print("\nNo answer came. Add --yes to go on without being asked.")
    if not (is_yes := answer.strip().lower() in ("y", "yes")):
        print("Nothing was changed.")
    return is_yes


def of_team(team: str | None) -> str:
    return f" of team {team!r}" if team else ""


def where_nothing_was(history: History, team: str | None) -> str:
    """A hint for a command that found no records."""
    settings = "GATEWAY_DATA_DIR, GATEWAY_REDIS_URL and GATEWAY_REDIS_PREFIX"
    return (
        f"Looked for requests{of_team(team)} in {history}. Are {settings} as the server has them?"
    )


# Arguments


def duration_argument(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def share_argument(text: str) -> float:
    try:
        return parse_share(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def team_argument(text: str) -> str:
    if not re.fullmatch(r"\w[\w .@-]{0,63}", name := text.strip()):
        raise argparse.ArgumentTypeError("should be up to 64 letters, digits, spaces and . _ - @")
    return name


def policy_file(settings: Settings) -> "PolicyFile":
    from gateway.policy.file import PolicyFile  # every command loads this module; few edit a policy

    return PolicyFile(policy_path(settings), settings)


def policy_path(settings: Settings) -> Path:
    if settings.policy is None:
        raise CommandError("give --policy FILE, or set GATEWAY_POLICY")
    return settings.policy
