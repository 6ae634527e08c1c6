"""Reading a LiteLLM proxy's config as a policy. What is not carried over is listed by its line.

A guard that cannot be carried over is an error, or the policy would allow what was forbidden.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from gateway.policy.addresses import Address, parse_address
from gateway.policy.document import VARIABLE, Document, read_document
from gateway.policy.file import PolicyDraft, variable
from gateway.policy.litellm_config import (
    PROVIDERS,
    REFERENCE,
    Endpoints,
    Fields,
    ModelEndpoint,
    is_openai,
    variable_name,
)
from gateway.policy.loader import read_policy_file
from gateway.policy.problems import Location, PolicyError, Problem, shown
from gateway.settings import Settings

_BARE_NAMES = {"openai": r"gpt-|o\d|chatgpt-|text-embedding-|omni-mod", "anthropic": "claude-"}
_NO_KEY = ("", "none", "empty", "dummy", "not-needed")
_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}
_PERIODS = {"24h": "day", "1d": "day", "7d": "week", "1w": "week", "30d": "month", "1mo": "month"}
_PERIODS |= {"daily": "day", "weekly": "week", "monthly": "month"}
_GUARD = re.compile(
    r"budget|guardrail|(^|_)(allowed|blocked|banned|enforced)_|^enforce_|custom_auth|^enable_jwt_auth$"
    r"|^team_id$|^default_team_settings$|^upperbound_key|_(rpm|tpm)_limit$"
)
_GUARDING_CALLBACK = re.compile(
    r"presidio|moderation|guard|lakera|injection|hide_secrets|banned|blocked"
)
_LIMITS = {"rpm": "requests_per_minute", "tpm": "tokens_per_minute"}


def draft_from_litellm(path: Path, settings: Settings) -> PolicyDraft:
    content = read_policy_file(path, settings.max_policy_size)
    as_written = {
        found[2]: f"${{{found[2]}}}" for found in VARIABLE.finditer(content.decode("latin-1"))
    }
    shape = "a LiteLLM config has a 'model_list:' section"
    document = read_document(str(path), content, as_written, settings.max_policy_nodes, shape)
    return _Importer(document).read()


class _Deployment(NamedTuple):
    name: str  # at the backend
    server: dict[str, Any]  # a backend, without its address
    url: str
    backend_name: str  # unless it is taken
    slots: float | None
    price: dict[str, float]
    limits: dict[str, float | None]
    timeouts: dict[str, str]
    order: float  # the lowest takes the traffic
    facts: dict[str, str]  # more keys of its model
    access_groups: list[str]


class _Importer:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._root = Fields(document, (), document.data)
        self._settings = self._root.section("litellm_settings")
        self._router = self._root.section("router_settings")
        self._endpoints = Endpoints(self._root, self._settings, self._router)
        self._backends: dict[str, dict[str, Any]] = {}
        self._models: dict[str, dict[str, Any]] = {}
        self._levers: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # by model
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        self._notes: list[Problem] = []
        self._secrets: dict[str, str] = {}  # the variable for each
        self._draft = PolicyDraft({"backends": self._backends, "models": self._models})

    def read(self) -> PolicyDraft:
        groups: defaultdict[str, list[_Deployment]] = defaultdict(list)
        for entry in self._root.sections("model_list"):
            if not (name := entry.take("model_name")):
                raise entry.error("model_name", "is missing")
            if deployment := self._deployment(entry):
                groups[name].append(deployment)
        if not groups:
            raise PolicyError(
                [
                    *self._notes,
                    *self._root.error("model_list", "has no model that can be served").problems,
                ]
            )
        self._draft.sections["default_backend"] = False
        # Of two globs the first wins here, and in LiteLLM the more specific.
        by_reach = sorted(
            groups.items(), key=lambda group: 1 / len(group[0]) if "*" in group[0] else 0
        )
        for name, deployments in by_reach:
            self._add_group(name, sorted(deployments, key=lambda deployment: deployment.order))
        self._add_budget()
        self._add_limits([deployment for group in groups.values() for deployment in group])
        defaults: dict[str, Any] = {}
        # The router's own settings come last, since they win in LiteLLM too.
        self._add_settings(self._settings, "request_timeout", defaults)
        self._add_settings(self._router, "timeout", defaults)
        self._root.section("general_settings")
        rules = [
            {"name": name, "match": {"model": [name, *self._aliases[name]]}} | own
            for name, own in self._levers.items()
            if own
        ]
        self._draft.sections |= {"defaults": defaults, "rules": rules}
        self._refuse_lost_guards()
        for at in self._root.left_over():
            self._add_note(at, "was not carried over")
        self._draft.notes = list(map(str, sorted(self._notes, key=lambda note: note.line or 0)))
        return self._draft

    def _add_budget(self) -> None:
        amount, duration = (
            self._settings.number("max_budget"),
            self._settings.take("budget_duration"),
        )
        if not amount:  # to LiteLLM, 0 is no budget
            return
        if not (per := _PERIODS.get((duration or "").strip().lower())):
            said = "needs a budget_duration of 1d, 7d or 30d, since a limit is for such a period"
            raise self._settings.error("max_budget", said)
        self._draft.shared_spend = {"amount": amount, "per": per}
        said = f"was for the whole proxy, so the teams get equal parts of it for each {per}"
        self._add_note((*self._settings.at, "max_budget"), said)

    def _refuse_lost_guards(self) -> None:
        lost = [at for at in self._root.left_over() if _GUARD.search(str(at[-1]))]
        if _GUARDING_CALLBACK.search(str(self._settings.peek("callbacks"))):
            lost.append((*self._settings.at, "callbacks"))
        said = (
            "is a guard that cannot be carried over; remove it from a copy of the config, and put"
            " its like in the policy if you still need it"
        )
        if lost:
            raise PolicyError(self._document.problem(at, said) for at in lost)

    def _deployment(self, entry: Fields) -> _Deployment | None:
        given, info = entry.section("litellm_params"), entry.section("model_info")
        if not (model := given.take("model")):
            raise given.error("model", "is missing")
        seller, name = _split(model, given.take("custom_llm_provider"))
        if self._endpoints.is_proxied(given):
            seller, name = "litellm_proxy", model.removeprefix("litellm_proxy/")
        if not (provider := PROVIDERS.get(seller)) or REFERENCE.search(name):
            why = (
                "is named by a variable"
                if provider
                else "is of no provider with an API that is served"
            )
            self._add_note((*given.at, "model"), f"{why}, so this model was not carried over")
            entry.discard()
            return None
        endpoint, facts = self._endpoints.of(given, provider, name), {}
        if name.startswith("responses/"):  # LiteLLM then calls that API for every client
            name, facts["apis"] = name.removeprefix("responses/"), "responses"
        if base := info.take("base_model") or given.take("base_model"):
            facts["base_model"] = base.removeprefix(f"{seller}/")
        if endpoint.note:
            self._add_note((*given.at, "model"), endpoint.note)
        is_elsewhere = seller == "openai" and not is_openai(endpoint.url.text)
        # With no kind, the gateway tells it from the host, or asks the server.
        server: dict[str, Any] = (
            {} if is_elsewhere or provider.kind == "generic" else {"kind": provider.kind}
        )
        if (key := endpoint.key) and key.text.lower() not in _NO_KEY:
            server["api_key"] = self._secret(key.text, key.at, f"{seller}_API_KEY")
        headers = given.section("extra_headers")
        for header in headers.names():
            value = self._secret(headers.take(header) or "", (*headers.at, header), shown(header))
            server.setdefault("headers", {})[header] = value
        if seller == "azure" and given.take("api_version"):
            self._add_note(
                (*given.at, "api_version"), "is not needed: Azure's /openai/v1 has no versions"
            )
        costs = {
            ours: [part.number(key) for part in (given, info)] for ours, key in _PRICES.items()
        }
        known = {
            ours: [cost for cost in found if cost is not None] for ours, found in costs.items()
        }
        timeouts = {
            "timeout": given.number("timeout"),
            "first_token_timeout": given.number("stream_timeout"),
        }
        return _Deployment(
            name,
            server,
            self._url(endpoint, seller),
            server.get("kind", seller if endpoint.usual_url else "server"),
            given.number("max_parallel_requests"),
            {ours: round(found[0] * 1e6, 6) for ours, found in known.items() if found},
            {ours: given.number(key) or entry.number(key) for key, ours in _LIMITS.items()},
            {key: f"{seconds:g}s" for key, seconds in timeouts.items() if seconds},
            math.inf if (order := given.number("order")) is None else order,
            facts,
            [str(group) for group in info.take("access_groups", list) or ()],
        )

    def _url(self, endpoint: ModelEndpoint, seller: str) -> str:
        text, at = endpoint.url
        if reference := REFERENCE.fullmatch(text):
            if endpoint.usual_url:
                return variable(reference[1], endpoint.usual_url)
        else:
            try:
                address = parse_address(text)
            except ValueError as error:
                raise PolicyError([self._document.problem(at, str(error))]) from None
            if not (address.basic_auth or address.query):
                return _azure_base(address) if seller == "azure" else text
        return self._secret(text, at, f"{seller}_API_BASE", "http://host")

    def _secret(self, text: str, at: Location, stem: str, example: str = "value") -> str:
        """A reference to a variable. A value that stood in the file is never copied."""
        if reference := REFERENCE.fullmatch(text.strip()):
            name = reference[1] or reference[2]
        elif text.lower().startswith("os.environ"):
            raise PolicyError([self._document.problem(at, "should be written os.environ/NAME")])
        elif not (name := self._secrets.get(text, "")):
            name = self._secrets[text] = _unused(variable_name(stem), self._secrets.values(), "_")
            self._add_note(at, f"may be a secret, so it was not copied; put its value in {name}")
        self._draft.variables[name] = example
        return variable(name)

    def _add_group(self, name: str, deployments: list[_Deployment]) -> None:
        """Deployments that differ only in their address are replicas, and others are fallbacks."""
        alike: defaultdict[str, list[_Deployment]] = defaultdict(list)
        for deployment in deployments:
            alike[repr((deployment.name, deployment.server, deployment.order))].append(deployment)
        for group in {group for deployment in deployments for group in deployment.access_groups}:
            self._draft.team_models.setdefault(group, []).append(name)
        if name == "*" or "*" in deployments[0].name:
            self._add_wildcard(name, next(iter(alike.values())))
            return
        names: list[str] = []
        for replicas in alike.values():
            first = replicas[0]
            names.append(own := _unused(name.replace("*", "any") if names else name, self._models))
            self._models[own] = {"backend": self._backend(replicas)} | first.facts
            for models in self._draft.team_models.values():  # so that its teams can fall back
                models += [own] * (own != name and name in models)
            self._models[own] |= {"name": first.name} if first.name != own else {}
            self._models[own] |= {"price": first.price} if "input" in first.price else {}
        self._levers[name] |= deployments[0].timeouts
        if names[1:]:
            self._levers[name]["fallback"] = names[1:]
            said = "differ in name, key or order, so those after the first are its fallbacks"
            self._add_note(("model_list",), f"the deployments of '{shown(name)}' {said}")

    def _add_wildcard(self, name: str, replicas: list[_Deployment]) -> None:
        backend, first = self._backend(replicas), replicas[0]
        if name != "*" and name == first.name:  # each name goes on as the client wrote it
            self._models[name] = {"backend": backend} | first.facts
            return
        if name == "*" and "*" not in first.name:
            self._models[name] = {"backend": backend, "name": first.name} | first.facts
            return
        if name != "*" and first.name == "*" and "/" not in name:
            self._models[name] = {"backend": backend} | first.facts
            return
        if self._draft.sections["default_backend"] is False:
            self._draft.sections["default_backend"] = backend
            said = "became default_backend, which gets every unlisted name as the client wrote it"
        else:
            said = "was not carried over; list the models of its backend by name"
        self._add_note(("model_list",), f"the wildcard for backend '{backend}' {said}")

    def _backend(self, replicas: list[_Deployment]) -> str:
        urls = list(dict.fromkeys(replica.url for replica in replicas))
        backend = replicas[0].server | {"url": urls if urls[1:] else urls[0]}
        if all(replica.slots for replica in replicas):
            backend["concurrency"] = int(sum(replica.slots or 0 for replica in replicas))
        elif any(replica.slots for replica in replicas):
            self._add_note(
                ("model_list",), "max_parallel_requests on only some replicas was not carried over"
            )
        # A limit on one deployment must not come to hold for another.
        same = (
            n
            for n, known in self._backends.items()
            if known == backend and "concurrency" not in known
        )
        name = next(same, None) or _unused(replicas[0].backend_name, self._backends)
        self._backends[name] = backend
        return name

    def _add_limits(self, deployments: list[_Deployment]) -> None:
        """Sum LiteLLM's limits, which are for each deployment, into limits for each team."""
        for theirs, ours in _LIMITS.items():
            limits = [deployment.limits[ours] for deployment in deployments]
            if all(limits):
                self._draft.team_limits[ours] = int(sum(filter(None, limits)))
                self._add_note(
                    ("model_list",), f"the sum of all {theirs} became each team's {ours}"
                )
            elif any(limits):
                said = f"was not carried over, as only some models have it; set a team's {ours}"
                self._add_note(("model_list",), f"{theirs} {said}")

    def _add_settings(self, given: Fields, timeout: str, defaults: dict[str, Any]) -> None:
        aliases = given.section("model_group_alias")
        for alias in aliases.names():
            target = aliases.take(alias, object)
            target = target.get("model") if isinstance(target, dict) else target
            for model in self._known([target], (*aliases.at, alias)):
                self._models.setdefault(alias, {"name": model} | self._models[model])
                self._aliases[model].append(alias)
        if seconds := given.number(timeout):
            defaults["timeout"] = f"{seconds:g}s"
        everyone = self._known(
            given.take("default_fallbacks", list), (*given.at, "default_fallbacks")
        )
        for entry in given.sections("fallbacks"):
            for name in entry.names():
                others = self._known(entry.take(name, list), (*entry.at, name))
                if name == "*":
                    everyone = others
                elif others and self._known([name], (*entry.at, name)):
                    earlier = self._levers[name].get("fallback", [])
                    self._levers[name]["fallback"] = list(dict.fromkeys([*earlier, *others]))
        defaults |= {"fallback": everyone} if everyone else {}

    def _known(self, names: list[Any] | None, at: Location) -> list[str]:
        known = [name for name in names or () if isinstance(name, str) and name in self._models]
        if len(known) < len(names or ()):
            self._add_note(at, "names a model that is not in the policy, which was left out")
        return known

    def _add_note(self, at: Location, message: str) -> None:
        self._notes.append(self._document.problem(at, message, "note"))


def _split(model: str, given_provider: str | None) -> tuple[str, str]:
    seller, slash, name = model.strip().partition("/")
    if given_provider and seller != given_provider:
        return given_provider, model
    if slash:
        return seller, name
    return next((s for s, bare in _BARE_NAMES.items() if re.match(bare, seller)), ""), seller


def _azure_base(address: Address) -> str:
    """Without the path of a deployment, but with that of a proxy in front of Azure."""
    prefix = re.split("/openai(?:/|$)", address.path)[0].rstrip("/")
    return f"{address.origin}{prefix}/openai/v1" if prefix else address.origin


def _unused(name: str, taken: Collection[str], joint: str = "-") -> str:
    names = (name, *(f"{name}{joint}{n}" for n in range(2, len(taken) + 3)))
    return next(candidate for candidate in names if candidate not in taken)
