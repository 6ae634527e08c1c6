"""Scheduled reports and alerts: each arrives once, whatever the replicas and restarts."""

import asyncio
import contextlib
import subprocess
import sys
import time
from datetime import datetime

import pytest

from gateway.notices import outbox
from gateway.policy.problems import PolicyError
from gateway.policy.schema import ScheduledReport
from gateway.reports import notifier
from gateway.reports.notifier import due_period
from gateway.store.rows import SqliteRows
from tests.support.backend import Reply
from tests.support.gateway import eventually
from tests.support.policies import parse, policy_text
from tests.support.records import record, stored
from tests.support.redis import start_redis

SECRET = "secret: whsec_c2VjcmV0c2VjcmV0c2VjcmV0"


@pytest.fixture
def notifying(serve, backend, monkeypatch):
    monkeypatch.setattr(notifier, "INTERVAL_S", 0.05)
    monkeypatch.setattr(notifier, "REPORT_CLAIM_S", 5)
    monkeypatch.setattr(outbox, "LEASE_S", 5)
    backend.routes["/hook"] = Reply({})

    def start(wanted, form=SECRET, levers=""):
        hook = f"webhook: {{url: '{backend.url}/hook', {form}}}"
        return serve(
            levers, extra=f"teams: {{a: {{keys: key-a, {hook}, {wanted}}}, b: {{keys: key-b}}}}"
        )

    return start


def told(backend, count):
    eventually(lambda: len(backend.calls("/hook")) >= count, timeout=30)
    return [call.json for call in backend.calls("/hook")]


@pytest.mark.both_stores
def test_an_alert_and_its_recovery_come_once_from_two_replicas(
    notifying, backend, store, monkeypatch
):
    monkeypatch.setattr(notifier, "MAX_CHECK_INTERVAL_S", 0.5)
    failed = {"outcome": "error", "status": 503}
    stored(store, [record(team=team, **failed) for team in "ab" for _ in range(10)])
    for _ in range(2):
        notifying("alerts: {error_rate: 50%, ttft: 1s}")
    told(backend, 1)
    stored(store, [record() for _ in range(30)])
    firing, resolved = told(backend, 2)
    assert (firing["type"], resolved["type"]) == ("alert.firing", "alert.resolved")
    assert firing["data"] == {"team": "a", "alert": "error_rate", "value": 1, "limit": 0.5}
    assert backend.calls("/hook")[0].headers["webhook-signature"].startswith("v1,")


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("body", [b"\xff{", b'{"broken": 5}', b'{"reported_at": 1e300}', 7])
def test_unreadable_rows_hold_up_no_alert(notifying, backend, store, body, caplog):
    async def damage():
        async with contextlib.aclosing(SqliteRows(store["data_dir"], "notices")) as rows:
            for team in ("gone", "a"):
                await rows.replace(team, 0, body)

    asyncio.run(damage())
    stored(store, [record(outcome="error", status=503) for _ in range(10)])
    gateway = notifying("alerts: true, report: true")
    assert told(backend, 1)[0]["type"] == "alert.firing"
    assert gateway.get("/readyz").json()["status"] == "ready"
    assert caplog.text.count("team 'a' cannot be read") == 1


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_file_of_notices_that_cannot_be_opened_is_shown(notifying, store):
    (store["data_dir"] / "notices.sqlite3").mkdir(parents=True)
    gateway = notifying("alerts: true")
    assert "notices" in eventually(lambda: gateway.get("/readyz").json()["task_error"])


