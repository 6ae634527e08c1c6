"""What a model call leaves at the provider is its team's: containers, threads, files and more."""

import pytest
import yaml

from tests.support import events
from tests.support.backend import HANG_UP, Reply
from tests.support.policies import user

RESPONSES, MESSAGES, CHAT = "/v1/responses", "/v1/messages", "/v1/chat/completions"
RUN_CODE = [{"type": "code_interpreter", "container": {"type": "auto"}}]
EXECUTE = [{"type": "code_execution_20250825", "name": "code_execution"}]
CODE_CALL = {"type": "code_interpreter_call", "id": "ci_1", "container_id": "cntr_1", "code": "1"}
CITED = {"type": "container_file_citation", "container_id": "cntr_1", "file_id": "cfile_1"}
SHELL = {"type": "container_reference", "container_id": "cntr_2"}
OUTPUT = [
    CODE_CALL,
    {"type": "shell_call", "id": "sh_1", "call_id": "c", "environment": SHELL},
    {"type": "mcp_approval_request", "id": "mcpr_1"},
    {"type": "compaction", "id": "cmp_1", "encrypted_content": "sealed"},
    events.output_message("")
    | {"content": [{"type": "output_text", "text": "Done", "annotations": [CITED]}]},
]
RESPONSE = events.response_object(output=OUTPUT)
RESPONSE_EVENTS = [
    events.responses_stream()[0],
    *(
        events.named("response.output_item.done", output_index=n, item=i)
        for n, i in enumerate(OUTPUT)
    ),
    events.named("response.completed", response=RESPONSE),
]
NAMING_A_RESPONSES = [
    {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]},
    {"tools": [{"type": "shell", "environment": SHELL}]},
    {"input": [CODE_CALL | {"id": "ci_9"}, user("Go on.")]},
    {"input": [user([{"type": "input_file", "file_id": "cfile_1"}])]},
    {"input": [OUTPUT[-1], user("Go on.")]},
    {"input": [OUTPUT[3], user("Go on.")]},
    {"input": [{"type": "mcp_approval_response", "approval_request_id": "mcpr_1"}]},
    {"prompt_cache_options": {"comparison_response_id": "resp_1"}},
]


def message_events():
    files = [{"type": "bash_code_execution_output", "file_id": "file_1"}]
    result = {"type": "bash_code_execution_tool_result", "content": {"content": files}}
    ending = {
        "stop_reason": "pause_turn",
        "stop_details": {"resumption": {"type": "available", "token": "secret-token"}},
        "container": {"id": "container_1"},
    }
    return [
        events.message_start(),
        *events.text_block(0, *["word "] * 9),
        *events.block(1, result),
        events.named("message_delta", delta=ending, usage={"output_tokens": 2}),
        events.named("message_stop"),
    ]


def thread(message_id):
    return {"thread": {"type": "continue", "previous_message_id": message_id}}


def assert_only_for_a(gateway, backend, paths, namings):
    before = len(backend.received)
    for path in paths:
        for fields in namings:
            body = {"model": "big", "input": "Hi", "messages": [user("Hi")]} | fields
            refusal = gateway.post(path, "key-b", **body)
            assert refusal.status_code == 404, (path, fields)
            assert "secret-token" not in refusal.text
    assert backend.received[before:] == []
    for fields in namings:
        assert gateway.post(paths[0], **fields).status_code == 200, fields


@pytest.mark.parametrize("way", ["streamed", "buffered", "whole", "fetched", "resumed"])
def test_what_a_response_made_is_its_teams(serve, backend, way):
    gateway = serve()
    reply = Reply(RESPONSE) if way in ("whole", "fetched") else Reply(stream=RESPONSE_EVENTS)
    if way in ("fetched", "resumed"):
        backend.will_answer(events.response_object("", status="queued"))
        assert gateway.post(RESPONSES, tools=RUN_CODE, background=True).is_success
        backend.script.append(reply)
        assert "cntr_1" in gateway.get(f"{RESPONSES}/resp_1").text
    else:
        backend.script.append(reply)
        assert "cntr_1" in gateway.post(RESPONSES, tools=RUN_CODE, stream=way == "streamed").text
    paths = [RESPONSES, f"{RESPONSES}/compact", f"{RESPONSES}/input_tokens"]
    assert_only_for_a(gateway, backend, paths, NAMING_A_RESPONSES)


@pytest.mark.both_stores
@pytest.mark.parametrize("stream", [False, True])
def test_what_a_message_made_is_its_teams_after_a_restart_too(serve, backend, stream):
    first = serve()
    backend.will_stream(*message_events())
    first.post(MESSAGES, tools=EXECUTE, thread={"type": "create"}, stream=stream)
    first.stop()
    namings = [
        thread("msg_1"),
        {"diagnostics": {"previous_message_id": "msg_1"}},
        {"container": "container_1"},
        {"Container": {"id": "container_1", "skills": []}},
        {"resumption": {"type": "enabled", "token": "secret-token"}},
        {"messages": [user([{"type": "container_upload", "file_id": "file_1"}])]},
    ]
    assert_only_for_a(serve(), backend, [MESSAGES, f"{MESSAGES}/count_tokens"], namings)


