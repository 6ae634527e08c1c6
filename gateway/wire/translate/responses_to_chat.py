"""A Responses request as a Chat Completions request, or through Chat as a Messages request."""

from functools import partial
from typing import Any, Final

from gateway.errors import GatewayError
from gateway.native.threads import interruptible
from gateway.policy.profiles import Profile
from gateway.wire import reasoning
from gateway.wire.chat.request import ChatRequest
from gateway.wire.content import input_text, text_of
from gateway.wire.conversation import SYSTEM_ROLES
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path, without_path
from gateway.wire.request import expect, reading
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.responses.writer import ResponsesWriter, only_warms
from gateway.wire.tools import BUILT_INS
from gateway.wire.translate import chat_to_messages
from gateway.wire.translate.chat_to_messages import ChatAsMessages
from gateway.wire.translate.draft import Draft, DraftedRequest, markers, text_part
from gateway.wire.translate.fields import in_clients_words, present, untranslatable
from gateway.wire.translate.responses_tools import Toolbox, flat_name

HOW_TO_STORE: Final = (
    "Send the whole conversation each time, with store set to false, or have the operator set"
    " `store_responses: true` in the rule for these requests."
)

_SHARED: Final = """model stream temperature top_p user safety_identifier prompt_cache_key
    prompt_cache_retention prompt_cache_options""".split()
_NEEDS_OPENAI: Final = """background conversation prompt context_management moderation top_logprobs
    storage_routing access_programs""".split()
# These mean nothing to a backend that stores nothing and has no tools of its own.
_IDLE: Final = ("client_metadata", "background_options", "image")
_KNOWN: Final = ResponsesRequest.standard_fields.union(_NEEDS_OPENAI, _IDLE)
_CIPHERTEXT: Final = "gAAAAA"  # how every Fernet token begins
_NAMES: Final = {
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}


def translate(request: ResponsesRequest, profile: Profile) -> DraftedRequest:
    return _draft_of(request, profile, takes_links=False).fitted_to(profile)


def translate_for_messages(request: ResponsesRequest, profile: Profile) -> ChatAsMessages:
    """The request for a Messages backend, made by way of a draft in Chat's terms.

    The draft keeps what Chat has no place for and Anthropic has: signed thinking, files in a tool's
    result, and links to files.
    """
    draft = _draft_of(request, profile, takes_links=True)
    chat = ChatRequest(draft.body | {"messages": draft.whole_messages()})
    chat.body |= {"reasoning_effort": draft.effort, "max_tokens": draft.limit}
    try:
        translated = chat_to_messages.translate(chat, profile)
    except GatewayError as error:
        raise in_clients_words(error, draft.names) from None
    for name in translated.left_out:
        draft.leave_out(name)
    if only_warms(request.body):
        translated.body.setdefault("cache_control", {"type": "ephemeral"})
    thinks = reasoning.effort_in_force(translated.body, profile) != "none"
    if (
        get_path(request.body, "reasoning.summary")
        and profile.thinking_style == "adaptive"
        and thinks
    ):
        # The newer models show none of their thinking unless they are asked to.
        thinking = {"type": "adaptive", "display": "summarized"}
        translated.body["thinking"] = thinking | (translated.body.get("thinking") or {})
    translated.make_writer, translated.left_out = draft.make_writer, draft.left_out
    return translated


