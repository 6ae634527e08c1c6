"""Causes on the way to the model: its queue, its stalls and its distance."""

from statistics import fmean, median

from msgspec.structs import replace

from gateway.records import measures
from gateway.reports.causes.cause import SERVER_REMEDIES, Cause, commonest
from gateway.reports.formatting import duration
from gateway.reports.sample import (
    RecordSample,
    TimedRequest,
    percentile,
)

_STALL_FACTOR = 4
_LONG_SHARE = 0.3  # of a server's time, from which long requests explain the short ones' wait


def behind_long_requests(team: RecordSample) -> Cause | None:
    def waited(request: TimedRequest) -> float:
        return request.queue + request.server_queue + team.hidden_wait(request)

    def worked(request: TimedRequest) -> float:
        return request.prefill - team.hidden_wait(request) + request.reasoning + request.decode

    held_up = [
        request
        for request in team.requests
        if request.record.server_kind
        and not request.record.scheduled
        and measures.length_of(request.record) == "short"
        and waited(request) > request.ttft / 4
    ]
    if team.is_batch or not held_up:
        return None
    backend = commonest(request.record.backend for request in held_up)
    held_up = [request for request in held_up if request.record.backend == backend]
    short, long = (team.on_backend(backend, length).requests for length in ("short", "long"))
    turn_ms = fmean(map(worked, short))
    has_long = sum(map(worked, long)) > _LONG_SHARE * sum(map(worked, short + long))
    # The long requests may be another team's. They show as a wait that short ones cannot explain.
    unexplained = [
        request
        for request in held_up
        if (in_flight := request.record.concurrency or 0) > 1
        and waited(request) > 2 * (in_flight - 1) * turn_ms
    ]
    if not has_long and len(unexplained) < len(held_up) / 4:
        return None  # order gains nothing among requests that are alike

    def sent_first(request: TimedRequest) -> TimedRequest:
        # It still waits for the call in progress, which is a slice or another short request.
        prefill = request.prefill - team.hidden_wait(request)
        return replace(
            request, queue=min(waited(request), turn_ms), server_queue=0, prefill=prefill
        )

    return Cause(
        "server_queue",
        "schedule",
        "Let short requests go first",
        f"{len(held_up) / len(short):.0%} of short requests wait behind longer ones at backend"
        f" '{backend}', typically {duration(median(map(waited, held_up)))}.",
        "Turn `schedule` on. It changes no prompt, but long requests finish later, for every team"
        " that uses the backend.",
        segment=waited,
        without=sent_first,
        is_ceiling=True,
        backend=backend,
        backend_keys={"schedule": True},
        length="short",
    )


def model_loads(team: RecordSample) -> Cause | None:
    loads = [request for request in team.requests if request.load]
    backend = commonest(request.record.backend for request in loads)
    loads = [request for request in loads if request.record.backend == backend]
    if len(loads) < 2:
        return None  # a model has to be loaded once
    models = sorted({request.record.model or "" for request in loads})
    remedy = "List it under `keep_loaded`, which keeps it in memory."
    if len(models) > 1:
        remedy = (
            "List the models under `keep_loaded`. They must fit in memory together, and within"
            " `OLLAMA_MAX_LOADED_MODELS`."
        )
    return Cause(
        "load",
        "keep_loaded",
        "Keep the model loaded",
        f"{len(loads) / len(team.requests):.0%} of requests wait for Ollama to load"
        f" {' or '.join(map(repr, models))}, typically {duration(median(r.load for r in loads))}.",
        remedy,
        segment=lambda request: request.load,
        without=lambda request: replace(request, load=0),
        backend=backend,
        backend_keys={"keep_loaded": models},
    )


