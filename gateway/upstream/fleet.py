"""All that a worker knows of the backends. It is kept by name, so it outlives a policy reload."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Final

from gateway.http.connection import NetworkError
from gateway.http.pool import IDLE_CONNECTION_S, Pool
from gateway.policy.addresses import Address, is_loopback
from gateway.policy.compiled import Backend, Model
from gateway.policy.live import LivePolicy
from gateway.records.timeline import now
from gateway.runtime.fairness import current_team
from gateway.runtime.lru import LRU
from gateway.runtime.worker_memory import WorkerMemory
from gateway.settings import Settings
from gateway.upstream.queue import SlotQueue
from gateway.upstream.replicas import Replicas
from gateway.upstream.retries import CallBudget
from gateway.upstream.schedule.scheduler import UNLIMITED, Scheduler
from gateway.upstream.schedule.workers import WorkerLoads
from gateway.upstream.speed import ModelSpeed
from gateway.upstream.status import ReplicaStatus

_WARMING_INTERVAL_S: Final = 2.0
_WARM_AFTER_S: Final = IDLE_CONNECTION_S - 2 * _WARMING_INTERVAL_S
_MOST_SCHEDULED: Final = 1024  # waiting for one server; any more wait in the server itself


def tagged(name: str) -> str:
    """A model's name as Ollama lists it."""
    return (name if ":" in name else f"{name}:latest").lower()


class Fleet:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        clock: Callable[[], float] = now,
        memory: WorkerMemory | None = None,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.clock = clock
        self.replicas = Replicas(clock)
        self._speeds: LRU[tuple[str, str, str | None], ModelSpeed] = LRU(1024)
        self.loaded_models: dict[Address, frozenset[str]] = {}  # on each Ollama that was asked
        self.statuses: LRU[tuple[str, Address], ReplicaStatus] = LRU(4096)  # by backend and replica
        self._queues: dict[str, SlotQueue] = {}
        self._schedulers: LRU[str, Scheduler] = LRU(1024)
        self._workers = WorkerLoads(memory) if memory and memory.count > 1 else None
        self._budgets: LRU[tuple[str, str, str], CallBudget] = LRU(8192)

    def speed(self, model: Model, effort: str | None) -> ModelSpeed:
        key = (model.backend.name, model.backend_name, effort)
        return self._speeds.get_shared(key, ModelSpeed)

    def queue(self, model: Model, replica: Address) -> SlotQueue | None:
        """Where a call to this replica waits, if it has to."""
        if not model.is_queued:
            return None
        if scheduler := self.scheduler(model, replica):
            return scheduler
        backend, workers = model.backend, self.settings.workers
        if backend.name not in self._queues:
            self._queues[backend.name] = SlotQueue(backend.name, self.clock)
        queue, spec = self._queues[backend.name], backend.spec
        slots = math.ceil((spec.concurrency or 1) / workers)
        queue.configure(slots, math.ceil(spec.max_queue / workers))
        return queue

    def scheduler(self, model: Model, replica: Address) -> Scheduler | None:
        """Each replica has its own. A server that blocks is watched even without `schedule`."""
        backend, profile = model.backend, model.profile
        spec, count = backend.spec, len(backend.replicas)
        shares_one_limit = spec.concurrency and count > 1
        if not (spec.schedule or (profile.prefill_blocks and not shares_one_limit)):
            return None
        # Ollama has slots for each model.
        served = "" if profile.serves_any_name or spec.concurrency else tagged(model.backend_name)
        name = f"{backend.name} {backend.kind} {replica} {served}"
        scheduler = self._schedulers.get_shared(
            name, partial(Scheduler, backend.name, name, profile, self.clock, self._workers)
        )
        scheduler.profile, scheduler.is_on = profile, spec.schedule
        scheduler.refuses_when_full = spec.refuses_when_busy
        slots, max_waiting = UNLIMITED, _MOST_SCHEDULED
        if spec.concurrency:
            place = backend.replicas.index(replica) if replica in backend.replicas else count
            slots = max(1, spec.concurrency // count + (place < spec.concurrency % count))
        if spec.refuses_when_busy:
            max_waiting = math.ceil(spec.max_queue / self.settings.workers / count)
        scheduler.configure(slots, max_waiting)
        return scheduler

    def waiting(self) -> dict[str, int]:
        """The requests that wait in this worker, by backend."""
        counts: dict[str, int] = {}
        for queue in (*self._queues.values(), *(each for _, each in self._schedulers.items())):
            counts[queue.backend] = counts.get(queue.backend, 0) + queue.waiting
        return counts

    def must_load(self, model: Model, replica: Address) -> bool:
        """Whether the server is known not to have this model in memory."""
        loaded = self.loaded_models.get(replica)
        is_watched = model.backend.spec.schedule or model.backend.spec.keep_loaded
        if loaded is None or not (is_watched and model.profile.self_hosted):
            return False
        return tagged(model.backend_name) not in loaded

    def mark_loaded(self, model: Model, replica: Address) -> None:
        if replica in self.loaded_models:
            self.loaded_models[replica] |= {tagged(model.backend_name)}

    def retry_budget(self, backend: Backend) -> CallBudget:
        """Each team has its own, so that one team's failures cannot use up another's retries."""
        return self._budget(("retries", backend.name, current_team.get()), opening=20, most=20)

    def hedge_budget(self, rule: str) -> CallBudget:
        return self._budget(("hedges", rule, current_team.get()), opening=2, most=10)

    async def warm(self, replica: Address, *, renew: bool = False) -> None:
        """Have a connection ready, so that the next request pays for no handshake."""
        if not self.settings.offline or is_loopback(replica.host):
            with contextlib.suppress(NetworkError):
                await self.pool.connect(replica.url(), renew=renew)

    async def keep_connections_warm(self, live: LivePolicy) -> None:
        while True:
            replicas = {r.origin: r for b in live.current.backends.values() for r in b.replicas}
            idle = [r for r in replicas.values() if self.pool.idle_s(r.url()) > _WARM_AFTER_S]
            await asyncio.gather(*(self.warm(replica, renew=True) for replica in idle))
            await asyncio.sleep(_WARMING_INTERVAL_S)

    def _budget(self, key: tuple[str, str, str], *, opening: float, most: float) -> CallBudget:
        budget = self._budgets.get(key)
        if budget is None:
            self._budgets.put(key, budget := CallBudget(opening, most))
        return budget
