"""A WebSocket to a provider that takes Responses on one, kept open for one lane of a client's own.

The provider remembers the last response of the socket, so only what follows that is sent. Whatever
goes wrong with the socket before a response begins, the request goes over HTTP instead.
"""

import asyncio
from typing import TYPE_CHECKING, Final, NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from gateway.http.connection import Connection, NetworkError, Response
from gateway.http.pool import USUAL_HEADERS
from gateway.records.timeline import Moments, now
from gateway.upstream.fleet import Fleet
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.paths import get_path
from gateway.wire.responses.writer import FINAL_EVENTS
from gateway.wire.sse import frame

if TYPE_CHECKING:
    from gateway.http.websocket import WebSocket

_NOT_OF_A_HANDSHAKE: Final = ("content-type", "accept", "accept-encoding")
_FORGOTTEN: Final = "previous_response_not_found"
_EXPIRED: Final = "websocket_connection_limit_reached"


class _Typed(msgspec.Struct):
    type: str = ""


_read_type: Final = msgspec.json.Decoder(_Typed).decode


class _Items(NamedTuple):
    """Stands for some items, without holding them."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, items: list[object]) -> "_Items":
        return cls(len(items), xxh3_128_digest(encode(items)))


class _Remembered(NamedTuple):
    """The response that the provider holds for the socket."""

    id: str
    input: _Items
    output: _Items

    def rest_of(self, items: list[object]) -> list[object] | None:
        """What follows it. None if the items differ from it, as they do after a lever's edit."""
        asked, answered = self.input.length, self.input.length + self.output.length
        is_continued = _Items.of(items[:asked]) == self.input
        if is_continued and _Items.of(items[asked:answered]) == self.output:
            return items[answered:]
        return None


class BackendSocket:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._connection: Connection | None = None
        self._socket: WebSocket | None = None
        self._opened_to: tuple[str, dict[str, str]] | None = None
        self._refused_by: str | None = None  # the URL that took no socket
        self._is_sending = False
        self._sent: _Items | None = None  # the input of the response that is coming
        self._remembered: _Remembered | None = None
        self._error_code: object = None

    async def send(
        self,
        url: str,
        headers: dict[str, str],
        body: Json,
        moments: Moments,
        connect_timeout_s: float,
        only_once: bool,
    ) -> Response | None:
        """Return the reply as HTTP would have brought it, or None if HTTP is to be used."""
        is_busy = self._is_sending or (self._connection and self._connection.response)
        if is_busy or url == self._refused_by:  # a hedge finds it busy
            return None
        self._is_sending, moments.started = True, now()
        try:
            if not await self._open(url, headers, connect_timeout_s):
                self._refused_by = url
                self.close()
                return None
            return await self._create(body, moments, only_once)
        except BaseException:
            self.close()
            raise
        finally:
            self._is_sending = False

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._socket = self._remembered = None

    async def _open(self, url: str, headers: dict[str, str], timeout_s: float) -> bool:
        from gateway.http.websocket import WebSocket  # kept out of start-up

        if (
            self._connection
            and not self._connection.is_closed
            and self._opened_to == (url, headers)
        ):
            return True
        self.close()
        connection = self._connection = await self._fleet.pool.dial(url, timeout_s)
        connection.tunnel, self._opened_to = self._received, (url, headers)
        opening = connection.expect_response()
        given = {n: v for n, v in (USUAL_HEADERS | headers).items() if n not in _NOT_OF_A_HANDSHAKE}
        most = self._fleet.settings.max_event_size
        self._socket = WebSocket.to_backend(connection.transport.write, most, url, given)
        try:
            async with asyncio.timeout(timeout_s):
                await opening.begun()
        except (NetworkError, TimeoutError):
            return False
        return not connection.is_closed

    async def _create(self, body: Json, moments: Moments, only_once: bool) -> Response | None:
        event = {"type": "response.create", **body}
        event.pop("stream", None)
        items, earlier, rest = body.get("input"), self._remembered, None
        self._sent = None
        if isinstance(items, list) and not body.get("previous_response_id"):
            self._sent, rest = _Items.of(items), earlier.rest_of(items) if earlier else None
        if earlier and rest is not None:
            continued = event | {"input": rest, "previous_response_id": earlier.id}
            response = await self._exchange(continued, moments, only_once)
            if response is None or self._error_code != _FORGOTTEN:
                return response
        return await self._exchange(event, moments, only_once)

    async def _exchange(self, event: Json, moments: Moments, only_once: bool) -> Response | None:
        if not (self._connection and self._socket) or self._connection.is_closed:
            return None
        self._remembered = self._error_code = None
        response, moments.sent = self._connection.expect_response(), now()
        self._socket.send([encode(event)])
        try:
            await response.begun()
        except NetworkError as error:
            if only_once or error.code != "backend_disconnected":
                raise
            return None
        if self._error_code == _EXPIRED:
            self.close()
            return None
        return response

    def _received(self, data: bytes) -> None:
        connection, socket = self._connection, self._socket
        if not (connection and socket):
            return
        was_open, messages = socket.is_open, socket.feed(data)
        if not was_open and socket.is_open and connection.response:
            connection.response.status = 101
            connection.deliver(b"", is_last=True)
        try:
            for message in messages:
                if response := connection.response:
                    self._relay(connection, response, message)
        except (ValueError, TypeError, AttributeError):
            connection.close(NetworkError("unreadable_reply", "sent an event that cannot be read"))
        if socket.has_failed_to_open or (was_open and not socket.is_open):
            connection.close()

    def _relay(self, connection: Connection, response: Response, message: bytes) -> None:
        try:
            kind = _read_type(message).type
        except ValueError:  # such as half of a surrogate pair, which `decode` takes
            kind = decode(message).get("type")
        response.has_begun = True
        if kind == "error" and not response.status:
            event = decode(message)
            given = event.get("headers") or get_path(event, "error.headers") or {}
            response.headers = {n.lower().encode(): str(v).encode() for n, v in given.items()}
            response.status = max(int(event.get("status") or event.get("status_code") or 502), 400)
            self._error_code = get_path(event, "error.code")
            connection.deliver(message, is_last=True)
            return
        if not response.status:
            response.status, response.headers = 200, {b"content-type": b"text/event-stream"}
        if kind == "response.completed" and self._sent:
            answer = decode(message).get("response") or {}
            if answer.get("id") and answer.get("output"):
                self._remembered = _Remembered(
                    answer["id"], self._sent, _Items.of(answer["output"])
                )
        connection.deliver(frame(message, kind.encode()), is_last=kind in (*FINAL_EVENTS, "error"))
