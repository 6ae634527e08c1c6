"""Per-team limits on requests, tokens and concurrency, and keeping them within one process."""

import hashlib
import struct
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from gateway.core.exchange import After, Exchange
from gateway.errors import GatewayError, too_many
from gateway.policy.schema import Limits
from gateway.records.timeline import now
from gateway.runtime.worker_memory import TABLE_SIZE, WorkerMemory
from gateway.wire.content import BACKGROUND_TOKENS, BYTES_PER_TOKEN
from gateway.wire.request import Request

Settle = Callable[[int], None]  # to be called with the tokens really used, once the request ends


class Limiter(Protocol):
    def admit(self, name: str, limits: Limits, estimated_tokens: int) -> Awaitable[Settle]:
        """Raise a 429, or charge the request to the allowance with this name."""


@dataclass(slots=True)
class Use:
    """What is spent of two buckets. Each refills continuously, holds a minute's worth, and may go
    into debt. With a `weight`, a request stands for that many, of which the others go unseen.
    """

    requests: float = 0.0
    tokens: float = 0.0
    at: float = 0.0
    running: int = 0

    def refill(self, limits: Limits, now: float) -> None:
        minutes, self.at = (now - self.at) / 60, now
        self.requests = _drained(self.requests, limits.requests_per_minute, minutes)
        self.tokens = _drained(self.tokens, limits.tokens_per_minute, minutes)

    def refusal(self, limits: Limits, tokens: int, weight: int = 1) -> GatewayError | None:
        if limits.concurrent and self.running * weight >= limits.concurrent:
            return too_many(f"{limits.concurrent} concurrent requests", 1)
        for_requests = _wait_s(self.requests, weight, limits.requests_per_minute)
        for_tokens = _wait_s(self.tokens, tokens * weight, limits.tokens_per_minute)
        if for_tokens > max(for_requests, 1e-6):
            return too_many(f"{limits.tokens_per_minute} tokens per minute", for_tokens)
        if for_requests > 1e-6:
            return too_many(f"{limits.requests_per_minute} requests per minute", for_requests)
        return None

    def take(self, limits: Limits, tokens: int, now: float, weight: int = 1) -> None:
        self.refill(limits, now)
        if refusal := self.refusal(limits, tokens, weight):
            raise refusal
        self.charge(tokens, weight)

    def charge(self, tokens: int, weight: int = 1) -> None:
        self.requests += weight
        self.tokens += tokens * weight
        self.running += 1

    def settle(self, extra_tokens: int) -> None:
        self.running -= 1
        self.tokens = max(0.0, self.tokens + extra_tokens)


def _drained(spent: float, per_minute: int | None, minutes: float) -> float:
    return max(0.0, spent - minutes * per_minute) if per_minute else 0.0


def _wait_s(spent: float, amount: int, per_minute: int | None) -> float:
    """An amount larger than the bucket waits until the bucket is full."""
    return (spent + min(amount, per_minute) - per_minute) * 60 / per_minute if per_minute else 0.0


class LocalLimits:
    """Limits within one process. With several `workers`, each keeps an equal part of a limit."""

    def __init__(self, clock: Callable[[], float], workers: int = 1) -> None:
        self._workers = workers
        self._clock = clock
        self._uses: dict[str, Use] = {}

    async def admit(self, name: str, limits: Limits, estimated_tokens: int) -> Settle:
        use = self._uses.get(name) or self._uses.setdefault(name, Use())
        use.take(limits, estimated_tokens, self._clock(), self._workers)
        return lambda used_tokens: use.settle((used_tokens - estimated_tokens) * self._workers)


# Charging a request to its team: by estimate on arrival, and by the usage at the end.


async def charge_request(
    exchange: Exchange, request: Request, limiter: Limiter, *, is_sent_later: bool = False
) -> None:
    """Raises a 429 if the team is over a limit."""
    spec = exchange.policy.team_specs.get(exchange.team)
    if spec is None or spec.limits is None:
        return
    estimate, started = request.estimated_tokens(exchange.request_size), now()
    try:
        settle = await limiter.admit(f"team {exchange.team}", spec.limits, estimate)
    finally:
        exchange.timeline.worked(started)  # a wait for Redis counts as the gateway's own time

    def correct(ended: Exchange) -> None:
        record, call, attempt = ended.record, ended.call, ended.attempt
        reached_model = call is not None and 200 <= call.status < 300
        # A client that hangs up before the usage arrives has still had the text.
        relayed = attempt.reply.text_size // BYTES_PER_TOKEN if attempt else 0
        if attempt and request.body.get("background"):  # its usage comes after this request ends
            relayed = max(relayed, attempt.reply.sent_limit or BACKGROUND_TOKENS)
        used = (record.input_tokens or estimate) + (record.output_tokens or relayed)
        used += ended.extra_tokens
        settle(used if reached_model or is_sent_later or record.outcome == "abandoned" else 0)

    exchange.after(After.SHARE, correct)


# Limits that one gateway's workers keep together, in the memory that they share.

_COUNT = struct.Struct("Q")  # of the rows, which follow it
_NAME_SIZE = 16


class WorkerLimits:
    """A row is a name's digest, its buckets, and each worker's requests in flight."""

    def __init__(self, memory: WorkerMemory) -> None:
        self._memory = memory
        self._values = struct.Struct(f"ddd{memory.count}I")
        self._row_size = _NAME_SIZE + self._values.size
        self._places: dict[bytes, int] = {}
        self._overflow = LocalLimits(time.monotonic, memory.count)
        with memory.lock():
            self._read_new_rows()
            for place in self._places.values():  # what a dead worker had in flight died with it
                use, running = self._load(place)
                use.running -= running[memory.number]
                self._save(place, use, running)

    async def admit(self, name: str, limits: Limits, estimated_tokens: int) -> Settle:
        with self._memory.lock():
            if place := self._place_of(name):
                use, running = self._load(place)
                use.take(limits, estimated_tokens, time.monotonic())
                self._save(place, use, running)
        if place is None:
            return await self._overflow.admit(name, limits, estimated_tokens)

        def settle(used_tokens: int) -> None:
            with self._memory.lock():
                use, running = self._load(place)
                use.settle(used_tokens - estimated_tokens)
                self._save(place, use, running)

        return settle

    def _load(self, place: int) -> tuple[Use, list[int]]:
        requests, tokens, at, *running = self._values.unpack_from(self._memory.table, place)
        return Use(requests, tokens, at, sum(running)), running

    def _save(self, place: int, use: Use, running: list[int]) -> None:
        running[self._memory.number] += use.running - sum(running)
        self._values.pack_into(
            self._memory.table, place, use.requests, use.tokens, use.at, *running
        )

    def _place_of(self, name: str) -> int | None:
        digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=_NAME_SIZE).digest()
        if digest not in self._places:
            self._read_new_rows()
        start = _COUNT.size + len(self._places) * self._row_size
        if digest not in self._places and start + self._row_size <= TABLE_SIZE:
            self._memory.table[start : start + _NAME_SIZE] = digest
            self._places[digest] = start + _NAME_SIZE
            _COUNT.pack_into(self._memory.table, 0, len(self._places))
        return self._places.get(digest)

    def _read_new_rows(self) -> None:
        table = self._memory.table
        for row in range(len(self._places), _COUNT.unpack_from(table)[0]):
            start = _COUNT.size + row * self._row_size
            self._places[table[start : start + _NAME_SIZE]] = start + _NAME_SIZE
