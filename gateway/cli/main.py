"""Parsing the command line, and reporting what goes wrong.

A command called NAME is two functions, `add_NAME_arguments` and `run_NAME`. Their module is
imported only when that command runs, so that each starts quickly.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from pydantic import ValidationError

from gateway import __version__
from gateway.cli.common import CommandError, prepare_console
from gateway.errors import GatewayError
from gateway.policy.editor import EditError
from gateway.policy.problems import PolicyError
from gateway.settings import Settings
from gateway.store.base import StoreError

# Each command's module, and its line in the help.
_COMMANDS = {
    "init": ("policy", "write a first policy, from a backend's address or a LiteLLM config"),
    "key": ("keys", "add, list or revoke a team's keys"),
    "serve": ("serve", "serve a policy, or one upstream with no levers"),
    "demo": ("serve", "serve a simulated backend with sample traffic"),
    "check": ("policy", "validate a policy"),
    "schema": ("policy", "print the policy's schema, for editors"),
    "explain": ("explain", "show what a policy does to a request, without calling a model"),
    "report": ("report", "show where each team's time goes"),
    "requests": ("report", "find requests by time, key, user, label, status or slowness"),
    "apply": ("apply", "make the change that a piece of advice asks for, or take it back"),
    "trials": ("trials", "show how each trial of a lever is going"),
    "tune": ("tune", "search for a team's fastest policy, and prove that its answers hold"),
    "whatif": ("report", "predict from recorded requests what another policy would do"),
    "eval": ("eval", "measure what each lever saves and what it changes"),
    "probe": ("probe", "measure a backend's speed"),
    "cases": ("export", "export captured traffic as cases for eval"),
    "shadow": ("export", "export the pairs that shadow traffic stored"),
    "train": ("train", "fit a router to your own outcomes"),
}
_READING_THE_STORE = ("report", "requests", "apply", "trials", "tune", "whatif")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser(argv).parse_args(argv)
    prepare_console(getattr(arguments, "format", None))
    try:
        settings = _settings(arguments)
        if arguments.command in _READING_THE_STORE and not getattr(arguments, "demo", False):
            _warn_of_missing_data(settings)
        return int(arguments.run(arguments, settings) or 0)
    except PolicyError as error:
        print(error, file=sys.stderr)
    except (CommandError, EditError, GatewayError, StoreError) as error:
        print(f"gateway: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `gateway report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1


def _warn_of_missing_data(settings: Settings) -> None:
    """Only a server moves data between stores: this may be a laptop reading a server's Redis."""
    from gateway.server.store_move import missing_data

    if note := missing_data(settings):
        print(f"gateway: warning: {note}", file=sys.stderr)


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


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gateway", description="An OpenAI-compatible proxy that enforces latency policy."
    )
    parser.add_argument("--version", action="version", version=f"gateway {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if name in argv[:1]:
            module = importlib.import_module(f"gateway.cli.{module_name}")
            getattr(module, f"add_{name}_arguments")(command)
            if name in _READING_THE_STORE:
                command.add_argument("--data-dir", metavar="FOLDER", help="as the server has it")
            command.set_defaults(run=getattr(module, f"run_{name}"))
    return parser
