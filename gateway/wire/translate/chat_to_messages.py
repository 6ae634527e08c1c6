"""A Chat Completions request as a Messages request."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any, Final, Self

from gateway.errors import bad_field
from gateway.native.threads import interruptible
from gateway.policy.profiles import EFFORTS, Profile
from gateway.wire import reasoning
from gateway.wire.chat.from_messages import ChatFromMessagesReply
from gateway.wire.chat.request import ChatRequest, choice_count, wants_usage
from gateway.wire.chat.writer import ChatOptions
from gateway.wire.chat_templates import as_system_note
from gateway.wire.conversation import SYSTEM_ROLES
from gateway.wire.jsoncodec import Json, decode, encode
from gateway.wire.messages.reply import THINKING_BLOCKS
from gateway.wire.messages.request import MessagesRequest
from gateway.wire.paths import get_path, with_path
from gateway.wire.reply import ChunkWriter, Reply
from gateway.wire.request import reading
from gateway.wire.translate.anthropic_tools import (
    SchemaBudget,
    ToolChoice,
    UnenforceableError,
    cache_marker,
    content_blocks,
    is_custom,
    read_choice,
    text_block,
    translate_tools,
)

# The Messages API requires a limit, and every model accepts this one.
_DEFAULT_ANSWER_TOKENS: Final = 4096
_SHARED_FIELDS: Final = ("model", "stream", "temperature", "top_p")
# The reply is tagged with those of these that Anthropic, or this model, has no place for.
_HINTS: Final = """temperature top_p seed frequency_penalty presence_penalty logit_bias prediction
    verbosity service_tier""".split()
_ONLY_JSON: Final = "Reply with one JSON object and nothing else."
_IDENTIFIER: Final = re.compile(r"[A-Za-z0-9_-]{1,256}")
_BLANK: Final = "(empty)"  # the API refuses a turn without content


def translate(chat: ChatRequest, profile: Profile) -> "ChatAsMessages":
    if name := _impossible_field(chat):
        raise bad_field(name, "cannot be used with a model that is served by Anthropic")
    request = ChatAsMessages(_shared_fields(chat.body))
    request.fill_from(chat, profile)
    return request


class ChatAsMessages(MessagesRequest):
    """Levers see a Messages request; the client gets a Chat Completions reply."""

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        # Set for a Responses client, whose reply is translated once more.
        self.make_writer: Callable[[], ChunkWriter] | None = None
        self._options = ChatOptions()

    def fill_from(self, chat: ChatRequest, profile: Profile) -> None:
        """Add the fields whose form differs between the two APIs."""
        given, schemas = chat.body, SchemaBudget()
        self._options = ChatOptions(wants_usage(given), chat.wants_stream)
        with reading("messages"):
            self._translate_messages(given["messages"], profile)
        with reading("response_format"):
            self._translate_format(given.get("response_format") or {}, schemas)
        with reading("stop"):
            self._translate_stop(given.get("stop") or [])
        if given.get("tools"):
            self._translate_tools(given, schemas, profile)
        if user := given.get("safety_identifier") or given.get("user"):
            self.body["metadata"] = {
                "user_id": opaque_id(str(user))
            }  # e-mail addresses are refused
        self._translate_effort(given.get("reasoning_effort"), profile)
        with reading("temperature"):
            self._drop_conflicts(profile)
        dropped = [name for name in _HINTS if given.get(name) and name not in self.body]
        self.left_out = [name for name in dropped if given[name] != "auto"] + schemas.loosened
        limit = chat.output_limit()
        self.set_output_limit(limit and min(limit, profile.max_output_tokens or limit), profile)

    def copy(self) -> Self:
        twin = super().copy()
        twin.left_out, twin.make_writer = self.left_out, self.make_writer
        twin._options = self._options
        return twin

    def outgoing(self, profile: Profile, *, stream: bool) -> Json:
        if self.output_limit() is not None:
            return super().outgoing(profile, stream=stream)
        effort = reasoning.effort_in_force(self.body, profile) or "none"
        budget = max(reasoning.budgets(self.body).values(), default=reasoning.BUDGETS[effort])
        limited = self.copy()
        limited.set_output_limit(
            profile.max_output_tokens or _DEFAULT_ANSWER_TOKENS + budget, profile
        )
        return limited.outgoing(profile, stream=stream)

    def reply(self, profile: Profile, *, reassemble: bool, limit: int | None) -> Reply:
        reassemble = reassemble and not self.make_writer  # a writer keeps the answer itself
        reply = ChatFromMessagesReply(profile, self._options, reassemble=reassemble, limit=limit)
        return reply.written_by(self.make_writer()) if self.make_writer else reply

    def _translate_messages(self, messages: list[Json], profile: Profile) -> None:
        system, turns = _split_messages(messages, system_turns=bool(profile.late_system))
        self.body["messages"] = turns
        if system:
            self.body["system"] = system
        if turns[-1]["role"] != "assistant":
            return
        # Anthropic would continue that turn, which the models that think adaptively refuse to do.
        if profile.thinking_style == "adaptive":
            self._instruct("Continue.", profile)
        elif (last := turns[-1]["content"][-1])["type"] == "text":
            turns[-1]["content"][-1] = {**last, "text": last["text"].rstrip()}

    def _translate_format(self, wanted: Json, schemas: SchemaBudget) -> None:
        if wanted.get("type") in (None, "text"):
            return
        if wanted["type"] not in ("json_object", "json_schema"):
            raise bad_field("response_format.type", "must be text, json_object or json_schema")
        words = _ONLY_JSON
        details = wanted["json_schema"] if wanted["type"] == "json_schema" else {}
        if schema := details.get("schema"):
            if details.get("description"):
                schema = {"description": details["description"], **schema}
            try:
                output = {"type": "json_schema", "schema": schemas.fit(schema, "response_format")}
                self.body = with_path(self.body, "output_config.format", output)
                return
            except UnenforceableError as why:
                if details.get("strict"):
                    problem = f"{why}, so Anthropic cannot enforce it; set strict to false"
                    raise bad_field("response_format.json_schema.schema", problem) from None
            schemas.loosen("response_format")
            words = f"Reply with nothing but JSON that fits this schema: {encode(schema).decode()}"
        self.body["system"] = [*self.body.get("system", ()), text_block(words)]

    def _translate_stop(self, stop: Any) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        self._options.stops = [text for text in stops if text.isspace()]  # Anthropic refuses them
        if worded := [text for text in stops if text.strip()]:
            self.body["stop_sequences"] = worded

    def _translate_tools(self, given: Json, schemas: SchemaBudget, profile: Profile) -> None:
        with reading("tool_choice"):
            choice = read_choice(given.get("tool_choice"))
        with reading("tools"):
            tools = self.body["tools"] = translate_tools(given["tools"], choice, schemas)
            customs = filter(is_custom, given["tools"])
            self._options.custom_tools = frozenset(tool["custom"]["name"] for tool in customs)
        if len(tools) < len(given["tools"]) and profile.binds_thinking:
            self._options.signed_thinking = False
            for turn in interruptible(
                self.items
            ):  # the earlier thinking was bound to the whole list of tools
                turn["content"] = [b for b in turn["content"] if b["type"] not in THINKING_BLOCKS]
        if choice.is_forced and not profile.forced_tools:
            self._instruct(choice.as_words(), profile)
            choice = ToolChoice("auto")
        if given.get("tool_choice") or given.get("parallel_tool_calls") is False:
            self.body["tool_choice"] = choice.as_field(given.get("parallel_tool_calls"))

    def _instruct(self, text: str, profile: Profile) -> None:
        self.body["messages"] = _with_instruction(self.items, text)
        self._options.signed_thinking &= not profile.binds_thinking

    def _translate_effort(self, effort: Any, profile: Profile) -> None:
        if effort is None or "thinking" in self.body:
            return
        if effort not in EFFORTS:
            raise bad_field("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        if effort == "none" and "none" in profile.efforts:
            reasoning.switch_off(self, profile)
        elif profile.thinking_style == "adaptive":
            level = reasoning.highest_within(effort, profile)
            level = "low" if level in (None, "none") else level
            self.body = with_path(self.body, self.effort_field(profile), level)
            self.body["thinking"] = {"type": "adaptive"}
        elif effort != "none":
            self.body["thinking"] = {"type": "enabled", "budget_tokens": reasoning.BUDGETS[effort]}

    def _drop_conflicts(self, profile: Profile) -> None:
        """Remove what Chat Completions allows together and Anthropic does not."""
        body = self.body
        if get_path(body, "thinking.type") == "enabled" and (
            get_path(body, "tool_choice.type") in ("any", "tool")
            or self._resumes_without_thinking()
        ):
            self.body = body = reasoning.without_thinking(body)
        rejected = profile.rejects + (
            profile.rejects_while_reasoning if reasoning.switch(body) else ()
        )
        for name in rejected:
            body.pop(name, None)
        if "temperature" in body:
            body["temperature"] = min(body["temperature"], 1)  # OpenAI's scale goes to 2
            body.pop("top_p", None)

    def _resumes_without_thinking(self) -> bool:
        """Whether this is a tool loop whose client did not send the signed thinking back."""
        loop = self.items[(self.question_index() or 0) + 1 :]
        answer = next((turn for turn in loop if turn["role"] == "assistant"), None)
        return answer is not None and answer["content"][0]["type"] not in THINKING_BLOCKS


def understands(chat: ChatRequest) -> bool:
    """Only functions translate exactly. Other tools are imitated, or passed on as Anthropic's."""
    return all(tool.get("type") == "function" for tool in chat.tools)


