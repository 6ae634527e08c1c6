"""Cap: bound the answer's length, which bounds decode time."""

from gateway.levers.plan import Plan
from gateway.policy.levers import Levers
from gateway.policy.profiles import Profile
from gateway.records.record import Record
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation, Request
from gateway.wire.stray_limits import with_stray_limits_lowered
from gateway.wire.structured import is_structured


def cap_for(levers: Levers, request: Request) -> int | None:
    """The rule's cap for this request, as the client sent it."""
    has_cap = levers.max_tokens or levers.max_structured_tokens
    is_apart = has_cap and isinstance(request, Generation) and is_structured(request)
    return levers.structured_cap if is_apart else levers.max_tokens


def apply_cap(plan: Plan[Generation]) -> None:
    request, profile = plan.request, plan.profile
    cap = cap_for(plan.levers, plan.origin.request)
    if cap is None:
        return
    headroom = _reasoning_headroom(plan)
    room = f", plus {headroom} for reasoning" if headroom else ""
    if headroom and not _is_metered(request, profile):
        headroom, room = 0, ", reasoning included, since this call cannot be checked as it runs"
    ours = max(cap + headroom, request.lowest_limit)
    ours = min(ours, profile.max_output_tokens or ours)
    theirs = _clients_limit(request, profile)
    if headroom and (theirs is None or theirs > cap):
        plan.answer_limit = cap  # or headroom that reasoning leaves would go to a longer answer
    if theirs is not None and theirs <= ours:
        limit = theirs
        tag = str(cap) if plan.answer_limit else None
        plan.decide("cap", tag, f"the client's limit of {theirs} is within the rule's")
    else:
        limit, plan.limit_is_the_caps, plan.limit_is_ours = ours, True, theirs is None
        is_chosen = cap in (plan.levers.max_tokens, plan.levers.max_structured_tokens)
        plan.limit_is_default = plan.limit_is_ours and not is_chosen
        answer = "answer" if cap == plan.levers.max_tokens else "structured answer"
        plan.decide("cap", str(cap), f"the {answer} is limited to {cap} tokens{room}")
    plan.limit = limit
    request.set_output_limit(limit, profile)
    request.body = with_stray_limits_lowered(request.body, limit)
    # Servers that predate the newer field ignore it silently. Those that lack the older one say so.
    if "max_completion_tokens" in request.body and not profile.states_limit_fields:
        request.body["max_tokens"], plan.limit_is_doubled = limit, True


def note_structured(plan: Plan[Generation], record: Record) -> None:
    """A report advises a cap of their own where such answers were cut off by the plain one."""
    record.structured = is_structured(plan.origin.request)
    if record.structured and "cap" in plan.tags:
        record.plain_cap_on_structured = plan.levers.structured_cap == plan.levers.max_tokens


def ask_for_brevity(plan: Plan[Conversation]) -> None:
    """A cap cuts an answer off. This makes it likelier to end by itself."""
    if plan.levers.brevity:
        plan.request.append_system(plan.levers.brevity)
        plan.decide(
            "brevity", "asked", "the instruction is fixed, so it stays in the cached prefix"
        )


def _clients_limit(request: Generation, profile: Profile) -> int | None:
    """A limit of 0 asks some servers only to read the prompt, and others to write without end."""
    limit = request.output_limit()
    if limit != 0 or request.api == "messages" or profile.zero_limit == "nothing":
        return limit
    return None if profile.zero_limit == "unlimited" else 1


def _is_metered(request: Generation, profile: Profile) -> bool:
    """Whether the gateway can end the answer at the cap, although the backend may write more."""
    if request.body.get("background"):  # it runs on after a hang-up, and can be fetched whole
        return False
    # A whole reply is cut once it has come, which saves no time. So that is only for a model that
    # is known to reason, and would otherwise answer with nothing.
    return request.should_stream(profile) or (profile.reasoning and request.can_stream())


def _reasoning_headroom(plan: Plan[Generation]) -> int:
    """Reasoning spends the limit before the answer starts, so it gets an allowance of its own."""
    profile = plan.profile
    never_reasons = profile.states_reasoning and not profile.reasoning
    if never_reasons or not isinstance(plan.request, Conversation):
        return 0
    body = plan.request.body
    effort = reasoning.effort_in_force(body, profile)
    if effort == "none" and _must_get_room_at_once(plan.request, profile):
        effort = None
    if effort == "none":
        return 0
    budget = max(reasoning.budgets(body).values(), default=0)
    if plan.levers.reasoning_headroom:
        return plan.levers.reasoning_headroom
    if budget > 0:
        return min(budget, reasoning.BUDGETS["max"])
    # An effort is a tendency where a budget is a bound, hence twice as much.
    return min(2 * reasoning.BUDGETS[effort or "medium"], reasoning.BUDGETS["max"])


def _must_get_room_at_once(request: Generation, profile: Profile) -> bool:
    """Other requests are sent again, with headroom, if the model turns out to reason."""
    return not (profile.states_reasoning or profile.reasoning or may_start_over(request))


def may_start_over(request: Generation) -> bool:
    """A first try that gave no answer leaves nothing that matters, even if it is stored."""
    if not request.has_side_effects:
        return True
    unstored = request.copy()
    unstored.body.pop("store", None)
    return not unstored.has_side_effects
