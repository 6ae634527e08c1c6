"""Reports, metrics and advice for a team that sends several kinds of request."""

import csv
import io

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from gateway.records.rollup import MAX_LABELS, Rollup
from gateway.records.summing import rollup_of
from gateway.reports.summary import build_report
from gateway.reports.terminal import print_report
from gateway.reports.web.views import request_view
from gateway.telemetry import metrics as labels
from tests.reports.files import written
from tests.support.records import record, stored, team_report

SLOW = {"prefill": 900, "decode": 100}


@pytest.mark.both_stores
def test_a_report_is_split_by_label_across_rules_summaries_and_loose_records(store):
    stored(store, [record(SLOW, label="search", ago=ago) for ago in (60, 900)] + [record()])
    loose = [record(SLOW, label="search", rule="other", outcome="error"), record(label="chat")]
    team = team_report(store, [*loose, record(label="theirs", team="b")], roll_up=False)
    found = [(r["label"], r["requests"], r["errors"], r["ttft_ms"]["p50"]) for r in team["labels"]]
    assert found == [
        ("search", 3, 1, pytest.approx(900, rel=0.02)),
        ("chat", 1, 0, pytest.approx(100, rel=0.02)),
    ]
    assert (team["requests"], team["labels"][1]["output_tokens"]["p50"]) == (5, 20)


def test_a_flood_of_made_up_labels_is_bounded_and_hides_no_real_one(store):
    flood = [record(label=f"id-{n}", ago=60 + n) for n in range(400)]
    real = [record(label="zebra", ago=30) for _ in range(5)]
    assert len(rollup_of(flood).labels) == MAX_LABELS + 1
    counts = {r["label"]: r["requests"] for r in team_report(store, flood + real)["labels"]}
    assert (len(counts), sum(counts.values())) == (MAX_LABELS + 1, 405)
    assert (counts["zebra"], counts["(others)"]) == (5, 400 - (MAX_LABELS - 1))


def test_a_summary_from_before_labels_merges_with_one_that_has_them():
    old = msgspec.msgpack.decode(rollup_of([record()]).encode())
    del old["labels"]
    merged = Rollup.decode(msgspec.msgpack.encode(old))
    merged.merge(Rollup.decode(rollup_of([record(label="x")]).encode()))
    assert (merged.count("requests"), merged.labels["x"].count("requests")) == (2, 1)


def test_a_label_stays_text_in_every_format(store):
    labelled = record(label='=cmd|"x";@a<img src=x>[red]')
    report = build_report(stored(store, [labelled]), 3600, None)
    for page in (written(report, "html"), request_view(labelled, "UTC")):
        assert ("&lt;img" in page, "<img" in page) == (True, False)
    rows = [row for row in csv.DictReader(io.StringIO(written(report, "csv"))) if row["label"]]
    assert {(row["rule"], row["label"]) for row in rows} == {
        ("(all)", "'=cmd|\"x\";'@a<img src=x>[red]")
    }
    print_report(report, Console(file=(out := io.StringIO()), width=132))
    assert labelled.label in out.getvalue()


def test_metrics_keep_a_few_labels_for_each_team_and_all_that_rules_name(
    serve, backend, monkeypatch
):
    monkeypatch.setattr(labels, "MAX_LABELS", 2)
    gateway, odd = serve(extra="rules: [{match: {label: named}}]"), 'a"} 1 \\ é'
    backend.will_answer({"error": {"message": "no"}}, 401)
    for label in ("failed", odd, "second", "third", "named", odd):
        gateway.chat(metadata={"gateway_label": label})
    gateway.chat(key="key-b", headers={"x-gateway-label": "third"})
    gateway.chat()
    families = text_string_to_metric_families(gateway.get("/metrics", "key-admin").text)
    samples = [sample for family in families for sample in family.samples]
    counted = {
        (sample.labels["team"], sample.labels["label"]): sample.value
        for sample in samples
        if sample.name == "gateway_label_ttft_seconds_count"
    }
    ours = {("a", odd): 2, ("a", "second"): 1, ("a", "(others)"): 1, ("a", "named"): 1}
    assert counted == ours | {("b", "third"): 1}
    totals = [
        sum(sample.value for sample in samples if sample.name == f"gateway_{name}_total")
        for name in ("requests", "label_requests")
    ]
    assert totals == [8, 7]


def test_advice_for_a_rule_is_drawn_from_that_rules_requests(store):
    def answers(rule, tokens, count):
        stages = {"prefill": 100, "decode": tokens * 5}
        return [record(stages, rule=rule, output_tokens=tokens) for _ in range(count)]

    records = answers("chat", 40, 90) + answers("essays", 2000, 10)
    (advice,) = team_report(store, records)["advice"]
    (rule,) = yaml.safe_load(advice["yaml"])["rules"]
    assert (rule["name"], rule["max_tokens"]) == ("essays", 1000)
    assert advice["text"].startswith("Under rule 'essays': Answers run to 2,000 tokens")
