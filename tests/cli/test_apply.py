"""Advice becomes a change to this policy, for the advised team alone, however it is laid out."""

import io
import json
import re
from pathlib import Path

import msgspec
import pytest
import yaml

from gateway.policy.file import PolicyFile
from gateway.policy.undo import Undo, undo_of, undone
from gateway.reports.changes import _backend_change
from gateway.settings import Settings
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers
from tests.support.policies import parse
from tests.support.records import record, stored

pytest_plugins = ["tests.support.command"]

POLICY = Path("policy.yaml")
HEAD = """\
# Ours.
version: 1
backends:
  main: {kind: generic, url: "${URL}", api_key: backend-secret}   # the only one
models: {big: {reasoning: true}, small: {}}
teams: {a: {keys: key-a}, b: {keys: key-b}}
sources: {search: {kind: http, url: "${URL}/search"}}
"""
HAS = "moderation: {backend: main}\nretrieval: {source: search, rerank: {backend: main}}\n"


def indented(text, spaces):
    return "".join(" " * spaces + line for line in text.splitlines(keepends=True))


SHARED = f"{HEAD}rules:\n  # For both.\n  - name: r\n{indented(HAS, 4)}"
# Each with the rule that team a's requests meet.
LAYOUTS = {
    "no rules": (f"{HEAD}defaults:\n{indented(HAS, 2)}".rstrip(), "default"),
    "shared": (SHARED, "r"),
    "own": (
        f"{HEAD}rules:\n- name: r  # a's\n  match: {{team: a}}\n{indented(HAS, 2)}\n# End\n",
        "r",
    ),
    "anchors": (
        f"{HEAD}x-both: &both\n{indented(HAS, 2)}"
        f"rules: [{{<<: *both, match: {{team: b}}}}, *both]\n",
        "rule-2",
    ),
    "Windows": ("\ufeff" + SHARED.replace("\n", "\r\n"), "r"),
    "JSON": (json.dumps(yaml.safe_load(SHARED), indent=2), "r"),
}
MODEL = {"prefill": 100, "decode": 100}
COLD = {
    "input_tokens": 3000,
    "cached_tokens": 0,
    "miss_cause": "system_changed",
    "cacheable_share": 0.9,
}
# The stages and fields of the slow requests, whether it is a trial, and what the rule then has.
ADVICE = {
    "prefix": (MODEL | {"prefill": 2000}, COLD, True, lambda r: r.prefix.move_volatile),
    "trim": (
        MODEL | {"prefill": 2000},
        {"input_tokens": 20_000},
        True,
        lambda r: not r.trim.refuse,
    ),
    "cap": (MODEL | {"decode": 5000}, {"output_tokens": 900}, True, lambda r: r.max_tokens == 450),
    "route": (
        MODEL | {"decode": 5000},
        {"decode_tps": 8},
        True,
        lambda r: r.route.simple == "small",
    ),
    "effort": (
        {"prefill": 100, "reasoning": 3000, "decode": 100},
        {},
        True,
        lambda r: r.max_effort,
    ),
    "rerank": ({"rerank": 900} | MODEL, {}, True, lambda r: r.retrieval.rerank is None),
    "retrieval": ({"retrieval": 900} | MODEL, {}, True, lambda r: r.retrieval.candidates == 10),
    "moderation": (
        {"moderation": 900, "prefill": 900, "decode": 9},
        {},
        False,
        lambda r: r.moderation.mode == "speculative",
    ),
    "hedge": (MODEL | {"prefill": 3000}, {}, False, lambda r: r.hedge),
}


@pytest.fixture
def run(gateway_command, backend, monkeypatch):
    monkeypatch.setenv("URL", backend.url)
    return gateway_command


def plant(store, lever, rule="r"):
    stages, fields, *_ = ADVICE[lever]
    slow = [record(stages, rule=rule, **fields) for _ in range(4 if lever == "hedge" else 40)]
    stored(store, slow + [record(MODEL, rule=rule) for _ in range(40 - len(slow))])


def rule_of(text, team):
    policy = parse(text, URL="http://host")
    return policy.rule_for(team, policy.model("big"))


