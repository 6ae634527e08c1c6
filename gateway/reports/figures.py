"""The figures of one team, rule or model, from its rollup."""

from msgspec.structs import asdict

from gateway.records import cost
from gateway.records.measures import EVENTS
from gateway.records.rollup import OTHERS, REFUSED, Rollup
from gateway.records.sketch import values_at
from gateway.records.timeline import in_order
from gateway.reports.schema import (
    RANKS,
    BudgetFigures,
    BufferedCalls,
    ByLength,
    CacheState,
    Change,
    Cost,
    Figures,
    Headline,
    LabelFigures,
    LengthFigures,
    Percentiles,
    Prefetches,
    PromptCache,
    RatePercentiles,
    Refreshes,
    SeriesPoint,
    Slices,
)

SMALL_SAMPLE = 100  # with fewer requests, p95 rests on fewer than five and p99 on one
# Nobody knows how many tokens the same request would have had without these. A trial measures it.
_UNKNOWN_EFFECT = ("cap", "effort", "brevity", "select", "retrieval")


def headline(rollup: Rollup) -> Headline:
    return Headline(
        requests=rollup.count("requests"),
        ttft_ms=_percentiles(rollup, "ttft"),
        total_ms=_percentiles(rollup, "total"),
        small_sample=rollup.sample_size("total") < SMALL_SAMPLE,
    )


def series_point(start: int, rollup: Rollup) -> SeriesPoint:
    return SeriesPoint(start, rollup.count("outcome.error"), **asdict(headline(rollup)))


def figures(rollup: Rollup) -> Figures:
    top, count, spent = headline(rollup), rollup.count, rollup.under("path.")
    stages = in_order(n.removeprefix("stage.") for n in rollup.sketches if n.startswith("stage."))
    written, prefetches, used = map(count, ("output_tokens", "prefetches", "prefetches_used"))
    return Figures(
        requests=top.requests,
        ttft_ms=top.ttft_ms,
        total_ms=top.total_ms,
        small_sample=top.small_sample,
        errors=count("outcome.error"),
        blocked=count("outcome.blocked"),
        abandoned=count("outcome.abandoned"),
        unanswered=count("unanswered"),
        priority="batch" if count("batch") > top.requests / 2 else "interactive",
        gateway_ms=_percentiles(rollup, "gateway"),
        stages_ms={stage: _percentiles(rollup, f"stage.{stage}") for stage in stages},
        estimated=_tally(rollup, "estimated."),
        buffered=BufferedCalls(rollup.sample_size("buffered"), _percentiles(rollup, "buffered")),
        prefill_tps=_rates(rollup, "prefill_tps"),
        decode_tps=_rates(rollup, "decode_tps"),
        throughput_tps=_ratio(written, rollup.last - rollup.first) if written else None,
        input_tokens=_whole_percentiles(rollup, "input"),
        output_tokens=_whole_percentiles(rollup, "output"),
        concurrency=_whole_percentiles(rollup, "concurrency"),
        shares=_shares(rollup),
        cache=PromptCache(
            cached_share=_ratio(count("cached_tokens"), count("cacheable_tokens")),
            cold=CacheState(rollup.sample_size("cold"), _percentiles(rollup, "cold")),
            warm=CacheState(rollup.sample_size("warm"), _percentiles(rollup, "warm")),
            miss_causes=_tally(rollup, "miss."),
        ),
        budget=BudgetFigures(count("budgeted"), _ratio(count("budget_met"), count("budgeted"))),
        stage_shares={name: _ratio(spent[name], sum(spent.values())) for name in in_order(spent)},
        prefetches=Prefetches(sent=prefetches, used=used, wasted=max(0, prefetches - used)),
        keep_warm=_refreshes(rollup),
        levers=_tally(rollup, "lever."),
        refused_edits=_refused_edits(rollup),
        cost=cost_of(rollup),
        by_length=_by_length(rollup),
        slices=_slices(rollup),
    )


def by_label(rollup: Rollup) -> list[LabelFigures]:
    """The figures of each label, the busiest first."""
    found = [
        LabelFigures(
            **asdict(headline(part)),
            label=label,
            errors=part.count("outcome.error"),
            decode_tps=_rates(part, "decode_tps"),
            input_tokens=_whole_percentiles(part, "input"),
            output_tokens=_whole_percentiles(part, "output"),
            shares=_shares(part),
            cost=cost_of(part),
        )
        for label, part in rollup.labels.items()
    ]
    return sorted(found, key=lambda row: (row.label == OTHERS, -row.requests, row.label))


