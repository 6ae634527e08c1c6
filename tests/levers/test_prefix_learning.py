"""Templates are learned by comparing a team's prompts."""

import asyncio
import json
import time

import msgspec
import pytest

from gateway.levers.prefix.background import TEMPLATES
from gateway.levers.prefix.templates import TemplateSnapshot
from gateway.settings import Settings
from gateway.store.base import Entry
from gateway.store.choice import open_store
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.policies import assistant, system, user
from tests.support.prompts import MOVE, NAMES, RULES, Moving, is_lifted

ROLE = "You work in a bicycle shop."
CUSTOMER = f"{ROLE}\nCustomer: NAME\n{RULES}"
ANSWER = assistant("That is in the handbook. " * 10)


def for_customer(name):
    return CUSTOMER.replace("NAME", name)


@pytest.mark.parametrize(
    "line",
    ["Customer: NAME", "**User name:** NAME", "<user>NAME</user>", "NAME ruft an.", "客户：NAME"],  # noqa: RUF001
)
def test_a_slot_moves_from_its_third_value_on(line):
    moving, template = Moving(), f"{ROLE}\n{line}\n{RULES}"
    sent = [moving.text(template.replace("NAME", name)) for name in NAMES]
    assert [text.startswith(f"{ROLE}\n{RULES}") for text in sent] == [
        number > 1 for number in range(len(NAMES))
    ]


def test_an_edited_rule_is_no_slot():
    moving = Moving()
    prompts = [f"{ROLE}\nRefunds take {days} days.\n{RULES}" for days in [14] * 3 + [30] * 40]
    assert [moving.text(prompt) for prompt in prompts] == prompts


@pytest.mark.parametrize(
    ("opening", "values"),
    [
        ("You are Acme's NAME assistant.", ["billing", "returns", "shipping"]),
        ("You are Acme's NAME assistant.", ["Billing", "Returns", "Shipping"]),
        ("You are NAME, the voice of Acme.", ["Max", "Pim", "Lou"]),
        ("NAME", ["You sell tyres.", "Translate into Dutch.", "Act as a strict editor."]),
    ],
)
def test_an_opening_with_a_handful_of_values_stays_first(opening, values):
    moving = Moving()
    prompts = [f"{opening}\n{RULES}".replace("NAME", value) for value in values] * 5
    assert [moving.text(prompt) for prompt in prompts] == prompts


@pytest.mark.parametrize("below", ["Current time: 10:{0:02}", "Customer: no. {0}"])
def test_a_role_stays_first_while_what_is_below_it_moves(below):
    moving = Moving()
    for number, role in enumerate(["billing", "returns", "shipping"] * 4):
        first, line = f"You are Acme's {role} assistant.", below.format(number)
        sent = moving.text(f"{first}\n{line}\n{RULES}")
        assert sent.startswith(first)
    assert sent.endswith(line)


def test_values_that_prove_few_go_back_and_many_move_for_good():
    moving = Moving()
    assert is_lifted(moving.taught(CUSTOMER, NAMES[:3] * 5))
    assert not is_lifted(moving.taught(CUSTOMER, NAMES[:3] * 10))
    assert is_lifted(moving.taught(CUSTOMER, NAMES + NAMES[:3] * 30))


def test_an_opening_moves_once_it_has_had_many_values():
    assert is_lifted(Moving().taught(f"You coach NAME at chess.\n{RULES}", NAMES[:3] * 2 + NAMES))


def test_an_opening_that_changes_with_the_user_moves_with_the_user():
    moving = Moving()
    for name, trade in [*[("Ada", "baker"), ("Bo", "nurse"), ("Cy", "pilot")] * 5, ("Di", "vet")]:
        head = f"You advise a {trade}.\n\nBe kind.\n\nCustomer: {name}"
        sent = moving.text(f"{head}\n\n{RULES}")
    assert sent == f"{RULES}\n\n{head}"


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (f"{ROLE}\nCustomer: NAME\nBe kind, and brief.", {}),
        (f"{RULES}\nCustomer: NAME\nBe kind, and brief.", {}),
        (CUSTOMER[:600], {"kind": "openai"}),  # too short for its cache
    ],
    ids=["short", "already last", "below the minimum"],
)
def test_nothing_moves_for_a_gain_too_small_to_matter(template, options):
    moving = Moving(**options)
    assert moving.taught(template) == template.replace("NAME", NAMES[-1])
    plan = moving.plan(messages=[system(template.replace("NAME", "Ivo")), user("Hi")])
    assert plan.reasons["prefix"].startswith("slots stay in place, since ")


