"""Writing Messages events: for a reply that came whole, and for one translated from Chat."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Final

from gateway.wire.content import BYTES_PER_TOKEN
from gateway.wire.jsoncodec import Index, Json, decode, encode
from gateway.wire.output_limit import json_so_far
from gateway.wire.signatures import seal
from gateway.wire.sse import named_frame, text_template
from gateway.wire.usage import as_messages_usage
from gateway.wire.writer import Block, BlockWriter

# By the field that is streamed, the type of the delta that carries it.
_DELTA_TYPES: Final = {
    "text": "text_delta",
    "thinking": "thinking_delta",
    "signature": "signature_delta",
    "partial_json": "input_json_delta",
}
_TEXT_FIELDS: Final = ("text", "thinking", "signature")  # of a whole block
_FIELD_BY_KIND: Final = {
    "text": "text",
    "refusal": "text",
    "reasoning": "thinking",
    "call": "partial_json",
}
_NOT_ENDED: Final = {"stop_reason": None, "stop_sequence": None}


def message_start(message: Json) -> Json:
    return {"type": "message_start", "message": {**message, "content": [], **_NOT_ENDED}}


def block_start(index: Index, block: Json) -> Json:
    return {"type": "content_block_start", "index": index, "content_block": block}


def block_delta(index: Index, field: str, text: str) -> Json:
    delta = {"type": _DELTA_TYPES[field], field: text}
    return {"type": "content_block_delta", "index": index, "delta": delta}


def block_stop(index: Index) -> Json:
    return {"type": "content_block_stop", "index": index}


def message_delta(ending: Json, usage: object) -> Json:
    return {"type": "message_delta", "delta": ending, "usage": usage}


def message_stop() -> Json:
    return {"type": "message_stop"}


def events_of(message: Json) -> list[Json]:
    """The events that a whole message would have been streamed as."""
    events = [message_start(message)]
    for index, block in enumerate(message["content"]):
        texts = {field: block[field] for field in _TEXT_FIELDS if type(block.get(field)) is str}
        empty = block | dict.fromkeys(texts, "")
        if "input" in block:
            empty["input"], texts["partial_json"] = {}, encode(block["input"]).decode()
        events.append(block_start(index, empty))
        events += [block_delta(index, field, text) for field, text in texts.items()]
        events.append(block_stop(index))
    ending = {key: message.get(key) for key in _NOT_ENDED}
    if "stop_details" in message:
        ending["stop_details"] = message["stop_details"]
    return [*events, message_delta(ending, message.get("usage") or {}), message_stop()]


def tool_input(text: str, *, may_be_cut: bool = True) -> object:
    """Parse a call's arguments for the `input` of its block."""
    try:
        return json_so_far(text) if may_be_cut else decode(text)
    except ValueError:  # an empty input would have the tool run with its defaults
        return {"INVALID_JSON": text}


class MessagesWriter(BlockWriter):
    def __init__(
        self,
        request: Json,
        unsent_stops: list[str],
        tool_names: Mapping[str, str],
        estimate_input: Callable[[], int],
    ) -> None:
        """`request` is the client's body. `tool_names` has its names, where others were sent."""
        streams = request.get("stream") is True
        super().__init__(request.get("model"), streams=streams, stops=unsent_stops)
        self.is_silent = request.get("max_tokens") == 0
        self._id = f"msg_{secrets.token_hex(12)}"
        self._asked_stops = request.get("stop_sequences") or []
        self._tool_names = tool_names
        self._estimate_input = estimate_input
        self._template = b""  # of the open block's deltas

    def document(self) -> Json:
        content = [_whole(block, self._tool_names) for block in self.blocks]
        return self._message(content, self._how_it_ended(), self._usage())

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        identity = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, **ending, "usage": usage}

    def _how_it_ended(self) -> Json:
        kinds, matched = {block.kind for block in self.blocks}, None
        if self.ending == "length" or self.is_silent:
            reason = "max_tokens"
        elif self.ending == "content_filter" or "refusal" in kinds:
            reason = "refusal"
        elif "call" in kinds:
            reason = "tool_use"
        elif self.matched_stop in self._asked_stops:
            reason, matched = "stop_sequence", self.matched_stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched}

    def _usage(self) -> Json:
        usage = self.usage
        if usage.output is None:  # the SDKs require a count
            chars = sum(len(block.text) for block in self.blocks)
            usage = replace(usage, output=chars // BYTES_PER_TOKEN)
        if usage.input is None:
            usage = replace(usage, input=self._estimate_input())
        return as_messages_usage(usage)

    def _start(self) -> None:
        # Agents watch this count to know when to compact. Chat reports the true one last, so
        # `message_delta` then corrects it.
        estimate = {"input_tokens": self._estimate_input(), "output_tokens": 0}
        self._emit(message_start(self._message([], _NOT_ENDED, estimate)))

    def _open(self, block: Block) -> None:
        self._emit(block_start(block.index, _empty(block, self._tool_names)))
        delta = block_delta(block.index, _FIELD_BY_KIND[block.kind], "")
        self._template = text_template(named_frame(delta))

    def _extend(self, block: Block, text: str) -> None:
        self.frames.append(self._template % encode(text))

    def _close(self, block: Block) -> None:
        if block.kind == "reasoning":
            self._emit(block_delta(block.index, "signature", seal(block.state)))
        for citation in _citations(block):
            delta = {"type": "citations_delta", "citation": citation}
            self._emit({"type": "content_block_delta", "index": block.index, "delta": delta})
        self._emit(block_stop(block.index))

    def _finish(self) -> bytes:
        self._emit(message_delta(self._how_it_ended(), self._usage()))
        return named_frame(message_stop())

    def _emit(self, event: Json) -> None:
        self.frames.append(named_frame(event))


def _citations(block: Block) -> list[Json]:
    """Anthropic would refuse these in a later turn, so a seal marks them for removal."""
    return [
        {
            "type": "web_search_result_location",
            "url": link["url"],
            "title": link["title"],
            "cited_text": "",
            "encrypted_index": seal({}),
        }
        for link in block.citations
    ]


def _empty(block: Block, tool_names: Mapping[str, str]) -> Json:
    if block.kind == "call":
        name = tool_names.get(block.name, block.name)
        return {"type": "tool_use", "id": block.call_id, "name": name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole(block: Block, tool_names: Mapping[str, str]) -> Json:
    text, empty = block.text, _empty(block, tool_names)
    if block.kind == "reasoning":
        return empty | {"thinking": text, "signature": seal(block.state)}
    if block.kind != "call":
        return (
            empty | {"text": text} | ({"citations": _citations(block)} if block.citations else {})
        )
    given = tool_input(text, may_be_cut=block.is_cut) if text.strip() else {}
    return empty | {"input": given if isinstance(given, dict) else {"INVALID_JSON": text}}
