"""Keys have names, and are added, listed and revoked without the policy's secrets."""

import hashlib
import re
from pathlib import Path

import pytest

from tests.support.gateway import eventually
from tests.support.policies import parse, policy_text
from tests.support.process import environment_of, gateway_process

pytest_plugins = ["tests.support.command"]

POLICY = Path("policy.yaml")
HEAD = 'version: 1\nbackends: {main: {url: "${URL}", api_key: "${SECRET}"}}\nteams:\n  a:\n'
LEAKED = f"sha256:{hashlib.sha256(b'leaked').hexdigest()}"


@pytest.fixture
def key(gateway_command):
    return lambda *arguments: gateway_command("key", *arguments, "--policy", POLICY)


@pytest.mark.parametrize("given", ["checkout", "leaked", LEAKED])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('    keys: [KEY, "${OLD}"] # ours\n', '    keys: ["${OLD}"] # ours\n'),
        ("    keys: [other, KEY]\n", "    keys: [other]\n"),
        ("    keys:\n      - KEY\n      - other # ours\n", "    keys:\n      - other # ours\n"),
        (
            f"    keys:\n    - other\n    - name: checkout\n      key: {LEAKED}\n",
            "    keys:\n    - other\n",
        ),
        ("    keys: KEY\n", "    keys: []\n"),
        (
            "    keys: [KEY, leaked]\nadmin_keys: [boss, leaked]\n",
            "    keys: []\nadmin_keys: [boss]\n",
        ),
    ],
)
def test_a_key_is_revoked_wherever_it_stands(key, before, after, given):
    POLICY.write_text(HEAD + before.replace("KEY", f"{{name: checkout, key: '{LEAKED}'}}"))
    status, said = key("a", "--revoke", given)
    assert (status, POLICY.read_text(), "leaked" in said) == (0, HEAD + after, False)


def test_keys_are_added_and_listed_and_mistakes_are_named(key):
    POLICY.write_text(f'{HEAD}    keys: ["${{OLD}}", leaked]\n')
    made = re.search(r"gw-\w+", key("a", "--name", "2026 app")[1])[0]
    listed = [line.split("  ")[0] for line in key("a", "--list")[1].splitlines()]
    assert listed == ["${OLD}", LEAKED[:15], "2026 app"]
    policy = parse(POLICY.read_text(), URL="http://host", SECRET="s", OLD="old")
    assert [policy.identify(k.encode()).key for k in ("leaked", made)] == listed[1:]
    for arguments, said in (
        (["a", "--name", "2026 app"], "already"),
        (["b", "--list"], "no team 'b'"),
        (["a", "--revoke", "hunter2"], "unless it is in ${OLD}"),
    ):
        status, output = key(*arguments)
        assert (status, said in output, "hunter2" in output) == (1, True, False)
    assert [key("a", "--revoke", name)[0] for name in listed] == [0, 0, 0]


def test_a_revoked_key_fails_on_every_worker_and_replica(
    key, backend, cleanup, tmp_path, redis_server
):
    POLICY.write_text(policy_text(backend.url))
    options = {
        "data_dir": tmp_path,
        "env": environment_of({"redis_url": redis_server.url, "redis_prefix": "revoked"}),
    }
    gateways = [
        cleanup.enter_context(
            gateway_process("serve", "--policy", POLICY, "--workers", n, **options)
        )
        for n in (2, 1)
    ]

    def statuses():
        return {g.chat(headers={"connection": "close"}).status_code for g in gateways * 8}

    assert statuses() == {200}
    key("a", "--revoke", "key-a")
    eventually(lambda: statuses() == {401}, timeout=20)
    assert all(g.chat(key="key-b").status_code == 200 for g in gateways)
