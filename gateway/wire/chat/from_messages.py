"""Writing a Chat Completions reply from the events of a Messages backend."""

from dataclasses import dataclass, replace
from typing import Any, Final

from gateway.policy.profiles import Profile
from gateway.wire.chat.writer import ChatOptions, TranslatedReply, WrittenCall
from gateway.wire.content import input_text
from gateway.wire.envelopes import failed_answer
from gateway.wire.jsoncodec import Index, Json
from gateway.wire.messages.reply import THINKING_BLOCKS, latest_known, plain_field, serving_model
from gateway.wire.messages.writer import events_of
from gateway.wire.reply import failure_in
from gateway.wire.sse import frame
from gateway.wire.tools import CustomInput
from gateway.wire.usage import messages_usage

# Any other reason is a failure, for which Chat Completions has no `finish_reason`.
_FINISH_REASONS: Final = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "compaction": "length",
    "server_timeout": "length",
}


@dataclass(slots=True)
class _Call:
    written: WrittenCall
    custom: CustomInput | None
    whole_input: str  # what the block opened with, which counts if no fragment follows


class ChatFromMessagesReply(TranslatedReply):
    """Reads Messages events, and passes each on to `ChatReply` as a chunk.

    Thinking streams as `reasoning_content`. Each finished block also comes whole, with its
    signature, in `thinking_blocks`, which the client sends back with the assistant's message.
    """

    def __init__(
        self, profile: Profile, options: ChatOptions, *, reassemble: bool, limit: int | None
    ) -> None:
        super().__init__(profile, options, reassemble=reassemble, limit=limit)
        self._reported: Json = {}
        # The open blocks, by their index in the Messages stream:
        self._thinking: dict[Index, tuple[Json, list[str]]] = {}
        self._calls: dict[Index, _Call] = {}
        self._thinking_count = self._call_count = 0
        self._unfinished_chars = 0  # of text, in a block that the model abandoned
        self._sent_half_a_call = False
        # For plain events: their field, and their block's index.
        self._plain_field = ""
        self._plain_block: Index = None

    def _accept(self, event: Json, data: bytes | None) -> None:
        match event["type"]:
            case "message_delta":
                self._reported = latest_known(self._reported, event.get("usage"))
                if (reason := event["delta"].get("stop_reason")) and not self.finish_reason:
                    self._finish(reason)
            case "message_stop":
                self._end_of_stream(announced=True)
            case _ if self.finish_reason:  # at a stop sequence: the rest is read for its usage
                self._saw_unknown(event.get("delta"))
            case "content_block_delta":
                self._extend_block(event["index"], event["delta"])
                if data and not self._stops:
                    self._expect_more_deltas(event["index"], event["delta"], data)
            case "message_start":
                self._start(event["message"])
            case "content_block_start":
                self._open_block(event["index"], event["content_block"])
            case "content_block_stop" if event.get("incomplete"):
                self._abandon_block(event["index"])
            case "content_block_stop":
                self._close_block(event["index"])

    def _start(self, message: Json) -> None:
        self._reported = latest_known(None, message.get("usage"))
        self.usage = replace(messages_usage(self._reported), output=None)
        self._begin(message["id"], message.get("model"))
        for index, block in enumerate(message.get("content") or ()):
            self._open_block(index, block)
            self._close_block(index)

    def _open_block(self, index: Index, block: Json) -> None:
        self._text_chars = 0
        if block["type"] in THINKING_BLOCKS:
            self._thinking[index] = (dict(block), [])
            self._saw_reasoning("")
            self._extend_block(index, block)
        elif block["type"] == "tool_use":
            self._open_call(index, block)
        elif model := serving_model(block):
            self._identity["model"] = model
            # The new model writes that block anew.
            if (answer := self.writer or self._assembly) and not self._options.stream:
                answer.forget_text(self._unfinished_chars)
        elif block.get("text"):
            self._emit_text(block["text"])
        self._unfinished_chars = 0

    def _open_call(self, index: Index, block: Json) -> None:
        custom = CustomInput() if block["name"] in self._options.custom_tools else None
        written = WrittenCall(self._call_count, is_custom=custom is not None)
        self._calls[index] = _Call(written, custom, input_text(block.get("input")) or "{}")
        self._release_held()
        self._emit(written.opening(block["id"], block["name"]))
        self._call_count += 1

    def _extend_block(self, index: Index, delta: Json) -> None:
        if text := delta.get("text"):
            self._emit_text(text)
        elif thought := delta.get("thinking"):
            self._thinking[index][1].append(thought)
            self._emit({"reasoning_content": thought})
        elif signature := delta.get("signature"):
            self._thinking[index][0]["signature"] = signature
        elif (arguments := delta.get("partial_json")) and index in self._calls:
            self._emit_input(self._calls[index], arguments)

    def _expect_more_deltas(self, index: Index, delta: Json, data: bytes) -> None:
        """Make this event the sample for plain events, if its text went out unchanged."""
        field = plain_field(delta)
        if field in ("text", "thinking"):
            empty: Json = {"content" if field == "text" else "reasoning_content": ""}
        elif field and (call := self._calls.get(index)) and not call.custom:
            empty = call.written.delta("")
        else:
            return
        self._plain_field, self._plain_block = field, index
        self._expect_more_as(empty, frame(data, b"content_block_delta"), field)

    def _keep_plain(self, texts: list[str]) -> None:
        super()._keep_plain(texts)
        if self._plain_field == "text":
            self._text_chars += sum(map(len, texts))
        elif self._plain_field == "thinking":
            self._thinking[self._plain_block][1].extend(texts)

    def _close_block(self, index: Index) -> None:
        if index in self._thinking:
            block, thoughts = self._thinking.pop(index)
            if thoughts:
                block["thinking"] = "".join(thoughts)
            if self._options.signed_thinking:
                self._emit({"thinking_blocks": [{"index": self._thinking_count, **block}]})
                self._thinking_count += 1
        elif (call := self._calls.pop(index, None)) and call.whole_input:
            self._emit_input(call, call.whole_input)

    def _abandon_block(self, index: Index) -> None:
        self._thinking.pop(index, None)
        self._unfinished_chars = self._text_chars
        if call := self._calls.pop(index, None):
            self._arguments[0].forget(call.written.index)
            self._sent_half_a_call = self._options.stream
            if (answer := self.writer or self._assembly) and not self._options.stream:
                answer.forget_call(call.written.index)

    def _finish(self, reason: Any) -> None:
        finish_reason = _FINISH_REASONS.get(reason)
        self.usage = messages_usage(self._reported)
        if finish_reason is None:
            message = f"The model's answer ended with '{reason}'. Discard it."
            raise failure_in(reason) or failed_answer(reason, message)
        if self._sent_half_a_call and finish_reason in ("stop", "tool_calls"):
            message = "The model left a tool call unfinished, which a stream cannot take back."
            raise failed_answer("incomplete_tool_call", message)
        self._release_held()
        self._emit({}, finish_reason)

    def _end_of_stream(self, *, announced: bool) -> None:
        if announced or self.finish_reason:
            self._emit_usage(messages_usage(self._reported))
        super()._end_of_stream(announced=announced)

    def _emit_input(self, call: _Call, text: Any) -> None:
        call.whole_input = ""
        self._emit(call.written.delta(call.custom.text_in(text) if call.custom else text))

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)
