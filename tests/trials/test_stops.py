"""A stop belongs to the team, the levers and their models. Only the operator's word ends it."""

import json
import shutil

import pytest
import yaml

from gateway.policy.catalog import CATALOG
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.policies import parse, policy_text
from tests.support.redis import start_redis
from tests.trials.world import arm, banana, is_off, state_is, trial_of

pytest_plugins = ["tests.support.command"]

QUICK = "share: 90%, max_loss: 30%"


def stopped(serve, world, **options):
    gateway, world.small = serve(world.rule(QUICK), **options), banana
    world.drive([gateway], state_is("stopped"))
    return gateway


def follows_its_file(gateway):
    wanted = parse(gateway.settings.policy.read_text()).hash
    eventually(lambda: gateway.worker.policy.current.hash == wanted)


def edit(gateway, change):
    policy = yaml.safe_load(gateway.settings.policy.read_text())
    change(policy, policy["rules"][0])
    gateway.settings.policy.write_text(yaml.safe_dump(policy))
    follows_its_file(gateway)


def is_on(world, gateway, **fields):
    return any("route" in levers(world.ask(gateway, **fields)) for _ in range(10))


def rename_model(policy, rule):
    policy["models"]["tiny"] = policy["models"].pop("small")
    rule["route"]["simple"] = "tiny"


def rename_backend(policy, _):
    policy["backends"]["other"] = policy["backends"].pop("main")
    for model in policy["models"].values():
        model["backend"] = "other"


def move_to_defaults(policy, rule):
    policy["defaults"] = {"route": rule.pop("route")}
    policy["rules"] = []


UNRELATED = {
    "rename": lambda _, rule: rule.update(name="renamed"),
    "no name": lambda _, rule: rule.pop("name"),
    "copy": lambda policy, rule: policy["rules"].insert(0, rule | {"name": "copy"}),
    "another match": lambda _, rule: rule["match"].update(model="big"),
    "delete the trial": lambda _, rule: rule.pop("trial"),
    "try another lever": lambda _, rule: rule.update(brevity=True, trial={"levers": "brevity"}),
    "try one more lever": lambda _, rule: rule.update(brevity=True),
    "another judge": lambda _, rule: rule["trial"]["compare"].update(judge="equal"),
    "allow opting out": lambda _, rule: rule["route"].update(allow_opt_out=True),
    "a model's extra body": lambda policy, _: policy["models"]["big"].update(extra_body={"a": 1}),
    "rename the model": rename_model,
    "rename the backend": rename_backend,
    "move to defaults": move_to_defaults,
}


def test_no_unrelated_edit_ends_a_stop(serve, world):
    gateway = stopped(serve, world)
    text = gateway.settings.policy.read_text()
    for name, change in UNRELATED.items():
        gateway.settings.policy.write_text(text)
        edit(gateway, change)
        assert is_off(world, gateway), name
        assert "stopped" in gateway.get("/gateway/trials").text, name
    assert is_on(world, gateway, key="key-b")


def test_a_lever_that_is_left_with_no_trial_stays_off_and_everything_says_why(
    serve, world, caplog, gateway_command
):
    gateway = stopped(serve, world)
    edit(gateway, lambda _, rule: (rule.pop("trial"), rule.update(name="renamed")))
    said = "with no trial, and they stay off"
    assert said in trial_of(gateway)["reason"]
    assert "In rule 'renamed', route stays off for team 'a'" in caplog.text
    assert said in gateway.get("/dashboard/view").text
    (trial,) = json.loads(gateway_command("trials", "--format", "json")[1])["trials"]
    assert (trial["rule"], trial["state"], said in trial["reason"]) == ("renamed", "stopped", True)
    gateway.stop()
    assert is_off(world, serve(text=gateway.settings.policy.read_text()))


def test_a_stop_says_nothing_of_another_model(serve, world):
    gateway = stopped(serve, world)

    def add_model(policy, rule):
        policy["models"]["other"] = {"backend": "main"}
        policy["rules"].insert(0, {"match": {"model": "other"}, "route": rule["route"]})

    edit(gateway, add_model)
    assert is_on(world, gateway, model="other")
    assert is_off(world, gateway)


def test_a_stopped_cap_gives_way_to_the_one_before_it_and_is_still_a_guard_elsewhere(serve, world):
    world.backend.routes["/chat/completions"] = lambda call: Reply(
        stream=events.chat_stream("Half" if call.json["max_tokens"] == 20 else "Whole")
    )
    trial = "trial: {max_loss: 30%, compare: {share: 100%}, control: {max_tokens: 90}}"
    gateway = serve(f"max_tokens: 20, {trial}", extra="defaults: {max_tokens: 500}")
    world.drive([gateway], state_is("stopped"))

    def change(policy, rule):
        del rule["trial"]
        policy["rules"].insert(0, {"match": {"label": "title"}, "max_tokens": 20})

    edit(gateway, change)
    edit(gateway, lambda policy, _: policy["defaults"].update(max_structured_tokens=900))
    edit(gateway, lambda policy, _: policy["rules"][1]["match"].update(model="big"))
    assert levers(gateway.chat())["cap"] == "90"
    edit(gateway, lambda policy, _: policy["rules"][1].update(name="renamed"))
    assert levers(gateway.chat())["cap"] == "90"
    assert levers(gateway.chat(headers={"x-gateway-label": "title"}))["cap"] == "20"