def test_a_clock_stays_where_a_slot_that_may_not_move_follows_it():
    moving = Moving("prefix: {move_volatile: true, keep: '^Customer'}")
    template = f"Current time: 10:00\n{CUSTOMER}"
    assert moving.taught(template) == template.replace("NAME", NAMES[-1])


def test_a_new_user_with_nothing_in_a_slot_shares_the_prefix():
    moving, template = Moving(), f"{ROLE}\n\n## Memories\nNAME\n\n## Rules\n{RULES}"
    facts = [f"- Is called {name}\n- Owns {len(name)} bicycles" for name in NAMES]
    assert moving.taught(template, [*facts, ""]).startswith(f"{ROLE}\n\n## Rules\n{RULES}")


def test_applications_that_share_a_handbook_keep_their_own_templates():
    moving = Moving()
    openings = [ROLE, "Translate letters into Dutch.", "Tu es un guide.", "Mind the stall."]
    for name in NAMES:
        sent = [moving.text(f"{first}\nCustomer: {name}\n{RULES}") for first in openings]
    assert [text.partition(RULES)[0] for text in sent] == [f"{o}\n" for o in openings]


def test_one_odd_prompt_does_not_undo_a_template():
    moving = Moving()
    before = moving.taught(CUSTOMER, NAMES * 3)
    moving.text(for_customer("Ada").replace(RULES, RULES[1000:]))
    assert moving.taught(CUSTOMER) == before


def test_a_flood_of_prompts_is_bounded_and_displaces_no_template():
    moving = Moving()
    before = moving.taught(CUSTOMER)
    for number in range(600):
        moving.text(f"Summarise report {number}.\nIts code is {number * 7}.")
    assert len(list(moving.planner.prefix.splitter.teams.get("a").templates)) <= 256
    assert moving.taught(CUSTOMER, NAMES[-1:]) == before


def test_one_team_learns_nothing_from_another():
    moving = Moving("", extra=f"defaults: {{{MOVE}}}")
    assert is_lifted(moving.taught(CUSTOMER))
    assert moving.text(for_customer("Eve"), team="b") == for_customer("Eve")


def test_a_users_slots_go_before_the_history_and_a_requests_after_it():
    moving = Moving(big="late_system: true")
    template = f"{ROLE}\n\nBasket: COUNT items\n\n## Customer\nName: NAME\n\n## Rules\n{RULES}"

    def send(name, number, turns=None):
        return moving.messages(template.replace("NAME", name).replace("COUNT", str(number)), turns)

    for number, name in enumerate(NAMES[:3] * 5):
        send(name, number)
    history = [user("One"), ANSWER, user("Two"), ANSWER]
    second, third = send("Dana", 20, history[:3]), send("Dana", 21, [*history, user("Three")])
    assert third[0]["content"].endswith(f"{RULES}\n\n---\n\n## Customer\nName: Dana")
    assert third[1:] == [*history, system("Basket: 21 items"), user("Three")]
    assert second[:3] == third[:3]


def test_values_that_come_again_but_change_within_conversations_go_after_the_history():
    moving, turns = Moving(big="late_system: true"), [user("One")]
    for minute in range(8):
        prompt = f"{ROLE}\nEs ist {minute} nach zehn.\n{RULES}"
        for _ in range(3):
            moving.messages(prompt)
        sent = moving.messages(prompt, turns := [*turns, ANSWER, user(f"Turn {minute}")])
    assert sent[-2] == system("Es ist 7 nach zehn.")


def test_a_last_slot_moves_only_to_keep_a_history_cached():
    moving, template = Moving(big="late_system: true"), f"{ROLE}\n{RULES}\nBasket: NAME items"
    assert moving.taught(template, "12345678").endswith("Basket: 8 items")
    sent = moving.messages(template.replace("NAME", "9"), [user("a"), ANSWER, user("b")])
    assert sent[-2] == system("Basket: 9 items")