def _draft_of(request: ResponsesRequest, profile: Profile, *, takes_links: bool) -> Draft:
    """`takes_links` says that the backend fetches a file from its URL."""
    given = request.body
    _refuse_what_needs_openai(request)
    draft = Draft(present(given, *_SHARED), request.output_limit(), names=_NAMES)
    draft.take_extensions(given, _KNOWN)
    if only_warms(given):  # Anthropic takes a limit of 0, though not for a stream
        draft.limit, draft.body = 0, without_path(draft.body, "prompt_cache_options.prewarm")
        draft.body.pop("stream", None)
    toolbox = Toolbox(draft, profile)
    with reading("tools"):
        toolbox.add(request.tools, "tools")
    if given.get("instructions"):
        draft.say("system", [text_part(given["instructions"])])
    with reading("input"):
        _add_items(draft, request.items, toolbox, takes_links=takes_links)
    with reading("tool_choice"):
        toolbox.offer(given.get("tool_choice"), given.get("parallel_tool_calls"))
    updates = [item for item in request.items if item.get("type") == "configuration_update"]
    for options in (given, *updates):
        if options is not given and options.get("tools"):
            raise untranslatable("input", "a configuration_update that changes the tools")
        with reading("text"):
            _add_text_options(draft, options.get("text") or {})
        expect(options.get("reasoning"), "reasoning", dict)
        if (effort := get_path(options, "reasoning.effort")) is not None:
            draft.effort = str(effort)
    if given.get("service_tier") not in (None, "auto"):
        draft.body["service_tier"] = given["service_tier"]
    if given.get("truncation") == "auto":  # a prompt that is too long gets the backend's error
        draft.leave_out("truncation")
    draft.make_writer = partial(ResponsesWriter, given, request.restored_from, toolbox.by_name)
    return draft


def _refuse_what_needs_openai(request: ResponsesRequest) -> None:
    given = request.body
    if request.previous_response_id:
        raise untranslatable("previous_response_id", advice=HOW_TO_STORE)
    if name := next(filter(given.get, _NEEDS_OPENAI), None):
        advice = "For a job, send 'Prefer: respond-async'." if name == "background" else ""
        raise untranslatable(name, advice=advice)
    expect(given.get("include"), "include", list)
    if "message.output_text.logprobs" in (given.get("include") or ()):
        raise untranslatable("include", "a request for logprobs")
    if reasoning.is_pro(given):
        raise untranslatable("reasoning.mode", "'pro'")
    if reasoning.is_persistent(given):
        raise untranslatable("reasoning.experimental.persistent")


def _add_text_options(draft: Draft, options: Json) -> None:
    draft.body |= present(options, "verbosity")
    if not (wanted := options.get("format")):
        return
    if wanted["type"] == "text":
        draft.body.pop("response_format", None)
    elif wanted["type"] == "json_object":
        draft.body["response_format"] = {"type": "json_object"}
    elif wanted["type"] == "json_schema":
        schema = {"name": "answer", **present(wanted, "name", "description", "schema", "strict")}
        draft.body["response_format"] = {"type": "json_schema", "json_schema": schema}
    else:
        raise untranslatable("text.format.type", f"{wanted['type']!r:.40}")


# Input items


def _add_items(draft: Draft, items: list[Json], toolbox: Toolbox, *, takes_links: bool) -> None:
    for index, item in enumerate(interruptible(items)):
        kind, param = _kind_of(item), f"input[{index}]"
        tool = kind.removesuffix("_output").removesuffix("_call")
        if kind == "message":
            _add_message(draft, item, param, takes_links)
        elif kind in ("function_call", "custom_tool_call"):
            is_free_text = kind == "custom_tool_call"
            arguments = input_text({"input": item["input"]} if is_free_text else item["arguments"])
            name = flat_name(item["name"], item.get("namespace"))
            draft.call(item["call_id"], name, arguments or "{}", item)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            parts = _parts(item["output"], f"{param}.output", takes_links)
            draft.give_result(item["call_id"], parts)
        elif kind == "reasoning":
            text = text_of(item.get("content")) or text_of(item.get("summary"))
            draft.think(text, item.get("encrypted_content"), "input.reasoning")
        elif kind == "additional_tools":
            toolbox.add(item["tools"], f"{param}.tools")
        elif tool in BUILT_INS and tool != kind and item.get("execution") != "server":
            _add_built_in(draft, item, tool, toolbox, param)
        elif kind == "agent_message":
            _add_agent_message(draft, item, param, takes_links)
        elif kind == "current_time_reminder":
            draft.say("system", [text_part(f"Current time: {item['current_time']}")])
        elif kind == "item_reference":
            _pass_over_reference(draft, items, index)
        elif kind != "configuration_update":  # which is read with the request's own options
            raise untranslatable(param, f"an item of type {kind!r:.60}")


