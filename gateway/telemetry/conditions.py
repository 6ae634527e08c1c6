"""Facts that reports need later, added to a request's record while its prompt is at hand."""

import dataclasses
import itertools
import logging
import math
import re
import time
from collections.abc import Iterator
from typing import Final

from gateway.core.exchange import Exchange
from gateway.observers import Observer
from gateway.plan import SKIPPED
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers, Prefix, Route, Trim
from gateway.proxy.matching import RequestFacts
from gateway.proxy.planner import Planner
from gateway.records.timeline import Timeline, now
from gateway.runtime.lru import LRU
from gateway.wire import reasoning
from gateway.wire.content import editable_texts, with_texts
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.request import LIMIT_FIELDS

log = logging.getLogger(__name__)

_SPANS_HEADER: Final = b"server-timing"

_MAX_SPANS: Final = 8
_MAX_HEADER_SIZE: Final = 2048
_LONGEST_SPAN_MS: Final = 3_600_000
_QUOTED: Final = re.compile(r'"(?:[^"\\]|\\.)*"')
_NAME: Final = re.compile(r"[\w.-]{1,32}", re.ASCII)
_DURATION: Final = re.compile(r';\s*dur\s*=\s*"?(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"?\s*(?:;|$)', re.I)

_CPU_SHARE: Final = 0.005  # that what-if planning may use, for all teams together
_BURST_S: Final = 0.1  # of CPU that a team may use at once, and ten times that for all teams
_LARGEST_REQUEST: Final = 400_000  # bytes; a larger one would hold up other streams
_REMEMBERED_PREFIXES: Final = 20_000
_REMEMBERED_SERVERS: Final = 1000  # pairs of a team and a model
_FEWEST_TRIMMED: Final = 3000  # tokens: the lowest limit that advice gives `trim`
_LONGEST_SEARCHED: Final = 32_000  # characters of one input; more would hold up other streams
_STAND_IN: Final = "(a small model)"
_LEVERS: Final = Levers(route=Route(simple=_STAND_IN), prefix=Prefix(move_volatile=True))


