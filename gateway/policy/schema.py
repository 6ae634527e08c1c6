"""The sections of a policy file. The keys of a rule are in `levers.py` and `match.py`."""

import base64
import contextlib
from datetime import datetime
from typing import Annotated, Any, Literal

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    model_serializer,
    model_validator,
)

from gateway.policy.addresses import Url
from gateway.policy.headers import HeaderGlobs, Headers
from gateway.policy.levers import Levers
from gateway.policy.match import Match
from gateway.policy.profiles import Kind, Profile
from gateway.policy.values import (
    Count,
    Duration,
    FreeForm,
    Keyword,
    Listed,
    LocalPath,
    Many,
    Name,
    Named,
    OnOrOff,
    OrOff,
    SchemaAlso,
    Secret,
    Section,
    Share,
    Version,
    describe_keys,
)
from gateway.units import parse_time_zone

_SCHEDULES = {"daily": "0 8 * * *", "weekly": "0 8 * * mon", "monthly": "0 8 1 * *"}

_ANCHOR_SECTIONS = ("x-", "_", ".")
_OWN_FIELDS = ("model", "messages", "input", "prompt", "stream", "stream_options")


PassedApi = Literal["audio", "images", "files", "vector_stores", "batches"]
_Amount = Annotated[float, Field(ge=0, le=1e6)]


class Webhook(Section):
    url: Url
    """Where the events are posted."""
    format: Keyword[Literal["signed", "slack"]] = "signed"
    """A signed event for a program, or a message for Slack and what is compatible with it."""
    secret: Secret | None = None
    """`whsec_` and then the signing key in base64. Only the signed form needs it."""

    def signing_key(self) -> bytes:
        secret = self.secret.get_secret_value() if self.secret else ""
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)

    @model_validator(mode="after")
    def _has_a_usable_secret(self) -> "Webhook":
        with contextlib.suppress(ValueError):
            if self.format == "slack" or self.signing_key():
                return self
        raise ValueError(
            "its secret should be whsec_ and then base64, as from `openssl rand -base64 32`"
        )


def _cron(schedule: str) -> str:
    expression = _SCHEDULES.get(schedule.strip().lower().removeprefix("@"), schedule)
    try:
        next(CronSim(expression, datetime.now()))
    except (CronSimError, StopIteration):
        raise ValueError(
            "should be daily, weekly, monthly, or cron's form: '0 8 * * mon'"
        ) from None
    return expression


class ScheduledReport(Section):
    schedule: Annotated[str, AfterValidator(_cron)] = _SCHEDULES["weekly"]
    """`daily`, `weekly` or `monthly`, which are at 08:00, or a cron expression."""
    time_zone: Annotated[str, AfterValidator(lambda name: str(parse_time_zone(name)))] = "UTC"
    """The zone of the schedule and of the times shown, such as `Europe/Berlin`."""


class Alerts(Section):
    ttft: Duration | None = None
    """The most that p95 TTFT may be. Left out, 95% of requests must meet their rule's `budget`."""
    error_rate: OrOff[Share] = 0.05
    """The largest share of requests that may fail."""
    window: Annotated[Duration, Field(ge=1, le=86400)] = 300.0
    """How far back requests are counted."""
    min_requests: Count = 10
    """With fewer requests in the window, an alert is neither raised nor ended."""


class PassThrough(Section):
    backend: Name | None = None
    """The default backend, if left out."""
    apis: Many[Keyword[PassedApi]] = ()
    """The APIs that the team may call. Moderation is the only lever that applies to them."""
    shared_ids: Many[Name] = ()
    """Ids made elsewhere that the team may name. Each is a 404 for teams that do not list it."""


def _check_extra_body(body: dict[str, Any]) -> dict[str, Any]:
    for name in _OWN_FIELDS:
        if name in body:
            raise ValueError(f"'{name}' comes from the client and cannot be set here")
    return body


class _CallSpec(Profile):
    headers: Headers = Field(default_factory=dict)
    """Headers added to every call."""
    pass_headers: HeaderGlobs = ()
    """More of the client's headers to send on, beside those that the kind of backend takes."""
    return_headers: HeaderGlobs = ()
    """More of the backend's headers to give to the client."""
    extra_body: Annotated[FreeForm, AfterValidator(_check_extra_body)] = Field(default_factory=dict)
    """Fields laid over every request to a model, such as `service_tier`."""


class BackendSpec(_CallSpec):
    kind: Keyword[Kind] | None = None
    """Selects the built-in profile. Left out, it is told from the host, or else `generic`."""
    url: Many[Url]
    """The API's base URL, or a list of replicas."""
    api_key: Secret | None = None
    """The gateway's own key for this backend, usually as `${VARIABLE}`."""
    affinity: bool = True
    """Send requests that share a prefix to the same replica. `false` takes replicas in turn."""
    concurrency: OrOff[Count] = None
    """The most answers in progress at once, over all replicas. Others wait in the gateway."""
    schedule: bool = False
    """Keep a busy server's queue in the gateway, so that short requests go before long ones."""
    keep_loaded: Many[Name] = ()
    """Models that Ollama must keep in memory."""
    max_queue: Annotated[int, Field(ge=0)] = 256
    """The most requests that may wait. Beyond it they get a 503."""
    queue_timeout: Duration = 30.0
    """The longest wait for a slot. After it a request gets a 503."""

    @property
    def refuses_when_busy(self) -> bool:
        """`schedule` alone refuses nothing, since the server's own queue would not have."""
        stated = self.model_fields_set & {"max_queue", "queue_timeout"}
        return bool(self.concurrency or (self.schedule and stated))


