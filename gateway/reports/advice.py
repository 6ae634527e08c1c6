"""Advice: what a team should change first and what it would gain, and later, what it did gain.

`causes/` finds each possible cause of slowness. This module weighs and ranks them.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from gateway.records import measures
from gateway.reports.causes import CAUSES
from gateway.reports.causes.cause import Cause
from gateway.reports.causes.writing import roomy_cap
from gateway.reports.formatting import duration
from gateway.reports.sample import RecordSample, percentiles_of, times_of
from gateway.reports.schema import Advice, AppliedAdvice, Forecast, Gain, Rank
from gateway.store.base import Entry, EntryKind, Snapshot

FEWEST_REQUESTS = 10
# Below any of these, a change is not worth the trouble of making.
_LEAST_SHARE = 0.2
_LEAST_GAIN = 0.15
_LEAST_GAIN_MS = 60
_MEASURE_NAMES = {"ttft": "TTFT", "wait": "wait", "total": "total"}
_AS_A_TRIAL = (
    "It can change answers, so it is applied as a trial, which stops if they get worse."
    " `gateway eval` tries it without live traffic."
)

_APPLIED = EntryKind("applied1")  # one entry for each team
_MAX_APPLIED = 5
_APPLIED_SHOWN_FOR_S = 7 * 86400  # before the start of a report's period
_APPLIED_SAMPLE = 500
_FEWEST_MEASURED = 5


def advise(team: RecordSample) -> list[Advice]:
    """The team's advice, the most important first: broken answers come before slow ones."""
    broken = _cut_structured_answers(team)
    found = [broken, *_speed_advice(team)] if broken else _speed_advice(team)
    return [replace(advice, id=f"{advice.lever}-{team.team}") for advice in found]


def _cut_structured_answers(team: RecordSample) -> Advice | None:
    """Advice for JSON that the cap cut off. One case is enough: it is a fault, not a statistic."""
    latest = max(team.records, key=lambda record: record.at, default=None)
    current = [r for r in team.requests if latest and r.record.policy == latest.policy]
    exposed = [request for request in current if request.record.plain_cap_on_structured]
    if not (cut := [request for request in exposed if measures.was_capped(request.record)]):
        return None
    rule = Counter(request.record.rule for request in cut).most_common(1)[0][0]
    evidence = (
        f"`max_tokens` cut off {len(cut):,} of {len(exposed):,} sampled answers that were JSON or"
        " could be a tool call. A program cannot use half of either."
    )
    remedy = "Set `max_structured_tokens`, which takes the cap's place for such answers."
    gain = "Those answers would arrive whole, and take longer."
    total_ms = round(team.figure(team.times("total")), 1)
    decode_ms = fmean(request.decode for request in cut)
    levers = {"max_structured_tokens": roomy_cap([request.record for request in exposed])}
    return Advice(
        stage="decode",
        lever="structured_cap",
        text=f"{evidence} {remedy} {gain}",
        title="Give JSON and tool calls a cap of their own",
        evidence=evidence,
        remedy=remedy,
        check=None,
        yaml=_rule_yaml(levers, rule, team),
        segment_ms=round(decode_ms, 1),
        share=round(len(cut) / len(exposed), 3),
        gain=Gain("structured answers", total_ms, total_ms, False, gain),
        rule=rule,
        levers=levers,
    )


def _speed_advice(team: RecordSample) -> list[Advice]:
    if len(team.requests) < FEWEST_REQUESTS:
        return []
    found = [_advice_from(find_cause, team) for find_cause in CAUSES]
    advice = [item for item in found if item]
    # A hedge would lengthen the queue, and `schedule` is worth trying before more hardware.
    for lever, needless in (("queue", {"hedge"}), ("schedule", {"hedge", "queue"})):
        if any(item.lever == lever for item in advice):
            advice = [item for item in advice if item.lever not in needless]
    stream_ms = max((a.segment_ms for a in advice if a.lever == "stream"), default=None)

    def rank(item: Advice) -> tuple[bool, float]:
        """What changes no answer comes first, and then the largest segment."""
        changes_answers = item.check is not None or item.lever == "route"
        # Streaming precedes every other remedy for decoding.
        ms = stream_ms if stream_ms and item.stage == "decode" else item.segment_ms
        return changes_answers, -ms

    return sorted(advice, key=rank)


