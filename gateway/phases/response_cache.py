"""The response cache: a team's identical request gets the stored answer, or joins one under way."""

import asyncio
import contextlib
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from typing import cast

import msgspec

from gateway.bounded import LRU
from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.policy.profiles import Profile
from gateway.store.base import Kind
from gateway.store.commons import Commons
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


class _Origin(msgspec.Struct):
    """What shaped an answer, from the record of the request that the model answered."""

    model: str | None
    levers: dict[str, str]
    reasons: dict[str, str]
    passages: list[str]

    @classmethod
    def of(cls, record: Record) -> "_Origin":
        return cls(record.model, record.levers, record.reasons, record.passages)


class _Answer(msgspec.Struct):
    document: bytes
    origin: _Origin
    at: float  # in Unix seconds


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
    def __init__(self, max_size: int, commons: Commons) -> None:
        self._answers: LRU[str, _Answer] = LRU(max_size)
        self._largest = max_size // 8
        self._flights: dict[str, _Flight] = {}
        self._commons = commons
        self._kind = Kind("answers/1", room=max_size)

    def look_ahead(self, exchange: Exchange) -> None:
        """Name the request, if it may be cached, and ask whether another worker has its answer."""
        request = cast("Generation", exchange.request)
        is_stateful = isinstance(request, Conversation) and request.continues_stored_state
        if b"no-store" in _control(exchange) or is_stateful or request.has_side_effects:
            return
        exchange.cache_key = key = _key_of(exchange, request)
        if self._commons.is_shared and b"no-cache" not in _control(exchange):
            exchange.fetching[key] = self._commons.fetch(self._kind, key)

    async def answer(
        self, exchange: Exchange, ttl_s: float, moderate: Callable[[Exchange], Awaitable[None]]
    ) -> bool:
        """Answer from another request if possible. If not, arrange for this one to be shared."""
        request, key = cast("Generation", exchange.request), exchange.cache_key
        if key is None:
            exchange.decide("cache", "bypass", "the client said no-store, or the call has state")
            return False
        max_age = re.search(rb"max-age=(\d{1,9})", _control(exchange))
        fresh_s = min(ttl_s, int(max_age[1])) if max_age else ttl_s
        if b"no-cache" not in _control(exchange) and fresh_s > 0:
            stored = await self._latest(exchange, key)
            if stored and time.time() - stored.at < fresh_s:
                await moderate(exchange)
                await self._replay(exchange, request, stored, "hit")
                return True
            if flight := self._flights.get(key):
                await moderate(exchange)
                if await self._follow(exchange, request, flight):
                    return True
        self._lead(exchange, request, key, ttl_s)
        return False

    async def _latest(self, exchange: Exchange, key: str) -> _Answer | None:
        offered = await exchange.fetching.pop(key) if key in exchange.fetching else None
        theirs = msgspec.msgpack.decode(offered, type=_Answer) if offered else None
        ours = self._answers.get(key)
        return theirs if theirs and not (ours and ours.at >= theirs.at) else ours

    def _keep(self, key: str, answer: _Answer, ttl_s: float) -> None:
        self._answers.put(key, answer, len(answer.document) + 2000)
        if self._commons.is_shared:
            with contextlib.suppress(UnicodeEncodeError):  # half an emoji in a name or an id
                self._commons.offer(self._kind, key, msgspec.msgpack.encode(answer), ttl_s)

    def _lead(self, exchange: Exchange, request: Generation, key: str, ttl_s: float) -> None:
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
                flight.answer = _Answer(attempt.document_bytes(), _Origin.of(record), time.time())
                flight.last_frame = attempt.reply.last_frame
                if len(flight.answer.document) <= self._largest and _is_worth_keeping(exchange):
                    self._keep(key, flight.answer, ttl_s)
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
                        _mark_replayed(exchange, _Origin.of(flight.leader.record), "joined")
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
        _mark_replayed(exchange, answer.origin, how)
        exchange.extra_headers.append((b"age", b"%d" % max(0, time.time() - answer.at)))
        if not request.wants_stream:
            await exchange.answer_json(200, answer.document)
            return
        reply = request.reply(_NO_QUIRKS, reassemble=False, limit=None)
        reply.read_document(answer.document)
        await exchange.end_stream(reply.take_frames(), reply.last_frame)


def _key_of(exchange: Exchange, request: Generation) -> str:
    assert exchange.plan
    body = {
        name: request.body[name] for name in sorted(request.body) if name not in _DELIVERY_FIELDS
    }
    betas = [value for name, value in exchange.forwarded.items() if name.endswith("-beta")]
    context = [exchange.team, exchange.policy.hash, exchange.plan.model.name, request.path, betas]
    return hashlib.sha256(encode([context, body])).hexdigest()


def _control(exchange: Exchange) -> bytes:
    return exchange.client.headers.get(b"cache-control", b"").lower()


def _delivery(request: Generation) -> list[object]:
    return [request.body.get(name) for name in _DELIVERY_FIELDS]


def _mark_replayed(exchange: Exchange, made_by: _Origin, how: str) -> None:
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
