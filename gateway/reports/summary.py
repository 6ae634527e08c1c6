"""Building the report, from which every format is drawn.

It blocks and computes, so a server runs it in a child process. Teams are worked through one at a
time, and what was read for each is dropped once its figures are made.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict

from gateway.records import measures
from gateway.records.record import FAULTS, Record
from gateway.records.rollup import OTHERS, Group, Rollup, merged, merged_by
from gateway.records.search import Query
from gateway.records.timeline import critical_path, in_order
from gateway.reports import trials as about_trials
from gateway.reports.advice import advise, applied_advice
from gateway.reports.concerns import concerns, meaning_of
from gateway.reports.figures import by_label, change, cost_of, figures, headline, series_point
from gateway.reports.reading import FULL, HEADLINE, HistoryReader, Period
from gateway.reports.requests import newest
from gateway.reports.sample import RecordSample, has_first_token, quiet_prefill
from gateway.reports.schema import (
    NO_TEAM,
    REPORT_VERSION,
    AppliedAdvice,
    Bar,
    Comparison,
    Failure,
    GroupFigures,
    Headline,
    PolicyChange,
    PolicyVersion,
    Report,
    SeriesPoint,
    SlowRequest,
    TeamReport,
)
from gateway.reports.states import Commands, set_state
from gateway.reports.tuning import stored_tuning, tuning_report
from gateway.reports.versions import VersionHistory
from gateway.store.base import History, Snapshot

if TYPE_CHECKING:
    from gateway.trials.summary import TrialSummary

# Advice and the bars come from a sample of records, which the teams share within these bounds.
_SAMPLED_IN_ALL = 4000
_SMALLEST_SAMPLE = 150
_LARGEST_SAMPLE = 1000
_FEWEST_UNDER_CURRENT_POLICY = 20
_MAX_GROUPS = 20
_URGENCY = {"stopped": 0, "blocked": 1, "passed": 2, "on trial": 3}
_LATEST, _FAILURES_OF_AN_OUTAGE = 20, 3  # requests
_MOST_FOLLOWED = 50  # teams with errors, whose latest requests are looked up
_BANDS = {"typical": (0.45, 0.55), "tail": (0.93, 0.98)}  # of the requests, by total time


class ReportSources(NamedTuple):
    history: History
    policy_file: Path | None
    trials: Iterable["TrialSummary"]


def whole_report(sources: ReportSources, period: Period, team: str | None) -> Report:
    """The report with what records alone cannot give: trials, and advice as policy changes."""
    report, path = build_report(sources.history, period, team), sources.policy_file
    commands = Commands(path, sources.history)
    report.trials = sorted(sources.trials, key=lambda trial: _URGENCY[about_trials.state(trial)])
    for trial in report.trials:
        trial.command = commands.for_trial(trial)
    advised = [advice for shown in report.teams for advice in shown.advice if advice.can_be_applied]
    # With the period, the command finds the very records that gave the advice.
    span = ("--since", str(math.floor(report.since)), "--until", str(math.ceil(report.until)))
    for advice in advised:
        advice.command = commands.line("apply", advice.id, *span[: 4 if report.since > 1e8 else 0])
    with sources.history.snapshot() as snapshot:
        for shown in report.teams:
            if found := stored_tuning(snapshot, shown.team):
                shown.tuning = tuning_report(found, report.trials)
    applied = [(shown.team, change) for shown in report.teams for change in shown.applied]
    file = None
    if path and (advised or applied):
        from gateway.reports import changes  # the policy's compiler is slow to import

        if file := changes.open_policy(path):
            with sources.history.snapshot() as snapshot:
                changes.add_diffs(report, snapshot, file)
    for name, made in applied:
        trials = (t for t in report.trials if (t.team, t.rule) == (name, made.rule))
        own = next((t for t in trials if made.is_trial and _is_about(t, made)), None)
        set_state(made, changes.in_policy(file, made) if file else None, own, commands)
    return report


def _is_about(trial: "TrialSummary", change: AppliedAdvice) -> bool:
    """A rule has one trial at a time, which a later change may have begun."""
    return not change.tried or not set(change.tried).isdisjoint(trial.levers)


def build_report(history: History, asked: Period | float, team: str | None) -> Report:
    """The report from the records alone. A number for `asked` means the last so many seconds."""
    asked = asked if isinstance(asked, Period) else Period.last(asked)
    with history.snapshot() as snapshot:
        reader = HistoryReader(snapshot, "" if team == NO_TEAM else team, asked.earlier, asked.now)
        period = reader.period(asked.since, asked.until, FULL)
        until = min(period.until, asked.now)
        previous = _headlines_by_team(reader.period(asked.earlier, period.since, HEADLINE).groups)

        began = min((rollup.first for rollup in period.groups.values()), default=until)
        began = max(period.since, began)
        step_s = reader.span_of_steps(began, period.until)
        versions = VersionHistory(reader, period.since, period.groups)
        series: defaultdict[str, list[SeriesPoint]] = defaultdict(list)
        for step in reader.steps(step_s, began, period.until):
            versions.add(step)
            for name, rollup in merged_by(step.groups, _team_of).items():
                series[name].append(series_point(step.start, rollup))

        groups_of = _take_by_team(period.groups)
        size = _SAMPLED_IN_ALL // max(1, len(groups_of))
        size = min(max(size, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
        teams = []
        for name in sorted(groups_of, key=lambda name: (not name, name)):
            groups = groups_of.pop(name)
            sample = snapshot.sample(period.since, period.until, name, size)
            policies, points = versions.of_team(name, groups), series[name][::-1]
            made = _team_report(
                name, groups, previous.get(name), points, policies, sample, snapshot
            )
            made.applied = applied_advice(snapshot, name, period.since, period.until)
            teams.append(made)
        for made in sorted(teams, key=lambda made: -made.errors)[:_MOST_FOLLOWED]:
            if made.errors:
                _follow_failures(made, Query(period.since, period.until), snapshot)
    since, until = round(period.since, 3), round(until, 3)
    report = Report(REPORT_VERSION, since, until, step_s, teams, time_zone=asked.time_zone)
    report.unreadable_rows = period.unreadable_rows
    return report


def _follow_failures(team: TeamReport, period: Query, snapshot: Snapshot) -> None:
    """Find out whether its calls were still failing at the end of the period."""
    query = period._replace(team="" if team.team == NO_TEAM else team.team)
    failed = [record.outcome == "error" for record in newest(snapshot, query, _LATEST).records]
    team.has_recovered = len(failed) == _LATEST and not any(failed)
    team.is_in_outage = failed[:_FAILURES_OF_AN_OUTAGE] == [True] * _FAILURES_OF_AN_OUTAGE
    for concern in (concern for concern in team.concerns if concern.kind == "failures"):
        if team.is_in_outage and team.errors < team.requests:
            in_a_row = [*failed, False].index(False)
            concern.title = (
                f"The latest {in_a_row} calls failed, and {team.errors:,} in this period"
            )
        elif team.has_recovered:
            concern.title += f" in this period, but none of the latest {_LATEST}"


def _team_report(
    name: str,
    groups: dict[Group, Rollup],
    before: Headline | None,
    series: list[SeriesPoint],
    policies: list[PolicyVersion],
    sample: list[Record],
    snapshot: Snapshot,
) -> TeamReport:
    by_rule = merged_by(groups, lambda group: (group.rule, group.model))
    by_model = merged_by(by_rule, lambda key: key[1])
    whole = merged(list(by_rule.values()))
    totals = figures(whole)
    generating = list(filter(has_first_token, sample))
    # Advice about a policy that has since been replaced would ask for what is already done.
    current = [record for record in generating if record.policy == policies[-1].policy]
    advised = RecordSample(
        current if len(current) >= _FEWEST_UNDER_CURRENT_POLICY else generating,
        team=name,
        is_batch=totals.priority == "batch",
        quiet_prefills={model: quiet_prefill(rollup) for model, rollup in by_model.items()},
    )
    timed = generating or list(filter(measures.is_timed, sample))
    slowest = filter(None, (snapshot.record(request_id) for _, request_id in whole.slowest))
    moved = change(totals, before)
    bars, failures = _bars(timed), _failures(whole, by_model, snapshot)
    return TeamReport(
        team=name or NO_TEAM,
        **asdict(totals),
        bars=bars,
        concerns=concerns(totals, failures, bars),
        failures=failures,
        advice=advise(advised) if name else [],
        sampled=len(advised.records),
        groups=_groups(by_rule),
        labels=by_label(whole),
        cost_by_model={model: cost_of(part) for model, part in by_model.items() if model},
        policies=policies,
        slowest=[_slow_request(record) for record in slowest],
        previous=Comparison(**asdict(before), change=moved) if before and moved else None,
        series=series,
        policy_changes=[PolicyChange(later.since, later.policy) for later in policies[1:]],
    )


def _groups(by_rule: dict[tuple[str, str], Rollup]) -> list[GroupFigures]:
    busiest = sorted(by_rule, key=lambda key: -by_rule[key].count("requests"))
    shown = {key: by_rule[key] for key in busiest[:_MAX_GROUPS]}
    rest = {key: by_rule[key] for key in busiest[_MAX_GROUPS:]}
    shown |= merged_by(rest, lambda _: (OTHERS, OTHERS))
    return [
        GroupFigures(rule or None, model or None, **asdict(figures(rollup)))
        for (rule, model), rollup in shown.items()
    ]


def _failures(whole: Rollup, by_model: dict[str, Rollup], snapshot: Snapshot) -> list[Failure]:
    """Each cause of failure, the commonest first. Together they are all of the team's errors."""
    found = []
    for cause, failed in whole.failures.items():
        digits, _, code = cause.partition(" ")
        records = [*filter(None, (snapshot.record(request_id) for _, request_id in failed.latest))]
        faults = (f"Backend '{r.backend}' {FAULTS[r.fault]}." for r in records if r.fault in FAULTS)
        found.append(
            Failure(
                status=int(digits),
                code=code or None,
                meaning=" ".join(dict.fromkeys(faults)) or meaning_of(int(digits), code),
                requests=failed.requests,
                models=sorted(m for m, part in by_model.items() if m and cause in part.failures),
                last_at=round(failed.latest[0][0], 3),
                latest=[_slow_request(record) for record in records],
            )
        )
    if rest := whole.count("outcome.error") - sum(failure.requests for failure in found):
        found.append(Failure(None, None, meaning_of(None, None), rest, [], None, []))
    return found


