"""What each replica is doing just now, and what its latest failure was about."""

import re
import time
from collections import deque
from typing import Final

from gateway.errors import GatewayError
from gateway.upstream.health import Watched

_REMEMBERED: Final = 20  # outcomes
_BY_CODE: Final = {
    "backend_unreachable": "unreachable",
    "connect_timeout": "unreachable",
    "backend_disconnected": "broke_off",
    "incomplete_reply": "broke_off",
    **dict.fromkeys(
        ("backend_timeout", "first_token_timeout", "idle_timeout", "reply_timeout"), "timeout"
    ),
}
_BY_STATUS: Final = {401: "bad_key", 402: "no_credit", 429: "rate_limit", 504: "timeout"}
_OUT_OF_MEMORY: Final = re.compile(
    r"out of memory|outofmemory|\boom\b|failed to allocate|more system memory", re.IGNORECASE
)
_NO_CREDIT: Final = re.compile(
    r"insufficient[ _](credit|quota|balance|funds)|credit balance is too low", re.IGNORECASE
)


def fault_of(error: GatewayError) -> str | None:
    """A key of `records.record.FAULTS`, for an error of a call. None if the request is to blame."""
    said = f"{error.code} {error.message[:1000]}"
    if error.status in (400, 402, 403, 429) and _NO_CREDIT.search(said):
        return "no_credit"
    if error.status >= 500 and _OUT_OF_MEMORY.search(said):
        return "out_of_memory"
    if known := _BY_CODE.get(error.code) or _BY_STATUS.get(error.status):
        return known
    if error.code == "overloaded" and not error.is_backends_status:  # the gateway itself is
        return None
    if error.status < 500:
        return None
    return "overloaded" if error.status in (503, 529) else "server_error"


class ReplicaStatus:
    """Times are in Unix seconds, so that workers can compare theirs."""

    def __init__(self) -> None:
        self.calls: set[Watched] = set()
        self.answered_at = 0.0
        self.answering_since = 0.0  # its first answer, or the first after a failure
        self.failed_at = 0.0
        self.failing_since = 0.0  # the first failure after its last answer
        self.fault: str | None = None
        self.failures: deque[bool] = deque(maxlen=_REMEMBERED)  # of its latest calls

    def answered(self) -> None:
        at = time.time()
        if self.failed_at >= self.answered_at:
            self.answering_since = at
        self.answered_at = at
        self.failures.append(False)

    def failed(self, fault: str) -> None:
        at = time.time()
        if self.answered_at >= self.failed_at:
            self.failing_since = at
        self.failed_at, self.fault = at, fault
        self.failures.append(True)
