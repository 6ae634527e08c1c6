"""From a validated file to a compiled policy, checking every reference on the way."""

import hashlib
import importlib.util
import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pydantic import SecretStr

from gateway.policy.catalog import with_key
from gateway.policy.checks import (
    escapes_in,
    find_backend_warnings,
    find_notes,
    find_warnings,
    team_warnings,
    unpriced_in,
)
from gateway.policy.compiled import (
    Backend,
    Caller,
    Model,
    Policy,
    Rule,
    fingerprint,
    key_digest,
    written_digest,
)
from gateway.policy.document import Document
from gateway.policy.guards import control_of, faults_of_trial, sets_cap, with_trial_levers_named
from gateway.policy.levers import Levers, ObservingLevers
from gateway.policy.match import Match, covers
from gateway.policy.problems import Location, PolicyError, Problem, suggestion
from gateway.policy.profiles import GENERIC, kind_of_host, known_kinds
from gateway.policy.schema import BackendSpec, PolicySpec, RuleSpec, SourceSpec

DEFAULT_RULE = "default"
_SOURCE_KEYS = {"folder": ["path"], "http": ["url"], "vector_store": ["backend", "id"]}


def compile_policy(spec: PolicySpec, document: Document) -> Policy:
    return _Compiler(spec, document).compile()


