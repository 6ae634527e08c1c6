import json

import pytest

from gateway.cli.main import main
from tests.support.policies import assistant, policy_text, system, user
from tests.support.prompts import MOVE, NAMES, RULES


@pytest.fixture
def explain(tmp_path, capsys):
    def run(*flags, levers=None):
        for number, name in enumerate(NAMES[:3]):
            role = f"You are the {['billing', 'returns'][number % 2]} assistant."
            text = f"{role}\nCurrent time: 10:0{number}\n\nCustomer: {name}\x1b\n\n{RULES}"
            turns = [system(text), user("Hi"), assistant("Hello"), user("Help")]
            (tmp_path / str(number)).write_text(json.dumps({"model": "big", "messages": turns}))
        if levers:
            (tmp_path / "policy").write_text(policy_text(levers=levers))
            flags += ("--policy", str(tmp_path / "policy"))
        assert main(["explain", *(str(tmp_path / name) for name in "012"), *flags]) == 0
        return capsys.readouterr().out

    return run


def test_several_requests_show_the_skeleton_the_slots_and_what_is_sent(explain):
    shown = json.loads(explain("--format", "json", levers=MOVE))
    skeleton = "{{slot 1}}\n{{slot 2}}\n\n{{slot 3}}\n\n" + RULES
    assert shown["template"]["skeleton"] == [skeleton]
    assert [slot["moves"] for slot in shown["template"]["slots"]] == [False, True, True]
    sent = shown["request"]["messages"][0]["content"]
    tail = "Current time: 10:02\n\nCustomer: Chidi Okafor\x1b"
    assert sent == f"You are the billing assistant.\n\n{RULES}\n\n{tail}"


@pytest.mark.parametrize("levers", [None, "prefix: true"])
def test_with_the_lever_off_they_show_what_would_move(explain, levers):
    shown = explain(levers=levers)
    assert "with move_volatile on" in shown
    assert "1  stays, since it has only a handful of values" in shown
    assert "3  moves" in shown
    assert "more lines)" in shown
    assert "\x1b" not in shown
