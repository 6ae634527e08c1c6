"""Deciding what to send, and to which model. No I/O, so `gateway explain` runs this very code."""

from collections.abc import Mapping
from typing import cast

from gateway.errors import GatewayError
from gateway.levers.cap import apply_cap, ask_for_brevity
from gateway.levers.effort import apply_effort
from gateway.levers.fit import serves
from gateway.levers.plan import Plan
from gateway.levers.prefix.lever import PrefixLever
from gateway.levers.route import Router
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers
from gateway.timing.timeline import Timeline, now
from gateway.wire.chat.request import ChatRequest
from gateway.wire.chat_to_messages.request import TranslatedRequest
from gateway.wire.conversation import Conversation
from gateway.wire.paths import overlaid
from gateway.wire.request import Generation, Request

_NO_LEVERS = Levers()


class Planner:
    """Holds what levers remember between requests."""

    def __init__(self) -> None:
        self.router = Router()
        self.prefix = PrefixLever()

    def plan(
        self,
        policy: Policy,
        team: str,
        levers: Levers,
        model: Model,
        request: Request,
        timeline: Timeline,
        headers: Mapping[bytes, bytes] | None = None,
    ) -> Plan[Request]:
        """Plan a copy of `request`. The record gets each decision as it is made."""
        record = timeline.record
        _check_api(model, request)
        plan = Plan(
            policy,
            team,
            levers,
            model,
            request.copy(),
            record.levers,
            record.reasons,
            headers or {},
        )
        if levers.mode == "observe":
            plan.decide("mode", "observe", "levers are recorded and change nothing")
            plan.rehearsal = Plan(
                policy,
                team,
                levers,
                model,
                request.copy(),
                record.observed,
                record.reasons,
                plan.headers,
            )
            try:
                self._apply_levers(plan.rehearsal, timeline)
            except GatewayError:
                plan.rehearsal = None  # it would have been refused, and its tag says why
            plan.levers = _NO_LEVERS
        self._apply_levers(plan, timeline)
        return plan

    def _apply_levers(self, plan: Plan[Request], timeline: Timeline) -> None:
        """In this order: the model decides the dialect, and effort decides the cap's headroom."""
        levers = plan.levers
        chat = cast("Plan[Conversation]", plan) if isinstance(plan.request, Conversation) else None
        if levers.stream == "require":
            _require_stream(plan)
        if chat and levers.route:
            started = now()
            self.router.apply(chat)
            timeline.stage("route", started)
        _address_to_model(plan)
        if chat:
            apply_effort(chat)
            ask_for_brevity(chat)
        if isinstance(plan.request, Generation):
            apply_cap(cast("Plan[Generation]", plan))
        if chat and levers.prefix:
            started = now()
            self.prefix.apply(chat)
            timeline.stage("prefix", started)


def _check_api(model: Model, request: Request) -> None:
    if not serves(model.profile, request.api):
        message = (
            f"Backend '{model.backend.name}' does not offer /v1{request.path}"
            f" for '{model.name}'. It offers: {', '.join(model.profile.apis)}."
        )
        raise GatewayError(400, "unsupported_api", message, param="model")


def _require_stream(plan: Plan[Request]) -> None:
    if isinstance(plan.request, Generation) and not plan.request.wants_stream:
        plan.decide("stream", "required", "the rule refuses calls that do not stream")
        message = 'The policy requires streaming for this request. Set "stream": true.'
        raise GatewayError(400, "stream_required", message, param="stream")


def _address_to_model(plan: Plan[Request]) -> None:
    """Put the request in its backend's dialect, with the fields that the policy adds."""
    model = plan.model
    if isinstance(plan.request, ChatRequest) and "chat" not in model.profile.apis:
        plan.request = TranslatedRequest(plan.request, model.profile)
    if model.extra_body and isinstance(plan.request, Generation):
        plan.request.body = overlaid(plan.request.body, dict(model.extra_body))
