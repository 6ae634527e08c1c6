"""The report's shape. Its JSON is these types as they stand, and every format is drawn from them.

A figure is declared here once. `figures.py` computes it, and the type checker insists on that. A
`Csv` mark gives it its rows in the spreadsheet. Unknown is None. A version only gains fields.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from msgspec import Struct

from gateway.records.record import Outcome

if TYPE_CHECKING:  # it loads pydantic, which would double the start-up of a report's process
    from gateway.trials.summary import TrialSummary

REPORT_VERSION = 1
NO_TEAM = "(no team)"  # requests whose key was refused

Rank = Literal["p50", "p95", "p99"]
RANKS: tuple[Rank, ...] = ("p50", "p95", "p99")


class Csv(NamedTuple):
    """A figure's measure and unit in the spreadsheet. `{}` is the key that it is found under."""

    measure: str
    unit: Literal["ms", "tokens/s", "count", "share", "USD"]


class Percentiles(Struct):
    p50: float | None
    p95: float | None
    p99: float | None

    def at(self, rank: Rank) -> float | None:
        return self.p50 if rank == "p50" else self.p95 if rank == "p95" else self.p99


class RatePercentiles(Struct):
    """The percentiles of a speed, whose bad end is the low one."""

    p50: float | None
    p5: float | None


# The shared types are keyword-only, which puts a subclass's own fields first in the JSON.
class Headline(Struct, kw_only=True):
    requests: int
    ttft_ms: Annotated[Percentiles, Csv("ttft", "ms")]
    total_ms: Annotated[Percentiles, Csv("total", "ms")]
    small_sample: bool


class BufferedCalls(Struct):
    requests: int
    wait_ms: Annotated[Percentiles, Csv("buffered_wait", "ms")]


class CacheState(Struct):
    requests: int
    ttft_ms: Annotated[Percentiles, Csv("ttft_{}", "ms")]


class PromptCache(Struct):
    cached_share: Annotated[float | None, Csv("cached", "share")]
    cold: CacheState
    warm: CacheState
    miss_causes: Annotated[dict[str, int], Csv("miss_{}", "count")]


class BudgetFigures(Struct):
    requests: int
    met_share: Annotated[float | None, Csv("budget_met", "share")]


class Prefetches(Struct):
    sent: Annotated[int, Csv("prefetches_sent", "count")]
    used: Annotated[int, Csv("prefetches_used", "count")]
    wasted: Annotated[int, Csv("prefetches_wasted", "count")]


class Refreshes(Struct):
    """The calls made by `keep_warm`. One whose prefix no request has used yet counts as wasted."""

    sent: Annotated[int, Csv("refreshes_sent", "count")]
    used: Annotated[int, Csv("refreshes_used", "count")]
    wasted: Annotated[int, Csv("refreshes_wasted", "count")]
    used_tokens: Annotated[int, Csv("refresh_tokens_used", "count")]
    wasted_tokens: Annotated[int, Csv("refresh_tokens_wasted", "count")]


class LengthFigures(Struct):
    requests: Annotated[int, Csv("{}_requests", "count")]
    ttft_ms: Annotated[Percentiles, Csv("ttft_{}", "ms")]
    # Of those that ran under `schedule`: as measured, and as estimated for order of arrival.
    scheduled_ttft_ms: Annotated[Percentiles, Csv("ttft_{}_scheduled", "ms")]
    estimated_unscheduled_ttft_ms: Annotated[Percentiles, Csv("ttft_{}_unscheduled_estimate", "ms")]


class ByLength(Struct):
    """Requests to self-hosted servers. A long one has a prompt that can hold up the others."""

    short: LengthFigures
    long: LengthFigures


class Slices(Struct):
    requests: Annotated[int, Csv("sliced_requests", "count")]
    calls: Annotated[int, Csv("slices", "count")]
    wasted_tokens: Annotated[int | None, Csv("slice_tokens_wasted", "count")]  # read twice


