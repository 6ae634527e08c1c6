"""Per-team limits on requests, tokens and concurrency."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.errors import GatewayError
from gateway.policy.schema import Limits


class Bucket:
    """Refills continuously, and holds a minute's worth. It may go into debt."""

    def __init__(self) -> None:
        self._spent = 0.0
        self._at = 0.0

    def wait_for(self, amount: float, per_minute: float, now: float) -> float:
        """Seconds until `amount` is there. More than it can hold waits for a full bucket."""
        self._spent = max(0.0, self._spent - (now - self._at) * per_minute / 60)
        self._at = now
        return max(0.0, (self._spent + min(amount, per_minute) - per_minute) * 60 / per_minute)

    def spend(self, amount: float) -> None:
        self._spent = max(0.0, self._spent + amount)


@dataclass(slots=True)
class _Use:
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    running: int = 0


class TeamLimits:
    """Each of several workers enforces an equal part of a limit."""

    def __init__(self, workers: int, clock: Callable[[], float]) -> None:
        self._workers = workers
        self._clock = clock
        self._teams: dict[str, _Use] = {}

    def admit(self, team: str, limits: Limits, estimated_tokens: int) -> Callable[[int], None]:
        """Raise a 429, or return what to call with the tokens really used once the request ends."""
        use = self._teams.get(team) or self._teams.setdefault(team, _Use())
        if limits.concurrent and use.running >= math.ceil(limits.concurrent / self._workers):
            raise too_many(f"{limits.concurrent} concurrent requests", 1)
        charges = (
            (use.requests, 1, limits.requests_per_minute, "requests"),
            (use.tokens, estimated_tokens, limits.tokens_per_minute, "tokens"),
        )
        now = self._clock()
        waits = [
            (bucket.wait_for(amount, limit / self._workers, now), limit, unit)
            for bucket, amount, limit, unit in charges
            if limit
        ]
        wait_s, limit, unit = max(waits, default=(0, 0, ""))
        if wait_s > 1e-6:
            raise too_many(f"{limit} {unit} per minute", wait_s)
        use.requests.spend(1 if limits.requests_per_minute else 0)
        use.tokens.spend(estimated_tokens if limits.tokens_per_minute else 0)
        use.running += 1

        def settle(used_tokens: int) -> None:
            use.running -= 1
            use.tokens.spend(used_tokens - estimated_tokens if limits.tokens_per_minute else 0)

        return settle


def retry_after(seconds: float) -> list[tuple[bytes, bytes]]:
    return [
        (b"retry-after", b"%d" % math.ceil(seconds)),
        (b"retry-after-ms", b"%d" % math.ceil(seconds * 1000)),
    ]


def too_many(limit: str, wait_s: float) -> GatewayError:
    message = f"Your team has reached its limit of {limit}. Try again in {math.ceil(wait_s)} s."
    return GatewayError(429, "rate_limit_exceeded", message, headers=retry_after(wait_s))
