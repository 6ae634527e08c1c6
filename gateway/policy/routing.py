"""The policy keys of the route lever."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
)

from gateway.policy.profiles import Effort
from gateway.policy.router_file import TrainedRouter, read_router
from gateway.policy.values import (
    Count,
    Duration,
    Keyword,
    LocalPath,
    Many,
    Name,
    OnOrOff,
    OrOff,
    Pattern,
    Section,
    Share,
)


def _load_router(value: object, info: ValidationInfo) -> TrainedRouter:
    return read_router(TypeAdapter(LocalPath).validate_python(value, context=info.context))


# Read with the policy, so that a bad file is the policy's error and new weights change its hash.
RouterPath = Annotated[
    TrainedRouter,
    PlainValidator(_load_router),
    PlainSerializer(lambda router: router.digest),
    WithJsonSchema({"type": "string"}),
]


class Shadow(Section):
    share: Share = 0.01
    """How many of the rule's requests the other tier answers too."""
    tokens_per_hour: Count = 100_000
    """What one team's shadow calls may use under the rule, input and output together."""
    retention: Duration = 7 * 86400.0
    """How long a pair's text is kept."""


class Route(Section):
    simple: OrOff[Name] = None
    """The model that answers simple requests. Left out, it is the one that was asked for."""
    simple_effort: OrOff[Keyword[Effort]] = None
    """A ceiling on reasoning effort for simple requests."""
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    """The score that a turn needs to go small. Higher is more cautious."""
    router: OrOff[RouterPath] = None
    """A file from `gateway train`, in place of the built-in router."""
    always: Many[Pattern] = ()
    """Regular expressions for turns that count as simple, whatever their score."""
    never: Many[Pattern] = ()
    """Regular expressions for turns that keep a conversation large. They win over `always`."""
    allow_opt_out: bool = False
    """Let a client keep its model with the header `x-gateway-route: off`."""
    shadow: OnOrOff[Shadow] = None
    """Ask the other tier too, for a sample of requests, and store both answers."""

    def named_models(self) -> Iterator[tuple[str, str]]:
        """Each key that names a model, with that name."""
        if self.simple:
            yield "simple", self.simple

    def fault(self) -> str | None:
        """What is wrong with the section once the defaults are merged in."""
        return None if self.simple or self.simple_effort else "needs 'simple' or 'simple_effort'"
