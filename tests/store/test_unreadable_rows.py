"""A stored row that cannot be read is skipped and counted, and takes nothing else with it."""

import asyncio
import contextlib
import math
import sqlite3
import time

import pytest
import redis

from gateway.records.record import encode_record, new_record
from gateway.records.rollup import Rollup
from gateway.reports.summary import build_report
from gateway.settings import Settings
from gateway.store.choice import open_store
from tests.support.records import record, report_json, stored

pytestmark = pytest.mark.both_stores


def on_store(store, work):
    async def run():
        async with open_store(Settings(**store)) as (opened, _):
            return await work(opened)

    return asyncio.run(run())


def store_with(store, fields, **usual):
    """A record with this JSON added, as an earlier release wrote whatever a backend said."""
    made = record(**usual)
    body = b"%b,%b}" % (encode_record(made)[:-1], fields.encode())
    on_store(store, lambda opened: opened.add_records({made.id: body}))
    return made.id


def overwrite(store, table, body):
    if "redis_url" in store:
        with redis.Redis.from_url(store["redis_url"]) as client:
            key = f"{store['redis_prefix']}:1:{{history}}:{table}"
            client.hset(key, mapping=dict.fromkeys(client.hkeys(key), body))
    else:
        with contextlib.closing(sqlite3.connect(store["data_dir"] / "gateway.sqlite3")) as db, db:
            db.execute(f"UPDATE {table} SET body = ?", [body.lstrip(b"0")])


def counts(history):
    report = report_json(history)
    return {team["team"]: team["requests"] for team in report["teams"]}, report["unreadable_rows"]


def test_unreadable_records_are_counted_before_and_after_they_are_rolled_up(store):
    store_with(store, f'"backend_ms":{{"prefill":{10**400}}}')
    store_with(store, '"backend_ms":{"prefill":null}')  # it was NaN
    store_with(store, f'"cached_tokens":{10**400}', team="b")
    store_with(store, '"backend_ms":{"queue":1e308,"prefill":-1e308}')  # the rest of it is sound
    history = stored(store, [record(), record()], roll_up=False)
    loose = report_json(history)["teams"][0]
    assert counts(history) == ({"a": 3}, 3)
    history.roll_up()
    assert counts(history) == ({"a": 3}, 3)
    assert [build_report(history, 3600, team).unreadable_rows for team in "abc"] == [2, 1, 0]
    for team in (loose, report_json(history)["teams"][0]):
        assert (len(team["groups"]), len(team["policies"])) == (1, 1)


def test_a_record_that_is_not_even_json_is_counted_and_expires(store):
    lost = record()
    lost.id = new_record(lost.at, "", "").id  # which is then all that tells its time
    stored(store, [lost], roll_up=False)
    overwrite(store, "records", b'\xff{"at":1.2.3')
    history = stored(store, [record()])
    assert counts(history)[0] == {"a": 1}
    assert counts(history)[1] == 1
    on_store(store, lambda opened: opened.prune(time.time() + 1, 100))
    assert on_store(store, lambda opened: opened.record(lost.id)) is None


@pytest.mark.parametrize(
    "body",
    [
        b"no rollup",
        b"0" * 12 + Rollup(first=1, sums={"requests": math.nan}).encode(),
        b"0" * 12 + Rollup(first=1, sketches={"ttft": {10**9: 1}}).encode(),
    ],
    ids=["garbage", "nan", "overflow"],
)
def test_an_unreadable_rollup_is_counted_and_later_records_still_join(store, body):
    history = stored(store, [first := record()])
    overwrite(store, "rollups", body)
    stored(store, [record(team="b")])
    assert counts(history) == ({"b": 1}, 1)
    (later := record()).at = first.at
    stored(store, [later])
    assert counts(history) == ({"a": 1, "b": 1}, 1)


def test_the_report_says_how_many_and_a_look_up_is_not_found(store, serve):
    request_id = store_with(store, f'"backend_ms":{{"prefill":{10**400}}}')
    gateway = serve()
    gateway.chat()
    text = gateway.get("/gateway/report?format=html").text
    assert "without 1 stored row that could not be read" in text
    assert gateway.get(f"/gateway/requests/{request_id}").status_code == 404
