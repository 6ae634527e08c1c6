"""The official SDKs, through the gateway, to a real Ollama on each of its three chat APIs."""

import json
from dataclasses import dataclass

import httpx
import openai
import pytest

from tests.support.gateway import REQUESTS, levers
from tests.support.ollama import running_ollama
from tests.support.policies import assistant, tool, user

CAP = 16  # the lowest that Responses takes
CAPITAL = "What is the capital of France?"
STORY = "Write a long story about a lighthouse keeper."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
POLICY = """
version: 1
backends:
  local: {{kind: ollama, url: "{url}"}}
teams:
  a: {{keys: key-a}}
defaults: {{{levers}}}
"""

pytestmark = pytest.mark.xdist_group("ollama")
every_api = pytest.mark.parametrize("api", ["chat", "responses", "messages"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with (
        running_ollama(tmp_path_factory.mktemp("ollama")) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as direct,
    ):
        yield direct


@pytest.fixture
def gateway_with(serve, ollama):
    return lambda levers: serve(text=POLICY.format(url=ollama.base_url, levers=levers))


@pytest.fixture
def gateway(gateway_with):
    return gateway_with(f"max_tokens: {CAP}")


@dataclass
class Answer:
    text: str
    is_cut_off: bool
    tokens: int


def ask_chat(gateway, question, stream):
    completions = gateway.openai().chat.completions
    # Ollama ignores this limit field, and gives a temperature of 1 to a request without one.
    request = {"model": "small", "messages": [user(question)], "max_completion_tokens": 500}
    request["temperature"] = 0
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = completions.create(**request)
    choice = reply.choices[0]
    is_cut_off = {"stop": False, "length": True}[choice.finish_reason]
    return Answer(choice.message.content, is_cut_off, reply.usage.completion_tokens)


def ask_responses(gateway, question, stream):
    responses = gateway.openai().responses
    request = {"model": "small", "input": question, "temperature": 0}
    if stream:
        with responses.stream(**request) as events:
            *events, last = events
        reply = last.response
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert ("".join(deltas), last.type) == (reply.output_text, f"response.{reply.status}")
    else:
        reply = responses.create(**request)
    is_cut_off = {"completed": False, "incomplete": True}[reply.status]
    return Answer(reply.output_text, is_cut_off, reply.usage.output_tokens)


def ask_messages(gateway, question, stream):
    messages = gateway.anthropic().messages
    request = {"model": "small", "messages": [user(question)], "max_tokens": 500}
    if stream:
        with messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = messages.create(**request)
    is_cut_off = {"end_turn": False, "max_tokens": True}[reply.stop_reason]
    return Answer(reply.content[0].text, is_cut_off, reply.usage.output_tokens)


ASK = {"chat": ask_chat, "responses": ask_responses, "messages": ask_messages}


def short(path, **fields):
    """A request for three tokens, chosen greedily."""
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return REQUESTS[path] | {"model": "small", limit: 3, "temperature": 0} | fields


def gist(reply):
    """What the model read and wrote, in any API."""
    document = reply.raise_for_status().json()
    usage = document["usage"]
    output = [item["content"] for item in document.get("output", ())]
    said = document.get("choices") or document.get("content") or output
    return usage.get("prompt_tokens") or usage["input_tokens"], said


@pytest.fixture(scope="module")
def greeting(ollama):
    """What the model says when it is asked directly."""
    reply = ollama.post(CHAT, json=short(CHAT, messages=[user("Say hi.")], max_tokens=CAP))
    return reply.json()["choices"][0]["message"]["content"]


@every_api
@both_ways
def test_a_short_answer_is_whole(gateway, greeting, api, stream):
    answer = ASK[api](gateway, "Say hi.", stream)
    assert (answer.text, answer.is_cut_off) == (greeting, False)


@every_api
@both_ways
def test_the_cap_holds_and_the_answer_says_that_it_was_cut_off(gateway, api, stream):
    answer = ASK[api](gateway, STORY, stream)
    assert (answer.tokens, answer.is_cut_off) == (CAP, True)


def called_on_chat(gateway, examples, city):
    messages = []
    for example in examples:
        function = {"name": "weather", "arguments": json.dumps({"city": example})}
        calls = [{"id": example, "type": "function", "function": function}]
        messages += [user(example), assistant("") | {"tool_calls": calls}]
    request = short(CHAT, messages=[*messages, user(city)], tools=[tool("weather")], max_tokens=40)
    (choice,) = gateway.openai().chat.completions.create(**request).choices
    assert choice.finish_reason == "tool_calls"
    (call,) = choice.message.tool_calls
    return call.function.name, json.loads(call.function.arguments)


def called_on_responses(gateway, examples, city):
    items, tools = [], [{"type": "function", **tool("weather")["function"]}]
    for example in examples:
        call = {"call_id": example, "name": "weather", "arguments": json.dumps({"city": example})}
        items += [user(example), {"type": "function_call", **call}]
    request = short(RESPONSES, input=[*items, user(city)], tools=tools, max_output_tokens=40)
    reply = gateway.openai().responses.create(**request)
    assert reply.status == "completed"
    (call,) = reply.output
    return call.name, json.loads(call.arguments)


def called_on_messages(gateway, examples, city):
    messages, schema = [], tool("weather")["function"]["parameters"]
    for example in examples:
        call = {"type": "tool_use", "id": example, "name": "weather", "input": {"city": example}}
        messages += [user(example), assistant([call])]
    reply = gateway.anthropic().messages.create(
        model="small",
        messages=[*messages, user(city)],
        tools=[{"name": "weather", "input_schema": schema}],
        max_tokens=40,
    )
    assert reply.stop_reason == "tool_use"
    (call,) = reply.content
    return call.name, call.input


@pytest.mark.parametrize("called", [called_on_chat, called_on_responses, called_on_messages])
def test_a_tool_call_is_put_together_from_the_stream(gateway_with, called):
    # So small a model calls a tool only by imitation.
    assert called(gateway_with(""), ["Oslo", "Lima"], "Rome") == ("weather", {"city": "Rome"})


def test_json_that_is_cut_off_is_not_called_complete(gateway):
    shape = {"type": "json_schema", "name": "place", "schema": SCHEMA}
    request = {"model": "small", "input": CAPITAL, "text": {"format": shape}, "temperature": 0}
    cut = gateway.openai().responses.create(**request, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"n": 2}),
        (CHAT, {"functions": [{"name": "weather", "parameters": SCHEMA}]}),
        (RESPONSES, {"conversation": "conv_1"}),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        (
            MESSAGES,
            {"messages": [user([{"type": "text", "text": "Hello"}, {"type": "document"}])]},
        ),
    ],
)
def test_what_ollama_ignores_is_refused(gateway, ollama, path, fields):
    request = short(path, **fields)
    assert gist(ollama.post(path, json=request)) == gist(ollama.post(path, json=short(path)))
    reply = gateway.post(path, **request)
    assert reply.status_code == 400
    assert f"does not support '{next(iter(fields))}" in reply.json()["error"]["message"]


