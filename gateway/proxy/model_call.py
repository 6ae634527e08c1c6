"""A client's call to a model: how each attempt is made, and what the levers learn from it."""

from functools import partial

from gateway.core.exchange import After, Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError
from gateway.levers.cap import may_start_over, record_structured
from gateway.levers.prefix.diagnosis import Destination
from gateway.plan import Plan
from gateway.proxy.fallbacks import Fallbacks
from gateway.proxy.planner import Planner
from gateway.proxy.refusals import left_out
from gateway.records.measures import AT_THE_LIMIT
from gateway.records.record import extra_call
from gateway.upstream.attempt import Attempt
from gateway.upstream.candidate import PlannedCandidate
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.failover import Failover, begin_with_hedge
from gateway.upstream.headers import passed_on
from gateway.upstream.queue import Priority, Ticket
from gateway.upstream.waiting import SlotWait
from gateway.wire.content import BYTES_PER_TOKEN
from gateway.wire.reply import Reply
from gateway.wire.request import Generation


class ModelCall(Failover[PlannedCandidate, Attempt]):
    """Keeps the exchange told of the attempt that the client's answer or error will come from."""

    def __init__(
        self,
        responder: Responder,
        asked: Plan[Generation],
        first: PlannedCandidate,
        dispatch: Dispatch,
        planner: Planner,
    ) -> None:
        """`asked` is the rule's own plan. In `first`, a budget may have changed it."""
        plan, exchange = first.plan, responder.exchange
        super().__init__(
            dispatch.fleet,
            first,
            has_side_effects=first.has_side_effects,
            pinned=plan.pinned_replica,
        )
        self.timeline = exchange.timeline
        self._exchange = exchange
        self._responder = responder
        self._asked = asked
        self._first_plan = plan
        self._dispatch = dispatch
        self._planner = planner
        self._fallbacks: Fallbacks | None = None  # most requests never need any
        self._billed: list[Attempt] = []  # whose answers no client got
        responder.on_silence = self._let_events_flow
        exchange.after(After.RELEASE, _finish_attempt)
        exchange.after(After.MEASURE, self._learn)

    async def wait_for_slot(self, candidate: PlannedCandidate) -> Ticket:
        exchange, wait = self._exchange, self._slot_wait(candidate)
        ticket = await wait.for_client(
            exchange.timeline, partial(self.usable_replicas, candidate), self._responder.progress
        )
        if wait.decision:
            exchange.decide("schedule", *wait.decision)
        return ticket

    def spare_slot(self, candidate: PlannedCandidate) -> tuple[bool, Ticket | None]:
        if not candidate.model.is_queued:
            return True, None
        ticket = self._slot_wait(candidate).if_free()
        return ticket is not None, ticket

    def _slot_wait(self, candidate: PlannedCandidate) -> SlotWait:
        exchange, record = self._exchange, self._exchange.record
        return SlotWait(
            self.fleet,
            candidate,
            Priority.BATCH if record.priority == "batch" else Priority.INTERACTIVE,
            f"{record.rule} {record.label}",
            passed_on(exchange.forwarded, candidate.plan.headers, candidate.model),
            exchange.offload,
        )

    def new_call(self, candidate: PlannedCandidate, ticket: Ticket | None) -> Attempt:
        exchange = self._exchange
        exchange.record.attempts = self.calls
        if (
            (failed := exchange.attempt)
            and failed.moments.first_token
            and failed not in self._billed
        ):
            self._bill(failed, "fallback")  # it failed in mid-answer, unseen by the client
        return Attempt(
            self.fleet,
            candidate,
            passed_on(exchange.forwarded, candidate.plan.headers, candidate.model),
            ticket,
            exchange.offload,
            buffered=not exchange.record.streamed,
            keep_answer=exchange.keeps_answer,
            socket=exchange.client.backend_socket,
        )

    async def send(self, call: Attempt) -> Attempt:
        """Get the first token or, for a client that does not stream, the whole answer."""
        exchange = self._exchange
        exchange.set_attempt(call)
        try:
            if exchange.client.wants_progress:
                await self._responder.progress("thinking")
            if call.plan.levers.hedge and self.calls == 1:
                call = await begin_with_hedge(call, self, exchange.record.rule or "")
                exchange.set_attempt(call)
            else:
                await call.begin()
            if not exchange.record.streamed:
                await call.read_to_end()
        except GatewayError as error:
            self.has_sent_output = call.relay_early is not None
            call.finish(error)
            raise
        return call

    async def next_model(self) -> PlannedCandidate | None:
        fallbacks = self._get_fallbacks()
        if not fallbacks.has_models():
            return None
        return await self._exchange.offload.run(fallbacks.next_model)

    async def without_edits(
        self, refused: PlannedCandidate, refusal: GatewayError
    ) -> PlannedCandidate | None:
        planning = partial(self._get_fallbacks().without_edits, refused.plan, refusal)
        return await self._exchange.offload.run(planning)

    def record_failover(self, failed: PlannedCandidate, error: GatewayError) -> None:
        reason = f"'{failed.model.name}' failed with {error.status} {error.code}"
        self._exchange.decide("failover", str(max(self.calls, 1)), reason)

    def _bill(self, attempt: Attempt, lever: str) -> None:
        self._billed.append(attempt)
        self._dispatch.bill(attempt, bill := extra_call(lever, self._exchange.record))
        self._exchange.extra_tokens += (bill.input_tokens or 0) + (bill.output_tokens or 0)

    def _get_fallbacks(self) -> Fallbacks:
        self._fallbacks = self._fallbacks or Fallbacks(
            self._exchange, self._asked, self._first_plan, self._planner, self._dispatch
        )
        return self._fallbacks

    # A model that was not known to reason may spend the whole cap on its thoughts

    def shows_unexpected_reasoning(self, attempt: Attempt) -> bool:
        plan, reply = attempt.plan, attempt.reply
        if _has_room(reply) or not plan.limit_is_the_caps or attempt.relay_early:
            return False
        return may_start_over(plan.request) and self._planner.reasoners.learn(plan, reply)

    async def with_room_to_reason(self, first: Attempt) -> Attempt:
        """Ask again with a higher limit. The client has had nothing, so it gets one answer."""
        exchange, sent, reply = self._exchange, first.plan, first.reply
        # A short thought is not worth a second call, so up to a quarter of the cap is awaited.
        most = (sent.limit or 0) * BYTES_PER_TOKEN // 4
        while not (reply.ended or reply.has_answer or first.failure or reply.text_size > most):
            await first.read_events()
        if _has_room(reply):
            return first
        first.finish()
        first.close()
        self._bill(first, "cap")
        candidate = await exchange.offload.run(partial(self._plan_again, sent))
        exchange.set_plan(candidate.plan)
        exchange.decide("headroom", None, f"'{sent.model.name}' reasons, so it was asked again")
        earlier_calls, self._first_plan, self._fallbacks = self.calls, candidate.plan, None
        self.restart(candidate)
        attempt = await self._dispatch.run(self)
        exchange.record.attempts += earlier_calls
        return attempt

    def _plan_again(self, sent: Plan[Generation]) -> PlannedCandidate:
        model = sent.model if sent.is_moved and not sent.is_routed else None
        plan = self._planner.plan_again(sent, sent.levers, model)
        plan.take_passages_of(sent)
        return self._dispatch.candidate_for(plan, self._exchange.offload)

    # Callbacks

    async def _let_events_flow(self) -> None:
        """After a long silence, stop holding back what the backend sends before its first token.

        That commits the request to this call, so it is done only if there is nowhere else to go.
        Pings are safe either way, and they reset agents' stall timers.
        """
        attempt = self._exchange.attempt
        if attempt is None or self._responder.awaits_verdict:
            return
        if attempt.is_finished or not attempt.is_stream:
            return
        reply = attempt.reply
        may_flow = not reply.has_begun and reply.texts is None
        if may_flow and not self._get_fallbacks().could_take_over(attempt.plan):
            attempt.relay_early = self._responder.write
            if frames := reply.take_frames():
                await self._responder.write(frames)
        elif ping := reply.take_ping():  # also from among frames that await moderation
            await self._exchange.client.keep_alive(ping)

    def _learn(self, exchange: Exchange) -> None:
        attempt, record, planner = exchange.attempt, exchange.record, self._planner
        if attempt is None:
            return
        plan, candidate, model = attempt.plan, attempt.candidate, attempt.model
        record.trimmed_tokens = plan.trimmed_tokens
        if plan.is_moved:
            record.asked_price = plan.origin.model.price
        left_small_tier = self._first_plan.is_routed and not plan.is_routed
        if (
            left_small_tier
            and attempt.reply.has_begun
            and (chat := self._first_plan.as_conversation())
        ):
            planner.router.remember_large(chat)
        if plan.refused_edits or attempt.additions.refused or self._fallbacks:
            self._learn_refused_edits(attempt)
        planner.reasoners.learn(plan, attempt.reply)
        record_structured(plan, record)
        if not attempt.moments.first_token:
            return
        if keys := candidate.affinity_keys:
            self.fleet.replicas.affinity(model).remember(keys, attempt.replica)
        if prompt := candidate.prompt:
            sent_to = Destination(model.backend_name, candidate.mode, record.replica or "")
            planner.diagnosis.judge(record, prompt, sent_to, model.profile.cache_min_tokens)

    def _learn_refused_edits(self, attempt: Attempt) -> None:
        """An edit counts as refused only once the request has succeeded without it."""
        plan, record, name = attempt.plan, self._exchange.record, attempt.model.name
        refusers = left_out(plan)
        if attempt.reply.has_begun:
            if addition := attempt.additions.refused:
                refusers |= dict.fromkeys(self._planner.refusals.note(plan, [addition]), name)
            if self._fallbacks:
                refusers |= self._fallbacks.learn_from(plan)
        if refusers:
            record.refused_edits = list(refusers)
            record.refused_by = {edit: by for edit, by in refusers.items() if by != name}


def _has_room(reply: Reply) -> bool:
    return reply.finish_reason not in AT_THE_LIMIT if reply.ended else reply.has_answer


def _finish_attempt(exchange: Exchange) -> None:
    if exchange.attempt:
        exchange.attempt.finish()
