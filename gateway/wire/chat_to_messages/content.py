"""Chat Completions messages and tools as the Messages API wants them."""

import hashlib
import re
from typing import Any

from gateway.errors import bad_field
from gateway.wire.conversation import SYSTEM_ROLES
from gateway.wire.jsoncodec import Json, decode

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


def split_messages(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """Return the system blocks, and turns that alternate between user and assistant."""
    system: list[Json] = []
    turns: list[Json] = []
    for index, message in enumerate(messages):
        blocks = _blocks_of(message, f"messages[{index}]")
        if blocks and "cache_control" in message:
            blocks[-1] = {**blocks[-1], **_marker(message)}
        role = "assistant" if message["role"] == "assistant" else "user"
        if message["role"] in SYSTEM_ROLES:
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return system, turns


def translate_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool  # one of Anthropic's own tools, written in its form
    function = tool["function"]
    schema = function.get("parameters") or {"properties": {}}
    return {
        "name": function["name"],
        **{key: function[key] for key in ("description", "strict") if function.get(key)},
        "input_schema": {"type": "object", **schema},
        **_marker(function),
        **_marker(tool),
    }


def _blocks_of(message: Json, param: str) -> list[Json]:
    blocks = _content_blocks(message.get("content"), param)
    if message["role"] == "tool":
        # A marker counts only on the outer block.
        markers = {key: value for block in blocks for key, value in _marker(block).items()}
        inner = [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
        content = message["content"] if isinstance(message.get("content"), str) else inner
        result = {"type": "tool_result", "tool_use_id": _call_id(message["tool_call_id"])}
        return [{**result, "content": content, **markers}]
    thinking = [
        {key: value for key, value in block.items() if key != "index"}
        for block in message.get("thinking_blocks") or ()
    ]
    return thinking + blocks + [_tool_use(call, param) for call in message.get("tool_calls") or ()]


def _content_blocks(content: Any, param: str) -> list[Json]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    blocks = [_block(part, param) for part in parts]
    # The API refuses blank text.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _block(part: Json, param: str) -> Json:
    match part["type"]:
        case "text" | "refusal" as kind:
            block = {"type": "text", "text": part[kind]}
        case "image_url":
            image = part["image_url"]
            url = image if isinstance(image, str) else image["url"]
            block = {"type": "image", "source": _source(url)}
        case "file" if part["file"].get("file_data"):
            block = {"type": "document", "source": _source(part["file"]["file_data"])}
        case "file" | "input_audio":
            raise bad_field(f"{param}.content", "holds audio or a file id, which Anthropic refuses")
        case _:
            return part
    return block | _marker(part)


def _source(url: str) -> Json:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _tool_use(call: Json, param: str) -> Json:
    function = call["function"]
    try:
        arguments = decode(function.get("arguments") or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise bad_field(f"{param}.tool_calls", "has arguments that are not a JSON object")
    use = {"type": "tool_use", "id": _call_id(call["id"]), "name": function["name"]}
    return {**use, "input": arguments, **_marker(call)}


def _call_id(given: str) -> str:
    """Other providers' ids may hold characters that Anthropic refuses."""
    if _CALL_ID.fullmatch(given):
        return given
    return "call_" + hashlib.sha256(given.encode(errors="replace")).hexdigest()[:24]


def _marker(source: Json) -> Json:
    return {"cache_control": source["cache_control"]} if source.get("cache_control") else {}
