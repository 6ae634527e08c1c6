"""Limits on what a team spends in a day, a week or a month, by the UTC calendar.

Each worker keeps one row for each team in the store, with what it has spent itself, and reads the
others' rows. A row holds totals, so writing it twice counts nothing twice. Far from its limit, a
request waits for nothing. Near it, a request first waits to hear what the others have spent.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, date, datetime, timedelta
from typing import Final

import msgspec

from gateway.errors import NO_RETRY, GatewayError, retry_after
from gateway.limits.limiter import Limiter, Settle
from gateway.policy.live import LivePolicy
from gateway.policy.schema import Limits, Spend
from gateway.records.cost import cost_of_record
from gateway.records.record import Record
from gateway.store.base import StoreError
from gateway.store.rows import Hold, RowStore, SpendRow

log = logging.getLogger(__name__)

WARNING_SHARE: Final = 0.8

_DAY_S: Final = 86400
_DAYS_KEPT: Final = 31
_SYNC_INTERVAL_S: Final = 0.1
_IDLE_SYNC_EVERY: Final = 10  # intervals
_NEAR_CALLS: Final = 5000  # more than all workers together finish between two syncs


def period_of(per: str, today: int) -> tuple[int, int]:
    """Its first day, and the first day of the next."""
    day = datetime.fromtimestamp(today * _DAY_S, UTC).date()
    if per == "month":
        following = date(day.year + day.month // 12, day.month % 12 + 1, 1)
        return today - day.day + 1, today + (following - day) // timedelta(days=1)
    return (
        (today, today + 1) if per == "day" else (today - day.weekday(), today - day.weekday() + 7)
    )


class _Account:
    """One team's spending, as far as this worker knows it."""

    def __init__(self) -> None:
        self.own: defaultdict[int, float] = defaultdict(float)
        self.others: dict[str, dict[int, float]] = {}  # by row
        self.revision = 0  # of this worker's row
        self.dearest_call: float | None = None
        self._total = 0.0
        self._total_of: tuple[str, int] | None = None  # the period and the day that it is for

    def add(self, today: int, dollars: float) -> None:
        self.own[today] += dollars
        self._total += dollars
        self.dearest_call = max(self.dearest_call or 0, dollars)

    def take_back(self, hold: Hold) -> None:
        """Another worker may have held it. This row then goes below zero, and the sum is right."""
        self.own[hold.day] -= hold.dollars
        self._total_of = None

    def learn(self, row_id: str, dollars: dict[int, float]) -> None:
        self.others[row_id], self._total_of = dollars, None

    def spent(self, per: str, today: int) -> float:
        if self._total_of != (per, today):
            first, end = period_of(per, today)
            rows = (self.own, *self.others.values())
            self._total = math.fsum(
                n for row in rows for day, n in row.items() if first <= day < end
            )
            self._total_of = per, today
        return round(self._total, 9)

    def is_far_below(self, amount: float, per: str, today: int) -> bool:
        total = self._total if self._total_of == (per, today) else self.spent(per, today)
        return self.dearest_call is not None and amount - total > self.dearest_call * _NEAR_CALLS


