"""The report's tables and sentences as plain text, which the terminal and the web pages share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from gateway.records.timeline import APP
from gateway.reports.concerns import is_failing_now
from gateway.reports.formatting import (
    UNKNOWN,
    dollars,
    duration,
    moment,
    number,
    percent,
    printable,
    signed_percent,
    stage_name,
)
from gateway.reports.schema import (
    NO_TEAM,
    RANKS,
    Failure,
    Figures,
    GroupFigures,
    Headline,
    LabelFigures,
    LengthFigures,
    PolicyVersion,
    Report,
    TeamReport,
)

T = TypeVar("T")

NOTHING = "No requests in this period."
BAR_NAMES = {"typical": "Typical", "tail": "Slow calls"}
# Stages that share a part of the bar. The rest have one each.
_PARTS = dict.fromkeys(("backlog", "auth", "tokenize", "route", "prefix", "trim"), "gateway")
_PARTS |= {"embed": "retrieval", "connect": "network"}
_PARTS |= {"upload": "network", "download": "network", "backend": "other"}
_SHARE_NAMES = {"as_sent": "Sent again without edits"}  # the others speak for themselves
_LEAST_SHOWN = 0.01


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]
    labels: int = 1  # leading columns that hold names rather than figures


def part_of(segment: str) -> str:
    """The name under which a segment is coloured."""
    return "app" if segment.startswith(APP) else _PARTS.get(segment, segment)


def bar_parts(segments_ms: dict[str, float]) -> dict[str, float]:
    parts: dict[str, float] = {}
    for segment, ms in segments_ms.items():
        name = _PARTS.get(segment, segment)
        parts[name] = parts.get(name, 0) + ms
    whole = sum(parts.values())
    return {name: ms for name, ms in parts.items() if ms > whole * _LEAST_SHOWN}


def counts(team: Figures) -> str:
    endings = {"errors": team.errors, "blocked": team.blocked, "abandoned": team.abandoned}
    found = [f"{count:,} {name}" for name, count in endings.items() if count]
    found += [dollars(team.cost.total)] if team.cost.total is not None else []
    return ", ".join([f"{team.requests:,} request" + "s" * (team.requests != 1), *found])


def conditions(team: Figures) -> str:
    """The median tokens and concurrency, without which a speed means little."""
    medians = (team.input_tokens.p50, team.output_tokens.p50, team.concurrency.p50)
    return "{} in, {} out, {} at once".format(*map(number, medians))


def timings(team: Figures) -> Table:
    measured = [("ttft", team.ttft_ms), ("total", team.total_ms)]
    if team.buffered.requests:
        measured.append(("wait of buffered calls", team.buffered.wait_ms))
    for state, found in (("cold", team.cache.cold), ("warm", team.cache.warm)):
        if found.requests:
            measured.append((f"ttft, {state} cache ({found.requests:,})", found.ttft_ms))
    measured += [*team.stages_ms.items(), ("gateway's own work", team.gateway_ms)]
    rows = [
        [
            stage_name(name) + (" (estimated)" if name in team.estimated else ""),
            *(duration(spread.at(rank)) for rank in RANKS),
            percent(team.stage_shares.get(name, 0)) if name in team.stages_ms else "",
        ]
        for name, spread in measured
    ]
    return Table("Stages", ["", *RANKS, "share"], rows)


def lengths(team: Figures) -> Table:
    both = {"short": team.by_length.short, "long": team.by_length.long} if team.by_length else {}
    rows = [
        [name, f"{own.requests:,}", duration(own.ttft_ms.p50), duration(own.ttft_ms.p95)]
        for name, own in both.items()
        if own.requests
    ]
    return Table("Short and long requests", ["prompt", "requests", "TTFT p50", "TTFT p95"], rows)


def scheduling(team: Figures) -> list[tuple[str, str]]:
    """What `schedule` gained, what it cost, and the work that it wasted."""
    found = []
    if both := team.by_length:
        for name, own in (
            ("Short, under schedule", both.short),
            ("Long, under schedule", both.long),
        ):
            if own.scheduled_ttft_ms.p50 is not None:
                found.append((name, _against_arrival_order(own)))
    if slices := team.slices:
        wasted = f"{number(slices.wasted_tokens)} tokens were read twice"
        if slices.wasted_tokens is None:
            wasted = "the server does not say how much it read twice"
        found.append(("Slices", f"{slices.calls:,} for {slices.requests:,} requests; {wasted}"))
    return found


def _against_arrival_order(own: LengthFigures) -> str:
    said = []
    for rank in RANKS[:2]:
        measured = own.scheduled_ttft_ms.at(rank) or 0
        saved = (own.estimated_unscheduled_ttft_ms.at(rank) or 0) - measured
        moved = f"{duration(abs(saved))} {'sooner' if saved > 0 else 'later'}"
        said.append(f"{moved if saved else 'the same'} at {rank}")
    return f"first token {' and '.join(said)} (estimated, against order of arrival)"


def _requests(figures: Headline) -> str:
    return f"{figures.requests:,}{'*' if figures.small_sample else ''}"


# Each column's heading, and how to fill it in.
_GROUP_COLUMNS: list[tuple[str, Callable[[GroupFigures], str]]] = [
    ("rule", lambda group: group.rule or UNKNOWN),
    ("model", lambda group: group.model or UNKNOWN),
    ("requests", _requests),
    ("TTFT p50", lambda group: duration(group.ttft_ms.p50)),
    ("TTFT p95", lambda group: duration(group.ttft_ms.p95)),
    ("total p95", lambda group: duration(group.total_ms.p95)),
    ("prefill tok/s", lambda group: number(group.prefill_tps.p50)),
    ("decode tok/s", lambda group: number(group.decode_tps.p50)),
    ("in", lambda group: number(group.input_tokens.p50)),
    ("out", lambda group: number(group.output_tokens.p50)),
    ("at once", lambda group: number(group.concurrency.p50)),
    ("cached", lambda group: percent(group.cache.cached_share)),
]
_LABEL_COLUMNS: list[tuple[str, Callable[[LabelFigures], str]]] = [
    ("label", lambda row: row.label),
    ("requests", _requests),
    ("TTFT p50", lambda row: duration(row.ttft_ms.p50)),
    ("TTFT p95", lambda row: duration(row.ttft_ms.p95)),
    ("total p95", lambda row: duration(row.total_ms.p95)),
    ("decode tok/s", lambda row: number(row.decode_tps.p50)),
    ("in", lambda row: number(row.input_tokens.p50)),
    ("out", lambda row: number(row.output_tokens.p50)),
    ("cut off", lambda row: percent(row.shares["cut_off"])),
    ("failed", lambda row: percent(row.shares["failed"])),
]
_POLICY_COLUMNS: list[tuple[str, Callable[[PolicyVersion], str]]] = [
    ("requests", _requests),
    ("TTFT p95", lambda row: duration(row.ttft_ms.p95)),
    ("change", lambda row: signed_percent(row.change.ttft_ms.p95 if row.change else None)),
    ("total p95", lambda row: duration(row.total_ms.p95)),
    ("change", lambda row: signed_percent(row.change.total_ms.p95 if row.change else None)),
]


def cause(failure: Failure) -> str:
    return " ".join(str(part) for part in (failure.status, failure.code) if part) or "not kept"


def failures(team: TeamReport) -> Table:
    rows = [
        [
            cause(failure),
            ", ".join(failure.models) or UNKNOWN,
            failure.latest[0].id if failure.latest else UNKNOWN,
            f"{failure.requests:,}",
        ]
        for failure in team.failures
    ]
    return Table("Failures", ["cause", "model", "latest request", "requests"], rows, labels=3)


def worst_first(report: Report) -> list[TeamReport]:
    """Failing teams, and then the others by how long their slow requests take."""

    def rank(team: TeamReport) -> tuple[bool, float, float]:
        failed = team.errors / team.requests if is_failing_now(team) else 0
        return team.team == NO_TEAM, -failed, -(team.total_ms.p95 or 0)

    return sorted(report.teams, key=rank)


def overview(report: Report) -> Table:
    rows = [
        [
            team.team,
            [*(c.title for c in team.concerns), *(a.title for a in team.advice), UNKNOWN][0],
            f"{team.requests:,}",
            percent(team.shares["failed"]),
            duration(team.ttft_ms.p95),
            duration(team.total_ms.p95),
            dollars(team.cost.total),
        ]
        for team in worst_first(report)
    ]
    head = ["team", "first to look at", "requests", "failed", "TTFT p95", "total p95", "cost"]
    return Table("All teams", head, rows, labels=2)


def groups(team: TeamReport) -> Table:
    return _table("By rule and model", _GROUP_COLUMNS, team.groups)


def labels(team: TeamReport) -> Table:
    return _table("By label", _LABEL_COLUMNS, team.labels)._replace(labels=1)


def spend(team: TeamReport) -> Table:
    """The cost by model and by label. The table has no rows unless something has a price."""
    parts = {"all": team.cost}
    parts |= {f"model {model}": cost for model, cost in team.cost_by_model.items()}
    parts |= {f"label {row.label}": row.cost for row in team.labels}
    rows = [
        [name, dollars(cost.total), dollars(cost.extra_calls), f"{cost.unpriced_requests:,}"]
        for name, cost in (parts.items() if team.cost.total is not None else ())
    ]
    return Table("Cost", ["", "cost", "of it, extra calls", "unpriced requests"], rows)


def lever_costs(team: TeamReport) -> Table:
    def effect(amount: float | None) -> str:
        if amount is None:
            return "not known"
        return f"{'saves' if amount < 0 else 'adds'} {dollars(abs(amount))}"

    rows = [[name.replace("_", " "), effect(usd)] for name, usd in team.cost.levers.items()]
    return Table("What each lever costs", ["lever", "cost (estimated)"], rows)


def policies(team: TeamReport, time_zone: str = "UTC") -> Table:
    versions = team.policies if len(team.policies) > 1 else []
    names: list[tuple[str, Callable[[PolicyVersion], str]]] = [
        ("policy", lambda row: row.policy),
        (f"since ({time_zone})", lambda row: moment(row.since, time_zone=time_zone)),
    ]
    return _table("By policy version", names + _POLICY_COLUMNS, versions)


def period(report: Report) -> str:
    since, until = (moment(at, time_zone=report.time_zone) for at in (report.since, report.until))
    text = f"{since} to {until} {report.time_zone}"
    if skipped := report.unreadable_rows:
        text += f", without {skipped:,} stored row{'s' * (skipped > 1)} that could not be read"
    return text


def digest(report: Report, name: str) -> str:
    """One team's report in a few lines, for a chat message."""
    lines = [f"Latency report for team {name}, {period(report)}"]
    for team in report.teams:
        first, total = team.ttft_ms, team.total_ms
        lines.append(
            f"{counts(team)}. First token: p50 {duration(first.p50)}, p95 {duration(first.p95)}."
            f" Total: p50 {duration(total.p50)}, p95 {duration(total.p95)}."
        )
        if team.previous and (change := team.previous.change):
            lines.append(
                f"p95 TTFT against the period before: {signed_percent(change.ttft_ms.p95)}."
            )
        if team.cost.total is not None:
            rest = team.cost.unpriced_requests
            lines.append(
                f"Cost: {dollars(team.cost.total)}{f', and {rest:,} unpriced' * bool(rest)}."
            )
        lines += [f"{concern.title}." for concern in team.concerns[:3]]
        lines += [f"Advice {a.id}: {a.title}. {a.gain.text}" for a in team.advice[:3]]
        lines += [f"{taken.title}: {taken.text}" for taken in team.applied[:3]]
    return "\n".join(map(printable, lines if report.teams else [*lines, NOTHING]))


