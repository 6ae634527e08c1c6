"""Learning from its replies that a model reasons, where neither the policy nor a family says.

A list of names ages, and never holds an alias or the name of a deployment.
"""

import asyncio
import contextlib
import hashlib
import logging
from collections import deque
from typing import Final

from gateway.levers.plan import Plan
from gateway.lru import LRU
from gateway.policy.compiled import Model
from gateway.policy.profiles import Profile
from gateway.records.measures import AT_THE_LIMIT
from gateway.settings import MB
from gateway.store.base import EntryKind, StoreError
from gateway.store.buffered import BufferedStore
from gateway.wire import reasoning
from gateway.wire.reply import Reply
from gateway.wire.request import Generation

log = logging.getLogger(__name__)

_KIND: Final = EntryKind("reasoning-model/1", room=4 * MB)
_STORED_S: Final = 7 * 86400
_SHARE_INTERVAL_S: Final = 1
_MODELS_PER_TEAM: Final = 128
_FEW_TOKENS: Final = 16


class Reasoners:
    """The models seen to reason without being asked to.

    A prompt can bring that about, and some servers take any name for a model. So what one team's
    replies show changes no other team's requests, and takes none of its room.
    """

    def __init__(self) -> None:
        self._teams: dict[str, LRU[str, bool]] = {}  # the policy bounds the teams
        self._unshared: deque[str] = deque(maxlen=1024)

    def profile_for(self, team: str, model: Model) -> Profile | None:
        """The model's facts with what has been learned, if anything has."""
        known, profile = self._teams.get(team), model.profile
        if known is None or profile.states_reasoning or not known.get(_name_of(model)):
            return None
        # It thinks already, so naming an effort cannot be what switches that on.
        effort = (
            profile.default_effort if profile.default_effort not in (None, "none") else "medium"
        )
        return profile.model_copy(update={"reasoning": True, "default_effort": effort})

    def learn(self, plan: Plan[Generation], reply: Reply) -> bool:
        """Return whether the reply shows reasoning that the plan did not allow for."""
        if not (reply.has_reasoning or reply.usage.reasoning or _is_spent_unseen(plan, reply)):
            return False
        body = plan.request.body
        was_asked = reasoning.levels(body) or reasoning.budgets(body) or reasoning.switch(body)
        if was_asked or plan.profile.states_reasoning:
            return False
        if len(self._teams.get(plan.team) or ()) < _MODELS_PER_TEAM:
            log.info("Model %r reasons, as a reply to team %r shows.", plan.model.name, plan.team)
            self._unshared.append(f"{_name_of(plan.model)} {plan.team}")
        self._add(plan.team, _name_of(plan.model))
        return True

    async def share(self, store: BufferedStore) -> None:
        """Finding out costs a second call, so no other worker or later run should have to."""
        cursor = 0
        while True:
            while self._unshared:
                fact = self._unshared.popleft()
                store.put(_KIND, fact, b"", _STORED_S, team=fact.partition(" ")[2])
            with contextlib.suppress(StoreError):  # the store reports it
                facts, cursor = await store.keys_added(_KIND, cursor)
                for fact in facts:
                    name, _, team = fact.partition(" ")
                    self._add(team, name)
            await asyncio.sleep(_SHARE_INTERVAL_S)

    def _add(self, team: str, name: str) -> None:
        self._teams.setdefault(team, LRU(_MODELS_PER_TEAM)).put(name, True)


def _is_spent_unseen(plan: Plan[Generation], reply: Reply) -> bool:
    """A limit of a few tokens can end before any is visible, with no reasoning at all."""
    is_empty = not reply.has_answer and reply.finish_reason in AT_THE_LIMIT
    return is_empty and plan.limit is not None and plan.limit > _FEW_TOKENS


def _name_of(model: Model) -> str:
    """An alias that is pointed at another model, or another server, starts afresh."""
    place = f"{model.backend.replicas[0]} {model.backend_name}"
    return hashlib.blake2b(place.encode(errors="replace"), digest_size=12).hexdigest()
