"""One HTTP call to one replica: what it carries there, and what its answer carries back."""

from collections.abc import Mapping

from gateway.errors import GatewayError
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model
from gateway.timing.generation import Moments
from gateway.timing.headers import Headers
from gateway.timing.timeline import now
from gateway.upstream.connection import NetworkError, Response
from gateway.upstream.pool import CONNECT_TIMEOUT_S, Pool
from gateway.wire.envelopes import backend_error
from gateway.wire.jsoncodec import decode

ANTHROPIC_VERSION = "2023-06-01"

# Only these travel on. The rest could carry the client's key, its cookies or its organisation.
_CLIENT_HEADERS = frozenset(
    {b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent", b"tracestate"}
)
_BACKEND_HEADERS = (
    b"retry-after",
    b"x-should-retry",
    b"x-request-id",
    b"request-id",
    b"x-ratelimit-",
    b"anthropic-ratelimit-",
    b"openai-processing-ms",
)
_MAX_ERROR_SIZE = 256 * 1024
_SHORTEST_SECRET = 8  # a shorter key would be found in ordinary words


def forwarded_headers(client_headers: Mapping[bytes, bytes], via: str) -> dict[str, str]:
    headers = {"content-type": "application/json", "via": via}
    for name in _CLIENT_HEADERS.intersection(client_headers):
        headers[name.decode()] = client_headers[name].decode("ascii", "ignore")
    return headers


def headers_for(
    model: Model, replica: Address, path: str, forwarded: Mapping[str, str]
) -> dict[str, str]:
    headers = {**forwarded, **model.headers}
    if replica.basic_auth:
        headers["authorization"] = replica.basic_auth
    if path.startswith("/messages") or model.backend.kind == "anthropic":
        headers.setdefault("anthropic-version", ANTHROPIC_VERSION)
    if "anthropic-beta" in forwarded and "anthropic-beta" in model.headers:
        headers["anthropic-beta"] += "," + forwarded["anthropic-beta"]
    return headers


class Call:
    def __init__(
        self,
        pool: Pool,
        model: Model,
        replica: Address,
        forwarded: Mapping[str, str],
        connect_timeout_s: float = CONNECT_TIMEOUT_S,
    ) -> None:
        self.model = model
        self.replica = replica
        self.moments = Moments()
        self.status = 0
        self.headers: Headers = []  # those of the backend that the client should see
        self.is_stream = False
        self._pool = pool
        self._connect_timeout_s = connect_timeout_s
        self._forwarded = forwarded
        self._response: Response | None = None

    async def open(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        query: str = "",
        *,
        only_once: bool = False,
    ) -> None:
        """Send the request and wait for its headers. A status that is not 2xx raises."""
        headers = headers_for(self.model, self.replica, path, self._forwarded)
        url = self.replica.url(path, query)
        try:
            response = await self._pool.send(
                method,
                url,
                headers,
                body,
                self.moments,
                self._connect_timeout_s,
                only_once=only_once,
            )
        except NetworkError as error:
            raise self._network_error(error) from None
        self._response = response
        self.moments.answered = now()
        self.status = response.status
        self.is_stream = b"event-stream" in response.headers.get(b"content-type", b"").lower()
        self.headers = [h for h in response.headers.items() if h[0].startswith(_BACKEND_HEADERS)]
        if response.status >= 300:
            raise self.without_secrets(await self._refusal(path))

    async def read(self) -> bytes:
        """Whatever has arrived, or nothing at the end."""
        assert self._response
        try:
            return await self._response.read()
        except NetworkError as error:
            raise self._network_error(error) from None

    async def read_whole(self, max_size: int) -> bytes:
        assert self._response
        try:
            return await self._response.read_whole(max_size)
        except NetworkError as error:
            raise self._network_error(error) from None

    @property
    def is_open(self) -> bool:
        """Whether the body is still coming. Once it has come, the connection is in the pool."""
        return self._response is not None and self._response.connection is not None

    @property
    def forbids_storing(self) -> bool:
        control = self._response.headers.get(b"cache-control", b"") if self._response else b""
        return b"no-store" in control.lower()

    def discard_connection(self) -> None:
        """Keep this connection out of the pool once the body has been read."""
        if self._response and self._response.connection:
            self._response.connection.may_be_reused = False

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def without_secrets(self, error: GatewayError) -> GatewayError:
        """Some backends quote the key that they refuse."""
        for value in (*self.model.headers.values(), *self.replica.secrets()):
            secret = value.removeprefix("Bearer ")
            if len(secret) >= _SHORTEST_SECRET:
                error.message = error.message.replace(secret, "[redacted]")
                error.original = {k: v for k, v in error.original.items() if secret not in str(v)}
        return error

    async def _refusal(self, path: str) -> GatewayError:
        said = f"Backend '{self.model.backend.name}' answered {self.status} for {path}"
        if self.status < 400:
            return GatewayError(502, "backend_redirect", f"{said}; correct its URL in the policy.")
        body = b""
        try:
            body = await self.read_whole(_MAX_ERROR_SIZE)
            error = backend_error(decode(body), self.status)
        except (GatewayError, ValueError):
            text = " ".join(body.decode(errors="replace").split())[:500]
            error = GatewayError(self.status, "backend_error", f"{said}: {text or 'no message'}")
        error.headers = self.headers
        return error

    def _network_error(self, error: NetworkError) -> GatewayError:
        return error.about(f"Backend '{self.model.backend.name}'")
