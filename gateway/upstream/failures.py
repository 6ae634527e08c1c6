"""What a failed call says about trying again."""

import time
from email.utils import parsedate_to_datetime

from gateway.errors import GatewayError

# Another replica would do the same, or the request has come back round.
_NOT_THE_REPLICAS_FAULT = ("reply_too_large", "event_too_large", "loop_detected")
_DEAD_REPLICA = ("backend_unreachable", "backend_disconnected", "connect_timeout")


def may_succeed_elsewhere(error: GatewayError) -> bool:
    is_transient = error.status in (408, 429) or error.status >= 500
    return is_transient and error.code not in _NOT_THE_REPLICAS_FAULT


def adds_no_load(error: GatewayError) -> bool:
    """A replica that is gone did no work, so moving its requests cannot start a retry storm."""
    return error.code in _DEAD_REPLICA


def retry_after_s(error: GatewayError) -> float | None:
    headers = dict(error.headers)
    for name, unit_s in ((b"retry-after-ms", 0.001), (b"retry-after", 1)):
        text = headers.get(name, b"").decode("latin-1").strip()
        try:
            if text.replace(".", "", 1).isdecimal():
                return float(text) * unit_s
            if text:
                return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
        except (ValueError, OverflowError):
            continue
    return None
