"""An edit keeps a policy's comments, and its meaning in every environment, or is refused."""

import re

import pytest

from gateway.policy.editor import EditError, PolicyText
from gateway.policy.file import PolicyFile
from gateway.policy.keys import with_key
from gateway.policy.team_rule import REMOVE, diff_for_team, set_for_team
from gateway.settings import Settings
from tests.support.policies import parse

HEAD = "version: 1\nbackends: {main: {url: 'http://host'}}\n"
MODELS = "models: {big: {}, small: {}}\n"
TEAMS = "teams: {a: {keys: key-a}, b: {keys: key-b}}\n"
CAP = {"max_tokens": 450}


@pytest.fixture
def opened(tmp_path):
    def open_policy(text):
        sections = (part for part in (MODELS, TEAMS) if not re.search(f"^{part[:5]}", text, re.M))
        (path := tmp_path / "policy.yaml").write_text(HEAD + "".join(sections) + text)
        return PolicyFile(path, Settings())

    return open_policy


def edit(file, levers, team="a", index=0):
    return set_for_team(file, file.policy.rules[index], team, levers).text.text


def levers_of(text, team, model="big", **environ):
    policy = parse(text, **environ)
    return policy.rule_for(team, policy.model(model)).levers


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("keys: [\n  x,  # bob\n  y  # al\n]", "keys: [\n  x,  # bob\n  y,  # al\n  new\n]"),
        ("keys: [\n  y,  # al\n]", "keys: [\n  y,  # al\n  new,\n]"),
        ("keys: [x,\n       y]  # al", "keys: [x,\n       y,  # al\n       new]"),
        ("keys: [y]  # al", "keys: [y,  # al\n       new]"),
        ("keys: y  # al", "keys: [y,  # al\n       new]"),
        ("keys: ['y # z']", "keys: ['y # z', new]"),
        (
            "keys:  # ours\n- y  # al\n  # left\n# end",
            "keys:  # ours\n- y  # al\n  # left\n- new\n# end",
        ),
        ("keys: []", "keys: [new]"),
        ("keys: []  # leaked", "keys: [new]  # leaked"),
        ("keys: [  # leaked\n  # y\n]", "keys: [new]  # leaked\n  # y"),
        ("keys:", "keys: [new]"),
        ("keys:  # leaked\n  # - y", "keys: [new]  # leaked\n  # - y"),
        ("keys: Null", "keys: [new]"),
        ("{keys: , priority: batch}", "{keys: [new] , priority: batch}"),
        ("{keys: [y]}  # the team", "{keys: [y, new]}  # the team"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_key_is_added_and_each_comment_stays(before, after, newline):
    def team(text):
        body = text.replace("\n", "\n    ")
        return f"teams:\n  a:\n    {body}\n  b: {{keys: z}}\n".replace("\n", newline)

    assert PolicyText(team(before)).insert(("teams", "a", "keys"), None, "new").text == team(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("admin_keys:  # none\n", "admin_keys:  # none\n  - new\n"),
        ("admin_keys: []  # none\n", "admin_keys:  # none\n  - new\n"),
        ("admin_keys: y  # al\n", "admin_keys: [y,  # al\n             new]\n"),
    ],
)
def test_an_admins_key(before, after):
    assert PolicyText(before).insert(("admin_keys",), None, "new").text == after


def test_a_key_goes_to_nobody_who_shares_the_list(opened):
    file = opened("teams:\n  a:\n    keys: &ours\n      - key-a  # al\nadmin_keys: *ours\n")
    policy = file.compile(with_key(file.text, "a", "new", None))
    assert [policy.identify(key).is_admin for key in (b"key-a", b"new")] == [True, False]


def test_a_team_that_a_variable_may_name_gets_no_second_entry(opened):
    file = opened("teams:\n  ${TEAM:-a}: {keys: key-a}\n  b: {keys: key-b}\n")
    for team in ("a", "c"):
        with pytest.raises(EditError, match="variable TEAM"):
            with_key(file.text, team, "new", None)
    assert file.compile(with_key(file.text, "b", "new", None)).identify(b"new").team == "b"


