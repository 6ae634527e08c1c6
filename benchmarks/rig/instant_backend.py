"""A backend that costs next to nothing, so that what a proxy adds is all that is measured."""

import argparse
import asyncio
import json
from typing import Any

import httptools
import uvloop

CHUNKS = 20
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_HEALTHY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"


def _framed(data: bytes) -> bytes:
    event = b"data: %b\n\n" % data
    return b"%x\r\n%b\r\n" % (len(event), event)


def _chunk(delta: dict[str, str] | None, finish: str | None = None, **fields: Any) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    identity = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "big"}
    return _framed(json.dumps({**identity, "choices": choices, **fields}).encode())


_OPENING = _HEAD + _chunk({"role": "assistant", "content": ""})
_TOKEN = _chunk({"content": " token"})
_USAGE = {"prompt_tokens": 500, "completion_tokens": CHUNKS, "total_tokens": 500 + CHUNKS}
_CLOSING = _chunk({}, "stop") + _chunk(None, usage=_USAGE) + _framed(b"[DONE]") + b"0\r\n\r\n"


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        if self._parser.get_method() != b"POST":
            self._transport.write(_HEALTHY)
            return
        for part in (_OPENING, *[_TOKEN] * CHUNKS, _CLOSING):
            self._transport.write(part)


async def _serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(
        _Connection, "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(_serve(parser.parse_args().port))
