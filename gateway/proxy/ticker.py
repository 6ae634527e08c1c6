"""One timer for all open streams, since one for each would slow every request."""

import asyncio
from collections.abc import Callable
from typing import Final

from gateway.records.timeline import now

_SLACK: Final = 0.02  # of the interval, by which a tick may be late so that it joins others


class Ticker:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._due: dict[object, tuple[float, Callable[[], None]]] = {}  # the soonest first
        self._is_set = False

    def start(self, owner: object, tick: Callable[[], None]) -> None:
        """Call `tick` after each interval, until `stop`."""
        self._due[owner] = (now() + self._interval_s, tick)
        if not self._is_set:
            self._set(self._interval_s)

    def stop(self, owner: object) -> None:
        self._due.pop(owner, None)

    def _set(self, wait_s: float) -> None:
        self._is_set = True
        asyncio.get_running_loop().call_later(wait_s, self._ring)

    def _ring(self) -> None:
        at, ripe, self._is_set = now(), [], False
        for owner, (due, tick) in self._due.items():
            if due > at:
                self._set(max(due - at, self._interval_s * _SLACK))
                break
            ripe.append((owner, tick))
        for owner, tick in ripe:
            self.stop(owner)
            self.start(owner, tick)
            tick()
