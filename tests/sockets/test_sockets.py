"""Responses over a WebSocket: each `response.create` is a request like any other."""

import json
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from gateway.sockets import session
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually
from tests.support.policies import policy_text, user
from tests.support.sockets import Socket

CHAT_ONLY = {"big": "apis: chat"}


def refusal(gateway, **options):
    with pytest.raises(InvalidStatus) as refused:
        Socket(gateway, **options)
    reply = refused.value.response
    return reply.status_code, json.loads(reply.body)["error"]["code"]


def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.next()
    return closed.value.rcvd.code


def paused_answer(backend):
    begun, go_on = events.responses_stream("Hello", " there"), threading.Event()
    backend.will_stream(*begun[:4], go_on, *begun[4:])
    return go_on


def until_text(socket):
    while socket.next()["type"] != "response.output_text.delta":
        pass


@pytest.mark.parametrize(
    ("options", "field"),
    [({}, "input"), (CHAT_ONLY, "messages"), ({"kind": "anthropic"}, "messages")],
)
def test_the_sdk_continues_a_conversation_on_any_backend(serve, backend, options, field):
    gateway = serve("max_tokens: 50", **options)
    with gateway.openai().responses.connect() as connection:
        previous = {}
        for question in ("One", "Two", "Three"):
            connection.response.create(model="big", input=question, store=False, **previous)
            last = next(event for event in connection if event.type == "response.completed")
            assert last.response.previous_response_id == previous.get("previous_response_id")
            previous = {"previous_response_id": last.response.id}
    assert last.response.output_text == "Hello there"
    assert [turn["role"] for turn in backend.last[field]] == ["user", "assistant"] * 2 + ["user"]
    assert "previous_response_id" not in backend.last
    timing = last.gateway_timing
    assert (timing["team"], timing["levers"]["cap"], timing["ttft_ms"] > 0) == ("a", "50", True)
    assert gateway.get(f"/gateway/requests/{timing['id']}").json()["outcome"] == "ok"
    assert gateway.report()["a"]["requests"] == 3


def test_a_handshake_needs_a_teams_key_and_a_place(serve):
    gateway = serve(settings={"max_sockets": 4})
    assert refusal(gateway, key="wrong") == (401, "invalid_api_key")
    assert refusal(gateway, key="key-admin") == (403, "team_key_required")
    with Socket(gateway), Socket(gateway):
        assert refusal(gateway) == (503, "overloaded")
        with Socket(gateway, key="key-b") as other:
            assert other.ask()["type"] == "response.completed"


def test_another_sites_page_cannot_use_a_gateway_without_keys(serve):
    gateway = serve(extra="{teams: {}, admin_keys: [], rules: []}")
    assert refusal(gateway, origin="https://elsewhere.example") == (403, "origin_refused")
    with Socket(gateway, origin=gateway.url) as own:
        assert own.ask()["type"] == "response.completed"


def test_refusals_are_events_with_their_status_and_the_socket_goes_on(serve, backend):
    teams = "teams: {a: {keys: key-a, limits: {requests_per_minute: 2}}}"
    with Socket(serve("moderation: {backend: main}", extra=teams)) as socket:
        socket.ws.send("{not json")
        assert socket.next()["status"] == 400
        socket.ws.send(json.dumps({"type": "response.steer", "stream_id": "s"}))
        steered = socket.next()
        assert (steered["stream_id"], "response.steer" in steered["error"]["message"]) == ("s", 1)
        assert socket.ask(background=True)["error"]["param"] == "background"
        assert socket.ask(7)["error"]["param"] == "input"
        assert socket.ask("forbidden")["error"]["code"] == "content_policy_violation"
        assert socket.ask("half a pair: \ud83d")["type"] == "response.completed"
        limited = socket.ask()
    assert (limited["status"], "retry-after" in limited["headers"]) == (429, True)


@pytest.mark.parametrize("options", [{}, CHAT_ONLY])
def test_a_response_of_another_socket_is_not_found_in_the_words_that_make_a_client_resend(
    serve, options
):
    gateway = serve(**options)
    with Socket(gateway) as first, Socket(gateway, key="key-b") as second:
        refused = second.ask(after=first.ask(store=False))
    assert (refused["status"], refused["error"]["code"]) == (400, "previous_response_not_found")


def test_a_stored_response_can_be_continued_and_then_the_sockets_own(serve, backend):
    gateway = serve()
    backend.will_stream(*events.responses_stream("Kept", id="resp_stored"))
    gateway.post("/v1/responses")
    with Socket(gateway) as socket:
        socket.ask("Two", after=socket.ask("One", previous_response_id="resp_stored"))
    assert (backend.last["previous_response_id"], len(backend.last["input"])) == ("resp_stored", 3)


