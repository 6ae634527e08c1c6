"""Cap: bound the answer's length, which bounds decode time."""

from gateway.levers.plan import Plan
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation


def apply_cap(plan: Plan[Generation]) -> None:
    cap = plan.levers.max_tokens
    if cap is None:
        return
    request, profile = plan.request, plan.model.profile
    headroom = _reasoning_headroom(plan)
    ours = max(cap + headroom, request.lowest_limit)
    ours = min(ours, profile.max_output_tokens or ours)
    theirs = request.output_limit()
    if headroom and (theirs is None or theirs > cap):
        plan.answer_limit = cap  # or headroom that reasoning leaves would go to a longer answer
    if theirs is not None and theirs <= ours:
        plan.limit = theirs
        tag = str(cap) if plan.answer_limit else None
        plan.decide("cap", tag, f"the client's limit of {theirs} is within the rule's")
    else:
        plan.limit, plan.limit_is_ours = ours, theirs is None
        room = f", plus {headroom} for reasoning" if headroom else ""
        plan.decide("cap", str(cap), f"the answer is limited to {cap} tokens{room}")
    request.set_output_limit(plan.limit, profile)


def ask_for_brevity(plan: Plan[Conversation]) -> None:
    """A cap cuts an answer off. This makes it likelier to end by itself."""
    if plan.levers.brevity:
        plan.request.append_system(plan.levers.brevity)
        plan.decide(
            "brevity", "asked", "the instruction is fixed, so it stays in the cached prefix"
        )


def _reasoning_headroom(plan: Plan[Generation]) -> int:
    """Reasoning spends the limit before the answer starts, so it gets an allowance of its own."""
    profile = plan.model.profile
    never_reasons = "reasoning" in profile.model_fields_set and not profile.reasoning
    if never_reasons or not isinstance(plan.request, Conversation):
        return 0
    body = plan.request.body
    effort = reasoning.effort_in_force(body, profile)
    if effort == "none":
        return 0
    budget = max(reasoning.budgets(body).values(), default=0)
    if plan.levers.reasoning_headroom:
        return plan.levers.reasoning_headroom
    if budget > 0:
        return min(budget, reasoning.BUDGETS["max"])
    # An effort is a tendency where a budget is a bound, hence twice as much.
    return min(2 * reasoning.BUDGETS[effort or "medium"], reasoning.BUDGETS["max"])