def _kind_of(item: Json) -> str:
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def _add_message(draft: Draft, item: Json, param: str, takes_links: bool) -> None:
    role = "system" if item["role"] in SYSTEM_ROLES else item["role"]
    if role not in ("system", "user", "assistant"):
        raise untranslatable(f"{param}.role", f"{role!r:.40}")
    parts = _parts(item["content"], f"{param}.content", takes_links)
    draft.say(role, [p for p in parts if p.get("text") != ""] if role == "assistant" else parts)


def _add_agent_message(draft: Draft, item: Json, param: str, takes_links: bool) -> None:
    """What one of Codex's agents says to another, such as a subagent's task.

    Codex labels the text as encrypted whichever model wrote it. Only OpenAI's really is.
    """
    content = []
    for part in item["content"]:
        sealed = part["encrypted_content"] if part["type"] == "encrypted_content" else None
        if sealed is not None and sealed.startswith(_CIPHERTEXT):
            raise untranslatable(param, "an agent's message that only OpenAI can decrypt")
        content.append(part if sealed is None else text_part(sealed))
    heading = text_part(f"Message from agent {item['author']} to agent {item['recipient']}:")
    draft.say("user", [heading, *_parts(content, f"{param}.content", takes_links)])


def _add_built_in(draft: Draft, item: Json, tool: str, toolbox: Toolbox, param: str) -> None:
    call_id = item.get("call_id") or item["id"]  # local_shell's output has only the second
    if not item["type"].endswith("_output"):
        draft.call(call_id, tool, input_text(item[BUILT_INS[tool].field]) or "{}", item)
    elif tool == "tool_search":
        found = {"tools_now_available": toolbox.add(item["tools"], f"{param}.tools")}
        draft.give_result(call_id, [text_part(encode(found).decode())])
    else:
        result = present(item, "status", "output") if tool == "apply_patch" else item["output"]
        draft.give_result(call_id, [text_part(input_text(result))])


def _pass_over_reference(draft: Draft, items: list[Json], index: int) -> None:
    """Drop a reference to an item that is not stored, if the conversation can do without it.

    The Vercel AI SDK sends such references by default. A tool loop can go on without the model's
    reasoning, or the words with which it announced a call.
    """
    item_id = items[index]["id"]
    following = (_kind_of(items[at]) for at in range(index + 1, min(index + 9, len(items))))
    next_kind = next((kind for kind in following if kind != "item_reference"), "")
    if not (
        item_id.startswith("rs_") or (item_id.startswith("msg_") and next_kind[-5:] == "_call")
    ):
        raise untranslatable(f"input[{index}]", "a reference to a stored item", HOW_TO_STORE)
    draft.leave_out("input.item_reference")


def _parts(content: Any, param: str, takes_links: bool) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        _part(part, f"{param}[{index}]", takes_links) | markers(part)
        for index, part in enumerate(interruptible(content))
    ]


def _part(part: Json, param: str, takes_links: bool) -> Json:
    match part["type"]:
        case "input_text" | "output_text" | "text":
            return text_part(part["text"])
        case "refusal":
            return text_part(part["refusal"])
        case "input_image" if part.get("image_url"):
            image = {"url": part["image_url"]}
            if (detail := part.get("detail")) in ("low", "high", "original"):
                image["detail"] = "low" if detail == "low" else "high"
            return {"type": "image_url", "image_url": image}
        case "input_image":
            raise untranslatable(param, "an image without an image_url", "Send its data as one.")
        case "input_file" if part.get("file_url") and not takes_links:
            raise untranslatable(f"{param}.file_url", advice="Send file_data.")
        case "input_file":
            link = {"file_data": part["file_url"]} if part.get("file_url") else {}
            return {
                "type": "file",
                "file": present(part, "file_data", "file_id", "filename") | link,
            }
        case "input_audio":
            return {"type": "input_audio", "input_audio": part["input_audio"]}
        case kind:
            raise untranslatable(param, f"a part of type {kind!r:.60}")
