"""Running the application under uvicorn."""

import gc
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from gateway.server.app import create_app
from gateway.server.protocol import BoundedProtocol
from gateway.settings import Settings
from gateway.telemetry.logs import JsonFormatter

_GRACE_S = 30
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 75


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("gateway").setLevel(logging.INFO)


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.create_server((settings.host, settings.port), family=family, backlog=4096)
    listener.set_inheritable(True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_config(factory: Callable[[], ASGIApp], settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=settings.workers,
        http=_ProtocolFactory(settings.request_timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # every request has its record
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_GRACE_S,
    )


def serve(settings: Settings, listener: socket.socket) -> None:
    config = server_config(_Worker(settings), settings)
    if settings.workers > 1:
        Multiprocess(config, sockets=[listener]).run()
    else:
        uvicorn.Server(config).run(sockets=[listener])


# These two are objects rather than closures because worker processes receive them pickled.


@dataclass(frozen=True)
class _ProtocolFactory:
    header_timeout_s: float

    def __call__(self, **options: Any) -> BoundedProtocol:
        protocol = BoundedProtocol(**options)
        protocol.header_timeout_s = self.header_timeout_s
        return protocol


@dataclass(frozen=True)
class _Worker:
    settings: Settings

    def __call__(self) -> ASGIApp:
        configure_logging(self.settings)
        app = create_app(self.settings)
        # What exists now lives as long as the process; a full collection need not walk it.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        return app
