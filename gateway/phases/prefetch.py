"""POST /gateway/prefetch: begin a request's slow work while the user is still typing it."""

import asyncio
import contextlib
from typing import cast

from gateway.bounded import LRU
from gateway.errors import GatewayError, too_many
from gateway.exchange import Exchange
from gateway.levers.plan import Plan
from gateway.phases.admission import Admission
from gateway.phases.leg import Leg
from gateway.phases.load import Load
from gateway.phases.preparation import Preparation
from gateway.planning import Planner
from gateway.policy.addresses import Address
from gateway.policy.levers import Prefetch
from gateway.policy.schema import Limits
from gateway.upstream.failures import retry_after_s
from gateway.upstream.fleet import Fleet
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode

_WARM_FOR_S = 120  # well inside every provider's cache lifetime
_LONGEST_WARMING_S = 60


class Prefetcher:
    def __init__(
        self, fleet: Fleet, planner: Planner, preparation: Preparation, admission: Admission
    ) -> None:
        self._fleet = fleet
        self._planner = planner
        self._preparation = preparation
        self._admission = admission
        self._warmed_at: LRU[tuple[int, str, Address], float] = LRU(10_000)

    async def handle(self, exchange: Exchange) -> None:
        plan = cast("Plan[Conversation]", exchange.plan)
        options = None if plan.rehearsal else plan.levers.prefetch
        started = await self._start(exchange, plan, options) if options else []
        await exchange.answer_json(202, encode({"id": exchange.record.id, "started": started}))

    async def _start(
        self, exchange: Exchange, plan: Plan[Conversation], options: Prefetch
    ) -> list[str]:
        await self._count(exchange.team, options.per_minute)
        preparation, record = self._preparation, exchange.record
        begin = preparation.prefetched.start
        started = ["connection", *preparation.start_early(exchange, options.ttl)]
        load = Load(plan, self._planner.diagnosis).place(self._fleet)
        replica = self._fleet.replicas.choose(plan.model, load.keys, desperate=True)
        assert replica
        if options.warm_prefix and (prefix := await self._prefix_to_warm(exchange, plan, replica)):
            begin(record, record.id, self._warm_prefix(exchange, prefix, replica), 0)
            started.append("prefix")
        else:
            begin(record, str(replica), self._fleet.warm(replica), 1)
        return started

    async def _count(self, team: str, per_minute: int) -> None:
        limits = Limits(requests_per_minute=per_minute)
        try:
            settle = await self._admission.limiter.admit(f"prefetch {team}", limits, 0)
        except GatewayError as refusal:
            wait_s = retry_after_s(refusal) or 1
            raise too_many(f"{per_minute} prefetches per minute", wait_s) from None
        settle(0)

    async def _prefix_to_warm(
        self, exchange: Exchange, plan: Plan[Conversation], replica: Address
    ) -> Load | None:
        """The request without what is being typed, which has been neither sent nor checked."""
        request, at = plan.request, plan.request.question_index()
        if at is None or request.has_side_effects:
            return None
        request.set_items([*request.items[:at], {"role": "user", "content": "."}])
        request.set_output_limit(request.lowest_limit, plan.model.profile)
        load = Load(plan, self._planner.diagnosis)
        assert load.prompt
        key = ((load.prompt.turns[:-1] or [load.prompt.head])[-1].chain, plan.model.name, replica)
        last = self._warmed_at.get(key)
        if last is not None and self._fleet.clock() - last < _WARM_FOR_S:
            return None
        try:
            await self._admission.apply_limits(exchange, is_sent_later=True)
        except GatewayError:
            return None
        self._warmed_at.put(key, self._fleet.clock())
        return load

    async def _warm_prefix(self, exchange: Exchange, load: Load, replica: Address) -> None:
        plan, preparation = load.plan, self._preparation
        if plan.levers.moderation:
            history = plan.request.client_texts()[:-1]  # the last is the placeholder
            if await preparation.moderator.judge_input(
                preparation.check(exchange, plan.levers.moderation), history
            ):
                return
        release = self._fleet.spare_slot(plan.model.backend)
        if release is None:
            return  # real requests need the slots
        leg = Leg(
            self._fleet, load, replica, exchange.forwarded, buffered=True, release_slot=release
        )
        try:
            with contextlib.suppress(GatewayError, TimeoutError):
                async with asyncio.timeout(_LONGEST_WARMING_S):
                    await leg.begin()
                    while not leg.attempt.reply.ended:
                        await leg.attempt.read()
        finally:
            leg.abandon()
