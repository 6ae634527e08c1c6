"""What agents send beside plain messages: tools among the turns, built-in tools and files."""

import pytest

from gateway.errors import GatewayError
from gateway.wire.apis import DIALECTS
from gateway.wire.jsoncodec import encode
from tests.support.gateway import REQUESTS, levers
from tests.support.policies import Planning, assistant, system, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FUNCTION = {"type": "function", "name": "run", "parameters": {"type": "object"}}
ADDED_TOOLS = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
CLOCK = "Current time: 2026-03-04 09:15:07"
RULES = "Answer from the handbook. " * 40
MOVE = "prefix: {move_volatile: true}"


def developer(content):
    return {"role": "developer", "content": content}


def request(path, **fields):
    made = DIALECTS[path](REQUESTS[path] | fields)
    made.validate()
    return made


def test_tools_in_an_item_stay_while_the_message_beside_them_is_edited(serve, backend):
    gateway = serve(f"{MOVE}, brevity: Be brief.", kind="openai")
    items = [ADDED_TOOLS, developer(f"{CLOCK}\n{RULES}"), user("Hi")]
    response = gateway.post(RESPONSES, input=items)
    assert levers(response) == {"brevity": "asked", "prefix": "moved"}
    first, rules, question = backend.last["input"]
    assert (first, question) == (ADDED_TOOLS, user("Hi"))
    assert rules["content"].endswith(f"Be brief.\n\n{CLOCK}")


def test_brevity_goes_to_the_instructions_if_no_message_can_take_it():
    sent = Planning("brevity: Be brief.").sent(RESPONSES, input=[ADDED_TOOLS, user("Hi")])
    assert (sent["input"], sent["instructions"]) == ([ADDED_TOOLS, user("Hi")], "Be brief.")


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "system", "output_config": {"effort": "low"}},
        {"role": "system", "content": "Only for now.", "clear_at": "next_user_message"},
    ],
)
def test_brevity_is_not_added_to_a_system_turn_that_would_hide_it(turn):
    sent = Planning("brevity: Be brief.").sent(MESSAGES, messages=[turn, user("Hi")])
    assert (sent["messages"], sent["system"]) == ([turn, user("Hi")], "Be brief.")


@pytest.mark.parametrize(("small", "model"), [("", "big"), ("tools: true", "small")])
def test_tools_in_an_item_count_for_routing(small, model):
    planning = Planning("route: {simple: small}", small=small)
    assert planning.plan(RESPONSES, input=[ADDED_TOOLS, user("Hello")]).model.name == model


def test_an_item_that_must_be_last_stays_last():
    result = {"type": "function_call_output", "call_id": "1", "output": "ok"}
    items = [developer(f"{CLOCK}\n{RULES}"), user("Hi"), result, {"type": "compaction_trigger"}]
    planning = Planning(
        "prefix: {move_volatile: true, markers: false}", kind="openai", big="name: gpt-5.6"
    )
    sent = planning.sent(RESPONSES, input=items)
    assert sent["input"][1:] == [developer(CLOCK), *items[1:]]


