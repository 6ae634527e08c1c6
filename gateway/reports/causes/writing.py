"""Causes in what the model writes, and in how the client takes it."""

from collections import Counter
from statistics import fmean, median

from msgspec.structs import replace

from gateway.records import measures
from gateway.records.cost import fast_tier_factor
from gateway.records.record import Record
from gateway.reports.causes.cause import Cause
from gateway.reports.formatting import duration
from gateway.reports.sample import (
    RecordSample,
    TimedRequest,
    percentile,
    visible_tokens,
    with_answer_cut,
)

_LONG_ANSWER = 300  # tokens: more than a screenful
_LEAST_STRUCTURED_CAP = 4000
_SLOW_DECODE_TPS = 20  # about three times reading speed
_WORTH_A_FAST_TIER_MS = 3000
_CLAIMED_SPEED_UP = 2.5
_WORTH_ROUTING = 0.1  # of the requests look simple


def buffered_calls(team: RecordSample) -> Cause | None:
    buffered = [request for request in team.requests if not request.streamed]
    if team.is_batch or len(buffered) < len(team.requests) / 10:
        return None
    waited, ready = median(r.total for r in buffered), median(r.ttft for r in buffered)
    return Cause(
        "decode",
        "stream",
        "Stream the answer",
        f"{len(buffered) / len(team.requests):.0%} of calls are buffered. A typical one waits"
        f" {duration(waited)} for the whole answer, whose first token is ready after"
        f" {duration(ready)}.",
        'Set "stream": true in the application. No policy can do that for it.',
        segment=lambda request: request.decode + request.after,
        without=lambda request: replace(request, streamed=True),
        measure="wait",
    )


def long_answers(team: RecordSample) -> Cause | None:
    lengths = [visible_tokens(r) for r in team.records if r.output_tokens and not r.structured]
    if not lengths or (long := percentile(lengths, 95)) < _LONG_ANSWER:
        return None
    cut = fmean(map(measures.was_capped, team.records))
    if cut > 0.05 and long <= 2 * _LONG_ANSWER:
        return None  # someone has already chosen a tight cap
    cap = max(150, round(min(percentile(lengths, 75), long / 2) / 50) * 50)
    levers = {"max_tokens": cap, "brevity": True}
    structured = [record for record in team.records if record.structured]
    levers["max_structured_tokens"] = roomy_cap(structured)  # or JSON would be cut in half
    return Cause(
        "decode",
        "cap",
        "Shorten long answers",
        f"Answers run to {median(lengths):,.0f} tokens, and {long:,.0f} at p95.",
        f"Ask for brevity, and cap them at {cap}. The cap alone would cut off"
        f" {fmean(length > cap for length in lengths):.0%} of today's answers.",
        segment=lambda request: request.decode,
        without=lambda r: r if r.record.structured else with_answer_cut(r, cap),
        levers=levers,
        measure="total",
    )


def roomy_cap(records: list[Record]) -> int:
    """A cap well above these answers, since nobody knows how long one that was cut would be."""
    return max(_LEAST_STRUCTURED_CAP, round(4 * max(map(visible_tokens, records), default=0), -3))


def slow_decoding(team: RecordSample) -> Cause | None:
    rates = [record.decode_tps for record in team.records if record.decode_tps]
    judged = team.looks_simple
    if not rates or median(rates) >= _SLOW_DECODE_TPS or team.is_batch:
        return None
    simple = f" {fmean(judged):.0%} of requests look simple." if judged else ""
    return Cause(
        "decode",
        "route",
        "Use a faster model",
        f"A single stream gets {median(rates):.0f} tok/s, which readers notice.{simple}",
        "Send simple requests to a small model, or run fewer streams on each replica."
        " The gain assumes twice the speed; `gateway probe` measures a candidate.",
        segment=lambda request: request.decode,
        without=lambda request: replace(request, decode=request.decode / 2),
        levers={"route": {}} if not judged or fmean(judged) >= _WORTH_ROUTING else None,
        measure="total",
        is_ceiling=True,
    )


def standard_tier(team: RecordSample) -> Cause | None:
    def writing(request: TimedRequest) -> float:
        return request.reasoning + request.decode

    usual = [r for r in team.requests if not r.record.tier and "speed" not in r.record.reasons]
    if team.is_batch or not usual or median(map(writing, usual)) < _WORTH_A_FAST_TIER_MS:
        return None
    factors = {r.record.id: factor for r in usual if (factor := fast_tier_factor(r.record))}
    if len(factors) < len(team.requests) / 2:
        return None

    def faster(request: TimedRequest) -> TimedRequest:
        by = _CLAIMED_SPEED_UP if request.record.id in factors else 1
        return replace(request, reasoning=request.reasoning / by, decode=request.decode / by)

    return Cause(
        "decode",
        "speed",
        "Pay for the provider's fast tier",
        f"The model takes {duration(median(map(writing, usual)))} to write a typical answer.",
        f"The fast tier changes no answer, and costs {fmean(factors.values()):.1f} times as much."
        f" The gain is the provider's own claim of up to {_CLAIMED_SPEED_UP} times the speed, and"
        " has not been measured.",
        segment=writing,
        without=faster,
        levers={"speed": "fast"},
        measure="total",
        is_ceiling=True,
    )


def reasoning(team: RecordSample) -> Cause | None:
    thinkers = [request.record for request in team.requests if request.reasoning]
    if not thinkers:
        return None
    efforts = Counter(record.levers.get("effort") or record.effort for record in thinkers)
    effort = efforts.most_common(1)[0][0]
    counts = [record.reasoning_tokens for record in thinkers if record.reasoning_tokens]
    spent = f"for {median(counts):,.0f} tokens " if counts else ""
    unmarked = "" if effort else " The model needs `reasoning: true` for the ceiling to apply."
    return Cause(
        "reasoning",
        "effort",
        "Lower the reasoning effort",
        f"The model thinks {spent}before it answers{f', at effort {effort}' if effort else ''}.",
        f"Put a ceiling on the effort, or use a model that does not reason.{unmarked}",
        segment=lambda request: request.reasoning,
        without=lambda request: replace(request, reasoning=0),
        levers={"max_effort": "none" if effort in ("low", "minimal") else "low"},
        is_ceiling=True,
    )
