"""What each of a team's recorded requests would have been under another policy."""

import contextlib
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gateway.errors import GatewayError
from gateway.levers.fit import ASSUMED_CONTEXT_TOKENS
from gateway.policy.catalog import CATALOG
from gateway.policy.compiled import Model, Policy, first_that_holds
from gateway.policy.levers import Levers, Route
from gateway.policy.match import Header
from gateway.policy.profiles import EFFORTS, Effort
from gateway.proxy.planner import Planner
from gateway.records import measures
from gateway.records.record import Record
from gateway.records.timeline import Timeline
from gateway.reports.sample import (
    RecordSample,
    SpeedFit,
    TimedRequest,
    visible_tokens,
    with_answer_cut,
    with_prefix_cached,
)
from gateway.wire import reasoning
from gateway.wire.apis import DIALECTS
from gateway.wire.chat.request import ChatRequest

_DRAWN = "Whether a request {} was not recorded, so it is drawn from the team's other requests."
_UNKNOWN = "No record says whether a request {}, so none is taken to."
# A lever that is not named here is said to be left out of the prediction.
_MODELLED = (
    *("route", "effort", "cap", "trim", "prefix", "moved-lines"),
    *("moderation", "retrieval", "rerank", "stream"),
    "jobs",  # which changes when a request runs, and not how long it takes
)
_NOT_MODELLED = [lever for name, lever in CATALOG.items() if name not in _MODELLED]
# These do nothing until a client asks, so they matter only where a record names them.
_ON_BY_DEFAULT = {lever.name for lever in _NOT_MODELLED if lever.is_on(Levers())}
# The most that a call is taken to cost besides its tokens, when the prompts were too alike to tell.
_UNSEEN_FIXED_MS = 500


@dataclass(frozen=True)
class Replay:
    """How one request went, or would go."""

    request: TimedRequest
    model: str | None
    is_cut_off: bool
    doubt_ms: tuple[float, float] = (0, 0)  # how much shorter, and longer, its prefill may be


