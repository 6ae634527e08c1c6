"""The only way to a backend: one loop over a request's candidates."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final, NamedTuple, TypeVar

from gateway.errors import NO_RETRY, GatewayError
from gateway.http.pool import CONNECT_TIMEOUT_S, Upload
from gateway.native import allow_thread_switch
from gateway.plan import Plan
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model
from gateway.records.record import Record, extra_call
from gateway.records.timeline import now
from gateway.runtime.offload import INLINE, Offload
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call
from gateway.upstream.candidate import CachedSize, Candidate, PlannedCandidate
from gateway.upstream.failover import Failover
from gateway.upstream.fleet import Fleet
from gateway.upstream.health import TeamTimeout
from gateway.upstream.queue import Priority, SlotQueue, Ticket
from gateway.upstream.retries import RETRY_SHARE, may_send_a_copy
from gateway.upstream.waiting import SlotWait
from gateway.wire.content import estimate_tokens
from gateway.wire.jsoncodec import encode
from gateway.wire.request import Generation

T = TypeVar("T", bound=Candidate)
C = TypeVar("C", bound=Call)

# A caller's own timer may cancel a call just before ours ends it. Past this share, it timed out.
_NEARLY_TIMED_OUT: Final = 0.7
LONGEST_WAIT_FOR_IDLE_S: Final = 60.0


class Dispatch:
    """Every call to a backend goes through a worker's one Dispatch, whoever it is for.

    Finishing a call frees its slot and tells the replica's breaker. Dispatch finishes the calls
    that fail and those that it reads whole. The caller finishes a call that it is given to read.
    """

    def __init__(
        self,
        fleet: Fleet,
        cached_size: CachedSize,
        add_record: Callable[[Record], None] | None = None,
    ) -> None:
        self.fleet = fleet
        self.has_money: Callable[[str], bool] = lambda team: True
        self._add_record = add_record
        self._cached_size = cached_size

    async def run(self, failover: Failover[T, C]) -> C:
        """Try each candidate in turn, and return the first call that answers."""
        candidate = await failover.first()
        self.fleet.retry_budget(candidate.model.backend).earn(RETRY_SHARE)
        while True:
            try:
                is_queued = candidate.model.is_queued
                ticket = await failover.wait_for_slot(candidate) if is_queued else None
                return await failover.send(failover.start_call(candidate, ticket))
            except GatewayError as error:
                failover.record_error(error)
            candidate = await failover.after_error(candidate)

    # Candidates for a plan

    def unplaced(self, plan: Plan[Generation]) -> PlannedCandidate:
        """For a prediction, or for a replica that is already chosen."""
        return PlannedCandidate(plan, self._cached_size)

    def candidate_for(self, plan: Plan[Generation], offload: Offload = INLINE) -> PlannedCandidate:
        """With the keys that choose its replica. For a large request, call it through `offload`."""
        candidate, backend = self.unplaced(plan), plan.model.backend
        if (count := len(backend.replicas)) > 1 and backend.spec.affinity:
            affinity = self.fleet.replicas.affinity(plan.model)
            candidate.affinity_keys = affinity.keys(plan.request, plan.team, plan.moved_text, count)
        if offload.is_large:  # later, this would run on the event loop
            allow_thread_switch()
            candidate.measure_prompt()
        return candidate

    def replica_for(self, plan: Plan[Generation]) -> Address:
        """Where this request would go now."""
        candidate = self.candidate_for(plan)
        choose = partial(
            self.fleet.replicas.choose,
            plan.model,
            candidate.affinity_keys,
            team_timeout=candidate.team_timeout,
        )
        return plan.pinned_replica or choose() or choose(even_if_out=True) or candidate.replica

    # Calls that no client waits for

    async def in_background(
        self,
        plan: Plan[Generation],
        forwarded: Mapping[str, str],
        timeout_s: float,
        *,
        replica: Address | None = None,
        until_answer: bool = False,
        is_asked_for: bool = False,
        bill: Record | None = None,
        offload: Offload = INLINE,
        is_wanted: Callable[[], bool] | None = None,
        on_sent: Callable[[SlotQueue], None] | None = None,
    ) -> Attempt | None:
        """Make one call for the gateway itself: a shadow, a sample, or the warming of a cache.

        It waits until the backend is idle, and gives way to any client that needs its slot. It
        returns None if it would repeat a side effect, if the team has spent its limit, or if the
        backend was never idle for long enough. It never fails over, and raises GatewayError or
        TimeoutError. With `until_answer` the call ends at its first visible token. A probe that
        `is_asked_for` by an operator is made at once. If the model begins to answer, the record
        `bill` gets its tokens and is stored.
        """
        if not self.has_money(plan.team):
            return None
        if replica:
            candidate = self.unplaced(plan)
        else:
            candidate = await offload.run(partial(self.candidate_for, plan, offload))
            replica = self.fleet.replicas.choose(plan.model, candidate.affinity_keys)
        if replica is None or not (is_asked_for or may_send_a_copy(plan.request)):
            return None
        candidate.replica = replica
        give_up_at = now() + min(timeout_s, LONGEST_WAIT_FOR_IDLE_S)
        while True:
            ticket = None
            if plan.model.is_queued and not is_asked_for:
                wait = SlotWait(self.fleet, candidate, Priority.SIDE, "side", forwarded, offload)
                if not (ticket := await wait.until_idle(give_up_at - now(), is_wanted)):
                    return None
            attempt = Attempt(self.fleet, candidate, forwarded, ticket, offload, buffered=True)
            try:
                await self._read_side_call(attempt, timeout_s, until_answer, bill)
                return attempt
            except TimeoutError:
                if not (ticket and ticket.has_given_way):
                    raise
            finally:
                if ticket and on_sent:
                    on_sent(ticket.queue)
            if not plan.model.is_free:  # starting over would be paid for twice
                return None
            bill = bill and extra_call(bill.spent_on or "", bill)

    async def _read_side_call(
        self, attempt: Attempt, timeout_s: float, until_answer: bool, bill: Record | None
    ) -> None:
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                if attempt.ticket:
                    attempt.ticket.give_way = partial(_end_now, timeout)
                await attempt.begin()
                while not (attempt.reply.ended or (until_answer and attempt.reply.has_answer)):
                    await attempt.read_events()
                if attempt.ticket:
                    attempt.ticket.give_way = None
            if code := attempt.reply.error_code:  # half an answer must not be compared or stored
                raise GatewayError(502, code, "The backend ended its answer as failed.")
            if attempt.reply.ended:
                await attempt.drain()
        except GatewayError as error:
            attempt.finish(error)
            raise
        finally:
            attempt.finish()
            attempt.close()
            if bill and attempt.moments.first_token:
                self.bill(attempt, bill)

    def bill(self, attempt: Attempt, record: Record) -> None:
        """Store the cost of a call whose answer no client got."""
        if self._add_record:
            plan = attempt.plan
            attempt.record_outcome(record)
            if record.input_tokens is None:  # it was ended before its usage came
                record.input_tokens = estimate_tokens(encode(plan.request.body))
                record.estimated = ["tokens"]
            record.model, record.price = plan.model.name or None, plan.model.price
            self._add_record(record)

    # Calls that generate nothing. They try each replica, but never queue or go to another model.

    async def fetch(
        self,
        model: Model,
        path: str,
        forwarded: Mapping[str, str],
        body: bytes | None,
        *,
        query: str = "",
        replica: Address | None = None,
        timeout_s: float | None = None,
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
        on_call: Callable[[Call], None] | None = None,
    ) -> bytes:
        """Get a whole reply, such as embeddings or a list of models. No body means a GET."""
        candidate = Candidate(model, TeamTimeout("", timeout_s) if timeout_s else None)
        message = _Message("GET" if body is None else "POST", path, query, forwarded, body)
        failover = _Fetch(self.fleet, candidate, message, on_call, False, replica)
        failover.set_timeouts(timeout_s, connect_timeout_s)
        try:
            await self.run(failover)
        except TimeoutError:
            raise _timed_out(model) from None
        return failover.content

    async def open(
        self,
        model: Model,
        method: str,
        path: str,
        forwarded: Mapping[str, str],
        body: bytes | Upload | None,
        *,
        query: str,
        replica: Address | None,
        has_side_effects: bool,
        on_call: Callable[[Call], None],
    ) -> Call:
        """Begin a call that is passed through, and return once its reply has a good status."""
        only_once = has_side_effects or isinstance(body, Upload)
        message = _Message(method, path, query, forwarded, body)
        return await self.run(
            _PassThrough(self.fleet, Candidate(model), message, on_call, only_once, replica)
        )

    def call_to(self, model: Model, replica: Address, forwarded: Mapping[str, str]) -> Call:
        """An unsent call about something that only this replica holds, such as a response."""
        candidate = Candidate(model)
        candidate.replica = replica
        return Call(self.fleet, candidate, forwarded)


class _Message(NamedTuple):
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes | Upload | None


class _PassThrough(Failover[Candidate, Call]):
    """Sends the same bytes to each replica, and leaves the reply's body unread."""

    def __init__(
        self,
        fleet: Fleet,
        first: Candidate,
        message: _Message,
        on_call: Callable[[Call], None] | None,
        has_side_effects: bool,
        pinned: Address | None,
    ) -> None:
        super().__init__(fleet, first, has_side_effects=has_side_effects, pinned=pinned)
        self._message = message
        self._on_call = on_call
        self._connect_timeout_s = CONNECT_TIMEOUT_S

    def new_call(self, candidate: Candidate, ticket: Ticket | None) -> Call:
        call = Call(self.fleet, candidate, self._message.headers, self._connect_timeout_s)
        if self._on_call:
            self._on_call(call)
        return call

    async def send(self, call: Call) -> Call:
        method, path, query, _, body = self._message
        try:
            await call.open(method, path, body, query, only_once=self._has_side_effects)
        except GatewayError as error:
            call.finish(None if isinstance(body, Upload) and body.is_at_fault else error)
            raise
        return call


