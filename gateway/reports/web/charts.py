"""Bars, lines and waterfalls, drawn with HTML and SVG alone so that they survive being mailed."""

import math
from collections.abc import Callable

from gateway.records.record import Record
from gateway.records.timeline import APP, critical_path
from gateway.reports.content import BAR_NAMES, bar_parts, part_of
from gateway.reports.formatting import duration, moment, number, stage_name
from gateway.reports.schema import RANKS, Percentiles, Report, SeriesPoint, TeamReport
from gateway.reports.web.markup import Child, Markup, tag

Measure = Callable[[SeriesPoint], Percentiles]


def stacked_bar(segments_ms: dict[str, float], longest_ms: float) -> Markup:
    parts = bar_parts(segments_ms)
    said = {name: f"{stage_name(name)} {duration(ms)}" for name, ms in parts.items()}
    pieces = [
        tag(
            f"span.part.{part_of(name)}",
            tag("span", stage_name(name), tag("span.ms", f" {duration(ms)}")),
            style=f"width:{ms / longest_ms:.2%}",
            title=said[name],
        )
        for name, ms in parts.items()
    ]
    return tag("div.bar", pieces, role="img", aria_label=", ".join(said.values()))


def team_bars(team: TeamReport, longest_ms: float = 0) -> Markup | None:
    bars = team.bars
    if not (own := max((bar.total_ms for bar in bars.values()), default=0)):
        return None
    longest = max(own, longest_ms)
    rows = [
        (
            tag("span.name", BAR_NAMES[name]),
            stacked_bar(bar.segments_ms, longest),
            tag("span.figure", duration(bar.total_ms)),
        )
        for name, bar in bars.items()
    ]
    parts = {part: None for bar in bars.values() for part in bar_parts(bar.segments_ms)}
    legend = [
        tag(
            "li",
            tag(f"i.{part_of(part)}"),
            stage_name(part),
            " (estimated)" * (part in team.estimated),
        )
        for part in parts
    ]
    about = tag("li", "Each bar is a whole request, to its last token.")
    return tag("div", tag("div.bars", rows), tag("ul.legend", legend, about))


class _TimeAxis:
    """All of a team's charts share it, so that what happened at one time lines up."""

    def __init__(self, team: TeamReport, report: Report) -> None:
        self._team, self._step_s, self._zone = team, report.step_s, report.time_zone
        self._start, self._end = team.series[0].at, team.series[-1].at + report.step_s
        self.width = self.x(self._start + report.step_s)
        is_one_day = self._end - self._start <= 86400
        self._pattern = (
            "%H:%M:%S" if self._step_s < 60 else "%H:%M" if is_one_day else "%d %b %H:%M"
        )

    def x(self, at: float) -> float:
        return round(float(min(1, max(0, (at - self._start) / (self._end - self._start)))) * 100, 2)

    def chart(
        self, title: str, shapes: Child, keys: Child, scale: list[str], said: dict[int, str]
    ) -> Markup:
        """`said` describes each step that has a shape, by its start."""
        hints = [
            tag(
                "rect",
                tag("title", f"{self._time(at)}: {text}"),
                x=self.x(at),
                width=self.width,
                height=100,
            )
            for at, text in said.items()
        ]
        places = [self.x(change.at) for change in self._team.policy_changes]

        def has_room(at: float) -> bool:
            """For a label. `gateway tune` makes many changes in a row."""
            return sum(abs(place - self.x(at)) < 20 for place in places) == 1

        marks = [
            tag(
                "span.mark" + ".late" * (self.x(change.at) > 70),
                tag("span", f"policy {change.policy[:6]}") if has_room(change.at) else None,
                style=f"left:{self.x(change.at)}%",
                title=f"Policy {change.policy} from {moment(change.at, time_zone=self._zone)}",
            )
            for change in self._team.policy_changes
        ]
        drawing = tag(
            "svg",
            shapes,
            hints,
            viewBox="0 0 100 100",
            preserveAspectRatio="none",
            role="img",
            aria_label=f"{title} over time. Latest: {said[max(said)]}",
        )
        middle, end = (self._start + self._end) / 2, f"{self._time(self._end)} {self._zone}"
        return tag(
            "figure.chart",
            tag("figcaption", tag("h3", title), tag("ul.legend", keys)),
            tag("div.scale", (tag("span", label) for label in (*scale, "0"))),
            tag("div.plot", drawing, marks),
            tag(
                "div.times",
                (tag("span", t) for t in (self._time(self._start), self._time(middle), end)),
            ),
        )

    def _time(self, at: float) -> str:
        return moment(at, self._pattern, self._zone)


