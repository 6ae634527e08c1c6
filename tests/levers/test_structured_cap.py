"""A cap of their own for the answers that a program will parse."""

import json

import pytest

from gateway.wire.request import LIMIT_FIELDS
from tests.support import events
from tests.support.backend import Reply, usual_reply
from tests.support.gateway import REQUESTS, eventually, levers
from tests.support.policies import Planning, tool, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PLAIN = "max_tokens: 100, max_structured_tokens: false"
BOTH = "max_tokens: 100, max_structured_tokens: 900"
SCHEMA = {"type": "json_schema", "name": "x", "schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "f", "parameters": {}}
ADDITIONAL_TOOLS = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}

STRUCTURED = [
    (CHAT, {"response_format": {"type": "json_object"}}),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}),
    (CHAT, {"tools": [tool("f")]}),
    (CHAT, {"functions": [tool("f")["function"]]}),
    (CHAT, {"json_schema": {}}),
    (CHAT, {"structured_outputs": {"json": {"type": "object"}}}),
    (CHAT, {"tools": [tool("f")], "tool_choice": "none", "guided_json": {"type": "array"}}),
    (RESPONSES, {"text": {"format": SCHEMA}}),
    (RESPONSES, {"tools": [{"type": "apply_patch"}]}),
    (RESPONSES, {"input": [ADDITIONAL_TOOLS, user("Hello")]}),
    (RESPONSES, {"prompt": {"id": "pmpt_1"}}),
    (MESSAGES, {"output_config": {"format": SCHEMA}}),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}]}),
    ("/v1/completions", {"response_format": {"type": "json_object"}}),
]
PROSE = [
    (CHAT, {}),
    (CHAT, {"response_format": {"type": "text"}, "tools": []}),
    (CHAT, {"response_format": "json", "json_schema": None}),
    (CHAT, {"tools": [tool("f")], "tool_choice": "none"}),
    (CHAT, {"functions": [tool("f")["function"]], "function_call": "none"}),
    (RESPONSES, {"text": {"format": {"type": "text"}, "verbosity": "low"}}),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "none"}}),
    ("/v1/completions", {"tools": [tool("f")]}),
]


def limit(rule, path=CHAT, kind="generic", **fields):
    sent = Planning(rule, kind=kind).sent(path, **fields)
    return next((sent[name] for name in LIMIT_FIELDS if name in sent), None)


@pytest.mark.parametrize(("path", "fields"), STRUCTURED)
def test_json_and_tool_calls_get_their_own_cap(path, fields):
    assert limit(BOTH, path, **fields) == 900
    assert limit("max_tokens: 100", path, **fields) == min(
        16_384, REQUESTS[path].get("max_tokens", 16_384)
    )
    assert limit("max_tokens: 100, max_structured_tokens: false", path, **fields) == 100


@pytest.mark.parametrize(("path", "fields"), PROSE)
def test_prose_keeps_the_cap(path, fields):
    assert limit(BOTH, path, **fields) == 100


def test_it_takes_the_caps_place_whatever_the_cap_is():
    tools = [tool("f")]
    assert limit("max_tokens: 900, max_structured_tokens: 50", tools=tools) == 50
    assert limit("max_structured_tokens: 50", tools=tools) == 50
    assert limit("max_structured_tokens: 50") is None
    assert limit(BOTH, tools=tools, max_tokens=300) == 300
    assert limit(f"{BOTH}, reasoning_headroom: 7", tools=tools, reasoning_effort="low") == 907


def test_json_mode_counts_where_a_translation_puts_it_into_words():
    assert limit(BOTH, kind="anthropic", response_format={"type": "json_object"}) == 900


def test_the_header_names_the_cap_that_applied(serve):
    gateway = serve(BOTH)
    assert levers(gateway.chat(tools=[tool("f")])) == {"cap": "900"}
    assert levers(gateway.chat()) == {"cap": "100"}


@pytest.mark.parametrize(
    ("rule", "fields", "flags"),
    [
        (PLAIN, {"tools": [tool("f")]}, {"structured", "plain_cap_on_structured"}),
        (PLAIN, {"tools": [tool("f")], "max_tokens": 50}, {"structured"}),
        ("max_tokens: 100", {"tools": [tool("f")]}, {"structured"}),
        (BOTH, {"tools": [tool("f")]}, {"structured"}),
        ("max_tokens: 100", {}, set()),
    ],
)
def test_the_record_tells_of_a_structured_answer_under_the_plain_cap(serve, rule, fields, flags):
    gateway = serve(rule)
    assert {
        name for name in gateway.record(gateway.chat(**fields)) if "structured" in name
    } == flags


def test_a_budget_lowers_the_cap_of_prose_and_leaves_the_structured_one(serve, backend):
    slow = [part for _ in range(12) for part in (events.delta(content=" word"), 0.005)]
    usage = {"prompt_tokens": 12, "completion_tokens": 12}
    backend.routes["/completions"] = Reply(stream=[*slow, *events.ending(usage=usage)])
    gateway = serve(f"{BOTH}, budget: {{total: 50ms, steps: lower_cap}}")
    eventually(lambda: levers(gateway.chat()).get("budget") == "lower_cap")
    assert levers(gateway.chat(tools=[tool("f")])) == {"cap": "900"}


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"tools": [tool("f")]}]
)
def test_a_plain_cap_leaves_a_long_structured_answer_whole(serve, backend, fields):
    words = json.dumps({"words": ["word"] * 600}).split(" ")
    backend.routes["/completions"] = lambda call: Reply(
        stream=events.chat_stream(*words[: call.json["max_tokens"]])
    )
    choice = serve("max_tokens: 400").chat(**fields).json()["choices"][0]
    assert len(json.loads(choice["message"]["content"])["words"]) == 600


def test_the_generous_default_does_not_keep_a_request_from_a_small_model():
    planning = Planning("max_tokens: 100, route: {simple: small}", small="tools: true")
    assert planning.plan(tools=[tool("f")]).model.name == "small"


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"audio": {"voice": "alloy"}}])
def test_a_backend_with_a_lower_limit_than_the_default_still_answers(serve, backend, fields):
    too_high = Reply({"error": {"message": "Range of max_tokens should be [1, 8192]"}}, status=400)
    backend.routes["/completions"] = lambda call: (
        too_high if call.json.get("max_tokens", 0) > 8192 else usual_reply(call)
    )
    gateway = serve("max_tokens: 400")
    assert [gateway.chat(tools=[tool("f")], **fields).status_code for _ in range(3)] == [200] * 3
    assert len(backend.model_calls) == (6 if "audio" in fields else 4)
    assert (gateway.chat().status_code, backend.last["max_tokens"]) == (200, 400)
