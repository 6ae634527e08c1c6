"""The base of the Responses and Messages writers, which turns Chat chunks into blocks.

Chat has no blocks: text, reasoning and the fragments of several calls may come in any order.
Responses and Messages clients expect one block to close before the next opens. So whatever arrives
while a call's arguments are unfinished waits, and everything else goes out at once.
"""

import secrets
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from gateway.wire.chat.assembly import ChatAssembly
from gateway.wire.content import input_text, words_in
from gateway.wire.envelopes import failed_answer
from gateway.wire.jsoncodec import Json
from gateway.wire.output_limit import is_whole_json
from gateway.wire.paths import get_path
from gateway.wire.reply import ChunkWriter
from gateway.wire.signatures import KEPT_FIELDS
from gateway.wire.stops import Stops
from gateway.wire.usage import Usage

Kind = Literal["text", "refusal", "reasoning", "call"]
Ending = Literal["stop", "length", "content_filter"]

# Any other reason, such as `error` or vLLM's `abort`, is a failure.
_ENDINGS: Final[dict[str | None, Ending]] = {
    **dict.fromkeys((None, "stop", "tool_calls", "function_call"), "stop"),
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), "content_filter"),
}


@dataclass(slots=True, eq=False)
class Block:
    """One run of text or reasoning, or one tool call."""

    kind: Kind
    pieces: list[str] = field(default_factory=list)
    index: int = -1  # its place in the answer, once it has opened
    call_id: str = ""
    name: str = ""
    citations: list[Json] = field(default_factory=list)  # links, as Responses has them
    state: Json = field(default_factory=dict)  # what goes into the seal of a reasoning block
    is_sealed: bool = False
    parsed_at: int = 0  # how many pieces a call had when it was last found unfinished
    is_cut: bool = False  # the answer ended inside it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ChunkWriter):
    """Opens, extends and closes blocks one at a time. A subclass writes the events for each step.

    For a client that does not stream, no events are written.
    """

    def __init__(self, model: str | None, *, streams: bool, stops: Sequence[str] = ()) -> None:
        """`stops` are the stop sequences that the backend was not sent."""
        super().__init__()
        self.is_silent = False  # the client only wanted its prompt cached
        self._stops = Stops(stops) if stops else None
        self.model = model or ""
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self.usage = Usage()
        self.matched_stop: str | None = None
        self._streams = streams
        self._is_in_text = False  # the latest delta held text
        self._opened = 0
        self._current: Block | None = None  # the one that is open
        self._latest: Block | None = None  # the one that grew last
        self._waiting: deque[Block] = deque()
        self._calls: dict[int, Block] = {}
        self._kept: ChatAssembly | None = None  # the fields for the next seal
        self._call_extras: Json = {}

    def add(self, chunk: Json) -> None:
        if not self._opened and type(model := chunk.get("model")) is str:
            self.model = model or self.model
        for choice in chunk.get("choices") or ():
            if choice.get("index") or self._has_stopped():
                continue
            if delta := choice.get("delta"):
                if len(delta) == 1 and type(text := delta.get("content")) is str:
                    self._write("text", text)
                else:
                    self._read_delta(delta)
            if choice.get("finish_reason"):  # vLLM and SGLang say which sequence it was
                stop = choice.get("stop_reason") or choice.get("matched_stop")
                self.matched_stop = stop if type(stop) is str else None

    def add_texts(self, texts: list[str]) -> None:
        block = self._latest
        for text in texts:
            if self._has_stopped():
                return
            if self._stops and self._is_in_text:
                self._write("text", text)
            elif block is None:
                raise ValueError("text for no block")
            elif block.kind == "call":
                self._add_arguments(block, text)
            else:
                self._grow(block, text)

    def end(self, finish_reason: str | None, usage: Usage) -> bytes:
        self._release_held()
        ending = _ENDINGS.get(finish_reason and finish_reason.lower())
        if self._has_stopped():
            ending, self.matched_stop = "stop", self._stops.matched if self._stops else None
        if ending is None:
            message = f"The model's answer ended with '{finish_reason!s:.40}'. Discard it."
            raise failed_answer(str(finish_reason)[:40], message)
        self.usage = usage
        if ending != "stop":
            for block in self.blocks:
                is_call, is_last = block.kind == "call", block is self.blocks[-1]
                block.is_cut = not is_whole_json(block.text) if is_call else is_last
        self._seal()
        while self._waiting:
            self._advance()
        self._close_current()
        self.ending = ending
        if not self._streams:
            self.document()  # raises if a call does not fit the client's API
            return b""
        if not self._opened:
            self._start()
        return self._finish()

    def forget_call(self, index: int) -> None:
        self._forget(self._calls.pop(index))

    def forget_text(self, chars: int) -> None:
        for block in self.blocks[::-1]:
            while chars > 0 and block.kind == "text" and block.pieces:
                chars -= len(block.pieces.pop())
                if not block.pieces:
                    self._forget(block)

    def _forget(self, block: Block) -> None:
        self.blocks.remove(block)
        if block is self._current:
            self._current = None
        elif block in self._waiting:
            self._waiting.remove(block)

    def _has_stopped(self) -> bool:
        return self.is_silent or (self._stops is not None and self._stops.matched is not None)

    def _release_held(self) -> None:
        if self._stops and (held := self._stops.take_held()):
            self._add_text("text", held)

    def _read_delta(self, delta: Json) -> None:
        self._is_in_text = False
        for name in self.reasoning_fields:
            if (thought := delta.get(name)) and type(thought) is str:
                self._think(thought, name)
                break
        else:
            for detail in delta.get("reasoning_details") or ():
                self._think(detail.get("text") or detail.get("summary") or "", None)
        for name in filter(delta.get, KEPT_FIELDS):
            self._kept = self._kept or ChatAssembly("")
            self._kept.add({"choices": [{"delta": {name: delta[name]}}]})
        if any(b.get("signature") or b.get("data") for b in delta.get("thinking_blocks") or ()):
            self._seal()
        content = delta.get("content")
        if type(content) is str:
            self._write("text", content)
        elif content:
            for part in content:
                if get_path(part, "type") in ("thinking", "reasoning"):
                    self._think(words_in(part), None)
                else:
                    self._write("text", words_in(part))
        if refusal := delta.get("refusal"):
            self._write("refusal", words_in(refusal))
        if self._has_stopped():
            return
        for annotation in delta.get("annotations") or ():
            self._cite(get_path(annotation, "url_citation"))
        for fragment in delta.get("tool_calls") or ():
            self._release_held()
            self._read_call(fragment)

    def _cite(self, link: Any) -> None:
        text = next((block for block in reversed(self.blocks) if block.kind == "text"), None)
        if text and get_path(link, "url"):
            cited = {"url": link["url"], "title": link.get("title") or ""}
            places = {name: link.get(name) or 0 for name in ("start_index", "end_index")}
            text.citations.append({"type": "url_citation", **cited, **places})

    def _think(self, thought: str, field_name: str | None) -> None:
        self._write("reasoning", thought)
        if thought and field_name:
            self.blocks[-1].state["field"] = field_name

    def _write(self, kind: Kind, text: str) -> None:
        if self._stops and text and kind == "text":
            text, self._is_in_text = self._stops.before_stop(text), True
        self._add_text(kind, text)

    def _add_text(self, kind: Kind, text: str) -> None:
        if not text:
            return
        block = self.blocks[-1] if self.blocks else None
        if block is None or block.kind != kind or block.is_sealed:
            block = self._begin(Block(kind))
        self._grow(block, text)

    def _grow(self, block: Block, text: str) -> None:
        """Add text to the open block, or to one that is waiting."""
        block.pieces.append(text)
        self._latest = block
        if block is not self._current:
            self._open_waiting()
        elif self._streams:
            self._extend(block, text)

    def _read_call(self, fragment: Json) -> None:
        block = self._calls.get(fragment["index"])
        is_new, block = block is None, block or Block("call")
        function = fragment.get("function") or {}
        if block.index < 0:
            block.call_id = str(fragment.get("id") or block.call_id or _new_call_id())
            block.name += function.get("name") or ""
        if extra := fragment.get("extra_content"):
            self._call_extras[block.call_id] = extra
        if is_new:
            self._calls[fragment["index"]] = self._begin(block)
        if text := input_text(function.get("arguments")):
            self._add_arguments(block, text)

    def _add_arguments(self, block: Block, text: str) -> None:
        self._latest = block
        if block is self._current or block.index < 0:
            self._grow(block, text)
        elif text.strip():
            raise failed_answer("malformed_tool_call", "A tool call went on after its JSON ended.")

    def _begin(self, block: Block) -> Block:
        if block.kind != "reasoning":
            self._seal()
        self.blocks.append(block)
        self._waiting.append(block)
        return block

    def _seal(self) -> None:
        """Attach the fields that the backend wants back to the latest reasoning, or a new block."""
        if not (self._kept or self._call_extras):
            return
        block = self.blocks[-1] if self.blocks else None
        if block is None or block.kind != "reasoning" or block.is_sealed:
            block = self._begin(Block("reasoning"))
        kept = self._kept.document()["choices"][0]["message"] if self._kept else {}
        calls = {"calls": self._call_extras} if self._call_extras else {}
        block.state |= kept | calls
        block.is_sealed = True
        self._kept, self._call_extras = None, {}

    def _open_waiting(self) -> None:
        while self._waiting:
            current, following = self._current, self._waiting[0]
            if following.kind == "call" and not following.pieces:
                return  # its name may not be whole yet
            if current and current.kind == "call" and not _has_ended(current):
                return
            self._advance()

    def _advance(self) -> None:
        self._close_current()
        block = self._current = self._waiting.popleft()
        if block.kind == "call" and not (block.is_cut or block.pieces):
            block.pieces.append("{}")  # clients parse the arguments even if there are none
        block.index, self._opened = self._opened, self._opened + 1
        if self._streams:
            if not block.index:
                self._start()
            self._open(block)
            if block.pieces:
                self._extend(block, block.text)

    def _close_current(self) -> None:
        if self._current and self._streams:
            self._close(self._current)
        self._current = None

    @abstractmethod
    def _start(self) -> None:
        """Write the events that open the reply."""

    @abstractmethod
    def _open(self, block: Block) -> None:
        """Write the events that open a block."""

    @abstractmethod
    def _extend(self, block: Block, text: str) -> None:
        """Write the event that adds text to the open block."""

    @abstractmethod
    def _close(self, block: Block) -> None:
        """Write the events that close a block."""

    @abstractmethod
    def _finish(self) -> bytes:
        """Write the closing events, and return the very last."""


def _has_ended(call: Block) -> bool:
    """Whether the arguments are whole JSON. This is asked often, so cheap checks come first."""
    last = next((piece for piece in reversed(call.pieces) if not piece.isspace()), "")
    if not last.rstrip().endswith("}") or call.parsed_at == len(call.pieces):
        return False
    call.parsed_at = len(call.pieces)
    return is_whole_json(call.text)


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