def levers_of(text, team):
    return rule_of(text, team).levers


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lever", ADVICE)
def test_each_advice_on_each_layout(run, store, lever, layout):
    (before, rule), (*_, is_trial, has_it) = LAYOUTS[layout], ADVICE[lever]
    POLICY.write_bytes(before.encode())
    plant(store, lever, rule)
    status, said = run("apply", f"{lever}-a", "--policy", POLICY, "--yes", "--judge", "equal")
    after = POLICY.read_bytes().decode()
    assert status == 0, said
    assert "secret" not in said
    changed = levers_of(after, "a")
    assert has_it(changed)
    assert bool(changed.trial) == is_trial
    if is_trial:
        control, was = (
            x.model_dump(exclude={"trial", "prefix", "trim"})
            for x in (rule_of(after, "a").control, levers_of(before, "a"))
        )
        assert control == was
    assert levers_of(after, "b") == levers_of(before, "b")
    assert re.findall("#.*", after) == re.findall("#.*", before)
    assert after.startswith(before[: before.index("search")])
    assert ("\n" in after.replace("\r\n", "")) == ("\r" not in before)
    assert run("check", POLICY, "--strict")[0] == 0
    assert "already" in run("apply", f"{lever}-a", "--policy", POLICY, "--yes")[1]
    assert POLICY.read_bytes().decode() == after
    status, said = run("apply", f"{lever}-a", "--undo", "--policy", POLICY, "--yes")
    assert (status, POLICY.read_bytes().decode()) == (0, before), said


@pytest.mark.parametrize("layout", ["no rules", "shared", "own"])
@pytest.mark.parametrize("lever", ["cap", "rerank", "prefix"])
def test_undo_keeps_the_edits_that_were_made_in_between(run, store, lever, layout):
    def elsewhere(text):
        return "# New.\n" + text.replace("key-b", "key-c")

    def undo_after(edit):
        POLICY.write_text(before)
        run("apply", f"{lever}-a", "--policy", POLICY, "--yes", "--judge", "equal")
        POLICY.write_text(edit(POLICY.read_text()))
        status, said = run("apply", f"{lever}-a", "--undo", "--policy", POLICY, "--yes")
        assert status == 0, said
        return POLICY.read_text()

    before, rule = LAYOUTS[layout]
    plant(store, lever, rule)
    assert undo_after(elsewhere) == elsewhere(before)
    after = undo_after(lambda text: re.sub(r"( +)trial:", r"\1cache: true\n\1trial:", text))
    was = levers_of(before, "a").model_dump(exclude={"cache"})
    assert levers_of(after, "a").model_dump(exclude={"cache"}) == was
    assert (bool(levers_of(after, "a").cache), levers_of(after, "b").cache) == (True, None)
    after = undo_after(lambda text: text.replace("share: 10%", "share: 30%"))
    assert (levers_of(after, "a").model_dump(exclude={"cache"}), "name: a" in after) == (was, False)
    assert run("apply", f"{lever}-a", "--undo", "--policy", POLICY, "--yes")[0] == 1


@pytest.mark.parametrize("loaded", ["", ", keep_loaded: small", ", keep_loaded: [small]"])
@pytest.mark.parametrize("keys", [{"schedule": True}, {"keep_loaded": ["big"]}])
def test_a_change_to_a_backend_is_undone_and_its_secret_is_not_stored(run, loaded, keys):
    POLICY.write_text(before := SHARED.replace("backend-secret", f"backend-secret{loaded}"))
    file = PolicyFile(POLICY, Settings())
    edited = _backend_change(file, "main", keys).text
    stored_undo = msgspec.json.encode(undo_of(file, edited, "", "main"))
    file.save(edited)
    undo = msgspec.json.decode(stored_undo, type=Undo)
    assert undone(PolicyFile(POLICY, Settings()), undo).text == before
    assert b"secret" not in stored_undo


