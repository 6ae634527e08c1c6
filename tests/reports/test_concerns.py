"""What is wrong for a team: its failures by cause, its long stages, and its policy's history."""

import time

import pytest

from tests.support.records import record, report_json, stored, team_report

SLOW = {"prefill": 400, "decode": 100}


def failed(status, code, **fields):
    return record({"prefill": 5}, outcome="error", status=status, error=code, **fields)


@pytest.mark.both_stores
def test_failures_are_counted_by_cause_with_their_latest_requests(store):
    down = [failed(502, "backend_unreachable", ago=100 - n, model="small") for n in range(70)]
    stored(store, [*down[:60], *(record() for _ in range(17))])
    shed = failed(503, "overloaded", also_refused=12)
    team = team_report(store, [*down[60:], shed], roll_up=False)
    first, second = team["failures"]
    assert (first["status"], first["requests"], first["models"]) == (502, 70, ["small"])
    assert [request["id"] for request in first["latest"]] == [r.id for r in down[:-4:-1]]
    assert (second["code"], second["requests"]) == ("overloaded", 13)
    assert team["concerns"][0]["title"] == "The latest 20 calls failed, and 83 in this period"
    assert sum(point["errors"] for point in team["series"]) == 83
    assert "could not be reached" in team["concerns"][0]["text"]


def test_codes_that_a_backend_makes_up_are_bounded_and_still_add_up(store):
    records = [failed(500, f"code_{n}") for n in range(200)]
    records += [failed(429, "slow_down") for _ in range(5)]
    failures = team_report(store, records)["failures"]
    assert (len(failures), failures[0]["code"], failures[-1]["status"]) == (17, "slow_down", None)
    assert sum(failure["requests"] for failure in failures) == 205


@pytest.mark.parametrize(
    ("odd", "count", "title"),
    [
        ({"stages": {"prefill": 2000, "decode": 50}}, 200, "Prefill takes 2"),
        ({"stages": {"prefill": 50, "decode": 3000}}, 4, "Decode takes"),
        ({"app_ms": {"search": 1500}}, 30, "The application's search takes 1.5"),
        ({"total_ms": 4200}, 30, "Other time takes 4.00 s"),
        ({"outcome": "error", "status": 500}, 1, "1 of 200 calls failed"),
        ({"outcome": "abandoned"}, 40, "20% of calls were abandoned"),
        ({"budget_met": False}, 9, "100% of calls missed their budget"),
        ({}, 0, None),
    ],
)
def test_whatever_stands_out_is_a_concern(store, odd, count, title):
    records = [record(**odd if n < count else {}) for n in range(200)]
    titles = [concern["title"] for concern in team_report(store, records)["concerns"]]
    assert [found[: len(title)] for found in titles] == ([title] if title else [])


@pytest.mark.both_stores
@pytest.mark.parametrize(
    ("apart_s", "since_s", "roll_up"),
    [(0.2, 3600, True), (0.2, 3600, False), (100, 3600, True), (0.2, 30 * 86400, True)],
)
def test_a_policy_that_comes_back_has_a_row_for_each_time(store, apart_s, since_s, roll_up):
    began = time.time() - (time.time() - 3000) // 10 * 10
    records = [
        record(None if policy == "B" else SLOW, policy=policy, ago=began - place * apart_s)
        for place, policy in enumerate("AAAAABBBBBBAAAAAAA")
    ]
    history = stored(store, [*records, record(team="b", ago=since_s * 0.9)], roll_up=roll_up)
    team = report_json(history, since_s)["teams"][0]
    rows = [(row["policy"], row["requests"]) for row in team["policies"]]
    assert rows == [("A", 5), ("B", 6), ("A", 7)]
    changes = [row["change"]["ttft_ms"]["p95"] for row in team["policies"][1:]]
    assert changes == pytest.approx([-0.75, 3], rel=0.03)
    assert [change["at"] for change in team["policy_changes"]] == [
        round(records[place].at, 3) for place in (5, 11)
    ]


@pytest.mark.parametrize(("order", "apart_s"), [("AAABABABBB", 0.05), ("AB" * 40 + "BB", 3)])
def test_workers_that_reload_at_different_moments_make_one_change(store, order, apart_s):
    records = [record(policy=p, ago=600 - place * apart_s) for place, p in enumerate(order)]
    rows = [(row["policy"], row["requests"]) for row in team_report(store, records)["policies"]]
    assert rows == [("A", order.count("A")), ("B", order.count("B"))]
