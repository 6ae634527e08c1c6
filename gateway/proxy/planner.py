"""Deciding what to send, and to which model. No I/O, so `gateway explain` runs this very code."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from gateway.errors import GatewayError, bad_field
from gateway.levers.cap import Reasoners, apply_cap, ask_for_brevity
from gateway.levers.effort import apply_effort
from gateway.levers.fit import answer_tokens_on, move, obstacle
from gateway.levers.hints import ask_for_parallel_tools, ask_for_reasoning_summary
from gateway.levers.hosted import ask_for_fast_tier, ask_for_verbosity
from gateway.levers.prefix.diagnosis import CacheDiagnosis
from gateway.levers.prefix.lever import PrefixLever
from gateway.levers.prefix.markers import (
    asks_for_salt,
    guard_salt,
    keep_salt,
    name_cache_of_completion,
)
from gateway.levers.route.lever import Router
from gateway.levers.trim.lever import TrimLever
from gateway.native import allow_thread_switch
from gateway.plan import SKIPPED, Plan
from gateway.policy.catalog import EDITS, switched_off, with_key
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import Levers
from gateway.policy.match import Facts
from gateway.policy.problems import suggestion
from gateway.proxy.refusals import ROUTE, Refusals
from gateway.records.timeline import Timeline, now
from gateway.upstream.candidate import team_timeout_of
from gateway.upstream.health import TeamTimeout
from gateway.wire.apis import TOKEN_COUNTS
from gateway.wire.conversation import Conversation
from gateway.wire.features import fields_used, path_of
from gateway.wire.paths import objects_in, overlaid
from gateway.wire.request import Generation, Request
from gateway.wire.translate.table import for_backend, is_redrafted, serves

R = TypeVar("R", bound=Request)


class Planner:
    """Applies a rule's levers to a request. It holds what they remember between requests."""

    def __init__(
        self,
        is_out: Callable[[Model, TeamTimeout | None], bool] = lambda *_: False,
        reasoners: Reasoners | None = None,
    ) -> None:
        self.router = Router()
        self.trim = TrimLever()
        self.prefix = PrefixLever()
        self.diagnosis = CacheDiagnosis()
        self.refusals = Refusals()
        self.reasoners = reasoners or Reasoners()
        self._is_out = is_out

    def plan(
        self,
        policy: Policy,
        team: str,
        levers: Levers,
        model: Model,
        request: R,
        timeline: Timeline,
        headers: dict[bytes, bytes] | None = None,
        holder: Model | None = None,
    ) -> Plan[R]:
        """Plan a copy of `request`. The record gets each decision as it is made.

        `holder` is another model, which has stored the conversation that the request continues.
        """
        record, headers = timeline.record, headers or {}
        if team in policy.restricted:
            _check_allowed(policy, team, holder or model, request)
        _check_api(model, request)
        plan = Plan(policy, team, levers, model, request, record.levers, record.reasons, headers)
        if levers.mode == "observe":
            plan.decide("mode", "observe", "the rule's own levers are recorded and change nothing")
            observed = levers.if_enforced
            plan.dry_run = Plan(
                policy, team, observed, model, request, record.observed, record.reasons, headers
            )
            try:
                self._apply_levers(plan.dry_run, timeline)
            except GatewayError:
                plan.dry_run = None  # it would have been refused, and its tag says why
            plan.levers = with_key(levers, "mode", "enforce")  # so no later plan observes again
        if holder:
            _continue_on(plan, holder)
        self._apply_levers(plan, timeline, may_route=not holder)
        return plan

    def plan_again(
        self, earlier: Plan[R], levers: Levers, target: Model | None, refused: tuple[str, ...] = ()
    ) -> Plan[R]:
        """Start over from the client's request, with other levers or for another model.

        It does without the `refused` edits. Raises GatewayError if that cannot be done.
        """
        model, request = earlier.origin
        plan = Plan(earlier.policy, earlier.team, levers, model, request, headers=earlier.headers)
        plan.pinned_replica = earlier.pinned_replica
        plan.keeps_salt = earlier.keeps_salt or asks_for_salt(earlier.levers)
        plan.refused_edits, holder = refused, earlier.holder
        if target and target is not model and target is not holder:
            _move_to(plan, target)
        elif holder and not (target is model and model.backend is holder.backend):
            _continue_on(plan, holder)
        self._apply_levers(plan, Timeline.unrecorded(), may_route=not (target or holder))
        return plan

    def avoids(self, plan: Plan[Request], model: Model) -> str | None:
        """Why a lever should not send the request to this model just now, if there is a reason."""
        if plan.team in plan.policy.restricted and plan.policy.refusal_of(plan.team, model):
            return f"the team may not use '{model.name}'"
        if ROUTE in self.refusals.of(plan, model):
            return f"'{model.name}' has lately refused such requests"
        if model is not plan.origin.model and self._is_out(model, team_timeout_of(plan)):
            return f"'{model.name}' is out"
        if _would_lose_stored_response(plan, model):
            return f"'{model.name}' stores no responses, and the client may continue from this one"
        return None

    def _apply_levers(
        self, plan: Plan[Request], timeline: Timeline, *, may_route: bool = True
    ) -> None:
        """In this order: the model decides the dialect, and effort decides the cap's headroom."""
        levers = plan.levers
        chat = plan.as_conversation()
        if levers.stream == "require":
            _require_stream(plan)
        if levers.moderation and levers.moderation.output and plan.request.body.get("background"):
            plan.decide("output", "refused", "an answer made in the background cannot be checked")
            raise bad_field("background", "cannot be used where the policy moderates answers")
        if chat and levers.route and may_route:
            started = now()
            self._route(chat)
            timeline.stage("route", started)
        if refused := self.refusals.of(plan, plan.model):
            levers = _leave_out(plan, refused)
        guard_salt(plan)
        allow_thread_switch()  # a large request is planned in a thread
        _address_to_model(plan)
        plan.learned_profile = self.reasoners.profile_for(plan.team, plan.model)
        if chat:
            apply_effort(chat)
            ask_for_reasoning_summary(chat)
            ask_for_parallel_tools(chat)
            ask_for_brevity(chat)
            if levers.speed or levers.verbosity:
                ask_for_fast_tier(chat)
                ask_for_verbosity(chat)
        if generation := plan.as_generation():
            apply_cap(generation)
        if chat and levers.trim:
            started = now()
            self.trim.apply(chat)
            timeline.stage("trim", started)
        if chat and levers.prefix:
            started = now()
            self.prefix.apply(chat)
            timeline.stage("prefix", started)
        elif generation and levers.prefix:
            name_cache_of_completion(generation)
        elif plan.keeps_salt and generation:
            keep_salt(generation)

    def _route(self, plan: Plan[Conversation]) -> None:
        route = plan.levers.route
        small = plan.policy.models[route.simple] if route and route.simple else plan.model
        if why_not := self.avoids(plan, small):
            plan.decide("route", None, why_not)
            self.router.remember_large(plan)
            if ROUTE in self.refusals.of(plan, small):
                plan.refused_edits += (ROUTE,)
        else:
            self.router.apply(plan)


