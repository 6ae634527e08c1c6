"""Whether a program will parse the answer, so that one which is cut off is of no use at all."""

from typing import Final

from gateway.wire.conversation import Conversation
from gateway.wire.paths import get_path
from gateway.wire.request import Generation, Request

# Chat, Responses and Messages, and then the beta field that Messages had first.
_FORMAT_TYPES: Final = (
    "response_format.type",
    "text.format.type",
    "output_config.format.type",
    "output_format.type",
)
# A bare schema, as llama.cpp and SGLang take it, and vLLM in its two spellings.
_SCHEMAS: Final = (
    "json_schema",
    "guided_json",
    "structured_outputs.json",
    "structured_outputs.json_object",
)
_ROOTS: Final = frozenset(path.partition(".")[0] for path in (*_FORMAT_TYPES, *_SCHEMAS))


def is_structured(request: Generation) -> bool:
    """Ask this of the client's request: a translation may put JSON mode into words."""
    return wants_json(request) or may_call_tool(request)


def wants_json(request: Generation) -> bool:
    body = request.body
    if not any(name in _ROOTS for name in body):
        return False
    has_format = any(get_path(body, path) not in (None, "text") for path in _FORMAT_TYPES)
    return has_format or any(get_path(body, path) not in (None, False) for path in _SCHEMAS)


def offers_tools(request: Request) -> bool:
    """Whatever `tool_choice` says, which may change within one conversation."""
    if not isinstance(request, Conversation):
        return False
    return bool(request.all_tools or any(map(request.body.get, ("functions", "mcp_servers"))))


def may_call_tool(request: Generation) -> bool:
    if not isinstance(request, Conversation):
        return False
    body = request.body
    if body.get("functions") and body.get("function_call") != "none":
        return True
    choice = body.get("tool_choice")
    if choice and (choice == "none" or get_path(choice, "type") == "none"):
        return False
    # Tools can also be kept at the provider: on a server or in a prompt.
    has_stored_prompt = "prompt" in body and get_path(body, "prompt.id")
    return bool(request.all_tools or body.get("mcp_servers") or has_stored_prompt)
