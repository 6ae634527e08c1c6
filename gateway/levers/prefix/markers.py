"""Telling a provider's cache where the stable part of a prompt ends, and whose it is."""

import hashlib
from functools import lru_cache
from typing import Any, Final

from gateway.native.threads import interruptible
from gateway.plan import Plan
from gateway.policy.levers import Levers
from gateway.wire.content import estimate_tokens
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.request import Request
from gateway.wire.tools import is_function

SALT: Final = "cache_salt"  # the field, and its name among a plan's refused edits

# The field, its value, and how many a request may hold. OpenAI keeps its fourth for itself.
_STYLES: Final[dict[str, tuple[str, Json, int]]] = {
    "anthropic": ("cache_control", {"type": "ephemeral"}, 4),
    "openai": ("prompt_cache_breakpoint", {"mode": "explicit"}, 3),
}
# Thinking takes no marker.
_MARKABLE: Final = ("text", "input_text", "image", "document", "tool_use", "tool_result")
_HOLDERS: Final = ("content", "output", "tool_calls")  # the fields that may hold marked parts
_NAME_PREFIX: Final = "gateway-team-"
_MOST_CHARS_PER_TOKEN: Final = 8


def place_markers(plan: Plan[Conversation], history_end: int | None) -> int:
    """Mark the end of the system text, and of the item at `history_end`. Return how many."""
    request, profile = plan.request, plan.model.profile
    if profile.cache_markers is None:
        return 0
    field, marker, most = _STYLES[profile.cache_markers]
    opening = request.opening_length()
    theirs = _markers_in(
        [request.body.get("system"), request.tools, request.items[:opening]], field
    )
    later = _markers_in(request.items[opening:], field)
    if automatic := request.body.get(field):  # which stands for a marker on the last block
        later.append(automatic)
        history_end = None
    if any(isinstance(other, dict) and other.get("ttl") == "1h" for other in later):
        # A short-lived marker may not come before a long-lived one.
        marker, history_end = {**marker, "ttl": "1h"}, None
    placed, room = 0, most - len(theirs) - len(later)
    if room <= 0:
        return 0
    texts, minimum = request.system_texts(), profile.cache_min_tokens
    is_head_cacheable = prefix_reaches(request, texts, [], minimum)
    if is_head_cacheable:
        placed += mark_system(request, {field: marker})
    if room > placed and history_end is not None:
        history = request.items[opening : history_end + 1]
        if history and (is_head_cacheable or prefix_reaches(request, texts, history, minimum)):
            placed += _mark_item(request, history_end, {field: marker})
    return placed


def name_cache(plan: Plan[Request]) -> str | None:
    """Give the team a cache of its own, if the backend takes a name for one. Return the field."""
    field, body = plan.model.profile.cache_key_field, plan.request.body
    if field is None or (field != SALT and plan.request.api not in ("chat", "responses")):
        return None
    if field in plan.refused_edits:
        return None
    if body.get(field) is None or field == SALT:
        body[field] = _cache_name(plan.team, str(body.get(field) or "")[:256])
    return field


def name_cache_of_completion(plan: Plan[Request]) -> None:
    """A Completions prompt has nothing to rearrange, but its cache is named too."""
    if plan.levers.prefix and plan.levers.prefix.cache_key and (field := name_cache(plan)):
        plan.decide("prefix", None, f"{field} names the team")


def asks_for_salt(levers: Levers) -> bool:
    return bool(levers.prefix and levers.prefix.cache_key)


def keep_salt(plan: Plan[Request]) -> None:
    """Keep each team's cache apart when the rest of the prefix lever has been taken back."""
    if plan.model.profile.cache_key_field == SALT:
        name_cache(plan)


def guard_salt(plan: Plan[Request]) -> None:
    """Stop a client from sending a salt that the gateway gave another team, under any rule."""
    salt = plan.request.body.get(SALT)
    if isinstance(salt, str) and salt.startswith(_NAME_PREFIX):
        plan.request.body[SALT] = _cache_name(plan.team, salt[:256])


@lru_cache(maxsize=4096)
def _cache_name(team: str, salt: str) -> str:
    return _NAME_PREFIX + hashlib.sha256(encode([team, salt])).hexdigest()[:32]


def prefix_reaches(
    request: Conversation, system_texts: list[str], history: list[Json], tokens: int
) -> bool:
    """Whether the tools, the system text and these turns are estimated to come to `tokens`.

    Below a model's minimum nothing is cached, and a marker only uses up one of the few allowed.
    """
    enough = tokens * _MOST_CHARS_PER_TOKEN
    characters = sum(len(text) for text in system_texts)
    if characters >= enough:
        return True
    texts = [encode(request.tools).decode(), *system_texts]
    characters += len(texts[0])
    for item in history:
        if characters >= enough:
            break
        texts.append(request.text_of_item(item))
        characters += len(texts[-1])
    return characters >= enough or sum(map(estimate_tokens, texts)) >= tokens


def _markers_in(entries: list[Any], field: str) -> list[Any]:
    """The client's own markers in turns or tools, down to those inside tool results."""
    found: list[Any] = []
    _collect_markers(entries, field, found)
    return found


def _collect_markers(value: Any, field: str, found: list[Any]) -> None:
    if isinstance(value, list):
        for entry in interruptible(value):
            _collect_markers(entry, field, found)
    elif isinstance(value, dict):
        if marker := value.get(field):
            found.append(marker)
        for key in _HOLDERS:
            if inner := value.get(key):
                _collect_markers(inner, field, found)


def mark_system(request: Conversation, marker: Json) -> bool:
    if opening := request.opening_length():
        return _mark_item(request, opening - 1, marker)
    if request.api != "messages":  # `instructions` is a bare string, with nowhere to put one
        return False
    if request.body.get("system"):
        marked = _marked(request.body["system"], marker, request.text_part)
        request.body["system"] = marked or request.body["system"]
        return marked is not None
    if (
        not request.tools
        or not is_function(last := request.tools[-1])
        or marker.keys() & last.keys()
    ):
        return False
    request.body["tools"] = [*request.tools[:-1], last | marker]
    return True


def _mark_item(request: Conversation, at: int, marker: Json) -> bool:
    """Mark the item, or the nearest of the few before it that can carry a marker."""
    items = request.items
    for place in range(at, max(at - 3, -1), -1):
        item = items[place]
        if request.api == "responses" and item.get("role") in (None, "assistant"):
            continue
        if _markers_in([item], next(iter(marker))):
            return False
        content = item["content"] if request.is_message(item) else None
        if marked := _marked(content, marker, request.text_part):
            request.set_items([*items[:place], {**item, "content": marked}, *items[place + 1 :]])
            return True
    return False


def _marked(content: Any, marker: Json, text_part: str) -> list[Json] | None:
    parts = [{"type": text_part, "text": content}] if isinstance(content, str) else content
    if not parts or parts[-1].get("type") not in _MARKABLE or parts[-1].get("text") == "":
        return None
    return None if marker.keys() & parts[-1].keys() else [*parts[:-1], parts[-1] | marker]
