"""One HTTP/1.1 connection to a backend, and the response that is arriving on it.

llhttp does the parsing. The rest is written here because a general client costs much more CPU, for
features that a proxy turns off. `benchmarks/libraries.py` measures how much.
"""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, Final, cast

import httptools
from mypy_extensions import trait

from gateway.errors import NO_RETRY, GatewayError, overloaded
from gateway.http.compression import ENCODINGS, CompressionError, Decompressor
from gateway.records.timeline import now

_DIGITS: Final = b"0123456789abcdef"

_MOST_UNREAD: Final = 128 * 1024  # what a slow reader can make the gateway hold, beside one read
# Bytes without any of the body: headers, trailers, chunk extensions.
_MOST_FRAMING: Final = 256 * 1024
_JOINED_UP_TO: Final = 16 * 1024  # a longer body is not worth copying to save a system call
# The last two are mistakes that clients forgive.
_PLAIN: Final = (b"", b"identity", b"none", b"utf-8")


def only_chunk_of(data: bytes) -> bytes | None:
    """The content, if `data` is exactly one HTTP chunk of 16 to 4,095 bytes.

    A live stream usually comes one chunk to a read, and then needs no parser.
    """
    digits = 2 if len(data) < 256 + 6 else 3
    size = len(data) - digits - 4
    if not (16 <= size < 4096 and data[digits] == 13 and data[digits + 1] == 10):
        return None
    for place in range(digits):
        if data[digits - 1 - place] != _DIGITS[size >> 4 * place & 15]:
            return None
    return data[digits + 2 : -2] if data.endswith(b"\r\n") else None


class NetworkError(Exception):
    """`problem` completes a sentence about whoever was called."""

    def __init__(self, code: str, problem: str) -> None:
        super().__init__(problem)
        self.code = code

    def copy(self) -> "NetworkError":
        """Raise a copy: a stored error that was raised would keep its frames and their request."""
        return type(self)(self.code, str(self))

    def about(self, who: str) -> GatewayError:
        if self.code == "overloaded":
            return overloaded("The gateway has no file or memory left for another connection.")
        status = 504 if self.code.endswith("_timeout") else 502
        # A backend that accepted no connection was sent nothing, so the SDK is free to try again.
        headers = NO_RETRY if self.code == "backend_timeout" else ()
        return GatewayError(status, self.code, f"{who} {self}.", headers=headers)


def _broken() -> NetworkError:
    return NetworkError(
        "backend_disconnected", "broke the connection before its reply was complete"
    )


def _garbled(problem: str) -> NetworkError:
    return NetworkError("unreadable_reply", f"sent a reply that {problem}")


def reply_too_large(max_size: int) -> GatewayError:
    message = f"The backend's reply is larger than {max_size} bytes."
    return GatewayError(502, "reply_too_large", f"{message} The limit is GATEWAY_MAX_REPLY_SIZE.")


@trait
class Sink:
    """Takes a body piece by piece, from within the connection's own callback."""

    def take(self, data: bytes, arrived: float) -> bool:
        """Return whether the next piece may come the same way."""
        raise NotImplementedError


