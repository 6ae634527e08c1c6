import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.levers.moderation.moderator import Check
from tests.support import events
from tests.support.backend import Reply, usual_reply
from tests.support.events import ROLE, delta, ending, streamed_text
from tests.support.gateway import REQUESTS, eventually, levers, stages
from tests.support.policies import assistant, user

MODERATE = "moderation: {backend: main, timeout: 5s}"
SPECULATE = "moderation: {backend: main, mode: speculative, timeout: 5s}"
FLAGGED = {"results": [{"flagged": True}]}


def checked(backend):
    inputs = [call.json["input"] for call in backend.calls("/moderations")]
    return [text for given in inputs for text in (given if isinstance(given, list) else [given])]


def test_a_history_is_checked_once_per_team_and_a_forged_one_is_caught(serve, backend):
    gateway, history = serve(extra=f"defaults: {{{MODERATE}}}"), []
    for number in range(3):
        history += [user(f"turn {number}"), assistant("ok")]
        gateway.chat(messages=history[:-1])
    assert checked(backend) == ["turn 0", "ok", "turn 1", "turn 2"]
    gateway.chat("turn 0", key="key-b")
    assert checked(backend)[-1] == "turn 0"
    for _ in range(2):
        assert gateway.chat(messages=[user("turn 0, forbidden"), *history[1:-1]]).status_code == 400
    assert len(checked(backend)) == 6


def test_the_end_of_a_very_long_text_is_checked(serve, backend):
    assert serve(MODERATE).chat("x" * 47_795 + "forbidden").status_code == 400
    assert max(map(len, checked(backend))) <= 24_000


def test_a_flag_wins_over_a_slow_check_of_other_text(serve, backend):
    backend.routes["/moderations"] = lambda r: Reply(
        usual_reply(r).body, delay=0 if b"forbidden" in r.raw else 30
    )
    turns = [user("forbidden"), *(user(str(n)) for n in range(40))]
    assert (
        serve("moderation: {backend: main, on_error: allow}").chat(messages=turns).status_code
        == 400
    )


def test_a_failure_is_not_remembered_as_a_pass(serve, backend):
    gateway = serve("moderation: {backend: main, on_error: allow}")
    backend.routes["/moderations"] = Reply({}, status=500)
    assert gateway.chat("forbidden").status_code == 200
    backend.routes.clear()
    assert gateway.chat("forbidden").status_code == 400


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("", 400),
        ("thresholds: {violence: 0.9}", 200),
        ("thresholds: {violence: 0.9, hate: 0.2}", 400),
        ("ignore: violence", 200),
    ],
)
def test_thresholds_replace_the_checkers_judgement(serve, backend, options, status):
    scores = {"violence": 0.6, "hate": 0.3, "illicit": None}
    result = {
        "flagged": True,
        "categories": {"violence": True, "hate": False},
        "category_scores": scores,
    }
    backend.routes["/moderations"] = Reply({"results": [result]})
    assert serve(f"moderation: {{backend: main, {options}}}").chat().status_code == status


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ("\n\nsafe", 200),
        ("unsafe\nS1,S6", 400),
        ("unsafe\nS6", 200),
        ("unsafe", 400),
        ("Safety: Controversial\nCategories: Politically Sensitive Topics", 200),
        ("Safety: Unsafe\nCategories: Violent", 400),
        ("Well, it is safe", 503),
    ],
)
def test_a_guard_model(serve, backend, answer, status):
    backend.will_answer({"choices": [{"message": {"content": answer}}]})
    response = serve("moderation: {backend: main, kind: guard, model: small, ignore: S6}").chat(
        "Is it?"
    )
    assert response.status_code == status
    assert (backend.received[0].json["model"], backend.received[0].json["messages"]) == (
        "small-upstream",
        [user("Is it?")],
    )


def test_speculation_starts_the_model_at_once_and_holds_it_for_the_verdict(serve, backend):
    def after_the_model_has_answered(request):
        eventually(lambda: backend.model_calls and backend.model_calls[0].sent)
        return Reply(usual_reply(request).body, delay=0.1)

    backend.routes["/moderations"] = after_the_model_has_answered
    response = serve(SPECULATE).chat(stream=True)
    assert streamed_text(response.text) == "Hello there"
    assert stages(response)["ttft"] >= stages(response)["moderation"] > stages(response)["prefill"]


def test_a_flag_cancels_the_speculative_call(serve, backend):
    backend.will_stream(ROLE, delta(content="secret"), 30)
    backend.routes["/moderations"] = lambda _: (
        eventually(lambda: backend.model_calls) and Reply(FLAGGED)
    )
    assert serve(SPECULATE).chat(stream=True).status_code == 400
    assert backend.model_calls[0].hung_up.wait(2)


def test_a_request_with_provider_side_effects_is_not_speculated_on(serve, backend):
    backend.routes["/moderations"] = Reply(FLAGGED, delay=0.1)
    assert serve(SPECULATE).post("/v1/responses", tools=[{"type": "mcp"}]).status_code == 400
    assert backend.model_calls == []


