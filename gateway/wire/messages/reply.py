"""A Messages reply."""

from typing import Any

from gateway.policy.profiles import Profile
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.messages.events import MessageAssembly, events_of, latest_usage
from gateway.wire.reply import Reply
from gateway.wire.sse import frame
from gateway.wire.usage import Usage, messages_usage

THINKING_BLOCKS = ("thinking", "redacted_thinking")


class MessagesReply(Reply):
    def __init__(self, profile: Profile, *, reassemble: bool, limit: int | None) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit)
        self._assembly = MessageAssembly() if reassemble else None
        self._reported: Json = {}
        self._open_blocks: set[int] = set()

    def document(self) -> Json:
        assert self._assembly
        return self._assembly.document()

    def _accept(self, event: Json, data: bytes | None) -> None:
        kind = event["type"]
        if kind == "content_block_delta":
            delta = event["delta"]
            if text := delta.get("text") or delta.get("partial_json"):
                self._saw_answer(text)
            elif thought := delta.get("thinking"):
                self._saw_reasoning(thought)
        elif kind == "content_block_start":
            self._open_block(event["index"], event["content_block"])
        elif kind == "content_block_stop":
            self._open_blocks.discard(event["index"])
        elif kind == "message_start":
            self._note_usage(event["message"].get("usage"))
        elif kind == "message_delta":
            self._note_usage(event.get("usage"))
            reason = event["delta"].get("stop_reason")
            self.finish_reason = "length" if reason == "max_tokens" else reason
        if self._assembly:
            self._assembly.add(event)
        framed = frame(data or encode(event), kind.encode())
        if kind == "message_stop":
            self.ended, self.last_frame = True, framed
        else:
            self.frames.append(framed)

    def _open_block(self, index: int, block: Json) -> None:
        self._open_blocks.add(index)
        if block["type"] in THINKING_BLOCKS:  # its text may be hidden, but it has begun
            self._saw_reasoning("")
        elif block["type"] != "text" or block.get("text"):
            self._saw_answer(block.get("text") or "")

    def _note_usage(self, usage: Json | None) -> None:
        self._reported = latest_usage(self._reported, usage)
        self.usage = messages_usage(self._reported)

    def _end_of_stream(self, *, announced: bool) -> None:
        if self.finish_reason is None:
            super()._end_of_stream(announced=announced)
        self._accept({"type": "message_stop"}, None)

    def _cut_off(self) -> None:
        for index in sorted(self._open_blocks):
            self._accept({"type": "content_block_stop", "index": index}, None)
        # The SDK requires a count, and the backend's never came.
        ending = {"stop_reason": "max_tokens", "stop_sequence": None}
        usage = {"output_tokens": self.text_size // 4}
        self._accept({"type": "message_delta", "delta": ending, "usage": usage}, None)
        self._accept({"type": "message_stop"}, None)
        self.usage = Usage(input=self.usage.input, cached=self.usage.cached)

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)
