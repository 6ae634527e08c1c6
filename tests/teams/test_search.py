"""Finding requests."""

import json
import random

import pytest

from gateway.records.search import Query, user_hash
from gateway.reports.requests import find_requests
from tests.support.records import record, stored

pytest_plugins = ["tests.support.command"]


@pytest.mark.both_stores
@pytest.mark.parametrize("is_summarised", [False, True])
def test_a_search_finds_what_reading_everything_would(store, is_summarised):
    rng = random.Random(1)

    def one(number):
        status = rng.choices([200, 429, 502], [200, 3, 1])[0]
        return record(
            ago=3000 - number + rng.choice([0.1, 0.2, 700]) * rng.random(),  # some end late
            team=rng.choice("aab"),
            key=rng.choices(["app", "rare"], [300, 1])[0],
            user=user_hash(f"u{rng.randrange(400)}"),
            label=rng.choice([None, "faq"]),
            status=status,
            outcome="ok" if status == 200 else "error",
            total_ms=rng.lognormvariate(6, 1),
        )

    records = list(map(one, range(2500)))
    history = stored(store, records, roll_up=is_summarised)
    filters = [{}, {"key": "rare"}, {"user": "u7"}, {"user": user_hash("u8")}, {"status": "5xx"}]
    filters += [{"label": "faq", "status": "error"}, {"slower_than_ms": 5000}, {"label": "none"}]
    filters += [{"since": records[900].at, "until": records[1000].at}]
    for query in (Query(team=team, **given) for given in filters for team in (None, "b")):
        wanted = sorted(filter(query.matches, records), key=lambda r: -r.at)
        first = find_requests(history, query, 5)
        rest = first.next_until and find_requests(
            history, query._replace(until=first.next_until), 20
        )
        found = first.records + (rest.records if rest else [])
        assert [r.id for r in found] == [r.id for r in wanted[:25]], query


def test_the_route_and_the_command_show_a_team_only_its_own(serve, gateway_command):
    gateway = serve(extra="teams: {a: {keys: [{name: checkout, key: key-a}]}, b: {keys: key-b}}")
    gateway.chat(user="ada@example.org", headers={"x-gateway-label": "faq"})
    gateway.post("/v1/messages", metadata={"user_id": "bo"})
    gateway.chat(user="ada@example.org", key="key-b")
    gateway.chat(messages=7)

    def found(query, key=None):
        reply = gateway.get(f"/gateway/requests?{query}", key)
        assert "example.org" not in reply.text
        return [(r["team"], r["status"]) for r in reply.json()["requests"]]

    assert found("key=checkout") == [("a", 400), ("a", 200), ("a", 200)]
    assert found("user=ada@example.org") == found("label=faq") == found("user=bo") == [("a", 200)]
    assert found("user=ada@example.org", "key-admin") == [("b", 200), ("a", 200)]
    assert (found("status=4xx&since=1h"), found("slower_than=1m")) == ([("a", 400)], [])
    for query, status in (
        ("team=b", 403),
        ("status=bad", 400),
        ("slower_than=5", 400),
        ("keys=x", 400),
    ):
        assert gateway.get(f"/gateway/requests?{query}").status_code == status
    assert "checkout" in gateway_command("requests", "--status", "400")[1]
    listed = json.loads(gateway_command("requests", "--team", "b", "--format", "json")[1])
    assert [r["team"] for r in listed["requests"]] == ["b"]