class Predictor:
    """Replays one team's requests under a policy, stage by stage.

    What the team's `own` records do not show comes from `everyone`'s, or from `probed` speeds.
    """

    def __init__(
        self,
        policy: Policy,
        own: RecordSample,
        everyone: RecordSample,
        probed: Mapping[str, SpeedFit],
    ) -> None:
        self._policy = policy
        self._own = own
        self._everyone = everyone
        self._probed = probed
        self._planner = Planner()
        self._chance = random.Random(0)
        self.notes: Counter[str] = Counter()
        self._known_flags = {
            field: [known for r in own.records if (known := getattr(r, field)) is not None]
            for field in ("has_tools", "wants_json")
        }
        self._planned: dict[object, tuple[int | None, str | None]] = {}

    def predict(self, recorded: Replay) -> Replay:
        """The request under the policy. Whatever had to be assumed is counted in `notes`."""
        request, record = recorded.request, recorded.request.record
        try:
            asked = self._policy.model(record.asked_model or "")
        except GatewayError:
            self.notes["The policy does not serve the model that was asked for."] += 1
            return recorded
        facts = RecordedFacts(record, self._known_flags, self._chance)
        levers = first_that_holds(self._policy.rules_for(self._own.team, asked), facts).levers
        self.notes.update(sorted(facts.guesses))
        self._list_unknowns(record, levers)
        if record.replayed:
            return recorded
        is_simple = self._is_simple(record, levers.route) if levers.route else False
        model = self._route(record, asked, levers.route, is_simple)
        ceilings = (
            levers.max_effort,
            levers.route.simple_effort if levers.route and is_simple else None,
        )
        ceiling = min(filter(None, ceilings), key=EFFORTS.index, default=None)
        limit, effort = self._plan(record, model, levers, ceiling)
        request = self._prepare(request, levers)
        request, doubt_ms = self._cache_prefix(request, levers)
        request = self._read_prompt(request, model.name, levers, is_cached=any(doubt_ms))
        request, thoughts = self._reason(request, model, effort)
        is_cut_off = recorded.is_cut_off
        if limit is not None and record.output_tokens and thoughts + visible_tokens(record) > limit:
            is_cut_off = limit != record.asked_limit
            request = with_answer_cut(request, round(limit - thoughts))
            if thoughts > limit:
                request = replace(request, reasoning=request.reasoning * limit / thoughts)
        elif is_cut_off and (limit is None or limit > (record.output_tokens or 0)):
            self.notes["Answers that were cut off would run on, nobody knows how far."] += 1
            is_cut_off = False
        return Replay(request, model.name, is_cut_off, doubt_ms)

    def _is_simple(self, record: Record, route: Route) -> bool:
        if is_tuned := bool(route.model_fields_set - {"simple", "simple_effort"}):
            self.notes["Routing is as recorded, or by the built-in router at its defaults."] += 1
        if measures.was_routed(record) or "route" in record.observed:
            return True
        if "route" in record.reasons and not record.observed:  # the live router kept it large
            if is_tuned or not record.looks_simple or record.policy == self._policy.hash:
                return False
            self.notes["What the old rule's own routing settings kept large now goes small."] += 1
        if record.looks_simple is not None:
            return record.looks_simple
        if self._own.looks_simple:
            return self._chance.choice(self._own.looks_simple)
        self.notes["No record says which requests are simple, so none is rerouted."] += 1
        return False

    def _route(self, record: Record, asked: Model, route: Route | None, is_simple: bool) -> Model:
        if route is None or route.simple is None:
            if record.attempts > 1 and not measures.was_routed(record):  # it failed over
                with contextlib.suppress(GatewayError):
                    return self._policy.model(record.model or "")
            return asked
        small = self._policy.models[route.simple]
        fits = (record.input_tokens or 0) < (small.profile.context_tokens or ASSUMED_CONTEXT_TOKENS)
        return small if is_simple and (fits or record.model == small.name) else asked

    def _plan(
        self, record: Record, model: Model, levers: Levers, ceiling: Effort | None
    ) -> tuple[int | None, str | None]:
        """The output limit and the effort, from the live planner on a request with no text."""
        cap = levers.structured_cap if record.structured else levers.max_tokens
        key = (model.name, cap, levers.reasoning_headroom, ceiling)
        if (known := self._planned.get((key, record.asked_limit, record.effort))) is not None:
            return known
        body: dict[str, Any] = {"model": model.name, "messages": [{"role": "user", "content": ""}]}
        if record.asked_limit is not None:
            body["max_tokens"] = record.asked_limit
        if record.effort and model.profile.reasoning:
            body["reasoning_effort"] = record.effort
        only = Levers.model_construct(
            max_tokens=key[1], reasoning_headroom=key[2], max_effort=key[3]
        )
        result = (cap, record.effort)
        with contextlib.suppress(GatewayError):  # a backend that has no Chat Completions
            timeline = Timeline.unrecorded()
            plan = self._planner.plan(
                self._policy, self._own.team, only, model, ChatRequest(body), timeline
            )
            lowered = plan.tags.get("effort")
            result = (plan.limit, lowered if lowered in EFFORTS else record.effort)
        self._planned[key, record.asked_limit, record.effort] = result
        return result

    def _prepare(self, request: TimedRequest, levers: Levers) -> TimedRequest:
        retrieval, moderation = levers.retrieval, levers.moderation
        reranker = retrieval.rerank if retrieval else None
        return replace(
            request,
            moderation=self._stage("moderation", request.moderation, moderation),
            retrieval=self._stage("retrieval", request.retrieval, retrieval),
            rerank=self._stage("rerank", request.rerank, reranker),
            speculative=moderation is not None and moderation.mode == "speculative",
        )

    def _stage(self, name: str, recorded_ms: float, options: Any) -> float:
        if options is None:
            return 0
        if not recorded_ms and name not in self._own.stages_ms:
            if seen := self._everyone.stages_ms.get(name):
                self.notes[f"The time for {name} is borrowed from other teams."] += 1
                recorded_ms = self._chance.choice(seen)
            else:
                self.notes[f"No record shows how long {name} takes, so it is left out."] += 1
        elif not recorded_ms:
            recorded_ms = self._chance.choice(self._own.stages_ms[name])
        return min(recorded_ms, float(options.timeout) * 1000)

    def _cache_prefix(
        self, request: TimedRequest, levers: Levers
    ) -> tuple[TimedRequest, tuple[float, float]]:
        """The request with its changing text moved, and the uncertainty of its prefill."""
        record = request.record
        is_new = (
            levers.prefix and levers.prefix.move_volatile and record.levers.get("prefix") != "moved"
        )
        if not (is_new and self._own.cacheable_shares):
            return request, (0, 0)
        if not (speed := self._speed(record.model, measures.fresh_tokens(record) or 0)):
            return request, (0, 0)
        if record.cached_tokens is None:
            if record.miss_cause is None:  # then it may have been cached all along
                return request, (0, 0)
            self.notes["The backend reports no cached tokens, but is taken to have a cache."] += 1
        share = record.cacheable_share
        share = self._chance.choice(self._own.cacheable_shares) if share is None else share
        cached = with_prefix_cached(request, share, speed)
        if cached.prefill == request.prefill:
            return request, (0, 0)
        longest = 2 * cached.prefill + (0 if speed.is_fitted else _UNSEEN_FIXED_MS)
        return cached, (cached.prefill / 2, min(longest, request.prefill) - cached.prefill)

    def _read_prompt(
        self, request: TimedRequest, model: str, levers: Levers, *, is_cached: bool
    ) -> TimedRequest:
        """Prefill and decode at the new model's speed, for the tokens that it would read."""
        record = request.record
        had = measures.fresh_tokens(record)
        if had is None:
            if model != record.model or (levers.prefix and "prefix" not in record.stages_ms):
                self.notes["Without token counts, the model's time is kept as it was."] += 1
            return request
        fresh = had if is_cached else self._fresh_tokens(record, had, levers)
        if fresh == had and model == record.model:
            return request
        new = self._speed(model, fresh)
        old = new if model == record.model else self._speed(record.model, had)
        if new is None:
            self.notes[
                f"Nothing shows the speed of '{model}', so no gain is counted. Measure it with"
                " `gateway probe MODEL --format json`, and pass the file as --probe."
            ] += 1
            new = old
        if old is None or new is None:
            return request
        if not new.reaches(fresh):
            self.notes[
                f"No prompts of this length have gone to '{model}', so its prefill is extrapolated."
                " --probe gives a better figure."
            ] += 1
        slower = old.decode_tps / new.decode_tps if old.decode_tps and new.decode_tps else 1
        return replace(
            request,
            prefill=request.prefill * new.prefill(fresh) / old.prefill(had),
            reasoning=request.reasoning * slower,
            decode=request.decode * slower,
        )

    def _fresh_tokens(self, record: Record, fresh: float, levers: Levers) -> float:
        tokens = record.input_tokens or 0
        moves = bool(levers.prefix and levers.prefix.move_volatile)
        moved = record.levers.get("prefix") == "moved"
        if moved and not moves:
            self.notes["Prompts whose volatile lines were moved are taken to miss the cache."] += 1
            fresh = tokens
        ceiling = levers.trim.max_input_tokens if levers.trim else None
        if ceiling and tokens > ceiling and record.can_trim is False:
            self.notes["Trimming would find nothing to leave out of the prompt."] += 1
        elif ceiling and tokens > ceiling:
            self.notes["Trimming is taken to reach its limit, and to keep the cache warm."] += 1
            fresh = min(fresh, ceiling)
        return fresh

    def _speed(self, model: str | None, fresh: float) -> SpeedFit | None:
        """A fit to the team's own traffic is best, then everyone's, then a probe's."""
        found = (self._own.speeds.get(model), self._everyone.speeds.get(model))
        known = [speed for speed in (*found, self._probed.get(model or "")) if speed]
        return max(known, key=lambda speed: (speed.reaches(fresh), speed.is_fitted), default=None)

    def _reason(
        self, request: TimedRequest, model: Model, effort: str | None
    ) -> tuple[TimedRequest, float]:
        """The request at this effort, and the tokens that it would spend on thinking."""
        record = request.record
        lowered = record.levers.get("effort")
        was = lowered if lowered in EFFORTS else record.effort
        factor = 1.0
        if effort == "none" or (model.name != record.model and not model.profile.reasoning):
            factor = 0
        elif request.reasoning and was and effort and was != effort:
            old, new = map(self._everyone.thinking_tokens.get, (was, effort))
            if not (old and new):
                self.notes["Thinking is taken to scale with the effort's token budget."] += 1
                old, new = reasoning.BUDGETS[was], reasoning.BUDGETS[effort]  # type: ignore[index]
            factor = new / max(1, old)
        elif not request.reasoning and was == "none" != effort:
            self.notes["The model would start to think, nobody knows for how long."] += 1
        thoughts = (record.reasoning_tokens or 0) * factor
        return replace(request, reasoning=request.reasoning * factor), thoughts

    def _list_unknowns(self, record: Record, levers: Levers) -> None:
        unknown = {
            "`first_token_timeout`": levers.first_token_timeout,
            "checking the answer": "post" in record.stages_ms
            or (levers.moderation and levers.moderation.output),
            "the number of passages": levers.retrieval or record.passages,
        }
        for lever in _NOT_MODELLED:
            is_on = lever.is_on(levers) and lever.name not in _ON_BY_DEFAULT
            acted = lever.tag in record.levers
            # An edit that was made and would be made again is in the recorded times already.
            unknown[f"`{lever.keys[0]}`"] = is_on != acted if lever.is_edit else is_on or acted
        if "trim" in record.levers and not levers.trim:
            self.notes["Trimmed prompts would be whole, and slower by nobody knows how much."] += 1
        for what in (what for what, applies in unknown.items() if applies):
            self.notes[f"Any change to {what} is left out of the prediction."] += 1
        if levers.stream == "require" and not record.streamed:
            self.notes["Buffered calls would be refused until they stream."] += 1


