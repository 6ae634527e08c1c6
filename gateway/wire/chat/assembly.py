"""Putting a stream's chunks back together as the JSON reply that the backend would have given."""

from typing import Any

from gateway.wire.jsoncodec import Json

# These always arrive in fragments. Any other string that merely repeats is a label, like `role`.
_TEXT_FIELDS = frozenset(
    {
        "content",
        "text",
        "refusal",
        "arguments",
        "input",
        "reasoning",
        "reasoning_content",
        "summary",
    }
)
# Lists whose entries arrive in fragments, matched by `index`, and whether a whole reply keeps it.
_INDEXED_LISTS = {"tool_calls": False, "thinking_blocks": False, "reasoning_details": True}


class _Fragments(list[str]):
    """A string not yet joined: appending to one as it grows would cost its length squared."""


class _Entries(dict[Any, Json]):
    """A list whose entries are still being filled."""


class ChatAssembly:
    def __init__(self, object_name: str) -> None:
        self._object_name = object_name
        self._top: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        top = self._top
        for key, value in chunk.items():
            # Azure opens with an empty id and model; some servers change `created` as they go.
            if not top.get(key) or (value and key not in ("id", "created")):
                top[key] = value
        for choice in chunk.get("choices") or ():
            whole = self._choices.setdefault(choice.get("index") or 0, {})
            for key, value in choice.items():
                if key in ("delta", "logprobs", "text", "token_ids"):
                    _merge(whole, {"message" if key == "delta" else key: value})
                elif value or whole.get(key) is None:
                    whole[key] = value

    def document(self) -> Json:
        choices = [self._finished(index) for index in sorted(self._choices)]
        document = {**self._top, "object": self._object_name, "choices": choices}
        document.pop("obfuscation", None)  # padding that only streams carry
        return document

    def _finished(self, index: int) -> Json:
        choice: Json = {"index": index, **_joined(self._choices[index])}
        choice.setdefault("finish_reason", None)
        if self._object_name == "chat.completion":
            message = choice["message"] = choice.get("message") or {}
            message["role"] = message.get("role") or "assistant"
            if not message.get("content"):
                instead = any(map(message.get, ("tool_calls", "function_call", "refusal")))
                message["content"] = None if instead else ""
        return choice


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        held = whole.get(key)
        if key == "content" and value is not None and _is_mixed(held, value):
            whole[key] = _as_parts(held) + _as_parts(value)
        elif isinstance(value, str):
            if not isinstance(held, _Fragments):
                whole[key] = _Fragments([value] if value else [])
            elif value and (key in _TEXT_FIELDS or held != [value]):
                held.append(value)
        elif isinstance(value, dict):
            if type(held) is not dict:
                held = whole[key] = {}
            _merge(held, value)
        elif isinstance(value, list) and key in _INDEXED_LISTS:
            if not isinstance(held, _Entries):
                held = whole[key] = _Entries()
            for entry in value:
                place = entry.get("index", len(held))
                kind = entry.get("type") if _INDEXED_LISTS[key] else None
                _merge(held.setdefault((place, kind), {}), entry)
        elif isinstance(value, list):
            if type(held) is not list:
                held = whole[key] = []
            held += value
        elif value is not None or held is None:
            whole[key] = value


def _is_mixed(held: Any, value: Any) -> bool:
    """Some servers stream content as text in one chunk and as a list of parts in another."""
    return held is not None and isinstance(held, _Fragments) != isinstance(value, str)


def _as_parts(content: Any) -> list[Any]:
    if type(content) is list:
        return content
    text = "".join(content)
    return [{"type": "text", "text": text}] if text else []


def _joined(value: Any, key: str = "") -> Any:
    if isinstance(value, _Fragments):
        return "".join(value)
    if isinstance(value, _Entries):
        keeps_index = _INDEXED_LISTS[key]
        places = list(value) if keeps_index else sorted(value, key=lambda place: place[0])
        entries = [_joined(value[place]) for place in places]
        for entry in entries if not keeps_index else ():
            entry.pop("index", None)
        return entries
    if isinstance(value, dict):
        return {name: _joined(inner, name) for name, inner in value.items()}
    return value
