"""The response cache: a team's identical request gets the stored answer, or joins one under way."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple, cast

from gateway.bounded import LRU
from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.policy.profiles import Profile
from gateway.timing.record import Record
from gateway.timing.timeline import now
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.request import Generation

_WHOLE_ENDINGS = (
    "stop",
    "tool_calls",
    "function_call",
    "end_turn",
    "tool_use",
    "stop_sequence",
    "completed",
)
_DELIVERY_FIELDS = ("stream", "stream_options")
_MISHAPS = ("failed", "timeout", "partial")
_NO_QUIRKS = Profile()


class _Answer(NamedTuple):
    document: bytes
    made_by: Record  # of the request that the model answered
    at: float


class _Flight:
    """An answer on its way to the request that asked first."""

    def __init__(self, leader: Exchange, delivery: list[object]) -> None:
        self.leader = leader
        self.delivery = delivery
        self.answer: _Answer | None = None
        self.last_frame = b""
        self.is_over = False
        self.frames: list[bytes] = []
        self._news = asyncio.Event()

    def publish(self, frames: bytes) -> None:
        self.frames.append(frames)
        self._news.set()
        self._news.clear()

    async def news(self) -> None:
        await self._news.wait()


class ResponseCache:
    def __init__(self, max_size: int, clock: Callable[[], float]) -> None:
        self._answers: LRU[bytes, _Answer] = LRU(max_size)
        self._largest = max_size // 8
        self._flights: dict[bytes, _Flight] = {}
        self._clock = clock

    async def answer(
        self, exchange: Exchange, ttl_s: float, moderate: Callable[[], Awaitable[None]]
    ) -> bool:
        """Answer from another request if possible. If not, arrange for this one to be shared."""
        assert exchange.plan
        request = cast("Generation", exchange.request)
        control = exchange.client.headers.get(b"cache-control", b"").lower()
        is_stateful = isinstance(request, Conversation) and request.continues_stored_state
        if b"no-store" in control or is_stateful or request.has_side_effects:
            exchange.plan.decide(
                "cache", "bypass", "the client said no-store, or the call has state"
            )
            return False
        if max_age := re.search(rb"max-age=(\d{1,9})", control):
            ttl_s = min(ttl_s, int(max_age[1]))
        key = _key_of(exchange, request)
        if b"no-cache" not in control and ttl_s > 0:
            stored = self._answers.get(key)
            if stored and self._clock() - stored.at < ttl_s:
                await moderate()
                await self._replay(exchange, request, stored, "hit")
                return True
            if flight := self._flights.get(key):
                await moderate()
                if await self._follow(exchange, request, flight):
                    return True
        self._lead(exchange, request, key)
        return False

    def _lead(self, exchange: Exchange, request: Generation, key: bytes) -> None:
        assert exchange.plan
        exchange.plan.decide("cache", "miss", "no fresh answer to this very request was stored")
        flight = self._flights[key] = _Flight(exchange, _delivery(request))
        exchange.keeps_answer = True
        exchange.tap = flight.publish

        def land() -> None:
            record, attempt = exchange.record, exchange.attempt
            if self._flights.get(key) is flight:
                del self._flights[key]
            if attempt and record.outcome == "ok":
                flight.answer = _Answer(attempt.document_bytes(), record, self._clock())
                flight.last_frame = attempt.reply.last_frame
                if len(flight.answer.document) <= self._largest and _is_worth_keeping(exchange):
                    self._answers.put(key, flight.answer, len(flight.answer.document) + 2000)
            flight.is_over = True
            flight.publish(b"")

        exchange.on_settled(land)

    async def _follow(self, exchange: Exchange, request: Generation, flight: _Flight) -> bool:
        """A stream like the leader's gets its frames as they come; others get the whole answer."""
        is_live = request.wants_stream and flight.delivery == _delivery(request)
        sent, has_output = 0, False
        with flight.leader.client.needed_by_another():
            while True:
                frames, sent = b"".join(flight.frames[sent:]), len(flight.frames)
                if is_live and frames:
                    if not has_output:
                        _mark_replayed(exchange, flight.leader.record, "joined")
                    has_output = True
                    await exchange.write(frames)
                elif flight.is_over:
                    break
                else:
                    await flight.news()
        if flight.answer is None:
            if has_output:
                raise GatewayError(
                    502, "incomplete_reply", "The answer that this request joined failed."
                )
            return False
        if has_output:
            await exchange.end_stream(b"", flight.last_frame)
        else:
            await self._replay(exchange, request, flight.answer, "joined")
        return True

    async def _replay(
        self, exchange: Exchange, request: Generation, answer: _Answer, how: str
    ) -> None:
        _mark_replayed(exchange, answer.made_by, how)
        exchange.extra_headers.append((b"age", b"%d" % (self._clock() - answer.at)))
        if not request.wants_stream:
            await exchange.answer_json(200, answer.document)
            return
        reply = request.reply(_NO_QUIRKS, reassemble=False, limit=None)
        reply.read_document(answer.document)
        await exchange.end_stream(reply.take_frames(), reply.last_frame)


def _key_of(exchange: Exchange, request: Generation) -> bytes:
    assert exchange.plan
    body = {
        name: request.body[name] for name in sorted(request.body) if name not in _DELIVERY_FIELDS
    }
    betas = [value for name, value in exchange.forwarded.items() if name.endswith("-beta")]
    context = [exchange.team, exchange.policy.hash, exchange.plan.model.name, request.path, betas]
    return hashlib.sha256(encode([context, body])).digest()


def _delivery(request: Generation) -> list[object]:
    return [request.body.get(name) for name in _DELIVERY_FIELDS]


def _mark_replayed(exchange: Exchange, made_by: Record, how: str) -> None:
    """The levers that shaped the answer are named, as for the request that got it first."""
    assert exchange.plan
    for lever in made_by.levers.keys() - {"moderation", "hedge", "failover", "prefetch"}:
        exchange.decide(lever, made_by.levers[lever], made_by.reasons[lever])
    exchange.record.passages = made_by.passages
    exchange.plan.decide("cache", how, "the answer is that of an identical request")
    exchange.record.replayed, exchange.record.model = True, made_by.model
    exchange.timeline.first_answer(now())


def _is_worth_keeping(exchange: Exchange) -> bool:
    """A cut-off or second-best answer must not outlive the trouble that caused it."""
    record = exchange.record
    second_best = record.degraded or "fallback" in record.levers
    mishap = any(tag in _MISHAPS for tag in record.levers.values())
    forbidden = exchange.call is not None and exchange.call.forbids_storing
    return record.finish_reason in _WHOLE_ENDINGS and not (second_best or mishap or forbidden)
