"""The bound on request bodies that one worker holds, and each team's part of it."""

import asyncio
from collections import defaultdict, deque
from typing import Final

from gateway.errors import GatewayError, overloaded
from gateway.records.timeline import Timeline, now
from gateway.settings import MB

_LARGE: Final = MB  # counts twice, for the copies made while it is read and sent on
_VALUE_SIZE: Final = 64  # about what Python needs for one, beside its text
# A team may hold this many times what it leaves free: three quarters if it is alone.
_SHARE: Final = 3
_LONGEST_WAIT_S = 10.0
_MOST_WAITING: Final = 256  # each with the start of its body. A team's first may always wait


class BodyBudget:
    def __init__(self, most: int) -> None:
        self.most = self.free = most
        self.held: defaultdict[str, int] = defaultdict(int)  # by team
        self.requests: defaultdict[str, int] = defaultdict(int)  # being read or answered
        self.waiting: dict[str, deque[tuple[Hold, int, asyncio.Future[None]]]] = {}

    def let_in(self) -> None:
        """Give what is free to those who wait, the team that holds least first."""
        for team in sorted(self.waiting, key=self.held.__getitem__):
            for hold, size, turn in self.waiting[team]:
                if not turn.done() and hold.take(size):
                    turn.set_result(None)


class Hold:
    """One request's part of the budget."""

    __slots__ = ("_budget", "_is_counted", "_team", "_timeline", "_weight")

    def __init__(self, budget: BodyBudget, team: str, timeline: Timeline, is_counted: bool) -> None:
        """`is_counted` says whether the team's limit on concurrent requests applies to it."""
        self._budget, self._team, self._timeline = budget, team, timeline
        self._is_counted = is_counted
        self._weight = 0
        budget.requests[team] += is_counted

    def take(self, size: int) -> bool:
        """Hold this much in all, if there is room."""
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
            budget.let_in()
        return True

    async def wait_for(self, size: int) -> None:
        """Wait until `take` succeeds, or raise a 503. The upload stands still meanwhile."""
        waiting, team, started = self._budget.waiting, self._team, now()
        equal_share = _MOST_WAITING // (len(waiting) or 1)
        if team in waiting and len(waiting[team]) >= equal_share:
            raise _no_room()
        turn = asyncio.get_running_loop().create_future()
        waiting.setdefault(team, deque()).append(entry := (self, size, turn))
        try:
            async with asyncio.timeout(_LONGEST_WAIT_S):
                await turn
        except TimeoutError:
            raise _no_room() from None
        finally:
            waiting[team].remove(entry)
            if not waiting[team]:
                del waiting[team]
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
