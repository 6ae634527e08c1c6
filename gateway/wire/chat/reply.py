"""A Chat Completions reply."""

from typing import Any, ClassVar

from gateway.policy.profiles import Profile
from gateway.wire.chat.assembly import ChatAssembly
from gateway.wire.chat.plain_chunks import PlainChunks
from gateway.wire.chat.tool_calls import ToolCallTracker
from gateway.wire.content import text_of
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path
from gateway.wire.reply import Reply
from gateway.wire.sse import frame
from gateway.wire.usage import chat_usage, with_reasoning_counted

_DONE = frame(b"[DONE]")
_OTHER_ANSWERS = ("refusal", "function_call.arguments", "audio.transcript")
_IDENTITY_FIELDS = ("id", "object", "created", "model")


class ChatReply(Reply):
    _object: ClassVar[str] = "chat.completion"

    def __init__(
        self,
        profile: Profile,
        *,
        reassemble: bool,
        limit: int | None,
        choices: int = 1,
        wants_usage: bool = False,
    ) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit, choices=choices)
        self._wants_usage = wants_usage
        self._assembly = ChatAssembly(self._object) if reassemble else None
        self._finished: dict[int, bool] = {}
        self._tool_calls: dict[int, ToolCallTracker] = {}
        self._latest: Json = {}
        self._plain = PlainChunks()

    def document(self) -> Json:
        assert self._assembly
        return self._assembly.document()

    def _accept(self, event: Json, data: bytes | None) -> None:
        self._latest = event
        choices: list[Json] = event.get("choices") or []
        for choice in choices:
            index = self._channel = choice.get("index") or 0
            if self._read_choice(choice):
                data = None
            if not choice.get("finish_reason"):
                self._finished.setdefault(index, False)
            elif self._finish_choice(index, choice):
                data = None
        has_usage = bool(event.get("usage"))
        if has_usage and self._read_usage(event):
            data = None
        if self._assembly:
            self._assembly.add(event)
        if has_usage and not self._wants_usage:
            if not choices:
                return
            data = encode({key: value for key, value in event.items() if key != "usage"})
        elif data and len(choices) == 1 == self._choices and not (has_usage or self._assembly):
            delta = choices[0].get("delta") or {}
            is_plain = len(delta) == 1 and not choices[0].get("finish_reason")
            if is_plain and (text := delta.get("content")) and type(text) is str:
                self._plain.learn(data, text)
        self.frames.append(frame(data or encode(event)))

    def _take_unread(self, frames: bytes) -> int:
        texts, size = self._plain.opening(frames)
        if not size:
            return 0
        self._channel = 0
        if len(texts) == 1:
            self._saw_answer(texts[0])
        elif self._answer_meter or (self._meter and not self._meter.took_whole(texts)):
            return 0  # the answer may have to be cut between two of them
        else:
            self.text_size += len(text := "".join(texts))
            if self.texts is not None:
                self.texts.setdefault(0, []).append(text)
        self.frames.append(frames[:size])
        return size

    def _read_choice(self, choice: Json) -> bool:
        """Note the tokens in a choice, and return whether it had to be repaired."""
        delta = choice.get("delta")
        if not delta:
            return False
        if content := delta.get("content"):
            self._saw_answer(content if type(content) is str else text_of(content))
            if len(delta) == 1:
                return False
        for field in self.profile.reasoning_fields:
            if thought := delta.get(field):
                self._saw_reasoning(thought if type(thought) is str else "")
                break  # some servers send the same text under two names
        if delta.get("refusal") or delta.get("audio") or delta.get("function_call"):
            self._saw_answer(text_of([get_path(delta, path) for path in _OTHER_ANSWERS]))
        repaired = False
        for fragment in delta.get("tool_calls") or ():
            tracker = self._tool_calls.setdefault(choice.get("index") or 0, ToolCallTracker())
            repaired |= tracker.repair(fragment)
            self._channel = (choice.get("index"), fragment["index"])
            self._saw_answer(text_of(get_path(fragment, "function.arguments")))
        return repaired

    def _finish_choice(self, index: int, choice: Json) -> bool:
        self._finished[index] = True
        calls = self._tool_calls.get(index)
        misnamed = bool(
            calls
            and choice["finish_reason"] == "stop"
            and (calls.lacked_index or self.profile.tool_calls_end_with_stop)
        )
        if misnamed:
            choice["finish_reason"] = "tool_calls"
        if self.finish_reason != "length":  # one cut-off choice is what a report needs to see
            self.finish_reason = str(choice["finish_reason"])
        return misnamed

    def _read_usage(self, chunk: Json) -> bool:
        reported = chunk["usage"]
        if self.profile.usage_omits_reasoning:
            chunk["usage"] = with_reasoning_counted(reported)
        self.usage = chat_usage(chunk, self.profile.cached_tokens_field)
        for stage, path in self.profile.timings.items():
            if type(milliseconds := get_path(chunk, path)) in (int, float):
                self.backend_ms[stage] = milliseconds
        return chunk["usage"] is not reported

    def _end_of_stream(self, *, announced: bool) -> None:
        all_finished = sum(self._finished.values()) >= max(self._choices, len(self._finished))
        if not (all_finished or (announced and self._finished)):
            super()._end_of_stream(announced=announced)
        self.ended = True
        self.last_frame = _DONE

    def _cut_off(self) -> None:
        identity = {key: self._latest[key] for key in _IDENTITY_FIELDS if key in self._latest}
        choices = [self._closing_choice(i) for i, done in self._finished.items() if not done]
        if choices:
            ChatReply._accept(self, {**identity, "choices": choices}, None)
        self.ended = True
        self.last_frame = _DONE

    def _closing_choice(self, index: int) -> Json:
        return {"index": index, "delta": {}, "finish_reason": "length"}

    def _events_of(self, document: Any) -> list[Json]:
        chunk = {**document, "object": "chat.completion.chunk", "choices": []}
        answer = {key: value for key, value in chunk.items() if key != "usage"}
        answer["choices"] = [_as_delta(choice) for choice in document["choices"]]
        return [answer, chunk] if document.get("usage") else [answer]


def _as_delta(choice: Json) -> Json:
    delta = dict(choice["message"])
    for key in ("tool_calls", "thinking_blocks"):
        if delta.get(key):
            delta[key] = [{"index": index, **entry} for index, entry in enumerate(delta[key])]
    return {**{key: value for key, value in choice.items() if key != "message"}, "delta": delta}
