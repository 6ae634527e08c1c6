"""Moderation, limits and ownership hold on the routes that are passed through."""

import json
import sqlite3
from contextlib import closing, contextmanager

import openai
import pytest

from tests.proxy.test_call_state import NAMING_A_RESPONSES, OUTPUT, RESPONSE, RUN_CODE
from tests.resources.test_bodies import FORM, LARGE, SOUND, TRANSCRIBE, form
from tests.resources.test_ownership import CHAT, batch, lines, upload, with_file
from tests.support import events
from tests.support.backend import Reply
from tests.support.policies import user

MODERATED = "moderation: {backend: main}"
BAD = "Something forbidden."
EDIT = "/v1/images/edits"


@pytest.fixture
def models(storage):
    for path in ("speech", "transcriptions", "translations"):
        storage.routes[f"/audio/{path}"] = Reply({"text": "Hi"})
    for path in ("generations", "edits"):
        storage.routes[f"/images/{path}"] = Reply({"data": []})


def whole_calls(backend):
    calls = [call for call in backend.received if not call.path.endswith("/moderations")]
    return [call for call in calls if len(call.raw) == int(call.headers.get("content-length", -1))]


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of translations
def test_the_sdks_text_for_a_model_is_moderated(passing, backend, models):
    gateway = passing(MODERATED)
    a, b = gateway.openai(), gateway.openai("key-b")
    stores = {client: client.vector_stores.create().id for client in (a, b)}
    large_image = [{"image_url": "data:image/png;base64," + "A" * 1_500_000}]
    calls = [
        lambda c, text: c.images.generate(prompt=text),
        lambda c, text: c.images.generate(prompt="A cat", extra_body={"negative_prompt": text}),
        lambda c, text: c.images.edit(prompt=text, image=b"png"),
        lambda c, text: c.images.edit(prompt="long " * 900 + text, image=LARGE),
        lambda c, text: c.images.edit(prompt="long " * 900 + text, images=large_image),
        lambda c, text: c.audio.speech.create(model="tts", input=text, voice="ash"),
        lambda c, text: c.audio.speech.create(model="t", input="Hi", voice="a", instructions=text),
        lambda c, text: c.audio.transcriptions.create(model="w", file=b"wav", prompt=text),
        lambda c, text: c.audio.transcriptions.create(model="w", file=b"wav", keywords=["a", text]),
        lambda c, text: c.audio.translations.create(model="w", file=b"wav", prompt=text),
        lambda c, text: c.audio.voices.create(name="n", type="prompt", prompt=text),
        lambda c, text: c.vector_stores.search(stores[c], query=[text]),
    ]
    backend.received.clear()
    for call in calls:
        with pytest.raises(openai.BadRequestError, match="blocked by moderation"):
            call(a, BAD)
    assert whole_calls(backend) == []
    for call in calls:
        call(a, "Fine."), call(b, BAD)
    assert len(whole_calls(backend)) == 2 * len(calls)
    assert max(len(check.raw) for check in backend.calls("/moderations")) < 10_000  # no image


def test_no_way_of_sending_a_prompt_gets_round_moderation(passing, backend, models):
    gateway, bad = passing(MODERATED), BAD.encode()
    as_file = form(("prompt", bad)).replace(b'"prompt"', b'"prompt"; filename="p"')
    wide = form(("prompt", BAD.encode("utf-16")))
    as_json = json.dumps({"prompt": BAD}).encode()
    for path, body, headers, code in [
        (EDIT, form(("file", LARGE), ("prompt", bad)), FORM, "content_policy_violation"),
        (EDIT, form(("Prompt", bad), ("prompt", b"Fine.")), FORM, "content_policy_violation"),
        (EDIT, as_file, FORM, "content_policy_violation"),
        (EDIT, as_json, {"content-type": "image/png"}, "content_policy_violation"),
        (f"{TRANSCRIBE}?prompt=forbidden", b"wav", SOUND, "content_policy_violation"),
        (TRANSCRIBE, as_json, SOUND, "unsupported_media_type"),
        (EDIT, wide, {"content-type": FORM["content-type"] + "; charset=utf-16"}, "invalid_form"),
        (EDIT, form(("prompt", b"a " * 600_000)), FORM, "request_too_large"),
    ]:
        assert (
            gateway.http.post(path, content=body, headers=headers).json()["error"]["code"] == code
        )
    assert whole_calls(backend) == []
    checks = len(backend.calls("/moderations"))
    assert gateway.http.post(TRANSCRIBE, content=LARGE, headers=SOUND).is_success
    assert gateway.openai().audio.transcriptions.create(model="w", file=LARGE, language="en").text
    assert len(backend.calls("/moderations")) == checks  # neither has any text


