"""Writing Responses events: for a reply that came whole, and for one translated from Chat.

A translated response gets an id from the gateway. Each item's id contains it, so an item that a
client sends back can be traced to its response.
"""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Any, Final

from gateway.errors import GatewayError
from gateway.wire.envelopes import TOO_LONG, failed_answer, openai_envelope
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.paths import get_path
from gateway.wire.signatures import seal
from gateway.wire.sse import named_frame, text_template
from gateway.wire.tools import BUILT_INS, CustomInput, Tool, free_text
from gateway.wire.usage import as_responses_usage
from gateway.wire.writer import Block, BlockWriter

FINAL_EVENTS: Final = (
    "response.completed",
    "response.incomplete",
    "response.cancelled",
    "response.failed",
)

_OUR_ID: Final = re.compile(r"[a-z]{2,4}_gw([0-9a-f]{32})(_\d{1,6})?")
# The request's fields that a response repeats, each with its default.
_ECHOED: Final[Json] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_REASONS: Final = {"length": "max_output_tokens", "content_filter": "content_filter"}
# A subject is a kind of block, or for a call the kind of its tool. Each has the name of its events,
# and the field in which the last of them gives the whole text.
_STREAMS: Final = {
    "text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "reasoning": ("response.reasoning_summary_text", "text"),
    "function": ("response.function_call_arguments", "arguments"),
    "custom": ("response.custom_tool_call_input", "input"),
}
_PART_SUBJECTS: Final[dict[object, str]] = {"output_text": "text", "refusal": "refusal"}


def response_of(given: object) -> str | None:
    """The response that this id names, or whose item it names, if the gateway made it."""
    found = _OUR_ID.fullmatch(given) if isinstance(given, str) else None
    return f"resp_gw{found[1]}" if found else None


def only_warms(request: Json) -> bool:
    return get_path(request, "prompt_cache_options.prewarm") is True


def _item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}{response_id.removeprefix('resp')}_{index}"


# The events


def response_event(stage: str, response: Json) -> Json:
    return {"type": f"response.{stage}", "response": response}


def failed_event(error: GatewayError, response: Json) -> Json:
    # OpenAI's SDKs raise only on an `error` at the top, and would otherwise end quietly.
    return response_event("failed", response) | openai_envelope(error)


def numbered(event: Json, sequence_number: int) -> Json:
    return {"type": event["type"], "sequence_number": sequence_number, **event}


def _item_event(stage: str, index: int, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}


class _TextEvents:
    """Makes the events of one text in an item: a part of its content, or a call's arguments."""

    def __init__(self, subject: str, item: Json, index: int, part_index: int = 0) -> None:
        self.has_part = subject not in ("function", "custom")
        self._subject = subject
        self._place: Json = {"item_id": item.get("id"), "output_index": index}
        if self.has_part:
            self._place["summary_index" if subject == "reasoning" else "content_index"] = part_index

    def part(self, stage: str, part: Json) -> Json:
        name = "reasoning_summary_part" if self._subject == "reasoning" else "content_part"
        return {"type": f"response.{name}.{stage}", **self._place, "part": part}

    def delta(self, text: Any) -> Json:
        return self._event("delta", "delta", text)

    def annotation(self, number: int, annotation: Json) -> Json:
        event = {"type": "response.output_text.annotation.added", **self._place}
        return {**event, "annotation_index": number, "annotation": annotation}

    def done(self, text: Any) -> Json:
        return self._event("done", _STREAMS[self._subject][1], text)

    def _event(self, stage: str, field: str, text: Any) -> Json:
        event = {"type": f"{_STREAMS[self._subject][0]}.{stage}", **self._place, field: text}
        if self._subject == "text":
            event["logprobs"] = []
        return event


# A response that came whole


