"""Effort: a ceiling on reasoning. It never raises effort and never switches thinking on."""

from gateway.levers.plan import SKIPPED, Plan
from gateway.policy.profiles import EFFORTS, Effort, Profile
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation
from gateway.wire.paths import with_path

_rank = EFFORTS.index


def apply_effort(plan: Plan[Conversation]) -> None:
    ceiling = plan.levers.max_effort
    if ceiling is None:
        return
    request, profile = plan.request, plan.model.profile
    current = reasoning.effort_in_force(request.body, profile)
    if current is not None and _rank(_as_understood(current, profile)) <= _rank(ceiling):
        plan.decide("effort", None, f"effort {current} is within the ceiling")
    elif lowered := lower_effort(request, profile, current, ceiling):
        plan.decide("effort", lowered, f"lowered from {current or 'the default'} to {lowered}")
    elif current is None:
        plan.decide("effort", SKIPPED, "the effort in force is unknown; naming one could raise it")
    else:
        plan.decide("effort", SKIPPED, f"the model accepts nothing below {current} here")


def lower_effort(
    request: Conversation, profile: Profile, current: Effort | None, ceiling: Effort
) -> Effort | None:
    """Come as near to the ceiling as the model allows. Return the new effort, if it is lower."""
    target = reasoning.highest_within(ceiling, profile)
    if profile.tools_need_effort_none and request.api == "chat" and request.tools:
        target = reasoning.highest_within("none", profile)
        if target is None:
            return None
    levels, budgets = reasoning.levels(request.body), reasoning.budgets(request.body)
    # For a model that takes only a budget, `none` is all that is listed and would overshoot.
    if target == "none" and (ceiling == "none" or not budgets):
        reasoning.switch_off(request, profile)
        return target
    if current is None:
        return None
    if budgets:
        level = max(ceiling, "minimal", key=_rank)
        for path, size in budgets.items():
            if not 0 <= size <= reasoning.BUDGETS[level]:
                request.body = with_path(request.body, path, reasoning.BUDGETS[level])
        if not levels:
            return level if _rank(level) < _rank(current) else None
    if target in (None, "none"):
        target = next((effort for effort in EFFORTS[1:] if effort in profile.efforts), None)
    if target is None or _rank(target) >= _rank(current):
        return None
    for path, stated in (levels or {request.effort_field(profile): current}).items():
        if stated not in EFFORTS[: _rank(target)]:
            request.body = with_path(request.body, path, target)
    return target


def _as_understood(effort: Effort, profile: Profile) -> Effort:
    """A backend that lacks a level in the midst of its scale takes the next one up."""
    scale = [level for level in EFFORTS[1:] if level in profile.efforts]
    if scale and _rank(scale[0]) < _rank(effort) < _rank(scale[-1]):
        return next(level for level in scale if _rank(level) >= _rank(effort))
    return effort