class Conditions(Observer):
    """Records the client's own spans, the kind of server, its load, and the network's time."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._in_flight: dict[tuple[str, str], int] = {}
        self._counted: dict[str, tuple[str, str]] = {}  # by request id

    def began(self, exchange: Exchange) -> None:
        if header := exchange.client.headers.get(_SPANS_HEADER):
            exchange.record.app_ms = parse_spans(header)

    def wants_answer(self, exchange: Exchange) -> bool:
        record = exchange.record
        if exchange.plan and record.id not in self._counted:
            model = exchange.plan.model
            self._counted[record.id] = key = (model.backend.name, model.backend_name)
            others = self._in_flight.get(key, 0)
            self._in_flight[key] = others + 1
            record.concurrency = 1 + others * self._workers  # a worker sees only its own requests
            if self._workers > 1:
                exchange.timeline.mark_estimated("concurrency")
        return False

    def finished(self, exchange: Exchange) -> None:
        if key := self._counted.pop(exchange.record.id, None):
            if left := self._in_flight.pop(key) - 1:
                self._in_flight[key] = left
            if exchange.record.outcome == "ok":
                exchange.record.network_ms = _network_ms(exchange)
        if (attempt := exchange.attempt) and (model := attempt.plan.model).profile.self_hosted:
            exchange.record.server_kind = model.backend.kind
            exchange.record.scheduled = model.backend.spec.schedule


def parse_spans(header: bytes) -> dict[str, float]:
    """`rewrite;dur=120, search;dur=45.5`. What cannot be read is skipped, as a browser does."""
    text = header.decode("latin-1")
    if len(text) > _MAX_HEADER_SIZE:
        text = text[:_MAX_HEADER_SIZE].rpartition(",")[0]
    # A description may hold commas and semicolons.
    text = _QUOTED.sub(lambda quoted: re.sub("[,;]", " ", quoted[0]), text)
    spans: dict[str, float] = {}
    for entry in text.split(","):
        name, found = entry.partition(";")[0].strip(), _DURATION.search(entry)
        if not (found and _NAME.fullmatch(name) and float(found[1]) <= _LONGEST_SPAN_MS):
            continue
        if name in spans or len(spans) < _MAX_SPANS:
            spans[name] = spans.get(name, 0) + float(found[1])
    return spans


def _network_ms(exchange: Exchange) -> float | None:
    """What the gateway waited, less what the backend says that it spent."""
    call, reported = exchange.call, exchange.record.backend_ms
    if call is None or call.moments.sent is None or not (reported or call.headers):
        return None
    moments = call.moments
    if "prefill" in reported and moments.first_token:
        until, spent = moments.first_token, reported["prefill"] + reported.get("queue", 0)
        if not call.is_stream:  # the first token came with the last
            spent += reported.get("decode", 0)
    else:
        header = dict(call.headers).get(b"openai-processing-ms", b"")
        if not (moments.answered and re.fullmatch(rb"\d{1,9}(\.\d+)?", header)):
            return None
        until, spent = moments.answered, float(header)
    return round(max(0.0, (until - moments.prefill_began()) * 1000 - max(0, spent)), 3)


class WhatIfSampler(Observer):
    """Records what routing, a stable prefix and trimming would do, since a record keeps no text.

    It runs the real planner after the reply has gone, on as many requests as a small share of the
    CPU covers: all of them in light traffic, and a sample under load.
    """

    def __init__(self) -> None:
        self._planner = Planner()  # its own, so that the live levers learn nothing from this
        self._seen: LRU[int, bool] = LRU(_REMEMBERED_PREFIXES)
        self._last: LRU[tuple[str, str, bool], dict[int, int]] = LRU(2 * _REMEMBERED_SERVERS)
        self._due_at: dict[str, float] = {}  # by team, so the policy bounds it
        self._due_at_for_all = -math.inf

    def finished(self, exchange: Exchange) -> None:
        record, attempt = exchange.record, exchange.attempt
        if attempt is None:
            return
        asked, request = attempt.plan.origin
        if not request.body.keys().isdisjoint(LIMIT_FIELDS):
            record.asked_limit = request.output_limit()
        if asked.profile.reasoning or "reasoning" in record.stages_ms:
            record.effort = reasoning.effort_in_force(request.body, asked.profile)
        started, due = now(), self._due_at.get(exchange.team, -math.inf)
        is_due = started >= due and started >= self._due_at_for_all
        is_large = exchange.offload.is_large or exchange.request_size > _LARGEST_REQUEST
        if not is_due or record.outcome != "ok" or is_large:
            return
        if isinstance(request, Conversation):
            cpu_before = time.thread_time()  # on a busy machine, the clock would count others' work
            try:
                self._try_levers(exchange, request, asked)
                sent = attempt.plan.request
                if asked.profile.cache_per_slot and isinstance(sent, Conversation):
                    key = (exchange.team, asked.name, False)
                    record.reused_share = self._share_of_last(key, _text_of(sent))
            except Exception:  # the request never asked for these levers, so it must not suffer
                log.debug("Request %s could not be planned for what-if.", record.id, exc_info=True)
            share = _CPU_SHARE / max(1, len(self._due_at))
            used_s = time.thread_time() - cpu_before
            self._due_at[exchange.team] = _paid_off_at(due, started, used_s, share, _BURST_S)
            self._due_at_for_all = _paid_off_at(
                self._due_at_for_all, started, used_s, _CPU_SHARE, 10 * _BURST_S
            )

    def _try_levers(self, exchange: Exchange, request: Conversation, asked: Model) -> None:
        policy, record = _with_stand_in(exchange.policy, asked), exchange.record
        facts = RequestFacts(request, {}, record.label)
        record.has_tools, record.wants_json = facts.tools, facts.structured
        record.estimated_input = facts.input_tokens
        record.template, record.step = facts.template, facts.step
        timeline = Timeline.unrecorded()
        plan = self._planner.plan(policy, exchange.team, _LEVERS, asked, request, timeline)
        record.looks_simple = plan.model.name == _STAND_IN
        record.prefix_edit = plan.tags.get("prefix")
        if isinstance(planned := plan.request, Conversation):
            text, key = _text_of(planned), (exchange.team, asked.name, True)
            if asked.profile.cache_per_slot:
                record.cacheable_share = self._share_of_last(key, text)
            else:
                record.cacheable_share = self._share_seen_before(exchange.team, text)
        if facts.input_tokens >= _FEWEST_TRIMMED:
            record.can_trim = self._can_trim(exchange, request, asked)

    def _can_trim(self, exchange: Exchange, request: Conversation, asked: Model) -> bool:
        """Whether `trim`, set as advice sets it, would act if it had to halve this prompt."""
        half = _LONGEST_SEARCHED // 2
        ends = {
            text: text[:half] + text[-half:]
            for item in request.items
            for text in editable_texts(item)
            if len(text) > _LONGEST_SEARCHED
        }
        if ends:  # the question that decides it is at one end
            request = request.copy()
            request.set_items([with_texts(item, ends) for item in request.items])
        limit = RequestFacts(request, {}, None).input_tokens // 2
        levers = Levers(trim=Trim(max_input_tokens=limit, select=True, refuse=False))
        plan = self._planner.plan(
            exchange.policy, exchange.team, levers, asked, request, Timeline.unrecorded()
        )
        return any(plan.tags.get(name) not in (None, SKIPPED) for name in ("trim", "select"))

    def _share_seen_before(self, team: str, text: str) -> float:
        """How much of the start of `text` any earlier prompt of the team had too."""
        known = 0
        for name, end in _starts(team, text).items():
            if self._seen.get(name):
                known = end
            else:
                self._seen.put(name, True)
        return round(known / len(text), 3)

    def _share_of_last(self, key: tuple[str, str, bool], text: str) -> float:
        """How much of its start the last prompt had. The key is team, model and `with levers`."""
        starts, last = _starts(key[0], text), self._last.get(key) or {}
        self._last.put(key, starts)
        known = max([end for name, end in starts.items() if name in last], default=0)
        return round(known / len(text), 3)


def _text_of(request: Conversation) -> str:
    return encode(request.tools).decode() + "\n".join(turn.text for turn in request.turns())


def _starts(team: str, text: str) -> dict[int, int]:
    """The hash of each start of `text` that is compared, with its length."""
    name, starts = hash(team), {}
    for start, end in itertools.pairwise(_checkpoints(len(text))):
        name = hash((name, text[start:end]))
        starts[name] = end
    return starts


def _paid_off_at(due: float, started: float, used_s: float, share: float, burst_s: float) -> float:
    """When work that began at `started` has been paid for, at this share of the CPU."""
    return max(due, started - burst_s / share) + used_s / share


def _checkpoints(length: int) -> Iterator[int]:
    """Offsets at which prompts are compared, 2% apart, so that a long one has few."""
    offset = 0
    while offset <= length:
        yield offset
        offset += max(64, offset // 50)


def _with_stand_in(policy: Policy, asked: Model) -> Policy:
    """A small model that can do whatever the asked one can, so that only the text decides."""
    profile = asked.profile.model_copy(
        update={"context_tokens": 2**30, "tools": True, "vision": True}
    )
    stand_in = dataclasses.replace(asked, name=_STAND_IN, profile=profile)
    return dataclasses.replace(policy, models={_STAND_IN: stand_in})