def test_a_warm_up_calls_no_model_and_opens_the_conversation(serve, backend):
    with Socket(serve(**CHAT_ONLY)) as socket:
        assert socket.ask([], generate=False)["response"]["output"] == []
        warmed = socket.ask([user("Context")], generate=False)
        assert (warmed["type"], backend.model_calls) == ("response.completed", [])
        socket.ask("Question", after=warmed)
    assert backend.last["messages"] == [user("Context"), user("Question")]


def test_lanes_run_side_by_side_and_each_keeps_its_order(serve, backend):
    go_on = paused_answer(backend)
    with Socket(serve()) as socket:
        socket.send(input="Slow", stream_id="x")
        until_text(socket)
        socket.send(input="Behind it", stream_id="x")
        socket.send(input="Beside it", stream_id="y")
        assert {event["stream_id"] for event in socket.events()} == {"y"}
        go_on.set()
        assert {event["stream_id"] for event in socket.events() + socket.events()} == {"x"}
    said = [call.json["input"][0]["content"] for call in backend.model_calls]
    assert said == ["Slow", "Beside it", "Behind it"]


def test_output_that_the_final_event_omits_is_still_continued(serve, backend):
    *opening, _ = events.responses_stream("Hi")
    backend.will_stream(
        *opening, events.named("response.completed", response=events.response_object(""))
    )
    with Socket(serve()) as socket:
        socket.ask(after=socket.ask())
    assert backend.last["input"][1] == events.output_message("Hi")


def test_history_queues_and_messages_are_bounded(serve, backend, monkeypatch):
    monkeypatch.setattr(session, "MOST_WAITING", 2)
    gateway = serve(settings={"max_socket_history": 2000, "max_request_size": 10_000}, **CHAT_ONLY)
    with Socket(gateway) as socket:
        forgotten = socket.ask(after=socket.ask("long " * 500))
        assert forgotten["error"]["code"] == "previous_response_not_found"
        backend.will_stream(events.delta(content="Hi"), threading.Event())
        socket.send(input="Slow")
        until_text(socket)
        socket.send(input="1"), socket.send(input="2")
        assert socket.ask("3")["status"] == 429
        socket.send(input="x" * 10_000)
        assert close_code(socket) == 1009
    eventually(lambda: not gateway.worker.pipeline.bodies.held["a"])


def test_a_client_that_leaves_stops_the_model(serve, backend):
    gateway = serve()
    paused_answer(backend)
    with Socket(gateway) as socket:
        socket.send(input="Hello")
        until_text(socket)
    assert backend.model_calls[0].hung_up.wait(5)
    eventually(lambda: gateway.report().get("a", {}).get("abandoned"))


def test_a_revoked_key_ends_its_sockets_and_no_other(serve, backend):
    gateway = serve()
    paused_answer(backend)
    with Socket(gateway) as busy, Socket(gateway) as idle, Socket(gateway, "key-b") as other:
        busy.send(input="Hello")
        until_text(busy)
        gateway.settings.policy.write_text(policy_text(backend.url).replace("key-a", "key-new"))
        for socket in (busy, idle):
            assert (socket.next()["error"]["code"], close_code(socket)) == ("invalid_api_key", 1008)
        assert backend.model_calls[0].hung_up.wait(5)
        assert other.ask()["type"] == "response.completed"


@pytest.mark.parametrize(
    ("grace", "ending"), [("10s", "response.completed"), ("400ms", "response.failed")]
)
def test_shutdown_closes_idle_sockets_and_lets_an_answer_finish(serve, backend, grace, ending):
    gateway, go_on = serve(settings={"grace_period": grace}), paused_answer(backend)
    with Socket(gateway) as busy, Socket(gateway) as idle:
        busy.send(input="Hello")
        until_text(busy)
        (stopping := threading.Thread(target=gateway.stop)).start()
        assert close_code(idle) == 1001
        if ending == "response.completed":
            go_on.set()
        assert (busy.events()[-1]["type"], close_code(busy)) == (ending, 1001)
    stopping.join()


def test_an_idle_socket_is_closed_in_the_end(serve, monkeypatch):
    monkeypatch.setattr(session, "PING_INTERVAL_S", 0.02)
    monkeypatch.setattr(session, "LONGEST_IDLE_S", 0.1)
    with Socket(serve()) as socket:
        assert close_code(socket) == 1001


def test_the_cache_and_a_fallback_apply(serve, backend):
    levers = "cache: true, fallback: small"
    with Socket(serve(levers, small="apis: chat")) as socket:
        first, again = socket.ask(temperature=0), socket.ask(temperature=0)
        assert (len(backend.model_calls), again["gateway_timing"]["levers"]["cache"]) == (1, "hit")
        assert again["response"]["output"] == first["response"]["output"]
        backend.routes["/responses"] = Reply({"error": {"message": "Down."}}, status=503)
        assert socket.ask("More", after=again)["gateway_timing"]["model"] == "small"
    assert [turn["content"] for turn in backend.last["messages"]] == [
        "Hello",
        "Hello there",
        "More",
    ]
