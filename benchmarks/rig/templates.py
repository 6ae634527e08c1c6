"""System-prompt templates with sample values, and planning their requests without a server."""

import json
import os
import random
import re
from pathlib import Path
from typing import Any

from gateway.policy.loader import parse_policy
from gateway.proxy.planner import Planner
from gateway.records.timeline import Timeline
from gateway.settings import Settings
from gateway.wire.chat.request import ChatRequest

Messages = list[dict[str, str]]
Template = dict[str, Any]

SLOT = re.compile(r"\{\{(\w+)\}\}")
_DUTIES = ["Confirm", "Explain", "Never guess", "Double-check", "Write down", "Ask about", "Quote"]
_THINGS = ["the price", "the deadline", "any refund", "the address", "each option", "the reference"]
_TIMES = [
    "before you answer",
    "when it is unclear",
    "if asked twice",
    "at the end",
    "in every case",
]


def handbook(characters: int, seed: int = 0) -> str:
    """Stable rules, to put where a template says `{{RULES}}`."""
    chance, rules = random.Random(seed), []
    while sum(map(len, rules)) < characters:
        duty, thing, time = map(chance.choice, (_DUTIES, _THINGS, _TIMES))
        rules.append(f"- {duty} {thing} {time}, as policy {len(rules) + 1} requires.")
    return "\n".join(rules)


def values_for(template: Template, user: int, request: int) -> dict[str, str]:
    return {
        name: slot["samples"][
            (user if slot["changes"] == "user" else request) % len(slot["samples"])
        ]
        for name, slot in template["values"].items()
    }


def filled(template: Template, values: dict[str, str]) -> list[str]:
    """Each system message. A slot with no value is left empty."""
    pieces = template["template"]
    pieces = [pieces] if isinstance(pieces, str) else pieces
    return [SLOT.sub(lambda slot: values.get(slot[1], ""), piece) for piece in pieces]


def opening(pieces: list[str], question: str) -> Messages:
    systems = [{"role": "system", "content": piece} for piece in pieces]
    return [*systems, {"role": "user", "content": question}]


def as_text(messages: Messages) -> str:
    return "".join(f"<{message['role']}>{message['content']}\n" for message in messages)


def longest_shared(text: str, earlier: list[str]) -> str:
    return max((os.path.commonprefix([text, other]) for other in earlier), key=len)  # noqa: RUF071


class Worker:
    """One planner under a policy that moves slots."""

    def __init__(self, *, late_system: bool = False, **prefix: Any) -> None:
        policy = {
            "version": 1,
            "backends": {"main": {"url": "http://127.0.0.1:9/v1"}},
            "models": {"m": {"backend": "main", "late_system": late_system}},
            "defaults": {"prefix": {"move_volatile": True, **prefix}},
        }
        self.policy = parse_policy(json.dumps(policy).encode(), Path("policy.yaml"), Settings())
        self.planner = Planner()

    def plan(self, messages: Messages, timeline: Timeline | None = None) -> Any:
        policy, request = self.policy, ChatRequest({"model": "m", "messages": messages})
        levers, timeline = policy.rules[-1].levers, timeline or Timeline.unrecorded()
        return self.planner.plan(policy, "default", levers, policy.model("m"), request, timeline)

    def sent(self, messages: Messages) -> Messages:
        return list(self.plan(messages).request.items)
