"""One team on a page: at a glance, or in full. What is wrong comes first."""

from gateway.reports import content
from gateway.reports.advice import FEWEST_REQUESTS
from gateway.reports.concerns import is_failing_now
from gateway.reports.formatting import (
    UNKNOWN,
    duration,
    moment,
    number,
    percent,
    printable,
    signed_percent,
    stage_name,
)
from gateway.reports.schema import (
    RANKS,
    Advice,
    AppliedAdvice,
    Failure,
    Percentiles,
    Report,
    TeamReport,
)
from gateway.reports.tuning import tuning_table
from gateway.reports.web.charts import over_time, requests_over_time, stacked_bar, team_bars
from gateway.reports.web.markup import (
    Child,
    LinkMaker,
    Markup,
    facts,
    grid,
    link,
    prose,
    state_badge,
    table,
    tag,
)

_CAUSES_AT_A_GLANCE = 3
_UNSETTLED = ("on trial", "blocked", "passed", "stopped")


def glance(team: TeamReport, longest_ms: float, zone: str, *, is_calm: bool) -> Markup:
    """`longest_ms` is the width of the bars, which all teams share."""
    first, verdict = team.advice[0] if team.advice else None, None
    if first:
        title = link(printable(first.title), "team", team.team)
        verdict = tag("p.verdict", tag("strong", title), " ", first.gain.text)
    others = [c for c in team.concerns if c.kind != "failures"][: 0 if first else 1]
    return tag(
        "section.card.glance" + ".failing" * is_failing_now(team),
        _heading(team, link(printable(team.team), "team", team.team)),
        _failures(team, team.failures[:_CAUSES_AT_A_GLANCE], link, zone),
        _tiles(team),
        tag(
            "div",
            team_bars(team, longest_ms),
            (tag("p.verdict.concern", tag("strong", c.title), " ", prose(c.text)) for c in others),
            verdict or (None if team.concerns else _no_advice(team, is_calm=is_calm)),
        ),
    )


def in_full(
    team: TeamReport,
    report: Report,
    linked: LinkMaker,
    trials: Child = None,
    *,
    is_calm: bool = True,
) -> Markup:
    zone = report.time_zone
    charts = [
        requests_over_time(team, report),
        over_time(team, lambda point: point.ttft_ms, "Time to first token", report),
        over_time(team, lambda point: point.total_ms, "Total time", report),
    ]
    concerns = (
        tag("p.verdict.concern", tag("strong", printable(concern.title)), " ", prose(concern.text))
        for concern in team.concerns
        if concern.kind != "failures"
    )
    advice = tag("ol.advice", map(_advice, team.advice)) if team.advice else None
    advice = advice or _no_advice(team, is_calm=is_calm)
    applied = tag("ol.advice", (_applied(taken, zone) for taken in team.applied))
    costs = [table(content.spend(team)), table(content.lever_costs(team))]
    return tag(
        "article",
        tag(
            "section.card" + ".failing" * is_failing_now(team),
            _heading(team, printable(team.team)),
            _failures(team, team.failures, linked, zone),
            _tiles(team),
            team_bars(team),
            concerns,
        ),
        tag("section.card", tag("h3", "What to change"), advice),
        tag("section.card", tag("h3", "What was changed"), applied) if team.applied else None,
        _tuning(team),
        trials,
        _by_length(team),
        tag("section.card.columns", charts) if any(charts) else None,
        tag(
            "section.card.columns",
            table(content.timings(team)),
            tag("div", tag("h3", "Speeds and shares"), facts(content.facts(team))),
        ),
        tag("section.card.columns", costs) if any(costs) else None,
        tag(
            "section.card",
            table(content.groups(team)),
            table(content.labels(team)),
            table(content.policies(team, zone)),
            (tag("p.note", prose(caveat)) for caveat in content.caveats(team)),
        ),
        _slowest(team, linked, zone),
    )


def _tuning(team: TeamReport) -> Markup | None:
    if team.tuning is None:
        return None
    said, tried = tag("p", prose(team.tuning.text)), table(tuning_table(team.tuning))
    return tag("section.card.tuning", tag("h3", "Tuning"), said, tried)


def _by_length(team: TeamReport) -> Markup | None:
    lengths, said = table(content.lengths(team)), content.scheduling(team)
    scheduling = tag("div", tag("h3", "Scheduling"), facts(said)) if said else None
    return tag("section.card.columns", lengths, scheduling) if lengths or scheduling else None


def _heading(team: TeamReport, name: Child) -> Markup:
    badges = ["batch"] * (team.priority == "batch") + ["small sample"] * team.small_sample
    return tag(
        "header",
        tag("h2", name),
        (tag("span.badge", badge) for badge in badges),
        tag("span.note", content.counts(team)),
    )


def _failures(
    team: TeamReport, failures: list[Failure], linked: LinkMaker, zone: str
) -> Markup | None:
    def cause(failure: Failure) -> Markup:
        models = f" Model: {', '.join(failure.models)}." if failure.models else ""
        latest = (linked(tag("code", found.id), "request", found.id) for found in failure.latest)
        last = (
            f" The last was at {moment(failure.last_at, '%d %b %H:%M:%S', zone)}."
            if failure.last_at
            else ""
        )
        return tag(
            "li",
            tag("strong", f"{failure.requests:,} with {printable(content.cause(failure))}. "),
            prose(failure.meaning + models + last),
            tag("span.requests", latest),
        )

    title = next((concern.title for concern in team.concerns if concern.kind == "failures"), None)
    return tag("div.failures", tag("h3", title), tag("ul", map(cause, failures))) if title else None


