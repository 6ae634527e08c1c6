"""The connection to the client: answering it, keeping it alive, and noticing when it leaves."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Final

from starlette.types import Receive, Scope, Send

from gateway.http.cycle import CYCLE, Cycle
from gateway.records.headers import Headers
from gateway.records.timeline import now
from gateway.upstream.socket import BackendSocket

_SLACK: Final = 0.02  # of the interval, by which a tick may be late so that it joins others

BreakSilence = Callable[[], Coroutine[Any, Any, None]]

_PREFERS_ASYNC: Final = re.compile(rb"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)
_OFF: Final = (b"0", b"false", b"off", b"no")
# Without this header, nginx buffers the whole reply before it passes any of it on.
_UNBUFFERED: Final = (b"x-accel-buffering", b"no")
_STREAM_HEADERS: Final = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    _UNBUFFERED,
]


class Ticker:
    """One timer for all open streams, since a timer for each would slow every request."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._due: dict[object, tuple[float, Callable[[], None]]] = {}  # the soonest first
        self._is_set = False

    def start(self, owner: object, tick: Callable[[], None]) -> None:
        """Call `tick` after each interval, until `stop`."""
        self._due[owner] = (now() + self._interval_s, tick)
        if not self._is_set:
            self._set(self._interval_s)

    def stop(self, owner: object) -> None:
        self._due.pop(owner, None)

    def _set(self, wait_s: float) -> None:
        self._is_set = True
        asyncio.get_running_loop().call_later(wait_s, self._fire)

    def _fire(self) -> None:
        at, expired, self._is_set = now(), [], False
        for owner, (due, tick) in self._due.items():
            if due > at:
                self._set(max(due - at, self._interval_s * _SLACK))
                break
            expired.append((owner, tick))
        for owner, tick in expired:
            self.stop(owner)
            self.start(owner, tick)
            tick()


class Client:
    """The client of one request, over ASGI. Only the Responder writes an answer to it."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, *, job_of: str | None = None
    ) -> None:
        self.scope = scope
        self.receive = receive
        self.cycle: Cycle | None = scope.get(CYCLE)
        self.headers: dict[bytes, bytes] = dict(lines := scope["headers"])
        if len(self.headers) < len(lines):
            for name in (b"via", b"anthropic-beta"):  # lists, which may come line by line
                if name in self.headers:
                    self.headers[name] = b",".join(v for n, v in lines if n == name)
        self.job_of = job_of  # the job's team, if this client is a background job
        # A job keeps the header if a rule matches on it, but must not become a job again.
        prefer = None if job_of else self.headers.get(b"prefer")
        self.prefers_async = prefer is not None and _PREFERS_ASYNC.search(prefer) is not None
        progress = self.headers.get(b"x-gateway-progress")
        self.wants_progress = progress is not None and progress.lower() not in _OFF
        self.has_left = False
        self.is_streaming = False  # the status line is sent, so an error can only be an event
        self.is_sending_body = False  # the reply is no event stream, so it cannot carry an error
        # A request that came on a WebSocket has these in place of a cycle.
        self.write_directly: Callable[[bytes], bool] | None = None
        self.backend_socket: BackendSocket | None = None
        self._send = send
        self._answered = False
        self._has_written = False
        self._is_gone = False
        self._is_writing = False
        self._sharers = 0
        self._backlog: list[bytes] = []  # bounded by the shared answer, which is held anyway
        self._catching_up: asyncio.Task[None] | None = None
        self._handler: asyncio.Task[object] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._reminder: asyncio.Task[None] | None = None
        self._ticker: Ticker | None = None
        self._break_silence: BreakSilence | None = None

    def watch(self) -> None:
        """From now on, cancel the calling task if the client leaves."""
        if self.cycle is not None:
            self._handler = self.cycle.task
            self.cycle.call_at_end(self._ended)
        else:
            self._handler = asyncio.current_task()
            self._watcher = asyncio.create_task(self._await_disconnect())

    def watch_silence(self, ticker: Ticker, break_silence: BreakSilence) -> None:
        """Call back whenever nothing has been written for one of the ticker's intervals."""
        self._ticker, self._break_silence = ticker, break_silence
        ticker.start(self, self._tick)

    async def send_json(self, status: int, headers: Headers, body: bytes) -> None:
        self._answered = True
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send(
            {"type": "http.response.start", "status": status, "headers": framing + headers}
        )
        await self._send({"type": "http.response.body", "body": body})

    async def start_stream(self, headers: Headers, *, has_frames: bool = False) -> None:
        """With `has_frames`, the caller writes at once, and the headers go out with that."""
        self.is_streaming = True
        headers = _STREAM_HEADERS + headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if not has_frames:
            await self._send_head()

    async def start_body(self, status: int, headers: Headers) -> None:
        """Begin a reply of the backend's own type, which `write` and `end_stream` go on with."""
        self.is_streaming = self.is_sending_body = True
        headers = [*headers, _UNBUFFERED]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send_head()

    @property
    def is_behind(self) -> bool:
        """Whether a write is waiting for the client to read."""
        return self._is_writing

    async def write(self, data: bytes) -> None:
        """Waits while the client is behind, which in turn stops the reading of its backend.

        While another request shares the answer it does not wait, since that would stop both.
        """
        self._has_written = True
        if self._sharers or self._catching_up:
            self._backlog.append(data)
            self._catching_up = self._catching_up or asyncio.create_task(self._catch_up())
            return
        self._is_writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._is_writing = False

    def write_now(self, data: bytes) -> bool:
        """`write` without an await. Returns False, and writes nothing, if it would have to wait."""
        self._has_written = True
        if self._catching_up:
            return False
        if self.cycle is not None:
            return self.cycle.write_now(data)
        return self.write_directly is not None and self.write_directly(data)

    async def keep_alive(self, data: bytes) -> None:
        """Write something that does not count as the end of a silence."""
        if not self._answered:
            await self.write(data)
            self._has_written = False

    async def end_stream(self, data: bytes) -> None:
        self._answered = True
        if self._catching_up:
            await self._catching_up
        await self._send({"type": "http.response.body", "body": data})

    @contextlib.contextmanager
    def needed_by_another(self) -> Iterator[None]:
        """While another request shares this one's answer, this client's leaving does not end it."""
        self._sharers += 1
        try:
            yield
        finally:
            self._sharers -= 1
            self._stop_if_unwanted()

    async def _send_head(self) -> None:
        """An empty piece of body makes the server send the headers now."""
        await self._send({"type": "http.response.body", "body": b"", "more_body": True})

    async def _catch_up(self) -> None:
        while self._backlog:
            data, self._backlog = b"".join(self._backlog), []
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._catching_up = None

    def _stop_if_unwanted(self) -> None:
        if (
            self._is_gone
            and self._handler
            and not (self._sharers or self._answered or self.has_left)
        ):
            self.has_left = True
            self._handler.cancel()

    async def _await_disconnect(self) -> None:
        # The server also reports a disconnect once the reply is complete, which ends this task.
        while (await self.receive())["type"] != "http.disconnect":
            pass
        self._ended()

    def _ended(self) -> None:
        if self._ticker:
            self._ticker.stop(self)
        self._break_silence = None  # it refers back here
        self._is_gone = True
        self._stop_if_unwanted()

    def _tick(self) -> None:
        is_silent = not (
            self._has_written or self._answered or self._is_writing or self._catching_up
        )
        if is_silent and self._break_silence:
            self._reminder = asyncio.create_task(self._break_silence())
        self._has_written = False
