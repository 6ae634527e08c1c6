"""Which headers cross the gateway, in each direction. All others stop here."""

from collections.abc import Mapping
from typing import Final

from gateway.errors import NO_RETRY, GatewayError
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.policy.match import header_text
from gateway.wire.translate.table import default_headers

# These go to whatever is called for the request. A model's profile names more for the model.
_TO_ANY_BACKEND: Final = frozenset(
    {b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent", b"tracestate"}
)
_READ_BY_LEVERS: Final = (b"x-gateway-", b"cache-control")

_PRODUCT: Final = "latency-gateway-"
_MAX_HOPS: Final = 8  # ends a loop among replicas, which do not know each other's names


def forwarded_headers(client_headers: dict[bytes, bytes], via: str) -> dict[str, str]:
    headers = {"content-type": "application/json", "via": via}
    for name in client_headers:
        if name in _TO_ANY_BACKEND:
            headers[name.decode()] = client_headers[name].decode("ascii", "ignore")
    return headers


def passed_on(
    forwarded: Mapping[str, str], client_headers: dict[bytes, bytes], model: Model
) -> Mapping[str, str]:
    """What a call to this model carries of the client's headers."""
    if picked := model.passed_headers.pick(client_headers):
        return {n.decode(): v.decode("ascii", "ignore") for n, v in picked} | dict(forwarded)
    return forwarded


def with_beta(forwarded: Mapping[str, str], beta: str) -> Mapping[str, str]:
    theirs = forwarded.get("anthropic-beta")
    return {**forwarded, "anthropic-beta": f"{theirs},{beta}" if theirs else beta}


def headers_that_matter(client_headers: dict[bytes, bytes], policy: Policy) -> dict[str, str]:
    """All that the gateway reads or passes on, for a request that is carried out later."""
    unlisted = map(policy.unlisted_model, policy.backends.values())
    models = (*policy.models.values(), *unlisted)  # any of them may come to answer it
    passed = {name for model in models for name, _ in model.passed_headers.pick(client_headers)}
    passed |= _TO_ANY_BACKEND
    return {
        name.decode("latin-1"): value.decode("latin-1")
        for name, value in client_headers.items()
        if name in passed or _is_read_by(policy, name)
    }


def headers_of_case(client_headers: dict[bytes, bytes], policy: Policy) -> dict[str, str]:
    """What an eval needs to give a stored request the same rule and levers. None holds a key."""
    return {
        header_text(name): header_text(value)
        for name, value in client_headers.items()
        if _is_read_by(policy, name)
    }


def _is_read_by(policy: Policy, name: bytes) -> bool:
    return name in policy.matched_headers or name.startswith(_READ_BY_LEVERS)


def headers_for(
    model: Model, replica: Address, path: str, forwarded: Mapping[str, str]
) -> dict[str, str]:
    headers = {**default_headers(path, model.backend.kind), **forwarded, **model.headers}
    if replica.basic_auth:
        headers["authorization"] = replica.basic_auth
    if "anthropic-beta" in forwarded and "anthropic-beta" in model.headers:
        headers["anthropic-beta"] += "," + forwarded["anthropic-beta"]
    return headers


# Recognising a request that has come back round, by the `Via` header that each hop extends.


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
