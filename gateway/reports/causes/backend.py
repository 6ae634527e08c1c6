"""Causes on the way to the model: its queue, its stalls and its distance."""

from collections import Counter
from statistics import median

from msgspec.structs import replace

from gateway.reports.causes.cause import Cause
from gateway.reports.evidence import Evidence
from gateway.reports.trip import Trip
from gateway.reports.words import duration
from gateway.timing import measures

_QUEUED_FACTOR = 2
_STALL_FACTOR = 4


def queueing(team: Evidence) -> Cause | None:
    def at_backend(trip: Trip) -> float:
        record, load = trip.record, team.loads.get(trip.record.model or "")
        if "queue" in record.backend_ms:
            return min(trip.prefill, record.backend_ms["queue"])
        if not load or (record.concurrency or 0) <= load.quiet_concurrency:
            return 0
        longer = max(1, (measures.fresh_tokens(record) or 0) / max(1, load.quiet_tokens))
        alone = load.quiet_ms * longer
        return trip.prefill - alone if trip.prefill > alone * _QUEUED_FACTOR else 0

    if team.is_batch:
        return None  # a full queue is what keeps a backend busy
    queued = [trip for trip in team.trips if trip.queue + at_backend(trip) > trip.ttft / 4]
    crowded = [t for t in team.trips if (t.record.concurrency or 0) >= _busy_level(queued)]
    if not queued or len(queued) < len(crowded) / 2:
        return None  # as a rule, requests with as much company did not wait: these were stalls
    backend = Counter(trip.record.backend for trip in queued).most_common(1)[0][0] or "main"
    waits = f"{len(queued) / len(team.trips):.0%} of requests wait their turn"
    if sum(trip.queue for trip in queued) >= sum(map(at_backend, queued)):
        evidence = f"{waits} in the gateway's queue for backend '{backend}'."
        remedy = "Add replicas, raise its `concurrency`, or give bulk teams `priority: batch`."
        slots = max(2, _busy_level(queued))
    else:
        evidence = (
            f"{waits} inside backend '{backend}': prefill takes"
            f" {duration(median(trip.prefill for trip in queued))} with {_busy_level(queued)} in"
            f" flight, and {duration(median(t.prefill - at_backend(t) for t in queued))} without"
            " the wait."
        )
        remedy = (
            "Add replicas or slots. Until then, set `concurrency` to the number that it serves at"
            " once, so that the gateway queues instead and lets interactive teams go first."
        )
        # By Little's law, those being served are to those in flight as their times are.
        served = ((t.record.concurrency or 1) * (1 - at_backend(t) / t.total) for t in queued)
        slots = max(1, round(median(served)))
    return Cause(
        "queue",
        "queue",
        "Relieve the queue",
        evidence,
        remedy,
        segment=lambda trip: trip.queue + at_backend(trip),
        without=lambda trip: replace(trip, queue=0, prefill=trip.prefill - at_backend(trip)),
        policy={"backends": {backend: {"concurrency": slots}}},
        is_ceiling=True,
    )


def _busy_level(queued: list[Trip]) -> int:
    return round(median(trip.record.concurrency or 0 for trip in queued)) if queued else 0


def stalls(team: Evidence) -> Cause | None:
    def usual(trip: Trip) -> float:
        speed = team.speeds[trip.record.model]
        return speed.prefill(measures.fresh_tokens(trip.record) or 0) if speed else trip.prefill

    stalled = [trip for trip in team.trips if trip.prefill > _STALL_FACTOR * usual(trip)]
    share = len(stalled) / len(team.trips)
    if team.is_batch or len(stalled) < 3 or share > 0.25 or any(r.hedged for r in team.records):
        return None
    return Cause(
        "prefill",
        "hedge",
        "Hedge against stalls",
        f"{share:.0%} of calls take over {_STALL_FACTOR} times as long to start as their prompt's"
        " length explains.",
        "Send a second copy of a call that is late. It needs another replica or a fallback.",
        segment=lambda trip: max(0, trip.prefill - usual(trip)),
        without=lambda trip: replace(trip, prefill=min(trip.prefill, 3 * usual(trip))),
        levers={"hedge": True},
        is_ceiling=True,
    )


def network(team: Evidence) -> Cause | None:
    def distance(trip: Trip) -> float:
        return min(trip.prefill, trip.record.network_ms or 0)

    if not any(trip.connect + distance(trip) > trip.ttft / 2 for trip in team.trips):
        return None
    return Cause(
        "network",
        "network",
        "Move closer to the backend",
        "Connecting, and time that the backend does not account for, take"
        f" {duration(median(trip.connect + distance(trip) for trip in team.trips))}.",
        "Use a nearer region, and check any proxy on the way.",
        segment=lambda trip: trip.connect + distance(trip),
        without=lambda trip: replace(trip, connect=0, prefill=trip.prefill - distance(trip)),
        is_ceiling=True,
    )
