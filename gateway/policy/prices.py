"""The table of prices that ships with genai-prices. Nothing is downloaded.

It is large, so a server loads it only under a policy with a limit on spending.
"""

import functools
from datetime import UTC, datetime
from typing import Any

_KEYS = "input_mtok cache_read_mtok cache_write_mtok output_mtok cache_write_1h_mtok".split()
_STEP_S = 1800  # some prices depend on the time of day


def listed_prices(name: str, at: float, tier: str | None = None) -> tuple[Any, ...] | None:
    """For `provider/model`, in the order of `_KEYS`. None if it or the tier is not listed."""
    return _listed(name, int(at // _STEP_S) * _STEP_S, tier)


@functools.lru_cache(4096)
def _listed(name: str, at: int, tier: str | None) -> tuple[Any, ...] | None:
    from genai_prices.data_snapshot import get_snapshot

    provider, _, model = name.partition("/")
    try:
        _, found = get_snapshot().find_provider_model(model, None, provider, None)
    except LookupError:
        return None
    # The table names a tier under each provider's own field.
    context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier else {}
    variants = found.price_variants or ()
    if tier and not any(variant.when.items() <= context.items() for variant in variants):
        return None
    prices = found.get_prices(datetime.fromtimestamp(at, UTC), context)
    return tuple(getattr(prices, key, None) for key in _KEYS)
