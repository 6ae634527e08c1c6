"""Where the owners of a backend's objects are stored, with a cache in front.

ownership.py has the rules that decide who owns what, and who may name it.
"""

import hashlib
from collections.abc import Mapping

import msgspec

from gateway.errors import GatewayError
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.runtime.lru import LRU
from gateway.settings import MB
from gateway.store.base import EntryKind, StoreError
from gateway.store.buffered import BufferedStore
from gateway.store.rows import Hold, RowStore
from gateway.wire.stored_ids import Named

CALL_STATE = ("container", "message", "audio", "resumption")  # left at a provider by a model call
ANY_TEAM = ""  # in place of a team: finds whichever team last made an object with that id

_RESPONSE_KIND = EntryKind("response-owner/1")
_ITEM_KIND = EntryKind("item-owner/1", room=256 * MB)  # keyed by the item's id alone
# Conversations, files and the like. Each has one entry under its team and one under `ANY_TEAM`,
# because servers that number their objects can give two teams the same id. The kind has no room
# limit, since a team that filled it would cost the others their files.
_OBJECT_KIND = EntryKind("object-owner/1")
# The same two entries for `CALL_STATE`, which is bounded because any request can add to it.
_CALL_STATE_KIND = EntryKind("call-state-owner/1", room=256 * MB)
# The team of a message that asked for nothing to be kept. These are many, so they are a separate
# kind, where they cannot evict the messages of a thread.
_PLAIN_MESSAGE_KIND = EntryKind("message-team/1", room=32 * MB)

_TTL_S = 30 * 86400  # as long as OpenAI keeps a response
_OBJECT_TTL_S = 400 * 86400  # a backend keeps objects for good, so using one renews its entry
_CLAIM_S = 7 * 86400


class LinesVerdict(msgspec.Struct, frozen=True):
    """What was found in the lines of an uploaded file, in case it becomes a batch."""

    fault: str | None = None
    generates: bool = True
    models: list[str] = []  # that its lines name
    count: int = 0
    input_tokens: int = 0  # an estimate
    output_tokens: int = 0  # the sum of the lines' limits


class BatchTerms(msgspec.Struct, frozen=True):
    """What is needed to charge a batch when it has ended."""

    model: str = ""  # as its lines name it
    count: int = 0  # of its lines
    hold: Hold | None = None


class Owner(msgspec.Struct, frozen=True, omit_defaults=True):
    """The team that made an object, and the replica that holds it."""

    team: str
    asked_model: str
    model: str
    backend: str
    replica: str
    draw: int | None = None  # keeps the conversation in one arm of a trial
    lines: LinesVerdict | None = None
    is_results: bool = False  # a batch's results: the objects that its lines mention are the team's
    is_uncharged: bool = False  # a batch whose tokens have not yet counted against the team
    terms: BatchTerms | None = None

    def locate(self, policy: Policy, kind: str = "response") -> tuple[Model, Address]:
        backend = policy.backends.get(self.backend)
        replicas = backend.replicas if backend else ()
        replica = next((address for address in replicas if str(address) == self.replica), None)
        if backend is None or replica is None:
            message = f"The replica that holds this {kind} is no longer in the gateway's policy."
            raise GatewayError(404, f"{kind}_not_found", message)
        model = policy.models.get(self.model)
        if model is None or model.backend is not backend:
            model = policy.unlisted_model(backend, self.model)
        return model, replica

    def replica_of(self, model: Model) -> Address | None:
        """The replica that holds the object, if the model has several to choose from."""
        replicas = model.backend.replicas if len(model.backend.replicas) > 1 else ()
        return next((address for address in replicas if str(address) == self.replica), None)


