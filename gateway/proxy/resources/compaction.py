"""/v1/responses/compact, which has a model seal a conversation into one short item."""

from gateway.levers.moderation.lever import ModerationLever
from gateway.levers.plan import Plan
from gateway.proxy.forwarding import fetch, note_usage, object_in
from gateway.proxy.ownership import Owners
from gateway.proxy.resources.screening import check_items, withhold_flagged
from gateway.proxy.responder import Responder
from gateway.upstream.dispatch import Dispatch
from gateway.wire.jsoncodec import encode
from gateway.wire.paths import objects_in
from gateway.wire.request import Request
from gateway.wire.responses.request import ResponsesRequest


async def compact(
    responder: Responder,
    plan: Plan[Request],
    dispatch: Dispatch,
    owners: Owners,
    moderation: ModerationLever,
) -> None:
    """Moderation cannot read what has been sealed, so it has to come first."""
    exchange = responder.exchange
    await check_items(exchange, moderation, ResponsesRequest(plan.request.body))
    status, content = await fetch(exchange, plan, dispatch, "backend")
    document = object_in(content)
    note_usage(exchange.record, document.get("usage"))
    await owners.claim_items(exchange, items := objects_in(document.get("output")))
    if await withhold_flagged(exchange, moderation, items):
        content = encode(document)
    await responder.answer_json(status, content)
