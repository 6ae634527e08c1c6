"""Text that changes in each turn does not cost the history."""

import random

import pytest

from tests.support.policies import assistant, system, user
from tests.support.prompts import RULES, Moving

ROLE = "You work in a bicycle shop."
MEMORIES = [f"- Has ridden to {town} twice" for town in "Arles Bonn Cork Delft Evora Ghent".split()]
MARKER = {"cache_control": {"type": "ephemeral"}}


def converse(moving, prompts, opener="Hello"):
    """What is sent in each turn, as one text."""
    turns, sent = [user(opener)], []
    for number, prompt in enumerate(prompts):
        sent.append(moving.messages(prompt, turns))
        turns = [*turns, assistant(f"{opener} {number}. " * 30), user(f"Turn {number}")]
    return sent


def keeps_history(earlier, later):
    """Whether the later turn repeats the earlier one's system text and every answer in it."""
    end = max(at for at, message in enumerate(earlier) if message["role"] == "assistant") + 1
    return later[:end] == earlier[:end]


def after(first, second, levers="prefix: {move_volatile: true}"):
    """The system text that is sent for the second of two later turns."""
    return converse(Moving(levers), [first, first, second])[-1][0]["content"]


@pytest.mark.parametrize("options", [{"kind": "ollama"}, {"big": "late_system: true"}])
@pytest.mark.parametrize("bullet", ["- ", ""])
def test_the_same_memories_in_another_order_keep_the_history(options, bullet):
    moving, chance = Moving(**options), random.Random(1)
    for name in ("Ada", "Bo", "Cy", "Di"):
        own = [f"{bullet}{name} {memory[2:]}" for memory in MEMORIES]
        orders = ["\n".join(chance.sample(own, len(own))) for _ in range(8)]
        sent = converse(moving, [f"{ROLE}\n{RULES}\n\nMemories:\n{o}" for o in orders], name)
        assert keeps_history(sent[6], sent[7])
        text = "\n".join(message["content"] for message in sent[7])
        assert [text.count(memory) for memory in own] == [1] * len(own)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Allowed:\n- red wine\nBanned:\n- hot tea", "Allowed:\n- hot tea\nBanned:\n- red wine"),
        ("1. Ada Lovelace\n2. Bo Diddley", "2. Bo Diddley\n1. Ada Lovelace"),
        ("name: A\nage: 3\nname: B\nage: 4", "name: A\nage: 4\nname: B\nage: 3"),
        ("- Ada is\n- Bob is\n  - ill", "- Bob is\n- Ada is\n  - ill"),
        ("| x | o |\n| o | x |", "| o | x |\n| x | o |"),
        ("- likes tea\n- likes jam", "- likes jam\n- likes tee"),
        ("Your slot: 09:15:00", "Your slot: 09:15:30"),
        ("Current time: 09:15:00 for Ada", "Current time: 09:15:30 for Bob"),
        ("Current time: 09:15:00", "Current time: 09:16:01"),
        ("Current time: 09:15:30", "Current time: 09:15:00"),
        ("Current time: 2026-03-04 09:15:00", "Current time: 2026-03-05 09:15:30"),
    ],
)
def test_a_change_that_may_matter_is_never_held(first, second):
    assert after(f"{RULES}\n\n{first}", f"{RULES}\n\n{second}") == f"{RULES}\n\n{second}"


def test_keep_protects_an_order_that_matters():
    first, second = (f"{RULES}\n\nQueue:\n- {a}\n- {b}" for a, b in ("AB", "BA"))
    assert after(first, second) == first
    assert after(first, second, "prefix: {move_volatile: true, keep: '^Queue'}") == second


@pytest.mark.parametrize(
    ("setting", "readings"),
    [
        ("", [0, 25, 25, 25, 100, 100]),
        (", hold_clock: 1h", [0, 25, 25, 25, 25, 25]),
        (", hold_clock: false", [0, 25, 50, 75, 100, 125]),
    ],
)
def test_a_clock_before_the_history_lags_by_no_more_than_the_policy_says(setting, readings):
    def clock(seconds):
        return f"Current time: 10:{seconds // 60:02}:{seconds % 60:02}"

    moving = Moving(f"prefix: {{move_volatile: true{setting}}}")
    sent = converse(moving, [f"{clock(25 * turn)}\n{RULES}" for turn in range(6)])
    assert [turn[0]["content"] for turn in sent] == [f"{RULES}\n\n{clock(s)}" for s in readings]


def test_a_clock_after_the_history_is_never_held():
    prompts = [f"Current time: 10:00:0{turn}\n{RULES}" for turn in range(4)]
    sent = converse(Moving(big="late_system: true"), prompts)
    assert sent[-1][-2] == system("Current time: 10:00:03")


def test_a_held_history_gets_a_cache_marker():
    moving, turns = Moving(kind="anthropic"), [user("Hi"), assistant("Hello"), user("More")]
    for second in (1, 2):
        text = f"Current time: 10:00:0{second}\n{RULES * 3}"
        sent = moving.sent("/v1/messages", system=text, messages=turns)
    assert sent["system"][-1]["text"] == "Current time: 10:00:01"
    assert sent["messages"][-1] == user([{"type": "text", "text": "More", **MARKER}])


def test_a_lost_history_is_given_as_a_reason():
    moving, turns = Moving(), [user("Hi"), assistant("Hello"), user("More")]
    for hour in (10, 11):
        plan = moving.plan(messages=[system(f"Current time: {hour}:00\n{RULES}"), *turns])
    assert "the history is read again" in plan.reasons["prefix"]


def test_only_on_request_does_changing_text_go_into_the_users_turn():
    prompts = [f"{ROLE}\nBasket: {turn} items\n{RULES}" for turn in range(8)]
    sent = converse(Moving("prefix: {move_volatile: true, in_user_turn: true}"), prompts)
    assert keeps_history(sent[6], sent[7])
    assert sent[7][-1] == user("Basket: 7 items\n\nTurn 6")
    assert converse(Moving(), prompts)[7][-1] == user("Turn 6")


def test_a_turn_that_the_backend_stores_is_not_edited():
    moving = Moving("prefix: {move_volatile: true, in_user_turn: true}")
    assert moving.sent("/v1/responses", instructions=f"Now: 10:00\n{RULES}")["input"] == "Hello"
