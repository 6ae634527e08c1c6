"""The search itself, on simulated teams, with the real policy file and the trials' statistics."""

import random
from dataclasses import replace

import msgspec
import pytest

from benchmarks.rig import teams
from benchmarks.rig.tuned_world import POLICY
from benchmarks.tune_teams import MAX_LOSS, World, tune
from gateway.lab.tune import shares, verdicts
from gateway.lab.tune.kinds import Part, parts_of
from gateway.lab.tune.planning import add_kinds
from gateway.lab.tune.search import Search
from gateway.reports.tuning import Tuning
from gateway.wire.chat.request import ChatRequest
from gateway.wire.features import template_marks
from tests.support.gateway import levers
from tests.support.policies import assistant, system, user
from tests.support.records import record

HARMFUL = dict.fromkeys(("prefix", "terse", "medium", "low", "none", "simple", "hard"), 0.3)
THINKER = teams.Kind("plan", 1, 200, False, 800, 20, 0, 0, 0, HARMFUL | {"low": 0, "medium": 0})


def begun(folder, kinds, policy=POLICY):
    world = World(kinds, folder, 1)
    world.path.write_text(policy)
    tuning, file = Tuning("default", "total", MAX_LOSS, 10**8, None, "", 1), world.file()
    records = [world.record() for _ in range(300)]
    add_kinds(tuning, file.policy, records, file.policy.models["small"])
    return world, Search(tuning, "big", world, lambda: world.requests)


def run(world, search, steps=1000):
    for _ in range(steps):
        if search.step(world.file()):
            return True
        world.serve(world.file(), 100)
    return False


def rules_of(world):
    return {rule.name: rule for rule in world.file().policy.rules}


def test_it_finds_the_lowest_effort_that_holds(tmp_path):
    world, search = begun(tmp_path, [THINKER])
    assert run(world, search)
    kept = rules_of(world)["tuned-default-plan"].levers
    assert (kept.max_effort, kept.route, kept.trial.share, world.wrong) == ("low", None, 0.1, 0)


def test_losses_that_are_each_small_do_not_add_up():
    losses = HARMFUL | {"low": 0.025, "medium": 0.025, "terse": 0.03, "prefix": 0.03}
    kind = replace(THINKER, input=20_000, is_volatile=True, output=600, losses=losses)
    result = tune([kind], 1, budget=10**9)
    assert (result.gain > 0.1, result.loss <= MAX_LOSS, result.most_unproved) == (True, True, 0.1)


@pytest.mark.parametrize("seed", teams.NOTHING_TO_GAIN)
def test_with_nothing_to_gain_nothing_changes(seed):
    result = tune(teams.team(seed), seed)
    assert (result.is_unchanged, result.wrong) == (True, 0)


def test_the_risks_and_the_kinds_losses_add_up_to_no_more_than_their_bounds(tmp_path):
    assert 0.04 < sum(map(verdicts.risk_of, range(1, 10_000))) < verdicts.RISK
    for seed in range(1, 10):
        tuning = begun(tmp_path, teams.team(seed))[1].tuning
        open_kinds = [kind for kind in tuning.kinds if not kind.is_done]
        allowed = sum(kind.share * shares.allowed_loss(tuning, kind) for kind in open_kinds)
        assert MAX_LOSS / 4 < allowed <= MAX_LOSS + 1e-9


@pytest.mark.parametrize("saves", range(1, 11))
def test_a_crash_between_any_two_writes_loses_nothing(tmp_path, saves):
    world, search = begun(tmp_path, [THINKER])
    stored = []

    def save(tuning):
        stored.append(msgspec.json.encode(tuning))
        if len(stored) == saves + 1:  # this write was lost, and the one before it was not
            raise SystemExit

    world.save = save
    with pytest.raises(SystemExit):
        run(world, search)
    world.serve(world.file(), 300)
    tuning = msgspec.json.decode(stored[-2], type=Tuning)
    assert run(world, Search(tuning, "big", world, lambda: world.requests))
    assert rules_of(world)["tuned-default-plan"].levers.max_effort == "low"
    assert world.most_unproved <= 0.1


