"""Which models a team may use, and how much it may spend."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from gateway.errors import GatewayError
from gateway.limits.limiter import LocalLimits
from gateway.limits.spend import SpendLimits, period_of
from gateway.policy.live import LivePolicy
from gateway.policy.problems import PolicyError
from gateway.settings import Settings
from gateway.store.rows import SqliteRows
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import Caller, eventually, levers
from tests.support.policies import parse, policy_text
from tests.support.process import gateway_process
from tests.support.records import record
from tests.support.sockets import Socket
from tests.support.storage import Storage

DOLLAR_A_CALL = "price: {input: 0, output: 500000}"  # each scripted answer has two tokens
PRICED = {"big": DOLLAR_A_CALL, "small": DOLLAR_A_CALL}


def team_a(**keys):
    teams = {"a": {"keys": "key-a", **keys}, "b": {"keys": "key-b"}}
    return json.dumps({"teams": teams})


def limit(amount, per="month", **keys):
    return team_a(limits={"spend": {"amount": amount, "per": per}}, **keys)


def code(reply):
    return reply.status_code, reply.json().get("error", {}).get("code")


def test_a_team_uses_and_sees_only_its_own_models(serve, backend):
    gateway = serve(extra=team_a(models=["small", "claude-*"]))
    for fields in (
        {"model": "big"},
        {"model": "big-upstream"},
        {"model": "small", "models": ["big-upstream"]},
        {"model": "small", "fallbacks": [{"model": "big-upstream"}]},
    ):
        assert code(gateway.chat(**fields)) == (403, "model_not_allowed")
    assert gateway.post("/v1/responses", model=None, prompt={"id": "p"}).status_code == 403
    assert gateway.post("/v1/embeddings", model="big", input="Hi").status_code == 403
    with Socket(gateway) as socket:
        assert socket.ask()["status"] == 403
    assert backend.model_calls == []
    assert [gateway.chat(model=name).status_code for name in ("small", "claude-x")] == [200, 200]
    assert [model.id for model in gateway.openai().models.list()] == ["small"]
    assert gateway.get("/v1/models/big").status_code == 404
    assert gateway.chat(key="key-b").status_code == 200


def test_routing_and_fallback_keep_to_the_list(serve, backend):
    gateway = serve("route: {simple: small}, fallback: small", extra=team_a(models="big"))
    assert "route" not in levers(gateway.chat("Thanks!"))
    backend.routes["/chat/completions"] = Reply({"error": {"message": "Down."}}, status=503)
    assert gateway.chat().status_code == 503
    assert {call.json["model"] for call in backend.model_calls} == {"big-upstream"}


@pytest.mark.parametrize(("model", "status"), [("small", 200), ("big", 403), (None, 403)])
def test_batches_and_passed_calls_keep_to_the_list(serve, backend, model, status):
    Storage(backend).routes["/images/generations"] = Reply({})
    passed = {"apis": ["files", "batches", "images"]}
    gateway = serve(extra=team_a(models="small", pass_through=passed))
    line = json.dumps({"custom_id": "1", "url": "/v1/embeddings", "body": {"model": model}})
    file = gateway.openai().files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = gateway.post("/v1/batches", input_file_id=file.id, endpoint="/v1/embeddings")
    image = gateway.post(
        "/v1/images/generations", prompt="A cat", **{"model": model} if model else {}
    )
    assert (batch.status_code, image.is_success) == (status, status == 200)


def test_a_limit_cannot_miss_an_unpriced_model(serve):
    with pytest.raises(PolicyError, match="cannot count 'small'"):
        parse(policy_text(big=DOLLAR_A_CALL, extra=limit(5)))
    parse(policy_text(big=DOLLAR_A_CALL, extra=limit(5, models="big")))
    parse(policy_text(kind="openai", big="name: gpt-5", small="name: gpt-5-mini", extra=limit(5)))
    assert code(serve(extra=limit(5), **PRICED).chat(model="new")) == (403, "model_not_allowed")


def test_the_limit_counts_the_gateways_own_calls_warns_and_refuses(serve, backend):
    backend.routes["/hook"] = Reply({})
    hook = {"url": f"{backend.url}/hook", "format": "slack"}
    rule = "route: {simple: small, always: Hello, shadow: {share: 100%}}"
    gateway = serve(rule, extra=limit(10, webhook=hook), **PRICED)
    for count in range(1, 5):
        assert gateway.chat(f"Hello {count}").status_code == 200
        eventually(lambda count=count: gateway.report()["a"]["cost"]["total"] == 2 * count)
    assert "$8.00 of its $10.00" in eventually(lambda: backend.calls("/hook"))[0].json["text"]
    gateway.chat("Hello 5")
    refused = eventually(lambda: (reply := gateway.chat("Hello 6")).is_error and reply)
    assert (code(refused), refused.headers["x-should-retry"]) == (
        (429, "insufficient_quota"),
        "false",
    )
    assert gateway.chat(key="key-b").status_code == 200
    eventually(lambda: len(backend.calls("/hook")) == 2)


@pytest.mark.both_stores
def test_fifty_clients_on_two_replicas_overshoot_by_the_calls_in_flight_at_most(
    serve, backend, store
):
    backend.routes["/chat/completions"] = Reply(stream=[0.03, *events.chat_stream("Hi")])
    gateways = [serve(extra=limit(200), settings={"workers": 2}, **PRICED) for _ in range(2)]

    def spend(number):
        caller = Caller(gateways[number % 2].url)
        with caller.http:
            while (reply := caller.chat()).status_code == 200:
                pass
        return code(reply)

    with ThreadPoolExecutor(50) as pool:
        assert set(pool.map(spend, range(50))) == {(429, "insufficient_quota")}
    calls = len(backend.model_calls)
    assert 200 <= calls <= 250
    for gateway in gateways:
        eventually(lambda g=gateway: f"${calls}.00 of $200.00" in g.get("/dashboard/view").text)


def test_what_was_spent_survives_kill_9(backend, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(
        policy_text(backend.url, extra=limit(3), **PRICED)
    )
    with gateway_process("serve", "--policy", path, data_dir=tmp_path) as gateway:
        assert [gateway.chat().status_code for _ in range(2)] == [200, 200]
        gateway.get("/gateway/report")
        gateway.process.kill()
    with gateway_process("serve", "--policy", path, data_dir=tmp_path) as gateway:
        assert [gateway.chat().status_code for _ in range(2)] == [200, 429]


def day(*parts):
    return (date(*parts) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("per", "first", "following"),
    [
        ("day", day(2026, 12, 31), day(2027, 1, 1)),
        ("week", day(2026, 12, 28), day(2027, 1, 4)),
        ("month", day(2026, 12, 1), day(2027, 1, 1)),
    ],
)
def test_a_limit_starts_again_with_the_calendar(tmp_path, per, first, following):
    today = day(2026, 12, 31)
    assert period_of(per, today) == (first, following)
    live = LivePolicy(Settings(), parse(policy_text(extra=limit(1, per), **PRICED)))
    limits, rows = live.current.team_specs["a"].limits, SqliteRows(tmp_path, "spend")
    spending = SpendLimits(LocalLimits(lambda: 0), live, rows, lambda: today * 86400)

    async def play():
        nonlocal today
        spending.count(record(price=(0, 0, 0, 50_000)))
        today = following - 1
        with pytest.raises(GatewayError, match="has spent"):
            await spending.admit("team a", limits, 0)
        today = following
        await spending.admit("team a", limits, 0)
        await rows.aclose()

    asyncio.run(play())


def test_a_response_in_the_background_counts_before_it_is_written(serve, backend):
    gateway = serve(extra=limit(5), kind="openai", **PRICED)
    queued = {"id": "resp_1", "object": "response", "status": "queued", "output": [], "usage": None}
    backend.will_answer(queued)
    assert gateway.post("/v1/responses", background=True, max_output_tokens=20).status_code == 200
    eventually(lambda: code(gateway.post("/v1/responses", background=True))[0] == 429, timeout=1)
    assert len(backend.received) <= 2
