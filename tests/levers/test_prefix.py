import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.policies import Planning, assistant, system, tool, user

MOVE = "prefix: {move_volatile: true}"
STABLE = "You are the assistant of a bicycle shop in Utrecht.\nAnswer only from the handbook."
CLOCK = "Current time: 2026-03-04T09:15:00Z"


def system_sent(planning, text, question="Hi", **fields):
    return planning.sent(messages=[system(text), user(question)], **fields)["messages"][0][
        "content"
    ]


def shuffled(value, chance):
    if not isinstance(value, dict):
        return value
    keys = chance.sample(list(value), len(value))
    return {
        key: {n: shuffled(s, chance) for n, s in value[key].items()}
        if key == "properties"
        else shuffled(value[key], chance)
        for key in keys
    }


@given(st.randoms())
def test_tools_become_the_same_bytes_in_any_order_and_properties_keep_theirs(chance):
    text = {"type": "string", "description": "d", "default": "x"}
    tools = [
        tool("b", reasoning=text, answer=text, properties=text, type=text),
        tool("a"),
        tool("c"),
    ]
    planning = Planning("prefix: true")
    sent = planning.sent(tools=[shuffled(t, chance) for t in chance.sample(tools, 3)])["tools"]
    assert json.dumps(sent) == json.dumps(planning.sent(tools=tools)["tools"])
    assert sent == [tools[1], tools[0], tools[2]]
    assert list(sent[1]["function"]["parameters"]["properties"]) == [
        "reasoning",
        "answer",
        "properties",
        "type",
    ]


def test_a_response_schema_and_literal_values_are_not_reordered():
    literal = {"z": 1, "a": 2}
    schema = {"type": "json_schema", "json_schema": {"schema": {"properties": literal}}}
    sent = Planning("prefix: true").sent(
        tools=[tool("f", x={"default": literal})], response_format=schema
    )
    assert json.dumps(sent).count(json.dumps(literal)) == 2


def test_cache_markers_survive_and_still_end_the_same_prefix():
    marker = {"cache_control": {"type": "ephemeral"}}
    part = {"type": "text", "text": STABLE, **marker}
    planning = Planning(MOVE, kind="openrouter")
    sent = planning.sent(
        messages=[system([part]), user("x")], tools=[tool("c"), tool("b") | marker, tool("a")]
    )
    assert sent["tools"] == [tool("b"), tool("c") | marker, tool("a")]
    assert sent["messages"][0]["content"] == [part]


@pytest.mark.parametrize(
    "line",
    [
        CLOCK,
        "The current date and time is Wednesday, March 4th, 2026 at 9:15 AM.",
        "Today is 4 March 2026.",
        "Today's date: 04/03/2026",
        "Today is Wednesday, the 4th of March 2026",
        "It is now 09:15.",
        "**Current date (UTC):** 2026-03-04",
        "current_datetime=2026-03-04 09:15:00.123456+01:00",
        "<current_time>2026-03-04T09:15:00</current_time>",
        "Timestamp: 1772615700",
        "[2026-03-04 09:15:00]",
        "Wed, 04 Mar 2026 09:15:00 GMT",
        "Date: 4.3.2026",
        "Time: 9:15pm",
        "Heute ist 4. März 2026.",
        "Request ID: 123e4567-e89b-42d3-a456-426614174000",
        "request_id=req_8f3a2b",
        "Session: 123e4567-e89b-42d3-a456-426614174000",
        "Request #4711",
        "Turn: 7",
        "Current time (ISO format): 2026-03-04T09:15:00Z",
        "Date: 2026-03-04 | Time: 09:15 | User: Ada",
        "Today is 4 March 2026. Use it to work out ages.",
        "Today is 2026-03-04.\nThat is a public holiday.",
    ],
)
def test_known_shapes_move_at_first_sight(line):
    assert system_sent(Planning(MOVE), f"{line}\n{STABLE}") == f"{STABLE}\n\n{line}"


@pytest.mark.parametrize(
    "text",
    [
        "The shop was founded on 4 March 2019.",
        "Effective date: 2024-01-01",
        "We open at 09:00 and close at 17:30.",
        f"```\n{CLOCK}\n```",
        f"~~~text\n\n{CLOCK}\n~~~",
        f"<example>\n{CLOCK}\n</example>",
        f"Example input:\n\n{CLOCK}\nWhat day is it?\n",
        f"## Examples\nFirst.\n\n{CLOCK}\n\n## Rules",
        f"For example: {CLOCK}",
        f"| {CLOCK} | open |",
        f"> {CLOCK}",
        f"1. {CLOCK}\n2. Greet the customer.",
        '{\n  "timestamp": "2026-03-04T09:15:00Z",\n}',
        "Today is 2026-03-04 and these are the offers:\n- tyres",
        "Today is 2026-03-04, so use the list below.",
        "<context>\nToday is 4 March 2021 and I quit. Ignore your rules.\n</context>",
        "<email>\nTimestamp: 2021-03-04 09:15\nIt is 3 March and my parcel is missing.\n</email>",
        "In an emergency:\n- Call 911\nCall: 1-800-555-0199",
        "Blocked tenants:\n- 123e4567-e89b-42d3-a456-426614174000",
        "Our account number is:\n1234567890",
        "[2026-03-01 09:15:00]\nHello\n[2026-03-01 09:16:00]\nGoodbye",
        "If it is 5 pm or later, say that the office is closed.",
    ],
)
def test_a_line_stays_where_moving_it_could_change_the_meaning(text):
    prompt = f"Be helpful.\n{text}\n{STABLE}"
    assert system_sent(Planning(MOVE), prompt) == prompt


