"""What a provider's batch costs, and that it keeps to a team's limits."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from gateway.policy.prices import listed_prices
from tests.support.backend import Reply
from tests.support.gateway import eventually

# At a batch's half price, 1,000 tokens of output cost $1 on `big` and 10 cents on `small`.
PRICED = {"big": "price: {input: 0, output: 2000}", "small": "price: {input: 0, output: 200}"}
TEN_DOLLARS = {"limits": {"spend": {"amount": 10, "per": "month"}}}


def create(gateway, count=1, url="/v1/chat/completions", **body):
    line = {"custom_id": "1", "url": url, "body": {"model": "big", "max_tokens": 1000} | body}
    client, content = gateway.openai(), "\n".join([json.dumps(line)] * count).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h").id


def end(storage, batch, model="big-upstream", **usage):
    said = {"status": "completed", "model": model, "usage": {"input_tokens": 0} | usage}
    storage.collections["/batches"][batch] |= said


def shows_spent(gateway, dollars):
    return eventually(lambda: f"${dollars:.2f} of $10.00" in gateway.get("/dashboard/view").text)


def cost(gateway):
    return gateway.report()["a"]["cost"]["total"]


def test_its_tokens_count_once_when_it_has_ended(passing, storage):
    gateway = passing(a={"limits": {"tokens_per_minute": 1000}})
    first, second = create(gateway), create(gateway)
    end(storage, first, input_tokens=500, output_tokens=400)
    assert [gateway.get(f"/v1/batches/{first}").status_code for _ in range(2)] == [200, 200]
    assert gateway.chat().status_code == 200
    end(storage, second, input_tokens=500, output_tokens=400)
    gateway.openai().batches.list()
    assert gateway.chat().status_code == 429


def test_each_batch_of_a_listing_has_the_price_of_its_own_model(passing, storage):
    gateway = passing(**PRICED)
    for model in ("big", "small"):
        end(storage, create(gateway, model=model), f"{model}-upstream", output_tokens=3000)
    gateway.openai().batches.list()
    gateway.openai().batches.list()
    assert cost(gateway) == pytest.approx(3.3)


def test_many_short_prompts_are_not_priced_as_one_long_one(passing, storage):
    fresh, cached, *_ = listed_prices("openai/gpt-5.4", 1.79e9)
    assert fresh.tiers[0].start < 1_000_000
    gateway = passing(kind="openai", big="name: gpt-5.4")
    details = {"cached_tokens": 1_000_000}
    end(storage, create(gateway, 100), input_tokens=2_000_000, input_tokens_details=details)
    gateway.openai().batches.list()
    assert cost(gateway) == pytest.approx(float(fresh.base + cached.base) / 2, abs=0.01)


@pytest.mark.both_stores
def test_an_estimate_is_held_until_any_replica_sees_the_usage(passing, storage, backend, store):
    one, other = (passing(a=TEN_DOLLARS, **PRICED) for _ in range(2))
    first = create(one, 6)
    with pytest.raises(openai.RateLimitError, match=r"cost \$5.00, and your team has \$4.00 left"):
        create(other, 5)
    assert len(backend.calls("/batches")) == 1
    end(storage, first, output_tokens=2000)
    with ThreadPoolExecutor() as pool:
        seen = pool.map(lambda gateway: gateway.get(f"/v1/batches/{first}"), [one, other] * 3)
        assert {reply.status_code for reply in seen} == {200}
    shows_spent(one, 2)
    shows_spent(other, 2)
    create(one, 5)
    shows_spent(other, 7)


@pytest.mark.both_stores
def test_batches_that_are_made_at_once_do_not_pass_the_limit_together(passing, storage, store):
    gateways = [passing(a=TEN_DOLLARS, **PRICED) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        tried = [pool.submit(create, gateway, 4) for gateway in gateways * 4]
    refusals = [error for attempt in tried if (error := attempt.exception())]
    assert {error.code for error in refusals} == {"insufficient_quota"}
    assert len(refusals) >= 6
    shows_spent(gateways[0], 4 * (8 - len(refusals)))


def test_a_team_with_nothing_left_can_cancel_and_fetch_but_not_spend(passing, storage):
    gateway = passing(a=TEN_DOLLARS, **PRICED)
    client, batch = gateway.openai(), create(gateway, 10)
    assert gateway.chat().status_code == 429
    assert gateway.post("/v1/images/generations", model="big", prompt="A cat").status_code == 429
    assert client.files.content(client.batches.cancel(batch).output_file_id).text == "results"
    storage.collections["/batches"][batch] |= {"status": "cancelled", "usage": {"output_tokens": 5}}
    client.batches.retrieve(batch)
    assert gateway.chat().status_code == 200


@pytest.mark.parametrize(
    ("ending", "dollars"),
    [
        ({"status": "failed", "request_counts": {"completed": 0}}, 0),
        ({"status": "completed", "request_counts": {"completed": 3}}, 3),
        ({"status": "in_progress", "usage": {"output_tokens": 1}}, 3),
    ],
)
def test_the_estimate_stands_until_the_real_cost_is_known(passing, storage, ending, dollars):
    gateway = passing(a=TEN_DOLLARS, **PRICED)
    batch = create(gateway, 3)
    shows_spent(gateway, 3)
    storage.collections["/batches"][batch] |= ending
    gateway.openai().batches.retrieve(batch)
    create(gateway)
    shows_spent(gateway, dollars + 1)


def test_a_batch_that_the_provider_refuses_holds_nothing(passing, storage):
    gateway = passing(a=TEN_DOLLARS, **PRICED)
    storage.routes["/batches"] = Reply({"error": {"message": "No."}}, status=400)
    for _ in range(2):
        with pytest.raises(openai.BadRequestError):
            create(gateway, 9)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab1+" * 300_000}}


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ({"n": 3}, 3000),
        ({"max_tokens": None}, 4096),
        ({"url": "/v1/responses", "max_tokens": None, "max_output_tokens": 2000}, 2000),
        ({"url": "/v1/embeddings", "input": "word " * 4000}, 5000),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 2600),
    ],
)
def test_the_estimate_follows_the_lines(passing, line, tokens):
    price = "price: {input: 200000, output: 200000}"  # 10 cents for each token of a batch
    with pytest.raises(openai.RateLimitError) as refused:
        create(passing(a=TEN_DOLLARS, big=price, small=price), **line)
    said = refused.value.message.split("$")[1].split(".")[0]
    assert int(said.replace(",", "")) == pytest.approx(tokens / 10, rel=0.1)
