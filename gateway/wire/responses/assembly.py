"""A response as its events have built it so far.

The final event should carry the whole response. This stands in where it carries no output, and
where the gateway ends the response in the backend's place.
"""

from typing import Final

from gateway.wire.jsoncodec import Index, Json, by_index

# Where each kind of delta goes: a field of its item, or of a part in one of the item's lists.
_ITEM_FIELDS: Final = {
    "response.function_call_arguments.delta": "arguments",
    "response.mcp_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
    "response.code_interpreter_call_code.delta": "code",
}
_PARTS: Final[dict[str, tuple[str, str, Json]]] = {
    "response.output_text.delta": ("content", "text", {"type": "output_text", "annotations": []}),
    "response.refusal.delta": ("content", "refusal", {"type": "refusal"}),
    "response.reasoning_text.delta": ("content", "text", {"type": "reasoning_text"}),
    "response.reasoning_summary_text.delta": ("summary", "text", {"type": "summary_text"}),
}


class ResponseAssembly:
    def __init__(self) -> None:
        self._items: dict[Index, Json] = {}
        # The text of the items that are not done: by item, and then by kind of delta and part.
        self._open: dict[Index, dict[tuple[str, object], list[str]]] = {}

    def add_delta(self, event: Json) -> None:
        if (texts := self._open.get(event.get("output_index", 0))) is not None:
            part = event.get("content_index") or event.get("summary_index") or 0
            texts.setdefault((event["type"], part), []).append(event["delta"])

    def add_item(self, index: Index, item: Json, *, is_done: bool) -> None:
        self._items[index] = item
        if is_done:
            self._open.pop(index, None)
        else:
            self._open[index] = {}

    def output(self, unfinished_status: str) -> list[Json]:
        return [self._item(index, unfinished_status) for index in sorted(self._items, key=by_index)]

    def _item(self, index: Index, unfinished_status: str) -> Json:
        if index not in self._open:
            return self._items[index]
        item, lists = {**self._items[index], "status": unfinished_status}, dict[str, list[Json]]()
        for (kind, _), fragments in self._open[index].items():
            if kind in _ITEM_FIELDS:
                item[_ITEM_FIELDS[kind]] = "".join(fragments)
            elif kind in _PARTS:
                name, field, empty = _PARTS[kind]
                lists.setdefault(name, []).append({**empty, field: "".join(fragments)})
        return item | lists
