"""`gateway explain`: what a policy does to one request, or where several prompts differ.

It runs the live planner, and calls no model or service.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from gateway.cli.common import CommandError
from gateway.errors import GatewayError
from gateway.levers.prefix.layout import PromptLayout
from gateway.levers.prefix.lifting import CacheTraits
from gateway.levers.prefix.sentences import PIECE_BREAK
from gateway.levers.prefix.slots import Placeholder
from gateway.levers.prefix.splitter import ConversationKeys, LayoutMatch, Splitter, TeamPrompts
from gateway.plan import Plan
from gateway.policy.compiled import Policy
from gateway.policy.levers import Prefix
from gateway.policy.loader import load_policy
from gateway.policy.profiles import Profile
from gateway.proxy.matching import facts_of
from gateway.proxy.planner import Planner, team_for
from gateway.records.record import Record, new_record
from gateway.records.timeline import Timeline
from gateway.settings import Settings
from gateway.wire.apis import GENERATIONS, guess_api
from gateway.wire.conversation import Conversation
from gateway.wire.fingerprint import where_they_part
from gateway.wire.jsoncodec import Json, decode_request
from gateway.wire.reasoning import effort_in_force
from gateway.wire.request import Generation, Request

_LINES_BESIDE_A_SLOT = 3
_WIDTH = 100
_PLAIN_BACKEND = CacheTraits(
    learns=True, is_cacheable=True, takes_late=False, saves_history=False, is_marked=False
)


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("request", metavar="REQUEST.json", help="a request body; - for stdin")
    parser.add_argument("second", nargs="?", metavar="SECOND.json", help="shows where the two part")
    parser.add_argument("more", nargs="*", metavar="MORE.json", help="and what their template is")
    parser.add_argument("--policy", type=Path, metavar="FILE")
    parser.add_argument("--team", help="default: the first team with a rule for this request")
    parser.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'")
    parser.add_argument("--api", choices=list(GENERATIONS), help="default: told from the body")
    parser.add_argument("--format", choices=["text", "json"], default="text")


def run_explain(arguments: argparse.Namespace, settings: Settings) -> None:
    if settings.policy is None and arguments.second is None:
        raise CommandError("give --policy FILE, or set GATEWAY_POLICY")
    policy = load_policy(settings.policy, settings) if settings.policy else None
    names = filter(None, (arguments.request, arguments.second, *arguments.more))
    requests = [_read_request(name, arguments.api, settings) for name in names]
    planner = Planner()
    if policy and any(rule.written.trim for rule in policy.rules):
        planner.trim.counter.load(offline=settings.offline)
    if policy and len(requests) == 1:
        explanation, as_text = _explain(*_plan(policy, arguments, requests[0], planner)), _as_text
    else:
        explanation, as_text = _compare(policy, arguments, requests, planner), _comparison_text
    print(_as_json(explanation) if arguments.format == "json" else as_text(explanation))


def _read_request(name: str, api: str | None, settings: Settings) -> Generation:
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        body = decode_request(content, settings.max_json_depth)
        request = GENERATIONS[api or guess_api(body)](body)
        request.validate()
    except OSError as error:
        raise CommandError(f"{name} cannot be read: {error.strerror}") from None
    except GatewayError as error:
        raise CommandError(f"{name}: {error.message}") from None
    return request


def _plan(
    policy: Policy, arguments: argparse.Namespace, request: Generation, planner: Planner
) -> tuple[Plan[Request], Record, list[Json]]:
    """The request's plan and record, and why each earlier rule did not match."""
    fields = (header.encode().partition(b":") for header in arguments.header)
    headers = {name.strip().lower(): value.strip() for name, _, value in fields}
    request, asked = request.copy(), policy.model(request.model or "")
    facts = facts_of(request, headers)
    try:
        team = team_for(policy, arguments.team, asked, facts)
    except ValueError as error:
        raise CommandError(str(error)) from None
    rule = policy.rule_for(team, asked, facts)
    record = new_record(0, request.path, policy.hash)
    plan = planner.plan(policy, team, rule.levers, asked, request, Timeline(record), headers)
    record.rule, record.label = rule.name, facts.label
    earlier = [
        {"rule": other.name, "reason": "; ".join(other.why_not(team, asked, facts))}
        for other in policy.rules[: rule.place]
    ]
    return plan, record, earlier