class _Compiler:
    """Collects every problem that it finds, so that one run reports them all."""

    def __init__(self, spec: PolicySpec, document: Document) -> None:
        self._spec = spec
        self._document = document
        self._problems: list[Problem] = []

    def compile(self) -> Policy:
        spec = self._spec
        if not spec.backends:
            self._error(("backends",), "needs at least one backend")
        backends = {name: self._backend(name, backend) for name, backend in spec.backends.items()}
        default_backend = self._default_backend(backends)
        models = self._models(backends, default_backend)
        for name, source in spec.sources.items():
            self._check_source(("sources", name), source)
        self._check_pass_through(default_backend)
        rules, callers = self._rules(models), self._callers()
        if self._problems:
            raise PolicyError(self._problems)
        warnings = [
            *find_backend_warnings(backends, models),
            *find_warnings(rules, spec, models, serves_unlisted=default_backend is not None),
        ]
        policy = Policy(
            hash=_hash_of(spec, backends, rules),
            backends=backends,
            models=models,
            default_backend=default_backend,
            teams=tuple(spec.teams),
            team_specs=spec.teams,
            sources=spec.sources,
            rules=rules,
            callers=callers,
            is_open=not spec.teams,
            warnings=tuple(self._document.problem(at, text, "warning") for at, text in warnings),
        )
        if unpriced := [self._document.problem(at, text) for at, text in unpriced_in(policy)]:
            raise PolicyError(unpriced)
        about_teams = (self._document.problem(*found, "warning") for found in team_warnings(policy))
        policy = replace(policy, warnings=(*policy.warnings, *about_teams))
        escapes = list(escapes_in(policy))
        if refused := [self._document.problem(e.at, e.text) for e in escapes if e.is_refused]:
            raise PolicyError(refused)
        found = (*find_notes(rules, spec), *((escape.at, escape.text) for escape in escapes))
        notes = tuple(self._document.problem(at, text, "note") for at, text in found)
        return replace(policy, notes=notes)

    def _backend(self, name: str, spec: BackendSpec) -> Backend:
        if not spec.url:
            self._error(("backends", name, "url"), "has no value")
        if spec.api_key and any(address.basic_auth for address in spec.url):
            self._error(("backends", name, "url"), "holds a password, so api_key cannot be set too")
        kind = spec.kind or kind_of_host(spec.url[0].host if spec.url else "")
        facts = known_kinds()[kind]
        bases = (
            address.as_api_base(facts.base_path, always_versioned=facts.always_versioned)
            for address in spec.url
        )
        is_open = kind == GENERIC and spec.kind is None
        return Backend(name, kind, tuple(dict.fromkeys(bases)), spec, kind_is_open=is_open)

    def _default_backend(self, backends: dict[str, Backend]) -> Backend | None:
        if "default_backend" not in self._spec.model_fields_set and len(backends) == 1:
            return next(iter(backends.values()))
        name = self._spec.default_backend
        self._check_name(("default_backend",), "backend", name, backends)
        return backends.get(name or "")

    def _models(self, backends: dict[str, Backend], default: Backend | None) -> dict[str, Model]:
        if len(backends) == 1:
            default = next(iter(backends.values()))
        models = {}
        for name, spec in self._spec.models.items():
            self._check_name(("models", name, "backend"), "backend", spec.backend, backends)
            if backend := backends.get(spec.backend) if spec.backend else default:
                models[name] = Model.build(name, backend, spec)
                if not models[name].profile.limit_fields:
                    self._error(("models", name), "limit_fields needs at least one field")
            elif not spec.backend:
                self._error(("models", name), "needs a backend, as there is no default_backend")
        return models

    def _check_source(self, at: Location, source: SourceSpec) -> None:
        for needed in _SOURCE_KEYS[source.kind]:
            if getattr(source, needed) is None:
                self._error(at, f"a source of kind {source.kind} needs '{needed}'")
        self._check_name((*at, "backend"), "backend", source.backend, self._spec.backends)
        self._check_name((*at, "embeddings"), "model", source.embeddings, self._spec.models)
        if source.embeddings and importlib.util.find_spec("numpy") is None:
            self._error((*at, "embeddings"), "needs NumPy; install the `hybrid` extra")

    def _check_pass_through(self, default: Backend | None) -> None:
        for name, team in self._spec.teams.items():
            if passed := team.pass_through:
                at = ("teams", name, "pass_through")
                self._check_name((*at, "backend"), "backend", passed.backend, self._spec.backends)
                if not (passed.backend or default):
                    self._error(at, "needs a backend, as there is no default_backend")
                if "batches" in passed.apis and "files" not in passed.apis:
                    self._error((*at, "apis"), "batches needs files, which hold a batch's lines")

    def _rules(self, models: dict[str, Model]) -> tuple[Rule, ...]:
        defaults = self._spec.defaults
        default = self._rule(("defaults",), DEFAULT_RULE, Match(), defaults, None)
        rules: dict[str, Rule] = {}
        for index, spec in reversed(list(enumerate(self._spec.rules))):  # sources come first
            at, name = ("rules", index), spec.name or f"rule-{index + 1}"
            if later := rules.get(name):
                self._error(
                    ("rules", later.place, "name"), f"another rule is already called '{name}'"
                )
            if source := rules.get(spec.extends or ""):
                rules[name] = self._extension(at, name, spec, source, models)
                continue
            rules[name] = self._rule(at, name, spec.match, spec, default)
            if spec.extends:
                said = f"no rule below this one is called '{spec.extends}'"
                hint = suggestion(spec.extends, rules.keys() - {name})
                self._error(
                    (*at, "extends"), said + (hint or "; remove this rule, or name another")
                )
        return (*reversed(rules.values()), default)

    def _extension(
        self, at: Location, name: str, spec: RuleSpec, source: Rule, models: dict[str, Model]
    ) -> Rule:
        """It inherits no trial, nor the levers on trial, so that those reach nobody unproved."""
        kept = {key: value for key, value in source.control if key in Levers.model_fields}
        if not kept["max_structured_tokens"]:  # if it were written, it would mean `false`
            del kept["max_structured_tokens"]
        kept |= {"trial": None, "mode": "enforce"}
        base = Levers.model_construct(**kept)
        given = {key: getattr(spec.match, key) for key in spec.match.model_fields_set}
        if "team" in given:
            given["team"] = tuple(t for t in given["team"] if covers(source.match.team, t))
        if "model" in given:
            given["model"] = tuple(
                each
                for each in given["model"]
                if covers(source.match.model, each)
                or (each in models and source.is_for(models[each]))
            )
        match = source.match.model_copy(update=given)
        rule = self._rule(at, name, match, spec, replace(source, levers=base, written=base))
        own = rule.own
        if "moderation" in source.own.model_fields_set - own.model_fields_set:
            own = with_key(own, "moderation", source.own.moderation)  # an exemption is handed on
        conditions = tuple(dict.fromkeys((*source.conditions, *rule.conditions)))
        return replace(rule, own=own, conditions=conditions)

    def _rule(
        self, at: Location, name: str, match: Match, own: Levers, default: Rule | None
    ) -> Rule:
        """`default` is None for the rule that holds the defaults themselves."""
        written = default.written.overridden_by(own) if default else own
        defaults = default.levers.if_enforced if default else None
        levers = with_trial_levers_named(written, own, defaults)
        is_stated = "max_structured_tokens" in written.model_fields_set
        # `false` puts structured answers under the plain cap
        if is_stated and not written.max_structured_tokens:
            levers = with_key(levers, "max_structured_tokens", written.max_tokens)
        # What holds without this rule. A lever that `defaults` has on trial is not part of it.
        inherited = default.control if default else Levers()
        fallback_caps = inherited if sets_cap(own) else Levers()
        self._check_references(at, own)
        self._check_complete(at, levers)
        for fault in faults_of_trial(own, levers, is_rule=default is not None):
            self._error((*at, "trial", "levers"), fault)
        if levers.trial and levers.trial.control.retrieval:
            control = Levers.model_construct(retrieval=control_of(levers, fallback_caps).retrieval)
            self._check_references((*at, "trial", "control"), control)
            self._check_complete((*at, "trial", "control"), control)
        if levers.mode == "observe":
            in_force: dict[str, Any] = dict(inherited) | {"mode": "observe", "trial": None}
            in_force["observed"] = with_key(levers, "mode", "enforce")
            levers = ObservingLevers.model_construct(**in_force)
        place = int(at[1]) if default else len(self._spec.rules)
        return Rule(name, place, match, levers, own, written, fallback_caps, match.conditions())

    def _check_references(self, at: Location, levers: Levers) -> None:
        spec = self._spec
        for key, name in levers.route.named_models() if levers.route else ():
            self._check_name((*at, "route", key), "model", name, spec.models)
        if levers.moderation:
            backend = levers.moderation.backend
            self._check_name((*at, "moderation", "backend"), "backend", backend, spec.backends)
        for name in levers.retrieval.source if levers.retrieval else ():
            self._check_name((*at, "retrieval", "source"), "source", name, spec.sources)
        if levers.retrieval and (rerank := levers.retrieval.rerank):
            self._check_name(
                (*at, "retrieval", "rerank", "backend"), "backend", rerank.backend, spec.backends
            )
        if levers.budget:
            self._check_name((*at, "budget", "model"), "model", levers.budget.model, spec.models)
        for name in levers.fallback or ():
            self._check_name((*at, "fallback"), "model", name, spec.models)
        if levers.trial and (judge := levers.trial.compare.judge):
            self._check_name((*at, "trial", "compare", "judge"), "model", judge.model, spec.models)

    def _check_complete(self, at: Location, levers: Levers) -> None:
        if levers.route and (fault := levers.route.fault()):
            self._error((*at, "route"), fault)
        for lever, key in (("moderation", "backend"), ("retrieval", "source")):
            if (section := getattr(levers, lever)) and not getattr(section, key):
                self._error((*at, lever), f"needs '{key}'")

        if levers.retrieval and levers.retrieval.rerank and not levers.retrieval.rerank.backend:
            self._error((*at, "retrieval", "rerank"), "needs 'backend'")
        if levers.budget and "faster_model" in levers.budget.steps and not levers.faster_model:
            self._error((*at, "budget"), "the step faster_model needs 'model'")

    def _callers(self) -> dict[bytes, Caller]:
        callers: dict[bytes, Caller] = {}
        for team, spec in self._spec.teams.items():
            if spec.report and not spec.webhook:
                self._error(("teams", team, "report"), "needs a `webhook` to be sent to")
            names = [key.name for key in spec.keys]
            for index, key in enumerate(spec.keys):
                digest = self._digest(at := ("teams", team, "keys", index), key.key)
                caller = Caller(team, key=key.name or fingerprint(digest))
                if (holder := callers.setdefault(digest, caller).team) != team:
                    self._error(at, f"team '{holder}' has the same key; a key names one team")
                if key.name and key.name in names[:index]:
                    self._error((*at, "name"), "another of the team's keys has the same name")
        for index, key in enumerate(self._spec.admin_keys if self._spec.teams else ()):
            digest = self._digest(("admin_keys", index), key.key)
            callers[digest] = replace(callers.get(digest, Caller(None)), is_admin=True)
        return callers

    def _digest(self, at: Location, key: SecretStr) -> bytes:
        if digest := written_digest(text := key.get_secret_value()):
            return digest
        if text.lower().startswith("sha256:"):
            self._error(at, "sha256: must be followed by 64 hexadecimal digits")
        elif re.fullmatch(r"\$\{?[A-Z_][A-Z0-9_]*|\$\{.*\}|%[A-Z_][A-Z0-9_]*%", text):
            self._error(at, "looks like a variable, which is written ${NAME}")
        return key_digest(text.encode())

    def _check_name(
        self, at: Location, what: str, name: str | None, known: Collection[str]
    ) -> None:
        if what == "model" and name in known and "*" in (name or ""):
            if not self._spec.models[name or ""].name:
                self._error(at, f"'{name}' is a glob with no `name`, so it is no one model")
        elif name is not None and name not in known:
            self._error(at, f"there is no {what} called '{name}'{suggestion(name, known)}")

    def _error(self, at: Location, message: str) -> None:
        self._problems.append(self._document.problem(at, message))


def _hash_of(spec: PolicySpec, backends: dict[str, Backend], rules: tuple[Rule, ...]) -> str:
    """A hash of what the policy means, however it is spelt. Secrets are masked before hashing."""
    meaning = spec.model_dump(mode="json", exclude_unset=True, exclude={"rules", "defaults"})
    for name, backend in backends.items():
        meaning["backends"][name] |= {"kind": backend.kind, "url": list(map(str, backend.replicas))}
    meaning["rules"] = [
        (
            rule.name,
            rule.match.meaning(),
            rule.written.model_dump(mode="json", exclude_defaults=True),
        )
        for rule in rules
    ]
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:12]
