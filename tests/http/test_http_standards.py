"""What HTTP's standards, and the clients that rely on them, expect of a gateway."""

import contextlib
import gzip
import json
import os
import socket
import ssl
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import brotli
import psutil
import pytest
import trustme

from gateway.errors import GatewayError
from gateway.http.compression import zstd
from gateway.http.protocol import MAX_HEAD_SIZE
from gateway.upstream.retries import retry_after_s
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import REQUESTS, eventually
from tests.support.raw_http import chunked, raw_server, read_reply, request, until_closed

CHAT = "/v1/chat/completions"
BODY = json.dumps(REQUESTS[CHAT]).encode()
STREAM = b"".join(events.chat_stream("Hello", " there"))
SSE = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


def code_of(answer):
    return answer.status_code, answer.json()["error"]["code"]


def test_a_websocket_handshake_on_another_route_gets_426_and_http_goes_on(serve):
    handshake = (
        b"GET /v1/realtime HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with serve().connect() as connection:
        connection.sendall(handshake)
        reply, body = read_reply(connection)
        assert (reply.status, json.loads(body)["error"]["code"]) == (426, "websocket_unsupported")
        connection.sendall(b"".join(request()))
        assert read_reply(connection)[0].status == 200


def test_a_zstd_request_is_read_within_the_size_limit(serve, backend):
    gateway = serve(settings={"max_request_size": "100KB"})

    def post(content):
        return gateway.http.post(CHAT, content=content, headers={"content-encoding": "zstd"})

    assert post(zstd.compress(BODY)).status_code == 200
    assert post(zstd.compress(BODY[:9]) + zstd.compress(BODY[9:])).status_code == 200
    assert [call.json["messages"] for call in backend.received] == [REQUESTS[CHAT]["messages"]] * 2
    assert not any("content-encoding" in call.headers for call in backend.received)
    assert post(zstd.compress(BODY + b" " * 5_000_000)).status_code == 413
    for broken in (zstd.compress(BODY)[:-2], BODY, b""):
        assert code_of(post(broken)) == (400, "invalid_encoding")


ENCODED = {
    "br": brotli.compress,
    "gzip": lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
    "zstd": zstd.compress,
}


def test_a_compressed_reply_is_passed_on_whole_or_not_as_a_success(serve, backend):
    gateway, vectors = serve(), {"object": "list", "data": [{"embedding": [0.5] * 99}]}

    def embed(encoding, body):
        backend.script.append(Reply(body, headers={"content-encoding": encoding}))
        return gateway.post("/v1/embeddings", model="big", input="x")

    for encoding, compress in ENCODED.items():
        body = compress(json.dumps(vectors).encode())
        assert embed(encoding, body).json()["data"] == vectors["data"]
        assert code_of(embed(encoding, body[:-3])) == (502, "unreadable_reply")
        backend.script.append(
            Reply(stream=[compress(STREAM)], headers={"content-encoding": encoding})
        )
        assert events.payloads(gateway.chat(stream=True).text)[2]["choices"][0]["delta"] == {
            "content": " there"
        }
    assert code_of(embed("compress", b"\x1f\x9d")) == (502, "unreadable_reply")


def test_a_request_is_not_sent_again_once_part_of_a_status_line_has_come(serve, cleanup):
    heard = []

    def speak(connection, first):
        heard.append(first)
        connection.sendall(SSE + b"Content-Length: %d\r\n\r\n%b" % (len(STREAM), STREAM))
        heard.append(connection.recv(65536))
        connection.sendall(b"HTTP/1.1 2")

    gateway = serve(url=cleanup.enter_context(raw_server(speak)))
    gateway.wait_for_idle_connection()  # so that both requests take it
    assert gateway.chat().status_code == 200
    assert code_of(gateway.chat()) == (502, "backend_disconnected")
    assert len(heard) == 2


@pytest.mark.parametrize("status", [599, 600, 999])
def test_a_status_that_http_does_not_define_still_gives_an_error_in_json(serve, cleanup, status):
    sent = b'HTTP/1.1 %d Odd\r\nContent-Length: 15\r\n\r\n{"error":"odd"}' % status
    url = cleanup.enter_context(raw_server(lambda connection, _: connection.sendall(sent)))
    answer = serve(url=url).chat()
    assert (answer.status_code, "odd" in json.dumps(answer.json()["error"])) == (status, True)


def test_connections_in_both_directions_have_tcp_keep_alive(serve, backend):
    gateway = serve()
    gateway.chat()
    own, backends = (int(url.rpartition(":")[2]) for url in (gateway.url, backend.url))
    connections = [c for c in psutil.Process().net_connections() if c.raddr]
    for side in (
        [c.fd for c in connections if c.laddr.port == own],
        [c.fd for c in connections if c.raddr.port == backends],
    ):
        with socket.socket(fileno=os.dup(side[0])) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 15


@pytest.mark.parametrize(
    "form", ["%a %b %e %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT"]
)
def test_a_date_in_retry_after_is_gmt_in_every_form(form, cleanup):
    cleanup.callback(time.tzset)
    cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("TZ", "EST5")
    time.tzset()
    date = time.strftime(form, time.gmtime(time.time() + 60)).encode()
    error = GatewayError(429, "slow_down", "", headers=[(b"retry-after", date)])
    assert retry_after_s(error) == pytest.approx(60, abs=5)


def test_replies_have_a_date_and_a_405_says_what_is_allowed(serve):
    gateway = serve()
    for answer in (gateway.chat(), gateway.chat(stream=True), gateway.get("/nowhere")):
        (date,) = answer.headers.get_list("date")
        assert abs((datetime.now(UTC) - parsedate_to_datetime(date)).total_seconds()) < 30
    for method, path, allowed in (
        ("GET", CHAT, {"POST"}),
        ("GET", "/gateway/prefetch", {"POST"}),
        ("PUT", "/v1/models", {"GET"}),
        ("PUT", "/v1/responses/resp_1", {"GET", "DELETE"}),
        ("GET", "/v1/responses/resp_1/cancel", {"POST"}),
    ):
        answer = gateway.http.request(method, path)
        assert (answer.status_code, set(answer.headers["allow"].split(", "))) == (405, allowed)


@pytest.mark.parametrize(
    ("host", "validity", "problem"),
    [
        ("127.0.0.1", {}, "is for another host"),
        ("localhost", {}, "is for another host"),
        ("127.0.0.1", {"not_after": datetime(2020, 1, 1)}, "has expired"),
    ],
)
def test_a_certificates_fault_is_named(serve, new_backend, tmp_path, host, validity, problem):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host if validity else "other.invalid", **validity).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    url = new_backend(tls=tls).url.replace("127.0.0.1", host)
    answer = serve(url=url, settings={"ca_bundle": tmp_path / "ca.pem"}).chat()
    assert f"its certificate {problem}" in answer.json()["error"]["message"]


