"""The providers' own ways to be faster, and what they cost."""

import pytest

from tests.support import events
from tests.support.backend import HANG_UP, Reply
from tests.support.gateway import levers
from tests.support.policies import Planning, assistant, parse, policy_text, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GPT = {"kind": "openai", "big": "name: gpt-5.2"}
CLAUDE = {"kind": "anthropic", "big": "name: claude-opus-5"}
LONG = "A rule of the house. " * 400


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_speed_is_asked_for_in_each_providers_terms(serve, backend, path):
    assert levers(serve("speed: fast", **GPT).post(path))["speed"] == "fast"
    assert backend.last["service_tier"] == "priority"
    serve("speed: fast", **CLAUDE).post(path)
    assert backend.last["speed"] == "fast"
    assert "fast-mode" in backend.model_calls[-1].headers["anthropic-beta"]


def test_the_levers_step_aside_for_a_backend_without_them_and_for_the_clients_choice():
    rule = "speed: fast, verbosity: low, prefix: {cache_for: 1h, cache_key: false}"
    assert Planning(rule, kind="ollama").sent() == Planning(kind="ollama").sent()
    chosen = {"service_tier": "flex", "verbosity": "high", "prompt_cache_retention": "in_memory"}
    assert Planning(rule, **GPT).sent(**chosen).items() >= chosen.items()


def test_a_full_fast_tier_does_not_fail_the_request(serve, backend):
    backend.will_answer({"error": {"type": "rate_limit_error", "message": "Full."}}, status=429)
    reply = serve("speed: fast", **CLAUDE).post(MESSAGES)
    assert (reply.status_code, levers(reply)["speed"]) == (200, "skipped")
    assert "speed" not in backend.last


def test_verbosity_and_the_longer_cache():
    gpt = Planning("verbosity: low, prefix: {cache_for: 2h}", **GPT)
    assert gpt.sent().items() >= {"verbosity": "low", "prompt_cache_retention": "24h"}.items()
    assert gpt.sent(RESPONSES)["text"] == {"verbosity": "low"}
    newer = Planning("prefix: {cache_for: 2h}", kind="openai", big="name: gpt-5.6-sol")
    assert newer.sent(RESPONSES)["prompt_cache_options"]["ttl"] == "12h"
    marked = [{"type": "text", "text": LONG, "cache_control": {"type": "ephemeral"}}]
    sent = Planning("prefix: {cache_for: 1h}", **CLAUDE).sent(MESSAGES, system=marked)
    assert sent["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}


def test_a_budget_takes_the_fast_tier_first_and_a_conversation_keeps_its_tier(serve, backend):
    backend.routes["/chat/completions"] = lambda request: Reply(
        stream=[0 if request.json.get("service_tier") else 0.15, *events.chat_stream("Hi")]
    )
    gateway = serve("budget: {ttft: 100ms, steps: [faster_model, fast_tier], model: small}", **GPT)

    def tier(*turns):
        gateway.chat(messages=list(turns))
        (call,) = [call for call in backend.model_calls if call.json["messages"] == list(turns)][:1]
        return call.json.get("service_tier")

    assert tier(user("First")) is None
    late = next(n for n in range(8) if tier(user(f"Question {n}")))
    assert tier(user(f"Question {late}"), assistant("Hi"), user("More")) == "priority"
    assert tier(user("First"), assistant("Hi"), user("More")) is None


@pytest.mark.parametrize(
    ("kind", "name", "facts"),
    [
        ("anthropic", "claude-opus-5-5", {"default_effort": "medium"}),
        ("anthropic", "claude-haiku-5-5", {"default_effort": "medium"}),
        ("gemini", "gemini-3-flash", {"max_output_tokens": 65_536}),
        ("openai", "gpt-5", {"max_input_tokens": 272_000, "cache_lifetime": 86_400}),
        ("openai", "gpt-6.2-sol", {"max_input_tokens": 922_000}),
    ],
)
def test_model_facts(kind, name, facts):
    profile = parse(policy_text(kind=kind, big=f"name: {name}")).model("big").profile
    assert {fact: getattr(profile, fact) for fact in facts} == facts


# Cost


def spent(gateway):
    return gateway.report()["a"]["cost"]["total"]


def test_writes_to_the_one_hour_cache_cost_twice_the_input(serve, backend):
    written = {"cache_creation_input_tokens": 100_000, "input_tokens": 0, "output_tokens": 0}
    written["cache_creation"] = {"ephemeral_1h_input_tokens": 100_000}
    ending = events.message_end(output_tokens=0)
    backend.will_stream(events.message_start(**written), *events.text_block(0, "Hi"), *ending)
    (gateway := serve(kind="anthropic", big="name: claude-sonnet-4-5")).post(MESSAGES)
    assert spent(gateway) == pytest.approx(0.60)


@pytest.mark.parametrize(
    ("tier", "dollars"), [("default", 1.25), ("priority", 2.5), ("flex", 0.625)]
)
def test_the_tier_that_served_sets_the_price(serve, backend, tier, dollars):
    usage = {"prompt_tokens": 100_000, "completion_tokens": 0}
    last = events.chunk([], usage=usage, service_tier=tier)
    backend.will_stream(events.delta(content="Hi"), events.delta("stop"), last, events.DONE)
    (gateway := serve("speed: fast", kind="openai", big="name: gpt-5")).chat()
    assert spent(gateway) == pytest.approx(dollars / 10)


def test_embeddings_and_a_call_that_broke_off_are_priced(serve, backend):
    gateway = serve(big="price: {input: 1000000, output: 1000000}")
    backend.will_answer({"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 7}})
    gateway.post("/v1/embeddings", model="big", input="Hello")
    assert spent(gateway) == 7
    backend.will_stream(events.delta(content="word " * 80), 0.02, HANG_UP)
    gateway.chat(stream=True)
    assert 7 + 100 <= spent(gateway) < 7 + 130


def test_gemini_names_with_their_prefix_are_priced(serve):
    (gateway := serve(kind="gemini", big="name: models/gemini-2.5-flash")).chat()
    assert spent(gateway) > 0
