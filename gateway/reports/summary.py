"""The per-team report, as the JSON that every format is drawn from."""

import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gateway.reports.advice import advise
from gateway.store.base import Store
from gateway.timing.record import Record

NO_TEAM = "(no team)"  # requests whose key was refused
STAGE_ORDER = """
    auth tokenize route prefix trim moderation embed retrieval rerank queue connect prefill
    reasoning decode post
""".split()

_TAIL = (50, 95, 99)


def percentiles(values: Iterable[float], ranks: tuple[int, ...] = _TAIL) -> dict[str, float | None]:
    """By nearest rank, so every figure is a value that some request really had."""
    ordered = sorted(values)
    return {
        f"p{rank}": ordered[math.ceil(len(ordered) * rank / 100) - 1] if ordered else None
        for rank in ranks
    }


class _Team:
    def __init__(self) -> None:
        self.outcomes: Counter[str | None] = Counter()
        self.levers: Counter[str] = Counter()
        self.figures: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.stages: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        self.levers.update(record.levers.keys())
        # A refusal is quick, and would make a team look fast.
        if record.outcome != "ok" and "prefill" not in record.stages_ms:
            return
        for name in ("ttft_ms", "total_ms", "gateway_ms", "decode_tps"):
            if (value := getattr(record, name)) is not None:
                self.figures[name].append(value)
        for stage, milliseconds in record.stages_ms.items():
            self.stages[stage].append(milliseconds)

    def summary(self, name: str) -> dict[str, Any]:
        stages = [stage for stage in STAGE_ORDER if stage in self.stages]
        summary = {
            "team": name,
            "requests": self.outcomes.total(),
            "errors": self.outcomes["error"],
            "blocked": self.outcomes["blocked"],
            "abandoned": self.outcomes["abandoned"],
            "ttft_ms": percentiles(self.figures["ttft_ms"]),
            "total_ms": percentiles(self.figures["total_ms"]),
            "gateway_ms": percentiles(self.figures["gateway_ms"]),
            "decode_tps": percentiles(self.figures["decode_tps"], (50, 5)),
            "stages_ms": {stage: percentiles(self.stages[stage]) for stage in stages},
            "levers": dict(self.levers),
        }
        return summary | {"advice": advise({stage: sum(self.stages[stage]) for stage in stages})}


def build_report(store: Store, since_s: float, team: str | None) -> dict[str, Any]:
    """Blocks, so a server calls it in a thread."""
    until = time.time()
    teams: defaultdict[str, _Team] = defaultdict(_Team)
    for record in store.scan_records(until - since_s, team):
        teams[record.team or NO_TEAM].add(record)
    summaries = [teams[name].summary(name) for name in sorted(teams)]
    return {"since": round(until - since_s, 3), "until": round(until, 3), "teams": summaries}
