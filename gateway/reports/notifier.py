"""Sending teams their scheduled reports and their alerts, once among all workers and replicas.

Each team has one row in the store. A worker changes it only if nobody else has meanwhile, and a
notice enters the row's outbox in the same write that marks it as made. So none is made twice, and
one that is not yet delivered outlives the worker. Where the store has lost a row, or it cannot be
read, a worker writes back what it last saw.
"""

import asyncio
import contextlib
import copy
import hashlib
import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from operator import attrgetter
from typing import Annotated, TypeVar

import msgspec
from cronsim import CronSim

from gateway.limits.spend import WARNING_SHARE, SpendLimits
from gateway.notices.outbox import Outbox
from gateway.notices.webhooks import WebhookEvent
from gateway.policy.live import LivePolicy
from gateway.policy.schema import ScheduledReport, TeamSpec
from gateway.reports.alerts import AlertCheck, AlertTargets, check_targets
from gateway.reports.content import digest
from gateway.reports.formatting import dollars
from gateway.reports.reading import Period
from gateway.reports.summary import build_report
from gateway.runtime.background import reporting_errors
from gateway.store.base import StoreError
from gateway.store.buffered import BufferedStore
from gateway.store.rows import Row, RowStore
from gateway.units import parse_time_zone

log = logging.getLogger(__name__)

T = TypeVar("T")

INTERVAL_S = 1.0
REPORT_CLAIM_S = 30.0  # after which another worker may make a report that has not appeared
MAX_CHECK_INTERVAL_S = 30.0

_MAX_QUEUED = 20  # in one team's outbox, which then loses its oldest
_DAY_S = 86400
_SHORTEST_DAY = timedelta(hours=23)  # when clocks go forward
# Every so many intervals a team's row is looked up, to write it back if the store has lost it.
_VERIFY_EVERY = 60
_VERIFY_EVERY_WHILE_ACTIVE = 2  # with an alert firing or a notice waiting

_Time = Annotated[float, msgspec.Meta(ge=0, le=2**33)]


class _QueuedEvent(msgspec.Struct):
    event: WebhookEvent
    due_at: _Time = 0
    tries: Annotated[int, msgspec.Meta(ge=0)] = 0

    @property
    def id(self) -> str:
        return self.event.id


class _TeamNotices(msgspec.Struct):
    """A team's row in the store."""

    version: int = 1
    reported_at: _Time | None = None
    broken: list[str] = []  # the alerts that are firing
    outbox: list[_QueuedEvent] = []
    spend_warned: str = ""  # the latest warning, with its limit and period
    written_on: int = 0  # the day; the store deletes a row that is not written for months
    created_at: _Time = 0  # a later value than the known one means that the row was lost


