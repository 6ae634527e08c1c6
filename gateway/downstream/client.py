"""The connection to the client: answering it, keeping it alive, and noticing when it leaves."""

import asyncio
from collections.abc import Callable, Mapping

from starlette.types import Receive, Scope, Send

from gateway.timing.headers import Headers
from gateway.wire.sse import KEEP_ALIVE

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
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            for name in (b"via", b"anthropic-beta"):  # lists, which may come line by line
                if name in self.headers:
                    self.headers[name] = b",".join(v for n, v in scope["headers"] if n == name)
        self.has_left = False
        self.is_streaming = False  # the status line has gone, so an error can only be an event
        self._send = send
        self._answered = False
        self._spoke = False
        self._watcher: asyncio.Task[None] | None = None

    def watch(self, patience_s: float, stream_headers: Callable[[], Headers] | None) -> None:
        """From now on, cancel the calling task if the client leaves.

        With `stream_headers`, a silence of `patience_s` is broken by a comment.
        """
        handler = asyncio.current_task()
        assert handler
        self._watcher = asyncio.create_task(self._watch(handler, patience_s, stream_headers))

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
        self._spoke = True
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_stream(self, data: bytes) -> None:
        self._answered = True
        await self._send({"type": "http.response.body", "body": data})

    async def _watch(
        self,
        handler: "asyncio.Task[object]",
        patience_s: float,
        stream_headers: Callable[[], Headers] | None,
    ) -> None:
        # The server also reports a disconnect once the reply is complete, which ends this task.
        while not self._answered:
            try:
                async with asyncio.timeout(patience_s if stream_headers else None):
                    message = await self.receive()
            except TimeoutError:
                if stream_headers and not (self._spoke or self._answered):
                    if not self.is_streaming:
                        await self.start_stream(stream_headers())
                    await self.write(KEEP_ALIVE)
                self._spoke = False
            else:
                if message["type"] == "http.disconnect" and not self._answered:
                    self.has_left = True
                    handler.cancel()
                    return
