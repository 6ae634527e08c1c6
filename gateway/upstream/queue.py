"""Waiting for one of a backend's slots.

Interactive requests go before batch requests, but batch is never starved. Within each of the two,
teams take turns. The gateway's own calls run only while no client waits, and give way to one.

A `SlotQueue` serves each team's requests in order of arrival. `schedule/` builds on it.
"""

import asyncio
import enum
from collections.abc import Callable

from gateway.errors import GatewayError, retry_after
from gateway.records.record import Record
from gateway.records.timeline import Moments
from gateway.runtime.fairness import TeamQueue
from gateway.wire.reply import Reply

_INTERACTIVE_PER_BATCH = 9  # slots granted, while both priorities are waiting
_SMOOTHING = 0.2  # the weight of the latest call in the average time that a slot is held


class Priority(enum.IntEnum):
    INTERACTIVE = 0
    BATCH = 1
    SIDE = 2  # a call of the gateway's own


class Ticket:
    """One call's place in a queue, and then its slot. Whoever made it must `release` it."""

    def __init__(self, queue: "SlotQueue", team: str, priority: Priority) -> None:
        self.queue = queue
        self.team = team
        self.priority = priority
        self.granted_at = 0.0
        self.has_waited = False
        self.found_server_down = queue.is_down
        self.give_way: Callable[[], None] | None = None  # ends a side call that is running
        self.has_given_way = False
        self.was_hung_up_on = False  # while the server may still have been reading its prompt
        self.turn: asyncio.Future[None] | None = None

    @property
    def is_granted(self) -> bool:
        return self in self.queue.running

    @property
    def is_worth_stopping(self) -> bool:
        """Whether hanging up on this side call would let a client start sooner."""
        return True

    def release(self) -> None:
        """Give up the slot, or the place in the queue. It is safe to call more than once."""
        self.queue.release(self)

    # What an attempt tells its ticket. Only a scheduler has a use for it.

    def first_token(self, moments: Moments) -> None:
        """The server has read the prompt."""

    def ended(self, moments: Moments, reply: Reply) -> None:
        """The call is over. This may be said more than once."""

    def describe(self, record: Record) -> None:
        """Add what the queue knows of the call to its record."""


