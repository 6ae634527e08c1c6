"""Refreshing a prefix before a backend's cache drops it."""

import asyncio
import heapq
import itertools
import json
import time
from functools import partial

import pytest
import yaml

from gateway.lab.simulator import chained_blocks
from gateway.levers.prefix.keep_warm import CacheWarmer
from gateway.levers.prefix.refresh import (
    CacheHistory,
    RefreshPayoff,
    head_of,
    stated_lifetime_s,
)
from gateway.observers import Observer
from gateway.policy import live
from gateway.server import worker as worker
from gateway.wire.prefill import prefill_only
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually
from tests.support.policies import assistant, system, tool, user
from tests.support.prompts import NAMES, RULES, Moving

LIFETIME_S = 300  # so a refresh is due after 270 s
STATED = "cache_lifetime: 5m"
WARM = "prefix: {keep_warm: {for: 1h}}"


class ManualClock(Observer):
    """Stands still until a test moves it. It watches requests, to move only once they are over."""

    def __init__(self):
        self._now = time.time() - 2 * 3600  # so that the report's period holds the refreshes
        self._timers, self._numbers, self._under_way = [], itertools.count(), set()

    def began(self, exchange):
        self._under_way.add(exchange.record.id)

    def finished(self, exchange):
        self._under_way.discard(exchange.record.id)

    def time(self):
        return self._now

    def call_at(self, at, begin):
        loop = asyncio.get_running_loop()
        timer = asyncio.Handle(begin, (), loop)
        heapq.heappush(self._timers, (at, next(self._numbers), timer, begin, loop))
        return timer

    def advance(self, seconds):
        """Return once all that falls due meanwhile has been done."""

        async def run(begin):
            await begin()

        eventually(lambda: not self._under_way, timeout=30)
        until = self._now + seconds
        while self._timers and self._timers[0][0] <= until:
            at, _, timer, begin, loop = heapq.heappop(self._timers)
            if not timer.cancelled():
                self._now = max(self._now, at)
                asyncio.run_coroutine_threadsafe(run(begin), loop).result(30)
        self._now = until


@pytest.fixture
def clock(monkeypatch):
    clock = ManualClock()
    monkeypatch.setattr(worker, "CacheWarmer", partial(CacheWarmer, clock=clock))
    return clock


@pytest.fixture
def serve(serve, clock):
    return partial(serve, observers=[clock])


