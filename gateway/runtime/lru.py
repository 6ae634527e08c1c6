"""Bounded tables: `LRU`, which teams share fairly, and `PerTeam`, with a value for each."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from operator import attrgetter
from time import monotonic
from typing import Final, Generic, TypeVar

from gateway.runtime.fairness import NO_TEAM, current_team

K = TypeVar("K")
V = TypeVar("V")

_WEIGHT: Final = attrgetter("weight")
_SWEEP_INTERVAL_S: Final = 60


class _Share(Generic[K]):
    """The keys that count against one team, from the least to the most recently used."""

    __slots__ = ("count", "keys", "latest", "team", "weight")

    def __init__(self, team: str) -> None:
        self.team = team
        self.keys: OrderedDict[K, None] = OrderedDict()
        self.count = 0  # how many entries it has ever had, which numbers them
        self.latest = 0  # the number of the most recently used entry
        self.weight = 0


class _Entry(Generic[K, V]):
    __slots__ = ("number", "share", "value", "weight")

    def __init__(self, value: V, weight: int, share: _Share[K]) -> None:
        self.value = value
        self.weight = weight
        self.share = share
        self.number = share.latest = share.count = share.count + 1


class LRU(Generic[K, V]):
    """A cache of the most recently used entries, up to a total weight. The default weight is 1.

    An entry counts against the team whose request put it. One team may use all the room while it is
    free, but entries are only evicted from a team that holds more than an equal share.

    No library is used because several of these sit on the request path, and a hit must be cheap. A
    large request is planned in a thread, so changes take a lock. A hit needs none.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._weight = 0
        self._lock = threading.Lock()
        self._entries: dict[K, _Entry[K, V]] = {}
        self._shares: dict[str, _Share[K]] = {}
        # the last share to be evicted from, which saves searching for the largest
        self._heavy: _Share[K] = _Share(NO_TEAM)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        _touch(key, entry)
        return entry.value

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return [(key, entry.value) for key, entry in self._entries.items()]

    def get_shared(self, key: K, make: Callable[[], V]) -> V:
        """Get or create an entry that teams use together, such as a model's speed.

        Once a second team has used it, it is never evicted to make room for the first.
        """
        entry = self._entries.get(key)
        if entry is None:
            self.put(key, value := make())
            return value
        owner = entry.share.team
        if owner and owner != current_team.get():
            self.put(key, entry.value, entry.weight, NO_TEAM)
        else:
            _touch(key, entry)
        return entry.value

    def put(self, key: K, value: V, weight: int = 1, team: str | None = None) -> None:
        """The entry counts against `team`, which defaults to the current request's."""
        self._lock.acquire()  # compiled, a `with` costs as much as the rest of a put
        try:
            self._put(key, value, weight, current_team.get() if team is None else team)
        finally:
            self._lock.release()

    def pop(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            del entry.share.keys[key]
            self._forget(key)
            return entry.value

    def _put(self, key: K, value: V, weight: int, team: str) -> None:
        if (entry := self._entries.get(key)) is not None:
            if entry.weight == weight and entry.share.team == team:
                entry.value = value
                _touch(key, entry)
                return
            del entry.share.keys[key]
            self._forget(key)
        if weight > self._capacity:
            return
        share = self._shares.get(team) or self._shares.setdefault(team, _Share(team))
        share.keys[key] = None
        self._entries[key] = _Entry(value, weight, share)
        share.weight += weight
        self._weight += weight
        while self._weight > self._capacity:
            heavy = share if share.weight >= self._heavy.weight else self._heavy
            if heavy.weight * len(self._shares) <= self._capacity:
                heavy = max(self._shares.values(), key=_WEIGHT)
            self._heavy = heavy
            self._forget(heavy.keys.popitem(False)[0])

    def _forget(self, key: K) -> None:
        """Remove an entry whose key has already been removed from its share."""
        entry = self._entries.pop(key)
        share = entry.share
        share.weight -= entry.weight
        self._weight -= entry.weight
        if not share.keys:
            del self._shares[share.team]


def _touch(key: K, entry: _Entry[K, V]) -> None:
    """Mark an entry as its team's most recently used."""
    if entry.share.latest != entry.number:
        try:
            entry.share.keys.move_to_end(key)
        except KeyError:  # another thread has just taken it out
            return
        entry.share.latest = entry.number


class _TeamEntry(Generic[V]):
    def __init__(self, value: V) -> None:
        self.value = value
        self.is_used = True  # since the last sweep, so that a look-up need not read the clock
        self.used_at = 0.0  # the time of the last sweep that found it used


class PerTeam(Generic[V]):
    """One value for each team, created on first use.

    Only `get_or_create` adds to the table, so it also sweeps it, at most once a minute. A team is
    forgotten once it has gone unused for `idle_s`, or has left the policy and is no longer in use.
    The policy therefore bounds the table. Only `get` may be called outside the event loop.
    """

    def __init__(self, idle_s: float, clock: Callable[[], float] = monotonic) -> None:
        self._idle_s = idle_s
        self._clock = clock
        self._entries: dict[str, _TeamEntry[V]] = {}
        self._swept_at = clock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, team: str) -> V | None:
        entry = self._entries.get(team)
        if entry is None:
            return None
        entry.is_used = True
        return entry.value

    def get_or_create(
        self, team: str, create: Callable[[], V], teams: Collection[str] | None = None
    ) -> V:
        """`teams` are all those in the policy. Without them, only idle teams are forgotten."""
        entry = self._entries.get(team)
        if entry is None:
            entry = self._entries[team] = _TeamEntry(create())
        entry.is_used = True
        if (now := self._clock()) - self._swept_at >= _SWEEP_INTERVAL_S:
            self._sweep(now, set(self._entries if teams is None else teams))
        return entry.value

    def items(self) -> list[tuple[str, V]]:
        return [(team, entry.value) for team, entry in self._entries.items()]

    def values(self) -> list[V]:
        return [entry.value for entry in self._entries.values()]

    def _sweep(self, now: float, teams: set[str]) -> None:
        self._swept_at = now
        for team, entry in list(self._entries.items()):
            if entry.is_used:
                entry.is_used, entry.used_at = False, now
            elif team not in teams or now - entry.used_at >= self._idle_s:
                del self._entries[team]
