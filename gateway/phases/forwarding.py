"""Calls that generate no text, and so are passed on whole: embeddings, look-ups and the like."""

from urllib.parse import quote

from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.phases.ownership import Owner
from gateway.phases.relay import relay_unread
from gateway.policy.addresses import Address
from gateway.timing.timeline import now
from gateway.upstream.call import Call
from gateway.upstream.failures import adds_no_load, may_succeed_elsewhere, retry_after_s
from gateway.upstream.fleet import RETRY_SHARE, Fleet
from gateway.wire.jsoncodec import encode

_STAGES = {"embeddings": "embed", "moderations": "moderation", "messages": "tokenize"}


async def forward(exchange: Exchange, fleet: Fleet) -> None:
    """Try each replica in turn. There is no fallback: another model's embeddings would not do."""
    assert exchange.plan
    request, model = exchange.plan.request, exchange.plan.model
    body = encode(request.body | {"model": model.backend_name} if model.name else request.body)
    started, retries = now(), fleet.retries(model.backend)
    retries.earn(RETRY_SHARE)
    tried: list[Address] = []
    replica = fleet.replicas.choose(model, None, desperate=True)
    try:
        while replica:
            tried.append(replica)
            exchange.record.attempts = len(tried)
            call = Call(
                fleet.pool, model, replica, exchange.forwarded, exchange.plan.levers.connect_timeout
            )
            exchange.use(call)
            try:
                await call.open("POST", request.path, body)
                reply = await call.read_whole(fleet.settings.max_reply_size)
                fleet.replicas.health(model, replica).succeeded()
                break
            except GatewayError as error:
                call.close()
                if not may_succeed_elsewhere(error):
                    raise
                fleet.replicas.health(model, replica).failed(fleet.clock(), retry_after_s(error))
                replica = fleet.replicas.choose(model, None, tried)
                if replica is None or not (adds_no_load(error) or retries.spend()):
                    raise
    finally:
        exchange.timeline.stage(_STAGES[request.api], started)
    await exchange.answer_json(call.status, reply)


async def forward_to_owner(exchange: Exchange, fleet: Fleet, owner: Owner, path: str) -> None:
    scope = exchange.client.scope
    exchange.use(call := Call(fleet.pool, *owner.locate(exchange.policy), exchange.forwarded))
    await call.open(scope["method"], path, query=quote(scope["query_string"], safe="=&%+[],"))
    await relay_unread(exchange, call, fleet.settings.max_reply_size)
