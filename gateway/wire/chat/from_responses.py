"""Writing a Chat Completions reply from the events of a Responses backend."""

from typing import Any, Final

from gateway.policy.profiles import Profile
from gateway.wire.chat.writer import ChatOptions, TranslatedReply, WrittenCall
from gateway.wire.content import input_text, text_of
from gateway.wire.envelopes import backend_error, failed_answer
from gateway.wire.jsoncodec import Index, Json
from gateway.wire.paths import get_path
from gateway.wire.reply import failure_in
from gateway.wire.responses.writer import FINAL_EVENTS, events_of
from gateway.wire.sse import frame
from gateway.wire.usage import responses_usage

# OpenRouter's name for OpenAI's encrypted reasoning, which Chat clients already send back.
ENCRYPTED_FORMAT: Final = "openai-responses-v1"

_TEXT_FIELDS: Final = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}
_INPUT_DELTAS: Final = (
    "response.function_call_arguments.delta",
    "response.custom_tool_call_input.delta",
)
_CUT_SHORT: Final = {"max_output_tokens": "length", "content_filter": "content_filter"}


class ChatFromResponsesReply(TranslatedReply):
    """Reads Responses events, and passes each on to `ChatReply` as a chunk.

    Encrypted reasoning comes whole in `reasoning_details`, which the client sends back with the
    assistant's message.
    """

    def __init__(
        self, profile: Profile, options: ChatOptions, *, reassemble: bool, limit: int | None
    ) -> None:
        super().__init__(profile, options, reassemble=reassemble, limit=limit)
        self._calls: dict[Index, WrittenCall] = {}  # by their index in the output
        self._streamed: set[Index] = set()  # the items whose text came in deltas
        self._item_count = self._detail_count = 0
        self._text_before = 0  # the characters of earlier parts, which citations count from

    def _accept(self, event: Json, data: bytes | None) -> None:
        kind, index = event["type"], event.get("output_index")
        if kind in FINAL_EVENTS:
            self._finish(event["response"])
        elif kind == "error":
            raise backend_error(event)
        elif self.finish_reason:  # at a stop sequence: the rest is read for its usage
            self._saw_unknown(event.get("delta"))
        elif kind in _TEXT_FIELDS or kind in _INPUT_DELTAS:
            self._read_delta(kind, index, event.get("delta"), data)
        elif kind == "response.created":
            self._begin(event["response"].get("id"), event["response"].get("model"))
        elif kind == "response.output_item.added":
            self._open_item(index, event["item"])
        elif kind == "response.output_item.done":
            self._close_item(index, event["item"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self._emit({"reasoning_content": "\n\n"})

    def _read_delta(self, kind: str, index: Index, text: Any, data: bytes | None) -> None:
        if not text:
            return
        self._streamed.add(index)
        field = _TEXT_FIELDS.get(kind)
        if field == "content":
            self._emit_text(text)
        elif field:
            self._emit({field: text})
        else:
            self._emit(self._calls[index].delta(text))
        if data and not self._stops:
            empty = {field: ""} if field else self._calls[index].delta("")
            self._expect_more_as(empty, frame(data, kind.encode()), "delta")

    def _open_item(self, index: Index, item: Json) -> None:
        self._item_count += 1
        if item["type"] == "reasoning":
            self._saw_reasoning("")
        elif item["type"] in ("function_call", "custom_tool_call"):
            self._release_held()
            call = WrittenCall(len(self._calls), is_custom=item["type"] == "custom_tool_call")
            self._calls[index] = call
            self._emit(call.opening(item["call_id"], item["name"]))

    def _close_item(self, index: Index, item: Json) -> None:
        kind, is_whole = item["type"], index not in self._streamed
        if kind.endswith("_call") and index not in self._calls:
            self._open_item(index, item)
        if kind == "reasoning":
            if is_whole and (text := text_of(item.get("content")) or text_of(item.get("summary"))):
                self._emit({"reasoning_content": text})
            if item.get("encrypted_content"):
                self._emit({"reasoning_details": [self._detail_of(item)]})
        elif kind == "message":
            for part in item.get("content") or ():
                self._close_part(part, is_whole=is_whole)
        elif is_whole and (call := self._calls.get(index)):
            given = input_text(item.get("input" if call.is_custom else "arguments"))
            self._emit(call.delta(given))

    def _close_part(self, part: Json, *, is_whole: bool) -> None:
        text, start = part.get("text") or "", self._text_before
        self._text_before += len(text)
        if is_whole and text:
            self._emit_text(text)
        elif is_whole and part.get("refusal"):
            self._emit({"refusal": part["refusal"]})
        links = [a for a in part.get("annotations") or () if a.get("type") == "url_citation"]
        if links and not self.finish_reason:
            self._emit({"annotations": [_citation(link, start) for link in links]})

    def _detail_of(self, item: Json) -> Json:
        self._detail_count += 1
        return {
            "type": "reasoning.encrypted",
            "format": ENCRYPTED_FORMAT,
            "index": self._detail_count - 1,
            "id": item.get("id"),
            "data": item["encrypted_content"],
        }

    def _finish(self, response: Json) -> None:
        self.usage = usage = responses_usage(response.get("usage"), response.get("service_tier"))
        status = response.get("status")
        if status == "failed":
            raise backend_error(response.get("error"))
        if not self._identity:
            self._begin(response.get("id"), response.get("model"))
        if not (self._item_count or self._streamed):  # some servers announce no item
            for index, item in enumerate(response.get("output") or ()):
                self._close_item(index, item)
        reason = get_path(response, "incomplete_details.reason") or status
        if status in (None, "completed"):
            finish_reason = "tool_calls" if self._calls else "stop"
        elif reason in _CUT_SHORT:
            finish_reason = _CUT_SHORT[reason]
        else:
            message = f"The model's answer ended with '{reason!s:.40}'. Discard it."
            raise failure_in(reason) or failed_answer(str(reason)[:40], message)
        if not self.finish_reason:
            self._release_held()
            self._emit({}, finish_reason)
        self._emit_usage(usage)
        self._end_of_stream(announced=True)

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)


def _citation(link: Json, offset: int) -> Json:
    cited = {"url": link.get("url"), "title": link.get("title")}
    places = {name: (link.get(name) or 0) + offset for name in ("start_index", "end_index")}
    return {"type": "url_citation", "url_citation": cited | places}
