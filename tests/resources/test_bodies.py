"""Bodies cross in both directions as they come, and are limited, timed and reported."""

import contextlib
import json
import random
import select
import socket
import ssl
import threading

import httpx
import openai
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.resources.outline import Outline
from gateway.wire.stored_ids import named_ids
from tests.support.backend import HANG_UP, Reply
from tests.support.gateway import eventually, stages
from tests.support.storage import Storage, form_of

LARGE = random.Random(0).randbytes(3_000_000)
SOUND = {"content-type": "audio/mpeg"}
FORM = {"content-type": "multipart/form-data; boundary=b"}
TRANSCRIBE = "/v1/audio/transcriptions"


def form(*parts):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % (name.encode(), value) for name, value in parts) + b"--b--\r\n"


def start_upload(gateway, framing, first):
    connection = gateway.connect()
    head = f"POST /v1/files HTTP/1.1\r\napi-key: key-a\r\ncontent-type: {FORM['content-type']}"
    connection.sendall(f"{head}\r\n{framing}\r\n\r\n".encode() + first)
    return connection


def receive_until(connection, ending):
    data = b""
    while ending not in data:
        more = connection.recv(65536)
        assert more, data
        data += more
    return data


def accept_call(server):
    """The gateway also keeps a connection open ahead of need, on which nothing comes."""
    sockets = [server]
    while ready := select.select(sockets, [], [], 5)[0]:
        if ready[0] is not server:
            for idle in set(sockets) - {server, ready[0]}:
                idle.close()
            return ready[0]
        sockets.append(server.accept()[0])
    raise TimeoutError