def test_a_conversation_is_not_silently_forgotten(gateway, ollama):
    first = gateway.openai().responses.create(**short(RESPONSES))
    second = short(RESPONSES, previous_response_id=first.id)
    assert ollama.post(RESPONSES, json=second).json()["usage"] == first.usage.to_dict()
    with pytest.raises(openai.BadRequestError, match="does not support") as refusal:
        gateway.openai().responses.create(**second)
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError):
        gateway.openai().responses.retrieve(first.id)


def test_the_gateway_counts_tokens_since_ollama_cannot(gateway, ollama):
    request = {"model": "small", "messages": [user(CAPITAL)]}
    assert ollama.post(f"{MESSAGES}/count_tokens", json=request).status_code == 404
    assert 5 < gateway.anthropic().messages.count_tokens(**request).input_tokens < 50


def test_json_mode_on_responses_is_tagged_as_ignored(gateway):
    reply = gateway.post(RESPONSES, **short(RESPONSES, text={"format": {"type": "json_object"}}))
    assert gist(reply) == gist(gateway.post(RESPONSES, **short(RESPONSES)))
    assert levers(reply)["ignored"] == "text.format.type"


@pytest.mark.parametrize(("path", "field"), [(CHAT, "messages"), (RESPONSES, "input")])
def test_a_developer_message_reaches_the_model(gateway, ollama, path, field):
    def said_by(role):
        return short(path, **{field: [{"role": role, "content": "Be brief."}, user("Hello")]})

    as_system = gist(ollama.post(path, json=said_by("system")))
    assert gist(ollama.post(path, json=said_by("developer"))) != as_system
    assert gist(gateway.post(path, **said_by("developer"))) == as_system


def test_trimming_says_what_ollama_would_drop_in_silence(gateway_with, ollama):
    overlong = [user("word " * 5000), assistant("Yes."), user("Hello")]
    tokens_read, _ = gist(ollama.post(CHAT, json=short(CHAT, messages=overlong)))
    assert tokens_read < 100
    gateway = gateway_with("trim: {max_input_tokens: 3000}")
    assert levers(gateway.post(CHAT, **short(CHAT, messages=overlong)))["trim"] == "2"
    refusal = gateway.post(CHAT, **short(CHAT, messages=overlong[:1])).json()["error"]
    assert refusal["code"] == "context_length_exceeded"


def test_ollamas_own_errors_and_models_come_through(gateway):
    client = gateway.openai()
    assert [model.id for model in client.models.list()] == ["small:latest"]
    with pytest.raises(openai.NotFoundError, match="model 'absent' not found"):
        client.chat.completions.create(model="absent", messages=[user("Hello")], stream=True)
    with pytest.raises(openai.BadRequestError, match="does not support thinking"):
        client.responses.create(model="small", input="Hello", reasoning={"effort": "low"})


@both_ways
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_a_server_marked_chat_only_answers_the_other_apis(serve, ollama, api, stream):
    text = POLICY.format(url=ollama.base_url, levers=f"max_tokens: {CAP}")
    gateway = serve(text=text.replace("kind: ollama", "kind: ollama, apis: chat"))
    answer = ASK[api](gateway, STORY, stream)
    assert (answer.is_cut_off, answer.tokens) == (True, CAP)
    request = {"model": "small", "messages": [user(STORY)], "max_tokens": CAP, "temperature": 0}
    if api == "responses":  # the other SDK has no temperature, and Ollama's default samples
        direct = ollama.post(CHAT, json=request).json()
        assert answer.text == direct["choices"][0]["message"]["content"]
    assert answer.text.strip()
