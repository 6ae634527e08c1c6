"""The per-team report, as the JSON that every format is drawn from."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gateway.reports.advice import advise
from gateway.reports.evidence import Evidence, load_of
from gateway.reports.figures import Figures, change, figures, headline
from gateway.reports.reading import FULL, HEADLINE, Reader
from gateway.reports.trip import trips_of
from gateway.store.base import History, Snapshot
from gateway.store.rollup import OTHERS, Group, Rollup
from gateway.timing import measures
from gateway.timing.path import critical_path, in_order
from gateway.timing.record import Record

Report = dict[str, Any]
K = TypeVar("K", bound=Hashable)

REPORT_VERSION = 1
NO_TEAM = "(no team)"  # requests whose key was refused
_SAMPLE_SIZES = (150, 1000)  # for each team, between these
_SAMPLED_IN_ALL = 4000
_MAX_GROUPS = 20
_MAX_POLICY_MARKS = 20
_BANDS = {"typical": (0.45, 0.55), "tail": (0.93, 0.98)}


def build_report(history: History, since_s: float, team: str | None) -> Report:
    """Blocks and computes, so a server runs it aside."""
    now = time.time()
    stored_as = "" if team == NO_TEAM else team
    since, earlier = max(0, now - since_s), max(0, now - 2 * since_s)
    with history.snapshot() as snapshot:
        reader = Reader(snapshot, stored_as, earlier, now)
        period = reader.period(since, math.inf, FULL)
        previous = _merged_by(reader.period(earlier, period.since, HEADLINE).groups, _team)
        began = min((rollup.first for rollup in period.groups.values()), default=now)
        step, points = reader.series(max(period.since, began))
        points_of = _split_by_team(points, lambda key: key[1].team)
        groups_of = _split_by_team(period.groups, _team)
        size = _SAMPLED_IN_ALL // max(1, len(groups_of))
        size = min(max(size, _SAMPLE_SIZES[0]), _SAMPLE_SIZES[1])
        teams = []
        for name, groups in sorted(groups_of.items(), key=lambda item: (not item[0], item[0])):
            sample = snapshot.sample(period.since, math.inf, name, size)
            summary = _summary(name, groups, sample, snapshot)
            summary["previous"] = change(summary, headline(previous.get(name, Rollup())))
            teams.append(summary | _over_time(points_of[name]))
    return {
        "version": REPORT_VERSION,
        "since": round(period.since, 3),
        "until": round(now, 3),
        "step_s": step,
        "teams": teams,
    }


def _summary(
    name: str, groups: dict[Group, Rollup], sample: list[Record], snapshot: Snapshot
) -> Figures:
    by_rule = _merged_by(groups, lambda group: (group.rule, group.model))
    whole = _merged_by(by_rule, lambda _: name)[name]
    summary = {"team": name or NO_TEAM} | figures(whole)
    policies = _policies(groups)
    trips = trips_of(sample)
    # Advice about a policy that has since been replaced would ask for what is already done.
    current = [trip for trip in trips if trip.record.policy == policies[-1]["policy"]]
    loads = {m: load_of(rollup) for m, rollup in _merged_by(by_rule, lambda key: key[1]).items()}
    advised = current if len(current) >= 20 else trips
    evidence = Evidence(name, summary["priority"] == "batch", advised, loads)
    timed = [trip.record for trip in trips] or list(filter(measures.is_timed, sample))
    slowest = filter(None, (snapshot.record(request_id) for _, request_id in whole.slowest))
    return summary | {
        "bars": _bars(timed),
        "advice": advise(evidence) if name else [],
        "sampled": len(advised),
        "groups": _groups(by_rule),
        "policies": policies,
        "slowest": [_outline(record) for record in slowest],
    }


def _groups(by_rule: dict[tuple[str, str], Rollup]) -> list[Figures]:
    busiest = sorted(by_rule, key=lambda key: -by_rule[key].sums.get("requests", 0))
    shown = {key: by_rule[key] for key in busiest[:_MAX_GROUPS]}
    rest = {key: by_rule[key] for key in busiest[_MAX_GROUPS:]}
    shown |= _merged_by(rest, lambda _: (OTHERS, OTHERS))
    return [
        {"rule": rule or None, "model": model or None} | figures(rollup)
        for (rule, model), rollup in shown.items()
    ]


def _policies(groups: dict[Group, Rollup]) -> list[Figures]:
    """The versions in the order of their last use, each compared with the one before."""
    by_policy = _merged_by(groups, lambda group: group.policy)
    versions: list[Figures] = []
    before = None
    for policy, rollup in sorted(by_policy.items(), key=lambda i: i[1].last)[-_MAX_POLICY_MARKS:]:
        these = headline(rollup)
        moved = (change(these, before) or {}).get("change")
        versions.append(
            {"policy": policy, "since": round(rollup.first, 3), **these, "change": moved}
        )
        before = these
    return versions


def _bars(records: list[Record]) -> dict[str, Figures]:
    """Percentiles of stages do not add up, so each bar is the mean of real requests near one."""
    ordered = sorted(records, key=lambda r: (r.total_ms or 0) + sum(r.app_ms.values()))
    bars = {}
    for name, (low, high) in _BANDS.items() if ordered else ():
        band = ordered[int(len(ordered) * low) : math.ceil(len(ordered) * high)]
        spent: defaultdict[str, float] = defaultdict(float)
        for record in band:
            for segment, ms in critical_path(record).items():
                spent[segment] += ms / len(band)
        bars[name] = {
            "total_ms": round(sum(spent.values()), 2),
            "segments_ms": {segment: round(spent[segment], 2) for segment in in_order(spent)},
        }
    return bars


def _over_time(points: dict[tuple[int, Group], Rollup]) -> Figures:
    by_start = _merged_by(points, lambda key: key[0])
    firsts = sorted((rollup.first, group.policy) for (_, group), rollup in points.items())
    changes = [
        {"at": round(at, 3), "policy": policy}
        for (_, before), (at, policy) in itertools.pairwise(firsts)
        if policy != before
    ]
    return {
        "series": [{"at": start, **headline(by_start[start])} for start in sorted(by_start)],
        "policy_changes": changes[-_MAX_POLICY_MARKS:],
    }


def _outline(record: Record) -> Figures:
    path = critical_path(record)
    kept = "id at rule model outcome status ttft_ms total_ms input_tokens output_tokens".split()
    segments = {segment: round(path[segment], 2) for segment in in_order(path)}
    return {name: getattr(record, name) for name in kept} | {"segments_ms": segments}


def _team(group: Group) -> str:
    return group.team


def _merged_by(rollups: dict[Any, Rollup], key: Callable[[Any], K]) -> dict[K, Rollup]:
    result: defaultdict[K, Rollup] = defaultdict(Rollup)
    for old_key, rollup in rollups.items():
        result[key(old_key)].merge(rollup)
    return dict(result)


def _split_by_team(
    rollups: dict[K, Rollup], team_of: Callable[[K], str]
) -> defaultdict[str, dict[K, Rollup]]:
    teams: defaultdict[str, dict[K, Rollup]] = defaultdict(dict)
    for key, rollup in rollups.items():
        teams[team_of(key)][key] = rollup
    return teams
