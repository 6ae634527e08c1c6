"""Finding requests: for `GET /gateway/requests`, `gateway requests` and the dashboard."""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from gateway.records.record import Record
from gateway.records.search import Query
from gateway.reports.content import Table
from gateway.reports.formatting import UNKNOWN, duration, moment
from gateway.reports.reading import PeriodError, parse_period
from gateway.store.base import History, Snapshot
from gateway.units import parse_duration

FILTERS = ("key", "user", "label", "status", "slower_than")
PARAMETERS = ("team", "since", "until", "tz", *FILTERS, "limit")
USUAL_LIMIT, _HIGHEST_LIMIT = 100, 1000

_STATUS = re.compile(r"[1-5](\d\d|xx)|ok|error|blocked|abandoned")
_LONGEST_SEARCH_S = 10


class Found(NamedTuple):
    records: list[Record]  # the newest first
    next_until: float | None  # the `until` with which the search goes on, if there may be more


def parse_search(asked: Mapping[str, str | None], team: str | None) -> tuple[Query, int]:
    """The query and its limit. With no `since`, it covers all records. Raises PeriodError."""
    given = {name: value.strip() for name, value in asked.items() if value and value.strip()}
    since = given.get("since") or (None if "week" in given else "1970-01-02")
    period = parse_period(since, given.get("until"), given.get("week"), given.get("tz"))
    if (status := given.get("status")) and not _STATUS.fullmatch(status := status.lower()):
        raise PeriodError("status", "must be like 429 or 5xx, or ok, error, blocked or abandoned")
    try:
        slower = parse_duration(given["slower_than"]) * 1000 if "slower_than" in given else None
    except ValueError:
        raise PeriodError("slower_than", "must be a duration, such as 800ms or 5s") from None
    limit = given.get("limit", str(USUAL_LIMIT))
    if not (re.fullmatch("[0-9]{1,4}", limit) and 1 <= int(limit) <= _HIGHEST_LIMIT):
        raise PeriodError("limit", f"must be a whole number from 1 to {_HIGHEST_LIMIT}")
    key, user, label = map(given.get, ("key", "user", "label"))
    return Query(period.since, period.until, team, key, user, label, status, slower), int(limit)


def find_requests(history: History, query: Query, limit: int) -> Found:
    with history.snapshot() as snapshot:
        return newest(snapshot, query, limit)


def newest(snapshot: Snapshot, query: Query, limit: int) -> Found:
    found: list[Record] = []
    deadline = time.monotonic() + _LONGEST_SEARCH_S
    for latest_at, matches in snapshot.search(query):
        if len(found) > limit and found[limit].at >= latest_at:
            break
        if time.monotonic() > deadline and latest_at < query.until:
            if len(sure := [record for record in found if record.at > latest_at]) <= limit:
                return Found(sure, latest_at + 1e-6)
            break
        found = sorted([*found, *matches], key=lambda record: -record.at)[: limit + 1]
    return Found(found[:limit], found[limit - 1].at if len(found) > limit else None)


def requests_table(records: list[Record], zone: str) -> Table:
    rows = [
        [
            record.id,
            moment(record.at, "%d %b %H:%M:%S", zone),
            *(name or UNKNOWN for name in (record.team, record.key, record.label, record.model)),
            " ".join(str(part) for part in (record.status, record.error) if part),
            duration(record.ttft_ms),
            duration(record.total_ms),
        ]
        for record in records
    ]
    head = ["request", f"arrived ({zone})", "team", "key", "label", "model", "status"]
    return Table("Requests", [*head, "TTFT", "total"], rows, len(head))