def _would_lose_stored_response(plan: Plan[Request], model: Model) -> bool:
    asked, request = plan.origin
    if request.api != "responses" or plan.levers.store_responses:
        return False
    is_stored = request.body.get("store") is not False and not is_redrafted(request, asked.profile)
    return is_stored and is_redrafted(request, model.profile)


def _leave_out(plan: Plan[Request], refused: Sequence[str]) -> Levers:
    """Switch off the levers whose edits the model refuses, and return those that are left."""
    plan.keeps_salt |= asks_for_salt(plan.levers)
    for name in refused:
        lever = EDITS.get(name)
        if lever is None:  # it is one of the gateway's `Additions`, and no lever
            plan.refused_edits += (name,)
        elif name != ROUTE and lever.is_on(plan.levers):
            plan.levers = switched_off(plan.levers, [lever])
            plan.refused_edits += (lever.tag,)
            plan.decide(lever.tag, SKIPPED, f"'{plan.model.name}' has lately refused this edit")
    return plan.levers


def model_for(policy: Policy, request: Request) -> Model:
    if request.model is not None:
        return policy.model(request.model)
    if isinstance(request, Generation):  # a stored prompt names its own
        if policy.default_backend is None:
            raise bad_field("model", "is required, since the policy has no default_backend")
        return policy.unlisted_model(policy.default_backend)
    backends = (policy.default_backend, *policy.backends.values())
    models = (policy.unlisted_model(backend) for backend in backends if backend)
    if model := next((model for model in models if request.api in model.profile.apis), None):
        return model
    raise GatewayError(400, "unsupported_api", f"No backend offers /v1{request.path}.")