def _compare(
    policy: Policy | None,
    arguments: argparse.Namespace,
    requests: list[Generation],
    planner: Planner,
) -> Json:
    versions: dict[str, list[Request]] = {"as sent": [requests[0], requests[-1]]}
    notes = []
    planner.prefix.splitter = splitter = _WatchedSplitter()
    ends, sent = [requests[0], requests[-1]], None
    if policy:
        for request in requests:  # a running gateway has already learned the template
            _plan(policy, arguments, request, planner)
        splitter.forget_conversations()
        plans = [_plan(policy, arguments, request, planner)[0] for request in ends]
        sent = _body_of(plans[-1])
        versions["under the policy"] = [plan.request for plan in plans]
        destinations = [
            (p.model.name, effort_in_force(p.request.body, p.model.profile)) for p in plans
        ]
    else:
        destinations = [(r.model or "", effort_in_force(r.body, Profile())) for r in ends]
    for what, first, second in zip(("model", "effort"), *destinations, strict=True):
        if first != second:
            notes.append(f"The {what} changes from {first} to {second}, which can empty the cache.")
    partings = {}
    for name, (one, other) in versions.items():
        if not (isinstance(one, Conversation) and isinstance(other, Conversation)):
            raise CommandError("only chat, responses and messages requests can be compared")
        partings[name] = where_they_part(one, other)._asdict()
    is_hypothetical = splitter.last is None
    if is_hypothetical:
        splitter.learn(requests)
    template = splitter.template(is_hypothetical=is_hypothetical)
    return {"partings": partings, "notes": notes, "template": template, "request": sent}


def _comparison_text(comparison: Json, /) -> str:
    lines = []
    for name, parting in comparison["partings"].items():
        shared = "about {shared_tokens:,} of {total_tokens:,} tokens can be cached".format(
            **parting
        )
        if parting["place"] is None:
            lines.append(f"{name.capitalize()}, the second repeats all of the first: {shared}.")
        else:
            lines.append(f"{name.capitalize()}, they part at {parting['place']}: {shared}.")
            lines += [f"  {side:<7}{_as_json(parting[side])}" for side in ("first", "second")]
    lines += comparison["notes"]
    if comparison["template"]:
        lines += ["", *map(_printable, _template_lines(comparison["template"]))]
    if comparison["request"]:
        lines += ["", "The last request would be sent as:", _as_json(comparison["request"])]
    return "\n".join(lines)


def _explain(plan: Plan[Request], record: Record, earlier_rules: list[Json]) -> Json:
    for lever in ("moderation", "retrieval"):
        if getattr((plan.dry_run or plan).levers, lever):
            plan.decide(lever, None, "runs on a live request; explain calls no service")
    model, planned = plan.model, plan.request
    tags = record.observed | record.levers
    return {
        "policy": record.policy,
        "team": plan.team,
        "label": record.label,
        "rule": record.rule,
        "priority": _priority(plan),
        "earlier_rules": earlier_rules,
        "model": model.name,
        "backend": model.backend.name,
        "levers": {
            name: {"tag": tags.get(name), "reason": why} for name, why in plan.reasons.items()
        },
        "observed": record.observed,
        "url": f"{model.backend.replicas[0]}{planned.path}",
        "request": _body_of(plan),
    }


def _priority(plan: Plan[Request]) -> str | None:
    """The priority in force, if the policy states one. A rule cannot raise its team's."""
    team = plan.policy.team_specs.get(plan.team)
    return "batch" if team and team.priority == "batch" else plan.levers.priority


def _body_of(plan: Plan[Request]) -> Json:
    model, planned = plan.model, plan.request
    assert isinstance(planned, Generation)
    body = planned.outgoing(model.profile, stream=planned.should_stream(model.profile))
    return body | {"model": model.backend_name}


