"""Finding out what a server is where the policy does not say: its kind, and the APIs it lacks.

Only the backend's own address is asked, with the gateway's own requests. A client can make it ask
sooner, but cannot affect the answer.
"""

import asyncio
import logging
import math
from dataclasses import dataclass
from typing import Any

from gateway.policy.addresses import Address, is_loopback
from gateway.policy.compiled import Backend, Model
from gateway.policy.live import LivePolicy
from gateway.policy.profiles import GENERIC, Api, known_kinds
from gateway.records.timeline import now
from gateway.runtime.lru import LRU
from gateway.upstream.retries import NO_SUCH_ROUTE
from gateway.upstream.services import ServiceError, Services
from gateway.wire.paths import get_path

log = logging.getLogger(__name__)

_PATHS: dict[Api, str] = {
    "chat": "/chat/completions",
    "responses": "/responses",
    "messages": "/messages",
}
_ASK_ABOUT_APIS_AGAIN_S = 30
_TIMEOUT_S = 3
_INTERVAL_S = 0.25
_LONGEST_WAIT_S = 8  # for a server that is down or still loading
_ASK_AGAIN_S = 300  # another server may have taken over the address


@dataclass(slots=True)
class _Schedule:
    """When a backend is next asked, and the wait after another failure."""

    at: float = -math.inf
    wait_s: float = _INTERVAL_S


class Recogniser:
    def __init__(self, live: LivePolicy, services: Services, *, offline: bool) -> None:
        self.has_asked = asyncio.Event()  # each backend, once
        self._live = live
        self._services = services
        self._offline = offline
        # The latest question about each server's APIs, and when it was put.
        self._asked: LRU[Backend, tuple[float, asyncio.Task[list[Api]]]] = LRU(1024)

    async def has_found_lacking(self, model: Model, api: Api) -> bool:
        """After a 404, whether the server lacks this API. The policy in force then says so."""
        backend = model.backend
        if not may_lack_apis(model):
            return False
        at, asking = self._asked.get(backend) or (-math.inf, None)
        if asking is None or now() - at > _ASK_ABOUT_APIS_AGAIN_S:
            asking = asyncio.create_task(lacked_apis(self._services, model))
            self._asked.put(backend, (now(), asking))
        lacked = await asyncio.shield(asking)
        for each in lacked:
            if each not in self._live.current.backends.get(backend.name, backend).lacked_apis:
                log.info("Backend '%s' lacks the %s API, which is translated.", backend.name, each)
                self._live.recognise(backend.replicas, lacked_api=each)
        return api in lacked

    async def run(self) -> None:
        schedules: dict[tuple[Address, ...], _Schedule] = {}
        while True:
            policy = self._live.current
            unnamed = {b.replicas: b for b in policy.backends.values() if self._may_ask(b)}
            schedules = {replicas: schedules.get(replicas) or _Schedule() for replicas in unnamed}
            await asyncio.gather(
                *(
                    self._recognise(policy.unlisted_model(unnamed[replicas]), schedule)
                    for replicas, schedule in schedules.items()
                    if schedule.at <= now()
                )
            )
            self.has_asked.set()
            await asyncio.sleep(_INTERVAL_S)

    def _may_ask(self, backend: Backend) -> bool:
        is_local = (is_loopback(replica.host) for replica in backend.replicas)
        return backend.kind_is_open and (not self._offline or all(is_local))

    async def _recognise(self, model: Model, schedule: _Schedule) -> None:
        backend = model.backend
        answers = await asyncio.gather(
            *(kind_of(self._services, model, r) for r in backend.replicas)
        )
        if all(answers):
            schedule.at, schedule.wait_s = now() + _ASK_AGAIN_S, _INTERVAL_S
        else:
            schedule.at, schedule.wait_s = (
                now() + schedule.wait_s,
                min(2 * schedule.wait_s, _LONGEST_WAIT_S),
            )
        if kinds := set(filter(None, answers)):
            kind = kinds.pop() if len(kinds) == 1 else GENERIC
            if kind != backend.kind:
                log.info("Backend '%s' is taken to be of kind %s.", backend.name, kind)
                self._live.recognise(backend.replicas, kind)


def may_lack_apis(model: Model) -> bool:
    """A provider's APIs are known, and the policy's word is taken."""
    is_stated = any("apis" in spec.model_fields_set for spec in (model.spec, model.backend.spec))
    return not is_stated and (model.profile.self_hosted or model.backend.kind == GENERIC)


async def lacked_apis(services: Services, model: Model) -> list[Api]:
    """Post an empty request to each API. A route that exists refuses it, and no model runs."""
    apis = [api for api in _PATHS if api in model.profile.apis]
    statuses = await asyncio.gather(*(_status_of(services, model, _PATHS[api]) for api in apis))
    if not any(status in (400, 422, 500) for status in statuses):
        return []  # it may give a 404 for the missing model, or the address may be wrong
    return [api for api, status in zip(apis, statuses, strict=True) if status in NO_SUCH_ROUTE]


async def _status_of(services: Services, model: Model, path: str) -> int | None:
    headers, replica = {"content-type": "application/json"}, model.backend.replicas[0]
    try:
        await services.post_to_backend(model, path, headers, {}, _TIMEOUT_S, replica=replica)
    except ServiceError as error:
        return error.status
    return 400  # a server that answers even this has the route


async def kind_of(services: Services, model: Model, replica: Address) -> str | None:
    """None if the replica cannot tell just now."""
    try:
        listed = get_path(await _get(services, model, replica, "/models"), "data")
        entries = listed if isinstance(listed, list) else []
        for kind, facts in known_kinds().items():
            owned = (get_path(entry, "owned_by") == facts.owned_by for entry in entries)
            if facts.owned_by and entries and all(owned):
                return kind
        if replica.root() != replica and all(map(_may_be_ollamas, entries)):
            about = await _get(services, model, replica.root(), "/api/version")
            if isinstance(about, dict) and about.keys() == {"version"}:
                return "ollama"
    except ServiceError:
        return None
    return GENERIC


async def _get(services: Services, model: Model, replica: Address, path: str) -> Any:
    """None if the server has no such route. Raises ServiceError if it may have one."""
    try:
        return await services.post_to_backend(model, path, {}, None, _TIMEOUT_S, replica=replica)
    except ServiceError as error:
        if error.status is None or error.status == 429 or error.status >= 500:
            raise
        return None


def _may_be_ollamas(entry: Any) -> bool:
    """Ollama names a model with its tag, and its owner by its namespace in the registry."""
    return get_path(entry, "owned_by") == "library" or ":" in str(get_path(entry, "id"))
