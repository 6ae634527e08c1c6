"""Work that a prefetch has started, waiting a short while for the request that it was for."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Coroutine
from typing import Any, NamedTuple

from gateway.timing.record import Record
from gateway.timing.timeline import now

_PER_TEAM = 512


class _Work(NamedTuple):
    task: "asyncio.Task[Any]"
    prefetch_id: str
    expires: float


def query_key(query: str) -> str:
    """Letter case, spacing and a closing question mark do not change what a search finds."""
    return re.sub(r"\s+", " ", query).strip(" ?!.").casefold()


class Prefetched:
    def __init__(self) -> None:
        self._teams: dict[str, OrderedDict[object, _Work]] = {}

    def start(
        self, record: Record, key: object, work: Coroutine[Any, Any, Any], ttl_s: float
    ) -> None:
        held = self._teams.setdefault(record.team or "", OrderedDict())
        while held and (len(held) >= _PER_TEAM or next(iter(held.values())).expires < now()):
            held.popitem(last=False)  # its task ends by its own timeout; someone may be waiting
        key = (record.policy, record.rule, key)
        if key in held and held[key].expires > now():
            work.close()
            return
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        held[key] = _Work(task, record.id, now() + ttl_s)

    async def reuse(self, record: Record, key: object) -> Any:
        """The work's result, finished or still running, or None if there is none to be had."""
        held = self._teams.get(record.team or "")
        work = held.get((record.policy, record.rule, key)) if held else None
        if work is None or work.expires < now():
            return None
        if not work.task.done():
            await asyncio.wait([work.task])  # which, unlike `await`, leaves it running if we go
        if work.task.cancelled() or work.task.exception():
            return None
        if work.prefetch_id not in record.prefetches_used:
            record.prefetches_used.append(work.prefetch_id)
        return work.task.result()

    def cancel_all(self) -> None:
        for held in self._teams.values():
            for work in held.values():
                work.task.cancel()
