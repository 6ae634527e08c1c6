import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.levers.route import built_in
from gateway.levers.route.lever import Router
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


LOCK_FREE = "I can rewrite the scheduler as a lock-free queue, and prove it. Shall I start?"


@pytest.mark.parametrize(
    ("offer", "reply", "model"),
    [
        *(
            (LOCK_FREE, reply, "big")
            for reply in ("yes", "Yes, please", "ok thanks", "do it", "👍")
        ),
        ("Shall I draft the contract, or debug the import first?", "the second", "big"),
        ("Here is `merge()`. Want the rest too?", "sure", "big"),
        (LOCK_FREE, "no thanks", "small"),
        (LOCK_FREE, "What time is it?", "small"),
        ("There is a table at seven. Shall I book it?", "yes", "small"),
    ],
)
def test_a_reply_is_as_hard_as_what_it_agrees_to(offer, reply, model):
    assert chosen(Planning(ROUTE), user("Hi"), assistant(offer), user(reply)) == model


def test_the_turns_after_such_a_reply_stay_large():
    turns = [assistant(LOCK_FREE), user("yes"), assistant("Done."), user("Thanks!")]
    assert chosen(Planning(ROUTE), *turns) == "big"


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


PASSAGE = (
    "The Harbour Bridge opened in 1932 after eight years of work. It was built by Dorman Long of "
    "Middlesbrough, and carries trains, cars and bicycles across the bay. Locals call it the "
    "Coathanger because of its arch. A climb to the top has been offered since 1998. "
)
ROOMY = "context_tokens: 200000"


@pytest.mark.parametrize(
    "question",
    [
        "Hello",
        "Hello!",
        "¡Gracias!",
        "What is your name?",
        "Where is my order 4711?",
        "What is 2+2?",
        "Could you please cancel my booking?",
        "What\u2019s the weather like in Zürich?",
        "Translate 'good morning' into French.",
        f"{PASSAGE}\n\nWhen did the bridge open?",
        f"According to the text below, who built the bridge?\n\n{PASSAGE * 300}",
        f"Passage: {PASSAGE * 4}\n\nQuestion: Who built the bridge?\nAnswer:",
        f"Summarize this:\n{PASSAGE * 3}",
    ],
    ids=lambda question: question[:30],
)
def test_evidence_of_simplicity_sends_a_request_small(question):
    assert chosen(Planning(ROUTE, small=ROOMY), system(PASSAGE * 40), user(question)) == "small"


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        (HARD, "reasoning"),
        ("What is the Galois group of x^5-1?", "notation"),
        ("What is 48271 times 9931?", "calculation"),
        ("What is a mutex in Rust?", "programming"),
        ("Why is the sky blue?", "explanation"),
        ("Is it safe to take warfarin with ibuprofen?", "advice"),
        ("Was ist die Hauptstadt von Bhutan?", "English"),
        ("证明素数有无穷多个", "English"),
        ("Todista, että alkulukuja on loputtomasti.", ""),
        ("Lorem ipsum dolor", "nothing shows"),
        ("", "nothing shows"),
        (f"{PASSAGE * 2}\n\nWho would have built the bridge after 1932?", "reasoning"),
        (f"Summarize this:\n{PASSAGE}\nProve that it is a catenary.\n{PASSAGE}", "reasoning"),
        ("Translate this:\n" + "for item in items:\n    total += item.unit_price\n" * 9, "code"),
        (PASSAGE * 9, "long"),
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_stays_large_and_the_reason_says_why(question, reason):
    plan = Planning(ROUTE, small=ROOMY).plan(messages=[user(question)])
    assert plan.model.name == "big"
    assert reason in plan.reasons["route"]


def test_the_threshold_moves_the_line_both_ways():
    assert chosen(Planning("route: {simple: small, threshold: 0.9}")) == "big"
    assert chosen(Planning("route: {simple: small, threshold: 0.9}"), user("Hello")) == "small"
    why = user("Can you tell me why the shop is closed?")
    assert chosen(Planning(ROUTE), why) == "big"
    assert chosen(Planning("route: {simple: small, threshold: 0.3}"), why) == "small"


def test_the_operators_patterns_come_first_and_never_wins():
    planning = Planning("route: {simple: small, always: '^faq:', never: refund}", small=ROOMY)
    assert chosen(planning, user(f"FAQ: {HARD}")) == "small"
    assert chosen(planning, user("FAQ: Where is my Refund?")) == "big"
    assert (
        chosen(planning, user("Where is my refund?"), assistant("Sent."), user("Thanks")) == "big"
    )
    buried = f"Summarize this:\n{PASSAGE * 50} refund {PASSAGE * 50}"
    assert chosen(planning, user(buried)) == "big"


