"""Connections to every backend: one pool, for the life of the process."""

import asyncio
import math
from collections.abc import AsyncIterator
from typing import Final
from urllib.parse import urlsplit

from gateway import __version__
from gateway.http.connection import Connection, NetworkError, Response
from gateway.http.network import Dialer, Endpoint, Proxy, proxy_for
from gateway.http.sockets import is_unacknowledged
from gateway.records.timeline import Moments, now
from gateway.runtime.lru import LRU
from gateway.settings import Settings

CONNECT_TIMEOUT_S: Final = 10.0
IDLE_CONNECTION_S: Final = 55.0  # just under the minute after which many load balancers drop one
# A connection that was already dead fails within a round trip. One that fails later may have been
# working on the request, which must not be sent, and billed, twice.
_STALE_WITHIN_S: Final = 2.0
_HANG_UP_WITHIN_S: Final = 0.1
# The official SDKs give up after ten silent minutes, so nobody is waiting beyond that.
_LONGEST_SILENCE_S: Final = 600.0
_SWEEP_INTERVAL_S: Final = 5.0  # one timer for all connections, or each read would set its own
_SUSPECT_AFTER_S: Final = 1.0
_MOST_IDLE: Final = 1024  # for each host
USUAL_HEADERS: Final = {
    "user-agent": f"latency-gateway/{__version__}",
    "accept": "*/*",
    "accept-encoding": "identity",  # a compressor holds tokens back until it has enough of them
}


class Upload:
    """A request's body that is sent on as it arrives, so only once. No `size` means chunked."""

    def __init__(self, pieces: AsyncIterator[bytes], size: int | None) -> None:
        self.size = size
        self.has_begun = False
        self.is_at_fault = False  # its source failed, which says nothing of the backend
        self._pieces = pieces

    async def send(self, connection: Connection, response: Response) -> None:
        """Read no faster than the backend does, and stop once it has refused.

        After an early success the source is still read to its end, since it may yet raise.
        """
        self.has_begun = True
        while not (response.failure or response.status >= 300):
            try:
                piece = await anext(self._pieces, None)
            except Exception:
                self.is_at_fault = True
                raise
            if piece is None:
                if self.size is None:
                    await connection.write(b"0\r\n\r\n")
                return
            if piece and self.size is None:
                await connection.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            elif piece:
                await connection.write(piece)


class _UndeliveredError(NetworkError):
    """The peer's TCP never acknowledged the request, as when a NAT has dropped the connection."""


class _IdleConnections:
    """One host's unused connections."""

    def __init__(self) -> None:
        self.connections: list[Connection] = []  # the latest last
        self.used_at = -math.inf  # when a connection was last used or warmed
        self.usual_wait_s = 0.0  # the longest of the recent waits for headers
        # When a used connection was sent a request that got no byte back.
        self.unanswered_since = math.inf

    def give(self, connection: Connection) -> None:
        self.used_at = connection.active_at
        if len(self.connections) >= _MOST_IDLE:
            self.connections = [each for each in self.connections if not each.is_closed]
        if len(self.connections) < _MOST_IDLE:
            self.connections.append(connection)
        else:
            connection.close()

    def take(self) -> Connection | None:
        at = now()
        oldest = at - IDLE_CONNECTION_S
        if at - self.unanswered_since > max(_SUSPECT_AFTER_S, 4 * self.usual_wait_s):
            # A firewall or proxy that has forgotten one connection has forgotten those as old.
            self.drop_older_than(self.unanswered_since)
        while self.connections:
            connection = self.connections.pop()
            if not connection.is_closed and connection.active_at > oldest:
                return connection
            connection.close()
        return None

    def drop_older_than(self, at: float) -> None:
        self.unanswered_since = math.inf
        for connection in self.connections:
            if connection.active_at <= at:
                connection.close()


