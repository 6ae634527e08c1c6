"""A policy ready for the request path: immutable, with every look-up a dictionary access."""

import hashlib
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

from gateway.errors import GatewayError
from gateway.policy.addresses import Address
from gateway.policy.guards import control_of, sets_cap, with_stricter_caps, with_stricter_guards
from gateway.policy.headers import HeaderFilter
from gateway.policy.levers import Levers
from gateway.policy.match import (
    Condition,
    Facts,
    Header,
    Match,
    canonical_name,
    either,
    is_glob,
    matches_any,
    names_model,
)
from gateway.policy.prices import listed_prices
from gateway.policy.problems import Problem, closest
from gateway.policy.profiles import Api, Profile, built_in_profile, known_kinds
from gateway.policy.schema import BackendSpec, ModelSpec, PassThrough, SourceSpec, TeamSpec
from gateway.runtime.lru import LRU

DEFAULT_TEAM = "default"

_RETURNED_BY_ALL = (
    "retry-after*",
    "x-should-retry*",
    "x-request-id*",
    "request-id*",
    "x-ratelimit-*",
    "anthropic-ratelimit-*",
    "openai-processing-ms*",
)


def written_digest(text: str) -> bytes | None:
    """The hash, if a key is written as one."""
    hashed = re.fullmatch(r"(?i)sha256: *([0-9a-f]{64})", text)
    return bytes.fromhex(hashed[1]) if hashed else None


def fingerprint(digest: bytes) -> str:
    """What a key with no name is called."""
    return f"sha256:{digest.hex()[:8]}"


@dataclass(frozen=True, slots=True)
class Caller:
    team: str | None  # None for a key that is only an admin's
    is_admin: bool = False
    key: str | None = None  # its name


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    name: str
    kind: str
    replicas: tuple[Address, ...]
    spec: BackendSpec = field(repr=False)
    # neither the policy nor the host tells its kind, so the server is asked
    kind_is_open: bool = False
    lacked_apis: frozenset[Api] = frozenset()  # that its kind has, and that it was found not to


class Findings(NamedTuple):
    """What a server has shown of itself when it was asked."""

    kind: str | None = None
    lacked_apis: frozenset[Api] = frozenset()


