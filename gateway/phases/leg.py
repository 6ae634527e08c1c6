"""One attempt at one replica, with the bookkeeping that it owes the fleet."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from gateway.errors import NO_RETRY, GatewayError
from gateway.phases.load import Load
from gateway.policy.addresses import Address
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call
from gateway.upstream.failures import may_succeed_elsewhere, retry_after_s
from gateway.upstream.fleet import Fleet
from gateway.upstream.speed import Trial

log = logging.getLogger(__name__)


class Leg:
    def __init__(
        self,
        fleet: Fleet,
        load: Load,
        replica: Address,
        forwarded: Mapping[str, str],
        *,
        buffered: bool,
        keep_answer: bool = False,
        release_slot: Callable[[], None] | None = None,
    ) -> None:
        plan = load.plan
        self.load = load
        self.is_hedge = False
        self.call = Call(fleet.pool, plan.model, replica, forwarded, plan.levers.connect_timeout)
        self.attempt = Attempt(
            self.call,
            plan.request,
            fleet.settings,
            limit=plan.limit,
            limit_is_ours=plan.limit_is_ours,
            buffered=buffered,
            keep_answer=keep_answer,
            keep_texts=bool(plan.levers.moderation and plan.levers.moderation.output),
            idle_timeout_s=plan.levers.idle_timeout,
        )
        if plan.answer_limit:
            self.attempt.reply.limit_answer(plan.answer_limit)
        self.speed = fleet.speed(plan.model, load.effort)
        self._fleet = fleet
        self._release_slot = release_slot
        self._health = fleet.replicas.health(plan.model, replica)
        self._trial = Trial(self.call.moments, 0)
        self._error: GatewayError | None = None
        self._is_settled = False
        self.attempt.hurries_first_token = not (buffered or self._health.in_flight)
        self._health.started(at := fleet.clock())
        asyncio.get_running_loop().call_soon(self._note_start, at)  # once the request has gone

    async def begin(self) -> None:
        """Wait for the first token."""
        plan = self.load.plan
        # A backend that does not stream shows no token until it has them all.
        timeout_s = plan.levers.first_token_timeout
        try:
            if timeout_s and plan.request.should_stream(plan.model.profile):
                await self._begin_within(timeout_s)
            else:
                await self.attempt.begin()
        except GatewayError as error:
            self._error = error
            raise

    def abandon(self) -> None:
        self.call.close()
        self.settle(None)

    def settle(self, decode_tps: float | None) -> None:
        """Give back the slot, and tell the fleet how it went."""
        if self._is_settled:
            return
        self._is_settled = True
        at, error = self._fleet.clock(), self._error or self.attempt.failure
        if error and may_succeed_elsewhere(error):
            was_broken = self._health.is_broken
            self._health.failed(at, retry_after_s(error))
            if self._health.is_broken and not was_broken:
                model = self.call.model.name
                log.warning("%s keeps failing for '%s': %s.", self.call.replica, model, error.code)
        elif error is None and self.call.moments.first_token:
            if self._health.is_broken:
                log.info("%s is serving '%s' again.", self.call.replica, self.call.model.name)
            self._health.succeeded()
        self._health.in_flight -= 1
        if self._release_slot:
            self._release_slot()
        self._trial.given_up_at = at
        if self.call.moments.started and (error is None or error.code == "first_token_timeout"):
            self._note_speed(at, decode_tps)

    def _note_start(self, at: float) -> None:
        self._fleet.last_used.put(self.call.replica.origin, at)
        self._trial.tokens = self.load.uncached_tokens
        self.speed.started(self._trial)

    async def _begin_within(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self.attempt.begin()
        except TimeoutError:
            message = f"'{self.call.model.name}' gave no token within {timeout_s:g} s."
            raise GatewayError(504, "first_token_timeout", message, headers=NO_RETRY) from None

    def _note_speed(self, at: float, decode_tps: float | None) -> None:
        moments, tokens = self.call.moments, self.load.uncached_tokens
        waited_s = (moments.first_token or at) - moments.started
        pace = waited_s / self.speed.shape(tokens)
        # A call that was given up on says only that it was slower than this.
        if moments.first_token or pace > (self._health.pace or 0):
            self._health.note_pace(pace)
            if not self.is_hedge:
                self.speed.note_first_token(tokens, waited_s)
        if moments.first_answer:
            self.speed.note_answer(tokens, moments.first_answer - moments.started, decode_tps)
