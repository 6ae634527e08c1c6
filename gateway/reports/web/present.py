"""The top of the dashboard: what is happening now, and what needs a person."""

from collections.abc import Iterator

from gateway.reports import trials as about_trials
from gateway.reports.formatting import dollars, moment, percent, printable
from gateway.reports.present import Now, ReplicaNow, Spent
from gateway.reports.web.markup import Child, Markup, link, prose, state_badge, tag
from gateway.trials.summary import TrialSummary

_GRAVEST_FIRST = ("failing", "silent", "unsteady", "healthy", "unused")
_WARNING_SHARE = 0.8
_MOST_ROWS = 12  # of each kind


def present_card(now: Now, trials: list[TrialSummary], zone: str) -> Markup:
    def since(at: float) -> str:
        return f"since {moment(at, '%H:%M:%S' if now.at - at < 86400 else '%d %b %H:%M', zone)}"

    def replica(shown: ReplicaNow) -> Markup:
        name = f"Backend {shown.backend}" + (f", {shown.replica}" if shown.replica else "")
        return _row(shown.state, name, since(shown.since) if shown.since else "", prose(shown.text))

    def waiting_trial(trial: TrialSummary) -> Markup:
        name = link(printable(f"{trial.team}: {about_trials.title(trial)}"), "trial", trial.id)
        state, at = about_trials.state(trial), about_trials.since(trial)
        said = f"{trial.blocked_by.cause} " if trial.blocked_by else ""
        said += about_trials.next_step(trial)
        return _row(state, name, since(at) if at else "", prose(said))

    replicas = sorted(now.replicas, key=lambda shown: _GRAVEST_FIRST.index(shown.state))
    fallbacks = [
        _row("fallback", f"{f.team}: {f.answering} answers in place of {f.asked}", since(f.since))
        for f in now.fallbacks
    ]
    spent = sorted(now.spent, key=lambda each: -each.dollars / (each.limit or 1e-9))
    load = f"{sum(r.in_flight for r in replicas):,} calls in flight, {now.waiting:,} waiting, "
    return tag(
        "section.card.now" + ".failing" * (not now.is_calm),
        tag(
            "header",
            tag("h2", "Now"),
            tag("span.note", load * now.shows_load, f"{moment(now.at, '%H:%M:%S', zone)} {zone}"),
            link("Find a request", "find", "1"),
        ),
        tag(
            "ul",
            _first(list(map(replica, replicas))),
            _first(fallbacks),
            _first([waiting_trial(t) for t in trials if about_trials.state(t) != "on trial"]),
            _first([_spending(each, zone) for each in spent]),
        ),
    )


def _spending(spent: Spent, zone: str) -> Markup:
    share = spent.dollars / spent.limit if spent.limit else 1
    state = "spent" if share >= 1 else "nearly spent" if share >= _WARNING_SHARE else "spending"
    said = (
        f"{dollars(spent.dollars)} of {dollars(spent.limit)} this {spent.per} ({percent(share)})."
    )
    said += " Its requests are refused until" if share >= 1 else " The count starts again on"
    return _row(
        state, f"Team {spent.team}", "", f"{said} {moment(spent.resets_at, '%d %b %H:%M', zone)}."
    )


def _row(state: str, name: Child, since: str, text: Child = None) -> Markup:
    shown = printable(name) if type(name) is str else name
    words = tag(
        "p", tag("strong", shown), " ", tag("span.note", since), " ", tag("span.said", text)
    )
    return tag("li", state_badge(state), words)


def _first(rows: list[Markup]) -> Iterator[Markup]:
    yield from rows[:_MOST_ROWS]
    if rows[_MOST_ROWS:]:
        yield tag("li", tag("span"), tag("p.note", f"There are {len(rows) - _MOST_ROWS:,} more."))