@pytest.fixture
def listener():
    """A backend that the test itself reads from."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(5)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


def test_the_sdk_gets_audio_and_images_which_are_timed_apart_from_generation(
    passing, backend, storage
):
    usage = {"input_tokens": 11, "output_tokens": 4000}
    storage.routes["/audio/transcriptions"] = Reply({"text": "Hi"})
    storage.routes["/audio/speech"] = Reply(LARGE, headers=SOUND, delay=0.05)
    storage.routes["/images/generations"] = Reply(
        {"data": [{"b64_json": "A" * 9999}], "usage": usage}
    )
    gateway = passing()
    client = gateway.openai()
    heard = client.audio.with_raw_response.transcriptions.create(model="small", file=("a", LARGE))
    assert heard.parse().text == "Hi"
    assert form_of(backend.received[-1]) == {"model": b"small-upstream", "file": LARGE}
    assert backend.received[-1].headers["authorization"] == "Bearer backend-secret-key"
    assert {"upload", "backend"} <= stages(heard).keys()
    spoken = client.audio.with_raw_response.speech.create(model="tts", input="Hi", voice="ash")
    assert (spoken.content, spoken.headers["content-type"]) == (LARGE, "audio/mpeg")
    record = gateway.record(spoken)
    assert (record["model"], record["stages_ms"]["backend"] >= 50) == ("tts", True)
    drawn = client.images.with_raw_response.generate(prompt="A cat")
    assert gateway.record(drawn)["output_tokens"] == 4000

    ttft = gateway.record(gateway.chat())["ttft_ms"]
    report = gateway.report()["a"]
    assert report["requests"] == 4
    assert report["ttft_ms"]["p50"] == report["ttft_ms"]["p95"] == pytest.approx(ttft, 0.05, 0.1)
    assert {group["rule"] for group in report["groups"]} == {"(audio)", "(images)", "main-rule"}
    assert 'rule="(audio)"' in gateway.get("/metrics", "key-admin").text


def test_a_deployment_or_listed_name_becomes_the_backends_or_the_call_is_refused(
    passing, backend, storage
):
    for path in ("/audio/transcriptions", "/images/edits", "/audio/speech"):
        storage.routes[path] = Reply({})
    gateway = passing()
    options = {"azure_endpoint": gateway.url, "api_key": "key-a", "api_version": "1"}
    with openai.AzureOpenAI(azure_deployment="small", **options) as azure:
        azure.images.edit(prompt="p", image=("a.png", LARGE))
        assert form_of(backend.received[-1])["model"] == b"small-upstream"
        azure.audio.speech.create(model="tts-1", input="Hi", voice="ash")
        assert backend.last["model"] == "small-upstream"
        assert azure.files.content(azure.files.create(file=b"x", purpose="vision").id).text == "x"

    def model_last(file, model):
        body = form(("file", file), ("model", model))
        return gateway.http.post(TRANSCRIBE, content=body, headers=FORM)

    assert model_last(b"short", b"small").is_success
    assert form_of(backend.received[-1])["model"] == b"small-upstream"
    assert model_last(LARGE, b"whisper-1").is_success
    assert "must come before the file" in model_last(LARGE, b"small").text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_arrives_before_it_is_complete_and_ends_when_its_client_leaves(
    passing, listener, is_chunked
):
    gateway = passing(url=listener[1])
    first = form(("file", b"the beginning"))[:-9] + b"." * 100
    framing = "transfer-encoding: chunked" if is_chunked else "content-length: 9000000"
    first = b"%x\r\n%b\r\n" % (len(first), first) if is_chunked else first
    with start_upload(gateway, framing, first) as client, accept_call(listener[0]) as backend:
        assert framing.encode() in receive_until(backend, first)
        client.close()
        with contextlib.suppress(ConnectionResetError):
            assert backend.recv(100) == b""
    assert eventually(lambda: gateway.report().get("a"))["requests"] == 1


def test_a_backend_that_reads_nothing_holds_the_client_back_and_its_refusal_arrives(
    passing, listener
):
    gateway, sent = passing(url=listener[1]), 0
    first = form(("file", b"x"))[:-9]
    with (
        start_upload(gateway, "content-length: 400000000", first) as client,
        accept_call(listener[0]) as backend,
    ):
        client.settimeout(0.3)
        with contextlib.suppress(TimeoutError):
            for _ in range(100):
                sent += client.send(LARGE)
        assert sent < 40_000_000  # the four sockets' buffers
        backend.sendall(b"HTTP/1.1 413 No\r\ncontent-length: 7\r\n\r\ntoo big")
        client.settimeout(5)
        assert receive_until(client, b"too big").startswith(b"HTTP/1.1 413")


def test_a_reply_arrives_as_it_is_made_holds_its_slot_and_is_never_cut_quietly(passing, storage):
    go_on = threading.Event()
    storage.routes["/audio/speech"] = Reply(stream=[b"one", go_on, HANG_UP], headers=SOUND)
    gateway = passing(a={"limits": {"concurrent": 1}})
    with gateway.http.stream("POST", "/v1/audio/speech", json={}) as reply:
        pieces = reply.iter_raw()
        assert next(pieces) == b"one"
        assert gateway.get("/v1/files").status_code == 429
        go_on.set()
        with pytest.raises(httpx.TransportError):
            next(pieces)
    assert gateway.record(reply)["error"] == "backend_disconnected"
    assert gateway.get("/v1/files").status_code == 200


def test_a_backend_never_gets_the_whole_of_a_refused_body(passing, backend, storage):
    storage.routes["/images/edits"] = storage.routes["/audio/transcriptions"] = Reply({})
    gateway = passing(settings={"max_upload_size": "4MB", "request_timeout": "1s"})
    ours, theirs = (
        gateway.openai(key).files.create(file=b"x", purpose="vision").id
        for key in ("key-a", "key-b")
    )

    def edit(file_id):
        images = [{"image_url": "data:," + "A" * 2_000_000}, {"file_id": file_id}]
        return json.dumps({"images": images}).encode()

    encoded = form(("file", b"x")).replace(b'"\r\n', b'"\r\nContent-Transfer-Encoding: base64\r\n')
    for body, headers, code in [
        (edit(theirs), {}, "file_not_found"),
        (edit(theirs), {"content-type": "image/png"}, "file_not_found"),
        (edit(ours)[:-1], {}, "invalid_json"),
        (form(("image", LARGE), ("images[0][file_id]", theirs.encode())), FORM, "file_not_found"),
        (form(("file", LARGE))[:-4], FORM, "invalid_form"),
        (b"--b", {"content-type": "multipart/form-data"}, "invalid_form"),
        (encoded, FORM, "invalid_form"),
        (form(*[("a", b"b")] * 1001), FORM, "invalid_form"),
        (form(("file", LARGE * 2)), FORM, "request_too_large"),
        (iter([LARGE, LARGE]), SOUND, "request_too_large"),
        (b"x", SOUND | {"content-encoding": "gzip"}, "unsupported_encoding"),
    ]:
        reply = gateway.http.post("/v1/images/edits", content=body, headers=headers)
        assert reply.json()["error"]["code"] == code
    for call in backend.calls("/edits"):
        assert len(call.raw) < int(call.headers.get("content-length", 1))
    assert gateway.http.post("/v1/images/edits", content=edit(ours)).is_success
    assert gateway.http.post(TRANSCRIBE, content=LARGE, headers=SOUND).is_success
    assert {edit(ours), LARGE} <= {call.raw for call in backend.received}
    with start_upload(gateway, "content-length: 999999", form(("file", b"x"))[:-9]) as stalled:
        assert receive_until(stalled, b"stood still").startswith(b"HTTP/1.1 408")


def test_an_upload_passes_a_dead_replica_but_is_never_sent_twice(passing, new_backend, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := tmp_path / "ca.pem")
    storage = Storage(secure := new_backend(tls=context))
    (dead := new_backend()).stop()
    urls = [f"{dead.url}/v1", f"{secure.url}/1/v1", f"{secure.url}/2/v1"]
    gateway = passing(
        sections={"backends": {"main": {"url": urls}}}, settings={"ca_bundle": bundle}
    )
    for status in (200, 200, 200, 429, 500):
        storage.routes["/audio/transcriptions"] = Reply({}, status=status)
        assert gateway.http.post(TRANSCRIBE, content=LARGE, headers=SOUND).status_code == status
    assert [call.raw == LARGE for call in secure.calls("/transcriptions")] == [True] * 5


@settings(max_examples=60)
@given(st.lists(st.text('"\\é😀a{\n', max_size=90), max_size=5), st.integers(1, 40), st.booleans())
def test_an_outline_names_the_same_ids_however_it_is_cut(texts, step, ascii_only):
    body = {"input": [{"text": text, "file_id": f"f{n}"} for n, text in enumerate(texts)]}
    data = json.dumps(body, ensure_ascii=ascii_only).encode()
    read = Outline(longest_string=20, step=1)
    for at in range(0, len(data), step):
        read.feed(data[at : at + step])
    assert list(named_ids(read.document())) == list(named_ids(body))


def test_a_batch_line_gets_the_backends_name_for_its_model(passing, storage):
    lines = [{"custom_id": n, "url": "/v1/embeddings", "body": {"model": n}} for n in ("big", "x")]
    content = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    made = passing().openai().files.create(file=("in.jsonl", content), purpose="batch")
    sent = map(json.loads, storage.contents[made.id].splitlines())
    assert [line["body"]["model"] for line in sent] == ["big-upstream", "x"]


def test_anthropics_files_are_listed_page_by_page(passing, storage):
    client = passing(kind="anthropic").anthropic()
    ids = [client.files.upload(file=("a.txt", b"text")).id for _ in range(25)]

    def by_tokens(request):
        if request.method == "POST":
            return Reply({})
        start = int(request.path.partition("page=at")[2].partition("&")[0] or 0)
        data = [{"id": id, "type": "file", "created_at": "2026"} for id in ids[start : start + 10]]
        return Reply({"data": data, "next_page": f"at{start + 10}" if start < 20 else None})

    storage.routes["/files"] = by_tokens
    assert [file.id for file in client.files.list(limit=10)] == ids


def test_a_transcription_keeps_its_azure_deployments_path(passing, backend):
    gateway = passing(kind="azure", url=f"{backend.url}/openai")
    backend.routes = {"": Reply({"text": "Hi"})}
    path = "/openai/deployments/whisper/audio/transcriptions?api-version=2025-04-01"
    assert gateway.http.post(path, content=form(("file", b"sound")), headers=FORM).is_success
    assert backend.model_calls[-1].path.endswith(path)
