"""Parsing the command line. Each command's module is imported only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from gateway import __version__
from gateway.cli.failure import CommandError
from gateway.errors import GatewayError
from gateway.policy.problems import PolicyError
from gateway.settings import Settings
from gateway.store.base import StoreError
from gateway.units import parse_duration


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        command = importlib.import_module(f"gateway.cli.{arguments.command}")
        return int(command.run(arguments, _settings(arguments)) or 0)
    except PolicyError as error:
        print(error, file=sys.stderr)
    except (CommandError, GatewayError, StoreError) as error:
        print(f"gateway: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `gateway report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1


def _settings(arguments: argparse.Namespace) -> Settings:
    """Flags win over the environment."""
    given = {
        k: v for k, v in vars(arguments).items() if k in Settings.model_fields and v is not None
    }
    if "upstream" in given:
        given.setdefault("policy", None)
    try:
        return Settings(**given)
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        where = f"--{name.replace('_', '-')}" if name in given else f"GATEWAY_{name.upper()}"
        raise CommandError(f"{where}: {error['msg'].removeprefix('Value error, ')}") from None


def _duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gateway", description="An OpenAI-compatible proxy that enforces latency policy."
    )
    parser.add_argument("--version", action="version", version=f"gateway {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    serve = command("serve", "serve a policy, or one upstream with no levers")
    demo = command("demo", "serve a simulated backend with sample traffic")
    serve.add_argument("--policy", type=Path, metavar="FILE")
    serve.add_argument("--upstream", metavar="URL", help="its key is GATEWAY_UPSTREAM_KEY")
    serve.add_argument("--workers", type=int, metavar="N")
    for server in (serve, demo):
        server.add_argument("--host", help="default 127.0.0.1")
        server.add_argument("--port", type=int, help="default 8000")
        server.add_argument(
            "--allow-open",
            action="store_const",
            const=True,
            help="listen beyond loopback with no keys",
        )

    check = command("check", "validate a policy")
    check.add_argument("files", type=Path, nargs="+", metavar="FILE")
    check.add_argument("--strict", action="store_true", help="fail on warnings too")

    command("schema", "print the policy's schema, for editors")

    explain = command("explain", "show what a policy does to a request, without calling a model")
    explain.add_argument("request", metavar="REQUEST.json", help="a request body; - for stdin")
    explain.add_argument("--policy", type=Path, metavar="FILE")
    explain.add_argument("--team", help="default: the first team with a rule for this request")
    explain.add_argument("--api", choices=["chat", "responses", "messages", "completions"])
    explain.add_argument("--format", choices=["text", "json"], default="text")

    report = command("report", "show where each team's time goes")
    report.add_argument("--since", type=_duration, default="1h", metavar="1h")
    report.add_argument("--team")
    report.add_argument("--format", choices=["table", "json", "csv", "html"], default="table")
    report.add_argument("--demo", action="store_true", help="read the demo's simulated records")
    return parser