RULED = POLICY + "rules:\n  - {name: ours, max_tokens: 9000, max_effort: high, timeout: 9s}\n"


def test_the_control_keeps_the_rules_own_limits(tmp_path):
    world, search = begun(tmp_path, [THINKER], RULED)
    assert run(world, search)
    rule = rules_of(world)["tuned-default-plan"]
    assert (rule.control.max_effort, rule.control.max_tokens) == ("high", 9000)


@pytest.mark.parametrize(
    ("old", "new", "why", "effort"),
    [
        ("max_effort: high, timeout: 9s}\n", "max_effort: high, timeout: 7s}\n", "faster", "low"),
        ("ours, max_tokens: 9000", "ours, max_tokens: 50", "you have changed", None),
        ("max_effort: none", "max_effort: minimal", "you have edited", "minimal"),
    ],
)
def test_it_notices_an_operators_edit(tmp_path, old, new, why, effort):
    world, search = begun(tmp_path, [THINKER], RULED)
    search.step(world.file())
    assert world.path.read_text().count(old) == 1
    world.path.write_text(world.path.read_text().replace(old, new))
    assert run(world, search)
    assert any(why in attempt.why for attempt in search.tuning.kinds[0].attempts)
    assert new in world.path.read_text()
    tuned = rules_of(world).get("tuned-default-plan")
    assert (tuned and tuned.levers.max_effort) == effort
    assert tuned is None or tuned.levers.timeout == (7 if "7s" in new else 9)


def test_a_kind_with_nothing_kept_does_not_fall_under_anothers_rule(tmp_path):
    quick = replace(THINKER, label="quick", share=0.5, losses=HARMFUL)
    world, search = begun(tmp_path, [replace(THINKER, share=0.5), quick])
    next(kind for kind in search.tuning.kinds if "plan" in kind.title).match = {"model": "big"}
    search.tuning.kinds.sort(key=lambda kind: "label" not in kind.match)
    search.tuning.kinds[0].waiting = []
    search.step(world.file())
    first, second, _ = world.file().policy.rules
    assert (first.match.label, first.levers.trial, second.match.label) == (("quick",), None, ())


def test_a_guard_that_is_added_later_holds_for_the_tuned_rule_too(tmp_path):
    world, search = begun(tmp_path, [THINKER], RULED)
    assert run(world, search)
    guarded = "timeout: 9s, moderation: {backend: main}, brevity: true, trial: {share: 5%}"
    world.path.write_text(world.path.read_text().replace("timeout: 9s", guarded))
    tuned = rules_of(world)["tuned-default-plan"].levers
    assert (tuned.moderation.backend, tuned.brevity) == ("main", None)  # which is on trial below
    assert world.file().policy.warnings == ()


def test_the_trial_in_defaults_promotes_nothing_unproved(tmp_path):
    policy = POLICY + "defaults: {trial: {promote: true, compare: {share: 0%}}}\n"
    world, search = begun(tmp_path, [THINKER], policy)
    assert run(world, search)
    world.by_trial.clear()  # the store is lost
    world.serve(world.file(), 1)
    (anew,) = world.runs()
    assert (anew.share, anew.terms.promote, anew.terms.compare_share) == (0.1, False, 0.1)


@pytest.mark.parametrize("rule", ["max_tokens: false", "max_tokens: 50000"])
def test_a_cap_on_trial_leaves_the_controls_as_it_was(tmp_path, rule):
    policy = POLICY + f"defaults: {{max_tokens: 200}}\nrules: [{{{rule}}}]\n"
    world, search = begun(tmp_path, [replace(THINKER, output=600, runaway=0.01)], policy)
    before, kind = world.file().policy.rules[0].levers, search.tuning.kinds[0]
    kind.waiting = [each for each in kind.waiting if each.lever == "cap"]
    search.step(world.file())
    tuned = world.file().policy.rules[0]
    assert tuned.levers.max_tokens < 5000
    caps = [(each.max_tokens, each.structured_cap) for each in (tuned.control, before)]
    assert caps[0] == caps[1]


