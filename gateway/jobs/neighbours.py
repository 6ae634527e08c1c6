"""Gateways on one data directory: which are running, and whose jobs this one may take over.

Each has a file, which its workers keep locked for as long as they live. Its methods block.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from gateway.store.sqlite.file import create_private

if sys.platform != "win32":
    import fcntl


class Identity(msgspec.Struct):
    place: str  # the policy's path, and the port
    policy: str  # its hash
    had_neighbour: bool = False  # a different gateway has run beside it

    def is_like(self, other: "Identity") -> bool:
        return self.place == other.place or self.policy == other.policy


class Stopped(NamedTuple):
    """Gateways that have left jobs behind."""

    ours: list[str]
    foreign: list[str]


class Neighbours:
    def __init__(self, folder: Path, instance: str) -> None:
        self._folder = folder
        self._own = folder / f"{instance}.gateway"
        self._lock: IO[bytes] | None = None

    def look(self, own: Identity, with_jobs: Collection[str]) -> Stopped:
        """Say who this gateway is, and sort those of `with_jobs` that have stopped."""
        others = set(with_jobs) - {self._own.stem}
        if sys.platform == "win32":  # with no locks to tell by, a folder serves one gateway
            return Stopped(list(others), [])
        with self._alone():
            self._hold_own_file()
            own.had_neighbour = _read(self._own).had_neighbour
            foreign = []
            for path in set(self._folder.glob("*.gateway")) - {self._own}:
                other = _read(path)
                if _is_locked(path):
                    others.discard(path.stem)
                    if not own.is_like(other):
                        own.had_neighbour = other.had_neighbour = True
                        _write(path, other)
                elif path.stem not in others:
                    path.unlink()
                # One that ran alone has been replaced by this one, whatever else has changed.
                elif other.had_neighbour and not own.is_like(other):
                    foreign.append(path.stem)
            _write(self._own, own)
        return Stopped(list(others.difference(foreign)), foreign)

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with create_private(self._folder / "gateways.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _hold_own_file(self) -> None:
        if self._lock is None or not self._own.exists():
            self.close()
            self._lock = create_private(self._own).open("ab")
            fcntl.flock(self._lock, fcntl.LOCK_SH)


def any_is_running(folder: Path) -> bool:
    """Whether a gateway has its jobs, and so all of its state, in this folder at the moment."""
    return sys.platform != "win32" and any(map(_is_locked, folder.glob("*.gateway")))


def _is_locked(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read(path: Path) -> Identity:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Identity)
    except msgspec.DecodeError:
        return Identity("", "")


def _write(path: Path, identity: Identity) -> None:
    if identity != _read(path):
        path.write_bytes(msgspec.json.encode(identity))
