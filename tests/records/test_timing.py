"""Headers, records and observe mode."""

import contextlib
import re
import sqlite3
import time

import pytest

from gateway.lab.simulator import Behaviour, Simulator
from tests.support import events
from tests.support.backend import Reply
from tests.support.events import ROLE, delta, ending
from tests.support.gateway import HELLO, eventually, in_thread, levers, stages
from tests.support.policies import tool
from tests.support.records import everything_stored

EVERYTHING = "max_tokens: 400, route: {simple: small}, prefix: {move_volatile: true}"
TIMED_PROMPT = "Current time: 10:00\nBe kind."


def test_a_json_reply_has_every_stage_and_tag(serve):
    gateway = serve(EVERYTHING)
    response = gateway.chat(system=TIMED_PROMPT)
    assert [stage for stage in stages(response) if stage != "backlog"] == [
        "auth",
        "route",
        "prefix",
        "connect",
        "prefill",
        "decode",
        "gateway",
        "ttft",
        "total",
    ]
    assert response.headers["x-gateway-levers"] == "cap=400, route=small, prefix=moved"
    assert (response.headers["x-gateway-team"], response.headers["x-gateway-rule"]) == (
        "a",
        "main-rule",
    )
    assert response.headers["x-gateway-policy"] == gateway.get("/readyz").json()["policy"]
    assert gateway.record(response)["total_ms"] == stages(response)["total"]


def test_a_role_chunk_is_not_a_token_and_reasoning_is_not_an_answer(serve, backend):
    thought, word = delta(reasoning_content="hm"), delta(content="x")
    backend.will_stream(ROLE, 0.3, thought, 0.3, word, 0.3, word, *ending())
    timed = stages(serve().chat())
    assert min(timed["prefill"], timed["reasoning"], timed["decode"]) > 150
    assert timed["ttft"] >= timed["prefill"] + timed["reasoning"]
    assert timed["total"] >= timed["ttft"] + timed["decode"] > 10 * timed["gateway"]


def test_a_stream_holds_its_headers_for_prefill_and_closes_with_the_timeline(serve, backend):
    backend.will_stream(ROLE, 0.1, delta(content="x"), 0.2, *ending())
    gateway = serve()
    response = gateway.chat(stream=True)
    assert stages(response)["prefill"] >= 95
    assert "total" not in stages(response)
    *_, comment, last, _ = response.text.split("\n\n")
    assert (comment.startswith(": gateway-timing {"), last) == (True, "data: [DONE]")
    assert events.closing_timing(response.text).items() <= gateway.record(response).items()


def test_a_tool_call_counts_as_the_first_token(serve, backend):
    backend.will_stream(ROLE, events.call(0, "a", "f"), *ending("tool_calls"))
    assert "ttft" in stages(serve().chat(tools=[tool("f")]))


@pytest.fixture
def reasoner(cleanup):
    behaviour = Behaviour(base_ms=10, decode_tps=500, answer_tokens=100, reasoning_tokens=150)
    return cleanup.enter_context(in_thread(Simulator({"*": behaviour}).serving()))


def test_hidden_reasoning_is_estimated_from_usage_and_marked(serve, reasoner):
    response = serve(url=reasoner).chat()
    assert stages(response)["reasoning"] > stages(response)["prefill"]
    assert (
        f'reasoning;dur={stages(response)["reasoning"]};desc="estimated"'
        in response.headers["server-timing"]
    )


@pytest.mark.parametrize("answer_tokens", [0, 1, 3])
def test_hidden_reasoning_is_not_prefill_however_short_the_answer(serve, cleanup, answer_tokens):
    how = Behaviour(base_ms=1, decode_tps=1500, answer_tokens=answer_tokens, reasoning_tokens=200)
    gateway = serve(url=cleanup.enter_context(in_thread(Simulator({"*": how}).serving())))
    record = gateway.record(gateway.chat())
    assert record["stages_ms"]["reasoning"] > 5 * record["stages_ms"]["prefill"]
    assert {"prefill", "reasoning"} <= set(record["estimated"])


