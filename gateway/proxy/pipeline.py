"""The request path, top to bottom: admit, plan, limit, prepare, call, relay, record."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, TypeVar

from gateway.core.client import Client, Ticker
from gateway.core.exchange import After, Callback, Exchange
from gateway.core.responder import Responder
from gateway.errors import NO_RETRY, GatewayError, drop_traceback, overloaded
from gateway.jobs.queue import JobQueue, is_waiting_its_turn
from gateway.levers.budget import BUDGET_HEADER, BudgetLever
from gateway.levers.cache import CacheLookup, ResponseCache
from gateway.levers.moderation.lever import ModerationLever
from gateway.levers.prefetch.lever import PrefetchLever
from gateway.levers.prefetch.work import PrefetchedWork
from gateway.levers.retrieval.lever import RetrievalLever
from gateway.limits.admission import authenticate, read_request
from gateway.limits.bodies import BodyBudget
from gateway.limits.limiter import Limiter, charge_request
from gateway.observers import Observer
from gateway.plan import Plan
from gateway.policy.compiled import Policy
from gateway.policy.levers import Levers
from gateway.policy.live import LivePolicy
from gateway.policy.match import LABEL_HEADER
from gateway.proxy.matching import choose_rule, take_label
from gateway.proxy.model_call import ModelCall
from gateway.proxy.planner import Planner, model_for
from gateway.records.timeline import now
from gateway.resources.forwarding import count_tokens, forward, forward_to_owner
from gateway.resources.handler import Resources
from gateway.resources.moderation import compact, withhold_flagged
from gateway.resources.ownership import Owners
from gateway.resources.routes import AnthropicResourceRequest, ResourceRequest, ResourceRoute
from gateway.resources.stored_responses import StoredResponses
from gateway.settings import Settings
from gateway.store.buffered import BufferedStore
from gateway.trials.enrolment import Enrolment
from gateway.upstream.attempt import Attempt
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.recognition import Recogniser
from gateway.upstream.retries import NO_SUCH_ROUTE
from gateway.wire.apis import TOKEN_COUNTS
from gateway.wire.chat.request import ChatRequest
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation, Request
from gateway.wire.responses.request import CompactRequest, InputTokensRequest, ResponsesRequest
from gateway.wire.responses.writer import empty_response, events_of, response_of
from gateway.wire.sse import named_frame
from gateway.wire.stored_ids import named_ids

R = TypeVar("R", bound=Request)

# Returns whether moderation has cleared the text so far, and raises if it never will.
OutputCheck = Callable[[], Awaitable[bool]]

_PREFETCH_ROUTE: Final = "/gateway/prefetch"
_WARM_UP_ROUTE: Final = "/gateway/warm-up"
_STATEFUL_APIS: Final = ("responses", "messages")


class Observers:
    """A pipeline's observers. A request pays only for the methods that they override."""

    def __init__(self) -> None:
        self._observers: list[Observer] = []
        self._hooks: _Hooks | None = None

    def append(self, *observers: Observer) -> None:
        self._observers += observers
        self._hooks = None

    def hooks_for(self, policy: Policy) -> "_Hooks":
        if self._hooks is None or self._hooks.policy is not policy:
            self._hooks = _Hooks(policy, [o for o in self._observers if o.is_wanted(policy)])
        return self._hooks


class _Hooks:
    def __init__(self, policy: Policy, observers: list[Observer]) -> None:
        self.policy = policy
        self.began = _overridden("began", observers)
        self.wants_answer = _overridden("wants_answer", observers)
        self.finished = _overridden("finished", observers)


def _overridden(name: str, observers: list[Observer]) -> list[Callback]:
    methods = [getattr(observer, name) for observer in observers]
    return [m for m in methods if getattr(m, "__func__", None) is not getattr(Observer, name)]


