"""The critical path of a request: the stages that it really waited for, each moment once."""

from collections.abc import Iterable
from typing import Final

from gateway.records.record import Record

APP: Final = "app:"  # before the name of a span that the application timed itself
OTHER: Final = "other"  # time in no stage, such as the upload and attempts that failed
STAGE_ORDER: Final = """
    backlog auth tokenize route prefix trim moderation embed retrieval rerank queue connect network
    prefill reasoning decode upload backend download post other
""".split()

_PLACES: Final = {stage: place for place, stage in enumerate(STAGE_ORDER)}
_SLACK_MS: Final = 0.05  # starts and lengths are rounded apart


def in_order(names: Iterable[str]) -> list[str]:
    """The application's spans, then the stages as a request meets them."""
    return sorted(names, key=lambda n: (-1 if n.startswith(APP) else _PLACES.get(n, 99), n))


def is_plain_sequence(record: Record) -> bool:
    """Whether the critical path is simply the stages, with the rest of the total as `other`."""
    if record.app_ms or record.backend_ms or record.network_ms is not None:
        return False
    return sum(record.stages_ms.values()) <= (record.total_ms or 0)


def critical_path(record: Record) -> dict[str, float]:
    """Milliseconds by segment. They add up to the total plus the application's own spans."""
    starts, total = record.starts_ms, record.total_ms or 0.0
    ends = [(starts.get(name, 0) + ms, ms, name) for name, ms in record.stages_ms.items()]
    ends.sort(reverse=True)
    path, reached = {}, total
    # Walking back from the end, a stage still running when its successor began held nothing up.
    for end, ms, name in ends:
        if end <= reached + _SLACK_MS:
            path[name] = ms
            reached = end - ms
    path[OTHER] = max(0.0, total - sum(path.values()))
    if "prefill" in path and (record.network_ms or record.backend_ms):
        waits = (("network", record.network_ms), ("queue", record.backend_ms.get("queue")))
        for name, reported in waits:
            if reported and reported > 0:
                part = min(reported, path["prefill"])
                path[name] = path.get(name, 0) + part
                path["prefill"] -= part
    for name, ms in record.app_ms.items():
        path[APP + name] = ms
    return path
