"""Recognising a request that has come back round, by the `Via` header that each hop extends."""

from typing import Final

from gateway.errors import NO_RETRY, GatewayError

_PRODUCT: Final = "latency-gateway-"
_MAX_HOPS: Final = 8  # ends a loop among replicas, which do not know each other's names


def extend_via(received: bytes | None, instance: str) -> str:
    own = f"1.1 {_PRODUCT}{instance}"
    if not received:
        return own
    hops = [hop.strip() for hop in received.decode("ascii", "ignore").split(",") if _PRODUCT in hop]
    if own in hops or len(hops) >= _MAX_HOPS:
        message = (
            "The request has looped: a backend's URL in the policy leads back to this gateway."
        )
        raise GatewayError(508, "loop_detected", message, headers=NO_RETRY)
    return ", ".join([*hops, own])
