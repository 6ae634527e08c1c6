"""Letting web pages from chosen origins call the gateway and read its timings."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_EXPOSED = [
    *(f"x-gateway-{tag}" for tag in "request-id team rule model policy levers observed".split()),
    "server-timing",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "x-request-id",
    "location",
]


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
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
        expose_headers=_EXPOSED,
    )
