"""POST /gateway/prefetch: begin a request's slow work while the user is still typing it."""

import asyncio
import contextlib
from typing import cast

from gateway.admission.limits import Bucket, too_many
from gateway.bounded import LRU
from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.levers.plan import Plan
from gateway.phases.admission import Admission
from gateway.phases.leg import Leg, Load
from gateway.phases.prefetched import query_key
from gateway.phases.preparation import Preparation, query_of
from gateway.planning import Planner
from gateway.policy.addresses import Address
from gateway.policy.levers import Prefetch
from gateway.timing.timeline import Timeline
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
        self._buckets: dict[str, Bucket] = {}
        self._warmed_at: LRU[tuple[int, str, Address], float] = LRU(10_000)

    async def handle(self, exchange: Exchange) -> None:
        plan = cast("Plan[Conversation]", exchange.plan)
        options = None if plan.rehearsal else plan.levers.prefetch
        started = self._start(exchange, plan, options) if options else []
        await exchange.answer_json(202, encode({"id": exchange.record.id, "started": started}))

    def _start(self, exchange: Exchange, plan: Plan[Conversation], options: Prefetch) -> list[str]:
        bucket = self._buckets.setdefault(exchange.team, Bucket())
        per_minute = options.per_minute / self._fleet.settings.workers
        if wait_s := bucket.wait_for(1, per_minute, self._fleet.clock()):
            raise too_many(f"{options.per_minute} prefetches per minute", wait_s)
        bucket.spend(1)
        preparation, record, levers = self._preparation, exchange.record, plan.levers
        begin, started = preparation.prefetched.start, ["connection"]
        texts = cast("Conversation", exchange.request).client_texts()
        if levers.moderation and texts:
            check = preparation.check(exchange, levers.moderation)
            begin(
                record,
                check.key(texts[-1]),
                preparation.moderator.judge_input(check, texts),
                options.ttl,
            )
            started.append("moderation")
        if levers.retrieval and (query := query_of(exchange.request)):
            search = preparation.search(exchange, levers.retrieval, Timeline.unrecorded())
            begin(record, query_key(query), search, options.ttl)
            started.append("retrieval")
        load = Load.of(plan, self._planner.diagnosis).place(self._fleet)
        replica = self._fleet.replicas.choose(plan.model, load.keys, desperate=True)
        assert replica
        if options.warm_prefix and (prefix := self._prefix_to_warm(exchange, plan, replica)):
            begin(record, record.id, self._warm_prefix(exchange, prefix, replica), 0)
            started.append("prefix")
        else:
            begin(record, replica, self._fleet.warm(replica), 1)
        return started

    def _prefix_to_warm(
        self, exchange: Exchange, plan: Plan[Conversation], replica: Address
    ) -> Load | None:
        """The request without what is being typed, which has been neither sent nor checked."""
        request, at = plan.request, plan.request.question_index()
        if at is None or request.has_side_effects:
            return None
        request.set_items([*request.items[:at], {"role": "user", "content": "."}])
        request.set_output_limit(request.lowest_limit, plan.model.profile)
        load = Load.of(plan, self._planner.diagnosis)
        assert load.prompt
        key = ((load.prompt.turns[:-1] or [load.prompt.head])[-1].chain, plan.model.name, replica)
        last = self._warmed_at.get(key)
        if last is not None and self._fleet.clock() - last < _WARM_FOR_S:
            return None
        try:
            self._admission.apply_limits(exchange, is_sent_later=True)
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
