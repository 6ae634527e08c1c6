"""The wait for one of a backend's slots: interactive first, teams in turn, batch never starved."""

import asyncio
from collections import deque
from collections.abc import Callable

from gateway.errors import GatewayError, retry_after

_INTERACTIVE_PER_BATCH = 9  # while both wait

_Line = dict[str, deque["asyncio.Future[None]"]]  # by team, in the order of their turns


class SlotQueue:
    def __init__(self, backend: str, clock: Callable[[], float]) -> None:
        self.slots = 1
        self.max_waiting = 0
        self.running = 0
        self.waiting = 0
        self._backend = backend
        self._clock = clock
        self._interactive: _Line = {}
        self._batch: _Line = {}
        self._since_batch = 0
        self._usual_hold_s = 0.0

    def configure(self, slots: int, max_waiting: int) -> None:
        self.slots, self.max_waiting = slots, max_waiting
        self._hand_out()

    def try_take(self) -> Callable[[], None] | None:
        """A slot if one is free now, as the function that gives it back."""
        if self.running >= self.slots or self.waiting:
            return None
        self.running += 1
        return self._releaser()

    async def take(self, team: str, *, is_batch: bool) -> Callable[[], None]:
        if release := self.try_take():
            return release
        line = self._batch if is_batch else self._interactive
        if self.waiting >= self.max_waiting and not self._make_room(line, team):
            raise self.overloaded("its queue is full")
        turn = asyncio.get_running_loop().create_future()
        line.setdefault(team, deque()).append(turn)
        self.waiting += 1
        try:
            await turn
        except asyncio.CancelledError:
            if turn in line.get(team, ()):
                self._remove(line, team, turn)
            elif not turn.cancelled() and turn.exception() is None:  # granted in the same instant
                self._release()
            raise
        return self._releaser()

    def expected_wait_s(self, *, is_batch: bool) -> float:
        if self.running < self.slots:
            return 0.0
        ahead = self.waiting if is_batch else sum(map(len, self._interactive.values()))
        return (ahead + 1) * self._usual_hold_s / self.slots

    def overloaded(self, how: str) -> GatewayError:
        message = f"Backend '{self._backend}' is overloaded: {how}."
        wait_s = min(max(self.expected_wait_s(is_batch=True), 1), 30)
        return GatewayError(503, "overloaded", message, headers=retry_after(wait_s))

    def _make_room(self, line: _Line, team: str) -> bool:
        """Turn away the newest request of whoever crowds the queue, if that is someone else."""
        crowded = self._batch if self._batch else line
        if not crowded:
            return False
        largest = max(crowded, key=lambda name: len(crowded[name]))
        if crowded is line and len(line[largest]) <= len(line.get(team, ())) + 1:
            return False
        turn = crowded[largest][-1]
        self._remove(crowded, largest, turn)
        if not turn.done():
            turn.set_exception(self.overloaded("its queue is full"))
        return True

    def _remove(self, line: _Line, team: str, turn: "asyncio.Future[None]") -> None:
        line[team].remove(turn)
        self.waiting -= 1
        if not line[team]:
            del line[team]

    def _releaser(self) -> Callable[[], None]:
        taken_at = self._clock()

        def release() -> None:
            held_s = self._clock() - taken_at
            self._usual_hold_s += (held_s - self._usual_hold_s) * (0.2 if self._usual_hold_s else 1)
            self._release()

        return release

    def _release(self) -> None:
        self.running -= 1
        self._hand_out()

    def _hand_out(self) -> None:
        while self.waiting and self.running < self.slots:
            batchs_turn = not self._interactive or self._since_batch >= _INTERACTIVE_PER_BATCH
            line = self._batch if self._batch and batchs_turn else self._interactive
            self._since_batch = (
                self._since_batch + 1 if self._batch and line is not self._batch else 0
            )
            team = next(iter(line))
            line[team] = line.pop(team)  # to the back, for its next turn
            turn = line[team][0]
            self._remove(line, team, turn)
            if not turn.done():
                self.running += 1
                turn.set_result(None)
