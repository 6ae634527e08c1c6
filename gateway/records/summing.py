"""Summarising records into rollups.

Every request's record passes through here, so each is visited once: its values go into plain lists,
and the lists become sums and sketches at the end.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Final

from gateway.records import measures
from gateway.records.cost import cost_sums
from gateway.records.record import Record, is_readable
from gateway.records.rollup import (
    KEPT_S,
    OTHERS,
    REFUSED,
    SLOWEST,
    UNREADABLE_ROWS,
    Failed,
    Group,
    Rollup,
    excess_labels,
    finest_span,
)
from gateway.records.sketch import sketch_of
from gateway.records.timeline import APP, OTHER, critical_path, is_plain_sequence

_GroupKey = tuple[str, str, str, str]  # the fields of a `Group`

_MAX_MODELS: Final = 50  # of a team in one batch; clients can make up any number of names
_MIN_RATED_TOKENS: Final = 64  # with fewer, prefill is all fixed cost and has no rate
_EVENT_TESTS: Final = [(event.stored_as, event.happened) for event in measures.EVENTS]


def rollups_by_period(
    records: Iterable[Record], now: float
) -> dict[tuple[int, int, Group], Rollup]:
    """The records summarised at every span, keyed by span, start and group.

    No record is kept once it is counted, so a caller that decodes them one by one stays in cache.
    """
    tallies: dict[tuple[int, int, _GroupKey], _HeadlineTally] = {}
    grouper, (shortest, kept_s) = _Grouper(), next(iter(KEPT_S.items()))
    for record in records:
        at = record.at
        span = shortest if now - at < kept_s else finest_span(at, now)
        key = (span, int(at) // span * span, grouper.key_of(record))
        if (tally := tallies.get(key)) is None:
            tally = tallies[key] = _FullTally() if is_readable(record) else _UnreadableTally()
        tally.add(record)
    by_span: dict[int, dict[tuple[int, Group], Rollup]] = {s: defaultdict(Rollup) for s in KEPT_S}
    for (span, start, names), tally in tallies.items():
        by_span[span][start, Group(*names)] = tally.rollup()
    for finer, span in itertools.pairwise(KEPT_S):
        for (start, group), rollup in by_span[finer].items():
            by_span[span][start // span * span, group].merge(rollup)
    return {
        (span, start, group): rollup
        for span, rollups in by_span.items()
        for (start, group), rollup in rollups.items()
    }


def by_group(records: Iterable[Record]) -> dict[Group, list[Record]]:
    groups: defaultdict[_GroupKey, list[Record]] = defaultdict(list)
    grouper = _Grouper()
    for record in records:
        groups[grouper.key_of(record)].append(record)
    return {Group(*key): members for key, members in groups.items()}


def rollup_of(records: list[Record]) -> Rollup:
    """Every figure of some records of one group."""
    return _summed(records, _FullTally())


def headline_of(records: list[Record]) -> Rollup:
    """Only the figures that `Rollup.decode_headline` gives."""
    rollup = _summed(records, _HeadlineTally())
    failed = [r for r in records if r.outcome == "error" and measures.is_request(r)]
    rollup.sums["outcome.error"] = sum([1 + record.also_refused for record in failed])
    return rollup


def _summed(records: list[Record], tally: "_HeadlineTally") -> Rollup:
    if not is_readable(records[0]):
        tally = _UnreadableTally()
    for record in records:
        tally.add(record)
    return tally.rollup()


class _Grouper:
    """Names each record's group, with a bound on how many models a team can have."""

    def __init__(self) -> None:
        self._models: defaultdict[str, set[str]] = defaultdict(set)

    def key_of(self, record: Record) -> _GroupKey:
        team, model = record.team or "", record.model or ""
        if model not in (known := self._models[team]):
            if len(known) < _MAX_MODELS:
                known.add(model)
            else:
                model = OTHERS
        return team, record.rule or "", model, record.policy


