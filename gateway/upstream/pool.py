"""Connections to every backend: one pool, for the life of the process."""

import asyncio
import io
import os
from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.bounded import LRU
from gateway.errors import NO_RETRY, GatewayError
from gateway.settings import MB, Settings
from gateway.timing.generation import Moments
from gateway.timing.timeline import now
from gateway.upstream.network import proxy_for, tls_context

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# A connection that was already dead fails within a round trip. One that fails later may have been
# working on the request, which must not be sent, and billed, twice.
_STALE_WITHIN_S = 2.0
IDLE_CONNECTION_S = 55.0  # just under the minute after which many load balancers drop one
# The official SDKs give up after ten silent minutes, so nobody is waiting beyond that.
_LONGEST_SILENCE_S = 600
CONNECT_TIMEOUT_S = 10.0


@dataclass(slots=True)
class _Connecting:
    moments: Moments
    reused: bool = False


_connecting: ContextVar[_Connecting] = ContextVar("connecting")


class _Connector(aiohttp.TCPConnector):
    """Reports when a connection was ready and whether it is a used one, which aiohttp's tracing
    would do at several times the cost.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._used: WeakSet[object] = WeakSet()

    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        connecting = _connecting.get()
        connecting.moments.sent = now()
        connecting.reused = connection.protocol in self._used
        if not connecting.reused:
            self._used.add(connection.protocol)
        return connection


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._routes: LRU[str, tuple[URL, URL | None]] = LRU(1024)
        tls = tls_context(settings)
        self._pooled = _session(_Connector(ssl=tls, keepalive_timeout=IDLE_CONNECTION_S))
        self._fresh = _session(_Connector(ssl=tls, force_close=True))

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        moments: Moments,
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
        *,
        only_once: bool = False,
    ) -> aiohttp.ClientResponse:
        """Return once the headers have come. The caller closes the response."""
        route, timeout = self._route(url), _timeout(connect_timeout_s)
        connecting = _Connecting(moments)
        _connecting.set(connecting)
        moments.started = now()
        if only_once:  # on a used connection, there is no telling whether a lost request arrived
            return await _request(self._fresh, method, route, headers, body, timeout)
        try:
            return await _request(self._pooled, method, route, headers, body, timeout)
        except (aiohttp.ClientConnectionError, ConnectionError):
            if not connecting.reused or now() - moments.started > _STALE_WITHIN_S:
                raise
        # Its neighbours in the pool are likely to be as dead, so do not try those.
        moments.sent = None
        return await _request(self._fresh, method, route, headers, body, timeout)

    async def connect(self, url: str, *, renew: bool) -> None:
        """Leave a connection in the pool. `renew` replaces one that has idled for long."""
        target, proxy = self._route(url)
        connector = self._pooled.connector
        if connector is None or proxy is not None:  # a tunnel is opened only with its request
            return
        _connecting.set(connecting := _Connecting(Moments()))
        request = aiohttp.ClientRequest("GET", target, loop=asyncio.get_running_loop())
        connection = await connector.connect(request, [], _timeout(CONNECT_TIMEOUT_S))
        if renew and connecting.reused:
            connection.close()
            connection = await connector.connect(request, [], _timeout(CONNECT_TIMEOUT_S))
        connection.release()

    def _route(self, url: str) -> tuple[URL, URL | None]:
        route = self._routes.get(url)
        if route is None:
            target = URL(url, encoded=True)
            self._routes.put(url, route := (target, proxy_for(target, self._settings)))
        return route

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()


@lru_cache(maxsize=64)
def _timeout(connect_s: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect_s, sock_read=_LONGEST_SILENCE_S)


def _session(connector: _Connector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        # A compressor holds tokens back until it has enough of them.
        headers={"user-agent": f"latency-gateway/{__version__}", "accept-encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),  # a cookie would be shared between teams
        read_bufsize=2**16,  # what a slow reader can make the gateway hold, twice over
    )


def _request(
    session: aiohttp.ClientSession,
    method: str,
    route: tuple[URL, URL | None],
    headers: Mapping[str, str],
    body: bytes | None,
    timeout: aiohttp.ClientTimeout,
) -> Awaitable[aiohttp.ClientResponse]:
    data = io.BytesIO(body) if body and len(body) > MB else body  # written piece by piece
    url, proxy = route
    return session.request(
        method, url, headers=headers, data=data, proxy=proxy, timeout=timeout, allow_redirects=False
    )


async def read_some(response: aiohttp.ClientResponse) -> bytes:
    """Whatever has arrived, or nothing at the end."""
    pieces = response.content._buffer
    if len(pieces) > 2:  # aiohttp does its flow control once per piece, and a token is a piece
        pieces.append(b"".join([pieces.popleft() for _ in range(len(pieces))]))
    try:
        return await response.content.readany()
    except NETWORK_ERRORS:
        # aiohttp reports a broken connection ahead of the bytes that came before the break.
        if arrived := response.content._read_nowait(-1):
            return arrived
        raise


async def read_whole(response: aiohttp.ClientResponse, max_size: int) -> bytes:
    parts, size = [], 0
    while part := await read_some(response):
        size += len(part)
        if size > max_size:
            raise reply_too_large(max_size)
        parts.append(part)
    return b"".join(parts)


def reply_too_large(max_size: int) -> GatewayError:
    message = f"The backend's reply is larger than {max_size} bytes."
    return GatewayError(502, "reply_too_large", f"{message} The limit is GATEWAY_MAX_REPLY_SIZE.")


def network_error(error: Exception, who: str) -> GatewayError:
    """Name the cause without the URL, which is the operator's business and may hold a secret."""
    if isinstance(error, TimeoutError):
        connecting = isinstance(error, aiohttp.ConnectionTimeoutError)
        code, what = (
            ("connect_timeout", "accept a connection")
            if connecting
            else ("backend_timeout", "answer")
        )
        return GatewayError(504, code, f"{who} did not {what} in time.", headers=NO_RETRY)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = "its certificate is not trusted (for a private CA, set GATEWAY_CA_BUNDLE)"
    elif isinstance(error, aiohttp.ClientSSLError):
        cause = "the TLS handshake failed"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"the proxy answered {error.status}"
    elif isinstance(error, aiohttp.ClientProxyConnectionError):
        cause = "the proxy is not answering"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        cause = "its host name is unknown"
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = os.strerror(error.errno).lower() if error.errno else "the connection failed"
    else:
        message = f"{who} broke the connection before its reply was complete."
        return GatewayError(502, "backend_disconnected", message)
    return GatewayError(502, "backend_unreachable", f"{who} cannot be reached: {cause}.")
