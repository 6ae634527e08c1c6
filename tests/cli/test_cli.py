import csv
import io
import json

import pytest

from tests.support.gateway import HELLO, levers
from tests.support.policies import BACKEND_KEY, policy_text, system, user
from tests.support.process import gateway_process

pytest_plugins = ["tests.support.command"]


def test_check(gateway_command, tmp_path):
    (tmp_path / "good.yaml").write_text(policy_text())
    (tmp_path / "bad.yaml").write_text("version: 1\nbackends: {a: {ulr: 'http://x'}}\n")
    (tmp_path / "odd.yaml").write_text(policy_text(extra="rules: [{match: {team: z}}]"))
    assert gateway_command("check", "good.yaml")[0] == 0
    assert gateway_command("check", "bad.yaml") == (
        1,
        "bad.yaml:2: error: backends.a: unknown key 'ulr'; did you mean 'url'?\n",
    )
    assert gateway_command("check", "none.yaml") == (
        1,
        "none.yaml: error: cannot be read: No such file or directory\n",
    )
    assert [gateway_command("check", *flag, "odd.yaml")[0] for flag in ([], ["--strict"])] == [0, 1]


def test_explain_shows_what_the_live_path_sends(gateway_command, serve, backend, tmp_path):
    gateway = serve("max_tokens: 40, route: {simple: small}, prefix: {move_volatile: true}")
    body = {"model": "big", "messages": [system("Now: 10:00\nBe kind."), user("Hello")]}
    (tmp_path / "request.json").write_text(json.dumps(body), encoding="utf-16")
    arguments = ("explain", "--policy", gateway.settings.policy, "request.json")
    _, text = gateway_command(*arguments)
    assert all(part in text for part in ("main-rule", "cap=40", "route=small", "prefix=moved"))
    assert BACKEND_KEY not in text
    assert "No lever is on" in gateway_command(*arguments, "--team", "b")[1]
    explained = json.loads(gateway_command(*arguments, "--format", "json")[1])
    assert backend.received == []
    gateway.chat(**body)
    assert explained["request"] == backend.last


@pytest.mark.parametrize(
    ("arguments", "environ", "cause"),
    [
        (["serve"], {}, "give --policy FILE or --upstream URL"),
        (["serve", "--upstream", "nowhere"], {}, "should be a URL"),
        (["serve", "--upstream", "http://x", "--port", "99999"], {}, "--port"),
        (["report"], {"GATEWAY_HOLD_HEADERS": "10"}, "GATEWAY_HOLD_HEADERS: 10 has no unit"),
        (["explain", "x.json"], {}, "give --policy"),
    ],
)
def test_mistakes_get_one_clear_line(gateway_command, monkeypatch, arguments, environ, cause):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    status, output = gateway_command(*arguments)
    assert (status, output.count("\n")) == (1, 1)
    assert cause in output


def test_a_port_in_use_is_named(gateway_command, backend):
    port = backend.url.rpartition(":")[2]
    assert (
        "address already in use"
        in gateway_command("serve", "--upstream", "http://x", "--port", port)[1]
    )


def test_report_in_every_format_keeps_names_as_text(gateway_command, serve):
    name = "=1+1<b>[red]\x1b"
    gateway = serve(extra=json.dumps({"teams": {name: {"keys": "key-a"}}}))
    assert "No requests" in gateway_command("report")[1]
    for messages in (HELLO, HELLO, []):
        gateway.chat(messages=messages)
    served = gateway.report()[name]
    assert (served["requests"], served["errors"]) == (3, 1)
    assert (
        served["stages_ms"]["prefill"].keys() == served["ttft_ms"].keys() == {"p50", "p95", "p99"}
    )
    assert (
        json.loads(gateway_command("report", "--format", "json")[1])["teams"][0]["ttft_ms"]
        == served["ttft_ms"]
    )
    assert "=1+1<b>[red]\\x1b: 3 requests" in gateway_command("report", "--since", "5m")[1]
    assert "<b>" not in gateway_command("report", "--format", "html")[1]
    rows = list(csv.DictReader(io.StringIO(gateway_command("report", "--format", "csv")[1])))
    assert rows[0]["team"].startswith("'=")
    assert "No requests" in gateway_command("report", "--team", "other")[1]


def test_serve_with_only_an_upstream_and_two_workers(gateway_command, backend, tmp_path):
    arguments = ("serve", "--upstream", backend.url, "--workers", 2)
    with gateway_process(
        *arguments, data_dir=tmp_path / "data", env={"GATEWAY_UPSTREAM_KEY": "k"}
    ) as gateway:
        replies = [gateway.chat(model="any", headers={"connection": "close"}) for _ in range(10)]
        assert [levers(reply) for reply in replies] == [{}] * 10
        assert gateway.record(replies[-1])["status"] == 200
    assert backend.received[0].headers["authorization"] == "Bearer k"
    assert "default: 10 requests" in gateway_command("report")[1]
