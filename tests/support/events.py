"""Streams as the providers document them, written without the gateway's own code."""

import json

DONE = b"data: [DONE]\n\n"
USAGE = {
    "prompt_tokens": 12,
    "completion_tokens": 2,
    "total_tokens": 14,
    "prompt_tokens_details": {"cached_tokens": 8},
}


def data(payload):
    return b"data: %b\n\n" % json.dumps(payload, ensure_ascii=False).encode()


def named(kind, **fields):
    return b"event: %b\n%b" % (kind.encode(), data({"type": kind, **fields}))


def chunk(choices, **fields):
    identity = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return data({**identity, "choices": choices, **fields})


def delta(finish=None, index=0, **fields):
    return chunk([{"index": index, "delta": fields, "finish_reason": finish}])


def call(index=None, id=None, name=None, arguments="", **fields):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    fragment = {"function": function} | fields | ({"id": id, "type": "function"} if id else {})
    return delta(tool_calls=[fragment if index is None else {"index": index, **fragment}])


ROLE = delta(role="assistant", content="")


def ending(finish="stop", usage=USAGE):
    return [delta(finish), chunk([], usage=usage), DONE]


def chat_stream(*texts):
    return [ROLE, *(delta(content=text) for text in texts), *ending()]


def completions_stream(*texts):
    def piece(text, finish=None):
        return chunk(
            [{"index": 0, "text": text, "finish_reason": finish}], object="text_completion"
        )

    usage = chunk([], object="text_completion", usage=USAGE)
    return [*map(piece, texts), piece("", "stop"), usage, DONE]


def message_start(**usage):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    usage = {"input_tokens": 12, "output_tokens": 1, **usage}
    return named("message_start", message={**message, "stop_reason": None, "usage": usage})


def block(index, opening, *deltas):
    return [
        named("content_block_start", index=index, content_block=opening),
        *(named("content_block_delta", index=index, delta=delta) for delta in deltas),
        named("content_block_stop", index=index),
    ]


def text_block(index, *texts):
    deltas = ({"type": "text_delta", "text": text} for text in texts)
    return block(index, {"type": "text", "text": ""}, *deltas)


def thinking_block(index, thought, signature):
    return block(
        index,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": thought},
        {"type": "signature_delta", "signature": signature},
    )


def tool_block(index, id, name, *fragments):
    deltas = ({"type": "input_json_delta", "partial_json": part} for part in fragments)
    return block(index, {"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas)


def message_end(reason="end_turn", **usage):
    stop = {"stop_reason": reason, "stop_sequence": None}
    return [
        named("message_delta", delta=stop, usage={"output_tokens": 2, **usage}),
        named("message_stop"),
    ]


def messages_stream(*texts):
    return [message_start(), named("ping"), *text_block(0, *texts), *message_end()]


def output_message(text, status="completed"):
    content = [{"type": "output_text", "text": text, "annotations": []}] if text else []
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "status": status,
        "content": content,
    }


def response_object(text="Hello there", id="resp_1", status="completed", **fields):
    usage = {"input_tokens": 12, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 8}}
    output = [output_message(text)] if text else []
    response = {"id": id, "object": "response", "created_at": 1, "model": "m", "status": status}
    return {**response, "output": output, "usage": usage, **fields}


def responses_stream(*texts, id="resp_1"):
    whole = "".join(texts)
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    part = {"type": "output_text", "text": "", "annotations": []}
    return [
        named("response.created", response=response_object("", id, "in_progress", usage=None)),
        named("response.output_item.added", output_index=0, item=output_message("", "in_progress")),
        named("response.content_part.added", **place, part=part),
        *(named("response.output_text.delta", **place, delta=t, logprobs=[]) for t in texts),
        named("response.output_item.done", output_index=0, item=output_message(whole)),
        named("response.completed", response=response_object(whole, id)),
    ]


def payloads(stream):
    """The JSON of each event in a stream's text, without [DONE]."""
    lines = [line[6:] for line in stream.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def streamed_text(stream):
    chunks = [c for payload in payloads(stream) for c in payload.get("choices", [])]
    return "".join(choice.get("delta", {}).get("content") or "" for choice in chunks)


def closing_timing(stream):
    (line,) = [line for line in stream.split("\n") if line.startswith(": gateway-timing ")]
    return json.loads(line.removeprefix(": gateway-timing "))
