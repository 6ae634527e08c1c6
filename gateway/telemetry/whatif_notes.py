"""Noting what routing and a stable prefix would do, since a record cannot keep the text to ask.

It runs the live planner, after the reply has gone and on as many requests as a small allowance of
CPU covers: all of them in light traffic, and a sample under load.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Final

from gateway.lru import LRU
from gateway.observers import Observer
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers, Prefix
from gateway.policy.routing import Route
from gateway.proxy.exchange import Exchange
from gateway.proxy.matching import RequestFacts
from gateway.proxy.planner import Planner
from gateway.records.timeline import Timeline, now
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.request import LIMIT_FIELDS

log = logging.getLogger(__name__)

_CPU_SHARE: Final = 0.005  # for all teams together
_BURST_S: Final = 0.1  # for each, and ten times that for all
_LARGEST_REQUEST: Final = 400_000  # bytes; a larger one would hold up other streams
_REMEMBERED_PREFIXES: Final = 20_000
_STAND_IN: Final = "(a small model)"
_LEVERS: Final = Levers(route=Route(simple=_STAND_IN), prefix=Prefix(move_volatile=True))


class WhatIfNotes(Observer):
    def __init__(self) -> None:
        self._planner = Planner()  # its own, so that the live levers learn nothing from this
        self._seen: LRU[int, bool] = LRU(_REMEMBERED_PREFIXES)
        self._next_turn: dict[str, float] = {}  # by team, so the policy bounds it
        self._next_turn_of_any = -math.inf

    def finished(self, exchange: Exchange) -> None:
        record, attempt = exchange.record, exchange.attempt
        if attempt is None:
            return
        asked, request = attempt.target.plan.origin
        if not request.body.keys().isdisjoint(LIMIT_FIELDS):
            record.asked_limit = request.output_limit()
        if asked.profile.reasoning or "reasoning" in record.stages_ms:
            record.effort = reasoning.effort_in_force(request.body, asked.profile)
        started, turn = now(), self._next_turn.get(exchange.team, -math.inf)
        is_due = started >= turn and started >= self._next_turn_of_any
        is_large = exchange.is_large or exchange.request_size > _LARGEST_REQUEST
        if not is_due or record.outcome != "ok" or is_large:
            return
        if isinstance(request, Conversation):
            try:
                self._try_levers(exchange, request, asked)
            except Exception:  # the request never asked for these levers, and needs its record
                log.debug("Request %s could not be noted for what-if.", record.id, exc_info=True)
            share = _CPU_SHARE / max(1, len(self._next_turn))
            self._next_turn[exchange.team] = _next_turn(turn, started, share, _BURST_S)
            self._next_turn_of_any = _next_turn(
                self._next_turn_of_any, started, _CPU_SHARE, 10 * _BURST_S
            )

    def _try_levers(self, exchange: Exchange, request: Conversation, asked: Model) -> None:
        policy, record = _with_stand_in(exchange.policy, asked), exchange.record
        facts = RequestFacts(request, {}, record.label)
        record.has_tools, record.wants_json = facts.tools, facts.structured
        record.estimated_input = facts.input_tokens
        timeline = Timeline.unrecorded()
        plan = self._planner.plan(policy, exchange.team, _LEVERS, asked, request, timeline)
        record.looks_simple = plan.model.name == _STAND_IN
        if isinstance(planned := plan.request, Conversation):
            text = encode(planned.tools).decode() + "\n".join(turn.text for turn in planned.turns())
            record.cacheable_share = round(self._seen_before(exchange.team, text) / len(text), 3)

    def _seen_before(self, team: str, text: str) -> int:
        """The length of the longest start of `text` that an earlier prompt of the team had too."""
        name, known = hash(team), 0
        for start, end in itertools.pairwise(_marks(len(text))):
            name = hash((name, text[start:end]))
            if self._seen.get(name):
                known = end
            else:
                self._seen.put(name, True)
        return known


def _next_turn(turn: float, started: float, share: float, burst_s: float) -> float:
    """When work that began at `started` has been paid for, at this share of the CPU."""
    return max(turn, started - burst_s / share) + (now() - started) / share


def _marks(length: int) -> Iterator[int]:
    """Places at which prompts are compared, 2% apart, so that a long one has few."""
    mark = 0
    while mark <= length:
        yield mark
        mark += max(64, mark // 50)


def _with_stand_in(policy: Policy, asked: Model) -> Policy:
    """A small model that can do whatever the asked one can, so that only the text decides."""
    profile = asked.profile.model_copy(
        update={"context_tokens": 2**30, "tools": True, "vision": True}
    )
    stand_in = dataclasses.replace(asked, name=_STAND_IN, profile=profile)
    return dataclasses.replace(policy, models={_STAND_IN: stand_in})
