"""Records what a release stores and answers, in a new folder beside this script.

Run it once for each release, with that release's code, and never edit what it wrote:

    mkdir ../release && git archive COMMIT | tar -x -C ../release
    PYTHONPATH=../release python tests/released/record.py COMMIT

The gateway's clock is set to a fixed day, and the tests set theirs to the same. Backends have a
fixed address, since a policy's hash and a response's owner hold it, and the scripted backend is
reached as their proxy.
"""

import contextlib
import json
import os
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import dumps
import traffic

import gateway
from benchmarks.rig.redis_server import RedisServer
from gateway.settings import Settings
from gateway.store.choice import history_of
from tests.support import events
from tests.support.backend import Backend, Reply
from tests.support.gateway import Caller, Gateway, eventually
from tests.support.process import environment_of
from tests.trials.world import World, state_is

NOON = 1_736_942_400  # 15 January 2025, UTC
END = NOON + 60
POLICY = """\
version: 1
backends:
  main: {kind: generic, url: "http://backend.test/v1"}
  claude: {kind: anthropic, url: "http://claude.test"}
models:
  big: {backend: main, name: big-upstream}
  small: {backend: main, name: small-upstream}
  thinker: {backend: claude, name: claude-opus-5-5}
default_backend: main
teams:
  support: {keys: [key-a]}
  routed: {keys: [key-routed]}
  limited: {keys: [key-limited], limits: {requests_per_minute: 1}}
admin_keys: [key-admin]
sources:
  search: {kind: http, url: "http://search.test/search"}
rules:
  - name: handbook
    match: {team: support, model: thinker}
    retrieval: {source: search, top_k: 2}
  - name: chat
    match: {team: support}
    max_tokens: 400
    cache: {ttl: 1h}
    prefix: {move_volatile: true}
  - name: routed
    match: {team: routed}
    route: {simple: small, router: router.json, shadow: {share: 100%}}
"""
# A second policy, in a store of its own, for what trials, notices and the prefix lever keep.
TRIALS_POLICY = """\
version: 1
backends:
  main: {kind: generic, url: "http://backend.test/v1"}
models:
  big: {backend: main, name: big-upstream}
  small: {backend: main, name: small-upstream}
teams:
  harmed:
    keys: [key-harmed]
    webhook: {url: "http://hooks.test/hook", format: slack}
    report: {schedule: "0 12 * * *"}
  fine: {keys: [key-fine]}
  templated: {keys: [key-a]}
admin_keys: [key-admin]
defaults:
  max_tokens: 400
rules:
  - name: templated
    match: {team: templated}
    prefix: {move_volatile: true}
  - name: tried
    route: {simple: small, always: [parcel]}
    capture: {share: 100%}
    trial: {share: 50%, max_loss: 30%, compare: {share: 100%, judge: "http://judge.test/judge"}}
"""
CASES = [{"id": n, "team": "routed", "prompt": traffic.ROUTED_QUESTIONS[0]} for n in range(3)]


def record(target):
    checkout = Path(gateway.__file__).parent.parent
    target.mkdir()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.ExitStack() as stack,
    ):
        stack.callback((backend := Backend()).stop)
        stack.callback((redis := RedisServer(Path(scratch))).stop)
        os.environ |= {"GATEWAY_OFFLINE": "1", "GATEWAY_PROXY": backend.url}
        write_inputs()
        answers = {
            "now": END,
            "examples": example_hashes(checkout / "policies"),
            "routed_to": [traffic.routed_to(q, Path()) for q in traffic.ROUTED_QUESTIONS],
            "parameters": {name: traffic.parameters_of(name) for name in traffic.PYTHON_NAMES},
            "settings": sorted(Settings.model_fields),
        }
        stores = {"sqlite": {"data_dir": "sqlite"}}
        stores["redis"] = {"data_dir": "redis", "redis_url": redis.url}
        for name, store in stores.items():
            (target / name).mkdir()
            with mock.patch.dict(os.environ, environment_of(store)):
                said, answers["metrics"] = record_store(backend, target / name)
            write_json(target / name / "answers.json", said)
        (target / "redis/keys.jsonl").write_text(dumps.dump_redis(redis.client))
        for path in Path("sqlite").glob("*.sqlite3"):
            (target / f"sqlite/{path.stem}.sql").write_text(dumps.dump_sqlite(path))
        with mock.patch.dict(os.environ, GATEWAY_DATA_DIR="sqlite"), traffic.clock_stopped_at(END):
            (target / "sqlite/shadow-export.jsonl").write_text(traffic.output_of("shadow"))
            record_eval(backend, target)
        for name in ("policy.yaml", "router.json", "cases.jsonl"):
            shutil.copy(name, target)
        write_json(target / "answers.json", answers)
        redis.client.flushall()
        record_trials(backend, redis, target / "trials")
    schema = shutil.ignore_patterns("*.json")
    shutil.copytree(checkout / "policies", target / "examples", ignore=schema)


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1) + "\n")


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    Path("policy.yaml").write_text(POLICY)
    Path("earlier.yaml").write_text(POLICY.replace("max_tokens: 400", "max_tokens: 800"))
    write_lines("cases.jsonl", [case | {"contains": "hello"} for case in CASES])
    chance, rows = random.Random(0), []
    for thing in chance.choices(["parcel", "parcel", "visa"], k=300):
        ending = " ".join(chance.choices(["today", "please", "again", "now"], k=3))
        prompt = f"Where is my {thing} {ending}?"
        rows.append({"prompt": prompt, "small_ok": thing == "parcel", "large_ok": True})
    write_lines("outcomes.jsonl", rows)
    traffic.output_of("train", "outcomes.jsonl", "-o", "router.json")


