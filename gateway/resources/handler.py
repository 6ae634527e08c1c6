"""Handling a call to a passed-through API, such as files, batches, images or conversations.

The call is allowed, charged and checked for other teams' ids. It is then sent, and whatever it
creates is recorded as the team's.
"""

import logging
from functools import partial
from urllib.parse import parse_qsl, quote, urlencode

from gateway.core.exchange import Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError, bad_field
from gateway.http.cycle import DEPLOYMENT
from gateway.http.pool import Upload
from gateway.levers.moderation.lever import ModerationLever
from gateway.limits.admission import read_request
from gateway.limits.bodies import BodyBudget
from gateway.limits.limiter import charge_request
from gateway.limits.spend import SpendLimits
from gateway.policy.compiled import Backend, Model, Policy
from gateway.resources.batch_billing import BatchBilling
from gateway.resources.batches import BatchLines, BatchResults, check_batch, check_lines
from gateway.resources.bodies import StreamedBody, is_read_as_json
from gateway.resources.forwarding import query_for_backend
from gateway.resources.listing import own_page
from gateway.resources.moderation import (
    check_items,
    check_prompt,
    check_transcript,
    moderation_of,
    withhold_flagged,
)
from gateway.resources.owner_index import BatchTerms, LinesVerdict, Owner
from gateway.resources.ownership import Owners
from gateway.resources.routes import CONVERSATIONS, ResourceRequest, ResourceRoute
from gateway.resources.transfer import Transfer
from gateway.settings import Settings
from gateway.upstream.call import Call
from gateway.upstream.dispatch import Dispatch
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import objects_in
from gateway.wire.request import Request, expect_objects
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.stored_ids import Named, named_ids, revealed_files

log = logging.getLogger(__name__)

_AZURE_VERSION = "2025-04-01-preview"  # for a client that names none

# The call that undoes the creation of each kind of object. A part expires with its upload.
_UNDO = {
    "file": ("DELETE", "/files/{id}"),
    "vector_store": ("DELETE", "/vector_stores/{id}"),
    "conversation": ("DELETE", "/conversations/{id}"),
    "voice": ("DELETE", "/audio/voices/{id}"),
    "voice_consent": ("DELETE", "/audio/voice_consents/{id}"),
    "upload": ("POST", "/uploads/{id}/cancel"),
    "batch": ("POST", "/batches/{id}/cancel"),
    "file_batch": ("POST", "/vector_stores/{vector_store}/file_batches/{id}/cancel"),
}


