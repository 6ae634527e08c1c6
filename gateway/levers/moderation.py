"""Moderation: a flagged request never reaches the model."""

from collections.abc import Mapping
from typing import Any

from gateway.errors import GatewayError
from gateway.levers.plan import Plan
from gateway.policy.levers import Moderation
from gateway.upstream.services import ServiceError, Services
from gateway.wire.completions import CompletionsRequest
from gateway.wire.request import Generation

BLOCKED = "content_policy_violation"


async def moderate(
    plan: Plan[Generation], options: Moderation, services: Services, forwarded: Mapping[str, str]
) -> None:
    """Return if the request may go on, and raise if it may not."""
    try:
        categories = await _flagged_categories(plan, options, services, forwarded)
    except ServiceError as error:
        plan.decide("moderation", "timeout" if error.timed_out else "failed", str(error))
        if options.on_error == "block":
            message = f"The request could not be moderated ({error}), so it was not sent on."
            raise GatewayError(503, "moderation_unavailable", message) from None
        return
    if categories is not None:
        plan.decide("moderation", "flagged", "the moderation backend flagged the request")
        named = f" ({', '.join(categories)})" if categories else ""
        raise GatewayError(400, BLOCKED, f"The request was blocked by moderation{named}.")
    plan.decide("moderation", "passed", "nothing was flagged")


async def _flagged_categories(
    plan: Plan[Generation], options: Moderation, services: Services, forwarded: Mapping[str, str]
) -> list[str] | None:
    if isinstance(plan.request, CompletionsRequest) and plan.request.has_token_prompt():
        raise ServiceError("a prompt of token ids cannot be read")
    texts = plan.request.client_texts()
    if not texts:
        return None
    payload: dict[str, Any] = {"input": texts[0] if len(texts) == 1 else texts}
    if options.model:
        payload["model"] = options.model
    backend = plan.policy.unlisted_model(plan.policy.backends[options.backend or ""])
    reply = await services.post_to_backend(
        backend, "/moderations", forwarded, payload, options.timeout
    )
    try:
        results = reply["results"]
        if not results or any(type(result["flagged"]) is not bool for result in results):
            raise TypeError
        flagged = [result.get("categories") or {} for result in results if result["flagged"]]
        names = sorted({name for found in flagged for name, hit in found.items() if hit})
    except (KeyError, TypeError, AttributeError):
        raise ServiceError("its reply holds no verdict") from None
    return names if flagged else None
