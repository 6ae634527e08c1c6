"""The clock of one request. It writes what it measures into the request's record."""

from time import perf_counter
from typing import Final

from gateway.records.record import Record

now: Final = perf_counter


def _milliseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1000  # several times quicker than round()


class Timeline:
    __slots__ = ("arrived", "own_s", "record")

    def __init__(self, record: Record) -> None:
        self.record = record
        self.arrived = now()
        self.own_s = 0.0  # the gateway's own work, as opposed to waiting for anyone

    @classmethod
    def unrecorded(cls) -> "Timeline":
        """For work that no request is waiting for."""
        return cls(Record(0, "", 0, "", ""))

    def stage(self, name: str, start: float, end: float | None = None) -> float:
        """Note that a stage ran from `start` until `end` or now, and return its end."""
        end = now() if end is None else end
        self.record.stages_ms[name] = int((end - start) * 1e6) / 1000
        self.record.starts_ms[name] = int((start - self.arrived) * 1e6) / 1000
        return end

    def arrived_earlier(self, arrived: float) -> None:
        """The request had been waiting for the gateway since then. Call it before any stage."""
        waited_s, self.arrived = self.arrived - arrived, arrived
        self.record.at -= waited_s
        self.add_backlog(waited_s)

    def add_backlog(self, waited_s: float) -> None:
        earlier_s = self.record.stages_ms.get("backlog", 0) / 1000
        self.stage("backlog", self.arrived, self.arrived + earlier_s + waited_s)

    def mark_estimated(self, *names: str) -> None:
        self.record.estimated += [name for name in names if name not in self.record.estimated]

    def worked(self, since: float) -> None:
        self.own_s += now() - since
        self.record.gateway_ms = _milliseconds(self.own_s)

    def first_answer(self, at: float) -> None:
        self.record.ttft_ms = _milliseconds(at - self.arrived)

    def finish(self) -> None:
        self.record.gateway_ms = _milliseconds(self.own_s)
        self.record.total_ms = _milliseconds(now() - self.arrived)
