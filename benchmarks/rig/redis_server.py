"""A real redis-server on loopback, which can be frozen, killed and started again."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.rig.processes import free_port


class RedisServer:
    def __init__(
        self, folder: Path, *config: str, sentinel: bool = False, password: str | None = None
    ) -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self._folder = folder / f"redis-{self.port}"
        self._folder.mkdir()
        lines = [f"port {self.port}", "bind 127.0.0.1", *config]
        lines += [f"requirepass {password}"] if password else []
        lines += [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        (self._folder / "redis.conf").write_text("\n".join(lines))
        self._command = ["redis-server", "redis.conf", *["--sentinel"] * sentinel]
        self.start()

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(redis.ConnectionError):
                self.client.ping()
                return
            time.sleep(0.01)
        raise RuntimeError("redis-server did not start")

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        self._process.send_signal(how)
        self._process.wait()
        self.client.close()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()
