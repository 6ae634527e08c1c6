"""Moving a request to a model that the client did not ask for, without making it invalid.

`obstacle` says whether the model can take the request, and `move` adapts the request to it.
"""

from typing import Final, cast

from gateway.levers.cap import cap_for
from gateway.native.threads import interruptible
from gateway.plan import Plan
from gateway.policy.compiled import Model
from gateway.policy.profiles import EFFORTS, Effort, Profile
from gateway.wire import reasoning
from gateway.wire.content import (
    TOKENS_PER_IMAGE,
    TOKENS_PER_TURN,
    estimate_tokens,
    is_bare_message,
    text_of,
)
from gateway.wire.conversation import Conversation, Need
from gateway.wire.features import extra_fields, fields_used, has_unknown_inside
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path, objects_in, with_path, without_path
from gateway.wire.stored_ids import named_ids
from gateway.wire.translate.table import (
    can_express,
    exact_translation,
    for_backend,
    is_redrafted,
    serves,
)

ASSUMED_CONTEXT_TOKENS: Final = 8192
_ASSUMED_ANSWER_TOKENS: Final = 1024
# Fields that ask nothing special of a model, on the APIs that have them.
_PLAIN_FIELDS: Final = frozenset(
    """model input instructions system stream store user temperature top_p seed frequency_penalty
    presence_penalty max_tokens max_completion_tokens max_output_tokens""".split()
)
_ONLY_USAGE: Final = {"include_usage": True}
# The client's code relies on these, so they cannot simply be removed.
_ESSENTIAL_FIELDS: Final = frozenset(
    {"logprobs", "stop", "stop_sequences", "response_format", "tools", "tool_choice"}
)
# Extensions that any model can take, and that a server which lacks them can safely ignore.
_OPTIONAL_FIELDS: Final = frozenset(
    """top_k min_p typical_p repetition_penalty repeat_penalty seed min_tokens chat_template_kwargs
    cache_prompt cache_salt cache_control keep_alive priority client_metadata diagnostics usage
    context_management""".split()
)
# Extensions that belong to a kind of server, whichever of its models answers.
_SERVER_FIELDS: Final = frozenset(
    """guided_json guided_regex guided_choice guided_grammar structured_outputs grammar json_schema
    regex ebnf stop_token_ids ignore_eos skip_special_tokens""".split()
)
# The API's own fields that only some models take.
_MODEL_FIELDS: Final = ("speed", "inference_geo", "prediction")
_MAY_NOT_TAKE: Final = (
    "may not take this request's files, thinking, built-in tools or unknown items"
)
_SAMPLES: Final = 32
_SAMPLE_LENGTH: Final = 96
_REASONING_MODEL_FIELDS: Final = {"verbosity": "verbosity", "text": "text.verbosity"}
_DISPLAY_OPTIONS: Final = ("reasoning.summary", "reasoning.generate_summary", "reasoning.exclude")


def obstacle(
    request: Conversation, source: Model, target: Model, added_tokens: int, *, is_listed: bool
) -> str | None:
    """Why `target` cannot safely take this request, or None if it can.

    The router moves a request only to a model that is known to be able. With `is_listed`, the
    operator chose the model for these requests, so only a known lack rules it out.
    """
    profile = target.profile
    if request.api in profile.apis and _is_plain_text(request):
        needs: set[Need] = set()
    else:
        request = _as_target_gets_it(request, profile, is_listed=is_listed)
        if why_not := _missing_capability(
            request, needs := request.needs(), source, target, is_listed=is_listed
        ):
            return why_not
    if unmet := profile.lacks if is_listed else profile.lacks + profile.ignores:
        lost_anyway = fields_used(request, source.profile.ignores)
        if lost := [field for field in fields_used(request, unmet) if field not in lost_anyway]:
            return f"ignores '{lost[0]}'"
    if is_listed and profile.context_tokens is None:
        return None
    room = (profile.context_tokens or ASSUMED_CONTEXT_TOKENS) - added_tokens
    room = min(room, profile.max_input_tokens or room)
    fits = _fits_in_context(request, room, needs, with_margin=not is_listed)
    return None if fits else "may not have the context for it"


def _is_plain_text(request: Conversation) -> bool:
    """Whether it is only text with common settings, as most routed requests are.

    Any model that speaks the API can take such a request, so only its size has to be checked.
    """
    for name, value in request.body.items():
        if isinstance(value, (dict, list)):
            is_plain = name == request.items_field or (
                name == "stream_options" and value == _ONLY_USAGE
            )
        else:
            is_plain = name in _PLAIN_FIELDS
        if not (is_plain and name in request.standard_fields):
            return False
    takes_system_turns = request.api != "messages"
    return all(
        is_bare_message(item) and (takes_system_turns or item["role"] in ("user", "assistant"))
        for item in interruptible(request.items)
    )


def _as_target_gets_it(request: Conversation, profile: Profile, *, is_listed: bool) -> Conversation:
    """The request as translated for the target, without another model's sealed thinking."""
    if not is_redrafted(request, profile) or request.continues_stored_state:
        return request
    if not (is_listed or request.needs() <= {"tools", "vision"}):
        return request
    translated = exact_translation(request, profile)
    if translated is not None and request.holds_thinking(after=-1):
        translated = for_backend(request.without_sealed(), profile)
    return request if translated is None else cast(Conversation, translated)