def _tiles(team: TeamReport) -> Markup:
    change = team.previous.change if team.previous else None

    def wait(label: str, times: Percentiles, share: float | None) -> Markup:
        trend = None
        if share is not None and abs(share) >= 0.05:
            kind = "worse" if share > 0 else "better"
            trend = tag(f"span.{kind}", signed_percent(share), title="on the period before")
        return _tile(label, duration(times.p95), f"p50 {duration(times.p50)}", trend)

    def speed(label: str, value: float | None) -> Markup:
        shown = UNKNOWN if value is None else f"{number(value)} tok/s"
        return _tile(label, shown, content.conditions(team))

    miss = next(iter(team.cache.miss_causes), None)
    cause = f"top miss: {miss.replace('_', ' ')}" if miss else "of prompt tokens"
    return tag(
        "dl.tiles",
        wait("First token, p95", team.ttft_ms, change.ttft_ms.p95 if change else None),
        wait("Total, p95", team.total_ms, change.total_ms.p95 if change else None),
        speed("Throughput", team.throughput_tps)
        if team.priority == "batch"
        else speed("Decode, one stream", team.decode_tps.p50),
        _tile("Input cached", percent(team.cache.cached_share), cause),
    )


def _tile(label: str, value: str, note: str, trend: Child = None) -> Markup:
    return tag("div", tag("dt", label), tag("dd.value", value, trend), tag("dd.note", note))


def _no_advice(team: TeamReport, *, is_calm: bool) -> Markup:
    """`is_calm` says that no backend is in trouble now."""
    if open_change := next((c for c in team.applied if c.state in _UNSETTLED), None):
        said = (
            f"There is no further advice. The change '{open_change.title}' is {open_change.state}."
        )
        return tag("p.verdict.quiet", printable(said))
    if team.sampled < FEWEST_REQUESTS:
        return tag("p.verdict.quiet", f"Advice needs at least {FEWEST_REQUESTS} timed requests.")
    if team.concerns:
        return tag("p.verdict.quiet", "No lever would mend what is listed above.")
    if not is_calm:
        return tag("p.verdict.quiet", "No lever would help. See the backends' state at the top.")
    return tag("p.verdict.fine", "Nothing stands out: no lever would gain much here.")


def _advice(advice: Advice) -> Markup:
    measure = advice.gain.measure
    judged = "the time" if measure == "throughput" else measure
    share = f"{percent(advice.share)} of {judged}"
    words = tag(
        "div",
        tag(
            "h4",
            printable(advice.title),
            state_badge(advice.state),
            tag("span.badge", f"{stage_name(advice.stage)}, {share}"),
        ),
        tag("p", prose(f"{advice.evidence} {advice.remedy}")),
        tag("p.gain", advice.gain.text),
        tag("p.note", prose(advice.check)) if advice.check else None,
    )
    if not advice.command:
        return tag("li", words)
    lines = [
        tag({"+": "ins", "-": "del"}.get(line[:1], "span"), printable(line))
        for line in (advice.diff or "").splitlines()[2:]  # after the file's name
    ]
    diff = tag("pre.diff", lines) if lines else None
    return tag("li", words, tag("div", diff, tag("pre.command", printable(advice.command))))


def _applied(taken: AppliedAdvice, zone: str) -> Markup:
    rows = {
        "before": taken.before_ms,
        "predicted": taken.predicted_ms,
        "measured": taken.measured_ms,
    }
    cells: list[list[Child]] = [
        [name, *(duration(times.at(rank) if times else None) for rank in RANKS[:2])]
        for name, times in rows.items()
    ]
    since = taken.state_since and f"since {moment(taken.state_since, '%d %b %H:%M', zone)}"
    words = tag(
        "div",
        tag(
            "h4", printable(taken.title), state_badge(taken.state), tag("span.note", since or None)
        ),
        tag("p", prose(taken.state_text)),
        tag("p", taken.text),
    )
    is_measured = taken.before_ms.p50 is not None and taken.state not in ("removed", "stopped")
    measured = grid("Predicted and measured", ["", "p50", "p95"], cells, labels=1)
    command = tag("pre.command", printable(taken.command)) if taken.command else None
    return tag("li", words, tag("div", measured if is_measured else None, command))


def _slowest(team: TeamReport, linked: LinkMaker, zone: str) -> Markup | None:
    longest = max((sum(request.segments_ms.values()) for request in team.slowest), default=0)
    if not longest:
        return None
    rows: list[list[Child]] = [
        [
            linked(tag("code", request.id), "request", request.id),
            moment(request.at, "%d %b %H:%M:%S", zone),
            printable(request.model or UNKNOWN),
            request.outcome,
            tag("div.thin", stacked_bar(request.segments_ms, longest)),
            duration(request.ttft_ms),
            duration(request.total_ms),
        ]
        for request in team.slowest
    ]
    head = [
        "request",
        f"arrived ({zone})",
        "model",
        "outcome",
        "where the time went",
        "TTFT",
        "total",
    ]
    return tag("section.card", grid("Slowest requests", head, rows, labels=5))
