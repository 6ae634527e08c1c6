"""A candidate is one place where a request may be sent: a model, and a replica that serves it."""

from collections.abc import Callable
from typing import Final

from gateway.plan import Plan
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model
from gateway.upstream.health import TeamTimeout
from gateway.upstream.replicas import AffinityKeys
from gateway.wire.conversation import Conversation
from gateway.wire.fingerprint import Fingerprint, fingerprint_of
from gateway.wire.reasoning import effort_in_force
from gateway.wire.request import Generation, Request

_CHARS_PER_TOKEN: Final = 4

# How many of a prompt's characters were sent before, and so may be cached.
CachedSize = Callable[[Fingerprint], int]


def team_timeout_of(plan: Plan[Request]) -> TeamTimeout | None:
    levers = plan.levers
    timeout_s = levers.first_token_timeout or levers.idle_timeout
    return TeamTimeout(plan.team, timeout_s) if timeout_s else None


class Candidate:
    def __init__(self, model: Model, team_timeout: TeamTimeout | None = None) -> None:
        self.model = model
        self.replica: Address = model.backend.replicas[0]  # until a better one is chosen
        self.team_timeout = team_timeout
        self.affinity_keys: AffinityKeys | None = None
        self.is_substitute = False  # the gateway chose this model, and the client another


class PlannedCandidate(Candidate):
    """A candidate for a request that generates text, with the plan that was made for its model.

    The prompt is hashed only when that is first needed, which is usually after it has been sent.
    """

    def __init__(self, plan: Plan[Generation], cached_size: CachedSize) -> None:
        super().__init__(plan.model, team_timeout_of(plan))
        self.plan = plan
        self.is_substitute = plan.is_moved and plan.holder is None
        self.has_side_effects = plan.request.has_side_effects
        self.effort: str | None = None
        if isinstance(plan.request, Conversation):
            self.effort = effort_in_force(plan.request.body, plan.profile)
        # What decides the model's speed, and its cache, beside the model itself.
        self.mode = f"{self.effort} fast" if plan.has_fast_tier else self.effort
        self._cached_size = cached_size
        self._prompt: Fingerprint | None = None
        self._uncached_tokens: int | None = None

    @property
    def prompt(self) -> Fingerprint | None:
        self.measure_prompt()
        return self._prompt

    @property
    def uncached_tokens(self) -> int:
        return self.measure_prompt()

    def measure_prompt(self) -> int:
        if self._uncached_tokens is None:
            plan, request = self.plan, self.plan.request
            if isinstance(request, Conversation):
                self._prompt = prompt = fingerprint_of(request, plan.team, plan.moved_text)
                size = prompt.size - self._cached_size(prompt)
            else:
                size = sum(map(len, request.client_texts()))
            self._uncached_tokens = size // _CHARS_PER_TOKEN
        return self._uncached_tokens
