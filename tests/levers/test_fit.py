"""A request goes to another model only where that is safe, and arrives in a form that it takes."""

import pytest

from gateway.errors import GatewayError
from tests.support.gateway import levers
from tests.support.policies import Planning, assistant, system, tool, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROUTE = "route: {simple: small}"
ADAPTIVE = {"type": "adaptive"}
FUNCTION = {"type": "function", "name": "run", "parameters": {"type": "object"}}
TWO_VENDORS = "backends: {main: {kind: openai, url: 'http://a'}, b: {kind: vllm, url: 'http://b'}}"


def claudes(small, big="opus-4-8"):
    return Planning(
        ROUTE, kind="anthropic", big=f"name: claude-{big}", small=f"name: claude-{small}"
    )


def gpts(small, levers=""):
    return Planning(levers, kind="openai", big="name: gpt-6-astra", small=f"name: gpt-{small}")


def fallback(planning, path, **fields):
    """The plan for `small` as a fallback, or None if it is passed over."""
    first = planning.plan(path, **fields)
    try:
        return planning.planner.plan_again(first, first.levers, planning.policy.models["small"])
    except GatewayError:
        return None


def budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens}


def test_the_limit_and_the_thinking_budget_are_fitted_to_the_target():
    plan = claudes("haiku-4-5", "opus-4-6").plan(
        MESSAGES, max_tokens=128000, thinking=budget(90000)
    )
    body = plan.request.body
    assert (plan.model.name, body["max_tokens"], body["thinking"]) == (
        "small",
        64000,
        budget(48000),
    )


@pytest.mark.parametrize(("small", "is_moved"), [("haiku-4-5", False), ("haiku-5-5", True)])
def test_a_system_turn_goes_only_to_a_model_that_takes_one(small, is_moved):
    messages = [user("Hello"), system("Be kind.")]
    assert claudes(small).plan(MESSAGES, messages=messages).is_moved is is_moved
    assert bool(fallback(claudes(small), MESSAGES, messages=messages)) is is_moved