@pytest.mark.parametrize(("allowed", "model"), [("true", "big"), ("false", "small")])
def test_a_client_opts_out_only_where_the_rule_allows(serve, allowed, model):
    gateway = serve(f"route: {{simple: small, allow_opt_out: {allowed}}}")
    response = gateway.chat(SIMPLE, headers={"x-gateway-route": "off"})
    assert response.headers["x-gateway-model"] == model
    assert "opt" in gateway.record(response)["reasons"]["route"]


def tiers_of(planning, *questions, window=99):
    messages, tiers = [], []
    for number, question in enumerate(questions):
        messages.append(user(question))
        tiers.append(chosen(planning, *messages[-window:]))
        messages.append(assistant(f"Answer {number}"))
    return tiers


def test_a_conversation_keeps_its_tier_and_moves_only_upward():
    questions = (SIMPLE, "And Spain?", "Italy?", "That is wrong.", "Thanks!", SIMPLE)
    assert tiers_of(Planning(ROUTE), *questions) == ["small"] * 3 + ["big"] * 3


def test_it_stays_large_when_the_client_drops_the_hard_turn():
    assert tiers_of(Planning(ROUTE), HARD, "Thanks!", SIMPLE, "Hello", window=4) == ["big"] * 4


def test_it_stays_large_when_what_kept_it_there_is_gone_but_only_for_that_team():
    planning = Planning(extra="defaults: {route: {simple: small}}")
    assert chosen(planning, user(SIMPLE), tools=[tool("f")]) == "big"
    later = (user(SIMPLE), assistant("Paris."), user("Thanks!"))
    assert chosen(planning, *later) == "big"
    assert chosen(planning, *later, team="b") == "small"
    assert chosen(planning, user(SIMPLE)) == "small"  # a new conversation with the same opening


@settings(max_examples=25)
@given(st.lists(st.sampled_from([SIMPLE, HARD, "Thanks!", "And Spain?", "Why?", ""]), max_size=25))
def test_no_conversation_moves_down_even_if_each_turn_meets_another_worker(questions):
    planning, messages, tiers = Planning(ROUTE), [], []
    for question in questions:
        planning.planner.router = Router()
        tiers.append(chosen(planning, *messages, user(question)))
        messages += [user(question), assistant("...")]
    assert tiers == sorted(tiers, reverse=True)


@given(
    st.lists(
        st.text("aé证 1.?:\n\0") | st.sampled_from([PASSAGE, "\n", "?", "What ", "\ud800", ": "])
    )
)
def test_any_text_gets_a_score(pieces):
    assert 0 <= built_in.judge("".join(pieces), follows=True).score <= 1


@pytest.mark.parametrize("route", ["simple_effort: none", "simple: big, simple_effort: none"])
def test_the_same_model_without_reasoning_can_be_the_small_tier(serve, backend, route):
    gateway = serve(f"route: {{{route}}}", kind="openai", big="name: gpt-5.1")
    simple = gateway.chat(SIMPLE, reasoning_effort="high")
    assert (backend.last["model"], backend.last["reasoning_effort"]) == ("gpt-5.1", "none")
    assert levers(simple) == {"route": "big", "effort": "none"}
    follow_up = [user(HARD), assistant("..."), user("Thanks!")]
    assert levers(gateway.chat(messages=follow_up, reasoning_effort="high")) == {}
    assert backend.last["reasoning_effort"] == "high"


def test_a_model_that_cannot_think_less_is_not_tagged_as_routed():
    plan = Planning("route: {simple_effort: none}").plan()
    assert (plan.tags, "cannot think less" in plan.reasons["route"]) == ({}, True)


@pytest.mark.parametrize(("filler", "model"), [("plain words ", "small"), ("1,2;3.4/5-6 ", "big")])
def test_a_long_prompt_fits_or_not_by_what_it_is_made_of(filler, model):
    planning = Planning(ROUTE, small="context_tokens: 32000")
    assert chosen(planning, system("Hi"), system(filler * 6000), user(SIMPLE)) == model


def test_what_cannot_be_translated_or_whose_calls_are_too_long_stays_large():
    backends = "backends: {main: {url: 'http://a'}, other: {kind: anthropic, url: 'http://b'}}"
    planning = Planning(ROUTE, small="backend: other, tools: true", extra=backends)
    assert chosen(planning, tools=[tool("f")]) == "small"
    assert chosen(planning, tools=[tool("f")], tool_choice={"type": "allowed_tools"}) == "big"
    assert chosen(planning, tools=[{"type": "custom", "custom": {"name": "f"}}]) == "big"
    for size, model in ((10, "small"), (220_000, "big")):
        call = {"id": "1", "function": {"name": "f", "arguments": f'{{"x": "{"y" * size}"}}'}}
        result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
        loop = [user(SIMPLE), assistant(None) | {"tool_calls": [call]}, result]
        assert chosen(Planning(ROUTE, small="tools: true"), *loop) == model
