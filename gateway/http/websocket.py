"""WebSocket messages, to a client and to a backend. `websockets` does the framing.

A client that offers compression gets it for long messages. Each is compressed by itself, since a
compressor that lasted would take more memory than all the rest of an idle socket.
"""

from collections.abc import Callable

from websockets.client import ClientProtocol
from websockets.datastructures import Headers as HandshakeHeaders
from websockets.exceptions import InvalidHandshake
from websockets.extensions import Extension
from websockets.extensions.permessage_deflate import ServerPerMessageDeflateFactory
from websockets.frames import DATA_OPCODES, Frame
from websockets.http11 import Request
from websockets.protocol import OPEN, SERVER, Protocol
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from gateway.errors import GatewayError
from gateway.records.headers import Headers

_SHORTEST_COMPRESSED = 1400  # a shorter message fits in one packet anyway
_LONGEST_COMPRESSED = 1024 * 1024  # a longer one would hold up the other streams
_DEFLATE = ServerPerMessageDeflateFactory(
    server_no_context_takeover=True, client_no_context_takeover=True, compress_settings={"level": 1}
)


class _ForLongMessages(Extension):
    def __init__(self, deflate: Extension) -> None:
        self.name, self._deflate = deflate.name, deflate

    def decode(self, frame: Frame, *, max_size: int | None = None) -> Frame:
        return self._deflate.decode(frame, max_size=max_size)

    def encode(self, frame: Frame) -> Frame:
        is_worth_it = _SHORTEST_COMPRESSED <= len(frame.data) <= _LONGEST_COMPRESSED
        return self._deflate.encode(frame) if is_worth_it else frame


class WebSocket:
    """One end of a socket. It is fed what arrives, and calls `write` with what is to be sent."""

    def __init__(self, protocol: Protocol, write: Callable[[bytes], None]) -> None:
        self._protocol = protocol
        self._write = write
        self._fragments = bytearray()

    @classmethod
    def to_client(
        cls, write: Callable[[bytes], None], max_size: int, extensions: list[Extension]
    ) -> "WebSocket":
        protocol = Protocol(SERVER, max_size=max_size)
        protocol.extensions = extensions
        return cls(protocol, write)

    @classmethod
    def to_backend(
        cls, write: Callable[[bytes], None], max_size: int, url: str, headers: dict[str, str]
    ) -> "WebSocket":
        """Sends the handshake. The socket is open once the backend's answer has been fed to it."""
        protocol = ClientProtocol(parse_uri(url.replace("http", "ws", 1)), max_size=max_size)
        handshake = protocol.connect()
        handshake.headers.update({n: v for n, v in headers.items() if n not in handshake.headers})
        protocol.send_request(handshake)
        (socket := cls(protocol, write))._flush()
        return socket

    @property
    def is_open(self) -> bool:
        return self._protocol.state is OPEN

    @property
    def awaits_close(self) -> bool:
        """Whether this end has closed it, and the other has yet to agree."""
        return self._protocol.close_sent is not None and self._protocol.close_rcvd is None

    @property
    def has_failed_to_open(self) -> bool:
        return self._protocol.handshake_exc is not None

    @property
    def unfinished_size(self) -> int:
        """Of the message that is still arriving."""
        return len(self._fragments) + len(self._protocol.reader.buffer)

    def feed(self, data: bytes) -> list[bytes]:
        """Return the messages that `data` completes. Pings are answered, and faults close it."""
        self._protocol.receive_data(data)
        messages = []
        for frame in self._protocol.events_received():
            if not (isinstance(frame, Frame) and frame.opcode in DATA_OPCODES):
                continue
            if frame.fin and not self._fragments:
                messages.append(bytes(frame.data))
                continue
            self._fragments += frame.data
            if frame.fin:
                messages.append(bytes(self._fragments))
                self._fragments.clear()
        self._flush()
        return messages

    def send(self, messages: list[bytes]) -> None:
        if self.is_open:
            for message in messages:
                self._protocol.send_text(message)
            self._flush()

    def ping(self) -> None:
        if self.is_open:
            self._protocol.send_ping(b"")
            self._flush()

    def close(self, code: int, reason: str) -> None:
        if self.is_open:
            self._protocol.send_close(code, reason)
            self._flush()

    def _flush(self) -> None:
        if data := b"".join(self._protocol.data_to_send()):
            self._write(data)


def acceptance_of(headers: Headers) -> tuple[Headers, list[Extension]]:
    """The headers of the 101 that answers a handshake, and what they agree to. Raises a 400."""
    server = ServerProtocol(extensions=[_DEFLATE])
    given = HandshakeHeaders(
        (name.decode(), value.decode("ascii", "ignore"))
        for name, value in headers
        if name in (b"connection", b"upgrade") or name.startswith(b"sec-websocket-")
    )
    try:
        accept, agreed, _ = server.process_request(Request("/", given))
    except InvalidHandshake as error:
        message = f"The WebSocket handshake is not valid: {error}."
        raise GatewayError(400, "invalid_handshake", message) from None
    switch = [(b"upgrade", b"websocket"), (b"connection", b"upgrade")]
    switch.append((b"sec-websocket-accept", accept.encode()))
    switch += [(b"sec-websocket-extensions", agreed.encode())] if agreed else []
    return switch, [_ForLongMessages(deflate) for deflate in server.extensions]
