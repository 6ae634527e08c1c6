"""Turning advice into a change to the policy file: for `gateway apply`, and a report's diffs."""

import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from gateway.policy.catalog import ANSWER_CHANGING
from gateway.policy.compiled import Model, Rule
from gateway.policy.editor import EditError, PolicyText, variable_error
from gateway.policy.file import PolicyFile
from gateway.policy.guards import levers_on_trial
from gateway.policy.levers import EQUAL, Levers
from gateway.policy.match import matches_any
from gateway.policy.problems import PolicyError
from gateway.policy.team_rule import diff_for_team, set_for_team
from gateway.policy.yaml_tree import in_flow, variables_in
from gateway.reports.schema import Advice, AppliedAdvice, Report, TeamReport
from gateway.reports.states import InPolicy
from gateway.settings import Settings
from gateway.store.base import Snapshot
from gateway.trials.evidence import BLOCKED_SHARE

_ONE_PROMPT_A_SLOT = ("ollama", "llamacpp")
_FASTER = 1.3  # times the decode speed
_SOUNDS_SMALL = re.compile(r"(?<![a-z])(small|mini|nano|tiny|haiku|flash|lite|luna|fast)(?![a-z])")
_MOST_TEAMS_ASKED = 50
_TIME_FOR_DIFFS_S = 3  # in all: each diff parses the policy several times


class AlreadyMadeError(EditError):
    """The policy says what the advice asks for."""


@dataclass(frozen=True)
class ProposedChange:
    """An edited policy that has not been saved, with what the operator should know of it."""

    text: PolicyText
    diff: str
    rule: str = ""  # empty for a change to a backend
    is_trial: bool = False
    share: float = 1
    judge: str = EQUAL
    is_undone_by_control: bool = False  # the control arm's prompts evict the stable prefix
    ended_trial: str | None = None  # the rule whose trial this replaces, which must have passed


def open_policy(path: Path) -> PolicyFile | None:
    try:
        # No limit from the environment is needed: the file was within them when it was loaded.
        return PolicyFile(path, Settings.model_construct())
    except PolicyError:
        return None  # the file is invalid at present, which the server reports elsewhere


def in_policy(file: PolicyFile, change: AppliedAdvice) -> InPolicy:
    policy, edited_at = file.policy, file.path.stat().st_mtime
    rule = next((rule for rule in policy.rules if rule.name == change.rule), None)
    is_there = change.backend in policy.backends if change.backend else rule is not None
    if is_there and (change.levers or change.backend_keys):
        try:
            if rule and change.levers:
                _missing(change.levers, rule.levers)
            else:
                _backend_change(file, change.backend or "", change.backend_keys or {})
            is_there = False
        except EditError:  # it could not be made again, since it is there
            pass
    on_trial = [lever.name for lever in levers_on_trial(rule.levers)] if rule else []
    has_trial = change.is_trial and any(name in on_trial for name in change.tried or on_trial)
    return InPolicy(is_there, has_trial, edited_at)


def add_diffs(report: Report, snapshot: Snapshot, file: PolicyFile) -> None:
    """Give each piece of advice its diff, or the reason that it has none. Drop what is done."""
    deadline = time.monotonic() + _TIME_FOR_DIFFS_S
    for team in report.teams:
        for advice in [advice for advice in team.advice if advice.can_be_applied]:
            if time.monotonic() > deadline:
                return
            try:
                change = change_for(file, team, advice, snapshot)
            except AlreadyMadeError:
                team.advice.remove(advice)
            except EditError as error:
                advice.levers = advice.backend_keys = advice.yaml = advice.command = None
                advice.text = advice.text.removesuffix(f" {advice.check}") + f" {error}"
                advice.check = str(error)
            else:
                advice.diff = change.diff
                if change.ended_trial:
                    advice.check = (
                        f"{advice.check} The rule's present trial has to pass first, and its levers"
                        " then stay on for all."
                    )


