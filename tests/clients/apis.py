"""The scripted provider's side of each API: reading a prompt, and writing one turn of an answer.

A turn is a piece of sealed reasoning (where the API has such a thing), then tool calls or text.
None of this uses the gateway's code.
"""

import hashlib
import json
from dataclasses import dataclass, field
from uuid import uuid4

from tests.support import events

THOUGHT = "I should look that up."


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    input: str  # JSON, or free text for a custom tool


@dataclass
class Prompt:
    """What a model would see of a request."""

    model: str
    effort: str | None
    limit: int | None
    tools: dict  # each definition, by name
    texts: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    results: list = field(default_factory=list)  # (call's id, text)
    seals: list = field(default_factory=list)  # (as sent, as it has to be)
    next_seal: str | None = None

    @property
    def text(self):
        return "\n".join(self.texts)


def _text_of(content):
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content or ""


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


class Chat:
    name, path = "chat", "/chat/completions"

    def read(self, body):
        tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", ())}
        limit = body.get("max_completion_tokens")
        prompt = Prompt(body["model"], body.get("reasoning_effort"), limit, tools)
        for message in body["messages"]:
            if message["role"] == "tool":
                prompt.results.append((message["tool_call_id"], _text_of(message["content"])))
                continue
            prompt.texts.append(_text_of(message.get("content")))
            for call in message.get("tool_calls", ()):
                function = call["function"]
                prompt.calls.append(Call(call["id"], function["name"], function["arguments"]))
        return prompt

    def write(self, body, prompt, calls, text):
        """The same answer twice: as a JSON reply, and as a stream."""
        message, stream = {"role": "assistant", "content": text}, [events.ROLE]
        if text:
            stream += [events.delta(content=half) for half in _halves(text)]
        for index, call in enumerate(calls):
            function = {"name": call.name, "arguments": call.input}
            whole = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(whole)
            stream.append(events.call(index, call.id, call.name))
            stream += [events.call(index, arguments=half) for half in _halves(call.input)]
        finish = "tool_calls" if calls else "stop"
        reply = {"id": "c1", "object": "chat.completion", "created": 1, "model": prompt.model}
        choices = [{"index": 0, "message": message, "finish_reason": finish}]
        return reply | {"choices": choices, "usage": events.USAGE}, stream + events.ending(finish)


