"""Redis down, frozen, full or failing over, and a disk that takes nothing: traffic goes on."""

import asyncio
import logging
import resource
import threading
import time
from pathlib import Path

import pytest

from gateway.jobs import runner
from gateway.store.base import StoreError
from gateway.store.redis.address import RedisAddress
from gateway.store.redis.connection import RedisConnection
from tests.support import events
from tests.support.gateway import eventually, free_port, levers
from tests.support.policies import policy_text
from tests.support.process import gateway_process
from tests.support.redis import start_redis

TEAMS = """
teams:
  a: {keys: [key-a], limits: {requests_per_minute: 1000, concurrent: 5}}
  few: {keys: [key-few], limits: {requests_per_minute: 8}}
  single: {keys: [key-single], limits: {concurrent: 1}}
"""
WORKERS = "gateway:1:{limits:}:running"
ASYNC = {"prefer": "respond-async"}


@pytest.fixture
def new_redis(tmp_path, cleanup):
    def start(*config, **options):
        server = start_redis(tmp_path, *config, **options)
        cleanup.callback(server.stop)
        return server

    return start


@pytest.fixture
def serve_on(serve, backend):
    def start(url, **settings):
        text = policy_text(backend.url, "cache: {ttl: 1m}", extra=TEAMS)
        return serve(text=text, settings={"redis_url": url, "redis_timeout": "500ms"} | settings)

    return start


def is_ready(gateway):
    return gateway.get("/readyz").json()["status"] == "ready"


def reported(gateway):
    teams = gateway.get("/gateway/report", "key-admin").json().get("teams", ())
    return sum(team["requests"] for team in teams)


@pytest.mark.parametrize("outage", ["frozen", "stopped"])
def test_traffic_goes_on_and_records_arrive_once_afterwards(new_redis, serve_on, caplog, outage):
    redis = new_redis("appendonly yes", "appendfsync always")
    gateway = serve_on(redis.url)
    gateway.chat()
    assert reported(gateway) == 1
    with getattr(redis, outage)(), caplog.at_level(logging.INFO, "gateway"):
        answers = [gateway.chat(f"question {n}", stream=n % 2 == 0) for n in range(60)]
        assert {answer.status_code for answer in answers} == {200}
        assert levers(gateway.chat("question 1"))["cache"] == "hit"
        assert gateway.record(answers[-1])["outcome"] == "ok"
        assert gateway.get("/gateway/report").json()["error"]["code"] == "store_unavailable"
        assert gateway.get("/metrics", "key-admin").text.count("gateway_store_failing 1") == 1
        readiness = gateway.get("/readyz")
        assert (readiness.status_code, readiness.json()["status"]) == (200, "degraded")
        said = [entry for entry in caplog.records if entry.name.startswith(("gateway", "asyncio"))]
        assert 1 <= len(said) <= 2
        assert not any(entry.exc_info for entry in said)
    eventually(lambda: is_ready(gateway), timeout=20)
    assert reported(gateway) == 62


def test_what_does_not_fit_in_the_buffer_is_counted(new_redis, serve_on):
    redis = new_redis()
    gateway = serve_on(redis.url, max_pending_records=5)
    with redis.stopped():
        assert all(gateway.chat().is_success for _ in range(12))
    eventually(lambda: is_ready(gateway), timeout=20)
    assert (reported(gateway), gateway.get("/readyz").json()["records_dropped"]) == (5, 7)
    assert "gateway_records_dropped_total 7" in gateway.get("/metrics", "key-admin").text


def test_in_an_outage_each_gateway_has_its_share_of_what_was_left(new_redis, serve_on):
    redis = new_redis()
    other = serve_on(redis.url)
    eventually(lambda: redis.client.zcard(WORKERS) == 1)
    one = serve_on(redis.url)  # which learns of the other as it joins
    eventually(lambda: redis.client.zcard(WORKERS) == 2)
    assert all(one.chat(key="key-few").is_success for _ in range(4))
    with redis.stopped():
        assert [one.chat(key="key-few").status_code for _ in range(3)] == [200, 200, 429]
    eventually(lambda: is_ready(one) and is_ready(other), timeout=20)
    # Redis came back empty, and is told what has been spent.
    assert [gateway.chat(key="key-few").status_code for gateway in (one, other)] == [429, 429]


def test_slots_are_right_again_after_an_outage(new_redis, serve_on, backend):
    redis = new_redis()
    one, other = serve_on(redis.url), serve_on(redis.url)
    with redis.frozen():  # it takes the slot once it thaws, for a request that is long over
        assert one.chat(key="key-single").is_success
    eventually(lambda: is_ready(one) and other.chat(key="key-single").is_success, timeout=8)

    backend.will_stream(events.ROLE, events.delta(content="x"), go := threading.Event())
    with one.stream(headers={"x-api-key": "key-single"}), redis.stopped():
        eventually(lambda: not is_ready(one))
        redis.start()
        eventually(lambda: is_ready(other) and other.chat(key="key-single").status_code == 429, 8)
        redis.stop()
        go.set()


