"""What a socket's messages mean: a client's event as a request, and a reply as events."""

from collections.abc import Callable
from typing import Final, NamedTuple

import msgspec

from gateway.errors import GatewayError, bad_field
from gateway.records.headers import TIMING_COMMENT, Headers
from gateway.settings import Settings
from gateway.sockets.history import History
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import Json, decode, decode_request, encode
from gateway.wire.large_json import check_values
from gateway.wire.request import expect
from gateway.wire.responses.writer import FINAL_EVENTS, only_warms
from gateway.wire.sse import EventParser

_LONGEST_STREAM_ID: Final = 256
_FINAL: Final = frozenset(name.encode() for name in FINAL_EVENTS)
_OPENING: Final = (b"response.created", b"response.in_progress")
_FRAMING: Final = (b"content-type", b"content-length")


class Create(NamedTuple):
    """A `response.create`, without what only a socket has."""

    fields: bytes  # the request as JSON, but for its input and the response that it continues
    items: History
    previous_id: str | None
    generates: bool

    def body(self, history: History) -> bytes:
        """`history` ends with this request's own items."""
        previous = b""
        if history.stored_id:
            previous = b'"previous_response_id":%b,' % encode(history.stored_id)
        return b'{%b"input":[%b],%b' % (previous, history.items, self.fields[1:])


def read_event(message: bytes, settings: Settings) -> Json:
    if len(message) >= 2 * settings.max_json_values:  # each takes two bytes or more
        check_values(message, settings.max_json_values)
    event = decode_request(message, settings.max_json_depth)
    expect(stream_id := event.get("stream_id"), "stream_id", str)
    if stream_id and len(stream_id) > _LONGEST_STREAM_ID:
        raise bad_field("stream_id", f"is longer than {_LONGEST_STREAM_ID} characters")
    return event


def as_create(event: Json) -> Create:
    if (kind := event.pop("type", None)) != "response.create":
        message = f"The gateway takes only `response.create` on a socket, not {str(kind)[:80]!a}."
        raise GatewayError(400, "unsupported_event", message, param="type")
    if event.get("background"):
        raise bad_field("background", "cannot be used on a socket")
    expect(previous := event.pop("previous_response_id", None), "previous_response_id", str)
    expect(given := event.pop("input", None), "input", str, list)
    items: list[object] = [{"role": "user", "content": given}] if type(given) is str else given
    generates = event.pop("generate", None) is not False or only_warms(event)
    fields = encode(event | {"stream": True})
    return Create(fields, History().followed_by(items or []), previous, generates)


def error_event(error: GatewayError) -> Json:
    return _error_event(error.status, list(error.headers), openai_envelope(error))


def refusal_event(status: int, headers: Headers, body: bytes) -> Json:
    """For a reply that over HTTP would have had this status."""
    envelope = decode(body)
    if envelope["error"].get("param") == "previous_response_id":
        # On this code a client sends the whole conversation again.
        message = "This socket does not hold that response. Send the whole conversation instead."
        envelope["error"] |= {"code": "previous_response_not_found", "message": message}
        status = 400
    return _error_event(status, headers, envelope)


def _error_event(status: int, headers: Headers, envelope: Json) -> Json:
    shown = {n.decode(): v.decode("latin-1") for n, v in headers if n not in _FRAMING}
    return {"type": "error", "status": status, **envelope, "headers": shown}


def in_lane(event: bytes, stream_id: str | None) -> bytes:
    if stream_id is None:
        return event
    return b'{"stream_id":%b,%b' % (encode(stream_id), event.lstrip()[1:])


class ReplyEvents:
    """Turns the stream of one response into a socket's messages."""

    def __init__(
        self,
        previous_id: str | None,
        on_answered: Callable[[str, list[object]], None],
        max_size: int,
    ) -> None:
        """`on_answered` gets the response's id and output, before the client can continue it."""
        self._previous_id = previous_id
        self._on_answered = on_answered
        self._parser = EventParser(max_size)
        self._room = max_size
        self._done: list[bytes] = []  # some backends leave the output out of their final event
        self._timing = b"null"

    def read(self, frames: bytes, *, is_last: bool) -> list[bytes]:
        if is_last:
            self._timing = (b"\n" + frames).partition(b"\n" + TIMING_COMMENT)[2].partition(b"\n")[0]
        messages = []
        for name, data in self._parser.feed(frames):
            if name in _FINAL:
                data = self._final(decode(data))
            elif name in _OPENING and self._previous_id:
                data = encode(self._continuing(decode(data)))
            elif name == b"response.output_item.done":
                self._room -= len(data)
                self._done += [data] if self._room > 0 else []
            messages.append(data)
        return messages

    def _continuing(self, event: Json) -> Json:
        if self._previous_id and isinstance(event.get("response"), dict):
            event["response"]["previous_response_id"] = self._previous_id
        return event

    def _final(self, event: Json) -> bytes:
        response = event["response"]
        is_answer = event["type"] in ("response.completed", "response.incomplete")
        if is_answer and isinstance(response.get("id"), str) and self._room > 0:
            output = response.get("output") or [decode(done).get("item") for done in self._done]
            self._on_answered(response["id"], output)
        return encode(self._continuing(event) | {"gateway_timing": msgspec.Raw(self._timing)})
