"""Reading a request's body within the limits on size and time."""

import asyncio
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from gateway.errors import GatewayError
from gateway.settings import Settings

BODY_ARRIVED = "gateway.body_arrived"  # a key in the ASGI scope

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class ClientLeftError(Exception):
    """The client hung up before its request was complete."""


async def read_body(
    receive: Receive, headers: Mapping[bytes, bytes], settings: Settings, *, is_complete: bool
) -> bytes:
    """`is_complete` says that the server has all of it already, which saves setting a timer."""
    max_size = settings.max_request_size
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding not in (b"identity", b"", b"gzip", b"x-gzip", b"deflate"):
        message = "The request's Content-Encoding is not supported. Use gzip, deflate or none."
        raise GatewayError(415, "unsupported_encoding", message)
    if int(headers.get(b"content-length", 0)) > max_size:
        raise _too_large(max_size)
    try:
        if is_complete:
            body = await _receive_all(receive, max_size)
        else:
            async with asyncio.timeout(settings.request_timeout):
                body = await _receive_all(receive, max_size)
    except TimeoutError:
        message = (
            f"The request's body did not arrive within {settings.request_timeout:g} s. "
            "The limit is GATEWAY_REQUEST_TIMEOUT."
        )
        close = [(b"connection", b"close")]
        raise GatewayError(408, "request_timeout", message, headers=close) from None
    if encoding in (b"identity", b""):
        return body
    return await asyncio.to_thread(_decompress, body, max_size)


async def _receive_all(receive: Receive, max_size: int) -> bytes:
    parts, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientLeftError
        parts.append(message.get("body", b""))
        size += len(parts[-1])
        if size > max_size:
            raise _too_large(max_size)
        if not message.get("more_body"):
            return b"".join(parts)


def _decompress(body: bytes, max_size: int) -> bytes:
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = decompressor.decompress(body, max_size + 1)
    except zlib.error:
        plain = b""
    if len(plain) > max_size:
        raise _too_large(max_size, " once decompressed")
    if not decompressor.eof:
        message = "The request's body is cut short, or not compressed as Content-Encoding says."
        raise GatewayError(400, "invalid_encoding", message)
    return plain


def _too_large(max_size: int, when: str = "") -> GatewayError:
    message = f"The request is larger than {max_size} bytes{when}."
    return GatewayError(
        413, "request_too_large", f"{message} The limit is GATEWAY_MAX_REQUEST_SIZE."
    )