def _advice_from(
    find_cause: Callable[[RecordSample], Cause | None], team: RecordSample
) -> Advice | None:
    """A lever goes into one rule, so its value and its gain come from that rule's requests.

    Its place among the team's advice is still set by what the whole team spends.
    """
    cause = find_cause(team)
    advice = _weigh(cause, team) if cause else None
    if not (cause and advice and cause.levers):
        return advice
    rule = _costliest_rule(cause, team)
    own = [record for record in team.records if record.rule == rule]
    if not FEWEST_REQUESTS <= len(own) < len(team.records):
        return advice
    part = dataclasses.replace(team, records=own)
    narrowed = (
        _weigh(cause, part, f"Under rule '{rule}': ") if (cause := find_cause(part)) else None
    )
    return narrowed and replace(narrowed, segment_ms=advice.segment_ms, share=advice.share)


def _weigh(cause: Cause, team: RecordSample, scope: str = "") -> Advice | None:
    """Advice for a cause, or None if removing it would gain too little."""
    if cause.backend:
        team = team.on_backend(cause.backend, cause.length)
        if len(team.requests) < FEWEST_REQUESTS:
            return None
    measure = "total" if team.is_batch else cause.measure
    judged = team.judged(measure)
    segment_ms = fmean(map(cause.segment, judged))
    share = segment_ms / max(1e-3, fmean(times_of(judged, measure)))
    if share < _LEAST_SHARE:
        return None
    before = team.figure(team.times(measure))
    predicted = times_of(map(cause.without, team.requests), measure)
    after = team.figure(predicted)
    if before - after < max(_LEAST_GAIN_MS, before * _LEAST_GAIN):
        return None
    if team.is_batch:
        factor = before / max(after, 1)
        name = "throughput"
        gain = (
            f"{'Up to' if cause.is_ceiling else 'About'} {factor:.1f} times the requests a second"
        )
        gain += " at the same concurrency."
    else:
        name = f"p95 {_measure_name(measure, cause.length)}"
        to = "as little as" if cause.is_ceiling else "about"
        gain = f"{name} would fall from {duration(before)} to {to} {duration(after)}."
    check = _AS_A_TRIAL if cause.changes_answers else None
    rule = _costliest_rule(cause, team) if cause.levers else None
    as_yaml, forecast = None, None
    if cause.levers:
        as_yaml = _rule_yaml(cause.levers, rule, team)
        forecast = _forecast(team, rule, measure, predicted)
    elif cause.backend_keys:
        fragment = yaml.safe_dump({"backends": {cause.backend: cause.backend_keys}})
        as_yaml = f"# Add to the backend of this name.\n{fragment}"
        recorded = percentiles_of(team.times(measure))
        forecast = Forecast(measure, recorded, percentiles_of(predicted), cause.length)
    return Advice(
        stage=cause.stage,
        lever=cause.lever,
        text=scope + " ".join(filter(None, (cause.evidence, cause.remedy, gain, check))),
        title=cause.title,
        evidence=scope + cause.evidence,
        remedy=cause.remedy,
        check=check,
        yaml=as_yaml,
        segment_ms=round(segment_ms, 1),
        share=round(min(1, share), 3),
        gain=Gain(name, round(before, 1), round(after, 1), cause.is_ceiling, gain),
        rule=rule,
        levers=cause.levers,
        forecast=forecast,
        backend=cause.backend,
        backend_keys=cause.backend_keys,
    )


def _measure_name(measure: str, length: str | None) -> str:
    return _MEASURE_NAMES[measure] + (f" of {length} requests" if length else "")


def _forecast(
    team: RecordSample, rule: str | None, measure: str, predicted: list[float]
) -> Forecast:
    own = [at for at, request in enumerate(team.requests) if request.record.rule == rule]
    before, after = ([times[at] for at in own] for times in (team.times(measure), predicted))
    return Forecast(measure, percentiles_of(before), percentiles_of(after))


