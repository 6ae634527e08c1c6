"""Keeping a batch from being a way round the team's rules and limits, or to another's objects."""

from gateway.errors import GatewayError, bad_field
from gateway.policy.compiled import rule_against_batches
from gateway.proxy.exchange import Exchange
from gateway.proxy.ownership import Lines, Owners
from gateway.wire.jsoncodec import Json
from gateway.wire.resources.batch_lines import BatchLines, writes_nothing
from gateway.wire.resources.ids import Named
from gateway.wire.usage import responses_usage

_ENDED = ("completed", "failed", "expired", "cancelled")


async def judge_lines(exchange: Exchange, owners: Owners, lines: BatchLines) -> Lines:
    """What is kept with an uploaded file, for the day that a batch is made of it."""
    if lines.fault:
        return Lines(lines.fault)
    try:
        await owners.check(exchange, lines.named, only_own=True)
    except GatewayError as error:
        if error.status != 404:
            raise
        return Lines(f"a line names what is not your team's. {error.message.rstrip('.')}")
    return Lines(generates=lines.generates)


async def check_batch(exchange: Exchange, owners: Owners, body: Json) -> None:
    """The backend runs a batch's lines by itself, where no lever can reach them."""
    if not writes_nothing(body, "endpoint"):
        _refuse_if_ruled(exchange)
    file_id = body.get("input_file_id")
    if not isinstance(file_id, str):
        raise bad_field("input_file_id", "must be a string")
    if sum(name.casefold() == "input_file_id" for name in body) > 1:
        raise bad_field("input_file_id", "must be given only once")
    lines = (await owners.own(exchange.team, Named("file", file_id, "input_file_id"))).lines
    if lines is None:
        problem = "must name a file that was posted to /v1/files with the purpose 'batch'"
        raise bad_field("input_file_id", f"{problem}, so that the gateway has read its lines")
    if lines.fault:
        raise bad_field("input_file_id", f"cannot be run as a batch: {lines.fault}")
    if lines.generates:
        _refuse_if_ruled(exchange)


async def charge_ended(exchange: Exchange, owners: Owners, batches: list[Json]) -> None:
    """A batch's tokens go into the record of the first call that shows them, and so count against
    the team's limit. The team needs such a call to learn where its results are.
    """
    record = exchange.record
    for batch in batches:
        has_usage = batch.get("status") in _ENDED and isinstance(batch.get("usage"), dict)
        if has_usage and await owners.take_charge(exchange.team, str(batch.get("id"))):
            usage = responses_usage(batch["usage"])
            record.input_tokens = (record.input_tokens or 0) + (usage.input or 0)
            record.output_tokens = (record.output_tokens or 0) + (usage.output or 0)


def _refuse_if_ruled(exchange: Exchange) -> None:
    if ruled := rule_against_batches(exchange.policy.rules, exchange.team):
        message = (
            f"A batch would get round the cap or moderation of your team's rule '{ruled.name}'."
            " Send each request with `Prefer: respond-async`, which keeps the rule."
        )
        raise GatewayError(403, "batch_not_allowed", message)
