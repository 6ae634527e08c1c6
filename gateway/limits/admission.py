"""Letting a request in: whose it is, and whether it is well-formed."""

import asyncio
from functools import partial
from typing import Final, TypeVar
from urllib.parse import unquote

from gateway.core.exchange import After, Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError, too_many
from gateway.http.body import read_body
from gateway.http.cycle import DEPLOYMENT
from gateway.limits.bodies import BodyBudget, Reservation
from gateway.native import allow_thread_switch
from gateway.policy.compiled import Caller, Policy, key_digest
from gateway.records.search import user_hash
from gateway.records.timeline import now
from gateway.runtime.fairness import current_team
from gateway.runtime.offload import READING, Offload
from gateway.settings import KB, MB, Settings
from gateway.upstream.headers import extend_via, forwarded_headers
from gateway.wire.jsoncodec import Json, decode_and_count
from gateway.wire.large_json import AT_ONCE, check_values, decode_in_pieces
from gateway.wire.request import Request
from gateway.wire.responses.request import ResponsesRequest, ResponsesUtility

R = TypeVar("R", bound=Request)

JOB_KEY_HEADER: Final = b"x-gateway-job-key"  # stored with a job: the name of the key that sent it

_LEAST_BACKLOG_S: Final = 0.001  # every request waits a moment for its task to start
_TOO_SHORT_FOR_MANY_VALUES: Final = 4 * KB
_SMALL: Final = 256 * KB
_PAUSE_S_PER_MB: Final = 0.00015
_READ_ANYWAY: Final = 64 * KB  # so that the refusal's record names its rule and model
_HAVE_INPUT_ITEMS: Final = (ResponsesRequest, ResponsesUtility)


def identify(policy: Policy, headers: dict[bytes, bytes]) -> Caller:
    """The key may be where the OpenAI, Anthropic or Azure SDK puts it.

    An SDK can add a stale one from its environment, so of several the first known one counts.
    """
    keys = []
    if key := headers.get(b"x-api-key"):
        keys.append(key)
    authorization = headers.get(b"authorization", b"")
    if authorization[:7].lower() == b"bearer " and (key := authorization[7:].strip()):
        keys.append(key)
    if key := headers.get(b"api-key"):
        keys.append(key)
    if len(keys) > 1:
        keys.sort(key=lambda key: key_digest(key) not in policy.callers)
    return policy.identify(keys[0] if keys else None)


def team_of(caller: Caller) -> str:
    if (team := caller.team) is None:
        message = "An admin key only reads reports. Use a team's key to call a model."
        raise GatewayError(403, "team_key_required", message)
    return team


def authenticate(exchange: Exchange, settings: Settings) -> None:
    client, policy, timeline = exchange.client, exchange.policy, exchange.timeline
    started = timeline.arrived
    if (cycle := client.cycle) and cycle.arrived and started - cycle.arrived > _LEAST_BACKLOG_S:
        timeline.arrived_earlier(cycle.arrived)
        if cycle.arrival_is_estimated:
            timeline.mark_estimated("backlog")
    via = extend_via(client.headers.get(b"via"), settings.instance)
    exchange.forwarded = forwarded_headers(client.headers, via)
    if not (team := client.job_of):
        caller = identify(policy, client.headers)
        team, exchange.record.key = team_of(caller), caller.key
    spec = policy.team_specs.get(team)
    if spec is None and not policy.is_open:
        raise GatewayError(403, "team_removed", "The job's team is no longer in the policy.")
    exchange.team = exchange.record.team = team
    if client.job_of and (key := unquote(client.headers.get(JOB_KEY_HEADER, b""))):
        exchange.record.key = key
        if (team, key) not in policy.key_names:
            raise GatewayError(401, "invalid_api_key", "The key that sent this job was revoked.")
    current_team.set(team)
    if client.job_of or (spec and spec.priority == "batch"):
        exchange.record.priority = "batch"
    timeline.own_s += timeline.stage("auth", started) - started


async def read_request(
    responder: Responder,
    dialect: type[R],
    settings: Settings,
    bodies: BodyBudget,
    *,
    will_stream: bool = True,
) -> R:
    exchange = responder.exchange
    client, record = exchange.client, exchange.record
    is_complete = client.cycle is not None and client.cycle.has_body
    is_limited = will_stream and not client.prefers_async  # a job or prefetch takes no slot yet
    if is_limited and not is_complete:
        _refuse_unread(exchange, bodies)
    hold = Reservation(bodies, exchange.team, exchange.timeline, is_limited)
    exchange.after(After.SHARE, hold.release)
    body = await read_body(client.receive, client.headers, settings, hold, is_complete=is_complete)
    started, exchange.request_size = now(), len(body)
    deployment = client.scope.get(DEPLOYMENT)
    if len(body) > _SMALL and Offload(len(body), body.count(b",") // 2).is_large:
        request, values = await READING.run(partial(_parsed, dialect, body, settings, deployment))
        await asyncio.sleep(len(body) / MB * _PAUSE_S_PER_MB)  # other streams get their turn
    else:
        request, values = _parsed(dialect, body, settings, deployment)
    if len(body) > _TOO_SHORT_FOR_MANY_VALUES:
        exchange.offload = Offload(len(body), values)
        hold.take_for_values(len(body), values)
    exchange.request = request
    record.asked_model = request.model
    if user := _end_user(request.body):
        record.user = user_hash(user)
    record.streamed = will_stream and request.wants_stream
    client.watch()
    exchange.timeline.worked(started)
    return request


def _end_user(body: Json) -> str | None:
    """By OpenAI's two names for it, or by Anthropic's."""
    user = body.get("safety_identifier") or body.get("user")
    if user is None and isinstance(metadata := body.get("metadata"), dict):
        user = metadata.get("user_id")
    return str(user)[:1024] if isinstance(user, str | int) else None


def _refuse_unread(exchange: Exchange, bodies: BodyBudget) -> None:
    """An upload that the team's limit would refuse, by this worker's requests alone."""
    spec = exchange.policy.team_specs.get(exchange.team)
    most = spec.limits.concurrent if spec and spec.limits else None
    if most and bodies.requests[exchange.team] >= most:
        declared = exchange.client.headers.get(b"content-length")
        if declared is None or int(declared) > _READ_ANYWAY:
            raise too_many(f"{most} concurrent requests", 1)


def _parsed(
    dialect: type[R], body: bytes, settings: Settings, deployment: str | None
) -> tuple[R, int]:
    """The request, and the number of its values."""
    if len(body) >= 2 * settings.max_json_values:  # each takes two bytes or more
        check_values(body, settings.max_json_values)
    if len(body) > AT_ONCE:
        fields, values = decode_and_count(body, settings.max_json_depth, decode_in_pieces)
        allow_thread_switch()
    else:
        fields, values = decode_and_count(body, settings.max_json_depth)
    request, most = dialect(fields), settings.max_messages
    turns = fields.get("input" if issubclass(dialect, _HAVE_INPUT_ITEMS) else "messages")
    if type(turns) is list and len(turns) > most:
        message = f"The request has more than {most:,} messages. The limit is GATEWAY_MAX_MESSAGES."
        raise GatewayError(400, "too_many_messages", message)
    if deployment:  # as on Azure, the path decides
        request.body["model"] = deployment
    request.validate()
    return request, values
