"""A trial on a page: both arms' latency, the interval against the margin, and the lost pairs."""

import json
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from gateway.reports import trials as said
from gateway.reports.formatting import duration, moment, percent, printable
from gateway.reports.web.markup import Child, Markup, prose, state_badge, tag
from gateway.store.texts import Side, TrialPair, TrialPairStore
from gateway.trials.summary import TrialSummary
from gateway.wire.apis import DIALECTS
from gateway.wire.conversation import Conversation

_LOST_SHOWN = 20


def lost_pairs(data_dir: Path, trial: TrialSummary) -> list[TrialPair]:
    """The pairs that the levers lost, latest first. It blocks, so servers use a child process."""
    stored = TrialPairStore(data_dir).scan(trial.started_at, trial.team)
    lost = (pair for pair in stored if pair.trial == trial.id and pair.score < 0)
    return list(deque(lost, _LOST_SHOWN))[::-1]


def trial_card(trial: TrialSummary, name: Child, zone: str, details: Child = None) -> Markup:
    state, at = said.state(trial), said.since(trial)
    when = (
        f"since {moment(at, time_zone=zone)}"
        if at
        else f"begun {moment(trial.started_at, time_zone=zone)}"
    )
    note = tag("span.note", f"{printable(trial.team)}, {when} {zone}")
    return tag(
        "section.card.trial",
        tag("header", tag("h2", name), state_badge(state), note),
        tag(
            "p.verdict" + ".concern" * (state in ("blocked", "stopped")),
            tag("strong", prose(trial.reason)),
            " ",
            prose(f"{said.speed(trial)} {said.next_step(trial)}"),
        ),
        tag("pre.command", printable(trial.command)) if trial.command else None,
        _tiles(trial),
        tag("div.columns", _interval_chart(trial), _latency_bars(trial)),
        details,
    )


def lost_card(pairs: Sequence[TrialPair], zone: str) -> Markup:
    if not pairs:
        note = "None is stored here. A rule keeps its lost pairs only if it has "
        return tag(
            "section.card",
            tag("h3", "Lost pairs"),
            tag("p.note", note, tag("code", "capture"), "."),
        )
    listed = tag("ol.lost", (_lost(pair, zone) for pair in pairs))
    return tag("section.card", tag("h3", "Latest lost pairs"), listed)


def _tiles(trial: TrialSummary) -> Markup:
    p95 = {arm: duration(times["p95"]) for arm, times in trial.ttft_ms.items()}
    tiles = (
        (
            "Share with the levers",
            percent(trial.share),
            f"{trial.requests['on']:,} requests so far",
        ),
        (
            "Better less worse, of 100 answers",
            said.points(trial.quality.gain),
            f"surely within {said.interval(trial)}",
        ),
        ("Pairs", f"{trial.pairs:,}", said.outcomes(trial)),
        ("First token, p95", p95["on"], f"control {p95['control']}"),
    )
    return tag(
        "dl.tiles",
        (tag("div", tag("dt", a), tag("dd.value", b), tag("dd.note", c)) for a, b, c in tiles),
    )


def _interval_chart(trial: TrialSummary) -> Markup:
    title, quality = "Better less worse, of 100 answers", trial.quality
    points = [(p.pairs, p.gain, p.low, p.high) for p in trial.history if p.pairs < trial.pairs]
    if quality.gain is None:
        return tag("div", tag("h3", title), tag("p.note", "It is drawn from the first pair on."))
    points = [(0, (points[0][1] if points else quality.gain), -1.0, 1.0), *points]
    points.append((trial.pairs, quality.gain, quality.low, quality.high))
    needed = max(-quality.low, quality.high, trial.max_loss) * 1.5
    reach = next((step for step in (0.2, 0.3, 0.5) if step >= needed), 1.0)

    def y(gain: float) -> float:
        return round(50 - 50 * max(-1, min(1, gain / reach)), 2)

    def line(column: int) -> list[str]:
        return [f"{point[0] / trial.pairs * 100:.2f} {y(point[column])}" for point in points]

    drawing = tag(
        "svg",
        tag("path.band", d=f"M{'L'.join(line(3) + line(2)[::-1])}Z"),
        tag("path.margin", d=f"M0 {y(-trial.max_loss)}H100"),
        tag("path.estimate", d=f"M{'L'.join(line(1))}"),
        viewBox="0 0 100 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title}: {said.interval(trial)} after {trial.pairs} pairs",
    )
    keys = {"estimate": "so far", "band": "surely within", "margin": "loss allowed"}
    legend = tag("ul.legend", (tag("li", tag(f"i.line.{k}"), text) for k, text in keys.items()))
    scale = (f"+{reach * 100:.0f}", "0", f"-{reach * 100:.0f}")
    return tag(
        "figure.chart",
        tag("figcaption", tag("h3", title), legend),
        tag("div.scale", (tag("span", label) for label in scale)),
        tag("div.plot", drawing),
        tag("div.times", tag("span", "0"), tag("span", f"{trial.pairs:,} pairs")),
    )


def _latency_bars(trial: TrialSummary) -> Markup:
    rows = [
        (f"{name} {rank}", arm, times[arm][rank])
        for name, times in (("First token", trial.ttft_ms), ("Total", trial.total_ms))
        for rank in ("p50", "p95")
        for arm in ("on", "control")
    ]
    longest = max(ms or 0 for _, _, ms in rows) or 1
    bars = (
        (
            tag("span.name", name if arm == "on" else ""),
            tag(
                "div.bar",
                tag(f"span.part.{arm}", style=f"width:{ms / longest:.2%}") if ms else None,
            ),
            tag("span.figure", duration(ms), aria_label=f"{name}, {arm}: {duration(ms)}"),
        )
        for name, arm, ms in rows
    )
    keys = (tag("li", tag("i.on"), "levers on"), tag("li", tag("i.control"), "control"))
    caption = tag("figcaption", tag("h3", "Latency"), tag("ul.legend", keys))
    return tag("figure.arms", caption, tag("div.bars", bars))


def _lost(pair: TrialPair, zone: str) -> Markup:
    def side(name: str, answer: Side) -> Markup:
        note = f"{name}: {printable(answer.model)}, {duration(answer.total_ms)}"
        return tag("div", tag("p.note", note), tag("pre", _sendable(answer.answer)))

    whole = json.dumps(pair.request, indent=2, ensure_ascii=False)
    return tag(
        "li",
        tag("p.note", tag("code", pair.id), f" {moment(pair.at, time_zone=zone)} {zone}"),
        tag("p.asked", _sendable(_question(pair))),
        tag("details", tag("summary", "The whole request"), tag("pre", _sendable(whole))),
        tag("div.columns", side("Levers on", pair.on), side("Control", pair.control)),
    )


def _question(pair: TrialPair) -> str:
    request = next(kind for kind in DIALECTS.values() if kind.api == pair.api)(pair.request)
    if isinstance(request, Conversation):
        return request.question()
    return str(pair.request.get("prompt", ""))


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()  # half an emoji cannot be sent
