"""The many ways in which a request says how hard to think, read and written in one place."""

from gateway.policy.profiles import EFFORTS, Effort, Profile
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, with_path, without_path

# Tokens of thinking that stand for each effort, where a backend takes a budget instead.
# Anthropic accepts no budget below 1,024.
BUDGETS: dict[Effort, int] = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 32768,
    "max": 49152,
}

_GOOGLE = "extra_body.google.thinking_config"
_LEVEL_FIELDS = (
    "reasoning_effort",
    "reasoning.effort",
    "output_config.effort",
    "chat_template_kwargs.reasoning_effort",
    f"{_GOOGLE}.thinking_level",
)
_BUDGET_FIELDS = (
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "thinking_token_budget",
    "reasoning_budget_tokens",
    f"{_GOOGLE}.thinking_budget",
)
_TEMPLATE_SWITCHES = ("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking")
_SWITCHES = (*_TEMPLATE_SWITCHES, "reasoning.enabled")
_ROOTS = frozenset(path.partition(".")[0] for path in (*_LEVEL_FIELDS, *_BUDGET_FIELDS))


def levels(body: Json) -> dict[str, object]:
    """The effort levels that the request states, by field. A value may be of any type."""
    if _ROOTS.isdisjoint(body):
        return {}
    return {path: level for path in _LEVEL_FIELDS if (level := get_path(body, path)) is not None}


def budgets(body: Json) -> dict[str, int]:
    """The thinking budgets that the request states, by field. A negative one is unlimited."""
    if _ROOTS.isdisjoint(body):
        return {}
    return {path: size for path in _BUDGET_FIELDS if type(size := get_path(body, path)) is int}


def switch(body: Json) -> bool | None:
    """Whether the request switches thinking on or off, or None if it does not say."""
    if _ROOTS.isdisjoint(body):
        return None
    if kind := get_path(body, "thinking.type"):
        return kind not in ("disabled", "between_tools")
    return next((on for path in _SWITCHES if type(on := get_path(body, path)) is bool), None)


def effort_in_force(body: Json, profile: Profile) -> Effort | None:
    """The effort that the model will use, or None if that cannot be known."""
    if _ROOTS.isdisjoint(body):
        return profile.default_effort if profile.reasoning else "none"
    switched_on = switch(body)
    # Where several fields speak, backends differ on which wins, so the highest is assumed.
    stated = [*levels(body).values(), *map(_level_of, budgets(body).values())]
    if stated:
        return next((effort for effort in reversed(EFFORTS) if effort in stated), None)
    is_ignored = not profile.template_switch and "thinking" not in body and "reasoning" not in body
    if switched_on is False and not is_ignored:
        return "none"
    if switched_on and profile.default_effort in (None, "none"):
        return "high" if get_path(body, "thinking.type") == "adaptive" else "medium"
    return profile.default_effort if switched_on or profile.reasoning else "none"


def _level_of(budget: int) -> Effort:
    return next((effort for effort in EFFORTS if 0 <= budget <= BUDGETS[effort]), "max")


def highest_within(ceiling: Effort, profile: Profile) -> Effort | None:
    """The highest effort that the model accepts at or below `ceiling`."""
    allowed = EFFORTS[: EFFORTS.index(ceiling) + 1]
    return next((effort for effort in reversed(allowed) if effort in profile.efforts), None)


def switch_off(request: Conversation, profile: Profile) -> None:
    """Stop the model from thinking, in the way that its backend understands."""
    switches = [path for path in _TEMPLATE_SWITCHES if get_path(request.body, path) is True]
    body = without_reasoning(request.body)
    for path in switches:
        body = with_path(body, path, False)
    if profile.thinking_off == "effort":
        body = with_path(body, request.effort_field(profile), "none")
    elif profile.thinking_off != "omit":
        body = with_path(body, "thinking.type", profile.thinking_off)
    request.body = body


def without_reasoning(body: Json) -> Json:
    """Remove everything that asks for thinking. A switch that turns it off stays."""
    if _ROOTS.isdisjoint(body):
        return body
    switched_on = [path for path in _TEMPLATE_SWITCHES if get_path(body, path) is True]
    for path in ("thinking", "reasoning", *_LEVEL_FIELDS, *_BUDGET_FIELDS, *switched_on):
        body = without_path(body, path)
    return body