@dataclass
class Pipeline:
    """Runs each request through the services that `server/worker.py` has built."""

    settings: Settings
    policy: LivePolicy
    store: BufferedStore
    observers: Observers
    silence_ticker: Ticker
    bodies: BodyBudget
    limiter: Limiter
    planner: Planner
    trials: Enrolment
    cache: ResponseCache
    budget: BudgetLever
    moderation: ModerationLever
    retrieval: RetrievalLever
    prefetch: PrefetchLever
    prefetched: PrefetchedWork
    jobs: JobQueue
    dispatch: Dispatch
    recogniser: Recogniser
    owners: Owners
    stored_responses: StoredResponses
    resources: Resources

    def handle(self, client: Client, dialect: type[Request]) -> Coroutine[Any, Any, Exchange]:
        """Answer a request to a model."""
        return self._run(client, dialect, f"/v1{dialect.path}", None)

    async def _run(
        self,
        client: Client,
        dialect: type[Request],
        route: str,
        other_work: Callable[[Responder], Awaitable[None]] | None,
    ) -> Exchange:
        """The first step and the last: however a request ends, it is answered and recorded."""
        exchange = Exchange(client, dialect, self.policy.current, route)
        responder, hooks = Responder(exchange), self.observers.hooks_for(exchange.policy)
        failure: BaseException | None = None
        try:
            authenticate(exchange, self.settings)
            for began in hooks.began:
                began(exchange)
            if client.cycle and client.cycle.is_shed:
                raise overloaded()
            if other_work:
                await other_work(responder)
            else:
                await self._answer(responder)
        except (Exception, asyncio.CancelledError) as error:
            failure = error
        try:
            try:
                if failure:
                    await responder.fail(failure)
                    drop_traceback(failure)
            finally:
                exchange.run_callbacks(After.OBSERVE, hooks.finished)
                if not (client.job_of and is_waiting_its_turn(exchange)):
                    self.store.add_record(exchange.record)
            if exchange.attempt and exchange.attempt.is_open:
                await exchange.attempt.drain()
        finally:
            exchange.close()
        return exchange

    async def _answer(self, responder: Responder) -> None:
        exchange = responder.exchange

        # Admit and plan.
        request = await read_request(responder, exchange.dialect, self.settings, self.bodies)
        if exchange.record.streamed and not exchange.client.prefers_async:
            exchange.client.watch_silence(self.silence_ticker, responder.break_silence)
        any_plan = await self._plan(exchange, request)
        levers, plan = any_plan.levers, any_plan.as_generation()
        if plan and _becomes_job(exchange, levers) and await self.jobs.accept(responder, plan):
            return

        # Limit. The look-ups start first, to share the limiter's one round trip to Redis.
        lookup = await self.cache.look_up(exchange, plan) if plan and levers.cache else None
        if plan and levers.prefetch and self.prefetched.is_shared:
            self.prefetch.look_ahead(exchange, plan)
        if plan and levers.prefetch and levers.prefetch.warm_typed:
            self.prefetch.forget_draft(plan)
        await charge_request(exchange, request, self.limiter)

        if plan and not levers.timeout:
            await self._generate_in_any_api(responder, plan, lookup)
            return
        if plan:
            work = self._generate_in_any_api(responder, plan, lookup)
        elif isinstance(request, TOKEN_COUNTS):
            work = count_tokens(responder, any_plan, self.dispatch)
        elif isinstance(request, CompactRequest):
            work = compact(responder, any_plan, self.dispatch, self.owners, self.moderation)
        else:
            work = forward(responder, any_plan, self.dispatch)
        await (_within_deadline(levers.timeout, exchange, work) if levers.timeout else work)

    async def _plan(self, exchange: Exchange, request: R) -> Plan[R]:
        """Choose the rule and its levers, and let the planner apply them."""
        policy, record, team, offload = (
            exchange.policy,
            exchange.record,
            exchange.team,
            exchange.offload,
        )
        headers = exchange.client.headers
        if LABEL_HEADER in headers or "metadata" in request.body:
            record.label = take_label(request, headers)
        model = asked = model_for(policy, request)
        rules, replica = policy.rules_for(team, asked), None
        rule = rules[0]
        if len(rules) > 1:
            rule = await offload.run(partial(choose_rule, rules, request, headers, record))
        levers, record.rule, record.model = rule.levers, rule.name, asked.name or None
        if levers.priority == "batch":
            record.priority = "batch"
        if isinstance(request, ResponsesRequest) and (
            levers.store_responses or "responses" in policy.lacked_apis
        ):
            await self.stored_responses.restore(exchange, request, asked, levers.store_responses)
            offload = exchange.offload  # the earlier turns may have made it large
        if offload.is_large:
            named = await offload.run(partial(named_ids, request.body))
        else:
            named = named_ids(request.body)
        if named:
            model, replica = await self.owners.route(exchange, request, named, asked)
        if levers.trial or self.trials.ledger.stops.runs:
            levers = self.trials.levers_for(exchange, rule, request)
        if (levers.trim or levers.mode == "observe") and isinstance(request, Conversation):
            levers = await self.planner.trim.work_ahead(exchange, request, levers)
        started = now()
        if levers.stream and _has_no_use_for_a_stream(exchange, levers):
            levers = levers.model_copy(update={"stream": None})
        holder, timeline = None if model is asked else model, exchange.timeline
        if offload.is_large:
            asking = (policy, team, levers, asked, request, timeline, headers, holder)
            plan = await offload.run(partial(self.planner.plan, *asking))
        else:
            plan = self.planner.plan(
                policy, team, levers, asked, request, timeline, headers, holder
            )
        plan.pinned_replica = replica
        exchange.set_plan(plan)
        timeline.worked(started)
        return plan

    async def _generate_in_any_api(
        self, responder: Responder, plan: Plan[Generation], lookup: CacheLookup | None
    ) -> None:
        """If a server proves to lack the API that it was sent, start over and translate."""
        exchange = responder.exchange
        try:
            await self._generate(responder, plan, lookup)
            return
        except GatewayError as error:
            failure, attempt = error, exchange.attempt
            if attempt is None or attempt.status not in NO_SUCH_ROUTE:
                raise
        if not await self.recogniser.has_found_lacking(attempt.model, attempt.plan.request.api):
            raise failure
        drop_traceback(failure)
        exchange.policy, exchange.attempt = self.policy.current, None
        await self._generate(responder, await self._plan(exchange, plan.origin.request), None)

    async def _generate(
        self, responder: Responder, asked: Plan[Generation], lookup: CacheLookup | None
    ) -> None:
        exchange, moderation, plan = responder.exchange, self.moderation, asked
        if lookup and await self.cache.answer(responder, lookup, moderation.check_request):
            return
        if asked.levers.budget or asked.dry_run or BUDGET_HEADER in exchange.client.headers:
            plan = await exchange.offload.run(partial(self.budget.apply, exchange, asked))
        for wants_answer in self.observers.hooks_for(exchange.policy).wants_answer:
            exchange.keeps_answer |= bool(wants_answer(exchange))
        if plan.dry_run:
            exchange.alongside(moderation.dry_run(exchange, plan.dry_run))
            exchange.alongside(self.retrieval.dry_run(exchange, plan.dry_run))

        # Prepare and call. Moderation runs beside retrieval and, if speculative, beside the call.
        is_moderated = plan.levers.moderation is not None
        if is_moderated and moderation.may_speculate(plan):
            calling = self._retrieve_and_call(responder, asked, plan)
            attempt = await moderation.beside(responder, plan, calling)
        else:
            if is_moderated or plan.levers.retrieval:
                await moderation.beside(responder, plan, self.retrieval.apply(responder, plan))
            attempt = await self._call_model(responder, asked, plan)

        # Relay.
        check = moderation.output_screen(exchange, plan, attempt.reply) if is_moderated else None
        sent = attempt.plan.request
        if sent.api in _STATEFUL_APIS or "audio" in sent.body:  # Chat stores only spoken answers
            self.owners.follow_reply(responder, attempt, once_cleared=check is not None)
        if exchange.record.streamed:
            await _relay_stream(responder, attempt, check)
        else:
            await _relay_document(responder, attempt, check)

    async def _retrieve_and_call(
        self, responder: Responder, asked: Plan[Generation], plan: Plan[Generation]
    ) -> Attempt:
        await self.retrieval.apply(responder, plan)
        return await self._call_model(responder, asked, plan)

    async def _call_model(
        self, responder: Responder, asked: Plan[Generation], plan: Plan[Generation]
    ) -> Attempt:
        """Return the attempt to relay. For a client that does not stream, it has been read."""
        exchange, dispatch, started = responder.exchange, self.dispatch, now()
        if (offload := exchange.offload).is_large:
            first = await offload.run(partial(dispatch.candidate_for, plan, offload))
        else:
            first = dispatch.candidate_for(plan)
        exchange.timeline.worked(started)
        call = ModelCall(responder, asked, first, dispatch, self.planner)
        attempt = await dispatch.run(call)
        if call.shows_unexpected_reasoning(attempt):
            attempt = await call.with_room_to_reason(attempt)
        if exchange.record.hedged:
            outcome = "won" if attempt.is_hedge else "lost"
            exchange.decide("hedge", outcome, f"a second call was sent, and {outcome}")
        return attempt

    # The other routes, which take only some of those steps.

    async def handle_prefetch(self, client: Client) -> None:
        async def prefetch(responder: Responder) -> None:
            request = await read_request(
                responder, ChatRequest, self.settings, self.bodies, will_stream=False
            )
            await self.prefetch.handle(responder, await self._plan(responder.exchange, request))

        await self._run(client, ChatRequest, _PREFETCH_ROUTE, prefetch)

    async def handle_warm_up(self, client: Client) -> None:
        """A socket's `generate: false`, which no model reads until a request continues it."""

        async def acknowledge(responder: Responder) -> None:
            exchange = responder.exchange
            request = await read_request(responder, InputTokensRequest, self.settings, self.bodies)
            await self._plan(exchange, request)
            await charge_request(exchange, request, self.limiter)
            *opening, last = map(named_frame, events_of(empty_response(request.body)))
            await responder.end_stream(b"".join(opening), last)

        await self._run(client, InputTokensRequest, _WARM_UP_ROUTE, acknowledge)

    async def handle_stored_response(self, client: Client, response_id: str, action: str) -> None:
        async def look_up(responder: Responder) -> None:
            if response_of(response_id):
                await self.stored_responses.answer(responder, response_id, action)
                return
            owner = await self.owners.find(responder.exchange.team, response_id)
            client.watch()
            screen = partial(withhold_flagged, responder.exchange, self.moderation)
            await forward_to_owner(
                responder, self.owners, owner, response_id, action, self.dispatch, screen
            )

        await self._run(client, ResponsesRequest, f"/v1/responses/{{id}}{action}", look_up)

    async def handle_resource(
        self, client: Client, route: ResourceRoute, ids: dict[str, str]
    ) -> None:
        is_anthropics = b"anthropic-version" in client.headers
        dialect = AnthropicResourceRequest if is_anthropics else ResourceRequest
        work = partial(self.resources.handle, route=route, ids=ids)
        await self._run(client, dialect, f"/v1{route.path}", work)


