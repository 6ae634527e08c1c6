"""Making a pair: the other arm answers a request too, and the two answers are compared.

This happens after the client has its answer. A sampled request that gives no pair is counted by its
cause, so that a trial with no evidence can say why.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import cast

from gateway.core.exchange import Exchange
from gateway.errors import GatewayError
from gateway.levers.fit import answer_tokens_on
from gateway.levers.retrieval.lever import RetrievalLever
from gateway.levers.side_calls import SideCalls, SideTaskKind, TokenReservation
from gateway.plan import Plan
from gateway.policy.compiled import Model
from gateway.policy.levers import Levers, Trial
from gateway.records import measures
from gateway.records.measures import AT_THE_LIMIT
from gateway.records.record import Record, extra_call
from gateway.records.timeline import Timeline
from gateway.store.base import StoreError
from gateway.store.texts import Side, TrialPair, TrialPairStore
from gateway.trials.arms import CONTROL, ON, ArmLevers, conversation_key
from gateway.trials.evidence import (
    BUSY,
    JUDGE_AWAY,
    JUDGE_NEVER_IDLE,
    JUDGE_SLOW,
    NO_LEVER_ACTED,
    NOT_REPEATABLE,
    OTHER_ARM_FAILED,
    OUT_OF_TOKENS,
    REPEAT,
    SECOND_BEST,
    STORE_AWAY,
)
from gateway.trials.judge import (
    REPLY_TOKENS,
    ComparableAnswer,
    Judge,
    JudgeError,
    model_judge,
    url_judge,
)
from gateway.trials.trial import PendingPair, TeamTrial
from gateway.upstream.attempt import Attempt
from gateway.upstream.retries import may_send_a_copy
from gateway.upstream.services import ServiceError, Services
from gateway.wire.answers import answer_in
from gateway.wire.chat.request import ChatRequest
from gateway.wire.content import estimate_tokens
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.reply import Reply
from gateway.wire.request import Generation, Request

JUDGE_TIMEOUT_S = 60.0
PROBE_JUDGE_EVERY_S = 2.0

_COMPARISONS = SideTaskKind("A trial's comparison", max_per_team=8, max_total=32)
_USUAL_COMPLETION_TOKENS = 1000
_JUDGE_TOKENS = 400  # its instructions and its usual reply
_JUDGE_TOKENS_WITH_REASONING = 16_384
_MAX_SHOWN_TO_JUDGE = 16_000  # tokens of the request
# A failing judge may share the clients' server, so it rests this many times as long as it took.
_PAUSE_PER_PROBE = 4
_PAIRS_OF_A_CONVERSATION = 4  # beyond these, fewer and fewer of its requests are compared


class PairMaker:
    def __init__(
        self,
        data_dir: Path,
        side_calls: SideCalls,
        services: Services,
        retrieval: RetrievalLever,
        make_plan: Callable[..., Plan[Request]],
    ) -> None:
        """`make_plan` comes from a separate planner, so that the live one learns nothing here."""
        self._side_calls = side_calls
        self._stored = TrialPairStore(data_dir)
        self._services = services
        self._retrieval = retrieval
        self._make_plan = make_plan

    def start(self, trial: TeamTrial, arms: ArmLevers, exchange: Exchange, served: Attempt) -> None:
        """Begin a pair in the background, for a sampled request that a model has answered."""
        record, plan = exchange.record, served.plan
        # After a failover, or a step of a budget that both arms have, the answer does not show what
        # the arm's levers do.
        is_own_step = record.degraded and arms.control.budget is None
        pair = partial(self._pair, trial, arms, exchange, served)
        if plan.is_as_sent or (exchange.is_second_best and not is_own_step):
            trial.skip_pair(SECOND_BEST)
        elif not self._side_calls.start(_COMPARISONS, exchange.team, pair):
            _skip_for_delay(trial)

    async def _pair(
        self, trial: TeamTrial, arms: ArmLevers, exchange: Exchange, served: Attempt
    ) -> None:
        design, request = trial.design, served.plan.origin.request
        is_probe = design.spec.compare.judge is not None and trial.probe_judge_at is not None
        if is_probe and time.monotonic() < (trial.probe_judge_at or 0):
            return trial.skip_pair(JUDGE_AWAY)
        if not await exchange.offload.run(partial(_may_repeat, request)):
            return trial.skip_pair(NOT_REPEATABLE)
        conversation = conversation_key(request, by_user=design.is_by_user)
        if not is_probe and _has_enough_pairs(trial, conversation):
            return trial.skip_pair(REPEAT)
        other = await self._plan_other_arm(trial, arms, exchange, served.plan)
        if other is None:
            return trial.skip_pair(NO_LEVER_ACTED)
        _time_request(trial, exchange.record)
        expected = await exchange.offload.run(partial(expected_tokens, exchange, other))
        # The judge's tokens are set aside now, or only pairs that need no judge would be finished.
        async with self._reserved(trial, expected + _judge_tokens(trial, exchange)) as tokens:
            if tokens is None:
                return trial.skip_pair(OUT_OF_TOKENS)
            judge = self._judge(design.spec, exchange, tokens)
            if judge and is_probe:
                return await self._probe(trial, judge, served)
            if (pair := trial.begin_pair(conversation)) is None:
                return _skip_for_delay(trial)
            try:
                answering = self._second_answer(trial, exchange, other)
                if second := await tokens.charge(answering, expected):
                    on, control = (
                        (served, second) if exchange.record.arm == ON else (second, served)
                    )
                    await self._compare(trial, exchange, judge, pair, on, control)
            finally:
                trial.end_pair(pair)

    @contextlib.asynccontextmanager
    async def _reserved(
        self, trial: TeamTrial, amount: int
    ) -> AsyncIterator[TokenReservation | None]:
        """Gives None if the tokens of this hour, or of the whole trial, are used up."""
        per_hour, tokens = trial.design.spec.compare.tokens_per_hour, None
        can_afford = trial.can_afford(amount)
        trial.reserved_tokens += amount
        try:
            if can_afford:
                try:
                    tokens = await self._side_calls.reserve(trial.design.id, amount, per_hour)
                except StoreError:
                    trial.skip_pair(STORE_AWAY)
                    raise
            async with tokens or contextlib.nullcontext():
                yield tokens
        finally:
            trial.reserved_tokens -= amount
            trial.unsaved.tokens += tokens.used if tokens else 0
            trial.has_unsaved = True

    async def _plan_other_arm(
        self, trial: TeamTrial, arms: ArmLevers, exchange: Exchange, served: Plan[Generation]
    ) -> Plan[Generation] | None:
        """None if the levers leave this request as it is."""
        design, is_on = trial.design, exchange.record.arm == ON
        if is_on and not design.has_acted(served):
            return None
        levers = (arms.control if is_on else arms.on).model_copy(update={"stream": None})
        try:
            planning = partial(self._plan, exchange, levers, *served.origin, served.headers)
            other = await exchange.offload.run(planning)
        except GatewayError:
            return None
        if levers.retrieval == served.levers.retrieval:
            other.take_passages_of(served)
        else:
            await self._retrieval.dry_run(exchange, other)
        is_same = other.model is served.model and other.request.body == served.request.body
        if is_same and is_on and trial.sampled_share:
            # It was wrongly counted as changed, as were the unsampled requests that it stands for.
            trial.add_changed(-1 / trial.sampled_share)
        if is_same or not (is_on or design.has_acted(other)):
            return None
        if other.request.api == "responses":
            other.request.body["store"] = False  # nobody will ever continue from it
        return other

    def _plan(
        self,
        exchange: Exchange,
        levers: Levers,
        model: Model,
        request: Generation,
        headers: Mapping[bytes, bytes],
    ) -> Plan[Generation]:
        policy, timeline = exchange.policy, Timeline.unrecorded()
        plan = self._make_plan(policy, exchange.team, levers, model, request, timeline, headers)
        return cast("Plan[Generation]", plan)

    async def _second_answer(
        self, trial: TeamTrial, exchange: Exchange, other: Plan[Generation]
    ) -> Attempt | None:
        """A failure does not count as a loss, since a client's request would have failed over."""
        try:
            attempt = await self._side_calls.call_for(exchange, other, "trial")
        except (GatewayError, TimeoutError):
            trial.skip_pair(OTHER_ARM_FAILED)
            raise
        if attempt is None:
            trial.skip_pair(BUSY)
        return attempt

    async def _compare(
        self,
        trial: TeamTrial,
        exchange: Exchange,
        judge: Judge | None,
        pair: PendingPair,
        on: Attempt,
        control: Attempt,
    ) -> None:
        request = on.plan.origin.request
        answers = (
            ComparableAnswer.of(attempt.reply.document(), request) for attempt in (on, control)
        )
        has_failed = trial.run is not None and trial.run.evidence.judge == "failed"
        started = time.monotonic()
        compared = await trial.comparer.compare(judge, request, *answers, must_plant=has_failed)
        pair.compared = compared
        if compared.is_judged or compared.trouble:
            _record_judge_health(trial, compared.trouble, started)
        for name, attempt in ((ON, on), (CONTROL, control)):
            _time_call(trial, name, attempt)
        record, capture = exchange.record, trial.design.rule.levers.capture
        if (
            capture
            and (score := compared.score) is not None
            and (score < 0 or capture.pairs == "all")
        ):
            asked = (record.id, record.at, exchange.team, record.rule or "", request.api)
            sides = side_of(on), side_of(control)
            kept = TrialPair(*asked, request.body, record.trial or "", *sides, score)
            await asyncio.to_thread(self._stored.add, kept, capture.retention)

    # The judge

    async def _probe(self, trial: TeamTrial, judge: Judge, served: Attempt) -> None:
        """See whether a failing judge is back.

        A pair with no opinion counts against the lever, so no pairs are made until it is.
        """
        trial.skip_pair(JUDGE_AWAY)
        started = time.monotonic()
        trial.probe_judge_at = started + JUDGE_TIMEOUT_S
        text = answer_in(served.reply.document())
        try:
            await judge(served.plan.origin.request, text, text)
        except JudgeError as error:
            _record_judge_health(trial, str(error), started)
        else:
            _record_judge_health(trial, None, started)

    def _judge(self, trial: Trial, exchange: Exchange, tokens: TokenReservation) -> Judge | None:
        spec = trial.compare.judge
        if spec is None:
            return None
        if spec.model:
            return model_judge(partial(self._ask_model, spec.model, exchange, tokens))
        url, headers = spec.url, {n: v.get_secret_value() for n, v in spec.headers.items()}
        headers |= {"content-type": "application/json"}

        async def post(payload: Json) -> object:
            assert url
            try:
                return await self._services.post(url, "", headers, payload, JUDGE_TIMEOUT_S)
            except ServiceError as error:
                raise JudgeError(str(error)) from None

        return url_judge(post)

    async def _ask_model(
        self, name: str, exchange: Exchange, tokens: TokenReservation, messages: list[Json]
    ) -> str:
        """A model that spends the cap on reasoning is asked again, with room for that."""
        for cap in (REPLY_TOKENS, _JUDGE_TOKENS_WITH_REASONING):
            reply = await self._call_model(name, exchange, tokens, messages, cap)
            text = answer_in(reply.document())
            if reply.finish_reason not in AT_THE_LIMIT:
                return text
            if text and not (reply.has_reasoning or reply.usage.reasoning):
                break
        return f"{text} (cut off)"  # so that its last word is not taken for its choice

    async def _call_model(
        self,
        name: str,
        exchange: Exchange,
        tokens: TokenReservation,
        messages: list[Json],
        cap: int,
    ) -> Reply:
        question = ChatRequest({"model": name, "messages": messages})
        # The client's beta headers are for its own model.
        forwarded = {n: v for n, v in exchange.forwarded.items() if not n.endswith("-beta")}
        expected = estimate_tokens(encode(messages)) + _JUDGE_TOKENS
        levers = Levers.model_construct(max_tokens=cap)
        used_before = tokens.used
        try:
            plan = self._plan(exchange, levers, exchange.policy.models[name], question, {})
            bill = extra_call("judge", exchange.record)
            call = self._side_calls.call(plan, forwarded, JUDGE_TIMEOUT_S, bill=bill)
            if attempt := await tokens.charge(call, expected):
                return attempt.reply
        except GatewayError as error:
            tokens.used = used_before  # or probing a judge that is down would use up the budget
            raise JudgeError(f"it failed with {error.status} {error.code}") from None
        except TimeoutError:
            raise JudgeError(f"no answer within {JUDGE_TIMEOUT_S:g} s") from None
        raise JudgeError(JUDGE_NEVER_IDLE)