def change_for(
    file: PolicyFile,
    team: TeamReport,
    advice: Advice,
    snapshot: Snapshot,
    share: float | None = None,
    judge: str | None = None,
    *,
    captures: bool = False,
) -> ProposedChange:
    """The change that the advice asks for. Raises EditError, with the reason, if there is none."""
    if advice.backend and advice.backend_keys:
        return _backend_change(file, advice.backend, advice.backend_keys)
    if not advice.levers:
        raise EditError(f"No change to the policy follows from this advice. {advice.remedy}")
    rule = _rule_of(file, team.team, advice)
    levers = _missing(advice.levers, rule.levers)
    groups = [group for group in team.groups if group.rule == advice.rule]
    used = [model for group in groups if (model := file.policy.models.get(group.model or ""))]
    if "route" in levers:
        speed = max((group.decode_tps.p50 or 0 for group in groups), default=0)
        levers["route"] = {"simple": small_model(file, used, speed, snapshot)}
    tried = [name for name, lever in ANSWER_CHANGING.items() if lever.is_set_in(levers)]
    is_trial = bool(tried) and advice.lever != "structured_cap"  # which only repairs answers
    share = BLOCKED_SHARE if share is None else share
    # The default judge is the model that answers these requests, so their text goes nowhere new.
    judge = judge or (used[0].name if used else EQUAL)
    if is_trial:
        levers["trial"] = _trial(tried, levers, rule.levers, judge, share)
        if captures and not rule.levers.capture:
            levers["capture"] = {"share": "0%"}  # only the pairs that the trial loses
    try:
        text, name = set_for_team(file, rule, team.team, levers)
        file.compile(text)
    except PolicyError as error:
        raise EditError(f"The policy would not be valid: {error.problems[0].message}.") from None
    diff = diff_for_team(file.text, text, team.team, file.path.name)
    ended_trial = rule.name if is_trial and rule.levers.trial else None
    is_undone = "prefix" in levers and any(m.backend.kind in _ONE_PROMPT_A_SLOT for m in used)
    return ProposedChange(text, diff, name, is_trial, share, judge, is_undone, ended_trial)


def _backend_change(file: PolicyFile, name: str, wanted: dict[str, Any]) -> ProposedChange:
    """Turn a backend's key on, or add to its list. Neither can change an answer."""
    if (backend := file.policy.backends.get(name)) is None:
        raise EditError(f"The policy no longer has a backend '{name}'.")
    ((key, value),) = wanted.items()
    text, path, has = file.text, ("backends", name, key), getattr(backend.spec, key)
    if isinstance(value, list):
        value = [item for item in value if item not in has]
    if not value or has is True:
        raise AlreadyMadeError("The policy has this change already.")
    if variables := variables_in(text.get(path)):
        raise variable_error(path, variables[0])
    if isinstance(value, list):
        for item in value:
            text = text.insert(path, None, item)
    else:
        text = text.set(path, value)
    try:
        file.verify(text, [("backends", name)])
    except PolicyError as error:
        raise EditError(f"The policy would not be valid: {error.problems[0].message}.") from None
    # A team reads this diff, and the backend's own lines hold its address and its key.
    head = f"--- {file.path.name}\n+++ {file.path.name}\n@@ backends.{name} @@"
    return ProposedChange(text, f"{head}\n+{key}: {in_flow(value)}\n")


def _rule_of(file: PolicyFile, team: str, advice: Advice) -> Rule:
    """The rule that the advised requests match now, which earlier advice may have created."""
    policy, recorded = file.policy, advice.rule or "default"
    if team not in policy.team_names:
        raise EditError(f"The policy has no team '{team}'.")
    own = [rule for rule in policy.rules if matches_any(team, rule.match.team)]
    was = next((rule for rule in own if rule.name == recorded), None)
    if was is None:
        raise EditError(f"The policy no longer has a rule '{recorded}' for this team.")
    requests = was.match.model_dump(exclude={"team"})
    rule = next(rule for rule in own if rule.match.model_dump(exclude={"team"}) == requests)
    if rule.only_observes:
        raise EditError(f"Rule '{rule.name}' only observes, so no lever can act under it.")
    return rule


