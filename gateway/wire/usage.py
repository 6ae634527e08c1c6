"""Token counts, and how each API's `usage` object is read and written."""

import re
from dataclasses import dataclass
from typing import Any, Final

from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, with_path

_USUAL_CACHED_FIELD: Final = "usage.prompt_tokens_details.cached_tokens"

_TIER: Final = re.compile(r"[a-z_]{1,24}")
_STANDARD_TIERS: Final = ("default", "standard", "auto", "")


@dataclass(slots=True)
class Usage:
    """Token counts as the backend reported them. None means unknown, never zero."""

    input: int | None = None  # the whole prompt, cached or not
    cached: int | None = None
    output: int | None = None  # reasoning included
    reasoning: int | None = None
    written: int | None = None  # the part of the input that was written to the cache
    written_for_long: int | None = None  # the part of that which Anthropic keeps for an hour
    tier: str | None = None  # that served it, in the provider's own word, unless the standard one


def count_at(document: Any, path: str) -> int | None:
    return _count(get_path(document, path))


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None


def _tier(named: object) -> str | None:
    is_other = type(named) is str and named not in _STANDARD_TIERS
    return str(named) if is_other and _TIER.fullmatch(str(named)) else None


# Reading


def chat_usage(chunk: Json, cached_tokens_field: str) -> Usage:
    if not isinstance(given := chunk["usage"], dict):
        return Usage()
    usage = Usage(_count(given.get("prompt_tokens")), None, _count(given.get("completion_tokens")))
    if cached_tokens_field != _USUAL_CACHED_FIELD:
        usage.cached = count_at(chunk, cached_tokens_field)
    if usage.cached is None and (details := given.get("prompt_tokens_details")):
        usage.cached = count_at(details, "cached_tokens")
        usage.written = count_at(details, "cache_write_tokens")
    if details := given.get("completion_tokens_details"):
        usage.reasoning = count_at(details, "reasoning_tokens")
    usage.tier = _tier(chunk.get("service_tier"))
    return usage


def with_reasoning_counted(usage: Any) -> Any:
    """Add thinking tokens to `completion_tokens`, for a backend that leaves them out."""
    prompt, visible, total = (
        count_at(usage, name) or 0
        for name in ("prompt_tokens", "completion_tokens", "total_tokens")
    )
    reported = count_at(usage, "completion_tokens_details.reasoning_tokens") or 0
    missing = reported if reported > visible else total - prompt - visible
    if missing <= 0:
        return usage
    counts = {"completion_tokens": visible + missing, "total_tokens": prompt + visible + missing}
    return with_path(usage | counts, "completion_tokens_details.reasoning_tokens", missing)


def responses_usage(usage: Any, tier: object = None) -> Usage:
    return Usage(
        input=count_at(usage, "input_tokens"),
        cached=count_at(usage, "input_tokens_details.cached_tokens"),
        output=count_at(usage, "output_tokens"),
        reasoning=count_at(usage, "output_tokens_details.reasoning_tokens"),
        written=count_at(usage, "input_tokens_details.cache_write_tokens"),
        tier=_tier(tier),
    )


def messages_usage(usage: Any) -> Usage:
    """Anthropic's `input_tokens` leaves out what was read from or written to the cache."""
    fresh = count_at(usage, "input_tokens")
    cached = count_at(usage, "cache_read_input_tokens")
    written = count_at(usage, "cache_creation_input_tokens")
    return Usage(
        input=None if fresh is None else fresh + (cached or 0) + (written or 0),
        cached=cached,
        output=count_at(usage, "output_tokens"),
        reasoning=count_at(usage, "output_tokens_details.thinking_tokens"),
        written=written,
        written_for_long=count_at(usage, "cache_creation.ephemeral_1h_input_tokens"),
        tier=_tier(get_path(usage, "speed")),
    )


# Writing. Where an SDK requires a count that is unknown, the client gets 0 and the record nothing.


def as_chat_usage(usage: Usage) -> Json | None:
    if usage.input is None or usage.output is None:
        return None
    counts: Json = {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    }
    if usage.cached is not None:
        cache = {"cached_tokens": usage.cached, "cache_write_tokens": usage.written}
        counts["prompt_tokens_details"] = cache
    if usage.reasoning is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
    return counts


def as_responses_usage(usage: Usage) -> Json | None:
    if usage.input is None or usage.output is None:
        return None
    cache = {"cached_tokens": usage.cached or 0, "cache_write_tokens": usage.written or 0}
    return {
        "input_tokens": usage.input,
        "input_tokens_details": cache,
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning or 0},
        "total_tokens": usage.input + usage.output,
    }


def as_messages_usage(usage: Usage) -> Json:
    fresh = max((usage.input or 0) - (usage.cached or 0) - (usage.written or 0), 0)
    counts: Json = {"input_tokens": fresh, "output_tokens": usage.output or 0}
    if usage.cached is not None:
        counts["cache_read_input_tokens"] = usage.cached
    if usage.written:
        counts["cache_creation_input_tokens"] = usage.written
    if usage.reasoning is not None:
        counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning}
    return counts