def test_a_change_to_any_other_part_is_caught(opened):
    file = opened("rules: [{name: r, max_tokens: 9}]\n")
    for path, value, part in (
        (("rules", 0, "max_tokens"), 8, "rules.r"),
        (("rules", 0, "match"), {"team": "a"}, "rules.r.match"),
        (("teams", "b", "keys"), "other", "teams.b.keys"),
        (("admin_keys",), ["key-b"], "admin_keys"),
    ):
        with pytest.raises(EditError, match=f"also change {part},"):
            file.verify(file.text.set(path, value), [("teams", "a", "keys")])


RETRIEVAL = "sources: {s: {kind: http, url: 'http://host'}}\ndefaults: {retrieval: {source: s, %s}}"


@pytest.mark.parametrize(
    ("text", "levers"),
    [
        ("rules: [{max_tokens: ${V:-4000}}]", CAP),
        ("rules: [{Max-Tokens: '${V:-4}000'}]", CAP),
        ("defaults: {max_tokens: ${V:-false}}", CAP),
        ("defaults: {max_tokens: ${V:-4000}}\nrules: [{name: r}]", CAP),
        ("x-c: &c {max_tokens: ${V:-4000}}\nrules: [{<<: *c}]", CAP),
        ("x-c: &c ${V:-4000}\nrules: [{max_tokens: *c}]", CAP),
        ("rules: [{max_tokens: ${V:-4000}}]", {"max_structured_tokens": 4000}),
        ("rules: [{max_structured_tokens: ${V:-4000}}]", CAP),
        ("rules: [{${V:-max_structured_tokens}: 4000}]", CAP),
        ("rules: [{mode: ${V:-enforce}}]", CAP),
        ("rules: [{prefix: ${V:-true}}]", {"prefix": {"move_volatile": True}}),
        ("defaults: {prefix: ${V:-false}}", {"prefix": {"move_volatile": True}}),
        ("rules: [{max_effort: ${V:-high}}]", {"trial": {"control": {"max_effort": "high"}}}),
        ("rules: [{max_tokens: 9, trial: {max_loss: ${V:-5%}}}]", {"trial": {"share": "10%"}}),
        (
            "rules: [{max_tokens: 9, trial: {control: {max_tokens: ${V:-99}}}}]",
            {"trial": REMOVE, "max_tokens": 99},
        ),
        (RETRIEVAL % "top_k: ${V:-4}", {"retrieval": {"candidates": 10}}),
        (RETRIEVAL % "rerank: {backend: main, model: ${V:-m}}", {"retrieval": {"rerank": False}}),
        ("rules: [{match: {team: ${V:-a}}}]", CAP),
        ("rules: [{match: {team: [a, ${V:-b}]}}]", CAP),
        ("rules: [{name: ${V:-r}}]", CAP),
        ("rules: [{match: {model: big}}, {match: {model: ${V:-big}}}]", CAP),
        ("teams: {${V:-a}: {keys: key-a}}", CAP),
        ("models: {big: {}, ${V:-small}: {}}", {"route": {"simple": "small"}}),
    ],
)
def test_an_edit_that_rests_on_a_variable_is_refused(opened, text, levers):
    with pytest.raises(EditError, match="the variable V,"):
        edit(opened(text), levers)


def test_other_variables_stay_variables_in_a_copy(opened):
    file = opened(
        "defaults: {max_tokens: ${CAP:-4000}}\n"
        "rules:\n- match: {model: ${MODEL:-big}}\n  max_tokens: 900\n  timeout: ${WAIT:-9}s\n"
        "  brevity: Costs $${PRICE}\n"
    )
    text, server = edit(file, CAP), {"MODEL": "small", "WAIT": "3", "CAP": "50"}
    own = levers_of(text, "a", "small", **server)
    assert (own.max_tokens, own.timeout, own.brevity) == (450, 3, "Costs ${PRICE}")
    assert levers_of(text, "a", "big", **server).max_tokens == 50
    assert levers_of(text, "b", "small", **server).max_tokens == 900


