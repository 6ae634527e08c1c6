"""Checks of a policy that is well-formed: rules that let a client escape a guard, and warnings.

A warning is about what cannot be what the author meant. A note is about what may well be meant,
and has an effect that is easy to miss.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gateway.policy.compiled import (
    DEFAULT_TEAM,
    Backend,
    Model,
    Policy,
    Rule,
    first_that_holds,
    rule_against_batches,
)
from gateway.policy.guards import checks_less
from gateway.policy.levers import Levers
from gateway.policy.match import Match, covers, implies, is_glob, matches_any, names_model
from gateway.policy.problems import Location, closest, suggestion
from gateway.policy.profiles import EFFORTS
from gateway.policy.schema import PolicySpec

Finding = tuple[Location, str]

_CLAIMS = ("label", "headers")  # conditions that a client can meet without changing its request


def find_warnings(
    rules: tuple[Rule, ...], spec: PolicySpec, models: Mapping[str, Model], *, serves_unlisted: bool
) -> Iterator[Finding]:
    teams = dict.fromkeys(spec.teams or [DEFAULT_TEAM])
    names = {name: model for model in models.values() for name in (model.backend_name, model.name)}
    taken: dict[str, list[Rule]] = defaultdict(list)  # earlier rules, by team pattern
    for index, rule in enumerate(rules[:-1]):
        at = ("rules", index, "match")
        if not (rule.match.team and rule.match.model):
            yield at, f"rule '{rule.name}' can never match: a list is empty"
        for team in rule.match.team:
            if team not in teams and not any(matches_any(name, (team,)) for name in teams):
                cause = f"there is no team '{team}'{suggestion(team, teams)}"
                yield (*at, "team"), f"rule '{rule.name}' can never match on it: {cause}"
        for model in rule.match.model:
            unlisted = not any(names_model(name, (model,)) for name in names)
            if unlisted and not serves_unlisted:
                cause = f"there is no model '{model}'{suggestion(model, models)}"
                yield (*at, "model"), f"rule '{rule.name}' can never match on it: {cause}"
            elif unlisted and not is_glob(model) and (likely := closest(model, models)):
                yield (*at, "model"), f"'{model}' is not a listed model; did you mean '{likely}'?"
        earlier = _covering_rule(rule, teams, taken, names)
        if earlier and spec.rules[earlier.place].extends != rule.name:
            yield (
                at,
                f"rule '{rule.name}' can never match: '{earlier.name}' comes first and covers it",
            )
        elif hiding := _hiding_rule(rule, rules[:index]):
            yield (
                at,
                f"rule '{hiding.name}' comes first and takes this team's requests for its models,"
                f" so they escape the cap or moderation of '{rule.name}'; move this rule above it",
            )
        for team in rule.match.team:
            taken[team if not is_glob(team) else "*"].append(rule)
        yield from _unreachable_effort(("rules", index), rule, models)
    if spec.admin_keys and not spec.teams:
        yield ("admin_keys",), "has no effect without teams: every route is open"
    for name, source in spec.sources.items():
        if source.kind == "folder" and source.path and not source.path.is_dir():
            yield ("sources", name, "path"), "there is no such folder, so every search will fail"


def find_backend_warnings(
    backends: Mapping[str, Backend], models: Mapping[str, Model]
) -> Iterator[Finding]:
    for backend in backends.values():
        at = ("backends", backend.name, "keep_loaded")
        if backend.spec.keep_loaded and backend.kind != "ollama" and not backend.kind_is_open:
            yield at, f"has no effect: it is for Ollama, and this backend's kind is {backend.kind}"
        for name in backend.spec.keep_loaded:
            if name in models and (other := models[name].backend.name) != backend.name:
                yield at, f"'{name}' is a model of backend '{other}', not of this one"


def unpriced_in(policy: Policy) -> Iterator[Finding]:
    """What a limit on spending could not count. Unlisted names are checked when asked for."""
    for team in sorted(policy.limits_spend):
        fixed = (model for model in policy.models.values() if model.spec.name or not model.is_glob)
        if names := [m.name for m in fixed if policy.allows(team, m.name) and not m.is_priced]:
            yield (
                ("teams", team, "limits", "spend"),
                f"cannot count '{names[0]}', which has no price; give that model a `price`, which"
                " may be 0, or leave it out of the team's `models`",
            )


def team_warnings(policy: Policy) -> Iterator[Finding]:
    for team in sorted(policy.restricted):
        spec = policy.team_specs[team]
        for name in spec.models:
            if any(matches_any(listed, (name,)) or listed == name for listed in policy.models):
                continue
            at, is_served = ("teams", team, "models"), policy.default_backend or policy.lists(name)
            if (
                not is_glob(name)
                and policy.lists(name)
                and (own := policy.model(name).name) != name
            ):
                yield at, f"'{name}' is the backend's name for '{own}'; list that instead"
            elif not (is_served or is_glob(name)) or closest(name, policy.models):
                yield at, f"there is no model '{name}'{suggestion(name, policy.models)}"
        passed = spec.pass_through.apis if spec.pass_through else ()
        if team in policy.limits_spend and {"audio", "images", "vector_stores"} & set(passed):
            said = "counts only tokens, and not what is billed by the minute, image or gigabyte"
            yield ("teams", team, "limits", "spend"), said


def _refused_batches(rules: tuple[Rule, ...], spec: PolicySpec) -> Iterator[Finding]:
    for name, team in spec.teams.items():
        has_batches = team.pass_through and "batches" in team.pass_through.apis
        if has_batches and (rule := rule_against_batches(rules, name)):
            yield (
                ("teams", name, "pass_through", "apis"),
                "batches that generate text will be refused, since they would get round the cap or"
                f" moderation of rule '{rule.name}'",
            )


def find_notes(rules: tuple[Rule, ...], spec: PolicySpec) -> Iterator[Finding]:
    yield from _refused_batches(rules, spec)
    for rule in rules[:-1]:
        if rule.written.trial and rule.only_observes:
            said = f"rule '{rule.name}' only observes, so its trial does not run"
            yield ("rules", rule.place, "mode"), said


def _covering_rule(
    rule: Rule, teams: Collection[str], taken: Mapping[str, list[Rule]], names: Mapping[str, Model]
) -> Rule | None:
    """An earlier rule that takes this one's requests, if earlier rules take them all."""
    found, has_guards = None, rule.has_own_cap or rule.own.moderation is not None
    named = rule.match.team
    for team in (t for t in teams if matches_any(t, named)) if any(map(is_glob, named)) else named:
        earlier = [
            r
            for r in (*taken.get(team, ()), *taken.get("*", ()))
            if covers(r.match.team, team) and implies(rule.conditions, r.conditions)
            if not (r.only_observes and has_guards)  # it keeps them in force
        ]
        for model in rule.match.model:
            listed = names.get(model)
            spellings = (listed.name, listed.backend_name) if listed else (model,)
            found = next(
                (r for r in earlier if any(covers(r.match.model, s) for s in spellings)), None
            )
            if found is None:
                return None
    return found