def _missing_capability(
    request: Conversation, needs: set[Need], source: Model, target: Model, *, is_listed: bool
) -> str | None:
    """Why the target cannot handle what the request contains, or None if it can."""
    profile = target.profile
    if not serves(profile, request):
        return f"does not speak the {request.api} API"
    if request.continues_stored_state or request.body.get("background"):
        return "cannot see what the backend has stored of this conversation"
    is_alike = _vendor(source) == _vendor(target)
    if "other" in needs or ("built_in_tools" in needs and not (is_listed and is_alike)):
        return _MAY_NOT_TAKE
    if target.backend is not source.backend and any(n.is_needed for n in named_ids(request.body)):
        return "cannot see the files that the backend has stored"
    for need in sorted(needs & {"tools", "vision"}):
        if not getattr(profile, need) and (need in profile.model_fields_set or not is_listed):
            return f"is not marked as having {need}"
    if not can_express(request, profile):
        return "speaks another API, which cannot express this request"
    if why_not := _known_refusal(request, profile, is_sure=is_listed or is_alike):
        return why_not
    if not (is_listed and is_alike) and _has_foreign_fields(request, profile, is_alike=is_alike):
        return "may refuse or ignore this request's vendor-specific or unknown fields"
    return None


def _vendor(model: Model) -> str:
    return "openai" if model.backend.kind == "azure" else model.backend.kind


def _known_refusal(request: Conversation, profile: Profile, *, is_sure: bool) -> str | None:
    """What the model's profile says that it refuses. With `is_sure`, doubts do not count."""
    body = request.body
    rejected = {*profile.rejects, *(profile.rejects_while_reasoning if profile.reasoning else ())}
    essential = _ESSENTIAL_FIELDS | ({"n"} if body.get("n") not in (None, 1) else set())
    if lost := sorted(name for name in rejected & essential if body.get(name)):
        return f"rejects '{lost[0]}'"
    if request.api == "chat" and request.tools and "responses" not in profile.apis:
        cannot_switch_off = profile.tools_need_effort_none and "none" not in profile.efforts
        if cannot_switch_off or not profile.chat_tools:
            return "takes no tools on this API"
    if request.api == "messages":
        if not profile.forced_tools and get_path(body, "tool_choice.type") in ("any", "tool"):
            return "cannot be made to call a tool"
        takes_turn = profile.late_system or (is_sure and not profile.strict_fields)
        if not takes_turn and any(item["role"] == "system" for item in request.items):
            return "takes no system turn"
    return None


def _has_foreign_fields(request: Conversation, profile: Profile, *, is_alike: bool) -> bool:
    """Whether a field may have been meant only for the model, or the vendor, that was asked."""
    body = request.body
    extra = extra_fields(request).difference(profile.rejects)
    if is_alike:
        extra -= _OPTIONAL_FIELDS | _SERVER_FIELDS
    elif not profile.strict_fields:
        extra -= _OPTIONAL_FIELDS
    management = body.get("context_management")
    edits = objects_in(get_path(management, "edits")) or objects_in(management)
    return bool(
        extra
        or (is_alike and any(body.get(name) not in (None, "standard") for name in _MODEL_FIELDS))
        or any(not str(edit.get("type")).startswith("clear_") for edit in edits)  # a compaction
        or (not is_alike and len(request.all_tools) > len(request.tools))
        or has_unknown_inside(request)
    )