@dataclass(frozen=True, eq=False)
class Model:
    name: str  # as clients know it
    backend_name: str  # as the backend knows it
    backend: Backend
    profile: Profile
    headers: Mapping[str, str] = field(repr=False)
    extra_body: Mapping[str, Any] = field(repr=False)
    spec: ModelSpec = field(repr=False)

    @cached_property
    def price(self) -> str | tuple[float, float, float, float] | None:
        """The price as a record holds it: the policy's figures, or a name in the price table."""
        if given := self.spec.price:
            cached, written = (
                given.input if p is None else p for p in (given.cached, given.cache_write)
            )
            return given.input, cached, written, given.output
        seller = known_kinds()[self.backend.kind].priced_as
        name = (self.spec.base_model or self.backend_name).removeprefix("models/")  # as at Google
        return f"{seller}/{name[:256]}" if seller else None

    @property
    def is_glob(self) -> bool:
        """Whether it stands for many names. A name such as `opus[1m]` stands only for itself."""
        return "*" in self.name or "?" in self.name

    @cached_property
    def is_priced(self) -> bool:
        if not isinstance(self.price, str):
            return self.price is not None
        listed = listed_prices(self.price, time.time())
        return listed is not None and listed[0] is not None

    @cached_property
    def is_free(self) -> bool:
        """Whether a call that no client asked for costs nobody any money."""
        return self.profile.self_hosted and self.price is None

    @cached_property
    def is_queued(self) -> bool:
        """Whether its calls go through a queue in the gateway."""
        spec = self.backend.spec
        return bool(spec.concurrency or spec.schedule or self.profile.prefill_blocks)

    @cached_property
    def passed_headers(self) -> HeaderFilter:
        built_in = known_kinds()[self.backend.kind].pass_headers
        return HeaderFilter(built_in + self.backend.spec.pass_headers + self.spec.pass_headers)

    @cached_property
    def operators_headers(self) -> HeaderFilter:
        """The headers that the policy itself passes on, whose effect on an answer is unknown."""
        return HeaderFilter(self.backend.spec.pass_headers + self.spec.pass_headers)

    @cached_property
    def returned_headers(self) -> HeaderFilter:
        built_in = _RETURNED_BY_ALL + known_kinds()[self.backend.kind].return_headers
        return HeaderFilter(built_in + self.backend.spec.return_headers + self.spec.return_headers)

    @classmethod
    def build(cls, name: str, backend: Backend, spec: ModelSpec) -> "Model":
        backend_name = spec.name or name
        profile = built_in_profile(backend.kind, spec.base_model or backend_name)
        if backend.lacked_apis:
            apis = tuple(api for api in profile.apis if api not in backend.lacked_apis)
            profile = profile.model_copy(update={"apis": apis})
        profile = profile.overridden_by(backend.spec).overridden_by(spec)
        headers = {}
        if backend.spec.api_key:
            scheme = "Bearer " if profile.auth_header == "authorization" else ""
            headers[profile.auth_header] = scheme + backend.spec.api_key.get_secret_value()
        for header, value in (backend.spec.headers | spec.headers).items():
            headers[header] = value.get_secret_value()
        extra_body = backend.spec.extra_body | spec.extra_body
        return cls(name, backend_name, backend, profile, headers, extra_body, spec)

    def url(self, replica: Address, path: str, query: str = "") -> str:
        """Where this replica serves a path of the API, such as `/messages`."""
        prefix = self.profile.messages_prefix
        if prefix and path.startswith("/messages"):
            root = replica.root().path.removesuffix(prefix)
            replica = replace(replica, path=f"{root}{prefix}/v1")
        elif path.startswith("/deployments/"):  # Azure's older API, which stands beside its /v1
            replica = replica.root()
        return replica.url(path, query)


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    place: int  # in `Policy.rules`
    match: Match
    levers: Levers  # those in force, with the defaults merged in
    own: Levers  # the keys that the rule itself sets
    written: Levers  # the same over the defaults, with nothing filled in
    fallback_caps: Levers  # the caps that hold while its own are switched off
    conditions: tuple[Condition, ...] = ()  # on the request itself

    @cached_property
    def control(self) -> Levers:
        """Its levers without those on trial."""
        return control_of(self.levers, self.fallback_caps) if self.levers.trial else self.levers

    @property
    def has_own_cap(self) -> bool:
        return sets_cap(self.own)

    @property
    def only_observes(self) -> bool:
        return self.levers.mode == "observe"

    def with_guards_of(self, other: "Rule") -> "Rule":
        levers = with_stricter_guards(self.levers, other.control)
        fallback_caps = with_stricter_caps(self.fallback_caps, other.control)
        return replace(self, levers=levers, fallback_caps=fallback_caps)

    def why_not(self, team: str, model: Model, facts: Facts) -> list[str]:
        """Every part of its `match` that a request fails."""
        reasons = []
        if not matches_any(team, self.match.team):
            reasons.append(f"it is for team {either(self.match.team)}, not '{team}'")
        if not self.is_for(model):
            reasons.append(f"it is for model {either(self.match.model)}, not '{model.name}'")
        return reasons + [c.why_not(facts) for c in self.conditions if not c.holds(facts)]

    def is_for(self, model: Model) -> bool:
        patterns = self.match.model
        return matches_any(model.name, patterns) or names_model(model.backend_name, patterns)


def first_that_holds(rules: tuple[Rule, ...], facts: Facts | None) -> Rule:
    """The first of `Policy.rules_for` whose conditions hold. With no facts, no condition does.

    A rule that only observes keeps the guards of the rule that would otherwise have matched.
    """
    observing = None
    for rule in rules:
        for condition in rule.conditions:
            if facts is None or not condition.holds(facts):
                break
        else:
            if not rule.only_observes or rule is rules[-1]:
                return observing.with_guards_of(rule) if observing else rule
            observing = observing or rule
    raise AssertionError("the last rule has no conditions")


