"""However a policy is laid out, an edit does what the same edit does to its plain data."""

import copy
import itertools
import json
import random
import re

import pytest

from gateway.policy.file import PolicyFile
from gateway.policy.keys import with_key
from gateway.policy.team_rule import REMOVE, set_for_team
from gateway.settings import Settings
from tests.support.policies import parse

SEEDS = 60
SERVER = {"WAIT": "3", "MODEL": "small", "KEY": "other"}  # the shell has none of them
LEVERS = {
    "max_tokens": [900, 900, 4000],
    "timeout": ["${WAIT:-9}s", "20s"],
    "brevity": ["Short # and, plain", True],
    "prefix": [True, {"move_volatile": True}, {"markers": False, "move_volatile": True}],
    "route": [{"simple": "small"}],
    "fallback": [["small"], "small"],
}
MATCHES = [
    {"team": "a"},
    {"team": "b"},
    {"team": ["a", "b"]},
    {"model": "big"},
    {"team": ["b", "c"], "model": "${MODEL:-tiny}"},
]
EDITS = [
    {"max_tokens": 450, "max_structured_tokens": 2000},
    {"max_effort": "low", "trial": {"levers": ["effort"], "share": "50%"}},
    {"prefix": {"move_volatile": True}, "route": False},
    {"trial": REMOVE, "route": REMOVE, "prefix": {"move_volatile": REMOVE}},
    {"trial": REMOVE, "max_tokens": REMOVE, "timeout": REMOVE, "fallback": REMOVE},
]


def random_policy(dice):
    def levers():
        names = dice.sample(list(LEVERS), dice.randint(0, 4))
        return {name: dice.choice(LEVERS[name]) for name in names}

    common, rules = levers(), []
    for number in range(dice.randint(0, 4)):
        rule = dice.choice([{}, {"name": f"r{number}"}])
        rule |= dice.choice([{}, *({"match": match} for match in MATCHES)])
        rule |= dice.choice([common, levers(), common | levers()])
        if "route" in rule and dice.random() < 0.5:
            rule["trial"] = {"share": "10%", "promote": True}
        rules.append(rule)
    keys = {
        "a": ["key-a", "${KEY:-key-a2}"],
        "b": dice.choice(["key-b", ["key-b"]]),
        "c": ["key-c"],
    }
    policy = {
        "version": 1,
        "backends": {"main": {"url": "http://host"}},
        "models": {"big": {}, "small": {}},
        "x-common": common,
    }
    rest = [
        ("teams", {team: {"keys": own} for team, own in keys.items()}),
        ("admin_keys", dice.choice([keys["b"], keys["c"], []])),
        ("defaults", dice.choice([common, levers()])),
        ("rules", rules),
    ]
    return policy | dict(dice.sample(rest, len(rest)))


class Layout:
    """Writes data as YAML in a random mix of styles, with anchors, merges and comments."""

    def __init__(self, dice):
        self.dice, self.anchors, self.numbers = dice, [], itertools.count()
        self.step = dice.choice([2, 4])

    def text(self, data):
        text = self.block(data, 0).lstrip("\n") + self.dice.choice(["", "\n", "\n# end\n"])
        text = self.dice.choice(["", "\ufeff", "---\n"]) + text
        return text.replace("\n", self.dice.choice(["\n", "\r\n"]))

    def maybe(self, chance):
        return self.dice.random() < chance

    def comment(self):
        return f"  # note {next(self.numbers)}" if self.maybe(0.3) else ""

    def line(self, indent):
        above = self.comment().strip() if self.maybe(0.3) else ""
        return (f"\n{' ' * indent}{above}" if above else "") + "\n" + " " * indent

    def entries(self, data):
        if isinstance(data, list):
            return [(None, item) for item in data]
        for name, shared in self.anchors:
            is_part = isinstance(shared, dict) and shared and shared.keys() <= data.keys()
            if is_part and self.maybe(0.7):
                own = [(key, value) for key, value in data.items() if shared.get(key) != value]
                return [("<<", Alias(name)), *own]
        return list(data.items())

    def value(self, data, indent, *, in_flow):
        """What follows a colon or a dash. In a block it includes the comment of its line."""
        end = (lambda: "") if in_flow else self.comment
        same = [name for name, shared in self.anchors if repr(shared) == repr(data)]
        if isinstance(data, Alias) or (same and self.maybe(0.7)):
            return f" *{data if isinstance(data, Alias) else same[0]}{end()}"
        anchor = f" &n{next(self.numbers)}" if self.maybe(0.4) else ""
        if not isinstance(data, dict | list):
            is_plain = not re.search("[#,]", str(data)) and self.maybe(0.7)
            text = f" {data if is_plain else json.dumps(data)}{end()}"
        elif in_flow or not data or self.maybe(0.35):
            text = f" {self.flow(data, indent + self.step)}{end()}"
        else:
            is_flush = isinstance(data, list) and self.maybe(0.5)
            text = self.comment() + self.block(data, indent + self.step * (not is_flush))
        if anchor:
            self.anchors.append((anchor[2:], data))
        return anchor + text

    def block(self, data, indent):
        text = ""
        for key, inner in self.entries(data):
            start, value = self.line(indent), self.value(inner, indent, in_flow=False)
            if key is None and re.match(r"\n *[^ #]", value):
                value = value[indent + 2 :]  # the first key stands beside the dash
            text += f"{start}{f'{key}:' if key else '-'}{value}"
        return text

    def flow(self, data, indent):
        opener, closer = "[]" if isinstance(data, list) else "{}"
        parts = [
            (f"{key}: " if key else "") + self.value(inner, indent, in_flow=True).lstrip()
            for key, inner in self.entries(data)
        ]
        if self.maybe(0.6):
            return opener + ", ".join(parts) + closer
        text = opener
        for place, part in enumerate(parts, 1):
            comma = "," if place < len(parts) or self.maybe(0.5) else ""
            text += f"{self.comment()}{self.line(indent)}{part}{comma}"
        return text + (self.comment() + self.line(indent) if self.maybe(0.6) else "") + closer


