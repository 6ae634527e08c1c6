"""Causes in the gateway itself, and in the work that comes before the model."""

from collections import Counter
from statistics import median

from msgspec.structs import replace

from gateway.records.timeline import APP
from gateway.reports.causes.cause import Cause
from gateway.reports.formatting import duration
from gateway.reports.sample import (
    RecordSample,
    TimedRequest,
    percentile,
)


def backlog(team: RecordSample) -> Cause | None:
    def waited(request: TimedRequest) -> float:
        return request.record.stages_ms.get("backlog", 0)

    waiting = zip(map(waited, team.requests), team.times("ttft"), strict=True)
    if not (waits := [ms for ms, ttft in waiting if ms > ttft / 4]):
        return None
    return Cause(
        "backlog",
        "workers",
        "Give the gateway more workers",
        f"{len(waits) / len(team.requests):.0%} of requests wait for the gateway itself, typically"
        f" {duration(percentile(waits, 50))}, before it can start on them.",
        "Raise `--workers` if there are cores to spare, or add gateways.",
        segment=waited,
        without=lambda request: replace(request, before=request.before - waited(request)),
        is_ceiling=True,
    )


def rerank(team: RecordSample) -> Cause | None:
    if not (times := [request.rerank for request in team.requests if request.rerank]):
        return None
    return Cause(
        "rerank",
        "rerank",
        "Drop the rerank",
        f"Reranking takes {duration(median(times))} before the model can start.",
        "Turn it off, or give it fewer `candidates`.",
        segment=lambda request: request.rerank,
        without=lambda request: replace(request, rerank=0),
        levers={"retrieval": {"rerank": False}},
    )


def retrieval(team: RecordSample) -> Cause | None:
    if not (times := [request.retrieval for request in team.requests if request.retrieval]):
        return None
    return Cause(
        "retrieval",
        "retrieval",
        "Search sooner, or for less",
        f"Retrieval takes {duration(median(times))} before the model can start.",
        "Call /gateway/prefetch while the user types, or ask for fewer candidates.",
        segment=lambda request: request.retrieval,
        without=lambda request: replace(request, retrieval=0),
        levers={"retrieval": {"candidates": 10}},
        is_ceiling=True,
    )


def moderation(team: RecordSample) -> Cause | None:
    if not (times := [r.moderation for r in team.requests if r.moderation and not r.speculative]):
        return None
    return Cause(
        "moderation",
        "moderation",
        "Moderate while the model reads",
        f"The model waits {duration(median(times))} for moderation.",
        "Start both at once. No text leaves before the verdict, but the model sees every prompt.",
        segment=lambda request: max(0, request.moderation - request.retrieval - request.rerank),
        without=lambda request: replace(request, speculative=True),
        levers={"moderation": {"mode": "speculative"}},
    )


def application(team: RecordSample) -> Cause | None:
    spent: Counter[str] = Counter()
    for record in team.records:
        if record.app_ms:
            spent.update(record.app_ms)
    if not spent or team.is_batch:
        return None
    name = spent.most_common(1)[0][0]
    times = [record.app_ms[name] for record in team.records if name in record.app_ms]
    return Cause(
        APP + name,
        "application",
        f"Shorten the application's {name}",
        f"The application spends {duration(median(times))} on it before it calls the gateway.",
        "Run it beside other work, start it while the user types, or leave it out.",
        segment=lambda request: request.record.app_ms.get(name, 0),
        without=lambda request: replace(
            request, app=request.app - request.record.app_ms.get(name, 0)
        ),
        measure="wait",
        is_ceiling=True,
    )
