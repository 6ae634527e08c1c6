"""The policy keys of each lever.

A rule may set only some keys of a lever and take the rest from `defaults`, so keys that a lever
cannot do without are optional here and required once the two are merged.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
)

from gateway.policy.addresses import Url
from gateway.policy.headers import Headers
from gateway.policy.profiles import Effort
from gateway.policy.router_file import TrainedRouter, read_router
from gateway.policy.values import (
    Count,
    Duration,
    Keyword,
    LocalPath,
    Many,
    Name,
    Named,
    OnOrOff,
    OrOff,
    Pattern,
    Section,
    Share,
    as_boolean,
)
from gateway.units import parse_duration

Step = Literal[
    "fast_tier",
    "skip_rerank",
    "fewer_passages",
    "lower_effort",
    "trim",
    "faster_model",
    "lower_cap",
]

EQUAL = "equal"

_JUDGE_SCHEMA = {
    "type": ["string", "object"],
    "properties": {
        "model": {"type": "string"},
        "url": {"type": "string"},
        "headers": {"type": "object"},
    },
    "additionalProperties": False,
}

# Half of a JSON object or a tool call is of no use, so `max_tokens` alone leaves them this much.
STRUCTURED_TOKENS = 16_384

BREVITY = "Be brief. Give the answer first, and leave out preamble, repetition and closing offers."


# Route


def _load_router(value: object, info: ValidationInfo) -> TrainedRouter:
    return read_router(TypeAdapter(LocalPath).validate_python(value, context=info.context))


# Read with the policy, so that a bad file is the policy's error and new weights change its hash.
RouterPath = Annotated[
    TrainedRouter,
    PlainValidator(_load_router),
    PlainSerializer(lambda router: router.digest),
    WithJsonSchema({"type": "string"}),
]


class Shadow(Section):
    share: Share = 0.01
    """The share of the rule's requests that are also sent to the other tier, for comparison."""
    tokens_per_hour: Count = 100_000
    """The most tokens, in and out, that one team's shadow calls may use under the rule."""
    retention: Duration = 7 * 86400.0
    """How long a pair's text is kept."""


class Route(Section):
    simple: OrOff[Name] = None
    """The model that answers simple requests. Left out, it is the one that was asked for."""
    simple_effort: OrOff[Keyword[Effort]] = None
    """A ceiling on reasoning effort for simple requests."""
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    """The score that a turn needs to go to the small model. Higher is more cautious."""
    router: OrOff[RouterPath] = None
    """A file from `gateway train`, in place of the built-in router."""
    always: Many[Pattern] = ()
    """Regular expressions for turns that count as simple, whatever their score."""
    never: Many[Pattern] = ()
    """Regular expressions for turns that need the large model. They win over `always`."""
    allow_opt_out: bool = False
    """Let a client keep its model with the header `x-gateway-route: off`."""
    shadow: OnOrOff[Shadow] = None
    """Ask the other tier too, for a sample of requests, and store both answers."""

    def named_models(self) -> Iterator[tuple[str, str]]:
        """Each key that names a model, with that name."""
        if self.simple:
            yield "simple", self.simple

    def fault(self) -> str | None:
        """What is wrong with the section once the defaults are merged in."""
        return None if self.simple or self.simple_effort else "needs 'simple' or 'simple_effort'"


# Trials


class JudgeSpec(Section):
    model: Name | None = None
    url: Url | None = None
    headers: Headers = Field(default_factory=dict)

    def overridden_by(self, other: Section) -> Any:
        return other  # a rule's judge is another judge, and must not get this one's headers


