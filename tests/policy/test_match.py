"""The keys of `match`: how they are read and hashed, and what `gateway check` says of them."""

import itertools
import random
from types import SimpleNamespace

import pytest
import yaml

from gateway.policy.problems import PolicyError
from tests.support.policies import parse, policy_text


def with_rules(*rules, defaults=""):
    listed = ", ".join(f"{{name: r{n}, {rule}}}" for n, rule in enumerate(rules))
    rest = yaml.safe_load(policy_text())
    del rest["rules"]
    return parse(f"{yaml.safe_dump(rest)}defaults: {{{defaults}}}\nrules: [{listed}]\n")


def facts(label=None, api="chat", tools=False, structured=False, input_tokens=10, app=None):
    known = {"label": label, "api": api, "tools": tools, "structured": structured}
    return SimpleNamespace(
        **known, input_tokens=input_tokens, has_header=lambda wanted: wanted.accepts(app)
    )


@pytest.mark.parametrize(
    ("match", "matching", "other"),
    [
        ("label: no", {"label": "no"}, {"label": "False"}),
        ("label: [4.10, 'pay-*']", {"label": "4.10"}, {"label": "4.1"}),
        ("label: '*'", {"label": "any"}, {}),
        ("label: 'cafe\u0301\u00a0menu'", {"label": "caf\u00e9 menu"}, {}),
        ("API: Responses", {"api": "responses"}, {}),
        ("api: [messages, 'comp*']", {"api": "completions"}, {}),
        ("tools: yes", {"tools": True}, {}),
        ("structured: 'False'", {}, {"structured": True}),
        ("input-tokens: {under: '2,000'}", {"input_tokens": 1999}, {"input_tokens": 2000}),
        ("input_tokens: {over: 2000}", {"input_tokens": 2000}, {"input_tokens": 1999}),
        ("headers: {X-App: 'ios-*'}", {"app": "ios-17"}, {"app": "IOS-17"}),
        ("headers: {x-app: [1, true]}", {"app": "true"}, {}),
        ("label: x, tools: true", {"label": "x", "tools": True}, {"label": "x"}),
    ],
)
def test_each_key_tells_two_requests_apart(match, matching, other):
    policy = with_rules(f"match: {{{match}}}")
    chosen = [policy.rule_for("a", policy.model("big"), facts(**f)) for f in (matching, other)]
    assert [rule.name for rule in chosen] == ["r0", "default"]
    assert (policy.warnings, policy.hash != with_rules("match: {}").hash) == ((), True)


@pytest.mark.parametrize(
    ("match", "said"),
    [
        ("api: respones", "did you mean 'responses'?"),
        ("label: ", "has no value"),
        ("label: []", "has no value"),
        ("tools: ", "has no value"),
        ("tools: some", "true or false"),
        ("input_tokens: 2000", "as in {under: 2000}"),
        ("input_tokens: {}", "as in {under: 2000}"),
        ("input_tokens: {over: 9, under: 9}", "can never hold"),
        ("headers: {x-app: }", "has no value"),
        ("headers: {X-App: a, x-app: b}", "duplicate key"),
        ("headers: {'x app': a}", "letters, digits"),
        ("headers: {Authorization: 'Bearer *'}", "holds a secret"),
        ("headers: {content-encoding: gzip}", "how the body travels"),
    ],
)
def test_a_slip_is_refused_with_its_cause(match, said):
    with pytest.raises(PolicyError) as raised:
        with_rules(f"match: {{{match}}}")
    assert said in str(raised.value)


def test_spelling_does_not_change_the_hash_and_a_value_does():
    spellings = ("api: Chat, headers: {X-App: a}", "headers: {x-app: [a]}, api: [chat]")
    others = ("api: chat, headers: {x-app: b}", "tools: false", "tools: true")
    assert len({with_rules(f"match: {{{match}}}").hash for match in spellings}) == 1
    assert len({with_rules(f"match: {{{m}}}").hash for m in (spellings[0], *others)}) == 4


@pytest.mark.parametrize(
    ("first", "second", "is_covered"),
    [
        ("team: a, label: x", "team: a", False),
        ("team: a", "team: a, label: x", True),
        ("label: 'x*'", "label: [x1, x2], tools: true", True),
        ("label: '*'", "team: a", False),
        ("api: '*'", "team: a", True),
        ("input_tokens: {under: 50}", "input_tokens: {over: 5, under: 50}", True),
        ("input_tokens: {under: 50}", "input_tokens: {under: 51}", False),
        ("headers: {x-app: '*'}", "headers: {x-app: ios, x-b: c}", True),
        ("headers: {x-app: '*'}", "headers: {x-b: c}", False),
    ],
)
def test_a_rule_is_unreachable_only_behind_one_that_asks_for_less(first, second, is_covered):
    warnings = with_rules(f"match: {{{first}}}", f"match: {{{second}}}").warnings
    assert ["'r0' comes first" in warning.message for warning in warnings] == [True] * is_covered