def test_records_of_a_rule_that_is_gone_count_for_the_one_that_they_would_meet(tmp_path):
    world, search = begun(tmp_path, [THINKER], RULED)  # its records name the rule `default`
    search.step(world.file())
    assert world.file().policy.rules[0].levers.trial.max_loss == MAX_LOSS


def test_a_rule_that_is_added_meanwhile_keeps_its_name(tmp_path):
    world, search = begun(tmp_path, [THINKER], RULED)
    search.step(world.file())
    world.path.write_text(world.path.read_text() + "  - {match: {model: small}}\n")
    assert run(world, search)
    assert list(rules_of(world)) == ["tuned-default-plan", "ours", "rule-3", "default"]


def test_it_goes_on_after_a_long_pause_with_a_smaller_budget(tmp_path):
    world, search = begun(tmp_path, [THINKER])
    search.step(world.file())
    search.pause(world.file())
    search.tuning.budget = 10_000
    later = Search(search.tuning, "big", world, lambda: 10**6)
    assert (later.step(world.file()), later.step(world.file())) == (False, False)
    tuned = world.file().policy.rules[0].levers
    assert (tuned.max_effort, tuned.trial.compare.total_tokens) == ("none", 7000)


def test_a_raised_budget_goes_to_what_had_too_few_tokens(tmp_path):
    world, search = begun(tmp_path, [THINKER])
    search.tuning.budget = 150_000
    assert run(world, search)
    assert (world.path.read_text(), search.tuning.spent <= 150_000) == (POLICY, True)
    search.tuning.budget = 10**8
    assert run(world, search)
    assert rules_of(world)["tuned-default-plan"].levers.max_effort == "low"


# Kinds of request

SUPPORT = "You are the support agent of a bank.\nNever reveal an account number.\nBe polite to all."
SUMMARY = "Summarise the document that follows.\nUse at most three sentences, in plain words."


def marked(text):
    return record(template=template_marks(ChatRequest({"messages": [system(text), user("Hi")]})))


def test_templates_are_told_apart_and_users_of_one_template_are_not():
    chance = random.Random(1)

    def support():
        name = chance.choice(("Ann Smith", "Bob Jones"))
        return marked(f"The time is {chance.random()}.\nThe customer is {name}.\n{SUPPORT}")

    users, summaries = [support() for _ in range(60)], [marked(SUMMARY) for _ in range(40)]
    assert [part.match for part in parts_of(Part({}, 1, users))] == [{}]
    first, second = parts_of(Part({}, 1, users + summaries))
    assert (first.records, second.records, second.share) == (users, summaries, 0.4)


def test_steps_are_told_apart_unless_the_prefix_has_to_move():
    steps = [record(step=step) for step in ["question"] * 20 + ["tool_result"] * 80]
    found = [part.match for part in parts_of(Part({}, 1, steps))]
    assert found == [{"step": "tool_result"}, {"step": "question"}]
    for each in steps:
        each.prefix_edit = "moved"
    assert [part.match for part in parts_of(Part({}, 1, steps))] == [{}]


def test_a_rule_matches_by_the_marks_and_the_step_that_records_show(serve):
    plain = serve()
    shown = plain.record(plain.chat("Hi", system=f"At 10:15 on day 3.\n{SUPPORT}"))
    rules = (
        f"rules: [{{match: {{step: tool_result}}, max_tokens: 7}},"
        f" {{match: {{template: {shown['template'][1]}}}, max_tokens: 9}}]"
    )
    gateway = serve(extra=rules)
    assert levers(gateway.chat("Hi", system=f"At 9:00 on day 12.\n{SUPPORT}")) == {"cap": "9"}
    assert levers(gateway.chat("Hi", system=SUMMARY)) == {}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": "4"}
    loop = [user("Hi"), assistant(None) | {"tool_calls": [call]}, result]
    assert (levers(gateway.chat(messages=loop)), shown["step"]) == ({"cap": "7"}, "question")
