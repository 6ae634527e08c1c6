"""Responses that the gateway keeps itself, because the backend that answered keeps none.

A request that refers to one has its history filled in before it is planned. It is then like any
request that carries its own history, so levers, routing and fallback all apply to it.
"""

import contextlib
from functools import partial
from urllib.parse import parse_qs, quote

from gateway.core.exchange import After, Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError, bad_field
from gateway.policy.compiled import Model
from gateway.policy.levers import StoreResponses
from gateway.resources.ownership import Owners
from gateway.runtime.offload import READING, Offload
from gateway.settings import MB
from gateway.store.base import EntryKind, StoreError
from gateway.store.buffered import BufferedStore
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.responses.request import ResponsesRequest, is_reference
from gateway.wire.responses.writer import response_of
from gateway.wire.translate.fields import untranslatable
from gateway.wire.translate.responses_to_chat import HOW_TO_STORE
from gateway.wire.translate.table import is_redrafted

ROOM_PER_TEAM = 256 * MB
LARGEST = 4 * MB  # of a response, and of the conversation before it
_GONE = b""  # stored in place of what was deleted, or was too large to keep
_QUICK_TO_DECODE = 256 * 1024
_VALUES_PER_ITEM = 4  # JSON values, so that a long restored history counts as a large request


class StoredResponses:
    """Stores each response as two entries: the response, and all the input that it answered.

    No entry refers to an earlier one. So a conversation survives when its first turns expire, and
    continuing it takes two reads however long it is.
    """

    def __init__(self, store: BufferedStore, owners: Owners) -> None:
        self._store = store
        self._owners = owners

    async def restore(
        self,
        exchange: Exchange,
        request: ResponsesRequest,
        asked: Model,
        options: StoreResponses | None,
    ) -> None:
        """Put what the request refers to in its input, and arrange for its answer to be kept."""
        team, previous = exchange.team, request.previous_response_id
        if options is None:
            if previous:
                await self._check_held_by_backend(team, previous, request, asked)
            return
        if any(map(is_reference, request.items)):
            request.set_items(await self._with_referred_items(team, request.items))
        if previous and await self._is_kept(team, previous, asked):
            find = partial(self._find, team, previous, "previous_response_id")
            answer = await find()
            earlier = await find(part="input")
            request.set_items([*earlier["input"], *answer["output"], *request.items])
            del request.body["previous_response_id"]
            request.restored_from = previous
            values = exchange.offload.values + _VALUES_PER_ITEM * len(earlier["input"])
            exchange.offload = Offload(exchange.request_size, values)
        if request.body.get("store") is not False and not request.previous_response_id:
            exchange.keeps_answer |= not asked.profile.stores_responses
            exchange.after(After.SHARE, partial(self._keep, request.items, options.retention))

    async def answer(self, responder: Responder, response_id: str, action: str) -> None:
        """Answer a call to `/v1/responses/{id}`, for an id that the gateway made."""
        team, scope = responder.exchange.team, responder.exchange.client.scope
        found = await self._find(team, response_id, None)
        if action or parse_qs(scope["query_string"].decode("latin-1")).get("stream") == ["true"]:
            message = "A response that the gateway stores can only be fetched whole, or deleted."
            raise GatewayError(400, "unsupported_api", message)
        if scope["method"] == "DELETE":
            for part in ("response", "input"):
                self._store.put(_kind(team), f"{response_id} {part}", _GONE, 60)
            found = {"id": response_id, "object": "response", "deleted": True}
        await responder.answer_json(200, encode(found))

    async def _is_kept(self, team: str, previous: str, asked: Model) -> bool:
        if response_of(previous) or asked.profile.stores_responses:
            return response_of(previous) == previous
        with contextlib.suppress(GatewayError):  # if not, the server may have a store after all
            return bool(await self._find(team, previous, None))
        return False

    async def _check_held_by_backend(
        self, team: str, previous: str, request: ResponsesRequest, asked: Model
    ) -> None:
        if not response_of(previous):
            if not is_redrafted(request, asked.profile):
                return
            with contextlib.suppress(GatewayError):  # a fallback that stores may have answered
                await self._owners.find(team, previous)
                return
        raise untranslatable("previous_response_id", advice=HOW_TO_STORE)

    async def _with_referred_items(self, team: str, items: list[Json]) -> list[Json]:
        outputs: dict[str, dict[str, Json]] = {}
        whole, room = [], LARGEST
        for item in items:
            if holder := is_reference(item) and response_of(item.get("id")):
                if holder not in outputs:
                    response = await self._find(team, holder, "input")
                    outputs[holder] = {entry["id"]: entry for entry in response["output"]}
                if item["id"] not in outputs[holder]:
                    raise _not_found(item["id"], "input")
                item = outputs[holder][item["id"]]
                if (room := room - len(encode(item))) < 0:
                    raise bad_field("input", f"refers to over {LARGEST // MB} MB of stored items")
            whole.append(item)
        return whole

    def _keep(self, items: list[Json], retention_s: float, exchange: Exchange) -> None:
        attempt = exchange.attempt
        if not (attempt and attempt.reply.reassemble and exchange.record.outcome == "ok"):
            return
        if attempt.model.profile.stores_responses and not attempt.reply.writer:
            return
        response = attempt.reply.document()
        for part, value in (("response", encode(response)), ("input", encode({"input": items}))):
            kept = value if len(value) <= LARGEST else _GONE
            self._store.put(_kind(exchange.team), f"{response['id']} {part}", kept, retention_s)

    async def _find(
        self, team: str, response_id: str, param: str | None, part: str = "response"
    ) -> Json:
        try:
            stored = await self._store.get(_kind(team), f"{response_id} {part}", expected=True)
        except StoreError:
            message = "The gateway cannot read its store to find this response."
            raise GatewayError(503, "store_unavailable", message) from None
        if not stored:
            raise _not_found(response_id, param)
        is_quick = len(stored) < _QUICK_TO_DECODE
        found: Json = decode(stored) if is_quick else await READING.run(partial(decode, stored))
        return found


def _kind(team: str) -> EntryKind:
    """Each team has a kind with its own bound, so none can evict another's conversations."""
    return EntryKind(f"responses-of-{quote(team, safe='')}/1", room=ROOM_PER_TEAM)


def _not_found(stored_id: str, param: str | None) -> GatewayError:
    what = {"previous_response_id": "previous_response", "input": "item"}.get(
        param or "", "response"
    )
    message = (
        f"Your team has nothing stored under the id {stored_id!a}. A response is kept only"
        f" where the rule sets `store_responses`, for its retention, and up to {LARGEST // MB} MB."
    )
    return GatewayError(404, f"{what}_not_found", message, param=param)
