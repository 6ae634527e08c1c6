"""The ASGI application."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import GatewayError
from gateway.observers import Observer
from gateway.policy.live import LivePolicy
from gateway.runtime.worker_memory import WorkerMemory
from gateway.server import health, jobs, models, pages, reports, trials
from gateway.server.model_routes import ModelRoutes, methods_of_model_route
from gateway.server.worker import Worker, running
from gateway.settings import Settings
from gateway.store.base import StoreError
from gateway.wire.envelopes import anthropic_envelope, openai_envelope
from gateway.wire.jsoncodec import encode

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")
_EXPOSED_HEADERS = [
    *(f"x-gateway-{tag}" for tag in "request-id team rule model policy levers observed".split()),
    "server-timing",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "x-request-id",
    "location",
]


def create_app(
    settings: Settings,
    policy: LivePolicy | None = None,
    seat: WorkerMemory | None = None,
    *,
    observers: Sequence[Observer] = (),
) -> ASGIApp:
    """`seat` is the memory that this worker shares with others, if there are any."""
    live = policy or LivePolicy(settings, memory=seat)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Worker]]:
        async with running(settings, live, seat) as worker:
            worker.pipeline.observers.append(*observers)
            yield {"worker": worker}

    api = FastAPI(lifespan=lifespan, openapi_url=None)
    for module in (health, models, reports, trials, pages, jobs):
        # `include_router` would analyse every route again, at the first request that needs it.
        api.router.routes.extend(module.router.routes)
    for kind in (GatewayError, StoreError, HTTPException):
        api.add_exception_handler(kind, _error_response)
    app = ModelRoutes(api)
    return _with_cors(app, settings.cors_origins) if settings.cors_origins else app


def _with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Let web pages from these origins call the gateway and read its timings."""
    timing_header = (b"timing-allow-origin", ", ".join(origins).encode())

    async def with_timing_allowed(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], timing_header]
            await send(message)

        await app(scope, receive, send_with_header)

    return CORSMiddleware(
        with_timing_allowed,
        allow_origins=origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=_EXPOSED_HEADERS,
    )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, StoreError):
        error = GatewayError(503, "store_unavailable", "The store cannot be read; see /readyz.")
    elif not isinstance(error, GatewayError):
        error = _routing_error(request)
    envelope = anthropic_envelope if "anthropic-version" in request.headers else openai_envelope
    headers = {name.decode(): value.decode("latin-1") for name, value in error.headers}
    return Response(encode(envelope(error)), error.status, headers, "application/json")


def _routing_error(request: Request) -> GatewayError:
    path = request.scope["path"][:200]
    if _is_websocket_handshake(request):  # on a 426, Codex turns to HTTP without trying again
        message = "Only /v1/responses takes a WebSocket, and a proxy must pass on its Upgrade."
        upgrade = [(b"upgrade", b"HTTP/1.1"), (b"connection", b"upgrade")]
        return GatewayError(426, "websocket_unsupported", message, headers=upgrade)
    if allowed := _methods_for(request):
        message, allow = f"{path} does not take {request.method}.", ", ".join(allowed).encode()
        return GatewayError(405, "method_not_allowed", message, headers=[(b"allow", allow)])
    hint = ""
    if path.startswith("/v1/v1/"):
        hint = " This client adds /v1 itself, so leave it out of the base URL."
    elif path.startswith("/api/"):
        hint = " The gateway does not speak Ollama's own API. Use an OpenAI client, with a base URL"
        hint += " that ends in /v1."
    return GatewayError(404, "route_not_found", f"There is no route {request.method} {path}.{hint}")


def _is_websocket_handshake(request: Request) -> bool:
    """A proxy in front may have removed the Upgrade header."""
    headers = request.headers
    return "sec-websocket-key" in headers or headers.get("upgrade", "").lower() == "websocket"


def _methods_for(request: Request) -> list[str]:
    """Starlette would name only those of the first route with this path."""
    return methods_of_model_route(request.scope["path"]) or [
        method
        for method in _METHODS
        for route in request.app.routes
        if route.matches({**request.scope, "method": method})[0] is Match.FULL
    ]
