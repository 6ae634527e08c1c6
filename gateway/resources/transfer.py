"""One client's call to the backend that keeps or makes a resource, and the reply to it."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.core.responder import Responder
from gateway.errors import GatewayError
from gateway.http.pool import Upload
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model
from gateway.records.timeline import now
from gateway.resources.forwarding import TAIL, object_in, record_usage, usage_in
from gateway.resources.routes import ResourceRoute
from gateway.upstream.call import Call
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.headers import passed_on
from gateway.wire.jsoncodec import Json

_ABOUT_THE_REPLY = (b"accept", b"range", b"if-range")
_ABOUT_THE_BODY = (
    *(b"content-type", b"content-length", b"content-disposition", b"content-range"),
    *(b"accept-ranges", b"etag", b"last-modified"),
)
_UNDO_TIMEOUT_S = 10


class Transfer:
    """The exchange finishes whichever call is still open when it ends."""

    def __init__(
        self,
        responder: Responder,
        dispatch: Dispatch,
        route: ResourceRoute,
        path: str,
        target: Model,
    ) -> None:
        self.target = target
        self.replica: Address | None = None  # any, if None
        self._responder = responder
        self._exchange = responder.exchange
        self._dispatch = dispatch
        self._route = route
        self.path = path
        self._waiting_since: float | None = None

    def uploaded(self) -> None:
        if (call := self._exchange.call) and call.moments.sent:
            self._waiting_since = self._exchange.timeline.stage("upload", call.moments.sent)

    async def open(
        self, query: str, body: bytes | Upload | None = None, content_type: bytes | None = None
    ) -> Call:
        exchange, route, client = self._exchange, self._route, self._exchange.client
        headers = dict(passed_on(exchange.forwarded, client.headers, self.target))
        own = {name: client.headers.get(name) for name in _ABOUT_THE_REPLY}
        for name, value in (own | {b"content-type": content_type}).items():
            if value:
                headers[name.decode()] = value.decode("ascii", "ignore")
        exchange.record.attempts = 0
        try:
            return await self._dispatch.open(
                self.target,
                route.method,
                self.path,
                headers,
                body,
                query=query,
                replica=self.replica,
                has_side_effects=route.has_side_effects,
                on_call=self._on_call,
            )
        finally:
            self._time_wait()

    async def read(self, call: Call) -> tuple[bytes, Json]:
        """A reply that the gateway has to see whole."""
        content = await call.read_whole(self._dispatch.fleet.settings.max_reply_size)
        call.finish(has_answered=True)
        self._time_wait()
        return content, object_in(content)

    async def undo(self, made_by: Call, method: str, path: str) -> bool:
        """Take back what a call has made. Returns whether the backend did so."""
        exchange = self._exchange
        try:
            async with asyncio.timeout(_UNDO_TIMEOUT_S):
                call = await self._dispatch.open(
                    self.target,
                    method,
                    path,
                    passed_on(exchange.forwarded, exchange.client.headers, self.target),
                    b"" if method == "POST" else None,
                    query="",
                    replica=made_by.replica,
                    has_side_effects=False,
                    on_call=self._on_call,
                )
                await self.read(call)
        except (GatewayError, TimeoutError):
            return False
        return True

    async def relay(
        self,
        call: Call,
        *,
        on_piece: Callable[[bytes], None] | None = None,
        screen: Callable[[bytes], Awaitable[None]] | None = None,
    ) -> None:
        """Any other reply. It is read no faster than the client takes it, unless a `screen` has to
        see all of it first. `on_piece` sees each piece before the client does.
        """
        responder, started, tail = self._responder, now(), b""
        theirs = dict(call.reply_headers)
        if b"content-encoding" in theirs or b"transfer-encoding" in theirs:
            theirs.pop(b"content-length", None)  # it is not the length of what the client gets
        about = [(name, theirs[name]) for name in _ABOUT_THE_BODY if name in theirs]
        if screen:
            content = (await self.read(call))[0]
            record_usage(self._exchange.record, usage_in(content[-TAIL:]))
            await screen(content)
            await responder.start_body(call.status, about)
            await responder.write(content)
            await responder.end_body(call.status)
            return
        try:
            piece = await call.read()  # until then, a failure can still have its own status
            await responder.start_body(call.status, about)
            while piece:
                tail = (tail + piece[-TAIL:])[-TAIL:]
                if on_piece:
                    on_piece(piece)
                await responder.write(piece)
                piece = await call.read()
        except GatewayError as error:
            call.finish(error)
            raise
        finally:
            self._exchange.timeline.stage("download", started)
        call.finish(has_answered=True)
        if self._route.runs_model:
            self._price()  # a form may have named its model after its file
            record_usage(self._exchange.record, usage_in(tail))
        await responder.end_body(call.status)

    def _on_call(self, call: Call) -> None:
        record = self._exchange.record
        model = record.model
        self._exchange.set_call(call)
        record.model, record.attempts = model, record.attempts + 1
        self._price()

    def _price(self) -> None:
        record, policy = self._exchange.record, self._exchange.policy
        model = policy.served_by(self.target.backend, record.model) if record.model else None
        record.price = model.price if model else None

    def _time_wait(self) -> None:
        call, timeline = self._exchange.call, self._exchange.timeline
        if call and call.moments.started and call.moments.sent:
            self._waiting_since = self._waiting_since or call.moments.sent
            if "connect" not in timeline.record.stages_ms:  # a list can take several calls
                timeline.stage("connect", call.moments.started, call.moments.sent)
            timeline.stage("backend", self._waiting_since)
