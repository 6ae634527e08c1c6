"""The path of a call to one of these APIs: allow, limit, check its ids, send, note what it made."""

from functools import partial
from urllib.parse import parse_qsl

from gateway.errors import GatewayError
from gateway.http.scope import DEPLOYMENT
from gateway.http.upload import Upload
from gateway.levers.moderation.lever import ModerationLever
from gateway.limits.bodies import BodyBudget
from gateway.limits.charging import charge_request
from gateway.limits.limiter import Limiter
from gateway.policy.compiled import Backend, Policy
from gateway.proxy.admit import read_request
from gateway.proxy.exchange import Exchange
from gateway.proxy.forwarding import query_for_backend
from gateway.proxy.ownership import Lines, Owner, Owners
from gateway.proxy.resources.batches import check_batch, judge_lines
from gateway.proxy.resources.bodies import StreamedBody, is_read_as_json
from gateway.proxy.resources.listing import own_page
from gateway.proxy.resources.stored_text import check_items, withhold_flagged
from gateway.proxy.resources.transfer import Transfer
from gateway.proxy.responder import Responder
from gateway.settings import Settings
from gateway.upstream.call import Call
from gateway.upstream.dispatch import Dispatch
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import objects_in
from gateway.wire.request import expect_objects
from gateway.wire.resources.batch_lines import BatchLines
from gateway.wire.resources.ids import Named, named_ids, revealed_files
from gateway.wire.resources.routes import CONVERSATIONS, ResourceRequest, Route
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.responses.stored import named_state