class OwnerIndex:
    """Reads raise a 503 if the store fails. With `expected`, they wait for other workers' writes.

    The `put_` methods go through the store's buffer. Those ending in `_now` wait for the write,
    and raise StoreError.
    """

    def __init__(self, store: BufferedStore, claims: RowStore) -> None:
        self._store = store
        self._claims = claims
        self._responses: LRU[str, Owner] = LRU(20_000)
        self._items: LRU[str, Owner] = LRU(100_000)
        self._objects: LRU[str, Owner] = LRU(100_000)

    # Responses and messages

    async def of_response(
        self, response_id: str, team: str, *, expected: bool = False
    ) -> Owner | None:
        owner = self._responses.get(key := _key(team, response_id))
        return owner or _decoded(await self._read(_RESPONSE_KIND, key, expected=expected))

    def put_response(self, owner: Owner, response_id: str) -> None:
        self._responses.put(key := _key(owner.team, response_id), owner)
        self._store.put(_RESPONSE_KIND, key, msgspec.json.encode(owner), _TTL_S)

    async def team_of_plain_message(self, message_id: str) -> str | None:
        team = await self._read(_PLAIN_MESSAGE_KIND, _item_key(message_id))
        return None if team is None else team.decode()

    def put_plain_message(self, team: str, message_id: str) -> None:
        self._store.put(_PLAIN_MESSAGE_KIND, _item_key(message_id), team.encode(), _TTL_S)

    # Items

    async def of_item(self, item_id: str) -> Owner | None:
        owner = self._items.get(key := _item_key(item_id))
        if owner is None and (owner := _decoded(await self._read(_ITEM_KIND, key))):
            self._items.put(key, owner)
        return owner

    def put_item(self, owner: Owner, item_id: str) -> None:
        if self._items.get(key := _item_key(item_id)) != owner:
            self._items.put(key, owner, team=owner.team)
            self._store.put(_ITEM_KIND, key, msgspec.json.encode(owner), _TTL_S, owner.team)

    async def put_items_now(self, owner: Owner, item_ids: list[str]) -> None:
        if entries := dict.fromkeys(map(_item_key, item_ids), msgspec.json.encode(owner)):
            await self._store.put_now(_ITEM_KIND, entries, _TTL_S)

    # All other objects

    async def of_object(self, team: str, named: Named, *, expected: bool = False) -> Owner | None:
        owner = self._objects.get(key := _object_key(team, named))
        if owner is None:
            owner = _decoded(await self._read(_entry_kind(named), key, expected=expected))
            if owner and team != ANY_TEAM:
                self.put_object(owner, named)  # which caches it and renews its entries
        return owner

    def is_cached(self, team: str, named: Named) -> bool:
        return self._objects.get(_object_key(team, named)) is not None

    def put_object(self, owner: Owner, named: Named, *, is_deleted: bool = False) -> None:
        # The team is passed on, because a stream's frames arrive outside its request's context.
        self._objects.put(_object_key(owner.team, named), owner, team=owner.team)
        kind, value = _entry_kind(named), msgspec.json.encode(owner)
        ttl_s = _TTL_S if is_deleted else _OBJECT_TTL_S
        for team in (owner.team, ANY_TEAM):
            self._store.put(kind, _object_key(team, named), value, ttl_s, owner.team)

    async def put_objects_now(self, owners: Mapping[Named, Owner]) -> None:
        entries = {
            _object_key(team, named): msgspec.json.encode(owner)
            for named, owner in owners.items()
            for team in (owner.team, ANY_TEAM)
        }
        if entries:
            await self._store.put_now(_OBJECT_KIND, entries, _OBJECT_TTL_S)
        for named, owner in owners.items():
            self._objects.put(_object_key(owner.team, named), owner)

    async def mark_charged(self, team: str, batch: Named) -> Owner | None:
        """Mark a batch as charged, and return its owner if it was uncharged until now."""
        key, known = _object_key(team, batch), await self.of_object(team, batch)
        if not (known and known.is_uncharged):
            return None
        try:
            # The mark below takes a moment to reach the store, so the claim settles a race.
            stored = _decoded(await self._store.get(_OBJECT_KIND, key))
            is_first = stored and stored.is_uncharged and await self._claims.claim(key, _CLAIM_S)
        except StoreError:  # a later call charges it
            return None
        self.put_object(msgspec.structs.replace(known, is_uncharged=False), batch)
        return known if is_first else None

    async def _read(self, kind: EntryKind, key: str, *, expected: bool = False) -> bytes | None:
        try:
            return await self._store.get(kind, key, expected=expected)
        except StoreError:
            message = "The gateway cannot read its store to find who owns what this request names."
            raise GatewayError(503, "store_unavailable", message) from None


def _decoded(stored: bytes | None) -> Owner | None:
    return None if stored is None else msgspec.json.decode(stored, type=Owner)


def _entry_kind(named: Named) -> EntryKind:
    return _CALL_STATE_KIND if named.kind in CALL_STATE else _OBJECT_KIND


def _object_key(team: str, named: Named) -> str:
    given = named.id
    if (
        named.kind == "resumption"
    ):  # the id is a secret, and its first 200 characters may not be unique
        given = hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()
    return f"{named.kind} {_key(team, given)}"


def _item_key(stored_id: str) -> str:
    return ascii(stored_id[:200])


def _key(team: str, stored_id: str) -> str:
    return f"{team!a} {stored_id[:200]!a}"
