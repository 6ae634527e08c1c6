"""Charging a request to its team: by estimate on arrival, and by the usage at the end."""

from typing import Final

from gateway.limits.limiter import Limiter
from gateway.proxy.exchange import After, Exchange
from gateway.records.timeline import now
from gateway.wire.request import Request
from gateway.wire.tokens import BYTES_PER_TOKEN

_BACKGROUND_TOKENS: Final = 4096  # for an answer that has no limit


async def charge_request(
    exchange: Exchange, request: Request, limiter: Limiter, *, is_sent_later: bool = False
) -> None:
    """Raises a 429 if the team is over a limit."""
    spec = exchange.policy.team_specs.get(exchange.team)
    if spec is None or spec.limits is None:
        return
    estimate, started = request.estimated_tokens(exchange.request_size), now()
    try:
        settle = await limiter.admit(f"team {exchange.team}", spec.limits, estimate)
    finally:
        exchange.timeline.worked(started)  # a wait for Redis is the gateway's doing

    def correct(ended: Exchange) -> None:
        record, call, attempt = ended.record, ended.call, ended.attempt
        reached_model = call is not None and 200 <= call.status < 300
        # A client that hangs up before the usage arrives has still had the text.
        relayed = attempt.reply.text_size // BYTES_PER_TOKEN if attempt else 0
        if attempt and request.body.get("background"):  # its usage comes when nobody is here
            relayed = max(relayed, attempt.reply.sent_limit or _BACKGROUND_TOKENS)
        used = (record.input_tokens or estimate) + (record.output_tokens or relayed)
        used += ended.extra_tokens
        settle(used if reached_model or is_sent_later or record.outcome == "abandoned" else 0)

    exchange.after(After.SHARE, correct)
