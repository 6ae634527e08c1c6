"""The request path, top to bottom: admit, plan, limit, prepare, call, relay, record."""

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from gateway.downstream.client import Client
from gateway.errors import NO_RETRY, GatewayError
from gateway.exchange import Exchange
from gateway.jobs.desk import JobDesk, prefers_async
from gateway.observers import Observer
from gateway.phases.admission import Admission
from gateway.phases.budget import BudgetKeeper
from gateway.phases.dispatch import Dispatch
from gateway.phases.forwarding import forward, forward_to_owner
from gateway.phases.ownership import Owners
from gateway.phases.prefetch import Prefetcher
from gateway.phases.preparation import Preparation
from gateway.phases.relay import relay_document, relay_stream
from gateway.phases.response_cache import ResponseCache
from gateway.planning import Planner, model_for
from gateway.policy.levers import Levers
from gateway.policy.live import LivePolicy
from gateway.settings import Settings
from gateway.state import State
from gateway.timing.timeline import now
from gateway.upstream.attempt import Attempt
from gateway.upstream.fleet import Fleet
from gateway.upstream.pool import Pool
from gateway.upstream.services import PoolTransport, Services
from gateway.wire.chat.request import ChatRequest
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation, Request
from gateway.wire.responses.request import ResponsesRequest

_PREFETCH = "/gateway/prefetch"


class Pipeline:
    def __init__(self, settings: Settings, policy: LivePolicy, pool: Pool, state: State) -> None:
        self.observers: list[Observer] = []
        self.services = Services(PoolTransport(pool))
        self.fleet = Fleet(settings, pool)
        self.planner = Planner()
        self.preparation = Preparation(self.services, state.books, state.commons)
        self.budgets = BudgetKeeper(self.fleet, self.planner)
        self.jobs = JobDesk(settings, state.jobs)
        self._settings = settings
        self._policy = policy
        self._books = state.books
        self._has_peers = state.commons.is_shared
        self._admission = Admission(settings, state.limiter)
        self._owners = Owners(state.books)
        self._cache = ResponseCache(settings.cache_size, state.commons)
        self._prefetcher = Prefetcher(self.fleet, self.planner, self.preparation, self._admission)

    async def handle(self, client: Client, dialect: type[Request]) -> None:
        """Answer a request to a model."""
        await self._run(client, dialect, f"/v1{dialect.path}", self._answer)

    async def _run(
        self,
        client: Client,
        dialect: type[Request],
        route: str,
        work: Callable[[Exchange], Awaitable[None]],
    ) -> None:
        """The first step and the last: however `work` ends, it is answered and recorded."""
        exchange = Exchange(client, dialect, self._policy.current, route)
        try:
            try:
                self._admission.authenticate(exchange)
                for observer in self.observers:
                    observer.began(exchange)
                await work(exchange)
            except (Exception, asyncio.CancelledError) as error:
                await exchange.fail(error)
            finally:
                for observer in self.observers:
                    observer.finished(exchange)
                if not _will_be_retried(exchange):
                    self._books.add_record(exchange.record)
            if exchange.attempt:
                await exchange.attempt.release()
        finally:
            exchange.close()

    async def _answer(self, exchange: Exchange) -> None:
        # Admit and plan.
        request = await self._admission.read(exchange)
        levers = await self._plan(exchange, request)
        generates = isinstance(request, Generation)
        if generates and _becomes_job(exchange, levers) and await self.jobs.accept(exchange):
            return

        # Limit. The look-ups start first, to share its one round trip to Redis.
        if generates and levers.cache:
            self._cache.look_ahead(exchange)
        if generates and levers.prefetch and self._has_peers:
            self.preparation.look_ahead(exchange)
        await self._admission.apply_limits(exchange)

        work = self._generate(exchange, levers) if generates else forward(exchange, self.fleet)
        await (_within(levers.timeout, exchange, work) if levers.timeout else work)

    async def _generate(self, exchange: Exchange, levers: Levers) -> None:
        assert exchange.plan
        preparation = self.preparation
        if levers.cache and await self._cache.answer(
            exchange, levers.cache.ttl, preparation.moderate
        ):
            return
        self.budgets.hold(exchange)
        for observer in self.observers:
            exchange.keeps_answer |= observer.wants_answer(exchange)

        # Prepare and call. Moderation runs beside retrieval and, if speculative, beside the call.
        if exchange.plan.rehearsal:
            exchange.alongside(preparation.rehearse(exchange, exchange.plan.rehearsal))
        if _may_speculate(exchange, levers):
            attempt = await preparation.beside_moderation(
                exchange, self._retrieve_and_call(exchange)
            )
        else:
            if levers.moderation or levers.retrieval:
                await preparation.beside_moderation(exchange, preparation.retrieve(exchange))
            attempt = await self._call(exchange)

        # Relay.
        screen = preparation.screen(exchange, attempt.reply)
        if attempt.reply.id:
            self._owners.remember(exchange, attempt.reply.id, once_cleared=screen is not None)
        relay = relay_stream if exchange.record.streamed else relay_document
        await relay(exchange, attempt, screen)

    async def _plan(self, exchange: Exchange, request: Request) -> Levers:
        """Give the exchange its plan, and return the levers in force."""
        policy, record = exchange.policy, exchange.record
        model = asked = model_for(policy, request)
        rule = policy.rule_for(exchange.team, asked)
        record.rule, record.model = rule.name, asked.name or None
        if isinstance(request, ResponsesRequest) and request.previous_response_id:
            model = await self._owners.continue_at(exchange, request.previous_response_id, asked)
        if rule.levers.trim and isinstance(request, Conversation):
            await self.planner.trim.work_ahead(request, rule.levers.trim)
        started = now()
        headers = exchange.client.headers
        levers = rule.levers
        if levers.stream and _nobody_is_watching(exchange, levers):
            levers = levers.model_copy(update={"stream": None})
        plan = self.planner.plan(
            policy, exchange.team, levers, model, request, exchange.timeline, headers
        )
        if model is not asked:
            plan.decide("route", model.name, "the conversation is stored where this model began it")
        exchange.adopt(plan)
        exchange.timeline.worked(started)
        if exchange.is_large:
            await exchange.make_way()
        return plan.levers

    def _call(self, exchange: Exchange) -> Awaitable[Attempt]:
        return Dispatch(self.fleet, self.planner, exchange).run()

    async def _retrieve_and_call(self, exchange: Exchange) -> Attempt:
        await self.preparation.retrieve(exchange)
        return await self._call(exchange)

    # Two other routes, which take only some of those steps.

    async def handle_prefetch(self, client: Client) -> None:
        async def prefetch(exchange: Exchange) -> None:
            await self._plan(exchange, await self._admission.read(exchange, will_stream=False))
            await self._prefetcher.handle(exchange)

        await self._run(client, ChatRequest, _PREFETCH, prefetch)

    async def handle_stored_response(self, client: Client, response_id: str, action: str) -> None:
        async def look_up(exchange: Exchange) -> None:
            owner = await self._owners.find(exchange.team, response_id)
            client.watch(self._settings, None)
            await forward_to_owner(
                exchange, self.fleet, owner, f"/responses/{quote(response_id, safe='')}{action}"
            )

        await self._run(client, ResponsesRequest, f"/v1/responses/{{id}}{action}", look_up)