def test_the_gateway_shows_the_diff_follows_the_file_and_measures_the_gain(run, store, serve):
    plant(store, "rerank")
    gateway = serve(text=SHARED)
    path = gateway.settings.policy
    (advice,) = gateway.report()["a"]["advice"]
    assert advice["command"].endswith(f"--policy {path} --data-dir {store['data_dir']}")
    assert advice["diff"] in run(*advice["command"].split()[1:], "--yes")[1]
    eventually(lambda: "trial" in levers(gateway.chat()))
    tags = [levers(gateway.chat(f"Question {n}?")) for n in range(80)]
    assert {(tag["trial"], "rerank" in tag) for tag in tags} == {("on", False), ("control", True)}
    assert levers(gateway.chat(key="key-b")).keys() == {"moderation", "retrieval", "rerank"}
    (applied,) = gateway.report()["a"]["applied"]
    assert (applied["before_ms"]["p50"], applied["predicted_ms"]["p50"]) == (1000, 100)
    assert applied["measured_ms"]["p50"] > 0
    assert "was predicted. It measures" in run("report")[1]


def test_nothing_is_written_unless_it_is_wanted_and_right(run, store, monkeypatch):
    POLICY.write_text(text := SHARED.replace(", small: {}", ""))
    plant(store, "route")
    stored(
        store,
        [record(MODEL | {"decode": 3000}, team="b", rule="r", streamed=False) for _ in range(20)],
    )
    for advice, said in (
        ("route-a", "No model in the policy is known to be faster"),
        ("stream-b", "No change to the policy follows"),
        ("ruote-a", "did you mean 'route-a'"),
    ):
        status, output = run("apply", advice, "--policy", POLICY, "--yes")
        assert (status, said in output) == (1, True), output
    plant(store, "effort")
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert "Nothing was changed" in run("apply", "effort-a", "--policy", POLICY)[1]
    assert POLICY.read_text() == text


def careful_judge(call):
    material = json.loads(call.json["messages"][1]["content"])
    a, b = (text.endswith(".") and "ferry" not in text for text in (material["a"], material["b"]))
    return Reply(stream=events.chat_stream("SAME" if a == b else "A" if a else "B"))


@pytest.mark.parametrize(
    ("judge", "said"),
    [
        (careful_judge, "It tells the bad answers from the good ones."),
        (Reply(stream=events.chat_stream("Both are nice")), "it said none of A, B and SAME"),
        (Reply(stream=events.chat_stream("SAME")), "of 6 planted pairs it got 0 right"),
        (Reply(stream=events.chat_stream("A")), "of 6 planted pairs it got 0 right"),
        (Reply({"error": {"message": "Wrong key."}}, status=401), "gives no opinion"),
    ],
)
def test_a_trial_begins_at_a_tenth_and_its_judge_is_tried_first(run, store, backend, judge, said):
    POLICY.write_text(SHARED.replace("generic", "ollama").replace("reasoning: true", ""))
    plant(store, "prefix")
    backend.routes["/chat/completions"] = judge
    status, output = run("apply", "prefix-a", "--policy", POLICY, "--yes")
    assert (status, said in output) == (0, True), output
    assert ("Set `trial.compare.judge`" in output) == (judge is not careful_judge)
    assert "most of the gain comes only once the trial has passed" in output
    assert {call.json["max_tokens"] for call in backend.model_calls} == {512}
    trial = levers_of(POLICY.read_text(), "a").trial
    assert (trial.share, trial.promote, trial.compare.judge.model) == (0.1, True, "big")


def test_a_second_change_waits_for_the_trial_that_the_first_began(run, store):
    POLICY.write_text(SHARED)
    plant(store, "effort")
    assert run("apply", "effort-a", "--policy", POLICY, "--yes", "--judge", "equal")[0] == 0
    text = POLICY.read_text()
    for _ in range(3):
        plant(store, "cap")
    status, said = run("apply", "cap-a", "--policy", POLICY, "--yes")
    assert (status, "has to pass first" in said, POLICY.read_text()) == (1, True, text), said


def test_a_cap_that_is_a_variable_is_not_replaced(gateway_command, store, monkeypatch):
    """`gateway apply` may run in a shell that lacks the server's variables."""
    monkeypatch.setenv("URL", "http://host")
    POLICY.write_text(text := SHARED + "    max_tokens: ${CAP:-4000}\n")
    plant(store, "cap")
    status, said = gateway_command("apply", "cap-a", "--policy", POLICY, "--yes")
    assert (status, "variable CAP" in said, POLICY.read_text()) == (1, True, text)