def cost_of(rollup: Rollup) -> Cost:
    count, sums = rollup.count, rollup.sums
    answered = count("requests") - count("outcome.error") - count("outcome.blocked")
    unpriced = max(0, answered - count(cost.PRICED))
    if not (count(cost.PRICED) or cost.SPENT in sums):
        return Cost(None, None, unpriced, {})
    levers: dict[str, float | None] = {n: None for n in _UNKNOWN_EFFECT if count(f"lever.{n}")}
    levers |= {name: round(amount, 6) for name, amount in rollup.under(cost.BY_LEVER).items()}
    total, extra = (round(sums.get(name, 0), 6) for name in (cost.SPENT, cost.EXTRA))
    return Cost(total, extra, unpriced, levers)


def _shares(rollup: Rollup) -> dict[str, float | None]:
    requests = rollup.count("requests")
    return {event.name: _ratio(rollup.count(event.stored_as), requests) for event in EVENTS}


def _by_length(rollup: Rollup) -> ByLength | None:
    short, long = (
        LengthFigures(
            rollup.sample_size(length),
            _percentiles(rollup, length),
            _percentiles(rollup, f"{length}.scheduled"),
            _percentiles(rollup, f"{length}.unscheduled"),
        )
        for length in ("short", "long")
    )
    # A team with one kind of request may still gain, or pay, beside another team's.
    was_scheduled = rollup.count("lever.schedule") or any(
        each.scheduled_ttft_ms != each.estimated_unscheduled_ttft_ms for each in (short, long)
    )
    return ByLength(short, long) if was_scheduled or (short.requests and long.requests) else None


def _slices(rollup: Rollup) -> Slices | None:
    if not (sliced := rollup.count("sliced")):
        return None
    wasted = rollup.count("wasted_tokens") if rollup.count("sliced_with_counts") else None
    return Slices(sliced, rollup.count("slices"), wasted)


def _refreshes(rollup: Rollup) -> Refreshes:
    sent, tokens = rollup.count("refreshes"), rollup.count("refresh_tokens")
    # A period may begin between a refresh and the request that used it.
    used = min(sent, rollup.count("refreshes_used"))
    used_tokens = min(tokens, rollup.count("refresh_tokens_used"))
    return Refreshes(sent, used, sent - used, used_tokens, tokens - used_tokens)


def change(now: Headline, before: Headline | None) -> Change | None:
    """How far the percentiles have moved. None if there were no requests before."""
    if before is None or not before.requests:
        return None
    return Change(_moved(now.ttft_ms, before.ttft_ms), _moved(now.total_ms, before.total_ms))


def _moved(now: Percentiles, before: Percentiles) -> Percentiles:
    pairs = ((now.at(rank), before.at(rank)) for rank in RANKS)
    return Percentiles(
        *(round(new / old - 1, 3) if old and new is not None else None for new, old in pairs)
    )


def _percentiles(rollup: Rollup, name: str) -> Percentiles:
    return Percentiles(*values_at(rollup.sketches.get(name, {}), (50, 95, 99)))


def _whole_percentiles(rollup: Rollup, name: str) -> Percentiles:
    values = map(_percentiles(rollup, name).at, RANKS)
    return Percentiles(*(None if value is None else round(value) for value in values))


def _rates(rollup: Rollup, name: str) -> RatePercentiles:
    return RatePercentiles(*values_at(rollup.sketches.get(name, {}), (50, 5)))


def _tally(rollup: Rollup, prefix: str) -> dict[str, int]:
    """The counts whose names begin with `prefix`, the most frequent first."""
    found = sorted(rollup.under(prefix).items(), key=lambda item: -item[1])
    return {name: int(count) for name, count in found}


def _refused_edits(rollup: Rollup) -> dict[str, dict[str, int]]:
    by_model: dict[str, dict[str, int]] = {}
    for name, count in _tally(rollup, REFUSED).items():
        edit, _, model = name.partition(".")
        by_model.setdefault(model, {})[edit] = count
    return by_model


def _ratio(part: float, whole: float) -> float | None:
    return round(max(0, part) / whole, 4) if whole > 0 else None
