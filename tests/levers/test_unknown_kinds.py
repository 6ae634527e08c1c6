"""Whatever the gateway does not know reaches the backend unchanged and in place, under any levers.

Each case is an agent's request with unknown items, blocks, tools and fields planted at random.
Every turn and every planted thing holds a label such as `@7@`, by which its place can be followed.
"""

import contextlib
import copy
import itertools
import json
import random
import re

import pytest
import yaml

from gateway.errors import GatewayError
from gateway.policy.catalog import CATALOG, EDITS
from tests.support.gateway import levers
from tests.support.policies import Planning

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
RULES, CASES = 12, 45
BACKENDS = [
    (CHAT, "openai", "gpt-5.2", "gpt-5-mini"),
    (CHAT, "vllm", "gpt-oss-120b", "qwen"),
    (RESPONSES, "openai", "gpt-6-sol", "gpt-4.1-mini"),
    (MESSAGES, "anthropic", "claude-opus-4-8", "claude-haiku-4-5"),
    (MESSAGES, "sglang", "glm", "qwen"),
]
# How to switch each lever of the catalog on. Where there are several ways, one is drawn.
SETTINGS = {
    "route": ["route: {simple: small}", "route: {simple: small, simple_effort: none}"],
    "effort": ["max_effort: none", "max_effort: low"],
    "cap": ["max_tokens: 300", "{max_tokens: 300, reasoning_headroom: 100}"],
    "brevity": ["brevity: Be brief."],
    "trim": ["trim: {max_input_tokens: 4500}"],
    "selection": ["trim: {select: true}"],
    "moved-lines": ["prefix: {move_volatile: true}"],
    "retrieval": ["retrieval: {source: search, timeout: 20s}"],
    "rerank": ["retrieval: {source: search, timeout: 20s, rerank: {backend: main, model: r}}"],
    "budget": ["budget: {ttft: 1ms}"],
    "prefix": ["prefix: {markers: true}"],
    "cache-for": ["prefix: {cache_for: 2h}"],
    "speed": ["speed: fast"],
    "verbosity": ["verbosity: low"],
    "parallel-tools": ["parallel_tools: true"],
    "summary": ["reasoning_summary: true"],
    "moderation": ["moderation: {backend: main, timeout: 20s}"],
    "cache": ["cache: {ttl: 5m}"],
    "prefetch": ["{prefetch: true, retrieval: {source: search, timeout: 20s}}"],
    "stream": ["stream: require"],
    "jobs": ["jobs: true"],
    "hedge": ["hedge: {after: 20s}"],
    "fallback": ["fallback: [small]"],
}
CLOCK = "Current time: 2026-03-04 09:15:07"
HANDBOOK = "Answer from the handbook. " * 220
ANSWER = "That is all there is to it. " * 130
LOG = "\n\n".join(f"Shelf {n} holds {n * 7} crates of plain goods." for n in range(300))
LOG += "\n\nThe capital of France is Paris."
LABEL = re.compile(r"@\d+@")


def draw_rule(rng, *, share):
    rule = {}
    for name in CATALOG:
        if name in SETTINGS and rng.random() < share:
            for key, value in yaml.safe_load(rng.choice(SETTINGS[name])).items():
                rule[key] = rule.get(key, {}) | value if isinstance(value, dict) else value
    return rule