class PriceSpec(Section):
    input: _Amount
    """US dollars for a million tokens of input."""
    output: _Amount = 0
    """The same for output."""
    cached: _Amount | None = None
    """For input that was read from the cache. It is `input` if left out."""
    cache_write: _Amount | None = None
    """For input that was written to the cache. It is `input` if left out."""


class ModelSpec(_CallSpec):
    backend: Name | None = None
    """The default backend, if left out."""
    name: Name | None = None
    """The backend's name for the model, if it differs."""
    base_model: Name | None = None
    """The provider's model behind a deployment's name, which gives it its facts and its price."""
    price: PriceSpec | None = None
    """US dollars per million tokens, in place of the built-in table's."""


class Spend(Section):
    amount: Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False)]
    """In US dollars. Past it, the team's requests get a 429 until the next period."""
    per: Keyword[Literal["day", "week", "month"]]
    """The period, by the UTC calendar. A week begins on Monday."""


class Limits(Section):
    requests_per_minute: OrOff[Count] = None
    """The most requests in a minute."""
    tokens_per_minute: OrOff[Count] = None
    """The most tokens in a minute, in and out."""
    concurrent: OrOff[Count] = None
    """The most requests in progress at once."""
    spend: OrOff[Spend] = None
    """The most that the team's calls may cost, with those that the gateway makes for it."""


class KeySpec(Section):
    name: Name | None = None
    """Shown in records, and used to revoke the key."""
    key: Secret
    """In the clear, or as `sha256:HEX`."""

    @model_serializer
    def _masked(self) -> str | dict[str, str]:
        """A key with no name counts towards the policy's hash as it did when none had one."""
        return {"name": self.name} if self.name else "**********"


def _as_keys(value: object) -> object:
    entries = [value] if isinstance(value, dict) else value
    if isinstance(entries, list | tuple):
        return [entry if isinstance(entry, dict) else {"key": entry} for entry in entries]
    return [{"key": value}] if isinstance(value, str) else value


Keys = Annotated[
    Many[Annotated[KeySpec, SchemaAlso({"type": "string"})]], BeforeValidator(_as_keys)
]


class TeamSpec(Section):
    keys: Keys
    """The team's keys, each by itself or as `{name, key}`. With none, it is locked out."""
    models: Many[Name] = ("*",)
    """The models that the team may use, by name or glob. Routing and fallback keep to them too."""
    priority: Keyword[Literal["interactive", "batch"]] = "interactive"
    limits: OrOff[Limits] = None
    """How much the team may send and spend."""
    webhook: OrOff[Webhook] = None
    """Where the team is told of its jobs, trials, reports and alerts."""
    report: OnOrOff[ScheduledReport] = None
    """Send the team its report on a schedule."""
    alerts: OnOrOff[Alerts] = None
    """Tell the team when its TTFT or its rate of errors is too high, and when that is over."""
    pass_through: OrOff[PassThrough] = None
    """Audio, images, files, vector stores and batches: none unless listed."""


class SourceSpec(Section):
    kind: Keyword[Literal["folder", "http", "vector_store"]] = "folder"
    path: LocalPath | None = None
    """A folder's place, relative to this file."""
    embeddings: Name | None = None
    """A listed model. With it, a folder is searched by meaning as well as by words."""
    backend: Name | None = None
    """The backend that holds a vector store."""
    id: Name | None = None
    """A vector store's id."""
    url: Url | None = None
    """Where an `http` source takes searches."""
    headers: Headers = Field(default_factory=dict)
    """Headers added to every search."""


class RuleSpec(Levers):
    name: Name | None = None
    """Shown in `x-gateway-rule` and in reports."""
    extends: Name | None = None
    """A rule below this one. It takes the place of `defaults`, and its `match` must hold too."""
    match: Match = Match()
    """The requests that the rule is for. Left out, it is for all."""


def _describe_policy(schema: dict[str, Any], section: type[Section]) -> None:
    describe_keys(schema, section)
    schema["patternProperties"] = {"^(x-|_|\\.)": {}}


class PolicySpec(Section):
    """A Latency Gateway policy."""

    model_config = ConfigDict(title="Latency Gateway policy", json_schema_extra=_describe_policy)

    version: Version
    """The version of the policy's format, which is 1."""
    backends: Named[BackendSpec]
    """The servers that answer, by name."""
    models: Named[ModelSpec] = Field(default_factory=dict)
    """The names that clients ask for. A glob, such as `claude-*`, stands for many."""
    default_backend: OrOff[Name] = None
    """Serves names that are not listed. Implied with one backend; `false` refuses them."""
    teams: Named[TeamSpec] = Field(default_factory=dict)
    """Who may call. With no teams, everyone is team `default`."""
    admin_keys: Keys = ()
    """Keys that read every team's reports."""
    sources: Named[SourceSpec] = Field(default_factory=dict)
    """Where retrieval searches."""
    defaults: Levers = Levers()
    """Levers for every request. A rule overrides them key by key."""
    rules: Listed[RuleSpec] = ()
    """The first rule that matches applies."""

    @model_validator(mode="before")
    @classmethod
    def _skip_anchor_sections(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in data.items() if not key.startswith(_ANCHOR_SECTIONS)}
