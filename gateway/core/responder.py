"""Writing one request's answer, or its error, to the client."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Final

from gateway.core.exchange import After, Exchange
from gateway.errors import BLOCKED, GatewayError
from gateway.http.body import ClientLeftError
from gateway.records.headers import Headers, timing_comment, timing_headers
from gateway.records.record import Outcome
from gateway.records.timeline import now
from gateway.wire.envelopes import TOO_LONG
from gateway.wire.jsoncodec import encode
from gateway.wire.request import Generation
from gateway.wire.sse import KEEP_ALIVE
from gateway.wire.translate.table import error_for

log = logging.getLogger(__name__)

_CLIENT_CLOSED_REQUEST: Final = 499  # as nginx logs it
# A backend that has sent no status may yet send an error, which a 200 would hide from the SDK's
# retries. By default this waits 50 s for it, just under the usual idle timeout of a proxy.
_SILENCES_FOR_A_STATUS: Final = 5


class Responder:
    """The only writer to one request's client, in the dialect that the client spoke.

    It owns the status line, the headers, the closing comment and the error's envelope. A request
    ends with exactly one of `answer_json`, `end_stream`, `end_body` and `fail`, each of which
    settles the record before the last bytes go. The server owns the connection, and closes it.
    """

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.extra_headers: Headers = []
        self.tap: Callable[[bytes], None] | None = None  # gets what a streaming client gets
        self.on_silence: Callable[[], Awaitable[None]] | None = None  # after each keep-alive
        self.awaits_verdict = False  # hide the backend's reply until moderation has cleared it
        self._client = exchange.client
        self._dialect = exchange.dialect
        self._has_output = False
        self._silences = 0
        self._steps: set[str] = set()

    async def progress(self, step: str) -> None:
        """Tell a client that asked what its request is waiting for."""
        client, exchange = self._client, self.exchange
        if client.wants_progress and exchange.record.streamed and step not in self._steps:
            self._steps.add(step)
            if not client.is_streaming:
                await client.start_stream(timing_headers(exchange.record))
            elapsed_ms = round((now() - exchange.timeline.arrived) * 1000)
            note = encode({"step": step, "ms": elapsed_ms})
            await client.write(b": gateway-progress %b\n\n" % note)

    async def break_silence(self) -> None:
        """Send a keep-alive, so that a silent stream is not taken for a dead one."""
        client, call = self._client, self.exchange.call
        if self.exchange.record.outcome is not None:
            return
        self._silences += 1
        if not client.is_streaming:
            if call and not call.status and self._silences < _SILENCES_FOR_A_STATUS:
                return
            await self.start_stream()
        await client.keep_alive(KEEP_ALIVE)
        if self.on_silence:
            await self.on_silence()

    async def start_stream(self, *, has_frames: bool = False) -> None:
        if attempt := self.exchange.attempt:
            attempt.time_first_token(self.exchange.timeline)
        await self._client.start_stream(self._headers(), has_frames=has_frames)

    async def write(self, frames: bytes) -> None:
        if not self._client.is_streaming:
            await self.start_stream(has_frames=True)
        if self.tap:
            self.tap(frames)
        self._has_output = True
        await self._client.write(frames)

    def direct_writer(self) -> Callable[[bytes], bool]:
        """A `write` for the fast path, after the first. It returns False if it would wait."""
        write_now, tap = self._client.write_now, self.tap
        if tap is None:
            return write_now

        def write_and_tap(frames: bytes) -> bool:
            if is_written := write_now(frames):
                tap(frames)
            return is_written

        return write_and_tap

    async def answer_json(self, status: int, body: bytes) -> None:
        self._settle(status, "ok")
        await self._client.send_json(status, self._headers(), body)

    async def end_stream(self, frames: bytes, last_frame: bytes) -> None:
        if self.tap:
            self.tap(frames)
        self._settle(200, "ok")
        if not self._client.is_streaming:  # it came all at once, so the headers get every timing
            await self._client.start_stream(self._headers(), has_frames=True)
        await self._client.end_stream(frames + timing_comment(self.exchange.record) + last_frame)

    async def start_body(self, status: int, headers: Headers) -> None:
        """For a reply that is passed on unread, such as a recording."""
        await self._client.start_body(status, headers + self._headers())

    async def end_body(self, status: int) -> None:
        self._settle(status, "ok")
        await self._client.end_stream(b"")

    async def fail(self, cause: BaseException) -> None:
        """Tell the client, if it is still there. Every failure is recorded."""
        client, record, attempt = self._client, self.exchange.record, self.exchange.attempt
        if record.outcome is not None:  # it was interrupted while sending its last bytes
            return
        if client.has_left or isinstance(cause, ClientLeftError):
            self._settle(_CLIENT_CLOSED_REQUEST, "abandoned")
            return
        error = _as_gateway_error(cause, record.id)
        plan, api = self.exchange.plan, getattr(self._dialect, "api", None)
        is_translated = plan is not None and plan.request.api != api
        if attempt and error is attempt.failure:
            attempt.finish(error)
        if api:
            error = error_for(api, error, is_translated=is_translated)
        call = self.exchange.call
        record.error, record.fault = error.code, call.fault if call else None
        self._settle(error.status, "blocked" if error.code == BLOCKED else "error")
        if client.is_sending_body:
            return  # the server drops the connection, so the reply cannot pass for a whole one
        is_unsent_stream = record.streamed and not client.is_streaming
        if error.code == TOO_LONG and api == "responses" and is_unsent_stream:
            # Codex knows this error only as the event in which OpenAI gives it.
            await client.start_stream(timing_headers(record), has_frames=True)
        if client.is_streaming:
            dialect = self._dialect if issubclass(self._dialect, Generation) else Generation
            frame = dialect.error_frame(error, attempt.reply if attempt else None)
            await client.end_stream(timing_comment(record) + frame)
        else:
            headers = timing_headers(record) + self._in_dialect(list(error.headers))
            await client.send_json(error.status, headers, encode(self._dialect.envelope(error)))

    def _headers(self) -> Headers:
        call = self.exchange.call
        is_shown = call is not None and 200 <= call.status < 300 and not self.awaits_verdict
        theirs = self._in_dialect(call.headers) if call and is_shown else []
        return timing_headers(self.exchange.record) + self.extra_headers + theirs

    def _in_dialect(self, headers: Headers) -> Headers:
        """OpenAI's SDKs and Anthropic's look for the request's id under different names."""
        plan = self.exchange.plan
        if plan is None or plan.request.api == self._dialect.api:
            return headers
        ids = {name: value for name, value in headers if name in (b"request-id", b"x-request-id")}
        missing = {b"request-id", b"x-request-id"} - ids.keys()
        return headers + [(name, value) for name in missing for value in ids.values()]

    def _settle(self, status: int, outcome: Outcome) -> None:
        exchange = self.exchange
        if exchange.call and outcome != "ok":
            exchange.call.close()  # before waiting on a client that may be slow to take its error
        exchange.record.status, exchange.record.outcome = status, outcome
        self.tap = self.on_silence = None  # they refer back to this
        if attempt := exchange.attempt:
            attempt.time_whole(exchange.timeline, has_output=self._has_output)
        exchange.timeline.finish()
        exchange.run_callbacks(After.SHARE)


def _as_gateway_error(cause: BaseException, request_id: str) -> GatewayError:
    if isinstance(cause, GatewayError):
        return cause
    if isinstance(cause, asyncio.CancelledError):
        return GatewayError(503, "shutting_down", "The gateway is shutting down.")
    log.error("Request %s failed unexpectedly.", request_id, exc_info=cause)
    return GatewayError(500, "internal_error", f"The gateway failed on {request_id}.")
