"""Reading a reply of the Responses API, repairing its events, and reassembling its output."""

from typing import Any, Final

from xxhash import xxh3_128

from gateway.errors import GatewayError
from gateway.policy.profiles import Profile
from gateway.wire.content import input_text, text_of, texts_within, words_in
from gateway.wire.envelopes import backend_error, openai_envelope
from gateway.wire.jsoncodec import Index, Json, by_index, encode
from gateway.wire.output_limit import AT_THE_LIMIT, CallArguments, is_whole_json, marked_incomplete
from gateway.wire.paths import get_path
from gateway.wire.reply import Reply, failure_in
from gateway.wire.responses.writer import (
    FINAL_EVENTS,
    events_of,
    failed_event,
    numbered,
    response_event,
)
from gateway.wire.sse import frame, named_frame
from gateway.wire.usage import responses_usage

# Where each kind of delta goes: a field of its item, or of a part in one of the item's lists.
_ITEM_FIELDS: Final = {
    "response.function_call_arguments.delta": "arguments",
    "response.mcp_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
    "response.code_interpreter_call_code.delta": "code",
}
_PARTS: Final[dict[str, tuple[str, str, Json]]] = {
    "response.output_text.delta": ("content", "text", {"type": "output_text", "annotations": []}),
    "response.refusal.delta": ("content", "refusal", {"type": "refusal"}),
    "response.reasoning_text.delta": ("content", "text", {"type": "reasoning_text"}),
    "response.reasoning_summary_text.delta": ("summary", "text", {"type": "summary_text"}),
}
# What an item holds that spends no output tokens: a tool's findings, or a summary of reasoning.
_NOT_WRITTEN: Final = ("output", "outputs", "result", "results", "tools", "error", "summary")
_PLAIN_DELTAS: Final = frozenset(
    f"response.{name}.delta"
    for name in "output_text reasoning_text function_call_arguments custom_tool_call_input".split()
)


class _Positions:
    """Adds the indexes that llama.cpp's events lack and the SDKs' accumulators need."""

    def __init__(self) -> None:
        self._index_of: dict[object, int] = {}
        self._items = 0

    def fill_in(self, event: Json) -> bool:
        """Repair an event in place, and return whether it changed."""
        if "output_index" in event:
            return False
        if (response := event.get("response")) is not None:
            # At the end, an empty list would keep the SDK from using the items that it has seen.
            is_lacking = "output" not in response and event["type"] not in FINAL_EVENTS
            if is_lacking:
                response["output"] = []
            return is_lacking
        item_id = event["item"].get("id") if "item" in event else event.get("item_id")
        if event["type"] == "response.output_item.added":
            self._index_of[item_id] = self._items
            self._items += 1
        elif not ("item" in event or item_id):
            return False
        event["output_index"] = self._index_of.get(item_id, max(self._items - 1, 0))
        if "content_part" in event["type"] or "output_text" in event["type"]:
            event.setdefault("content_index", 0)
        return True


class _ResponseAssembly:
    """The output that a response's events have built so far.

    The final event should carry the whole response. This stands in where that event has no output,
    and where the gateway ends the response itself.
    """

    def __init__(self) -> None:
        self._items: dict[Index, Json] = {}
        # The text of the items that are not done: by item, and then by kind of delta and part.
        self._open: dict[Index, dict[tuple[str, object], list[str]]] = {}

    def fragments_for(self, delta_event: Json) -> list[str] | None:
        """The list that this event's text belongs in, or None if its item is not open."""
        if (texts := self._open.get(delta_event.get("output_index", 0))) is None:
            return None
        part = delta_event.get("content_index") or delta_event.get("summary_index") or 0
        return texts.setdefault((delta_event["type"], part), [])

    def add_item(self, index: Index, item: Json, *, is_done: bool) -> None:
        self._items[index] = item
        if is_done:
            self._open.pop(index, None)
        else:
            self._open[index] = {}

    def output(self, unfinished_status: str) -> list[Json]:
        return [self._item(index, unfinished_status) for index in sorted(self._items, key=by_index)]

    def _item(self, index: Index, unfinished_status: str) -> Json:
        if index not in self._open:
            return self._items[index]
        item, lists = {**self._items[index], "status": unfinished_status}, dict[str, list[Json]]()
        for (kind, _), fragments in self._open[index].items():
            if kind in _ITEM_FIELDS:
                item[_ITEM_FIELDS[kind]] = "".join(fragments)
            elif kind in _PARTS:
                name, field, empty = _PARTS[kind]
                lists.setdefault(name, []).append({**empty, field: "".join(fragments)})
        return item | lists