class _HeadlineTally:
    """Counts requests, and collects their TTFT and total time."""

    def __init__(self) -> None:
        self.first = math.inf
        self.last = -math.inf
        self.requests = 0
        self.ttft: list[float] = []
        self.total: list[float] = []

    def add(self, record: Record) -> None:
        at, total_ms = record.at, record.total_ms or 0.0
        self.first = min(self.first, at)
        self.last = max(self.last, at + total_ms / 1000)
        if not measures.is_request(record):
            self.add_side_call(record)
            return
        self.add_request(record)
        if measures.is_timed(record):
            self.add_timed(record, total_ms, measures.first_token_ms(record))

    def add_side_call(self, record: Record) -> None:
        """Add the record of a prefetch, a refresh or another call that is not a request."""

    def add_request(self, record: Record) -> None:
        self.requests += 1 + record.also_refused

    def add_timed(self, record: Record, total_ms: float, first_token_ms: float | None) -> None:
        """Add the times of a request that `add_request` has counted."""
        self.total.append(total_ms)
        if first_token_ms is not None:
            self.ttft.append(first_token_ms)

    def rollup(self) -> Rollup:
        return Rollup(
            first=self.first,
            last=self.last,
            sums={"requests": self.requests},
            sketches={"ttft": sketch_of(self.ttft), "total": sketch_of(self.total)},
        )


class _UnreadableTally(_HeadlineTally):
    """Placeholders for unreadable records form a group of their own, and are only counted."""

    def add(self, record: Record) -> None:
        self.requests += 1

    def rollup(self) -> Rollup:
        return Rollup(sums={UNREADABLE_ROWS: self.requests})


