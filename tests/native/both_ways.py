"""The compiled request path does what its source does. CI names this file, since it is slow."""

import json

import pytest

from tests.native.test_build import compiled, python


@compiled
@pytest.mark.parametrize("kind", ["requests", "replies"])
def test_a_value_of_an_odd_type_has_the_same_outcome_either_way(kind):
    runs = [python("-m", "tests.native.oddities", kind, GATEWAY_NATIVE=way) for way in "10"]
    native, interpreted = (json.loads(run.communicate()[0]) for run in runs)
    assert sum(isinstance(outcome, int) for outcome in interpreted.values()) > 3000
    assert [case for case, outcome in interpreted.items() if outcome == "failed"] == []
    assert [case for case, outcome in interpreted.items() if outcome != native[case]] == []
