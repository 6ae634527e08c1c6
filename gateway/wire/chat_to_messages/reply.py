"""Messages events as Chat Completions chunks."""

import time
from typing import Any

from gateway.policy.profiles import Profile
from gateway.wire.chat.reply import ChatReply
from gateway.wire.jsoncodec import Json
from gateway.wire.messages.events import events_of, latest_usage
from gateway.wire.messages.reply import THINKING_BLOCKS
from gateway.wire.usage import messages_usage

_FINISH_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
}


class TranslatedReply(ChatReply):
    """Thinking streams as `reasoning_content`. Each finished block also comes whole, with its
    signature, in `thinking_blocks`, which the client sends back with the assistant's message.
    """

    translated = True

    def __init__(
        self, profile: Profile, *, reassemble: bool, limit: int | None, wants_usage: bool
    ) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit, wants_usage=wants_usage)
        self._identity: Json = {}
        self._reported: Json = {}
        # By the block's index in the Messages stream:
        self._thinking: dict[int, Json] = {}
        self._call_indexes: dict[int, int] = {}
        self._without_arguments: set[int] = set()

    def _accept(self, event: Json, data: bytes | None) -> None:
        match event["type"]:
            case "message_start":
                self._start(event["message"])
            case "content_block_start":
                self._open_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._extend_block(event["index"], event["delta"])
            case "content_block_stop":
                self._close_block(event["index"])
            case "message_delta":
                self._reported = latest_usage(self._reported, event.get("usage"))
                if reason := event["delta"].get("stop_reason"):
                    self._emit({}, _FINISH_REASONS.get(reason, "stop"))
            case "message_stop":
                super()._accept({**self._identity, "choices": [], "usage": self._usage()}, None)
                self._end_of_stream(announced=True)

    def _start(self, message: Json) -> None:
        self._reported = message.get("usage") or {}
        self._identity = {
            "id": message["id"],
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": message.get("model"),
        }
        self._emit({"role": "assistant", "content": ""})

    def _open_block(self, index: int, block: Json) -> None:
        if block["type"] in THINKING_BLOCKS:
            self._thinking[index] = {"index": len(self._thinking), **block}
            self._saw_reasoning("")
        elif block["type"] == "tool_use":
            self._call_indexes[index] = len(self._call_indexes)
            self._without_arguments.add(index)
            function = {"name": block["name"], "arguments": ""}
            self._emit_call(index, {"id": block["id"], "type": "function", "function": function})
        elif block.get("text"):
            self._emit({"content": block["text"]})

    def _extend_block(self, index: int, delta: Json) -> None:
        if text := delta.get("text"):
            self._emit({"content": text})
        elif thought := delta.get("thinking"):
            self._thinking[index]["thinking"] += thought
            self._emit({"reasoning_content": thought})
        elif signature := delta.get("signature"):
            block = self._thinking[index]
            block["signature"] = block.get("signature", "") + signature
        elif delta.get("partial_json") and index in self._call_indexes:
            self._without_arguments.discard(index)
            self._emit_call(index, {"function": {"arguments": delta["partial_json"]}})

    def _close_block(self, index: int) -> None:
        if index in self._thinking:
            self._emit({"thinking_blocks": [self._thinking[index]]})
        elif index in self._without_arguments:
            self._emit_call(index, {"function": {"arguments": "{}"}})

    def _emit_call(self, index: int, fragment: Json) -> None:
        self._emit({"tool_calls": [{"index": self._call_indexes[index], **fragment}]})

    def _emit(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        super()._accept({**self._identity, "choices": [choice]}, None)

    def _usage(self) -> Json | None:
        usage = messages_usage(self._reported)
        if usage.input is None or usage.output is None:
            return None
        chat: Json = {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
        }
        if usage.cached is not None:
            written = self._reported.get("cache_creation_input_tokens")
            chat["prompt_tokens_details"] = {
                "cached_tokens": usage.cached,
                "cache_write_tokens": written,
            }
        if usage.reasoning is not None:
            chat["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
        return chat

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)
