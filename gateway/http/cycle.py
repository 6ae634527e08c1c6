"""One request and its response on a client's connection, as ASGI sees them."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Final

from mypy_extensions import trait
from starlette.types import ASGIApp, Message

from gateway.errors import GatewayError
from gateway.records.headers import Headers
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import encode

log = logging.getLogger(__name__)

# The key of the request's `Cycle` in its ASGI scope. It is absent under another ASGI server.
CYCLE: Final = "gateway.cycle"
# The key of the Azure deployment that the path names as its model.
DEPLOYMENT: Final = "gateway.deployment"

_MOST_UNREAD: Final = 64 * 1024  # of a body, beside one read
_PHRASES: Final = {status.value: status.phrase.encode() for status in HTTPStatus}


@trait
class ClientConnection:
    """What a cycle needs of its connection."""

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def is_backed_up(self) -> bool:
        """Whether the client is behind with its reading."""
        raise NotImplementedError

    def is_retiring(self) -> bool:
        """Whether the next reply is to be the last."""
        raise NotImplementedError

    def date_header(self) -> bytes:
        raise NotImplementedError

    def pace_reading(self) -> None:
        raise NotImplementedError

    def answered(self, cycle: "Cycle") -> None:
        raise NotImplementedError

    def hand_over(self, cycle: "Cycle") -> None:
        """Stop reading HTTP, and give the cycle all that arrives."""
        raise NotImplementedError


class Cycle:
    """The pipeline takes it from the scope, for what ASGI cannot express or would make slow."""

    def __init__(
        self,
        connection: ClientConnection,
        scope: dict[str, Any],
        keep_alive: bool,
        awaits_continue: bool,
    ) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.arrived = 0.0  # at this machine, on the timeline's clock, if that is known
        self.arrival_is_estimated = False
        self.is_shed = False  # an overload refuses it, and the application is to say so
        self.has_body = False  # all of it has come, so reading it needs no timer
        self.has_written = False  # some of the reply has been written
        self.is_over = False  # the reply is complete, or the client has gone
        self.task: asyncio.Task[None] | None = None
        self._connection = connection
        self._expects_continue = self._awaits_continue = awaits_continue
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._is_read = False
        self._head = b""  # held back, to share a write with the start of the body
        self._is_chunked = False
        self._unsent = -1  # of the length that the head declares, if it declares one
        self._changed: asyncio.Event | None = None
        self._on_end: list[Callable[[], None]] = []

    async def run(self, app: ASGIApp, running: "set[asyncio.Task[None]]") -> None:
        scope = self.scope
        scope[CYCLE] = self
        try:
            await app(scope, self.receive, self.send)
        except Exception:
            log.exception("%s %a failed unexpectedly.", scope["method"], scope["path"])
        finally:
            del scope[CYCLE]  # it refers back here
            if self.task is not None:
                running.discard(self.task)
                self.task = None
            if not self.is_over:
                self._break_off()

    # The connection's side

    @property
    def is_behind(self) -> bool:
        """Whether the application has yet to read a good deal of a body that is still coming."""
        return self._unread_size > _MOST_UNREAD and not self.has_body

    def received(self, data: bytes) -> None:
        if not self.is_over:
            self._unread.append(data)
            self._unread_size += len(data)
            self.wake()

    def received_all(self) -> None:
        self.has_body = True
        self.wake()

    def wake(self) -> None:
        if self._changed is not None:
            self._changed.set()

    def end(self) -> None:
        self.is_over, self._unread_size = True, 0
        self._unread.clear()
        self.wake()
        while self._on_end:
            self._on_end.pop()()

    # The application's side

    def take_body(self) -> bytes:
        """What has come and has not been taken. Once `has_body` holds, that is all of the rest."""
        was_behind, unread = self.is_behind, self._unread
        self._unread, self._unread_size, self._is_read = [], 0, self.has_body
        if was_behind:
            self._connection.pace_reading()
        return b"".join(unread)

    def call_at_end(self, call: Callable[[], None]) -> None:
        """Call back when the client leaves or the reply is complete. It needs no waiting task."""
        if self.is_over:
            asyncio.get_running_loop().call_soon(call)
        else:
            self._on_end.append(call)

    def write_now(self, data: bytes) -> bool:
        """Send more of a stream with no `await`, or return False if that cannot be done now."""
        if (
            self.is_over
            or not (self._is_chunked and self.has_written)
            or self._connection.is_backed_up()
        ):
            return False
        self._connection.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def switch_protocols(self, headers: Headers) -> None:
        """Answer 101. From then on `receive` gives whatever the client sends, until it leaves."""
        self.has_written, self.has_body, self._is_read, self.keep_alive = True, False, False, False
        self._connection.write(head_of([status_line(101), *map(b": ".join, headers)]))
        self._connection.hand_over(self)

    def write_through(self, data: bytes) -> None:
        """After a 101. It never waits, so the caller heeds `is_backed_up`."""
        self._connection.write(data)

    @property
    def is_backed_up(self) -> bool:
        return self._connection.is_backed_up()

    async def drained(self) -> None:
        while self._connection.is_backed_up() and not self.is_over:
            await self._wait()

    async def receive(self) -> Message:
        while not self.is_over:
            if self._unread or (self.has_body and not self._is_read):
                body = self.take_body()
                return {"type": "http.request", "body": body, "more_body": not self.has_body}
            if self._awaits_continue and not (self.has_body or self.has_written):
                self._awaits_continue = False
                self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._connection.is_backed_up():
            await self.drained()
        if message["type"] == "http.response.start":
            self._start(message["status"], message.get("headers") or [])
        else:
            self._write(message.get("body", b""), is_last=not message.get("more_body"))

    def _start(self, status: int, headers: Headers) -> None:
        may_have_body = status != 204 and status != 304 and self.scope["method"] != "HEAD"
        parts = [status_line(status), self._connection.date_header()]
        # A client that asked whether to continue may or may not send its body after a reply.
        is_body_in_doubt = self._expects_continue and not self.has_body
        if self._connection.is_retiring() or is_body_in_doubt:
            self.keep_alive = False
        for name, value in headers:
            if name == b"content-length":
                self._unsent = int(value)
            elif name == b"connection" and value == b"close":
                self.keep_alive = False
                continue
            parts.append(name + b": " + value)
        if not may_have_body:
            self._unsent = 0
        elif self._unsent < 0 and self.scope["http_version"] != "1.0":
            # HTTP/1.0, which nginx speaks unless told otherwise, ends a stream by closing instead.
            self._is_chunked = True
            parts.append(b"transfer-encoding: chunked")
        if not self.keep_alive:
            parts.append(b"connection: close")
        self._head = head_of(parts)

    def _write(self, body: bytes, *, is_last: bool) -> None:
        if self.is_over:
            return
        if self._is_chunked:
            ending = b"0\r\n\r\n" if is_last else b""
            body = b"%x\r\n%b\r\n%b" % (len(body), body, ending) if body else ending
        elif self._unsent >= 0:
            body = b"" if self.scope["method"] == "HEAD" else body
            if len(body) > self._unsent or (is_last and len(body) < self._unsent):
                raise ValueError("the body's length is not the one that was declared")
            self._unsent -= len(body)
        if not self.has_written:
            body, self._head, self.has_written = self._head + body, b"", True
        self._connection.write(body)
        if is_last:
            self._connection.answered(self)

    async def _wait(self) -> None:
        changed = self._changed = self._changed or asyncio.Event()
        changed.clear()
        await changed.wait()

    def _break_off(self) -> None:
        """The connection is closed, so that half of a reply cannot pass for a whole one."""
        if not self.has_written:
            error = GatewayError(500, "internal_error", "The gateway failed; see its log.")
            self._connection.write(error_response_bytes(error))
        self.keep_alive = False
        self._connection.answered(self)


def status_line(status: int) -> bytes:
    """A backend's error keeps its status, even one that HTTP does not define."""
    if status == 200:
        return b"HTTP/1.1 200 OK"
    return b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b""))


def head_of(lines: list[bytes]) -> bytes:
    """Of a request or a reply."""
    everything = b"".join(lines)
    if 10 in everything or 13 in everything:
        raise ValueError("a header holds a line break")
    return b"\r\n".join(lines) + b"\r\n\r\n"


def json_reply(status: int, headers: Headers, document: object) -> bytes:
    body = encode(document)
    framing = [b"content-type: application/json", b"content-length: %d" % len(body)]
    return head_of([status_line(status), *map(b": ".join, headers), *framing]) + body


def error_response_bytes(error: GatewayError) -> bytes:
    """A whole reply, for when the application cannot give one."""
    headers = [(b"connection", b"close"), *error.headers]
    return json_reply(error.status, headers, openai_envelope(error))
