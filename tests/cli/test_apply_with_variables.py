"""`gateway apply` may run in a shell that lacks the server's variables."""

from tests.cli.test_apply import POLICY, SHARED, plant

pytest_plugins = ["tests.support.command"]


def test_a_cap_that_is_a_variable_is_not_replaced(gateway_command, store, monkeypatch):
    monkeypatch.setenv("URL", "http://host")
    POLICY.write_text(text := SHARED + "    max_tokens: ${CAP:-4000}\n")
    plant(store, "cap")
    status, said = gateway_command("apply", "cap-a", "--policy", POLICY, "--yes")
    assert (status, "variable CAP" in said, POLICY.read_text()) == (1, True, text)
