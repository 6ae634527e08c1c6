"""Keeping the levers of a stopped trial switched off, however the policy is edited. No I/O.

A stop belongs to a team, some levers and their models, and not to a rule. So renaming the rule,
removing its `trial` or moving the levers to another rule does not bring them back.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from gateway.policy.catalog import CATALOG, Lever
from gateway.policy.compiled import Policy, Rule, enforced_rules
from gateway.policy.guards import CAP, control_of, levers_on_trial, with_stricter_caps
from gateway.policy.levers import Control, Levers, Rerank, Retrieval, Trial
from gateway.policy.match import canonical_name, matches_any
from gateway.trials.design import digest, first_trial_id, model_digests
from gateway.trials.state import StopScope, TrialRun

# Keys that share a section with a lever, and decide how it acts.
_EXTRA_KEYS = {
    "moved-lines": ("prefix.volatile", "prefix.keep", "prefix.clock_grain", "prefix.in_user_turn"),
    "selection": ("trim.keep",),
    "rerank": ("retrieval.source",),
}
# Keys within a lever's section that do not decide what a model is asked, or name where it runs.
_IGNORED_KEYS = (
    "shadow",
    "allow_opt_out",
    "keep_warm",
    "cache_for",
    "timeout",
    "backend",
    "rerank",
)
_MODEL_KEYS = ("simple", "model", "fallback")


class ActiveStop(NamedTuple):
    """A stop as it applies to one rule."""

    run: TrialRun
    levers: tuple[Lever, ...]
    control: Control
    ends_trial: bool  # the rule has some of these levers on trial


StopsByRule = dict[str, list[ActiveStop]]


class StopRegistry:
    """Every stopped run that is known, from whichever store.

    Of two copies of a run, the one at the later `stop_stage` wins. So no store's old copy, or lack
    of one, can undo a stop or a restart.
    """

    def __init__(self) -> None:
        self.runs: dict[str, TrialRun] = {}
        # The ids of runs that the shared store, and this machine's file, have yet to get.
        self.unsaved_in_store: set[str] = set()
        self.unsaved_locally: set[str] = set()
        self._ids_by_team: dict[str, list[str]] = {}
        self._ids_by_row: dict[str, list[str]] = {}

    @property
    def teams(self) -> list[str]:
        return list(self._ids_by_team)

    def of_team(self, team: str) -> list[TrialRun]:
        return [self.runs[run_id] for run_id in self._ids_by_team.get(team, ())]

    def of_row(self, row_id: str) -> list[TrialRun]:
        return [self.runs[run_id] for run_id in self._ids_by_row.get(row_id, ())]

    def mark_unsaved(self, run: TrialRun) -> None:
        self.unsaved_in_store.add(run.id)
        self.unsaved_locally.add(run.id)

    def learn(self, runs: Iterable[TrialRun]) -> set[str]:
        """Return the teams with a run that has reached a later stage than was known."""
        teams = set()
        for run in runs:
            ours, theirs = stop_stage(self.runs.get(run.id)), stop_stage(run)
            if theirs and not ours:
                self._ids_by_team.setdefault(run.terms.team, []).append(run.id)
                self._ids_by_row.setdefault(run.trial_id, []).append(run.id)
            if theirs and theirs >= ours:
                self.runs[run.id] = run.copy()
            if theirs > ours:
                teams.add(run.terms.team)
        return teams

    def apply(self, team: str, policy: Policy) -> StopsByRule:
        """Find the rules that the team's stops cover, and write their names into each run."""
        active: StopsByRule = {}
        runs = [run for run in self.of_team(team) if not run.is_dismissed]
        rules = _rules_of(team, policy) if runs else []
        for run in runs:
            scope = run.stop or _scope_from_version_1(run, rules, policy)
            if scope is None:
                continue
            covered, match = {}, scope.match
            for rule in rules:
                if stop := _stop_in_rule(run, scope, rule, policy):
                    active.setdefault(rule.name, []).append(stop)
                    covered[rule.name] = stop.ends_trial
                    if len(covered) == 1 and rule.name in scope.rules:
                        match = _match_digest(rule)  # to recognise the rule after a later rename
            if (scope := replace(scope, rules=covered, match=match)) != run.stop:
                run.stop = scope
                self.mark_unsaved(run)
        return active

    def displayed_runs(self, team: str) -> Iterator[TrialRun]:
        """Each stopped run, once for each rule that it applies to and under that rule's name."""
        for run in self.of_team(team):
            if run.is_dismissed:
                continue
            if run.stop:
                for name, has_trial in run.stop.rules.items():
                    scope = replace(run.stop, rules={name: has_trial})
                    yield replace(run, terms=replace(run.terms, rule=name), stop=scope)
            elif not run.is_retired:
                yield run


