"""Choosing which call a server gets next, so that short requests do not wait behind long ones.

Teams get equal shares of predicted work. Within a team the lowest rank goes first, and a rank is
the time of arrival plus a multiple of the predicted work. Once that time has passed, a request is
overdue: nothing new outranks it, and it is no longer held back for the sake of others.

A short request goes whenever a slot is free. A long one may also have to wait for the reasons in
`holds.py`. With `is_on` false, clients' calls go in order of arrival, and the scheduler only
measures them and keeps the gateway's own calls out of their way.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import cast

from gateway.policy.profiles import Profile
from gateway.runtime.fairness import TeamQueue
from gateway.upstream.queue import Priority, SlotQueue, Ticket
from gateway.upstream.schedule.engine import Engine, is_later_than
from gateway.upstream.schedule.holds import Holds, Traffic
from gateway.upstream.schedule.prompt_cache import PromptCache
from gateway.upstream.schedule.ticket import ScheduledTicket
from gateway.upstream.schedule.workers import Load, WorkerLoads

UNLIMITED = 2**31

_TICK_S = 0.01  # how often waiting calls are looked at again, since time alone can free them
_TICK_S_PER_CALL = 0.0002  # a long queue is looked at less often
_LOOKED_AT = 128  # calls at each end of a team's queue
_LONGEST_STEP_S = 30.0  # that a prediction is trusted for
_LEAD_S = 0.05  # a server that batches gets the next long prompt this early, so it never idles
_LONGEST_COURTESY_S = 1.0  # that a long prompt waits for short answers to end
_SLOT_IS_TAKEN_S = 0.02  # after a slice is sent
_SURELY_TAKEN = 0.6  # and for this share of its predicted time
_LONGEST_DEFERRAL_S = 0.03  # for another worker to take its turn
_IDLE_AFTER_S = 0.25  # a client that sends its next request at once finds the server free


class WorkShares:
    """Each team's work so far, on one scale. A team that has been idle gets no credit for it."""

    def __init__(self) -> None:
        self._used_s: dict[str, float] = {}
        self._now_s = 0.0

    def join(self, team: str) -> None:
        self._used_s[team] = max(self._used_s.get(team, 0), self._now_s)

    def after(self, team: str, work_s: float) -> float:
        return self._used_s.get(team, 0) + min(work_s, _LONGEST_STEP_S)

    def charge(self, team: str, work_s: float) -> None:
        self._now_s = max(self._now_s, self._used_s.get(team, 0))
        self._used_s[team] = self.after(team, work_s)

    def settle(self, team: str, charged_s: float, held_s: float) -> None:
        """A call that ended early, as a refused one does, costs only the time that it took."""
        self._used_s[team] = self._used_s.get(team, 0) - max(0, charged_s - held_s)