def enforced_rules(rules: tuple[Rule, ...], team: str) -> Iterator[Rule]:
    """Every rule whose levers some request of this team can meet."""
    for rule in rules:
        if matches_any(team, rule.match.team):
            yield rule
            if "*" in rule.match.model and not (rule.conditions or rule.only_observes):
                return


def rule_against_batches(rules: tuple[Rule, ...], team: str) -> Rule | None:
    """A rule whose cap or moderation a batch of this team's would bypass, if there is one."""
    for rule in enforced_rules(rules, team):
        if rule.levers.max_tokens or rule.levers.max_structured_tokens or rule.levers.moderation:
            return rule
    return None


def key_digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so the look-up's timing says nothing about them."""
    return hashlib.sha256(key).digest()


@dataclass(frozen=True, eq=False)
class Policy:
    hash: str
    backends: Mapping[str, Backend]
    models: Mapping[str, Model]
    default_backend: Backend | None
    teams: tuple[str, ...]
    team_specs: Mapping[str, TeamSpec] = field(repr=False)
    sources: Mapping[str, SourceSpec] = field(repr=False)
    rules: tuple[Rule, ...]  # the last one matches everything and holds the defaults
    callers: Mapping[bytes, Caller] = field(repr=False)
    is_open: bool  # whether a caller without a known key is let in, as team `default`
    warnings: tuple[Problem, ...] = ()
    notes: tuple[Problem, ...] = ()

    # Saves hashing a key again. It holds only valid keys, so the policy bounds it. Timing leaks
    # nothing, since a dictionary compares two keys only if their hashes agree.
    _callers_by_key: dict[bytes, Caller] = field(default_factory=dict, repr=False)
    _unlisted: LRU[tuple[Backend | Model, str], Model] = field(default_factory=lambda: LRU(1024))

    @cached_property
    def _matched(self) -> LRU[tuple[str, str], tuple[Rule, ...]]:
        """The cache of `rules_for`. It is not a field, so a copy of the policy starts afresh."""
        return LRU(65536)

    @cached_property
    def _backends_by_patterns(self) -> dict[tuple[str, ...], set[str]]:
        """By a rule's `match.model`: the backends of the listed models that it matches."""
        return {}

    @cached_property
    def team_names(self) -> tuple[str, ...]:
        """The teams' names. With no teams, every caller belongs to the default one."""
        return self.teams or (DEFAULT_TEAM,)

    @cached_property
    def lacked_apis(self) -> frozenset[Api]:
        """The APIs that some model does not speak, so that a request may have to be translated."""
        models = (*self.models.values(), *map(self.unlisted_model, self.backends.values()))
        return frozenset(api for m in models for api in get_args(Api) if api not in m.profile.apis)

    @cached_property
    def _by_any_name(self) -> dict[str, Model]:
        first_listed_wins = reversed([m for m in self.models.values() if m not in self._globs])
        return {model.backend_name: model for model in first_listed_wins} | dict(self.models)

    @cached_property
    def _globs(self) -> list[Model]:
        return [model for model in self.models.values() if model.is_glob]

    @cached_property
    def _places_by_team(self) -> dict[str | None, list[int]]:
        """The rules that name each team, and under None those that may match any."""
        places: dict[str | None, list[int]] = {}
        for place, rule in enumerate(self.rules):
            for pattern in rule.match.team:
                places.setdefault(None if is_glob(pattern) else pattern, []).append(place)
        return places

    @cached_property
    def has_conditions(self) -> bool:
        """Whether any rule looks at more of a request than its team and model."""
        return any(rule.conditions for rule in self.rules)

    @cached_property
    def matched_headers(self) -> frozenset[bytes]:
        conditions = (condition for rule in self.rules for condition in rule.conditions)
        return frozenset(c.name for c in conditions if isinstance(c, Header))

    @cached_property
    def pass_through(self) -> dict[str, PassThrough]:
        """The `pass_through` section of each team that has one."""
        return {name: t.pass_through for name, t in self.team_specs.items() if t.pass_through}

    def ttft_budget_s(self, team: str) -> float | None:
        """The team's own target, or else the loosest among the budgets of its rules."""
        spec = self.team_specs.get(team)
        if spec and spec.alerts and spec.alerts.ttft:
            return spec.alerts.ttft
        places = sorted({*self._places_by_team.get(team, ()), *self._places_by_team[None]})
        rules = enforced_rules(tuple(self.rules[place] for place in places), team)
        budgets = (rule.levers.budget for rule in rules)
        return max((budget.ttft for budget in budgets if budget and budget.ttft), default=None)

    @cached_property
    def key_names(self) -> frozenset[tuple[str | None, str | None]]:
        """Each key's team and name."""
        return frozenset((caller.team, caller.key) for caller in self.callers.values())

    @cached_property
    def limits_spend(self) -> frozenset[str]:
        """The teams that have a limit on spending."""
        return frozenset(n for n, t in self.team_specs.items() if t.limits and t.limits.spend)

    @cached_property
    def restricted(self) -> frozenset[str]:
        """The teams that may not use every model."""
        listing = (name for name, team in self.team_specs.items() if "*" not in team.models)
        return self.limits_spend.union(listing)

    def allows(self, team: str | None, name: str) -> bool:
        spec = self.team_specs.get(team or "")
        models = spec.models if spec else ("*",)
        return "*" in models or name in models or matches_any(name, models)

    def refusal_of(self, team: str, model: Model) -> GatewayError | None:
        """Why the team may not use this model, if it may not."""
        if team not in self.restricted:
            return None
        is_allowed = self.allows(team, model.name)
        if is_allowed and (team not in self.limits_spend or model.is_priced):
            return None
        which = f"the model {model.name[:256]!r}" if model.name else "a model that is not named"
        if is_allowed:
            message = f"Your team has a limit on spending, and the policy has no price for {which}."
        else:
            message = f"Your team may not use {which}. GET /v1/models lists those that it may."
        return GatewayError(403, "model_not_allowed", message, param="model")

    def passes(self, team: str, api: str | None) -> bool:
        return team in self.pass_through and api in self.pass_through[team].apis

    def with_findings(self, found: Mapping[tuple[Address, ...], Findings]) -> "Policy":
        """The same policy, hash and all, given what was found of the servers at these addresses."""
        backends = dict(self.backends)
        for name, backend in backends.items():
            kind, lacked = found.get(backend.replicas, Findings(None, backend.lacked_apis))
            kind = kind if kind and backend.kind_is_open else backend.kind
            if (kind, lacked) != (backend.kind, backend.lacked_apis):
                backends[name] = replace(backend, kind=kind, lacked_apis=lacked)
        if backends == self.backends:
            return self
        models = dict(self.models)
        for name, model in models.items():
            if (backend := backends[model.backend.name]) is not model.backend:
                models[name] = Model.build(name, backend, model.spec)
        default = self.default_backend and backends[self.default_backend.name]
        return replace(self, backends=backends, models=models, default_backend=default)

    def identify(self, key: bytes | None) -> Caller:
        if key and (caller := self._callers_by_key.get(key) or self.callers.get(key_digest(key))):
            self._callers_by_key[key] = caller
            return caller
        if self.is_open:
            return Caller(DEFAULT_TEAM, is_admin=True)
        if key:
            raise GatewayError(401, "invalid_api_key", "The gateway does not know this API key.")
        message = "No API key was sent. Send your team's key as 'Authorization: Bearer KEY'."
        raise GatewayError(401, "missing_api_key", message)

    def model(self, name: str) -> Model:
        """The model that a client means: listed, by its backend's name, by a glob, or unlisted."""
        if model := self._by_any_name.get(name) or self._by_glob(name):
            return model
        if self.default_backend:
            return self.unlisted_model(self.default_backend, name)
        likely = closest(name, self.models)
        hint = f"Did you mean '{likely}'?" if likely else "GET /v1/models lists those that do."
        message = f"The model '{name}' does not exist on this gateway. {hint}"
        raise GatewayError(404, "model_not_found", message, param="model")

    def lists(self, name: str) -> bool:
        return name in self._by_any_name or self._by_glob(name) is not None

    def served_by(self, backend: Backend, name: str) -> Model:
        """The model that this name means on one backend, whatever it would on another."""
        model = self.models.get(name) or self._by_glob(name)
        return model if model and model.backend is backend else self.unlisted_model(backend, name)

    def _by_glob(self, name: str) -> Model | None:
        """The first glob that matches gives its settings to a model of the name that was asked."""
        for listed in self._globs:
            if matches_any(name, (listed.name,)):
                model = self._unlisted.get((listed, name))
                if model is None:
                    model = Model.build(name, listed.backend, listed.spec)
                    self._unlisted.put((listed, name), model)
                return model
        return None

    def unlisted_model(self, backend: Backend, name: str = "") -> Model:
        """A model that the policy does not list. With no name, it stands for the backend itself."""
        model = self._unlisted.get((backend, name))
        if model is None:
            model = Model.build(name, backend, ModelSpec())
            self._unlisted.put((backend, name), model)
        return model

    def rules_for(self, team: str, model: Model) -> tuple[Rule, ...]:
        """The rules that such a request can meet, in order. The last has no conditions."""
        rules = self._matched.get((team, model.name))
        if rules is None:
            self._matched.put((team, model.name), rules := self._find_rules(team, model))
        return rules

    def rule_for(self, team: str, model: Model, facts: Facts | None = None) -> Rule:
        """With no facts, the rule for a request that meets no rule's conditions."""
        return first_that_holds(self.rules_for(team, model), facts)

    def _find_rules(self, team: str, model: Model) -> tuple[Rule, ...]:
        """The rules for a team and model, up to the first that is sure to match.

        A name that may reach any of a backend's models also gets the guards of those models' rules.
        """
        by_team, spellings = self._places_by_team, [model, *self._listed_as(model)]
        places = sorted({*by_team.get(team, ()), *by_team[None]})
        ours = [r for r in map(self.rules.__getitem__, places) if matches_any(team, r.match.team)]
        rules: list[Rule] = []
        for rule in ours:
            if any(map(rule.is_for, spellings)):
                rules.append(rule)
                if not (rule.conditions or rule.only_observes):
                    break
        if not self._may_be_any_model(model):
            return tuple(rules)
        is_named = len(spellings) > 1 or any(
            not any(map(is_glob, rule.match.model)) and self._may_be_served_by(rule, model.backend)
            for rule in rules
        )
        if not is_named:
            for other in enforced_rules(tuple(ours), team):
                is_for_some = not (other.conditions or "*" in other.match.model)
                if is_for_some and self._may_be_served_by(other, model.backend):
                    rules = [rule.with_guards_of(other) for rule in rules]
        return tuple(rules)

    def _listed_as(self, model: Model) -> list[Model]:
        """The listed models that an unlisted name is another spelling of."""
        if model.name in self.models:
            return []
        name = canonical_name(model.name)
        return [
            listed
            for listed in self.models.values()
            if listed.backend is model.backend
            and name in (canonical_name(listed.name), canonical_name(listed.backend_name))
        ]

    def _may_be_any_model(self, model: Model) -> bool:
        """A stored prompt names its own model, and some servers answer to any name."""
        return model.name not in self.models and (not model.name or model.profile.serves_any_name)

    def _may_be_served_by(self, rule: Rule, backend: Backend) -> bool:
        known, patterns = self._backends_by_patterns, rule.match.model
        if patterns not in known:
            known[patterns] = {m.backend.name for m in self.models.values() if rule.is_for(m)}
        return not known[patterns] or backend.name in known[patterns]
