"""The `gateway` command, run in the test's own process."""

import pytest

from gateway.cli.main import main
from tests.support.process import environment_of


@pytest.fixture
def gateway_command(store, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in environment_of(store).items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run
