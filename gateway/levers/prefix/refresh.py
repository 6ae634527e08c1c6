"""The smallest request that renews a prefix in a backend's cache, how long that lasts, and
whether an edited policy still wants it.
"""

from typing import NamedTuple

from gateway.errors import GatewayError
from gateway.levers.plan import Plan
from gateway.policy.compiled import Model, Policy
from gateway.policy.levers import KeepWarm, Levers
from gateway.policy.profiles import Profile
from gateway.units import parse_duration
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.paths import get_path

# A reasoning model may refuse a limit that leaves it no room to begin.
_LOWEST_WHILE_REASONING = 16
_NO_PART_OF_THE_PREFIX = ("stream", "stream_options", "n", "best_of", "prediction", "min_tokens")
_ASKED_LIFETIMES = ("prompt_cache_options.ttl", "prompt_cache_retention")


def head_of(plan: Plan[Conversation]) -> Conversation:
    """The tools and the stable system text, with nothing that any user wrote."""
    request = plan.request.copy()
    opening = request.items[: request.opening_length()]
    # With no history before it, a late system message is the last of the opening ones.
    stable = [item for item in opening if item.get("content") not in plan.late_texts]
    request.set_items([*stable, {"role": "user", "content": "."}])
    texts = request.system_texts()
    if plan.moved_text and texts and texts[-1].endswith(plan.moved_text):
        rest = texts[-1].removesuffix(plan.moved_text).removesuffix("\n\n")
        request.set_system_texts([*texts[:-1], rest])
    return request


def can_repeat_history(request: Conversation) -> bool:
    """A small limit would switch off a thinking budget, and with it the history's cache."""
    return bool(get_path(request.body, "thinking.type") != "enabled")


def smallest(request: Conversation, profile: Profile) -> Conversation:
    """A copy that reads the same prompt, writes as little as is allowed, and stores nothing."""
    request = request.copy()
    for name in _NO_PART_OF_THE_PREFIX:
        request.body.pop(name, None)
    if request.api == "responses":
        request.body["store"] = False
    limit = request.lowest_limit
    if request.api == "messages":
        limit = 0 if profile.warms_with_no_output and _may_write_nothing(request) else limit
    elif profile.reasoning:
        limit = _LOWEST_WHILE_REASONING
    request.set_output_limit(limit, profile)
    return request


def stated_lifetime_s(request: Conversation, profile: Profile) -> float | None:
    """What the request asks of the provider, or else what the profile says."""
    for path in _ASKED_LIFETIMES:
        if (asked := get_path(request.body, path)) in ("30m", "12h", "24h"):
            return parse_duration(asked)
    if profile.cache_markers == "anthropic":
        body = encode(request.body)  # quotes inside a text are escaped, so this finds only fields
        if 0 < body.count(b'"cache_control":{') == body.count(b'"ttl":"1h"'):
            return 3600
    return profile.cache_lifetime


class KeptWarm(NamedTuple):
    rule: str
    options: KeepWarm
    asked: Model
    model: Model


def cache_of(model: Model) -> int:
    """The same across reloads, for as long as the model's calls reach the same cache."""
    backend = model.backend
    return hash((backend.name, backend.kind, model.backend_name, frozenset(model.headers.items())))


def still_kept_warm(
    refresh: Plan[Conversation], rule_name: str, asked: Model, policy: Policy
) -> KeptWarm | None:
    """What a later policy makes of a refresh. None if the team's requests would no longer use its
    prefix, or the team is gone. `rule_name` and `asked` are those of the refresh's own policy.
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
    is_alike = _shaping(levers, is_moved=is_moved) == _shaping(old.levers, is_moved=is_moved)
    return KeptWarm(rule.name, options, asked_now, model) if options and is_alike else None


def _is_sent_alike(old: Model, new: Model) -> bool:
    return (
        cache_of(old) == cache_of(new)
        and (old.extra_body, old.spec.pass_headers) == (new.extra_body, new.spec.pass_headers)
        and old.backend.spec.pass_headers == new.backend.spec.pass_headers
        and old.profile == new.profile
    )


def _shaping(levers: Levers, *, is_moved: bool) -> list[object]:
    """The settings that decide a prompt's layout and, if a lever moved it, its model."""
    layout = levers.prefix and levers.prefix.model_copy(update={"keep_warm": None})
    moving = [levers.route, levers.fallback, levers.budget] if is_moved else []
    return [levers.mode, layout, *moving]


def _may_write_nothing(request: Conversation) -> bool:
    """Anthropic refuses a limit of 0 where an answer of some form is demanded."""
    body = request.body
    is_forced = get_path(body, "tool_choice.type") in ("any", "tool")
    has_format = get_path(body, "output_config.format") or body.get("output_format")
    return not (is_forced or has_format) and can_repeat_history(request)
