"""A client's connection: uvicorn's HTTP/1.1 protocol, with the limits that a front door needs.

Left alone, it waits for a request's head without limit of time or size, queues any number of
pipelined requests, keeps a client that reads nothing, and loses the body of a request that offers
an upgrade. Its names are not public, which is why pyproject.toml bounds its version.
"""

import asyncio
import functools
import math
from collections.abc import Callable, Sized
from itertools import chain
from typing import Any

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from gateway.errors import GatewayError
from gateway.http.scope import BODY_ARRIVED, HOLD_HEAD, ON_END, WRITE_NOW
from gateway.records.headers import Headers
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import encode

MAX_HEAD_SIZE = 64 * 1024
_MOST_PIPELINED = 64
# Closing a socket with unread input resets it, which can destroy the refusal on its way.
_LINGER_S = 1

# A backend's error keeps its status, and uvicorn would fail on one that HTTP does not define.
STATUS_LINE.update({status: b"HTTP/1.1 %d \r\n" % status for status in range(600, 1000)})


class HttpProtocol(HttpToolsProtocol):
    scope: Any
    parser: Any
    headers: Headers

    def __init__(self, timeout_s: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._timeout_s = timeout_s
        self._framing = 0  # bytes read since the last whole head or piece of a body
        self._declined: list[tuple[bytes, bytes]] = []  # the Upgrade headers of this request
        self._is_refused = False
        # uvicorn's own `cycle` is the latest request to arrive, which may be waiting its turn.
        self._answering: RequestResponseCycle | None = None
        self._at_end: list[Callable[[], None]] = []
        self._head_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    # The transport's side

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.scheme == "http":  # under TLS, a limit of 0 would pause writing for good
            transport.set_write_buffer_limits(0)  # or uvloop holds a write until the loop turns
        self.flow = _BoundedFlow(transport, self.pipeline)
        self._time_head()

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        unread: list[bytes | memoryview] = [data]  # the next to be read is last
        while unread and not self._is_refused:
            try:
                self.parser.feed_data(piece := unread.pop())
            except httptools.HttpParserUpgrade as upgrade:
                unread += (memoryview(piece)[upgrade.args[0] :], self._decline_upgrade())
            except httptools.HttpParserError:
                message = "The request is not valid HTTP/1.1."
                self._refuse(GatewayError(400, "invalid_http", message))
        if self._is_refused:
            return
        if self._framing > MAX_HEAD_SIZE:
            self._refuse(_head_too_large())
        elif not (
            self._answering or self._head_timer or (self.cycle and self.scope is self.cycle.scope)
        ):
            self._time_head()  # a later request has begun, and its head is incomplete

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._abandon()
        if self._stall_timer:
            self._stall_timer.cancel()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reading(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    # The parser's side

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        self._framing, headers = 0, self.headers
        if len(self.url) + sum(map(len, chain(*headers))) + 4 * len(headers) > MAX_HEAD_SIZE:
            self._refuse(_head_too_large())
            raise ValueError("stops the parser")
        if self.parser.should_upgrade():
            return
        headers += self._declined
        super().on_headers_complete()
        self.headers, self._declined = [], []  # trailers must not pass for headers
        if self.expect_100_continue:  # a client never told to continue may send its body or not
            self.cycle.keep_alive = False
        if not self.cycle.keep_alive:
            self.cycle.transport = _ClosesAfterBody(self)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self.scope[BODY_ARRIVED] = True
        self.flow.resume_reading()  # or after a long body, the client's leaving goes unnoticed
        if self.expect_100_continue and not self.cycle.response_started:
            may_stay = self.scope["http_version"] == "1.1" and not self.server_state.lame_duck
            self.cycle.keep_alive = may_stay and self.parser.should_keep_alive()

    # The application's side

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        scope: Any = cycle.scope
        scope[ON_END], scope[WRITE_NOW] = self._on_end, self._write_now
        scope[HOLD_HEAD] = self._hold_head
        self._answering = cycle
        if scope["http_version"] == "1.0":
            app = functools.partial(_without_chunks, app, cycle)
        self._begin(cycle, app)

    def _begin(self, cycle: RequestResponseCycle, app: Any) -> None:
        super()._start_asgi_task(cycle, app)

    def _on_end(self, call: Callable[[], None]) -> None:
        if self._answering:
            self._at_end.append(call)
        else:
            self.loop.call_soon(call)

    def _hold_head(self) -> None:
        if cycle := self._answering:
            cycle.transport = _JoinsTwoWrites(cycle)  # type: ignore[assignment]

    def _write_now(self, data: bytes) -> bool:
        cycle = self._answering
        if cycle is None or self.flow.write_paused or not cycle.chunked_encoding:
            return False
        if not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def on_response_complete(self) -> None:
        if self.cycle.body and self.cycle.response_complete:  # refused unread
            self.cycle.body = bytearray()
        self._end_answer()
        super().on_response_complete()

    def _end_answer(self) -> None:
        self._answering = None
        while self._at_end:
            self._at_end.pop()()

    def _abandon(self) -> None:
        self._stop_waiting()
        self.pipeline.clear()
        if cycle := self._answering:
            cycle.disconnected, cycle.waiting_for_100_continue = True, False
            cycle.message_event.set()
            self._end_answer()

    # Limits

    def _decline_upgrade(self) -> bytes:
        """Return the head without its offer, at which the parser has stopped, to be read again.

        Java's client offers HTTP/2 with every request.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            message, allow = "The gateway opens no tunnels.", [(b"allow", b"GET, POST, DELETE")]
            self._refuse(GatewayError(405, "method_not_allowed", message, headers=allow))
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has it
        self._declined = [header for header in self.headers if header[0] == b"upgrade"]
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def _time_head(self) -> None:
        self._stop_waiting()
        message = f"The request's headers did not arrive within {self._timeout_s:g} s."
        error = GatewayError(408, "request_timeout", message)
        self._head_timer = self.loop.call_later(self._timeout_s, self._refuse, error)

    def _stop_waiting(self) -> None:
        self._unset_keepalive_if_required()
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _watch_reading(self, unsent_before: float) -> None:
        """A client that reads nothing would hold its socket, and a backend's slot, for ever."""
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._stall_timer = self.loop.call_later(self._timeout_s, self._watch_reading, unsent)
        else:
            self.transport.abort()

    def _refuse(self, error: GatewayError) -> None:
        """End the connection, and say why unless that would pass for part of another reply."""
        if self._is_refused or self.transport.is_closing():
            self._is_refused = True
            return
        cycle = self._answering
        if not cycle or (cycle.more_body and not cycle.response_started):
            closing = [*self.server_state.default_headers, (b"connection", b"close")]
            reply = json_reply(error.status, [*closing, *error.headers], openai_envelope(error))
            self.transport.write(reply)
        self.linger()

    def linger(self) -> None:
        """Close once the client has had time to stop sending."""
        self._is_refused = True
        self._abandon()
        self.flow.resume_reading()
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()
        self._head_timer = self.loop.call_later(_LINGER_S, self.transport.close)


class _BoundedFlow(FlowControl):
    """Reads no more while many pipelined requests are waiting."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if self.read_paused and len(self._waiting) <= _MOST_PIPELINED:
            super().resume_reading()


class _JoinsTwoWrites:
    """A cycle's transport until its second write, which saves a system call and a packet."""

    __slots__ = ("_cycle", "_head", "_transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)
        else:
            self._head = data

    def close(self) -> None:
        self._transport.close()


class _ClosesAfterBody:
    """The transport of a connection's last request, whose reply may come before its body has."""

    def __init__(self, protocol: HttpProtocol) -> None:
        self._protocol = protocol
        self.write, self.is_closing = protocol.transport.write, protocol.transport.is_closing

    def close(self) -> None:
        protocol = self._protocol
        if BODY_ARRIVED in protocol.cycle.scope or self.is_closing():
            protocol.transport.close()
        else:
            protocol.linger()


async def _without_chunks(
    app: ASGIApp, cycle: RequestResponseCycle, scope: Scope, receive: Receive, send: Send
) -> None:
    """HTTP/1.0, which nginx speaks unless told otherwise, ends a stream by closing instead."""

    async def send_plain(message: Message) -> None:
        cycle.chunked_encoding = False
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    await app(scope, receive, send_plain)


def json_reply(status: int, headers: Headers, document: object) -> bytes:
    body = encode(document)
    framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    lines = b"".join(b"%b: %b\r\n" % header for header in headers + framing)
    return STATUS_LINE[status] + lines + b"\r\n" + body


def _head_too_large() -> GatewayError:
    message = f"The request's headers are larger than {MAX_HEAD_SIZE} bytes."
    return GatewayError(431, "headers_too_large", message)
