"""What is happening now, for the top of the dashboard.

Each worker writes what it sees to a row of its own. The worker that draws the page joins the rows
that are fresh, so the page is the same whichever gateway serves it.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict

import msgspec

from gateway.core.exchange import Exchange
from gateway.limits.spend import SpendLimits
from gateway.observers import Observer
from gateway.policy.compiled import Caller, Policy
from gateway.policy.live import LivePolicy
from gateway.reports.present import FallbackInUse, Now, ReplicaSeen, Spent, replica_now
from gateway.runtime.lru import LRU
from gateway.store.base import StoreError
from gateway.store.rows import RowStore
from gateway.upstream.fleet import Fleet

PUBLISH_INTERVAL_S = 1.0
HUNG_AFTER_S = 30.0
FALLBACK_SHOWN_FOR_S = 60.0

_FRESH_FOR_S = 10
_MOST_FALLBACKS = 200


class _Seen(msgspec.Struct):
    """One worker's row."""

    replicas: list[ReplicaSeen]
    waiting: dict[str, int]  # by backend
    fallbacks: list[FallbackInUse]
    version: int = 1


class Present(Observer):
    def __init__(
        self, policy: LivePolicy, fleet: Fleet, spending: SpendLimits, rows: RowStore | None
    ) -> None:
        self._policy = policy
        self._fleet = fleet
        self._spending = spending
        self._rows = rows
        self._worker = secrets.token_hex(8)
        self._fallbacks: LRU[tuple[str, str, str], FallbackInUse] = LRU(_MOST_FALLBACKS)

    def is_wanted(self, policy: Policy) -> bool:
        return any(rule.levers.fallback for rule in policy.rules)

    def finished(self, exchange: Exchange) -> None:
        record, plan = exchange.record, exchange.plan
        if plan and record.outcome == "ok" and record.levers.get("fallback") == plan.model.name:
            names = (exchange.team, plan.origin.model.name, plan.model.name)
            if names[1] != names[2]:
                earlier, at = self._fallbacks.get(names), time.time()
                goes_on = earlier and at - earlier.last_at < FALLBACK_SHOWN_FOR_S
                since = earlier.since if earlier and goes_on else at
                self._fallbacks.put(names, FallbackInUse(*names, since, at))

    async def run(self) -> None:
        revision, written, written_at = 0, b"", 0.0
        while rows := self._rows:
            await asyncio.sleep(PUBLISH_INTERVAL_S)
            body = msgspec.json.encode(seen := self._seen())
            is_due = body != written or time.time() - written_at > _FRESH_FOR_S / 2
            if is_due and seen.replicas:
                with contextlib.suppress(StoreError):  # `/readyz` and the page say so
                    if not (new := await rows.replace(self._worker, revision, body)):
                        row = await rows.get(self._worker)
                        revision = row.revision if row else 0
                        continue
                    revision, written, written_at = new, body, time.time()

    async def now_for(self, caller: Caller, team: str | None) -> Now:
        """A team sees only the backends that it may use, and neither their addresses nor load."""
        policy, at = self._policy.current, time.time()
        rows = [self._seen(), *await self._others()]
        seen: defaultdict[tuple[str, str], list[ReplicaSeen]] = defaultdict(list)
        for replica in (replica for row in rows for replica in row.replicas):
            seen[replica.backend, replica.address].append(replica)
        usable = {m.backend for m in policy.models.values() if policy.allows(team, m.name)}
        now = Now(at, shows_load=caller.is_admin)
        for backend in policy.backends.values():
            if team is None or backend in usable or backend is policy.default_backend:
                for number, address in enumerate(map(str, backend.replicas), 1):
                    which = address if caller.is_admin else f"replica {number}"
                    shown = which if backend.replicas[1:] else None
                    now.replicas.append(
                        replica_now(backend.name, shown, seen[backend.name, address])
                    )
                now.waiting += sum(row.waiting.get(backend.name, 0) for row in rows)
        fallbacks = sorted((f for row in rows for f in row.fallbacks), key=lambda f: -f.since)
        now.fallbacks = list({f[:3]: f for f in fallbacks if team in (None, f.team)}.values())
        for name in sorted(policy.limits_spend):
            if team in (None, name) and (spend := self._spending.limit_of(name)):
                spent, resets_at = (
                    self._spending.spent(name, spend),
                    self._spending.resets_at(spend),
                )
                now.spent.append(Spent(name, spent, spend.amount, spend.per, resets_at))
        return now

    def _seen(self) -> _Seen:
        replicas, at = [], time.time()
        for (backend, address), status in self._fleet.statuses.items():
            silences = [call.silent_s() for call in status.calls]
            hung = [silent_s for silent_s in silences if silent_s > HUNG_AFTER_S]
            replicas.append(
                ReplicaSeen(
                    backend,
                    str(address),
                    in_flight=len(silences),
                    hung=len(hung),
                    silent_since=round(at - max(hung)) if hung else 0,
                    answered_at=status.answered_at,
                    answering_since=status.answering_since,
                    failed_at=status.failed_at,
                    failing_since=status.failing_since,
                    fault=status.fault,
                    failures=list(status.failures),
                )
            )
        fallbacks = [f for _, f in self._fallbacks.items() if at - f.last_at < FALLBACK_SHOWN_FOR_S]
        return _Seen(replicas, self._fleet.waiting(), fallbacks)

    async def _others(self) -> list[_Seen]:
        found = []
        with contextlib.suppress(StoreError):
            fresh = int((time.time() - _FRESH_FOR_S) * 1e6)  # a revision is a time
            for row in await self._rows.changed_since(fresh) if self._rows else ():
                with contextlib.suppress(ValueError):
                    found += [msgspec.json.decode(row.body, type=_Seen)] * (row.id != self._worker)
        return found
