"""Levers that ask a provider for its own way to be faster: a fast tier, and fewer words."""

from gateway.plan import SKIPPED, Plan
from gateway.wire.conversation import Conversation
from gateway.wire.features import tier_field
from gateway.wire.paths import get_path, with_path


def ask_for_fast_tier(plan: Plan[Conversation]) -> None:
    request, asked, tier = plan.request, plan.origin.request, plan.model.profile.fast_tier
    if plan.levers.speed != "fast":
        return
    if any(each.body.get(tier_field(each)) not in (None, "auto") for each in (asked, request)):
        plan.decide("speed", None, "the client or `extra_body` has chosen a tier")
    elif tier is None:
        plan.decide("speed", SKIPPED, f"'{plan.model.name}' has no fast tier")
    else:
        request.body[tier_field(request)], plan.has_fast_tier = tier, True
        plan.decide("speed", "fast", f"the tier '{tier}' was asked for")


def ask_for_verbosity(plan: Plan[Conversation]) -> None:
    request, level = plan.request, plan.levers.verbosity
    if level is None:
        return
    path = "text.verbosity" if request.api == "responses" else "verbosity"
    if get_path(request.body, path) is not None:
        plan.decide("verbosity", None, "the client has chosen")
    elif not plan.model.profile.verbosity or request.api == "messages":
        plan.decide("verbosity", SKIPPED, f"'{plan.model.name}' has no such setting")
    else:
        request.body = with_path(request.body, path, level)
        plan.decide("verbosity", level, "the client left it unset")