def stop_stage(run: TrialRun | None) -> int:
    """0 unless it is stopped. Then 1, or 2 once its scope is known, or 3 once it is dismissed."""
    if run is None or run.state != "stopped":
        return 0
    return 3 if run.is_dismissed else 2 if run.stop else 1


def without_stopped(levers: Levers, stops: Iterable[ActiveStop], rule: Rule) -> Levers:
    """Switch off the stopped levers. Those on trial in the rule are already off in its control."""
    on_trial = levers_on_trial(rule.levers)
    for stop in stops:
        if names := tuple(lever.name for lever in stop.levers if lever not in on_trial):
            as_trial = Trial.model_construct(levers=names, control=stop.control)
            control = control_of(levers.model_copy(update={"trial": as_trial}), rule.fallback_caps)
            if CAP.name in names:
                control = with_stricter_caps(control, rule.fallback_caps)
            levers = control.model_copy(update={"trial": levers.trial})
    return levers


# Describing what was stopped


def scope_of_stop(run: TrialRun, rule: Rule, tried: Iterable[Lever], policy: Policy) -> StopScope:
    """Describe a stopped run of these levers in terms that do not depend on the rule's name."""
    digests, trial = model_digests(policy), rule.written.trial
    is_known = all(name in policy.models and digests[name] == d for name, d in run.models.items())
    return StopScope(
        levers={lever.name: _fingerprint(lever, rule, policy) for lever in tried},
        models={name: _served_as(name, policy) for name in run.models} if is_known else {},
        control=trial.control.model_dump(exclude_unset=True) if trial else {},
        match=_match_digest(rule),
        rules={rule.name: True},
    )


def _scope_from_version_1(run: TrialRun, rules: list[Rule], policy: Policy) -> StopScope | None:
    """Version 1 stored no scope. A run's id is a digest of its levers, so find the rule by that."""
    tried, digests = [CATALOG[name] for name in run.terms.levers], model_digests(policy)
    if not run.fits(digests):
        return None
    for rule in rules:
        its_id = first_trial_id(run.terms.team, run.terms.rule, rule.written, tried, digests)
        if its_id == run.trial_id:
            # Inherited levers were on trial too, though the operator had not asked for that.
            own, on_trial = rule.own.model_dump(exclude_unset=True), levers_on_trial(rule.levers)
            meant = [lever for lever in tried if lever in on_trial or lever.is_set_in(own)]
            return scope_of_stop(run, rule, meant or tried, policy)
    return None


# Finding the rules that a stop covers


def _rules_of(team: str, policy: Policy) -> list[Rule]:
    """The rules that the team's requests can match, or in which it has a trial."""
    if team not in policy.team_names:
        return []
    met = set(enforced_rules(policy.rules, team))
    return [
        rule
        for rule in policy.rules
        if rule in met or (rule.levers.trial and matches_any(team, rule.match.team))
    ]


