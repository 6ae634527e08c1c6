"""Calls that generate no text, and so are passed on whole: embeddings, look-ups and the like."""

import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import quote

from gateway.core.exchange import Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError
from gateway.plan import Plan
from gateway.records.record import Record
from gateway.records.timeline import now
from gateway.resources.owner_index import Owner
from gateway.resources.ownership import Owners
from gateway.runtime.offload import READING
from gateway.settings import KB
from gateway.upstream.call import Call
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.headers import passed_on
from gateway.upstream.retries import may_lack_route
from gateway.wire.apis import CONVERSATIONS
from gateway.wire.conversation import Conversation
from gateway.wire.features import estimate_input_tokens
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.paths import objects_in
from gateway.wire.request import Request
from gateway.wire.stored_ids import MadeInStream, made_ids
from gateway.wire.usage import count_at, responses_usage

_STAGES = {"embeddings": "embed", "moderations": "moderation"}
TAIL = 4096  # a reply's usage is at its end, after the vectors, the images or the text
_USAGE = re.compile(r'"usage"\s*:\s*(?=\{)')
_QUICK_TO_DECODE = 256 * KB


async def forward(responder: Responder, plan: Plan[Request], dispatch: Dispatch) -> None:
    exchange = responder.exchange
    status, content = await fetch(exchange, plan, dispatch, _STAGES[plan.request.api])
    record_usage(exchange.record, usage_in(content[-TAIL:]))
    await responder.answer_json(status, content)


async def count_tokens(responder: Responder, plan: Plan[Request], dispatch: Dispatch) -> None:
    """The backend's own count or, if it has none, an estimate. Agents cannot do without one."""
    exchange, request, profile = responder.exchange, plan.request, plan.model.profile
    counted: tuple[int, bytes] | None = None
    if request.api in profile.apis and profile.counts_tokens:
        try:
            counted = await fetch(exchange, plan, dispatch, "tokenize")
        except GatewayError as error:
            if profile.strict_fields or not may_lack_route(error):
                raise
    if counted is None:
        prompt = CONVERSATIONS[request.api](request.body)
        count: Json = {"input_tokens": await exchange.offload.run(partial(_estimate, prompt))}
        if request.api == "responses":
            count["object"] = "response.input_tokens"
        exchange.decide("tokens", "estimated", f"'{plan.model.name}' has no count of its own")
        counted = 200, encode(count)
    await responder.answer_json(*counted)


def _estimate(prompt: Conversation) -> int:
    prompt.body = prompt.body | {"model": "any"}
    prompt.validate()
    return estimate_input_tokens(prompt)


async def fetch(
    exchange: Exchange, plan: Plan[Request], dispatch: Dispatch, stage: str
) -> tuple[int, bytes]:
    """The backend's status and body."""
    request, model = plan.request, plan.model
    fields = request.body | {"model": model.backend_name} if model.name else request.body
    body = await exchange.offload.run(partial(encode, fields))
    calls: list[Call] = []

    def on_call(call: Call) -> None:
        calls.append(call)
        exchange.record.attempts = len(calls)
        exchange.set_call(call)

    started = now()
    try:
        content = await dispatch.fetch(
            model,
            request.path,
            passed_on(exchange.forwarded, plan.headers, model),
            body,
            replica=plan.pinned_replica,
            connect_timeout_s=plan.levers.connect_timeout,
            on_call=on_call,
        )
    finally:
        exchange.timeline.stage(stage, started)
    return calls[-1].status, content


def object_in(content: bytes) -> Json:
    """A reply's JSON object, which is empty if it has none."""
    try:
        document = decode(content)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def usage_in(tail: bytes) -> object:
    text = tail.decode(errors="replace")
    for found in reversed(list(_USAGE.finditer(text))):
        try:
            return json.JSONDecoder().raw_decode(text, found.end())[0]
        except (ValueError, RecursionError):
            continue
    return None


def record_usage(record: Record, usage: object) -> None:
    """Compactions, images and transcripts report it as Responses does, and embeddings as Chat."""
    if isinstance(usage, dict):
        counts = responses_usage(usage)
        record.input_tokens = counts.input or count_at(usage, "prompt_tokens") or counts.input
        record.cached_tokens, record.output_tokens = counts.cached, counts.output


def query_for_backend(query: bytes) -> str:
    """Azure's clients add `api-version`, which is not OpenAI's. A backend's URL has its own."""
    kept = [field for field in query.split(b"&") if not field.startswith(b"api-version=")]
    return quote(b"&".join(kept), safe="=&%+[],")


async def forward_to_owner(
    responder: Responder,
    owners: Owners,
    owner: Owner,
    response_id: str,
    action: str,
    dispatch: Dispatch,
    screen: Callable[[list[Json]], Awaitable[bool]],
) -> None:
    """`screen` edits listed items, which may include an earlier answer that was withheld.

    This is where a response that ran in the background first shows what it made.
    """
    exchange, scope = responder.exchange, responder.exchange.client.scope
    model, replica = owner.locate(exchange.policy)
    headers = passed_on(exchange.forwarded, exchange.client.headers, model)
    exchange.set_call(call := dispatch.call_to(model, replica, headers))
    path = f"/responses/{quote(response_id, safe='')}{action}"
    await call.open(scope["method"], path, query=query_for_backend(scope["query_string"]))
    settings = dispatch.fleet.settings
    if not call.is_stream:
        content = await call.read_whole(settings.max_reply_size)
        is_quick = len(content) < _QUICK_TO_DECODE
        document = (
            object_in(content) if is_quick else await READING.run(partial(object_in, content))
        )
        if action == "/input_items":
            await owners.claim_items(exchange, items := objects_in(document.get("data")))
            if await screen(items):
                content = encode(document)
        else:
            owners.record_made(exchange.policy, owner, made_ids(document))
        await responder.answer_json(call.status, content)
        return
    await responder.start_stream()
    stream = MadeInStream(settings.max_event_size)
    while data := await call.read():
        owners.record_made(exchange.policy, owner, stream.feed(data))
        await responder.write(data)
    await responder.end_stream(b"", b"")
