"""The middle step in translating a Responses or Messages request.

The request is first rewritten as a `Draft`, in Chat's terms. `DraftedRequest` then fits the draft
to what one Chat backend takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Final, Self

from gateway.errors import bad_field
from gateway.native.threads import interruptible
from gateway.policy.profiles import EFFORTS, Api, Profile
from gateway.wire import reasoning
from gateway.wire.chat.reply import ChatReply
from gateway.wire.chat.request import ChatRequest
from gateway.wire.conversation import CACHE_MARKERS
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import with_path
from gateway.wire.reply import ChunkWriter
from gateway.wire.request import LIMIT_FIELDS
from gateway.wire.signatures import TEXT_FIELDS, restore, restore_call_extras
from gateway.wire.translate.chat_to_messages import tagged_as_system
from gateway.wire.translate.fields import untranslatable

# Chat's own fields, which ask for answers that the other APIs could not carry back.
_ONLY_ON_CHAT: Final = ("messages", "n", "functions", "audio", "modalities", "web_search_options")
_MARKER_OF: Final = {"anthropic": "cache_control", "openai": "prompt_cache_breakpoint", None: None}
_CACHE_OPTIONS: Final = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
_NO_EFFECT_ON_THE_ANSWER: Final = (*_CACHE_OPTIONS, "safety_identifier", "user")
_SEE_BELOW: Final = "(The result is attached to the next message.)"


@dataclass(slots=True)
class Draft:
    """A request in Chat's terms, before it is fitted to a backend.

    It holds a little more than Chat can, such as an image in a tool's result, so that nothing is
    lost on the way to a backend that has a place for it.
    """

    body: Json
    limit: int | None
    make_writer: Callable[[], ChunkWriter] = field(init=False)
    messages: list[Json] = field(default_factory=list)
    effort: str | None = None
    # The client's own name for each field that has another in Chat.
    names: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    deferred: set[str] = field(default_factory=set)  # tools that the model has yet to be shown
    unsent_stops: list[str] = field(default_factory=list)  # which the writer then applies

    def leave_out(self, name: str) -> None:
        """Record a dropped field that the answer can do without. The reply is tagged with it."""
        if (name := self.names.get(name, name)) not in self.left_out:
            self.left_out.append(name)

    def take_extensions(self, given: Json, known: frozenset[str]) -> None:
        """Keep the fields that the client's API does not define, which are the server's own."""
        for name, value in given.items():
            if value is not None and name not in known and name not in LIMIT_FIELDS:
                if name in _ONLY_ON_CHAT:
                    raise untranslatable(name)
                self.body[name] = value

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "assistant":
            self._answer()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def think(self, text: Any, sealed: Any, name: str) -> None:
        if not restore(self._answer(), text, sealed):
            self.leave_out(name)

    def call(self, call_id: Any, name: Any, arguments: str, source: Json) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function, **markers(source)}
        self._answer().setdefault("tool_calls", []).append(call)

    def give_result(self, call_id: Any, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def whole_messages(self) -> list[Json]:
        """The finished messages, without any empty answer, which Chat refuses."""
        for message in interruptible(self.messages):
            restore_call_extras(message)
        return [
            message
            for message in interruptible(_with_results_after_calls(self.messages))
            if message["role"] != "assistant" or message["content"] or "tool_calls" in message
        ]

    def fitted_to(self, profile: Profile) -> "DraftedRequest":
        """The request for a Chat backend."""
        request = DraftedRequest(self.body)
        request.fill_from(self, profile)
        return request

    def _answer(self) -> Json:
        """One turn's reasoning, text and parallel calls are a single message in Chat."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def _with_results_after_calls(messages: list[Json]) -> list[Json]:
    """Responses lets other items stand between a call and its result. Chat does not."""
    groups: list[list[Json]] = []
    group_of_call: dict[str, list[Json]] = {}
    for message in interruptible(messages):
        group = (
            group_of_call.get(str(message["tool_call_id"])) if "tool_call_id" in message else None
        )
        if group is None:
            groups.append(group := [])
        group.append(message)
        for call in message.get("tool_calls", ()):
            group_of_call[str(call["id"])] = group
    return [message for group in groups for message in group]


