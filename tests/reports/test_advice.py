"""Advice names the cause, and is silent without one."""

import asyncio
import random

import pytest
import yaml

from benchmarks.rig.traffic import planted_teams, play, policy_for, simulator_for
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import in_thread
from tests.support.policies import parse, policy_text
from tests.support.records import record, team_report


def test_the_first_advice_names_each_planted_cause(serve, cleanup, tmp_path):
    def misjudged(teams):
        url = cleanup.enter_context(in_thread(simulator_for(teams, seed=0).serving()))
        store = {"data_dir": tmp_path / "-".join(teams), "redis_url": None}
        gateway = serve(text=yaml.safe_dump(policy_for(teams, url)), settings=store)
        asyncio.run(play(gateway.url, teams, 20, seed=0))
        report = gateway.get("/gateway/report", "key-admin").json()
        first = {team["team"]: [a["lever"] for a in team["advice"][:1]] for team in report["teams"]}
        return {name: first[name] for name in teams if first[name] != [teams[name].lever]}

    teams = planted_teams()
    del teams["healthy"]  # a busy test machine can slow it for real; records stand in below
    # Such a machine can also be the true cause for all at once, so a miss is played again alone.
    alone = [misjudged({name: teams[name]}) for name in misjudged(teams)]
    assert list(filter(None, alone)) == []


def many(stages, count=200, **fields):
    chance = random.Random(1)
    return [
        record({name: ms * chance.lognormvariate(0, 0.3) for name, ms in stages.items()}, **fields)
        for _ in range(count)
    ]


MODEL = {"connect": 0.1, "prefill": 300, "decode": 400}
SLOW_PREFILL = MODEL | {"prefill": 2000}
COLD = {"input_tokens": 3000, "cached_tokens": 0}


@pytest.mark.parametrize(
    "records",
    [
        many(MODEL),
        many(MODEL, concurrency=40),
        many({"rerank": 20, **MODEL}),
        many(SLOW_PREFILL, miss_cause="first_seen", cacheable_share=0.02, **COLD),
        many({"rerank": 900, **MODEL}, count=5),
        many({"queue": 9000, **MODEL}, priority="batch", streamed=False),
        many({"rerank": 900, **MODEL}, ago=900) + many(MODEL, policy="p2"),
    ],
    ids="healthy busy small-stage unique-prompts too-few batch already-fixed".split(),
)
def test_silence(store, records):
    assert team_report(store, records)["advice"] == []


@pytest.mark.parametrize(
    ("lever", "records", "changes_answers"),
    [
        ("prefix", many(SLOW_PREFILL, miss_cause="system_changed", miss_line=3, **COLD), True),
        ("trim", many(SLOW_PREFILL, input_tokens=30_000), True),
        ("cap", many(MODEL | {"decode": 9000}, output_tokens=900), True),
        ("route", many(MODEL | {"decode": 9000}, decode_tps=8), True),
        ("stream", many(MODEL | {"decode": 9000}, output_tokens=900, streamed=False), False),
        ("effort", many({"prefill": 200, "reasoning": 3000, "decode": 300}), True),
        ("rerank", many({"retrieval": 150, "rerank": 700, **MODEL}), True),
        ("retrieval", many({"retrieval": 700, "rerank": 300, **MODEL}), True),
        ("moderation", many({"moderation": 400, **MODEL}, rule="default"), False),
        ("queue", many({"queue": 900, **MODEL}, concurrency=8), False),
        ("queue", many(SLOW_PREFILL, backend_ms={"queue": 1700}, concurrency=8), False),
        ("hedge", many(MODEL) + many(MODEL | {"prefill": 5000}, count=20), False),
        ("network", many(MODEL, network_ms=250), False),
        ("application", many(MODEL, app_ms={"rewrite": 900}), False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_largest_segment_comes_first_with_yaml_that_loads(
    store, lever, records, changes_answers
):
    first = team_report(store, records)["advice"][0]
    assert (first["lever"], "gateway eval" in first["text"]) == (lever, changes_answers)
    assert first["gain"]["after_ms"] < first["gain"]["before_ms"]
    search = "retrieval: {source: search, rerank: {backend: main}}"
    services = f"defaults: {{{search}, moderation: {{backend: main}}}}"
    policy = yaml.safe_load(policy_text(extra=services))
    before = parse(yaml.safe_dump(policy)).hash
    fragment = yaml.safe_load(first["yaml"] or "{}")
    for rule in fragment.get("rules", ()):
        policy["rules"][0] |= rule
    for name, keys in fragment.get("backends", {}).items():
        policy["backends"][name] |= keys
    assert (parse(yaml.safe_dump(policy)).hash != before) == (first["yaml"] is not None)


def test_a_gain_is_only_the_part_that_was_waited_for(store):
    stages = {"moderation": 500, "rerank": 900, "connect": 0.1, "prefill": 100, "decode": 50}
    records = [record(stages, starts={"rerank": 0}) for _ in range(20)]
    gain = team_report(store, records)["advice"][0]["gain"]
    assert (gain["before_ms"], gain["after_ms"]) == pytest.approx((1000, 600), abs=1)


def test_a_batch_team_is_judged_on_throughput(store):
    records = many(MODEL | {"decode": 9000}, output_tokens=900, priority="batch", streamed=False)
    [advice] = team_report(store, records)["advice"]
    assert (advice["lever"], advice["gain"]["measure"]) == ("cap", "throughput")


def test_json_that_the_plain_cap_cut_off_is_pointed_out_until_it_has_its_own(serve, backend):
    cut = [events.delta(content='{"a": '), *events.ending("length")]
    backend.routes["/chat/completions"] = Reply(stream=cut)

    def advice_under(levers, **fields):
        gateway = serve(levers)
        gateway.chat(**fields)
        advice = gateway.report()["a"]["advice"]
        assert all(a["title"] in gateway.get("/dashboard/view").json()["html"] for a in advice)
        return advice

    as_json = {"response_format": {"type": "json_object"}}
    assert advice_under("max_tokens: 20") == []
    assert advice_under("max_tokens: 20", **as_json) == []
    (advice,) = advice_under("max_tokens: 20, max_structured_tokens: false", **as_json)
    assert "cut off 1 of 1 " in advice["text"]
    assert yaml.safe_load(advice["yaml"])["rules"][0]["max_structured_tokens"] == 4000
    assert advice_under("max_tokens: 20, max_structured_tokens: 4000", **as_json) == []


def test_advice_to_cap_prose_leaves_room_for_json(store):
    slow = MODEL | {"decode": 9000}
    records = many(slow, output_tokens=900) + many(MODEL, 5, output_tokens=2000, structured=True)
    (rule,) = yaml.safe_load(team_report(store, records)["advice"][0]["yaml"])["rules"]
    assert (rule["max_tokens"], rule["max_structured_tokens"]) == (450, 8000)


def test_the_first_prompt_of_all_hides_no_prefix_advice(store):
    cold = {"input_tokens": 3000, "miss_cause": "system_changed", "cacheable_share": 0.9}
    first = record(MODEL | {"prefill": 5000}, ago=99, input_tokens=3000, cacheable_share=0)
    (advice,) = team_report(store, [first, *many(SLOW_PREFILL, count=9, **cold)])["advice"]
    assert advice["lever"] == "prefix"
