"""What an agent relies on in each API, checked at every step of a tool loop with the official SDK.

Each loop returns the final answer. `choice` may force the calls, for a model that needs that.
"""

import json
import re

from tests.clients.codex import QUESTION
from tests.support.policies import user

CITY = {"type": "string", "enum": ["oslo"]}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city."}
MOST_STEPS = 25


def result_of(arguments):
    return f"sunny in {arguments['city']}"


def assert_order(kinds, pattern):
    assert re.fullmatch(pattern, " ".join(kinds) + " "), kinds


def chat(gateway, model, forced=0):
    client, messages = gateway.openai(), [user(QUESTION)]
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    for step in range(MOST_STEPS):
        options = {"stream_options": {"include_usage": True}, "max_completion_tokens": 4000}
        options |= {"tool_choice": "required" if step < forced else "none"} if forced else {}
        with client.chat.completions.stream(
            model=model, messages=messages, tools=tools, **options
        ) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            reply = stream.get_final_completion()
        assert len({chunk.id for chunk in chunks}) == 1
        assert reply.usage.prompt_tokens > 0 < reply.usage.completion_tokens
        choice = reply.choices[0]
        calls = choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        if not calls:
            return choice.message.content
        said = choice.message.model_dump(exclude_none=True, exclude={"parsed"})
        said["tool_calls"] = [c.model_dump(exclude_none=True, exclude={"index"}) for c in calls]
        messages.append(said)
        for call in calls:
            result = result_of(json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError("the loop did not end")


def _response_step(events):
    """The response, and the results of its calls. Codex reads items from their `done` events."""
    kinds = [event.type.removeprefix("response.") for event in events]
    outline = [kind for kind in kinds if "." not in kind or kind.startswith("output_item")]
    assert_order(outline, r"created (in_progress )?(output_item\.(added|done) )+completed ")
    response = events[-1].response
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.type for item in done] == [item.type for item in response.output]
    assert kinds.count("output_item.added") == len(done) == len({item.id for item in done})
    assert response.id == events[0].response.id
    usage = response.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens > usage.input_tokens > 0
    return response, [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": result_of(json.loads(call.arguments)),
        }
        for call in done
        if call.type == "function_call"
    ]


def _response_options(model, step, forced):
    tools = [{"type": "function", **WEATHER, "parameters": SCHEMA, "strict": False}]
    choice = {"tool_choice": "required" if step < forced else "none"} if forced else {}
    return {"model": model, "tools": tools, "store": False, **choice}


def responses(gateway, model, forced=0):
    client, items = gateway.openai(), [user(QUESTION)]
    for step in range(MOST_STEPS):
        options = _response_options(model, step, forced)
        stream = client.responses.create(input=items, stream=True, **options)
        response, results = _response_step(list(stream))
        if not results:
            return response.output_text
        items += [item.model_dump(exclude_none=True) for item in response.output] + results
    raise AssertionError("the loop did not end")


def responses_on_a_socket(gateway, model, forced=0):
    items, previous = [user(QUESTION)], {}
    with gateway.openai().responses.connect() as connection:
        for step in range(MOST_STEPS):
            options = _response_options(model, step, forced)
            connection.response.create(input=items, **previous, **options)
            events = [connection.recv()]
            while events[-1].type not in ("response.completed", "response.failed", "error"):
                events.append(connection.recv())
            response, items = _response_step(events)
            if not items:
                return response.output_text
            previous = {"previous_response_id": response.id}
    raise AssertionError("the loop did not end")


def messages(gateway, model, forced=0):
    client, turns = gateway.anthropic(), [user(QUESTION)]
    tools = [WEATHER | {"input_schema": SCHEMA}]
    assert client.messages.count_tokens(model=model, messages=turns, tools=tools).input_tokens > 0
    for step in range(MOST_STEPS):
        options = {"tools": tools}
        if forced:  # llama-server's own Messages API ignores a `tool_choice` of `none`
            options = options | {"tool_choice": {"type": "any"}} if step < forced else {}
        with client.messages.stream(
            model=model, messages=turns, max_tokens=4000, **options
        ) as stream:
            kinds, reply = [], None
            for event in stream:
                kinds += [event.type] if event.type.startswith(("message", "content")) else []
                if event.type == "message_start":  # Claude Code sizes its context by this
                    usage = event.message.usage
                    assert usage.input_tokens + (usage.cache_read_input_tokens or 0) > 0
            reply = stream.get_final_message()
        block = r"content_block_start (content_block_delta )*content_block_stop "
        assert_order(kinds, rf"message_start ({block})+message_delta message_stop ")
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        assert reply.usage.output_tokens > 0
        assert all(re.fullmatch(r"[\w-]+", call.id) for call in calls)
        if not calls:
            return reply.content[-1].text
        said = [b.model_dump(exclude_none=True, exclude={"parsed_output"}) for b in reply.content]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result_of(call.input)}
            for call in calls
        ]
        turns += [{"role": "assistant", "content": said}, user(results)]
    raise AssertionError("the loop did not end")


LOOPS = [chat, responses, responses_on_a_socket, messages]
