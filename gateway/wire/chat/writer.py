"""Writing a Chat Completions reply from the events of another API: what all such replies share."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.policy.profiles import Profile
from gateway.wire.chat.reply import ChatReply
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.sse import frame, text_template
from gateway.wire.stops import Stops
from gateway.wire.usage import Usage, as_chat_usage


@dataclass(slots=True)
class ChatOptions:
    """What the client asked for that the translated request does not say."""

    usage: bool = False
    stream: bool = False
    stops: Sequence[str] = ()  # those that the backend cannot take
    custom_tools: frozenset[str] = frozenset()
    # False where thinking would be bound to a prompt that the next request will not repeat.
    signed_thinking: bool = True


class WrittenCall:
    """Makes the deltas of one tool call."""

    def __init__(self, index: int, *, is_custom: bool) -> None:
        self.index = index
        self.is_custom = is_custom
        self._kind = "custom" if is_custom else "function"
        self._field = "input" if is_custom else "arguments"

    def opening(self, call_id: Any, name: Any) -> Json:
        call = {"id": call_id, "type": self._kind, self._kind: {"name": name, self._field: ""}}
        return {"tool_calls": [{"index": self.index, **call}]}

    def delta(self, text: Any) -> Json:
        return {"tool_calls": [{"index": self.index, self._kind: {self._field: text}}]}


class TranslatedReply(ChatReply):
    """A subclass reads its API's events, and emits the chunks that `ChatReply` then takes."""

    def __init__(
        self, profile: Profile, options: ChatOptions, *, reassemble: bool, limit: int | None
    ) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit, wants_usage=options.usage)
        self.is_edited, self._may_defer = True, False
        self._options = options
        self._stops = Stops(options.stops) if options.stops else None
        self._identity: Json = {}
        self._text_chars = 0  # that have been emitted, since a subclass last reset this
        self._template = b""  # of the chunks for plain events

    def _begin(self, reply_id: Any, model: Any) -> None:
        created = int(time.time())
        self._identity = {"id": reply_id, "object": "chat.completion.chunk", "created": created}
        self._identity["model"] = model
        self._emit({"role": "assistant", "content": ""})

    def _expect_more_as(self, empty_delta: Json, framed: bytes, field: str) -> None:
        """Make the event in `framed`, whose chunk was just emitted, the sample for plain events."""
        self._template = text_template(frame(encode(self._chunk(empty_delta))))
        self._expect_more_like(self._latest["choices"][0], framed, field)

    def _write_plain(self, frames: bytes, texts: list[str]) -> None:
        if self.writer:
            self.writer.add_texts(texts)
        else:
            for text in texts:
                self.frames.append(self._template % encode(text))

    def _emit_text(self, text: Any) -> None:
        stops = self._stops
        if stops:
            text = stops.before_stop(text)
        if text:
            self._text_chars += len(text)
            self._emit({"content": text})
        if stops and stops.matched is not None:
            chunk = self._chunk({}, "stop")
            if self.writer:  # under vLLM's name for it
                chunk["choices"][0]["stop_reason"] = stops.matched
            ChatReply._accept(self, chunk, None)

    def _release_held(self) -> None:
        if self._stops and (held := self._stops.take_held()):
            self._emit({"content": held})

    def _emit_usage(self, usage: Usage) -> None:
        if counts := as_chat_usage(usage):
            ChatReply._accept(self, {**self._identity, "choices": [], "usage": counts}, None)
            self.usage = usage  # which also says how it is billed

    def _emit(self, delta: Json, finish_reason: str | None = None) -> None:
        ChatReply._accept(self, self._chunk(delta, finish_reason), None)

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**self._identity, "choices": [choice]}
