"""The rules that keep teams' objects apart at a backend where they share one account.

Whatever a team creates there, such as a response, a conversation or a file, is recorded as that
team's. A request that names another team's object gets a 404, and one that names its own goes to
the replica that holds it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache, partial
from typing import TypeVar

import msgspec

from gateway.core.exchange import After, Exchange
from gateway.core.responder import Responder
from gateway.errors import GatewayError, bad_field
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.resources.owner_index import (
    ANY_TEAM,
    CALL_STATE,
    BatchTerms,
    LinesVerdict,
    Owner,
    OwnerIndex,
)
from gateway.resources.routes import MADE_BY
from gateway.store.base import StoreError
from gateway.store.buffered import BufferedStore
from gateway.store.rows import RowStore
from gateway.upstream.attempt import Attempt
from gateway.wire.jsoncodec import Json
from gateway.wire.request import Request
from gateway.wire.responses.reply import ResponsesReply
from gateway.wire.responses.request import ResponsesRequest, ResponsesUtility
from gateway.wire.responses.writer import response_of
from gateway.wire.stored_ids import (
    MadeInStream,
    Named,
    conversation_id,
    made_ids,
    referred_item_ids,
)

T = TypeVar("T")
Found = TypeVar("Found")

_MADE_ELSEWHERE = ("prompt", "skill", "tunnel")  # only `shared_ids` can give these an owner
# A request with one of these fields, or with a provider's tool, can create more than its answer.
_MAY_MAKE = ("container", "prompt", "audio", "resumption")
_LOOKUPS_AT_ONCE = 64
_MOST_NAMED = 10_000
_MOST_RESPONSES = 4  # each that is not the team's own takes a look-up for every other team


class Owners:
    def __init__(self, store: BufferedStore, claims: RowStore, max_event_size: int) -> None:
        self._index = OwnerIndex(store, claims)
        self._max_event_size = max_event_size

    # Recording what a model's reply has created. The client never waits for the store here.

    def follow_reply(self, responder: Responder, attempt: Attempt, *, once_cleared: bool) -> None:
        """Record the team as the owner of the reply, and of the objects that it creates.

        With `once_cleared` the response is recorded only after moderation has passed it, so that
        an answer that was withheld cannot be fetched later.
        """
        exchange, request, reply = responder.exchange, attempt.plan.request, attempt.reply
        body = request.body
        if reply.id and isinstance(request, ResponsesRequest):
            if once_cleared:
                exchange.after(After.SHARE, partial(self._record_response, reply.id))
            else:
                self._record_response(reply.id, exchange)
            if conversation := conversation_id(request):
                self._record_own(exchange, body, [Named("conversation", conversation)])
        elif request.api == "messages" and isinstance(message := reply.envelope.get("id"), str):
            if "thread" in body or "diagnostics" in body:
                self._record_own(exchange, body, [Named("message", message)])
            elif len(exchange.policy.teams) > 1:
                exchange.after(After.OBSERVE, partial(self._record_plain_message, message))

        may_make = not body.keys().isdisjoint(_MAY_MAKE) or request.has_side_effects
        if may_make and exchange.record.streamed:
            self._record_own(exchange, body, made_ids(reply.envelope))  # already sent, perhaps
            self._watch_stream(responder, body)
        if isinstance(reply, ResponsesReply) or (may_make and not exchange.record.streamed):
            exchange.after(
                After.SHARE, lambda ended: self._record_own(ended, body, made_ids(reply.document()))
            )

    def record_made(self, policy: Policy, owner: Owner, made: Iterable[Named]) -> None:
        """Record an owner for new objects. Those in the policy's `shared_ids` never get one."""
        for named in made:
            if named.kind == "item":
                self._index.put_item(owner, named.id)
            elif not (self._index.is_cached(owner.team, named) or named.id in _shared_ids(policy)):
                self._index.put_object(owner, named)

    def _record_own(self, exchange: Exchange, body: Json, made: list[Named]) -> None:
        if body.get("store") is False:
            made = [named for named in made if named.kind != "item"]
        if made:
            self.record_made(exchange.policy, _owner_of(exchange), made)

    def _watch_stream(self, responder: Responder, body: Json) -> None:
        """Each id gets its owner as it is sent, since the stream may never reach its end."""
        exchange, other_tap = responder.exchange, responder.tap
        stream = MadeInStream(2 * self._max_event_size)  # an event can grow when it is repaired

        def tap(frames: bytes) -> None:
            with contextlib.suppress(GatewayError):  # the attempt itself enforces the size
                self._record_own(exchange, body, stream.feed(frames))
            if other_tap:
                other_tap(frames)

        responder.tap = tap

    def _record_response(self, response_id: str, exchange: Exchange) -> None:
        if exchange.record.outcome in (None, "ok"):
            self._index.put_response(_owner_of(exchange), response_id)

    def _record_plain_message(self, message_id: str, exchange: Exchange) -> None:
        self._index.put_plain_message(exchange.team, message_id)

    # Routing a model request to where its state is held

    async def route(
        self, exchange: Exchange, request: Request, named: list[Named], asked: Model
    ) -> tuple[Model, Address | None]:
        """Check the ids that a request names, and return the model and replica that hold them."""
        policy, owners = exchange.policy, dict[Named, Owner]()
        if len(policy.teams) > 1 or policy.pass_through:
            owners = await self._checked(exchange, named, only_own=False)
        else:
            with contextlib.suppress(GatewayError):  # a lone team needs the store only as a hint
                needed = [one for one in named if one.is_needed]
                owners = await self._checked(exchange, needed, only_own=False)
        model, replica = asked, None
        if isinstance(request, ResponsesRequest):
            model, replica = await self._continue_at(exchange, request, asked)
        elif isinstance(request, ResponsesUtility):
            held, replica = await self._continue_at(exchange, request.as_responses(), asked)
            model = asked if held.backend is asked.backend else held
        # Running state comes first: a file may be on several replicas, and a container cannot.
        in_order = sorted(owners, key=lambda one: one.kind not in CALL_STATE)
        replicas = (owners[one].replica_of(model) for one in in_order if one.is_needed)
        return model, replica or next(filter(None, replicas), None)

    async def _continue_at(
        self, exchange: Exchange, request: ResponsesRequest, asked: Model
    ) -> tuple[Model, Address | None]:
        """A stored conversation continues where it is stored, even if a lever sent it there."""
        if conversation_id(request) and not request.previous_response_id:
            return asked, None
        if not request.previous_response_id:
            return await self._follow_items(exchange, request, asked)
        owner = await self.find(exchange.team, request.previous_response_id, "previous_response_id")
        exchange.draw = owner.draw
        model, replica = owner.locate(exchange.policy)
        is_same_request = asked.name == owner.asked_model
        # A tool's result goes to the model that called the tool. A new question need not.
        if is_same_request and model.name != asked.name and request.question_index() is None:
            return model, replica
        if asked.backend is model.backend:
            return asked, replica
        if is_same_request:
            return model, replica
        problem = f"is held by backend '{owner.backend}', which does not serve '{asked.name}'"
        raise bad_field("previous_response_id", problem)

    async def _follow_items(
        self, exchange: Exchange, request: ResponsesRequest, asked: Model
    ) -> tuple[Model, Address | None]:
        """Some clients send an answer back as item ids, which a substitute model may hold."""
        ids = referred_item_ids(request) if request.continues_stored_state else ()
        with contextlib.suppress(GatewayError):  # the model that was asked for may know them
            owner = await self._index.of_item(ids[-1]) if ids else None
            if owner and owner.model != asked.name == owner.asked_model:
                model, replica = owner.locate(exchange.policy)
                is_in_tool_loop = request.role_of(request.items[-1]) == "tool"
                if is_in_tool_loop or model.backend is not asked.backend:
                    return model, replica
        return asked, None

    async def find(self, team: str, response_id: str, param: str | None = None) -> Owner:
        """Raises a 404. Another team's response is not found, just like one that never existed."""
        if owner := await self._index.of_response(response_id, team, expected=True):
            return owner
        raise _not_found(Named("response", response_id, param))

    # Recording conversations, and what is created through `pass_through`

    async def claim(
        self,
        exchange: Exchange,
        made: list[Named],
        lines: LinesVerdict | None = None,
        terms: BatchTerms | None = None,
    ) -> None:
        """Store the owners before the client hears of the objects, or raise a 503."""
        base = _owner_without_model(exchange)
        owners = {
            named: msgspec.structs.replace(
                base,
                lines=lines,
                is_results=named.param == "output_file_id",
                is_uncharged=named.kind == "batch",
                terms=terms if named.kind == "batch" else None,
            )
            for named in made
            # An id that the reply only mentions may be known. One that was just made never is.
            if named.param is None or await self._index.of_object(base.team, named) is None
        }
        try:
            await self._index.put_objects_now(owners)
        except StoreError:
            what = next(iter(owners)).kind.replace("_", " ")
            message = f"The gateway cannot write to its store to note that the {what} is your"
            message += " team's. Try again later."
            raise GatewayError(503, "store_unavailable", message) from None

    def claim_later(self, exchange: Exchange, made: list[Named]) -> None:
        """Like `claim`, but through the store's buffer, which waits until it can write."""
        self.record_made(exchange.policy, _owner_without_model(exchange), made)

    async def claim_items(self, exchange: Exchange, items: list[Json]) -> None:
        """Claim the items that have no owner yet.

        A client may have written them and chosen their ids. So an id that has an owner keeps it,
        and no file that they mention becomes the team's.
        """
        ids = [item["id"] for item in items if isinstance(item.get("id"), str)]
        owners = await _look_up_all(self._index.of_item, ids)
        new = [item_id for item_id, owner in zip(ids, owners, strict=True) if owner is None]
        try:
            await self._index.put_items_now(_owner_without_model(exchange), new)
        except StoreError:  # the team still reaches them through their conversation
            self.claim_later(exchange, [Named("item", item_id) for item_id in new])
        for container in {named for named in made_ids(items) if named.kind == "container"}:
            if await self._index.of_object(ANY_TEAM, container) is None:
                self.claim_later(exchange, [container])

    async def mark_charged(self, team: str, batch_id: str) -> Owner | None:
        """The batch's owner, the first time that it is asked for. Its tokens are then charged."""
        return await self._index.mark_charged(team, Named("batch", batch_id))

    def mark_deleted(self, owner: Owner, named: Named) -> None:
        """The owner is kept for a while, since a vector store may still list a deleted file."""
        self._index.put_object(owner, named, is_deleted=True)

    # Checking the ids that a request names

    async def find_object(self, team: str, named: Named) -> Owner:
        """Raises a 404. Another team's object is not found, just like one that never existed."""
        owner = await self._index.of_object(team, named)
        if (
            owner is None
            and named.kind == "file"
            and await self._index.of_object(ANY_TEAM, named) is None
        ):
            owner = await self._index.of_object(
                team, named, expected=True
            )  # a model may just have made it
        if owner is None:
            raise _not_found(named)
        return owner

    async def owned_ids(self, team: str, kind: str, ids: list[str]) -> set[str]:
        owners = await _look_up_all(
            partial(self._index.of_object, team), [Named(kind, given) for given in ids]
        )
        return {given for given, owner in zip(ids, owners, strict=True) if owner}

    async def check(
        self, exchange: Exchange, named: Iterable[Named], *, only_own: bool = False
    ) -> list[Owner]:
        """Raise a 404 unless the team may name them all. Returns the owners of its own ones."""
        return list((await self._checked(exchange, named, only_own=only_own)).values())

    async def _checked(
        self, exchange: Exchange, named: Iterable[Named], *, only_own: bool
    ) -> dict[Named, Owner]:
        distinct = list(dict.fromkeys(named))
        responses = 0 if only_own else sum(one.kind == "response" for one in distinct)
        if len(distinct) > _MOST_NAMED or responses > _MOST_RESPONSES:
            message = f"The request names more than {_MOST_NAMED:,} stored objects,"
            message += f" or more than {_MOST_RESPONSES} responses."
            raise GatewayError(400, "invalid_request", message)
        owners = await _look_up_all(partial(self._check_one, exchange, only_own), distinct)
        return {one: owner for one, owner in zip(distinct, owners, strict=True) if owner}

    async def _check_one(self, exchange: Exchange, only_own: bool, named: Named) -> Owner | None:
        """An id that the gateway has never seen was made elsewhere, and is left to the backend.

        The exception is a team that makes objects of this kind through the gateway, which may name
        only its own.
        """
        team, policy = exchange.team, exchange.policy
        if named.kind == "response":
            if only_own:
                return await self.find(team, named.id, named.param)
            await self._check_response(exchange, named)
            return None
        has_entries = named.kind != "item" and named.kind not in _MADE_ELSEWHERE
        if has_entries and (owner := await self._index.of_object(team, named)):
            return owner
        if team in policy.pass_through and named.id in policy.pass_through[team].shared_ids:
            return await self._index.of_object(ANY_TEAM, named) if has_entries else None
        holder = await self._team_of(named)
        if holder == team:
            return None
        if holder is not None or named.id in _shared_ids(policy):
            raise _not_found(named)
        if not has_entries or named.by_model:
            return None
        if named.kind in CALL_STATE:
            # Another worker may not have written it yet, and only one replica can continue it.
            has_replicas = any(len(backend.replicas) > 1 for backend in policy.backends.values())
            is_worth_waiting = named.is_needed and has_replicas and not only_own
            return (
                await self._index.of_object(team, named, expected=True)
                if is_worth_waiting
                else None
            )
        if only_own or policy.passes(team, MADE_BY.get(named.kind)):
            return await self.find_object(team, named)
        return None

    async def _check_response(self, exchange: Exchange, named: Named) -> None:
        """Responses have no `ANY_TEAM` entry, so every team's key has to be tried.

        An id that the gateway made up is harmless, since no provider knows it.
        """
        if response_of(named.id) or await self._index.of_response(named.id, exchange.team):
            return
        if any(
            await _look_up_all(
                partial(self._index.of_response, named.id), list(exchange.policy.teams)
            )
        ):
            raise _not_found(named)

    async def _team_of(self, named: Named) -> str | None:
        """The team that was last seen to make it."""
        if named.kind in _MADE_ELSEWHERE:
            return None
        if named.kind == "item":
            owner = await self._index.of_item(named.id)
        else:
            owner = await self._index.of_object(ANY_TEAM, named)
        if owner is None and named.kind == "message":
            return await self._index.team_of_plain_message(named.id)
        return owner.team if owner else None