class Cost(Struct):
    """In US dollars. It leaves out the requests whose price or tokens are not known."""

    total: Annotated[float | None, Csv("cost", "USD")]
    extra_calls: Annotated[float | None, Csv("cost_of_extra_calls", "USD")]  # a part of the total
    unpriced_requests: Annotated[int, Csv("unpriced_requests", "count")]
    # What each added, or below zero saved. None where that cannot be known.
    levers: Annotated[dict[str, float | None], Csv("cost_of_{}", "USD")]


class Figures(Headline, kw_only=True):
    """What is known of a team, and of each rule and model in it."""

    errors: int
    blocked: int
    abandoned: int
    unanswered: int
    priority: Literal["interactive", "batch"]
    gateway_ms: Annotated[Percentiles, Csv("gateway", "ms")]
    stages_ms: Annotated[dict[str, Percentiles], Csv("{}", "ms")]
    estimated: dict[str, int]
    buffered: BufferedCalls
    prefill_tps: Annotated[RatePercentiles, Csv("prefill_tps", "tokens/s")]
    decode_tps: Annotated[RatePercentiles, Csv("decode_tps", "tokens/s")]
    throughput_tps: Annotated[float | None, Csv("throughput_tps", "tokens/s")]
    input_tokens: Annotated[Percentiles, Csv("input_tokens", "count")]
    output_tokens: Annotated[Percentiles, Csv("output_tokens", "count")]
    concurrency: Annotated[Percentiles, Csv("concurrency", "count")]
    shares: Annotated[dict[str, float | None], Csv("{}", "share")]  # by `measures.EVENTS`
    cache: PromptCache
    budget: BudgetFigures
    stage_shares: Annotated[dict[str, float | None], Csv("time_in_{}", "share")]
    prefetches: Prefetches
    keep_warm: Refreshes
    levers: dict[str, int]
    # By model and then by edit: the requests that did without it.
    refused_edits: Annotated[dict[str, dict[str, int]], Csv("refused:{}", "count")]
    cost: Cost
    by_length: ByLength | None  # None unless both kinds came, or `schedule` has an estimate
    slices: Slices | None


class GroupFigures(Figures):
    rule: str | None
    model: str | None


class LabelFigures(Headline, kw_only=True):
    """What is known of a team's requests that had one label."""

    label: str
    errors: int
    decode_tps: Annotated[RatePercentiles, Csv("decode_tps", "tokens/s")]
    input_tokens: Annotated[Percentiles, Csv("input_tokens", "count")]
    output_tokens: Annotated[Percentiles, Csv("output_tokens", "count")]
    shares: Annotated[dict[str, float | None], Csv("{}", "share")]
    cost: Cost


class Change(Struct):
    """How far each percentile has moved, as a share of what it was."""

    ttft_ms: Percentiles
    total_ms: Percentiles


class Comparison(Headline, kw_only=True):
    """An earlier period with the change since, or a policy with the change that it brought."""

    change: Change | None


class PolicyVersion(Comparison):
    policy: str
    since: float


class PolicyChange(Struct):
    at: float
    policy: str


class SeriesPoint(Headline):
    at: int  # the start of its step
    errors: int = 0


class Bar(Struct):
    """Where the time of typical or of slow requests goes."""

    total_ms: float
    segments_ms: dict[str, float]


class SlowRequest(Struct):
    id: str
    at: float
    rule: str | None
    label: str | None
    model: str | None
    outcome: Outcome | None
    status: int | None
    ttft_ms: float | None
    total_ms: float | None
    input_tokens: int | None
    output_tokens: int | None
    segments_ms: dict[str, float]


class Failure(Struct):
    """One cause of a team's errors. With no status, it stands for those whose cause is not kept."""

    status: int | None
    code: str | None
    meaning: str
    requests: int
    models: list[str]
    last_at: float | None
    latest: list[SlowRequest]  # those whose records are still kept


