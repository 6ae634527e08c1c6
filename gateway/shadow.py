"""Shadow traffic."""

import contextlib
from collections.abc import AsyncIterator

from gateway.pipeline import Pipeline
from gateway.settings import Settings
from gateway.upstream.pool import Pool


@contextlib.asynccontextmanager
async def shadowing(settings: Settings, pool: Pool, pipeline: Pipeline) -> AsyncIterator[None]:
    yield