class SlotQueue:
    def __init__(self, backend: str, clock: Callable[[], float]) -> None:
        self.slots = 1
        self.max_waiting = 0
        self.running: dict[Ticket, None] = {}  # in the order in which they started
        self.clock = clock
        self.is_down = False  # its server went away, and has not answered since
        self.backend = backend
        self._queues: list[TeamQueue[Ticket]] = [TeamQueue() for _ in Priority]
        self._interactive, self._batch, self._side = self._queues
        self._running_side_calls = 0
        self._grants_since_batch = 0
        self._average_hold_s = 0.0

    @property
    def waiting(self) -> int:
        """Clients' requests. `SideCalls` bounds the gateway's own."""
        return len(self._interactive) + len(self._batch)

    @property
    def is_empty(self) -> bool:
        return not (self.running or self.waiting or self._side)

    def configure(self, slots: int, max_waiting: int) -> None:
        has_grown = slots > self.slots
        self.slots, self.max_waiting = slots, max_waiting
        if has_grown:
            self.grant()

    def enter(self, ticket: Ticket) -> None:
        """Join the queue, and start at once if possible. Raises a 503 if the queue is full."""
        self._queues[ticket.priority].append(ticket.team, ticket)
        self.grant()
        is_waiting_client = ticket.priority != Priority.SIDE and not ticket.is_granted
        if is_waiting_client and self.waiting > self.max_waiting + self._running_side_calls:
            self._turn_away(self._most_crowding(ticket), ticket)

    async def wait(self, ticket: Ticket) -> None:
        """Return once a ticket that has entered has its slot."""
        if not ticket.is_granted:
            if ticket.turn is None:
                ticket.turn = asyncio.get_running_loop().create_future()
            ticket.has_waited = True
            await ticket.turn

    def try_take(self, ticket: Ticket) -> bool:
        """Take a slot only if one is free now and nobody waits for it, as a hedge does."""
        if is_free := self.has_free_slot() and not self.waiting:
            self._start(ticket)
        return is_free

    def let_through(self, ticket: Ticket) -> None:
        """Start a waiting call even if no slot is free, so that it waits in the server."""
        if self._queues[ticket.priority].discard(ticket.team, ticket):
            self._start(ticket)

    def release(self, ticket: Ticket) -> None:
        if ticket.is_granted:
            del self.running[ticket]
            self._running_side_calls -= ticket.priority == Priority.SIDE
            weight = _SMOOTHING if self._average_hold_s else 1
            held_s = self.clock() - ticket.granted_at
            self._average_hold_s += (held_s - self._average_hold_s) * weight
        else:
            self._queues[ticket.priority].discard(ticket.team, ticket)
        ticket.give_way = None
        self.grant()

    def expected_wait_s(self, *, is_batch: bool) -> float:
        if self.has_free_slot():
            return 0.0
        ahead = self.waiting if is_batch else len(self._interactive)
        return (ahead + 1) * self._average_hold_s / self.slots

    def overloaded(self, how: str) -> GatewayError:
        message = f"Backend '{self.backend}' is overloaded: {how}."
        wait_s = min(max(self.expected_wait_s(is_batch=True), 1), 30)
        return GatewayError(503, "overloaded", message, headers=retry_after(wait_s))

    # Granting slots

    def grant(self) -> None:
        """Start whatever may start now."""
        while self.waiting and (ticket := self._next_client()):
            self._start(ticket)
        if self._running_side_calls:
            self._stop_side_calls(self._side_calls_in_the_way())
        while self._side and (ticket := self._next_side_call()):
            self._start(ticket)

    def has_free_slot(self) -> bool:
        return len(self.running) < self.slots

    def _next_client(self) -> Ticket | None:
        """Take the request that goes next out of the queue, if one may go now."""
        if not self.has_free_slot():
            return None
        return self._queues_in_turn()[0].pop_next()

    def _queues_in_turn(self) -> list[TeamQueue[Ticket]]:
        is_batch_due = self._grants_since_batch >= _INTERACTIVE_PER_BATCH
        order = (self._batch, self._interactive) if is_batch_due else self._queues[:2]
        return [queue for queue in order if queue]

    def _next_side_call(self) -> Ticket | None:
        return self._side.pop_next() if self.has_free_slot() and not self.waiting else None

    def _side_calls_in_the_way(self) -> int:
        return self.waiting

    def _stop_side_calls(self, count: int) -> None:
        """The newest go first, since they have done the least."""
        side_calls = [t for t in reversed(self.running) if t.priority == Priority.SIDE]
        for ticket in side_calls[:count]:
            if ticket.give_way and not ticket.has_given_way and ticket.is_worth_stopping:
                ticket.has_given_way = True
                ticket.give_way()

    def _start(self, ticket: Ticket) -> None:
        self.running[ticket] = None
        ticket.granted_at = self.clock()
        if ticket.priority == Priority.SIDE:
            self._running_side_calls += 1
        elif ticket.priority == Priority.INTERACTIVE and self._batch:
            self._grants_since_batch += 1
        else:
            self._grants_since_batch = 0
        if ticket.turn and not ticket.turn.done():
            ticket.turn.set_result(None)

    # A full queue

    def _most_crowding(self, newcomer: Ticket) -> Ticket:
        """The newest request of the team with the most waiting, batch requests first."""
        crowded = self._batch or self._interactive
        largest = max(crowded.teams(), key=crowded.count)
        is_own = crowded is self._queues[newcomer.priority]
        if is_own and crowded.count(largest) <= crowded.count(newcomer.team):
            return newcomer
        return list(crowded.items(largest))[-1]

    def _turn_away(self, ticket: Ticket, newcomer: Ticket) -> None:
        self._queues[ticket.priority].discard(ticket.team, ticket)
        error = self.overloaded("its queue is full")
        if ticket is newcomer:
            raise error
        ticket.turn = ticket.turn or asyncio.get_running_loop().create_future()
        if not ticket.turn.done():
            ticket.turn.set_exception(error)
