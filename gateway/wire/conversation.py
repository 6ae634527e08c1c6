"""What Chat Completions, Responses and Messages share: turns that levers read and edit."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple

from gateway.errors import bad_field
from gateway.policy.profiles import Profile
from gateway.wire.content import TEXT_PARTS, every_string, is_text_part, text_of
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.request import Generation, expect, expect_objects

Role = Literal["system", "user", "assistant", "tool"]

SYSTEM_ROLES = ("system", "developer")
CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_PLAIN_PARTS = (*TEXT_PARTS, "refusal", "tool_use", "tool_result")


class Turn(NamedTuple):
    role: Role
    text: str


class Conversation(Generation):
    items_field: ClassVar[str] = "messages"
    # Where the API keeps system text outside the list of turns, if it does.
    system_field: ClassVar[str | None] = None
    text_part: ClassVar[str] = "text"
    # The API's own fields. Anything else is some vendor's extension.
    standard_fields: ClassVar[frozenset[str]]

    @property
    def items(self) -> list[Json]:
        return self.body[self.items_field]  # type: ignore[no-any-return]

    @property
    def tools(self) -> list[Json]:
        return self.body.get("tools") or []

    @property
    def continues_stored_state(self) -> bool:
        """Whether part of the conversation lives at the backend, out of the gateway's sight."""
        return False

    @property
    def can_take_late_system(self) -> bool:
        return True

    @abstractmethod
    def role_of(self, item: Json) -> Role: ...

    @abstractmethod
    def effort_field(self, profile: Profile) -> str:
        """The dotted path at which this backend takes a reasoning effort."""

    # Reading

    def turns(self) -> list[Turn]:
        turns = [Turn(self.role_of(item), self.text_of_item(item)) for item in self.items]
        if self.system_field and (system := text_of(self.body.get(self.system_field))):
            turns.insert(0, Turn("system", system))
        return turns

    def text_of_item(self, item: Json) -> str:
        return text_of(item.get("content"))

    def client_texts(self) -> list[str]:
        theirs = (i for i in self.items if self.role_of(i) in ("user", "tool") or "output" in i)
        return [text for item in theirs if (text := "\n".join(filter(None, every_string(item))))]

    def question_index(self) -> int | None:
        """The place of the user's last turn. Tool results do not count as one."""
        items = self.items
        places = range(len(items) - 1, -1, -1)
        return next((at for at in places if self.role_of(items[at]) == "user"), None)

    def question(self) -> str:
        at = self.question_index()
        return "" if at is None else self.text_of_item(self.items[at])

    def needs(self) -> set[str]:
        """What a model must be able to take: `tools`, `vision`, or `other` (audio, files...)."""
        needs = {"tools"} if self.tools or self.body.get("functions") else set()
        for item in self.items:
            if self.role_of(item) == "tool":
                needs.add("tools")
            for kind in _part_types(item):
                if kind not in _PLAIN_PARTS:
                    needs.add("vision" if kind in _IMAGE_PARTS else "other")
        if any(not _is_client_tool(tool) for tool in self.tools):
            needs.add("other")
        return needs

    def image_count(self, items: list[Json] | None = None) -> int:
        return sum(
            kind in _IMAGE_PARTS for item in items or self.items for kind in _part_types(item)
        )

    def calls_in(self, item: Json) -> str:
        """The tool calls in a turn, as JSON, or nothing."""
        parts = item["content"] if isinstance(item.get("content"), list) else ()
        calls = [part for part in parts if isinstance(part, dict) and "input" in part]
        calls = item.get("tool_calls") or item.get("arguments") or calls
        return encode(calls).decode() if calls else ""

    def comparable(self, item: Json) -> str:
        """What a turn says, however it is wrapped and wherever its cache marker is."""
        return self.text_of_item(item) + self.calls_in(item)

    def holds_thinking(self, after: int) -> bool:
        """Whether a turn after this place carries thinking that its backend will check."""
        kinds = (k for i in self.items[after + 1 :] for k in (i.get("type"), *_part_types(i)))
        return any(kind in ("thinking", "redacted_thinking", "reasoning") for kind in kinds)

    @property
    def has_side_effects(self) -> bool:
        """Whether the provider does more than answer: it runs tools, or keeps something."""
        keeps = any(map(self.body.get, ("store", "background", "conversation", "mcp_servers")))
        return keeps or not all(map(_is_client_tool, self.tools))

    def opening_length(self) -> int:
        """How many system messages open the list of turns."""
        count = 0
        for item in self.items:
            if item.get("role") not in SYSTEM_ROLES:
                break
            count += 1
        return count

    def system_texts(self) -> list[str]:
        """Each piece of the opening system text, in order."""
        contents = [item.get("content") for item in self.items[: self.opening_length()]]
        if self.system_field:
            contents.insert(0, self.body.get(self.system_field))
        texts = []
        for content in contents:
            if isinstance(content, str):
                texts.append(content)
            elif content:
                texts += [part["text"] for part in content if is_text_part(part)]
        return texts

    # Editing

    def set_items(self, items: list[Json]) -> None:
        self.body[self.items_field] = items

    def set_system_texts(self, texts: list[str]) -> None:
        """Replace each piece that `system_texts` gave. A piece left empty is removed."""
        remaining = iter(texts)
        if self.system_field and self.body.get(self.system_field) is not None:
            if content := _retexted(self.body[self.system_field], remaining):
                self.body[self.system_field] = content
            else:
                del self.body[self.system_field]
        if opening := self.opening_length():
            kept = [
                {**item, "content": content}
                for item in self.items[:opening]
                if (content := _retexted(item.get("content"), remaining))
            ]
            self.set_items(kept + self.items[opening:])

    def append_system(self, text: str, *, apart: bool = False) -> None:
        """Add text at the end of the opening system text: with `apart`, as a part of its own."""
        items, opening = self.items, self.opening_length()
        if opening:
            last = items[opening - 1]
            extended = {**last, "content": self._appended(last.get("content"), text, apart)}
            self.set_items([*items[: opening - 1], extended, *items[opening:]])
        elif self.system_field:
            self.body[self.system_field] = self._appended(
                self.body.get(self.system_field), text, apart and self.api == "messages"
            )
        else:
            self.set_items([{"role": "system", "content": text}, *items])

    def add_late_system(self, text: str, *, last: bool = False) -> None:
        """Add a system message after the history, so that the history can stay cached."""
        items = self.items
        at = self.question_index()
        if last or at is None or self.role_of(items[-1]) == "tool":
            at = len(items)
        role = items[0]["role"] if self.opening_length() else "system"
        self.set_items([*items[:at], {"role": role, "content": text}, *items[at:]])

    def prepend_to_turn(self, at: int, text: str) -> None:
        items = self.items
        content = items[at].get("content")
        if isinstance(content, list):
            results = sum(part.get("type") == "tool_result" for part in content)  # must stay first
            content = [
                *content[:results],
                {"type": self.text_part, "text": text},
                *content[results:],
            ]
        else:
            content = f"{text}\n\n{content or ''}"
        self.set_items([*items[:at], {**items[at], "content": content}, *items[at + 1 :]])

    def _appended(self, content: Any, text: str, apart: bool) -> Any:
        if apart and content and isinstance(content, str):
            content = [{"type": self.text_part, "text": content}]
        if isinstance(content, list):
            return [*content, {"type": self.text_part, "text": text}]
        return f"{content}\n\n{text}" if content else text

    # Validating

    def validate(self) -> None:
        super().validate()
        expect_objects(self.body.get("tools"), "tools")

    def _validate_messages(self) -> None:
        messages = self.require("messages")
        expect_objects(messages, "messages")
        if not messages:
            raise bad_field("messages", "must hold at least one message")
        for index, message in enumerate(messages):
            if type(message.get("role")) is not str:
                raise bad_field(f"messages[{index}].role", "is required and must be a string")
            if type(message.get("content")) is not str:
                validate_content(message.get("content"), f"messages[{index}].content")


def validate_content(content: Any, param: str) -> None:
    expect(content, param, str, list)
    if isinstance(content, list):
        expect_objects(content, param)


def _part_types(holder: Json) -> list[Any]:
    content = holder.get("content") or holder.get("output")
    if not isinstance(content, list):
        return []
    parts = [part for part in content if isinstance(part, dict)]
    return [kind for part in parts for kind in (part.get("type"), *_part_types(part))]


def _is_client_tool(tool: Json) -> bool:
    """Whether the client runs this tool, rather than the provider."""
    return tool.get("type") in (None, "function", "custom")


def _retexted(content: Any, texts: Iterator[str]) -> Any:
    if isinstance(content, str):
        return next(texts)
    parts: list[Json] = []
    for part in content or ():
        if not is_text_part(part):
            parts.append(part)
        elif text := next(texts):
            parts.append({**part, "text": text})
        elif parts:  # APIs refuse an empty part, but its cache marker still ends a prefix
            parts[-1] = parts[-1] | {name: part[name] for name in CACHE_MARKERS if name in part}
    return parts
