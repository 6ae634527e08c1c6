"""What a release stored for trials, notices, captured traffic and templates opens whole."""

import json
import shutil
from pathlib import Path

import pytest

from gateway.store.texts import TrialPairStore
from tests.released import dumps, traffic
from tests.released.releases import FOLDERS, as_released, fields_of, read_json
from tests.support.gateway import eventually, levers
from tests.support.process import environment_of
from tests.trials.world import World

RELEASES = [folder for folder in FOLDERS if (folder / "trials").exists()]
pytestmark = [
    pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name),
    pytest.mark.both_stores,
]
LOCAL_FILES = ("captured", "lost-pairs")


@pytest.fixture
def restored(release, store, backend, request, cleanup, tmp_path, monkeypatch):
    """Fills the store, sets the clock back, and returns what the release said of its trials."""
    shutil.copytree(release / "trials", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name, value in environment_of(store | {"proxy": backend.url}).items():
        monkeypatch.setenv(name, value)
    store["data_dir"].mkdir()
    on_redis = "redis_url" in store
    for dump in Path().glob("*.sql"):
        if dump.stem in LOCAL_FILES or not on_redis:
            dumps.restore_sqlite(dump.read_text(), store["data_dir"] / f"{dump.stem}.sqlite3")
    if on_redis:
        client = request.getfixturevalue("redis_server").client
        dumps.restore_redis(Path("keys.jsonl").read_text(), client, store["redis_prefix"])
    said = read_json(Path("said.json"))
    cleanup.enter_context(traffic.clock_running_from(said["stopped_at"] + 60))
    return said["redis" if on_redis else "sqlite"]


def test_trials_show_the_same_verdicts_and_figures(restored):
    new = json.loads(traffic.output_of("trials", "--format", "json"))["trials"]
    assert fields_of(restored) - fields_of(new) == set()
    for trial in restored:
        del trial["speed"], trial["faster"]  # which are now judged on changed requests alone
    assert as_released(new, restored) == restored


EDITS = {
    "as it was": lambda text: text,
    "renamed": lambda text: text.replace("name: tried", "name: renamed"),
    "with no trial": lambda text: text[: text.index("    trial:")],
}


@pytest.mark.usefixtures("restored")
@pytest.mark.parametrize("edit", EDITS)
def test_a_stop_stays_a_stop_and_the_inherited_cap_is_back(serve, backend, edit):
    world, gateway = World(backend), serve(text=EDITS[edit](Path("policy.yaml").read_text()))
    tags = [levers(world.ask(gateway, key="key-harmed")) for _ in range(12)]
    assert tags == [{"cap": "400", "trial": "control"}] * 12
    (trial,) = gateway.get("/gateway/trials", "key-harmed").json()["trials"]
    assert trial["state"] == "stopped"
    assert any("route" in levers(world.ask(gateway, key="key-fine")) for _ in range(20))


@pytest.mark.usefixtures("restored")
def test_the_notices_that_were_waiting_are_sent(serve, backend):
    World(backend)
    serve(text=Path("policy.yaml").read_text())
    eventually(lambda: len(backend.calls("/hook")) == 2)
    stop, report = sorted((call.json["text"] for call in backend.calls("/hook")), reverse=True)
    assert ("has stopped" in stop, "Latency report for team harmed" in report) == (True, True)


@pytest.mark.usefixtures("restored")
def test_a_learned_template_applies_from_the_first_request(serve):
    gateway = serve(text=Path("policy.yaml").read_text())
    eventually(lambda: gateway.worker.pipeline.planner.prefix.splitter.teams)
    prompt = traffic.prompt_for("Dana") + traffic.MANY_RULES
    assert levers(gateway.chat("Hi", prompt))["prefix"] == "moved"


@pytest.mark.usefixtures("restored")
def test_captured_requests_and_lost_pairs_are_read_and_exported_cases_run(store):
    old = list(map(json.loads, Path("cases.jsonl").read_text().splitlines()))
    new = list(map(json.loads, traffic.output_of("cases").splitlines()))
    assert as_released(new, old) == old != []
    lost = list(TrialPairStore(store["data_dir"]).scan(0, "harmed"))
    assert {pair.on.answer for pair in lost} == {"banana"}
    Path("few.jsonl").write_text(json.dumps(old[0]))
    options = ("--policy", "policy.yaml", "--judge", "equal", "--format", "json")
    assert json.loads(traffic.output_of("eval", "few.jsonl", *options))["cases"] == 1
