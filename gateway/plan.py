"""What the levers work on: one request's model, its edited body, and what was decided and why."""

from collections.abc import Callable
from typing import Final, Generic, NamedTuple, TypeVar, cast

from mypy_extensions import mypyc_attr

from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers
from gateway.policy.profiles import Profile
from gateway.wire.conversation import Conversation
from gateway.wire.request import Generation, Request

R = TypeVar("R", bound=Request, covariant=True)

SKIPPED: Final = "skipped"  # the tag of a lever that was needed and could not apply


class Origin(NamedTuple, Generic[R]):
    """What the client asked for."""

    model: Model
    request: R


@mypyc_attr(serializable=True)  # for `copy`
class Plan(Generic[R]):
    """One way to send one request: the model, the body as that model gets it, and the reasons.

    A plan edits its own copy of the request, so `origin` stays as the client wrote it and the
    planner can start over from there for another model. A plan holds nothing that needs closing.
    Its tags say what was done. Whatever steers the request is a field.
    """

    def __init__(
        self,
        policy: Policy,
        team: str,
        levers: Levers,
        model: Model,
        request: R,
        tags: dict[str, str] | None = None,
        reasons: dict[str, str] | None = None,
        headers: dict[bytes, bytes] | None = None,
    ) -> None:
        self.policy = policy
        self.team = team
        self.levers = levers
        self.model = model
        self.request = request.copy()
        self.tags = {} if tags is None else tags
        self.reasons = {} if reasons is None else reasons
        self.headers = {} if headers is None else headers  # the client's
        self.origin = Origin(model, request)
        self.pinned_replica: Address | None = None  # holds the conversation that this continues
        # The model that stores that conversation, if a lever once sent it to another one.
        self.holder: Model | None = None
        self.keeps_salt = False  # the team's cache stays its own, although the prefix lever is off
        self.is_routed = False  # the router found it simple, and moved it to the small tier
        self.is_as_sent = False  # a backend refused the edits, so they were taken back
        self.refused_edits: tuple[str, ...] = ()  # left out: the model has lately refused them
        self.moved_text = ""  # what the prefix lever moved to the end of the system text
        self.late_texts: tuple[str, ...] = ()  # and to system messages after the history
        self.has_fast_tier = False  # the gateway asked for it, and the client did not
        self.trimmed_tokens = 0
        self.limit: int | None = None  # the output limit that the gateway checks
        self.answer_limit: int | None = None  # a lower one for the visible part, beside reasoning
        self.limit_is_the_caps = False  # the client's own, if it sent one, was higher
        self.limit_is_ours = False  # the client sent none
        self.limit_is_default = False  # it is the default limit for structured answers
        self.limit_is_doubled = False  # `max_tokens` was added beside `max_completion_tokens`
        self.learned_profile: Profile | None = None  # the model's, with what this team has seen
        # Adds what retrieval found, which comes after planning, to this or another plan.
        self.add_passages: Callable[[Plan[Request]], None] | None = None
        self.dry_run: Plan[R] | None = None  # in observe mode, the plan that was not carried out

    @property
    def is_moved(self) -> bool:
        """Whether the gateway chose its model, in place of the one that was asked for."""
        return self.model is not self.origin.model

    @property
    def profile(self) -> Profile:
        """All that is known of the model, including whether it has been seen to reason."""
        return self.learned_profile or self.model.profile

    def as_generation(self) -> "Plan[Generation] | None":
        """This same plan, if its request asks a model to write."""
        return cast("Plan[Generation]", self) if isinstance(self.request, Generation) else None

    def as_conversation(self) -> "Plan[Conversation] | None":
        """This same plan, if its request has turns."""
        return cast("Plan[Conversation]", self) if isinstance(self.request, Conversation) else None

    def decide(self, lever: str, tag: str | None, reason: str) -> None:
        """A tag goes in the headers. Reasons are recorded, so they never quote the prompt."""
        self.reasons[lever] = reason
        if tag is not None:
            self.tags[lever] = tag

    def take_passages_of(self, other: "Plan[Request]") -> None:
        """Every plan for one request gets the same passages, from one search."""
        if other.add_passages:
            self.add_passages = other.add_passages
            self.add_passages(self)


# Starts over from the client's request, with these levers and, if one is given, for this model.
Replan = Callable[[Plan[Generation], Levers, Model | None], Plan[Generation]]