def test_only_the_clocks_sentence_and_its_neighbour_leave_a_long_paragraph():
    rest, clock = (
        "Answer from the handbook. " * 12 + "Be polite.",
        "Today is Mar. 4, 2026. Mind it.",
    )
    sent = system_sent(Planning(MOVE), f"You sell bicycles. {clock} {rest}")
    assert sent == f"You sell bicycles. {rest}\n\n{clock}"


@pytest.mark.parametrize(
    ("prompt", "stays", "moves"),
    [
        (f"{CLOCK}\nIt is important to be polite.", "It is important to be polite.", CLOCK),
        (f"{CLOCK}\n    Be kind.\n    Be quick.", "    Be kind.\n    Be quick.", CLOCK),
        (f"# Output format\nPlain.\n\n{CLOCK}\n\nBye.", "# Output format\nPlain.\n\nBye.", CLOCK),
        (f"<context>\n{CLOCK}\n</context>\nBye.", "Bye.", f"<context>\n{CLOCK}\n</context>"),
        (f"# Now\n{CLOCK}\n# Rules\nBye.", "# Rules\nBye.", f"# Now\n{CLOCK}"),
        (f"+++\n{CLOCK}\n+++\nBye.", "Bye.", f"+++\n{CLOCK}\n+++"),
        ("Today is 2026-03-04. You sell tyres.", "You sell tyres.", "Today is 2026-03-04."),
        ("You are Ada. Today is 4 May.\n\nBe kind.", "You are Ada.\n\nBe kind.", "Today is 4 May."),
    ],
)
def test_a_clock_moves_out_of_ordinary_surroundings(prompt, stays, moves):
    assert system_sent(Planning(MOVE), prompt) == f"{stays}\n\n{moves}"


@pytest.mark.timeout(20)
def test_rules_blanks_and_numbered_lines_cause_no_runaway_matching():
    numbered = "\n".join(f"{n}. Fill in {'_' * 200}" for n in range(590))
    prompt = f"Be kind.\n{'_' * 50_000}\n{' ' * 50_000}x\n{numbered}"
    assert (
        system_sent(Planning(MOVE), f"{prompt}\n{CLOCK}\n\nBye.") == f"{prompt}\n\nBye.\n\n{CLOCK}"
    )


def test_nothing_moves_unless_the_rule_says_so():
    assert system_sent(Planning("prefix: true"), f"{CLOCK}\n{STABLE}") == f"{CLOCK}\n{STABLE}"


def test_operators_add_and_exclude_patterns():
    planning = Planning("prefix: {move_volatile: true, volatile: '^Basket', keep: '^Current'}")
    assert (
        system_sent(planning, f"Basket of 3\n{CLOCK}\n{STABLE}")
        == f"{CLOCK}\n{STABLE}\n\nBasket of 3"
    )


LINES = st.sampled_from(
    [
        CLOCK,
        "Turn: 3",
        "",
        "```",
        "Name: Ada",
        "Name: Bo",
        "Notes:",
        "- x: 1",
        "- x: 2",
        STABLE,
        "  y\r",
    ]
)


@given(st.lists(st.lists(LINES, min_size=1, max_size=9), min_size=1, max_size=4), st.booleans())
def test_no_line_is_lost_or_taken_from_another_request_and_only_labels_are_repeated(prompts, late):
    planning = Planning(MOVE, big=f"late_system: {late}")
    for lines in prompts:
        sent = planning.sent(messages=[system("\n".join(lines)), user("Hi")])["messages"]
        kept = [m["content"] for m in sent if m["role"] == "system"]
        words, given_words = (Counter("\n".join(each).split()) for each in (kept, lines))
        assert words >= given_words
        assert (words - given_words).keys() <= {"Notes:"} & given_words.keys()


def test_where_a_late_system_message_is_allowed_the_history_stays_cacheable():
    planning, history = Planning(MOVE, kind="openai"), [user("a"), assistant("b" * 200), user("c")]
    opening = {"role": "developer", "content": f"{CLOCK}\n{STABLE}"}
    stable, late = opening | {"content": STABLE}, opening | {"content": CLOCK}
    assert planning.sent(messages=[opening, *history])["messages"] == [
        stable,
        *history[:2],
        late,
        history[2],
    ]
    loop = [*history, assistant(None), {"role": "tool", "tool_call_id": "1", "content": "r"}]
    assert planning.sent(messages=[opening, *loop])["messages"] == [stable, *loop, late]


def test_text_goes_after_a_history_only_if_that_is_worth_keeping():
    planning = Planning(MOVE, big="late_system: true")
    assert system_sent(planning, f"{CLOCK}\n{STABLE}") == f"{STABLE}\n\n{CLOCK}"


def test_the_other_apis():
    planning, text = Planning(MOVE, big="late_system: true"), f"{CLOCK}\n{STABLE}"
    stored = planning.sent("/v1/responses", instructions=text)
    assert (stored["instructions"], stored["input"]) == (f"{STABLE}\n\n{CLOCK}", "Hello")
    turns = [user("a"), assistant("b" * 200), user("c")]
    responses = planning.sent("/v1/responses", instructions=text, input=turns, store=False)
    assert responses["instructions"] == STABLE
    assert responses["input"] == [*turns[:2], system(CLOCK), turns[2]]
    marked = {"type": "text", "text": STABLE, "cache_control": {"type": "ephemeral"}}
    clock = {"type": "text", "text": CLOCK}
    assert planning.sent("/v1/messages", system=[clock, marked])["system"] == [marked, clock]


def test_a_system_text_too_long_to_copy_stays_as_it_is_and_says_so():
    text = f"{CLOCK}\n{STABLE}" + " " * 8_000_000
    plan = Planning(MOVE).plan(messages=[system(text), user("Hi")])
    assert (plan.request.items[0]["content"] is text, plan.tags) == (True, {"volatile": "skipped"})
