"""When a request really arrived, which can be long before the gateway reads it.

Linux notes when each socket last received data, even while it waits to be accepted. Where that does
not help, the wait is estimated from how late the event loop is running.
"""

import asyncio
import socket
import struct
import sys
from typing import Final

from gateway.records.timeline import now

# The kernel's clock ticks at least this often, so a shorter wait may be only a tick passing.
_TICK_MS: Final = 10
_LAST_DATA_RECV: Final = struct.Struct("52xI")  # of `struct tcp_info`, in milliseconds
_BEAT_S: Final = 0.05


def unread_for(connection: socket.socket | None) -> float | None:
    """The seconds since the connection's latest bytes came. None if the system does not say."""
    if sys.platform != "linux" or connection is None:
        return None
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECV.size)
        waited_ms: int = _LAST_DATA_RECV.unpack(info)[0]
    except (OSError, struct.error):
        return None
    return waited_ms / 1000 if waited_ms > _TICK_MS else 0.0


class LoopLag:
    """Notices when the event loop has not looked at its sockets for a while."""

    def __init__(self) -> None:
        self._due = now()
        self._stall = (0.0, 0.0)  # the start and end of the latest
        self._beat()

    def likely_wait(self) -> float:
        """What is read just after a stall came, on average, in the middle of it."""
        at, (start, end) = now(), self._stall
        if at - self._due > _BEAT_S:
            return (at - self._due) / 2
        return at - (start + end) / 2 if at - end < _TICK_MS / 1000 else 0.0

    def _beat(self) -> None:
        at = now()
        if at - self._due > _BEAT_S:
            self._stall = (self._due, at)
        self._due = at + _BEAT_S
        asyncio.get_running_loop().call_later(_BEAT_S, self._beat)