def events_of(response: Json) -> list[Json]:
    """The events that a whole response would have been streamed as."""
    opening: Json = {**response, "status": "in_progress", "output": [], "usage": None}
    events = [response_event("created", opening)]
    for index, item in enumerate(response.get("output") or ()):
        events += _events_of_item(index, item)
    last = response_event(str(response.get("status")), response)
    events.append(last if last["type"] in FINAL_EVENTS else response_event("completed", response))
    return [numbered(event, number) for number, event in enumerate(events)]


def _events_of_item(index: int, item: Json) -> list[Json]:
    empty, inner = {**item}, []
    if item["type"] == "message":
        empty["content"] = []
        for part_index, part in enumerate(item["content"]):
            subject = _PART_SUBJECTS.get(part["type"], "")  # also the field that holds the text
            text = _TextEvents(subject, item, index, part_index)
            inner.append(text.part("added", {**part, subject: ""} if subject else part))
            if subject:
                inner += [text.delta(part[subject]), text.done(part[subject])]
            inner.append(text.part("done", part))
    elif item["type"] == "function_call":
        empty["arguments"] = ""
        text = _TextEvents("function", item, index)
        inner = [text.delta(item["arguments"]), text.done(item["arguments"])]
    return [_item_event("added", index, empty), *inner, _item_event("done", index, item)]


# A response that is translated from Chat


class ResponsesWriter(BlockWriter):
    def __init__(self, request: Json, restored_from: str | None, tools: Mapping[str, Tool]) -> None:
        """`request` is the client's body, and `tools` are its tools by their names as functions."""
        super().__init__(request.get("model"), streams=request.get("stream") is True)
        self._echoed: Json = {"previous_response_id": restored_from}
        for name, default in _ECHOED.items():
            self._echoed[name] = default if request.get(name) is None else request[name]
        self._tools = tools
        self.is_silent = only_warms(request)
        self._id = f"resp_gw{secrets.token_hex(16)}"
        self._created_at = int(time.time())
        self._sequence_number = -1
        # Of the open block:
        self._text: _TextEvents | None = None  # None if it streams no text
        self._template = b""  # of its deltas, which takes the sequence number and the text
        self._custom: CustomInput | None = None
        self._has_sent_text = False

    def document(self) -> Json:
        reason = _REASONS.get(self.ending or "")
        status = "incomplete" if reason else "completed" if self.ending else "in_progress"
        output = [self._item(block, is_done=True) for block in self.blocks if self._fits(block)]
        response = self._response(status, output)
        response["incomplete_details"] = {"reason": reason} if reason else None
        response["usage"] = as_responses_usage(self.usage)
        return response

    def failure_frame(self, error: GatewayError) -> bytes:
        # A response's own `error` takes only OpenAI's codes.
        codes = {429: "rate_limit_exceeded", 400: "invalid_prompt"}
        code = error.code if error.code == TOO_LONG else codes.get(error.status, "server_error")
        said = {"code": code, "message": error.message}
        return self._frame(failed_event(error, self._response("failed", []) | {"error": said}))

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "output": output,
            **self._echoed,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _tool(self, block: Block) -> Tool:
        return self._tools.get(block.name) or Tool("function", block.name)

    def _subject(self, block: Block) -> str:
        return self._tool(block).kind if block.kind == "call" else block.kind

    def _item(self, block: Block, *, is_done: bool) -> Json:
        return _item_of(block, self._tool(block), self._id, is_done=is_done)

    def _fits(self, block: Block) -> bool:
        """A built-in tool's item has no way to hold half a call."""
        return self._subject(block) not in BUILT_INS or not (block.is_cut or self.ending is None)

    def _start(self) -> None:
        response = self._response("in_progress", [])
        self._emit(response_event("created", response))
        self._emit(response_event("in_progress", response))

    def _open(self, block: Block) -> None:
        subject, self._text = self._subject(block), None
        if subject in BUILT_INS:
            return  # it is announced once it is whole
        item = self._item(block, is_done=False)
        self._emit(_item_event("added", block.index, item))
        if not block.pieces and block.kind == "reasoning":
            return
        text = self._text = _TextEvents(subject, item, block.index)
        if text.has_part:
            self._emit(text.part("added", _part_of(block, "")))
        self._custom, self._has_sent_text = CustomInput() if subject == "custom" else None, False
        template = text_template(named_frame(numbered(text.delta(""), 0)))
        self._template = template.replace(b'"sequence_number":0', b'"sequence_number":%d')

    def _extend(self, block: Block, text: str) -> None:
        if self._custom:
            text = self._custom.text_in(text)
        if text and self._text:
            self._has_sent_text = True
            self._sequence_number += 1
            self.frames.append(self._template % (self._sequence_number, encode(text)))

    def _close(self, block: Block) -> None:
        subject, self._custom = self._subject(block), None
        if block.is_cut and (subject == "custom" or subject in BUILT_INS):
            return  # Codex runs any call that is done, whatever its status, even half a script
        item = self._item(block, is_done=True)
        if subject in BUILT_INS:
            self._emit(_item_event("added", block.index, item | {"status": "in_progress"}))
        elif text := self._text:
            whole = item["input"] if subject == "custom" else block.text
            if subject == "custom" and not self._has_sent_text:
                self._extend(block, whole)
            for number, citation in enumerate(block.citations):
                self._emit(text.annotation(number, citation))
            self._emit(text.done(whole) | ({"name": item["name"]} if subject == "function" else {}))
            if text.has_part:
                self._emit(text.part("done", _part_of(block, whole)))
        self._emit(_item_event("done", block.index, item))

    def _finish(self) -> bytes:
        response = self.document()
        return self._frame(response_event(response["status"], response))

    def _emit(self, event: Json) -> None:
        self.frames.append(self._frame(event))

    def _frame(self, event: Json) -> bytes:
        self._sequence_number += 1
        return named_frame(numbered(event, self._sequence_number))


