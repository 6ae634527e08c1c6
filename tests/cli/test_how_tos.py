"""The commands of the manual's how-to pages run as they are written."""

import io
import shlex
from pathlib import Path

import pytest

from gateway.policy.reference import reference
from tests.support.manual import DOCS, shell_blocks
from tests.support.records import record, stored

pytest_plugins = ["tests.support.command"]

POLICY = """\
version: 1
backends: {main: {url: "http://127.0.0.1:9"}}
models: {big: {}}
teams:
  support:
    keys: [{name: checkout, key: one}, "${OLD_KEY:-two}", three]
"""


@pytest.mark.parametrize("page", ["teams", "changes", "from-litellm"])
def test_each_command_succeeds(gateway_command, store, monkeypatch, page):
    if page == "from-litellm":
        Path("config.yaml").write_text(
            "model_list: [{model_name: m, litellm_params: {model: ollama/m, api_base: 'http://h'}}]"
        )
    else:
        Path("policy.yaml").write_text(POLICY)
    slow = {"team": "support", "rule": "default", "output_tokens": 900}
    stored(store, [record({"prefill": 100, "decode": 5000}, **slow) for _ in range(40)])
    commands = "".join(shell_blocks(page)).splitlines()
    assert len(commands) > 1
    for command in commands:
        monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
        status, said = gateway_command(*shlex.split(command)[1:])
        assert status == 0, (command, said)


def test_the_reference_is_that_of_the_schema():
    assert (DOCS / "reference.md").read_text() == reference()
