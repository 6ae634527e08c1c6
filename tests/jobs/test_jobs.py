import base64
import sys
import threading

import openai
import pytest

from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import REQUESTS, eventually
from tests.support.jobs import ASYNC, reaches
from tests.support.policies import policy_text
from tests.support.process import environment_of, gateway_process
from tests.support.records import everything_stored

pytestmark = pytest.mark.both_stores

SECRET = "whsec_" + base64.b64encode(b"a signing key of thirty-two bytes").decode()
# A killed gateway's jobs wait for its leases to run out.
SHORT_LEASE = (
    sys.executable,
    "-c",
    "import gateway.cli.main as cli, gateway.jobs.runner as runner; runner.LEASE_S = 2; cli.main()",
)


@pytest.mark.parametrize("path", REQUESTS)
def test_a_job_is_accepted_run_under_its_rule_and_polled(serve, backend, path):
    gateway = serve("max_tokens: 50, stream: require")
    accepted = gateway.post(path, headers=ASYNC, stream=True)
    assert (accepted.status_code, accepted.headers["preference-applied"]) == (202, "respond-async")
    job = reaches(gateway, accepted, "completed")
    assert job["result"] == gateway.post(path, key="key-b").json()
    record = gateway.get(f"/gateway/requests/{job['request_id']}").json()
    assert (record["levers"], record["priority"]) == ({"cap": "50"}, "batch")
    assert gateway.get(accepted.headers["location"], "key-b").status_code == 404


def test_a_bad_request_is_refused_now_and_a_flagged_one_fails_later(serve, backend):
    gateway = serve("moderation: {backend: main}")
    assert gateway.chat(messages=[], headers=ASYNC).status_code == 400
    job = reaches(gateway, gateway.chat("forbidden", headers=ASYNC), "failed")
    assert (job["status_code"], job["error"]["code"], backend.model_calls) == (
        400,
        "content_policy_violation",
        [],
    )


def test_cancelling_closes_the_call_and_erases_the_prompt(serve, backend):
    backend.will_stream(30)
    gateway = serve()
    accepted = gateway.chat("zebra", headers=ASYNC)
    eventually(lambda: backend.received)
    assert gateway.post(f"{accepted.headers['location']}/cancel").json()["status"] == "cancelled"
    assert backend.received[0].hung_up.wait(2)
    assert gateway.http.delete(accepted.headers["location"]).json()["deleted"]
    gateway.stop()
    assert b"zebra" not in everything_stored(gateway.settings)


def test_jobs_are_bounded_expire_and_can_be_turned_off(serve, backend):
    go_on = threading.Event()
    backend.will_stream(go_on, *events.chat_stream("x"))
    gateway = serve(settings={"max_jobs": 1, "job_ttl": "500ms"})
    accepted = gateway.chat(headers=ASYNC)
    assert gateway.chat(headers=ASYNC).status_code == 429
    go_on.set()
    reaches(gateway, accepted, "completed")
    eventually(lambda: gateway.get(accepted.headers["location"]).status_code == 404)
    assert serve("jobs: false").chat(headers=ASYNC).status_code == 200


def test_one_teams_jobs_do_not_hold_up_anothers(serve, backend):
    backend.routes["/completions"] = Reply(stream=[0.3, *events.chat_stream("x")])
    gateway = serve(settings={"job_concurrency": 2})
    for _ in range(8):
        gateway.chat(headers=ASYNC)
    gateway.chat("From b", key="key-b", headers=ASYNC)
    eventually(lambda: b"From b" in b"".join(call.raw for call in backend.received))
    assert len(backend.received) <= 7


def test_a_rate_limited_job_waits_instead_of_failing(serve, backend):
    backend.will_answer({"error": "slow down"}, 429, headers={"retry-after-ms": "10"})
    gateway = serve()
    assert reaches(gateway, gateway.chat(headers=ASYNC), "completed")["status_code"] == 200


def test_the_webhook_is_signed_retried_and_goes_only_to_the_policys_url(serve, new_backend):
    receiver, intruder = new_backend(), new_backend()
    receiver.will_answer({}, 500)
    receiver.will_answer({})
    gateway = serve(
        extra=(
            f"teams: {{a: {{keys: key-a, webhook: {{url: '{receiver.url}/hook', "
            f"secret: '{SECRET}'}}}}}}"
        )
    )
    accepted = gateway.chat(headers=ASYNC, webhook_url=intruder.url)
    eventually(lambda: len(receiver.received) == 2)
    webhooks = openai.OpenAI(api_key="unused").webhooks
    for call in receiver.received:
        webhooks.verify_signature(call.raw, call.headers, secret=SECRET)
        assert (call.json["type"], call.json["data"]) == (
            "job.completed",
            {"id": accepted.json()["id"]},
        )
    assert len({call.headers["webhook-id"] for call in receiver.received}) == 1
    later = gateway.chat(headers=ASYNC).json()["id"]  # due after any third call would have been
    eventually(lambda: receiver.received[-1].json["data"]["id"] == later)
    assert (len(receiver.received), intruder.received) == (3, [])


def test_kill_9_with_jobs_queued_and_running_loses_none(serve, store, backend, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(policy_text(backend.url))
    backend.routes["/completions"] = Reply(stream=[30])
    options = {"data_dir": store["data_dir"], "env": environment_of(store)}
    with gateway_process("serve", "--policy", policy, command=SHORT_LEASE, **options) as gateway:
        with_effects = gateway.chat(store=True, headers=ASYNC)
        accepted = [gateway.chat(f"job {n}", headers=ASYNC) for n in range(40)]
        eventually(lambda: len(backend.received) == 8)
        gateway.process.kill()
        gateway.process.wait()
    backend.routes["/completions"] = lambda call: Reply(
        stream=events.chat_stream(call.json["messages"][0]["content"])
    )
    gateway = serve()
    results = [reaches(gateway, job, "completed", 20)["result"] for job in accepted]
    assert [result["choices"][0]["message"]["content"] for result in results] == [
        f"job {n}" for n in range(40)
    ]
    assert reaches(gateway, with_effects, "failed")["error"]["code"] == "job_interrupted"


def test_a_waiting_job_fails_once_its_key_is_revoked(serve, backend):
    keys = "teams: {a: {keys: [key-a, {name: leaked, key: lost}], limits: {concurrent: 1}}}"
    gateway = serve(extra=keys)
    backend.will_stream(released := threading.Event(), *events.chat_stream("Hi"))
    first = gateway.chat(headers=ASYNC)
    reaches(gateway, first, "in_progress")
    eventually(lambda: backend.received)
    waiting, path = gateway.chat(headers=ASYNC, key="lost"), gateway.settings.policy
    path.write_text(path.read_text().replace("leaked", "new").replace("lost", "other"))
    eventually(lambda: gateway.get("/v1/models", "lost").status_code == 401)
    released.set()
    job = reaches(gateway, waiting, "failed", timeout=15)
    assert gateway.get(f"/gateway/requests/{job['request_id']}").json()["key"] == "leaked"
    assert (job["status_code"], reaches(gateway, first, "completed")["status_code"]) == (401, 200)
