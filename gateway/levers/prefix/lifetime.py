"""`prefix.cache_for`: asking for the provider's longer cache, in its own terms."""

from typing import Any

from gateway.plan import SKIPPED, Plan
from gateway.wire.conversation import Conversation
from gateway.wire.paths import get_path, with_path

# How long each lasts without being asked, in seconds. Up to that, a longer one only costs more.
_USUAL_S = {"1h": 300, "12h": 1800, "24h": 300}
_FIELDS = {"12h": "prompt_cache_options.ttl", "24h": "prompt_cache_retention"}
_MARKED = ("system", "tools", "messages", "content", "tool_calls")  # these may hold markers


def ask_for_longer_cache(plan: Plan[Conversation], wanted_s: float) -> None:
    request, longer = plan.request, plan.model.profile.longer_cache
    if longer is None or (longer == "12h" and request.api != "responses"):
        plan.decide("cache_for", SKIPPED, f"'{plan.model.name}' has no longer cache on this API")
    elif wanted_s <= _USUAL_S[longer]:
        plan.decide("cache_for", None, "the usual cache lasts as long")
    elif longer in _FIELDS:
        if get_path(request.body, _FIELDS[longer]) is None:
            request.body = with_path(request.body, _FIELDS[longer], longer)
            plan.decide("cache_for", longer, "the client left it unset")
    else:
        markers: list[Any] = []
        body = _with_markers_lengthened(request.body, markers)
        # A short-lived marker may not come before a long-lived one, so it is all of them or none.
        if any(get_path(marker, "ttl") not in (None, longer) for marker in markers):
            plan.decide("cache_for", None, "the client has chosen")
        elif markers:
            request.body = body
            plan.decide("cache_for", longer, "every cache marker asks for it")
        else:
            plan.decide("cache_for", None, "the request has no cache marker")


def _with_markers_lengthened(value: Any, found: list[Any]) -> Any:
    """A copy. The markers as they were are added to `found`."""
    if isinstance(value, list):
        return [_with_markers_lengthened(entry, found) for entry in value]
    if not isinstance(value, dict):
        return value
    inner = {key: _with_markers_lengthened(value[key], found) for key in _MARKED if key in value}
    if isinstance(marker := value.get("cache_control"), dict):
        found.append(marker)
        inner["cache_control"] = marker | {"ttl": "1h"}
    return value | inner
