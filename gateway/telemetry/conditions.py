"""Noting what a request's times depend on: its company, the network and the application."""

import re
from typing import Final

from gateway.observers import Observer
from gateway.proxy.exchange import Exchange

SPANS_HEADER: Final = b"server-timing"

_MAX_SPANS: Final = 8
_MAX_HEADER_SIZE: Final = 2048
_LONGEST_SPAN_MS: Final = 3_600_000
_QUOTED: Final = re.compile(r'"(?:[^"\\]|\\.)*"')
_NAME: Final = re.compile(r"[\w.-]{1,32}", re.ASCII)
_DURATION: Final = re.compile(r';\s*dur\s*=\s*"?(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"?\s*(?:;|$)', re.I)


def parse_spans(header: bytes) -> dict[str, float]:
    """`rewrite;dur=120, search;dur=45.5`. What cannot be read is skipped, as a browser does."""
    text = header.decode("latin-1")
    if len(text) > _MAX_HEADER_SIZE:
        text = text[:_MAX_HEADER_SIZE].rpartition(",")[0]
    # A description may hold commas and semicolons.
    text = _QUOTED.sub(lambda quoted: re.sub("[,;]", " ", quoted[0]), text)
    spans: dict[str, float] = {}
    for entry in text.split(","):
        name, found = entry.partition(";")[0].strip(), _DURATION.search(entry)
        if not (found and _NAME.fullmatch(name) and float(found[1]) <= _LONGEST_SPAN_MS):
            continue
        if name in spans or len(spans) < _MAX_SPANS:
            spans[name] = spans.get(name, 0) + float(found[1])
    return spans


class Conditions(Observer):
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._in_flight: dict[tuple[str, str], int] = {}
        self._counted: dict[str, tuple[str, str]] = {}  # by request id

    def began(self, exchange: Exchange) -> None:
        if header := exchange.client.headers.get(SPANS_HEADER):
            exchange.record.app_ms = parse_spans(header)

    def wants_answer(self, exchange: Exchange) -> bool:
        record = exchange.record
        if exchange.plan and record.id not in self._counted:
            model = exchange.plan.model
            self._counted[record.id] = key = (model.backend.name, model.backend_name)
            others = self._in_flight.get(key, 0)
            self._in_flight[key] = others + 1
            record.concurrency = 1 + others * self._workers  # each sees only its own share
            if self._workers > 1:
                exchange.timeline.mark_estimated("concurrency")
        return False

    def finished(self, exchange: Exchange) -> None:
        if key := self._counted.pop(exchange.record.id, None):
            if left := self._in_flight.pop(key) - 1:
                self._in_flight[key] = left
            if exchange.record.outcome == "ok":
                exchange.record.network_ms = _network_ms(exchange)


def _network_ms(exchange: Exchange) -> float | None:
    """What the gateway waited, less what the backend says that it spent."""
    call, reported = exchange.call, exchange.record.backend_ms
    if call is None or call.moments.sent is None or not (reported or call.headers):
        return None
    moments = call.moments
    if "prefill" in reported and moments.first_token:
        until, spent = moments.first_token, reported["prefill"] + reported.get("queue", 0)
        if not call.is_stream:  # the first token came with the last
            spent += reported.get("decode", 0)
    else:
        said = dict(call.headers).get(b"openai-processing-ms", b"")
        if not (moments.answered and re.fullmatch(rb"\d{1,9}(\.\d+)?", said)):
            return None
        until, spent = moments.answered, float(said)
    return round(max(0.0, (until - call.moments.sent) * 1000 - max(0, spent)), 3)
