import pytest

from gateway.policy.catalog import CATALOG, OTHER_KEYS, switched_off
from gateway.policy.levers import Levers
from tests.support.policies import parse, policy_text

EVERYTHING = """
    max_tokens: 50, max_effort: low, brevity: true, route: {simple: small},
    trim: {max_input_tokens: 900, select: true}, speed: fast, verbosity: low,
    prefix: {move_volatile: true, keep_warm: true, cache_for: 1h},
    retrieval: {source: search, rerank: {backend: main}}, budget: {ttft: 1s}, cache: true,
    parallel_tools: true, reasoning_summary: true, moderation: {backend: main}, stream: require,
    hedge: true, fallback: [small]
"""


def test_every_key_of_a_rule_has_a_row_and_every_row_a_key():
    listed = {key.split(".")[0] for row in CATALOG.values() for key in (*row.keys, *row.settings)}
    assert listed | set(OTHER_KEYS) == set(Levers.model_fields)


@pytest.mark.parametrize("name", CATALOG)
def test_a_row_switches_off_its_own_lever_and_what_lies_within_it(name):
    levers = parse(policy_text(levers=EVERYTHING)).rules[0].levers
    assert all(row.is_on(levers) for row in CATALOG.values())
    without = switched_off(levers, [CATALOG[name]])
    within = {"prefix": {"moved-lines", "keep-warm", "cache-for"}, "retrieval": {"rerank"}}
    within = within.get(name, set())
    assert {other for other, row in CATALOG.items() if not row.is_on(without)} == {name, *within}