def _bars(records: list[Record]) -> dict[str, Bar]:
    """Percentiles of stages do not add up, so each bar is the mean of real requests near one."""
    ordered = sorted(records, key=lambda r: (r.total_ms or 0) + sum(r.app_ms.values()))
    bars = {}
    for name, (low, high) in _BANDS.items() if ordered else ():
        band = ordered[int(len(ordered) * low) : math.ceil(len(ordered) * high)]
        spent: defaultdict[str, float] = defaultdict(float)
        for record in band:
            for segment, ms in critical_path(record).items():
                spent[segment] += ms / len(band)
        bars[name] = Bar(round(sum(spent.values()), 2), _segments(spent))
    return bars


def _slow_request(record: Record) -> SlowRequest:
    return SlowRequest(
        id=record.id,
        at=record.at,
        rule=record.rule,
        label=record.label,
        model=record.model,
        outcome=record.outcome,
        status=record.status,
        ttft_ms=record.ttft_ms,
        total_ms=record.total_ms,
        input_tokens=record.input_tokens,
        output_tokens=record.output_tokens,
        segments_ms=_segments(critical_path(record)),
    )


def _segments(spent_ms: dict[str, float]) -> dict[str, float]:
    return {segment: round(spent_ms[segment], 2) for segment in in_order(spent_ms)}


def _team_of(group: Group) -> str:
    return group.team


def _headlines_by_team(groups: dict[Group, Rollup]) -> dict[str, Headline]:
    return {team: headline(rollup) for team, rollup in merged_by(groups, _team_of).items()}


def _take_by_team(groups: dict[Group, Rollup]) -> dict[str, dict[Group, Rollup]]:
    """Move the rollups out of `groups`, so that each team's can be freed once it is done."""
    teams: defaultdict[str, dict[Group, Rollup]] = defaultdict(dict)
    for group, rollup in groups.items():
        teams[group.team][group] = rollup
    groups.clear()
    return teams
