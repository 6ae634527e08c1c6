"""Checking a team's recent requests against its `alerts`.

A new process does this every few seconds, so it imports nothing of the policy or the request path.
"""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gateway.records.rollup import Rollup
from gateway.reports.concerns import LEAST_MET_SHARE
from gateway.reports.figures import figures
from gateway.reports.formatting import duration, percent
from gateway.reports.reading import FULL, HistoryReader
from gateway.reports.schema import Figures
from gateway.store.base import History


class AlertTargets(NamedTuple):
    """A team's `alerts`, as plain values that another process reads without the policy's code."""

    ttft: float | None
    error_rate: float | None
    window: float
    min_requests: int


class AlertCheck(NamedTuple):
    is_broken: bool
    value: float
    limit: float
    text: str


def check_targets(
    history: History, teams: Mapping[str, AlertTargets]
) -> dict[str, dict[str, AlertCheck]]:
    """Check recent requests, by team and alert. An alert with too few requests is left out."""
    now, found = time.time(), {}
    with history.snapshot() as snapshot:
        for window_s in {targets.window for targets in teams.values()}:
            period = HistoryReader(snapshot, None, now - window_s, now).period(
                now - window_s, math.inf, FULL
            )
            by_team: defaultdict[str, Rollup] = defaultdict(Rollup)
            for group, rollup in period.groups.items():
                by_team[group.team].merge(rollup)
            for team, targets in teams.items():
                if targets.window == window_s:
                    found[team] = _checks(by_team[team], targets)
    return found


def _checks(rollup: Rollup, targets: AlertTargets) -> dict[str, AlertCheck]:
    seen, found = figures(rollup), {}
    if targets.error_rate is not None and seen.requests >= targets.min_requests:
        share, most = seen.errors / seen.requests, targets.error_rate
        text = f"{percent(share)} of {seen.requests:,} requests failed, and {percent(most)} may."
        found["error_rate"] = AlertCheck(share > most, round(share, 4), most, text)
    if rollup.sample_size("ttft") >= targets.min_requests and (ttft := _ttft(seen, targets)):
        found["ttft"] = ttft
    return found


def _ttft(seen: Figures, targets: AlertTargets) -> AlertCheck | None:
    if targets.ttft and (p95 := seen.ttft_ms.p95) is not None:
        most = targets.ttft * 1000
        text = f"p95 TTFT is {duration(p95)}, and the budget is {duration(most)}."
        return AlertCheck(p95 > most, p95, most, text)
    if (met := seen.budget.met_share) is not None:
        text = (
            f"{percent(met)} of requests met their budget, and {percent(LEAST_MET_SHARE)} should."
        )
        return AlertCheck(met < LEAST_MET_SHARE, met, LEAST_MET_SHARE, text)
    return None