class Notifier:
    def __init__(
        self,
        policy: LivePolicy,
        store: BufferedStore,
        rows: RowStore,
        outbox: Outbox,
        spending: SpendLimits,
    ) -> None:
        self._policy = policy
        self._store = store
        self._rows = rows
        self._outbox = outbox
        self._spending = spending
        self._known: dict[str, _TeamNotices] = {}
        self._known_revisions: dict[str, int] = {}
        self._revision = 0
        self._checked_interval = 0

    async def run(self) -> None:
        """One slow receiver holds up only its own team."""
        busy: dict[str | None, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            for tick in itertools.count(1):
                specs = self._policy.current.team_specs.items()
                teams = {name: t for name, t in specs if t.webhook and (t.report or t.alerts)}
                teams |= {name: t for name, t in specs if t.limits and t.limits.spend}
                busy = {name: task for name, task in busy.items() if not task.done()}
                if teams and await self._read_changes():
                    if None not in busy:
                        busy[None] = tasks.create_task(self._check_alerts(teams))
                    for name in teams.keys() - busy.keys():
                        busy[name] = tasks.create_task(self._notify_team(name, teams[name], tick))
                await asyncio.sleep(INTERVAL_S)

    @contextlib.contextmanager
    def _step(self, name: str, next_try_in_s: float = 0) -> Iterator[None]:
        """Contain an error, and show it in `/readyz` unless a store outage already explains it."""
        with reporting_errors(name, next_try_in_s=next_try_in_s):
            try:
                yield
            except StoreError:
                if not self._store.failure:
                    raise

    async def _read_changes(self) -> bool:
        """Read the rows that other workers have written. Return False if that failed."""
        with self._step("Reading the stored notices"):
            for row in await self._rows.changed_since(self._revision):
                team = _decoded(row)
                if team is None or self._was_recreated(row.id, team):
                    await self._change(row.id, lambda _: None)
                elif row.revision > self._known_revisions.get(row.id, 0):
                    self._remember(row.id, row.revision, team)
                self._revision = row.revision
            return True
        return False

    async def _check_alerts(self, teams: dict[str, TeamSpec]) -> None:
        wanted = {name: AlertTargets(**dict(t.alerts)) for name, t in teams.items() if t.alerts}
        if not wanted:
            return
        every_s = min(MAX_CHECK_INTERVAL_S, *(t.window / 5 for t in wanted.values()))
        previous, self._checked_interval = self._checked_interval, int(time.time() / every_s)
        teams_digest = hashlib.sha256(repr(sorted(wanted)).encode()).hexdigest()[:16]
        with self._step("Checking alerts", every_s):
            if previous != self._checked_interval and await self._rows.claim(
                f"{teams_digest} {self._checked_interval}", 60
            ):
                found = await self._store.read(partial(check_targets, self._store.history, wanted))
                for name, checks in found.items():
                    for event in await self._change(name, partial(_queue_alerts, name, checks)):
                        log.warning("%r", event.text)

    async def _notify_team(self, name: str, spec: TeamSpec, tick: int) -> None:
        """Keep the team's row alive, make its report if one is due, and send its oldest notice."""
        team = self._known.get(name) or _TeamNotices()
        every = _VERIFY_EVERY_WHILE_ACTIVE if team.broken or team.outbox else _VERIFY_EVERY
        with self._step("Making a scheduled report", REPORT_CLAIM_S):
            is_unwritten = team.written_on != _today() or (spec.report and team.reported_at is None)
            if is_unwritten or tick % every == 0:
                await self._change(name, partial(_renew, has_report=spec.report is not None))
                team = self._known[name]
            if spec.report and team.reported_at:
                await self._make_report(name, spec.report, team.reported_at)
        with self._step("Checking a team's spending"):
            await self._warn_of_spending(name, team)
        with self._step("Sending a notice"):
            if team.outbox and team.outbox[0].due_at <= time.time():
                # In order, so that a recovery never arrives before its alert.
                change = partial(self._change_outbox, name)
                await self._outbox.deliver_next(name, change, attrgetter("event"), in_order=True)

    async def _warn_of_spending(self, name: str, known: _TeamNotices) -> None:
        """Once in a period at 80%, and once at the limit. A new limit is warned of anew."""
        if not (spend := self._spending.limit_of(name)):
            return
        spent, resets_at = self._spending.spent(name, spend), self._spending.resets_at(spend)
        kind = "spend.reached" if spent >= spend.amount else "spend.warning"
        terms = f"{spend.amount} {resets_at}"
        marks = (f"{kind} {terms}", f"spend.reached {terms}")  # another worker may know more
        if spent < spend.amount * WARNING_SHARE or known.spend_warned in marks:
            return
        said = f"Team {name} has spent {dollars(spent)} of its {dollars(spend.amount)}"
        said += f" for this {spend.per}." + " Its requests are refused." * (spent >= spend.amount)
        about = {"team": name, "spent": spent, "limit": spend.amount, "per": spend.per}
        event = _event(kind, {**about, "resets_at": resets_at}, said)

        def add(team: _TeamNotices) -> bool:
            if is_new := team.spend_warned not in marks:
                team.spend_warned = marks[0]
                team.outbox.append(_QueuedEvent(event))
            return is_new

        if await self._change(name, add):
            log.warning("%r", said)

    async def _change_outbox(self, name: str, change: Callable[[list[_QueuedEvent]], T]) -> T:
        return await self._change(name, lambda team: change(team.outbox))

    async def _make_report(self, name: str, schedule: ScheduledReport, last_at: float) -> None:
        if not (due := due_period(schedule, last_at, time.time())):
            return
        due_at, period = due
        if not await self._rows.claim(f"report {name!a} {due_at}", REPORT_CLAIM_S):
            return  # another worker is making it. Should that one die, the claim runs out
        report = await self._store.read(
            partial(build_report, self._store.history, period, name), name
        )
        event = _event("report.ready", {"team": name, "report": report}, digest(report, name))

        def add(team: _TeamNotices) -> None:
            if team.reported_at == last_at:
                team.reported_at = due_at
                team.outbox.append(_QueuedEvent(event))

        await self._change(name, add)

    async def _change(self, name: str, change: Callable[[_TeamNotices], T]) -> T:
        """Edit the team's row. `change` is called again if another worker wrote first."""
        while True:
            row = await self._rows.get(name)
            team, revision = self._restored(name, row), row.revision if row else 0
            result = change(team)
            del team.outbox[:-_MAX_QUEUED]
            body = msgspec.json.encode(team)
            is_same = row is not None and body == row.body
            if written := revision if is_same else await self._rows.replace(name, revision, body):
                self._remember(name, written, team)
                return result

    def _restored(self, name: str, row: Row | None) -> _TeamNotices:
        """The row's state, with whatever this worker knows that the store has lost."""
        team, known = _decoded(row) if row else None, self._known.get(name)
        if row and team is None:
            log.warning("The stored notices of team %r cannot be read, and are replaced.", name)
        if known is None:
            return team or _TeamNotices(created_at=time.time())
        # Redis may also come back with an older copy.
        if row is None or team is None or row.revision < self._known_revisions[name]:
            return copy.deepcopy(known)
        if self._was_recreated(name, team):  # by a worker that started after the loss
            team.created_at, team.reported_at = known.created_at, known.reported_at
            team.broken = sorted({*team.broken, *known.broken})
            team.outbox[:0] = copy.deepcopy(known.outbox)
        return team

    def _was_recreated(self, name: str, stored: _TeamNotices) -> bool:
        return name in self._known and stored.created_at > self._known[name].created_at

    def _remember(self, name: str, revision: int, team: _TeamNotices) -> None:
        self._known[name], self._known_revisions[name] = team, revision


def _decoded(row: Row) -> _TeamNotices | None:
    try:
        return msgspec.json.decode(row.body, type=_TeamNotices)
    except (ValueError, TypeError, RecursionError):
        return None


def _event(kind: str, data: dict[str, object], text: str) -> WebhookEvent:
    return WebhookEvent(
        f"evt_{secrets.token_hex(12)}", kind, time.time(), msgspec.to_builtins(data), text
    )


def _today() -> int:
    return int(time.time() // _DAY_S)


def _renew(team: _TeamNotices, *, has_report: bool) -> None:
    """Mark the row as written today. A new schedule starts now, with no report for the past."""
    team.written_on = _today()
    team.reported_at = (team.reported_at or time.time()) if has_report else None


# Scheduled reports


def due_period(report: ScheduledReport, sent_at: float, now: float) -> tuple[float, Period] | None:
    """The latest time on the schedule, if it is after `sent_at`, and its period.

    A report that comes daily or less often covers whole days, so Monday's is the calendar week.
    After an outage, one report covers all that was missed.
    """
    zone = parse_time_zone(report.time_zone)

    def latest(at: float) -> list[datetime]:
        start = datetime.fromtimestamp(math.floor(at) + 1, zone)
        return list(itertools.islice(CronSim(report.schedule, start, reverse=True), 2))

    due, before = latest(now)
    if due.timestamp() <= sent_at:
        return None
    start, end = latest(sent_at)[0], due
    if due - before >= _SHORTEST_DAY:
        start, end = (at.replace(hour=0, minute=0, second=0) for at in (start, end))
    since, until = start.timestamp(), end.timestamp()
    return due.timestamp(), Period(since, until, 2 * since - until, now, report.time_zone)


def _queue_alerts(
    name: str, checks: dict[str, AlertCheck], team: _TeamNotices
) -> list[WebhookEvent]:
    """Queue an event for each alert that has started or stopped firing, and return them."""
    events = []
    for alert, check in checks.items():
        if check.is_broken != (alert in team.broken):
            team.broken = sorted(set(team.broken) ^ {alert})
            state, word = ("firing", "Alert") if check.is_broken else ("resolved", "Recovered")
            data = {"team": name, "alert": alert, "value": check.value, "limit": check.limit}
            events.append(_event(f"alert.{state}", data, f"{word}, team {name}: {check.text}"))
    team.outbox += map(_QueuedEvent, events)
    return events