class Resources:
    def __init__(
        self,
        settings: Settings,
        dispatch: Dispatch,
        owners: Owners,
        moderation: ModerationLever,
        spending: SpendLimits,
        billing: BatchBilling,
        bodies: BodyBudget,
    ) -> None:
        self._settings = settings
        self._dispatch = dispatch
        self._owners = owners
        self._moderation = moderation
        self._spending = spending
        self._billing = billing
        self._bodies = bodies

    async def handle(self, responder: Responder, route: ResourceRoute, ids: dict[str, str]) -> None:
        exchange = responder.exchange
        policy, scope = exchange.policy, exchange.client.scope
        # Reports and metrics are split by rule, so each API gets a row of its own.
        exchange.record.rule = f"({route.api})"
        backend = _backend_for(policy, exchange.team, route.api)
        if not route.runs_model:
            scope.pop(DEPLOYMENT, None)
        moderated = route if route.takes_text and moderation_of(exchange) else None
        has_body = route.takes != "nothing" and _has_body(exchange)
        is_json = has_body and (route.takes == "json" or is_read_as_json(exchange, moderated))
        request = await self._admit(responder, route, is_json=is_json)

        query = query_for_backend(scope["query_string"])
        in_path = [Named(kind, given) for kind, given in ids.items()]
        holders = [
            await self._owners.find_object(exchange.team, outermost) for outermost in in_path[:1]
        ]
        in_query = [named for field in parse_qsl(query) for named in named_ids(dict([field]))]
        await self._owners.check(exchange, in_path[1:] + in_query, only_own=True)
        if moderated:
            texts = [text for field in parse_qsl(query) for text in route.texts_in(dict([field]))]
            await check_prompt(exchange, self._moderation, texts)
        # The API is treated as a model, so that its failures open only its own circuit breaker.
        target = policy.unlisted_model(backend, f"({route.api})")
        transfer = Transfer(responder, self._dispatch, route, route.path.format(**ids), target)
        if _needs_first_replica(exchange, route):
            transfer.replica = backend.replicas[0]

        is_batch = route.makes == "batch"
        batch = await check_batch(exchange, self._owners, request.body) if is_batch else None
        body: bytes | Upload | None = None
        streamed = None
        if not has_body:
            exchange.client.watch()
            if route.takes != "nothing":
                body = await self._checked_json(exchange, route, backend, {}, holders)
        elif is_json:
            body = await self._checked_json(exchange, route, backend, request.body, holders)
        else:
            streamed = self._streamed(exchange, route, backend, holders, moderated)
            body = await streamed.begin()
            self._watch_once_read(exchange, transfer, streamed, body)
        if holders:
            holder, transfer.replica = holders[0].locate(policy, next(iter(ids), "file"))
            transfer.target = policy.unlisted_model(holder.backend, target.name)

        if route.lists:
            await self._list(responder, transfer, route.lists, query)
            return
        if batch:
            await self._create_batch(responder, route, transfer, query, body, *batch)
            return
        if route.runs_model:
            # With no name, the provider chooses. A form may yet name its model after its file.
            is_unnamed = not exchange.record.model and not isinstance(body, Upload)
            if is_unnamed and not policy.allows(exchange.team, ""):
                raise bad_field("model", "is required, since your team may use only some models")
            query = _on_azures_deployment(exchange, transfer, query)
        call = await transfer.open(query, body, streamed.content_type if streamed else None)
        if route.method == "DELETE" and len(in_path) == 1:
            self._owners.mark_deleted(holders[0], in_path[0])
        if route.makes == "image_edit":
            await self._claim_edit(exchange, call)
        if route.runs_model or not _has_ids_in_reply(route):
            await self._relay(exchange, route, transfer, call, holders)
            return
        content, document = await transfer.read(call)
        if route.makes or route.path.endswith("/complete"):
            lines = streamed.form.lines if streamed and streamed.form else None
            await self._claim_new(
                exchange, transfer, call, _made(exchange, route, document), ids, lines
            )
        if route.api == "batches":
            await self._settle_batches(exchange, transfer, [document])
        if route.api == CONVERSATIONS and await self._screen_items(exchange, route, document):
            content = encode(document)
        await responder.answer_json(call.status, content)

    # The request

    async def _admit(self, responder: Responder, route: ResourceRoute, *, is_json: bool) -> Request:
        """Charge the call to the team's limits, and read its body if that is JSON.

        Speech reports no usage, so the text of a prompt is charged by estimate.
        """
        exchange, charged = responder.exchange, ResourceRequest({})
        # A team with no money left can still fetch what it paid for, and cancel what costs more.
        may_cost = route.runs_model or route.makes or route.only_reads
        limiter = self._spending if may_cost else self._spending.rates
        read = partial(read_request, responder, exchange.dialect, self._settings, self._bodies)
        if is_json and route.runs_model:
            request = await read()
            texts = await exchange.offload.run(partial(route.texts_in, request.body))
            charged.text_size = sum(map(len, texts))
            await charge_request(exchange, charged, limiter)
            return request
        await charge_request(exchange, charged, limiter)
        return await read() if is_json else charged

    async def _checked_json(
        self,
        exchange: Exchange,
        route: ResourceRoute,
        backend: Backend,
        body: Json,
        holders: list[Owner],
    ) -> bytes:
        """Check and encode the body, and add the owners of what it names to `holders`."""
        named = await exchange.offload.run(partial(named_ids, body))
        if route.api == CONVERSATIONS:
            items = ResponsesRequest({"input": _items_of(body)})
            holders += [o for o in await self._owners.check(exchange, named) if not holders]
            await check_items(exchange, self._moderation, items)
        else:
            holders += await self._owners.check(exchange, named, only_own=True)
            if route.takes_text and moderation_of(exchange):
                texts = await exchange.offload.run(partial(route.texts_in, body))
                await check_prompt(exchange, self._moderation, texts)
        if route.runs_model and body.get("model"):
            body = body | {"model": _model_named(exchange, backend, body["model"])}
        return await exchange.offload.run(partial(encode, body))

    def _streamed(
        self,
        exchange: Exchange,
        route: ResourceRoute,
        backend: Backend,
        holders: list[Owner],
        moderated: ResourceRoute | None,
    ) -> StreamedBody:
        async def check(named: list[Named], texts: list[str]) -> None:
            holders.extend(await self._owners.check(exchange, named, only_own=True))
            await check_prompt(exchange, self._moderation, texts)

        rename = partial(_model_named, exchange, backend) if route.runs_model else None
        may_be_batch = route.makes == "file" and exchange.policy.passes(exchange.team, "batches")
        lines = BatchLines(exchange.policy, backend) if may_be_batch else None
        return StreamedBody(exchange, self._settings, check, rename, lines, moderated)

    def _watch_once_read(
        self, exchange: Exchange, transfer: Transfer, streamed: StreamedBody, body: bytes | Upload
    ) -> None:
        """Watch for a disconnect once the upload is read. Until then, reading it detects one."""

        def on_end() -> None:
            transfer.uploaded()
            exchange.client.watch()

        if isinstance(body, Upload):
            streamed.on_end = on_end
        else:
            exchange.client.watch()

    # The reply

    async def _list(self, responder: Responder, transfer: Transfer, kind: str, query: str) -> None:
        exchange = responder.exchange

        async def fetch(page_query: str) -> Json:
            document = (await transfer.read(await transfer.open(page_query)))[1]
            if "data" not in document:
                raise _unreadable(exchange, "a list")
            return document

        page = await own_page(self._owners, exchange.team, kind, query, fetch)
        if kind == "batch":
            await self._settle_batches(exchange, transfer, page["data"])
        await responder.answer_json(200, encode(page))

    async def _create_batch(
        self,
        responder: Responder,
        route: ResourceRoute,
        transfer: Transfer,
        query: str,
        body: bytes | Upload | None,
        lines: LinesVerdict,
        models: list[Model],
    ) -> None:
        exchange = responder.exchange
        async with self._billing.holding(exchange, lines, models) as terms:
            call = await transfer.open(query, body)
            content, document = await transfer.read(call)
            made = _made(exchange, route, document)
            await self._claim_new(exchange, transfer, call, made, {}, terms=terms)
        await self._settle_batches(exchange, transfer, [document])
        await responder.answer_json(call.status, content)

    async def _relay(
        self,
        exchange: Exchange,
        route: ResourceRoute,
        transfer: Transfer,
        call: Call,
        holders: list[Owner],
    ) -> None:
        if route.transcribes and any(options.output for options in moderation_of(exchange)):
            screen = partial(check_transcript, exchange, self._moderation, is_stream=call.is_stream)
            await transfer.relay(call, screen=screen)
        elif route.path == "/files/{file}/content" and holders[0].is_results:
            results = BatchResults()

            def claim_ids_in(piece: bytes) -> None:
                self._owners.claim_later(exchange, results.feed(piece))

            await transfer.relay(call, on_piece=claim_ids_in)
            claim_ids_in(b"\n")
        else:
            await transfer.relay(call)

    async def _claim_new(
        self,
        exchange: Exchange,
        transfer: Transfer,
        call: Call,
        made: list[Named],
        ids: dict[str, str],
        lines: BatchLines | None = None,
        terms: BatchTerms | None = None,
    ) -> None:
        """Store the owners of new objects.

        An object whose owner cannot be stored would be lost to its team and open to others. So
        the client then gets an error, and the object is removed from the backend.
        """
        try:
            verdict = await check_lines(exchange, self._owners, lines) if lines else None
            await self._owners.claim(exchange, made, verdict, terms)
        except GatewayError:
            for named in (named for named in made if named.kind in _UNDO):
                method, path = _UNDO[named.kind]
                path = path.format(id=quote(named.id, safe=""), **ids)
                if not await transfer.undo(call, method, path):
                    message = "The %s %a of team '%s' is left at backend '%s' with no stored owner."
                    log.error(message, named.kind, named.id, exchange.team, exchange.record.backend)
                    self._owners.claim_later(exchange, [named])
            raise

    async def _claim_edit(self, exchange: Exchange, call: Call) -> None:
        """A later image edit can continue this one, which it names by its request id."""
        if request_id := call.reply_headers.get(b"x-request-id"):
            made = [Named("image_edit", request_id.decode("latin-1"))]
            try:
                await self._owners.claim(exchange, made)
            except GatewayError:
                # The image has been paid for, and no team can continue an edit with no owner.
                self._owners.claim_later(exchange, made)

    async def _settle_batches(
        self, exchange: Exchange, transfer: Transfer, batches: list[Json]
    ) -> None:
        files = [file for batch in batches for file in revealed_files(batch)]
        await self._owners.claim(exchange, files)
        await self._billing.charge_ended(exchange, transfer.target.backend, batches)

    async def _screen_items(self, exchange: Exchange, route: ResourceRoute, document: Json) -> bool:
        """Claim and moderate a conversation's items, and return whether any was withheld.

        The reply to adding items is moderated too, since a reference among them comes back as the
        item that it names.
        """
        is_one_item = route.method == "GET" and route.path.endswith("{item}")
        items = [document] if is_one_item else objects_in(document.get("data"))
        await self._owners.claim_items(exchange, items)
        return await withhold_flagged(exchange, self._moderation, items)