class _Route:
    def __init__(
        self, url: str, endpoint: Endpoint, proxy: Proxy | None, idle: _IdleConnections
    ) -> None:
        self.endpoint = endpoint
        self.proxy = proxy
        self.idle = idle
        parts = urlsplit(url)
        # The request line after its method, and what only a proxy reads.
        if proxy and not endpoint.is_secure:
            self.opening = f"{url} HTTP/1.1\r\n{proxy.login}"
        else:
            query = f"?{parts.query}" if parts.query else ""
            self.opening = f"{parts.path or '/'}{query} HTTP/1.1\r\n"
        self._headers = {"host": parts.netloc, **USUAL_HEADERS}
        self._latest: dict[str, str] | None = None  # most calls have the headers of the one before
        self._lines = ""

    def head(self, method: str, headers: dict[str, str], body: bytes | Upload | None) -> bytes:
        if headers != self._latest:
            fields = {**self._headers, **headers}
            lines = "\r\n".join(map(": ".join, fields.items()))
            if not lines.count("\n") == lines.count("\r") == len(fields) - 1:
                raise ValueError("a header holds a line break")
            self._latest, self._lines = headers.copy(), lines
        size = body.size if isinstance(body, Upload) else len(body or b"")
        if size is None:
            framing = "transfer-encoding: chunked\r\n"
        else:
            framing = f"content-length: {size}\r\n" if body is not None or method == "POST" else ""
        return f"{method} {self.opening}{self._lines}\r\n{framing}\r\n".encode()


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self._settings = settings
        self._dialer = Dialer(settings)
        self._routes: LRU[str, _Route] = LRU(1024)
        self._idle: LRU[Endpoint, _IdleConnections] = LRU(1024)
        self.connections: set[Connection] = set()
        self._keep_sweeping()

    async def send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        moments: Moments,
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
        *,
        only_once: bool = False,
    ) -> Response:
        """Return once the headers have come, or raise NetworkError. Names are in lower case.

        If a pooled connection proves to be dead, a new one replaces it. A request that the retry
        rules allow `only_once` therefore always gets a new connection.
        """
        route = self._routes.get(url) or self._new_route(url)
        head = route.head(method, headers, body)
        moments.started = now()
        # On a used connection, there is no telling whether a lost request arrived.
        idle = route.idle
        used = None if only_once else idle.take()
        while True:
            connection = used or await self._dial(route, connect_timeout_s)
            moments.sent = idle.used_at = sent = now()
            if used and sent < idle.unanswered_since:
                idle.unanswered_since = sent
            response = connection.send(head, body, None if only_once else idle.give)
            try:
                await response.begun()
                idle.usual_wait_s = max(connection.active_at - sent, idle.usual_wait_s * 0.95)
                if idle.unanswered_since == sent:
                    idle.unanswered_since = math.inf
                if not (used and response.status == 408 and await _had_timed_out(used, sent)):
                    return response
                response.close()
            except BaseException as error:
                response.close()
                if used and not response.has_begun and now() - sent > 4 * idle.usual_wait_s:
                    idle.drop_older_than(sent)
                elif idle.unanswered_since == sent:
                    idle.unanswered_since = math.inf
                is_lost = isinstance(error, NetworkError) and error.code == "backend_disconnected"
                was_dead = is_lost and not response.has_begun
                is_quick = now() - moments.started < _STALE_WITHIN_S
                if not (used and was_dead and (is_quick or isinstance(error, _UndeliveredError))):
                    raise
            # Its neighbours in the pool are likely to be as dead, so do not try those.
            used = moments.sent = None

    async def upload(
        self, method: str, url: str, headers: dict[str, str], body: Upload, moments: Moments
    ) -> Response:
        """As `send`, but always on a new connection, since the body cannot be sent twice."""
        route = self._routes.get(url) or self._new_route(url)
        moments.started = now()
        connection = await self._dial(route, CONNECT_TIMEOUT_S)
        moments.sent = now()
        response = connection.send(route.head(method, headers, body), None, None)
        try:
            await body.send(connection, response)
            await response.begun()
        except BaseException:
            response.close()
            raise
        return response

    async def connect(self, url: str, *, renew: bool) -> None:
        """Leave a connection in the pool. `renew` replaces one that has idled for long."""
        route = self._routes.get(url) or self._new_route(url)
        route.idle.used_at = now()  # so that a host that is down is not tried at every turn
        connection = route.idle.take()
        if connection and renew:
            connection.close()
        if connection is None or renew:
            connection = await self._dial(route, CONNECT_TIMEOUT_S)
        route.idle.give(connection)

    async def dial(self, url: str, timeout_s: float) -> Connection:
        """A connection that is the caller's own, for a tunnel."""
        return await self._dial(self._routes.get(url) or self._new_route(url), timeout_s)

    def idle_s(self, url: str) -> float:
        """How long this host's connections have gone unused."""
        return now() - (self._routes.get(url) or self._new_route(url)).idle.used_at

    async def close(self) -> None:
        self._sweeper.cancel()
        for connection in self.connections:
            connection.close()
        await asyncio.sleep(0)  # a transport closes its socket on the loop's next turn

    async def _dial(self, route: _Route, timeout_s: float) -> Connection:
        connection = await self._dialer.dial(route.endpoint, route.proxy, timeout_s)
        self.connections.add(connection)
        return connection

    def _new_route(self, url: str) -> _Route:
        endpoint = Endpoint.of(url)
        route = _Route(
            url,
            endpoint,
            proxy_for(endpoint, self._settings),
            self._idle.get_shared(endpoint, _IdleConnections),
        )
        self._routes.put(url, route)
        return route

    def _keep_sweeping(self) -> None:
        self._sweeper = self.loop.call_later(_SWEEP_INTERVAL_S, self._keep_sweeping)
        self.sweep(now())

    def sweep(self, at: float) -> None:
        """Close the connections that have been idle, unacknowledged or silent for too long."""
        for connection in self.connections:
            quiet_s = at - connection.active_at
            if (
                connection.response is None
                and not connection.tunnel
                and quiet_s > IDLE_CONNECTION_S
            ):
                connection.close()
            elif quiet_s > _SUSPECT_AFTER_S and _is_undelivered(connection):
                problem = "did not acknowledge the request"
                connection.close(_UndeliveredError("backend_disconnected", problem))
            elif quiet_s > _LONGEST_SILENCE_S and not connection.is_paused:
                connection.close(NetworkError("backend_timeout", "did not answer in time"))
        self.connections -= {each for each in self.connections if each.is_closed}


async def _had_timed_out(connection: Connection, sent: float) -> bool:
    """Whether a 408 ended an idle connection, and so only crossed the request that was sent.

    Such a 408 comes at once, and the server hangs up after it.
    """
    if now() - sent >= _STALE_WITHIN_S:
        return False
    if not connection.is_closed:
        await asyncio.sleep(_HANG_UP_WITHIN_S)
    return connection.is_closed


def _is_undelivered(connection: Connection) -> bool:
    if connection.is_closed or connection.response is None or connection.response.has_begun:
        return False
    return is_unacknowledged(connection.socket.get_extra_info("socket"))
