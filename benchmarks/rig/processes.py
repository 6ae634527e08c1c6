"""Starting servers on loopback, and stopping exactly those."""

import asyncio
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil
import yaml

ROOT = Path(__file__).parent.parent.parent
MODELS = Path(os.environ.get("GATEWAY_TEST_MODELS") or ROOT / ".cache/models")


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    folder: Path = Path()  # a gateway's policy and data

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def cpu_s(self) -> float:
        """With that of its child processes, running or ended."""
        return sum(sum(process.cpu_times()[:4]) for process in self._tree())

    async def at_rest(self) -> None:
        """Wait for work in the background, which would be charged to whatever is measured next."""
        for _ in range(100):
            before = self.cpu_s()
            await asyncio.sleep(0.3)
            if self.cpu_s() - before < 0.03:
                return

    def memory_mb(self) -> float:
        return sum(process.memory_info().rss for process in self._tree()) / 2**20

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def free_port() -> int:
    """One below the ephemeral range, where no other connection can take it before it is bound."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def server(
    command: Sequence[object],
    ready_path: str,
    *,
    env: Mapping[str, str] | None = None,
    core: int | None = None,
    cwd: Path = ROOT,
) -> Iterator[Server]:
    """Run a command that takes `--port`, optionally on one core."""
    port = free_port()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env={**os.environ, "GATEWAY_OFFLINE": "1", **(env or {})},
            cwd=cwd,
            stdout=log,
            stderr=log,
            preexec_fn=None if core is None else lambda: os.sched_setaffinity(0, {core}),
        ) as process,
    ):
        try:
            started = Server(port, psutil.Process(process.pid))
            deadline = time.monotonic() + 180
            while not _answers(started.url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read().decode()[-3000:]}")
                time.sleep(0.1)
            yield started
        except Exception:
            log.seek(0)
            print(
                f"The log of {command[0]} on port {port}:\n{log.read().decode()[-1500:]}",
                file=sys.stderr,
            )
            raise
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def write_policy(folder: Path, policy: Mapping[str, object]) -> Path:
    (draft := folder / "draft.yaml").write_text(yaml.safe_dump({"version": 1, **policy}))
    return draft.replace(folder / "policy.yaml")


@contextlib.contextmanager
def gateway(
    policy: Mapping[str, object],
    *,
    core: int | None = None,
    env: Mapping[str, str] | None = None,
    module: str = "gateway",
    checkout: Path = ROOT,
) -> Iterator[Server]:
    """`python -m` looks in the working directory first, so the code is that of `checkout`."""
    with tempfile.TemporaryDirectory() as folder:
        path = write_policy(Path(folder), policy)
        env = {"GATEWAY_DATA_DIR": folder, "GATEWAY_REDIS_URL": "", **(env or {})}
        command = [sys.executable, "-m", module, "serve", "--policy", path]
        with server(command, "/readyz", env=env, core=core, cwd=checkout) as started:
            yield replace(started, folder=Path(folder))


def llama_server(model: str, *options: object) -> contextlib.AbstractContextManager[Server]:
    fixed = ["--alias", model, "--host", "127.0.0.1", "-c", 8192, "--jinja"]
    return server(["llama-server", "-m", MODELS / f"{model}.gguf", *fixed, *options], "/health")
