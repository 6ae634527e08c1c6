"""One request and its response on a client's connection, as ASGI sees them."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope

from gateway.downstream.body import BODY_ARRIVED
from gateway.downstream.client import ON_END
from gateway.errors import GatewayError
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import encode

log = logging.getLogger(__name__)

_MOST_UNREAD = 1024 * 1024
_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b" % (s.value, s.phrase.encode()) for s in HTTPStatus}


class Line(Protocol):
    """What a cycle needs of its connection."""

    transport: asyncio.Transport
    loop: asyncio.AbstractEventLoop
    is_backed_up: bool

    @property
    def is_retiring(self) -> bool: ...

    def read_on(self, is_wanted: bool) -> None: ...

    def cycle_ended(self, keep_alive: bool) -> None: ...


def last_words(error: GatewayError) -> bytes:
    """A whole response, for when the application cannot give one."""
    body = encode(openai_envelope(error))
    head = b"%b\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close"
    return head % (_STATUS_LINES[error.status], len(body)) + b"\r\n\r\n" + body


class Cycle:
    __slots__ = (
        "_awaits_continue",
        "_drained",
        "_has_spoken",
        "_head",
        "_is_chunked",
        "_is_read",
        "_line",
        "_news",
        "_on_end",
        "_unread",
        "_unread_size",
        "has_body",
        "is_over",
        "keep_alive",
        "scope",
    )

    def __init__(self, line: Line, scope: Scope, keep_alive: bool, awaits_continue: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.has_body = False  # all of it has arrived
        self.is_over = False  # the response is complete, or the client has gone
        self._line = line
        self._awaits_continue = awaits_continue
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._is_read = self._is_chunked = self._has_spoken = False
        self._head = b""  # held back, to go in one packet with the start of the body
        self._news: asyncio.Event | None = None
        self._drained: asyncio.Event | None = None
        self._on_end: Callable[[], None] | None = None

    async def run(self, app: ASGIApp) -> None:
        self.scope[ON_END] = self._call_at_end
        try:
            await app(self.scope, self.receive, self.send)
        except Exception:
            log.exception("%s %a failed unexpectedly.", self.scope["method"], self.scope["path"])
        finally:
            del self.scope[ON_END]  # it refers back here
            if not self.is_over:
                if not self._has_spoken:
                    error = GatewayError(500, "internal_error", "The gateway failed; see its log.")
                    self._line.transport.write(last_words(error))
                self._line.transport.close()

    # The connection's side

    def received(self, data: bytes) -> None:
        if not self.is_over:
            self._unread.append(data)
            self._unread_size += len(data)
            if self._unread_size > _MOST_UNREAD:
                self._line.read_on(False)
            if self._news:
                self._news.set()

    def received_all(self) -> None:
        self.has_body = self.scope[BODY_ARRIVED] = True
        if self._news:
            self._news.set()

    def drained(self) -> None:
        if self._drained:
            self._drained.set()

    def end(self) -> None:
        self.is_over = True
        self._unread.clear()
        self.drained()
        if self._news:
            self._news.set()
        if on_end := self._on_end:
            self._on_end = None
            on_end()

    # The application's side

    async def receive(self) -> Message:
        while not self.is_over:
            if self._unread or (self.has_body and not self._is_read):
                body, self._is_read = b"".join(self._unread), self.has_body
                if self._unread_size > _MOST_UNREAD:
                    self._line.read_on(True)
                self._unread, self._unread_size = [], 0
                return {"type": "http.request", "body": body, "more_body": not self.has_body}
            if self._awaits_continue and not (self.has_body or self._has_spoken):
                self._awaits_continue = False
                self._line.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._news = self._news or asyncio.Event()
            self._news.clear()
            await self._news.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        line = self._line
        while line.is_backed_up and not self.is_over:
            self._drained = self._drained or asyncio.Event()
            self._drained.clear()
            await self._drained.wait()
        if self.is_over or line.transport.is_closing():
            return
        if message["type"] == "http.response.start":
            self._head = self._head_of(message)
            return
        body, is_last = message.get("body", b""), not message.get("more_body")
        if self._is_chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            if is_last:
                body += b"0\r\n\r\n"
        if not self._has_spoken:
            body = self._head if self.scope["method"] == "HEAD" else self._head + body
            self._head, self._has_spoken = b"", True
        line.transport.write(body)
        if is_last:
            self.end()
            line.cycle_ended(self.keep_alive)

    def _head_of(self, message: Message) -> bytes:
        status, headers = message["status"], message.get("headers", ())
        lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d " % status, *map(b": ".join, headers)]
        names = dict(headers)
        if b"content-length" not in names and status not in (204, 304):
            if self.scope["http_version"] == "1.0":  # as nginx speaks, unless told otherwise
                self.keep_alive = False
            elif self.scope["method"] != "HEAD":
                self._is_chunked = True
                lines.append(b"transfer-encoding: chunked")
        # A client that was never told to continue may or may not send its body.
        if self._line.is_retiring or (self._awaits_continue and not self.has_body):
            self.keep_alive = False
        if b"connection" in names:
            self.keep_alive = self.keep_alive and names[b"connection"] != b"close"
        elif not self.keep_alive:
            lines.append(b"connection: close")
        head = b"\r\n".join(lines)
        if not head.count(b"\n") == head.count(b"\r") == len(lines) - 1:
            raise ValueError("a header holds a line break")
        return head + b"\r\n\r\n"

    def _call_at_end(self, callback: Callable[[], None]) -> None:
        if self.is_over:
            self._line.loop.call_soon(callback)
        else:
            self._on_end = callback
