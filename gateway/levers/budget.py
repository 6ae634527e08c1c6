"""The `budget` lever: predict a request's TTFT, and degrade it just enough to meet its target.

A step is one way to be faster, such as skipping the rerank or moving to a faster model. The
predictions come from this worker's live measurements of each model and each stage.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Final

from gateway.core.exchange import After, Exchange
from gateway.errors import GatewayError, bad_field
from gateway.levers.side_calls import SideCalls, SideTaskKind
from gateway.plan import Plan, Replan
from gateway.policy.catalog import CATALOG
from gateway.policy.compiled import Model
from gateway.policy.levers import Budget, Levers, Step, Trim
from gateway.policy.profiles import EFFORTS
from gateway.records.timeline import now
from gateway.runtime.lru import LRU
from gateway.runtime.offload import on_loop
from gateway.units import parse_duration
from gateway.upstream.candidate import PlannedCandidate
from gateway.upstream.dispatch import Dispatch
from gateway.wire.conversation import Conversation
from gateway.wire.features import is_structured
from gateway.wire.request import Generation

Steps = tuple[Step, ...]

BUDGET_HEADER: Final = CATALOG["budget"].header
_WORTHWHILE_RATIO: Final = 0.97  # a step must save at least 3%
_MARGIN: Final = 1.2  # a prediction is a median, and half of all requests are slower than that
_TOKENS_PER_PASSAGE: Final = 200
_STAGES: Final = ("moderation", "embed", "retrieval", "rerank")
_SHORTEST_CAP: Final = 16

# A model or a rerank that the lever avoids is still measured now and then, to notice its recovery.
_SAMPLE_MODEL_EVERY_S: Final = 0.5
_SAMPLE_RERANK_EVERY_S: Final = 5.0
_LONGEST_SAMPLE_S: Final = 30.0
_SAMPLES: Final = SideTaskKind("A budget's sample", max_per_team=8, max_total=32)


def choose_steps(
    target_s: float, allowed: Sequence[Step], predict: Callable[[Steps], float | None]
) -> Steps:
    """The fewest of the allowed steps that bring the predicted TTFT within its target.

    `predict` gives None for steps that cannot be taken, or when nothing is known.
    """
    taken: Steps = ()
    expected = predict(taken)
    if expected is None:
        return ()
    for step in allowed:
        if expected <= target_s:
            break
        with_step = predict((*taken, step))
        if with_step is not None and with_step < expected * _WORTHWHILE_RATIO:
            taken, expected = (*taken, step), with_step
    # A later step may have made an earlier one needless.
    for step in reversed(taken[:-1]):
        fewer = tuple(other for other in taken if other != step)
        without = predict(fewer)
        if without is not None and without <= max(target_s, expected):
            taken = fewer
    return taken


def _with_steps(levers: Levers, budget: Budget, steps: Steps, prompt_tokens: int) -> Levers:
    """The rule as it would read with these steps taken. No step touches moderation."""
    changes: dict[str, object] = {"speed": "fast"} if "fast_tier" in steps else {}
    if retrieval := levers.retrieval:
        if "skip_rerank" in steps:
            retrieval = retrieval.model_copy(update={"rerank": None})
        if "fewer_passages" in steps:
            halved = {
                name: max(1, getattr(retrieval, name) // 2) for name in ("top_k", "candidates")
            }
            retrieval = retrieval.model_copy(update=halved)
        changes["retrieval"] = retrieval
    if "lower_effort" in steps:
        changes["max_effort"] = min(budget.effort, levers.max_effort or "max", key=EFFORTS.index)
    if "trim" in steps:
        trim = levers.trim or Trim()
        # A power of two, so that the cut stays put as the conversation grows.
        limit = budget.max_input_tokens or 2 ** max(prompt_tokens.bit_length() - 1, 1)
        changes["trim"] = trim.model_copy(
            update={"max_input_tokens": min(limit, trim.max_input_tokens or limit)}
        )
    return levers.model_copy(update=changes)


class BudgetLever:
    def __init__(
        self,
        dispatch: Dispatch,
        side_calls: SideCalls,
        replan: Replan,
        avoids: Callable[[Plan[Generation], Model], str | None],
    ) -> None:
        self._dispatch = dispatch
        self._side_calls = side_calls
        self._fleet = dispatch.fleet
        self._replan = replan
        self._avoids = avoids
        self._stage_s: LRU[tuple[str | None, str], deque[float]] = LRU(8192)
        self._sampled_at: LRU[object, float] = LRU(8192)
        self._is_fast: LRU[int, bool] = LRU(100_000)  # by conversation
        self._being_sampled: set[tuple[str, str | None]] = set()  # models, each with an effort

    def apply(self, exchange: Exchange, plan: Plan[Generation]) -> Plan[Generation]:
        """Return the plan to carry out: this one, or a quicker one if this would miss."""
        record, budget = exchange.record, plan.levers.budget
        only_observes = plan.dry_run is not None and not (budget and budget.steps)
        if plan.dry_run and only_observes:
            budget = plan.dry_run.levers.budget
        if budget is None and BUDGET_HEADER not in exchange.client.headers:
            return plan
        budget = budget or Budget()
        target_s = min(filter(None, (budget.ttft, _target_from_header(exchange))), default=None)
        record.budget_ms = target_s and round(target_s * 1000, 3)
        exchange.after(After.MEASURE, self._learn)
        if only_observes or not budget.steps:
            return plan
        tier: Steps = ()  # the step, if the conversation has taken it already
        may_change_tier = "fast_tier" in budget.steps and not plan.levers.speed
        conversation, has_begun = _conversation_of(plan) if may_change_tier else (0, False)
        if has_begun:  # a change of tier would lose its cache
            may_change_tier = False
            if self._is_fast.get(conversation):
                tier, fast = ("fast_tier",), _with_steps(plan.levers, budget, ("fast_tier",), 0)
                exchange.set_plan(plan := self._replan(plan, fast, None))
        full = self._dispatch.unplaced(plan)
        variants: dict[Steps, PlannedCandidate | None] = {(): full}

        def predict(steps: Steps) -> float | None:
            if steps not in variants:
                variants[steps] = self._variant(full, budget, steps)
            variant = variants[steps]
            if variant is None:
                return None
            variant.measure_prompt()
            return on_loop(partial(self._predict, exchange, variant, full))

        # The fast tier changes no answer, so it is tried first.
        allowed: list[Step] = ["fast_tier"] if may_change_tier else []
        allowed += [step for step in budget.steps if step not in ("fast_tier", "lower_cap")]
        steps = choose_steps(target_s, allowed, predict) if target_s else ()
        if may_change_tier:
            self._is_fast.put(conversation, "fast_tier" in steps)
        if "skip_rerank" in steps and self._is_due((record.rule, "rerank"), _SAMPLE_RERANK_EVERY_S):
            steps = tuple(step for step in steps if step != "skip_rerank")  # to time it again
        expected_s, chosen = predict(steps), variants[steps]
        if chosen and budget.total and "lower_cap" in budget.steps and expected_s is not None:
            chosen, steps = self._capped_for_total(chosen, steps, budget.total - expected_s)
        if not (chosen and (steps := tier + steps)):
            return plan
        exchange.set_plan(chosen.plan)
        reason = f"{(predict(()) or 0) * 1000:.0f} ms to the first token was predicted"
        exchange.decide("budget", "+".join(steps), reason)
        record.degraded = [step for step in steps if step != "fast_tier"]
        exchange.is_second_best |= bool(record.degraded)
        if (chosen.model, chosen.mode) != (full.model, full.mode):
            exchange.after(
                After.SHARE, partial(self._start_sample, full, chosen.plan, target_s or 0)
            )
        return chosen.plan

    def _variant(
        self, full: PlannedCandidate, budget: Budget, steps: Steps
    ) -> PlannedCandidate | None:
        """The request with these steps taken, or None if they cannot be."""
        plan, size = full.plan, full.prompt.size // 4 if full.prompt else 0
        name = plan.levers.faster_model if "faster_model" in steps else None
        model = plan.policy.models.get(name or "")
        if model and self._avoids(plan, model):
            return None
        try:
            variant = self._replan(plan, _with_steps(plan.levers, budget, steps, size), model)
        except GatewayError:  # that model cannot take it, or it cannot be trimmed so far
            return None
        if "fast_tier" in steps and not variant.has_fast_tier:
            return None
        return self._dispatch.unplaced(variant)

    def _capped_for_total(
        self, variant: PlannedCandidate, steps: Steps, decode_s: float
    ) -> tuple[PlannedCandidate, Steps]:
        """Lower the cap to as many tokens as the model can write in `decode_s`."""
        plan = variant.plan
        if is_structured(plan.origin.request):
            return variant, steps  # JSON or a tool call that is cut short is useless
        rate = on_loop(lambda: self._fleet.speed(plan.model, variant.mode).decode_tps)
        cap = max(int(rate * decode_s), _SHORTEST_CAP) if rate else None
        if cap is None or any(
            n and n <= cap for n in (plan.levers.max_tokens, plan.request.output_limit())
        ):
            return variant, steps
        levers = plan.levers.model_copy(update={"max_tokens": cap})
        capped = self._replan(plan, levers, plan.model if "faster_model" in steps else None)
        return self._dispatch.unplaced(capped), (*steps, "lower_cap")

    def _predict(
        self, exchange: Exchange, variant: PlannedCandidate, full: PlannedCandidate
    ) -> float | None:
        model_s = self._model_s(variant)
        if model_s is None and (model_s := self._model_s(full)) is not None:
            model_s /= 4  # it has never been measured: assume it is fast, so that it gets tried
        if model_s is None:
            return None
        levers, record = variant.plan.levers, exchange.record
        if queue := self._fleet.queue(variant.model, variant.replica):
            model_s += queue.expected_wait_s(is_batch=record.priority == "batch")
        check_s, search_s = self._preparation_s(record.rule, levers)
        spent_s = now() - exchange.timeline.arrived
        if levers.moderation and levers.moderation.mode == "speculative":
            return spent_s + max(check_s, search_s + model_s)
        return spent_s + max(check_s, search_s) + model_s

    def _model_s(self, variant: PlannedCandidate) -> float | None:
        retrieval = variant.plan.levers.retrieval
        tokens = variant.uncached_tokens + (
            retrieval.top_k * _TOKENS_PER_PASSAGE if retrieval else 0
        )
        seconds = self._fleet.speed(variant.plan.model, variant.mode).predict(
            tokens, self._fleet.clock()
        )
        return None if seconds is None else seconds * _MARGIN

    def _preparation_s(self, rule: str | None, levers: Levers) -> tuple[float, float]:
        """The expected seconds of moderation, and of retrieval with its rerank."""

        def usual(stage: str) -> float:
            """The median, or the latest time if that is lower, so that a recovery shows at once."""
            recent = self._stage_s.get((rule, stage)) or [0.0]
            return min(sorted(recent)[len(recent) // 2], recent[-1])

        retrieval = levers.retrieval
        search_s = usual("embed") + usual("retrieval") if retrieval else 0.0
        rerank_s = usual("rerank") if retrieval and retrieval.rerank else 0.0
        return usual("moderation") if levers.moderation else 0.0, search_s + rerank_s

    def _learn(self, exchange: Exchange) -> None:
        """Record whether the budget was met, and remember how long each stage took."""
        record = exchange.record
        if record.budget_ms and record.outcome != "blocked":
            waited_ms = record.ttft_ms or record.total_ms or 0
            if record.ttft_ms or record.outcome == "error" or waited_ms > record.budget_ms:
                record.budget_met = bool(record.ttft_ms) and waited_ms <= record.budget_ms
        for stage in _STAGES:
            if stage in record.stages_ms:
                recent = self._stage_s.get((record.rule, stage)) or deque(maxlen=3)
                recent.append(record.stages_ms[stage] / 1000)
                self._stage_s.put((record.rule, stage), recent)
                self._sampled_at.put((record.rule, stage), self._fleet.clock())

    def _is_due(self, key: object, every_s: float) -> bool:
        at, last = self._fleet.clock(), self._sampled_at.get(key)
        if last is None or at - last >= every_s:
            self._sampled_at.put(key, at)
            return True
        return False

    def _start_sample(
        self, full: PlannedCandidate, served: Plan[Generation], target_s: float, exchange: Exchange
    ) -> None:
        """Time the model that was avoided, with a copy of the request that ends at its first token.

        Full quality then returns when the backend recovers, and no user waits to find that out.
        """
        plan, key = full.plan, (full.model.name, full.mode)
        if exchange.record.outcome != "ok" or key in self._being_sampled:
            return
        timeout_s = min(target_s * 1.5, _LONGEST_SAMPLE_S)  # by then it has clearly missed

        async def sample() -> None:
            try:
                with contextlib.suppress(GatewayError, TimeoutError):
                    await self._side_calls.call_for(
                        exchange, plan, "budget", timeout_s, until_answer=True
                    )
            finally:
                self._being_sampled.discard(key)

        if self._is_due(key, _SAMPLE_MODEL_EVERY_S):
            plan.take_passages_of(served)
            if self._side_calls.start(_SAMPLES, exchange.team, sample):
                self._being_sampled.add(key)


def _conversation_of(plan: Plan[Generation]) -> tuple[int, bool]:
    """A key that is the same in every turn, and whether the model has answered in it before."""
    request = plan.origin.request
    if not isinstance(request, Conversation):
        return 0, False
    turns = request.items[request.opening_length() :]
    opening = list(takewhile(lambda turn: request.role_of(turn) != "assistant", turns))
    has_begun = len(opening) < len(turns) or request.continues_stored_state
    return hash((plan.team, *map(request.text_of_item, opening))), has_begun


def _target_from_header(exchange: Exchange) -> float | None:
    asked = exchange.client.headers.get(BUDGET_HEADER)
    try:
        return parse_duration(asked.decode("latin-1").removeprefix("ttft=")) if asked else None
    except ValueError:
        raise bad_field(BUDGET_HEADER.decode(), "must be a duration such as 500ms") from None
