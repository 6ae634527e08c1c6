"""One try at getting an answer from a model, read event by event."""

import asyncio
import contextlib
import re

from gateway.errors import NO_RETRY, GatewayError
from gateway.settings import Settings
from gateway.timing.record import Record
from gateway.timing.timeline import now
from gateway.upstream.call import Call
from gateway.upstream.connection import reply_too_large
from gateway.wire.jsoncodec import encode
from gateway.wire.overrun import tolerated
from gateway.wire.request import Generation
from gateway.wire.sse import EventParser

_TRAILER_WAIT_S = 0.25


class Attempt:
    def __init__(
        self,
        call: Call,
        request: Generation,
        settings: Settings,
        *,
        limit: int | None,
        limit_is_ours: bool,
        buffered: bool,
        keep_answer: bool = False,
        keep_texts: bool = False,
        idle_timeout_s: float | None = None,
    ) -> None:
        self.call = call
        self.reply = request.reply(
            call.model.profile, reassemble=buffered or keep_answer, limit=limit
        )
        self.whole_reply: bytes | None = None  # from a backend that did not stream
        self.own_s = 0.0
        self.reply.texts = {} if keep_texts else None
        self._idle_timeout_s = idle_timeout_s
        self._silent_s = 0.0
        self._buffered = buffered
        self._request = request
        self._limit_is_ours = limit_is_ours
        self._max_reply_size = settings.max_reply_size
        self._parser = EventParser(settings.max_event_size)
        self._unmeasured = 0
        # Where the first token comes in a burst, it may go ahead at the cost of one more write.
        self.hurries_first_token = False
        self._unread = b""
        self._arrived = 0.0
        self.failure: GatewayError | None = None

    async def begin(self) -> None:
        """Send the request and wait for the first token. Until then, failing costs nothing."""
        request = self._request
        stream = request.should_stream(self.call.model.profile)
        try:
            await self._start(stream=stream)
        except GatewayError as refusal:
            # Streaming and the limit may be the gateway's doing, and a lever must cause no 400.
            if stream and refusal.status == 400 and refusal.param in ("stream", "stream_options"):
                stream = False
            elif stream and not request.has_side_effects and self._blames_our_limit(refusal):
                self._request = request.copy()
                self._request.set_output_limit(None, self.call.model.profile)  # the meter holds it
            else:
                raise
            self.call.close()
            await self._start(stream=stream)

    async def read(self) -> None:
        """Take in what the backend sends next. Tokens that precede a failure are kept."""
        if self.failure:
            raise self.failure
        reply, data, broken = self.reply, self._unread, None
        if not data:
            try:
                watches_silence = self._idle_timeout_s and reply.has_begun
                data = await (self._read_unless_silent() if watches_silence else self.call.read())
            except GatewayError as error:
                broken = error  # which is no loss if the answer was complete
            self._arrived = now()
        started, steps = now(), reply.steps
        try:
            if data:
                hurries = self.hurries_first_token and not reply.has_begun
                self._unread = reply.read_bytes(data, self._parser, until_begun=hurries)
                if reply.steps > steps:
                    self._silent_s = 0.0
                self._check_sizes(len(data) - len(self._unread))
            else:
                reply.read_events(self._parser.finish())
                reply.connection_closed()
        except GatewayError as error:
            self.failure = broken or self.call.without_secrets(error)
            reply.ended = False
            if not reply.has_begun:
                raise self.failure from None
        self._note_progress(started)

    async def complete(self, timeout_s: float) -> None:
        """For a call that no client is waiting on: all of it, or TimeoutError."""
        try:
            async with asyncio.timeout(timeout_s):
                await self.begin()
                while not self.reply.ended:
                    await self.read()
            await self.release()
        finally:
            self.call.close()

    def note_outcome(self, record: Record) -> None:
        reply, usage = self.reply, self.reply.usage
        record.input_tokens, record.cached_tokens = usage.input, usage.cached
        record.output_tokens, record.reasoning_tokens = usage.output, usage.reasoning
        record.backend_ms = reply.backend_ms
        record.finish_reason = str(reply.finish_reason)[:32] if reply.finish_reason else None
        overran = reply.limit is not None and (usage.output or 0) > tolerated(reply.limit)
        record.limit_ignored = reply.ignored_limit or overran

    def document_bytes(self) -> bytes:
        """The whole answer in the client's dialect: the backend's own bytes, where they will do."""
        reply = self.reply
        is_edited = reply.translated or reply.profile.usage_omits_reasoning
        return (
            encode(reply.document()) if is_edited or self.whole_reply is None else self.whole_reply
        )

    async def release(self) -> None:
        """After the last event, let the body end so that its connection can be used again."""
        if self.call.is_open and not self.reply.was_cut_off:
            with contextlib.suppress(TimeoutError, GatewayError):
                async with asyncio.timeout(_TRAILER_WAIT_S):
                    await self.call.read()

    async def _read_unless_silent(self) -> bytes:
        """Pings do not break a silence, and time spent waiting for the client is not one."""
        started, limit_s = now(), self._idle_timeout_s or 0
        try:
            async with asyncio.timeout(limit_s - self._silent_s):
                return await self.call.read()
        except TimeoutError:
            message = f"The backend was silent for {limit_s:g} s in the middle of its answer."
            raise GatewayError(504, "idle_timeout", message, headers=NO_RETRY) from None
        finally:
            self._silent_s += now() - started

    async def _start(self, *, stream: bool) -> None:
        started = now()
        call, request, model = self.call, self._request, self.call.model
        body = request.outgoing(model.profile, stream=stream)
        body["model"] = model.backend_name
        payload = encode(body)
        self.own_s += now() - started
        await call.open("POST", request.path, payload, only_once=request.has_side_effects)
        del body, payload  # an open stream should not hold a second copy of its prompt
        if call.is_stream:
            if model.profile.closes_after_stream:
                call.discard_connection()
            while not self.reply.has_begun:
                await self.read()
        else:
            await self._read_whole()

    async def _read_whole(self) -> None:
        data = await self.call.read_whole(self._max_reply_size)
        self._arrived = now()
        try:
            if re.match(rb"\s*(data:|event:|:)", data):  # a stream under the wrong content type
                self.reply.read_events(self._parser.feed(data) + self._parser.finish())
                self.reply.connection_closed()
            else:
                self.reply.read_document(data)
                self.whole_reply = data
        except GatewayError as error:
            raise self.call.without_secrets(error) from None
        self._note_progress(self._arrived)

    def _note_progress(self, worked_since: float) -> None:
        moments, reply, arrived = self.call.moments, self.reply, self._arrived
        if moments.first_answer is None:
            if moments.first_token is None and (reply.has_answer or reply.has_reasoning):
                moments.first_token = arrived
            if reply.has_answer:
                moments.first_answer = arrived
        if reply.ended:
            moments.ended = arrived
        self.own_s += now() - worked_since

    def _check_sizes(self, received: int) -> None:
        reply = self.reply
        if not reply.ended:
            self._parser.check_size()
        if reply.has_begun and not reply.reassemble:
            return  # relayed, not held
        # A stream is far larger than what it amounts to, so that is measured now and then.
        self._unmeasured += received
        if self._buffered:
            reply.frames.clear()
        if reply.reassemble:
            if self._unmeasured > self._max_reply_size // 4:
                self._unmeasured = 0
                if len(encode(reply.document())) > self._max_reply_size:
                    raise reply_too_large(self._max_reply_size)
        elif self._unmeasured > self._max_reply_size:
            raise reply_too_large(self._max_reply_size)

    def _blames_our_limit(self, refusal: GatewayError) -> bool:
        """vLLM and others refuse a limit that, with the prompt, exceeds the context."""
        if not (self._limit_is_ours and refusal.status == 400 and "token" in refusal.message):
            return False
        return re.search(rf"\b{self._request.output_limit()}\b", refusal.message) is not None