def test_a_gateway_starts_without_redis_and_answers_a_job_at_once(serve_on, caplog):
    gateway = serve_on(f"redis://user:hunter2@127.0.0.1:{free_port()}")
    answer = gateway.chat(headers=ASYNC)
    assert (answer.status_code, levers(answer)["jobs"]) == (200, "skipped")
    assert "preference-applied" not in answer.headers
    assert "Redis at 127.0.0.1" in (readiness := gateway.get("/readyz").text)
    assert "hunter2" not in readiness + caplog.text


def test_a_job_that_ends_during_an_outage_keeps_its_answer(new_redis, serve_on, backend):
    redis = new_redis("appendonly yes", "appendfsync always")
    gateway = serve_on(redis.url)
    backend.will_stream(go := threading.Event(), *events.chat_stream("Kept"))
    job = gateway.chat(headers=ASYNC, store=True).headers["location"]
    eventually(lambda: backend.received)
    with redis.stopped():
        go.set()
        time.sleep(0.3)
    eventually(lambda: "Kept" in gateway.get(job).text, timeout=20)
    assert len(backend.received) == 1


def test_a_job_that_outlasts_its_lease_in_an_outage_is_not_taken_away(
    new_redis, serve_on, backend, monkeypatch
):
    monkeypatch.setattr(runner, "LEASE_S", 2.0)
    redis = new_redis()
    owner = serve_on(redis.url)
    backend.will_stream(go := threading.Event(), *events.chat_stream("Kept"))
    job = owner.chat(headers=ASYNC, store=True).headers["location"]
    eventually(lambda: backend.received)
    with redis.frozen():
        time.sleep(2.5)
    client, now = redis.client, time.time()
    script = (Path(runner.__file__).parent / "jobs.lua").read_text()
    assert client.eval(script, 1, "gateway:1:{jobs}:", "claim", "another", now, now + 2, 1) == []
    go.set()
    eventually(lambda: "Kept" in owner.get(job).text, timeout=20)


def test_a_job_answered_at_once_as_redis_froze_is_not_run_again(new_redis, serve_on, backend):
    redis = new_redis()
    gateway = serve_on(redis.url)
    with redis.frozen():
        assert gateway.chat(headers=ASYNC).status_code == 200
    eventually(lambda: is_ready(gateway), timeout=20)
    eventually(lambda: not redis.client.keys("*:job:*"))
    assert len(backend.received) == 1


def test_a_burst_of_polls_is_no_outage(new_redis, serve_on, cleanup):
    redis = new_redis()
    gateway = serve_on(redis.url, redis_timeout="5s")
    poll = b"GET /gateway/jobs/none HTTP/1.1\r\nx-api-key: key-a\r\n\r\n"
    connections = [cleanup.enter_context(gateway.connect()) for _ in range(200)]
    with redis.frozen():
        for connection in connections:
            connection.sendall(poll)
        time.sleep(0.5)
    assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 404"}


def test_dead_workers_are_forgotten_and_live_requests_outlast_a_flush(new_redis, serve_on, backend):
    redis = new_redis()
    redis.client.zadd(WORKERS, {"killed long ago": 1})
    gateway = serve_on(redis.url)
    eventually(lambda: redis.client.zscore(WORKERS, "killed long ago") is None)
    backend.will_stream(events.ROLE, events.delta(content="x"), 30)
    with gateway.stream(headers={"x-api-key": "key-single"}):
        redis.client.flushall()
        eventually(lambda: redis.client.keys("*single*running"))
        assert gateway.chat(key="key-single").status_code == 429


def test_a_full_redis_fails_no_request(new_redis, serve_on):
    redis = new_redis()
    gateway = serve_on(redis.url)
    redis.client.config_set("maxmemory", 1)
    assert all(gateway.chat(f"question {n}").is_success for n in range(5))
    assert "maxmemory" in eventually(lambda: gateway.get("/readyz").json()["store_error"])
    assert gateway.get("/gateway/report").is_success
    redis.client.config_set("maxmemory", 0)
    eventually(lambda: reported(gateway) == 5)


def test_a_wrong_password_is_named_and_the_right_one_works(new_redis, serve_on):
    port = new_redis(password="p@ss/word").port
    refused = serve_on(f"redis://:guess@127.0.0.1:{port}")
    assert "password" in refused.get("/readyz").json()["store_error"]
    gateway = serve_on(f"redis://:p%40ss%2Fword@127.0.0.1:{port}/3")
    gateway.chat()
    assert reported(gateway) == 1


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:hunter2@host",
        "redis://:hunter2@host:port",
        "redis://one,two",
        "redis://host/zero",
        "rediss://host?ssl_cert_reqs=CERT_NONE",
        "redis+sentinel://:hunter2@host:26379",
        "redis+cluster://host/1",
        "redis://host?pasword=hunter2",
    ],
)
def test_a_url_that_cannot_be_understood_is_refused_without_being_shown(url):
    with pytest.raises(StoreError, match="GATEWAY_REDIS_URL") as caught:
        RedisAddress.parse(url, "gateway")
    assert "hunter2" not in str(caught.value)