@pytest.mark.parametrize("then", ["nothing", "the gateway restarts", "a newcomer writes first"])
def test_an_alert_is_resolved_after_redis_has_lost_it(
    notifying, backend, store, tmp_path, cleanup, monkeypatch, then
):
    monkeypatch.setattr(notifier, "MAX_CHECK_INTERVAL_S", 0.3)
    cleanup.callback((redis := start_redis(tmp_path)).stop)
    store |= {"redis_url": redis.url, "redis_prefix": "lost"}
    stored(store, [record(outcome="error", status=503) for _ in range(10)])
    gateway = notifying("alerts: true")
    told(backend, 1)
    (bodies,) = redis.client.keys("*notices*bodies")
    eventually(lambda: b'"outbox":[]' in redis.client.hget(bodies, "a"))
    if then == "a newcomer writes first":
        anew = redis.client.pipeline().flushall()
        anew.hset(bodies, "a", f'{{"created_at": {time.time()}}}')
        anew.zadd(bodies.replace(b"bodies", b"revisions"), {"a": time.time_ns() // 1000}).execute()
    else:
        redis.stop()
        redis.start()
    if then == "the gateway restarts":
        eventually(lambda: redis.client.hget(bodies, "a"), timeout=30)
        gateway.stop()
        notifying("alerts: true")
    stored(store, [record() for _ in range(30)])
    assert [event["type"] for event in told(backend, 2)] == ["alert.firing", "alert.resolved"]


@pytest.mark.parametrize(
    ("alerts", "fields", "said"),
    [
        ("{ttft: 50ms}", {}, "and the budget is 50 ms"),
        ("true", {"budget_met": False}, "0% of requests met their budget"),
    ],
)
def test_a_broken_ttft_budget_reaches_slack_after_a_restart(
    notifying, backend, store, alerts, fields, said
):
    stored(store, [record(**fields) for _ in range(10)])
    backend.routes["/hook"] = Reply({}, status=503)
    first = notifying(f"alerts: {alerts}", "format: slack")
    told(backend, 1)
    first.stop()
    tries, backend.routes["/hook"] = len(backend.calls("/hook")), Reply({})
    notifying(f"alerts: {alerts}", "format: slack")
    message = told(backend, tries + 1)[-1]
    assert message["text"].startswith("Alert, team a: ")
    assert said in message["text"]


@pytest.mark.both_stores
def test_each_scheduled_report_comes_once_and_holds_only_its_team(notifying, backend):
    gateways = [notifying("report: {schedule: '*/2 * * * * *'}") for _ in range(2)]

    def reports():
        for key in ("key-a", "key-b"):
            gateways[0].chat(key=key)
        found = [
            event["data"]["report"] for event in told(backend, len(backend.calls("/hook")) + 1)
        ]
        return found if found[1:] and any(report["teams"] for report in found) else None

    found = eventually(reports, timeout=30)
    assert [report["since"] for report in found[1:]] == [report["until"] for report in found[:-1]]
    assert {team["team"] for report in found for team in report["teams"]} == {"a"}


@pytest.mark.parametrize(
    ("schedule", "sent", "now", "period"),
    [
        ("weekly", "03-23 08:00", "03-30 07:59", None),
        ("weekly", "03-23 08:00", "03-30 08:00", ("03-23 00:00", "03-30 00:00")),
        ("weekly", "03-27 15:00", "03-31 12:00", ("03-23 00:00", "03-30 00:00")),
        ("Daily", "03-27 08:00", "03-30 09:00", ("03-27 00:00", "03-30 00:00")),
        ("0 */6 * * *", "03-27 06:00", "03-27 12:01", ("03-27 06:00", "03-27 12:00")),
    ],
)
def test_the_period_of_a_report(schedule, sent, now, period):
    def at(text):  # clocks go forward on the 29th
        return datetime.fromisoformat(f"2026-{text}+0{1 + (text > '03-29')}:00").timestamp()

    report = ScheduledReport(schedule=schedule, time_zone="europe/berlin")
    due = due_period(report, at(sent), at(now))
    assert (due and due[1][:2]) == (period and tuple(map(at, period)))


@pytest.mark.parametrize(
    ("team", "said"),
    [
        ("report: true", "needs a `webhook`"),
        ("report: {schedule: mondays}", "should be daily, weekly"),
        ("report: {time_zone: Mars}", "should be a time zone"),
        ("webhook: {url: 'http://h'}", "whsec_"),
    ],
)
def test_a_mistake_is_named(team, said):
    with pytest.raises(PolicyError, match=said):
        parse(policy_text(extra=f"teams: {{a: {{keys: k, {team}}}}}"))


def test_prometheus_is_told_each_teams_own_budget(serve):
    teams = "teams: {a: {keys: key-a}, b: {keys: key-b, alerts: {ttft: 3s}}, c: {keys: key-c}}"
    text = serve("budget: {ttft: 800ms}", extra=teams).get("/metrics", "key-admin").text
    assert [line for line in text.splitlines() if line.startswith("gateway_team_")] == [
        'gateway_team_ttft_budget_seconds{team="a"} 0.8',
        'gateway_team_ttft_budget_seconds{team="b"} 3.0',
        'gateway_team_error_budget_ratio{team="b"} 0.05',
    ]


def test_checking_alerts_loads_neither_the_policy_nor_the_request_path():
    """A new process does it every few seconds, and those imports would quadruple its cost."""
    script = "import sys, gateway.reports.alerts; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"pydantic", "gateway.upstream"} & {*loaded} == set()
