"""What calls cost, and what each lever saved or added, in US dollars."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

import msgspec

from gateway.policy.prices import listed_prices
from gateway.records import measures
from gateway.records.record import Price, Record

# The names of the sums.
SPENT, EXTRA, PRICED, BY_LEVER = "spent", "spent_extra", "priced", "spent_by."

# What the providers charge in general, for a price that the table does not give.
_TIER_FACTORS: Final = {"fast": 2.0, "priority": 2.0, "flex": 0.5, "batch": 0.5}
_LONG_WRITE_FACTORS: Final = {"1h": 2.0, "12h": 2.5}  # of the price of input


class _Rates:
    """A model's prices, in dollars per million tokens."""

    def __init__(
        self,
        input: float,
        cached: float,
        written: float,
        output: float,
        written_for_an_hour: float | None = None,
    ) -> None:
        self.input, self.cached, self.written, self.output = input, cached, written, output
        self.written_for_an_hour = written_for_an_hour

    def of(self, tokens: int, cached: int = 0, output: int = 0, written: int = 0) -> float:
        fresh = max(0, tokens - cached - written)
        reading = fresh * self.input + cached * self.cached + written * self.written
        return (reading + output * self.output) / 1e6


def cost_sums(records: list[Record]) -> dict[str, float]:
    """The sums of cost for a rollup. A record with no price or no token count adds nothing."""
    sums: defaultdict[str, float] = defaultdict(float)
    for record in records:
        if not (rates := _rates_of(record)):
            continue
        spent, extra = _spent(record, rates)
        sums[SPENT] += spent
        sums[EXTRA] += extra
        sums[PRICED] += measures.is_request(record) and record.outcome in ("ok", "abandoned")
        if record.spent_on or record.hedged:
            sums[BY_LEVER + (record.spent_on or "hedge")] += extra
        for lever, amount in _lever_effects(record, rates):
            sums[BY_LEVER + lever] += amount
    return sums


def cost_of_record(record: Record) -> float:
    rates = _rates_of(record)
    return _spent(record, rates)[0] if rates else 0.0


def _rates_of(record: Record) -> _Rates | None:
    tokens = record.replayed_tokens[0] if record.replayed_tokens else _input_of(record)
    if tokens is None:
        return None
    # The price of long prompts goes by one call's length, not by a whole batch's.
    return _rates(record.price, record.at, tokens // (record.batch_size or 1), record.tier)


def _spent(record: Record, rates: _Rates) -> tuple[float, float]:
    """In all, and the part of that which no client asked for."""
    spent = 0.0 if record.replayed else _cost_of_call(record, rates)
    if record.hedged:  # the call that lost had read its input, and was closed
        extra = rates.of(_input_of(record) or 0)
        return spent + extra, extra
    return spent, spent if record.spent_on else 0.0


def costs_more_at(price: Price | None, records: list[Record]) -> bool:
    """Whether these calls would cost more at this price. With no price, a model costs nothing."""
    repriced = (msgspec.structs.replace(record, price=price) for record in records)
    return math.fsum(map(cost_of_record, repriced)) > math.fsum(map(cost_of_record, records))


def fast_tier_factor(record: Record) -> float | None:
    """How many times as much this call would cost on the fast tier, if the table lists one."""
    price, at, tokens = record.price, record.at, record.input_tokens or 0
    tiers = ("priority", "fast") if isinstance(price, str) else ()
    tier = next((tier for tier in tiers if listed_prices(str(price), at, tier)), None)
    usual, fast = (_rates(price, at, tokens, each) for each in (None, tier))
    if not (tier and usual and fast and (usual_cost := _cost_of_call(record, usual))):
        return None
    return _cost_of_call(record, fast) / usual_cost


def _input_of(record: Record) -> int | None:
    return record.unreported_tokens[0] if record.unreported_tokens else record.input_tokens


def _cost_of_call(record: Record, rates: _Rates) -> float:
    output = record.unreported_tokens[1] if record.unreported_tokens else record.output_tokens
    cached, written = record.cached_tokens or 0, record.cache_write_tokens or 0
    usual = rates.of(_input_of(record) or 0, cached, output or 0, written)
    return usual + _long_write_surcharge(record, rates)


def _long_write_surcharge(record: Record, rates: _Rates) -> float:
    lifetime, tokens = record.long_writes or ("", 0)
    if lifetime not in _LONG_WRITE_FACTORS:
        return 0
    listed = rates.written_for_an_hour if lifetime == "1h" else None
    return tokens * ((listed or rates.input * _LONG_WRITE_FACTORS[lifetime]) - rates.written) / 1e6


def _lever_effects(record: Record, rates: _Rates) -> Iterator[tuple[str, float]]:
    """What each lever added to the cost of the same tokens without it. A saving is negative."""
    if record.replayed_tokens:
        yield "cache", -rates.of(*record.replayed_tokens)
        return
    if asked := _rates(record.asked_price, record.at, record.input_tokens or 0, record.tier):
        moved_by = "budget" if "faster_model" in record.degraded else "fallback"
        lever = "route" if measures.was_routed(record) else moved_by
        yield lever, _cost_of_call(record, rates) - _cost_of_call(record, asked)
    if record.levers.get("speed") == "fast" and (
        usual := _rates(record.price, record.at, record.input_tokens or 0)
    ):
        yield "speed", _cost_of_call(record, rates) - _cost_of_call(record, usual)
    if record.long_writes and record.levers.get("cache_for", "skipped") != "skipped":
        yield "cache_for", _long_write_surcharge(record, rates)
    if record.trimmed_tokens:
        yield "trim", -rates.of(record.trimmed_tokens)
    if record.levers.get("prefix", "skipped") != "skipped":
        if cached := record.cached_tokens:
            yield "prefix", rates.of(cached, cached) - rates.of(cached)
        if written := record.cache_write_tokens:
            yield "cache_writes", rates.of(written, written=written) - rates.of(written)


def _rates(
    price: Price | None, at: float, input_tokens: int, tier: str | None = None
) -> _Rates | None:
    if isinstance(price, tuple) and not tier:
        return _Rates(float(price[0]), float(price[1]), float(price[2]), float(price[3]))
    listed: tuple[Any, ...] | None = None
    if tier and isinstance(price, str):
        listed = listed_prices(price, at, tier)
    factor = 1.0 if listed else _TIER_FACTORS.get(tier or "", 1.0)
    if not listed:
        listed = listed_prices(price, at) if isinstance(price, str) else price
    if listed is None or listed[0] is None:
        return None
    fresh, cached, written, output, *long = (_at_length(rate, input_tokens) for rate in listed)
    given = [fresh if rate is None else rate for rate in (fresh, cached, written)]
    return _Rates(*[(rate or 0.0) * factor for rate in (*given, output, *long)])


def _at_length(rate: Any, input_tokens: int) -> float | None:
    """Past the start of a tier, all of a call's tokens cost that tier's price."""
    if hasattr(rate, "tiers"):
        rate = [rate.base, *(tier.price for tier in rate.tiers if input_tokens > tier.start)][-1]
    return None if rate is None else float(rate)
