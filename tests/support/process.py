"""The `gateway` command as a process of its own."""

import contextlib
import os
import subprocess
import sys

import httpx

from tests.support.gateway import Caller, eventually, free_port

COMMAND = (sys.executable, "-m", "gateway")


def environment_of(settings):
    return {f"GATEWAY_{name.upper()}": str(value) for name, value in settings.items()}


def answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def running(*command, ready_url, env=None, **options):
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | (env or {}), **options
    ) as process:
        try:
            eventually(lambda: process.poll() is not None or answers(ready_url), timeout=90)
            assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def gateway_process(*arguments, data_dir, command=COMMAND, env=None, **options):
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", {"GATEWAY_DATA_DIR": str(data_dir)} | (env or {})
    with running(
        *command, *arguments, "--port", port, ready_url=f"{url}/readyz", env=env, **options
    ) as process:
        caller = Caller(url)
        caller.process = process
        with contextlib.closing(caller.http):
            yield caller
