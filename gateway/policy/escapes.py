"""Rules by which a client can get out of a cap or of moderation.

The key alone decides the team, but the client writes the rest of its request. So whatever a rule
with conditions allows, any of the team's clients can have, and whatever it demands, they can avoid.
A way out that the operator has not plainly given is refused, and one that they have is noted.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gateway.policy.compiled import Model, Policy, Rule, first_that_holds
from gateway.policy.guards import checks_less
from gateway.policy.levers import Levers
from gateway.policy.match import Match, matches_any, names_model
from gateway.policy.problems import Location

_CLAIMS = ("label", "headers")  # conditions that a client can meet without changing its request


class Escape(NamedTuple):
    at: Location
    text: str
    is_refused: bool


def escapes_in(policy: Policy) -> Iterator[Escape]:
    """One for each rule and cause, which names the first team that it holds for."""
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
    """Models that match alike meet the same rules. A pattern stands for the unlisted ones."""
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
    """On plain answers and on structured ones, where `match` admits such requests."""
    if not match.structured:  # `tool_choice: none` makes a plain answer of one with tools
        yield levers.max_tokens or math.inf
    if not (match.structured is False and match.tools is False):
        yield levers.structured_cap or math.inf
