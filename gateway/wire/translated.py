"""What the requests that a translation makes have in common."""

from typing import TypeVar

from gateway.wire.request import Request

R = TypeVar("R", bound=Request)


def copy_of(request: R) -> R:
    """Their constructors translate, so a copy is made without them."""
    twin = type(request).__new__(type(request))
    vars(twin).update(vars(request))
    twin.body, twin.left_out = request.body.copy(), request.left_out
    return twin