class Responses:
    name, path = "responses", "/responses"
    USAGE = {  # noqa: RUF012
        "input_tokens": 12,
        "input_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 0},
        "output_tokens": 9,
        "output_tokens_details": {"reasoning_tokens": 5},
        "total_tokens": 21,
    }

    def __init__(self):
        self.remembers = False  # as on a socket, where nothing has to be stored
        self._stored_items = {}
        self._stored_histories = {}

    def _history(self, body):
        previous = body.get("previous_response_id")
        items = body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        return (self._stored_histories[previous] if previous else []) + [
            self._stored_items[item["id"]] if item.get("type") == "item_reference" else item
            for item in items
        ]

    def read(self, body):
        effort = body.get("reasoning", {}).get("effort")
        tools = self._by_name(body.get("tools", ()))
        prompt = Prompt(body["model"], effort, body.get("max_output_tokens"), tools)
        prompt.texts.append(body.get("instructions") or "")
        prompt.next_seal = f"sealed by {prompt.model}"  # no other model can read it
        for item in self._history(body):
            match item.get("type", "message"):
                case "message":
                    prompt.texts.append(_text_of(item["content"]))
                case "additional_tools":
                    prompt.tools |= self._by_name(item["tools"])
                case "reasoning":
                    prompt.seals.append((item.get("encrypted_content"), prompt.next_seal))
                case "function_call":
                    prompt.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
                case "custom_tool_call":
                    prompt.calls.append(Call(item["call_id"], item["name"], item["input"]))
                case "function_call_output" | "custom_tool_call_output":
                    prompt.results.append((item["call_id"], _text_of(item["output"])))
        return prompt

    def _by_name(self, tools):
        members = (tool["tools"] if tool["type"] == "namespace" else [tool] for tool in tools)
        return {tool.get("name", tool["type"]): tool for group in members for tool in group}

    def write(self, body, prompt, calls, text):
        written = [self._reasoning(prompt), *(self._call(prompt, call) for call in calls)]
        written += [self._message(text)] if text else []
        output = [item for item, _, _ in written]
        is_stored = body.get("store", True)
        fields = {"model": prompt.model, "store": is_stored, "output": output, "usage": self.USAGE}
        fields |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        reply = events.response_object("", f"resp_{uuid4().hex}", **fields)
        if is_stored or self.remembers:
            self._stored_items |= {item["id"]: item for item in output}
            self._stored_histories[reply["id"]] = self._history(body) + output

        begun = reply | {"status": "in_progress", "output": [], "usage": None}
        steps = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, (item, while_empty, middle) in enumerate(written):
            place = {"output_index": index}
            steps.append(("output_item.added", place | {"item": item | while_empty}))
            steps += [(kind, place | {"item_id": item["id"]} | more) for kind, more in middle]
            steps.append(("output_item.done", place | {"item": item}))
        steps.append(("completed", {"response": reply}))
        return reply, [
            events.named(f"response.{kind}", sequence_number=number, **fields)
            for number, (kind, fields) in enumerate(steps)
        ]

    # Each of these gives an item, what differs when it is announced, and the events that fill it.

    def _reasoning(self, prompt):
        part, place = {"type": "summary_text", "text": THOUGHT}, {"summary_index": 0}
        item = {"type": "reasoning", "id": f"rs_{uuid4().hex}", "summary": [part], "content": []}
        middle = [
            ("reasoning_summary_part.added", place | {"part": part | {"text": ""}}),
            ("reasoning_summary_text.delta", place | {"delta": THOUGHT}),
            ("reasoning_summary_text.done", place | {"text": THOUGHT}),
            ("reasoning_summary_part.done", place | {"part": part}),
        ]
        return item | {"encrypted_content": prompt.next_seal}, {"summary": []}, middle

    def _call(self, prompt, call):
        is_custom = prompt.tools[call.name]["type"] == "custom"
        kind, key = ("custom_tool_call", "input") if is_custom else ("function_call", "arguments")
        item = {"type": kind, "id": f"fc_{uuid4().hex}", "status": "completed"}
        item |= {"call_id": call.id, "name": call.name, key: call.input}
        middle = [(f"{kind}_{key}.delta", {"delta": half}) for half in _halves(call.input)]
        middle.append((f"{kind}_{key}.done", {key: call.input}))
        return item, {key: "", "status": "in_progress"}, middle

    def _message(self, text):
        item = events.output_message(text) | {"id": f"msg_{uuid4().hex}"}
        part, place = item["content"][0], {"content_index": 0}
        middle = [
            ("content_part.added", place | {"part": part | {"text": ""}}),
            *(("output_text.delta", place | {"delta": h, "logprobs": []}) for h in _halves(text)),
            ("output_text.done", place | {"text": text, "logprobs": []}),
            ("content_part.done", place | {"part": part}),
        ]
        return item, {"content": [], "status": "in_progress"}, middle


class Messages:
    name, path = "messages", "/messages"

    def read(self, body):
        effort = body.get("output_config", {}).get("effort")
        tools = {tool["name"]: tool for tool in body.get("tools", ())}
        prompt = Prompt(body["model"], effort, body["max_tokens"], tools)
        prompt.texts.append(_text_of(body.get("system")))
        for message in body["messages"]:
            seal, content = self._signature(prompt), message["content"]
            for block in [{"type": "text", "text": content}] if type(content) is str else content:
                match block["type"]:
                    case "text":
                        prompt.texts.append(block["text"])
                    case "thinking":
                        prompt.seals.append((block["signature"], seal))
                    case "tool_use":
                        arguments = json.dumps(block["input"])
                        prompt.calls.append(Call(block["id"], block["name"], arguments))
                    case "tool_result":
                        prompt.results.append((block["tool_use_id"], _text_of(block["content"])))
        prompt.next_seal = self._signature(prompt)
        return prompt

    def _signature(self, prompt):
        """Newer Claude models take a thinking block back only after the very same prefix."""
        prefix = (prompt.model, list(prompt.tools), prompt.texts, prompt.calls, prompt.results)
        return hashlib.sha256(repr(prefix).encode()).hexdigest()

    def write(self, body, prompt, calls, text):
        content = [{"type": "thinking", "thinking": THOUGHT, "signature": prompt.next_seal}]
        stream = [events.message_start(), *events.thinking_block(0, THOUGHT, prompt.next_seal)]
        for index, call in enumerate(calls, start=1):
            use = {"id": call.id, "name": call.name, "input": json.loads(call.input)}
            content.append({"type": "tool_use", **use})
            stream += events.tool_block(index, call.id, call.name, *_halves(call.input))
        if text:
            content.append({"type": "text", "text": text})
            stream += events.text_block(1, *_halves(text))
        reason = "tool_use" if calls else "end_turn"
        reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": prompt.model}
        reply |= {"content": content, "stop_reason": reason, "stop_sequence": None}
        usage = {"input_tokens": 12, "output_tokens": 2}
        return reply | {"usage": usage}, stream + events.message_end(reason)