class _Repeats:
    """Tells new text from text that the stream has already given.

    A text comes in deltas, then in up to three `done` events, then in the final response. Any of
    these may be the first to hold it, and moderation should read it exactly once.
    """

    def __init__(self) -> None:
        self._streaming: dict[object, xxh3_128] = {}
        self._seen: set[bytes] = set()

    def add_delta(self, place: object, text: str) -> None:
        if place not in self._streaming:
            self._streaming[place] = xxh3_128()
        self._streaming[place].update(text.encode(errors="replace"))

    def new_in(self, output: object) -> list[str]:
        if not (texts := texts_within(output)):
            return []
        self._seen.update(digest.digest() for digest in self._streaming.values())
        by_digest = {xxh3_128(text.encode(errors="replace")).digest(): text for text in texts}
        new = [text for digest, text in by_digest.items() if digest not in self._seen]
        self._seen.update(by_digest)
        return new


class ResponsesReply(Reply):
    def __init__(
        self, profile: Profile, *, reassemble: bool, limit: int | None, background: bool = False
    ) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit)
        self._background = background
        self._assembly = _ResponseAssembly() if reassemble or limit is not None else None
        self._positions = _Positions()
        self._repeats = _Repeats()
        self._response: Json = {}  # as the backend last described it
        self._failed_event: Json | None = None
        self._sequence_number = -1
        self._streamed_items: set[object] = set()

    @property
    def has_begun(self) -> bool:
        # A background caller needs the id at once, to cancel or resume.
        return super().has_begun or (self._background and self.id is not None)

    def document(self) -> Json:
        self._catch_up()
        return self._with_output(self._response)

    def failure_event(self, error: GatewayError) -> Json:
        """The `response.failed` that ends this reply: the backend's own, if it sent one."""
        self._catch_up()
        if self._failed_event is None or not self.has_begun:
            return _failure_event(error, self._response, self._sequence_number + 1)
        # The error has been cleared of secrets, and the output has not passed moderation.
        said = {"code": error.code, **error.original, "message": error.message}
        response = {**self._response, "error": said}
        if self.texts is not None:
            response["output"] = []
        return {**self._failed_event, "type": "response.failed", "response": response}

    def _accept(self, event: Json, data: bytes | None) -> None:
        kind = event["type"]
        if kind == "error":
            raise backend_error(event)
        number = event.get("sequence_number")
        self._sequence_number = (
            number if number and type(number) is int else self._sequence_number + 1
        )
        if self._positions.fill_in(event):
            data = None
        fragments = None
        if kind.endswith(".delta"):
            fragments = self._read_delta(kind, event)
        elif kind in FINAL_EVENTS:
            self._finish(event, data)
            return
        elif response := event.get("response"):
            self._read_response(response)
        elif kind.startswith("response.output_item.") and event.get("item"):
            self._read_item(event["output_index"], event["item"], is_done=kind.endswith("done"))
        else:
            self._show_new(event)
        self.frames.append(frame(data or encode(event), kind.encode()))
        if data and kind in _PLAIN_DELTAS and event.get("delta") and self.texts is None:
            self._expect_plain(self.frames[-1], "delta", fragments)

    def _keep_plain(self, texts: list[str]) -> None:
        super()._keep_plain(texts)
        self._sequence_number += len(texts)

    def _read_delta(self, kind: str, event: Json) -> list[str] | None:
        """Return the assembly's list that the text was added to, if there is one."""
        if not (delta := event.get("delta")):
            return None
        index, is_text = event.get("output_index"), type(delta) is str
        self._streamed_items.add(index)
        fragments = self._assembly.fragments_for(event) if is_text and self._assembly else None
        if fragments is not None:
            fragments.append(delta)
        # A summary is not the reasoning itself, and audio is not text: neither spends the limit.
        is_counted = is_text and "summary" not in kind and "audio" not in kind
        if self.texts is not None and kind != "response.audio.delta":
            if is_text:
                part = event.get("content_index") or event.get("summary_index")
                self._repeats.add_delta((index, kind, part), delta)
            if not is_counted:
                self._show(kind, delta)
        if "reasoning" in kind:
            self._saw_reasoning(delta if is_counted else "")
        else:
            self._saw_answer(delta if is_counted else "")
        return fragments

    def _read_item(self, index: Index, item: Json, *, is_done: bool) -> None:
        kind = str(item.get("type"))
        if self._assembly:
            self._assembly.add_item(index, item, is_done=is_done)
        if kind.endswith("_call"):
            self._saw_answer("")
        if is_done and index not in self._streamed_items and (text := _written_in(item)):
            (self._saw_reasoning if kind == "reasoning" else self._saw_answer)(text)
            self._repeats.new_in([text])  # moderation has it already
        self._show_new(item)

    def _read_response(self, response: Json) -> None:
        self.id = str(response["id"]) if response.get("id") else self.id
        self._response = self.envelope = response
        self._show_new(response.get("output"))

    def _show_new(self, output: object) -> None:
        if self.texts is not None and (new := self._repeats.new_in(output)):
            self._show("whole", [*new, " "])  # the blank separates it from the next text

    def _finish(self, event: Json, data: bytes | None) -> None:
        self._read_response(response := event["response"])
        self.usage = responses_usage(response.get("usage"), response.get("service_tier"))
        if event["type"] == "response.failed" or response.get("status") == "failed":
            self._failed_event = event
            raise backend_error(response.get("error"))
        if response.get("status") == "completed" and self._hides_cut_off():
            response = self._response = marked_incomplete(self.document())
            event = {**event, "type": "response.incomplete", "response": response}
            self.is_edited, data = True, None
        if reason := get_path(response, "incomplete_details.reason") or response.get("status"):
            # Only a background response can have been cancelled by its own client.
            if not self._background and (failure := failure_in(reason)):
                self._fail(failure)
            self.finish_reason = "length" if reason == "max_output_tokens" else str(reason)
        self.ended, self.last_frame = True, frame(data or encode(event), event["type"].encode())

    def _hides_cut_off(self) -> bool:
        """Whether a response that claims to be complete was in fact cut off at its limit."""
        if self.profile.reports_incomplete:
            return False
        last = (self.document().get("output") or [{}])[-1]
        if last.get("type") == "function_call":
            arguments = CallArguments()
            arguments.add(0, input_text(last.get("arguments")))
            return arguments.were_cut(self.usage.output, self.sent_limit)
        reached = self.sent_limit is not None and self.usage.output == self.sent_limit
        return reached and not is_whole_json(text_of(last))

    def _with_output(self, response: Json) -> Json:
        if response.get("output") or not self._assembly:
            return response
        status = "completed" if response.get("status") == "completed" else "incomplete"
        output = self._assembly.output(status)
        return {**response, "output": output} if output else response

    def _cut_off(self) -> None:
        assert self._assembly
        response = {**self._response, **AT_THE_LIMIT, "output": self._assembly.output("incomplete")}
        event = response_event("incomplete", response)
        self._accept(numbered(event, self._sequence_number + 1), None)

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)


def failure_frame(error: GatewayError, reply: Reply | None) -> bytes:
    """A `response.failed`. Agents such as Codex would skip an `error` event, and keep waiting."""
    if reply and reply.writer and (written := reply.writer.failure_frame(error)):
        return written
    event = reply.failure_event(error) if isinstance(reply, ResponsesReply) else None
    return named_frame(event or _failure_event(error, {}, 0))


def _failure_event(error: GatewayError, begun: Json, sequence_number: int) -> Json:
    response = {"id": "", "object": "response", **begun, "status": "failed", "output": []}
    response["error"] = openai_envelope(error)["error"]
    return numbered(failed_event(error, response), sequence_number)


def _written_in(item: Json) -> str:
    """What the model wrote in an item that came whole."""
    if str(item.get("type")).endswith(("_output", "compaction")):
        return ""
    if (given := item.get("arguments") or item.get("input")) is not None:
        return input_text(given)
    return words_in({key: value for key, value in item.items() if key not in _NOT_WRITTEN})
