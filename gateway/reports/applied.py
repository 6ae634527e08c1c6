"""Advice that was taken: what was predicted then, beside what has been measured since."""

import time

import msgspec

from gateway.reports.evidence import spread
from gateway.reports.formatting import duration
from gateway.reports.schema import AppliedAdvice
from gateway.reports.timed_request import timed_requests
from gateway.store.base import Entry, EntryKind, Snapshot

MEASURES = {"ttft": "TTFT", "wait": "wait", "total": "total"}

_APPLIED = EntryKind("applied1")  # one entry for each team
_KEPT = 5
_SHOWN_FOR_S = 7 * 86400  # before the start of a report's period
_FEWEST_MEASURED = 5
_SAMPLE = 500


class _Noted(msgspec.Struct):
    advice: AppliedAdvice
    replaced_policy: str


def entry_with(
    advice: AppliedAdvice, replaced_policy: str, team: str, snapshot: Snapshot, retention_s: float
) -> Entry:
    earlier = [noted for noted in _noted(snapshot, team) if noted.advice.id != advice.id]
    body = msgspec.json.encode([_Noted(advice, replaced_policy), *earlier][:_KEPT])
    return Entry(_APPLIED, team, body, time.time() + retention_s, team)


def applied_advice(
    snapshot: Snapshot, team: str, since: float, until: float
) -> list[AppliedAdvice]:
    recent = (n for n in _noted(snapshot, team) if since - _SHOWN_FOR_S < n.advice.at <= until)
    return [_measured(noted, snapshot, team, until) for noted in recent]


def _noted(snapshot: Snapshot, team: str) -> list[_Noted]:
    try:
        return msgspec.json.decode(snapshot.entry(_APPLIED, team) or b"[]", type=list[_Noted])
    except ValueError:  # the rest of the report does not depend on it
        return []


def _measured(noted: _Noted, snapshot: Snapshot, team: str, until: float) -> AppliedAdvice:
    advice = noted.advice
    changed = timed_requests(
        record
        for record in snapshot.sample(advice.at, until, team, _SAMPLE)
        if record.rule == advice.rule
        and record.policy != noted.replaced_policy
        and (record.arm == "on" or not advice.is_trial)
    )
    advice.requests = len(changed)
    before, predicted = advice.before_ms, advice.predicted_ms
    advice.text = (
        f"The median {MEASURES[advice.measure]} was {duration(before.p50)}, and"
        f" {duration(predicted.p50)} was predicted."
    )
    if len(changed) < _FEWEST_MEASURED:
        advice.text += " Too few requests have had the change to measure it."
        return advice
    advice.measured_ms = measured = spread(changed, advice.measure)
    which = "that the trial gave it to" if advice.is_trial else "since"
    advice.text += f" It measures {duration(measured.p50)} over {len(changed):,} requests {which}."
    return advice
