"""A Chat Completions request as a Responses request."""

import hashlib
from collections.abc import Callable
from typing import Any, Final, Self

from gateway.errors import bad_field
from gateway.native.threads import interruptible
from gateway.policy.profiles import EFFORTS, Profile
from gateway.wire import reasoning
from gateway.wire.chat.from_responses import ENCRYPTED_FORMAT, ChatFromResponsesReply
from gateway.wire.chat.request import ChatRequest, choice_count, wants_usage
from gateway.wire.chat.writer import ChatOptions
from gateway.wire.content import input_text, text_of
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import with_path
from gateway.wire.reply import ChunkWriter, Reply
from gateway.wire.request import LIMIT_FIELDS, reading
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.translate.fields import present, untranslatable

_SHARED: Final = """model stream temperature top_p user safety_identifier metadata moderation store
    service_tier parallel_tool_calls prompt_cache_key prompt_cache_retention
    prompt_cache_options""".split()
_IMPOSSIBLE: Final = ("logprobs", "audio", "functions", "web_search_options")
# Responses has no such fields, and the answer may well be right without them.
_HINTS: Final = ("seed", "frequency_penalty", "presence_penalty", "logit_bias", "prediction")
_ANTHROPICS: Final = ("top_k", "cache_control")
_MARKER: Final = "prompt_cache_breakpoint"
_LONGEST_CALL_ID: Final = 64


def translate(chat: ChatRequest, profile: Profile) -> "ChatAsResponses":
    given = chat.body
    for name in _IMPOSSIBLE:
        if given.get(name) not in (None, False, []):
            raise untranslatable(name)
    if choice_count(given) > 1 or given.get("modalities") not in (None, [], ["text"]):
        raise untranslatable("n" if choice_count(given) > 1 else "modalities")
    known = ChatRequest.standard_fields.union(LIMIT_FIELDS, _ANTHROPICS, ("usage",))
    extensions = present(given, *[name for name in given if name not in known])
    # Chat stores nothing unless it is asked to.
    request = ChatAsResponses({"store": False} | present(given, *_SHARED) | extensions)
    request.fill_from(chat, profile)
    return request


def understands(chat: ChatRequest) -> bool:
    return all(tool.get("type") in ("function", "custom") for tool in chat.tools)


