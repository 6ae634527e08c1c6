"""A provider that takes a socket is sent only what is new, and HTTP stands in when it fails."""

import pytest

from tests.support import events
from tests.support.backend import RESET
from tests.support.policies import BACKEND_KEY, user
from tests.support.sockets import Socket


@pytest.fixture
def socket(serve, backend, cleanup):
    backend.takes_sockets = True
    return cleanup.enter_context(Socket(serve(kind="openai")))


def sent(backend):
    return [(call.method, len(call.json["input"])) for call in backend.model_calls]


def test_one_socket_carries_the_conversation_and_only_its_new_items(socket, backend):
    socket.ask("Three", after=socket.ask("Two", after=socket.ask("One")))
    calls = backend.model_calls
    assert (sent(backend), len({call.port for call in calls})) == ([("WS", 1)] * 3, 1)
    assert calls[0].headers["authorization"] == f"Bearer {BACKEND_KEY}"
    assert backend.last == {
        "type": "response.create",
        "model": "big-upstream",
        "input": [user("Three")],
        "previous_response_id": "resp_1",
    }


def test_another_history_is_sent_whole(socket, backend):
    socket.ask("One")
    socket.ask([user("Other"), events.output_message("Hello there"), user("Two")])
    assert (sent(backend)[1], "previous_response_id" in backend.last) == (("WS", 3), False)


@pytest.mark.parametrize(
    ("code", "then"),
    [
        ("previous_response_not_found", ("WS", 3)),
        ("websocket_connection_limit_reached", ("POST", 3)),
        (RESET, ("POST", 3)),
    ],
)
def test_the_client_never_sees_the_sockets_own_trouble(socket, backend, code, then):
    first = socket.ask("One")
    if code is RESET:
        backend.script.append(RESET)
    else:
        backend.will_answer({"error": {"code": code, "message": "No."}}, status=400)
    second = socket.ask("Two", after=first)
    assert (second["type"], sent(backend)[1:]) == ("response.completed", [("WS", 1), then])
    socket.ask("Three", after=second)
    assert sent(backend)[-1][0] == "WS"


def test_a_refused_handshake_is_not_tried_again(socket, backend):
    backend.takes_sockets = False
    assert socket.ask(after=socket.ask())["type"] == "response.completed"
    assert sent(backend) == [("POST", 1), ("POST", 3)]


def test_the_providers_error_keeps_its_status_and_half_an_answer_is_a_failure(socket, backend):
    backend.will_answer({"error": {"code": "bad_thing", "message": "No."}}, status=422)
    refused = socket.ask()
    assert (refused["status"], refused["error"]["code"]) == (422, "bad_thing")
    backend.will_stream(*events.responses_stream("Hello")[:4], 0.02, RESET)
    assert socket.ask()["type"] == "response.failed"


def test_leaving_closes_the_providers_socket(socket, backend):
    backend.will_stream(*events.responses_stream("Hello")[:4], 30)
    socket.send(input="Hello")
    socket.next()
    socket.ws.close()
    assert backend.model_calls[0].hung_up.wait(5)