@pytest.fixture
def own_redis(cleanup, tmp_path):
    cleanup.callback((redis := start_redis(tmp_path)).stop)
    return redis


def test_what_a_worker_knows_is_written_back_to_an_emptied_redis(serve, world, own_redis, tmp_path):
    redis = {"redis_url": own_redis.url, "redis_prefix": "gateway"}
    gateway = stopped(serve, world, settings=redis)
    own_redis.client.flushall()
    eventually(
        lambda: b"stopped" in b"".join(own_redis.client.hvals("gateway:1:{trials}:1:bodies"))
    )
    elsewhere = redis | {"data_dir": tmp_path / "another machine"}
    assert is_off(world, serve(text=gateway.settings.policy.read_text(), settings=elsewhere))


@pytest.mark.parametrize("change", ["to Redis", "to SQLite", "emptied", "deleted"])
def test_a_stop_outlives_its_store(serve, world, own_redis, store, change):
    redis, sqlite = {"redis_url": own_redis.url}, {"redis_url": None}
    before, after = {
        "to Redis": (sqlite, redis),
        "to SQLite": (redis, sqlite),
        "emptied": (redis, redis),
        "deleted": (sqlite, sqlite),
    }[change]
    (gateway := stopped(serve, world, settings=before)).stop()
    own_redis.client.flushall()
    for path in store["data_dir"].glob("trials.sqlite3*" if change == "deleted" else "none"):
        path.unlink()
    again = serve(text=gateway.settings.policy.read_text(), settings=after)
    assert is_off(world, again)
    assert trial_of(again)["state"] == "stopped"


@pytest.mark.both_stores
def test_restart_begins_again_on_every_gateway_and_for_good(
    serve, world, gateway_command, store, tmp_path
):
    gateway = stopped(serve, world)
    path, first = gateway.settings.policy, trial_of(gateway)["id"]
    other = serve(text=path.read_text())
    (offline := tmp_path / "offline").mkdir()
    for file in store["data_dir"].glob("stops.sqlite3*"):
        shutil.copy(file, offline)
    world.small, text = (lambda answer: answer), path.read_text()
    status, said = gateway_command("trials", "--restart", "main-rule", "--policy", path, "--yes")
    assert (status, path.read_text()) == (0, text), said
    for each in (gateway, other):
        trial = trial_of(each)
        assert (trial["state"], trial["id"] != first) == ("running", True)
        assert is_on(world, each)
    if "redis_url" in store:  # a machine that was off still has the stop in its own file
        assert is_on(world, serve(text=text, settings={"data_dir": offline}))
    world.small = banana
    assert world.drive([gateway, other], state_is("stopped"))["id"] != first


@pytest.mark.parametrize("state", ["passed", "stopped"])
@pytest.mark.parametrize("section", ["rule", "defaults"])
def test_finish_keeps_a_passed_lever_and_removes_a_stopped_one(
    serve, world, gateway_command, state, section
):
    teams = "teams: {a: {keys: [key-a]}}"
    extra = f"{teams}\nrules: []\ndefaults: {{{world.rule(QUICK)}}}"
    text = policy_text(world.backend.url, world.rule(QUICK), extra=extra * (section == "defaults"))
    gateway = serve(text=f"# Ours.\n{text}")
    path, name = gateway.settings.policy, "main-rule" if section == "rule" else "default"
    finish = ("trials", "--finish", name, "--policy", path, "--yes")
    assert "no verdict yet" in gateway_command(*finish)[1]
    world.small = banana if state == "stopped" else world.small
    world.drive([gateway], state_is(state))
    status, said = gateway_command(*finish)
    assert status == 0, said
    follows_its_file(gateway)
    tags = [levers(world.ask(gateway)) for _ in range(5)]
    assert tags == [{"route": "small"} if state == "passed" else {}] * 5
    assert gateway.get("/gateway/trials").json()["trials"] == []
    assert (path.read_text().startswith("# Ours."), "trial" in path.read_text()) == (True, False)
    assert "has no trial" in gateway_command(*finish)[1]


