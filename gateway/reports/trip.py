"""A recorded request as a model of its own latency, so that one part of it can be changed."""

import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from gateway.reports.speed import Speed
from gateway.timing import measures
from gateway.timing.record import Record


class Trip(msgspec.Struct, frozen=True):
    """Milliseconds in each stage. Moderation runs beside the search, or beside the model too."""

    record: Record
    streamed: bool
    speculative: bool
    app: float
    moderation: float
    retrieval: float  # with the embedding
    rerank: float
    queue: float
    connect: float
    prefill: float
    reasoning: float
    decode: float
    before: float = 0  # whatever else came before the first token
    after: float = 0  # and after the last

    @property
    def ttft(self) -> float:
        search = self.retrieval + self.rerank
        model = self.queue + self.connect + self.prefill + self.reasoning
        if self.speculative:
            return self.before + max(self.moderation, search + model)
        return self.before + max(self.moderation, search) + model

    @property
    def total(self) -> float:
        return self.ttft + self.decode + self.after

    @property
    def wait(self) -> float:
        """Until the application had something to show."""
        return self.app + (self.ttft if self.streamed else self.total)


def trip_of(record: Record) -> Trip | None:
    """None for a request that generated nothing, or was refused at once."""
    first = measures.first_token_ms(record)
    if first is None or not measures.is_timed(record):
        return None
    stage, starts = record.stages_ms.get, record.starts_ms
    checked_at = starts.get("moderation", 0) + stage("moderation", 0)
    trip = Trip(
        record,
        streamed=record.streamed,
        speculative=checked_at > starts.get("connect", math.inf) + 0.05,
        app=sum(record.app_ms.values()),
        moderation=stage("moderation", 0),
        retrieval=stage("embed", 0) + stage("retrieval", 0),
        rerank=stage("rerank", 0),
        queue=stage("queue", 0),
        connect=stage("connect", 0),
        prefill=stage("prefill", 0),
        reasoning=stage("reasoning", 0),
        decode=stage("decode", 0),
    )
    after = (record.total_ms or 0) - first - trip.decode
    return replace(trip, before=first - trip.ttft, after=after)


def trips_of(records: Iterable[Record]) -> list[Trip]:
    return [trip for record in records if (trip := trip_of(record))]


def percentile(values: Iterable[float], rank: int) -> float:
    """By nearest rank, so it is a value that some request really had."""
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * rank / 100) - 1]


def visible_tokens(record: Record) -> int:
    return max(0, (record.output_tokens or 0) - (record.reasoning_tokens or 0))


def with_answer_cut(trip: Trip, tokens: int) -> Trip:
    had = visible_tokens(trip.record)
    if had <= max(tokens, 1):
        return trip
    return replace(trip, decode=trip.decode * max(0, tokens - 1) / (had - 1))


def with_fresh_tokens(trip: Trip, tokens: float, speed: Speed) -> Trip:
    """Scaled rather than replaced, so that a request that was unlucky stays so."""
    had = measures.fresh_tokens(trip.record) or 0
    return replace(trip, prefill=trip.prefill * speed.prefill(tokens) / speed.prefill(had))