def test_no_rule_that_a_request_can_reach_is_called_unreachable():
    choices = [
        ["label: x", "label: 'x*'", "label: [x, y]"],
        ["api: chat", "api: [chat, messages]"],
        ["tools: true", "tools: false"],
        ["input_tokens: {under: 20}", "input_tokens: {over: 20}", "input_tokens: {under: 40}"],
        ["headers: {x-app: i}", "headers: {x-app: '*'}"],
    ]
    values = ((None, "x", "x1", "y"), ("chat", "messages"), (True, False), (False,), (10, 30, 50))
    requests = [facts(*each) for each in itertools.product(*values, (None, "i", "j"))]
    chance, warned = random.Random(0), 0
    for _ in range(15):
        matches = [map(chance.choice, chance.sample(choices, 2)) for _ in range(8)]
        policy = with_rules(*(f"match: {{{', '.join(match)}}}" for match in matches))
        reached = {policy.rule_for("a", policy.model("big"), each).name for each in requests}
        unreachable = {warning.message.split("'")[1] for warning in policy.warnings}
        assert not reached & unreachable
        warned += len(unreachable)
    assert warned


CAP = "max_tokens: 400, max_structured_tokens: 900"
CHECKED = "moderation: {backend: main, output: true}"


@pytest.mark.parametrize(
    ("defaults", "rule", "said"),
    [
        (CAP, "match: {label: x}, max_tokens: 500", "can escape the cap of the defaults"),
        (CAP, "match: {team: a, headers: {x-a: b}}, max_tokens: false", "chooses its headers.x-a"),
        (CAP, "match: {tools: true}, max_structured_tokens: 901", "escape the cap"),
        (f"{CAP}, {CHECKED}", "match: {label: x}, mode: observe", None),
        (CHECKED, "match: {team: a, label: x}, moderation: false", "escape moderation"),
        (CHECKED, "match: {api: completions}, moderation: false", "escape moderation"),
        ("", f"match: {{label: x}}, {CHECKED}", "leaves out its label escapes moderation"),
        (CAP, "match: {label: x}, max_tokens: 50", None),
        (CAP, "match: {structured: true}, max_tokens: 500", None),
        (CAP, "match: {team: a}, max_tokens: 500", None),
        (CHECKED, "match: {label: x}, moderation: {timeout: 1s}", None),
    ],
)
def test_a_way_round_a_guard_that_the_operator_has_given_is_a_note_and_no_warning(
    defaults, rule, said
):
    policy = with_rules(rule, defaults=defaults)
    notes = [note.message for note in policy.notes if "escape" in note.message]
    assert ([said in note for note in notes], policy.warnings) == ([True] * bool(said), ())


@pytest.mark.parametrize(
    ("defaults", "rule"),
    [
        (CHECKED, "match: {label: x}, moderation: false"),
        (CHECKED, "match: {team: '*', label: x}, moderation: false"),
        (CHECKED, "match: {model: big, headers: {x-a: b}}, moderation: false"),
        (CHECKED, "match: {tools: true}, moderation: false"),
        (CHECKED, "match: {input_tokens: {over: 900}}, moderation: false"),
        (CHECKED, "match: {label: x}, moderation: {output: false}"),
        (CHECKED, "match: {label: x}, moderation: {ignore: hate}"),
        (CHECKED, "match: {label: x}, moderation: {skip: system}"),
        (CHECKED, "match: {label: x}, moderation: {on_error: allow}"),
        (CHECKED, "match: {label: x}, moderation: {thresholds: {hate: 1}}"),
        (CHECKED, "match: {label: x}, moderation: {model: lenient}"),
        (CAP, "match: {label: x}, max_tokens: false"),
        (CAP, "match: {label: x}, trial: {levers: cap}"),
    ],
)
def test_a_way_out_for_every_team_is_refused_until_the_rule_names_its_teams(defaults, rule):
    with pytest.raises(PolicyError, match=r"rules\[0\].match: .*under match\.team"):
        with_rules(rule, defaults=defaults)
    with_rules(rule.replace("team: '*', ", "").replace("{", "{team: a, ", 1), defaults=defaults)


def test_a_rule_may_not_hide_a_later_ones_moderation_by_saying_nothing():
    later = f"match: {{team: a}}, {CHECKED}"
    with pytest.raises(PolicyError, match=r"escape moderation of rule 'r1'.*`moderation: false`"):
        with_rules("match: {team: a, label: x}, brevity: true", later)
    with_rules("match: {team: a, label: x}, moderation: false", later)


def test_the_note_is_about_the_rule_that_the_team_would_otherwise_get():
    capped = f"match: {{team: b, model: 'gpt-*'}}, {CAP}"
    (note,) = with_rules("match: {team: b, label: x}", capped).notes
    assert "by rule 'r0' any client of team 'b' can escape the cap of rule 'r1'" in note.message
    assert with_rules(capped, "match: {label: x}").notes == ()
    assert with_rules("match: {team: a, label: x}", capped).notes == ()