def _made(exchange: Exchange, route: ResourceRoute, document: Json) -> list[Named]:
    """The objects that a call has created. They are claimed together, so all are owned or none."""
    if route.makes and not isinstance(document.get("id"), str):
        raise _unreadable(exchange, f"the new {route.makes}'s id")
    made = [Named(route.makes, document["id"])] if route.makes else []
    return made if route.makes not in (None, "batch") else made + revealed_files(document)


def _items_of(body: Json) -> list[Json] | None:
    for name in body:
        if name != "items" and name.casefold() == "items":  # a server written in Go would read it
            raise bad_field(name, "must be written as 'items'")
    expect_objects(body.get("items"), "items")
    return body.get("items")


def _backend_for(policy: Policy, team: str, api: str) -> Backend:
    spec = policy.pass_through.get(team)
    chosen = policy.backends[spec.backend] if spec and spec.backend else policy.default_backend
    if api != CONVERSATIONS:
        if not (chosen and policy.passes(team, api)):
            message = f"Your team may not use this API. An operator can add '{api}' to its"
            message += " `pass_through.apis` in the policy."
            raise GatewayError(403, "pass_through_required", message)
        return chosen
    for backend in (chosen, policy.default_backend, *policy.backends.values()):
        profile = policy.unlisted_model(backend).profile if backend else None
        if backend and profile and "responses" in profile.apis and profile.stores_responses:
            return backend
    message = "No backend keeps conversations. Use previous_response_id, with `store_responses`."
    raise GatewayError(400, "unsupported_api", message)