class Case:
    def __init__(self, path, rng):
        self.path, self.rng, self._numbers = path, rng, itertools.count()
        self.planted = []
        self.is_long = rng.random() < 0.5
        self.body = {"model": "big", "stream": True} | self._options()
        self.body["tools"] = [self._function(name) for name in ("zoom", "add", "mix")]
        self.turns = self.body["input" if path == RESPONSES else "messages"] = self._turns()
        holders = list(self.holders())
        lists = [h[k] for h in holders for k in ("content", "output", "system") if is_list(h, k)]
        plants = [
            lambda: rng.choice(holders).update(self._field()),
            lambda: rng.choice(holders[:4]).update(self._field()),
            lambda: self._insert(self.turns, self._item()),
            lambda: self.turns.insert(rng.randrange(2), self._item()),
            lambda: self._insert(rng.choice(lists), self._thing(text=LOG[:9000], content=CLOCK)),
            lambda: self._insert(self.body["tools"], self._thing(name="new")),
        ]
        for plant in rng.choices(plants, k=rng.choice([0, 1, 1, 2, 5])):
            plant()

    def _label(self):
        return f"@{next(self._numbers)}@"

    def _thing(self, **fields):
        """Its keys are in no usual order, and it has fields that known kinds have too."""
        kind = self.rng.choice(["invented", "invented_call", "invented_call_output"])
        kept = {name: value for name, value in fields.items() if self.rng.random() < 0.6}
        thing = {"z": self._label(), "type": kind, "a": {"y": [1.5, None], "b": "é"}, **kept}
        self.planted.append(thing)
        return thing

    def _field(self):
        return {f"invented_{len(self.planted)}": self._thing()}

    def _item(self):
        item = self._thing(content=self.rng.choice([CLOCK, [self._text(CLOCK)]]))
        role = self.rng.choice(["system", "user", "assistant", "narrator", None])
        if role or self.path != RESPONSES:
            item["role"] = role or "narrator"
        return item

    def _insert(self, entries, entry):
        entries.insert(self.rng.randint(0, len(entries)), entry)

    def holders(self):
        """Every object that can be given a field, the options first."""
        yield self.body
        yield from (value for value in self.body.values() if isinstance(value, dict))
        for holder in (*self.turns, *self.body["tools"], *self.body.get("system", ())):
            yield holder
            yield from (holder[k] for k in ("function",) if k in holder)
            for key in ("content", "output", "tool_calls"):
                yield from holder[key] if is_list(holder, key) else ()

    def _options(self):
        if self.path == CHAT:
            return {"reasoning_effort": "high", "stream_options": {"include_usage": True}}
        if self.path == RESPONSES:
            return {"reasoning": {"effort": "high"}, "text": {"verbosity": "low"}, "store": False}
        budget = {"type": "enabled", "budget_tokens": 3000}
        return {
            "max_tokens": 5000,
            "thinking": self.rng.choice([{"type": "adaptive"}, budget]),
            "output_config": {"effort": "high"},
            "system": [self._text(CLOCK), self._text(HANDBOOK)],
        }

    def _function(self, name):
        if self.path == MESSAGES:
            return {"input_schema": {"type": "object"}, "name": name}
        function = {"parameters": {"type": "object"}, "name": name}
        return {"type": "function"} | ({"function": function} if self.path == CHAT else function)

    def _text(self, text):
        return {"type": "input_text" if self.path == RESPONSES else "text", "text": text}

    def _turns(self):
        turns = []
        if self.path != MESSAGES:
            turns += [{"role": "system", "content": c} for c in (CLOCK, [self._text(HANDBOOK)])]
        for _ in range(4 if self.is_long else 0):
            turns.append({"role": "user", "content": [self._text("Hello")]})
            turns.append({"role": "assistant", "content": f"{self._label()} {ANSWER}"})
        turns.append({"role": "user", "content": [self._text("What is the capital of France?")]})
        return turns + (self._round() if self.rng.random() < 0.5 else [])

    def _round(self):
        label, result = self._label(), [self._text("Paris" if self.is_long else LOG[-9500:])]
        if self.path == RESPONSES:
            call = {"type": "function_call", "call_id": label, "name": "add", "arguments": "{}"}
            return [call, {"type": "function_call_output", "call_id": label, "output": result}]
        if self.path == CHAT:
            call = {"id": label, "type": "function", "function": {"name": "add", "arguments": "{}"}}
            answer = {"role": "tool", "tool_call_id": label, "content": result}
            return [{"role": "assistant", "tool_calls": [call]}, answer]
        call = {"type": "tool_use", "id": label, "name": "add", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": label, "content": result}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


def is_list(holder, key):
    return isinstance(holder.get(key), list)


def planted_in(value, path=()):
    """Each planted thing as text, with the keys that lead to it and the function that holds it."""
    if isinstance(value, list):
        for at, entry in enumerate(value):
            is_known_tool = path == ("tools",) and "z" not in entry
            name = entry.get("function", entry)["name"] if is_known_tool else at
            yield from planted_in(entry, (*path, name) if path == ("tools",) else path)
    elif isinstance(value, dict) and "z" in value:
        yield repr(path), json.dumps(value)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from planted_in(inner, (*path, key))


def assert_kept(case, sent):
    expected = sorted(planted_in(case.body))
    assert len(expected) == len(case.planted)
    assert sorted(planted_in(sent)) == expected
    for name in ("system", "messages", "input"):  # turns may be dropped, but none changes places
        order = iter(LABEL.findall(json.dumps(case.body.get(name))))
        assert all(label in order for label in LABEL.findall(json.dumps(sent.get(name))))


def models(big, small):
    able = "tools: true, context_tokens: 200000"
    return {"big": f"name: {big}, reasoning: true", "small": f"name: {small}, {able}"}


def test_every_lever_that_touches_a_request_is_tried():
    assert {n for n, row in CATALOG.items() if row.is_edit or row.changes_answer} <= SETTINGS.keys()


@pytest.mark.parametrize(("path", "kind", "big", "small"), BACKENDS)
def test_the_unknown_reaches_the_backend_as_it_was(serve, backend, path, kind, big, small):
    rng = random.Random(f"{path} {kind}")
    teams = {f"t{n}": draw_rule(rng, share=1 if n < 2 else 0.5) for n in range(RULES)}
    policy = {
        "teams": {team: {"keys": [f"key-{team}"]} for team in teams},
        "rules": [{"name": team, "match": {"team": team}} | rule for team, rule in teams.items()],
    }
    gateway = serve(kind=kind, extra=yaml.safe_dump(policy), **models(big, small))
    acted = set()
    for number in range(CASES):
        case, team = Case(path, rng), rng.choice(list(teams))
        response = gateway.post(path, key=f"key-{team}", **case.body)
        if levers(response).get("trim") == "refused":  # since what is unknown counts too
            assert "trim.max_input_tokens" in response.text
            continue
        assert response.status_code == 200, (number, response.text)
        tags = levers(response)
        if tags.get("cache") != "hit":
            assert_kept(case, backend.last)
        if case.planted:
            assert "route" not in tags, number
        acted |= {tag for tag, value in tags.items() if value != "skipped"}
    never_acts = {"parallel_tools"} if path == MESSAGES else {"summary"} if path == CHAT else set()
    never_acts |= {"speed", "verbosity", "cache_for"} if path != CHAT or kind != "openai" else set()
    assert {row.tag for row in EDITS.values()} - never_acts <= acted


@pytest.mark.parametrize(("path", "kind", "big", "small"), BACKENDS)
def test_no_plan_changes_the_clients_own_request(path, kind, big, small):
    rng = random.Random(f"{path} {kind}")
    rule = draw_rule(rng, share=1) | {"trim": {"max_input_tokens": 12000, "select": True}}
    planning = Planning(json.dumps(rule)[1:-1], kind=kind, **models(big, small))
    for _ in range(8):
        body = Case(path, rng).body
        before = copy.deepcopy(body)
        plan = planning.plan(path, **body)
        plan.request.outgoing(plan.model.profile, stream=True)
        assert json.dumps(plan.origin.request.body, sort_keys=True) == json.dumps(
            before, sort_keys=True
        )
        assert json.dumps(body) == json.dumps(before)


READ_FIELDS = """type role content output text tools tool tool_changes function source system
    messages input reasoning thinking output_config effort configuration_update context_management
    edits fallbacks thread prompt tool_choice tool_calls environment clear_at speed""".split()


def junk(rng, depth=2):
    plain = [None, True, 7, "", "system", "text", "configuration_update", "tool_result", "adaptive"]
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(plain)
    values = [junk(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if rng.random() < 0.5 else {rng.choice(READ_FIELDS): value for value in values}


@pytest.mark.parametrize(("path", "kind", "big", "small"), BACKENDS)
def test_a_field_of_any_shape_is_planned_or_refused_by_name(path, kind, big, small):
    rng = random.Random(f"{path} {kind}")
    planning = Planning(json.dumps(draw_rule(rng, share=1))[1:-1], kind=kind, **models(big, small))
    planned = 0
    for _ in range(CASES):
        case = Case(path, rng)
        for holder in rng.sample([case.body, *case.holders()], 2):
            holder[rng.choice(READ_FIELDS)] = junk(rng)
        with contextlib.suppress(GatewayError):
            plan = planning.plan(path, **case.body)
            assert plan.origin.request.has_side_effects in (True, False)
            assert plan.origin.request.estimated_tokens(100_000) > 0
            planned += 1
            planning.planner.plan_again(plan, plan.levers, planning.policy.models["small"])
    assert planned > CASES / 2