def _hiding_rule(rule: Rule, earlier: tuple[Rule, ...]) -> Rule | None:
    """A rule for every team and some models, which takes part of what a team's rule guards."""
    is_a_teams_own = "*" in rule.match.model and "*" not in rule.match.team and not rule.conditions
    for other in earlier if is_a_teams_own else ():
        is_for_all = "*" in other.match.team and not (other.conditions or other.only_observes)
        lacks_cap = rule.own.max_tokens and not other.levers.max_tokens
        if is_for_all and (lacks_cap or (rule.own.moderation and not other.levers.moderation)):
            return other
    return None


def _unreachable_effort(at: Location, rule: Rule, models: Mapping[str, Model]) -> Iterator[Finding]:
    ceiling = rule.written.max_effort
    for model in (models[name] for name in rule.match.model if name in models):
        lowest = min(map(EFFORTS.index, model.profile.efforts), default=0)
        if ceiling and model.profile.reasoning and lowest > EFFORTS.index(ceiling):
            known = f"the lowest effort known for '{model.name}' is {EFFORTS[lowest]}"
            yield (*at, "max_effort"), f"{known}; list others under the model's 'efforts'"


# Escapes: rules by which a client can get out of a cap or of moderation


class Escape(NamedTuple):
    at: Location
    text: str
    is_refused: bool


