"""The model routes, as plain ASGI ahead of FastAPI's router, which would cost more than they do."""

import re
from typing import Final

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.scope import DEPLOYMENT
from gateway.proxy.client import Client
from gateway.server.paths import usual_path
from gateway.wire.apis import DIALECTS
from gateway.wire.resources.routes import routes_at

_STORED_RESPONSE: Final = re.compile(
    r"/v1/responses/(?!compact$|input_tokens$)([^/]+)(/cancel|/input_items|)"
)
_STORED_RESPONSE_CALLS: Final = {
    ("GET", ""),
    ("DELETE", ""),
    ("POST", "/cancel"),
    ("GET", "/input_items"),
}


class ModelRoutes:
    def __init__(self, others: ASGIApp) -> None:
        self._others = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            method, path = scope["method"], scope["path"].rstrip("/")
            pipeline = scope["state"]["runtime"].pipeline
            if not path.startswith("/v1/"):
                path, scope[DEPLOYMENT] = usual_path(path)
                if path.startswith("/v1/"):
                    scope["path"] = path
            if method == "POST" and (dialect := DIALECTS.get(path)):
                await pipeline.handle(Client(scope, receive, send), dialect)
                return
            if method == "POST" and path == "/gateway/prefetch":
                await pipeline.handle_prefetch(Client(scope, receive, send))
                return
            stored = _STORED_RESPONSE.fullmatch(path)
            if stored and (method, stored[2]) in _STORED_RESPONSE_CALLS:
                await pipeline.handle_stored_response(
                    Client(scope, receive, send), *stored.groups()
                )
                return
            if found := routes_at(path).get(method):
                await pipeline.handle_resource(Client(scope, receive, send), *found)
                return
        await self._others(scope, receive, send)


def methods_of_model_route(path: str) -> list[str]:
    """What the path takes, if it is one of those above."""
    path = path.rstrip("/")
    if path in DIALECTS or path == "/gateway/prefetch":
        return ["POST"]
    stored = _STORED_RESPONSE.fullmatch(path)
    if stored is None:
        return sorted(routes_at(path))
    return sorted(method for method, end in _STORED_RESPONSE_CALLS if end == stored[2])