def text_part(text: object) -> Json:
    if type(text) is not str:
        raise TypeError
    return {"type": "text", "text": text}


def markers(source: Json) -> Json:
    return {name: source[name] for name in CACHE_MARKERS if source.get(name)}


# Fitting a draft to one Chat backend


class DraftedRequest(ChatRequest):
    """Levers see a Chat request; the client gets a reply in its own API."""

    _make_writer: Callable[[], ChunkWriter]

    def fill_from(self, draft: Draft, profile: Profile) -> None:
        """Add the draft's messages and options, in the form that this backend takes."""
        self._make_writer, self.left_out = draft.make_writer, draft.left_out
        marker = _MARKER_OF[profile.cache_markers]
        messages = _with_attachments_after_results(draft.whole_messages())
        self.body["messages"] = [
            _fitted(message, marker, profile)
            for message in interruptible(_with_system_first(messages, profile))
        ]
        if self.tools:
            tools = _within_count(self.tools, draft, profile.max_tools)
            self.body["tools"] = [_with_only(marker, tool) for tool in interruptible(tools)]
        self._keep_stops(draft, 0 if "stop" in profile.rejects else profile.max_stops)
        self.body = _with_only(marker, self.body)
        self._set_effort(draft, profile)
        self._remove_refused(draft, profile)
        if (limit := draft.limit) is not None:
            limit = limit or int(profile.zero_limit != "nothing")  # others take 0 for no limit
            self.set_output_limit(min(limit, profile.max_output_tokens or limit), profile)

    def copy(self) -> Self:
        twin = super().copy()
        twin.left_out, twin._make_writer = self.left_out, self._make_writer
        return twin

    def reply(self, profile: Profile, *, reassemble: bool, limit: int | None) -> ChatReply:
        return super().reply(profile, reassemble=False, limit=limit).written_by(self._make_writer())

    def _keep_stops(self, draft: Draft, most: int | None) -> None:
        stops = self.body.get("stop")
        if most is not None and isinstance(stops, list) and len(stops) > most:
            draft.unsent_stops += [stop for stop in stops[most:] if stop and type(stop) is str]
            self.body["stop"] = stops[:most]
            if not most:
                del self.body["stop"]

    def _set_effort(self, draft: Draft, profile: Profile) -> None:
        effort = next((level for level in EFFORTS if level == draft.effort), None)
        if effort is None and draft.effort is not None:
            problem = f"must be one of {', '.join(EFFORTS)}"
            raise bad_field(draft.names["reasoning_effort"], problem)
        can_stop = "none" in profile.efforts
        never_reasons = profile.states_reasoning and not profile.reasoning
        if never_reasons or (profile.tools_need_effort_none and self.tools and can_stop):
            if effort not in (None, "none"):
                draft.leave_out("reasoning_effort")
            effort = None if never_reasons else "none"
        if effort == "none" and can_stop:
            reasoning.switch_off(self, profile)
        elif effort and (effort != "none" or profile.reasoning):
            level = reasoning.highest_within(effort, profile)
            level = reasoning.lowest_level(profile) if level in (None, "none") else level
            if level:
                self.body = with_path(self.body, profile.effort_field, level)

    def _remove_refused(self, draft: Draft, profile: Profile) -> None:
        body, refused = self.body, list(profile.rejects)
        if reasoning.effort_in_force(body, profile) != "none":
            refused += profile.rejects_while_reasoning
        if profile.cache_key_field != "prompt_cache_key":
            refused += _CACHE_OPTIONS
        if profile.strict_fields:
            refused.append("top_k")
        if profile.states_reasoning and not profile.reasoning:
            refused.append("verbosity")
        if not profile.parallel_tools and body.pop("parallel_tool_calls", None) is False:
            draft.leave_out("parallel_tool_calls")
        for name in filter(body.__contains__, refused):
            if name in ("stop", "response_format", "tools", "tool_choice"):
                raise untranslatable(draft.names.get(name, name))
            del body[name]
            if name not in _NO_EFFECT_ON_THE_ANSWER:
                draft.leave_out(name)


