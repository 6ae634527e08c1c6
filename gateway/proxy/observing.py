"""The observers of a pipeline, by the moments that they care about."""

from collections.abc import Callable

from gateway.observers import Observer
from gateway.proxy.exchange import Exchange


class Observers:
    """A method that an observer has left as it is would cost each request a call for nothing."""

    def __init__(self) -> None:
        self.began: list[Callable[[Exchange], object]] = []
        self.wants_answer: list[Callable[[Exchange], object]] = []
        self.finished: list[Callable[[Exchange], object]] = []

    def append(self, *observers: Observer) -> None:
        for observer in observers:
            for name in ("began", "wants_answer", "finished"):
                method = getattr(observer, name)
                if getattr(method, "__func__", None) is not getattr(Observer, name):
                    getattr(self, name).append(method)
