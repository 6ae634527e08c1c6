"""Bounds on a request's headers, which uvicorn would otherwise wait for and collect without end."""

import asyncio
from typing import cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gateway.downstream.body import BODY_ARRIVED
from gateway.errors import GatewayError
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import encode

MAX_HEADER_SIZE = 64 * 1024


class BoundedProtocol(HttpToolsProtocol):
    header_timeout_s: float

    _awaits_headers = True
    _header_size = 0
    _deadline_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        continues_headers = self._awaits_headers
        super().data_received(data)
        # Headers nearly always come in one read, and then no timer is needed.
        if self._awaits_headers and not self.transport.is_closing():
            self._header_size += len(data) if continues_headers else 0
            if self._header_size > MAX_HEADER_SIZE:
                self._refuse(431, "headers_too_large", f"are larger than {MAX_HEADER_SIZE} bytes")
            self._start_timer()

    def on_message_begin(self) -> None:
        self._awaits_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._awaits_headers, self._header_size = False, 0
        self._stop_timer()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        cast("dict[str, object]", self.scope)[BODY_ARRIVED] = True
        super().on_message_complete()

    def _start_timer(self) -> None:
        if self._deadline_timer is None:
            problem = f"did not arrive within {self.header_timeout_s:g} s"
            self._deadline_timer = self.loop.call_later(
                self.header_timeout_s, self._refuse, 408, "request_timeout", problem
            )

    def _stop_timer(self) -> None:
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
            self._deadline_timer = None

    def _refuse(self, status: int, code: str, problem: str) -> None:
        if self.cycle is None or self.cycle.response_complete:
            body = encode(
                openai_envelope(GatewayError(status, code, f"The request's headers {problem}."))
            )
            head = (
                b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
        self.transport.close()