class _Fetch(_PassThrough):
    """Also reads the reply whole. One timeout spans all the replicas that are tried."""

    content = b""

    def set_timeouts(self, timeout_s: float | None, connect_timeout_s: float) -> None:
        self._timeout_s, self._deadline = timeout_s, now() + (timeout_s or 0)
        self._connect_timeout_s = connect_timeout_s

    def new_call(self, candidate: Candidate, ticket: Ticket | None) -> Call:
        if self._timeout_s and now() >= self._deadline:
            raise TimeoutError
        return super().new_call(candidate, ticket)

    async def send(self, call: Call) -> Call:
        method, path, query, _, body = self._message
        started, timeout_s = now(), self._timeout_s
        allowed_s = timeout_s and self._deadline - started
        if allowed_s and call.is_probe and len(call.model.backend.replicas) > self.calls:
            allowed_s /= 2  # this replica was down, so leave time to ask another
        try:
            async with asyncio.timeout(allowed_s):
                await call.open(method, path, body, query)
                self.content = await call.read_whole(self.fleet.settings.max_reply_size)
        except TimeoutError:
            call.finish(_timed_out(call.model))
            raise _timed_out(call.model) from None
        except asyncio.CancelledError:
            is_overdue = timeout_s and now() - started > timeout_s * _NEARLY_TIMED_OUT
            call.finish(_timed_out(call.model) if is_overdue else None)
            raise
        except GatewayError as error:
            call.finish(error)
            raise
        call.finish(has_answered=True)
        return call


def _end_now(timeout: asyncio.Timeout) -> None:
    if not timeout.expired():
        timeout.reschedule(0)


def _timed_out(model: Model) -> GatewayError:
    message = f"Backend '{model.backend.name}' did not answer in time."
    return GatewayError(504, "reply_timeout", message, headers=NO_RETRY)
