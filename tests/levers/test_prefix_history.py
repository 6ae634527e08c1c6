"""Text that changes in each turn does not cost the history."""

import random

import pytest

from tests.support.policies import assistant, system, user
from tests.support.prompts import RULES, Moving

ROLE = "You work in a bicycle shop."
MEMORIES = [f"has ridden to {town} twice" for town in "Arles Bonn Cork Delft Evora Ghent".split()]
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


@pytest.mark.parametrize("options", [{"kind": "ollama"}, {"big": "late_system: true"}])
@pytest.mark.parametrize("bullet", ["- ", "", "#. "])
def test_the_same_memories_in_another_order_keep_the_history(options, bullet):
    moving, chance = Moving(**options), random.Random(1)
    for name in ("Ada", "Bo", "Cy", "Di"):
        own = [f"{name} {memory}" for memory in MEMORIES]
        shuffled = [enumerate(chance.sample(own, len(own)), 1) for _ in range(8)]
        orders = ["\n".join(bullet.replace("#", str(n)) + m for n, m in each) for each in shuffled]
        sent = converse(moving, [f"{ROLE}\n{RULES}\n\nMemories:\n{o}" for o in orders], name)
        assert keeps_history(sent[6], sent[7])
        text = "\n".join(message["content"] for message in sent[7])
        assert [text.count(memory) for memory in own] == [1] * len(own)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Allowed:\n- a\n- b\n- c\nBanned:\n- d", "Allowed:\n- a\n- b\n- d\nBanned:\n- c"),
        (
            "Allowed tools\nread file\nBanned tools\ncut",
            "Allowed tools\ncut\nBanned tools\nread file",
        ),
        ("1. Ada\n2. Bo\n3. Cy", "1. Bo\n2. Ada\n3. Cy"),
        ("Cheapest first:\n- a\n- b\n- c", "Cheapest first:\n- b\n- a\n- c"),
        ("```\n- a\n- b\n- c\n```", "```\n- b\n- a\n- c\n```"),
        ("- name: A\n- age: 3\n- name: B\n- age: 4", "- name: A\n- age: 4\n- name: B\n- age: 3"),
        ("- Cy\n- Di\n- Ada\n- Bob\n  - ill", "- Cy\n- Di\n- Bob\n- Ada\n  - ill"),
        ("- ham\n- tea\n- jam", "- ham\n- jam\n- tee"),
        ("Your slot: 09:15:00", "Your slot: 09:15:30"),
        ("Current time: 09:15:00 for Ada", "Current time: 09:15:30 for Bob"),
        ("Current time: 09:15:59", "Current time: 09:16:00"),
        ("Current time: 2026-03-04 09:15:00", "Current time: 2026-03-05 09:15:30"),
    ],
)
def test_a_change_that_may_matter_is_never_held(first, second):
    prompts = [f"{RULES}\n\n{text}" for text in (first, second)] * 3
    assert [turn[0]["content"] for turn in converse(Moving(), prompts)] == prompts


@pytest.mark.parametrize(
    ("keep", "asked", "sent"),
    [("", "00112", "00112"), ("", "00120", "00111"), (", keep: '^Waiting'", "00120", "00120")],
    ids=["one new order at a time", "a shuffle", "kept"],
)
def test_only_a_list_that_is_shuffled_turn_after_turn_is_held(keep, asked, sent):
    prompts = [f"{RULES}\n\nWaiting:\n- {a}\n- {b}\n- {c}" for a, b, c in ("ABC", "BCA", "CAB")]
    moving = Moving(f"prefix: {{move_volatile: true{keep}}}")
    turns = converse(moving, [prompts[int(n)] for n in asked])
    assert [turn[0]["content"] for turn in turns] == [prompts[int(n)] for n in sent]


def test_a_first_turn_never_gets_another_conversations_reading():
    moving, prompts = Moving(), [f"{RULES}\n\nCurrent time: 10:00:0{n}" for n in range(3)]
    assert [moving.text(prompt, [user("Long. " * 300)]) for prompt in prompts] == prompts


def test_the_seconds_of_a_timestamp_are_held_in_any_language():
    prompts = [f"{RULES}\n\nKello on 2026-03-04 10:00:0{n}" for n in range(4)]
    assert keeps_history(*converse(Moving(), prompts)[2:])


@pytest.mark.parametrize(
    ("setting", "readings"),
    [
        ("", [0, 25, 25, 75, 75, 125]),
        (", clock_grain: 1h", [0, 25, 25, 25, 25, 25]),
        (", clock_grain: false", [0, 25, 50, 75, 100, 125]),
    ],
)
def test_a_clock_before_the_history_is_right_to_the_policys_grain(setting, readings):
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