def expiring(backend, clock, lifetime_s=LIFETIME_S):
    """Give the backend a cache. Return a list that gets the cached share of each call."""
    last_used, shares = {}, []

    def reply(request):
        text, at = json.dumps(request.json["messages"]), clock.time()
        blocks = list(chained_blocks(text, 16))
        cached = 4 * sum(at - last_used.get(block, 0) < lifetime_s for block in blocks)
        last_used.update(dict.fromkeys(blocks, at))
        shares.append(cached / (tokens := len(text) // 4))
        usage = {"prompt_tokens": tokens, "completion_tokens": 1}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return Reply(stream=[events.ROLE, events.delta(content="x"), *events.ending(usage=usage)])

    backend.routes["/chat/completions"] = reply
    return shares


def refreshes(backend):
    return [call.json for call in backend.model_calls if call.json.get("max_tokens") == 1]


def use_twice(gateway, **fields):
    for question in ("My secret", "Another"):
        assert gateway.chat(question, RULES, **fields).status_code == 200


def figures(gateway):
    return gateway.get("/gateway/report?since=3h").json()["teams"][0]


def test_a_prefix_outlasts_an_idle_gap_and_the_report_counts_the_cost(serve, backend, store, clock):
    shares, gateway = expiring(backend, clock), serve(WARM, big=STATED)
    use_twice(gateway, tools=[tool("f")], n=1)
    clock.advance(1000)
    gateway.chat("Back again", RULES, tools=[tool("f")])
    clock.advance(300)
    assert min(shares[1:]) > 0.9
    refresh = refreshes(backend)[0]
    assert (refresh["messages"], refresh["tools"]) == ([system(RULES), user(".")], [tool("f")])
    assert "n" not in refresh
    team, cost = figures(gateway), len(json.dumps(refresh["messages"])) // 4 + 1
    warm = team["keep_warm"]
    assert (team["requests"], warm["used"], warm["wasted"]) == (3, 3, 1)
    assert (warm["used_tokens"], warm["wasted_tokens"]) == (3 * cost, cost)
    gateway.stop()
    stored = b"".join(path.read_bytes() for path in store["data_dir"].rglob("*") if path.is_file())
    assert b"depot" not in stored


def test_a_conversation_is_kept_whole_and_in_place_of_its_head(serve, backend, clock):
    shares, gateway = expiring(backend, clock), serve(WARM, big=STATED)
    turns = [system(RULES), user(RULES.upper())]
    for _ in range(2):
        gateway.chat(messages=(turns := [*turns, assistant("x"), user("Go on")]))
    clock.advance(1000)
    gateway.chat(messages=[*turns, assistant("x"), user("Back again")])
    assert shares[-1] > 0.95
    assert refreshes(backend)[0]["messages"] == turns


def limited(limits):
    return {"extra": f"teams: {{a: {{keys: [key-a], limits: {limits}}}}}"}


CASES = {
    "off": ("prefix: true", {}, {}),
    "observed": (f"{WARM}, mode: observe", {}, {}),
    "stored": (WARM, {}, {"store": True}),
    "the provider's tool": (WARM, {}, {"tools": [{"type": "web_search"}]}),
    "over its budget": ("prefix: {keep_warm: {tokens_per_hour: 100}}", {}, {}),
    "over the team's limit": (WARM, limited("{requests_per_minute: 2}"), {}),
    "cached until the end": ("prefix: {keep_warm: {for: 290s}}", {}, {}),
    "control": (WARM, limited("{requests_per_minute: 20}"), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_refreshed_unless_it_is_allowed_and_safe(serve, backend, clock, case):
    levers, options, fields = CASES[case]
    expiring(backend, clock)
    use_twice(serve(levers, big=STATED, **options), **fields)
    clock.advance(600)
    assert len(refreshes(backend)) == (2 if case == "control" else 0)


@pytest.mark.parametrize(
    ("levers", "lifetime_s", "count"),
    [
        ("prefix: {keep_warm: {for: 12m}}", LIFETIME_S, 2),
        ("prefix: {keep_warm: {tokens_per_hour: 700}}", LIFETIME_S, 1),
        (WARM, 0, 3),
    ],
    ids=["for", "tokens_per_hour", "it does not help"],
)
def test_refreshing_stops(serve, backend, clock, levers, lifetime_s, count):
    expiring(backend, clock, lifetime_s)
    use_twice(serve(levers, big=STATED))
    clock.advance(3000)
    assert len(refreshes(backend)) == count


@pytest.mark.both_stores
def test_the_budget_is_each_teams_own_and_is_shared_by_replicas(serve, backend, clock):
    """It has room for one refresh, and is the same however many workers there are."""
    expiring(backend, clock)
    levers = "match: {team: '*'}, prefix: {keep_warm: {tokens_per_hour: 700}}"
    for replica in "12":
        gateway = serve(levers, big=STATED, settings={"workers": 2})
        for team in "aabb":
            gateway.chat("Hi", f"{team}{replica}\n{RULES}", key=f"key-{team}")
    clock.advance(1000)
    assert sorted(call["messages"][0]["content"][0] for call in refreshes(backend)) == ["a", "b"]


def test_on_ollama_no_cached_tokens_does_not_mean_a_miss(serve, backend, clock):
    expiring(backend, clock, 0)
    use_twice(serve(WARM, kind="ollama", big=STATED))
    clock.advance(1400)
    assert len(refreshes(backend)) == 5


def test_what_a_refresh_writes_to_the_cache_is_priced(serve, backend, clock):
    details = {"cached_tokens": 0, "cache_write_tokens": 1000}
    usage = {"prompt_tokens": 1000, "completion_tokens": 1, "prompt_tokens_details": details}
    stream = [events.ROLE, events.delta(content="x"), *events.ending(usage=usage)]
    backend.routes["/chat/completions"] = Reply(stream=stream)
    gateway = serve(WARM, big=f"{STATED}, price: {{input: 0, cache_write: 1000}}")
    use_twice(gateway)
    clock.advance(300)
    assert figures(gateway)["cost"]["levers"] == {"keep_warm": 1}


@pytest.fixture
def edit(monkeypatch, caplog):
    """Set one value in a gateway's policy file, and wait until that is in force."""
    monkeypatch.setattr(live, "POLL_INTERVAL_S", 0.01)
    caplog.set_level("INFO", "gateway")

    def edit(gateway, path, value):
        file = gateway.settings.policy
        policy = place = yaml.safe_load(file.read_text())
        *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
        for part in parents:
            place = place[part]
        place[last] = value(place[last]) if callable(value) else value
        caplog.clear()
        (draft := file.with_suffix(".new")).write_text(yaml.safe_dump(policy))
        draft.replace(file)
        eventually(lambda: "Reloaded" in caplog.text, timeout=30)

    return edit


def test_unrelated_edits_keep_the_prefixes_and_what_was_learned(serve, backend, clock, edit):
    expiring(backend, clock, 100)
    gateway = serve(f"name: null, {WARM}")
    use_twice(gateway)
    clock.advance(120)
    gateway.chat("A miss, after which refreshes come every 54 s", RULES)
    edits = {
        "teams.b.keys": ["key-b", "key-b2"],
        "teams.a.keys": ["key-a", "key-a2"],
        "rules.0.max_tokens": 400,
        "rules": lambda rules: [{"match": {"team": "b"}, "max_tokens": 9}, *rules],
        "models.small.name": "another",
        "backends.main.concurrency": 8,
    }
    for count, (path, value) in enumerate(edits.items(), 1):
        edit(gateway, path, value)
        clock.advance(55)
        assert len(refreshes(backend)) == count, path


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("rules.0.prefix", True),
        ("rules.0.prefix.keep_warm.for", "1m"),
        ("rules.0.mode", "observe"),
        ("rules", lambda rules: [{"match": {"team": "a"}}, *rules]),
        ("teams", {"b": {"keys": ["key-b"]}}),
        ("models.big.name", "another"),
        ("backends.main.api_key", "another-account"),
        ("backends.main.url", lambda url: url.replace("/v1", "/v2")),
    ],
)
def test_an_edit_that_bears_on_a_prefix_ends_its_refreshes(
    serve, backend, clock, edit, path, value
):
    expiring(backend, clock)
    gateway = serve(f"match: {{team: '*'}}, {WARM}", big=STATED)
    use_twice(gateway)
    clock.advance(300)
    edit(gateway, path, value)
    clock.advance(1000)
    assert (len(refreshes(backend)), gateway.get("/readyz").json()["task_error"]) == (1, None)


def test_a_refresh_goes_to_the_replica_that_holds_the_prefix(serve, new_backend, clock):
    replicas = [new_backend() for _ in range(3)]
    for replica in replicas:
        expiring(replica, clock)
    urls = f"backends: {{main: {{kind: generic, url: {[r.url for r in replicas]}}}}}"
    use_twice(serve(WARM, big=STATED, extra=urls))
    clock.advance(600)
    (holder,) = [replica for replica in replicas if replica.model_calls]
    assert len(refreshes(holder)) == 2


def test_a_worker_does_not_refresh_what_another_keeps_in_use(serve, backend, clock):
    expiring(backend, clock)
    idle, busy = (serve(WARM, big=STATED, settings={"workers": 2}) for _ in "ab")
    use_twice(idle)
    for _ in range(3):
        response = busy.chat("Hi", RULES)
        eventually(lambda response=response: "id" in idle.record(response))  # so it has flushed
        clock.advance(150)
    assert refreshes(backend) == []
    clock.advance(150)
    assert refreshes(backend)


def test_a_lifetime_that_is_not_stated_is_learned_from_a_miss(serve, backend, clock):
    shares, gateway = expiring(backend, clock, 100), serve(WARM)
    use_twice(gateway)
    for _ in range(2):
        clock.advance(120)
        gateway.chat("Back again", RULES)
    assert (shares[2], shares[-1] > 0.9) == (0, True)


def test_the_real_clock_brings_a_refresh(serve, backend, clock, monkeypatch):
    monkeypatch.setattr(worker, "CacheWarmer", CacheWarmer)
    expiring(backend, clock)
    gateway = serve(WARM, big="cache_lifetime: 600ms")

    def is_refreshed():
        use_twice(gateway)  # anew, since a refresh that a busy machine makes late is left out
        time.sleep(0.7)
        return refreshes(backend)

    eventually(is_refreshed, timeout=60)


def test_an_eviction_is_not_taken_for_a_lifetime():
    history = CacheHistory()
    history.record_gap(20, was_cached=False)  # nothing shows yet that it caches at all
    assert history.lifetime_s(None) == 300
    history.record_gap(1, was_cached=True)
    history.record_gap(20, was_cached=False)
    assert (history.lifetime_s(None), history.lifetime_s(60)) == (10, 60)
    history.record_gap(100, was_cached=True)
    history.record_gap(20, was_cached=False)
    assert history.lifetime_s(None) == 300


def test_where_nobody_returns_few_spells_are_refreshed():
    payoff = RefreshPayoff()
    for _ in range(20):
        assert payoff.is_worth_another()
        payoff.record(was_used=False)
    assert sum(payoff.is_worth_another() for _ in range(100)) == 10


@pytest.mark.parametrize("late", [False, True])
def test_a_head_holds_nothing_of_any_user(late):
    moving = Moving(big=f"late_system: {late}")
    for name in NAMES:
        plan = moving.plan(messages=[system(f"Customer: {name}\n{RULES}"), user(name)])
    assert head_of(plan).items == [system(RULES), user(".")]


@pytest.mark.parametrize(
    ("path", "kind", "model", "fields", "expected"),
    [
        ("/v1/messages", "anthropic", "claude-sonnet-5", {"stream": True}, {"max_tokens": 0}),
        (
            "/v1/messages",
            "anthropic",
            "claude-sonnet-5",
            {"tool_choice": {"type": "any"}},
            {"max_tokens": 1},
        ),
        ("/v1/messages", "vllm", "m", {}, {"max_tokens": 1}),
        ("/v1/responses", "openai", "gpt-4o", {}, {"max_output_tokens": 16, "store": False}),
        ("/v1/chat/completions", "openai", "gpt-5", {}, {"max_completion_tokens": 16}),
    ],
)
def test_a_refresh_is_the_smallest_call_that_the_backend_allows(
    path, kind, model, fields, expected
):
    plan = Moving(kind=kind, big=f"name: {model}").plan(path, **fields)
    before = json.dumps(plan.request.body)
    body = prefill_only(plan.request, plan.profile).body
    assert (body | expected, "stream" in body) == (body, False)
    assert json.dumps(plan.request.body) == before


def test_anthropic_is_refreshed_without_a_stream(serve, backend, clock):
    gateway = serve(WARM, kind="anthropic", big=f"{STATED}, cache_min_tokens: 8")
    use_twice(gateway, stream=True)
    clock.advance(300)
    assert (backend.last["max_tokens"], backend.last.get("stream")) == (0, None)
    assert "cache_control" in backend.last["system"][-1]


def test_a_lifetime_that_the_request_asks_for_counts():
    def lifetime(kind, path, **fields):
        plan = Moving(kind=kind).plan(path, **fields)
        return stated_lifetime_s(plan.request, plan.profile)

    hour = [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    assert lifetime("anthropic", "/v1/messages", system=hour) == 3600
    assert lifetime("anthropic", "/v1/messages", system=RULES * 3) == 300
    assert lifetime("openai", "/v1/responses", prompt_cache_retention="24h") == 86400
    assert lifetime("vllm", "/v1/responses") is None


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/responses", "instructions"), ("/v1/messages", "system")]
)
def test_the_head_of_the_other_apis_has_no_clock_and_no_question(path, field):
    plan = Moving().plan(path, **{field: f"Current time: 10:00\n{RULES}"})
    head = head_of(plan)
    assert (head.system_texts(), head.items) == ([RULES], [user(".")])
    assert plan.request.question() == "Hello"


def test_a_head_used_once_is_kept_only_where_the_teams_new_heads_come_back(serve, backend, clock):
    expiring(backend, clock)
    gateway = serve(WARM, big=STATED)
    gateway.chat("Hi", f"Yan\n{RULES}")
    clock.advance(300)
    assert refreshes(backend) == []
    for name in [*NAMES[:4] * 2, "Zoe"]:
        gateway.chat("Hi", f"{name}\n{RULES}")
    clock.advance(300)
    assert any("Zoe" in str(refresh) for refresh in refreshes(backend))
