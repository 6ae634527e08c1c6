"""Several worker processes on one socket. One that dies is replaced."""

import logging
import multiprocessing
import signal
import socket
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from gateway.server.process import serve
from gateway.settings import Settings
from gateway.workers import Seat, seats_for

log = logging.getLogger(__name__)

_STARTING_S = 10  # a worker that dies sooner may never have started, so the next one waits
_PAUSE_S = 1


def supervise(settings: Settings, listener: socket.socket) -> None:
    context = multiprocessing.get_context("spawn")
    seats: Sequence[Seat | None] = [None] * settings.workers
    try:
        seats = seats_for(settings.workers)
    except OSError as error:
        log.error("Workers share no memory, so each keeps its own limits and metrics: %s", error)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))

    def start(place: int) -> tuple[BaseProcess, float]:
        worker = context.Process(target=serve, args=(settings, listener, seats[place]))
        worker.start()
        return worker, time.monotonic()

    workers = [start(place) for place in range(settings.workers)]
    while not signals:
        wait([worker.sentinel for worker, _ in workers], timeout=0.1)
        for place, (worker, started) in enumerate(workers):
            if not (worker.is_alive() or signals):
                log.error("A worker ended with status %s, and is replaced.", worker.exitcode)
                if time.monotonic() - started < _STARTING_S:
                    time.sleep(_PAUSE_S)
                workers[place] = start(place)
    listener.close()  # or connections would queue here once the workers have closed theirs
    for worker, _ in workers:
        worker.terminate()
    for worker, _ in workers:
        worker.join()
