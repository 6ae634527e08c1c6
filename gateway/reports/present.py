"""The present state of backends, fallbacks and spending, and the words for it."""

from typing import Literal, NamedTuple

from msgspec import Struct

from gateway.records.record import FAULTS

_FAILURES_IN_A_ROW = 3
_ANSWERS_TO_RECOVER = 5

ReplicaState = Literal["unused", "healthy", "unsteady", "silent", "failing"]


class ReplicaSeen(Struct):
    """One replica, as one worker sees it. A time is 0 if that has not happened."""

    backend: str
    address: str
    in_flight: int
    hung: int
    silent_since: float
    answered_at: float
    answering_since: float
    failed_at: float
    failing_since: float
    fault: str | None
    failures: list[bool]  # of its latest calls, the oldest first


class ReplicaNow(NamedTuple):
    backend: str
    replica: str | None  # None where the backend has only one
    state: ReplicaState
    since: float
    text: str
    in_flight: int


class FallbackInUse(NamedTuple):
    team: str
    asked: str
    answering: str
    since: float
    last_at: float


class Spent(NamedTuple):
    team: str
    dollars: float
    limit: float
    per: str
    resets_at: float


class Now(Struct):
    at: float
    shows_load: bool
    replicas: list[ReplicaNow] = []
    waiting: int = 0
    fallbacks: list[FallbackInUse] = []
    spent: list[Spent] = []

    @property
    def is_calm(self) -> bool:
        return not self.fallbacks and all(r.state in ("unused", "healthy") for r in self.replicas)


def replica_now(backend: str, replica: str | None, seen: list[ReplicaSeen]) -> ReplicaNow:
    state, since, text = _state_of(seen)
    return ReplicaNow(backend, replica, state, since, text, sum(each.in_flight for each in seen))


def _state_of(seen: list[ReplicaSeen]) -> tuple[ReplicaState, float, str]:
    """The latest news wins, since a worker that gets no traffic keeps its last impression."""
    answered_at = max((each.answered_at for each in seen), default=0)
    failed_at = max((each.failed_at for each in seen), default=0)
    fault = next((FAULTS.get(e.fault or "", "fails") for e in seen if e.failed_at == failed_at), "")
    hung = [each for each in seen if each.hung]
    silent_since = min((each.silent_since for each in hung), default=0)
    if failing := [each for each in seen if each.failed_at > answered_at]:
        since = max(answered_at, min(each.failing_since for each in failing))
        in_a_row = sum(_at_end(each.failures, True) for each in failing)
        if in_a_row >= _FAILURES_IN_A_ROW or not answered_at:
            return "failing", since, f"It {fault}. No call has succeeded since."
    if hung and answered_at < silent_since:
        count = sum(each.hung for each in hung)
        calls = "One call has" if count == 1 else f"{count:,} calls have"
        said = f"{calls} had nothing from it, and no other was answered. It is hung, or very slow."
        return "silent", silent_since, said
    if not answered_at:
        return "unused", 0, "No call to it has ended since the gateway started."
    if failed_at > answered_at:
        return "unsteady", failed_at, f"Its latest call failed: it {fault}."
    latest = max(seen, key=lambda each: each.answered_at)
    failures, answers = sum(latest.failures), _at_end(latest.failures, False)
    is_intermittent = failures > _at_end(latest.failures[:-answers], True)
    if failures >= _FAILURES_IN_A_ROW and is_intermittent and answers < _ANSWERS_TO_RECOVER:
        said = f"{failures} of its last {len(latest.failures)} calls failed. At times it {fault}."
        return "unsteady", failed_at, said
    since = max(failed_at, min(e.answering_since for e in seen if e.answered_at > failed_at))
    return "healthy", since, "It answers again." if failed_at else "It answers."


def _at_end(outcomes: list[bool], wanted: bool) -> int:
    """How many of the last ones, in a row, are as wanted."""
    return next((n for n, each in enumerate(reversed(outcomes)) if each != wanted), len(outcomes))