def test_a_rule_that_others_reach_only_in_another_environment_is_copied(opened):
    file = opened("rules: [{match: {team: b, model: '${MODEL:-*}'}}, {max_tokens: 900}]")
    text = edit(file, CAP, index=1)
    assert [levers_of(text, team, MODEL="small").max_tokens for team in "ab"] == [450, 900]


TRIED = "route: {simple: small}, trial: {share: 10%}"
FINISH = {"trial": REMOVE, "route": REMOVE, "prefix": {"move_volatile": REMOVE}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"[{{name: r, {TRIED}, timeout: 9s}}]", "[{name: r, timeout: 9s}]"),
        (f"[{{{TRIED}}}]", "[{}]"),
        ("[{prefix: {move_volatile: true}}]", "[{prefix: {}}]"),
        ("[{prefix: true}]", "[{prefix: true}]"),
        ("\n- route:\n    simple: small\n  name: r\n  trial: true", "\n- name: r"),
        (
            "\n- name: r\n  Route: {simple: ${SMALL:-small}}\n  timeout: 9s",
            "\n- name: r\n  timeout: 9s",
        ),
        (
            "\n- name: r  # ours\n  route:  # why\n    simple: small  # how\n  timeout: 9s",
            "\n- name: r  # ours\n  # why\n  # how\n  timeout: 9s",
        ),
        (
            "\n- {name: r,  # ours\n   route: {simple: small}  # why\n  }",
            "\n- {name: r  # ours\n   # why\n  }",
        ),
    ],
)
def test_keys_are_removed_and_nothing_else(opened, before, after):
    file = opened(f"rules: {before}\n")
    assert edit(file, FINISH, None) == file.text.text.replace(before, after)


@pytest.mark.parametrize(
    "rules",
    [
        f"[{{{TRIED}, timeout: 9s}}]",
        f"[{{<<: &t {{{TRIED}, timeout: 9s}}, match: {{team: a}}}}, *t]",
        f"[&t {{{TRIED}, timeout: 9s, match: {{team: a}}}}, {{<<: *t, match: {{team: b}}}}]",
        "[{<<: [*x], route: {simple: big}, match: {team: a}}, *x]",
        "[*x]",
    ],
)
def test_a_removed_key_is_inherited_again_by_that_team_alone(opened, rules):
    file = opened(
        f"x-x: &x {{{TRIED}, timeout: 9s}}\n"
        f"defaults: {{route: {{simple_effort: low}}}}\nrules: {rules}"
    )
    text = edit(file, FINISH)
    own = levers_of(text, "a")
    assert (own.trial, own.route.simple, own.route.simple_effort, own.timeout) == (
        None,
        None,
        "low",
        9,
    )
    assert levers_of(text, "b") == levers_of(file.text.text, "b")


def test_a_key_is_removed_from_within_a_trial(opened):
    file = opened("rules: [{max_tokens: 9, trial: {share: 10%, promote: true}}]")
    assert edit(file, {"trial": {"promote": REMOVE}}, None).endswith("trial: {share: 10%}}]")


def test_with_nothing_to_remove_a_team_gets_no_copy(opened):
    for text in ("rules: [{name: r}]", f"defaults: {{{TRIED}}}"):
        file = opened(text)
        rule = file.policy.rules[0]
        assert set_for_team(file, rule, "a", FINISH) == (file.text, rule.name)


def test_with_no_team_the_last_rule_is_the_defaults(opened):
    file = opened(f"defaults: {{{TRIED}, moderation: {{backend: main, model: 'x://secret'}}}}\n")
    text, name = set_for_team(file, file.policy.rules[-1], None, FINISH | {"hedge": False})
    assert (name, text.text.splitlines()[-1]) == (
        "default",
        "defaults: {moderation: {backend: main, model: 'x://secret'}, hedge: false}",
    )
    diff = diff_for_team(file.text, text, None, "policy.yaml")
    assert "+defaults: {moderation: {backend: main, model: ...}, hedge: false}" in diff
