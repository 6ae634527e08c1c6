"""A client's HTTP/1.1 connection, in place of uvicorn's own.

That one waits for headers without limit, loses the body of a request that offers an upgrade, and
costs each request a timer, an extra packet and a task to notice the client leaving.
"""

import asyncio
import functools
import math
from collections import deque
from typing import Any, cast
from urllib.parse import unquote

import httptools
import uvicorn
from uvicorn.server import ServerState

from gateway.errors import GatewayError
from gateway.server.cycle import Cycle, last_words

MAX_HEADER_SIZE = 64 * 1024
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75
_MOST_PIPELINED = 64
_SCOPE = {"type": "http", "asgi": {"version": "3.0", "spec_version": "2.3"}, "scheme": "http"}


class HttpProtocol(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(
        self,
        timeout_s: float,
        config: uvicorn.Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.loop = _loop or asyncio.get_running_loop()
        self.is_backed_up = False
        self._app = config.loaded_app
        self._server = server_state
        self._app_state = app_state
        self._timeout_s = timeout_s
        self._parser: Any = self._new_parser()
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._awaits_continue = self._is_in_headers = self._is_paused = False
        self._framing = 0  # bytes read since any that belonged to a body
        self._arriving: Cycle | None = None
        self._answering: Cycle | None = None
        self._waiting: deque[Cycle] | None = None  # pipelined
        # Moving the deadline is cheaper than moving the timer, which looks at it when it fires.
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._times_headers = False
        self._stall_timer: asyncio.TimerHandle | None = None

    # The transport's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(0)  # or uvloop holds a write until the loop turns
        self._server.connections.add(cast("Any", self))
        self._time_headers()

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._go_on_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400, "invalid_http", "The request is not valid HTTP/1.1.")
        else:
            if self._framing > MAX_HEADER_SIZE:
                message = f"The request's headers are larger than {MAX_HEADER_SIZE} bytes."
                self._refuse(431, "headers_too_large", message)
            elif self._is_in_headers and not self._times_headers:
                self._time_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(cast("Any", self))
        for timer in filter(None, (self._timer, self._stall_timer)):
            timer.cancel()
        if self._answering:
            self._answering.end()
        self._parser = self._arriving = self._answering = self._waiting = None

    def pause_writing(self) -> None:
        self.is_backed_up = True
        self._watch_reading(math.inf)

    def resume_writing(self) -> None:
        self.is_backed_up = False
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._answering:
            self._answering.drained()

    # The parser's side

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []
        self._is_in_headers, self._awaits_continue = True, False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_headers:  # later ones are trailers
            self._headers.append((name := name.lower(), value := value.rstrip()))
            if name == b"expect" and value.lower() == b"100-continue":
                self._awaits_continue = True

    def on_headers_complete(self) -> None:
        parser = self._parser
        self._is_in_headers, self._times_headers, self._framing = False, False, 0
        if parser.should_upgrade():
            self._arriving = None
            return
        version = parser.get_http_version()
        scope = {
            **_scope_for(self._url),
            "method": parser.get_method().decode(),
            "http_version": version,
            "headers": self._headers,
            "state": self._app_state,
        }
        keep_alive = version == "1.1" and parser.should_keep_alive()
        self._arriving = cycle = Cycle(self, scope, keep_alive, self._awaits_continue)
        if self._answering is None:
            self._begin(cycle)
            return
        self._waiting = self._waiting or deque()
        self._waiting.append(cycle)
        if len(self._waiting) > _MOST_PIPELINED:
            self.read_on(False)

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        if self._arriving:
            self._arriving.received(body)

    def on_message_complete(self) -> None:
        if self._arriving:
            self._arriving.received_all()
            self._arriving = None

    # A cycle's side, and the server's

    @property
    def is_retiring(self) -> bool:
        return self._server.lame_duck

    def read_on(self, is_wanted: bool) -> None:
        if self._is_paused == is_wanted and not self.transport.is_closing():
            self._is_paused = not is_wanted
            (self.transport.resume_reading if is_wanted else self.transport.pause_reading)()

    def cycle_ended(self, keep_alive: bool) -> None:
        self._answering = None
        if self._waiting and keep_alive:
            self._begin(self._waiting.popleft())
        else:
            self._deadline = self.loop.time() + _KEEP_ALIVE_S
            if self._timer is None:
                self._timer = self.loop.call_at(self._deadline, self._check_deadline)
            if not keep_alive:
                self.transport.close()
        if self._is_paused and not (self._waiting and len(self._waiting) > _MOST_PIPELINED):
            self.read_on(True)

    def shutdown(self) -> None:
        if self._answering:
            self._answering.keep_alive = False
        else:
            self.transport.close()

    def _begin(self, cycle: Cycle) -> None:
        self._answering, tasks = cycle, self._server.tasks
        tasks.add(task := self.loop.create_task(cycle.run(self._app)))
        task.add_done_callback(tasks.discard)

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # so that it is ignored
        return parser

    def _go_on_without_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser stops at the offer."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(405, "method_not_allowed", "The gateway opens no tunnels.")
            return
        lines = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        self._parser = self._new_parser()
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, b"".join(lines))
        self.loop.call_soon(self._read_again, head + rest)  # many in a row must not recurse
        self.read_on(False)

    def _read_again(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.read_on(True)
            self.data_received(data)

    def _time_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._times_headers, self._deadline = True, self.loop.time() + self._timeout_s
        self._timer = self.loop.call_at(self._deadline, self._check_deadline)

    def _check_deadline(self) -> None:
        self._timer = None
        if self._answering:
            return
        if self.is_backed_up:  # it is still taking its last reply
            self._deadline = self.loop.time() + _KEEP_ALIVE_S
        if self.loop.time() < self._deadline - 0.002:  # uvloop's timers count milliseconds
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)
        elif self._times_headers:
            message = f"The request's headers did not arrive within {self._timeout_s:g} s."
            self._refuse(408, "request_timeout", message)
        else:
            self.transport.close()

    def _watch_reading(self, unsent_before: float) -> None:
        """A client that reads nothing would hold its socket, and a backend's slot, for ever."""
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._stall_timer = self.loop.call_later(self._timeout_s, self._watch_reading, unsent)
        else:
            self.transport.abort()

    def _refuse(self, status: int, code: str, message: str) -> None:
        answering = self._answering
        if not (self.transport.is_closing() or (answering and answering.has_body)):
            self.transport.write(last_words(GatewayError(status, code, message)))
        self.transport.close()


@functools.lru_cache(maxsize=64)
def _scope_for(target: bytes) -> dict[str, Any]:
    url = httptools.parse_url(target)
    path = url.path or b"/"
    return _SCOPE | {
        "path": unquote(path.decode("ascii")),
        "raw_path": path,
        "root_path": "",
        "query_string": url.query or b"",
    }