def _owner_of(exchange: Exchange) -> Owner:
    record = exchange.record
    asked = exchange.policy.model(record.asked_model).name if record.asked_model else ""
    place = record.model or "", record.backend or "", record.replica or ""
    return Owner(exchange.team, asked, *place, exchange.draw)


def _owner_without_model(exchange: Exchange) -> Owner:
    """The owner of an object that no model made."""
    record = exchange.record
    return Owner(exchange.team, "", "", record.backend or "", record.replica or "")


@lru_cache(maxsize=2)  # the policy in force, and the one that older requests still have
def _shared_ids(policy: Policy) -> frozenset[str]:
    return frozenset(given for spec in policy.pass_through.values() for given in spec.shared_ids)


async def _look_up_all(look_up: Callable[[T], Awaitable[Found]], keys: list[T]) -> list[Found]:
    found: list[Found] = []
    for start in range(0, len(keys), _LOOKUPS_AT_ONCE):
        found += await asyncio.gather(*map(look_up, keys[start : start + _LOOKUPS_AT_ONCE]))
    return found


def _not_found(named: Named) -> GatewayError:
    which = "such token" if named.kind == "resumption" else f"id {named.id[:200]!a}"
    message = f"Your team has no {named.kind.replace('_', ' ')} with {which}."
    kind = "previous_response" if named.param == "previous_response_id" else named.kind
    return GatewayError(404, f"{kind}_not_found", message, param=named.param)
