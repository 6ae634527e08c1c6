"""Real Redis servers on loopback, and a tap to put before one."""

import contextlib
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.gateway import eventually, free_port


class RedisServer:
    def __init__(self, folder, *config, sentinel=False, password=None):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            port=self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self._folder = folder / f"redis-{self.port}"
        self._folder.mkdir()
        lines = [f"port {self.port}", "bind 127.0.0.1", *config]
        lines += [f"requirepass {password}"] if password else []
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        (self._folder / "redis.conf").write_text("\n".join(lines))
        self._command = ["redis-server", "redis.conf", *["--sentinel"] * sentinel]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        yield
        self.start()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Tap:
    """Passes connections on, notes what is sent, and can hold it up."""

    def __init__(self, port):
        self.delay = 0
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
                    time.sleep(self.delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
