"""What is valid in a policy and still worth saying.

A warning is about what cannot be what the author meant. A note is about what may well be meant,
and has an effect that is easy to miss.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from gateway.policy.compiled import DEFAULT_TEAM, Model, Rule, rule_against_batches
from gateway.policy.match import covers, implies, is_glob, matches_any, names_model
from gateway.policy.problems import Location, closest, suggestion
from gateway.policy.profiles import EFFORTS
from gateway.policy.schema import PolicySpec

Finding = tuple[Location, str]


def warnings_for(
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
        if earlier := _shadowing(rule, teams, taken, names):
            yield (
                at,
                f"rule '{rule.name}' can never match: '{earlier.name}' comes first and covers it",
            )
        for team in rule.match.team:
            taken[team if not is_glob(team) else "*"].append(rule)
        yield from _unreachable_effort(("rules", index), rule, models)
    if spec.admin_keys and not spec.teams:
        yield ("admin_keys",), "has no effect without teams: every route is open"
    for name, source in spec.sources.items():
        if source.kind == "folder" and source.path and not source.path.is_dir():
            yield ("sources", name, "path"), "there is no such folder, so every search will fail"


def _refused_batches(rules: tuple[Rule, ...], spec: PolicySpec) -> Iterator[Finding]:
    for name, team in spec.teams.items():
        has_batches = team.pass_through and "batches" in team.pass_through.apis
        if has_batches and (rule := rule_against_batches(rules, name)):
            yield (
                ("teams", name, "pass_through", "apis"),
                "batches that generate text will be refused, since they would get round the cap or"
                f" moderation of rule '{rule.name}'",
            )


def notes_for(rules: tuple[Rule, ...], spec: PolicySpec) -> Iterator[Finding]:
    yield from _refused_batches(rules, spec)
    for rule in rules[:-1]:
        if rule.written.trial and rule.only_observes:
            said = f"rule '{rule.name}' only observes, so its trial does not run"
            yield ("rules", rule.place, "mode"), said


def _shadowing(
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


def _unreachable_effort(at: Location, rule: Rule, models: Mapping[str, Model]) -> Iterator[Finding]:
    ceiling = rule.written.max_effort
    for model in (models[name] for name in rule.match.model if name in models):
        lowest = min(map(EFFORTS.index, model.profile.efforts), default=0)
        if ceiling and model.profile.reasoning and lowest > EFFORTS.index(ceiling):
            known = f"the lowest effort known for '{model.name}' is {EFFORTS[lowest]}"
            yield (*at, "max_effort"), f"{known}; list others under the model's 'efforts'"
