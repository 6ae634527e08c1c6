"""What coding agents send and rely on, where the backend speaks another API or has its limits."""

import json

import pytest

from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import HELLO, levers
from tests.support.policies import assistant, system, tool, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
CHAT_ONLY = {"big": "apis: chat"}
CLAUDE = {"kind": "anthropic", "big": "name: claude-opus-4-7"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"type": "function", "name": "read", "parameters": SCHEMA}
CALL = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "text"}


def refusing(message, status=400, **fields):
    return Reply({"error": {"message": message, **fields}}, status=status)


def as_chat_only_server(backend):
    backend.routes["/responses"] = backend.routes["/messages"] = Reply(b"Not Found", status=404)
    backend.routes["/chat/completions"] = lambda request: (
        Reply(stream=events.chat_stream("Hi")) if request.json else refusing("No messages.")
    )


# Finding out what a backend has


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_the_first_404_shows_that_an_api_is_to_be_translated(serve, backend, path):
    as_chat_only_server(backend)
    gateway = serve()
    assert [gateway.post(path).status_code for _ in range(2)] == [200, 200]
    assert len([call for call in backend.calls(path) if call.json]) == 1


def test_a_missing_model_is_not_taken_for_a_missing_api(serve, backend):
    backend.routes[""] = refusing("No such model.", 404)
    reply = serve().post(RESPONSES)
    assert (reply.status_code, reply.json()["error"]["message"]) == (404, "No such model.")


@pytest.mark.parametrize("options", [CHAT_ONLY, {"kind": "ollama"}, {"kind": "openai"}])
def test_tokens_are_counted_on_any_backend(serve, options):
    client = serve(**options).anthropic()
    counted = client.messages.count_tokens(model="big", messages=[user("word " * 1000)])
    assert 900 < counted.input_tokens < 2000


def test_a_glob_gives_many_names_one_model(serve, backend):
    models = "{models: {'claude-*': {name: local}, 'qwen*': {}}, default_backend: false}"
    gateway = serve(extra=models)
    for asked, sent in (("claude-haiku-4-5", "local"), ("qwen3:8b", "qwen3:8b")):
        assert (gateway.chat(model=asked).status_code, backend.last["model"]) == (200, sent)
    assert gateway.chat(model="gpt-5").status_code == 404


def test_a_deployment_has_the_facts_and_price_of_its_base_model(serve, backend):
    gateway = serve("max_effort: low", kind="azure", big="name: prod, base_model: gpt-5")
    gateway.chat()
    assert (backend.last["model"], backend.last["reasoning_effort"]) == ("prod", "low")
    assert gateway.report()["a"]["cost"]["total"] > 0


def test_ollamas_own_client_is_told_where_to_go(serve):
    assert "/v1" in serve().post("/api/chat").json()["error"]["message"]


def test_a_response_is_continued_on_a_server_that_stores_none(serve, backend):
    gateway = serve("store_responses: true", kind="vllm")
    first = gateway.post(RESPONSES).json()
    assert gateway.post(RESPONSES, previous_response_id=first["id"]).status_code == 200
    assert (len(backend.last["input"]), "previous_response_id" in backend.last) == (3, False)


# Chat and Messages on Responses


def test_tools_with_reasoning_go_to_responses(serve, backend):
    gateway = serve(kind="openai", big="name: gpt-5.6-sol")
    tools = [{"name": "read", "input_schema": SCHEMA}]
    thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    reply = gateway.post(MESSAGES, tools=tools, **thinking)
    assert reply.json()["content"] == [{"type": "text", "text": "Hello there"}]
    assert (backend.model_calls[-1].path, backend.last["reasoning"]["effort"]) == (
        RESPONSES,
        "high",
    )