class RecordedFacts:
    """What a rule's conditions see of a record. It keeps no text, so some facts are guessed."""

    def __init__(
        self, record: Record, known_flags: dict[str, list[bool]], chance: random.Random
    ) -> None:
        self.label = record.label
        self.api: str = DIALECTS[record.route].api if record.route in DIALECTS else ""
        self.guesses: set[str] = set()
        self._record = record
        self._known_flags = known_flags
        self._chance = chance
        self._drawn: dict[str, bool] = {}

    @property
    def template(self) -> list[str]:
        if self._record.template is None:
            self.guesses.add("The prompt's template was not recorded, so it is taken not to match.")
        return self._record.template or []

    @property
    def step(self) -> str:
        if self._record.step is None:
            self.guesses.add(_UNKNOWN.format("follows a tool's result"))
        return self._record.step or "question"

    @property
    def tools(self) -> bool:
        return self._flag("has_tools", "offers tools")

    @property
    def structured(self) -> bool:
        return self._flag("wants_json", "asks for JSON")

    @property
    def input_tokens(self) -> int:
        if self._record.estimated_input is not None:
            return self._record.estimated_input
        self.guesses.add("`input_tokens` is matched against the backend's count, not the estimate.")
        return self._record.input_tokens or 0

    def has_header(self, wanted: Header) -> bool:
        holds = (self._record.header_matches or {}).get(wanted.digest)
        if holds is None:
            name = wanted.name.decode()
            self.guesses.add(f"The header {name} was not recorded, so it is taken not to match.")
        return bool(holds)

    def _flag(self, field: str, meaning: str) -> bool:
        known: bool | None = getattr(self._record, field)
        if known is not None:
            return known
        if field not in self._drawn:
            others = self._known_flags[field]
            self.guesses.add((_DRAWN if others else _UNKNOWN).format(meaning))
            self._drawn[field] = bool(others) and self._chance.choice(others)
        return self._drawn[field]
