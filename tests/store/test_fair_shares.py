"""No team, and no caller without a key, can push another's data out of the store."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.records.record import encode_record, new_record
from gateway.settings import MB, Settings
from gateway.store import buffered
from gateway.store.base import Entry, EntryKind, StoreError
from gateway.store.buffered import BufferedStore
from gateway.store.choice import open_store
from tests.support.gateway import eventually


def on_store(store, work):
    async def run():
        async with open_store(Settings(**store)) as (opened, _):
            return await work(opened)

    return asyncio.run(run())


def records_of(team, count, start):
    records = [new_record(start + n, "/v1/chat/completions", "hash") for n in range(count)]
    for record in records:
        record.team = team
    return records


@pytest.mark.both_stores
@pytest.mark.parametrize(("flooder", "kept"), [(None, [40, 10]), ("b", [25, 25])])
def test_a_flood_of_records_takes_no_more_than_its_share(store, flooder, kept):
    start = time.time() - 1000
    quiet, flood = records_of("a", 40, start), records_of(flooder, 100, start + 100)

    async def work(opened):
        await opened.add_records({r.id: encode_record(r) for r in quiet + flood})
        opened.history.roll_up()
        while await opened.prune(0, 50):
            pass
        return [[r for r in some if await opened.record(r.id)] for some in (quiet, flood)]

    assert on_store(store, work) == [quiet[-kept[0] :], flood[-kept[1] :]]


@pytest.mark.both_stores
def test_a_flood_of_entries_evicts_its_own(store):
    kind, later = EntryKind("test/1", room=10_000), time.time() + 60

    async def work(opened):
        for _ in range(20):  # putting one again takes no more room
            await opened.put_entries([Entry(kind, "a", b"x" * 799, later, "a")])
        await opened.put_entries(
            [Entry(kind, f"{n:02}", b"x" * 798, later, "b") for n in range(50)]
        )
        return [key for key in ("a", "40", "41", "49") if await opened.entry(kind, key)]

    assert on_store(store, work) == ["a", "41", "49"]


def test_a_full_write_buffer_still_takes_another_teams_data(store):
    async def work(opened):
        buffer = BufferedStore(opened, Settings(max_pending_records=20))
        quiet = records_of("a", 5, 0)
        for record in (*records_of("b", 30, 0), *quiet, *records_of(None, 30, 0)):
            buffer.add_record(record)
        for number in range(40):
            buffer.put(kind, str(number), value, 60, "b")
        buffer.put(kind, "a", value, 60, "a")
        assert (buffer.records_dropped, await buffer.get(kind, "a")) == (45, value)
        assert buffer.entries_dropped > 8
        assert all([await buffer.record(record.id) for record in quiet])

    kind, value = EntryKind("test/1"), bytes(MB)
    on_store(store, work)


def test_a_dropped_record_counts_for_each_refusal_that_shared_it(store):
    async def work(opened):
        buffer = BufferedStore(opened, Settings(max_pending_records=5))
        for record in records_of("b", 6, 0):
            record.also_refused = 99
            buffer.add_record(record)
        turned_away = buffer.records_dropped
        buffer.add_record(*records_of("a", 1, 0))
        return turned_away, buffer.records_dropped

    assert on_store(store, work) == (100, 200)


def test_a_record_is_never_both_stored_and_counted_as_dropped(store):
    class LostReplyError(StoreError):
        may_have_worked = True

    async def work(opened):
        async def add_and_fail(batch):
            await add(batch)
            raise LostReplyError("the reply was lost")

        buffer, add = BufferedStore(opened, Settings(max_pending_records=10)), opened.add_records
        for record in (first := records_of("b", 10, 0)):
            buffer.add_record(record)
        opened.add_records = add_and_fail
        await buffer.flush()
        for record in (later := records_of("a", 30, 0)):
            buffer.add_record(record)
        opened.add_records = add
        await buffer.flush()
        stored = sum([bool(await opened.record(record.id)) for record in first + later])
        return stored + buffer.records_dropped, buffer.records_dropped > 0

    assert on_store(store, work) == (40, True)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_batch_that_redis_took_in_part_is_not_counted_as_dropped_too(store):
    async def work(opened):
        async def go_away_after_one(name, *values):
            if calls.append(name) or len(calls) > 1:
                raise StoreError("Redis is shutting down")
            return await script(name, *values)

        buffer, script = BufferedStore(opened, Settings(max_pending_records=300)), opened._script
        for record in (first := records_of("b", 300, 0)):
            buffer.add_record(record)
        calls, opened._script = [], go_away_after_one
        await buffer.flush()
        for record in (later := records_of("a", 300, 0)):
            buffer.add_record(record)
        opened._script = script
        await buffer.flush()
        stored = sum([bool(await opened.record(record.id)) for record in first + later])
        return stored + buffer.records_dropped

    assert on_store(store, work) == 600


def test_one_teams_reports_leave_room_for_anothers(serve, monkeypatch):
    async def report(work):
        while work.args[-1] == "a" and not is_over:
            await asyncio.sleep(0.01)
        return work()

    monkeypatch.setattr(buffered, "call_in_subprocess", report)
    gateway, is_over = serve(), False
    with ThreadPoolExecutor(70) as threads:
        asked = [threads.submit(gateway.get, "/gateway/report") for _ in range(70)]
        try:
            assert eventually(lambda: [a for a in asked if a.done()])[0].result().status_code == 429
            assert gateway.get("/gateway/report", "key-b").status_code == 200
        finally:
            is_over = True
