"""Starting and stopping the observers behind reports, metrics, traces and logs."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator

from gateway.background import BackgroundLoop, in_background
from gateway.proxy.pipeline import Pipeline
from gateway.settings import Settings
from gateway.telemetry.conditions import Conditions
from gateway.telemetry.logs import RequestLog
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.whatif_notes import WhatIfNotes

log = logging.getLogger(__name__)

_TRACE_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@contextlib.asynccontextmanager
async def telemetry(
    settings: Settings, metrics: Metrics, pipeline: Pipeline
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        # Those that add to the record come before those that pass it on.
        pipeline.observers.append(Conditions(settings.workers), WhatIfNotes(), metrics)
        loops: list[BackgroundLoop] = [metrics.keep_publishing]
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
            loops.append(requests.keep_writing)
        async with in_background(*loops):
            yield