class _LabelTally(_HeadlineTally):
    """Adds events, token counts and cost. A label gets no more, since a rollup may hold many."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[str] = []
        self.priced: list[Record] = []
        self.input: list[float] = []
        self.output: list[float] = []
        self.decode_tps: list[float] = []

    def add_side_call(self, record: Record) -> None:
        self.add_events(record)
        if record.price:
            self.priced.append(record)

    def add_request(self, record: Record) -> None:
        super().add_request(record)
        self.add_events(record)
        if record.price:
            self.priced.append(record)

    def add_events(self, record: Record) -> None:
        for name, happened in _EVENT_TESTS:
            if happened(record):
                self.events.append(name)

    def add_timed(self, record: Record, total_ms: float, first_token_ms: float | None) -> None:
        super().add_timed(record, total_ms, first_token_ms)
        if not record.replayed:
            self.add_model_call(record)

    def add_model_call(self, record: Record) -> None:
        """Add the tokens and speed of a timed request that was not answered from the cache."""
        if (tokens := record.input_tokens) is not None:
            self.input.append(tokens)
        if (tokens := record.output_tokens) is not None:
            self.output.append(tokens)
        if rate := record.decode_tps:
            self.decode_tps.append(rate)

    def rollup(self) -> Rollup:
        rollup = super().rollup()
        rollup.add_sums(self.sums())
        rollup.add_sketches({name: sketch_of(v) for name, v in self.columns().items() if v})
        return rollup

    def sums(self) -> dict[str, float]:
        return _counted(self.events) | cost_sums(self.priced)

    def columns(self) -> dict[str, list[float]]:
        """The values of each sketch, by its name."""
        return {"input": self.input, "output": self.output, "decode_tps": self.decode_tps}


class _FullTally(_LabelTally):
    """Adds all the other figures of a rollup."""

    def __init__(self) -> None:
        super().__init__()
        # Sums and sketches by name. Those that every request adds to have attributes, for speed.
        self.named_sums: defaultdict[str, float] = defaultdict(float)
        self.named_columns: defaultdict[str, list[float]] = defaultdict(list)
        self.levers: list[str] = []
        self.miss_causes: list[str] = []
        self.failures: dict[str, Failed] = {}
        self.by_label: defaultdict[str, list[Record]] = defaultdict(list)
        self.timed_ids: list[str] = []  # in step with `total`
        self.gateway: list[float] = []
        self.concurrency: list[float] = []
        self.prefill_tps: list[float] = []
        self.cached_tokens = 0
        self.cacheable_tokens = 0
        self.loads: defaultdict[int, _Load] = defaultdict(_Load)
        # For requests whose stages ran one after another, the critical path is the stages' sums.
        self.plain_stages: defaultdict[str, list[float]] = defaultdict(list)
        self.plain_totals: list[float] = []

    def add_side_call(self, record: Record) -> None:
        if record.price:
            self.priced.append(record)
        if record.label and record.spent_on:
            self.by_label[record.label].append(record)
        if record.outcome == "ok" and record.route == measures.PREFETCH_ROUTE:
            self.named_sums["prefetches"] += 1
        if record.outcome == "ok" and record.route == measures.REFRESH_ROUTE:
            tokens = (record.input_tokens or 0) + (record.output_tokens or 0)
            self.named_sums["refreshes"] += 1
            self.named_sums["refresh_tokens"] += tokens
        self._add_refreshes_used(record)

    def add_request(self, record: Record) -> None:
        super().add_request(record)
        sums = self.named_sums
        self.levers.extend(record.levers)
        if cause := record.miss_cause:
            self.miss_causes.append(cause)
        if label := record.label:
            self.by_label[label].append(record)
        if record.outcome == "error":
            self._add_failure(record)
        if record.also_refused:
            sums["outcome.error"] += record.also_refused
        if record.priority == "batch":
            sums["batch"] += 1 + record.also_refused
        if record.budget_met is not None:
            sums["budgeted"] += 1
            sums["budget_met"] += int(record.budget_met)
        if record.prefetches_used:
            sums["prefetches_used"] += len(record.prefetches_used)
        if record.slices:
            sums["sliced"] += 1
            sums["slices"] += record.slices
            if record.wasted_tokens is not None:
                sums["sliced_with_counts"] += 1
                sums["wasted_tokens"] += record.wasted_tokens
        if record.refused_edits:
            for model, edit in measures.refusals(record):
                sums[f"{REFUSED}{edit}.{model}"] += 1
        for stage in record.estimated:
            sums[f"estimated.{stage}"] += 1
        self._add_refreshes_used(record)

    def _add_failure(self, record: Record) -> None:
        cause = f"{record.status or 0} {record.error or ''}"
        this = Failed(1 + record.also_refused, ((record.at, record.id),))
        self.failures[cause] = self.failures.get(cause, Failed()).plus(this)

    def _add_refreshes_used(self, record: Record) -> None:
        if record.refreshes_used:
            self.named_sums["refreshes_used"] += record.refreshes_used
            self.named_sums["refresh_tokens_used"] += record.refresh_tokens_used

    def add_timed(self, record: Record, total_ms: float, first_token_ms: float | None) -> None:
        super().add_timed(record, total_ms, first_token_ms)
        self.timed_ids.append(record.id)
        if (own_ms := record.gateway_ms) is not None:
            self.gateway.append(own_ms)
        if first_token_ms is not None:
            if record.ttft_ms is None:
                self.named_sums["unanswered"] += 1
            if not record.streamed:
                self.named_columns["buffered"].append(total_ms)
            if length := measures.length_of(record):
                self._add_by_length(record, length, first_token_ms)
        if is_plain_sequence(record):
            self.plain_totals.append(total_ms)
            for stage, ms in record.stages_ms.items():
                self.plain_stages[stage].append(ms)
        else:
            self._add_overlapping_stages(record)

    def _add_by_length(self, record: Record, length: str, first_token_ms: float) -> None:
        self.named_columns[length].append(first_token_ms)
        # The estimate is compared with the same requests, since a period may have others too.
        if (unscheduled_ms := measures.unscheduled_ttft_ms(record)) is not None:
            self.named_columns[f"{length}.scheduled"].append(first_token_ms)
            self.named_columns[f"{length}.unscheduled"].append(unscheduled_ms)

    def _add_overlapping_stages(self, record: Record) -> None:
        for stage, ms in measures.with_side_calls_apart(record, record.stages_ms).items():
            self.named_columns[f"stage.{stage}"].append(ms)
        for name, ms in record.app_ms.items():
            self.named_columns[f"stage.{APP}{name}"].append(ms)
        if record.network_ms is not None:
            self.named_columns["stage.network"].append(record.network_ms)
        for segment, ms in critical_path(record).items():
            self.named_sums[f"path.{segment}"] += ms

    def add_model_call(self, record: Record) -> None:
        super().add_model_call(record)
        concurrency, cached = record.concurrency, record.cached_tokens
        if concurrency:
            self.concurrency.append(concurrency)
        if cached is not None and (tokens := record.input_tokens):
            self.cached_tokens += cached
            self.cacheable_tokens += tokens
        if not measures.shows_model_speed(record):
            return
        fresh, prefill_ms = measures.fresh_tokens(record) or 0, record.stages_ms["prefill"]
        if (state := record.prompt_cache) in ("cold", "warm") and record.ttft_ms is not None:
            self.named_columns[str(state)].append(record.ttft_ms)
        if cached is not None and fresh >= _MIN_RATED_TOKENS:
            # The server's own figure leaves out the slices, and may count others in its batch.
            is_own = not record.slices and "server_queue" not in record.stages_ms
            reading_ms = (record.backend_ms.get("prefill") if is_own else None) or prefill_ms
            if reading_ms >= 0.001:
                self.prefill_tps.append(fresh / reading_ms * 1000)
        if concurrency:
            self.loads[_next_power_of_two(concurrency)].add(prefill_ms, fresh)

    def rollup(self) -> Rollup:
        rollup = super().rollup()
        rollup.add_failures(self.failures)
        rollup.slowest = heapq.nlargest(SLOWEST, list(zip(self.total, self.timed_ids, strict=True)))
        if by_label := self.by_label:
            for label in excess_labels({name: len(own) for name, own in by_label.items()}):
                by_label[OTHERS] += by_label.pop(label)
            rollup.labels = {label: _summed(own, _LabelTally()) for label, own in by_label.items()}
        return rollup

    def sums(self) -> dict[str, float]:
        sums = super().sums() | _counted(self.levers, "lever.")
        sums |= _counted(self.miss_causes, "miss.")
        sums["output_tokens"] = sum(self.output)
        sums["cached_tokens"], sums["cacheable_tokens"] = self.cached_tokens, self.cacheable_tokens
        for level, load in self.loads.items():
            sums[f"load.requests.{level}"] = load.requests
            sums[f"load.prefill.{level}"] = load.prefill_ms
            sums[f"load.fresh.{level}"] = load.fresh_tokens
        spent = {f"path.{stage}": math.fsum(times) for stage, times in self.plain_stages.items()}
        sums |= spent
        sums[f"path.{OTHER}"] = math.fsum(self.plain_totals) - math.fsum(spent.values())
        for name, amount in self.named_sums.items():
            sums[name] = sums.get(name, 0) + amount
        return {name: amount for name, amount in sums.items() if amount}

    def columns(self) -> dict[str, list[float]]:
        columns = super().columns() | self.named_columns
        columns["gateway"] = self.gateway
        columns["concurrency"] = self.concurrency
        columns["prefill_tps"] = self.prefill_tps
        for stage, times in self.plain_stages.items():
            columns[f"stage.{stage}"] = columns.get(f"stage.{stage}", []) + times
        return columns


class _Load:
    """Prefill totals of the calls that ran at about the same concurrency."""

    def __init__(self) -> None:
        self.requests = 0
        self.prefill_ms = 0.0
        self.fresh_tokens = 0

    def add(self, prefill_ms: float, fresh_tokens: int) -> None:
        self.requests += 1
        self.prefill_ms += prefill_ms
        self.fresh_tokens += fresh_tokens


def _counted(names: list[str], prefix: str = "") -> dict[str, float]:
    return {prefix + name: count for name, count in Counter(names).items()} if names else {}


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
