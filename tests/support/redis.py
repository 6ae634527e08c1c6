"""Real Redis servers on loopback, and a tap to put before one."""

import contextlib
import shutil
import socket
import threading

import pytest

from benchmarks.rig.redis_server import RedisServer


def start_redis(folder, *config, **options):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    return RedisServer(folder, *config, **options)


class Tap:
    """Passes connections on, and notes each write to Redis."""

    def __init__(self, port):
        self.sent = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                near, far = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", port)),
                )
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, is_request):
        with contextlib.suppress(OSError), source:
            while data := source.recv(2**20):
                if is_request:
                    self.sent.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
