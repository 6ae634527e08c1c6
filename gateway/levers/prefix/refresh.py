"""The parts of `keep_warm` that do no I/O.

A refresh is the smallest request that renews a prefix in a backend's cache. This module finds what
to renew, and checks it against an edited policy. It also learns how long a cache lasts, and whether
refreshes pay off.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.errors import GatewayError
from gateway.levers.prefix.markers import mark_system
from gateway.plan import Plan
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import KeepWarm, Levers
from gateway.policy.profiles import Profile
from gateway.units import parse_duration
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.paths import get_path
from gateway.wire.prefill import PLACEHOLDER_TURN

_LIFETIME_FIELDS = ("prompt_cache_options.ttl", "prompt_cache_retention")

_USUAL_LIFETIME_S = 300  # the shortest that providers state
_SHORTEST_INTERVAL_S = 0.5
_REFRESH_AT = 0.9  # of a lifetime, which leaves a slow call the time to arrive
_MISSES_BEFORE_PAUSE = 3
_PAUSE_S = 3600
_MIN_GAPS = 20  # idle gaps seen, before refreshes may be judged useless
_MIN_USED_SHARE = 0.1  # a refresh is billed at about a tenth of the miss that it may save
_TRIED_ONE_IN = 10
_MIN_REUSED_HEADS = 4


# Building a refresh


def head_of(plan: Plan[Conversation]) -> Conversation:
    """The tools and the stable system text, with nothing that any user wrote."""
    request = plan.request.copy()
    opening = request.items[: request.opening_length()]
    # With no history before it, a late system message is the last of the opening ones.
    stable = [item for item in opening if item.get("content") not in plan.late_texts]
    request.set_items([*stable, PLACEHOLDER_TURN])
    texts = request.system_texts()
    if plan.moved_text and texts and texts[-1].endswith(plan.moved_text):
        rest = texts[-1].removesuffix(plan.moved_text).removesuffix("\n\n")
        request.set_system_texts([*texts[:-1], rest])
    if automatic := request.body.pop("cache_control", None):  # it would mark the placeholder
        mark_system(request, {"cache_control": automatic})
    return request


def stated_lifetime_s(request: Conversation, profile: Profile) -> float | None:
    """The cache lifetime that the request asks for, or else the one in the model's profile."""
    for path in _LIFETIME_FIELDS:
        if (asked := get_path(request.body, path)) in ("30m", "12h", "24h"):
            return parse_duration(asked)
    if profile.cache_markers == "anthropic":
        body = encode(request.body)  # quotes inside a text are escaped, so this finds only fields
        if 0 < body.count(b'"cache_control":{') == body.count(b'"ttl":"1h"'):
            return 3600
    return profile.cache_lifetime


# Following an edit of the policy


class KeepWarmRule(NamedTuple):
    rule: str
    options: KeepWarm
    asked: Model  # by the client
    model: Model  # that the refresh goes to


def cache_id(model: Model) -> int:
    """Identifies the cache that a model's calls reach. A reload of the policy keeps it."""
    backend = model.backend
    return hash((backend.name, backend.kind, model.backend_name, frozenset(model.headers.items())))


def still_kept_warm(
    refresh: Plan[Conversation], rule_name: str, asked: Model, policy: Policy
) -> KeepWarmRule | None:
    """Find a refresh's rule and models again in an edited policy.

    Return None if the team is gone, or its requests would no longer use the prefix. `rule_name` and
    `asked` come from the policy that the refresh was made under.
    """
    team = refresh.team
    spec = policy.team_specs.get(team)
    if not (spec.keys if spec else policy.is_open and team not in refresh.policy.team_specs):
        return None
    try:
        asked_now, model = policy.model(asked.name), policy.model(refresh.model.name)
    except GatewayError:
        return None
    # Rules are told apart by their conditions, since one with no name is renumbered by an edit.
    old = next((r for r in refresh.policy.rules if r.name == rule_name), None)
    rules = policy.rules_for(team, asked_now)
    rule = next((r for r in rules if old and r.conditions == old.conditions), None)
    if not (old and rule and _is_sent_alike(refresh.model, model)):
        return None
    levers, is_moved = rule.levers, refresh.model is not asked
    options = levers.prefix and levers.prefix.keep_warm
    is_alike = _layout_settings(levers, is_moved=is_moved) == _layout_settings(
        old.levers, is_moved=is_moved
    )
    return KeepWarmRule(rule.name, options, asked_now, model) if options and is_alike else None


