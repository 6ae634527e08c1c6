"""A backend on a real socket, whose every byte a test can script."""

import contextlib
import json
import select
import socket
import struct
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets.frames import Opcode
from websockets.protocol import SERVER, Protocol
from websockets.utils import accept_key

from tests.support import events

RESET = object()  # drop the connection with a TCP reset
HANG_UP = object()  # close it without ending the chunked body


@dataclass
class Reply:
    """`body` is JSON or bytes. `stream` holds bytes to send, and seconds or Events to wait for."""

    body: object = None
    stream: list | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    close_after: bool = False


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    raw: bytes
    port: int
    hung_up: threading.Event = field(default_factory=threading.Event)
    sent: int = 0

    @property
    def json(self):
        return json.loads(self.raw)


def usual_reply(request):
    path = request.path.partition("?")[0]
    if path.endswith("/moderations"):
        given = request.json["input"]
        flags = [
            "forbidden" in str(text) for text in (given if isinstance(given, list) else [given])
        ]
        return Reply({"results": [{"flagged": f, "categories": {"violence": f}} for f in flags]})
    if path.endswith("/search"):
        return Reply(
            {
                "results": [
                    {"id": f"d{n}", "text": f"passage {n}", "score": 1 - n / 10} for n in range(6)
                ]
            }
        )
    if path.endswith("/rerank"):
        count = len(request.json["documents"])
        return Reply(
            {"results": [{"index": n, "relevance_score": n / count} for n in range(count)]}
        )
    if path.endswith("/embeddings"):
        return Reply({"object": "list", "data": [{"index": 0, "embedding": [0.5, 0.25]}]})
    if path.endswith("/count_tokens"):
        return Reply({"input_tokens": 7})
    if path.endswith("/models"):
        return Reply({"object": "list", "data": [{"id": "served", "object": "model"}]})
    if path.endswith(("/apply-template", "/props", "/api/ps", "/tokenize")):
        return Reply({"error": "not found"}, status=404)
    if "/responses/" in path:
        return Reply(events.response_object())
    builders = {"messages": events.messages_stream, "responses": events.responses_stream}
    build = builders.get(path.rpartition("/")[2], events.chat_stream)
    if path.endswith("/completions") and not path.endswith("/chat/completions"):
        build = events.completions_stream
    return Reply(stream=build("Hello", " there"))


class Backend:
    def __init__(self, tls=None):
        self.received = []
        self.connections = 0
        self.takes_sockets = False  # then each message is received with the method "WS"
        self.script = deque()  # replies for the next model calls, before the usual ones resume
        self.routes = {}  # the end of a path, to a Reply or to a function that makes one
        self._stopping = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.backend = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        self._stopping.set()
        self._server.shutdown()
        self._server.server_close()

    def will_stream(self, *parts):
        self.script.append(Reply(stream=list(parts)))

    def will_answer(self, body, status=200, **options):
        self.script.append(Reply(body, status=status, **options))

    def calls(self, ending):
        return [request for request in self.received if request.path.endswith(ending)]

    @property
    def model_calls(self):
        return [request for request in self.received if not _is_side_call(request.path)]

    @property
    def last(self):
        """The body of the latest call to a model."""
        return self.model_calls[-1].json

    def reply_to(self, request):
        reply = next((r for end, r in self.routes.items() if request.path.endswith(end)), None)
        if reply is None and self.script and not _is_side_call(request.path):
            reply = self.script.popleft()
        return reply(request) if callable(reply) else reply or usual_reply(request)


def _is_side_call(path):
    about_itself = ("/apply-template", "/models", "/props", "/api/ps", "/tokenize")
    return path.endswith(("/moderations", "/search", "/rerank", *about_itself))


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        pass  # the gateway hangs up on purpose in many tests


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.backend.connections += 1

    def do_POST(self):
        backend = self.server.backend
        raw = self._read_body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        if "sec-websocket-key" in headers:
            return self._serve_socket(headers)
        request = Received(self.command, self.path, headers, raw, self.client_address[1])
        backend.received.append(request)
        reply = backend.reply_to(request)
        try:
            self._send(reply, request)
        except OSError:
            request.hung_up.set()
            self.close_connection = True
        return None

    do_GET = do_DELETE = do_POST

    def _serve_socket(self, headers):
        backend, protocol = self.server.backend, Protocol(SERVER, max_size=None)
        if not backend.takes_sockets:
            return self._send(Reply({"error": {"message": "No sockets."}}, status=404), None)
        self.send_response(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        self.send_header("sec-websocket-accept", accept_key(headers["sec-websocket-key"]))
        self.end_headers()
        self.close_connection = True
        while data := self.connection.recv(65536):
            protocol.receive_data(data)
            for frame in (f for f in protocol.events_received() if f.opcode is Opcode.TEXT):
                raw, port = bytes(frame.data), self.client_address[1]
                backend.received.append(request := Received("WS", self.path, headers, raw, port))
                try:
                    self._send_events(backend.reply_to(request), protocol)
                except OSError:
                    return request.hung_up.set()
        return None

    def _send_events(self, reply, protocol):
        if reply is RESET or reply is HANG_UP:
            raise ConnectionError
        refusal = {"type": "error", "status": reply.status, **(reply.body or {})}
        for part in reply.stream or [events.data(refusal)]:
            if isinstance(part, bytes):
                protocol.send_text(part.partition(b"data: ")[2].strip())
                self.wfile.write(b"".join(protocol.data_to_send()))
            elif part is RESET or part is HANG_UP:
                raise ConnectionError
            else:
                self._wait(part)

    def _read_body(self):
        """A body in chunks that is cut short counts as empty."""
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while line := self.rfile.readline().strip():
            chunks.append(self.rfile.read(int(line, 16) + 2)[:-2])
            if line == b"0":
                return b"".join(chunks)
        return b""

    def _send(self, reply, request):
        if reply is RESET or reply is HANG_UP:
            return self._drop(reply)
        self._wait(reply.delay)
        self.send_response(reply.status)
        kind = "application/json" if reply.stream is None else "text/event-stream"
        for name, value in ({"content-type": kind} | reply.headers).items():
            self.send_header(name, value)
        self.close_connection = reply.close_after
        if reply.stream is None:
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for part in reply.stream:
            if part is RESET or part is HANG_UP:
                return self._drop(part)
            if isinstance(part, bytes):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
                request.sent += len(part)
            elif isinstance(part, threading.Event):
                while not part.is_set():
                    self._wait(0.005)
            else:
                self._wait(part)
        return self.wfile.write(b"0\r\n\r\n")

    def _wait(self, seconds):
        """Sleep, but notice at once if the gateway hangs up."""
        if seconds and select.select([self.connection], [], [], seconds)[0]:
            raise ConnectionError
        if self.server.backend._stopping.is_set():
            raise ConnectionError

    def _drop(self, how):
        self.close_connection = True
        with contextlib.suppress(OSError):
            if how is RESET:
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.rfile.close()
                self.connection.close()
            else:
                self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass
