"""A rule that extends another."""

import pytest

from gateway.policy.problems import PolicyError
from gateway.proxy.matching import facts_of
from gateway.wire.chat.request import ChatRequest
from tests.support.gateway import HELLO
from tests.support.policies import parse, policy_text

SOURCE = "{name: wide, match: {team: a, label: 'in-*'}, max_tokens: 90, moderation: false}"


def policy_with(rule):
    sections = f"{{defaults: {{moderation: {{backend: main}}}}, rules: [{rule}, {SOURCE}]}}"
    return parse(policy_text(extra=sections))


def rule_for(policy, team, label):
    facts = facts_of(ChatRequest({"messages": HELLO}), {b"x-gateway-label": label.encode()})
    return policy.rule_for(team, policy.models["big"], facts)


def test_it_inherits_the_levers_and_takes_only_what_both_match():
    match = "{team: [a, b], label: [in-shop, public]}"
    policy = policy_with(f"{{name: narrow, extends: wide, match: {match}, brevity: true}}")
    levers = rule_for(policy, "a", "in-shop").levers
    assert (levers.max_tokens, levers.structured_cap, levers.moderation) == (90, 16_384, None)
    assert levers.brevity
    others = [("a", "in-bank"), ("a", "public"), ("b", "in-shop")]
    assert [rule_for(policy, *each).name for each in others] == ["wide", "default", "default"]


@pytest.mark.parametrize(("name", "said"), [("wdie", "did you mean 'wide'"), ("narrow", "wide")])
def test_it_must_name_a_rule_below_it(name, said):
    with pytest.raises(PolicyError, match=f"no rule below this one is called '{name}'.*{said}"):
        policy_with(f"{{name: narrow, extends: {name}, match: {{team: a}}}}")
