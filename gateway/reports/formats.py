"""The report for a terminal, a spreadsheet or a browser. Names stay text in each."""

import csv
import html
import io
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Report = dict[str, Any]

_RANKS = ("p50", "p95", "p99")
_NOTHING = "No requests in this period."


def _rows(team: Report) -> Iterator[tuple[str, dict[str, float | None]]]:
    yield "ttft", team["ttft_ms"]
    yield "total", team["total_ms"]
    yield from team["stages_ms"].items()
    yield "gateway", team["gateway_ms"]


def _figure(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.2f}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _headline(team: Report) -> str:
    counts = [f"{team[key]:,} {key}" for key in ("errors", "blocked", "abandoned") if team[key]]
    rate = team["decode_tps"]
    if rate["p50"] is not None:
        counts.append(f"decode {rate['p50']:.0f} tok/s (p5 {rate['p5']:.0f})")
    return ", ".join([f"{_printable(team['team'])}: {team['requests']:,} requests", *counts])


def print_table(report: Report, console: Console) -> None:
    if not report["teams"]:
        console.print(_NOTHING)
    for team in report["teams"]:
        console.print(Text(_headline(team), style="bold"))
        table = Table("ms", box=box.SIMPLE_HEAD)
        for rank in _RANKS:
            table.add_column(rank, justify="right")
        for name, figures in _rows(team):
            style = "bold" if name in ("ttft", "total") else None
            table.add_row(name, *(_figure(figures[rank]) for rank in _RANKS), style=style)
        console.print(table)
        for advice in team["advice"]:
            console.print(Text(f"  {advice['text']}"))
        console.print()


def as_csv(report: Report) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["team", "requests", "errors", "measure", *(f"{rank}_ms" for rank in _RANKS)])
    for team in report["teams"]:
        name = _printable(team["team"])
        if name.lstrip().startswith(("=", "+", "-", "@")):  # a spreadsheet would run it
            name = f"'{name}"
        for measure, figures in _rows(team):
            counts = team["requests"], team["errors"]
            writer.writerow([name, *counts, measure, *(figures[rank] for rank in _RANKS)])
    return out.getvalue()


def as_html(report: Report) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>Latency report</title>',
        "<style>body{font:16px system-ui;margin:2rem auto;max-width:44rem}"
        "td,th{padding:.2rem .8rem;text-align:right}th:first-child{text-align:left}</style>",
        "<h1>Latency report</h1>" + ("" if report["teams"] else f"<p>{_NOTHING}</p>"),
    ]
    for team in report["teams"]:
        parts.append(f"<h2>{html.escape(_headline(team))}</h2>")
        parts.append("<table><tr><th>ms" + "".join(f"<th>{rank}" for rank in _RANKS))
        for name, figures in _rows(team):
            parts.append(f"<tr><th>{name}" + "".join(f"<td>{_figure(figures[r])}" for r in _RANKS))
        parts.append("</table>")
        parts += [f"<p>{html.escape(advice['text'])}</p>" for advice in team["advice"]]
    return "\n".join(parts) + "\n</html>\n"