def _is_sent_alike(old: Model, new: Model) -> bool:
    return (
        cache_id(old) == cache_id(new)
        and (old.extra_body, old.spec.pass_headers) == (new.extra_body, new.spec.pass_headers)
        and old.backend.spec.pass_headers == new.backend.spec.pass_headers
        and old.profile == new.profile
    )


def _layout_settings(levers: Levers, *, is_moved: bool) -> list[object]:
    """The settings that decide a prompt's layout and, if a lever moved it, its model."""
    layout = levers.prefix and levers.prefix.model_copy(update={"keep_warm": None})
    moving = [levers.route, levers.fallback, levers.budget] if is_moved else []
    return [levers.mode, layout, *moving]


# Learning from reported usage, for one team and one model's cache


@dataclass(slots=True)
class RefreshPayoff:
    """How often an idle gap that was bridged by refreshes has ended in a request."""

    gaps: float = 0
    used: float = 0
    skipped: int = 0

    def record(self, *, was_used: bool) -> None:
        if self.gaps >= 2 * _MIN_GAPS:
            self.gaps, self.used = self.gaps / 2, self.used / 2
        self.gaps += 1
        self.used += was_used

    def is_worth_another(self) -> bool:
        """Even where refreshes rarely pay off, some gaps get them, so that a change is noticed."""
        if self.gaps < _MIN_GAPS or self.used >= _MIN_USED_SHARE * self.gaps:
            return True
        self.skipped += 1
        return self.skipped % _TRIED_ONE_IN == 0


@dataclass(slots=True)
class NewHeadReuse:
    """How often a head that is new to the team is used a second time, as an agent's is."""

    first_uses: float = 0
    second_uses: float = 0

    def record_first_use(self) -> None:
        if self.first_uses >= 4 * _MIN_GAPS:
            self.first_uses, self.second_uses = self.first_uses / 2, self.second_uses / 2
        self.first_uses += 1

    @property
    def is_common(self) -> bool:
        return self.second_uses >= max(self.first_uses / 2, _MIN_REUSED_HEADS)

    @property
    def may_be_common(self) -> bool:
        """True also while too few heads have been seen to tell."""
        return self.first_uses <= 2 * _MIN_GAPS or self.is_common


@dataclass(slots=True)
class CacheHistory:
    """What one team's hits and misses have shown about one model's cache."""

    new_heads: NewHeadReuse = field(default_factory=NewHeadReuse)
    heads: RefreshPayoff = field(default_factory=RefreshPayoff)
    conversations: RefreshPayoff = field(default_factory=RefreshPayoff)
    paused_until: float = 0
    _longest_hit_s: float | None = None
    _shortest_miss_s: float = _USUAL_LIFETIME_S
    _misses: int = 0

    def lifetime_s(self, stated_s: float | None) -> float:
        """If none is stated, it lies between the longest gap that hit and one that missed."""
        if stated_s is not None:
            return stated_s
        if self._shortest_miss_s >= _USUAL_LIFETIME_S:
            return _USUAL_LIFETIME_S
        return max(self._longest_hit_s or 0, self._shortest_miss_s / 2)

    def interval_s(self, stated_s: float | None) -> float:
        return max(_REFRESH_AT * self.lifetime_s(stated_s), _SHORTEST_INTERVAL_S)

    def record_gap(self, gap_s: float, *, was_cached: bool) -> None:
        longest = self._longest_hit_s
        if was_cached:
            self._longest_hit_s = max(longest or 0, gap_s)
            if gap_s >= self._shortest_miss_s:  # so that miss was an eviction
                self._shortest_miss_s = _USUAL_LIFETIME_S
        elif longest is not None and gap_s > max(longest, _SHORTEST_INTERVAL_S):
            self._shortest_miss_s = min(self._shortest_miss_s, gap_s)

    def record_refresh(self, now: float, *, has_helped: bool) -> bool:
        """Return True if refreshes are now paused, because several in a row did not help."""
        self._misses = 0 if has_helped else self._misses + 1
        if self._misses < _MISSES_BEFORE_PAUSE:
            return False
        self._misses, self.paused_until = 0, now + _PAUSE_S
        return True