class ChatAsResponses(ResponsesRequest):
    """Levers see a Responses request; the client gets a Chat Completions reply."""

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        # Set for a Messages client, whose reply is translated once more.
        self.make_writer: Callable[[], ChunkWriter] | None = None
        self._options = ChatOptions()

    def fill_from(self, chat: ChatRequest, profile: Profile) -> None:
        """Add the fields whose form differs between the two APIs."""
        given, body = chat.body, self.body
        self._options = ChatOptions(wants_usage(given), chat.wants_stream)
        left_out = [name for name in (*_HINTS, "top_k") if given.get(name)]
        with reading("messages"):
            body["input"] = _items(given["messages"], profile)
        with reading("stop"):
            stop = given.get("stop") or []
            self._options.stops = [s for s in ([stop] if isinstance(stop, str) else stop) if s + ""]
        with reading("tools"):
            if chat.tools:
                body["tools"] = [_tool(tool) for tool in interruptible(chat.tools)]
        with reading("tool_choice"):
            if given.get("tool_choice"):
                body["tool_choice"] = _choice(given["tool_choice"])
        with reading("response_format"):
            if text := _text_options(given):
                body["text"] = text
        if profile.reasoning:
            body["include"] = ["reasoning.encrypted_content"]
        left_out += self._set_effort(given.get("reasoning_effort"), profile)
        thinks = reasoning.effort_in_force(self.body, profile) != "none"
        for name in profile.rejects + (profile.rejects_while_reasoning if thinks else ()):
            if self.body.pop(name, None) is not None:
                left_out.append(name)
        self.left_out = left_out
        if (limit := chat.output_limit()) is not None:
            limit = min(limit, profile.max_output_tokens or limit)
            self.set_output_limit(max(limit, self.lowest_limit), profile)

    def copy(self) -> Self:
        twin = super().copy()
        twin.left_out, twin.make_writer = self.left_out, self.make_writer
        twin._options = self._options
        return twin

    def reply(self, profile: Profile, *, reassemble: bool, limit: int | None) -> Reply:
        reassemble = reassemble and not self.make_writer  # a writer keeps the answer itself
        reply = ChatFromResponsesReply(profile, self._options, reassemble=reassemble, limit=limit)
        return reply.written_by(self.make_writer()) if self.make_writer else reply

    def _set_effort(self, effort: Any, profile: Profile) -> list[str]:
        """Ask for the nearest effort that the model has, and return what was left out."""
        if effort is None:
            return []
        if effort not in EFFORTS:
            raise bad_field("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        if profile.states_reasoning and not profile.reasoning:
            return [] if effort == "none" else ["reasoning_effort"]
        level = reasoning.highest_within(effort, profile)
        if level is None or (level == "none" and effort != "none"):
            level = reasoning.lowest_level(profile)
        self.body = with_path(self.body, "reasoning.effort", level) if level else self.body
        return []


def _items(messages: list[Json], profile: Profile) -> list[Json]:
    items: list[Json] = []
    custom_calls: set[str] = set()
    marks = profile.cache_markers == "openai"
    for index, message in enumerate(interruptible(messages)):
        role, param = message["role"], f"messages[{index}]"
        if role == "assistant":
            items += _answer(message, custom_calls)
        elif role == "tool":
            call_id = _call_id(message["tool_call_id"])
            kind = "custom_tool_call" if call_id in custom_calls else "function_call"
            output = _content(message.get("content"), param, marks)
            items.append({"type": f"{kind}_output", "call_id": call_id, "output": output})
        elif role in ("system", "developer", "user"):
            items.append({"role": role, "content": _content(message.get("content"), param, marks)})
        else:
            raise untranslatable(f"{param}.role", repr(role[:40]))
    return items


def _answer(message: Json, custom_calls: set[str]) -> list[Json]:
    items: list[Json] = []
    if text := text_of(message.get("content")) or message.get("refusal"):
        items.append({"role": "assistant", "content": text})
    for call in interruptible(message.get("tool_calls") or ()):
        call_id = _call_id(call["id"])
        if custom := call.get("custom"):
            custom_calls.add(call_id)
            fields = {"type": "custom_tool_call", "name": custom["name"], "input": custom["input"]}
        else:
            custom_calls.discard(call_id)
            function = call["function"]
            arguments = input_text(function.get("arguments")) or "{}"
            fields = {"type": "function_call", "name": function["name"], "arguments": arguments}
        items.append({**fields, "call_id": call_id})
    # OpenAI refuses reasoning that nothing follows.
    thoughts = [
        {"type": "reasoning", **present(detail, "id"), "summary": [], "encrypted_content": data}
        for detail in message.get("reasoning_details") or ()
        if items and detail.get("format") == ENCRYPTED_FORMAT and (data := detail.get("data"))
    ]
    return thoughts + items


def _call_id(given: str) -> str:
    if len(given) <= _LONGEST_CALL_ID:
        return given
    return f"call_{hashlib.sha256(given.encode(errors='replace')).hexdigest()[:24]}"


def _content(content: Any, param: str, marks: bool) -> str | list[Json]:
    if content is None or isinstance(content, str):
        return content or ""
    return [
        _part(part, f"{param}.content[{index}]") | (present(part, _MARKER) if marks else {})
        for index, part in enumerate(interruptible(content))
    ] or ""


def _part(part: Json, param: str) -> Json:
    match part["type"]:
        case "text":
            return {"type": "input_text", "text": part["text"]}
        case "image_url":
            image = part["image_url"]
            image = {"url": image} if isinstance(image, str) else image
            detail = image.get("detail") or "auto"
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case "file":
            file = present(part["file"], "file_data", "file_id", "filename")
            if "://" in file.get("file_data", "")[:16]:
                file = {"file_url": file["file_data"]}
            return {"type": "input_file", **file}
        case kind:
            raise untranslatable(param, f"a part of type {kind!r:.60}")


def _tool(tool: Json) -> Json:
    if tool["type"] == "function":
        function = tool["function"]
        schema = function.get("parameters") or {"type": "object", "properties": {}}
        # Unlike Chat, Responses makes a function strict unless it is told not to.
        details = {"parameters": schema, "strict": bool(function.get("strict"))}
        return {"type": "function", **present(function, "name", "description"), **details}
    if tool["type"] != "custom":
        return tool  # one of OpenAI's own tools, written in its form
    custom = present(tool["custom"], "name", "description", "format")
    if grammar := custom.get("format", {}).get("grammar"):
        custom["format"] = {"type": "grammar", **grammar}
    return {"type": "custom", **custom}


def _choice(given: Any) -> str | Json:
    if isinstance(given, str):
        return given
    kind = given["type"]
    if kind != "allowed_tools":
        return {"type": kind, "name": given[kind]["name"]}
    allowed = given[kind]
    return {"type": kind, "mode": allowed["mode"], "tools": list(map(_choice, allowed["tools"]))}


def _text_options(given: Json) -> Json:
    options = present(given, "verbosity")
    if wanted := given.get("response_format"):
        details = wanted["json_schema"] if wanted["type"] == "json_schema" else {}
        options["format"] = {"type": wanted["type"], **details}
    return options
