"""A backend that costs next to nothing, so that what a proxy adds is all that is measured.

It answers at once, unless the prompt holds `paced(N SHAPE)`. Such a stream gets one token, waits
until N of them are open, and then gets the rest at 50 a second.
"""

import argparse
import asyncio
import re
from typing import Any

import httptools
import uvloop

from benchmarks.rig.stream_shapes import SHAPES, Shape

CHUNKS = 20
PACED_CHUNKS = 150
TOKENS_PER_SECOND = 50
_PHASES = 20  # paced streams do not all speak in the same instant
_PACED = re.compile(rb"paced\((\d+) (\w+)\)")
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_HEALTHY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"

_PLAIN = SHAPES["plain"]
OPENING, CLOSING, _TOKEN = _HEAD + _PLAIN.opening, _PLAIN.closing, _PLAIN.token(0)
_CHAT_REPLY = (OPENING, *[_TOKEN] * CHUNKS, CLOSING)
_OTHER_REPLIES = {  # by the end of the path
    name.encode(): (_HEAD + shape.opening, *map(shape.token, [0] * CHUNKS), shape.closing)
    for name, shape in SHAPES.items()
    if shape.path.endswith(name)
}

_gathering: list[Any] = []
_pacers: set[asyncio.Task[None]] = set()


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpRequestParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.transport in _gathering:
            _gathering.remove(self.transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._reply = _OTHER_REPLIES.get(url.rpartition(b"/")[2], _CHAT_REPLY)

    def on_message_complete(self) -> None:
        if self._parser.get_method() == b"POST":
            self.answer(b"".join(self._body) if sum(map(len, self._body)) < 10_000 else b"")
        else:
            self.transport.write(_HEALTHY)
        self._body.clear()

    def answer(self, short_body: bytes) -> None:
        paced = _PACED.search(short_body)
        if not paced:
            for part in self._reply:
                self.transport.write(part)
        else:
            shape = SHAPES[paced[2].decode()]
            self.transport.write(_HEAD + shape.opening)
            self.transport.write(shape.token(0))
            _gathering.append(self.transport)
            if len(_gathering) >= int(paced[1]):
                _pacers.add(pacer := asyncio.create_task(_pace(_gathering.copy(), shape)))
                pacer.add_done_callback(_pacers.discard)
                _gathering.clear()


async def _pace(streams: list[Any], shape: Shape) -> None:
    loop = asyncio.get_running_loop()
    started = loop.time()
    for step in range(PACED_CHUNKS * _PHASES):
        await asyncio.sleep(started + step / _PHASES / TOKENS_PER_SECOND - loop.time())
        token = shape.token(1 + step // _PHASES)
        for stream in streams[step % _PHASES :: _PHASES]:
            if not stream.is_closing():
                stream.write(token if step < (PACED_CHUNKS - 1) * _PHASES else shape.closing)


def main(protocol: type[Connection]) -> None:
    async def serve(port: int) -> None:
        loop = asyncio.get_running_loop()
        await (await loop.create_server(protocol, "127.0.0.1", port, backlog=4096)).serve_forever()

    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    uvloop.run(serve(parser.parse_args().port))


if __name__ == "__main__":
    main(Connection)
