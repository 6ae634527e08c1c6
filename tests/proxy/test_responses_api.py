import openai
import pytest

from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers, stages

PATH = "/v1/responses"


def test_buffered_and_streamed(serve, backend):
    gateway = serve("max_tokens: 50")
    response = gateway.post(PATH)
    assert response.json() == events.response_object()
    assert {"prefill", "decode", "ttft", "total"} <= stages(response).keys()
    assert gateway.record(response)["cached_tokens"] == 8
    assert (backend.last["stream"], backend.last["max_output_tokens"]) == (True, 50)
    with gateway.openai().responses.stream(model="big", input="x") as stream:
        assert stream.get_final_response().output_text == "Hello there"
    *_, comment, last, _ = gateway.post(PATH, stream=True).text.split("\n\n")
    assert comment.startswith(": gateway-timing")
    assert last.startswith("event: response.completed")


def test_a_whole_reply_is_streamed_for_the_sdks_accumulator(serve, backend):
    call = {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}"}
    backend.will_answer(events.response_object(output=[events.output_message("Hi"), call]))
    with serve(big="stream: false").openai().responses.stream(model="big", input="x") as stream:
        assert [event.delta for event in stream if event.type.endswith(".delta")] == ["Hi", "{}"]


@pytest.fixture
def replicas(new_backend):
    started = [new_backend() for _ in range(3)]
    for number, replica in enumerate(started):
        replica.routes[PATH] = Reply(stream=events.responses_stream("x", id=f"resp_{number}"))
    return started


def over(replicas):
    return f"backends: {{main: {{url: {[replica.url for replica in replicas]}}}}}"


def test_every_follow_up_reaches_the_replica_that_owns_the_response(serve, replicas):
    responses = serve(extra=over(replicas)).openai().responses
    for question in "abc":
        created = responses.create(model="big", input=question).id
        owner = replicas[int(created[-1])]
        before = len(owner.received)
        responses.retrieve(created, include=["reasoning.encrypted_content"])
        responses.cancel(created)
        responses.input_items.with_raw_response.list(created)
        responses.create(model="big", input="more", previous_response_id=created)
        responses.delete(created)
        assert [
            (call.method, call.path.removeprefix(PATH)) for call in owner.received[before:]
        ] == [
            ("GET", f"/{created}?include%5B%5D=reasoning.encrypted_content"),
            ("POST", f"/{created}/cancel"),
            ("GET", f"/{created}/input_items"),
            ("POST", ""),
            ("DELETE", f"/{created}"),
        ]


def test_another_team_cannot_tell_the_response_from_one_that_never_existed(serve, backend):
    gateway = serve()
    gateway.post(PATH)
    other = gateway.openai("key-b").responses
    for attempt in (other.retrieve, other.cancel, other.delete):
        with pytest.raises(openai.NotFoundError):
            attempt("resp_1")
    with pytest.raises(openai.NotFoundError):
        other.create(model="big", input="x", previous_response_id="resp_1")
    assert len(backend.received) == 1


@pytest.mark.both_stores
def test_ownership_is_shared_with_other_workers_and_later_runs(serve, replicas):
    first, second = serve(extra=over(replicas)), serve(extra=over(replicas))
    created = first.post(PATH).json()["id"]
    assert eventually(lambda: second.get(f"{PATH}/{created}").status_code == 200)
    assert replicas[int(created[-1])].received[-1].method == "GET"


def test_a_routed_conversation_goes_on_where_it_is_stored(serve, backend, new_backend):
    other = new_backend()
    backends = f"backends: {{main: {{url: '{backend.url}'}}, other: {{url: '{other.url}'}}}}"
    gateway = serve("route: {simple: small}", small="backend: other", extra=backends)
    assert gateway.post(PATH).headers["x-gateway-model"] == "small"
    for _ in range(2):
        follow_up = gateway.post(PATH, input="Prove it.", previous_response_id="resp_1")
        assert (follow_up.headers["x-gateway-model"], levers(follow_up)) == (
            "small",
            {"route": "small"},
        )
    assert backend.model_calls == []


def test_background_mode_is_capped_polled_and_resumed(serve, backend):
    backend.will_answer(events.response_object("", status="queued"))
    responses = serve("max_tokens: 50").openai().responses
    assert responses.create(model="big", input="x", background=True).status == "queued"
    assert ("stream" in backend.last, backend.last["max_output_tokens"]) == (False, 50)
    assert responses.retrieve("resp_1").output_text == "Hello there"
    backend.will_stream(*events.responses_stream("a", "b")[3:])
    resumed = responses.retrieve("resp_1", stream=True, starting_after=2)
    assert [event.type for event in resumed][-1] == "response.completed"
    assert "starting_after=2" in backend.received[-1].path


def test_a_background_stream_gives_its_id_before_any_token(serve, backend):
    backend.will_stream(events.responses_stream()[0], 30)
    with serve().stream(PATH, background=True) as response:
        assert next(response.iter_lines()) == "event: response.created"


def test_a_failed_response_gets_a_real_status(serve, backend):
    failed = events.response_object(
        "", status="failed", error={"code": "invalid_prompt", "message": "No"}
    )
    backend.will_stream(
        events.responses_stream()[0], events.named("response.failed", response=failed)
    )
    response = serve().post(PATH, stream=True)
    assert (response.status_code, response.json()["error"]["message"]) == (400, "No")


@pytest.mark.parametrize(
    ("kind", "path"),
    [("anthropic", f"{PATH}/compact"), ("gemini", "/v1/completions")],
)
def test_a_backend_without_the_api_is_named(serve, backend, kind, path):
    response = serve(kind=kind).post(path, model="big")
    assert response.status_code == 400
    assert f"Backend 'main' does not offer {path} for 'big'" in response.json()["error"]["message"]
    assert backend.received == []
