"""Each client finishes 20 steps on each kind of backend, under the policy that `init` wrote."""

import re
from pathlib import Path

import pytest

from gateway.observers import Observer
from tests.clients.codex import OWN_FIELDS, QUESTION, final_answer, needs_isolation, run_codex
from tests.clients.contracts import LOOPS
from tests.clients.kinds import KINDS, one_system_message
from tests.clients.provider import Provider, answer_of
from tests.support.gateway import Caller

pytest_plugins = ["tests.support.command"]

STEPS = [[f"city{step}"] + [f"town{step}"] * (step % 5 == 2) for step in range(20)]
PREFILL_LIMIT = 16  # the least that the Responses API takes
# What open servers and Gemini take beyond OpenAI's types.
EXTRAS = ("extra_content", "reasoning_content", "chat_template_kwargs")


class Transports(Observer):
    def __init__(self):
        self.were_sockets = set()

    def finished(self, exchange):
        self.were_sockets.add(exchange.client.cycle is None)


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def transports():
    return Transports()


@pytest.fixture
def started(kind, transports, backend, gateway_command, serve, monkeypatch, cleanup, request):
    def start(tool):
        provider = Provider(backend, tool, QUESTION, (*OWN_FIELDS, *EXTRAS))
        provider.rounds, provider.objection = STEPS, kind.objection
        kind.imitate(backend)
        # A provider is known by its host. Its calls go to the scripted backend, as to a proxy.
        if kind.host:
            monkeypatch.setenv("GATEWAY_PROXY", backend.url)
        url = f"http://{kind.host}" if kind.host else backend.url
        status, said = gateway_command("init", "--upstream", url)
        assert (status, f"of kind {request.node.callspec.params['kind']} " in said) == (0, True)
        gateway = serve(text=Path("policy.yaml").read_text(), observers=[transports])
        caller = Caller(gateway.url, re.search(r"default: (\S+)", said)[1])
        cleanup.callback(caller.http.close)
        return caller, provider

    return start


def assert_finished(provider, kind):
    # A template's refusal is how the gateway learns of it, and the client never sees that.
    learnt = [fault for fault in provider.faults if "at the beginning" in fault][:1]
    assert provider.faults == (learnt if one_system_message in kind.limits else [])
    # After the last answer, a self-hosted server may be sent the next turn's start to prefill.
    steps, after = provider.prompts[: len(STEPS) + 1], provider.prompts[len(STEPS) + 1 :]
    assert len(steps) == len(STEPS) + 1
    assert [prompt.limit for prompt in after] in ([], [PREFILL_LIMIT])


@pytest.mark.parametrize("loop", LOOPS)
def test_sdk(started, kind, loop):
    gateway, provider = started("weather")
    try:
        assert loop(gateway, kind.model) == answer_of(kind.model)
    finally:
        assert_finished(provider, kind)


@needs_isolation
@pytest.mark.parametrize("websockets", [False, True], ids=["http", "socket"])
def test_codex(started, kind, backend, transports, tmp_path, websockets):
    gateway, provider = started("exec_command")
    events = run_codex(gateway, tmp_path, kind.model, websockets)
    assert_finished(provider, kind)
    assert final_answer(events) == answer_of(kind.model)
    assert transports.were_sockets == {websockets}  # Codex would fall back to HTTP without a word
    if websockets and backend.takes_sockets:
        assert [call.method for call in backend.calls("/responses")] == ["WS"] * (len(STEPS) + 1)
