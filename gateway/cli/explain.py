"""`gateway explain`"""

import argparse
import json
import sys
from pathlib import Path

from gateway.cli.failure import CommandError
from gateway.errors import GatewayError
from gateway.planning import Planner
from gateway.policy.compiled import DEFAULT_TEAM, Model, Policy
from gateway.policy.loader import load_policy
from gateway.policy.problems import suggestion
from gateway.settings import Settings
from gateway.timing.record import new_record
from gateway.timing.timeline import Timeline
from gateway.wire.apis import DIALECTS
from gateway.wire.jsoncodec import Json, decode_request
from gateway.wire.request import Generation

_GENERATIONS = {d.api: d for d in DIALECTS.values() if issubclass(d, Generation)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("request", metavar="REQUEST.json", help="a request body; - for stdin")
    parser.add_argument("--policy", type=Path, metavar="FILE")
    parser.add_argument("--team", help="default: the first team with a rule for this request")
    parser.add_argument("--api", choices=list(_GENERATIONS), help="default: told from the body")
    parser.add_argument("--format", choices=["text", "json"], default="text")


def run(arguments: argparse.Namespace, settings: Settings) -> None:
    if settings.policy is None:
        raise CommandError("give --policy FILE, or set GATEWAY_POLICY")
    policy = load_policy(settings.policy, settings)
    request = _read_request(arguments.request, arguments.api, settings)
    explanation = _explain(policy, arguments.team, request, Planner())
    print(_as_json(explanation) if arguments.format == "json" else _as_text(explanation))


def _read_request(name: str, api: str | None, settings: Settings) -> Generation:
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        body = decode_request(content, settings.max_json_depth)
        request = _GENERATIONS[api or _guess_api(body)](body)  # type: ignore[index]
        request.validate()
    except OSError as error:
        raise CommandError(f"{name} cannot be read: {error.strerror}") from None
    except GatewayError as error:
        raise CommandError(f"{name}: {error.message}") from None
    return request


def _guess_api(body: Json) -> str:
    if "messages" in body:
        return "messages" if "system" in body else "chat"
    return "responses" if "input" in body else "completions" if "prompt" in body else "chat"


def _choose_team(policy: Policy, team: str | None, model: Model) -> str:
    teams = policy.teams or (DEFAULT_TEAM,)
    if team is None:
        return next(
            (t for t in teams if policy.rule_for(t, model) is not policy.rules[-1]), teams[0]
        )
    if team not in teams:
        raise CommandError(f"there is no team '{team}'{suggestion(team, teams)}")
    return team


def _explain(policy: Policy, team: str | None, request: Generation, planner: Planner) -> Json:
    asked = policy.model(request.model or "")
    team = _choose_team(policy, team, asked)
    rule = policy.rule_for(team, asked)
    record = new_record(0, request.path, policy.hash)
    plan = planner.plan(policy, team, rule.levers, asked, request, Timeline(record))
    for lever in ("moderation", "retrieval"):
        if getattr(rule.levers, lever):
            plan.decide(lever, None, "runs on a live request; explain calls no service")
    model, planned = plan.model, plan.request
    assert isinstance(planned, Generation)
    body = planned.outgoing(model.profile, stream=planned.should_stream(model.profile))
    tags = record.observed | record.levers
    return {
        "policy": policy.hash,
        "team": team,
        "rule": rule.name,
        "model": model.name,
        "backend": model.backend.name,
        "levers": {
            name: {"tag": tags.get(name), "reason": why} for name, why in plan.reasons.items()
        },
        "url": f"{model.backend.replicas[0]}{planned.path}",
        "request": body | {"model": model.backend_name},
    }


def _as_json(value: object) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def _as_text(explanation: Json) -> str:
    lines = [
        f"{key:<8} {explanation[key]}" for key in ("policy", "team", "rule", "model", "backend")
    ]
    lines.append("")
    for name, decision in explanation["levers"].items():
        tag = f"{name}={decision['tag']}" if decision["tag"] else name
        lines.append(f"{tag:<16} {decision['reason']}")
    if not explanation["levers"]:
        lines.append("No lever is on for this request.")
    return "\n".join([*lines, "", f"POST {explanation['url']}", _as_json(explanation["request"])])
