"""The model routes, as plain ASGI ahead of FastAPI's router, which would cost more than they do."""

import re
from typing import Final

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.core.client import Client
from gateway.http.cycle import CYCLE, DEPLOYMENT
from gateway.resources.routes import routes_at
from gateway.wire.apis import DIALECTS

# These may also be written as on Azure, or without `/v1`.
_RESOURCES = """
    chat/completions completions responses messages embeddings moderations models conversations
    audio images files uploads vector_stores batches
""".split()
# A deployment is named after its model, and so may hold slashes.
_SPELLING = re.compile(
    r"(?:/openai(?:/v1|/deployments/(?P<deployment>.{1,256}?))?)?"
    rf"(?P<route>/(?:{'|'.join(_RESOURCES)})(?:/.*)?)"
)

_STORED_RESPONSE: Final = re.compile(
    r"/v1/responses/(?!compact$|input_tokens$)([^/]+)(/cancel|/input_items|)"
)
_STORED_RESPONSE_CALLS: Final = {
    ("GET", ""),
    ("DELETE", ""),
    ("POST", "/cancel"),
    ("GET", "/input_items"),
}


def usual_path(path: str) -> tuple[str, str | None]:
    """The path as it is written below `/v1`, and the Azure deployment that it names, if any."""
    spelt = _SPELLING.fullmatch(path)
    return (f"/v1{spelt['route']}", spelt["deployment"]) if spelt else (path, None)


class ModelRoutes:
    def __init__(self, others: ASGIApp) -> None:
        self._others = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            method, path = scope["method"], scope["path"].rstrip("/")
            pipeline = scope["state"]["worker"].pipeline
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
            if method == "GET" and path == "/v1/responses" and _can_become_a_socket(scope):
                await scope["state"]["worker"].sockets.serve(scope, scope[CYCLE])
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


def _can_become_a_socket(scope: Scope) -> bool:
    """Under another ASGI server, there is no connection to take over."""
    return CYCLE in scope and dict(scope["headers"]).get(b"upgrade", b"").lower() == b"websocket"


def methods_of_model_route(path: str) -> list[str]:
    """What the path takes, if it is one of those above."""
    path = path.rstrip("/")
    if path in DIALECTS or path == "/gateway/prefetch":
        return ["POST"]
    stored = _STORED_RESPONSE.fullmatch(path)
    if stored is None:
        return sorted(routes_at(path))
    return sorted(method for method, end in _STORED_RESPONSE_CALLS if end == stored[2])
