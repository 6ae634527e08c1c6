"""Saying that a store is corrupt or has been emptied."""

import logging
import math
import threading
import time

log = logging.getLogger(__name__)

# A deleted store is made anew at once, and a damaged one fails only where it is damaged. So one
# good call proves nothing, and the news stays long enough for a monitor to see it.
_SAID_FOR_S = 300


class Damage:
    def __init__(self) -> None:
        self._problem: str | None = None
        self._until = -math.inf
        self._lock = threading.Lock()  # the reading and the writing thread both find it

    @property
    def problem(self) -> str | None:
        return self._problem if time.monotonic() < self._until else None

    def note(self, problem: str) -> None:
        with self._lock:
            if problem != self.problem:
                log.error("The store is damaged: %s", problem)
            self._problem, self._until = problem, time.monotonic() + _SAID_FOR_S