def test_a_model_with_no_chat_route_serves_chat_with_its_stops_and_usage(serve, backend, caplog):
    client = serve(kind="openai", big="name: gpt-5.2-codex").openai()
    whole = client.chat.completions.create(model="big", messages=HELLO)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == ("Hello there", 12)
    assert backend.last["store"] is False
    stream = client.chat.completions.create(model="big", messages=HELLO, stream=True, stop="o t")
    choices = [choice for chunk in stream for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == "Hell"
    assert choices[-1].finish_reason == "stop"
    list(client.chat.completions.create(model="big", messages=HELLO, stream=True))
    assert "ERROR" not in caplog.text


def test_sealed_reasoning_does_not_count_against_a_cap(serve, backend):
    item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x" * 50_000}
    created, *rest = events.responses_stream("Hi")
    done = events.named("response.output_item.done", output_index=7, item=item)
    backend.will_stream(created, done, *rest)
    reply = serve("max_tokens: 20", big="apis: responses").chat().json()["choices"][0]
    assert (reply["message"]["content"], reply["finish_reason"]) == ("Hi", "stop")


# What a backend refuses


def test_a_result_follows_its_call(serve, backend):
    note = {"role": "developer", "content": "Approved."}
    serve(**CHAT_ONLY).post(RESPONSES, input=[user("Go"), CALL, note, RESULT], tools=[FUNCTION])
    sent = backend.last["messages"]
    assert [message["role"] for message in sent[:3]] == ["user", "assistant", "tool"]
    assert "Approved." in sent[3]["content"]


def test_a_subagent_gets_its_task(serve, backend):
    task = {"type": "agent_message", "author": "/root", "recipient": "/root/a"}
    task["content"] = [{"type": "input_text", "text": "Find the bug."}]
    assert serve(**CHAT_ONLY).post(RESPONSES, input=[task]).status_code == 200
    assert "Find the bug." in json.dumps(backend.last["messages"])


def test_a_union_at_the_root_of_a_schema_is_one_object_for_anthropic(serve, backend):
    other = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
    serve(**CLAUDE).post(RESPONSES, tools=[FUNCTION | {"parameters": {"anyOf": [SCHEMA, other]}}])
    schema = backend.last["tools"][0]["input_schema"]
    assert (schema["type"], set(schema["properties"])) == ("object", {"path", "url"})
    assert ("anyOf" in schema, schema.get("required", [])) == (False, [])


def test_tools_names_and_stops_are_fitted_to_openai_and_restored(serve, backend):
    names = [f"mcp__{'x' * 67}_{n:03}" for n in range(130)]
    tools = [{"name": name, "input_schema": SCHEMA, "defer_loading": True} for name in names]
    gateway = serve(kind="openai", big="name: gpt-4.1")
    backend.routes["/chat/completions"] = lambda request: Reply(
        stream=[
            events.call(0, "c1", request.json["tools"][1]["function"]["name"], "{}"),
            *events.ending("tool_calls"),
        ]
    )
    reply = gateway.post(MESSAGES, tools=tools, stop_sequences=list("abcde")).json()
    sent = [each["function"]["name"] for each in backend.last["tools"]]
    assert (len(set(sent)), max(map(len, sent)), len(backend.last["stop"])) == (128, 64, 4)
    assert reply["content"][0]["name"] == names[1]
    backend.routes["/chat/completions"] = Reply(stream=events.chat_stream("one ST", "OP two"))
    reply = gateway.post(MESSAGES, stop_sequences=[*"1234", "STOP"]).json()
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == ("one ", "STOP")


def test_a_template_that_takes_one_system_message_gets_one(serve, backend):
    def qwen(request):
        if "system" in [message["role"] for message in request.json["messages"][1:]]:
            return refusing("System message must be at the beginning.")
        return Reply(stream=events.chat_stream("Hi"))

    backend.routes["/chat/completions"], gateway = qwen, serve(kind="vllm")
    messages = [system("Be brief."), user("One"), assistant("1"), system("Plan."), user("Two")]
    assert [gateway.chat(messages=messages).status_code for _ in range(2)] == [200, 200]
    assert (len(backend.model_calls), "Plan." in json.dumps(backend.last)) == (3, True)


def test_a_levers_effort_becomes_one_that_the_template_knows(serve, backend):
    said = "Unexpected reasoning effort high. Supported types are xhigh (default), medium, and low."
    backend.routes["/chat/completions"] = lambda request: (
        refusing(said, 500)
        if request.json["reasoning_effort"] == "high"
        else Reply(stream=events.chat_stream("Hi"))
    )
    gateway = serve("max_effort: high", kind="llamacpp", big="reasoning: true")
    assert gateway.chat(reasoning_effort="xhigh").status_code == 200
    assert backend.last["reasoning_effort"] == "medium"


def test_a_tool_loop_falls_back_to_gemini_with_the_stand_in_signature(serve, backend):
    backends = {"main": "openai", "google": "gemini"}
    backends = {n: {"kind": k, "url": f"{backend.url}/{n}"} for n, k in backends.items()}
    small = "backend: google, name: gemini-3-flash"
    gateway = serve("fallback: small", small=small, extra=json.dumps({"backends": backends}))
    backend.routes["/main/chat/completions"] = refusing("Down.", 503)
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "text"}
    messages = [user("Go"), {"role": "assistant", "tool_calls": [call]}, result]
    assert gateway.chat(messages=messages, tools=[tool("read")]).status_code == 200
    (sent,) = backend.last["messages"][1]["tool_calls"]
    assert sent["extra_content"]["google"] == {
        "thought_signature": "skip_thought_signature_validator"
    }