def empty_response(request: Json) -> Json:
    return {**ResponsesWriter(request, None, {}).document(), "status": "completed"}


def _part_of(block: Block, text: str) -> Json:
    if block.kind == "text":
        citations = block.citations if text else []
        return {"type": "output_text", "text": text, "annotations": citations, "logprobs": []}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": text}
    return {"type": "summary_text", "text": text}


def _item_of(block: Block, tool: Tool, response_id: str, *, is_done: bool) -> Json:
    """The item as it is announced, which is empty, or as it ends."""
    text = block.text if is_done else ""
    status = ("incomplete" if block.is_cut else "completed") if is_done else "in_progress"
    item: Json
    if block.kind == "reasoning":
        prefix, item = "rs", {"type": "reasoning", "summary": [_part_of(block, text)] * bool(text)}
        if is_done:
            item["encrypted_content"] = seal(block.state)
    elif block.kind != "call":
        content = [_part_of(block, text)] * is_done
        prefix, item = "msg", {"type": "message", "role": "assistant", "content": content}
    elif tool.kind in BUILT_INS:
        prefix, item = "tc", _built_in_call(block, tool.kind)
    elif tool.kind == "custom":
        prefix, item = "ctc", {"type": "custom_tool_call", "input": free_text(text)}
    else:
        prefix, item = "fc", {"type": "function_call", "arguments": text}
    if block.kind == "call":
        item["call_id"] = block.call_id
        if tool.kind not in BUILT_INS:
            item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if block.kind != "reasoning":
        item["status"] = status
    return {"id": _item_id(prefix, response_id, block.index), **item}


def _built_in_call(block: Block, kind: str) -> Json:
    built_in = BUILT_INS[kind]
    try:
        arguments = built_in.defaults | decode(block.text)
    except (ValueError, TypeError):
        arguments = None
    if arguments is None or not all(map(arguments.get, built_in.parameters["required"])):
        message = f"The model's call of '{kind}' does not have that tool's arguments. Discard it."
        raise failed_answer("malformed_tool_call", message)
    if kind == "apply_patch" and arguments["type"] != "delete_file":
        arguments.setdefault("diff", "")
    return {"type": f"{kind}_call", built_in.field: arguments, **built_in.constants}