class Scheduler(SlotQueue):
    """One server's queue. `slots` is what the policy states, or UNLIMITED."""

    def __init__(
        self,
        backend: str,
        name: str,
        profile: Profile,
        clock: Callable[[], float],
        workers: WorkerLoads | None = None,
    ) -> None:
        super().__init__(backend, clock)
        self.is_on = False
        self.refuses_when_full = False
        self.profile = profile
        self.engine = Engine(profile)
        self.cache = PromptCache()
        self.side_calls_ran_until = -math.inf  # on a server that blocks, where they hold up clients
        self._name = name
        self._workers = workers
        self.others = Load()
        self._sliced: dict[ScheduledTicket, None] = {}  # from the first slice to the first token
        self._call_numbers = count(1)
        self._shares = WorkShares()
        self._traffic = Traffic()
        self._prefill_until = self._unscheduled_until = 0.0
        self._is_backlog_known = True  # whether that last time counts every request that is here
        self._ended_at = self._first_token_at = self._granted_at = -math.inf
        self._clients_at = -math.inf
        self._full_since = math.inf
        self._deferring_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    # What callers ask

    def enter(self, ticket: Ticket) -> None:
        assert isinstance(ticket, ScheduledTicket)
        if ticket.priority != Priority.SIDE:
            self._record_arrival(ticket)
        super().enter(ticket)

    def try_take(self, ticket: Ticket) -> bool:
        is_taken = super().try_take(ticket)
        self.grant()
        return is_taken

    def release(self, ticket: Ticket) -> None:
        assert isinstance(ticket, ScheduledTicket)
        self._sliced.pop(ticket, None)
        self._free_slot(ticket)

    def end_slice(self, ticket: ScheduledTicket) -> None:
        """Back into the queue first, so that only what outranks it gets the slot."""
        ticket.turn = None
        self._queues[ticket.priority].append(ticket.team, ticket)
        self._free_slot(ticket)

    def _free_slot(self, ticket: ScheduledTicket) -> None:
        ticket.slice_end = None
        now, was_read = self.clock(), bool(ticket.first_token_at)
        # A server that blocks finishes the prefill of a call that has been hung up on.
        goes_on = ticket.was_hung_up_on and self.profile.prefill_blocks
        if not (was_read or goes_on or ticket in self._sliced):
            self._unscheduled_until -= ticket.unscheduled_s
            ticket.unscheduled_s = 0.0
        if ticket.is_granted:
            self._ended_at = now
            if ticket.entry and (was_read or goes_on):
                self.cache.touch(ticket.entry, now)
            elif ticket.entry:
                self.cache.discard(ticket.entry)
            if goes_on:
                self._prefill_until = min(self._prefill_until, now + _LONGEST_STEP_S)
            else:
                self._recount_prefill(without=ticket)
            if ticket.priority != Priority.SIDE:
                self._clients_at = now
                self._shares.settle(ticket.team, ticket.charged_s, now - ticket.granted_at)
            elif self.profile.prefill_blocks:
                self.side_calls_ran_until = max(now, self._prefill_until if goes_on else 0)
        super().release(ticket)

    def expected_wait_s(self, *, is_batch: bool) -> float:
        reading_s = self._prefill_until - self.clock() if self.engine.prefills_in_turn else 0
        return max(super().expected_wait_s(is_batch=is_batch), reading_s)

    def expected_first_token_s(self, ticket: ScheduledTicket) -> float:
        """For choosing among replicas. The ticket has not entered."""
        ahead = [t for t in self.waiting_clients() if t.rank <= ticket.rank]
        slots = self.limit()
        wait_s = max(0.0, max(self._prefill_until, self.others.prefill_until) - self.clock())
        wait_s += sum(t.prefill_s for t in ahead)
        if not self.engine.prefills_in_turn:
            wait_s = 0.0
        if (excess := self.calls_running() + len(ahead) + 1 - slots) > 0:
            wait_s += excess * (self._average_hold_s or ticket.decode_s) / slots
        return wait_s + ticket.prefill_s

    # What tickets report

    def prompt_was_read(self, ticket: ScheduledTicket) -> None:
        now = self.clock()
        if ticket.work.streams:
            self._learn_limits(ticket)
        self._first_token_at, self.is_down = now, False
        self._sliced.pop(ticket, None)
        self._traffic.record_prefill(now, ticket.prefill_s)
        self._recount_prefill(without=ticket)
        self.grant()

    def others_ran_until(self, ticket: ScheduledTicket) -> float | None:
        """The last moment at which earlier calls can have held this one up, if any can have."""
        if not (ticket.could_lack_slot or (ticket.ahead_s and self.engine.prefills_in_turn)):
            return None
        # Another worker's calls, and a prefill that was hung up on, end unseen.
        return self.clock() if self._workers or ticket.ahead_s else self._ended_at

    def record_cache_outcome(self, depth: int, *, was_hit: bool) -> None:
        if not self.profile.cache_per_slot:
            self.cache.record_outcome(depth, was_hit=was_hit)

    def _learn_limits(self, ticket: ScheduledTicket) -> None:
        engine, own_s = self.engine, ticket.step_s
        earlier = [t for t in self._running() if t.granted_at <= ticket.granted_at]
        answering = sum(t.first_token_at is not None for t in self._running())
        at_once = answering + self.others.running - self.others.prefilling
        engine.slots.record_start(at_once, was_late=self._waited_for_slot(ticket))
        if ticket.ahead_s >= max(4 * _LEAD_S, 0.8 * own_s):
            was_delayed = ticket.was_late(own_s)
            did_overlap = self._first_token_at - ticket.granted_at >= ticket.ahead_s / 2 or any(
                t.first_token_at is None for t in earlier
            )
            if was_delayed or (was_delayed is not None and did_overlap):
                engine.record_overlap(was_delayed=was_delayed)

    def _waited_for_slot(self, ticket: ScheduledTicket) -> bool | None:
        """Whether it waited while the server only decoded, until a call ended. None if unclear.

        It is taken to have missed the cache, so that a wrong prediction is never blamed on slots.
        """
        was_late = ticket.was_late(ticket.step_s) if ticket.could_lack_slot else None
        if not was_late:
            return was_late
        speed = self.engine.speed
        tokens = ticket.work.prompt.size * speed.tokens_per_byte
        since = max(ticket.granted_at, self._first_token_at, self.others.prefill_until)
        has_one_ended = self._workers is not None or self._ended_at > since
        is_unexplained = is_later_than(self.clock() - since, speed.prefill_s(tokens))
        return (has_one_ended and is_unexplained and speed.can_predict(tokens)) or None

    def _record_arrival(self, ticket: ScheduledTicket) -> None:
        now = self.clock()
        self._traffic.record_arrival(now, ticket.tokens)
        if not (self._interactive.count(ticket.team) or self._batch.count(ticket.team)):
            self._shares.join(ticket.team)
        if not (self.is_on and self.engine.speed.can_predict(ticket.tokens)):
            self._is_backlog_known = False
        elif self._is_backlog_known or self._recount_backlog(now):
            # The same requests, served in order of arrival, give the wait that scheduling replaces.
            began = now
            if self.waiting or self.calls_running() or self.others.waiting:
                began = max(now, self._unscheduled_until, self.others.unscheduled_until)
            ticket.unscheduled_s = self._work_s(ticket)
            ticket.unscheduled_wait_s = began - now
            self._unscheduled_until = began + ticket.unscheduled_s

    def _recount_backlog(self, now: float) -> bool:
        """Count the requests that came before the server's speed was known, if it is by now."""
        running = (ticket for ticket in self._running() if ticket.priority != Priority.SIDE)
        present = [*running, *self.waiting_clients()]
        if not all(self.engine.speed.can_predict(ticket.tokens) for ticket in present):
            return False
        for ticket in present:
            done_s = now - ticket.granted_at if ticket.is_granted else 0.0
            ticket.unscheduled_s = max(0.0, self._work_s(ticket) - done_s)
        self._unscheduled_until = now + sum(ticket.unscheduled_s for ticket in present)
        self._is_backlog_known = True
        return True

    def _work_s(self, ticket: ScheduledTicket) -> float:
        """For how long a request would hold up those that came after it."""
        speed, slots = self.engine.speed, self.limit()
        prefill_s = speed.prefill_s(ticket.tokens) / (1 if self.engine.prefills_in_turn else slots)
        return prefill_s + speed.decode_s(ticket.work.kind, ticket.work.output_limit) / slots

    def _recount_prefill(self, without: ScheduledTicket) -> None:
        now = self.clock()
        left_s = sum(ticket.step_s for ticket in self._prefilling() if ticket is not without)
        self._prefill_until = min(self._prefill_until, now + left_s) if left_s else now

    # Granting slots

    def grant(self) -> None:
        now = self.clock()
        if self.profile.cache_per_slot:
            self.cache.most_prompts = min(self.slots, self.engine.slots.at_least)
        for ticket in [t for t in self._sliced if t.is_granted and not t.is_prefilling(now)]:
            if not ticket.slice_end:  # its real request hangs, or shows no first token
                del self._sliced[ticket]
        if self._workers is None:
            super().grant()
        else:
            with self._workers.of_others(self._name, now) as self.others:
                super().grant()
                self._workers.publish(self._name, self._own_load())
        if not self.waiting or self.has_free_slot():
            self._full_since = math.inf
        else:
            self._full_since = min(self._full_since, now)
        if self._timer is None and (self.waiting or self._side or self._running_side_calls):
            tick_s = max(_TICK_S, self.waiting * _TICK_S_PER_CALL)
            self._timer = asyncio.get_running_loop().call_later(tick_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.grant()

    def limit(self) -> int:
        if self.slots != UNLIMITED or not self.is_on:
            return self.slots
        return self.engine.slots.limit or UNLIMITED

    def calls_running(self) -> int:
        return len(self.running) + self.others.running

    def has_free_slot(self) -> bool:
        return self.calls_running() < self.limit()

    def _next_client(self) -> Ticket | None:
        now, slots = self.clock(), self.engine.slots
        is_test = (
            self.is_on
            and self.slots == UNLIMITED
            and self.calls_running() == slots.limit
            and slots.is_test_due(now, full_for_s=now - self._full_since)
        )
        if not (self.has_free_slot() or is_test):
            return None
        if not self.is_on:
            return None if self._defers_to_another_worker(None, now) else super()._next_client()
        load = self._total_load(now)
        holds = Holds(self, load, self._sliced, self._traffic, now)
        for queue in self._queues_in_turn():
            if ticket := self._best_of(queue, holds):
                if holds.lets_short_calls_end(ticket):
                    return None
                if self._defers_to_another_worker(ticket, now):
                    return None
                if is_test:
                    slots.record_test(now)
                queue.discard(ticket.team, ticket)
                self._plan_call(ticket, holds)
                return ticket
        return None

    def _best_of(self, queue: TeamQueue[Ticket], holds: Holds) -> ScheduledTicket | None:
        """The lowest rank that may start, of the team that would then have had the least work."""
        best, least_s = None, math.inf
        for team in queue.teams():
            tickets = self._looked_at(queue, team)
            for ticket in tickets:
                ticket.predict()
            tickets.sort(key=lambda ticket: ticket.rank)
            if head := next(filter(holds.may_start, tickets), None):
                step_s = 0 if head.slices else head.prefill_s + head.decode_s
                if (used_s := self._shares.after(head.team, step_s)) < least_s:
                    best, least_s = head, used_s
        return best

    def _looked_at(self, queue: TeamQueue[Ticket], team: str) -> list[ScheduledTicket]:
        """Of a very long queue, only its two ends and the prompts that are half read."""
        tickets = cast("list[ScheduledTicket]", list(queue.items(team)))
        if len(tickets) <= 2 * _LOOKED_AT:
            return tickets
        begun = [ticket for ticket in self._sliced if ticket in tickets]
        return [*tickets[:_LOOKED_AT], *begun, *tickets[-_LOOKED_AT:]]

    def _defers_to_another_worker(self, ticket: ScheduledTicket | None, now: float) -> bool:
        """Only briefly, since that worker's call may be waiting for something else."""
        is_last_slot = self.calls_running() + 1 >= self.limit()
        is_contended = is_last_slot or (ticket is not None and ticket.is_long)
        if not is_contended or self.others.claim >= self._claim([ticket] if ticket else None):
            return False
        self._deferring_since = self._deferring_since or now
        return now - self._deferring_since < _LONGEST_DEFERRAL_S

    def _plan_call(self, ticket: ScheduledTicket, holds: Holds) -> None:
        """Decide whether this grant is for a slice, and charge it to the team."""
        if ticket.is_long and holds.is_reading_a_long_prompt:
            self.engine.record_overlap_test()
        elif ticket.was_held_for_prefill and not ticket.slices:
            self.engine.record_hold()
        is_useful = self.engine.prefills_in_turn or self.limit() == 1
        # With one slot and no other cache, the first short request would undo the slices.
        is_kept = not self.profile.cache_per_slot or self.cache.most_prompts > 1
        end = ticket.next_slice_end() if is_useful and is_kept else None
        if end and (ticket.slices or holds.expects_short_requests(ticket)):
            ticket.slice_end = end
        decode_s = 0 if ticket.slice_end else ticket.decode_s
        ticket.charged_s = min(ticket.step_s + decode_s, _LONGEST_STEP_S)
        self._shares.charge(ticket.team, ticket.charged_s)

    def _start(self, ticket: Ticket) -> None:
        assert isinstance(ticket, ScheduledTicket)
        now = self.clock()
        ticket.predict()
        until = max(now, self._prefill_until, self.others.prefill_until)
        ahead_s = until - now
        if not ahead_s and (self.others.prefilling or any(self._prefilling())):
            ahead_s = _TICK_S  # they are taking longer than predicted
        could_lack_slot = self.calls_running() >= self.engine.slots.at_least
        ticket.sent(next(self._call_numbers), ahead_s, could_lack_slot=could_lack_slot)
        self._prefill_until = (until if self.engine.prefills_in_turn else now) + ticket.step_s
        self._granted_at, self._deferring_since = now, None
        if ticket.slice_end:
            self._sliced[ticket] = None
        super()._start(ticket)

    def let_through(self, ticket: Ticket) -> None:
        super().let_through(ticket)
        self.grant()

    def _turn_away(self, ticket: Ticket, newcomer: Ticket) -> None:
        """The server's own queue would have taken it, so only a stated limit refuses it."""
        if self.refuses_when_full:
            super()._turn_away(ticket, newcomer)
        else:
            self.let_through(ticket)

    # The gateway's own calls

    def _next_side_call(self) -> Ticket | None:
        now = self.clock()
        load = self._total_load(now)
        if self.profile.prefill_blocks:
            is_idle = not load.running and now - load.clients_at >= _IDLE_AFTER_S
        else:
            is_reading = load.prefill_until > now + _LEAD_S and self.engine.prefills_in_turn
            is_idle = self.has_free_slot() and not (load.waiting or is_reading)
        if not is_idle:
            return None
        # Two prompts that were sliced in turns would keep pushing each other out of a slot.
        begun = [t for t in self._sliced if t.priority == Priority.SIDE and not t.is_granted]
        waiting = (t for team in self._side.teams() for t in self._looked_at(self._side, team))
        holds = Holds(self, load, self._sliced, self._traffic, now)
        ticket = next(filter(holds.may_start_side_call, chain(begun, waiting)), None)
        if ticket is None:
            return None
        self._side.discard(ticket.team, ticket)
        self._side.move_to_back(ticket.team)
        # A server that blocks cannot be stopped in mid-prefill, so a slice is the only way out.
        ticket.slice_end = ticket.next_slice_end() if self.profile.prefill_blocks else None
        return ticket

    def _side_calls_in_the_way(self) -> int:
        load = self._total_load(self.clock())
        if self.profile.prefill_blocks:
            return UNLIMITED if load.clients_at == math.inf else 0
        is_reading = any(t.priority == Priority.SIDE and t.is_long for t in self._prefilling())
        return load.waiting if is_reading or not self.has_free_slot() else 0

    # The load on the server

    def _total_load(self, now: float) -> Load:
        load = self._own_load()
        if self._workers:
            load.add(self.others, now)
        return load

    def _own_load(self) -> Load:
        now, blocks = self.clock(), self.profile.prefill_blocks
        lead_s = _LEAD_S + self.engine.speed.prefill_s(0)
        load = Load(now, len(self.running))
        load.waiting, load.prefill_until = self.waiting, self._prefill_until
        has_clients = self.waiting or load.running > self._running_side_calls
        load.clients_at = math.inf if has_clients else self._clients_at
        for ticket in self._running():
            load.long_calls += ticket.is_long
            if ticket.first_token_at is None:
                load.prefilling += 1
                if not (ticket.slice_end or self.profile.stream):
                    continue  # nothing would show whether waiting for it helps
                is_awaited = blocks and ticket.shows_first_token  # its first token ends the wait
                until = ticket.hung_at if is_awaited else ticket.due_at - lead_s
                if ticket.is_long:
                    load.long_prefill_until = max(load.long_prefill_until, until)
                elif ticket.priority != Priority.SIDE:
                    load.short_calls_until = max(load.short_calls_until, until)
            elif ticket.first_token_at + ticket.decode_s - now <= _LONGEST_COURTESY_S:
                late_s = min(ticket.decode_s, _LONGEST_COURTESY_S) + 5 * _TICK_S
                until = ticket.first_token_at + ticket.decode_s + late_s
                load.short_calls_until = max(load.short_calls_until, until)
        for ticket in self._sliced:
            if ticket.priority != Priority.SIDE:
                load.clients_at = math.inf
                load.long_calls += not ticket.is_granted
                load.sliced_left_s = min(load.sliced_left_s, ticket.prefill_s)
                if self.profile.cache_per_slot:
                    sent_at = ticket.granted_at if ticket.is_granted else math.inf
                    load.slots_open_at = sent_at + _SLOT_IS_TAKEN_S
                    if ticket.slice_end:
                        load.slots_close_at = sent_at + _SURELY_TAKEN * ticket.step_s
        if self._workers:
            load.claim, load.unscheduled_until = self._claim(None), self._unscheduled_until
            load.short_rate = self._traffic.rate(256, 20, now)
        return load

    def _claim(self, tickets: Iterable[ScheduledTicket] | None) -> float:
        """A rank that counts from this worker's last turn, so that workers take turns too."""
        return min(
            (
                max(t.arrived, self._granted_at) + self.is_on * (t.rank - t.arrived)
                for t in tickets or self.waiting_clients()
            ),
            default=math.inf,
        )

    def _running(self) -> Iterable[ScheduledTicket]:
        return cast("Iterable[ScheduledTicket]", self.running)

    def _prefilling(self) -> Iterator[ScheduledTicket]:
        now = self.clock()
        return (ticket for ticket in self._running() if ticket.is_prefilling(now))

    def waiting_clients(self) -> Iterator[ScheduledTicket]:
        for queue in (self._interactive, self._batch):
            for team in queue.teams():
                yield from self._looked_at(queue, team)
