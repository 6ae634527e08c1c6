"""Keeping a worker's trials in step with the policy, and with every other worker's.

A trial's state is one document. A worker adds its findings by reading it, changing it, and writing
it back if nobody else has meanwhile. So each verdict is reached once, by one worker, who tells of
it. The others read it within `POLL_INTERVAL_S`.
"""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gateway.policy.compiled import Policy, Rule
from gateway.policy.live import LivePolicy
from gateway.store.base import StoreError
from gateway.store.rows import RowStore
from gateway.trials.design import Design, designs_in
from gateway.trials.state import Findings, Run, Stored
from gateway.trials.trial import Trial

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_INTERVAL_S = 0.1

_WRITE_EVERY_S = 0.5  # for findings that are only requests
_RENEW_EVERY_S = 86400
_TRIES = 8


class Ledger:
    def __init__(self, store: RowStore, policy: LivePolicy, data_dir: Path) -> None:
        self.store = store
        self._data_dir = data_dir
        self.trials: dict[str, Trial] = {}  # those of the policy in force
        self.on_verdict: list[Callable[[Run], None]] = []
        self.has_tried = asyncio.Event()
        self._live = policy
        self._policy: Policy | None = None
        self._by_rule: dict[tuple[Rule, str], Trial] = {}
        self._stored: dict[str, tuple[int, Stored | None]] = {}  # None if it cannot be read
        self._cursor = 0
        self._has_read = False
        self._must_retire = False
        self._failure: str | None = None
        self._syncing = asyncio.Lock()

    def trial_for(self, rule: Rule, team: str) -> Trial | None:
        """None if the rule tries nothing, or belongs to a policy that has just been replaced."""
        if self._live.current is not self._policy:
            self._adopt(self._live.current)
        return self._by_rule.get((rule, team))

    def runs(self) -> list[Run]:
        return [trial.run for trial in self.trials.values() if trial.run]

    async def run(self) -> None:
        while True:
            with contextlib.suppress(StoreError):
                await self.sync(everything=False)
            self.has_tried.set()
            await asyncio.sleep(POLL_INTERVAL_S)

    async def close(self) -> None:
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(2):
                await self.sync(everything=True)

    async def sync(self, *, everything: bool) -> None:
        """Raises StoreError. The worker then goes on by what it knows and what it sees itself."""
        async with self._syncing:
            if self._live.current is not self._policy:
                self._adopt(self._live.current)
            try:
                if self.trials or self._must_retire:
                    await self._exchange(everything)
            except StoreError as error:
                if self._failure is None and self.trials:
                    log.error("Trials' state cannot be shared for now: %s", error)
                self._failure = str(error)
                for trial in self.trials.values():
                    self._stop_if_harmful(trial)
                raise
            self._failure = None

    async def change(self, trial: Trial, edit: Callable[[Run], T]) -> T:
        """Edit the trial's run in the store. `edit` is called again if another worker was first."""
        design, ours = trial.design, trial.run
        for _ in range(_TRIES):
            row = await self.store.get(design.id)
            stored = Stored.decode(row.body) if row else Stored()
            # A store that has lost its data gets this worker's copy back.
            run = stored.run_for(design.models) or stored.begin(
                copy.deepcopy(ours) if ours else _new_run(design)
            )
            if ours and ours.state == "stopped" and run.state != "stopped":
                stored.runs[stored.runs.index(run)] = run = copy.deepcopy(ours)
                before = "running"
            else:
                before = run.state
            result = edit(run)
            revision = await self.store.replace(
                design.id, row.revision if row else 0, stored.encode()
            )
            if revision is not None:
                self._stored[design.id] = revision, stored
                if trial.design.models is design.models or run.fits(trial.design.models):
                    trial.follow(run)
                if run.state not in (before, "running"):
                    for listener in self.on_verdict:
                        listener(run)
                return result
        raise StoreError("too many workers are writing a trial's state at once")

    def _adopt(self, policy: Policy) -> None:
        earlier, self.trials, self._by_rule = self.trials, {}, {}
        self._policy, self._must_retire = policy, True
        for design in designs_in(policy):
            trial = earlier.get(design.id)
            if trial and _goes_on(trial, design):
                trial.is_urgent |= trial.design.terms != design.terms
                trial.design = design
            else:
                trial = Trial(design)
            self.trials[design.id] = self._by_rule[design.rule, design.team] = trial
            self._follow_stored(trial)

    def _follow_stored(self, trial: Trial) -> None:
        _, stored = self._stored.get(trial.design.id, (0, Stored()))
        if not self._has_read or stored is None:
            return
        run = stored.run_for(trial.design.models) or trial.run or _new_run(trial.design)
        if trial.run and trial.run.state == "stopped" and run.state != "stopped":
            trial.is_urgent = True  # the store has yet to hear of it
        else:
            trial.follow(run)

    async def _exchange(self, everything: bool) -> None:
        await self._read()
        now = time.monotonic()
        for trial in list(self.trials.values()):
            if self._stored.get(trial.design.id, (0, Stored()))[1] is None:
                continue
            wait_s = (0 if everything else _WRITE_EVERY_S) if trial.has_news else _RENEW_EVERY_S
            if trial.is_urgent or now - trial.written_at >= wait_s:
                await self._write(trial)
                trial.written_at = now
        if self._must_retire:
            policy = self._policy
            await self._retire()
            self._must_retire = policy is not self._policy

    async def _read(self) -> None:
        rows = await self.store.changed_since(self._cursor)
        is_first, self._has_read = not self._has_read, True
        for row in rows:
            self._cursor = max(self._cursor, row.revision)
            if row.revision > self._stored.get(row.id, (0, None))[0]:
                try:
                    self._stored[row.id] = row.revision, Stored.decode(row.body)
                except StoreError as error:
                    self._stored[row.id] = row.revision, None
                    log.error("%s is left as it is: %s.", row.id, error)
        for trial_id in list(self.trials) if is_first else [row.id for row in rows]:
            if trial := self.trials.get(trial_id):
                self._follow_stored(trial)

    async def _write(self, trial: Trial) -> None:
        found, terms = trial.take_findings(), trial.design.terms

        def add(run: Run) -> None:
            run.agree_to(terms)
            run.take(found, time.time())

        try:
            await self.change(trial, add)
        except StoreError as error:
            trial.put_back(Findings() if error.may_have_worked else found)  # never count twice
            raise

    def _stop_if_harmful(self, trial: Trial) -> None:
        if trial.run and trial.is_live and trial.has_news:
            run, found = copy.deepcopy(trial.run), trial.take_findings()
            run.take(found, time.time())
            trial.put_back(found)
            if run.state == "stopped":
                trial.follow(run)
                log.warning("%s is stopped on this worker, for its %s.", run.id, run.cause)

    async def _retire(self) -> None:
        """Mark the runs that the policy no longer has, so that reports leave them out."""
        for trial_id, (revision, known) in list(self._stored.items()):
            trial, stored = self.trials.get(trial_id), copy.deepcopy(known)
            if stored is None:
                continue
            current = stored.run_for(trial.design.models) if trial else None
            for run in stored.runs:
                run.is_retired = run is not current
            if stored != known and not await self.store.replace(
                trial_id, revision, stored.encode()
            ):
                log.debug("%s is in use elsewhere, so it is not retired.", trial_id)


def _new_run(design: Design) -> Run:
    now = time.time()
    return Run(f"{design.id}_{int(now * 1000):x}", round(now, 3), design.terms)


def _goes_on(trial: Trial, design: Design) -> bool:
    """Whether the models that its clients have asked for are still the same."""
    seen = trial.found.models | (trial.run.models if trial.run else {})
    return all(design.models.get(name, digest) == digest for name, digest in seen.items())
