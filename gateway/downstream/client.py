"""The connection to the client: answering it, keeping it alive, and noticing when it leaves."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping

from starlette.types import Receive, Scope, Send

from gateway.settings import Settings
from gateway.timing.headers import Headers
from gateway.wire.sse import KEEP_ALIVE

# A key in the ASGI scope. The server calls back when the client leaves or the reply is complete.
ON_END = "gateway.on_end"

_OFF = (b"0", b"false", b"off", b"no")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would collect the stream before passing it on
]


def api_key_in(headers: Mapping[bytes, bytes]) -> bytes | None:
    """The key, from where the OpenAI, Anthropic or Azure SDK puts it."""
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    bearer = credentials.strip() if scheme.lower() == b"bearer" else None
    return headers.get(b"x-api-key") or bearer or headers.get(b"api-key")


class Client:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, *, job_of: str | None = None
    ) -> None:
        self.scope = scope
        self.receive = receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            for name in (b"via", b"anthropic-beta"):  # lists, which may come line by line
                if name in self.headers:
                    self.headers[name] = b",".join(v for n, v in scope["headers"] if n == name)
        self.job_of = job_of  # the team, where this stands for a job and not a connection
        self.wants_progress = self.headers.get(b"x-gateway-progress", b"0").lower() not in _OFF
        self.has_left = False
        self.is_streaming = False  # the status line has gone, so an error can only be an event
        self._send = send
        self._answered = False
        self._spoke = False
        self._is_gone = False
        self._is_writing = False
        self._sharers = 0
        self._handler: asyncio.Task[object] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._reminder: asyncio.Task[None] | None = None
        self._ticker: asyncio.TimerHandle | None = None

    def watch(self, settings: Settings, stream_headers: Callable[[], Headers] | None) -> None:
        """From now on, cancel the calling task if the client leaves.

        With `stream_headers`, a long silence is broken by a comment.
        """
        loop, patience_s = asyncio.get_running_loop(), settings.hold_headers
        self._handler = asyncio.current_task(loop)
        if call_at_end := self.scope.get(ON_END):
            call_at_end(self._ended)
        else:
            self._watcher = loop.create_task(self._await_disconnect())
        if stream_headers:
            self._ticker = loop.call_later(patience_s, self._tick, patience_s, stream_headers)

    async def send_json(self, status: int, headers: Headers, body: bytes) -> None:
        self._answered = True
        framing = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send(
            {"type": "http.response.start", "status": status, "headers": framing + headers}
        )
        await self._send({"type": "http.response.body", "body": body})

    async def start_stream(self, headers: Headers) -> None:
        self.is_streaming = True
        headers = _STREAM_HEADERS + headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, data: bytes) -> None:
        """Waits while the client is behind, which in turn stops the reading of its backend."""
        self._spoke = self._is_writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._is_writing = False

    async def end_stream(self, data: bytes) -> None:
        self._answered = True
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
            self._ticker.cancel()
        self._is_gone = True
        self._stop_if_unwanted()

    def _tick(self, patience_s: float, stream_headers: Callable[[], Headers]) -> None:
        if not (self._spoke or self._answered or self._is_writing):
            self._reminder = asyncio.create_task(self._keep_alive(stream_headers))
        self._spoke = False
        self._ticker = asyncio.get_running_loop().call_later(
            patience_s, self._tick, patience_s, stream_headers
        )

    async def _keep_alive(self, stream_headers: Callable[[], Headers]) -> None:
        if not (self._answered or self.is_streaming):
            await self.start_stream(stream_headers())
        if not self._answered:
            await self.write(KEEP_ALIVE)
            self._spoke = False