def team_for(policy: Policy, named: object, model: Model, facts: Facts | None = None) -> str:
    """The team that is named, or else the first with a rule for this request."""
    teams = policy.team_names
    if named is None:
        last = policy.rules[-1].place
        ruled = (t for t in teams if policy.rule_for(t, model, facts).place != last)
        return next(ruled, teams[0])
    if str(named) not in teams:
        raise ValueError(f"there is no team {named!r:.60}{suggestion(str(named), teams)}")
    return str(named)


def _continue_on(plan: Plan[Request], holder: Model) -> None:
    """The request is fitted to that model, as the one that began the conversation was."""
    if chat := plan.as_conversation():
        move(chat, holder)
    plan.model = plan.holder = holder
    plan.decide("route", holder.name, "the conversation goes on where it began")


def _move_to(plan: Plan[Request], target: Model) -> None:
    if refusal := plan.policy.refusal_of(plan.team, target):
        raise refusal
    _check_api(target, plan.request)
    if chat := plan.as_conversation():
        room = answer_tokens_on(target, chat)
        if why_not := obstacle(chat.request, plan.model, target, room, is_listed=True):
            raise GatewayError(400, "unfit_model", f"'{target.name}' {why_not}")
        move(chat, target)
    plan.model = target


def _check_allowed(policy: Policy, team: str, model: Model, request: Request) -> None:
    """OpenRouter's `models` and Anthropic's `fallbacks` name others that may answer instead."""
    body, models = request.body, [model] if model.name or isinstance(request, Generation) else []
    others = [entry.get("model") for entry in objects_in(body.get("fallbacks"))]
    others += body["models"] if isinstance(body.get("models"), list) else []
    models += [policy.served_by(model.backend, str(name)[:256]) for name in others[:100] if name]
    for each in models:
        if refusal := policy.refusal_of(team, each):
            raise refusal
    if len(others) > 100 or (body.get("fallbacks") and not isinstance(body["fallbacks"], list)):
        raise bad_field("fallbacks", "must be a short list of models that your team may use")


def _check_api(model: Model, request: Request) -> None:
    if not (serves(model.profile, request) or isinstance(request, TOKEN_COUNTS)):
        message = (
            f"Backend '{model.backend.name}' does not offer /v1{request.path}"
            f" for '{model.name}'. It offers: {', '.join(model.profile.apis)}."
        )
        raise GatewayError(400, "unsupported_api", message, param="model")


def _check_fields(plan: Plan[Request]) -> None:
    """A backend that ignores a field answers all the same, so only the gateway can say so."""
    profile, backend = plan.model.profile, plan.model.backend.name
    if profile.lacks and (lacking := fields_used(plan.request, profile.lacks)):
        message = (
            f"Backend '{backend}' does not support '{lacking[0]}',"
            " and would answer as if it had not been sent."
        )
        raise GatewayError(400, "unsupported_parameter", message, param=path_of(lacking[0]))
    if profile.ignores or plan.request.left_out:
        _tag_ignored_fields(plan)


def _tag_ignored_fields(plan: Plan[Request]) -> None:
    request, backend = plan.request, plan.model.backend.name
    if ignored := [*request.left_out, *fields_used(request, plan.model.profile.ignores)]:
        reason = f"backend '{backend}' ignores {', '.join(ignored)}"
        plan.decide("ignored", "+".join(map(path_of, ignored)), reason)


def _require_stream(plan: Plan[Request]) -> None:
    if isinstance(plan.request, Generation) and not plan.request.wants_stream:
        plan.decide("stream", "required", "the rule refuses calls that do not stream")
        message = 'The policy requires streaming for this request. Set "stream": true.'
        raise GatewayError(400, "stream_required", message, param="stream")


def _address_to_model(plan: Plan[Request]) -> None:
    """Put the request in its backend's dialect, with the fields that the policy adds."""
    model = plan.model
    if plan.request.api not in model.profile.apis and isinstance(plan.request, TOKEN_COUNTS):
        return  # the gateway answers it
    plan.request = for_backend(plan.request, model.profile, plan.policy.lacked_apis)
    _check_fields(plan)
    if model.extra_body and isinstance(plan.request, Generation):
        plan.request.body = overlaid(plan.request.body, dict(model.extra_body))