class Alias(str):
    pass


def merged(section, levers):
    section = dict(section) if isinstance(section, dict) else {}
    for key, value in levers.items():
        if value is REMOVE:
            section.pop(key, None)
        elif not isinstance(value, dict) or key == "trial":
            section[key] = value
        elif isinstance(section.get(key), dict) or REMOVE not in value.values():
            section[key] = merged(section.get(key), value)
    return section


def meaning(text, environ):
    policy = parse(text, **environ)
    rules = {
        (team, model): policy.rule_for(team, policy.model(model))
        for team in policy.teams
        for model in ("big", "small")
    }
    return policy.callers, {at: (rule.name, rule.levers) for at, rule in rules.items()}


def assert_comments_stay(before, after):
    assert re.findall(r"# note \d+", after) == re.findall(r"# note \d+", before)
    assert not re.search(r"[^[]new-key[], ]*#", after)
    assert after.startswith("\ufeff") == before.startswith("\ufeff")
    assert "\r" not in before or "\n" not in after.replace("\r\n", "")


@pytest.fixture(params=range(SEEDS))
def case(request, tmp_path):
    dice = random.Random(request.param)
    data = random_policy(dice)
    (path := tmp_path / "policy.yaml").write_bytes(Layout(dice).text(data).encode())
    return dice, data, PolicyFile(path, Settings())


def test_a_key(case):
    dice, data, file = case
    team = dice.choice(["a", "b", "c", "new", None])
    after, expected = with_key(file.text, team, "new-key", None).text, copy.deepcopy(data)
    holder = expected["teams"].setdefault(team, {"keys": []}) if team else expected
    name = "keys" if team else "admin_keys"
    holder[name] = [*([holder[name]] if isinstance(holder[name], str) else holder[name]), "new-key"]
    assert meaning(after, SERVER) == meaning(json.dumps(expected), SERVER)
    assert_comments_stay(file.text.text, after)


def test_levers(case):
    dice, data, file = case
    team, levers = dice.choice(["a", "b", None]), dice.choice(EDITS)
    rule = file.policy.rule_for(team or "c", file.policy.model(dice.choice(["big", "small"])))
    index = file.policy.rules.index(rule)
    text, name = set_for_team(file, rule, team, levers)
    for_all = copy.deepcopy(data)
    if index < len(data["rules"]):
        for_all["rules"][index] = merged(data["rules"][index], levers)
    elif team:
        for_all["rules"].append(merged({}, levers))
    else:
        for_all["defaults"] = merged(data["defaults"], levers)
    for environ in ({}, SERVER):
        (callers, was), (_, changed), (new_callers, now) = (
            meaning(each, environ) for each in (json.dumps(data), json.dumps(for_all), text.text)
        )
        assert new_callers == callers
        for at, (old_name, _) in was.items():
            if team is None:
                assert now[at] == changed[at]
            elif at[0] == team and old_name == rule.name:
                assert now[at] == (name, changed[at][1])
            else:
                assert now[at] == was[at]
    assert_comments_stay(file.text.text, text.text)