def _needs_first_replica(exchange: Exchange, route: ResourceRoute) -> bool:
    """Objects that are listed or used together have to be on the same replica."""
    if route.api == CONVERSATIONS:
        return any(exchange.policy.passes(exchange.team, a) for a in ("files", "vector_stores"))
    return bool(route.makes or route.lists)


def _has_body(exchange: Exchange) -> bool:
    headers = exchange.client.headers
    return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0


def _has_ids_in_reply(route: ResourceRoute) -> bool:
    is_completion = route.path.endswith("/complete")
    return bool(route.makes) or is_completion or route.api in (CONVERSATIONS, "batches")


def _model_named(exchange: Exchange, backend: Backend, asked: str) -> str:
    """Record the model that was asked for, and return the backend's name for it."""
    ResourceRequest({"model": asked}).validate()
    exchange.record.asked_model = exchange.record.model = asked
    model = exchange.policy.served_by(backend, asked)
    if refusal := exchange.policy.refusal_of(exchange.team, model):
        raise refusal
    return model.backend_name


def _on_azures_deployment(exchange: Exchange, transfer: Transfer, query: str) -> str:
    """Azure serves audio and images by deployment, beside its /v1. Return the query for that."""
    backend, asked, scope = transfer.target.backend, exchange.record.model, exchange.client.scope
    is_wanted = scope.get(DEPLOYMENT) or transfer.path.startswith("/audio/")
    if not (asked and is_wanted and backend.kind == "azure"):
        return query
    deployment = quote(exchange.policy.served_by(backend, asked).backend_name, safe="")
    if not deployment.strip("."):  # it would be another path
        return query
    transfer.path = f"/deployments/{deployment}{transfer.path}"
    if "api-version=" in backend.replicas[0].query:
        return query
    theirs = dict(parse_qsl(scope["query_string"].decode("latin-1"))).get("api-version")
    return "&".join(filter(None, (query, urlencode({"api-version": theirs or _AZURE_VERSION}))))


def _unreadable(exchange: Exchange, what: str) -> GatewayError:
    message = f"Backend '{exchange.record.backend}' did not give {what}."
    return GatewayError(502, "unreadable_reply", message)
