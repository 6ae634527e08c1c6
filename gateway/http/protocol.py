"""A client's connection: HTTP/1.1, with the limits that a front door needs.

llhttp does the parsing. The rest is written here because uvicorn's protocol cannot be compiled, and
then costs too much of a request. `benchmarks/libraries.py` measures how much.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final, Protocol
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp

from gateway.errors import GatewayError
from gateway.http.acceptor import Accepted, LoopLag, unread_for
from gateway.http.backlog import Backlog, Lane, WaitingRequest
from gateway.http.cycle import ClientConnection, Cycle, error_response_bytes
from gateway.records.headers import Headers
from gateway.records.timeline import now
from gateway.wire.apis import DIALECTS

MAX_HEAD_SIZE: Final = 64 * 1024
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_IDLE_S: Final = 75.0
_MOST_PIPELINED: Final = 64
# Closing a socket with unread input resets it, which can destroy the refusal on its way.
_LINGER_S: Final = 1.0
_FULL_WINDOW: Final = 60_000  # about the least that fills a socket's receive buffer
_MOST_READ_AHEAD: Final = 320 * 1024  # of a body, before its connection stops reading


class Shedding(Protocol):
    """What the application provides so that an overload can be refused fairly and cheaply."""

    backlog: Backlog
    is_refusing: bool  # some request was refused a moment ago

    def lane_of(self, method: str, path: str, headers: dict[bytes, bytes]) -> Lane | None:
        """Whose queue a request waits in, or None for one that never waits."""

    def refusal(self, lane: Lane, path: str, *, is_plain: bool) -> bytes | None:
        """Count a refusal. Return its whole reply, or None if the application must write that."""


class ServerState:
    """What all of a server's connections share."""

    def __init__(
        self,
        app: ASGIApp,
        state: dict[str, Any],
        timeout_s: float,
        shedding: Callable[[], Shedding | None],
    ) -> None:
        self.app = app
        self.state = state  # what the application's lifespan gave
        self.timeout_s = timeout_s
        self.shedding = shedding  # known once the application has started
        self.loop_lag = LoopLag()
        self.date_header = b""
        self.is_stopping = False
        self.connections: set[HttpProtocol] = set()
        self.tasks: set[asyncio.Task[None]] = set()