def test_adaptive_thinking_is_kept_with_all_that_depends_on_it():
    fields = {
        "thinking": ADAPTIVE | {"display": "summarized"},
        "output_config": {"effort": "medium"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    }
    plan = claudes("sonnet-4-6").plan(MESSAGES, **fields)
    assert plan.request.body.items() >= fields.items()
    assert plan.tags == {"route": "small"}
    plan = claudes("haiku-4-5").plan(MESSAGES, **fields)
    assert plan.request.body.keys().isdisjoint(fields)
    assert plan.tags == {"route": "small", "effort": "none"}


def test_a_budget_becomes_an_effort_on_a_model_that_takes_no_budget():
    sent = claudes("opus-4-8", "opus-4-5").sent(MESSAGES, thinking=budget(2000))
    assert (sent["thinking"], sent["output_config"]) == (ADAPTIVE, {"effort": "low"})


def test_thinking_that_is_off_stays_off_on_a_model_that_thinks_by_default():
    sent = claudes("sonnet-5").sent(
        MESSAGES, thinking={"type": "disabled"}, output_config={"effort": "low"}
    )
    assert sent["thinking"] == {"type": "disabled"}


def test_a_summary_is_still_asked_for_and_a_lower_effort_is_tagged():
    plan = fallback(gpts("5.1"), RESPONSES, reasoning={"effort": "xhigh", "summary": "auto"})
    assert plan.request.body["reasoning"] == {"effort": "high", "summary": "auto"}
    assert plan.tags == {"effort": "high"}


@pytest.mark.parametrize(
    "fields",
    [
        {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
        {"thread": {"type": "create"}},
        {"mcp_servers": [{"type": "url", "name": "m", "url": "https://mcp.example"}]},
        {"container": "container_1"},
        {"speed": "fast"},
        {"fallbacks": "default"},
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        {"output_config": {"task_budget": {"type": "tokens", "total": 50000}}},
        {"messages": [user("Hello"), {"role": "system", "output_config": {"effort": "low"}}]},
        {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_is_bound_to_the_provider_or_the_model_is_not_routed(fields):
    assert claudes("sonnet-5-5").plan(MESSAGES).is_moved
    assert not claudes("sonnet-5-5").plan(MESSAGES, **fields).is_moved


def test_a_servers_own_options_go_to_its_other_models_and_to_no_other_vendor():
    assert Planning(ROUTE, kind="vllm").plan(guided_choice=["a"], top_k=3).is_moved
    elsewhere = Planning(ROUTE, small="backend: b", extra=TWO_VENDORS)
    assert elsewhere.plan(top_k=3).is_moved
    assert not elsewhere.plan(guided_choice=["a"]).is_moved


def test_a_fallback_gets_an_unknown_field_or_a_built_in_tool_only_at_the_same_vendor():
    elsewhere = Planning(small="backend: b", extra=TWO_VENDORS)
    assert fallback(elsewhere, RESPONSES)
    for fields in ({"invented": 1}, {"tools": [{"type": "apply_patch"}]}):
        assert fallback(gpts("6-sol"), RESPONSES, **fields).request.body.items() >= fields.items()
        assert not fallback(elsewhere, RESPONSES, **fields)
    assert not fallback(gpts("6-sol"), RESPONSES, input=[{"type": "invented"}, user("Hi")])


def test_a_limit_of_chat_does_not_bar_a_fallback_on_responses(serve, backend):
    gateway = serve("fallback: [small]", kind="openai", small="name: gpt-6.2-sol")
    backend.will_answer({"error": {"message": "Slow down."}}, status=429)
    response = gateway.post(RESPONSES, tools=[FUNCTION])
    assert (levers(response)["fallback"], backend.last["model"]) == ("small", "gpt-6.2-sol")
    for name in ("6.2-sol", "6.1-terra"):
        assert fallback(gpts(name), CHAT, tools=[tool("f")]).request.api == "responses"


@pytest.mark.parametrize(
    ("path", "tools"),
    [
        (RESPONSES, [{"type": "apply_patch"}, {"type": "namespace", "tools": [FUNCTION]}]),
        (MESSAGES, [{"type": "bash_20250124", "name": "bash"}]),
    ],
)
def test_a_request_with_tools_that_the_client_runs_fails_over(serve, backend, path, tools):
    gateway = serve("fallback: [small]")
    backend.will_answer({"error": {"message": "Down."}}, status=503)
    assert levers(gateway.post(path, tools=tools))["fallback"] == "small"


@pytest.mark.parametrize(
    ("kind", "name", "words", "fits"),
    [
        ("openai", "gpt-5.6", 400_000, True),
        ("openai", "gpt-4o", 150_000, False),
        ("openai", "gpt-9", 400_000, True),
        ("anthropic", "claude-sonnet-4-6", 400_000, True),
        ("anthropic", "claude-opus-9", 400_000, True),
        ("anthropic", "claude-haiku-4-5", 150_000, True),
        ("anthropic", "claude-haiku-4-5", 400_000, False),
    ],
)
def test_only_a_context_that_is_known_to_be_too_small_bars_a_fallback(kind, name, words, fits):
    planning = Planning(kind=kind, small=f"name: {name}")
    assert bool(fallback(planning, CHAT, messages=[user("word " * words)])) is fits


def test_an_inline_file_does_not_use_up_a_teams_minute(serve):
    gateway = serve(extra="teams: {a: {keys: [key-a], limits: {tokens_per_minute: 50000}}}")
    file = {
        "type": "file",
        "file": {"file_data": "data:application/pdf;base64," + "QUJD" * 400_000},
    }
    for _ in range(2):
        assert gateway.chat(messages=[user([file])], stream=True).status_code == 200


CALL = {"type": "function_call", "call_id": "1", "name": "run", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "ok"}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "sealed"}
ROUNDS = [
    (RESPONSES, "input", [{"type": "reasoning", "encrypted_content": "sealed"}, CALL, RESULT]),
    (RESPONSES, "input", [{"type": "item_reference", "id": "rs_1"}, CALL, RESULT]),
    (
        MESSAGES,
        "messages",
        [
            assistant([THOUGHT, {"type": "tool_use", "id": "1", "name": "run", "input": {}}]),
            user([{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]),
        ],
    ),
]


@pytest.mark.parametrize(("path", "field", "round_"), ROUNDS)
def test_sealed_thinking_goes_back_to_the_tier_that_wrote_it(serve, backend, path, field, round_):
    gateway = serve(ROUTE, small="tools: true, reasoning: true")

    def answered_by(*turns):
        return gateway.post(path, **{field: list(turns)}).headers["x-gateway-model"]

    assert answered_by(user("Hi"), *round_) == "big"  # nothing says who wrote it
    assert answered_by(user("Hello")) == "small"
    assert answered_by(user("Hello"), *round_) == "small"
    assert backend.last[field] == [user("Hello"), *round_]
    assert answered_by(user("Hello"), *round_, assistant("Done."), user("Thanks!")) == "small"

    backend.will_answer({"error": {"message": "Down."}}, status=503)
    assert answered_by(user("Hello!")) == "big"
    assert answered_by(user("Hello!"), *round_) == "big"
