"""The request path, top to bottom: admit, plan, prepare, call, relay, record."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import cast
from urllib.parse import quote

from gateway.downstream.body import read_body
from gateway.downstream.client import Client, api_key_in
from gateway.errors import GatewayError, bad_field
from gateway.exchange import Exchange
from gateway.levers.plan import Plan
from gateway.observers import Observer
from gateway.ownership import Owner, Owners
from gateway.planning import Planner
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.policy.live import LivePolicy
from gateway.preparation import prepare
from gateway.relay import relay_document, relay_stream, relay_unread
from gateway.settings import Settings
from gateway.store.bookkeeper import Bookkeeper
from gateway.timing.record import new_record
from gateway.timing.timeline import Timeline, now
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call, forwarded_headers
from gateway.upstream.pool import Pool
from gateway.upstream.replicas import Replicas
from gateway.upstream.services import PoolTransport, Services
from gateway.upstream.via import extend_via
from gateway.wire.jsoncodec import decode_request, encode
from gateway.wire.request import Generation, Request
from gateway.wire.responses.request import ResponsesRequest

_PLAIN_STAGES = {"embeddings": "embed", "moderations": "moderation", "messages": "tokenize"}


class Pipeline:
    def __init__(
        self, settings: Settings, policy: LivePolicy, pool: Pool, books: Bookkeeper
    ) -> None:
        self._settings = settings
        self._policy = policy
        self._pool = pool
        self._books = books
        self.observers: list[Observer] = []
        self.planner = Planner()
        self._services = Services(PoolTransport(pool))
        self._replicas = Replicas()
        self._owners = Owners(books)

    async def handle(self, client: Client, dialect: type[Request]) -> None:
        """Answer a request to a model."""
        await self._run(client, dialect, f"/v1{dialect.path}", self._answer)

    async def handle_stored_response(self, client: Client, response_id: str, action: str) -> None:
        async def forward(exchange: Exchange) -> None:
            owner = await self._owners.find(exchange.team, response_id)
            model, replica = owner.locate(exchange.policy)
            client.watch(self._settings.hold_headers, None)
            exchange.use(call := Call(self._pool, model, replica, exchange.forwarded))
            query = quote(client.scope["query_string"], safe="=&%+[],")
            path = f"/responses/{quote(response_id, safe='')}{action}"
            await call.open(client.scope["method"], path, query=query)
            await relay_unread(exchange, call, self._settings.max_reply_size)

        await self._run(client, ResponsesRequest, f"/v1/responses/{{id}}{action}", forward)

    async def _run(
        self,
        client: Client,
        dialect: type[Request],
        route: str,
        work: Callable[[Exchange], Awaitable[None]],
    ) -> None:
        """However the work ends, the client is told, the request recorded and the call closed."""
        exchange = Exchange(client, dialect, self._policy.current, route)
        try:
            try:
                self._authenticate(exchange)
                for observer in self.observers:
                    observer.began(exchange)
                await work(exchange)
            except (Exception, asyncio.CancelledError) as error:
                await exchange.fail(error)
            finally:
                for observer in self.observers:
                    observer.finished(exchange)
                self._books.add_record(exchange.record)
            if exchange.attempt:
                await exchange.attempt.release()
        finally:
            exchange.close()

    async def _answer(self, exchange: Exchange) -> None:
        request = await self._admit(exchange)
        plan, replica = await self._plan(exchange, request)
        if not isinstance(plan.request, Generation):
            await self._forward(exchange, plan, replica)
            return
        generation = cast("Plan[Generation]", plan)
        await self._prepare(exchange, generation)
        attempt = await self._call(exchange, generation, replica, request.wants_stream)
        await (relay_stream if request.wants_stream else relay_document)(exchange, attempt)

    def _authenticate(self, exchange: Exchange) -> None:
        headers, timeline = exchange.client.headers, exchange.timeline
        via = extend_via(headers.get(b"via"), self._settings.instance)
        exchange.forwarded = forwarded_headers(headers, via)
        team = exchange.policy.identify(api_key_in(headers)).team
        if team is None:
            message = "An admin key only reads reports. Use a team's key to call a model."
            raise GatewayError(403, "team_key_required", message)
        exchange.team = exchange.record.team = team
        timeline.own_s += timeline.stage("auth", timeline.arrived) - timeline.arrived

    async def _admit(self, exchange: Exchange) -> Request:
        client, settings = exchange.client, self._settings
        body = await read_body(client.receive, client.headers, settings)
        started = now()
        request = exchange.dialect(decode_request(body, settings.max_json_depth))
        request.validate()
        exchange.request = request
        exchange.record.asked_model = request.model
        exchange.record.streamed = request.wants_stream
        client.watch(
            settings.hold_headers, exchange.stream_headers if request.wants_stream else None
        )
        exchange.timeline.worked(started)
        return request

    async def _plan(self, exchange: Exchange, request: Request) -> tuple[Plan[Request], Address]:
        policy, record = exchange.policy, exchange.record
        model = asked = _model_for(policy, request)
        rule = policy.rule_for(exchange.team, model)
        record.rule, record.model = rule.name, model.name or None
        replica = None
        if isinstance(request, ResponsesRequest) and request.previous_response_id:
            owner = await self._owners.find(
                exchange.team, request.previous_response_id, "previous_response_id"
            )
            model, replica = _continue_at(owner, model, policy)
        started = now()
        plan = self.planner.plan(
            policy,
            exchange.team,
            rule.levers,
            model,
            request,
            exchange.timeline,
            exchange.client.headers,
        )
        exchange.plan = plan
        if model is not asked:
            plan.decide("route", model.name, "the conversation is stored where this model began it")
        record.model = plan.model.name or None
        exchange.timeline.worked(started)
        return plan, replica or self._replicas.choose(plan.model.backend)

    async def _prepare(self, exchange: Exchange, plan: Plan[Generation]) -> None:
        if plan.levers.moderation or plan.levers.retrieval:
            await prepare(plan, self._services, exchange.forwarded, exchange.timeline)
        elif plan.rehearsal:
            exchange.alongside(self._rehearse(exchange, cast("Plan[Generation]", plan.rehearsal)))

    async def _rehearse(self, exchange: Exchange, plan: Plan[Generation]) -> None:
        """In observe mode nothing waits for moderation or retrieval, so they take no stage."""
        with contextlib.suppress(GatewayError):
            await prepare(plan, self._services, exchange.forwarded, Timeline(new_record(0, "", "")))

    async def _call(
        self, exchange: Exchange, plan: Plan[Generation], replica: Address, streamed: bool
    ) -> Attempt:
        call = Call(self._pool, plan.model, replica, exchange.forwarded)
        attempt = Attempt(
            call,
            plan.request,
            self._settings,
            limit=plan.limit,
            limit_is_ours=plan.limit_is_ours,
            buffered=not streamed,
            keep_answer=any([observer.wants_answer(exchange) for observer in self.observers]),  # noqa: C419 (each is asked)
        )
        exchange.use(call, attempt)
        await attempt.begin()
        if attempt.reply.id:
            asked = _model_for(exchange.policy, plan.request).name
            owner = Owner(
                exchange.team, asked, plan.model.name, plan.model.backend.name, str(replica)
            )
            self._owners.remember(attempt.reply.id, owner)
        return attempt

    async def _forward(self, exchange: Exchange, plan: Plan[Request], replica: Address) -> None:
        request, model = plan.request, plan.model
        body = request.body | {"model": model.backend_name} if model.name else request.body
        exchange.use(call := Call(self._pool, model, replica, exchange.forwarded))
        started = now()
        try:
            await call.open("POST", request.path, encode(body))
            reply = await call.read_whole(self._settings.max_reply_size)
        finally:
            exchange.timeline.stage(_PLAIN_STAGES[request.api], started)
        await exchange.answer_json(call.status, reply)


def _model_for(policy: Policy, request: Request) -> Model:
    if request.model is not None:
        return policy.model(request.model)
    # Only /v1/moderations may name no model.
    backends = (policy.default_backend, *policy.backends.values())
    models = (policy.unlisted_model(backend) for backend in backends if backend)
    if model := next((model for model in models if request.api in model.profile.apis), None):
        return model
    raise GatewayError(400, "unsupported_api", f"No backend offers /v1{request.path}.")


def _continue_at(owner: Owner, asked: Model, policy: Policy) -> tuple[Model, Address]:
    """A stored conversation goes on where it is stored, even if a lever sent it there."""
    model, replica = owner.locate(policy)
    if asked.backend is model.backend:
        return asked, replica
    if asked.name == owner.asked_model:
        return model, replica
    problem = f"is held by backend '{owner.backend}', which does not serve '{asked.name}'"
    raise bad_field("previous_response_id", problem)
