"""What a policy asks of one team's trial, and the id that identifies the trial across edits.

The id is a digest of the team, the rule's name, the levers on trial and the models that they name.
An edit to any of those starts a new trial, as does a release in which one of the levers acts
differently. Any other edit continues the same trial.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.plan import SKIPPED, Plan
from gateway.policy.catalog import Lever
from gateway.policy.compiled import Model, Policy, Rule
from gateway.policy.guards import levers_on_trial
from gateway.policy.levers import EQUAL, Levers, Trial, TrialSpec
from gateway.policy.match import matches_any
from gateway.trials.state import TrialRow, TrialRun, TrialTerms
from gateway.wire.request import Request

UNLISTED = ""  # stands for every model that the policy does not list


@dataclass(frozen=True, slots=True)
class TrialDesign:
    id: str
    team: str
    policy: Policy
    rule: Rule
    spec: Trial
    tried: tuple[Lever, ...]
    terms: TrialTerms
    models: Mapping[str, str]  # a digest of each model that a client could ask for
    is_by_user: bool  # all of a user's conversations are in the same arm
    has_control_values: bool  # the control has levers of its own

    def has_acted(self, plan: Plan[Request]) -> bool:
        """Whether the levers may have changed a request that was planned with them."""
        for lever in self.tried:
            if plan.tags.get(lever.tag, SKIPPED) != SKIPPED:
                return True
        return self.has_control_values  # then the arms can differ even if no lever acted here


class TrialDesigns:
    """The trials of one policy. What all teams of a rule have in common is worked out once."""

    def __init__(self, policy: Policy) -> None:
        self.rules = [rule for rule in policy.rules if rule.levers.trial]
        self._policy = policy
        self._models = model_digests(policy) if self.rules else {}
        self._by_rule: dict[Rule, tuple[tuple[Lever, ...], list[object]]] = {}

    def of_team(self, team: str) -> Iterator[TrialDesign]:
        for rule in self.rules:
            if (spec := rule.levers.trial) and matches_any(team, rule.match.team):
                yield self._design(team, rule, spec)

    def _design(self, team: str, rule: Rule, spec: Trial) -> TrialDesign:
        if rule not in self._by_rule:
            tried = levers_on_trial(rule.levers)
            settings = _defining_settings(rule.written, tried, self._models)
            settings += [[lever.name, lever.revision] for lever in tried if lever.revision > 1]
            self._by_rule[rule] = tried, settings
        tried, settings = self._by_rule[rule]
        capture = rule.levers.capture
        terms = TrialTerms(
            team=team,
            rule=rule.name,
            levers=[lever.name for lever in tried],
            share=spec.share,
            max_loss=spec.max_loss,
            promote=spec.promote,
            judge=_judge_name(spec, self._policy),
            can_pair=any(lever.changes_answer or lever.is_edit for lever in tried),
            compare_share=spec.compare.share,
            passed_share=spec.passed_share,
            only_collects=bool(capture and capture.pairs == "all") and not spec.share,
        )
        return TrialDesign(
            id=_id(team, rule.name, settings),
            team=team,
            policy=self._policy,
            rule=rule,
            spec=spec,
            tried=tried,
            terms=terms,
            models=self._models,
            is_by_user=spec.unit == "user",
            has_control_values=bool(spec.control.model_fields_set),
        )


def rows_of(runs: Iterable[TrialRun], stopped: Mapping[str, TrialRun]) -> dict[str, TrialRow]:
    """Runs from several stores, by their trial's id. A trial with none has an empty row."""
    rows = defaultdict[str, TrialRow](TrialRow)
    for run in {run.id: stopped.get(run.id, run) for run in runs}.values():
        rows[run.trial_id].runs.append(run)
    return rows


def model_digests(policy: Policy) -> dict[str, str]:
    models = {name: digest(_model_identity(model)) for name, model in policy.models.items()}
    if policy.default_backend:
        models[UNLISTED] = digest(_model_identity(policy.unlisted_model(policy.default_backend)))
    return models


def first_trial_id(
    team: str, rule: str, levers: Levers, tried: Sequence[Lever], models: Mapping[str, str]
) -> str:
    """The id with every lever at its first revision, which is all that version 1 stored."""
    return _id(team, rule, _defining_settings(levers, tried, models))


def _id(team: str, rule: str, settings: object) -> str:
    return "trial_" + digest([team, rule, settings])


def _defining_settings(
    levers: Levers, tried: Sequence[Lever], models: Mapping[str, str]
) -> list[object]:
    """Keys at their defaults are left out, so that a release with new keys restarts no trial."""
    written = levers.model_dump(mode="json", exclude_defaults=True, exclude={"route": {"shadow"}})
    keys = {key for lever in tried for key in (*lever.keys, *lever.settings)}
    named: dict[str, list[str | None]] = {
        "route": [levers.route.simple] if levers.route else [],
        "budget": [levers.faster_model],
        "fallback": list(levers.fallback or ()),
    }
    sections = {key.partition(".")[0] for key in keys}
    return [
        [lever.name for lever in tried],
        written.get("trial", {}).get("control"),
        {section: _without_lifetime(written.get(section)) for section in sections},
        [models.get(name) for lever in tried for name in named.get(lever.name, ()) if name],
    ]


def _without_lifetime(section: Any) -> Any:
    if isinstance(section, dict):
        return {
            key: value for key, value in section.items() if key not in ("keep_warm", "cache_for")
        }
    return section


def _model_identity(model: Model) -> object:
    """The facts that decide a model's answers. A new replica, key or price does not."""
    return [model.backend.name, model.backend_name, model.extra_body]


def _judge_name(spec: TrialSpec, policy: Policy) -> str:
    judge = spec.compare.judge
    if judge is None:
        return EQUAL
    if judge.model:
        return policy.models[judge.model].backend_name
    return f"url {digest(str(judge.url))[:6]}"  # teams read this, and a path can be a secret


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
