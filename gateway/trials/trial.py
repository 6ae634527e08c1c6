"""One team's trial in one worker: the share in force, and what has been seen but not yet stored."""

from collections import deque
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from gateway.records.record import Record
from gateway.trials.arms import DRAWS, ON
from gateway.trials.design import TrialDesign
from gateway.trials.evidence import BLOCKED_SHARE, MAX_UNPAIRED, sampled_share
from gateway.trials.judge import Comparer, PairResult
from gateway.trials.signals import ArmStats
from gateway.trials.state import Observations, ScoredPair, TrialRun

_RECORDS_PER_BATCH: Final = 256  # measuring records together takes a fraction of the time
_MAX_PENDING_PAIRS: Final = 64


@dataclass
class PendingPair:
    conversation: str
    is_over: bool = False
    compared: PairResult | None = None  # it stays None if the pair cannot be completed


class TeamTrial:
    """Requests read their arm from this and add what they saw. The ledger stores the additions."""

    def __init__(self, design: TrialDesign) -> None:
        self.design = design
        self.salt = f"{design.team!a} {design.rule.name!a} ".encode()
        self.comparer = Comparer()
        self.probe_judge_at: float | None = None  # set while the judge gives no opinions

        # None until the store has been read. It may have been stopped, so until then it is off.
        self.run: TrialRun | None = None
        self.displayed_run: TrialRun | None = None  # during a store outage, with `unsaved` added in
        self.is_under_stop = False  # a stop covers its levers, and may come from another run
        self.is_live = False
        self.draw_threshold = 0.0  # a draw below this gets the levers
        self.sampled_share = 0.0  # of requests, which the other arm answers too

        self.unsaved = Observations()
        self.has_unsaved = False
        self.is_save_urgent = True  # saving may change the verdict or the share
        self.saved_at = 0.0
        self.reserved_tokens = 0  # for the pairs under way

        self._unmeasured: list[Record] = []
        self._unpaired = 0.0  # changed requests since the last pair, stored and unsaved
        self._pending_pairs: deque[PendingPair] = deque()

    # Following the store

    def set_run(self, run: TrialRun) -> None:
        if self.run and self.run.id != run.id:
            self.is_save_urgent = True
            if self.run.state == "stopped":  # an operator has restarted the trial
                self.comparer, self.unsaved, self._unmeasured = Comparer(), Observations(), []
        self.run = run
        self.is_live = run.state != "stopped" and not self.is_under_stop
        self.display(run)
        self._unpaired = run.unpaired
        self._count_unpaired(self.unsaved.unpaired + sum(p.unpaired for p in self.unsaved.pairs))

    def display(self, run: TrialRun) -> None:
        """Show this state of the run in reports, and apply its share to requests."""
        self.displayed_run = replace(run, terms=self.design.terms)
        self.draw_threshold = self.displayed_run.share * DRAWS if self.is_live else 0.0

    def take_unsaved(self) -> Observations:
        self._measure()
        taken, self.unsaved = self.unsaved, Observations()
        self.has_unsaved = self.is_save_urgent = False
        return taken

    def restore_unsaved(self, taken: Observations) -> None:
        """Keep what could not be stored. No pair is made during an outage, so it stays small."""
        taken.add(self.unsaved)
        self.unsaved, self.is_save_urgent = taken, True

    # Counting requests

    def arm(self, name: str | None) -> ArmStats:
        return self.unsaved.on if name == ON else self.unsaved.control

    def add_record(self, record: Record) -> None:
        self.has_unsaved = True
        self._unmeasured.append(record)
        if len(self._unmeasured) >= _RECORDS_PER_BATCH:
            self._measure()

    def add_changed(self, requests: float) -> None:
        """Count requests that the levers changed. Too many with no pair lower the share at once."""
        self.unsaved.unpaired += requests
        self._count_unpaired(requests)

    def _count_unpaired(self, requests: float) -> None:
        terms = self.design.terms
        self._unpaired += requests
        if terms.compares:
            self.sampled_share = sampled_share(terms.compare_share, self._unpaired)
            blocked_threshold = BLOCKED_SHARE * DRAWS
            if self._unpaired >= MAX_UNPAIRED and self.draw_threshold > blocked_threshold:
                self.draw_threshold, self.is_save_urgent = blocked_threshold, True
        else:
            self.sampled_share = 0.0

    def _measure(self) -> None:
        records, self._unmeasured = self._unmeasured, []
        self.unsaved.on.add_records([record for record in records if record.arm == ON])
        self.unsaved.control.add_records([record for record in records if record.arm != ON])

    # Counting pairs

    def can_afford(self, tokens: int) -> bool:
        total = self.design.spec.compare.total_tokens
        used = (self.run.tokens if self.run else 0) + self.unsaved.tokens + self.reserved_tokens
        return total is None or used + tokens <= total

    def begin_pair(self, conversation: str) -> PendingPair | None:
        """None while too many wait behind a slow one."""
        if len(self._pending_pairs) >= _MAX_PENDING_PAIRS:
            return None
        self._pending_pairs.append(pair := PendingPair(conversation))
        return pair

    def end_pair(self, pair: PendingPair) -> None:
        """Pairs count in the order in which they began.

        Equal answers need no judge, so they would otherwise pass a lever while the rest wait.
        """
        pair.is_over, unsaved = True, self.unsaved
        while self._pending_pairs and self._pending_pairs[0].is_over:
            first = self._pending_pairs.popleft()
            if first.compared:
                scored = ScoredPair(first.compared, first.conversation, unsaved.unpaired)
                unsaved.pairs.append(scored)
                unsaved.unpaired, self.has_unsaved, self.is_save_urgent = 0, True, True

    def skip_pair(self, cause: str) -> None:
        self.unsaved.skipped[cause] = self.unsaved.skipped.get(cause, 0) + 1
        self.has_unsaved = True
