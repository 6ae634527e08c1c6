"""Calls to what is not a model: moderation, search and the like."""

import asyncio
import random
from collections.abc import Mapping
from typing import Any

import httpx

from gateway.errors import GatewayError
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model
from gateway.settings import MB
from gateway.timing.generation import Moments
from gateway.timing.timeline import now
from gateway.upstream.call import headers_for
from gateway.upstream.connection import NetworkError
from gateway.upstream.pool import Pool
from gateway.wire.jsoncodec import Json, decode, encode

_MAX_REPLY_SIZE = 32 * MB


class ServiceError(Exception):
    """A service gave no usable answer. The message quotes nothing that it said."""

    def __init__(self, message: str, *, timed_out: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.status = status

    @classmethod
    def after(cls, timeout_s: float) -> "ServiceError":
        return cls(f"no answer within {timeout_s * 1000:g} ms", timed_out=True)

    @property
    def tag(self) -> str:
        return "timeout" if self.timed_out else "failed"


class PoolTransport(httpx.AsyncBaseTransport):
    """Puts httpx on the gateway's pool: its own costs ten times the CPU, and the proxy, CA and
    stale-connection handling would have to be written twice.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            response = await self._pool.send(
                request.method,
                str(request.url),
                request.headers,
                request.content or None,
                Moments(),
            )
            try:
                content = await response.read_whole(_MAX_REPLY_SIZE)
            finally:
                response.close()
        except NetworkError as error:
            raise httpx.TransportError(error.about("it").message) from None
        except GatewayError:
            raise httpx.TransportError("its reply is too large") from None
        return httpx.Response(response.status, content=content)


class Services:
    def __init__(self, transport: httpx.AsyncBaseTransport) -> None:
        self._transport = transport

    async def post(
        self,
        address: Address,
        path: str,
        headers: Mapping[str, str],
        payload: Json,
        timeout_s: float,
    ) -> Any:
        """Post JSON and return the JSON that comes back, or raise ServiceError."""
        content = await self.deliver(address, path, headers, encode(payload), timeout_s)
        try:
            return decode(content)
        except ValueError:
            raise ServiceError("its reply is not JSON") from None

    async def deliver(
        self, address: Address, path: str, headers: Mapping[str, str], body: bytes, timeout_s: float
    ) -> bytes:
        if address.basic_auth:
            headers = {**headers, "authorization": address.basic_auth}
        request = httpx.Request("POST", address.url(path), headers=headers, content=body)
        try:
            async with asyncio.timeout(timeout_s):
                response = await self._transport.handle_async_request(request)
                content = await response.aread()
        except TimeoutError:
            raise ServiceError.after(timeout_s) from None
        except httpx.TransportError as error:
            raise ServiceError(str(error).rstrip(".")) from None
        if not response.is_success:
            raise ServiceError(f"it answered {response.status_code}", status=response.status_code)
        return content

    async def post_to_backend(
        self, model: Model, path: str, forwarded: Mapping[str, str], payload: Json, timeout_s: float
    ) -> Any:
        """A replica that is down or failing is passed over for the next, within the one timeout."""
        replicas, deadline = model.backend.replicas, now() + timeout_s
        *others, last = random.sample(replicas, len(replicas))

        async def ask(replica: Address, left_s: float) -> Any:
            headers = headers_for(model, replica, path, forwarded)
            return await self.post(replica, path, headers, payload, left_s)

        for replica in others:
            try:
                return await ask(replica, timeout_s)
            except ServiceError as error:
                if error.timed_out or (error.status and error.status < 500 and error.status != 429):
                    raise
            timeout_s = round(deadline - now(), 3)
        return await ask(last, timeout_s)
