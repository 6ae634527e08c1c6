"""Between a whole Messages reply and its events, in both directions."""

from gateway.wire.jsoncodec import Json, decode, encode

# The fields of a block that are streamed, and the delta that carries each.
_STREAMED = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}
_ENDING_FIELDS = ("stop_reason", "stop_sequence")


def latest_usage(held: Json, reported: Json | None) -> Json:
    """Counts are cumulative, so a later one replaces an earlier one."""
    return held | {k: v for k, v in (reported or {}).items() if v is not None or k not in held}


class MessageAssembly:
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._fragments: dict[tuple[int, str], list[str]] = {}

    def add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._message = dict(event["message"])
            case "content_block_start":
                self._blocks[event["index"]] = dict(event["content_block"])
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "message_delta":
                usage = latest_usage(self._message.get("usage") or {}, event.get("usage"))
                others = {k: v for k, v in event.items() if k not in ("type", "delta")}
                self._message |= {**event["delta"], **others, "usage": usage}

    def _add_delta(self, index: int, delta: Json) -> None:
        block = self._blocks[index]
        for key, value in delta.items():
            if key == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif not isinstance(value, str):
                block[key] = value
            elif key != "type":
                self._fragments.setdefault((index, key), []).append(value)

    def document(self) -> Json:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, key), fragments in self._fragments.items():
            text = "".join(fragments)
            if key == "partial_json":
                blocks[index]["input"] = _tool_input(text)
            else:
                blocks[index][key] = f"{blocks[index].get(key) or ''}{text}"
        return {**self._message, "content": [blocks[index] for index in sorted(blocks)]}


def _tool_input(text: str) -> object:
    try:
        return decode(text)
    except ValueError:  # no arguments, or cut off by the limit, which `stop_reason` tells
        return {}


def events_of(message: Json) -> list[Json]:
    opening = {**message, "content": [], **dict.fromkeys(_ENDING_FIELDS)}
    events: list[Json] = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(message["content"]):
        streamed = [key for key in _STREAMED if isinstance(block.get(key), str)]
        empty = block | dict.fromkeys(streamed, "")
        deltas = [{"type": _STREAMED[key], key: block[key]} for key in streamed]
        if "input" in block:
            empty["input"] = {}
            arguments = encode(block["input"]).decode()
            deltas.append({"type": "input_json_delta", "partial_json": arguments})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {key: message.get(key) for key in _ENDING_FIELDS}
    events.append({"type": "message_delta", "delta": ending, "usage": message.get("usage") or {}})
    return [*events, {"type": "message_stop"}]