def queueing(team: RecordSample) -> Cause | None:
    def at_backend(request: TimedRequest) -> float:
        return request.server_queue + team.hidden_wait(request)

    def reading(request: TimedRequest) -> float:
        return request.prefill - team.hidden_wait(request)

    if team.is_batch:
        return None  # a full queue is what keeps a backend busy
    queued = [
        request
        for request, ttft in zip(team.requests, team.times("ttft"), strict=True)
        if request.queue + at_backend(request) > ttft / 4
    ]
    if not queued:
        return None
    busy_level = round(median(request.record.concurrency or 0 for request in queued))
    if len(queued) < sum((record.concurrency or 0) >= busy_level for record in team.records) / 2:
        return None  # most requests at that concurrency did not wait, so these were stalls
    backend = commonest(request.record.backend for request in queued) or "main"
    served_there = team.on_backend(backend, None).requests
    is_reading = sum(reading(r) - r.reasoning - r.decode for r in served_there) > 0
    kind = commonest(request.record.server_kind for request in served_there)
    at_server = SERVER_REMEDIES.get((kind, "reading" if is_reading else "slots"))
    waits = f"{len(queued) / len(team.requests):.0%} of requests wait their turn"
    if sum(request.queue for request in queued) >= sum(map(at_backend, queued)):
        evidence = f"{waits} in the gateway's queue for backend '{backend}'."
        remedy = (
            "Add replicas, raise its `concurrency`, or give bulk teams `priority: batch`. Each of"
            " these affects every team that uses the backend."
        )
        if at_server and any(request.record.scheduled for request in queued):
            remedy = at_server  # the gateway holds only what the server has no slot for
    else:
        evidence = (
            f"{waits} inside backend '{backend}': the first token takes"
            f" {duration(median(r.prefill + r.server_queue for r in queued))} with {busy_level} in"
            f" flight, and {duration(median(map(reading, queued)))} without"
            " the wait."
        )
        # By Little's law, the share of requests being served is the share of time not queued.
        served = ((r.record.concurrency or 1) * (1 - at_backend(r) / r.total) for r in queued)
        remedy = at_server or (
            "Add replicas or slots: the model seems to serve about"
            f" {max(1, round(median(served)))} at once."
        )
    return Cause(
        "queue",
        "queue",
        "Relieve the queue",
        evidence,
        remedy,
        segment=lambda request: request.queue + at_backend(request),
        without=lambda request: replace(request, queue=0, server_queue=0, prefill=reading(request)),
        is_ceiling=True,
    )


def stalls(team: RecordSample) -> Cause | None:
    def usual(request: TimedRequest) -> float:
        speed = team.speeds[request.record.model]
        return (
            speed.prefill(measures.fresh_tokens(request.record) or 0) if speed else request.prefill
        )

    if team.is_batch or any(record.hedged for record in team.records):
        return None
    timely = [
        r.prefill + r.reasoning for r in team.requests if r.prefill <= _STALL_FACTOR * usual(r)
    ]
    stalled = len(team.requests) - len(timely)
    share = stalled / len(team.requests)
    if stalled < 3 or share > 0.25:
        return None
    # A hedge waits for the live p95 by default, which is itself a stall if over 5% of calls stall.
    after_ms = round(1.5 * percentile(timely, 95) + 5, -1)
    return Cause(
        "prefill",
        "hedge",
        "Hedge against stalls",
        f"{share:.0%} of calls take over {_STALL_FACTOR} times as long to start as their prompt's"
        " length explains.",
        f"Send a second copy of a call that has not begun after {duration(after_ms)}.",
        segment=lambda request: max(0, request.prefill - usual(request)),
        without=lambda request: replace(
            request, prefill=min(request.prefill, after_ms + usual(request))
        ),
        levers={"hedge": {"after": f"{after_ms:.0f}ms", "budget": f"{max(0.05, 2 * share):.0%}"}},
        is_ceiling=True,
    )


def network(team: RecordSample) -> Cause | None:
    def distance(request: TimedRequest) -> float:
        return min(request.prefill, request.record.network_ms or 0)

    timed = zip(team.requests, team.times("ttft"), strict=True)
    if not any(request.connect + distance(request) > ttft / 2 for request, ttft in timed):
        return None
    return Cause(
        "network",
        "network",
        "Move closer to the backend",
        "Connecting, and time that the backend does not account for, take"
        f" {duration(median(request.connect + distance(request) for request in team.requests))}.",
        "Use a nearer region, and check any proxy on the way.",
        segment=lambda request: request.connect + distance(request),
        without=lambda request: replace(
            request, connect=0, prefill=request.prefill - distance(request)
        ),
        is_ceiling=True,
    )
