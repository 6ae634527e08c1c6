"""The report as CSV: a row for each measure of each team, and of each rule and model in it."""

import csv
import io
from collections.abc import Iterator

from gateway.reports.figures import Figures
from gateway.reports.summary import Report
from gateway.reports.words import printable

_COLUMNS = "team rule model requests errors small_sample measure unit p5 p50 p95 p99 value".split()


def as_csv(report: Report) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for team in report["teams"]:
        for figures in (team, *team["groups"]):
            whose = {"team": _text(team["team"])}
            if figures is not team:
                whose |= {name: _text(figures[name] or "(none)") for name in ("rule", "model")}
            whose |= {name: figures[name] for name in ("requests", "errors", "small_sample")}
            for measure, unit, values in _measures(figures):
                writer.writerow(whose | {"measure": _text(measure), "unit": unit} | values)
    return out.getvalue()


def _measures(figures: Figures) -> Iterator[tuple[str, str, Figures]]:
    cache = figures["cache"]
    for name in ("ttft", "total", "gateway"):
        yield name, "ms", figures[f"{name}_ms"]
    for stage, spread in figures["stages_ms"].items():
        yield stage, "ms", spread
    yield "buffered_wait", "ms", figures["buffered"]["wait_ms"]
    for state in ("cold", "warm"):
        yield f"ttft_{state}", "ms", cache[state]["ttft_ms"]
    for name in ("prefill_tps", "decode_tps"):
        yield name, "tokens/s", figures[name]
    yield "throughput_tps", "tokens/s", {"value": figures["throughput_tps"]}
    for name in ("input_tokens", "output_tokens", "concurrency"):
        yield name, "count", figures[name]
    shares = {"cached": cache["cached_share"], "budget_met": figures["budget"]["met_share"]}
    shares |= {f"time_in_{stage}": share for stage, share in figures["stage_shares"].items()}
    for name, share in (figures["shares"] | shares).items():
        yield name, "share", {"value": share}
    for prefix, counts in (("miss", cache["miss_causes"]), ("prefetches", figures["prefetches"])):
        for name, count in counts.items():
            yield f"{prefix}_{name}", "count", {"value": count}


def _text(name: str) -> str:
    """A spreadsheet runs a cell that starts with one of these signs, and may split cells at `;`."""
    return ";".join(
        f"'{piece}" if piece.lstrip(' "').startswith(("=", "+", "-", "@")) else piece
        for piece in printable(name).split(";")
    )
