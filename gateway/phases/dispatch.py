"""Getting a first token from somewhere: queueing, hedging and failing over.

All of it happens before the client has any output, so two answers are never spliced.
"""

import asyncio
from collections.abc import Callable

from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.levers.prefix.diagnosis import Destination
from gateway.phases.leg import Leg
from gateway.phases.targets import Target, Targets
from gateway.planning import Planner
from gateway.policy.levers import Hedge
from gateway.timing.timeline import now
from gateway.upstream.attempt import Attempt
from gateway.upstream.failures import adds_no_load, may_succeed_elsewhere
from gateway.upstream.fleet import RETRY_SHARE, Fleet

_MAX_ATTEMPTS = 8


class Dispatch:
    def __init__(self, fleet: Fleet, planner: Planner, exchange: Exchange) -> None:
        self._fleet = fleet
        self._planner = planner
        self._exchange = exchange
        started = now()
        self._targets = Targets(fleet, planner, exchange)
        exchange.timeline.worked(started)
        self._leg: Leg | None = None  # the one that the client's answer or error comes from
        self._attempts = 0

    async def run(self) -> Attempt:
        """Return the attempt to relay. For a buffered client it has been read to its end."""
        exchange = self._exchange
        exchange.on_settled(self._settle)
        if exchange.is_large:
            self._targets.first_load.measure()
            await exchange.make_way()
        target = self._targets.first()
        self._fleet.retries(target.load.plan.model.backend).earn(RETRY_SHARE)
        while True:
            leg = None
            try:
                leg = self._open(target, await self._take_slot(target))
                self._use(leg)
                leg = await self._first_token(leg)
                while not (exchange.record.streamed or leg.attempt.reply.ended):
                    await leg.attempt.read()
                return leg.attempt
            except GatewayError as error:
                if self._leg:
                    self._leg.abandon()
                target = self._failover(target, error, was_sent=bool(leg and leg.call.moments.sent))

    async def _take_slot(self, target: Target) -> Callable[[], None] | None:
        exchange, backend = self._exchange, target.load.plan.model.backend
        queue = self._fleet.queue(backend)
        if queue is None:
            return None
        started = now()
        try:
            if release := queue.try_take():
                return release
            await exchange.progress("queued")
            async with asyncio.timeout(backend.spec.queue_timeout):
                return await queue.take(exchange.team, is_batch=exchange.record.priority == "batch")
        except TimeoutError:
            raise queue.overloaded(
                f"no slot came free in {backend.spec.queue_timeout:g} s"
            ) from None
        finally:
            exchange.waited_in_queue(started)

    def _open(self, target: Target, release_slot: Callable[[], None] | None) -> Leg:
        exchange = self._exchange
        self._attempts += 1
        exchange.record.attempts = self._attempts
        return Leg(
            self._fleet,
            target.load,
            self._targets.claim(target),
            exchange.forwarded,
            buffered=not exchange.record.streamed,
            keep_answer=exchange.keeps_answer,
            release_slot=release_slot,
        )

    def _use(self, leg: Leg) -> None:
        self._leg = leg
        self._exchange.adopt(leg.load.plan)
        self._exchange.use(leg.call, leg.attempt)

    async def _first_token(self, leg: Leg) -> Leg:
        await self._exchange.progress("thinking")
        hedge = leg.load.plan.levers.hedge
        delay_s = self._hedge_delay_s(leg, hedge) if hedge else None
        if delay_s is None:
            await leg.begin()
            return leg
        racing = {self._exchange.alongside(leg.begin()): leg}
        try:
            done, _ = await asyncio.wait(racing, timeout=delay_s)
            if not done and (second := self._hedge(leg)):
                racing[self._exchange.alongside(second.begin())] = second
            return await self._winner(racing)
        finally:
            for task, loser in racing.items():
                task.cancel()
                loser.abandon()

    async def _winner(self, racing: dict["asyncio.Task[None]", Leg]) -> Leg:
        """Take finished legs out of `racing` until one has a token, or all have failed."""
        while True:
            done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            task = next(task for task in racing if task in done)
            leg, error = racing.pop(task), task.exception()
            if error is None:
                self._use(leg)
                if self._exchange.record.hedged:
                    outcome = "won" if leg.is_hedge else "lost"
                    leg.load.plan.decide("hedge", outcome, f"a second call was sent, and {outcome}")
                return leg
            leg.abandon()
            if not racing:
                raise error

    def _hedge_delay_s(self, leg: Leg, hedge: Hedge) -> float | None:
        request, profile = leg.load.plan.request, leg.call.model.profile
        if self._attempts > 1 or not (self._targets.may_repeat and request.should_stream(profile)):
            return None
        self._fleet.hedges(self._exchange.record.rule or "").earn(hedge.budget)
        if isinstance(hedge.after, str):
            return leg.speed.first_token_percentile(leg.load.uncached_tokens, int(hedge.after[1:]))
        return hedge.after

    def _hedge(self, slow: Leg) -> Leg | None:
        target = self._targets.for_hedge(slow.load)
        release = target and self._fleet.spare_slot(target.load.plan.model.backend)
        if not (target and release):
            return None
        if not self._fleet.hedges(self._exchange.record.rule or "").spend():
            release()
            return None
        leg = self._open(target, release)
        leg.is_hedge = self._exchange.record.hedged = True
        return leg

    def _failover(self, failed: Target, error: GatewayError, *, was_sent: bool) -> Target:
        """Where to try next. If nowhere, the error is the client's."""
        may_repeat = self._targets.may_repeat or not was_sent
        if not (may_repeat and may_succeed_elsewhere(error) and self._attempts < _MAX_ATTEMPTS):
            raise error
        if error.code == "overloaded" and not was_sent:  # every replica is behind that queue
            self._targets.rule_out(failed.load)
        target = self._targets.next()
        retries = self._fleet.retries(failed.load.plan.model.backend)
        if target is None or not (adds_no_load(error) or not was_sent or retries.spend()):
            raise error
        reason = f"'{failed.load.plan.model.name}' failed with {error.status} {error.code}"
        target.load.plan.decide("failover", str(max(self._attempts, 1)), reason)
        return target

    def _settle(self) -> None:
        leg, record = self._leg, self._exchange.record
        if leg is None:
            return
        leg.settle(record.decode_tps)
        load, model = leg.load, leg.call.model
        if load.keys and leg.call.moments.first_token:
            self._fleet.replicas.affinity(model).note(load.keys, leg.call.replica)
        if leg.call.moments.first_token and (prompt := load.prompt):
            sent_to = Destination(model.backend_name, load.effort, record.replica or "")
            self._planner.diagnosis.judge(record, prompt, sent_to, model.profile.cache_min_tokens)