def test_a_transcript_is_checked_where_answers_are(passing, storage):
    gateway = passing("moderation: {backend: main, output: true}")
    for word, status in (("forbidden", 400), ("harmless", 200)):
        deltas = [events.named("transcript.text.delta", delta=d) for d in (word[:3], word[3:])]
        subtitles = Reply(word.encode(), headers={"content-type": "text/plain"})
        for reply in (Reply({"text": word}), subtitles, Reply(stream=deltas)):
            storage.routes["/audio/transcriptions"] = reply
            heard = gateway.http.post(TRANSCRIBE, content=b"wav", headers=SOUND)
            assert (heard.status_code, word[3:] in heard.text) == (status, status == 200)


def test_items_get_round_moderation_neither_by_spelling_nor_by_reference(passing, storage):
    gateway = passing("moderation: {backend: main, output: true}")
    assert gateway.post("/v1/conversations", Items=[user(BAD)]).status_code == 400
    path = f"/conversations/{gateway.openai().conversations.create().id}/items"
    storage.routes[path] = Reply({"data": [events.output_message(BAD)]})
    added = gateway.post(path, items=[{"type": "item_reference", "id": "msg_1"}])
    assert (added.status_code, "forbidden" in added.text) == (200, False)


def test_a_line_cannot_hide_its_route_under_another_spelling(passing):
    content = json.dumps({"url": "/v1/embeddings", "URL": CHAT, "body": {}}).encode()
    with pytest.raises(openai.PermissionDeniedError, match="main-rule"):
        batch(passing("max_tokens: 50").openai(), content, "/v1/embeddings")


def test_speech_counts_against_the_teams_tokens(passing, models):
    gateway = passing(a={"limits": {"tokens_per_minute": 500}})
    replies = [gateway.post("/v1/audio/speech", input="word " * 300) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [200, 429]


def test_what_a_batch_made_is_its_teams_and_no_other_batch_may_name_it(passing, storage):
    gateway = passing()
    a, b = gateway.openai(), gateway.openai("key-b")
    results = b"not JSON\n" + json.dumps({"response": {"body": RESPONSE}}).encode()
    b.files.content(upload(b, results))  # a file that the client wrote proves nothing
    output = batch(a, lines({"prompt": {"id": "pmpt_1"}})).output_file_id
    storage.contents[output] = results
    assert a.files.content(output).content == results
    for body in NAMING_A_RESPONSES[:-1]:
        with pytest.raises(openai.BadRequestError, match="Your team has no"):
            batch(b, lines(body))
        assert batch(a, lines(body)).id


def test_a_team_can_fetch_a_file_that_its_model_wrote_but_not_one_that_it_made_up(passing, storage):
    gateway = passing()
    a, b = gateway.openai(), gateway.openai("key-b")
    storage.collections["/files"], storage.contents["cfile_1"] = {"cfile_1": {}}, b"chart"
    b.conversations.items.create(b.conversations.create().id, items=[OUTPUT[-1]])
    storage.routes["/responses"] = Reply(RESPONSE)
    a.responses.create(model="big", input="Hi", tools=RUN_CODE)
    assert a.files.content("cfile_1").content == b"chart"
    assert gateway.get("/v1/files/cfile_1/content", "key-b").status_code == 404


@contextmanager
def refusing_writes(gateway):
    """SQLite fails each write of an entry, as it does on a full disk."""
    with closing(sqlite3.connect(gateway.settings.data_dir / "gateway.sqlite3")) as db:
        fail = "SELECT RAISE(FAIL, 'database or disk is full')"
        db.execute(f"CREATE TRIGGER no_room BEFORE INSERT ON entries BEGIN {fail}; END")
        yield
        db.execute("DROP TRIGGER no_room")


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_nothing_is_made_while_its_owner_cannot_be_stored(passing, backend, storage, store):
    gateway = passing()
    a = gateway.openai()
    kept = upload(a, lines({}), "batch")
    with refusing_writes(gateway):
        for make in (
            lambda: upload(a),
            a.vector_stores.create,
            a.conversations.create,
            lambda: a.batches.create(input_file_id=kept, endpoint=CHAT, completion_window="24h"),
        ):
            with pytest.raises(openai.InternalServerError, match="cannot write to its store"):
                make()
            undone = backend.received[-1]
            assert undone.method == "DELETE" or undone.path.endswith("/cancel")
        assert storage.collections["/vector_stores"] == storage.collections["/conversations"] == {}
        assert gateway.post("/v1/responses", input=with_file(kept)).is_success

        storage.routes["/files"] = Reply({"id": "file-stuck"})  # whose deletion is a 404
        with pytest.raises(openai.InternalServerError):
            upload(a)
    assert gateway.post("/v1/responses", input=with_file("file-stuck")).is_success
    assert gateway.post("/v1/responses", "key-c", input=with_file("file-stuck")).status_code == 404