def escapes_in(policy: Policy) -> Iterator[Escape]:
    """An escape for each rule and cause, naming the first team that it applies to.

    The key decides the team, but the client writes the rest of its request. So any of a team's
    clients can meet a rule's conditions, or avoid them. An escape that the operator has not plainly
    allowed is an error, and one that they have gets a note.
    """
    if not policy.has_conditions:
        return
    compared: set[tuple[int, int]] = set()
    said: set[tuple[int, str]] = set()
    models = _one_model_of_each_kind(policy)
    for team in policy.team_names:
        for rules in {policy.rules_for(team, model): None for model in models}:
            usual = first_that_holds(rules, None)
            for rule in rules:
                pair = rule.place, usual.place
                if not rule.conditions or rule.only_observes or pair in compared:
                    continue
                compared.add(pair)
                is_default = usual.place == policy.rules[-1].place
                whose = "the defaults" if is_default else f"rule '{usual.name}'"
                for cause, text, is_refused in _escapes(rule, usual, team, whose):
                    if (rule.place, cause) not in said:
                        said.add((rule.place, cause))
                        yield Escape(("rules", rule.place, "match"), text, is_refused)


def _one_model_of_each_kind(policy: Policy) -> list[Model]:
    """One of each group of models that meet the same rules. Patterns stand for unlisted ones."""
    patterns = dict.fromkeys(pattern for rule in policy.rules for pattern in rule.match.model)
    models = list(policy.models.values())
    if policy.default_backend:
        models += map(policy.model, patterns)
    kinds = {
        tuple(matches_any(m.name, (p,)) or names_model(m.backend_name, (p,)) for p in patterns): m
        for m in models
    }
    return list(kinds.values())


def _escapes(rule: Rule, usual: Rule, team: str, whose: str) -> Iterator[tuple[str, str, bool]]:
    """`usual` is the rule for the team's requests that meet no rule's conditions."""
    own, others = rule.levers, usual.control
    keys = [condition.key for condition in rule.conditions]
    claims = [key for key in keys if key.startswith(_CLAIMS)]
    caps = [
        pair
        for arm in (own, rule.control)
        for pair in zip(_caps(arm, rule.match), _caps(others, rule.match), strict=True)
    ]
    is_less_checked = checks_less(own.moderation, others.moderation)
    looser = {"the cap": any(ours > theirs for ours, theirs in caps), "moderation": is_less_checked}
    if escaped := " and ".join(guard for guard, is_looser in looser.items() if is_looser):
        ends_cap = bool(claims) and any(math.inf == ours > theirs for ours, theirs in caps)
        # Choosing an API is like choosing a model: the operator has exempted all who use it.
        ends_moderation = is_less_checked and keys != ["api"]
        is_for_all = any(not pattern.strip("*?") for pattern in rule.match.team)
        if ends_moderation and "moderation" not in rule.own.model_fields_set:
            remedy = "give the rule that `moderation` too, or write `moderation: false`"
            remedy += " and name its teams under match.team" if is_for_all else ""
        elif is_for_all and (ends_cap or ends_moderation):
            remedy = "name the teams that may do so under match.team"
            remedy += ", or give the rule a cap" if not ends_moderation else ""
        else:
            remedy = ""
        yield (
            escaped + remedy,
            f"a client chooses its {' and '.join(keys)}, so by rule '{rule.name}' any client of"
            f" team '{team}' can escape {escaped} of {whose};"
            f" {remedy or 'give trusted clients a team of their own'}",
            bool(remedy),
        )
    only_here = {
        "the cap": any(ours < theirs == math.inf for ours, theirs in caps),
        "moderation": own.moderation is not None and others.moderation is None,
    }
    if claims and (avoided := " and ".join(guard for guard, is_so in only_here.items() if is_so)):
        yield (
            f"only {avoided}",
            f"a client of team '{team}' that leaves out its {' or '.join(claims)} escapes {avoided}"
            f" of rule '{rule.name}', since there is none in {whose}",
            False,
        )


def _caps(levers: Levers, match: Match) -> Iterator[float]:
    """The caps on plain and on structured answers, where `match` admits such requests."""
    if not match.structured:  # `tool_choice: none` makes a plain answer of one with tools
        yield levers.max_tokens or math.inf
    if not (match.structured is False and match.tools is False):
        yield levers.structured_cap or math.inf
