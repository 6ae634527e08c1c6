"""Token counts as the backend reported them. None means unknown, never zero."""

from dataclasses import dataclass
from typing import Any, Final

from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, with_path

_USUAL_CACHED_FIELD: Final = "usage.prompt_tokens_details.cached_tokens"


@dataclass(slots=True)
class Usage:
    input: int | None = None  # the whole prompt, cached or not
    cached: int | None = None
    output: int | None = None  # reasoning included
    reasoning: int | None = None
    written: int | None = None  # to the cache, of the input


def count_at(document: Any, path: str) -> int | None:
    return _count(get_path(document, path))


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None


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


def responses_usage(usage: Any) -> Usage:
    return Usage(
        input=count_at(usage, "input_tokens"),
        cached=count_at(usage, "input_tokens_details.cached_tokens"),
        output=count_at(usage, "output_tokens"),
        reasoning=count_at(usage, "output_tokens_details.reasoning_tokens"),
        written=count_at(usage, "input_tokens_details.cache_write_tokens"),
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
    )
