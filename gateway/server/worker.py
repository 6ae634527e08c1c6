"""The one place where a worker's services are built, started and stopped.

`running` goes in order of dependence: shared state, the way to backends, the request pipeline, its
observers, and background loops. Shutdown undoes them in reverse.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from gateway.core.client import Ticker
from gateway.errors import GatewayError
from gateway.http.pool import Pool
from gateway.jobs.queue import JobQueue
from gateway.jobs.runner import JobRunner
from gateway.levers.budget import BudgetLever
from gateway.levers.cache import ResponseCache
from gateway.levers.moderation.lever import ModerationLever
from gateway.levers.prefetch.lever import PrefetchLever
from gateway.levers.prefetch.next_turn import NextTurnWarmer
from gateway.levers.prefetch.work import PrefetchedWork
from gateway.levers.prefix.background import ask_about_templates, share_templates
from gateway.levers.prefix.keep_warm import CacheWarmer
from gateway.levers.retrieval.lever import RetrievalLever
from gateway.levers.side_calls import SideCalls
from gateway.limits.admission import identify
from gateway.limits.bodies import BodyBudget
from gateway.limits.spend import SpendLimits
from gateway.notices.outbox import Outbox
from gateway.notices.webhooks import WebhookSender
from gateway.plan import Plan
from gateway.policy.compiled import Caller
from gateway.policy.live import LivePolicy
from gateway.proxy.pipeline import Observers, Pipeline
from gateway.proxy.planner import Planner
from gateway.reports.notifier import Notifier
from gateway.resources.batch_billing import BatchBilling
from gateway.resources.handler import Resources
from gateway.resources.ownership import Owners
from gateway.resources.stored_responses import StoredResponses
from gateway.runtime.background import BackgroundLoop, in_background
from gateway.runtime.worker_memory import WorkerMemory
from gateway.server.present import Present
from gateway.server.shedding import Shedder
from gateway.server.state import State, shared_state
from gateway.settings import Settings
from gateway.sockets.acceptor import Sockets
from gateway.store.buffered import BufferedStore
from gateway.store.texts import TEXT_STORES, keep_expiring
from gateway.telemetry.conditions import Conditions, WhatIfSampler
from gateway.telemetry.logs import RequestLog
from gateway.telemetry.metrics import Metrics
from gateway.trials.capture import Capturer
from gateway.trials.enrolment import Enrolment
from gateway.trials.ledger import Ledger
from gateway.trials.notices import log_verdict, send_notices
from gateway.trials.pairs import PairMaker
from gateway.trials.shadow import Shadower
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.fleet import Fleet
from gateway.upstream.recognition import Recogniser
from gateway.upstream.schedule.watch import ServerWatch
from gateway.upstream.services import Services
from gateway.wire.request import Generation

log = logging.getLogger(__name__)

_TRACE_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

# How long start-up waits for each of these, before it serves requests without them.
_RECOGNITION_WAIT_S = 0.5  # a server that is up says what kind it is well within this
_TRIALS_WAIT_S = 2  # until their state has been read, the levers on trial are off
_INDEXING_WAIT_S = 5  # enough for a small folder to be searchable from the first request


@dataclass
class Worker:
    """The services that routes use."""

    settings: Settings
    policy: LivePolicy
    store: BufferedStore
    pipeline: Pipeline
    ledger: Ledger
    jobs: JobRunner
    metrics: Metrics
    shedder: Shedder
    sockets: Sockets
    present: Present
    is_draining: bool = False

    def begin_draining(self) -> None:
        self.is_draining = self.sockets.is_draining = True
        self.jobs.claims_jobs = False


@dataclass
class _Upstream:
    """What plans requests, and sends them to backends and outside services."""

    planner: Planner
    plan_side_call: Callable[..., Plan[Generation]]
    dispatch: Dispatch
    services: Services
    side_calls: SideCalls


@contextlib.asynccontextmanager
async def running(
    settings: Settings, policy: LivePolicy, memory: WorkerMemory | None
) -> AsyncIterator[Worker]:
    async with contextlib.AsyncExitStack() as stack:
        # Shared state.
        state = await stack.enter_async_context(shared_state(settings, memory))
        metrics = Metrics(state.store, memory)
        ledger = Ledger(state.trials, policy, settings.data_dir)
        ledger.on_verdict += [log_verdict, metrics.count_verdict]

        # The way to backends, and the request pipeline.
        stack.push_async_callback((pool := Pool(settings)).close)
        upstream = _build_upstream(settings, state, pool, memory)
        spending = SpendLimits(state.limiter, policy, state.spend)
        stack.push_async_callback(spending.close)
        state.store.on_record, upstream.dispatch.has_money = spending.count, spending.has_money
        pipeline = _build_pipeline(settings, policy, state, spending, upstream, ledger)
        stack.callback(pipeline.prefetched.cancel_all)

        # Observers. Side calls end before the ledger's last write, which reports to the metrics.
        await stack.enter_async_context(_telemetry(settings, metrics, pipeline))
        stack.callback((shedder := Shedder(policy, state.store, metrics)).flush)
        stack.push_async_callback(ledger.close)
        stack.push_async_callback(upstream.side_calls.close)
        shadower = Shadower(settings, upstream.side_calls, upstream.plan_side_call)
        stack.push_async_callback((capturer := Capturer(settings)).close)
        warmer = CacheWarmer(settings, policy, upstream.side_calls, state.limiter, state.store)
        stack.callback(warmer.close)
        next_turns = NextTurnWarmer(policy, upstream.side_calls, upstream.planner.plan_again)
        present = Present(policy, upstream.dispatch.fleet, spending, state.present)
        pipeline.observers.append(shadower, capturer, warmer, next_turns, present)

        # Background loops.
        outbox = Outbox(policy, WebhookSender(upstream.services, state.store))
        jobs = JobRunner(settings, policy, pipeline.jobs, outbox, pipeline.handle)
        recogniser = pipeline.recogniser
        watch = ServerWatch(policy, upstream.dispatch.fleet, upstream.services)
        sockets = Sockets(pipeline, shedder)
        loops: list[BackgroundLoop] = [
            policy.follow_file,
            ledger.run,
            partial(send_notices, ledger, outbox),
            *_upkeep_loops(settings, policy, state.store, pipeline, upstream.services),
            recogniser.run,
            watch.run,
            Notifier(policy, state.store, state.notices, outbox, spending).run,
            spending.run,
            present.run,
            jobs.run,
            sockets.watch,
        ]
        await stack.enter_async_context(in_background(*loops))

        await _wait_at_most(_RECOGNITION_WAIT_S, recogniser.has_asked, watch.has_asked)
        await _wait_at_most(_TRIALS_WAIT_S, ledger.has_tried)
        folders = pipeline.retrieval.folders.match(policy.current)
        await _wait_at_most(_INDEXING_WAIT_S, *(folder.is_indexed for folder in folders))
        yield Worker(
            settings,
            policy,
            state.store,
            pipeline,
            ledger,
            jobs,
            metrics,
            shedder,
            sockets,
            present,
        )


def _build_upstream(
    settings: Settings, state: State, pool: Pool, memory: WorkerMemory | None
) -> _Upstream:
    fleet = Fleet(settings, pool, memory=memory)
    planner = Planner(fleet.replicas.is_out)
    dispatch = Dispatch(fleet, planner.diagnosis.shared_size, state.store.add_record)
    return _Upstream(
        planner=planner,
        # Side calls get a planner of their own, so that the live one learns nothing from them.
        plan_side_call=Planner(reasoners=planner.reasoners).plan,
        dispatch=dispatch,
        services=Services(pool, dispatch),
        side_calls=SideCalls(dispatch, state.trials),
    )


def _build_pipeline(
    settings: Settings,
    policy: LivePolicy,
    state: State,
    spending: SpendLimits,
    upstream: _Upstream,
    ledger: Ledger,
) -> Pipeline:
    planner, dispatch = upstream.planner, upstream.dispatch
    services, side_calls = upstream.services, upstream.side_calls
    prefetched = PrefetchedWork(state.shared_cache)
    moderation = ModerationLever(services, prefetched)
    retrieval = RetrievalLever(services, prefetched, state.store)
    prefetch = PrefetchLever(dispatch, side_calls, spending, prefetched, moderation, retrieval)
    pairs = PairMaker(settings.data_dir, side_calls, services, retrieval, upstream.plan_side_call)
    owners = Owners(state.store, state.spend, settings.max_event_size)
    billing = BatchBilling(owners, spending, state.store.add_record)
    bodies = BodyBudget(settings.max_bodies_size)
    return Pipeline(
        settings=settings,
        policy=policy,
        store=state.store,
        observers=Observers(),
        silence_ticker=Ticker(settings.hold_headers),
        bodies=bodies,
        limiter=spending,
        planner=planner,
        trials=Enrolment(ledger, pairs),
        cache=ResponseCache(settings.cache_size, state.shared_cache),
        budget=BudgetLever(dispatch, side_calls, planner.plan_again, planner.avoids),
        moderation=moderation,
        retrieval=retrieval,
        prefetch=prefetch,
        prefetched=prefetched,
        jobs=JobQueue(settings, state.jobs),
        dispatch=dispatch,
        recogniser=Recogniser(policy, services, offline=settings.offline),
        owners=owners,
        stored_responses=StoredResponses(state.store, owners),
        resources=Resources(settings, dispatch, owners, moderation, spending, billing, bodies),
    )


@contextlib.asynccontextmanager
async def _telemetry(
    settings: Settings, metrics: Metrics, pipeline: Pipeline
) -> AsyncIterator[None]:
    """Run the observers behind reports, metrics, traces and the request log."""
    async with contextlib.AsyncExitStack() as stack:
        # Those that add to the record come before those that pass it on.
        pipeline.observers.append(Conditions(settings.workers), WhatIfSampler(), metrics)
        if any(map(os.environ.get, _TRACE_ENDPOINTS)):
            try:
                from gateway.telemetry.tracing import Tracing

                tracing = Tracing()  # which imports the exporter
            except ImportError:
                log.error("No traces are sent. They need the `otel` extra.")
            else:
                pipeline.observers.append(tracing)
                stack.push_async_callback(asyncio.to_thread, tracing.close)
        if settings.log_format == "json":
            pipeline.observers.append(requests := RequestLog())
            stack.push_async_callback(requests.flush)
        async with in_background(metrics.keep_publishing):
            yield


def _upkeep_loops(
    settings: Settings,
    policy: LivePolicy,
    store: BufferedStore,
    pipeline: Pipeline,
    services: Services,
) -> list[BackgroundLoop]:
    """The loops that keep connections, indexes and what the levers have learned up to date."""
    prefix = pipeline.planner.prefix
    return [
        partial(keep_expiring, *(kind(settings.data_dir) for kind in TEXT_STORES)),
        partial(pipeline.dispatch.fleet.keep_connections_warm, policy),
        partial(pipeline.retrieval.folders.follow, policy),
        partial(pipeline.planner.reasoners.share, store),
        partial(share_templates, prefix, policy, store),
        partial(ask_about_templates, prefix, policy, services),
        partial(pipeline.planner.trim.counter.load_when_needed, policy, offline=settings.offline),
    ]


async def _wait_at_most(timeout_s: float, *events: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            for event in events:
                await event.wait()


# What routes ask FastAPI for


async def _worker(request: Request) -> Worker:
    worker: Worker = request.state.worker
    return worker


CurrentWorker = Annotated[Worker, Depends(_worker)]


async def _caller(request: Request, worker: CurrentWorker) -> Caller:
    return identify(worker.policy.current, dict(request.scope["headers"]))


CurrentCaller = Annotated[Caller, Depends(_caller)]


def team_shown_to(caller: Caller, asked: str | None, what: str) -> str | None:
    """A team reads its own, and an admin any. None stands for all teams."""
    if caller.is_admin:
        return asked or None
    if asked not in (None, "", caller.team):
        message = f"Only an admin key reads another team's {what}."
        raise GatewayError(403, "admin_key_required", message)
    return caller.team