def _within_count(tools: list[Json], draft: Draft, most: int | None) -> list[Json]:
    """Deferred tools that the conversation has not asked for go first, from the end."""
    if most is None or len(tools) <= most:
        return tools
    calls = (call for message in draft.messages for call in message.get("tool_calls", ()))
    spare = draft.deferred - {str(call["function"]["name"]) for call in calls}
    places = [at for at, tool in enumerate(tools) if str(tool["function"]["name"]) in spare]
    if len(tools) - len(places) > most:
        raise untranslatable("tools", f"more than the {most} tools that the model takes")
    draft.leave_out("tools.defer_loading")
    dropped = set(places[most - len(tools) :])
    return [tool for at, tool in enumerate(tools) if at not in dropped]


def _with_attachments_after_results(messages: list[Json]) -> list[Json]:
    """A tool's message holds only text, and nothing may come between the results of one turn."""
    placed: list[Json] = []
    for is_result, run in groupby(
        interruptible(messages), lambda message: message["role"] == "tool"
    ):
        attached: list[Json] = []
        for message in run:
            parts = message["content"]
            if files := is_result and [
                part for part in interruptible(parts) if part["type"] != "text"
            ]:
                attached += [text_part(f"From the result of {message['tool_call_id']}:"), *files]
                texts = [part for part in interruptible(parts) if part["type"] == "text"]
                message["content"] = texts or [text_part(_SEE_BELOW)]
            placed.append(message)
        if attached:
            placed.append({"role": "user", "content": attached})
    return placed


def _with_system_first(messages: list[Json], profile: Profile) -> list[Json]:
    """Many chat templates take a single system message, and only at the start."""
    opening = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    system = [part for message in messages[:opening] for part in interruptible(message["content"])]
    rest = messages[opening:]
    if not profile.late_system:
        for message in interruptible(rest):
            if message["role"] == "system":
                message.update(role="user", content=list(map(tagged_as_system, message["content"])))
    return [{"role": "system", "content": system}, *rest] if system else rest


def _fitted(message: Json, marker: str | None, profile: Profile) -> Json:
    parts = message["content"] = [
        _with_only(marker, part) for part in interruptible(message["content"])
    ]
    if all(part["type"] == "text" and len(part) == 2 for part in parts):
        message["content"] = "\n\n".join(part["text"] for part in parts)  # some take no parts
    if message["role"] != "assistant":
        return message
    if "tool_calls" in message:
        message["tool_calls"] = [
            _with_only(marker, call) for call in interruptible(message["tool_calls"])
        ]
        message["content"] = message["content"] or None
    for name in (*TEXT_FIELDS, "reasoning_details"):  # another backend may have written it
        if profile.strict_fields or name not in profile.reasoning_fields:
            message.pop(name, None)
    if profile.strict_fields:
        message.pop("thinking_blocks", None)
    return message


def _with_only(marker: str | None, holder: Json) -> Json:
    """The object without any cache marker but `marker`, which is the backend's own."""
    if holder.keys().isdisjoint(CACHE_MARKERS):
        return holder
    return {key: v for key, v in holder.items() if key == marker or key not in CACHE_MARKERS}


# Tools as Chat takes them: functions, and nothing else.


def function_tool(name: Any, source: Json, parameters: Any) -> Json:
    function: Json = {"name": name}
    if source.get("description"):
        function["description"] = source["description"]
    function["parameters"] = parameters or {"type": "object", "properties": {}}
    if source.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def refuse_unless_ignored(draft: Draft, tool: Json, param: str, api: Api, profile: Profile) -> None:
    """Refuse a tool that only its provider has, unless the backend's `ignores` lists it.

    Some agents always offer such a tool, and can do without it.
    """
    kind = str(tool.get("type"))[:60]
    entry = f"{api}.tools.type={kind}"
    if entry not in profile.ignores:
        advice = f"Leave it out, or have the operator add '{entry}' to the backend's `ignores`."
        raise untranslatable(param, f"the provider's own tool '{kind}'", advice)
    draft.leave_out(f"tools.type={kind}")