class Concern(Struct):
    """Something that is wrong for a team, whether or not a lever could mend it."""

    kind: Literal["failures", "budget", "abandoned", "stage"]
    stage: str | None
    title: str
    text: str


ChangeState = Literal["advised", "on trial", "blocked", "passed", "stopped", "permanent", "removed"]


class Gain(Struct):
    measure: str
    before_ms: float
    after_ms: float
    is_ceiling: bool
    text: str


class Forecast(Struct):
    """The requests that the advice is about, as they are and as they would be."""

    measure: str  # `ttft`, `total` or `wait`
    before_ms: Percentiles
    predicted_ms: Percentiles
    length: str | None = None  # `short`, if it is about those requests alone


class Advice(Struct):
    stage: str
    lever: str
    text: str  # the evidence, remedy, gain and check as one paragraph
    title: str
    evidence: str
    remedy: str
    check: str | None
    yaml: str | None
    segment_ms: float
    share: float
    gain: Gain
    id: str = ""  # the lever and the team
    rule: str | None = None
    levers: dict[str, Any] | None = None  # what to set in it; None where no policy can help
    forecast: Forecast | None = None
    diff: str | None = None  # where the report was given the policy's file
    command: str | None = None
    backend: str | None = None  # for a change to a backend, in place of `rule` and `levers`
    backend_keys: dict[str, Any] | None = None
    state: ChangeState = "advised"

    @property
    def can_be_applied(self) -> bool:
        return bool(self.levers or self.backend_keys)


class AppliedAdvice(Struct):
    id: str
    title: str
    at: float
    rule: str  # empty for a change to a backend
    is_trial: bool
    measure: str
    before_ms: Percentiles
    predicted_ms: Percentiles
    requests: int = 0  # in the sample since then that got the change
    measured_ms: Percentiles | None = None
    text: str = ""
    backend: str | None = None
    length: str | None = None  # as in its forecast
    levers: dict[str, Any] | None = None  # as in the advice
    backend_keys: dict[str, Any] | None = None
    tried: list[str] = []  # the levers that it put on trial
    undone_at: float | None = None
    state: ChangeState = "permanent"
    state_since: float | None = None
    state_text: str = ""  # why, and what to do next
    command: str | None = None  # that does it


class TunedChange(Struct):
    """One thing that `gateway tune` tried, made or proposes."""

    requests: str  # the kind that it is for
    change: str
    state: ChangeState
    why: str
    time_saved: float | None = None  # with the kind's earlier changes, as a share of its time
    loss: float | None = None  # likewise, as a share of the changed requests
    loss_at_most: float | None = None
    pairs: int = 0
    tokens: int = 0


class TuningReport(Struct):
    text: str
    changes: list[TunedChange]


class _TeamFigures(Figures):
    """A class of its own, so that `team` comes first in the JSON."""

    team: str


class TeamReport(_TeamFigures, kw_only=True):
    bars: dict[str, Bar]
    concerns: list[Concern]
    failures: list[Failure]
    is_in_outage: bool = False  # the period's last few calls all failed
    has_recovered: bool = False  # some calls failed, but none of the period's latest
    advice: list[Advice]
    applied: list[AppliedAdvice] = []  # the newest first
    tuning: TuningReport | None = None
    sampled: int
    groups: list[GroupFigures]
    labels: list[LabelFigures]
    cost_by_model: dict[str, Cost]
    policies: list[PolicyVersion]
    slowest: list[SlowRequest]
    previous: Comparison | None
    series: list[SeriesPoint]
    policy_changes: list[PolicyChange]


class Report(Struct):
    version: int
    since: float
    until: float
    step_s: int
    teams: list[TeamReport]
    trials: list["TrialSummary"] = []  # each from its start, whatever the period
    time_zone: str = "UTC"  # in which the formats for people give times
    unreadable_rows: int = 0  # stored records and summaries, which the figures leave out
