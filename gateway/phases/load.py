"""A plan, with what choosing a replica and predicting a wait need to know of it."""

from gateway.levers.plan import Plan
from gateway.levers.prefix.diagnosis import CacheDiagnosis
from gateway.upstream.affinity import Keys
from gateway.upstream.fleet import Fleet
from gateway.wire.conversation import Conversation
from gateway.wire.fingerprint import Fingerprint, fingerprint_of
from gateway.wire.reasoning import effort_in_force
from gateway.wire.request import Generation

_CHARS_PER_TOKEN = 4


class Load:
    """The prompt is read only when asked about, which is usually after it has been sent."""

    __slots__ = ("_prompt", "_seen", "_uncached_tokens", "effort", "keys", "plan")

    def __init__(self, plan: Plan[Generation], seen: CacheDiagnosis) -> None:
        self.plan = plan
        self.effort: str | None = None
        if isinstance(plan.request, Conversation):
            self.effort = effort_in_force(plan.request.body, plan.model.profile)
        self.keys: Keys | None = None
        self._seen = seen
        self._prompt: Fingerprint | None = None
        self._uncached_tokens: int | None = None

    @property
    def prompt(self) -> Fingerprint | None:
        self.measure()
        return self._prompt

    @property
    def uncached_tokens(self) -> int:
        return self.measure()

    def measure(self) -> int:
        if self._uncached_tokens is None:
            plan, request = self.plan, self.plan.request
            if isinstance(request, Conversation):
                self._prompt = prompt = fingerprint_of(request, plan.team, plan.moved_text)
                size = prompt.size - self._seen.shared_size(prompt)
            else:
                size = sum(map(len, request.client_texts()))
            self._uncached_tokens = size // _CHARS_PER_TOKEN
        return self._uncached_tokens

    def place(self, fleet: Fleet) -> "Load":
        """Work out where it belongs among its backend's replicas."""
        plan, backend = self.plan, self.plan.model.backend
        if len(backend.replicas) > 1 and backend.spec.affinity:
            affinity = fleet.replicas.affinity(plan.model)
            self.keys = affinity.keys(
                plan.request, plan.team, plan.moved_text, len(backend.replicas)
            )
        return self