def example_hashes(folder):
    hashes = {}
    for path in sorted(folder.glob("*.yaml")):
        keys = {name: f"key-{name}" for name in re.findall(r"\$\{(\w+)\}", path.read_text())}
        with mock.patch.dict(os.environ, keys):
            printed = traffic.output_of("check", "--strict", path)
        hashes[path.name] = re.search(r"ok, policy (\w+)", printed)[1]
    return hashes


@contextlib.contextmanager
def serving(moment, policy="policy.yaml", **settings):
    with traffic.clock_running_from(moment):
        served = Gateway(Settings(policy=policy, port=0, grace_period="200ms", **settings))
        try:
            yield served
        finally:
            served.stop()


def record_store(backend, target):
    """Leaves records of three kinds: only in summaries, in summaries and kept, and in none yet."""
    slowly = [events.ROLE, events.delta(content="Hello"), 0.1, events.delta(content=" there")]
    backend.routes["/chat/completions"] = Reply(stream=[*slowly, *events.ending()])
    for moment in (NOON - 5400, NOON - 1800):
        with serving(moment, "earlier.yaml") as served:
            for number in range(3):
                served.chat(f"Question {number}")
    with serving(NOON - 600) as served:
        summarised = [served.chat(f"Question {number}") for number in range(10)]
    with traffic.clock_running_from(NOON - 300):
        history_of(Settings()).roll_up()
    with serving(NOON - 300, max_records=11):
        time.sleep(0.5)  # while it deletes the five oldest
    backend.routes.clear()
    with serving(NOON) as served:
        metrics = traffic.metrics_of(served, backend)
        said = live_traffic(served, backend)
        said["records"].append(served.record(summarised[-1]))
        said["stopped_at"] = time.time()
    with traffic.clock_stopped_at(END):
        for name in ("json", "csv"):
            (target / f"report.{name}").write_text(
                traffic.output_of(*traffic.REPORT, "--format", name)
            )
        (target / "whatif.json").write_text(
            traffic.output_of("whatif", "policy.yaml", "--format", "json")
        )
    return said, metrics


def live_traffic(served, backend):
    replies = [
        served.chat(traffic.CACHED_QUESTION, headers={"server-timing": "rewrite;dur=12"}),
        served.chat(traffic.CACHED_QUESTION, stream=True),
        *(served.chat("Hi", traffic.prompt_for(name)) for name in ("Ada", "Bo")),
        served.post("/v1/messages", model="thinker", messages=[traffic.RETRIEVED_QUESTION]),
    ]
    said = {"question_with_passages": backend.last["messages"][0]}
    replies.append(served.post("/v1/responses", store=True))
    said["response_id"] = replies[-1].json()["id"]
    replies.append(served.chat(traffic.ROUTED_QUESTIONS[0], key="key-routed"))
    finished = served.chat("A job that finishes", headers=traffic.ASYNC).headers["location"]
    eventually(lambda: served.get(finished).json()["status"] == "completed", timeout=15)
    said["finished_job"] = served.get(finished).json()
    replies += [served.chat(key="key-limited") for _ in range(2)]
    assert [reply.status_code for reply in replies[-2:]] == [200, 429]
    said["records"] = [served.record(reply, "key-admin") for reply in replies]
    time.sleep(1)  # for the shadow call, and for learned lines to be shared
    # The gateway stops while this one waits for the backend, which puts it back in the queue.
    backend.routes["/chat/completions"] = Reply(stream=[30])
    said["queued_job"] = served.chat("A job that waits", headers=traffic.ASYNC).json()
    eventually(lambda: b"A job that waits" in backend.received[-1].raw)
    return said


def record_trials(backend, redis, target):
    """Leaves a stopped trial and a passed one, and notices that the webhook has not taken."""
    target.mkdir()
    (policy := target / "policy.yaml").write_text(TRIALS_POLICY)
    world, said = World(backend), {}
    backend.routes["/hook"] = Reply({}, status=503)
    for name, store in (("sqlite", {}), ("redis", {"redis_url": redis.url})):
        with serving(NOON - 5, policy, data_dir=f"trials-{name}", **store) as served:
            for key, state in (("key-harmed", "stopped"), ("key-fine", "passed")):
                world.small = (lambda _: "banana") if state == "stopped" else (lambda a: a)
                world.drive([Caller(served.url, key)], state_is(state))
            for customer in ("Ada", "Bo", "Chidi"):
                served.chat("Hi 0", traffic.prompt_for(customer) + traffic.MANY_RULES)
            eventually(lambda: len({call.raw for call in backend.calls("/hook")}) == 2, 30)
            time.sleep(1)  # for the last pairs, and for the template to be shared
            said[name] = served.get("/gateway/trials", "key-admin").json()["trials"]
            said["stopped_at"] = time.time()
        backend.received.clear()
    write_json(target / "said.json", said)
    (target / "keys.jsonl").write_text(dumps.dump_redis(redis.client))
    for path in Path("trials-sqlite").glob("*.sqlite3"):
        (target / f"{path.stem}.sql").write_text(dumps.dump_sqlite(path))
    exporting = mock.patch.dict(os.environ, GATEWAY_DATA_DIR="trials-sqlite")
    with exporting, traffic.clock_stopped_at(END):
        (target / "cases.jsonl").write_text(traffic.output_of("cases"))


def record_eval(backend, target):
    """One case gets no answer, so the journal stays for the next run to go on from."""
    backend.routes.clear()
    for _ in range(2):  # for the small model, and then for the one that was asked for
        backend.will_answer({"error": {"message": "No."}}, 401)
    (target / "eval-report.json").write_text(traffic.output_of(*traffic.EVAL))
    shutil.copytree("sqlite/evals", target / "evals")


if __name__ == "__main__":
    record(Path(__file__).resolve().parent / sys.argv[1])
