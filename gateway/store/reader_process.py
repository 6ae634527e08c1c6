"""Running reports and rollups in a child process.

A thread would not do: while it computes, the event loop waits for the interpreter after each read
or write, and every live stream stutters. The child imports this module and whatever its work
needs, which can take longer than the work. So keep FastAPI and the request path out of both, and
pydantic out of what runs unasked: rollups and alerts.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from gateway.store.base import StoreError

T = TypeVar("T")

_TIMEOUT_S = 300
_NICENESS = 10
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ReaderProcess:
    """A child that does one call at a time. It starts when needed, and lasts until `close`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    async def call(self, work: Callable[[], T]) -> T:
        """`work` and its result must be picklable. Cancelling the call ends the process."""
        if self._process and self._process.poll() is not None:  # it was killed while idle
            await self.close()
        # The event loop's own way to start a process forks, which stalls it for milliseconds.
        process, self._process = self._process or await asyncio.to_thread(_start), None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                result = await asyncio.to_thread(_exchange, process, pickle.dumps(work))
            self._process = process
        except TimeoutError:
            raise StoreError(f"reading the store took more than {_TIMEOUT_S} s") from None
        finally:
            if self._process is None:
                process.kill()  # the thread then finds the pipe closed, and cleans up
        if isinstance(result, StoreError):
            raise result
        return cast("T", result)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            await asyncio.to_thread(_reap, process)


async def call_in_subprocess(work: Callable[[], T]) -> T:
    """Use a process for this call alone, so that it holds no memory afterwards."""
    reader = ReaderProcess()
    try:
        return await reader.call(work)
    finally:
        await reader.close()


def _start() -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C reaches only the server
        )
    except OSError as error:
        raise StoreError(f"no process could be started to read the store: {error}") from None


def _exchange(process: subprocess.Popen[bytes], pickled_work: bytes) -> object:
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(pickled_work)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        status = _reap(process)
        raise StoreError(f"the process reading the store ended with status {status}") from None


def _reap(process: subprocess.Popen[bytes]) -> int:
    """Close the pipes, wait for the process to end, and return its exit status."""
    with contextlib.suppress(OSError), process:
        pass
    return process.wait()


def serve() -> None:
    """The child's main function. It ends when its parent closes the pipe, or dies."""
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    gc.disable()  # the work makes many objects and hardly any cycles
    while True:
        try:
            work = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            result = work()
        except StoreError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        gc.collect()
