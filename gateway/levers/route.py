"""Route: let a small model answer simple requests. In doubt, the large one keeps them."""

from gateway.levers.fit import answer_tokens, obstacle, refit
from gateway.levers.plan import Plan
from gateway.levers.simplicity import doubt_about
from gateway.wire import reasoning
from gateway.wire.conversation import Conversation

_TOKENS_PER_PASSAGE = 500
_LONGEST_HISTORY = 40


class Router:
    def apply(self, plan: Plan[Conversation]) -> None:
        route = plan.levers.route
        if route is None or route.simple is None or route.simple == plan.model.name:
            return
        request, small = plan.request, plan.policy.models[route.simple]
        if doubt := _doubt(request):
            plan.decide("route", None, doubt)
            return
        added = answer_tokens(request, plan.levers.max_tokens)
        if plan.levers.retrieval:
            added += plan.levers.retrieval.top_k * _TOKENS_PER_PASSAGE
        if why_not := obstacle(request, plan.model, small, added):
            plan.decide("route", None, f"the question is simple, but '{small.name}' {why_not}")
            return
        refit(request, plan.model, small)
        plan.model = small
        plan.decide("route", small.name, "the question is short and plain")


def _doubt(request: Conversation) -> str | None:
    if len(request.items) > _LONGEST_HISTORY:
        return "the conversation is long"
    questions = [text for role, text in request.turns() if role == "user"]
    if not questions:
        return "there is no question to judge"
    if doubt := doubt_about(questions[-1]):
        return doubt
    if any(map(doubt_about, questions[:-1])):
        return "an earlier turn may be hard"
    if any(level in ("xhigh", "max") for level in reasoning.levels(request.body).values()):
        return "the client asked for the highest effort"
    return None
