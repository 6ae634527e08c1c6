"""Trials' figures, read at each scrape from the state that every replica shares."""

from collections.abc import Iterable
from typing import NamedTuple

import prometheus_client as prometheus

from gateway.trials.state import Run
from gateway.trials.summary import TrialSummary, summaries

GAUGES = {
    "trial_state": "1 for the state that a trial is in.",
    "trial_share": "The share of conversations that get the levers.",
    "trial_pairs": "Pairs, by how the levers' answer did.",
    "trial_gain": "The gain in answers, and the ends of its interval.",
    "trial_requests": "Requests in each arm.",
    "trial_ttft_seconds": "Time to the first token in each arm.",
}


def trial_metrics(runs: list[Run]) -> bytes:
    return prometheus.generate_latest(_Collector(summaries(runs, None)))


class _Collector(NamedTuple):
    trials: list[TrialSummary]

    def collect(self) -> list[prometheus.Metric]:
        metrics = {
            n: prometheus.Metric(f"gateway_{n}", said, "gauge") for n, said in GAUGES.items()
        }
        # A rule may have a stop beside a trial of other levers, and a series may stand only once.
        by_rule = {(trial.team, trial.rule): trial for trial in self.trials}
        for trial in by_rule.values():
            for name, labels, value in _samples(trial):
                if value is not None:
                    who = {"team": trial.team, "rule": trial.rule}
                    metrics[name].add_sample(f"gateway_{name}", who | labels, value)
        return [metric for metric in metrics.values() if metric.samples]


def _samples(trial: TrialSummary) -> Iterable[tuple[str, dict[str, str], float | None]]:
    quality = trial.quality
    for state in ("running", "passed", "stopped"):
        yield "trial_state", {"state": state}, trial.state == state
    yield "trial_share", {}, trial.share
    for outcome in ("wins", "ties", "losses", "unjudged"):
        yield "trial_pairs", {"outcome": outcome}, getattr(quality, outcome)
    for bound in ("gain", "low", "high"):
        yield "trial_gain", {"figure": bound}, getattr(quality, bound)
    for arm, times in trial.ttft_ms.items():
        yield "trial_requests", {"arm": arm}, trial.requests[arm]
        for rank, ms in times.items():
            yield "trial_ttft_seconds", {"arm": arm, "percentile": rank}, ms and ms / 1000