def _missing(wanted: dict[str, Any], has: Levers) -> dict[str, Any]:
    """The wanted levers that the rule lacks. No limit is loosened, and no setting is replaced."""
    levers, retrieval = dict(wanted), wanted.get("retrieval", {})
    if "max_tokens" in levers:
        is_made = (has.max_tokens or math.inf) <= levers["max_tokens"]
        if has.brevity:
            del levers["brevity"]
        if has.max_tokens and has.structured_cap == has.max_tokens:
            # The cap for JSON follows `max_tokens`, and must not fall along with it.
            levers["max_structured_tokens"] = has.max_tokens
        elif has.structured_cap:
            del levers["max_structured_tokens"]
    elif "max_structured_tokens" in levers:
        is_made = not has.max_tokens or has.structured_cap != has.max_tokens
    elif "max_effort" in levers:
        is_made = has.max_effort in (levers["max_effort"], "none")
    elif levers.get("prefix") is True:
        is_made = has.prefix is not None
    elif "prefix" in levers:
        is_made = all(getattr(has.prefix, key, None) for key in levers["prefix"])
    elif "moderation" in levers:
        is_made = not has.moderation or has.moderation.mode == "speculative"
    elif "rerank" in retrieval:
        is_made = not (has.retrieval and has.retrieval.rerank)
    elif retrieval:
        is_made = not has.retrieval
        if has.retrieval:
            levers["retrieval"] = {"candidates": max(retrieval["candidates"], has.retrieval.top_k)}
            if has.retrieval.candidates <= levers["retrieval"]["candidates"]:
                raise EditError("The rule already asks for few candidates.")
    else:
        (key,) = levers
        is_made = bool(getattr(has, key))
        if is_made and key in ("route", "trim"):
            raise EditError(f"The rule has `{key}` already, and its settings are left to you.")
    if is_made:
        raise AlreadyMadeError("The policy has this change already.")
    return levers


def _trial(
    tried: list[str], levers: dict[str, Any], has: Levers, judge: str, share: float
) -> dict[str, Any]:
    if "rerank" in tried:
        tried = ["rerank"]  # retrieval itself stays as it is
    trial = {
        "levers": tried,
        "share": f"{share * 100:g}%",
        "compare": {"share": "20%", "judge": judge},
        "promote": True,
    }
    control = _control_values(levers, has)
    return trial | {"control": control} if control else trial


def _control_values(levers: dict[str, Any], has: Levers) -> dict[str, Any]:
    """The present values of levers that are on already, for the control arm to keep."""
    if "max_tokens" in levers and (has.max_tokens or has.max_structured_tokens):
        kept = ("max_tokens", "max_structured_tokens")
        return {key: getattr(has, key) or False for key in kept if key in levers}
    if "max_effort" in levers and has.max_effort:
        return {"max_effort": has.max_effort}
    if has.retrieval and "candidates" in levers.get("retrieval", ()):
        return {"retrieval": {"candidates": has.retrieval.candidates}}
    if has.retrieval and (rerank := has.retrieval.rerank) and "retrieval" in levers:
        was = rerank.model_dump(exclude_none=True) | {"timeout": f"{rerank.timeout:g}s"}
        return {"retrieval": {"rerank": was}}
    return {}


def small_model(file: PolicyFile, used: list[Model], speed: float, snapshot: Snapshot) -> str:
    """The fastest other model that was measured, or else one that the policy treats as small."""
    policy, rates = file.policy, defaultdict(list)
    for team in policy.team_names[:_MOST_TEAMS_ASKED]:
        for record in snapshot.sample(time.time() - 86400, math.inf, team, 100):
            if record.decode_tps:
                rates[record.model].append(record.decode_tps)
    in_use = {(model.backend.name, model.backend_name) for model in used}
    others = [
        model
        for model in policy.models.values()
        if (model.backend.name, model.backend_name) not in in_use
        and not re.search("embed|rerank|guard|moderat|whisper|tts", model.backend_name.lower())
    ]
    measured = {model.name: median(rates[model.name]) for model in others if model.name in rates}
    if measured and max(measured.values()) >= speed * _FASTER:
        return max(measured, key=measured.__getitem__)
    routed_to = {rule.levers.route.simple for rule in policy.rules if rule.levers.route}
    for model in others:
        sounds_small = _SOUNDS_SMALL.search(f"{model.name} {model.backend_name}".lower())
        if model.name not in measured and (model.name in routed_to or sounds_small):
            return model.name
    raise EditError("No model in the policy is known to be faster; list one under `models`.")
