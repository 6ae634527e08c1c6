"""One `response.create`, as the client that the pipeline answers."""

import asyncio
from typing import TYPE_CHECKING

from starlette.types import Message

from gateway.core.client import Client
from gateway.http.cycle import DEPLOYMENT, Cycle
from gateway.records.headers import Headers
from gateway.sockets.events import ReplyEvents, in_lane, refusal_event
from gateway.wire.jsoncodec import encode

if TYPE_CHECKING:
    from gateway.http.websocket import WebSocket


class Turn:
    def __init__(
        self, socket: "WebSocket", cycle: Cycle, stream_id: str | None, reply: ReplyEvents
    ) -> None:
        self._socket = socket
        self._cycle = cycle
        self._stream_id = stream_id
        self._reply = reply
        self._body = b""
        self._head: Message = {}
        self._has_ended = asyncio.Event()

    def client(self, headers: Headers, body: bytes) -> Client:
        self._body = body
        scope = {
            "headers": [*headers, (b"content-length", b"%d" % len(body))],
            DEPLOYMENT: self._cycle.scope.get(DEPLOYMENT),
        }
        client = Client(scope, self._receive, self._send)
        client.write_directly = self._write_now
        return client

    def end(self) -> None:
        """If the answer is not complete, the pipeline takes its client to have left."""
        self._has_ended.set()

    async def _receive(self) -> Message:
        if body := self._body:
            self._body = b""
            return {"type": "http.request", "body": body}
        await self._has_ended.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = message
            return
        await self._cycle.drained()
        if (status := self._head["status"]) == 200:
            self._write(self._reply.read(message["body"], is_last=not message.get("more_body")))
        else:
            self._write([encode(refusal_event(status, self._head["headers"], message["body"]))])

    def _write_now(self, frames: bytes) -> bool:
        if self._cycle.is_backed_up:
            return False
        self._write(self._reply.read(frames, is_last=False))
        return True

    def _write(self, events: list[bytes]) -> None:
        self._socket.send([in_lane(event, self._stream_id) for event in events])
