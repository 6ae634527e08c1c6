"""The settings worth trying on one kind of request, each with the gain that its records predict.

A prediction only orders the candidates and weeds out the pointless. A trial measures the gain.
"""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, median
from typing import Any, NamedTuple

from msgspec.structs import replace

from gateway.policy.compiled import Model
from gateway.policy.levers import Levers
from gateway.policy.profiles import EFFORTS, Effort
from gateway.records import measures
from gateway.reports.causes.cause import commonest
from gateway.reports.sample import (
    RecordSample,
    TimedRequest,
    percentile,
    times_of,
    visible_tokens,
    with_answer_cut,
    with_fresh_tokens,
)
from gateway.reports.tuning import Candidate, Goal
from gateway.wire.reasoning import BUDGETS

LEAST_GAIN = 0.05
ANY_TURN = "."  # as `route.always`, it sends every request small that can go

_EFFORTS: tuple[Effort, ...] = ("none", "low", "medium")
_WORDY = 60  # tokens; a shorter answer has nothing to leave out
_SAVED_BY_FEWER_WORDS = 0.35
_LONG_PROMPT = 2000  # tokens
_ASSUMED_SPEED_UP = 2


class _Setting(NamedTuple):
    lever: str
    text: str
    keys: dict[str, Any]
    applied_to: Callable[[TimedRequest], TimedRequest]
    changes: float = 1
    learns: bool = False


class Traffic(NamedTuple):
    """One kind's requests, and what the policy does to them today."""

    sample: RecordSample
    levers: Levers
    model: Model
    small: Model | None
    may_learn: bool
    may_cap: bool


def candidates_for(traffic: Traffic, goal: Goal, max_loss: float) -> list[Candidate]:
    """The most promising first, which puts a lever's strongest setting before its milder ones.

    That order is also the cheapest: a few pairs show a large loss, and a pass takes hundreds.
    """
    sample = traffic.sample
    before = fmean(sample.times(goal))
    settings = [
        *(_prefix(traffic), _effort(traffic), _fewer_words(traffic)),
        *(_caps(traffic, max_loss), _trimming(traffic), _routing(traffic)),
    ]
    found = []
    for setting in (setting for of_lever in settings for setting in of_lever):
        gain = 1 - fmean(times_of(map(setting.applied_to, sample.requests), goal)) / before
        if (gain := round(gain * setting.changes, 3)) >= LEAST_GAIN:
            found.append(Candidate(*setting[:3], gain, setting.changes, setting.learns))
    return sorted(found, key=lambda candidate: -candidate.gain)


def _prefix(traffic: Traffic) -> Iterator[_Setting]:
    tried = [record for record in traffic.sample.records if record.cacheable_share is not None]
    moved = [record.cacheable_share or 0 for record in tried if record.prefix_edit == "moved"]
    if not moved or (traffic.levers.prefix and traffic.levers.prefix.move_volatile):
        return
    # A server with one slot shows little to reuse while other kinds of request come between.
    stable = max(median(moved), 0.5)

    def cached(request: TimedRequest) -> TimedRequest:
        record = request.record
        had = (record.cached_tokens or 0) / (record.input_tokens or 1)
        return replace(request, prefill=request.prefill * min(1, (1 - stable) / (1.001 - had)))

    keys = {"prefix": {"move_volatile": True}}
    yield _Setting("moved-lines", "a stable prefix", keys, cached, len(moved) / len(tried))


def _effort(traffic: Traffic) -> Iterator[_Setting]:
    thinkers = [request.record for request in traffic.sample.requests if request.reasoning]
    usual = commonest(record.levers.get("effort") or record.effort for record in thinkers)
    present: Effort = next((effort for effort in EFFORTS if effort == usual), "medium")
    for effort in _EFFORTS if thinkers else ():
        left = BUDGETS[effort] / max(1, BUDGETS[present])
        if EFFORTS.index(effort) < EFFORTS.index(traffic.levers.max_effort or "max"):
            keys = {"max_effort": effort}
            yield _Setting("effort", f"effort {effort}", keys, _scaled(reasoning=left))


def _fewer_words(traffic: Traffic) -> Iterator[_Setting]:
    prose = [visible_tokens(r) for r in traffic.sample.records if not r.structured]
    if not prose or fmean(prose) < _WORDY:
        return
    shorter = _scaled(decode=1 - _SAVED_BY_FEWER_WORDS)
    if traffic.model.profile.verbosity and traffic.levers.verbosity is None:
        yield _Setting("verbosity", "verbosity low", {"verbosity": "low"}, shorter)
    elif not traffic.model.profile.verbosity and traffic.levers.brevity is None:
        yield _Setting("brevity", "ask for brevity", {"brevity": True}, shorter)


def _caps(traffic: Traffic, max_loss: float) -> Iterator[_Setting]:
    """A trial counts cut-off answers as a loss, whatever its judge says. So only few may be cut."""
    lengths = sorted(visible_tokens(r) for r in traffic.sample.records if not r.structured)
    if not (lengths and traffic.may_cap):
        return
    places = (int(len(lengths) * (1 - max_loss * part)) for part in (0.6, 0.25))
    has = traffic.levers
    for cap in dict.fromkeys(math.ceil((lengths[place] + 1) / 10) * 10 for place in places):

        def cut(request: TimedRequest, cap: int = cap) -> TimedRequest:
            return request if request.record.structured else with_answer_cut(request, cap)

        # The cap for JSON and tool calls stays what it was.
        kept = {"max_structured_tokens": has.structured_cap} if has.structured_cap else {}
        if cap < (has.max_tokens or math.inf):
            yield _Setting("cap", f"a cap of {cap:,} tokens", {"max_tokens": cap} | kept, cut)


def _trimming(traffic: Traffic) -> Iterator[_Setting]:
    sample = traffic.sample
    fresh = [measures.fresh_tokens(record) or 0 for record in sample.records]
    tried = [record.can_trim for record in sample.records if record.can_trim is not None]
    if traffic.levers.trim or not any(tried) or (long := percentile(fresh, 90)) < _LONG_PROMPT:
        return
    for limit in (int(round(long / 4, -2)), int(round(long / 2, -2))):

        def trimmed(request: TimedRequest, limit: int = limit) -> TimedRequest:
            speed = sample.speeds[request.record.model]
            is_long = (measures.fresh_tokens(request.record) or 0) > limit
            return with_fresh_tokens(request, limit, speed) if speed and is_long else request

        keys = {"trim": {"max_input_tokens": limit, "select": True, "refuse": False}}
        yield _Setting("trim", f"trim to {limit:,} tokens", keys, trimmed, fmean(tried))


def _routing(traffic: Traffic) -> Iterator[_Setting]:
    """Sending everything small also shows which requests can go, to a router that learns."""
    small, simple = traffic.small, traffic.sample.looks_simple
    if small is None or small is traffic.model or traffic.levers.route:
        return
    left = 1 / _ASSUMED_SPEED_UP
    faster = _scaled(prefill=left, reasoning=left, decode=left)
    keys = {"route": {"simple": small.name, "always": [ANY_TURN]}}
    yield _Setting("route", f"all to {small.name}", keys, faster, learns=traffic.may_learn)
    if simple and not all(simple):
        built_in = {"route": {"simple": small.name}}
        yield _Setting("route", f"simple ones to {small.name}", built_in, faster, fmean(simple))


def _scaled(**factors: float) -> Callable[[TimedRequest], TimedRequest]:
    return lambda request: replace(
        request, **{stage: getattr(request, stage) * factor for stage, factor in factors.items()}
    )
