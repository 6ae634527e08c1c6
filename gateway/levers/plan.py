"""What the levers work on: one request's model, its edited body, and what was decided and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers
from gateway.wire.request import Request

R = TypeVar("R", bound=Request, covariant=True)

SKIPPED = "skipped"  # the tag of a lever that was needed and could not apply


@dataclass(slots=True)
class Plan(Generic[R]):
    policy: Policy
    team: str
    levers: Levers
    model: Model
    request: R
    tags: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    headers: Mapping[bytes, bytes] = field(default_factory=dict)  # the client's
    origin: "tuple[Model, Request] | None" = None  # what the client asked for, to plan again from
    moved_text: str = ""  # what the prefix lever moved out of the system text
    limit: int | None = None  # the output limit that the gateway checks
    answer_limit: int | None = None  # and a lower one for the visible part, beside reasoning
    limit_is_ours: bool = False  # the client sent none
    rehearsal: "Plan[Request] | None" = None  # in observe mode, the plan that was not carried out

    def inherit(self, earlier: "Plan[Request]") -> None:
        """Keep what was decided about the request itself, rather than about the earlier model."""
        for lever in earlier.reasons.keys() - self.reasons.keys() - {"route"}:
            self.decide(lever, earlier.tags.get(lever), earlier.reasons[lever])

    def decide(self, lever: str, tag: str | None, reason: str) -> None:
        """A tag goes in the headers. Reasons are recorded, so they never quote the prompt."""
        self.reasons[lever] = reason
        if tag is not None:
            self.tags[lever] = tag
