"""One request from arrival to record: the context that every phase of the pipeline shares."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from gateway.downstream.body import ClientLeftError
from gateway.downstream.client import Client
from gateway.errors import GatewayError
from gateway.levers.moderation import BLOCKED
from gateway.levers.plan import Plan
from gateway.policy.compiled import Policy
from gateway.timing.generation import time_call, time_decoding
from gateway.timing.headers import Headers, timing_comment, timing_headers
from gateway.timing.record import Outcome, new_record
from gateway.timing.timeline import Timeline, now
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call
from gateway.wire.jsoncodec import encode
from gateway.wire.overrun import tolerated
from gateway.wire.request import Generation, Request

log = logging.getLogger(__name__)

_CLIENT_CLOSED_REQUEST = 499  # as nginx logs it


class Exchange:
    def __init__(self, client: Client, dialect: type[Request], policy: Policy, route: str) -> None:
        self.client = client
        self.dialect = dialect
        self.policy = policy
        self.record = new_record(time.time(), route, policy.hash)
        self.timeline = Timeline(self.record)
        self.team = ""
        self.forwarded: dict[str, str] = {}  # headers for whatever is called on its behalf
        self.request: Request | None = None  # as the client sent it
        self.plan: Plan[Request] | None = None
        self.call: Call | None = None
        self.attempt: Attempt | None = None
        self._helpers: list[asyncio.Task[None]] = []

    def use(self, call: Call, attempt: Attempt | None = None) -> None:
        """Make this the call whose answer the client gets."""
        self.call, self.attempt = call, attempt
        record = self.record
        record.model, record.backend = call.model.name or None, call.model.backend.name
        record.replica = str(call.replica)

    def alongside(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work that ends with the request, finished or not."""
        self._helpers.append(task := asyncio.create_task(work))
        return task

    def headers(self) -> Headers:
        return timing_headers(self.record) + (self.call.headers if self.call else [])

    def stream_headers(self) -> Headers:
        """The headers of a stream, with the stages that have finished by now."""
        if self.attempt and (first := self.attempt.call.moments.first_token):
            time_call(self.timeline, self.attempt.call.moments, first)
        return self.headers()

    async def answer_json(self, status: int, body: bytes) -> None:
        self._settle(status, "ok")
        await self.client.send_json(status, self.headers(), body)

    async def end_stream(self, frames: bytes, last_frame: bytes) -> None:
        self._settle(200, "ok")
        await self.client.end_stream(frames + timing_comment(self.record) + last_frame)

    async def fail(self, error: BaseException) -> None:
        """Tell the client, if it is still there. Nothing ends quietly."""
        if self.client.has_left or isinstance(error, ClientLeftError):
            self._settle(_CLIENT_CLOSED_REQUEST, "abandoned")
            return
        if isinstance(error, asyncio.CancelledError):
            error = GatewayError(503, "shutting_down", "The gateway is shutting down.")
        elif not isinstance(error, GatewayError):
            log.error("Request %s failed unexpectedly.", self.record.id, exc_info=error)
            error = GatewayError(500, "internal_error", f"The gateway failed on {self.record.id}.")
        self.record.error = error.code
        self._settle(error.status, "blocked" if error.code == BLOCKED else "error")
        if self.client.is_streaming:
            dialect = self.dialect if issubclass(self.dialect, Generation) else Generation
            await self.client.end_stream(timing_comment(self.record) + dialect.error_frame(error))
        else:
            headers = timing_headers(self.record) + list(error.headers)
            await self.client.send_json(error.status, headers, encode(self.dialect.envelope(error)))

    def close(self) -> None:
        if self.call:
            self.call.close()
        for task in self._helpers:
            task.cancel()

    def _settle(self, status: int, outcome: Outcome) -> None:
        if self.call and outcome != "ok":
            self.call.close()  # before waiting on a client that may be slow to take its error
        self.record.status, self.record.outcome = status, outcome
        if self.attempt:
            self._record_generation(self.attempt)
        self.timeline.finish()

    def _record_generation(self, attempt: Attempt) -> None:
        record, reply, moments = self.record, attempt.reply, attempt.call.moments
        usage = reply.usage
        record.input_tokens, record.cached_tokens = usage.input, usage.cached
        record.output_tokens, record.reasoning_tokens = usage.output, usage.reasoning
        record.backend_ms = reply.backend_ms
        record.finish_reason = str(reply.finish_reason)[:32] if reply.finish_reason else None
        overran = reply.limit is not None and (usage.output or 0) > tolerated(reply.limit)
        record.limit_ignored = reply.was_cut_off or overran
        self.timeline.own_s += attempt.own_s
        attempt.own_s = 0.0
        moments.ended = moments.ended or now()
        time_call(self.timeline, moments, moments.ended)
        if attempt.whole_reply is not None:  # the tokens were not seen arriving
            record.stages_ms.pop("decode", None)
            record.starts_ms.pop("decode", None)
            self.timeline.mark_estimated("prefill")
        elif record.outcome == "ok":
            time_decoding(self.timeline, moments)
