"""The conversations of open sockets, so that a client sends only what is new.

A request that continues one is given all of it before the pipeline reads it. Levers, routing and
fallback therefore apply as they do over HTTP, and any backend can answer.
"""

from typing import NamedTuple

from gateway.runtime.lru import LRU
from gateway.wire.jsoncodec import encode


class History(NamedTuple):
    """All that led up to a response, and its output."""

    items: bytes = b""  # as JSON without the list's brackets, which is far smaller than objects
    stored_id: str | None = None  # the stored response that the first of them continued

    def followed_by(self, items: list[object]) -> "History":
        return self.joined(History(encode(items)[1:-1]))

    def joined(self, later: "History") -> "History":
        return History(b",".join(filter(None, (self.items, later.items))), self.stored_id)


class Histories:
    """Only a socket's own responses are found on it. Teams share the room fairly."""

    def __init__(self, room: int) -> None:
        self._held: LRU[tuple[object, str], History] = LRU(room)

    def find(self, session: object, response_id: str) -> History | None:
        return self._held.get((session, response_id))

    def hold(self, session: object, response_id: str, history: History) -> None:
        self._held.put((session, response_id), history, len(history.items) + len(response_id))

    def forget(self, session: object, response_id: str) -> None:
        self._held.pop((session, response_id))