def test_hidden_reasoning_is_told_apart_in_a_reply_that_came_whole(serve, backend):
    choice = {"index": 0, "message": {"role": "assistant", "content": "B"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 4, "completion_tokens": 201}
    usage["completion_tokens_details"] = {"reasoning_tokens": 200}
    backend.will_answer({"choices": [choice], "usage": usage}, delay=0.05)
    found = stages(serve().chat())
    assert found["reasoning"] > 5 * found["prefill"]


def test_a_cap_does_not_leave_a_reasoning_model_without_an_answer(serve, reasoner):
    def answer(gateway, **fields):
        return gateway.chat(**fields).json()["choices"][0]["message"]["content"]

    assert answer(serve(url=reasoner), max_tokens=20) == ""
    assert answer(serve("max_tokens: 20", url=reasoner, big="reasoning: true")).startswith(
        "This answer"
    )


def test_observe_mode_records_what_would_change_and_changes_nothing(serve, backend):
    rule = (
        f"mode: observe, {EVERYTHING}, moderation: {{backend: main}}, retrieval: {{source: search}}"
    )
    backend.will_stream(0.3, *events.chat_stream("x"))
    gateway = serve(rule)
    response = gateway.chat("What is forbidden?", system=TIMED_PROMPT)
    observed = backend.last
    gateway.chat("What is forbidden?", system=TIMED_PROMPT, key="key-b")
    assert (response.status_code, observed) == (200, backend.last)
    assert levers(response) == {"mode": "observe"}
    would = {"cap": "400", "route": "small", "prefix": "moved", "moderation": "flagged"}
    assert would.items() <= levers(response, "x-gateway-observed").items()
    assert would.items() <= gateway.record(response)["observed"].items()
    assert "moderation" not in stages(response)


def test_observe_mode_refuses_nothing(serve):
    response = serve("mode: observe, stream: require").chat()
    assert (response.status_code, levers(response, "x-gateway-observed")) == (
        200,
        {"stream": "required"},
    )


def test_a_team_sees_only_its_own_requests_and_report(serve):
    gateway = serve()
    path = f"/gateway/requests/{gateway.chat().headers['x-gateway-request-id']}"
    gateway.chat(key="key-b")
    statuses = [gateway.get(path, key).status_code for key in ("key-a", "key-b", "key-admin", "no")]
    assert statuses == [200, 404, 200, 401]
    assert list(gateway.report()) == ["a"]
    assert gateway.get("/gateway/report?team=b").status_code == 403
    assert [t["team"] for t in gateway.get("/gateway/report", "key-admin").json()["teams"]] == [
        "a",
        "b",
    ]
    assert gateway.get("/gateway/report?team=a' OR 1=1--", "key-admin").json()["teams"] == []


@pytest.mark.both_stores
def test_records_reach_a_versioned_store_without_text_or_keys(serve, backend):
    backend.will_answer({"error": {"message": "Bad word: zebra", "code": "the zebra is bad"}}, 400)
    gateway = serve(f"{EVERYTHING}, moderation: {{backend: main}}, retrieval: {{source: search}}")
    for _ in range(2):
        gateway.chat("What is a zebra?", system="Now: 10:00\nzebra")
    gateway.stop()
    stored = everything_stored(gateway.settings)
    assert len(set(re.findall(rb'{"version":1,"id":"(req_\w+)', stored))) == 2
    if gateway.settings.redis_url is None:
        with contextlib.closing(
            sqlite3.connect(gateway.settings.data_dir / "gateway.sqlite3")
        ) as db:
            assert db.execute("PRAGMA user_version").fetchone()[0] >= 1
    assert not any(secret in stored for secret in (b"zebra", b"Hello", b"key-a", b"backend-secret"))


def test_a_store_that_cannot_be_written_fails_no_request_and_loses_nothing(serve, tmp_path, caplog):
    (obstacle := tmp_path / "blocked").write_text("a file where the folder should be")
    gateway = serve(settings={"data_dir": obstacle, "redis_url": None})
    for _ in range(3):
        assert gateway.chat().status_code == 200
        time.sleep(0.2)
    assert gateway.get("/readyz").json()["store_error"]
    assert caplog.text.count("cannot be stored") == 1
    obstacle.unlink()
    assert eventually(gateway.report)["a"]["requests"] == 3


def test_a_stream_in_flight_at_shutdown_ends_in_an_error_and_is_recorded(serve, backend):
    backend.script.append(Reply(stream=[ROLE, delta(content="x"), 30]))
    gateway = serve()
    with gateway.send_raw(stream=True, messages=HELLO) as connection:
        connection.recv(1)
        gateway.stop()
        assert b"shutting_down" in connection.makefile("rb").read()
    assert serve().report()["a"]["errors"] == 1


def test_a_fault_in_bookkeeping_is_logged_and_costs_no_answer(serve, monkeypatch, caplog):
    monkeypatch.setattr("gateway.wire.fingerprint.xxh3_64", lambda **_: 1 / 0)
    assert serve().chat(stream=True).text.endswith("data: [DONE]\n\n")
    assert "ZeroDivisionError" in caplog.text