def over_time(team: TeamReport, measure: Measure, title: str, report: Report) -> Markup | None:
    points = [point for point in team.series if measure(point).p50 is not None]
    if not points:
        return None
    axis, step_s, lines = _TimeAxis(team, report), report.step_s, []
    top = _round_up(max(measure(point).p99 or 0 for point in points))
    for rank in reversed(RANKS):
        steps, previous = [], -math.inf
        for point in points:
            height = (measure(point).at(rank) or 0) / top * 100
            place = f"{axis.x(point.at + step_s / 2)} {100 - height:.2f}"
            # The line breaks where there was no traffic, and a lone point still shows as a dot.
            steps.append(f"L{place}" if point.at - previous <= step_s else f"M{place}h0.01")
            previous = point.at
        lines.append(tag(f"path.{rank}", d="".join(steps)))
    keys = [tag("li", tag(f"i.line.{rank}"), rank) for rank in RANKS]
    said = {point.at: _described(point, measure) for point in points}
    return axis.chart(title, lines, keys, [duration(top), duration(top / 2)], said)


def requests_over_time(team: TeamReport, report: Report) -> Markup | None:
    if not team.series:
        return None
    axis, top = _TimeAxis(team, report), _round_up(max(2, *(p.requests for p in team.series)))

    def columns(name: str, count: Callable[[SeriesPoint], int]) -> Markup:
        heights = ((axis.x(p.at), count(p) / top * 100) for p in team.series if count(p))
        outline = (f"M{x} 100v-{max(h, 1.5):.2f}h{axis.width * 0.85:.2f}V100z" for x, h in heights)
        return tag(f"path.column.{name}", d="".join(outline))

    shapes = [columns("all", lambda p: p.requests), columns("failed", lambda p: p.errors)]
    keys = [tag("li", tag("i.all"), "all"), tag("li", tag("i.failed"), "failed")]
    said = {p.at: f"{p.requests:,} requests, of which {p.errors:,} failed" for p in team.series}
    return axis.chart("Requests", shapes, keys, [number(top), number(top / 2)], said)


def waterfall(record: Record) -> Markup:
    """The application's spans carry no start, so they are laid end to end before the arrival."""
    spans, arrival = [], 0.0
    for name, ms in record.app_ms.items():
        spans.append((APP + name, arrival, ms))
        arrival += ms
    stages = [(n, arrival + record.starts_ms.get(n, 0), ms) for n, ms in record.stages_ms.items()]
    spans += sorted(stages, key=lambda span: span[1])
    whole = max(1e-3, arrival + (record.total_ms or 0), *(start + ms for _, start, ms in spans))
    waited_for = critical_path(record)
    first_token = None
    if record.ttft_ms is not None:
        first_token = tag("span.first", style=f"left:{(arrival + record.ttft_ms) / whole:.2%}")
    rows = []
    for name, start, ms in spans:
        place = f"margin-left:{start / whole:.2%};width:{ms / whole:.2%}"
        note = " (estimated)" * (name in record.estimated) + " (parallel)" * (
            name not in waited_for
        )
        rows += [
            tag("span.name", stage_name(name), note),
            tag("div.bar", tag(f"span.part.{part_of(name)}", style=place), first_token),
            tag("span.figure", duration(ms)),
        ]
    return tag("div.bars.waterfall", rows)


def _described(point: SeriesPoint, measure: Measure) -> str:
    ranks = ", ".join(f"{rank} {duration(measure(point).at(rank))}" for rank in RANKS)
    return f"{ranks} ({point.requests:,} requests)"


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(unit * step for step in (1, 1.5, 2, 3, 4, 6, 8, 10) if unit * step >= value)
