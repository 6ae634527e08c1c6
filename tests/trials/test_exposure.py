"""A trial's levers reach many users only while evidence is coming in."""

import threading

import pytest

from gateway.runtime.offload import waiting_loop
from gateway.server import worker
from gateway.trials import evidence as exposure
from gateway.trials import pairs, state, trial
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.policies import assistant, policy_text, user
from tests.support.redis import start_redis
from tests.trials.world import arm, banana, edit_policy, honest, state_is, trial_of

PROMOTED = "share: 10%, max_loss: 30%, promote: true"


@pytest.fixture(autouse=True)
def _sooner(monkeypatch):
    """`benchmarks.trial_exposure` runs these at full size."""
    for module in (exposure, state, trial):
        monkeypatch.setattr(module, "MAX_UNPAIRED", 30)
    monkeypatch.setattr(pairs, "PROBE_JUDGE_EVERY_S", 0.01)


def reworded(answer):
    return f"Well. {answer}"


def is_blocked(trial):
    return trial["blocked_by"] is not None


def with_webhook(serve, world, rule):
    hook = f"  a:\n    webhook: {{url: '{world.backend.url}/hook', format: slack}}\n"
    return serve(text=policy_text(world.backend.url, rule).replace("  a:\n", hook))


def reached(world, gateway):
    """Of 40 new conversations. At a share of 10%, more than 14 has a chance of 1 in 100,000."""
    return sum(arm(world.ask(gateway)) == "on" for _ in range(40))


BAD_JUDGES = {
    "down": (lambda _: Reply({}, status=503), "it answered 503"),
    "slow": (lambda _: Reply(stream=[threading.Event()]), "too slow"),
    "babbling": (lambda _: {"better": "Both are nice"}, "gives no opinion"),
    "always same": (lambda _: {"better": "same"}, "planted pairs"),
    "always a": (lambda _: {"better": "a"}, "planted pairs"),
    "out of tokens": (honest, "used up its tokens"),
}


@pytest.mark.parametrize("has_passed", [False, True], ids=["running", "passed"])
@pytest.mark.parametrize("name", BAD_JUDGES)
def test_with_no_evidence_a_harmful_lever_reaches_a_tenth(serve, world, name, has_passed):
    rule = world.rule(PROMOTED if has_passed else "share: 90%", "tokens_per_hour: 999999")
    gateway, (judge, cause) = with_webhook(serve, world, rule), BAD_JUDGES[name]
    if has_passed:
        world.small = reworded
        assert world.drive([gateway], lambda trial: trial["share"] == 0.95)["state"] == "passed"
    if name == "out of tokens":
        edit_policy(gateway, "999999", "1")
    world.judge, world.small = judge, banana
    trial = world.drive([gateway], lambda t: is_blocked(t) and cause in t["blocked_by"]["cause"])
    assert (trial["share"], trial["state"]) == (0.1, "passed" if has_passed else "running")
    assert "`trial.compare." in trial["blocked_by"]["remedy"]
    assert reached(world, gateway) <= 14
    eventually(lambda: [call for call in world.backend.calls("/hook") if b"is blocked" in call.raw])


@pytest.mark.parametrize("name", ["down", "always same"])
def test_the_share_returns_when_pairs_do(serve, world, name):
    gateway, world.small = serve(world.rule(PROMOTED)), reworded
    world.drive([gateway], state_is("passed"))
    world.judge = BAD_JUDGES[name][0]
    world.drive([gateway], is_blocked)
    world.judge = honest
    assert world.drive([gateway], lambda trial: not is_blocked(trial))["share"] == 0.95


@pytest.mark.parametrize("name", ["always same", "silent on bad answers"])
def test_equal_answers_do_not_vouch_for_those_that_a_judge_misses(serve, world, name):
    def selective(body):
        return {} if "banana" in str(body) else honest(body)

    gateway = serve(world.rule("share: 90%"))
    world.judge = selective if "silent" in name else BAD_JUDGES[name][0]
    world.small = lambda answer: answer if world.asked % 2 else "banana"
    assert world.drive([gateway], is_blocked)["share"] == 0.1


def test_equal_answers_do_not_overtake_those_that_wait_for_the_judge(serve, world):
    gateway, release = serve(world.rule(PROMOTED)), threading.Event()
    world.judge = lambda body: release.wait(30) and honest(body)
    world.small = lambda answer: "banana" if " 1 " in answer else answer
    world.ask(gateway)
    eventually(lambda: world.backend.calls("/judge"))
    for _ in range(25):
        world.ask(gateway)
    assert (trial_of(gateway)["pairs"], trial_of(gateway)["share"]) == (0, 0.1)
    release.set()
    eventually(lambda: trial_of(gateway)["quality"]["ties"] > 10)


def test_a_judge_that_only_answers_its_probes_does_not_lift_a_block(serve, world):
    gateway, world.small = serve(world.rule(PROMOTED)), banana
    world.judge = lambda body: {"better": "same"} if body["a"] == body["b"] else {}
    unjudged = world.drive([gateway], is_blocked, most=120)["quality"]["unjudged"]
    trial = world.drive(
        [gateway], lambda t: t["quality"]["unjudged"] > unjudged or not is_blocked(t)
    )
    assert is_blocked(trial)


def test_the_share_rises_in_steps(serve, world):
    gateway, shares = serve(world.rule("share: 10%, max_loss: 10%, promote: true")), []
    world.drive(
        [gateway], lambda trial: shares.append(trial["share"]) or trial["state"] == "passed"
    )
    assert list(dict.fromkeys(shares)) == [0.1, 0.25, 0.5, 0.95]


