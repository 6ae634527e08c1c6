"""The figures of one team, rule or model, from its rollup."""

from typing import Any

from gateway.store.rollup import Rollup
from gateway.store.sketch import quantiles
from gateway.timing.path import in_order

Figures = dict[str, Any]

RANKS = (50, 95, 99)
_LOW_RANKS = (50, 5)  # of a speed, the bad end is the low one
SMALL_SAMPLE = 100  # with fewer requests, p95 rests on fewer than five and p99 on one


def headline(rollup: Rollup) -> Figures:
    return {
        "requests": int(rollup.sums.get("requests", 0)),
        "ttft_ms": quantiles(rollup.sketches.get("ttft", {}), RANKS),
        "total_ms": quantiles(rollup.sketches.get("total", {}), RANKS),
        "small_sample": _count(rollup, "total") < SMALL_SAMPLE,
    }


def figures(rollup: Rollup) -> Figures:
    def spread(name: str, ranks: tuple[int, ...] = RANKS) -> dict[str, float | None]:
        return quantiles(rollup.sketches.get(name, {}), ranks)

    def counts(name: str) -> dict[str, int | None]:
        return {rank: None if v is None else round(v) for rank, v in spread(name).items()}

    def among(name: str, key: str) -> Figures:
        return {"requests": _count(rollup, name), key: spread(name)}

    def total(name: str) -> int:
        return int(rollup.sums.get(name, 0))

    def tally(prefix: str) -> dict[str, int]:
        found = sorted(rollup.under(prefix).items(), key=lambda item: -item[1])
        return {name: int(count) for name, count in found}

    requests, spent = total("requests"), rollup.under("path.")
    stages = in_order(n.removeprefix("stage.") for n in rollup.sketches if n.startswith("stage."))
    active_s = rollup.last - rollup.first
    shared = {"cut_off": "capped", "routed_small": "routed", "failed": "outcome.error"}
    shared |= {name: name for name in ("hedged", "degraded", "replayed")}
    shared |= {name: f"outcome.{name}" for name in ("blocked", "abandoned")}
    return headline(rollup) | {
        "errors": total("outcome.error"),
        "blocked": total("outcome.blocked"),
        "abandoned": total("outcome.abandoned"),
        "unanswered": total("unanswered"),
        "priority": "batch" if total("batch") > requests / 2 else "interactive",
        "gateway_ms": spread("gateway"),
        "stages_ms": {stage: spread(f"stage.{stage}") for stage in stages},
        "stage_shares": {
            name: _share(spent[name], sum(spent.values())) for name in in_order(spent)
        },
        "estimated": tally("estimated."),
        "buffered": among("buffered", "wait_ms"),
        "prefill_tps": spread("prefill_tps", _LOW_RANKS),
        "decode_tps": spread("decode_tps", _LOW_RANKS),
        "throughput_tps": _share(total("output_tokens"), active_s)
        if total("output_tokens")
        else None,
        "input_tokens": counts("input"),
        "output_tokens": counts("output"),
        "concurrency": counts("concurrency"),
        "cache": {
            "cached_share": _share(total("cached_tokens"), total("cacheable_tokens")),
            "cold": among("cold", "ttft_ms"),
            "warm": among("warm", "ttft_ms"),
            "miss_causes": tally("miss."),
        },
        "shares": {name: _share(total(counted), requests) for name, counted in shared.items()},
        "budget": {
            "requests": total("budgeted"),
            "met_share": _share(total("budget_met"), total("budgeted")),
        },
        "prefetches": {
            "sent": total("prefetches"),
            "used": total("prefetches_used"),
            "wasted": max(0, total("prefetches") - total("prefetches_used")),
        },
        "levers": tally("lever."),
    }


def change(now: Figures, before: Figures | None) -> Figures | None:
    """The earlier headline figures, and how far each percentile has moved since, as a share."""
    if not before or not before["requests"]:
        return None

    def moved(name: str, rank: str) -> float | None:
        old, new = before[name][rank], now[name][rank]
        return round(new / old - 1, 3) if old and new is not None else None

    names = ("ttft_ms", "total_ms")
    return before | {"change": {n: {rank: moved(n, rank) for rank in now[n]} for n in names}}


def _count(rollup: Rollup, name: str) -> int:
    return sum(rollup.sketches.get(name, {}).values())


def _share(part: float, whole: float) -> float | None:
    return round(max(0, part) / whole, 4) if whole > 0 else None