def _costliest_rule(cause: Cause, team: RecordSample) -> str | None:
    spent = {record.rule: 0 for record in team.records}
    if len(spent) > 1:
        for request in team.requests:
            spent[request.record.rule] += round(cause.segment(request))
    return max(spent, key=spent.__getitem__)


def _rule_yaml(levers: dict[str, Any], rule: str | None, team: RecordSample) -> str | None:
    """The change as YAML, for programs that read the JSON. A route has none: it needs a model."""
    if "route" in levers:
        return None
    is_new = rule in (None, "default")
    head = {"name": team.team, "match": {"team": team.team}} if is_new else {"name": rule}
    note = "Add as the last rule." if is_new else "Add to the rule of this name."
    fragment = yaml.safe_dump({"rules": [head | levers]}, sort_keys=False, allow_unicode=True)
    return f"# {note}\n{fragment}"


# Applied advice: what was predicted then, beside what has been measured since


class _StoredAdvice(msgspec.Struct):
    advice: AppliedAdvice
    replaced_policy: str


def entry_with(
    advice: AppliedAdvice, replaced_policy: str, team: str, snapshot: Snapshot, retention_s: float
) -> Entry:
    """The team's entry in the store, with this advice added to those that it has applied."""
    earlier = [stored for stored in _stored_advice(snapshot, team) if stored.advice.id != advice.id]
    body = msgspec.json.encode([_StoredAdvice(advice, replaced_policy), *earlier][:_MAX_APPLIED])
    return Entry(_APPLIED, team, body, time.time() + retention_s, team)


def entry_with_undone(advice_id: str, team: str, snapshot: Snapshot, retention_s: float) -> Entry:
    applied = _stored_advice(snapshot, team)
    for stored in (stored for stored in applied if stored.advice.id == advice_id):
        stored.advice.undone_at = time.time()
    return Entry(_APPLIED, team, msgspec.json.encode(applied), time.time() + retention_s, team)


def applied_advice(
    snapshot: Snapshot, team: str, since: float, until: float
) -> list[AppliedAdvice]:
    recent = (
        n
        for n in _stored_advice(snapshot, team)
        if since - _APPLIED_SHOWN_FOR_S < n.advice.at <= until
    )
    return [_measured(stored, snapshot, team, until) for stored in recent]


def _stored_advice(snapshot: Snapshot, team: str) -> list[_StoredAdvice]:
    try:
        return msgspec.json.decode(
            snapshot.entry(_APPLIED, team) or b"[]", type=list[_StoredAdvice]
        )
    except ValueError:  # the rest of the report does not depend on it
        return []


def _measured(stored: _StoredAdvice, snapshot: Snapshot, team: str, until: float) -> AppliedAdvice:
    advice = stored.advice
    if advice.before_ms.p50 is None:  # it was not about speed
        return advice
    records = [
        record
        for record in snapshot.sample(advice.at, until, team, _APPLIED_SAMPLE)
        if (advice.backend or record.rule == advice.rule)
        and record.policy != stored.replaced_policy
        and (record.arm == "on" or not advice.is_trial)
    ]
    sample = RecordSample(records)
    if advice.backend:
        sample = sample.on_backend(advice.backend, advice.length)
    changed = sample.times(advice.measure)
    advice.requests = len(changed)
    # A backend's settings mend waits that only some requests have, which a median would miss.
    rank: Rank = "p95" if advice.backend else "p50"
    figure = f"{'median' if rank == 'p50' else rank} {_measure_name(advice.measure, advice.length)}"
    advice.text = (
        f"The {figure} was {duration(advice.before_ms.at(rank))}, and"
        f" {duration(advice.predicted_ms.at(rank))} was predicted."
    )
    if len(changed) < _FEWEST_MEASURED:
        advice.text += " Too few requests have had the change to measure it."
        return advice
    advice.measured_ms = measured = percentiles_of(changed)
    which = "that the trial gave it to" if advice.is_trial else "since"
    advice.text += (
        f" It measures {duration(measured.at(rank))} over {len(changed):,} requests {which}."
    )
    return advice