def everything_is_shared(one, other):
    assert [g.chat(key="key-few").status_code for g in [one, other] * 5] == [200] * 8 + [429] * 2
    one.chat("Cached?")
    time.sleep(0.2)
    assert levers(other.chat("Cached?"))["cache"] == "hit"
    job = one.chat("Later", headers=ASYNC).headers["location"]
    eventually(lambda: other.get(job).json()["status"] == "completed")
    stored = one.post("/v1/responses").json()["id"]
    assert other.get(f"/v1/responses/{stored}").is_success
    eventually(lambda: reported(one) == reported(other) == 15, timeout=20)


def survives_the_loss_of(server, one, other):
    server.client.execute_command("WAIT", 1, 200)
    time.sleep(0.2)
    server.stop()
    assert all(gateway.chat(f"{n}").is_success for n, gateway in enumerate([one, other] * 3))
    eventually(lambda: is_ready(one) and is_ready(other) and reported(one) == 21, timeout=60)


def test_sentinel_and_its_failover(new_redis, serve_on):
    master = new_redis(password="secret")
    replica = new_redis(
        f"replicaof 127.0.0.1 {master.port}", "masterauth secret", password="secret"
    )
    eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
    sentinel = new_redis(
        f"sentinel monitor main 127.0.0.1 {master.port} 1",
        "sentinel auth-pass main secret",
        "sentinel down-after-milliseconds main 1500",
        sentinel=True,
    )
    url = f"redis+sentinel://:secret@127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main"
    pair = [serve_on(url, redis_timeout="3s") for _ in range(2)]
    everything_is_shared(*pair)
    survives_the_loss_of(master, *pair)


def test_cluster_and_its_failover(new_redis, serve_on):
    config = ("cluster-enabled yes", "cluster-node-timeout 1500")
    buses = [free_port() for _ in range(4)]
    *masters, replica = nodes = [new_redis(*config, f"cluster-port {bus}") for bus in buses]
    slot = masters[0].client.execute_command("CLUSTER", "KEYSLOT", "history")
    for master, slots in zip(masters, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True):
        master.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        for node, bus in zip(nodes, buses, strict=True):
            master.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)

    def all_say(text):
        return all(text in node.client.execute_command("CLUSTER", "INFO") for node in nodes)

    eventually(lambda: all_say(b"cluster_state:ok") and all_say(b"known_nodes:4"), timeout=30)
    doomed = masters[min(slot // 5461, 2)]
    replica.client.execute_command(
        "CLUSTER", "REPLICATE", doomed.client.execute_command("CLUSTER", "MYID")
    )
    eventually(lambda: replica.client.info("replication").get("master_link_status") == "up", 30)
    listed = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in nodes)
    plain = next(master.url for master in masters if master is not doomed)  # found to be a Cluster
    pair = [serve_on(url, redis_timeout="3s") for url in (listed, plain)]
    everything_is_shared(*pair)
    survives_the_loss_of(doomed, *pair)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_disk_that_takes_no_byte_fails_no_request(backend, tmp_path, workers):
    (folder := tmp_path / "handbook").mkdir()
    (folder / "page.md").write_text("Hello is a greeting.")
    extra = f"{TEAMS}sources: {{handbook: {{kind: folder, path: '{folder}'}}}}"
    text = policy_text(backend.url, "cache: {ttl: 1m}, retrieval: {source: handbook}", extra=extra)
    (policy := tmp_path / "policy.yaml").write_text(text)
    with (
        (tmp_path / "log").open("w") as log,
        gateway_process(
            *("serve", "--policy", policy, "--workers", workers),
            data_dir=tmp_path / "data",
            env={"GATEWAY_LOG_FORMAT": "json"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
            stdout=log,
            stderr=log,
        ) as gateway,
    ):
        answers = [gateway.chat(), gateway.chat(stream=True), gateway.chat("Job", headers=ASYNC)]
        answers += [gateway.post("/v1/responses"), gateway.get("/metrics", "key-admin")]
        assert [answer.status_code for answer in answers] == [200] * 5
        eventually(lambda: gateway.get("/readyz").json()["store_error"])


def test_a_call_that_is_cancelled_at_any_moment_ends_as_cancelled(redis_server):
    """Or a background loop would go on after it, and hold up the shutdown."""

    async def cancelled_after(turns):
        call = asyncio.create_task(connection.run(("PING",)))
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = call.cancel()
        await asyncio.wait([call])
        return call.cancelled() == was_running

    async def play():
        await connection.open()
        missed = [turns for turns in range(20) if not await cancelled_after(turns)]
        await connection.aclose()
        return missed

    connection = RedisConnection(RedisAddress.parse(redis_server.url, "cancelled"), 5)
    assert asyncio.run(play()) == []
