"""One serving process: uvicorn around the application, from its first request to its last."""

import asyncio
import functools
import gc
import logging
import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from gateway.server.app import create_app
from gateway.server.protocol import HttpProtocol
from gateway.server.runtime import Runtime
from gateway.settings import Settings
from gateway.telemetry.logs import JsonFormatter
from gateway.workers import Seat

log = logging.getLogger(__name__)

_BACKLOG = 4096


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("gateway").setLevel(logging.INFO)


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, factory: Callable[[], ASGIApp], settings: Settings) -> None:
        config = uvicorn.Config(
            factory,
            factory=True,
            http=functools.partial(HttpProtocol, settings.request_timeout),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_config=None,
            proxy_headers=False,
            backlog=_BACKLOG,
        )
        super().__init__(config)
        self._settings = settings
        self._is_hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the streams at once. Records are flushed all the same."""
        self._is_hurried = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        supervisor = multiprocessing.parent_process()
        return self.should_exit or (supervisor is not None and not supervisor.is_alive())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Fail /readyz, and refuse nobody until a load balancer has had time to see that."""
        runtime: Runtime = self.lifespan.state["runtime"]
        runtime.begin_draining()
        self.server_state.lame_duck = True  # each reply now closes its connection
        tasks = self.server_state.tasks
        begun, unlisted_at = list(tasks), time.monotonic() + self._settings.drain_delay
        deadline = unlisted_at + self._settings.grace_period
        log.info("Stopping, with %d in flight.", len(begun))

        await self._wait(lambda: False, unlisted_at)
        await self._wait(lambda: all(task.done() for task in begun), deadline)
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.02)  # for the requests of connections that were only just accepted
        await self._wait(lambda: not (tasks or runtime.jobs.cannot_stop), deadline)
        if tasks:
            log.warning("%d did not finish within GATEWAY_GRACE_PERIOD.", len(tasks))
            for task in tasks:
                task.cancel()  # which the pipeline tells its client of
            await asyncio.wait(tasks, timeout=1)
        for connection in list(connections := self.server_state.connections):
            connection.shutdown()
        await self._wait(lambda: not connections, deadline)  # slow readers take their last bytes
        await self.lifespan.shutdown()

    async def _wait(self, is_done: Callable[[], bool], deadline: float) -> None:
        while not (is_done() or self._is_hurried) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)


def serve(settings: Settings, listener: socket.socket, seat: Seat | None = None) -> None:
    def application() -> ASGIApp:
        app = create_app(settings, seat=seat)
        # What exists now lives as long as the process; a full collection need not walk it.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        # The loop waits this long for a busy thread, such as a reload, after each read or write.
        sys.setswitchinterval(0.001)
        return app

    configure_logging(settings)
    _allow_all_files()
    Server(application, settings).run(sockets=[listener])


def _allow_all_files() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    try:
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    except (ImportError, ValueError, OSError):  # Windows has no limit, and macOS no "unlimited"
        log.debug("The limit on open files stays as it was.")