def _as_json(value: object) -> str:
    return _printable(json.dumps(value, indent=2, ensure_ascii=False))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def _as_text(explanation: Json, /) -> str:
    keys = ("policy", "team", "label", "rule", "priority", "model", "backend")
    lines = [f"{key:<8} {explanation[key]}" for key in keys if explanation[key] is not None]
    lines.append("")
    if earlier := explanation["earlier_rules"]:
        lines += ["Rule '{rule}' did not match: {reason}.".format(**rule) for rule in earlier]
        lines.append("")
    for name, decision in explanation["levers"].items():
        tag = f"{name}={decision['tag']}" if decision["tag"] else name
        lines.append(f"{tag:<16} {decision['reason']}")
    if observed := ", ".join(f"{name}={tag}" for name, tag in explanation["observed"].items()):
        lines += ["", f"If the rule did not only observe, the request would get {observed}."]
    if not explanation["levers"]:
        lines.append("No lever is on for this request.")
    return "\n".join([*lines, "", f"POST {explanation['url']}", _as_json(explanation["request"])])


# The template that several requests were made from


class _WatchedSplitter(Splitter):
    """The live splitter, which also keeps how it took the last prompt apart."""

    last: LayoutMatch | None = None

    def fit(
        self,
        texts: list[str],
        memory: TeamPrompts,
        options: Prefix,
        traits: CacheTraits,
        conversation: ConversationKeys,
    ) -> LayoutMatch | None:
        self.last = super().fit(texts, memory, options, traits, conversation)
        return self.last

    def forget_conversations(self) -> None:
        """Known conversations would keep the layout that they had before anything was learned."""
        for memory in self.teams.values():
            memory.pins.clear()

    def learn(self, requests: Sequence[Request]) -> None:
        """Learn the template here, for requests whose rule does not turn the prefix lever on."""
        memory = self.memory_of("", ())
        for number, request in enumerate([*requests, requests[0], requests[-1]]):
            if isinstance(request, Conversation) and (texts := request.system_texts()):
                self.fit(texts, memory, Prefix(), _PLAIN_BACKEND, (number, None))

    def template(self, *, is_hypothetical: bool) -> Json | None:
        if self.last is None:
            return None
        _, layout, values = self.last
        marks = [f"{{{{slot {number}}}}}" for number in range(1, len(values) + 1)]
        skeleton = "".join(a + b for a, b in zip(layout.literals, [*marks, ""], strict=True))
        return {
            "skeleton": skeleton.split(PIECE_BREAK),
            "slots": [
                {"slot": number, "value": value, **_verdict(layout, placeholder)}
                for number, (value, placeholder) in enumerate(
                    zip(values, layout.placeholders, strict=True), 1
                )
            ],
            "move_volatile": not is_hypothetical,
        }


def _verdict(layout: PromptLayout, placeholder: Placeholder) -> Json:
    slot = placeholder.slot
    late_flags = (m.is_per_request for m in layout.moves if m.start <= placeholder.start < m.end)
    if (is_per_request := next(late_flags, None)) is not None:
        seen = "with each request" if is_per_request else "with the user"
        reason = f"it changes {seen}" if slot else "it is known at first sight"
        return {"moves": True, "reason": reason}
    if slot and not slot.moves:
        return {"moves": False, "reason": "it has only a handful of values so far"}
    return {"moves": False, "reason": layout.why_not or "no stable text follows it"}


def _template_lines(template: Json) -> list[str]:
    lines = ["The skeleton of the last request's system text:"]
    for number, piece in enumerate(template["skeleton"]):
        lines += ["  (next message)"] * (number > 0) + _abridged(piece.split("\n"))
    if not template["slots"]:
        return [*lines, "", "It has no slots."]
    lines += [
        "",
        "Its slots:" if template["move_volatile"] else "Its slots, with move_volatile on:",
    ]
    for slot in template["slots"]:
        verb = "moves" if slot["moves"] else "stays"
        lines.append(
            f"  {slot['slot']}  {verb}, since {slot['reason']}: {_cut(repr(slot['value']))}"
        )
    return lines


def _abridged(lines: list[str]) -> list[str]:
    slots = [0, *(at for at, line in enumerate(lines) if "{{slot " in line), len(lines) - 1]
    near = range(-_LINES_BESIDE_A_SLOT, _LINES_BESIDE_A_SLOT + 1)
    shown, last = [], -1
    for at in sorted({at + n for at in slots for n in near if 0 <= at + n < len(lines)}):
        if at > last + 1:
            shown.append(f"  ({at - last - 1} more lines)")
        shown.append(f"  | {lines[at] if at in slots[1:-1] else _cut(lines[at])}".rstrip())
        last = at
    return shown


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