def _fits_in_context(
    request: Conversation, tokens: int, needs: set[Need], *, with_margin: bool
) -> bool:
    """Whether the prompt is estimated to take at most `tokens`.

    The margin allows for a small model's poorer tokenizer, and is wider when only a sample is read.
    """
    texts = [request.text_of_item(item) for item in request.items]
    if request.system_field:
        texts.append(text_of(request.body.get(request.system_field)))
    tokens -= TOKENS_PER_TURN * len(texts)
    if "vision" in needs:
        tokens -= TOKENS_PER_IMAGE * request.image_count()
    if "tools" in needs:
        texts += map(request.calls_in, request.items)
        texts.append(encode(request.all_tools).decode())
    characters = sum(len(text) for text in texts)
    if characters * (1 if all(text.isascii() for text in texts) else 4) <= tokens:
        return True  # no token is shorter than a byte
    if characters <= 4 * _SAMPLES * _SAMPLE_LENGTH:
        return estimate_tokens("".join(texts)) * (1.3 if with_margin else 1) <= tokens
    if characters / 8 > tokens:
        return False
    sample = _sample(texts, characters // _SAMPLES)
    return (
        estimate_tokens(sample) * characters / len(sample) * (1.5 if with_margin else 1) <= tokens
    )


def _sample(texts: list[str], stride: int) -> str:
    """Evenly spaced pieces, so that the estimate takes as long for any size of prompt."""
    pieces, start = [], 0
    for text in texts:
        pieces += [text[at : at + _SAMPLE_LENGTH] for at in range(start, len(text), stride)]
        start = (start - len(text)) % stride
    return "".join(pieces)


def answer_tokens(request: Conversation, cap: int | None) -> int:
    """How many tokens of the context to keep free for the answer."""
    limit = request.output_limit()
    if limit is None:
        return _ASSUMED_ANSWER_TOKENS if cap is None else cap
    return limit if cap is None else min(limit, cap)


def answer_tokens_on(target: Model, plan: Plan[Conversation]) -> int:
    """`answer_tokens` under the plan's cap, and within what `target` can write."""
    levers = plan.levers
    # The default cap on structured answers is too generous to say how long one will be.
    cap = cap_for(levers, plan.request) if levers.max_structured_tokens else levers.max_tokens
    wanted = answer_tokens(plan.request, cap)
    return min(wanted, target.profile.max_output_tokens or wanted)


def move(plan: Plan[Conversation], target: Model) -> None:
    """Remove or restate what was meant for the plan's model and would be refused by `target`."""
    request, source, profile = plan.request, plan.model, target.profile
    stated = request.body.copy()
    if not profile.reasoning:
        _remove_reasoning(request)
    elif effort := reasoning.baseline_effort(stated, source.profile):
        _restate_reasoning(request, profile, effort)
    is_only_chat = request.api == "chat" and "responses" not in profile.apis
    if profile.tools_need_effort_none and is_only_chat and request.tools:
        reasoning.switch_off(request, profile)
    thinks = (
        profile.rejects_while_reasoning
        and reasoning.effort_in_force(request.body, profile) != "none"
    )
    for name in profile.rejects + profile.rejects_while_reasoning if thinks else profile.rejects:
        request.body.pop(name, None)
    if (limit := request.output_limit()) is not None:
        request.set_output_limit(min(limit, profile.max_output_tokens or limit), profile)
    if source.backend.kind != target.backend.kind and request.api == "chat":
        # Only OpenAI is sure to know this name for the system role.
        items = request.items
        request.set_items(
            [i | {"role": "system"} if i["role"] == "developer" else i for i in items]
        )
    if left := _lost_effort(stated, source.profile, request, profile):
        plan.decide("effort", left, f"'{target.name}' cannot think as the request asked")
    plan.model = target


def _remove_reasoning(request: Conversation) -> None:
    request.body = reasoning.without_reasoning(request.body).copy()
    for root, path in _REASONING_MODEL_FIELDS.items():
        if root in request.body and get_path(request.body, path) is not None:
            request.body = without_path(request.body, path)
    if isinstance(include := request.body.get("include"), list):
        request.body["include"] = [n for n in include if n != "reasoning.encrypted_content"]


def _restate_reasoning(request: Conversation, profile: Profile, effort: Effort) -> None:
    """Ask for `effort`, or the nearest that the model accepts, in the model's own fields."""
    stated, field = request.body, request.effort_field(profile)
    if request.api == "messages" and reasoning.switch(stated) is False:
        effort = "none"
    bare = reasoning.without_reasoning(stated)
    if effort != "none" and bare == stated:
        return
    level = reasoning.highest_within(effort, profile)
    level = level or next((lowest for lowest in EFFORTS if lowest in profile.efforts), None)
    if request.api == "messages" and (thinking := _thinking_for(stated.get("thinking"), profile)):
        body = stated | {"thinking": thinking}
        needs_level = reasoning.levels(stated) or thinking["type"] == "adaptive"
        takes_level = needs_level and level not in (None, "none")
        request.body = with_path(body, field, level) if takes_level else without_path(body, field)
    elif level == "none":
        reasoning.switch_off(request, profile)
    else:
        request.body = dict(bare)
        if level and (effort != "none" or profile.default_effort not in (None, "none")):
            request.body = with_path(request.body, field, level)
        for path in _DISPLAY_OPTIONS if field.startswith("reasoning.") else ():
            if (option := get_path(stated, path)) is not None:
                request.body = with_path(request.body, path, option)


def _thinking_for(thinking: Json | None, profile: Profile) -> Json | None:
    """Thinking that is switched on, in the form that this model takes, if it takes one."""
    kind = get_path(thinking, "type")
    if not thinking or kind not in ("enabled", "adaptive"):
        return None
    if profile.thinking_style == "adaptive":
        return without_path(thinking, "budget_tokens") | {"type": "adaptive"}
    return thinking if kind == "enabled" or not profile.strict_fields else None


def _lost_effort(
    stated: Json, source: Profile, request: Conversation, target: Profile
) -> Effort | None:
    """The effort that is left after a move, if it is less than the request explicitly asked for."""
    if reasoning.without_reasoning(stated) == stated:
        return None
    before = reasoning.effort_in_force(stated, source)
    after = reasoning.effort_in_force(request.body, target)
    lost_thinking = reasoning.switch(stated) and not reasoning.switch(request.body)
    if lost_thinking and request.api == "messages" and not is_redrafted(request, target):
        return "none"
    is_lower = before and after and EFFORTS.index(after) < EFFORTS.index(before)
    return after if is_lower or reasoning.is_pro(stated) else None
