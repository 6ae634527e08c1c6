"""A Responses reply."""

from typing import Any

from gateway.policy.profiles import Profile
from gateway.wire.content import every_string
from gateway.wire.envelopes import backend_error
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path
from gateway.wire.reply import Reply
from gateway.wire.responses.events import PartialResponse, Positions, events_of
from gateway.wire.sse import frame
from gateway.wire.usage import responses_usage

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.cancelled")


class ResponsesReply(Reply):
    def __init__(
        self, profile: Profile, *, reassemble: bool, limit: int | None, background: bool = False
    ) -> None:
        super().__init__(profile, reassemble=reassemble, limit=limit)
        self._background = background
        self._partial = None if limit is None else PartialResponse()
        self._positions = Positions()
        self._response: Json = {}
        self._sequence_number = -1
        self._delta_size = 0

    @property
    def has_begun(self) -> bool:
        # A background caller needs the id at once, to cancel or resume.
        return super().has_begun or (self._background and self.id is not None)

    def document(self) -> Json:
        return self._response  # the final event carries the whole response

    def _accept(self, event: Json, data: bytes | None) -> None:
        kind = event["type"]
        if kind == "error":
            raise backend_error(event)
        if kind == "response.failed":
            raise backend_error(event["response"].get("error"))
        self._sequence_number = event.get("sequence_number") or self._sequence_number + 1
        if kind.endswith(".delta"):
            self._read_delta(kind, event.get("delta"))
        elif kind == "response.output_item.added":
            if str(event["item"].get("type")).endswith("_call"):
                self._saw_answer("")
        elif response := event.get("response"):
            self.id = str(response["id"]) if response.get("id") else self.id
        if self._positions.fill_in(event):
            data = None
        if self._partial:
            self._partial.add(event)
        framed = frame(data or encode(event), kind.encode())
        if kind in _FINAL_EVENTS:
            self._finish(event["response"], framed)
        else:
            self.frames.append(framed)

    def _read_delta(self, kind: str, delta: object) -> None:
        # A summary is not the reasoning itself, and audio is not text: neither spends the limit.
        uncounted = "summary" in kind or "audio" in kind
        text = delta if isinstance(delta, str) and not uncounted else ""
        if self.texts is not None and isinstance(delta, str) and kind != "response.audio.delta":
            self._delta_size += len(delta)
            if uncounted:
                self.texts.setdefault(kind, []).append(delta)
        if delta and "reasoning" in kind:
            self._saw_reasoning(text)
        elif delta:
            self._saw_answer(text)

    def _finish(self, response: Json, framed: bytes) -> None:
        self._response = response
        if self.texts is not None:  # the final object may hold text that no delta did
            whole = list(every_string(response.get("output")))
            if sum(map(len, whole)) > self._delta_size:
                self.texts["final"] = ["\n".join(whole)]
        self.usage = responses_usage(response.get("usage") or {})
        reason = get_path(response, "incomplete_details.reason") or response.get("status")
        self.finish_reason = "length" if reason == "max_output_tokens" else reason
        self.ended, self.last_frame = True, framed

    def _cut_off(self) -> None:
        assert self._partial
        event = {"type": "response.incomplete", "sequence_number": self._sequence_number + 1}
        self._accept({**event, "response": self._partial.at_limit()}, None)

    def _events_of(self, document: Any) -> list[Json]:
        return events_of(document)