def _judge(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        return {"url": value}
    if isinstance(value, str):
        return None if value.strip().lower() == EQUAL else {"model": value}
    return value


def _one_judge(judge: JudgeSpec | None) -> JudgeSpec | None:
    if judge and (judge.model is None) == (judge.url is None):
        raise ValueError("should be a model's name, `equal`, or {url: ...}")
    return judge


def _margin(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("should be above 0% and below 100%: no test can prove a loss of nothing")
    return share


class Compare(Section):
    share: Share = 0.1
    """The share of changed requests that the other arm answers too, to compare the answers."""
    judge: Annotated[
        JudgeSpec | None,
        BeforeValidator(_judge),
        AfterValidator(_one_judge),
        WithJsonSchema(_JUDGE_SCHEMA),
    ] = None
    """A listed model, `{url: ...}`, or `equal`, which counts any different answer as worse."""
    tokens_per_hour: Count = 200_000
    """The most tokens, in and out, that one team's second answers and judge may use."""
    total_tokens: OrOff[Count] = None
    """The most that they may use over the whole trial."""


class TrialSpec(Section):
    levers: Many[Keyword[Name]] = ()
    """The levers on trial. By default, those that the rule sets and that can change an answer."""
    share: Share = 0.05
    """The share of conversations that get them. The rest are the control; 0% only compares."""
    unit: Keyword[Literal["conversation", "user"]] = "conversation"
    """`user` keeps each end user in one arm, where the request names one."""
    max_loss: Annotated[Share, AfterValidator(_margin)] = 0.05
    """By how much worse answers may outnumber better ones, as a share of all pairs."""
    compare: Compare = Compare()
    """How the answers of the two arms are compared."""
    promote: bool = False
    """Raise the share in steps as the pairs come in, and to 95% once the levers have passed."""
    passed_share: OrOff[Share] = None
    """The share while the trial has passed. Unlike `promote`, it raises nothing before that."""


# The other levers


def _brevity(value: object) -> object:
    return {True: BREVITY, False: None, None: value}[as_boolean(value)]


def _hedge_delay(value: object) -> float | str:
    word = str(value).strip().lower()
    return word if word in ("p50", "p90", "p95", "p99") else parse_duration(value)


class KeepWarm(Section):
    for_: Duration = Field(default=1800.0, alias="for")
    """How long after its last use a prefix is kept in the backend's cache."""
    tokens_per_hour: Count = 500_000
    """The most tokens, cached ones included, that one team's refreshes may use under the rule."""


class Prefix(Section):
    move_volatile: bool = False
    """Lift the stable text above what changes, such as a clock or a user's details."""
    volatile: Many[Pattern] = ()
    """Regular expressions for more to move: a line, or the tag or heading that opens a block."""
    keep: Many[Pattern] = ()
    """Regular expressions for lines and blocks that must never move."""
    clock_grain: OrOff[Duration] = 60.0
    """A clock before the history keeps its reading within this grain, to keep that cached."""
    in_user_turn: bool = False
    """With no `late_system`, put what changes in each request into the user's last turn."""
    markers: bool = True
    """Mark the end of the stable part, for providers whose cache needs it."""
    cache_key: bool = True
    """Give each team a cache of its own, where the backend takes a name for one."""
    cache_for: OrOff[Duration] = None
    """Ask for the provider's longer cache, where its usual one does not last this long."""
    keep_warm: OnOrOff[KeepWarm] = None
    """Refresh a prefix shortly before the backend's cache would drop it."""


class Trim(Section):
    max_input_tokens: OrOff[Count] = None
    """Drop the oldest turns of a prompt that is longer than this."""
    refuse: bool = True
    """Refuse a prompt that cannot be made to fit. With `false` it keeps all of its turns."""
    select: bool = False
    """Keep only the parts of a long new input that bear on the question."""
    keep: Share = 0.3
    """The share of a long input that `select` keeps, where no limit decides it."""


class Cache(Section):
    ttl: Duration = 300.0
    """How long an answer is reused."""


class Moderation(Section):
    backend: Name | None = None
    """The backend that checks the text."""
    kind: Keyword[Literal["endpoint", "guard"]] = "endpoint"
    """Use the backend's /moderations endpoint, or a guard model in the style of Llama Guard."""
    model: Name | None = None
    """The checking model; the backend's default if left out."""
    mode: Keyword[Literal["before", "speculative"]] = "before"
    """`speculative` starts the model at once, and releases nothing before the verdict."""
    timeout: Duration = 2.0
    """How long to wait for the checker. After that, `on_error` decides."""
    on_error: Keyword[Literal["block", "allow"]] = "block"
    """What happens to text that could not be checked."""
    thresholds: Named[Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    """The score from which a category is flagged, in place of the checker's own judgement."""
    ignore: Many[Name] = ()
    """Categories that never block."""
    skip: Many[Keyword[Literal["system", "assistant", "tools"]]] = ()
    """Text that is not checked: system text, the model's earlier turns, or tools' definitions."""
    output: bool = False
    """Check the answer too, a window at a time, before the client gets it."""
    window: Count = 300
    """Characters of the answer per check."""


class Rerank(Section):
    backend: Name | None = None
    """The backend whose /rerank is asked."""
    model: Name | None = None
    """The reranking model."""
    timeout: Duration = 0.5
    """How long to wait for the reranker. After that, the search's own order is used."""


class Retrieval(Section):
    source: Many[Name] = ()
    """Where to search: one source, or several at once."""
    candidates: Annotated[Count, Field(le=1000)] = 20
    """How many results to ask for."""
    top_k: Annotated[Count, Field(le=1000)] = 4
    """How many passages the model gets."""
    max_tokens: Count = 4000
    """The most that the passages may add to the prompt."""
    timeout: Duration = 1.0
    """How long to wait for the search."""
    rerank: OrOff[Rerank] = None
    """Have a reranker put the results in order."""


class Prefetch(Section):
    warm_prefix: bool = False
    """Also send the stable part of the prompt to the model, so that it is cached."""
    warm_typed: bool = False
    """Also send the text typed or pasted so far, once moderation has passed it."""
    ttl: Duration = 30.0
    """How long prefetched work waits for its request."""
    per_minute: Count = 600
    """The most prefetches that a team may send."""


class Hedge(Section):
    after: Annotated[
        float | str, BeforeValidator(_hedge_delay), WithJsonSchema({"type": "string"})
    ] = "p95"
    """A duration, or a live percentile: p50, p90, p95 or p99."""
    budget: Share = 0.05
    """The largest share of requests that may be hedged."""


class Budget(Section):
    ttft: OrOff[Duration] = None
    """The target for the time to the first token."""
    total: OrOff[Duration] = None
    """The target for the whole answer, which the step `lower_cap` helps to meet."""
    steps: Many[Keyword[Step]] = ()
    """What may be given up, in order but for `fast_tier`. With none, it only measures."""
    effort: Keyword[Effort] = "low"
    """The ceiling under `lower_effort`."""
    max_input_tokens: Count | None = None
    """The limit under `trim`."""
    model: Name | None = None
    """The model under `faster_model`; by default the small one, or else the first fallback."""


class Capture(Section):
    share: Share = 0.05
    """The share of the rule's requests that are stored, with their answers."""
    retention: Duration = 3 * 86400.0
    """How long their text is kept."""
    pairs: Keyword[Literal["lost", "all"]] = "lost"
    """Which judged pairs of the rule's trial are stored. `gateway tune` learns from `all`."""


class StoreResponses(Section):
    retention: Duration = 86400.0
    """How long a response, and the conversation before it, can be continued."""


class Control(Section):
    max_tokens: OrOff[Count] = None
    """The control's cap."""
    max_structured_tokens: OrOff[Count] = None
    """The control's cap for JSON and tool calls."""
    max_effort: OrOff[Keyword[Effort]] = None
    """The control's ceiling on reasoning effort."""
    retrieval: Retrieval | None = None
    """The control's settings for retrieval."""


class Trial(TrialSpec):
    control: Control = Control()
    """The control's own values for levers on trial. Without them it has those levers off."""


class Levers(Section):
    mode: Keyword[Literal["enforce", "observe"]] = "enforce"
    """`observe` records what the rule's own levers would change. Inherited ones stay in force."""
    max_tokens: OrOff[Count] = None
    """The longest answer, in tokens."""
    max_structured_tokens: OrOff[Count] = None
    """Takes the place of `max_tokens` where the answer is JSON or may be a tool call.

    Left out, it is 16,384 or `max_tokens`, whichever is more. With `false` it is `max_tokens`.
    """
    reasoning_headroom: OrOff[Count] = None
    """Tokens added to the cap while a model reasons. By default it follows the effort."""
    brevity: Annotated[
        str | None, BeforeValidator(_brevity), WithJsonSchema({"type": ["boolean", "string"]})
    ] = None
    """An instruction that asks for short answers: `true`, or your own words."""
    max_effort: OrOff[Keyword[Effort]] = None
    """A ceiling on reasoning effort."""
    speed: OrOff[Keyword[Literal["fast"]]] = None
    """Ask for the provider's fast tier, which costs about twice as much."""
    verbosity: OrOff[Keyword[Literal["low", "medium", "high"]]] = None
    """How much the model writes, where it has such a setting."""
    route: OrOff[Route] = None
    """Send simple requests to a small model."""
    prefix: OnOrOff[Prefix] = None
    """Keep the start of the prompt the same from one request to the next."""
    trim: OrOff[Trim] = None
    """Shorten long prompts."""
    moderation: OnOrOff[Moderation] = None
    """Check the client's text before the model answers."""
    retrieval: OnOrOff[Retrieval] = None
    """Give the model passages that bear on the question."""
    stream: OrOff[Keyword[Literal["require", "allow"]]] = None
    """`require` refuses calls that do not stream."""
    cache: OnOrOff[Cache] = None
    """Answer a team's identical requests from memory."""
    parallel_tools: bool = False
    """Ask for several tool calls in one turn."""
    reasoning_summary: bool = False
    """Ask for a summary of the reasoning, to show while waiting."""
    prefetch: OnOrOff[Prefetch] = Prefetch()
    """What POST /gateway/prefetch may start."""
    jobs: bool = True
    """Honour `Prefer: respond-async`, which stores the request until it is answered."""
    capture: OnOrOff[Capture] = None
    """Store the text of some requests, for `gateway cases`, and of the pairs that a trial loses."""
    trial: OnOrOff[Trial] = None
    """Give levers to a share of conversations, and keep them only if the answers hold."""
    store_responses: OnOrOff[StoreResponses] = None
    """Keep conversations' text, so that `previous_response_id` works on any backend."""

    priority: OrOff[Keyword[Literal["interactive", "batch"]]] = None
    """`batch` lets other requests have a busy backend first. It cannot raise a team's priority."""
    connect_timeout: Duration = 10.0
    """The longest wait for a connection to a backend."""
    first_token_timeout: OrOff[Duration] = None
    """The longest wait for the first token, in each attempt."""
    idle_timeout: OrOff[Duration] = None
    """The longest silence within an answer."""
    timeout: OrOff[Duration] = None
    """The time limit for the whole request, over all attempts."""
    fallback: OrOff[Many[Name]] = None
    """Models to try, in order, once the replicas have failed."""
    hedge: OnOrOff[Hedge] = None
    """Send a second request when the first is slow."""
    budget: OrOff[Budget] = None
    """A latency target, and what may be given up to meet it."""

    @property
    def faster_model(self) -> str | None:
        named = (self.budget and self.budget.model, self.route and self.route.simple)
        return next((name for name in (*named, *(self.fallback or ())) if name), None)

    @property
    def structured_cap(self) -> int | None:
        """The longest answer that is JSON or may be a tool call."""
        if self.max_structured_tokens or not self.max_tokens:
            return self.max_structured_tokens
        return max(self.max_tokens, STRUCTURED_TOKENS)

    @property
    def if_enforced(self) -> "Levers":
        """These levers, or what they would be if the rule did not only observe."""
        return self


class ObservingLevers(Levers):
    """The levers in force under a rule that only observes, with those that it observes."""

    observed: Levers

    @property
    def if_enforced(self) -> Levers:
        return self.observed
