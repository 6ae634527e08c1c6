"""Between a Responses object and its events, in both directions."""

from gateway.wire.jsoncodec import Json

_PART_FIELDS = {"output_text": "text", "refusal": "refusal"}


class PartialResponse:
    """What has been streamed so far. Needed only to end a response in the backend's place."""

    def __init__(self) -> None:
        self._response: Json = {}
        self._done: list[Json] = []
        self._item: Json | None = None
        self._texts: list[str] = []

    def add(self, event: Json) -> None:
        match event["type"]:
            case "response.created" | "response.in_progress":
                self._response = event["response"]
            case "response.output_item.added":
                self._item, self._texts = event["item"], []
            case "response.output_item.done":
                self._done.append(event["item"])
                self._item = None
            case "response.output_text.delta" | "response.function_call_arguments.delta":
                self._texts.append(event["delta"])

    def at_limit(self) -> Json:
        output = list(self._done)
        if self._item is not None:
            item, text = {**self._item, "status": "incomplete"}, "".join(self._texts)
            if item.get("type") == "message":
                item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
            elif item.get("type") == "function_call":
                item["arguments"] = text
            output.append(item)
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._response, **ending, "output": output}


class Positions:
    """llama.cpp's events do not say where they belong, which the SDKs' accumulators need."""

    def __init__(self) -> None:
        self._index_of: dict[object, int] = {}
        self._items = 0

    def fill_in(self, event: Json) -> bool:
        """Mend an event in place, and return whether it changed."""
        if "output_index" in event:
            return False
        if (response := event.get("response")) is not None:
            is_lacking = "output" not in response
            response.setdefault("output", [])
            return is_lacking
        item_id = event["item"].get("id") if "item" in event else event.get("item_id")
        if event["type"] == "response.output_item.added":
            self._index_of[item_id] = self._items
            self._items += 1
        elif not ("item" in event or item_id):
            return False
        event["output_index"] = self._index_of.get(item_id, max(self._items - 1, 0))
        if "content_part" in event["type"] or "output_text" in event["type"]:
            event.setdefault("content_index", 0)
        return True


def events_of(response: Json) -> list[Json]:
    opening: Json = {**response, "status": "in_progress", "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": opening}]
    for index, item in enumerate(response.get("output") or ()):
        events += _item_events(index, item)
    status = "incomplete" if response.get("status") == "incomplete" else "completed"
    events.append({"type": f"response.{status}", "response": response})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def _item_events(index: int, item: Json) -> list[Json]:
    empty, inner = dict(item), []
    if item["type"] == "message":
        empty["content"] = []
        for part_index, part in enumerate(item["content"]):
            inner += [{**event, "content_index": part_index} for event in _part_events(part)]
    elif item["type"] == "function_call":
        empty["arguments"] = ""
        inner = _text_events("function_call_arguments", "arguments", item["arguments"])
    return [
        {"type": "response.output_item.added", "output_index": index, "item": empty},
        *({**event, "item_id": item.get("id"), "output_index": index} for event in inner),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def _part_events(part: Json) -> list[Json]:
    field = _PART_FIELDS.get(part["type"])
    return [
        {"type": "response.content_part.added", "part": {**part, field: ""} if field else part},
        *(_text_events(part["type"], field, part[field]) if field else ()),
        {"type": "response.content_part.done", "part": part},
    ]


def _text_events(subject: str, field: str, text: str) -> list[Json]:
    extra: Json = {"logprobs": []} if subject == "output_text" else {}
    return [
        {"type": f"response.{subject}.delta", "delta": text, **extra},
        {"type": f"response.{subject}.done", field: text, **extra},
    ]