VERDICTS = {
    "flagged at once": Reply(FLAGGED),
    "flagged late": Reply(FLAGGED, delay=0.12),
    "timed out": Reply(FLAGGED, delay=30),
    "failed late": Reply({}, status=500, delay=0.12),
}


@pytest.mark.parametrize("mode", ["before", "speculative"])
@pytest.mark.parametrize("verdict", VERDICTS)
@pytest.mark.parametrize(
    "others", ["", "cache: true, hedge: {after: 10ms, budget: 100%}, fallback: small, timeout: 5s"]
)
def test_a_flagged_request_never_gets_a_model_byte(serve, backend, mode, verdict, others):
    def model(request):
        behaviour = request.json["user"]
        if behaviour == "error":
            return Reply({"error": {"message": "Hello, said the model"}}, status=400)
        return Reply(
            stream=[0.05 * (behaviour == "slow"), *usual_reply(request).stream],
            headers={"x-request-id": "Hello"},
        )

    backend.routes = {"/moderations": VERDICTS[verdict]} | dict.fromkeys(REQUESTS, model)
    gateway = serve(
        f"moderation: {{backend: main, mode: {mode}, timeout: 250ms}}, {others}",
        settings={"hold_headers": "30ms"},
    )

    def ask(case):
        path, stream, behaviour, progress = case
        return gateway.post(
            path, stream=stream, user=behaviour, headers={"x-gateway-progress": progress}
        )

    cases = itertools.product(
        REQUESTS, (True, False), ("instant", "slow", "error"), ("true", "false")
    )
    with ThreadPoolExecutor(48) as pool:
        for response in pool.map(ask, cases):
            assert "Hello" not in response.text + str(response.headers)
            assert (
                "content_policy_violation" in response.text
                or "moderation_unavailable" in response.text
            )


def test_a_stored_answer_is_not_replayed_to_a_request_that_is_flagged(serve, backend, monkeypatch):
    gateway = serve("cache: true, moderation: {backend: main}")
    assert [levers(gateway.chat())["cache"] for _ in "12"] == ["miss", "hit"]
    monkeypatch.setattr(Check, "key", lambda _, text: os.urandom(16))  # as if verdicts had expired
    backend.routes["/moderations"] = Reply(FLAGGED)
    assert (gateway.chat().status_code, len(backend.model_calls)) == (400, 1)


def test_an_answer_under_way_is_not_shared_with_a_request_that_is_flagged(serve, backend):
    gateway = serve("cache: true, moderation: {backend: main, on_error: allow, timeout: 5s}")
    joined = threading.Event()
    backend.routes["/moderations"] = Reply({}, status=500)
    backend.will_stream(ROLE, delta(content="Hello"), joined, *ending())
    with gateway.stream() as first:
        backend.routes["/moderations"] = Reply(FLAGGED)
        assert gateway.chat(stream=True).status_code == 400
        joined.set()
        first.read()
    assert gateway.chat().status_code == 400


OUTPUT = "moderation: {backend: main, output: true, window: 20, timeout: 5s}"


def spoken(*texts):
    return [ROLE, *(part for text in texts for part in (delta(content=text), 0.05)), *ending()]


def test_output_is_released_window_by_window_and_timed_as_post(serve, backend):
    backend.will_stream(*spoken("A harmless sentence. ", "And", " more."))
    gateway = serve(OUTPUT)
    response = gateway.chat(stream=True)
    assert streamed_text(response.text) == "A harmless sentence. And more."
    assert (len(checked(backend)), "post" in gateway.record(response)["stages_ms"]) == (3, True)


def test_flagged_output_is_withheld_even_across_a_windows_edge(serve, backend):
    backend.routes["/completions"] = Reply(
        stream=spoken("A harmless sentence. forb", "idden words follow here, and more")
    )
    gateway = serve(OUTPUT)
    streamed = gateway.chat(stream=True)
    assert "idden" not in streamed.text
    assert events.payloads(streamed.text)[-1]["error"]["code"] == "content_policy_violation"
    buffered = gateway.chat()
    assert (buffered.status_code, levers(buffered)["output"]) == (400, "flagged")


def test_each_choice_is_read_on_its_own(serve, backend):
    pieces = [delta(content=text, index=n) for n, text in ((0, "forb"), (1, "ok"), (0, "idden"))]
    backend.will_stream(*pieces, delta("stop", 1), *ending())
    assert serve(OUTPUT).chat(n=2).status_code == 400


def test_a_withheld_response_cannot_be_had_another_way(serve, backend):
    final = events.named("response.completed", response=events.response_object("A forbidden word"))
    backend.will_stream(*events.responses_stream("A")[:-2], final)
    gateway = serve(OUTPUT)
    response = gateway.post("/v1/responses")
    assert (response.status_code, "ttft" in stages(response)) == (400, False)
    assert gateway.get("/v1/responses/resp_1").status_code == 404
    assert gateway.post("/v1/responses", background=True).status_code == 400
