"""Causes in what the model has to read."""

from collections import Counter
from statistics import fmean, median
from typing import Any

from gateway.records import measures
from gateway.records.record import Record
from gateway.reports.causes.cause import SERVER_REMEDIES, Cause, commonest
from gateway.reports.sample import (
    RecordSample,
    TimedRequest,
    percentile,
    with_fresh_tokens,
    with_prefix_cached,
)

_LONG_PROMPT = 6000  # tokens
_CACHEABLE_PROMPT = 256
# Why a prompt that could have been cached was not, and what the application can do about it.
_MISSES = {
    "system_changed": ("the system prompt changes", "Move what changes after the stable text."),
    "tools_changed": ("the tools change", "Send the same tools in the same order every time."),
    "history_rewritten": ("earlier turns are rewritten", "Only ever append to a conversation."),
    "model_changed": ("the model changes", "Keep each conversation on one model."),
    "effort_changed": ("the effort changes", "Keep each conversation at one effort."),
    "other_replica": ("turns reach different replicas", "Check for replicas that come and go."),
    "expired": ("the cache expires between calls", "Set prefix.keep_warm, or prefetch."),
}
# These need no refreshes, so they are advised before `keep_warm`.
_LONGER_CACHES: dict[str | None, str] = {
    "anthropic": (
        "Ask for the cache that lasts an hour. A write to it costs 2 times the price of input, in"
        " place of 1.25 times, and each miss that it saves is a write saved."
    ),
    "openai": (
        "Ask for the longer cache. From GPT-5.6 on, that needs the Responses API, and a write costs"
        " 2.5 times the price of input in place of 1.25 times. On earlier models it is free."
    ),
}


def unstable_prefix(team: RecordSample) -> Cause | None:
    evicted = _evicted_from_slot(team)
    cold = [record for record in team.records if _missed_cache(record) or record.id in evicted]
    if len(cold) < len(team.records) / 10:
        return None
    named = Counter(record.miss_cause for record in cold if record.miss_cause in _MISSES)
    shares = [r.cacheable_share for r in cold if r.cacheable_share is not None]
    movable = bool(shares) and median(shares) >= 0.5
    if named.total() < len(cold) / 2 and not movable:
        return None  # the prompts really differ
    edit = commonest(r.prefix_edit for r in cold if r.cacheable_share is not None)
    cause = named.most_common(1)[0][0] if named else None
    if len(evicted) > len(cold) / 2:
        cause = "tools_changed" if edit == "sorted" else "system_changed"
    why, remedy = _MISSES[cause or "system_changed"]
    kind = commonest(record.server_kind for record in cold)
    remedy = SERVER_REMEDIES.get((kind, cause), remedy)
    if evicted and cause == "system_changed":
        remedy += " A slot for each prompt would also do: see `OLLAMA_NUM_PARALLEL`."
    lines = Counter(record.miss_line for record in cold if record.miss_line)
    where = f" at line {lines.most_common(1)[0][0]}" if lines and cause == "system_changed" else ""
    share = median(shares) if movable else 1.0
    is_on = fmean(record.levers.get("prefix") == "moved" for record in cold) > 0.5
    missed = {record.id for record in cold}

    # The very first prompt cannot be cached, and in a small sample it would set the predicted p95.
    first = min(team.records, key=lambda record: record.at)

    def cached(request: TimedRequest) -> TimedRequest:
        speed = team.speeds[request.record.model]
        if not (speed and (request.record.id in missed or request.record is first)):
            return request
        return with_prefix_cached(request, share, speed)

    levers: dict[str, Any] | None = None
    would_help = movable or not shares  # as far as the lever was tried on these prompts
    if would_help and not is_on and cause in (None, "system_changed", "tools_changed"):
        # Putting tools in order moves no text, so it needs no trial.
        levers = {"prefix": True if edit == "sorted" else {"move_volatile": True}}
    seller = commonest(r.price.partition("/")[0] for r in cold if isinstance(r.price, str))
    if cause == "expired" and seller in _LONGER_CACHES and "cache_for" not in cold[0].reasons:
        levers, remedy = {"prefix": {"cache_for": "1h"}}, _LONGER_CACHES[seller]
    return Cause(
        "prefill",
        "prefix",
        "Keep the prompt's start stable",
        f"{len(cold) / len(team.records):.0%} of prompts miss the cache, with"
        f" {median(r.input_tokens or 0 for r in cold):,.0f} tokens each: {why}{where}.",
        remedy,
        segment=lambda request: request.prefill,
        without=cached,
        levers=levers,
        is_ceiling=not movable or not all(s.is_fitted for s in team.speeds.values() if s),
    )


def _evicted_from_slot(team: RecordSample) -> set[str]:
    """The ids of prompts that missed a cache of one prompt, and would hit it under the lever.

    Ollama reports no cached tokens, and a prompt that was sent before need not be cached still.
    """

    def would_gain(record: Record) -> bool:
        reused = record.reused_share or 0
        return reused < 0.5 <= (record.cacheable_share or 0) and record.prefix_edit is not None

    def ms_per_token(record: Record) -> float:
        return record.stages_ms.get("prefill", 0) / (record.input_tokens or 1)

    unreported = [
        record
        for record in team.records
        if record.cached_tokens is None and (record.input_tokens or 0) >= _CACHEABLE_PROMPT
    ]
    if not (tried := [record for record in unreported if record.reused_share is not None]):
        return set()
    is_usual, models = fmean(map(would_gain, tried)) >= 0.5, {record.model for record in tried}
    # With several slots it may have been cached after all, and was then far quicker than a miss.
    known_misses = [ms_per_token(record) for record in unreported if record.miss_cause]
    quickest = median(known_misses) / 2 if known_misses else 0
    return {
        record.id
        for record in unreported
        if record.model in models
        and (is_usual if record.reused_share is None else would_gain(record))
        and ms_per_token(record) >= quickest
    }


def _missed_cache(record: Record) -> bool:
    tokens = record.input_tokens or 0
    if record.replayed or tokens < _CACHEABLE_PROMPT or record.miss_cause == "too_short":
        return False
    if record.cached_tokens is None:
        return record.miss_cause is not None
    return record.cached_tokens < tokens / 2


def long_prompts(team: RecordSample) -> Cause | None:
    fresh = [tokens for record in team.records if (tokens := measures.fresh_tokens(record))]
    if not fresh or (long := percentile(fresh, 95)) < _LONG_PROMPT:
        return None
    limit = int(round(long / 2, -3))
    # The lever was tried on a sample of the prompts, which speaks for the rest.
    tried = [
        record.can_trim
        for record in team.records
        if record.can_trim is not None and (measures.fresh_tokens(record) or 0) > limit
    ]
    usually_can = not tried or fmean(tried) >= 0.5

    def trimmed(request: TimedRequest) -> TimedRequest:
        speed = team.speeds[request.record.model]
        too_long = (measures.fresh_tokens(request.record) or 0) > limit
        can_trim = usually_can if request.record.can_trim is None else request.record.can_trim
        if not (speed and too_long and can_trim):
            return request
        return with_fresh_tokens(request, limit, speed)

    return Cause(
        "prefill",
        "trim",
        "Send less input",
        f"At p95 the model reads {long:,.0f} tokens that are not in its cache.",
        "Drop old turns, and keep only what bears on the question in a long input.",
        segment=lambda request: request.prefill,
        without=trimmed,
        levers={"trim": {"max_input_tokens": limit, "select": True, "refuse": False}},
        is_ceiling=True,
    )