def test_finish_is_for_one_team_where_the_verdicts_differ(serve, world, gateway_command):
    gateway, world.small = serve(extra=f"rules: [{{name: r, {world.rule(QUICK)}}}]"), banana
    world.drive([gateway], state_is("stopped"))
    finish = ("trials", "--finish", "r", "--policy", gateway.settings.policy, "--yes")
    assert "stopped for a, running for b; choose one with --team" in gateway_command(*finish)[1]
    assert gateway_command(*finish, "--team", "a")[0] == 0
    follows_its_file(gateway)
    assert levers(world.ask(gateway)) == {}
    assert arm(world.ask(gateway, key="key-b")) in ("on", "control")
    assert "did you mean 'r'" in gateway_command(*finish[:2], "rr", *finish[3:])[1]


def test_one_of_two_stopped_levers_may_pass_alone(serve, world, gateway_command):
    gateway, world.small = serve(f"brevity: true, {world.rule(QUICK)}"), banana
    world.drive([gateway], state_is("stopped"))
    edit(gateway, lambda _, rule: rule.pop("route"))
    assert world.drive([gateway], state_is("passed"))["levers"] == ["brevity"]
    path = gateway.settings.policy
    assert gateway_command("trials", "--finish", "main-rule", "--policy", path, "--yes")[0] == 0
    follows_its_file(gateway)
    eventually(lambda: levers(world.ask(gateway)) == {"brevity": "asked"})


def test_a_joint_stop_leaves_one_of_its_levers_on_in_another_rule(serve, world):
    gateway, world.small = serve(f"brevity: true, {world.rule(QUICK)}"), banana
    world.drive([gateway], state_is("stopped"))
    other = {"match": {"team": "a", "label": "title"}, "brevity": True}
    edit(
        gateway,
        lambda policy, rule: (
            policy["rules"].insert(0, other),
            rule.pop("route"),
            rule.pop("trial"),
        ),
    )
    assert levers(world.ask(gateway)) == {"trial": "control"}
    assert levers(world.ask(gateway, headers={"x-gateway-label": "title"})) == {"brevity": "asked"}


def test_renaming_a_source_does_not_end_a_stop(serve, world):
    world.backend.routes["/chat/completions"] = lambda call: Reply(
        stream=events.chat_stream("Wrong" if b"passage" in call.raw else "Right")
    )
    gateway = serve("retrieval: {source: search}, trial: {max_loss: 30%, compare: {share: 100%}}")
    world.drive([gateway], state_is("stopped"))

    def rename(policy, rule):
        policy["sources"]["handbook"] = policy["sources"].pop("search")
        rule["retrieval"]["source"] = "handbook"

    edit(gateway, rename)
    assert trial_of(gateway)["state"] == "stopped"


def test_finishing_the_defaults_does_not_end_a_rules_trial_that_has_no_verdict(
    serve, world, gateway_command
):
    extra = "defaults: {brevity: true, trial: {max_loss: 30%, compare: {share: 100%}}}"
    gateway = serve(
        "route: {simple: small}", extra=f"{extra}\nteams: {{a: {{keys: x}}, b: {{keys: key-a}}}}"
    )
    world.drive([gateway], lambda _: "passed" in gateway.get("/gateway/trials").text)
    path, text = gateway.settings.policy, gateway.settings.policy.read_text()
    text = text.replace("  a:\n    keys: x\n", "").replace("team: a", "label: x")
    path.write_text(text)
    status, said = gateway_command("trials", "--finish", "default", "--policy", path, "--yes")
    assert (status, path.read_text()) == (1, text)
    assert "rule 'main-rule' inherits this trial and has no verdict on route, brevity" in said


def test_finishing_a_stopped_route_leaves_the_budget_its_model(serve, world, gateway_command):
    rule = world.rule(f"{QUICK}, levers: route")
    gateway, world.small = serve(f"budget: {{ttft: 9s, steps: faster_model}}, {rule}"), banana
    world.drive([gateway], state_is("stopped"))
    path = gateway.settings.policy
    assert gateway_command("trials", "--finish", "main-rule", "--policy", path, "--yes")[0] == 0
    finished = parse(path.read_text()).rules[0].levers
    assert (finished.route, finished.budget.model) == (None, "small")


@pytest.mark.parametrize(("harm", "before"), [(False, "passed"), (True, "stopped")])
def test_once_a_lever_acts_differently_a_pass_is_judged_again_and_a_stop_stays(
    serve, world, monkeypatch, harm, before
):
    gateway = serve(world.rule("share: 50%, max_loss: 30%"))
    world.small = banana if harm else world.small
    old = world.drive([gateway], state_is(before))
    gateway.stop()
    lever = CATALOG["route"]
    monkeypatch.setattr(type(lever), "revision", 3)
    later = serve(world.rule("share: 50%, max_loss: 30%"))
    new = eventually(lambda: later.get("/gateway/trials").json()["trials"])
    assert [(trial["id"] == old["id"], trial["state"]) for trial in new] == [
        (True, "stopped") if harm else (False, "running")
    ]
    assert is_off(world, later) == harm