# What a client relies on

TOO_LONG = {
    "openai": refusing("Your input exceeds the window.", code="context_length_exceeded"),
    "vllm": refusing("This model's maximum context length is 4096 tokens. However, you sent 5000."),
    "llamacpp": refusing("the request exceeds the available context size, try increasing it"),
    "anthropic": refusing("prompt is too long: 5000 tokens > 4096 maximum"),
}


@pytest.mark.parametrize("kind", TOO_LONG)
def test_each_agent_is_told_in_its_own_words_when_to_compact(serve, backend, kind):
    backend.routes["/chat/completions"] = backend.routes["/messages"] = TOO_LONG[kind]
    gateway = serve(kind=kind, **{} if kind == "anthropic" else CHAT_ONLY)
    claude_code = gateway.post(MESSAGES, stream=True)
    assert claude_code.status_code == 400
    assert claude_code.json()["error"]["message"].startswith("prompt is too long")
    (codex,) = events.payloads(gateway.post(RESPONSES, stream=True).text)
    assert codex["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("apis", ["chat", "responses"])
def test_message_start_estimates_the_input(serve, apis):
    reply = serve(big=f"apis: {apis}").post(MESSAGES, stream=True, messages=[user("word " * 400)])
    assert 300 < events.payloads(reply.text)[0]["message"]["usage"]["input_tokens"] < 900


def test_a_constraint_that_anthropic_does_not_enforce_is_tagged(serve):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}
    schema |= {"required": ["n"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": schema}}
    assert "ignored" in levers(serve(**CLAUDE).chat(response_format=shape))


def test_citations_cross(serve, backend):
    cited = {"url": "https://example.org", "title": "T", "start_index": 0, "end_index": 2}
    note = events.delta(annotations=[{"type": "url_citation", "url_citation": cited}])
    backend.will_stream(events.delta(content="Hi"), note, *events.ending())
    (part,) = serve(**CHAT_ONLY).post(RESPONSES).json()["output"][0]["content"]
    assert part["annotations"] == [{"type": "url_citation", **cited}]


def test_a_summary_of_reasoning_is_asked_of_claude(serve, backend):
    serve(**CLAUDE).post(RESPONSES, reasoning={"effort": "high", "summary": "auto"})
    assert backend.last["thinking"]["display"] == "summarized"


def test_compaction_is_refused_and_a_prewarm_writes_nothing(serve, backend):
    refused = serve(**CHAT_ONLY).post(MESSAGES, compaction={"type": "summarize"})
    assert (refused.status_code, "compaction" in refused.text) == (400, True)
    warmed = serve(**CLAUDE).post(RESPONSES, prompt_cache_options={"prewarm": True})
    assert (warmed.json()["output"], backend.last["max_tokens"]) == ([], 0)
