"""The `gateway` command with aiohttp's client in place of its own, to weigh one against the other.

All that a proxy has no use for is off: cookies, redirects, timers for each request and read, and
the limit on connections. URLs are parsed once. It leaves out what only failures and proxies need,
so a complete adapter would cost a little more.
"""

import functools
import sys

import aiohttp
from yarl import URL

from gateway.cli.main import main
from gateway.http import pool
from gateway.http.connection import NetworkError
from gateway.records.timeline import now

_url = functools.cache(URL)


class Response:
    __slots__ = ("_reply", "close", "headers", "read", "status")

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply
        self.status = reply.status
        self.headers = {name.lower(): value for name, value in reply.raw_headers}
        self.read = reply.content.readany  # with no call of the adapter's for each chunk
        self.close = reply.close

    @property
    def connection(self) -> object:
        return self._reply.connection

    async def feed(self, sink: object) -> None:
        """aiohttp hands over nothing from within its callback, so each piece is awaited."""


class Pool:
    def __init__(self, settings: object) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=pool.IDLE_CONNECTION_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, connect=pool.CONNECT_TIMEOUT_S),
            headers={"accept-encoding": "identity"},
        )

    async def send(self, method, url, headers, body, moments, *_, **__) -> Response:
        moments.started = moments.sent = now()
        try:
            reply = await self._session.request(
                method, _url(url), headers=headers, data=body, allow_redirects=False
            )
        except aiohttp.ClientError as error:
            raise NetworkError("backend_unreachable", f"failed: {error}") from None
        return Response(reply)

    async def connect(self, url: str, *, renew: bool) -> None:
        """aiohttp opens no connection ahead of a request. The benchmark's warm-up does that."""

    async def close(self) -> None:
        await self._session.close()


if __name__ == "__main__":
    pool.Pool = Pool  # before the command imports those who use it
    sys.exit(main())