def test_a_small_compare_share_is_raised_before_it_blocks_a_trial(serve, world, monkeypatch):
    monkeypatch.setattr(exposure, "SAMPLED_WHEN_LATE", 0.7)  # in step with MAX_UNPAIRED
    gateway = serve(world.rule("share: 100%").replace("share: 100%, judge", "share: 0.01%, judge"))
    trial = world.drive([gateway], lambda t: t["requests"]["on"] >= 120 or is_blocked(t))
    assert (trial["blocked_by"], 3 <= trial["pairs"] <= 20) == (None, True)


@pytest.mark.parametrize(
    "rule",
    [
        "brevity: true, trial: {share: 90%, compare: {share: 0%}}",
        "hedge: true, trial: {levers: hedge, share: 90%}",
        "route: {simple: small, never: [parcel]}, trial: {share: 90%}",
    ],
    ids=["signals only", "no request changes", "the lever never acts"],
)
def test_a_trial_that_needs_no_pairs_is_not_blocked(serve, world, rule):
    trial = world.drive([serve(rule)], lambda trial: trial["requests"]["on"] > 45)
    assert (trial["blocked_by"], trial["share"]) == (None, 0.9)
    assert trial["speed"] is None or "brevity" in rule


def test_requests_that_cannot_be_repeated_block_it(serve, world):
    gateway = serve(world.rule("share: 100%"))
    for _ in range(35):
        world.ask(gateway, store=True)
    trial = trial_of(gateway)
    assert "cannot be sent twice" in trial["blocked_by"]["cause"]
    assert trial["blocked_at"] > trial["started_at"]
    world.ask(gateway, store=True)
    assert trial_of(gateway)["blocked_at"] == trial["blocked_at"]


def test_the_limit_holds_while_the_store_is_away(serve, world, cleanup, tmp_path):
    cleanup.callback((redis := start_redis(tmp_path)).stop)
    gateway = serve(world.rule("share: 100%"), settings={"redis_url": redis.url})
    assert arm(world.ask(gateway)) == "on"
    with redis.stopped():
        trial = world.drive([gateway], lambda t: is_blocked(t) and "store" in str(t["blocked_by"]))
        assert (trial["share"], reached(world, gateway) <= 14) == (0.1, True)


@pytest.mark.parametrize("traffic", ["one request", "one conversation"])
@pytest.mark.parametrize("small", [lambda answer: answer, banana], ids=["equal", "wrong"])
def test_repeats_bring_no_verdict(serve, world, traffic, small):
    gateway, world.small, turns = serve(world.rule(PROMOTED)), small, [user("Is parcel 1 there?")]
    for number in range(19 if traffic == "one conversation" else 40):
        gateway.chat(messages=turns)
        if traffic == "one conversation":
            turns += [assistant("Yes."), user(f"And parcel {number}?")]
    trial = eventually(lambda: (found := trial_of(gateway))["pairs"] and found)
    assert (trial["state"], trial["pairs"], trial["share"]) == ("running", 1, 0.1)


def test_a_health_check_does_not_keep_a_trial_open(serve, world):
    gateway = serve(world.rule("share: 100%"))
    for _ in range(45):
        gateway.chat("Ping parcel 0")
        world.ask(gateway, store=True)
    assert is_blocked(trial_of(gateway))


def test_speed_is_compared_on_the_requests_that_the_lever_acts_on(serve, world):
    def model(call):
        is_quick = call.json["model"] == "small-upstream" or b"parcel" not in call.raw
        return Reply(stream=events.chat_stream("Fine"), delay=0 if is_quick else 0.02)

    world.backend.routes["/chat/completions"] = model
    gateway = serve(world.rule("share: 50%, max_loss: 1%", route="never: [Prove]"))
    while not (trial := trial_of(gateway))["speed"]:
        world.ask(gateway)
        gateway.chat(f"Prove theorem {world.asked}.")
    low, high = trial["speed"]["total_interval"]
    assert low <= trial["speed"]["total"] <= high
    assert trial["faster"]


def test_a_model_judge_has_a_cap_and_gets_room_if_it_reasons(serve, world):
    answer, limits = world.backend.routes["/chat/completions"], []

    def model(call):
        if b"You compare" not in call.raw:
            return answer(call)
        limits.append(limit := call.json["max_tokens"])
        thought = [events.ROLE, events.delta(reasoning="Hm.")]
        said = events.chat_stream("SAME")[1:] if limit > 600 else events.ending("length")
        return Reply(stream=[*thought, *said])

    world.backend.routes["/chat/completions"], world.small = model, reworded
    gateway = serve(world.rule(compare="judge: big"))
    world.ask(gateway)
    assert eventually(lambda: trial_of(gateway)["pairs"]) == 1
    assert limits[:2] == [512, 16_384]


def test_a_large_request_is_compared_off_the_loop(serve, world, monkeypatch):
    offloaded = []

    def build_pairs(*arguments):
        *others, make_plan = arguments

        def spy(*planning):
            offloaded.append(waiting_loop.get() is not None)
            return make_plan(*planning)

        return pairs.PairMaker(*others, spy)

    monkeypatch.setattr(worker, "PairMaker", build_pairs)
    gateway = serve("brevity: true, trial: {compare: {share: 100%, tokens_per_hour: 9999999}}")
    assert "trial" in levers(gateway.chat("Parcel 1 " + "x" * 2_200_000))
    eventually(lambda: trial_of(gateway)["pairs"])
    assert offloaded == [True]