class SpendLimits:
    """A limiter that looks at a team's spending first, and then asks the limiter of rates."""

    def __init__(
        self,
        rates: Limiter,
        policy: LivePolicy,
        rows: RowStore,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.rates = rates
        self._policy = policy
        self._rows = rows
        self._clock = clock
        self._worker = secrets.token_hex(8)
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)
        self._unsaved: set[str] = set()
        self._read_until = 0  # the latest revision that was read
        self._has_read = False
        self._syncing = asyncio.Lock()
        self._next_sync: asyncio.Task[None] | None = None

    def admit(self, name: str, limits: Limits, estimated_tokens: int) -> Awaitable[Settle]:
        if spend := limits.spend:
            team = name.removeprefix("team ")
            if self._is_near(team, spend):
                return self._admit_after_sync(team, spend, name, limits, estimated_tokens)
        return self.rates.admit(name, limits, estimated_tokens)

    def count(self, record: Record) -> None:
        """Every record passes here, so the gateway's own calls count too."""
        spend = self.limit_of(team := record.team or "") if record.price else None
        if spend and (record.input_tokens is not None or record.unreported_tokens):
            self._accounts[team].add(self._today(), cost_of_record(record))
            self._unsaved.add(team)
            if self._is_near(team, spend):
                self._sync_soon()

    async def hold(self, team: str, dollars: float) -> Hold | None:
        """Count an estimate as spent, or raise a 429 if it is more than the team has left."""
        if not (dollars and (spend := self.limit_of(team))):
            return None
        await asyncio.shield(self._sync_soon())
        if self.spent(team, spend) + dollars <= spend.amount:
            hold = Hold(self._today(), dollars)
            self._accounts[team].add(hold.day, dollars)
            self._unsaved.add(team)
            is_within = False
            try:
                await asyncio.shield(self._sync_soon())  # another worker may be holding one too
                is_within = self.spent(team, spend) <= spend.amount
            finally:
                if not is_within:
                    self.release(team, hold)
            if is_within:
                return hold
        left = max(0.0, spend.amount - self.spent(team, spend))
        raise self._refusal(
            spend,
            f"This batch could cost ${dollars:,.2f}, and your team has ${left:,.2f} left for this"
            f" {spend.per}. Send fewer lines, or give each a lower limit on its output.",
        )

    def release(self, team: str, hold: Hold | None) -> None:
        if hold:
            self._accounts[team].take_back(hold)
            self._unsaved.add(team)

    def limit_of(self, team: str) -> Spend | None:
        spec = self._policy.current.team_specs.get(team)
        return spec.limits.spend if spec and spec.limits else None

    def spent(self, team: str, spend: Spend) -> float:
        return self._accounts[team].spent(spend.per, self._today())

    def resets_at(self, spend: Spend) -> float:
        return period_of(spend.per, self._today())[1] * _DAY_S

    def has_money(self, team: str) -> bool:
        spend = self.limit_of(team)
        return spend is None or self.spent(team, spend) < spend.amount

    async def run(self) -> None:
        idle = 0
        while True:
            idle += 1
            if self._unsaved or (idle >= _IDLE_SYNC_EVERY and self._policy.current.limits_spend):
                idle = 0
                await asyncio.shield(self._sync_soon())
            await asyncio.sleep(_SYNC_INTERVAL_S)

    async def close(self) -> None:
        if self._unsaved or self._next_sync:
            await self._sync_soon()

    def _is_near(self, team: str, spend: Spend) -> bool:
        is_far = self._accounts[team].is_far_below(spend.amount, spend.per, self._today())
        return not (is_far and self._has_read)

    async def _admit_after_sync(
        self, team: str, spend: Spend, name: str, limits: Limits, tokens: int
    ) -> Settle:
        if self.has_money(team):
            await asyncio.shield(self._sync_soon())
        if not self.has_money(team):
            problem = f"Your team has spent its ${spend.amount:,.10g} for this {spend.per}."
            raise self._refusal(spend, problem)
        return await self.rates.admit(name, limits, tokens)

    def _refusal(self, spend: Spend, problem: str) -> GatewayError:
        resets_at = self.resets_at(spend)
        when = f"{datetime.fromtimestamp(resets_at, UTC):%Y-%m-%d %H:%M} UTC"
        message = f"{problem} The limit starts again at {when}."
        headers = [*NO_RETRY, *retry_after(resets_at - self._clock())]
        said = {"type": "insufficient_quota"}
        return GatewayError(429, "insufficient_quota", message, headers=headers, original=said)

    def _sync_soon(self) -> asyncio.Task[None]:
        """A sync that has not begun yet. All who ask before it begins share it."""
        self._next_sync = self._next_sync or asyncio.create_task(self._sync())
        return self._next_sync

    async def _sync(self) -> None:
        async with self._syncing:
            self._next_sync, unsaved, self._unsaved = None, self._unsaved, set()
            try:
                for team in sorted(unsaved):
                    await self._save(team)
                await self._read()
            except StoreError:  # the limit then holds by what is known, and `/readyz` says why
                self._unsaved |= unsaved

    async def _save(self, team: str) -> None:
        account, row_id, today = self._accounts[team], f"{self._worker} {team}", self._today()
        for day in [day for day in account.own if day < today - _DAYS_KEPT]:
            del account.own[day]
        body = msgspec.json.encode(SpendRow(team, dict(account.own)))
        while not (revision := await self._rows.replace(row_id, account.revision, body)):
            row = await self._rows.get(row_id)  # a write's answer was lost, or the row was
            account.revision = row.revision if row else 0
        account.revision = revision

    async def _read(self) -> None:
        for row in await self._rows.changed_since(self._read_until):
            self._read_until = row.revision
            if not row.id.startswith(self._worker):
                with contextlib.suppress(ValueError):
                    theirs = msgspec.json.decode(row.body, type=SpendRow)
                    self._accounts[theirs.team].learn(row.id, theirs.dollars)
        self._has_read = True

    def _today(self) -> int:
        return int(self._clock() // _DAY_S)
