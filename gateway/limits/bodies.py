"""The bound on the bytes of request bodies that one worker holds, and each team's share of it."""

import asyncio
from collections import defaultdict
from typing import Final

from gateway.errors import GatewayError, overloaded
from gateway.records.timeline import Timeline, now
from gateway.runtime.fairness import TeamQueue
from gateway.settings import MB

MAX_WAIT_S = 10.0

_LARGE: Final = MB  # a larger body counts twice, for the copies made as it is read and sent on
_VALUE_SIZE: Final = 64  # about the bytes that Python needs for a JSON value, besides its text
# A team may hold this many times what it leaves free: three quarters if it is alone.
_SHARE: Final = 3
# Each waiting request holds the start of its body. A team's first may wait even beyond this.
_MOST_WAITING: Final = 256


class BodyBudget:
    def __init__(self, most: int) -> None:
        self.most = self.free = most
        self.held: defaultdict[str, int] = defaultdict(int)  # by team
        self.requests: defaultdict[str, int] = defaultdict(int)  # being read or answered
        self.waiting: TeamQueue[tuple[Reservation, int, asyncio.Future[None]]] = TeamQueue()

    def admit_waiting(self) -> None:
        """Give free space to waiting requests, starting with the team that holds least."""
        for team in sorted(self.waiting.teams(), key=self.held.__getitem__):
            for hold, size, waiter in self.waiting.items(team):
                if not waiter.done() and hold.take(size):
                    waiter.set_result(None)


class Reservation:
    """One request's part of the budget."""

    __slots__ = ("_budget", "_is_counted", "_team", "_timeline", "_weight")

    def __init__(
        self, budget: BodyBudget, team: str, timeline: Timeline | None, is_counted: bool
    ) -> None:
        """`is_counted` says whether the team's limit on concurrent requests applies to it."""
        self._budget, self._team, self._timeline = budget, team, timeline
        self._is_counted = is_counted
        self._weight = 0
        budget.requests[team] += is_counted

    def take(self, size: int) -> bool:
        """Change the reservation to this size in all, and return whether there was room."""
        budget, team = self._budget, self._team
        # The largest body that is allowed can always get in, however small the budget.
        weight = min(size * 2 if size > _LARGE else size, budget.most // 2)
        more = weight - self._weight
        if more > 0 and budget.held[team] + more > _SHARE * (budget.free - more):
            return False
        self._weight = weight
        budget.held[team] += more
        budget.free -= more
        if more < 0 and budget.waiting:
            budget.admit_waiting()
        return True

    async def wait_for(self, size: int) -> None:
        """Wait until `take` succeeds, or raise a 503. The upload is paused meanwhile."""
        waiting, team, started = self._budget.waiting, self._team, now()
        equal_share = _MOST_WAITING // (waiting.team_count() or 1)
        if waiting.count(team) >= max(1, equal_share):
            raise _no_room()
        waiter = asyncio.get_running_loop().create_future()
        waiting.append(team, entry := (self, size, waiter))
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                await waiter
        except TimeoutError:
            raise _no_room() from None
        finally:
            waiting.discard(team, entry)
            if self._timeline:
                self._timeline.add_backlog(now() - started)

    def take_for_values(self, size: int, values: int) -> None:
        """Many small values take far more memory than their text. Raises a 503."""
        if values * _VALUE_SIZE > size * 2 and not self.take(values * _VALUE_SIZE // 2):
            raise _no_room()

    def release(self, _ended: object = None) -> None:
        self._budget.requests[self._team] -= self._is_counted
        self.take(0)


def _no_room() -> GatewayError:
    return overloaded(
        "The gateway holds as much of your team's requests as it has room for. "
        "The limit is GATEWAY_MAX_BODIES_SIZE."
    )