def _becomes_job(exchange: Exchange, levers: Levers) -> bool:
    return levers.jobs and prefers_async(exchange)


def _nobody_is_watching(exchange: Exchange, levers: Levers) -> bool:
    """A job or a prefetch has no use for a stream, whatever the rule requires."""
    is_job = exchange.client.job_of or _becomes_job(exchange, levers)
    return bool(is_job) or exchange.record.route == _PREFETCH


def _will_be_retried(exchange: Exchange) -> bool:
    """A job that is told to wait its turn has not failed."""
    is_job = exchange.client.job_of is not None
    return (
        is_job
        and exchange.call is None
        and exchange.record.error in ("rate_limit_exceeded", "overloaded")
    )


def _may_speculate(exchange: Exchange, levers: Levers) -> bool:
    """What a provider has done with a flagged request cannot be cancelled."""
    is_speculative = levers.moderation is not None and levers.moderation.mode == "speculative"
    return is_speculative and not (exchange.plan and exchange.plan.request.has_side_effects)


async def _within(timeout_s: float, exchange: Exchange, work: Awaitable[None]) -> None:
    """One deadline, from arrival, spans the queue, every attempt and the whole answer."""
    try:
        async with asyncio.timeout(timeout_s - (now() - exchange.timeline.arrived)):
            await work
    except TimeoutError:
        message = f"The request did not finish within its deadline of {timeout_s:g} s."
        raise GatewayError(504, "deadline_exceeded", message, headers=NO_RETRY) from None
