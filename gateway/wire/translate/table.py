"""The table of translations, which lets a client use a backend that speaks another API.

This module owns every question about the gap between the client's API and the backend's: whether
a backend can serve an API at all, whether one request can be translated, and what is sent in
its place. No other module asks which API a backend speaks.

Each plan has its own translation, made after the model is chosen and before the levers edit
it, so the levers see the backend's dialect. The translated request makes its own reader for the
reply, which speaks the client's dialect again. Errors are always rendered by the request
that the client sent.

A new translation is a module like `chat_to_messages` and one row of `TRANSLATIONS`.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Final

from gateway.errors import GatewayError
from gateway.policy.profiles import Api, Profile
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation
from gateway.wire.envelopes import as_too_long, is_too_long
from gateway.wire.features import has_unknown_inside
from gateway.wire.jsoncodec import Json
from gateway.wire.messages.request import MessagesRequest
from gateway.wire.paths import objects_in
from gateway.wire.request import Request
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.responses.writer import response_of
from gateway.wire.signatures import is_sealed_here
from gateway.wire.translate import (
    chat_to_messages,
    chat_to_responses,
    messages_to_chat,
    responses_to_chat,
)

_ANTHROPIC_VERSION: Final = "2023-06-01"


@dataclass(frozen=True, slots=True)
class Translation:
    translate: Callable[[Any, Profile], Request]
    """Make the backend's request from the client's, or raise a 400 that names the field."""
    understands: Callable[[Any], bool]
    """Whether the request holds nothing that `translate` would pass on without knowing it."""


def _is_all_known(request: Conversation) -> bool:
    return not has_unknown_inside(request)


# By the client's API and the backend's. Of two rows that a backend could use, the first wins.
TRANSLATIONS: Final[Mapping[tuple[Api, Api], Translation]] = {
    ("chat", "messages"): Translation(chat_to_messages.translate, chat_to_messages.understands),
    ("responses", "chat"): Translation(responses_to_chat.translate, _is_all_known),
    ("responses", "messages"): Translation(responses_to_chat.translate_for_messages, _is_all_known),
    ("messages", "chat"): Translation(messages_to_chat.translate, _is_all_known),
    ("chat", "responses"): Translation(chat_to_responses.translate, chat_to_responses.understands),
    ("messages", "responses"): Translation(messages_to_chat.translate_for_responses, _is_all_known),
}
# An API's other routes, such as the one that counts tokens, have no counterpart in another.
_TRANSLATED_PATHS: Final = ("/chat/completions", "/responses", "/messages")


def serves(profile: Profile, request: Request) -> bool:
    """Whether a backend can answer on this route, by itself or through a translation."""
    return request.api in profile.apis or (
        request.path in _TRANSLATED_PATHS and _translation(request, profile) is not None
    )


def is_redrafted(request: Request, profile: Profile) -> bool:
    """Whether the backend gets a request that was built anew, from only what the gateway knows."""
    return request.api != "chat" and _translation(request, profile) is not None


def for_backend(request: Request, profile: Profile, lacked_apis: Container[Api] = ()) -> Request:
    """The request in an API that the backend speaks, which is usually the request itself.

    `lacked_apis` are those that some backend lacks, so that earlier turns may have been translated.
    """
    if translation := _translation(request, profile):
        return translation.translate(request, profile)
    if request.api in lacked_apis and isinstance(request, ResponsesRequest | MessagesRequest):
        _remove_traces(request)
    return request


def can_express(request: Request, profile: Profile) -> bool:
    """Whether the request is sure to keep its meaning on a backend that the gateway chose."""
    if _translation(request, profile) is None:
        return request.api in profile.apis
    return exact_translation(request, profile) is not None


def exact_translation(request: Request, profile: Profile) -> Request | None:
    """The translated request, or None if there is none or it may not keep the meaning."""
    translation = _translation(request, profile)
    if translation is None:
        return None
    try:
        translated = translation.translate(request, profile)
    except GatewayError:
        return None
    return translated if translation.understands(request) else None


def error_for(api: Api, error: GatewayError, *, is_translated: bool) -> GatewayError:
    """A backend's error in the words of the client's API."""
    if (is_translated or api in ("messages", "responses")) and is_too_long(error):
        error = as_too_long(error, for_anthropics_client=api == "messages")
    if is_translated and api == "messages":  # Anthropic's clients know only its own `type`s
        error.original = {key: value for key, value in error.original.items() if key != "type"}
    return error


def default_headers(path: str, backend_kind: str) -> Mapping[str, str]:
    """Headers that a backend requires on this path, and that a client of another API lacks."""
    if path.startswith("/messages") or backend_kind == "anthropic":
        return {"anthropic-version": _ANTHROPIC_VERSION}
    return {}


def _translation(request: Request, profile: Profile) -> Translation | None:
    api, apis = request.api, profile.apis
    may_refuse_tools = profile.tools_need_effort_none or not profile.chat_tools
    if may_refuse_tools and "responses" in apis and _has_tools_that_chat_refuses(request, profile):
        apis = tuple([other for other in apis if other != "chat"])
    if api in apis:
        return None
    rows = TRANSLATIONS.items()
    return next((row for (ours, theirs), row in rows if ours == api and theirs in apis), None)


def _has_tools_that_chat_refuses(request: Request, profile: Profile) -> bool:
    """OpenAI's newer models reason with tools only on Responses."""
    if not (isinstance(request, Conversation) and request.tools):
        return False
    return not profile.chat_tools or reasoning.effort_in_force(request.body, profile) != "none"


def _remove_traces(request: Conversation) -> None:
    """Remove the seals and ids that a translation wrote in earlier turns.

    A backend of the client's own API would refuse them. A conversation returns to one whenever a
    fallback ends, or the router sends its next turn elsewhere.
    """
    clean = _clean_item if request.api == "responses" else _clean_turn
    items = request.items
    if (cleaned := list(map(clean, items))) != items:
        request.set_items([item for item in cleaned if item is not None])


def _clean_item(item: Json) -> Json | None:
    is_ours = "id" in item and response_of(item["id"]) is not None
    if item.get("type") == "reasoning":
        return None if is_ours or is_sealed_here(item.get("encrypted_content")) else item
    if not is_ours:
        return item
    if item.get("type") in (None, "item_reference") and "role" not in item:
        return None if item["id"].startswith("rs_") else item
    return {key: value for key, value in item.items() if key != "id"}


def _clean_turn(turn: Json) -> Json | None:
    if turn["role"] != "assistant" or type(content := turn.get("content")) is not list:
        return turn
    kept = [_clean_block(block) for block in content if not is_sealed_here(block.get("signature"))]
    return turn if kept == content else {**turn, "content": kept} if kept else None


def _clean_block(block: Json) -> Json:
    citations = objects_in(block["citations"]) if "citations" in block else []
    if any(is_sealed_here(citation.get("encrypted_index")) for citation in citations):
        return {key: value for key, value in block.items() if key != "citations"}
    return block
