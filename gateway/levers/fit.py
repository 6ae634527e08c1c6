"""Moving a request to a model that the client did not ask for, without making it invalid."""

from gateway.errors import GatewayError
from gateway.policy.compiled import Model
from gateway.policy.profiles import EFFORTS, Api, Effort, Profile
from gateway.wire import reasoning
from gateway.wire.chat.request import ChatRequest
from gateway.wire.chat_to_messages.request import TranslatedRequest
from gateway.wire.content import text_of
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import encode
from gateway.wire.paths import get_path, with_path, without_path
from gateway.wire.request import LIMIT_FIELDS
from gateway.wire.tokens import TOKENS_PER_IMAGE, TOKENS_PER_TURN, estimate_tokens

ASSUMED_CONTEXT_TOKENS = 8192
_ASSUMED_ANSWER_TOKENS = 1024
# The client's code relies on these, so they cannot simply be removed.
_ESSENTIAL_FIELDS = frozenset(
    {"logprobs", "stop", "stop_sequences", "response_format", "tools", "tool_choice"}
)
_SAMPLES, _SAMPLE_LENGTH = 32, 96
_REASONING_MODEL_FIELDS = ("verbosity", "text.verbosity")


def serves(profile: Profile, api: Api) -> bool:
    """Whether a backend can answer this API, by itself or through translation."""
    return api in profile.apis or (api == "chat" and "messages" in profile.apis)


def obstacle(request: Conversation, source: Model, target: Model, added_tokens: int) -> str | None:
    """Why `target` cannot safely take this request, or None if it can."""
    profile, body = target.profile, request.body
    if not serves(profile, request.api):
        return f"does not speak the {request.api} API"
    if request.continues_stored_state or body.get("background"):
        return "cannot see what the backend has stored of this conversation"
    needs = request.needs()
    for need in sorted(needs):
        if need == "other":
            return "may not take this request's audio, files, thinking or built-in tools"
        if not getattr(profile, need):
            return f"is not marked as having {need}"
    rejected = {*profile.rejects, *(profile.rejects_while_reasoning if profile.reasoning else ())}
    if request.api not in profile.apis and not _translates(request, profile):
        return "speaks another API, which cannot express this request"
    essential = _ESSENTIAL_FIELDS | ({"n"} if body.get("n") not in (None, 1) else set())
    if lost := sorted(name for name in rejected & essential if body.get(name)):
        return f"rejects '{lost[0]}'"
    if profile.strict_fields and source.backend.kind != target.backend.kind:
        own = reasoning.without_reasoning(body).keys() - request.standard_fields
        if own.difference(LIMIT_FIELDS, profile.rejects):
            return "may refuse this request's vendor-specific fields"
    if profile.tools_need_effort_none and request.tools and "none" not in profile.efforts:
        return "takes no tools on this API"
    room = (profile.context_tokens or ASSUMED_CONTEXT_TOKENS) - added_tokens
    if "vision" in needs:
        room -= TOKENS_PER_IMAGE * request.image_count()
    return (
        None
        if _surely_within(request, room, has_calls="tools" in needs)
        else "may not have the context for it"
    )


def _translates(request: Conversation, profile: Profile) -> bool:
    if not isinstance(request, ChatRequest) or any(
        t.get("type") != "function" for t in request.tools
    ):
        return False
    try:
        TranslatedRequest(request, profile)
    except GatewayError:
        return False
    return True


def _surely_within(request: Conversation, tokens: int, *, has_calls: bool) -> bool:
    """With a margin for a small model's poorer tokenizer, and a wider one for a mere sample."""
    texts = list(map(request.text_of_item, request.items))
    if request.system_field:
        texts.append(text_of(request.body.get(request.system_field)))
    tokens -= TOKENS_PER_TURN * len(texts)
    if has_calls:
        texts += map(request.calls_in, request.items)
        texts.append(encode(request.tools).decode())
    characters = sum(map(len, texts))
    if characters * (1 if all(map(str.isascii, texts)) else 4) <= tokens:
        return True  # no token is shorter than a byte
    if characters <= 4 * _SAMPLES * _SAMPLE_LENGTH:
        return estimate_tokens("".join(texts)) * 1.3 <= tokens
    if characters / 8 > tokens:
        return False
    sample = _sample(texts, characters // _SAMPLES)
    return estimate_tokens(sample) * characters / len(sample) * 1.5 <= tokens


def _sample(texts: list[str], stride: int) -> str:
    """Evenly spaced pieces, so that the estimate takes as long for any size of prompt."""
    pieces, start = [], 0
    for text in texts:
        pieces += [text[at : at + _SAMPLE_LENGTH] for at in range(start, len(text), stride)]
        start = (start - len(text)) % stride
    return "".join(pieces)


def answer_tokens(request: Conversation, cap: int | None) -> int:
    """The room to keep free for the answer."""
    limits = [limit for limit in (request.output_limit(), cap) if limit is not None]
    return min(limits, default=_ASSUMED_ANSWER_TOKENS)


def refit(request: Conversation, source: Model, target: Model) -> None:
    """Remove or restate what was meant for `source` and would be refused by `target`."""
    profile = target.profile
    if not profile.reasoning:
        request.body = dict(reasoning.without_reasoning(request.body))
        for path in _REASONING_MODEL_FIELDS:
            if get_path(request.body, path) is not None:
                request.body = without_path(request.body, path)
        if isinstance(include := request.body.get("include"), list):
            request.body["include"] = [n for n in include if n != "reasoning.encrypted_content"]
    elif (effort := reasoning.effort_in_force(request.body, source.profile)) and (
        effort == "none" or reasoning.without_reasoning(request.body) != request.body
    ):
        _restate_effort(request, profile, effort)
    if profile.tools_need_effort_none and request.api == "chat" and request.tools:
        reasoning.switch_off(request, profile)
    thinks = (
        profile.rejects_while_reasoning
        and reasoning.effort_in_force(request.body, profile) != "none"
    )
    for name in (*profile.rejects, *(profile.rejects_while_reasoning if thinks else ())):
        request.body.pop(name, None)
    if (limit := request.output_limit()) is not None:
        request.set_output_limit(min(limit, profile.max_output_tokens or limit), profile)
    if source.backend.kind != target.backend.kind and request.api == "chat":
        # Only OpenAI is sure to know this name for the system role.
        items = request.items
        request.set_items(
            [i | {"role": "system"} if i["role"] == "developer" else i for i in items]
        )


def _restate_effort(request: Conversation, profile: Profile, effort: Effort) -> None:
    level = reasoning.highest_within(effort, profile)
    level = level or next((lowest for lowest in EFFORTS if lowest in profile.efforts), None)
    request.body = dict(reasoning.without_reasoning(request.body))
    if level == "none":
        reasoning.switch_off(request, profile)
    elif level and (effort != "none" or profile.default_effort not in (None, "none")):
        request.body = with_path(request.body, request.effort_field(profile), level)
