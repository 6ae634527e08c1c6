"""The manual's walk-through, command by command, with a simulated model in the server's place."""

import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import httpx

from gateway.lab.simulator import Behaviour, Simulator
from tests.support.gateway import eventually, free_port, in_thread

pytest_plugins = ["tests.support.command"]

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    ".venv/bin/gateway": [sys.executable, "-m", "gateway"],
    ".venv/bin/python": [sys.executable],
}


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    return [line for line in "".join(blocks).splitlines() if line.startswith(".venv/")]


def test_the_readmes_commands_are_among_them():
    short = commands_in("README.md")
    assert [line for line in commands_in("docs/getting-started.md") if line in short] == short != []


def test_from_init_to_a_passed_trial(gateway_command, cleanup, monkeypatch):
    model = Behaviour(base_ms=0, prefill_ms_per_token=0.4, answer_tokens=20, decode_tps=10**6)
    upstream = cleanup.enter_context(in_thread(Simulator({"smol": model}).serving()))
    monkeypatch.setenv("GATEWAY_PORT", port := str(free_port()))
    Path("examples").symlink_to(ROOT / "examples")
    commands = commands_in("docs/getting-started.md")
    init, check, serve, library, shop, advice, apply, gain, trials = commands

    def words_of(line):
        return shlex.split(re.sub(" [>&].*", "", line).replace("http://127.0.0.1:8080", upstream))

    def run(line):
        return gateway_command(*words_of(line)[1:])[1]

    def start(line):
        program, *rest = words_of(line.replace("TEAM_KEY", key))
        process = subprocess.Popen([*PROGRAMS[program], *rest], stdout=subprocess.DEVNULL)
        cleanup.enter_context(process)
        cleanup.callback(process.terminate)
        return process

    def waits_for(words, line):
        def has_come():
            assert traffic.poll() in (None, 0)
            return words in run(line) or time.sleep(0.25)  # leaves the servers a core

        eventually(has_come, timeout=60)

    key = re.search("support: (.*)", run(init))[1]
    assert "answers, streams, honours the limit, caches" in run(check)
    start(serve)
    assert start(f"{library} --documents 1 --words 10").wait(30) == 0
    traffic = start(shop)
    waits_for("gateway apply prefix-support --since", advice)
    assert "+    prefix: {move_volatile: true}" in run(apply)
    model.prefill_ms_per_token = 0  # so that the hundred pairs come quickly
    waits_for("was predicted. It measures", gain)
    waits_for("passed", trials)
    answer = httpx.get(f"http://127.0.0.1:{port}/gateway/trials", headers={"x-api-key": key})
    assert answer.json()["trials"][0]["share"] == 0.95