async def _relay_stream(responder: Responder, attempt: Attempt, check: OutputCheck | None) -> None:
    """Most tokens never pass through this loop: it waits in `relay_directly` while they flow."""
    reply = attempt.reply
    while not reply.ended:
        if reply.frames and (check is None or await check()):
            await responder.write(reply.take_frames())
            if check is None and await attempt.relay_directly(responder.direct_writer()):
                continue
        await attempt.read_events()
    if reply.was_cut_off:
        attempt.close()
    if check:
        await check()
    await responder.end_stream(reply.take_frames(), reply.last_frame)


async def _relay_document(
    responder: Responder, attempt: Attempt, check: OutputCheck | None
) -> None:
    if attempt.reply.was_cut_off:
        attempt.close()
    if check:
        await check()
    started = now()
    body = attempt.document_bytes()
    responder.exchange.timeline.worked(started)
    await responder.answer_json(200, body)


def _becomes_job(exchange: Exchange, levers: Levers) -> bool:
    return exchange.client.prefers_async and levers.jobs


def _has_no_use_for_a_stream(exchange: Exchange, levers: Levers) -> bool:
    """Nobody watches a job or a prefetch, so a rule that requires a stream does not apply."""
    is_job = exchange.client.job_of or _becomes_job(exchange, levers)
    return bool(is_job) or exchange.record.route == _PREFETCH_ROUTE


async def _within_deadline(
    timeout_s: float, exchange: Exchange, work: Coroutine[Any, Any, None]
) -> None:
    """One deadline, from arrival, spans the queue, every attempt and the whole answer."""
    try:
        if (left_s := timeout_s - (now() - exchange.timeline.arrived)) <= 0:
            work.close()  # the backlog used it all up, so nothing is sent
            raise TimeoutError
        async with asyncio.timeout(left_s):
            await work
    except TimeoutError:
        message = f"The request did not finish within its deadline of {timeout_s:g} s."
        raise GatewayError(504, "deadline_exceeded", message, headers=NO_RETRY) from None
