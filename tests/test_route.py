import pytest

from tests.support.gateway import levers
from tests.support.policies import Planning, assistant, system, tool, user

ROUTE = "route: {simple: small}"
SIMPLE = "What is the capital of France?"
HARD = "Prove that there are infinitely many primes."
IMAGE = [{"type": "text", "text": SIMPLE}, {"type": "image_url", "image_url": {"url": "data:,"}}]


def chosen(planning, *messages, **fields):
    return planning.plan(messages=list(messages or [user(SIMPLE)]), **fields).model.name


def test_a_simple_request_goes_small_and_a_hard_one_stays(serve, backend):
    gateway = serve(ROUTE)
    simple = gateway.chat(SIMPLE)
    assert (backend.last["model"], simple.headers["x-gateway-model"]) == ("small-upstream", "small")
    assert levers(simple) == {"route": "small"}
    hard = gateway.chat(HARD)
    assert (backend.last["model"], levers(hard)) == ("big-upstream", {})
    assert gateway.record(hard)["reasons"]["route"]


@pytest.mark.parametrize(
    ("fields", "able"),
    [
        ({"tools": [tool("f")]}, "tools: true"),
        ({"messages": [user(IMAGE)]}, "vision: true"),
        ({"messages": [system("word " * 9000), user(SIMPLE)]}, "context_tokens: 32000"),
        ({"max_tokens": 9000}, "context_tokens: 32000"),
    ],
)
def test_only_a_model_known_to_be_able_gets_the_request(fields, able):
    fields = {"messages": [user(SIMPLE)]} | fields
    assert Planning(ROUTE).plan(**fields).model.name == "big"
    assert Planning(ROUTE, small=able).plan(**fields).model.name == "small"


@pytest.mark.parametrize(
    "fields", [{"n": 2}, {"stop": ["x"]}, {"logprobs": True}, {"audio": {"format": "wav"}}]
)
def test_a_parameter_that_the_client_relies_on_is_never_just_dropped(fields):
    assert chosen(Planning(ROUTE, small="rejects: [n, stop, logprobs]"), **fields) == "big"


def test_what_the_small_model_rejects_is_removed():
    planning = Planning(ROUTE, kind="openai", big="reasoning: true", small="rejects: [n, seed]")
    sent = planning.sent(
        reasoning_effort="high", verbosity="low", n=1, seed=1, max_tokens=9, top_p=1
    )
    assert sent.keys() - {"model", "messages"} == {"max_completion_tokens", "top_p"}


def test_a_small_reasoning_model_gets_an_effort_that_it_knows_and_no_sampling():
    planning = Planning(ROUTE, kind="openai", big="name: gpt-5.1", small="name: gpt-5-mini")
    sent = planning.sent(reasoning_effort="none", temperature=0.2)
    assert (sent["reasoning_effort"], "temperature" in sent) == ("minimal", False)


def test_vendor_fields_and_missing_apis_keep_a_request_from_another_vendor():
    backends = (
        "backends: {main: {kind: vllm, url: 'http://a'}, other: {kind: gemini, url: 'http://b'}}"
    )
    planning = Planning(ROUTE, small="backend: other", extra=backends)
    assert chosen(planning) == "small"
    assert chosen(planning, top_k=4) == "big"
    assert planning.plan("/v1/responses").model.name == "big"


def test_a_follow_up_to_a_hard_turn_stays_large():
    assert (
        chosen(Planning(ROUTE), user(HARD), assistant("..."), user("What about the next?")) == "big"
    )


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_the_other_apis_are_routed_too(path):
    assert Planning(ROUTE).plan(path).model.name == "small"