@pytest.mark.parametrize("others_say", ["One", "Something else"])
def test_a_conversation_that_began_before_the_lesson_keeps_its_form(others_say):
    moving = Moving()
    first = moving.text(for_customer("Zoe"), [user("One")])
    for name in NAMES:
        sent = moving.text(for_customer(name), [user(others_say)])
        assert is_lifted(sent) == (name != "Ada Lovelace")
    assert moving.text(for_customer("Zoe"), [user("One"), ANSWER, user("More")]) == first
    assert is_lifted(moving.text(for_customer("Zoe"), [user("One")]))


def test_a_model_that_binds_thinking_gets_only_moves_that_never_change():
    moving = Moving(kind="anthropic", big="name: claude-opus-5-5")
    for name in NAMES:
        text = f"Customer: {name}\nToday is 2026-03-04.\n{RULES}"
        blocks = moving.sent("/v1/messages", system=text)["system"]
        assert [block["text"] for block in blocks] == [
            f"Customer: {name}\n{RULES}",
            "Today is 2026-03-04.",
        ]


def test_a_marker_ends_the_stable_text_and_another_a_history_that_follows_a_users_slot():
    moving, marker = Moving(kind="anthropic"), {"cache_control": {"type": "ephemeral"}}
    for name in NAMES[:3] * 3:
        turns = [user(name), ANSWER, user("b")]
        sent = moving.sent("/v1/messages", system=f"{RULES * 3}\nCustomer: {name}", messages=turns)
    assert sent["system"] == [
        {"type": "text", "text": RULES * 3, **marker},
        {"type": "text", "text": f"Customer: {name}"},
    ]
    assert sent["messages"][-1] == user([{"type": "text", "text": "b", **marker}])


def test_what_is_shared_holds_no_text():
    moving = Moving()
    moving.taught(CUSTOMER)
    (template,) = moving.planner.prefix.splitter.teams.get("a").templates
    shared = msgspec.to_builtins(template.snapshot("a"))
    assert set(json.dumps(shared[1:])) <= set('0123456789[]{}":, truefalse')
    assert msgspec.convert(shared, TemplateSnapshot).skeleton == template.skeleton


@pytest.mark.both_stores
def test_what_one_worker_learns_the_others_and_later_runs_adopt(serve, backend):
    def is_moved(gateway):
        return levers(gateway.chat(system=for_customer("Eve"))) == {"prefix": "moved"}

    first, second = serve(MOVE), serve(MOVE)
    for name in NAMES[:3]:
        first.chat(system=for_customer(name))
    taught = backend.last["messages"][0]["content"].partition(RULES)[0]
    assert eventually(lambda: is_moved(second))
    assert backend.last["messages"][0]["content"].partition(RULES)[0] == taught
    later = serve(MOVE)
    assert eventually(lambda: is_moved(later))


def test_workers_that_each_see_one_user_learn_the_template_together(serve):
    workers = [serve(MOVE) for _ in range(3)]

    def all_move():
        replies = [w.chat(system=for_customer(n)) for w, n in zip(workers, NAMES, strict=False)]
        time.sleep(0.2)
        return all(levers(reply) == {"prefix": "moved"} for reply in replies)

    assert eventually(all_move)


def test_a_damaged_entry_does_not_stop_the_sharing(serve, store):
    async def damage():
        async with open_store(Settings(**store)) as (opened, _):
            values = (b"", b"\xc1", msgspec.msgpack.encode(["a", 1]))
            entries = [Entry(TEMPLATES, f"x:{v!r}:1", v, time.time() + 60) for v in values]
            await opened.put_entries(entries)

    asyncio.run(damage())
    first, second = serve(MOVE), serve(MOVE)
    for name in NAMES[:3]:
        first.chat(system=for_customer(name))
    assert eventually(lambda: levers(second.chat(system=for_customer("Eve"))))


@pytest.mark.parametrize(
    ("rendered", "is_late"),
    [("<0><1><2><3><4>", True), ("<0><3><1><2><4>", False), ("<0><1><2><4>", False)],
)
def test_llama_cpps_template_decides_on_a_late_system_message(serve, backend, rendered, is_late):
    backend.routes["/apply-template"] = Reply({"prompt": rendered})
    gateway = serve(MOVE, kind="llamacpp")
    eventually(lambda: backend.calls("/apply-template"))

    def messages_sent():
        turns = [system(f"Now: 10:00\n{RULES}"), user("a"), ANSWER, user("b")]
        gateway.post("/v1/chat/completions", messages=turns)
        return len(backend.last["messages"])

    eventually(lambda: messages_sent() == 4 + is_late)
    assert messages_sent() == 4 + is_late