@pytest.mark.parametrize(
    ("path", "tool", "has_effects"),
    [
        (RESPONSES, {"type": "apply_patch"}, False),
        (RESPONSES, {"type": "local_shell"}, False),
        (RESPONSES, {"type": "computer"}, False),
        (RESPONSES, {"type": "shell"}, False),
        (RESPONSES, {"type": "shell", "environment": {"type": "local"}}, False),
        (RESPONSES, {"type": "shell", "environment": {"type": "container_auto"}}, True),
        (RESPONSES, {"type": "tool_search", "execution": "client"}, False),
        (RESPONSES, {"type": "video_read", "execution": "server"}, True),
        (RESPONSES, {"type": "namespace", "name": "n", "tools": [FUNCTION]}, False),
        (RESPONSES, {"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}, True),
        (RESPONSES, {"type": "web_search"}, True),
        (RESPONSES, {"type": "invented"}, True),
        (RESPONSES, {"type": ["function"]}, True),
        (CHAT, {"google_search": {}}, True),
        (MESSAGES, {"name": "f", "input_schema": {}}, False),
        (MESSAGES, {"type": "bash_20250124", "name": "bash"}, False),
        (MESSAGES, {"type": "text_editor_20250728", "name": "edit"}, False),
        (MESSAGES, {"type": "computer_20251124", "name": "computer"}, False),
        (MESSAGES, {"type": "memory_20250818", "name": "memory"}, False),
        (MESSAGES, {"type": "browser_toolset_20260801"}, False),
        (MESSAGES, {"type": "code_execution_20260120", "name": "code_execution"}, True),
        (MESSAGES, {"type": "mcp_toolset", "mcp_server_name": "m"}, True),
    ],
)
def test_only_a_tool_that_the_provider_runs_is_a_side_effect(path, tool, has_effects):
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    compaction = {"type": "compaction", "content": "Earlier.", "tool_changes": [addition]}
    among_turns = {
        CHAT: [],
        RESPONSES: [
            ADDED_TOOLS | {"tools": [tool]},
            {"type": "tool_search_output", "tools": [tool]},
            {"type": "configuration_update", "tools": {"add": [{"definition": tool}]}},
        ],
        MESSAGES: [
            {"role": "system", "content": [addition]},
            {"role": "assistant", "content": [compaction]},
        ],
    }
    assert request(path, tools=[tool]).has_side_effects is has_effects
    for item in among_turns[path]:
        fields = {DIALECTS[path].items_field: [user("Hi"), item]}
        assert request(path, **fields).has_side_effects is has_effects


def test_a_stored_prompt_needs_no_model():
    assert request(RESPONSES, model=None, input=None, prompt={"id": "pmpt_1"}).model is None
    with pytest.raises(GatewayError, match="model"):
        request(RESPONSES, model=None)


BASE64 = "QUJD" * 500_000
PDF = f"data:application/pdf;base64,{BASE64}"


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}),
        (CHAT, {"type": "input_audio", "input_audio": {"format": "wav", "data": BASE64}}),
        (CHAT, {"type": "image_url", "image_url": {"url": PDF}}),
        (CHAT, {"type": "video_url", "video_url": {"url": PDF}}),
        (RESPONSES, {"type": "input_file", "file_data": BASE64}),
        (RESPONSES, {"type": "input_audio", "audio_url": PDF}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": BASE64}}),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else value,
)
def test_an_inline_file_is_estimated_like_an_image(path, part):
    made = request(path, **{DIALECTS[path].items_field: [user([part]), user("x" * 4000)]})
    assert 2600 <= made.estimated_tokens(len(encode(made.body))) < 2700


def test_text_is_estimated_as_text_whatever_holds_it():
    document = {"type": "document", "source": {"type": "text", "data": BASE64}}
    for part in (document, {"type": "text", "text": PDF}):
        made = request(MESSAGES, messages=[user([part])])
        assert made.estimated_tokens(len(encode(made.body))) >= 500_000


def test_brevity_does_not_replace_a_stored_prompts_instructions():
    sent = Planning("brevity: Be brief.").sent(RESPONSES, prompt={"id": "pmpt_1"})
    assert (sent["input"], "instructions" in sent) == (
        [system("Be brief."), user("Hello")],
        False,
    )


LONG_ANSWER = assistant("word " * 300)


@pytest.mark.parametrize(
    ("path", "turn"),
    [
        (RESPONSES, [user("a"), {"type": "configuration_update", "reasoning": {"effort": "low"}}]),
        (RESPONSES, [user("a"), {"type": "compaction", "encrypted_content": "sealed"}]),
        (
            RESPONSES,
            [
                user("a"),
                {"type": "tool_search_call"},
                {"type": "tool_search_output", "tools": [FUNCTION]},
            ],
        ),
        (MESSAGES, [user("a"), assistant([{"type": "compaction", "content": "Earlier."}])]),
        (MESSAGES, [user("a"), {"role": "system", "content": "Be kind."}]),
    ],
)
def test_trim_keeps_a_turn_that_later_ones_depend_on(path, turn):
    planning, field = Planning("trim: {max_input_tokens: 200}"), DIALECTS[path].items_field
    kept = [*turn, LONG_ANSWER, user("c")]
    plan = planning.plan(path, **{field: [user("b"), LONG_ANSWER, *kept]})
    assert (plan.request.items, plan.tags) == (kept, {"trim": "2"})
    assert planning.plan(path, **{field: kept}).tags == {"trim": "skipped"}