def expected_tokens(exchange: Exchange, other: Plan[Generation]) -> int:
    """About how many tokens it costs to send another plan of the client's request."""
    prompt = exchange.record.input_tokens or estimate_tokens(encode(other.request.body))
    if conversation := other.as_conversation():
        return prompt + answer_tokens_on(other.model, conversation)
    return prompt + (other.request.output_limit() or _USUAL_COMPLETION_TOKENS)


def side_of(attempt: Attempt) -> Side:
    """One side of a pair, as it is stored."""
    moments, took_ms = attempt.moments, None
    if moments.ended and moments.sent:
        took_ms = round((moments.ended - moments.sent) * 1000, 1)
    return Side(attempt.model.name, answer_in(attempt.reply.document()), took_ms)


def _may_repeat(request: Generation) -> bool:
    """Stored state rules out a pair: it was written under one arm, and only one backend has it."""
    if isinstance(request, Conversation) and request.continues_stored_state:
        return False
    return may_send_a_copy(request)


def _skip_for_delay(trial: TeamTrial) -> None:
    trial.skip_pair(JUDGE_SLOW if trial.comparer.judging else BUSY)


def _has_enough_pairs(trial: TeamTrial, conversation: str) -> bool:
    """A conversation counts once however many pairs it has, so more of them are mostly waste."""
    _, later_pairs = trial.run.lately_paired.get(conversation, (0, 0)) if trial.run else (0, 0)
    return random.random() * later_pairs > _PAIRS_OF_A_CONVERSATION


