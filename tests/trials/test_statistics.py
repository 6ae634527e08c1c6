import math
import random
from statistics import median

import pytest

from benchmarks.trial_verdicts import (
    AT_MARGIN,
    HARMFUL,
    HARMLESS,
    health_check,
    retry_loop,
    trial,
    trial_on,
    watch,
)
from gateway.trials import statistics
from gateway.trials.statistics import Scores


@pytest.mark.parametrize(
    ("lever", "state", "within"), [(HARMFUL, "stopped", 100), (HARMLESS, "passed", 500)]
)
def test_a_clear_case_gets_its_verdict_soon(lever, state, within):
    chance = random.Random(1)
    ends = [trial(lever, chance, 3000) for _ in range(40)]
    assert {end for end, _ in ends} == {state}
    assert median(pairs for _, pairs in ends) <= within


def test_at_the_margin_a_verdict_is_rare_though_every_pair_is_looked_at():
    chance = random.Random(1)
    states = [trial(AT_MARGIN, chance, 200)[0] for _ in range(100)]
    assert max(states.count("passed"), states.count("stopped")) <= 5


def test_the_watch_catches_a_turn_and_leaves_a_harmless_lever_alone():
    chance = random.Random(1)
    assert median(watch(HARMFUL, chance, 2000) for _ in range(20)) < 250
    assert watch(HARMLESS, chance, 10_000) == math.inf


@pytest.mark.parametrize("scores", [Scores(5, 90, 5), Scores(0, 400, 0), Scores(3, 60, 40)])
def test_the_interval_holds_the_gain_and_agrees_with_the_verdict(scores):
    low, high = statistics.lower_bound(scores), statistics.upper_bound(scores)
    assert low < scores.gain < high
    expected = "passed" if low > -0.05 else "stopped" if high < -0.05 else "running"
    assert statistics.verdict(scores, 0.05) == expected


def test_the_pairs_still_needed_bring_the_verdict():
    scores = Scores(5, 90, 5)
    needed = statistics.pairs_needed(scores, 0.05)
    assert statistics.verdict(scores.times(1 + needed / 100), 0.05) == "passed"
    assert statistics.verdict(scores.times(1 + needed / 120), 0.05) == "running"
    assert statistics.pairs_needed(Scores(0, 95, 5), 0.05) is None
    assert statistics.pairs_needed(Scores(), 0.05) is None


@pytest.mark.parametrize(
    ("traffic", "lever", "right"),
    [(health_check, HARMFUL, "stopped"), (retry_loop, HARMLESS, "passed")],
)
def test_one_repeated_request_does_not_turn_the_verdict(traffic, lever, right):
    def verdicts(by_conversation):
        pairs = (traffic(lever, random.Random(seed)) for seed in range(5))
        return {trial_on(each, 5000, by_conversation=by_conversation)[0] for each in pairs}

    assert verdicts(by_conversation=True) == {right}
    assert right not in verdicts(by_conversation=False)