def _impossible_field(chat: ChatRequest) -> str | None:
    """The first field that Anthropic has no counterpart for, and that would change the answer."""
    body = chat.body
    checks = (get_path(body, f"moderation.policy.{side}.mode") for side in ("input", "output"))
    asked = {
        "n": choice_count(chat.body) > 1,
        "logprobs": body.get("logprobs"),
        "audio": body.get("audio"),
        "modalities": body.get("modalities") not in (None, [], ["text"]),
        "functions": body.get("functions"),
        "web_search_options": body.get("web_search_options") is not None,
        "moderation": "block" in checks,
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def _shared_fields(chat: Json) -> Json:
    """What the Chat API does not define passes through: `thinking`, `top_k`, `cache_control`."""
    return {
        name: value
        for name, value in chat.items()
        if value is not None
        and (name in _SHARED_FIELDS or name not in ChatRequest.standard_fields)
        and name != "usage"  # OpenRouter's way to ask for it
    }


# Messages as a system prompt and turns. A turn's form never depends on later answers, so that a
# growing conversation keeps its cached prefix, and thinking that is bound to it stays valid.


class _CallIds:
    """Anthropic wants each id once in a conversation; other servers start again in each turn."""

    def __init__(self) -> None:
        self._uses = Counter[str]()

    def of_call(self, given: str) -> str:
        self._uses[given] += 1
        return self.of_result(given)

    def of_result(self, given: str) -> str:
        uses = self._uses[given]
        return opaque_id(given if uses < 2 else f"{given} {uses}", "call_")


def opaque_id(given: str, prefix: str = "") -> str:
    """The id itself, unless it holds characters that Anthropic refuses."""
    if _IDENTIFIER.fullmatch(given):
        return given
    return prefix + hashlib.sha256(given.encode(errors="replace")).hexdigest()[:24]


def _split_messages(messages: list[Json], *, system_turns: bool) -> tuple[list[Json], list[Json]]:
    """Return the opening system blocks and the turns. `system_turns` allows those of that role."""
    ids = _CallIds()
    said = []
    for index, message in enumerate(interruptible(messages)):
        blocks = _blocks_of(message, f"messages[{index}]", ids)
        if blocks and "cache_control" in message:
            blocks[-1] = {**blocks[-1], **cache_marker(message)}
        role = "system" if message["role"] in SYSTEM_ROLES else message["role"]
        if blocks or role not in ("system", "assistant"):
            said.append((role, blocks))
    opening = next((n for n, (role, _) in enumerate(said) if role != "system"), len(said))
    system = [block for _, blocks in said[:opening] for block in blocks]
    if opening == len(said):  # there must be a turn to answer
        return [], [{"role": "user", "content": system or [text_block(_BLANK)]}]
    turns: list[Json] = []
    for is_assistant, run in groupby(
        interruptible(said[opening:]), lambda entry: entry[0] == "assistant"
    ):
        if is_assistant:
            turns.append({"role": "assistant", "content": [b for _, blocks in run for b in blocks]})
        else:
            turns += _between_answers(list(run), system_turns)
    return system, turns


def _with_instruction(turns: list[Json], text: str) -> list[Json]:
    """The turns, with an instruction from the gateway added at their end."""
    *earlier, last = turns
    if last["role"] == "assistant":
        return [*turns, {"role": "user", "content": [text_block(text)]}]
    return [*earlier, {**last, "content": [*last["content"], text_block(text)]}]


def _between_answers(said: list[tuple[str, list[Json]]], system_turns: bool) -> list[Json]:
    """A system turn may only follow the user's and precede an answer. Elsewhere it is tagged."""
    end = len(said)
    if system_turns:
        end = next((n + 1 for n in reversed(range(end)) if said[n][0] != "system"), end)
    content = [
        tagged_as_system(block) if role == "system" else block
        for role, blocks in interruptible(said[:end])
        for block in blocks
    ]
    content.sort(key=lambda block: block["type"] != "tool_result")  # results must come first
    turns = [{"role": "user", "content": content or [text_block(_BLANK)]}]
    if closing := [block for _, blocks in said[end:] for block in blocks]:
        turns.append({"role": "system", "content": closing})
    return turns


def tagged_as_system(block: Json) -> Json:
    is_text = block["type"] == "text"
    return {**block, "text": as_system_note(block["text"])} if is_text else block


def _blocks_of(message: Json, param: str, ids: _CallIds) -> list[Json]:
    blocks = content_blocks(message.get("content") or message.get("refusal"), param)
    if message["role"] == "tool":
        return [_result(message, ids.of_result(message["tool_call_id"]), blocks)]
    if message.get("audio") and not blocks:  # text beside it says what was spoken
        raise bad_field(f"{param}.audio", "refers to audio, which Anthropic does not take")
    if call := message.get("function_call"):  # it has no id, so it and its result go as text
        blocks.append(text_block(f"Called {call['name']} with {call.get('arguments') or '{}'}"))
    blocks += [_tool_use(call, ids) for call in interruptible(message.get("tool_calls") or ())]
    # Thinking that was cut off has no signature, and a turn may not end in thinking.
    thinking = [
        {key: value for key, value in block.items() if key != "index"}
        for block in message.get("thinking_blocks") or ()
        if blocks and (block.get("signature") or block.get("type") != "thinking")
    ]
    return thinking + blocks


def _result(message: Json, call_id: str, blocks: list[Json]) -> Json:
    # A marker counts only on the outer block.
    markers = {key: value for block in blocks for key, value in cache_marker(block).items()}
    inner = [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
    content = message["content"] if blocks and isinstance(message["content"], str) else inner
    return {"type": "tool_result", "tool_use_id": call_id, "content": content or "", **markers}


def _tool_use(call: Json, ids: _CallIds) -> Json:
    if custom := call.get("custom"):
        name, arguments = custom["name"], {"input": custom["input"]}
    else:
        name, arguments = call["function"]["name"], _arguments(call["function"].get("arguments"))
    use = {"type": "tool_use", "id": ids.of_call(call["id"]), "name": name}
    return {**use, "input": arguments, **cache_marker(call)}


def _arguments(given: object) -> Json:
    """A call that was cut off comes back in the history, and its result says what went wrong."""
    try:
        arguments = decode(given) if isinstance(given, str) else given
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