def _judge_tokens(trial: TeamTrial, exchange: Exchange) -> int:
    spec, record = trial.design.spec.compare.judge, exchange.record
    if spec is None or spec.model is None:
        return 0
    shown = min(record.input_tokens or exchange.request_size // 4, _MAX_SHOWN_TO_JUDGE)
    one_call = shown + 2 * (record.output_tokens or _JUDGE_TOKENS) + _JUDGE_TOKENS
    return one_call * (4 if trial.comparer.plants_next else 2)


def _record_judge_health(trial: TeamTrial, trouble: str | None, started: float) -> None:
    now, unsaved = time.monotonic(), trial.unsaved
    pause_s = max(PROBE_JUDGE_EVERY_S, (now - started) * _PAUSE_PER_PROBE)
    trial.probe_judge_at = now + pause_s if trouble else None
    unsaved.judge_trouble, trial.has_unsaved = trouble or "", True
    unsaved.judge_failures += bool(trouble)


def _time_request(trial: TeamTrial, record: Record) -> None:
    """Time a request that the levers act on. In the control, only a pair shows that they would."""
    if measures.is_timed(record):
        trial.arm(record.arm).measure("acted_ttft_ms", [measures.first_token_ms(record)])
        trial.arm(record.arm).measure("acted_total_ms", [record.total_ms])


def _time_call(trial: TeamTrial, arm: str, attempt: Attempt) -> None:
    """Time one side of a pair. With a share of 0%, nothing else shows the levers' speed."""
    moments = attempt.moments
    for name, at in (("call_ttft_ms", moments.first_answer), ("call_total_ms", moments.ended)):
        if at and moments.sent:
            trial.arm(arm).measure(name, [(at - moments.sent) * 1000])
