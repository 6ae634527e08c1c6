"""Who owns a stored response: the team that created it, and the replica that holds it."""

import msgspec

from gateway.bounded import LRU
from gateway.errors import GatewayError, bad_field
from gateway.exchange import Exchange
from gateway.policy.addresses import Address
from gateway.policy.compiled import Model, Policy
from gateway.store.base import Kind, StoreError
from gateway.store.bookkeeper import Bookkeeper

_KIND = Kind("response-owner/1")
_TTL_S = 30 * 86400  # as long as OpenAI keeps a response


class Owner(msgspec.Struct, frozen=True):
    team: str
    asked_model: str
    model: str
    backend: str
    replica: str

    def locate(self, policy: Policy) -> tuple[Model, Address]:
        backend = policy.backends.get(self.backend)
        replicas = backend.replicas if backend else ()
        replica = next((address for address in replicas if str(address) == self.replica), None)
        if backend is None or replica is None:
            message = "The replica that holds this response is no longer in the gateway's policy."
            raise GatewayError(404, "response_not_found", message)
        model = policy.models.get(self.model)
        if model is None or model.backend is not backend:
            model = policy.unlisted_model(backend, self.model)
        return model, replica


class Owners:
    def __init__(self, books: Bookkeeper) -> None:
        self._books = books
        self._recent: LRU[str, Owner] = LRU(20_000)

    def remember(self, exchange: Exchange, response_id: str, *, once_cleared: bool) -> None:
        """With `once_cleared`, an answer that moderation withholds cannot be fetched later."""
        if once_cleared:
            exchange.on_settled(lambda: self._remember(exchange, response_id))
        else:
            self._remember(exchange, response_id)

    def _remember(self, exchange: Exchange, response_id: str) -> None:
        record = exchange.record
        if record.outcome not in (None, "ok"):
            return
        asked = exchange.policy.model(record.asked_model or "").name
        owner = Owner(
            exchange.team, asked, record.model or "", record.backend or "", record.replica or ""
        )
        key = _key(owner.team, response_id)
        self._recent.put(key, owner)
        self._books.put(_KIND, key, msgspec.json.encode(owner), _TTL_S)

    async def continue_at(self, exchange: Exchange, response_id: str, asked: Model) -> Model:
        """A stored conversation goes on where it is stored, even if a lever sent it there."""
        owner = await self.find(exchange.team, response_id, "previous_response_id")
        model, exchange.pinned_replica = owner.locate(exchange.policy)
        if asked.backend is model.backend:
            return asked
        if asked.name == owner.asked_model:
            return model
        problem = f"is held by backend '{owner.backend}', which does not serve '{asked.name}'"
        raise bad_field("previous_response_id", problem)

    async def find(self, team: str, response_id: str, param: str | None = None) -> Owner:
        """Another team's response is not found, just like one that never existed."""
        key = _key(team, response_id)
        if owner := self._recent.get(key):
            return owner
        try:
            stored = await self._books.get(_KIND, key, expected=True)
        except StoreError:
            message = "The gateway cannot read its store to find who owns this response."
            raise GatewayError(503, "store_unavailable", message) from None
        if stored is None:
            code = "previous_response_not_found" if param else "response_not_found"
            message = f"Your team has no response with id {response_id[:200]!a}."
            raise GatewayError(404, code, message, param=param)
        return msgspec.json.decode(stored, type=Owner)


def _key(team: str, response_id: str) -> str:
    return f"{team!a} {response_id[:200]!a}"
