"""A Messages request as a Chat Completions request, or through Chat as a Responses request."""

from functools import partial
from typing import Any, Final

from gateway.errors import GatewayError, bad_field
from gateway.native import allow_thread_switch
from gateway.native.threads import interruptible
from gateway.policy.profiles import Profile
from gateway.wire import reasoning
from gateway.wire.chat.request import ChatRequest
from gateway.wire.content import text_of
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.messages.request import MessagesRequest
from gateway.wire.messages.writer import MessagesWriter
from gateway.wire.paths import get_path, with_path
from gateway.wire.request import expect, reading
from gateway.wire.tools import is_function
from gateway.wire.translate import chat_to_responses
from gateway.wire.translate.chat_to_messages import opaque_id
from gateway.wire.translate.chat_to_responses import ChatAsResponses
from gateway.wire.translate.draft import (
    Draft,
    DraftedRequest,
    function_tool,
    markers,
    refuse_unless_ignored,
    text_part,
)
from gateway.wire.translate.fields import function_name, in_clients_words, present, untranslatable

_NEEDS_ANTHROPIC: Final = "container mcp_servers thread fallbacks inference_geo compaction".split()
_HINTS: Final = ("speed", "service_tier", "diagnostics", "user_profile_id", "workspace_id")
_KNOWN: Final = MessagesRequest.standard_fields.union(
    _NEEDS_ANTHROPIC, _HINTS, ("context_management", "output_format")
)
_NAMES: Final = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}
_MODES: Final = {"auto": "auto", "any": "required", "none": "none"}


def translate(request: MessagesRequest, profile: Profile) -> DraftedRequest:
    return _draft_of(request, profile).fitted_to(profile)


def translate_for_responses(request: MessagesRequest, profile: Profile) -> ChatAsResponses:
    """The request for a Responses backend, made by way of a draft in Chat's terms."""
    draft = _draft_of(request, profile)
    chat = ChatRequest(draft.body | {"messages": draft.whole_messages()})
    chat.body |= {"reasoning_effort": draft.effort, "max_tokens": draft.limit}
    try:
        translated = chat_to_responses.translate(chat, profile)
    except GatewayError as error:
        raise in_clients_words(error, draft.names) from None
    for name in translated.left_out:
        draft.leave_out(name)
    # Only on request, since OpenAI refuses summaries to an organisation that it has not verified.
    if get_path(request.body, "thinking.display") == "summarized" and profile.reasoning:
        translated.body = with_path(translated.body, "reasoning.summary", "auto")
    translated.make_writer, translated.left_out = draft.make_writer, draft.left_out
    return translated


def _draft_of(request: MessagesRequest, profile: Profile) -> Draft:
    given = request.body
    for name in _NEEDS_ANTHROPIC:
        if given.get(name) or (name == "compaction" and given.get(name) is not None):
            raise untranslatable(name)
    shared = present(given, "model", "stream", "temperature", "top_p", "top_k", "cache_control")
    draft = Draft(shared, request.output_limit(), names=_NAMES)
    draft.take_extensions(given, _KNOWN)
    with reading("tools"):
        tool_names = _add_tools(draft, request.tools, profile)
    with reading("system"):
        if given.get("system"):
            draft.say("system", _parts_of(draft, given["system"], "system"))
    with reading("messages"):
        for index, turn in enumerate(interruptible(request.items)):
            _add_turn(draft, turn, f"messages[{index}]")
    if request.items[-1]["role"] == "assistant" and not profile.continues_answers:
        advice = "If the server continues such a message, set continues_answers on its backend."
        raise untranslatable("messages", "ended by the start of an answer", advice)
    with reading("tool_choice"):
        _add_choice(draft, given.get("tool_choice"))
    with reading("output_config"):
        _add_output_options(draft, given)
    with reading("context_management"):
        _leave_out_hints(draft, given)
    expect(stops := given.get("stop_sequences"), "stop_sequences", list)
    if stops:
        draft.body["stop"] = stops
    if user := get_path(given, "metadata.user_id"):
        draft.body["user"] = opaque_id(str(user))
    estimate = partial(_estimated_input, request)
    draft.make_writer = partial(MessagesWriter, given, draft.unsent_stops, tool_names, estimate)
    return draft


def _estimated_input(request: MessagesRequest) -> int:
    """By size alone, since it is needed just as the first token waits to be sent."""
    return max(request.estimated_tokens(len(encode(request.body))), 1)


# Turns


def _add_turn(draft: Draft, turn: Json, param: str) -> None:
    role, said = turn["role"], []
    if role not in ("user", "assistant", "system"):
        raise untranslatable(f"{param}.role", repr(role[:40]))
    if turn.get("clear_at") not in (None, "never"):
        raise untranslatable(f"{param}.clear_at")
    for index, block in enumerate(interruptible(_blocks(turn.get("content")))):
        place = f"{param}.content[{index}]"
        match block["type"], role:
            case "thinking", "assistant":
                draft.think(block["thinking"], block.get("signature"), "messages.content.thinking")
            case "redacted_thinking", "assistant":
                draft.leave_out("messages.content.thinking")
            case "tool_use", "assistant":
                name, arguments = function_name(block["name"]), encode(block["input"]).decode()
                draft.call(block["id"], name, arguments, block)
            case "tool_result", "user":  # they go first, since Chat wants them next to the calls
                draft.give_result(block["tool_use_id"], _result(draft, block, place))
            case _:
                said += _parts(draft, block, place)
    if said:
        draft.say(role, said)


def _parts_of(draft: Draft, content: Any, param: str) -> list[Json]:
    blocks = enumerate(interruptible(_blocks(content)))
    return [part for at, block in blocks for part in _parts(draft, block, f"{param}[{at}]")]


