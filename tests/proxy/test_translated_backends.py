"""Responses and Messages clients on backends that speak another API, through real sockets."""

import base64
import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from gateway.errors import GatewayError
from tests.support import events
from tests.support.backend import HANG_UP, Reply, usual_reply
from tests.support.gateway import eventually, levers
from tests.support.jobs import ASYNC
from tests.support.policies import Planning, assistant, user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EVENT = TypeAdapter(ResponseStreamEvent)
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0").decode()
PDF = "data:application/pdf;base64," + base64.b64encode(b"%PDF-1.7\n").decode()
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "auto"}
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": PNG},
}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE["image_url"]}}
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
CODEX_TOOLS = [
    {"type": "custom", "name": "exec"},
    {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [FUNCTION]},
    {"type": "apply_patch"},
]
POLICY = """
version: 1
backends:
  chat: {kind: generic, url: URL, apis: [chat, moderations]}
  native: {kind: generic, url: URL}
  claude: {kind: anthropic, url: URL}
models:
  big: {backend: chat}
  claude: {backend: claude, name: claude-opus-4-8}
  capped: {backend: chat, reasoning: false}
  checked: {backend: chat}
  cached: {backend: chat}
  edited: {backend: chat, reasoning: true}
  first: {backend: native}
  routed: {backend: native}
teams: {a: {keys: key-a}, b: {keys: key-b}}
rules:
  - {match: {model: capped}, max_tokens: 16}
  - {match: {model: checked}, moderation: {backend: chat, output: true, timeout: 20s}}
  - {match: {model: cached}, cache: true}
  - {match: {model: edited}, max_effort: low}
  - {match: {model: first}, fallback: big}
  - {match: {model: routed}, route: {simple: big}}
"""


@pytest.fixture
def gateway(serve, backend):
    return serve(text=POLICY.replace("URL", backend.url))


def on_chat(path, kind="generic", big="", **fields):
    return Planning(kind=kind, big=f"apis: chat, {big}").sent(path, **fields)


def last_event(response):
    return events.payloads(response.text)[-1]


