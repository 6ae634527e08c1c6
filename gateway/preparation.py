"""The work before the model. All of it runs at once, so it costs only its slowest part."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import cast

from gateway.levers.moderation import moderate
from gateway.levers.plan import Plan
from gateway.levers.retrieval import retrieve
from gateway.timing.timeline import Timeline, now
from gateway.upstream.services import Services
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation


async def prepare(
    plan: Plan[Generation], services: Services, forwarded: Mapping[str, str], timeline: Timeline
) -> None:
    async def timed(stage: str, work: Awaitable[None]) -> None:
        started = now()
        try:
            await work
        finally:
            timeline.stage(stage, started)

    levers, search = plan.levers, None
    if levers.retrieval and isinstance(plan.request, Conversation):
        chat = cast("Plan[Conversation]", plan)
        search = asyncio.create_task(
            timed("retrieval", retrieve(chat, levers.retrieval, services, forwarded))
        )
    try:
        if levers.moderation:
            await timed("moderation", moderate(plan, levers.moderation, services, forwarded))
        if search:
            await search
    finally:
        if search and search.cancel():
            await asyncio.wait([search])
