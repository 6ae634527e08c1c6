"""What is known of one replica serving one model: its load, its pace and its breaker."""

import math

_FAILURES_TO_OPEN = 3
_FIRST_OUTAGE_S = 2.0
_LONGEST_OUTAGE_S = 30.0
_LONGEST_COOLDOWN_S = 300.0
_PACE_SAMPLES = 5


class Health:
    def __init__(self) -> None:
        self.in_flight = 0
        self.passed_over = 0  # times in a row, for being slow
        self._failures = 0
        self._out_until = 0.0
        self._log_pace = 0.0
        self._samples = 0

    @property
    def is_broken(self) -> bool:
        return self._failures >= _FAILURES_TO_OPEN

    @property
    def pace(self) -> float | None:
        """Its recent waits for a first token, scaled for the prompts' sizes."""
        return math.exp(self._log_pace) if self._samples >= _PACE_SAMPLES else None

    def is_available(self, now: float) -> bool:
        return now >= self._out_until

    def started(self, now: float) -> None:
        self.in_flight += 1
        if self.is_broken and self.is_available(now):  # this one is the probe; the rest stay away
            self._out_until = now + self._outage_s()

    def succeeded(self) -> None:
        if self.is_broken:
            self._out_until = 0.0
        self._failures = 0

    def failed(self, now: float, retry_after_s: float | None) -> None:
        if retry_after_s is not None:
            self._out_until = max(self._out_until, now + min(retry_after_s, _LONGEST_COOLDOWN_S))
            return
        # Calls that were in flight together fail together, and count as one outage.
        if not self.is_broken or self.in_flight <= 1:
            self._failures += 1
        if self.is_broken:
            self._out_until = max(self._out_until, now + self._outage_s())

    def note_pace(self, pace: float) -> None:
        self._samples += 1
        step = math.log(max(pace, 1e-6)) - self._log_pace
        # One stall is not slowness, so a single sample can move the pace only so far.
        self._log_pace += step if self._samples == 1 else max(-2, min(1, step)) * 0.25

    def _outage_s(self) -> float:
        doublings = min(self._failures - _FAILURES_TO_OPEN, 10)
        return min(_FIRST_OUTAGE_S * 2.0**doublings, _LONGEST_OUTAGE_S)