@pytest.mark.parametrize("path", [MESSAGES, CHAT])
def test_a_plain_or_translated_message_is_its_teams_too(serve, backend, path):
    gateway = serve(kind="anthropic")
    assert gateway.post(path).json()["id"] == "msg_1"
    assert_only_for_a(gateway, backend, [MESSAGES], [thread("msg_1")])


@pytest.mark.parametrize("stream", [False, True])
def test_a_spoken_answer_is_its_teams(serve, backend, stream):
    gateway = serve()
    backend.will_stream(events.ROLE, events.delta(audio={"id": "audio_1"}), *events.ending())
    gateway.chat(audio={"voice": "ash", "format": "pcm16"}, stream=stream)
    turns = [user("Hi"), {"role": "assistant", "audio": {"id": "audio_1"}}, user("Again.")]
    assert_only_for_a(gateway, backend, [CHAT, "/gateway/prefetch"], [{"messages": turns}])


def test_a_container_has_its_owner_although_the_stream_breaks_and_jobs_are_checked(serve, backend):
    gateway = serve(extra="defaults: {jobs: true}")
    backend.will_stream(*RESPONSE_EVENTS[:2], HANG_UP)
    assert "response.failed" in gateway.post(RESPONSES, tools=RUN_CODE, stream=True).text
    later = {"prefer": "respond-async"}
    keys = ("key-b", "key-a")
    replies = [gateway.post(RESPONSES, key, later, **NAMING_A_RESPONSES[0]) for key in keys]
    assert [reply.status_code for reply in replies] == [404, 202]


def test_ids_that_the_gateway_has_never_seen_go_to_the_backend(serve):
    gateway = serve()
    for fields in NAMING_A_RESPONSES[::-1]:
        assert gateway.post(RESPONSES, "key-b", **fields).status_code == 200
    assert gateway.post(MESSAGES, container="container_9", **thread("msg_9")).status_code == 200


def test_an_id_in_shared_ids_is_only_for_the_teams_that_list_it(serve, backend):
    shared = {"pass_through": {"shared_ids": ["file-1", "pmpt_1", "pptx", "tun_1", "cntr_1"]}}
    teams = {"a": shared, "b": {}, "c": shared}
    teams = {name: {"keys": [f"key-{name}"]} | team for name, team in teams.items()}
    gateway = serve(extra=yaml.safe_dump({"teams": teams}))
    skills = [{"type": "skill_reference", "skill_id": "pptx"}]
    namings = [
        {"input": [user([{"type": "input_file", "file_id": "file-1"}])]},
        {"prompt": {"id": "pmpt_1"}},
        {"tools": [{"type": "shell", "environment": {"type": "container_auto", "skills": skills}}]},
        {"tools": [{"type": "mcp", "server_label": "s", "tunnel_id": "tun_1"}]},
        NAMING_A_RESPONSES[0],
    ]
    backend.routes["/responses"] = Reply(RESPONSE)
    assert_only_for_a(gateway, backend, [RESPONSES], namings)
    assert all(gateway.post(RESPONSES, "key-c", **fields).is_success for fields in namings)
    for kind, status in (("custom", 404), ("anthropic", 200)):  # the second is built in
        container = {"skills": [{"type": kind, "skill_id": "pptx"}]}
        assert gateway.post(MESSAGES, "key-b", container=container).status_code == status


def test_a_thread_or_container_goes_on_at_the_replica_that_holds_it(serve, backend, new_backend):
    servers = [backend, new_backend()]
    main = {"kind": "generic", "url": [f"{s.url}/v1" for s in servers], "affinity": False}
    gateway = serve(extra=yaml.safe_dump({"backends": {"main": main}}))
    for server in servers:
        server.routes["/messages"] = Reply(stream=message_events())
    gateway.post(MESSAGES, tools=EXECUTE, thread={"type": "create"})
    holder, other = sorted(servers, key=lambda server: not server.model_calls)
    for fields in [thread("msg_1"), {"container": "container_1"}] * 3:
        assert gateway.post(MESSAGES, **fields).is_success
    assert (len(holder.model_calls), other.model_calls) == (7, [])
    for _ in range(4):  # a comparison is only a hint, so any replica will do
        gateway.post(MESSAGES, diagnostics={"previous_message_id": "msg_1"})
    assert other.model_calls


def test_a_large_request_is_checked_too(serve, backend):
    gateway = serve()
    backend.will_stream(*RESPONSE_EVENTS)
    gateway.post(RESPONSES, tools=RUN_CODE)
    large = NAMING_A_RESPONSES[0] | {"input": "word " * 500_000}
    assert gateway.post(RESPONSES, "key-b", **large).status_code == 404