class Resources:
    def __init__(
        self,
        settings: Settings,
        dispatch: Dispatch,
        owners: Owners,
        moderation: ModerationLever,
        limiter: Limiter,
        bodies: BodyBudget,
    ) -> None:
        self._settings = settings
        self._dispatch = dispatch
        self._owners = owners
        self._moderation = moderation
        self._limiter = limiter
        self._bodies = bodies

    async def handle(self, responder: Responder, route: Route, ids: dict[str, str]) -> None:
        exchange = responder.exchange
        policy, scope = exchange.policy, exchange.client.scope
        # Reports and metrics are split by rule, so each API gets a row of its own.
        exchange.record.rule = f"({route.api})"
        backend = _backend_for(policy, exchange.team, route.api)
        await charge_request(exchange, ResourceRequest({}), self._limiter)
        if not route.runs_model:
            scope.pop(DEPLOYMENT, None)

        query = query_for_backend(scope["query_string"])
        in_path = [Named(kind, given) for kind, given in ids.items()]
        holders = [await self._owners.own(exchange.team, outermost) for outermost in in_path[:1]]
        in_query = [named for field in parse_qsl(query) for named in named_ids(dict([field]))]
        await self._owners.check(exchange, in_path[1:] + in_query, only_own=True)
        # The API stands for a model, so that its failures open no breaker but its own.
        target = policy.unlisted_model(backend, f"({route.api})")
        transfer = Transfer(responder, self._dispatch, route, route.path.format(**ids), target)
        if _needs_first_replica(exchange, route):
            transfer.replica = backend.replicas[0]

        body: bytes | Upload | None = None
        streamed = None
        if route.takes == "nothing" or not _has_body(exchange):
            exchange.client.watch()
            if route.takes != "nothing":
                body = await self._checked_json(exchange, route, backend, {}, holders)
        elif route.takes == "json" or is_read_as_json(exchange):
            request = await read_request(responder, exchange.dialect, self._settings, self._bodies)
            body = await self._checked_json(exchange, route, backend, request.body, holders)
        else:
            streamed = self._streamed(exchange, route, backend, holders)
            body = await streamed.begin()
            self._watch_once_read(exchange, transfer, streamed, body)
        if holders:
            holder, transfer.replica = holders[0].locate(policy, next(iter(ids), "file"))
            transfer.target = policy.unlisted_model(holder.backend, target.name)

        if route.lists:
            await self._list(responder, transfer, route.lists, query)
            return
        call = await transfer.open(query, body, streamed.content_type if streamed else None)
        if route.method == "DELETE" and len(in_path) == 1:
            self._owners.note_deleted(holders[0], in_path[0])
        if route.makes == "image_edit":
            await self._claim_edit(exchange, call)
        if route.runs_model or not _has_ids_in_reply(route):
            await transfer.relay(call)
            return
        content, document = await transfer.read(call)
        lines = streamed and streamed.form and streamed.form.lines
        verdict = await judge_lines(exchange, self._owners, lines) if lines else None
        await self._claim(exchange, route, document, verdict)
        if route.api == CONVERSATIONS and await self._screen_items(exchange, route, document):
            content = encode(document)
        await responder.answer_json(call.status, content)

    # The request

    async def _checked_json(
        self, exchange: Exchange, route: Route, backend: Backend, body: Json, holders: list[Owner]
    ) -> bytes:
        """Adds to `holders` the owners of what the body names."""
        if route.api == CONVERSATIONS:
            expect_objects(body.get("items"), "items")
            items = ResponsesRequest({"input": body.get("items")})
            named = [*named_state(items), *named_ids(body)]
            holders += [o for o in await self._owners.check(exchange, named) if not holders]
            await check_items(exchange, self._moderation, items)
        else:
            if route.makes == "batch":
                await check_batch(exchange, self._owners, body)
            holders += await self._owners.check(exchange, named_ids(body), only_own=True)
        if route.runs_model and body.get("model"):
            body = body | {"model": _model_named(exchange, backend, body["model"])}
        return encode(body)

    def _streamed(
        self, exchange: Exchange, route: Route, backend: Backend, holders: list[Owner]
    ) -> StreamedBody:
        async def check(named: list[Named]) -> None:
            holders.extend(await self._owners.check(exchange, named, only_own=True))

        rename = partial(_model_named, exchange, backend) if route.runs_model else None
        may_be_batch = route.makes == "file" and exchange.policy.passes(exchange.team, "batches")
        lines = BatchLines() if may_be_batch else None
        return StreamedBody(exchange, self._settings, check, rename, lines)

    def _watch_once_read(
        self, exchange: Exchange, transfer: Transfer, streamed: StreamedBody, body: bytes | Upload
    ) -> None:
        """Until then, it is the reading that finds out if the client has left."""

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
        files = [Named("file", found) for entry in page["data"] for found in revealed_files(entry)]
        await self._owners.claim(exchange, files)
        await responder.answer_json(200, encode(page))

    async def _claim(
        self, exchange: Exchange, route: Route, document: Json, lines: Lines | None
    ) -> None:
        made = [Named("file", file_id) for file_id in revealed_files(document)]
        if route.makes:
            if not isinstance(document.get("id"), str):
                raise _unreadable(exchange, f"the new {route.makes}'s id")
            made.append(Named(route.makes, document["id"]))
        await self._owners.claim(exchange, made, lines)

    async def _claim_edit(self, exchange: Exchange, call: Call) -> None:
        """A later edit can go on from this one, which it names by the id of its request."""
        if request_id := call.reply_headers.get(b"x-request-id"):
            await self._owners.claim(exchange, [Named("image_edit", request_id.decode("latin-1"))])

    async def _screen_items(self, exchange: Exchange, route: Route, document: Json) -> bool:
        """Returns whether the document was changed."""
        is_one_item = route.method == "GET" and route.path.endswith("{item}")
        items = [document] if is_one_item else objects_in(document.get("data"))
        await self._owners.claim_items(exchange, items)
        return route.method == "GET" and await withhold_flagged(exchange, self._moderation, items)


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
        if backend and "responses" in policy.unlisted_model(backend).profile.apis:
            return backend
    message = "No backend speaks the Responses API itself, so none can keep a conversation."
    raise GatewayError(400, "unsupported_api", message)


def _needs_first_replica(exchange: Exchange, route: Route) -> bool:
    """What is listed, or used together, has to be in one place."""
    if route.api == CONVERSATIONS:
        return any(exchange.policy.passes(exchange.team, a) for a in ("files", "vector_stores"))
    return bool(route.makes or route.lists)


def _has_body(exchange: Exchange) -> bool:
    headers = exchange.client.headers
    return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0


def _has_ids_in_reply(route: Route) -> bool:
    is_completion = route.path.endswith("/complete")
    return bool(route.makes) or is_completion or route.api in (CONVERSATIONS, "batches")


def _model_named(exchange: Exchange, backend: Backend, asked: str) -> str:
    """Note the model that was asked for, and give the backend's name for it."""
    ResourceRequest({"model": asked}).validate()
    record, listed = exchange.record, exchange.policy.models.get(asked)
    record.asked_model = record.model = asked
    return listed.backend_name if listed and listed.backend is backend else asked


def _unreadable(exchange: Exchange, what: str) -> GatewayError:
    message = f"Backend '{exchange.record.backend}' did not give {what}."
    return GatewayError(502, "unreadable_reply", message)
