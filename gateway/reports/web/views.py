"""The pages: every team at a glance, one team in full, one trial, a search and one request."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from gateway.records import measures
from gateway.records.record import FAULTS, Record
from gateway.reports import content
from gateway.reports import trials as about_trials
from gateway.reports.formatting import duration, moment, number, printable
from gateway.reports.packing import PackedText
from gateway.reports.present import Now
from gateway.reports.reading import Period
from gateway.reports.requests import Found, requests_table
from gateway.reports.schema import Report
from gateway.reports.summary import ReportSources, whole_report
from gateway.reports.web.charts import waterfall
from gateway.reports.web.markup import (
    Child,
    Markup,
    asset,
    facts,
    grid,
    joined,
    link,
    no_link,
    table,
    tag,
)
from gateway.reports.web.present import present_card
from gateway.reports.web.team import glance, in_full
from gateway.reports.web.trials import lost_card, lost_pairs, trial_card
from gateway.trials.summary import TrialSummary

_SEARCH_FIELDS = {
    "key": ("Key", "its name"),
    "user": ("User", "the client's id"),
    "label": ("Label", None),
    "status": ("Status", "429, 5xx or error"),
    "slower_than": ("Slower than", "5s"),
}
_FILE_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def as_html(report: Report) -> Iterator[str]:
    """One file with no script, which loads nothing from anywhere."""
    head = tag("head", _FILE_HEAD, tag("title", "Latency report"), tag("style", asset("style.css")))
    yield f'<!doctype html>\n<html lang="en">{head}<body><main>'
    yield joined(tag("h1", "Latency report"), _period(report))
    if not report.teams:
        yield joined(content.NOTHING)
    if len(report.teams) > 1:
        yield tag("section.card", table(content.overview(report)))
    yield from (in_full(team, report, no_link) for team in content.worst_first(report))
    yield from (_trial(trial, report.time_zone) for trial in report.trials)
    yield "</main></body></html>\n"


def dashboard_view(
    sources: ReportSources, period: Period, team: str | None, *, unknown_team: str | None, now: Now
) -> PackedText:
    """The view as a JSON string, so that the server need not encode so large a text itself."""
    sections = _dashboard(whole_report(sources, period, team), unknown_team, now)
    escaped = (json.dumps(html, ensure_ascii=False)[1:-1] for html in sections)
    return PackedText.of(itertools.chain('"', escaped, '"'))


def _dashboard(report: Report, unknown_team: str | None, now: Now) -> Iterator[Markup]:
    teams, zone = content.worst_first(report), report.time_zone
    yield present_card(now, report.trials, zone)
    trials = (
        trial_card(trial, link(printable(about_trials.title(trial)), "trial", trial.id), zone)
        for trial in report.trials
    )
    if not teams and unknown_team:
        everyone = tag("p", link("Show all teams", "team", ""))
        yield tag("section.card.empty", tag("h2", printable(unknown_team)), everyone)
    elif not teams:
        yield from trials
        yield _empty()
    elif len(teams) == 1:
        yield joined(in_full(teams[0], report, link, trials, is_calm=now.is_calm), _period(report))
    else:
        longest_ms = max((bar.total_ms for team in teams for bar in team.bars.values()), default=0)
        yield from (glance(team, longest_ms, zone, is_calm=now.is_calm) for team in teams)
        yield from trials
        yield _period(report)


def trial_view(data_dir: Path, trial: TrialSummary, zone: str) -> str:
    back = tag("p.note", link("Back", "trial", ""))
    return joined(back, _trial(trial, zone), lost_card(lost_pairs(data_dir, trial), zone))


def search_view(found: Found, asked: Mapping[str, str], zone: str) -> str:
    fields = (
        tag(
            "label",
            title,
            Markup(
                tag("input", name=name, value=asked.get(name), placeholder=hint).removesuffix(
                    "</input>"
                )
            ),
        )
        for name, (title, hint) in _SEARCH_FIELDS.items()
    )
    said = requests_table(found.records, zone)
    rows: list[list[Child]] = [
        [link(tag("code", name), "request", name), *map(printable, rest)]
        for name, *rest in said.rows
    ]
    earlier = (
        link("Earlier requests", "before", repr(found.next_until)) if found.next_until else None
    )
    return tag(
        "section.card",
        tag("header", tag("h2", "Find a request"), link("Back", "find", "")),
        tag("form.search", fields, tag("button", "Find")),
        grid("The newest first", said.head, rows, said.labels) if rows else None,
        None if rows else tag("p.note", "No request in this period matches."),
        tag("p", earlier),
    )


def request_view(record: Record, zone: str) -> str:
    levers = ", ".join(f"{name}={value}" for name, value in record.levers.items())
    tokens = (record.input_tokens, record.cached_tokens, record.output_tokens)
    unscheduled_ms = measures.unscheduled_ttft_ms(record)
    details = {
        "Arrived": f"{moment(record.at, time_zone=zone)} {zone}",
        "Team": record.team,
        "Key": record.key,
        "User (a hash)": record.user,
        "Rule": record.rule,
        "Label": record.label,
        "Model": record.model,
        "Policy": record.policy,
        "Outcome": " ".join(str(v) for v in (record.outcome, record.status, record.error) if v),
        "Cause": record.fault in FAULTS
        and f"Backend '{record.backend}' {FAULTS[record.fault or '']}.",
        "First token": duration(record.ttft_ms),
        "Total": duration(record.total_ms),
        "First token without schedule": unscheduled_ms is not None
        and f"{duration(unscheduled_ms)} (estimated)",
        "Of the wait, for the gateway's own calls": record.side_call_wait_ms
        and duration(record.side_call_wait_ms),
        "Prompt": measures.length_of(record),
        "Slices, within prefill": record.slices,
        "Tokens read twice": record.wasted_tokens and number(record.wasted_tokens),
        "Network, within prefill": record.network_ms and duration(record.network_ms),
        "Tokens": "{} in, {} cached, {} out".format(*map(number, tokens)),
        "Decode": record.decode_tps and f"{number(record.decode_tps)} tok/s",
        "In flight": record.concurrency,
        "Cache miss": record.miss_cause,
        "Levers": levers,
    }
    reasons = [(name.capitalize(), why) for name, why in record.reasons.items()]
    return tag(
        "section.card",
        tag("header", tag("h2", "Request ", tag("code", record.id)), link("Back", "request", "")),
        waterfall(record),
        tag("p.note", "The dashed line is the first token.") if record.ttft_ms else None,
        tag(
            "div.columns",
            tag("div", tag("h3", "Details"), facts([(k, str(v)) for k, v in details.items() if v])),
            tag("div", tag("h3", "Decisions"), facts(reasons)) if reasons else None,
        ),
    )


def _trial(trial: TrialSummary, zone: str) -> Markup:
    details = tag("div", tag("h3", "Details"), facts(about_trials.facts(trial)))
    columns = tag("div.columns", table(about_trials.arms(trial)), details)
    return trial_card(trial, printable(about_trials.title(trial)), zone, columns)


def _period(report: Report) -> Markup:
    return tag("p.note", content.period(report))


def _empty() -> Markup:
    return tag(
        "section.card.empty",
        tag("h2", content.NOTHING),
        tag("p", "Choose a longer period, or point a client at the gateway:"),
        tag("pre", 'OpenAI(base_url="', tag("span", data_origin=""), '/v1", api_key=TEAM_KEY)'),
        tag("p", "To look around with simulated traffic, run ", tag("code", "gateway demo"), "."),
    )
