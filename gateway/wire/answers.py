"""The visible answer in a whole reply, as one text that can be compared and checked."""

import contextlib
from typing import Any

from gateway.wire.content import is_text_part, text_of
from gateway.wire.jsoncodec import Json, decode, encode


def answer_in(document: Json) -> str:
    """Reasoning is left out. A tool call is a line of JSON without its id, which always differs."""
    if choices := document.get("choices"):
        message = choices[0].get("message") or {"content": choices[0].get("text")}
        pieces = [text_of(message.get("content")) or message.get("refusal")]
        pieces += [_call(call.get("function") or call) for call in message.get("tool_calls") or ()]
    else:
        pieces = [_piece(part) for part in document.get("output") or document.get("content") or ()]
    return "\n".join(filter(None, pieces))


def _piece(part: Json) -> str:
    if part.get("type") in ("function_call", "tool_use"):
        return _call(part)
    return text_of(part) if is_text_part(part) or part.get("type") == "message" else ""


def _call(call: Json) -> str:
    arguments: Any = call.get("arguments", call.get("input"))
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = decode(arguments)
    return encode({"name": call.get("name"), "arguments": arguments}).decode()
