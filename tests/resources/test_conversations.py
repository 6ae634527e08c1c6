"""Conversations, compaction and token counts are no way round moderation or limits."""

import openai
import pytest

from tests.support import events
from tests.support.backend import Reply
from tests.support.policies import user

COMPACT = "/v1/responses/compact"
SEALED = {"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"}
COMPACTED = {"id": "c", "output": [SEALED], "usage": {"input_tokens": 900, "output_tokens": 200}}


def test_the_sdk_keeps_counts_and_compacts_a_conversation(serve, backend, storage):
    storage.routes["/responses/compact"] = Reply(COMPACTED)
    storage.routes["/responses/input_tokens"] = Reply({"input_tokens": 7})
    gateway = serve("max_tokens: 50")
    client = gateway.openai()
    talk = client.conversations.create(items=[user("One")]).id
    (two,) = client.conversations.items.create(talk, items=[user("Two")]).data
    assert client.conversations.items.retrieve(two.id, conversation_id=talk).id == two.id
    listed = client.conversations.items.list(talk, order="asc", limit=1)
    assert [item.content[0].text for item in listed] == ["One", "Two"]
    assert gateway.http.post("/conversations").json()["id"].startswith("conv_")  # with no body

    assert client.responses.input_tokens.count(input="Hi").input_tokens == 7
    reply = client.responses.with_raw_response.compact(model="big", input="Hi")
    assert reply.parse().output[0].encrypted_content == "sealed"
    assert backend.last == {"model": "big-upstream", "input": "Hi"}
    record = gateway.record(reply)
    assert (record["route"], record["input_tokens"], "ttft_ms" in record) == (COMPACT, 900, False)
    earlier = client.responses.create(model="big", input="Hi").id
    assert gateway.post(COMPACT, model="big", previous_response_id=earlier).status_code == 200
    assert (
        gateway.post(COMPACT, "key-b", model="big", previous_response_id=earlier).status_code == 404
    )
    for path in (COMPACT, "/v1/conversations"):
        assert gateway.post(path, model="big", input=[1], items=[1]).status_code == 400


def test_flagged_text_is_neither_stored_nor_sealed(serve, backend, storage):
    gateway = serve("match: {team: a, model: small}, moderation: {backend: main}")
    client, bad = gateway.openai(), [user("Something forbidden.")]
    talk = client.conversations.create(items=[user("Fine.")]).id
    result = [{"type": "function_call_output", "call_id": "c", "output": "forbidden"}]
    for store in (
        lambda: client.conversations.create(items=bad),
        lambda: client.conversations.items.create(talk, items=result),
        lambda: client.responses.compact(model="big", input=bad),
    ):
        with pytest.raises(openai.BadRequestError, match="blocked by moderation"):
            store()
    assert len(backend.model_calls) == 1
    assert gateway.openai("key-b").conversations.create(items=bad).id


def test_an_answer_that_moderation_withheld_cannot_be_read_back(serve, storage):
    gateway = serve("moderation: {backend: main, output: true}")
    talk = gateway.openai().conversations.create(items=[user("Hi")]).id
    path = f"/conversations/{talk}/items"
    texts = ("A good answer.", "A forbidden answer.", "Another good one.")
    _, bad, _ = stored = [storage.add(path, **events.output_message(text)) for text in texts]
    response = gateway.post("/v1/responses").json()["id"]
    storage.routes[f"/responses/{response}/input_items"] = Reply({"data": stored})
    for listing in (path, f"/responses/{response}/input_items"):
        shown = gateway.get(listing).text
        assert [text in shown for text in texts] == [True, False, True]
    one = gateway.get(f"{path}/{bad['id']}")
    assert (one.json()["id"], "forbidden" in one.text) == (bad["id"], False)
    assert one.headers["x-gateway-levers"] == "output=flagged"


def test_each_call_counts_against_the_teams_limits(passing, storage):
    storage.routes["/responses/compact"] = Reply(COMPACTED)
    gateway = passing(a={"limits": {"tokens_per_minute": 500}})
    statuses = [gateway.post(COMPACT, model="big", input="Hi").status_code for _ in range(2)]
    assert statuses == [200, 429]
    gateway = passing(
        sections={"teams": {"d": {"keys": "d", "limits": {"requests_per_minute": 2}}}}
    )
    paths = ["/v1/conversations", "/v1/responses/input_tokens"] * 2
    assert [gateway.post(path, "d").status_code for path in paths] == [200, 200, 429, 429]


def test_a_backend_without_responses_is_said_to_lack_them(serve, backend):
    gateway = serve(kind="anthropic")
    for path in (COMPACT, "/v1/conversations"):
        error = gateway.post(path, model="big", input="Hi").json()["error"]
        assert error["code"] == "unsupported_api"
    assert backend.received == []