def test_the_sdks_stream_and_parse(gateway, backend):
    class City(BaseModel):
        name: str

    for model in ("big", "claude"):
        with gateway.openai().responses.stream(model=model, input="Hi") as stream:
            assert stream.get_final_response().output_text == "Hello there"
    with gateway.anthropic().messages.stream(model="big", max_tokens=9, messages=[user("Hi")]) as s:
        assert list(s.text_stream) == ["Hello", " there"]
        assert s.get_final_message().usage.cache_read_input_tokens == 8
    backend.will_stream(*events.chat_stream('{"name":', '"Oslo"}'))
    parsed = gateway.openai().responses.parse(model="big", input="Hi", text_format=City)
    assert parsed.output_parsed == City(name="Oslo")
    assert backend.last["response_format"]["json_schema"]["strict"] is True
    message = {"role": "assistant", "content": "Whole", "tool_calls": None}
    backend.will_answer({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
    assert gateway.post(MESSAGES).json()["content"] == [{"type": "text", "text": "Whole"}]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_tokens_that_arrive_one_by_one_are_all_translated(gateway, backend, path):
    words = [f"w{n} " for n in range(12)]
    backend.will_stream(*(part for event in events.chat_stream(*words) for part in (event, 0.003)))
    payloads = events.payloads(gateway.post(path, stream=True).text)
    deltas = [p["delta"] for p in payloads if p["type"].endswith(("text.delta", "block_delta"))]
    assert [delta if path == RESPONSES else delta["text"] for delta in deltas] == words


def test_codexs_tools_go_as_functions_and_come_back_as_themselves(gateway, backend):
    patch = {"type": "update_file", "path": "a", "diff": "@@\n-x\n+y"}
    written = {"exec": {"input": 'say("hi")'}, "crm__f": {"a": 1}, "apply_patch": patch}
    stream = [
        event
        for n, (name, arguments) in enumerate(written.items())
        for event in (
            events.call(n, f"c{n}", name),
            *(events.call(n, arguments=c) for c in json.dumps(arguments)),
        )
    ]
    backend.will_stream(*stream, *events.ending("tool_calls"))
    opening = [{"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS}, user("Go")]
    payloads = events.payloads(gateway.post(RESPONSES, input=opening, stream=True).text)
    assert [tool["function"]["name"] for tool in backend.last["tools"]] == list(written)
    typed = list(map(EVENT.validate_python, payloads))
    custom, namespaced, patching = typed[-1].response.output
    deltas = [e.delta for e in typed if e.type == "response.custom_tool_call_input.delta"]
    assert custom.input == "".join(deltas) == 'say("hi")'
    assert (namespaced.namespace, namespaced.name) == ("crm", "f")
    assert patching.operation.model_dump() == patch

    results = [
        {"type": "custom_tool_call_output", "call_id": "c0", "output": "hi"},
        {"type": "function_call_output", "call_id": "c1", "output": "1"},
        {"type": "apply_patch_call_output", "call_id": "c2", "status": "failed"},
    ]
    gateway.post(RESPONSES, input=opening + payloads[-1]["response"]["output"] + results)
    _, answer, *told = backend.last["messages"]
    sent = [call["function"] for call in answer["tool_calls"]]
    assert {call["name"]: json.loads(call["arguments"]) for call in sent} == written
    assert [message["content"] for message in told] == ["hi", "1", '{"status":"failed"}']

    backend.will_stream(
        events.call(0, "c", "exec", '{"input": "rm -r bu'), *events.ending("length")
    )
    cut = events.payloads(gateway.post(RESPONSES, input=opening, stream=True).text)
    assert "response.output_item.done" not in [event["type"] for event in cut]
    assert cut[-1]["response"]["output"][0]["status"] == "incomplete"


def test_what_a_backend_signed_goes_back_to_it_and_to_no_other(gateway, backend):
    extra, detail = {"google": {"thought_signature": "s"}}, {"type": "encrypted", "data": "d"}
    for path, field in ((RESPONSES, "input"), (MESSAGES, "messages")):
        thought = events.delta(reasoning="Hm.", reasoning_details=[detail])
        backend.will_stream(
            thought, events.call(None, "c", "f", extra_content=extra), *events.ending()
        )
        answer = gateway.post(path).json()
        said = answer.get("output") or [assistant(answer["content"])]
        history = {field: [user("Hi"), *said, user("On")]}
        gateway.post(path, **history)
        turn = backend.last["messages"][1]
        assert (turn["reasoning"], turn["reasoning_details"]) == ("Hm.", [detail])
        assert turn["tool_calls"][0]["extra_content"] == extra
        gateway.post(path, model="first", **history)
        assert '"f"' in (sent := json.dumps(backend.last))
        assert not any(trace in sent for trace in ("gw1.", "_gw", "Hm."))
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    reply = gateway.post(RESPONSES, input=[user("Hi"), foreign, assistant("Yes?"), user("On")])
    assert levers(reply) == {"ignored": "input.reasoning"}


def test_images_and_files_also_in_a_tools_result():
    file = {"type": "input_file", "file_data": PDF, "filename": "a.pdf"}
    items = [
        user([file]),
        CALL,
        {"type": "function_call_output", "call_id": "c", "output": [IMAGE]},
    ]
    question, _, result, attached = on_chat(RESPONSES, input=items)["messages"]
    assert question["content"] == [
        {"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}}
    ]
    assert (result["role"], attached["role"], attached["content"][1]) == (
        "tool",
        "user",
        CHAT_IMAGE,
    )
    question, _, result = Planning(kind="anthropic").sent(RESPONSES, input=items)["messages"]
    assert question["content"][0]["type"] == "document"
    assert result["content"][0]["content"] == [IMAGE_BLOCK]
    marked = IMAGE_BLOCK | {"cache_control": {"type": "ephemeral"}}
    assert on_chat(MESSAGES, messages=[user([marked])])["messages"] == [user([CHAT_IMAGE])]


@pytest.mark.parametrize(
    ("path", "kind", "big", "fields", "expected"),
    [
        (RESPONSES, "vllm", "", {"reasoning": {"effort": "xhigh"}}, "high"),
        (RESPONSES, "vllm", "reasoning: false", {"reasoning": {"effort": "low"}}, None),
        (MESSAGES, "vllm", "", {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "low"),
        (MESSAGES, "vllm", "", {"thinking": {"type": "disabled"}}, "none"),
        (MESSAGES, "vllm", "", {"thinking": {"type": "adaptive"}}, None),
        (MESSAGES, "openai", "name: gpt-5.6", {"tools": [{"name": "f"}]}, "none"),
    ],
)
def test_effort_is_one_that_the_model_takes(path, kind, big, fields, expected):
    sent = on_chat(path, kind, big, **fields)
    assert sent.get("reasoning_effort") == expected
    assert not sent.keys() & {"thinking", "reasoning"}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (
            RESPONSES,
            {"tools": [FUNCTION, {"type": "web_search"}]},
            "tools[1]' is the provider's own tool 'web_search",
        ),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        (RESPONSES, {"input": [user([{"type": "input_file", "file_url": "u"}])]}, "file_url"),
        (RESPONSES, {"input": [{"id": "msg_1"}, user("On")]}, "store_responses"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"n": 2}, "'n'"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_2025"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"messages": [user([{"type": "container_upload"}])]}, "container_upload"),
        (MESSAGES, {"messages": [user("Hi"), assistant("{")]}, "continues_answers"),
    ],
)
def test_what_cannot_be_translated_is_named(path, fields, named):
    with pytest.raises(GatewayError) as refusal:
        on_chat(path, **fields)
    assert (refusal.value.status, refusal.value.code) == (400, "unsupported_parameter")
    assert named in refusal.value.message


def test_an_operator_can_let_a_hosted_tool_be_left_out():
    planning = Planning(big="apis: chat, ignores: responses.tools.type=web_search")
    plan = planning.plan(RESPONSES, tools=[FUNCTION, {"type": "web_search"}])
    assert (len(plan.request.tools), plan.tags) == (1, {"ignored": "tools.type"})


def test_failures_keep_their_meaning(gateway, backend):
    backend.will_answer({"error": {"message": "Slow down.", "type": "tokens"}}, 429)
    reply = gateway.post(MESSAGES)
    assert (reply.status_code, reply.json()["error"]["type"]) == (429, "rate_limit_error")
    for ending in ([HANG_UP], events.ending("abort")):
        broken = Reply(stream=[events.delta(content="So"), 0.02, *ending])
        backend.script += [broken] * 4
        with pytest.raises(openai.APIError):
            list(gateway.openai().responses.create(model="big", input="Hi", stream=True))
        first, *_, last = events.payloads(gateway.post(RESPONSES, stream=True).text)
        assert EVENT.validate_python(last).response.status == "failed"
        assert last["response"]["id"] == first["response"]["id"]
        assert last_event(gateway.post(MESSAGES, stream=True))["type"] == "error"
        assert gateway.post(RESPONSES).status_code == 502
        gateway.post(RESPONSES)  # a success, so that the breaker stays closed
    stop = {"index": 0, "delta": {"content": "1"}, "finish_reason": "stop", "stop_reason": "END"}
    backend.will_stream(events.chunk([stop]))
    assert gateway.post(MESSAGES, stop_sequences=["END"]).json()["stop_sequence"] == "END"


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_levers_work_across_a_translation(gateway, backend, path):
    backend.will_stream(*events.chat_stream(*["word "] * 200))
    capped = gateway.post(path, model="capped", stream=True)
    assert backend.last["max_tokens"] == 16
    ending = {RESPONSES: '"reason":"max_output_tokens"', MESSAGES: '"stop_reason":"max_tokens"'}
    assert ending[path] in capped.text
    assert gateway.record(capped)["limit_ignored"]

    backend.will_stream(*events.chat_stream("A ", "very ", "forbidden", " thing"))
    checked = gateway.post(path, model="checked", stream=True)
    assert "content_policy_violation" in checked.text
    assert "forbidden" not in checked.text

    whole, again = (gateway.post(path, model="cached", stream=stream) for stream in (False, True))
    assert levers(again)["cache"] == "hit"
    assert whole.json()["id"] in again.text
    assert "Hello there" in again.text

    backend.will_answer({"error": {"message": "No."}}, 400)
    assert levers(gateway.post(path, model="edited"))["fallback"] == "as_sent"
    efforts = [call.json.get("reasoning_effort") for call in backend.model_calls[-2:]]
    assert efforts == ["low", None]

    job = gateway.post(path, headers=ASYNC).headers["location"]
    result = eventually(lambda: gateway.get(job).json()["result"])
    assert "choices" not in result
    assert "Hello there" in json.dumps(result)


def test_routing_and_fallback_cross_apis(gateway, backend):
    assert "route" in levers(gateway.post(MESSAGES, model="routed"))
    assert backend.model_calls[-1].path.endswith("/chat/completions")
    gateway.post(RESPONSES, model="routed", store=False)
    assert backend.last["model"] == "big"
    gateway.post(RESPONSES, model="routed")  # the client may go on from it, by its id
    assert backend.last["model"] == "routed"

    down = Reply({"error": {"message": "Down."}}, status=503)
    backend.routes[""] = lambda r: usual_reply(r) if r.json["model"] == "big" else down
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    loop = [
        user("Hi"),
        thought,
        CALL,
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ]
    for path, fields in ((RESPONSES, {"input": loop, "tools": CODEX_TOOLS}), (MESSAGES, {})):
        reply = gateway.post(path, model="first", **fields)
        assert (levers(reply).get("fallback"), "Hello there" in reply.text) == ("big", True)
    hosted = gateway.post(RESPONSES, model="first", tools=[{"type": "web_search"}])
    assert hosted.status_code == 503
