"""Metrics, traces and logs."""

import contextlib
from collections.abc import AsyncIterator

from gateway.pipeline import Pipeline
from gateway.settings import Settings
from gateway.store.bookkeeper import Bookkeeper


@contextlib.asynccontextmanager
async def telemetry(
    settings: Settings, books: Bookkeeper, pipeline: Pipeline
) -> AsyncIterator[None]:
    yield
