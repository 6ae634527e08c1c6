"""One try at getting an answer from a model: a call whose reply is read event by event.

A reply is read in two ways. `read_events` is awaited for each piece, and is used until the first
token and whenever something has to wait. `relay_directly` then hands over to the fast path, where
the connection calls `take` for each piece and no task is woken.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Final

from gateway.errors import NO_RETRY, GatewayError
from gateway.http.connection import Sink, reply_too_large
from gateway.records.record import Record, drop_impossible_values
from gateway.records.timeline import (
    Timeline,
    now,
    steady_rate,
    time_call,
    time_decoding,
    time_hidden_reasoning,
)
from gateway.runtime.offload import Offload
from gateway.upstream.additions import Additions
from gateway.upstream.call import Call
from gateway.upstream.candidate import PlannedCandidate
from gateway.upstream.fleet import Fleet
from gateway.upstream.headers import with_beta
from gateway.upstream.queue import Ticket
from gateway.upstream.retries import addition_to_drop, is_policy_timeout, may_resend
from gateway.upstream.socket import BackendSocket
from gateway.upstream.speed import Sample
from gateway.wire.content import BACKGROUND_TOKENS, BYTES_PER_TOKEN
from gateway.wire.features import tier_field
from gateway.wire.jsoncodec import encode
from gateway.wire.output_limit import tolerated
from gateway.wire.paths import get_path
from gateway.wire.sse import EventParser

_TRAILER_WAIT_S: Final = 0.25


class Attempt(Call, Sink):
    """It reads the reply, keeps the rule's timeouts and measures the model's speed."""

    def __init__(
        self,
        fleet: Fleet,
        candidate: PlannedCandidate,
        forwarded: Mapping[str, str],
        ticket: Ticket | None,
        offload: Offload,
        *,
        buffered: bool,
        keep_answer: bool = False,
        socket: BackendSocket | None = None,
    ) -> None:
        """A `buffered` reply goes out as one document, and not as a stream."""
        plan, settings = candidate.plan, fleet.settings
        levers = plan.levers
        if plan.has_fast_tier and (beta := plan.model.profile.fast_tier_beta):
            forwarded = with_beta(forwarded, beta)
        super().__init__(fleet, candidate, forwarded, levers.connect_timeout, ticket)
        self.candidate = candidate
        self.plan = plan
        self.additions = Additions(plan)
        self.reply = plan.request.reply(
            plan.profile, reassemble=buffered or keep_answer, limit=plan.limit
        )
        if levers.moderation and levers.moderation.output:
            self.reply.texts = {}
        if plan.answer_limit:
            self.reply.limit_answer(plan.answer_limit)
        self.whole_reply: bytes | None = None  # from a backend that did not stream
        self.failure: GatewayError | None = None  # raised once the tokens before it are relayed
        self.is_hedge = False
        self.speed = fleet.speed(plan.model, candidate.mode)
        # Gets the events before the first token, once the request can go nowhere else.
        self.relay_early: Callable[[bytes], Awaitable[None]] | None = None
        takes_socket = socket is not None and plan.model.profile.websocket
        self._socket = socket if takes_socket and plan.request.api == "responses" else None
        self._offload = offload
        self._buffered = buffered
        self._max_event_size: int = settings.max_event_size
        self._parser = EventParser(self._max_event_size)
        self._is_between_events = False
        self._write_now: Callable[[bytes], bool] | None = None
        # If the first token comes in a burst, it may go ahead at the cost of one more write.
        self._hurries_first_token = not buffered and self.health.in_flight == 1
        self._unread = b""
        self._unmeasured_size = 0
        self._arrived = 0.0  # when the latest piece came
        self._own_s = 0.0  # the gateway's own work on this attempt
        self._idle_timeout_s = levers.idle_timeout
        self._idle_s = 0.0
        self._progress_steps, self._progress_at = 0, 0.0
        self._sample = Sample(self.moments, 0)
        self._decode_tps: float | None = None
        asyncio.get_running_loop().call_soon(self._start_sample)  # once the request has gone

    @property
    def streams(self) -> bool:
        return self.additions.streams

    # Sending

    async def begin(self) -> None:
        """Send the request and wait for the first token. Until then, a failure costs nothing."""
        payload = await self._encode_in_thread() if self._offload.is_large else None
        timeout_s = self.plan.levers.first_token_timeout
        if not (timeout_s and self.streams):  # without a stream, no token shows before the last
            await self._send(payload)
            return
        try:
            async with asyncio.timeout(timeout_s):
                await self._send(payload)
        except TimeoutError:
            message = f"'{self.model.name}' gave no token within {timeout_s:g} s."
            raise GatewayError(504, "first_token_timeout", message, headers=NO_RETRY) from None

    async def _send(self, payload: bytes | None) -> None:
        request, reply = self.plan.request, self.reply
        only_once = self.candidate.has_side_effects
        while True:
            reply.sent_limit = self.additions.output_limit()
            try:
                socket, path = self._socket, request.path
                if not (
                    socket and await self.open_on(socket, path, self.additions.body(), only_once)
                ):
                    await self.open("POST", path, payload or self._encode(), only_once=only_once)
                payload = None  # an open stream should not hold a second copy of its prompt
                if not self.is_stream:
                    return await self._read_document()
                if self.model.profile.closes_after_stream:
                    self._keep_out_of_pool()
                while not reply.has_begun:
                    if self.relay_early and reply.frames:
                        await self.relay_early(reply.take_frames())
                    await self.read_events()
                return None
            except GatewayError as error:
                may_repeat = not self.relay_early and may_resend(self, only_once)
                if not (may_repeat and (addition := addition_to_drop(self.additions, error))):
                    raise
            self.additions.drop(addition)
            self.close()
            self.failure = None
            reply.frames.clear()
            payload = await self._encode_in_thread() if self._offload.is_large else None

    def _encode(self) -> bytes:
        started = now()
        payload = encode(self.additions.body())
        self._own_s += now() - started
        return payload

    async def _encode_in_thread(self) -> bytes:
        started = now()
        payload = await self._offload.run(partial(encode, self.additions.body()))
        self._own_s += now() - started
        return payload

    def _keep_out_of_pool(self) -> None:
        if self._response and self._response.connection:
            self._response.connection.may_be_reused = False

    # Reading

    async def read_events(self) -> None:
        """Take in what the backend sends next. Tokens that come before a failure are kept."""
        if self.failure:
            raise self.failure
        reply, data, broken = self.reply, self._unread, None
        if not data:
            try:
                watches_silence = self._idle_timeout_s and reply.has_begun
                data = await self._read_unless_idle() if watches_silence else await self.read()
            except GatewayError as error:
                broken = error  # which does not matter if the answer was complete
            self._arrived = now()
        started, steps = now(), reply.steps
        try:
            if data:
                hurries = self._hurries_first_token and not reply.has_begun
                self._unread = reply.read_bytes(data, self._parser, until_begun=hurries)
                if reply.steps > steps:
                    self._idle_s = 0.0
                self._check_sizes(len(data) - len(self._unread))
            else:
                reply.read_events(self._parser.finish())
                reply.connection_closed()
        except GatewayError as error:
            self.failure = broken or self.without_secrets(error)
            reply.ended = False
            if not reply.has_begun:
                raise self.failure from None
        self._mark_progress(started)

    async def relay_directly(self, write_now: Callable[[bytes], bool] | None = None) -> bool:
        """Read and write each piece as it arrives, until the end or until the client falls behind.

        Return whether that ended the reply or left frames to write. If not, `read_events` is next.
        """
        if self._unread or self.failure or self._idle_timeout_s:
            return False
        assert self._response
        self._write_now = write_now
        self._is_between_events = self._parser.may_be_bypassed(b"")
        try:
            await self._response.feed(self)
        finally:
            self._write_now = None
        return self.reply.ended or bool(write_now and self.reply.frames)

    def take(self, data: bytes, arrived: float) -> bool:
        """The fast path, for one piece. Return whether the next may come the same way."""
        reply, write_now, self._arrived = self.reply, self._write_now, arrived
        is_whole = self._is_between_events and len(data) <= self._max_event_size
        if write_now is not None and is_whole and reply.read_if_plain(data):
            self._own_s += now() - arrived
            if write_now(data):
                return True
            reply.frames.append(data)
            return False
        try:
            reply.read_bytes(data, self._parser)
            self._check_sizes(len(data))
        except GatewayError as error:
            self.failure, reply.ended = self.without_secrets(error), False
        self._is_between_events = self._parser.may_be_bypassed(b"")
        self._mark_progress(arrived)
        if reply.ended or self.failure:
            return False
        if write_now is not None and reply.frames:
            if not write_now(b"".join(reply.frames)):
                return False
            reply.frames.clear()
        return True

    async def read_to_end(self) -> None:
        while not self.reply.ended:
            if not await self.relay_directly():
                await self.read_events()

    async def drain(self) -> None:
        """After the last event, let the body end so that its connection can be used again."""
        if self.is_open and not self.reply.was_cut_off:
            with contextlib.suppress(TimeoutError, GatewayError):
                async with asyncio.timeout(_TRAILER_WAIT_S):
                    await self.read()

    def document_bytes(self) -> bytes:
        """The whole answer in the client's API: the backend's own bytes, if they are unchanged."""
        if self.reply.is_edited or self.whole_reply is None:
            return encode(self.reply.document())
        return self.whole_reply

    async def _read_unless_idle(self) -> bytes:
        """Pings do not end a silence, and time spent waiting for the client does not count."""
        started, limit_s = now(), self._idle_timeout_s or 0
        try:
            async with asyncio.timeout(limit_s - self._idle_s):
                return await self.read()
        except TimeoutError:
            message = f"The backend was silent for {limit_s:g} s in the middle of its answer."
            raise GatewayError(504, "idle_timeout", message, headers=NO_RETRY) from None
        finally:
            self._idle_s += now() - started

    async def _read_document(self) -> None:
        data = await self.read_whole(self._fleet.settings.max_reply_size)
        self._arrived = now()
        try:
            if re.match(rb"\s*(data:|event:|:)", data):  # a stream under the wrong content type
                self.reply.read_events(self._parser.feed(data) + self._parser.finish())
                self.reply.connection_closed()
            else:
                self.reply.read_document(data)
                self.whole_reply = data
        except GatewayError as error:
            raise self.without_secrets(error) from None
        self._mark_progress(self._arrived)

    def _mark_progress(self, worked_since: float) -> None:
        moments, reply, arrived = self.moments, self.reply, self._arrived
        if moments.first_answer is None:
            if moments.first_token is None and (reply.has_answer or reply.has_reasoning):
                moments.first_token = arrived
                if self.ticket:
                    self.ticket.first_token(moments)
            if reply.has_answer:
                moments.first_answer = arrived
        if reply.ended:
            moments.ended = arrived
        self._own_s += now() - worked_since

    def _check_sizes(self, received: int) -> None:
        reply = self.reply
        if not reply.ended:
            self._parser.check_size()
        if reply.has_begun and not reply.reassemble:
            return  # it is relayed, and not held
        self._unmeasured_size += received
        if self._buffered:
            reply.frames.clear()
        most = self._fleet.settings.max_reply_size
        if reply.reassemble:
            # A stream is far larger than its document, so the document is measured now and then.
            if self._unmeasured_size > most // 4:
                self._unmeasured_size = 0
                if len(encode(reply.document())) > most:
                    raise reply_too_large(most)
        elif self._unmeasured_size > most:
            raise reply_too_large(most)

    # Recording what happened

    def finish(self, error: GatewayError | None = None, *, has_answered: bool = False) -> None:
        """Also tell the fleet how quick the model was."""
        # An error's traceback refers back to this attempt, and so would keep its prompt in memory.
        error, self.failure, self.relay_early = error or self.failure, None, None
        if self.is_finished:
            return
        moments = self.moments
        if self.ticket:
            self.ticket.ended(moments, self.reply)
            was_cut = error is None or is_policy_timeout(error)
            self.ticket.was_hung_up_on = was_cut and bool(moments.sent) and not self.reply.has_begun
        super().finish(error, has_answered=bool(moments.first_token or self.reply.ended))
        self._sample.given_up_at = at = self._fleet.clock()
        if moments.started and (
            error is None or (is_policy_timeout(error) and not moments.first_token)
        ):
            self._record_speed(at)

    def record_outcome(self, record: Record) -> None:
        reply, usage = self.reply, self.reply.usage
        record.input_tokens, record.cached_tokens = usage.input, usage.cached
        if usage.cached == 0 and reply.profile.cached_zero_is_unknown:
            record.cached_tokens = None
        record.output_tokens, record.reasoning_tokens = usage.output, usage.reasoning
        record.cache_write_tokens = usage.written or None
        record.tier = usage.tier
        if usage.written:
            self._record_long_writes(record)
        is_background = bool(self.plan.request.body.get("background")) and record.outcome == "ok"
        if (
            usage.output is None
            and (self.moments.first_token or is_background)
            and self.model.price
        ):
            self._record_unreported(record)
        record.backend_ms = reply.backend_ms
        record.finish_reason = str(reply.finish_reason)[:32] if reply.finish_reason else None
        if reply.error_code and record.outcome == "ok":
            record.outcome, record.error = "error", reply.error_code
        limit = reply.sent_limit or self.plan.request.output_limit()  # also where there is no cap
        overran = limit is not None and (usage.output or 0) > tolerated(limit * reply.choices)
        record.limit_ignored = reply.ignored_limit or overran

    def _record_long_writes(self, record: Record) -> None:
        usage = self.reply.usage
        if usage.written_for_long:
            record.long_writes = ("1h", usage.written_for_long)
        elif get_path(self.plan.request.body, "prompt_cache_options.ttl") == "12h":
            record.long_writes = ("12h", usage.written or 0)

    def _record_unreported(self, record: Record) -> None:
        """A call that ends before its usage comes is billed all the same."""
        reply, prompt, request = self.reply, self.candidate.prompt, self.plan.request
        output = reply.text_size // BYTES_PER_TOKEN
        if request.body.get("background"):  # the model goes on writing after this call has ended
            output = max(output, min(reply.sent_limit or BACKGROUND_TOKENS, BACKGROUND_TOKENS))
        elif reply.ended and not reply.was_cut_off:
            return  # this backend reports no usage at all
        size = prompt.size if prompt else len(encode(request.body))
        record.unreported_tokens = (reply.usage.input or size // BYTES_PER_TOKEN, output)
        if self.additions.is_fast:
            record.tier = record.tier or request.body.get(tier_field(request))

    def time_first_token(self, timeline: Timeline) -> None:
        """Record the stages that are over by the first token, for a stream's headers."""
        if first_token := self.moments.first_token:
            time_call(timeline, timeline.as_felt(self.moments, None), first_token, was_shown=True)

    def time_whole(self, timeline: Timeline, *, has_output: bool) -> None:
        """Record the outcome and every stage, once the client's request has ended."""
        record = timeline.record
        self.record_outcome(record)
        if self.ticket:
            self.ticket.ended(self.moments, self.reply)
            self.ticket.describe(record)
        drop_impossible_values(record)
        timeline.own_s += self._own_s
        self._own_s = 0.0
        moments = timeline.as_felt(self.moments, ended := self.moments.ended or now())
        was_shown = has_output or record.outcome not in ("blocked", "error")
        time_call(timeline, moments, ended, was_shown=was_shown)
        if self.whole_reply is not None:  # the tokens were not seen arriving
            record.stages_ms.pop("decode", None)
            record.starts_ms.pop("decode", None)
            timeline.mark_estimated("prefill")
        elif record.outcome == "ok" and not (timeline.held_until and record.streamed):
            time_decoding(timeline, moments)  # a held stream was read in bursts, so it has no rate
        if record.reasoning_tokens and record.outcome == "ok":
            time_hidden_reasoning(timeline, moments, self.speed.decode_tps)
        self._decode_tps = steady_rate(record)

    def silent_s(self) -> float:
        """Before the first token the whole wait counts, whatever else the backend has sent."""
        return super().silent_s() if self.reply.has_begun else self._age_s()

    def _last_progress(self, last_bytes_at: float) -> float:
        """Pings are bytes, but no progress."""
        if self.reply.steps != self._progress_steps:
            self._progress_steps, self._progress_at = self.reply.steps, last_bytes_at
        return self._progress_at

    def _is_complete(self) -> bool:
        return self.reply.ended

    def _start_sample(self) -> None:
        self._sample.tokens = self.candidate.uncached_tokens
        self.speed.started(self._sample)

    def _record_speed(self, at: float) -> None:
        moments, tokens, health = self.moments, self.candidate.uncached_tokens, self.health
        waited_s = (moments.first_token or at) - moments.started
        pace = waited_s / self.speed.shape(tokens)
        # A call that was given up on shows only that the model was slower than this.
        if moments.first_token or pace > (health.pace or 0):
            health.record_pace(pace)
            if not self.is_hedge:
                self.speed.record_first_token(tokens, waited_s)
        if moments.first_answer:
            waited_s = moments.first_answer - moments.started
            self.speed.record_answer(tokens, waited_s, self._decode_tps)
