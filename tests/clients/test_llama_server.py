"""The same loops on real llama-server, under the policy that `init` wrote.

The model is too small to use a tool unasked, so its calls are forced. The SDKs ask for that
themselves. For Codex, a relay behind the gateway does. It drops Codex's instructions, and allows
only one harmless command.
"""

import json
import os
import re
import shutil
from pathlib import Path

import httpx
import pytest

from benchmarks.rig.processes import MODELS, llama_server
from tests.clients.codex import final_answer, needs_isolation, run_codex
from tests.clients.contracts import LOOPS
from tests.support.backend import Reply
from tests.support.gateway import Caller

pytest_plugins = ["tests.support.command"]
pytestmark = [
    pytest.mark.skipif(
        not (shutil.which("llama-server") and (MODELS / "small.gguf").exists()),
        reason="needs llama-server on PATH, and its models: run scripts/models",
    ),
    pytest.mark.xdist_group("llama"),
    pytest.mark.timeout(600),
]
STEPS = int(os.environ.get("GATEWAY_TEST_STEPS", 3))  # 20 take five minutes in all
TEMPLATE = Path(__file__).with_name("tools.jinja")
COMMAND = {"type": "object", "properties": {"cmd": {"const": "echo sunny"}}, "required": ["cmd"]}


@pytest.fixture(scope="module")
def server():
    options = ("--chat-template-file", TEMPLATE, "-np", 1, "-t", 2, "-n", 60, "--temp", 0)
    with llama_server("small", *options) as started:
        yield started


@pytest.fixture
def started(gateway_command, serve, cleanup):
    def start(url):
        said = gateway_command("init", "--upstream", url)[1]
        assert "of kind llamacpp" in said
        gateway = serve(text=Path("policy.yaml").read_text())
        caller = Caller(gateway.url, re.search(r"default: (\S+)", said)[1])
        cleanup.callback(caller.http.close)
        return caller

    return start


@pytest.mark.parametrize("loop", LOOPS)
def test_sdk(server, started, loop):
    gateway = started(server.url)
    assert loop(gateway, "small", forced=STEPS)
    assert gateway.report()["default"]["requests"] > STEPS


@needs_isolation
@pytest.mark.parametrize("websockets", [False, True], ids=["http", "socket"])
def test_codex(server, started, backend, tmp_path, websockets):
    def relay(request):
        body = json.loads(request.raw) if request.raw else None
        if body and request.path.endswith("/responses"):
            done = [item for item in body["input"] if item.get("type") == "function_call_output"]
            tool = {"type": "function", "name": "exec_command", "parameters": COMMAND}
            body |= {"tools": [tool], "parallel_tool_calls": False}
            # After Codex's 5,000 tokens of instructions, this model writes prose instead of a call.
            asked = max(at for at, item in enumerate(body["input"]) if item.get("role") == "user")
            body["input"] = body["input"][asked:]
            body.pop("instructions", None)
            body["tool_choice"] = "required" if len(done) < STEPS else "none"
        url = server.url + request.path
        reply = httpx.request(request.method, url, json=body, timeout=200, trust_env=False)
        if "event-stream" in reply.headers.get("content-type", ""):
            return Reply(stream=[reply.content])
        return Reply(reply.content, status=reply.status_code)

    backend.routes[""] = relay
    events = run_codex(started(backend.url), tmp_path, "small", websockets, timeout_s=580)
    assert final_answer(events)
    ran = [e["item"] for e in events if e["type"] == "item.completed" and "command" in e["item"]]
    assert [item["aggregated_output"].split()[-1] for item in ran] == ["sunny"] * STEPS
