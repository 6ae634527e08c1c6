"""What the gateway knows about a backend and a model. The facts are in `profiles.yaml`."""

import re
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal, get_args

import yaml
from pydantic import AfterValidator

from gateway.policy.values import Count, Duration, Keyword, Many, Name, Named, OrOff, Section

Api = Literal["chat", "responses", "messages", "completions", "embeddings", "moderations"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Kind = Literal[
    "openai",
    "azure",
    "anthropic",
    "gemini",
    "vllm",
    "sglang",
    "llamacpp",
    "ollama",
    "deepseek",
    "openrouter",
    "generic",
]

GENERIC = "generic"
EFFORTS: tuple[Effort, ...] = get_args(Effort)


def _names_a_field(entry: str) -> str:
    if not re.fullmatch(rf"({'|'.join(get_args(Api))})(\.[\w-]+)+(!?=\S+)?", entry):
        raise ValueError("should be an API and a field, as in chat.logit_bias or chat.n!=1")
    return entry


RequestField = Annotated[Name, AfterValidator(_names_a_field)]


class Profile(Section):
    """Facts about a backend or model. Each default is the one least likely to cause a 400."""

    apis: Many[Keyword[Api]] = get_args(Api)
    """The APIs that the backend speaks."""
    auth_header: Keyword[Name] = "authorization"
    """The header that carries the backend's key."""
    messages_prefix: OrOff[Name] = None
    """What comes before `/v1/messages` in the path, where that API has a base URL of its own."""
    serves_any_name: bool = False
    """The server answers with its one model whatever is asked for."""
    tools: bool = False
    """The model is known to call tools well."""
    vision: bool = False
    """The model is known to read images."""
    context_tokens: Count | None = None
    """The size of the context window."""
    max_input_tokens: Count | None = None
    """The longest prompt, where a part of the window is kept for output."""
    max_output_tokens: Count | None = None
    """The largest output limit that the model accepts."""

    max_tools: OrOff[Count] = None
    """The most tools that Chat Completions takes."""
    max_stops: OrOff[Count] = None
    """The most stop sequences that Chat Completions takes. The gateway applies any others."""

    limit_fields: Many[Name] = ("max_tokens", "max_completion_tokens")
    """The Chat Completions limit fields that the backend honours, the preferred one first."""
    ignores_max_completion_tokens: bool = False
    """Send a client's `max_completion_tokens` as `max_tokens`, even where no rule caps."""
    zero_limit: OrOff[Keyword[Literal["nothing", "unlimited"]]] = None
    """How much the backend writes when the output limit is 0; `false` if that is unknown."""
    rejects: Many[Name] = ()
    """Parameters to remove when the gateway chooses this model or translates for it."""
    rejects_while_reasoning: Many[Name] = ()
    """Like `rejects`, but only while the effort is not `none`."""
    strict_fields: bool = False
    """The backend refuses fields that it does not know."""
    lacks: Many[RequestField] = ()
    """Fields that the backend accepts and ignores, so that its answer is wrong. They get a 400."""
    ignores: Many[RequestField] = ()
    """Like `lacks`, but the answer may well be right, so the reply is only tagged `ignored`."""
    ignores_developer_role: bool = False
    """Send `developer` messages as `system`, since the backend would leave them out."""
    continues_answers: bool = False
    """On Chat, the model continues a last message from the assistant, as on Messages."""
    counts_tokens: bool = True
    """The backend counts a request's tokens itself. If not, the gateway gives an estimate."""
    stores_responses: bool = True
    """The backend keeps responses and conversations, so that later requests can name them."""

    reasoning: bool = False
    """The model can think before it answers. Left out, it is learned from the model's replies."""
    efforts: Many[Keyword[Effort]] = ("low", "medium", "high")
    """The efforts that the model accepts."""
    default_effort: OrOff[Keyword[Effort]] = "medium"
    """The effort used when a request names none; `false` if that is unknown."""
    effort_field: Name = "reasoning_effort"
    """Where Chat Completions takes the effort."""
    thinking_off: Keyword[Literal["effort", "omit", "disabled", "between_tools"]] = "effort"
    """How to get effort `none`: by name, by leaving `thinking` out, or as that `thinking.type`."""
    thinking_style: Keyword[Literal["budget", "adaptive"]] = "budget"
    """How a translated request asks an Anthropic model to think."""
    effort_without_thinking: bool = False
    """The effort also shortens an answer that has no thinking, so switching that off keeps it."""
    template_switch: bool = True
    """`chat_template_kwargs.enable_thinking` is honoured."""
    inline_thinking: bool = True
    """A model that reasons may do so within its answer, between `<think>` tags."""
    tools_need_effort_none: bool = False
    """Chat Completions refuses function tools at any effort above `none`."""
    chat_tools: bool = True
    """Chat Completions takes tools at all. Some models take them only on Responses."""
    signs_calls: bool = False
    """Earlier tool calls need Gemini's signature, so one that has none gets Google's stand-in."""
    binds_thinking: bool = False
    """Thinking blocks are valid only after the very text that preceded them."""

    late_system: bool | None = False
    """The model takes a system message after the first turn. `null` asks llama.cpp's template."""
    cache_markers: OrOff[Keyword[Literal["anthropic", "openai"]]] = None
    """The kind of marker that ends a cached prefix."""
    cache_min_tokens: Count = 16
    """The shortest prefix that the backend caches."""
    cache_lifetime: OrOff[Duration] = None
    """How long an unused prefix stays cached. Left out, `keep_warm` learns it, from 5m down."""
    warms_with_no_output: bool = False
    """Messages takes `max_tokens: 0`, which only reads the prompt."""
    reads_billing_line: bool = False
    """The backend takes Claude Code's billing line out of the prompt, so it must stay first."""
    cache_key_field: OrOff[Keyword[Literal["prompt_cache_key", "cache_salt"]]] = None
    """The field that gives each team a cache of its own."""
    parallel_tools: bool = True
    """The model accepts `parallel_tool_calls`."""
    forced_tools: bool = True
    """The model accepts a `tool_choice` that forces a call."""

    fast_tier: OrOff[Name] = None
    """The provider's word for its fast tier: a `service_tier`, or on Messages a `speed`."""
    fast_tier_beta: OrOff[Name] = None
    """The `anthropic-beta` that the fast tier needs."""
    verbosity: bool = False
    """The model takes OpenAI's `verbosity`."""
    longer_cache: OrOff[Keyword[Literal["1h", "12h", "24h"]]] = None
    """The longer cache on offer: Anthropic's `1h`, OpenAI's `12h`, or its older `24h` retention."""
    websocket: bool = False
    """The backend takes Responses over a WebSocket."""

    self_hosted: bool = False
    """Calls cost nothing but the server's time, so the gateway may add some of its own."""
    prefill_blocks: bool = False
    """While the server reads a prompt, every other call stands still."""
    prefill_slice: OrOff[Count] = None
    """The fewest tokens in a slice of a long prompt, under `schedule`. `false` never slices."""
    cache_per_slot: bool = False
    """The server caches only the last prompt of each slot."""

    stream: bool = True
    """The backend may be asked to stream."""
    stream_usage: bool = True
    """Ask for usage with `stream_options.include_usage`."""
    stream_logprobs: bool = False
    """A stream carries the logprobs that were asked for."""
    closes_after_stream: bool = False
    """The backend closes a connection after a stream, whatever its headers say."""
    tool_calls_end_with_stop: bool = False
    """A turn with tool calls ends with `stop`, which the gateway corrects."""
    reports_incomplete: bool = False
    """A response that reaches its output limit ends as `incomplete`, so `completed` is believed."""
    usage_omits_reasoning: bool = False
    """`completion_tokens` leaves thinking out, which the gateway corrects."""
    reasoning_fields: Many[Name] = ("reasoning_content", "reasoning", "reasoning_details")
    """The delta fields that carry streamed reasoning."""
    cached_tokens_field: Name = "usage.prompt_tokens_details.cached_tokens"
    """Where the usage chunk gives cached tokens."""
    cached_zero_is_unknown: bool = False
    """The backend reports 0 cached tokens whether or not it reused any."""
    timings: Named[Name] = {}  # noqa: RUF012
    """Where the usage chunk gives the backend's own milliseconds, by stage."""

    @property
    def states_reasoning(self) -> bool:
        """Whether the policy or a built-in family says if the model reasons, either way."""
        return "reasoning" in self.model_fields_set

    @property
    def states_limit_fields(self) -> bool:
        return "limit_fields" in self.model_fields_set


class _ModelFamily(Profile):
    names: Many[Name]


class KindFacts(Profile):
    hosts: Many[Name] = ()
    base_path: str = "/v1"
    priced_as: str | None = None  # the provider's id in genai-prices
    always_versioned: bool = False  # a URL with a path of its own still gets `base_path`
    owned_by: Name | None = None  # what the server calls the owner of each model that it lists
    pass_headers: Many[Name] = ()  # the client's, by name or glob, that such a backend reads
    return_headers: Many[Name] = ()  # its own that clients read
    families: tuple[_ModelFamily, ...] = ()


@cache
def known_kinds() -> dict[str, KindFacts]:
    data = yaml.safe_load(files("gateway.policy").joinpath("profiles.yaml").read_bytes())
    return {kind: KindFacts.model_validate(data[kind]) for kind in get_args(Kind)}


def kind_of_host(host: str) -> str:
    kinds = known_kinds().items()
    return next(
        (k for k, facts in kinds if any(fnmatchcase(host, h) for h in facts.hosts)), GENERIC
    )


def built_in_profile(kind: str, model_name: str) -> Profile:
    """The kind's facts, overridden by those of each family that the model's name matches."""
    facts = known_kinds()[kind]
    profile = Profile().overridden_by(facts)
    for family in facts.families:
        if any(fnmatchcase(model_name.lower(), pattern) for pattern in family.names):
            profile = profile.overridden_by(family)
    return profile