def _table(title: str, columns: Sequence[tuple[str, Callable[[T], str]]], rows: list[T]) -> Table:
    cells = [[cell(row) for _, cell in columns] for row in rows]
    return Table(title, [heading for heading, _ in columns], cells, labels=2)


def facts(team: TeamReport) -> list[tuple[str, str]]:
    """Each speed, share and count that applies to this team, with its name."""
    cache, budget, prefetches, before = team.cache, team.budget, team.prefetches, team.previous
    found = []
    if team.decode_tps.p50 is not None:
        rate = team.decode_tps
        found.append(("Decode, one stream", f"{number(rate.p50)} tok/s (p5 {number(rate.p5)})"))
    if team.prefill_tps.p50 is not None:
        found.append(("Prefill", f"{number(team.prefill_tps.p50)} uncached tok/s"))
    if team.throughput_tps is not None:
        found.append(("Throughput, all streams", f"{number(team.throughput_tps)} tok/s"))
    if found:
        found.append(("Median tokens and load", conditions(team)))
    if cache.cached_share is not None:
        found.append(("Input cached", percent(cache.cached_share)))
    if misses := cache.miss_causes:
        listed = ", ".join(f"{cause.replace('_', ' ')} {n:,}" for cause, n in misses.items())
        found.append(("Cache misses", listed))
    for name, share in team.shares.items():
        if share:
            found.append(
                (_SHARE_NAMES.get(name) or name.replace("_", " ").capitalize(), percent(share))
            )
    for model, edits in team.refused_edits.items():
        listed = ", ".join(f"{edit} {n:,}" for edit, n in edits.items())
        found.append(("Edits refused", f"{listed}, by {model}"))
    if budget.requests:
        found.append(("Budget met", f"{percent(budget.met_share)} of {budget.requests:,}"))
    if prefetches.sent:
        found.append(("Prefetches", f"{prefetches.used:,} used, {prefetches.wasted:,} wasted"))
    if (warm := team.keep_warm).sent:
        used = f"{warm.used:,} used ({warm.used_tokens:,} tokens)"
        found.append(("Refreshes", f"{used}, {warm.wasted:,} wasted ({warm.wasted_tokens:,})"))
    if before and (change := before.change):
        ttft, total = signed_percent(change.ttft_ms.p95), signed_percent(change.total_ms.p95)
        small = " (small sample)" if before.small_sample else ""
        found.append(("Against the period before", f"p95 TTFT {ttft}, p95 total {total}{small}"))
    return found


def caveats(team: TeamReport) -> list[str]:
    found = []
    if any(group.small_sample for group in (*team.groups, *team.labels)):
        found.append("* Small sample: with under 100 timed requests, p95 and p99 rest on very few.")
    if team.cost.total is None and team.cost.unpriced_requests:
        found.append("The cost is not known: no model had both a `price` and token counts.")
    if team.unanswered:
        found.append(
            f"{team.unanswered:,} of the requests ended with no token. Their TTFT counts as the"
            " time that they lasted, so the true tail is at least this long."
        )
    return found
