"""Chat Completions requests, and those of the older Completions API."""

from typing import Any, Final

from mypy_extensions import mypyc_attr

from gateway.native.threads import interruptible
from gateway.policy.profiles import Profile
from gateway.wire.chat.reply import ChatReply, CompletionReply
from gateway.wire.conversation import MESSAGE_TYPES, Conversation, Need, Role
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, objects_in, with_path
from gateway.wire.request import Generation, expect, expect_whole_number

_ROLES: Final[dict[str, Role]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_SIGNATURE: Final = "extra_content.google.thought_signature"
_FIELDS: Final = """
    model messages audio frequency_penalty function_call functions logit_bias logprobs
    max_completion_tokens max_tokens metadata modalities moderation n parallel_tool_calls prediction
    presence_penalty prompt_cache_key prompt_cache_options prompt_cache_retention reasoning_effort
    response_format safety_identifier seed service_tier stop store stream stream_options temperature
    tool_choice tools top_logprobs top_p user verbosity web_search_options
"""


def _validate_choices(body: Json) -> None:
    expect(body.get("stream_options"), "stream_options", dict)
    expect_whole_number(body.get("n"), "n", 1)


def _with_signed_call(message: Json) -> Json:
    """Gemini 3 refuses a turn whose first call has neither its signature nor Google's stand-in."""
    calls = objects_in(message["tool_calls"]) if "tool_calls" in message else []
    if not calls or get_path(calls[0], _SIGNATURE):
        return message
    signed = with_path(calls[0], _SIGNATURE, "skip_thought_signature_validator")
    return {**message, "tool_calls": [signed, *calls[1:]]}


def choice_count(body: Json) -> int:
    return int(body.get("n") or 1)


def wants_usage(body: Json) -> bool:
    options = body.get("stream_options")
    if options and options.get("include_usage"):
        return True
    # This is how OpenRouter is asked, whose usage also tells the cost.
    return "usage" in body and bool(get_path(body, "usage.include"))


@mypyc_attr(allow_interpreted_subclasses=True)
class ChatRequest(Conversation):
    api = "chat"
    path = "/chat/completions"
    has_choices = True
    standard_fields = frozenset(_FIELDS.split())

    @property
    def has_side_effects(self) -> bool:
        return self.body.get("web_search_options") is not None or super().has_side_effects

    def validate(self) -> None:
        self._validate_messages()
        super().validate()
        _validate_choices(self.body)

    def role_of(self, item: Json) -> Role:
        role = _ROLES.get(item["role"], "other")
        return "other" if role == "user" and item.get("type") not in MESSAGE_TYPES else role

    def effort_field(self, profile: Profile) -> str:
        return profile.effort_field

    def needs(self) -> set[Need]:
        special = self.body.get("audio") or self.body.get("web_search_options") is not None
        return super().needs() | {"other"} if special else super().needs()

    def can_stream(self) -> bool:
        # Streamed audio is raw PCM only, not the format that was asked for.
        return not self.body.get("audio") and super().can_stream()

    def outgoing(self, profile: Profile, *, stream: bool) -> Json:
        body = super().outgoing(profile, stream=stream)
        if profile.ignores_max_completion_tokens and "max_completion_tokens" in body:
            limit = body.pop("max_completion_tokens")
            if body.get("max_tokens") is None:
                body["max_tokens"] = limit
        if profile.signs_calls:
            body["messages"] = [_with_signed_call(m) for m in interruptible(body["messages"])]
        return body

    def reply(self, profile: Profile, *, reassemble: bool, limit: int | None) -> ChatReply:
        return ChatReply(
            profile,
            reassemble=reassemble,
            limit=limit,
            choices=choice_count(self.body),
            wants_usage=wants_usage(self.body),
        )

    def _limit_fields(self, profile: Profile) -> tuple[str, ...]:
        return profile.limit_fields


class CompletionsRequest(Generation):
    api = "completions"
    path = "/completions"
    has_choices = True

    def validate(self) -> None:
        super().validate()
        _validate_choices(self.body)
        expect(self.require("prompt"), "prompt", str, list)

    def client_texts(self) -> list[str]:
        return [text for text in (*self._prompts(), self.body.get("suffix")) if type(text) is str]

    def has_token_prompt(self) -> bool:
        return any(type(prompt) is not str for prompt in self._prompts())

    def can_stream(self) -> bool:
        plain = self.body.get("best_of") in (None, 1) and not self.body.get("echo")
        return plain and super().can_stream()

    def reply(self, profile: Profile, *, reassemble: bool, limit: int | None) -> ChatReply:
        if limit is not None and self.body.get("echo"):
            limit += sum(len(p) for p in self._prompts() if isinstance(p, str | list))
        return CompletionReply(
            profile,
            reassemble=reassemble,
            limit=limit,
            choices=choice_count(self.body) * len(self._prompts()),
            wants_usage=wants_usage(self.body),
        )

    def _prompts(self) -> list[Any]:
        prompt = self.body["prompt"]
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return prompt if several else [prompt]

    def _limit_fields(self, profile: Profile) -> tuple[str, ...]:
        return ("max_tokens",)
