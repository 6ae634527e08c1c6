"""What a cause of slowness is, and what the functions that look for one share."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gateway.reports.sample import (
    TimedRequest,
)

# Where a setting of a self-hosted server is the real remedy, by its kind and the cause.
SERVER_REMEDIES: dict[tuple[str | None, str | None], str] = {
    ("llamacpp", "slots"): "Start llama-server with a higher `--parallel`, or add replicas.",
    ("ollama", "slots"): "Start Ollama with a higher `OLLAMA_NUM_PARALLEL`, or add replicas.",
    ("llamacpp", "reading"): (
        "Add replicas: reading prompts takes most of the server's time, so more slots would gain"
        " little. A lower `--batch-size` lets llama-server go on writing while it reads."
    ),
    ("ollama", "reading"): (
        "Add replicas: reading prompts takes most of the server's time, so more slots would gain"
        " little."
    ),
    (
        "llamacpp",
        "expired",
    ): "Start llama-server with a higher `--cache-ram`, to hold more prompts.",
    ("ollama", "expired"): "Raise `OLLAMA_NUM_PARALLEL`: Ollama caches one prompt for each slot.",
    ("llamacpp", "history_rewritten"): (
        "Only ever append to a conversation. If turns must be dropped, llama-server's"
        " `--cache-reuse 256` can keep the work on those that follow."
    ),
}


@dataclass(frozen=True)
class Cause:
    """One cause of slowness, and what the requests would be without it."""

    stage: str
    lever: str
    title: str
    evidence: str
    remedy: str
    segment: Callable[[TimedRequest], float]  # a request's time that is due to this cause
    without: Callable[[TimedRequest], TimedRequest]
    levers: dict[str, Any] | None = None  # what to set in the team's own rule
    measure: str = "ttft"
    is_ceiling: bool = False  # the gain is the most that could be had
    backend: str | None = None  # if it is about the requests to one backend
    backend_keys: dict[str, Any] | None = None  # what to set on it
    length: str | None = None  # if it is about those of one length

    @property
    def changes_answers(self) -> bool:
        from gateway.policy.catalog import ANSWER_CHANGING  # slow to load, and rarely needed

        return any(lever.is_set_in(self.levers or {}) for lever in ANSWER_CHANGING.values())


def commonest(names: Iterable[str | None]) -> str | None:
    return next((name for name, _ in Counter(names).most_common(1)), None)