def _stop_in_rule(run: TrialRun, scope: StopScope, rule: Rule, policy: Policy) -> ActiveStop | None:
    same = _same_levers(scope, rule, policy)
    if not (same and _is_for_models(scope, rule, policy)):
        return None
    on_trial = levers_on_trial(rule.levers)
    is_its_rule = rule.name in (run.terms.rule, *scope.rules) or _match_digest(rule) == scope.match
    if len(same) < len(scope.levers):
        # Only some of the stopped levers are here, and any one may have done the harm. So each
        # stays off in the stop's own rule, unless it is given a new trial.
        same = [lever for lever in same if is_its_rule and lever not in on_trial]
    covered = tuple(
        lever
        for lever in same
        if lever in on_trial or _covers_without_trial(lever, rule, is_its_rule)
    )
    if not covered:
        return None
    ends_trial = any(lever in on_trial for lever in covered)
    return ActiveStop(run, covered, _restored_control(scope, policy), ends_trial)


def _covers_without_trial(lever: Lever, rule: Rule, is_its_rule: bool) -> bool:
    """In other rules, a stop skips the cap, which is a guard there, and levers that are off."""
    if lever is CAP:
        return is_its_rule and rule.has_own_cap
    return lever.is_on(rule.levers) or is_its_rule


def _same_levers(scope: StopScope, rule: Rule, policy: Policy) -> list[Lever]:
    levers = ((CATALOG[name], was) for name, was in scope.levers.items() if name in CATALOG)
    return [lever for lever, was in levers if _fingerprint(lever, rule, policy) == was]


def _is_for_models(scope: StopScope, rule: Rule, policy: Policy) -> bool:
    served = set(scope.models.values())
    models = [m for name, m in policy.models.items() if _served_as(name, policy) in served]
    if backend := policy.default_backend:
        unlisted = (was for name, was in scope.models.items() if name not in policy.models)
        models += [policy.unlisted_model(backend, name) for name in unlisted]
    return not served or any(map(rule.is_for, models))


def _fingerprint(lever: Lever, rule: Rule, policy: Policy) -> str:
    """A digest of a lever's settings that survives renames, and releases that add keys."""
    levers = rule.own if lever is CAP and rule.has_own_cap else rule.levers
    written: Any = levers.model_dump(mode="json", exclude_defaults=True)
    settings = {}
    for key in (*lever.keys, *lever.settings, *_EXTRA_KEYS.get(lever.name, ())):
        value = written
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            settings[key] = _without_names(key, value, policy)
    if lever.name == "budget" and levers.budget and "faster_model" in levers.budget.steps:
        settings["faster_model"] = _without_names("model", levers.faster_model, policy)
    return digest(settings)


def _without_names(key: str, value: Any, policy: Policy) -> Any:
    """A setting, with the policy's names for models and sources replaced by what they stand for."""
    if isinstance(value, dict):
        return {k: _without_names(k, v, policy) for k, v in value.items() if k not in _IGNORED_KEYS}
    if isinstance(value, list):
        entries = [_without_names(key, entry, policy) for entry in value]
        return entries if key in ("steps", "fallback") else sorted(entries)
    if key.endswith("source") and (source := policy.sources.get(value)):
        return f"{source.kind} {source.id or source.url or (source.path and source.path.name)}"
    return _served_as(value, policy) if key in _MODEL_KEYS else value


def _served_as(name: str, policy: Policy) -> str:
    listed = policy.models.get(name)
    return canonical_name(listed.backend_name if listed else name)


def _match_digest(rule: Rule) -> str:
    return digest(rule.match.model_dump(exclude={"team"}, exclude_defaults=True))


def _restored_control(scope: StopScope, policy: Policy) -> Control:
    """The stored values were valid once, but may name a source or backend that is now gone."""
    values = dict(scope.control)
    if retrieval := dict(values.pop("retrieval", None) or {}):
        rerank, retrieval["source"] = retrieval.get("rerank"), tuple(retrieval.get("source", ()))
        if not (retrieval["source"] and policy.sources.keys() >= set(retrieval["source"])):
            del retrieval["source"]
        if rerank and rerank.get("backend") in (None, *policy.backends):
            retrieval["rerank"] = Rerank.model_construct(**rerank)
        elif rerank:
            del retrieval["rerank"]
        values["retrieval"] = Retrieval.model_construct(**retrieval)
    return Control.model_construct(**values)