class HttpProtocol(asyncio.Protocol, ClientConnection):
    transport: asyncio.Transport

    def __init__(self, server: ServerState, accepted: Accepted | None = None) -> None:
        self._is_last_use = accepted is not None and accepted.is_short_of_files
        self._socket = accepted.socket if accepted else None
        self._unaccepted_s = accepted.waited_s if accepted else 0.0
        self._shedding = server.shedding()
        self._backlog = self._shedding.backlog if self._shedding else None
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._parser: Any = self._new_parser()
        self._scope: dict[str, Any] = {}  # ASGI scope fields reused across requests
        self._url = self._known_url = b""
        self._headers: Headers = []
        self._declined: Headers = []  # the Upgrade headers of this request
        self._head_size = 0
        self._framing = 0  # bytes read since the last whole head or piece of a body
        self._is_in_head = False
        self._awaits_continue = False
        self._reading: Cycle | None = None  # whose body is arriving
        self._answering: Cycle | None = None
        self._pipelined: deque[Cycle] = deque()
        self._is_done = False  # no further request is read
        self._is_handed_over = False  # to a WebSocket
        self._is_paused = False
        self._is_backed_up = False
        # When it is given up, unless a request has come. One timer serves many requests.
        self._deadline = math.inf
        self._is_timing_head = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stall_timer: asyncio.TimerHandle | None = None

    def shut_down(self) -> None:
        if self._answering is None:
            self.transport.close()
        else:
            self._answering.keep_alive = False

    # The transport's side

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        # Looked up once, since they are called for every token.
        self._is_closing: Callable[[], bool] = transport.is_closing
        self._write: Callable[[bytes], None] = transport.write
        self._server.connections.add(self)
        is_secure = transport.get_extra_info("sslcontext") is not None
        if not is_secure:  # under TLS, a limit of 0 would pause writing for good
            transport.set_write_buffer_limits(0)  # or uvloop holds a write until the loop turns
        self._scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if is_secure else "http",
            "root_path": "",
            "state": self._server.state,
        }
        self._time_head()

    def data_received(self, data: bytes) -> None:
        if self._is_handed_over:
            self.on_body(data)
            self.pace_reading()
            return
        self._framing += len(data)
        unread: list[bytes | memoryview] = [data]  # the next to be read is last
        while unread and not self._is_done:
            piece = unread.pop()
            try:
                self._parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                unread += [memoryview(piece)[upgrade.args[0] :], self._decline_upgrade()]
            except httptools.HttpParserError:
                message = "The request is not valid HTTP/1.1."
                self._refuse(GatewayError(400, "invalid_http", message))
        if self._is_done:
            return
        if self._framing > MAX_HEAD_SIZE:
            self._refuse(_head_too_large())
        elif self._is_in_head and not (self._answering or self._is_timing_head):
            self._time_head()
        self.pace_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._abandon()
        self._parser = None  # it refers back here
        for timer in (self._timer, self._stall_timer):
            if timer:
                timer.cancel()
        self._timer = self._stall_timer = None

    def pause_writing(self) -> None:
        self._is_backed_up = True
        self._watch_reading(math.inf)

    def resume_writing(self) -> None:
        self._is_backed_up = False
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._answering:
            self._answering.wake()

    # The parser's side

    def on_message_begin(self) -> None:
        self._is_in_head, self._awaits_continue = True, False
        self._url, self._headers, self._head_size = b"", [], 0

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # later ones are trailers
            name = name.lower()
            if value and value[-1] <= 32:
                value = value.rstrip(b" \t")
            if name == b"expect" and value.lower() == b"100-continue":
                self._awaits_continue = True
            self._headers.append((name, value))
            self._head_size += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        read_size, parser = self._framing, self._parser
        self._framing, self._is_in_head = 0, False
        self._deadline, self._is_timing_head = math.inf, False
        if len(self._url) + self._head_size > MAX_HEAD_SIZE:
            self._refuse(_head_too_large())
        if self._is_done:
            raise ValueError("stops the parser")
        if parser.should_upgrade():
            return
        method, version = parser.get_method().decode(), parser.get_http_version()
        is_http_1_0 = version == "1.0"
        keep_alive = not is_http_1_0 and bool(parser.should_keep_alive())
        self._parse_url()
        if keep_alive and self._backlog and self._backlog.count and self._shed_at_once(method):
            return
        scope = self._scope.copy()
        if self._declined:
            self._headers += self._declined
            self._declined = []
        scope["headers"], scope["method"], scope["http_version"] = self._headers, method, version
        # HTTP/1.0 has no 1xx, so its client would take one for the reply (RFC 9110, 10.1.1).
        awaits_continue = self._awaits_continue and not is_http_1_0
        cycle = self._reading = Cycle(self, scope, keep_alive, awaits_continue)
        if self._answering is None:
            self._answering = cycle
            self._time_arrival(cycle, read_size)
            self._begin(cycle)
        else:
            self._pipelined.append(cycle)

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        if self._reading is not None:
            self._reading.received(body)

    def on_message_complete(self) -> None:
        if self._reading is not None:
            self._reading.received_all()
            self._reading = None

    # A cycle's side

    def write(self, data: bytes) -> None:
        if not self._is_closing():
            self._write(data)

    def is_backed_up(self) -> bool:
        return self._is_backed_up

    def is_retiring(self) -> bool:
        return self._is_last_use or self._server.is_stopping

    def date_header(self) -> bytes:
        return self._server.date_header

    def pace_reading(self) -> None:
        """It reads on whenever it can, since that is how a client's leaving is noticed."""
        is_behind = self._reading is not None and self._reading.is_behind
        is_full = is_behind or len(self._pipelined) > _MOST_PIPELINED
        if is_full != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_full
            if is_full:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def hand_over(self, cycle: Cycle) -> None:
        self._is_handed_over, self._reading, self._parser = True, cycle, None
        self._pipelined.clear()

    def answered(self, cycle: Cycle) -> None:
        self._answering = None
        cycle.end()
        if not cycle.keep_alive:
            if self._is_handed_over or (self._reading is None and not self._pipelined):
                self._abandon()
                self.transport.close()
            else:
                self._linger()
            return
        if self._pipelined:
            self._answering = following = self._pipelined.popleft()
            self._begin(following)
        else:
            self._wait_idle()
        self.pace_reading()

    # Starting a request

    def _time_arrival(self, cycle: Cycle, read_size: int) -> None:
        """Find out how long the request waited in the kernel, before the gateway read it."""
        waited_s = unread_for(self._socket)
        if waited_s == 0 and read_size < _FULL_WINDOW and not self._unaccepted_s:
            cycle.arrived = now()
            return
        # Reading a full window lets more bytes in, and a TLS handshake comes before the request.
        # Either hides the wait from the kernel's clock.
        likely_s, self._unaccepted_s = self._unaccepted_s, 0.0
        if not (waited_s or likely_s):
            likely_s = self._server.loop_lag.likely_wait()
        if waited_s and waited_s * 2 > likely_s:
            cycle.arrived = now() - waited_s
        else:
            cycle.arrived, cycle.arrival_is_estimated = now() - likely_s, likely_s > 0

    def _begin(self, cycle: Cycle) -> None:
        if self._backlog is None or self._backlog.may_start():
            self._start(cycle)
        else:
            self._wait_or_shed(cycle, self._backlog)

    def _start(self, cycle: Cycle) -> None:
        server = self._server
        cycle.task = task = self._loop.create_task(cycle.run(server.app, server.tasks))
        server.tasks.add(task)

    def _parse_url(self) -> None:
        if self._url != self._known_url:
            url = httptools.parse_url(self._url)
            self._scope["path"] = unquote(url.path.decode("ascii"))
            self._scope["raw_path"], self._scope["query_string"] = url.path, url.query or b""
            self._known_url = self._url

    def _new_parser(self) -> Any:
        parser = httptools.HttpRequestParser(self)
        # A request that closes the connection is answered, whatever its client sent after it.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _decline_upgrade(self) -> bytes:
        """Return the head without its offer, at which the parser has stopped, to be read again.

        Java's client offers HTTP/2 with every request.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            message, allow = "The gateway opens no tunnels.", [(b"allow", b"GET, POST, DELETE")]
            self._refuse(GatewayError(405, "method_not_allowed", message, headers=allow))
        self._parser = self._new_parser()
        self._declined = [header for header in self._headers if header[0] == b"upgrade"]
        lines = [b"%b: %b\r\n" % (n, value) for n, value in self._headers if n != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, b"".join(lines))

    # Overload

    def _shed_at_once(self, method: str) -> bool:
        """Refuse a request from its head alone. Its body is then parsed and thrown away.

        At several times capacity, refusals take the time that answers need, so they must be cheap.
        """
        shedding, backlog = self._shedding, self._backlog
        if not (shedding and backlog and shedding.is_refusing):
            return False
        headers, path = dict(self._headers), self._scope["path"]
        is_busy = self._answering is not None or self._is_backed_up or self.is_retiring()
        if is_busy or self._declined or path not in DIALECTS or not _takes_plain_refusal(headers):
            return False
        lane = shedding.lane_of(method, path, headers)
        if lane is None or not backlog.must_refuse(lane):
            return False
        self.write(shedding.refusal(lane, path, is_plain=True) or b"")
        self._unaccepted_s = 0.0
        self._wait_idle()
        return True

    def _wait_or_shed(self, cycle: Cycle, backlog: Backlog) -> None:
        assert self._shedding
        scope, headers = cycle.scope, dict(cycle.scope["headers"])
        lane = self._shedding.lane_of(scope["method"], scope["path"], headers)
        if lane is None:
            self._start(cycle)
            return
        shed = partial(self._shed, cycle, lane, _takes_plain_refusal(headers))
        if backlog.must_refuse(lane):
            shed()
            return
        size = min(int(headers.get(b"content-length") or _MOST_READ_AHEAD), _MOST_READ_AHEAD)
        backlog.add(
            lane, WaitingRequest(cycle.arrived or now(), size, partial(self._start, cycle), shed)
        )

    def _shed(self, cycle: Cycle, lane: Lane, is_plain: bool) -> None:
        assert self._shedding
        is_plain = is_plain and not (self._pipelined or self._is_backed_up or cycle.is_over)
        reply = self._shedding.refusal(lane, cycle.scope["path"], is_plain=is_plain)
        if not reply:
            cycle.is_shed = True
            self._start(cycle)
            return
        cycle.keep_alive = cycle.keep_alive and not self.is_retiring()
        if not cycle.keep_alive:
            reply = reply.replace(b"\r\n", b"\r\nconnection: close\r\n", 1)
        self.write(reply)
        self.answered(cycle)

    # Limits

    def _time_head(self) -> None:
        self._is_timing_head = True
        self._give_up_in(self._server.timeout_s)

    def _wait_idle(self) -> None:
        self._is_timing_head = False
        self._give_up_in(_IDLE_S)

    def _give_up_in(self, wait_s: float) -> None:
        self._deadline = now() + wait_s
        if self._deadline < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = self._deadline
            self._timer = self._loop.call_later(wait_s, self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer, self._timer_due = None, math.inf
        if self._deadline == math.inf:
            return
        if (left_s := self._deadline - now()) > 0:
            self._give_up_in(left_s)
        elif self._is_timing_head:
            message = f"The request's headers did not arrive within {self._server.timeout_s:g} s."
            self._refuse(GatewayError(408, "request_timeout", message))
        else:
            self.transport.close()

    def _watch_reading(self, unsent_before: float) -> None:
        """A client that reads nothing would hold its socket, and a backend's slot, for ever."""
        unsent, wait_s = float(self.transport.get_write_buffer_size()), self._server.timeout_s
        if unsent < unsent_before:
            self._stall_timer = self._loop.call_later(wait_s, self._watch_reading, unsent)
        else:
            self.transport.abort()

    def _refuse(self, error: GatewayError) -> None:
        """End the connection, and say why unless that would pass for part of another reply."""
        if not self._is_done:
            cycle = self._answering
            if cycle is None or not (cycle.has_body or cycle.has_written):
                self.write(error_response_bytes(error))
            self._linger()

    def _linger(self) -> None:
        """Close once the client has had time to stop sending."""
        self._abandon()
        if not self.transport.is_closing():
            self.pace_reading()
            if self.transport.can_write_eof():  # TLS cannot
                self.transport.write_eof()
            self._give_up_in(_LINGER_S)

    def _abandon(self) -> None:
        cycle, self._answering, self._reading = self._answering, None, None
        self._is_done, self._is_timing_head = True, False
        self._pipelined.clear()
        if cycle is not None:
            cycle.end()


def _takes_plain_refusal(headers: dict[bytes, bytes]) -> bool:
    """A web page needs CORS headers, and a client that sent `Expect` is holding its body back."""
    return b"origin" not in headers and b"expect" not in headers


def _head_too_large() -> GatewayError:
    message = f"The request's headers are larger than {MAX_HEAD_SIZE} bytes."
    return GatewayError(431, "headers_too_large", message)
