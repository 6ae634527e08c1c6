"""Choosing among a backend's replicas."""

import itertools

from gateway.policy.addresses import Address
from gateway.policy.compiled import Backend


class Replicas:
    def __init__(self) -> None:
        self._turn = itertools.count()

    def choose(self, backend: Backend) -> Address:
        return backend.replicas[next(self._turn) % len(backend.replicas)]
