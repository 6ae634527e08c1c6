"""What a release stored opens whole. `record.py` made each folder here with a release's code."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import dumps, traffic
from tests.released.releases import as_released, each_release, fields_of, read_json
from tests.support.gateway import eventually, levers
from tests.support.manual import shell_blocks
from tests.support.policies import assistant, user
from tests.support.process import environment_of

pytestmark = each_release
both_stores = pytest.mark.both_stores
on_redis = pytest.mark.parametrize("store", ["redis"], indirect=True)


@pytest.fixture
def restored(release, store, backend, request, tmp_path, monkeypatch):
    """Fills the store, and returns the folder of what the release said of it."""
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name, value in environment_of(store | {"proxy": backend.url}).items():
        monkeypatch.setenv(name, value)
    shutil.copytree("evals", store["data_dir"] / "evals")
    for dump in Path("sqlite").glob("shadow.sql" if "redis_url" in store else "*.sql"):
        dumps.restore_sqlite(dump.read_text(), store["data_dir"] / f"{dump.stem}.sqlite3")
    if "redis_url" not in store:
        return release / "sqlite"
    client = request.getfixturevalue("redis_server").client
    dumps.restore_redis(Path("redis/keys.jsonl").read_text(), client, store["redis_prefix"])
    return release / "redis"


@pytest.fixture
def said(restored):
    return read_json(restored / "answers.json")


@pytest.fixture
def gateway(release, said, cleanup, serve):
    """Today's gateway, started on the release's policy at the moment that the release stopped."""
    cleanup.enter_context(traffic.clock_running_from(said["stopped_at"]))
    return serve(text=(release / "policy.yaml").read_text())


def printed_then(release, *arguments):
    with traffic.clock_stopped_at(read_json(release / "answers.json")["now"]):
        return traffic.output_of(*arguments)


@both_stores
def test_the_report_has_the_same_fields_and_figures(release, restored):
    old = read_json(restored / "report.json")
    new = json.loads(printed_then(release, *traffic.REPORT, "--format", "json"))
    assert fields_of(old) - fields_of(new) == set()
    for team in old["teams"]:
        del team["advice"]  # its wording and its YAML may improve
    assert as_released(new, old) == old


@both_stores
def test_the_spreadsheet_has_the_same_rows(release, restored):
    old = list(csv.DictReader(io.StringIO((restored / "report.csv").read_text())))
    new = csv.DictReader(io.StringIO(printed_then(release, *traffic.REPORT, "--format", "csv")))
    rows = [as_released(row, old[0]) for row in new]
    assert [row for row in old if row not in rows] == []


@both_stores
def test_what_if_replays_the_records(release, restored):
    old = read_json(restored / "whatif.json")
    new = json.loads(printed_then(release, "whatif", "policy.yaml", "--format", "json"))
    assert fields_of(old) - fields_of(new) == set()
    recorded = [{name: team[name] for name in ("team", "recorded")} for team in old["teams"]]
    assert as_released(new["teams"], recorded) == recorded


@both_stores
def test_records_are_served_and_new_ones_join_the_old_summaries(gateway, said):
    for record in said["records"]:
        assert gateway.get(f"/gateway/requests/{record['id']}", "key-admin").json() == record

    def counted():
        teams = gateway.get("/gateway/report?since=36500d", "key-routed").json()["teams"]
        return [team["requests"] for team in teams]

    assert counted() == [1]
    gateway.chat(key="key-routed")
    assert counted() == [2]


@both_stores
def test_a_finished_job_keeps_its_result_and_a_queued_one_runs(gateway, said, backend):
    def job(name):
        return gateway.get(f"/gateway/jobs/{said[name]['id']}").json()

    assert as_released(job("finished_job"), said["finished_job"]) == said["finished_job"]
    eventually(lambda: job("queued_job")["status"] == "completed", timeout=15)
    assert job("queued_job")["result"]["choices"][0]["message"]["content"] == "Hello there"
    assert [call.json["messages"] for call in backend.model_calls] == [[user("A job that waits")]]


@both_stores
def test_a_stored_response_is_still_only_its_teams(gateway, said):
    path = f"/v1/responses/{said['response_id']}"
    assert [gateway.get(path, key).status_code for key in ("key-a", "key-routed")] == [200, 404]


@both_stores
def test_a_conversation_gets_the_passages_that_its_thinking_is_bound_to(gateway, said, backend):
    turns = [traffic.RETRIEVED_QUESTION, assistant("Hello there"), user("And on tyres?")]
    gateway.post("/v1/messages", model="thinker", messages=turns)
    first = backend.calls("/messages")[0].json["messages"][0]
    assert "passage 0" in json.dumps(first)
    assert first == said["question_with_passages"]


@both_stores
def test_what_was_learned_of_other_prompts_does_no_harm_to_a_new_template(gateway, backend):
    prompts = [f"Guest: {name}\nWelcome.{traffic.MANY_RULES}" for name in ("Chidi", "Dana", "Emil")]
    tags = [levers(gateway.chat("Hi", prompt)).get("prefix") for prompt in prompts]
    assert tags == [None, None, "moved"]
    assert any(b"\\nGuest: Emil" in call.raw for call in backend.received)


@on_redis
def test_a_cached_answer_is_replayed(gateway, backend):
    reply = gateway.chat(traffic.CACHED_QUESTION)
    assert (levers(reply)["cache"], levers(reply)["cap"]) == ("hit", "400")
    assert reply.json()["choices"][0]["message"]["content"] == "Hello there"
    assert not any(traffic.CACHED_QUESTION in call.raw.decode() for call in backend.received)


@on_redis
def test_an_allowance_that_was_spent_stays_spent(gateway):
    assert gateway.chat(key="key-limited").status_code == 429


@pytest.mark.usefixtures("restored")
def test_shadow_pairs_export_as_they_did(release):
    (old,) = map(json.loads, (release / "sqlite/shadow-export.jsonl").read_text().splitlines())
    (new,) = map(json.loads, printed_then(release, "shadow").splitlines())
    assert as_released(new, old) == old


@pytest.mark.usefixtures("restored")
def test_a_trained_router_decides_as_it_did(release, tmp_path):
    decided = [traffic.routed_to(question, tmp_path) for question in traffic.ROUTED_QUESTIONS]
    assert decided == read_json(release / "answers.json")["routed_to"] == ["small", "big"]


@pytest.mark.usefixtures("restored")
def test_an_interrupted_eval_goes_on_from_its_journal(release, backend):
    old, new = read_json(release / "eval-report.json"), json.loads(traffic.output_of(*traffic.EVAL))
    resumed = [
        result for result in new["results"] if result["id"] in {r["id"] for r in old["results"]}
    ]
    assert as_released(resumed, old["results"]) == old["results"]
    assert (old["cases"], new["cases"]) == (2, 3)
    assert len(backend.model_calls) == len(old["results"][0]["runs"])  # for the third case alone
    del old["unanswered"]  # its keys are line numbers
    assert fields_of(old) - fields_of(new) == set()


def test_the_manuals_steps_upgrade_and_roll_back(restored, store, serve):
    def run(commands):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        subprocess.run(["sh", "-ec", commands], env=os.environ | {"PATH": path}, check=True)

    def files():
        paths = [Path("policy.yaml"), *store["data_dir"].rglob("*")]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    check, back_up, restore = shell_blocks("operations", "Upgrade and roll back")
    as_left = files()
    run(check)
    run(back_up)
    gateway = serve(settings={"policy": Path("policy.yaml")})
    assert gateway.get("/readyz").json()["status"] == "ready"
    assert gateway.record(gateway.chat())["status"] == 200
    gateway.stop()
    assert files() != as_left
    run(restore)
    assert files() == as_left