def _blocks(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content or []


def _result(draft: Draft, block: Json, param: str) -> list[Json]:
    if block.get("status") == "running":
        raise untranslatable(f"{param}.status", "'running'")
    parts = _parts_of(draft, block.get("content"), f"{param}.content") or [text_part("")]
    if block.get("is_error") or block.get("status") == "failed":  # Chat has no field for it
        parts.insert(0, text_part("The tool call failed."))
    parts[-1] |= markers(block)
    return parts


def _parts(draft: Draft, block: Json, param: str) -> list[Json]:
    match block["type"]:
        case "text":
            parts = [text_part(block["text"])]
        case "image":
            parts = [{"type": "image_url", "image_url": {"url": _url(block["source"], param)}}]
        case "document":
            parts = _document(draft, block, param)
        case "search_result":
            parts = [
                text_part(f"{block['title']} ({block['source']})\n{text_of(block['content'])}")
            ]
        case "tool_reference":  # deferred tools are sent too, as far as there is room
            draft.deferred.discard(name := str(function_name(block["tool_name"])))
            parts = [text_part(f"The tool {name} can now be called.")]
        case kind:
            raise untranslatable(param, f"a block of type {kind!r:.60}")
    if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
        draft.leave_out("messages.content.citations")
    if parts:
        parts[-1] |= markers(block)
    return parts


def _document(draft: Draft, block: Json, param: str) -> list[Json]:
    source = block["source"]
    heading = [text_part(block[key]) for key in ("title", "context") if block.get(key)]
    if source["type"] == "text":
        return [*heading, text_part(source["data"])]
    if source["type"] == "content":
        return heading + _parts_of(draft, source["content"], f"{param}.source.content")
    if source["type"] == "url":
        raise untranslatable(f"{param}.source", "a link to a document", "Send its data.")
    file = {"filename": block.get("title") or "document.pdf", "file_data": _url(source, param)}
    return [*heading[bool(block.get("title")) :], {"type": "file", "file": file}]


def _url(source: Json, param: str) -> str:
    if source["type"] == "base64":
        return f"data:{source['media_type']};base64,{source['data']}"
    if source["type"] == "url":
        return str(source["url"])
    raise untranslatable(f"{param}.source", f"of type {source['type']!r:.40}", "Send its data.")


# Tools and options


def _add_tools(draft: Draft, tools: list[Json], profile: Profile) -> dict[str, str]:
    """Return the client's names for the tools that had to be given shorter ones."""
    renamed = {}
    for index, tool in enumerate(interruptible(tools)):
        if not is_function(tool):
            refuse_unless_ignored(draft, tool, f"tools[{index}]", "messages", profile)
            continue
        if (name := function_name(tool["name"])) != tool["name"]:
            renamed[name] = tool["name"]
        if tool.get("defer_loading"):
            draft.deferred.add(str(name))
        function = function_tool(name, tool, tool.get("input_schema"))
        draft.body.setdefault("tools", []).append(function | markers(tool))
        if tool.get("input_examples"):
            draft.leave_out("tools.input_examples")
    return renamed


def _add_choice(draft: Draft, choice: Any) -> None:
    if not choice:
        return
    if choice["type"] not in ("auto", "any", "none", "tool"):
        raise bad_field("tool_choice.type", "must be auto, any, tool or none")
    if "tools" not in draft.body:  # Chat refuses a choice among no tools
        if choice["type"] in ("any", "tool"):
            raise bad_field("tool_choice", "requires a call, but there is no tool to call")
        return
    if choice["type"] == "tool":
        draft.deferred.discard(str(name := function_name(choice["name"])))
        draft.body["tool_choice"] = {"type": "function", "function": {"name": name}}
    else:
        draft.body["tool_choice"] = _MODES[choice["type"]]
    if choice.get("disable_parallel_tool_use"):
        draft.body["parallel_tool_calls"] = False


def _add_output_options(draft: Draft, given: Json) -> None:
    options = given.get("output_config") or {}
    if wanted := options.get("format") or given.get("output_format"):
        if wanted["type"] != "json_schema":
            raise untranslatable("output_config.format.type", f"{wanted['type']!r:.40}")
        schema = {"name": "answer", "schema": wanted["schema"]}
        if _is_strict(wanted["schema"]):
            schema["strict"] = True
        draft.body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if any(value is not None for key, value in options.items() if key not in ("format", "effort")):
        draft.leave_out("output_config")
    asked = present(given, "thinking", "output_config")
    stated = [options.get("effort"), *reasoning.turn_levels(given)][-1]
    if reasoning.switch(asked) is False:
        draft.effort = "none"
    elif stated is not None:
        draft.effort = str(stated)
    elif budget := reasoning.budgets(asked).get("thinking.budget_tokens"):
        draft.effort = reasoning.level_of(budget)
    # Adaptive thinking leaves it to the model, which is what naming no effort does on Chat.


def _is_strict(schema: object) -> bool:
    """OpenAI enforces a schema only if it is closed and has no optional property."""
    allow_thread_switch()
    if isinstance(schema, list):
        return all(map(_is_strict, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False
        or set(schema.get("required") or ()) != set(schema.get("properties") or ())
    ):
        return False
    return all(map(_is_strict, schema.values()))


def _leave_out_hints(draft: Draft, given: Json) -> None:
    for name in _HINTS:
        if given.get(name) not in (None, "auto", "standard", "standard_only"):
            draft.leave_out(name)
    for edit in get_path(given, "context_management.edits") or ():
        if not edit["type"].startswith("clear_"):  # the client would wait for its compaction
            raise untranslatable("context_management.edits", f"{edit['type']!r:.60}")
        draft.leave_out("context_management")
