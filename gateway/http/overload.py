"""Telling an overload from a burst or a stall, by how the backlog behaves. No I/O.

A burst stops arriving, and what piled up in a stall is old. Only in an overload do new requests
keep coming faster than they are started. Time is counted in the event loop's own CPU, so a busy or
suspended machine does not make a burst look longer.
"""

import time
from collections.abc import Callable
from typing import Final

_WINDOW_S: Final = 0.05  # of CPU
_RISES: Final = 3  # windows that end with more behind than ever
_RECENT: Final = 10  # windows. Once it is too late for a burst, the rises need not be in a row
_LARGEST_BURST: Final = 600  # requests behind. With fewer, it takes the next two together
_LONGEST_BURST_S: Final = 1.0  # of CPU since the backlog began
_LEAST_WORK_S: Final = 0.25  # of CPU that it would take to catch up
# Clients that wait for each answer stop the backlog from growing, but may still be far too many.
_LONGEST_STANDING_S: Final = 3.0
_MOST_STANDING_WORK_S: Final = 1.0
_STALL_S: Final = 0.25  # one turn of the loop
_CALM_S: Final = 2.0  # without a refusal, after which the overload is over
_TARGET_WAIT_S: Final = 0.15


class Overload:
    def __init__(self, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self.capacity = 1  # how many may wait during an overload
        self._cpu_clock = cpu_clock
        self._over_at = 0.0
        self._was_stalled = False
        self.backlog_began(0.0)

    def is_on(self, at: float) -> bool:
        return at < self._over_at

    def refused(self, at: float) -> None:
        self._over_at = at + _CALM_S

    def backlog_began(self, at: float) -> None:
        self._since = self._window_at = at
        self._cpu_since = self._window_cpu = self._cpu_clock()
        self._behind = self._most_behind = self._started = self._window_started = 0
        self._rose: list[bool] = []  # for each recent window

    def queued(self, arrived: float) -> None:
        self._behind += arrived >= self._since

    def turned(self, at: float, took_s: float, started: int) -> None:
        """The loop has turned and started some requests, and others are still waiting."""
        was_stalled, self._was_stalled = self._was_stalled, took_s > _STALL_S
        if self._was_stalled and not was_stalled:
            self.backlog_began(at)
            return
        self._behind -= started
        self._started += started
        self._window_started += started
        if (cpu := self._cpu_clock()) - self._window_cpu >= _WINDOW_S:
            self._end_window(at, cpu)

    def _end_window(self, at: float, cpu: float) -> None:
        behind, stood_s = self._behind, cpu - self._cpu_since
        fitting = self._window_started / (at - self._window_at) * _TARGET_WAIT_S
        self.capacity = round((self.capacity + fitting) / 2)
        self._window_at, self._window_cpu, self._window_started = at, cpu, 0
        self._rose = rose = [*self._rose[1 - _RECENT :], behind > self._most_behind]
        self._most_behind = max(behind, self._most_behind)
        work_s = behind * stood_s / self._started
        is_steep = behind > _LARGEST_BURST and sum(rose[-_RISES:]) == _RISES
        is_lasting = stood_s > _LONGEST_BURST_S and rose[-1] and sum(rose) >= _RISES
        is_growing = (is_steep or is_lasting) and work_s > _LEAST_WORK_S
        stays = behind > max(_LARGEST_BURST, 0.9 * self._most_behind)
        is_stuck = stays and stood_s > _LONGEST_STANDING_S and work_s > _MOST_STANDING_WORK_S
        if is_growing or is_stuck:
            self._over_at = at + _CALM_S
            self.backlog_began(at)
