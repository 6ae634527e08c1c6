import itertools

import pytest

from gateway.policy.profiles import EFFORTS, known_kinds
from gateway.wire.reasoning import effort_in_force
from tests.support.gateway import REQUESTS
from tests.support.policies import Planning, tool

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
TOOLS = {"tools": [tool("f")]}
ADAPTIVE = {"thinking": {"type": "adaptive"}}


def effort(level):
    return {"reasoning_effort": level}


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


def thinking(on):
    return {"chat_template_kwargs": {"enable_thinking": on}}


@pytest.mark.parametrize(
    ("kind", "model", "ceiling", "asked", "sent"),
    [
        ("openai", "reasoning: true", "low", effort("high"), effort("low")),
        ("openai", "reasoning: true", "low", {}, effort("low")),
        ("openai", "reasoning: true", "low", effort("minimal"), effort("minimal")),
        ("openai", "reasoning: true", "high", {}, {}),
        ("openai", "reasoning: true", "none", {}, effort("low")),
        ("openai", "reasoning: true", "none", effort("minimal"), effort("minimal")),
        ("openai", "reasoning: true, efforts: [none, low]", "none", {}, effort("none")),
        ("openai", "name: gpt-4o", "low", {}, {}),
        ("openai", "name: gpt-5", "none", {}, effort("minimal")),
        ("openai", "name: gpt-5.1", "low", {}, {}),
        ("openai", "name: gpt-5.4", "low", {}, {}),
        ("openai", "name: gpt-5.5", "low", {}, effort("low")),
        ("openai", "name: gpt-5.6", "minimal", {}, effort("none")),
        ("openai", "name: gpt-5.6, apis: chat", "low", TOOLS, TOOLS | effort("none")),
        ("openai", "name: gpt-5.4", "low", TOOLS, TOOLS),
        ("openai", "name: gpt-6-astra, apis: chat", "low", TOOLS, TOOLS),
        ("vllm", "reasoning: true", "low", {}, {}),
        ("vllm", "reasoning: true", "low", thinking(False), thinking(False)),
        ("vllm", "reasoning: true", "low", thinking(True), thinking(True) | effort("low")),
        ("vllm", "reasoning: true", "none", thinking(True), thinking(False) | effort("none")),
        ("vllm", "reasoning: true, default_effort: high", "low", {}, effort("low")),
        (
            "vllm",
            "reasoning: true",
            "low",
            {"thinking_token_budget": 9000},
            {"thinking_token_budget": 2048},
        ),
        ("ollama", "", "low", {}, {}),
        ("ollama", "name: 'gpt-oss:20b'", "none", {}, effort("low")),
        ("sglang", "reasoning: true", "low", effort(0.9), effort(0.9)),
        ("deepseek", "reasoning: true", "medium", {}, effort("low")),
        ("deepseek", "reasoning: true", "medium", effort("medium"), effort("low")),
        ("deepseek", "reasoning: true", "none", effort("max"), {"thinking": {"type": "disabled"}}),
        (
            "openrouter",
            "",
            "low",
            {"reasoning": {"effort": "high", "exclude": True}},
            {"reasoning": {"effort": "low", "exclude": True}},
        ),
        ("gemini", "name: gemini-3.7-flash", "minimal", {}, effort("low")),
        ("anthropic", "name: claude-haiku-4-5", "low", {}, {}),
        ("anthropic", "name: claude-haiku-4-5", "low", budget(4000), budget(2048)),
        ("anthropic", "name: claude-haiku-4-5", "none", budget(4000), {}),
        (
            "anthropic",
            "name: claude-opus-4-7",
            "low",
            ADAPTIVE,
            ADAPTIVE | {"output_config": {"effort": "low"}},
        ),
        ("anthropic", "name: claude-sonnet-5", "none", {}, {"thinking": {"type": "disabled"}}),
        (
            "anthropic",
            "name: claude-sonnet-5-5",
            "none",
            ADAPTIVE,
            {"thinking": {"type": "between_tools"}},
        ),
        (
            "anthropic",
            "name: claude-sonnet-5-5",
            "minimal",
            {},
            {"thinking": {"type": "between_tools"}},
        ),
        ("anthropic", "name: claude-opus-5-5", "none", {}, {"output_config": {"effort": "low"}}),
    ],
)
def test_the_ceiling_in_each_backends_terms(kind, model, ceiling, asked, sent):
    path = MESSAGES if kind == "anthropic" else CHAT
    planning = Planning(f"max_effort: {ceiling}", kind=kind, big=model)
    assert planning.sent(path, **asked) == REQUESTS[path] | sent


def test_responses_keeps_its_other_reasoning_options():
    planning = Planning("max_effort: low", kind="openai", big="name: gpt-6-astra")
    sent = planning.sent(
        "/v1/responses", reasoning={"summary": "auto"}, tools=[{"type": "function"}]
    )
    assert sent["reasoning"] == {"summary": "auto", "effort": "low"}


def test_a_ceiling_that_cannot_apply_says_so():
    assert Planning("max_effort: low", kind="vllm", big="reasoning: true").plan().tags == {
        "effort": "skipped"
    }


@pytest.mark.parametrize("kind", [kind for kind in known_kinds() if kind != "anthropic"])
def test_effort_is_never_raised_and_thinking_never_switched_on(kind):
    requests = [{}, thinking(False), {"thinking": {"type": "disabled"}}, *map(effort, EFFORTS)]
    for ceiling, reasons in itertools.product(EFFORTS, (True, False)):
        planning = Planning(f"max_effort: {ceiling}", kind=kind, big=f"reasoning: {reasons}")
        profile = planning.policy.model("big").profile
        for asked in requests:
            before, after = (
                effort_in_force(body, profile) for body in (asked, planning.sent(**asked))
            )
            assert after in (before, "none") or EFFORTS.index(after) < EFFORTS.index(before)
