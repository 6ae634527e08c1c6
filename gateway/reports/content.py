"""What the terminal and the web page both say of a team, as plain text."""

from typing import NamedTuple

from gateway.reports.figures import Figures
from gateway.reports.words import UNKNOWN, duration, moment, number, percent
from gateway.timing.path import APP

NOTHING = "No requests in this period."
RANKS = ("p50", "p95", "p99")
BAR_NAMES = {"typical": "Typical", "tail": "Tail (p95)"}
# Stages that share a part of the bar. The rest have one each.
_PARTS = dict.fromkeys(("auth", "tokenize", "route", "prefix", "trim"), "gateway")
_PARTS |= {"embed": "retrieval", "connect": "network"}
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
    found = [f"{team[key]:,} {key}" for key in ("errors", "blocked", "abandoned") if team[key]]
    return ", ".join([f"{team['requests']:,} requests", *found])


def conditions(team: Figures) -> str:
    """A speed means little without these."""
    medians = [
        number(team[name]["p50"]) for name in ("input_tokens", "output_tokens", "concurrency")
    ]
    return "{} in, {} out, {} at once".format(*medians)


def moved(change: Figures | None, name: str, rank: str = "p95") -> str:
    share = change[name][rank] if change else None
    return UNKNOWN if share is None else f"{share:+.0%}"


def timings(team: Figures) -> Table:
    measured = [("ttft", team["ttft_ms"]), ("total", team["total_ms"])]
    if team["buffered"]["requests"]:
        measured.append(("wait of buffered calls", team["buffered"]["wait_ms"]))
    for state in ("cold", "warm"):
        if (found := team["cache"][state])["requests"]:
            measured.append((f"ttft, {state} cache ({found['requests']:,})", found["ttft_ms"]))
    measured += [*team["stages_ms"].items(), ("gateway's own work", team["gateway_ms"])]
    rows = [
        [
            name + (" (estimated)" if name in team["estimated"] else ""),
            *(duration(spread[rank]) for rank in RANKS),
            percent(team["stage_shares"].get(name, 0)) if name in team["stages_ms"] else "",
        ]
        for name, spread in measured
    ]
    return Table("Stages", ["", *RANKS, "share"], rows)


def groups(team: Figures) -> Table:
    head = ["rule", "model", "requests", "TTFT p50", "TTFT p95", "total p95", "prefill tok/s"]
    head += ["decode tok/s", "in", "out", "at once", "cached"]
    rows = [
        [
            group["rule"] or UNKNOWN,
            group["model"] or UNKNOWN,
            _requests(group),
            *(duration(group["ttft_ms"][rank]) for rank in ("p50", "p95")),
            duration(group["total_ms"]["p95"]),
            *(
                number(group[name]["p50"])
                for name in "prefill_tps decode_tps input_tokens output_tokens concurrency".split()
            ),
            percent(group["cache"]["cached_share"]),
        ]
        for group in team["groups"]
    ]
    return Table("By rule and model", head, rows, labels=2)


def policies(team: Figures) -> Table:
    rows = [
        [
            version["policy"],
            moment(version["since"]),
            _requests(version),
            *(
                cell
                for name in ("ttft_ms", "total_ms")
                for cell in (duration(version[name]["p95"]), moved(version["change"], name))
            ),
        ]
        for version in team["policies"]
    ]
    head = ["policy", "since (UTC)", "requests", "TTFT p95", "change", "total p95", "change"]
    return Table("By policy version", head, rows if len(rows) > 1 else [], labels=2)


def facts(team: Figures) -> list[tuple[str, str]]:
    """Those that apply to this team."""
    cache, budget, prefetches, before = (
        team[name] for name in ("cache", "budget", "prefetches", "previous")
    )
    found = []
    if team["decode_tps"]["p50"] is not None:
        rate = team["decode_tps"]
        found.append(
            ("Decode, one stream", f"{number(rate['p50'])} tok/s (p5 {number(rate['p5'])})")
        )
    if team["prefill_tps"]["p50"] is not None:
        found.append(("Prefill", f"{number(team['prefill_tps']['p50'])} uncached tok/s"))
    if team["throughput_tps"] is not None:
        found.append(("Throughput, all streams", f"{number(team['throughput_tps'])} tok/s"))
    if found:
        found.append(("Median tokens and load", conditions(team)))
    if cache["cached_share"] is not None:
        found.append(("Input cached", percent(cache["cached_share"])))
    if misses := cache["miss_causes"]:
        listed = ", ".join(f"{cause.replace('_', ' ')} {n:,}" for cause, n in misses.items())
        found.append(("Cache misses", listed))
    for name, share in team["shares"].items():
        if share:
            found.append((name.replace("_", " ").capitalize(), percent(share)))
    if budget["requests"]:
        found.append(("Budget met", f"{percent(budget['met_share'])} of {budget['requests']:,}"))
    if prefetches["sent"]:
        found.append(("Prefetches", "{used:,} used, {wasted:,} wasted".format(**prefetches)))
    if before:
        ttft, total = (moved(before["change"], name) for name in ("ttft_ms", "total_ms"))
        small = " (small sample)" if before["small_sample"] else ""
        found.append(("Against the period before", f"p95 TTFT {ttft}, p95 total {total}{small}"))
    return found


def caveats(team: Figures) -> list[str]:
    found = []
    if any(group["small_sample"] for group in team["groups"]):
        found.append("* Small sample: with under 100 timed requests, p95 and p99 rest on very few.")
    if team["unanswered"]:
        found.append(
            f"{team['unanswered']:,} of the requests ended with no token. Their TTFT counts as the"
            " time that they lasted, so the true tail is at least this long."
        )
    return found


def _requests(figures: Figures) -> str:
    return f"{figures['requests']:,}{'*' if figures['small_sample'] else ''}"