class Response:
    """Whoever asked for it closes it."""

    __slots__ = (
        "_decompressor",
        "_expanding",
        "_unread",
        "_unread_size",
        "_waiter",
        "connection",
        "failure",
        "has_begun",
        "headers",
        "sink",
        "status",
    )

    def __init__(self, connection: "Connection") -> None:
        self.connection: Connection | None = connection  # until all of the body has come
        self.has_begun = False  # some byte of it has come, so the request did arrive
        self.status = 0
        self.headers: dict[bytes, bytes] = {}  # by lower-case name
        self.failure: NetworkError | None = None
        self.sink: Sink | None = None
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._waiter: asyncio.Future[None] | None = None
        self._decompressor: Decompressor | None = None
        self._expanding: Iterator[bytes] | None = None

    async def begun(self) -> None:
        """Wait for the status and headers."""
        while not self.status:
            if self.connection is None:
                raise self.failure.copy() if self.failure else _broken()
            self._waiter = self.connection.loop.create_future()
            await self._waiter
        if (encoding := self.headers.get(b"content-encoding")) is None:
            return
        if (encoding := encoding.lower()) in ENCODINGS:
            self._decompressor = Decompressor(encoding)
        elif encoding not in _PLAIN:
            self._give_up("has an unknown Content-Encoding")

    async def read(self) -> bytes:
        """Whatever has arrived, or nothing at the end. What preceded a failure comes first."""
        while True:
            if self._expanding and (data := self._next_expanded(self._expanding)):
                return data
            if unread := self._unread:
                data = b"".join(unread)
                unread.clear()
                if self._unread_size > _MOST_UNREAD and self.connection:
                    self.connection.resume()
                self._unread_size = 0
                if self._decompressor is None:
                    return data
                self._expanding = self._decompressor.expand(data)
            elif self.connection:
                self._waiter = self.connection.loop.create_future()
                await self._waiter
            elif self.failure:
                raise self.failure.copy()
            elif self._decompressor and self._decompressor.is_unfinished:
                raise _garbled("ends in the middle of its compressed data")
            else:
                return b""

    async def feed(self, sink: Sink) -> None:
        """Hand what arrives to `sink` there and then, for as long as it asks for more.

        Waking a task for each token would cost as much as relaying it. This also returns where
        there is something to `read` instead, such as the end of the body or a failure.
        """
        if self.connection and not (self._unread or self._decompressor):
            self.sink, self._waiter = sink, self.connection.loop.create_future()
            try:
                await self._waiter
            finally:
                self.sink = None

    async def read_whole(self, max_size: int) -> bytes:
        parts, size = [], 0
        while part := await self.read():
            size += len(part)
            if size > max_size:
                raise reply_too_large(max_size)
            parts.append(part)
        return b"".join(parts)

    def close(self) -> None:
        """Hang up on an unfinished reply, which is what makes a backend stop generating."""
        if self.connection:
            self.connection.close()

    def received(self, data: bytes) -> bool:
        """Take some of the body, and say whether the reader is keeping up."""
        self._unread.append(data)
        self._unread_size += len(data)
        return self._unread_size <= _MOST_UNREAD

    async def next_event(self) -> None:
        """Wait for the next thing to happen on the connection."""
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def wake(self) -> None:
        if waiter := self._waiter:
            self._waiter = self.sink = None
            if not waiter.done():
                waiter.set_result(None)

    def _next_expanded(self, pieces: Iterator[bytes]) -> bytes:
        try:
            return next(filter(None, pieces), b"")
        except CompressionError:
            self._give_up("is not compressed as it says")
            return b""

    def _give_up(self, problem: str) -> None:
        """Make every later read fail. The status and headers stay."""
        self.close()
        self._unread.clear()
        self.failure = _garbled(problem)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    # Reading is paused here, beneath any TLS, which drops what it holds if closed while paused.
    socket: asyncio.Transport

    def __init__(self, beneath: "Connection | None" = None) -> None:
        if beneath:
            self.transport = self.socket = beneath.socket
        self.loop = asyncio.get_running_loop()
        self.active_at = now()
        self.is_closed = False
        self.is_paused = False
        self.may_be_reused = True
        self.response: Response | None = None
        self.tunnel: Callable[[bytes], None] | None = (
            None  # gets all that arrives, if it is no HTTP
        )
        self._on_reusable: Callable[[Connection], None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # once per token, so it is no Python function
        self._parser: Any = httptools.HttpResponseParser(self)
        self._framing = 0
        self._is_between_chunks = False  # so that a whole one can go past the parser
        self._is_complete = False
        self._is_full = False  # the backend is behind with reading the request

    def send(
        self, head: bytes, body: bytes | None, on_reusable: Callable[["Connection"], None] | None
    ) -> Response:
        """With no `on_reusable`, the connection is closed after this response."""
        if body and len(body) > _JOINED_UP_TO:
            self.transport.writelines((head, body))
        else:
            self.transport.write(head + body if body else head)
        self.response = Response(self)
        self.active_at, self._on_reusable = now(), on_reusable
        self._framing, self._is_complete, self._is_between_chunks = 0, False, False
        return self.response

    async def write(self, data: bytes) -> None:
        """Send more of the request. Wait until there is room again, or the backend has refused."""
        if (response := self.response) is None:
            return
        self.transport.write(data)
        self.active_at = now()
        while self._is_full and self.response and response.status < 300:
            await response.next_event()

    def expect_response(self) -> Response:
        """For a tunnel, which gives the response its status and then `deliver`s its body."""
        self.response, self.active_at = Response(self), now()
        return self.response

    def deliver(self, body: bytes, *, is_last: bool) -> None:
        if (response := self.response) is None:
            return
        if response.sink and not is_last:
            if response.sink.take(body, self.active_at):
                return
        elif not (response.received(body) or is_last or self.is_paused):
            self.is_paused = True
            self.socket.pause_reading()
        if is_last:
            self._detach(response)
            self.resume()
        else:
            response.wake()

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused, self.active_at = False, now()
            self.socket.resume_reading()

    def close(self, failure: NetworkError | None = None) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.transport.abort()
            self.socket.abort()
        if self.response:
            self.response.failure = failure or _broken()
            self._detach(self.response)

    # The transport's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self.socket = cast("asyncio.Transport", transport)
        self.transport.set_write_buffer_limits(0)  # or uvloop holds a write until the loop turns

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        if self.response:
            self.response.wake()

    def data_received(self, data: bytes) -> None:
        if self.tunnel is not None:
            self.active_at = now()
            self.tunnel(data)
            return
        response, failure = self.response, None
        if response is None:  # such as a 408 on a connection that has idled
            self.close()
            return
        self.active_at, response.has_begun = now(), True
        if self._is_between_chunks and response.sink and (event := only_chunk_of(data)):
            if not response.sink.take(event, self.active_at):
                response.wake()
            return
        self._is_between_chunks = False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            failure, self.may_be_reused = _garbled("is not valid HTTP"), False
        if pieces := self._pieces:
            self._framing, body = 0, b"".join(pieces)
            pieces.clear()
            # The body stopped two bytes short of the data, so those were the end of a chunk.
            self._is_between_chunks = body.endswith(b"\n\n") and data.endswith(b"\n\n\r\n")
            if response.sink and not (self._is_complete or failure):
                if response.sink.take(body, self.active_at):
                    return
            elif not (response.received(body) or self._is_complete):
                self.is_paused = True
                self.socket.pause_reading()
        else:
            self._framing += len(data)
            if self._framing > _MOST_FRAMING:
                failure = _garbled("has endless headers")
        if self._is_complete:
            self._detach(response)
            # An answer that came before the request was all sent leaves the two out of step.
            is_in_step = self.may_be_reused and not self.transport.get_write_buffer_size()
            if is_in_step and self._on_reusable:
                self.resume()
                self._on_reusable(self)
            else:
                self.close()
        elif failure:
            self.close(failure)
        else:
            response.wake()

    def eof_received(self) -> None:
        response = self.response
        if response and response.status and not self.tunnel and _ends_with_its_connection(response):
            self._detach(response)
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        if exc is None:
            self.eof_received()
        self.close()
        self._parser = self.tunnel = None  # they refer back here

    # The parser's side

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("a second response to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.response and not self.response.status:  # later ones are trailers
            self.response.headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        assert self.response
        if (status := self._parser.get_status_code()) >= 200:
            self.response.status = status
        else:
            self.response.headers.clear()

    def on_message_complete(self) -> None:
        if self.response and self.response.status:
            self._is_complete = True
            self.may_be_reused = self.may_be_reused and self._parser.should_keep_alive()

    def _detach(self, response: Response) -> None:
        self.response = response.connection = None
        response.wake()


def _ends_with_its_connection(response: Response) -> bool:
    is_chunked = response.headers.get(b"transfer-encoding", b"").lower().endswith(b"chunked")
    return not (is_chunked or b"content-length" in response.headers)
