"""Codex CLI finishes a tool loop through a gateway with every lever on."""

import pytest

from tests.clients.codex import OWN_FIELDS, QUESTION, final_answer, needs_isolation, run_codex
from tests.clients.provider import Provider, answer_of

pytestmark = needs_isolation


@pytest.mark.parametrize(
    ("model", "tool", "websockets"),
    [
        pytest.param("gpt-5.5", "exec_command", False, id="tools"),
        pytest.param("gpt-6.2-sol", "exec", False, id="additional_tools"),
        pytest.param("gpt-6.2-sol", "exec", True, id="websockets"),
        pytest.param("local", "exec_command", False, id="on-chat"),
        pytest.param("claude-sonnet-5-5", "exec_command", False, id="on-anthropic"),
    ],
)
def test_tool_loop(gateway, backend, tmp_path, model, tool, websockets):
    provider = Provider(backend, tool, QUESTION, OWN_FIELDS)
    events = run_codex(gateway, tmp_path, model, websockets)
    assert provider.faults == []
    assert final_answer(events) == answer_of(model)
    provider.assert_levers_acted()
