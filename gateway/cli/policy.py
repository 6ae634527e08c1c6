"""The commands that write and check a policy: `init`, `check` and `schema`."""

import argparse
import asyncio
import json
import os
import shlex
import sys
from pathlib import Path

from pydantic import SecretStr

from gateway.cli.common import CommandError, team_argument
from gateway.policy.addresses import parse_address
from gateway.policy.compiled import DEFAULT_TEAM
from gateway.policy.file import PolicyDraft, new_key, variable
from gateway.policy.litellm import draft_from_litellm
from gateway.policy.loader import load_policy, passthrough_policy
from gateway.policy.problems import PolicyError
from gateway.policy.profiles import built_in_profile, kind_of_host
from gateway.policy.reference import reference
from gateway.policy.schema import PolicySpec
from gateway.reports.formatting import printable
from gateway.runtime.files import write_whole
from gateway.settings import Settings

_MOST_MODELS = 20
_OWN_KEY = "GATEWAY_UPSTREAM_KEY"


# gateway init


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--upstream", metavar="URL", help=f"its key is {_OWN_KEY}")
    source.add_argument("--from-litellm", type=Path, metavar="FILE")
    add = parser.add_argument
    add("--team", type=team_argument, action="append", metavar="NAME", help="once for each")
    add("--output", type=Path, default=Path("policy.yaml"), metavar="policy.yaml")


def run_init(arguments: argparse.Namespace, settings: Settings) -> None:
    output: Path = arguments.output
    if output.exists():
        raise CommandError(f"{output} exists already; remove it, or give another --output")
    if arguments.from_litellm:
        draft = draft_from_litellm(arguments.from_litellm, settings)
    else:
        draft = asyncio.run(_from_upstream(settings.upstream or _ask_for_upstream(), settings))
    for backend in draft.sections["backends"].values():
        if built_in_profile(backend.get("kind", "generic"), "").self_hosted:
            backend["schedule"] = True
    teams = dict.fromkeys([*(arguments.team or ()), *sorted(draft.team_models)]) or [DEFAULT_TEAM]
    if draft.team_models:
        draft.notes.append("Each access group became a team that may use only that group's models.")
    keys = {team: new_key() for team in teams}
    admin_key, admin_hash = new_key()
    text = draft.text({team: digest for team, (_, digest) in keys.items()}, admin_hash)
    draft.check(text, output, settings)
    try:
        write_whole(output, [text.encode()], must_be_new=True)
    except OSError as error:
        raise CommandError(f"{output} cannot be written: {error.strerror}") from None
    try:
        for team, (key, _) in keys.items():
            print(f"{team}: {key}")
        print(f"{'(admin)' if 'admin' in keys else 'admin'}: {admin_key}", flush=True)
    except OSError as error:
        output.unlink()  # nobody has its keys, and it would stop the next `init`
        raise CommandError(
            f"the keys cannot be shown ({error.strerror}), so no policy was written"
        ) from None
    notes = [*draft.notes, f"Wrote {output}. It holds only hashes, so keep the keys above."]
    if unset := draft.unset_variables():
        notes.append(f"Set these in the gateway's environment: {', '.join(unset)}.")
    notes.append(f"Next: gateway serve --policy {shlex.quote(str(output))}")
    print(*map(printable, notes), sep="\n", file=sys.stderr)


def _ask_for_upstream() -> SecretStr:
    if not sys.stdin.isatty():
        raise CommandError("give --upstream URL or --from-litellm FILE")
    usual = "http://127.0.0.1:11434"
    print(f"The backend's address [{usual}]: ", end="", file=sys.stderr, flush=True)
    return SecretStr(sys.stdin.readline().strip() or usual)


async def _from_upstream(url: SecretStr, settings: Settings) -> PolicyDraft:
    """Ask the backend what it is. That needs the request path, which is slow to load."""
    from gateway.lab.probe import calling, model_names, with_recognised_kinds
    from gateway.upstream.recognition import lacked_apis, may_lack_apis
    from gateway.upstream.services import ServiceError

    passthrough_policy(url, None)  # raises a clear error if this is not an address
    address, draft = parse_address(url.get_secret_value()), PolicyDraft({})
    # A provider's usual variable goes only to that provider's own host.
    names = _OWN_KEY, f"{kind_of_host(address.host).upper()}_API_KEY"
    key_name = next((name for name in names if os.environ.get(name)), None)
    policy = passthrough_policy(url, SecretStr(os.environ[key_name]) if key_name else None)
    async with calling(settings) as services:
        policy = await with_recognised_kinds(policy, services)
        (backend,) = policy.backends.values()
        replica = backend.replicas[0]
        try:
            served = await model_names(services, policy.unlisted_model(backend), replica)
        except ServiceError as error:
            hint = f"set {_OWN_KEY} to its key" if error.status in (401, 403) else "is it right?"
            raise CommandError(f"{replica} gave no list of models ({error}); {hint}") from None
        server = policy.unlisted_model(backend)
        lacked = await lacked_apis(services, server) if may_lack_apis(server) else []
    entry: dict[str, object] = {"kind": backend.kind, "url": str(replica)}
    if lacked:
        entry["apis"] = [api for api in server.profile.apis if api not in lacked]
        draft.notes.append(f"It lacks {' and '.join(lacked)}, so the gateway translates for it.")
    if replica.query or replica.basic_auth:
        entry["url"], draft.variables["BACKEND_URL"] = variable("BACKEND_URL"), str(replica)
        draft.notes.append(
            "The address may hold a secret, so the policy reads it from BACKEND_URL."
        )
    if key_name:
        entry["api_key"], draft.variables[key_name] = variable(key_name), "key"
    listed = served if len(served) <= _MOST_MODELS else []
    draft.sections = {"backends": {"main": entry}, "models": {name: {} for name in listed}}
    counted = f"{len(served)} model{'s' * (len(served) != 1)}"
    shown = ", ".join(served[:_MOST_MODELS]) + (", ..." if served != listed else "")
    draft.notes.insert(
        0, f"Found a backend of kind {backend.kind} with {counted}: {shown or 'none'}."
    )
    return draft


# gateway check


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too, not notes")
    parser.add_argument(
        "--live", action="store_true", help="also call each backend, and each model three times"
    )


def run_check(arguments: argparse.Namespace, settings: Settings) -> int:
    failed = False
    for path in arguments.files:
        try:
            policy = load_policy(path, settings)
        except PolicyError as error:
            print(error, file=sys.stderr)
            failed = True
            continue
        for warning in policy.warnings:
            print(warning, file=sys.stderr)
            failed |= arguments.strict
        for note in policy.notes:
            print(note, file=sys.stderr)
        sizes = {
            "backend": len(policy.backends),
            "model": len(policy.models),
            "team": len(policy.teams),
            "rule": len(policy.rules) - 1,
        }
        counts = ", ".join(f"{size} {name}{'s' * (size != 1)}" for name, size in sizes.items())
        print(f"{path}: ok, policy {policy.hash} ({counts})")
        if arguments.live:
            from gateway.cli.live_check import check_live  # it loads the request path

            failed |= not asyncio.run(check_live(policy, settings))
    return int(failed)


# gateway schema


def add_schema_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=["json", "markdown"], default="json")


def run_schema(arguments: argparse.Namespace, _settings: Settings) -> None:
    if arguments.format == "markdown":
        print(reference(), end="")
    else:
        dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        print(json.dumps(dialect | PolicySpec.model_json_schema(), indent=2))