def test_a_backend_that_accepts_no_connection_leaves_retrying_to_the_sdk(serve, cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    with contextlib.suppress(TimeoutError):  # until its queue is full
        for _ in range(200):
            cleanup.enter_context(socket.create_connection(listener.getsockname(), timeout=0.1))
    gateway = serve("connect_timeout: 100ms", url=f"http://127.0.0.1:{listener.getsockname()[1]}")
    ignored = gateway.chat()
    listener.close()
    refused = gateway.chat()
    assert code_of(ignored) == (504, "connect_timeout")
    assert code_of(refused) == (502, "backend_unreachable")
    assert "x-should-retry" not in {*ignored.headers, *refused.headers}


def test_a_head_over_the_limit_gets_431_however_it_is_made_up(serve, backend):
    gateway = serve()
    for sent in (
        b"".join(request("x-long: " + "y" * 100_000)),
        b"".join(request(*[f"x-{n}: y" for n in range(10_000)])),
        b"".join(request("x-long: " + "y" * 100_000, "Connection: Upgrade", "Upgrade: h2c")),
        b"GET /healthz?%b HTTP/1.1\r\n\r\n" % (b"y" * 100_000),
        b"GET /healthz HTTP/1.1\r\nx-endless: " + b"y" * 100_000,
    ):
        with gateway.connect() as connection:
            connection.sendall(sent)
            reply, body = read_reply(connection)
        assert (reply.status, json.loads(body)["error"]["code"]) == (431, "headers_too_large")
    assert backend.received == []
    assert gateway.chat(headers={"x-long": "y" * (MAX_HEAD_SIZE - 1000)}).status_code == 200


def test_a_later_requests_head_has_the_same_time_as_the_first(serve):
    with serve(settings={"request_timeout": "300ms"}).connect() as connection:
        connection.sendall(b"".join(request()))
        assert read_reply(connection)[0].status == 200
        time.sleep(0.4)  # an idle connection is not late
        connection.sendall(b"".join(request()))
        assert read_reply(connection)[0].status == 200
        connection.sendall(b"POST /v1/chat")
        assert until_closed(connection).startswith(b"HTTP/1.1 408")


def test_a_client_that_leaves_after_a_long_body_or_a_second_request_is_noticed(serve, backend):
    gateway, (head, body) = serve(), request("Transfer-Encoding: chunked", framed=False)
    for number, sent in enumerate(
        (b"".join(request(padding="x" * 2_000_000)), (head + chunked(body) + chunked(b"")) * 2)
    ):
        backend.will_stream(30)
        with gateway.connect() as connection:
            connection.sendall(sent)
            (call,) = eventually(lambda number=number: backend.received[number:])
        assert call.hung_up.wait(5)
