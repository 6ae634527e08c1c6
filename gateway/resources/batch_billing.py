"""What a provider's batch costs its team.

The usage is known only when the batch has ended, up to a day later. Until then an estimate is held
against the team's limit on spending, which it could otherwise pass by any amount.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable

from gateway.core.exchange import Exchange
from gateway.limits.spend import SpendLimits
from gateway.policy.compiled import Backend, Model
from gateway.records.cost import cost_of_record
from gateway.records.record import Record, new_record
from gateway.resources.owner_index import BatchTerms, LinesVerdict
from gateway.resources.ownership import Owners
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path
from gateway.wire.usage import Usage, responses_usage

_ENDED = ("completed", "failed", "expired", "cancelled")


class BatchBilling:
    def __init__(
        self, owners: Owners, spending: SpendLimits, add_record: Callable[[Record], None]
    ) -> None:
        self._owners = owners
        self._spending = spending
        self._add_record = add_record

    @contextlib.asynccontextmanager
    async def holding(
        self, exchange: Exchange, lines: LinesVerdict, models: list[Model]
    ) -> AsyncIterator[BatchTerms]:
        """Hold the estimate for a new batch, or raise a 429 if the team has less than that left.

        The hold outlasts the block, unless that fails to create the batch.
        """
        guess = Usage(input=lines.input_tokens, output=lines.output_tokens)
        # OpenAI takes one model in a batch. Other servers do not say which of several used what.
        bills = [_bill(exchange, model, guess, lines.count) for model in models]
        dearest = max(bills, key=cost_of_record)
        hold = await self._spending.hold(exchange.team, cost_of_record(dearest))
        try:
            yield BatchTerms(dearest.model or "", lines.count, hold)
        except BaseException:
            self._spending.release(exchange.team, hold)
            raise

    async def charge_ended(self, exchange: Exchange, backend: Backend, batches: list[Json]) -> None:
        """Replace the estimate of each ended batch by its usage, once.

        The team cannot avoid a call that shows a batch as ended, since that is how it learns where
        its results are.
        """
        for batch in filter(_has_final_usage, batches):
            owner = await self._owners.mark_charged(exchange.team, str(batch.get("id")))
            if owner is None:
                continue
            terms = owner.terms or BatchTerms()
            # The batch itself has the backend's name for the model, under which it has no price.
            model = exchange.policy.served_by(backend, terms.model or _model_of(batch))
            usage = responses_usage(batch.get("usage"))
            self._spending.release(exchange.team, terms.hold)
            self._add_record(_bill(exchange, model, usage, terms.count))
            exchange.extra_tokens += (usage.input or 0) + (usage.output or 0)


def _has_final_usage(batch: Json) -> bool:
    """A batch that did some work and reports no usage stays charged at its estimate."""
    did_nothing = get_path(batch, "request_counts.completed") == 0
    return batch.get("status") in _ENDED and (isinstance(batch.get("usage"), dict) or did_nothing)


def _model_of(batch: Json) -> str:
    return str(batch.get("model") or "")[:256]


def _bill(exchange: Exchange, model: Model, usage: Usage, count: int) -> Record:
    record = new_record(time.time(), "/gateway/batch", exchange.record.policy)
    record.team, record.key, record.rule = exchange.team, exchange.record.key, exchange.record.rule
    record.model, record.backend = model.name or None, model.backend.name
    record.price, record.tier, record.batch_size = model.price, "batch", count
    record.input_tokens, record.output_tokens = usage.input or 0, usage.output or 0
    record.cached_tokens, record.cache_write_tokens = usage.cached, usage.written
    return record
