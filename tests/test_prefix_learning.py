"""Lines that are found to change by comparing a team's prompts."""

import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.policies import Planning, assistant, system, user

MOVE = "prefix: {move_volatile: true}"
STABLE = (
    "You are the assistant of a bicycle shop in Utrecht.\nAnswer only from the handbook, politely."
)
NAMES = ["Ada Lovelace", "Bo", "Chidi Okafor", "Dana"]


def sent_for(planning, template, name, team="a", turns=None):
    plan = planning.plan(
        team=team, messages=[system(template.replace("NAME", name)), *(turns or [user("Hi")])]
    )
    return plan.request.items[0]["content"]


@pytest.mark.parametrize(
    ("line", "values_needed"),
    [
        ("Customer: NAME", 2),
        ("**User name:** NAME", 2),
        ("plan=NAME", 2),
        ("<user>NAME</user>", 2),
        ("You are talking to NAME.", 3),
    ],
)
def test_a_line_moves_once_it_has_been_seen_to_change(line, values_needed):
    planning = Planning(MOVE)
    moved = [sent_for(planning, f"{line}\n{STABLE}", name).startswith(STABLE) for name in NAMES]
    assert moved == [number >= values_needed for number in range(1, 5)]
    assert (
        sent_for(planning, f"{line}\n{STABLE}", NAMES[0])
        == f"{STABLE}\n\n{line.replace('NAME', NAMES[0])}"
    )


def test_a_block_that_needs_its_heading_moves_whole():
    planning, block = Planning(MOVE), "Billing contact:\n- Name: NAME\n- Country: NL"
    sent = [sent_for(planning, f"{block}\n\n{STABLE}", name) for name in NAMES]
    assert sent[-1] == f"\n{STABLE}\n\n{block.replace('NAME', 'Dana')}"


@pytest.mark.parametrize(
    "text",
    [
        "```\nCustomer: NAME\n```",
        "Example:\nCustomer: NAME\n",
        "| Customer: NAME | x |",
        "User: hello\nUser: I am NAME",
        "Customer: NAME\nShe is a member.",
        "Context: NAME may be returned.\nCut NAME is excluded.",
        "<results>\nNote: NAME\n</results>",
    ],
)
def test_a_changing_line_stays_where_it_is_part_of_something(text):
    planning, template = Planning(MOVE), f"{text}\n{STABLE}"
    assert [sent_for(planning, template, n) for n in NAMES] == [
        template.replace("NAME", n) for n in NAMES
    ]


def test_numbered_lines_of_one_prompt_are_not_one_line_that_changes():
    planning = Planning(MOVE)
    handbook = "\n".join(
        f"Section {n} of the handbook covers orders of kind {n}." for n in range(60)
    )
    for clock in ("10:01", "10:02", "10:03"):
        assert sent_for(planning, f"Now: NAME\n{handbook}", clock) == f"{handbook}\n\nNow: {clock}"


def test_two_applications_of_one_team_do_not_look_like_one_that_changes():
    planning = Planning(MOVE)
    prompts = [
        f"Role: seller\n{STABLE}",
        "Role: translator\nTranslate what the user writes into Dutch, and nothing else.",
    ]
    assert [sent_for(planning, prompt, "") for prompt in prompts * 3] == prompts * 3


def test_one_team_learns_nothing_from_another():
    planning, template = Planning(extra=f"defaults: {{{MOVE}}}"), f"Customer: NAME\n{STABLE}"
    for name in NAMES:
        sent_for(planning, template, name)
    assert sent_for(planning, template, "Eve", team="b").startswith("Customer: Eve")


def test_a_conversation_that_began_before_the_lesson_keeps_its_cached_shape():
    planning, template = Planning(MOVE), f"Customer: NAME\n{STABLE}"
    first = sent_for(planning, template, "Ada", turns=[user("One")])
    assert sent_for(planning, template, "Bo", turns=[user("Two")]).startswith(STABLE)
    assert (
        sent_for(planning, template, "Ada", turns=[user("One"), assistant("x"), user("More")])
        == first
    )


def test_what_one_worker_learns_the_others_and_later_runs_adopt(serve, backend):
    first, second = serve(MOVE), serve(MOVE)
    for name in NAMES[:2]:
        first.chat(system=f"Customer: {name}\n{STABLE}")
    assert eventually(
        lambda: levers(second.chat(system=f"Customer: Eve\n{STABLE}")) == {"prefix": "moved"}
    )


def test_a_model_that_binds_thinking_gets_only_moves_that_never_change():
    planning = Planning(MOVE, kind="anthropic", big="name: claude-opus-5-5")
    for name in NAMES:
        text = f"Customer: {name}\nToday is 2026-03-04.\n{STABLE}"
        blocks = planning.sent("/v1/messages", system=text)["system"]
        assert [block["text"] for block in blocks] == [
            f"Customer: {name}\n{STABLE}",
            "Today is 2026-03-04.",
        ]


@pytest.mark.parametrize(
    ("rendered", "is_late"),
    [("<0><1><2><3><4>", True), ("<0><3><1><2><4>", False), ("<0><1><2><4>", False)],
)
def test_llama_cpps_template_decides_on_a_late_system_message(serve, backend, rendered, is_late):
    backend.routes["/apply-template"] = Reply({"prompt": rendered})
    gateway = serve(MOVE, kind="llamacpp")
    eventually(lambda: backend.calls("/apply-template"))
    time.sleep(0.1)
    gateway.chat(system=f"Now: 10:00\n{STABLE}")
    assert len(backend.last["messages"]) == 2 + is_late


@given(
    st.lists(
        st.sampled_from(
            [
                "Current time: 2026-0#-1# 10:##",
                "Today is 2026-03-0#.",
                "timestamp: #7########",
                "Request id: ####",
                "Customer: no. #",
                "You answer questions about orders, returns and delivery.",
                "Refunds take 1# days, unless the order was a gift from someone.",
                "Example:",
                "",
            ]
        ),
        min_size=2,
        max_size=6,
    ),
    st.randoms(use_true_random=False),
)
def test_a_prompt_that_is_recognised_is_treated_as_one_that_is_read(lines, chance):
    recognising, reading = (Planning("prefix: {move_volatile: true}") for _ in range(2))
    reading.planner.prefix._splitter._precedents.keep = lambda *_: None
    for _ in range(8):
        text = re.sub("#", lambda _: chance.choice("1129"), "\n".join(lines))
        messages = [system(text), user("Hi")]
        assert recognising.sent(messages=messages) == reading.sent(messages=messages)
