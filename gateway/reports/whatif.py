"""Replaying recorded requests against another policy, with no model and no text."""

import math
import time
from collections.abc import Mapping
from typing import Any

from gateway.policy.compiled import Policy
from gateway.reports.reading import HEADLINE, Reader
from gateway.reports.replay import Experience, Replay
from gateway.reports.speed import Speed
from gateway.reports.trip import trips_of
from gateway.store.base import History

_SAMPLE = 5000  # for each team
_NOT_KNOWN_FROM_RECORDS = (
    "Records cannot tell whether answers get worse (run `gateway eval`), nor how queues respond to"
    " a change of load: waiting time is kept as it was."
)


def predict(
    history: History,
    candidate: Policy,
    since_s: float,
    team: str | None,
    probed: Mapping[str, Speed],
) -> dict[str, Any]:
    now = time.time()
    with history.snapshot() as snapshot:
        period = Reader(snapshot, None, now - since_s, now).period(
            now - since_s, math.inf, HEADLINE
        )
        names = sorted({group.team for group in period.groups} - {""})
        samples = {name: snapshot.sample(period.since, math.inf, name, _SAMPLE) for name in names}
    # One team's requests show the speed of a model that another has never used.
    everyone = Experience([record for sample in samples.values() for record in sample])
    teams = []
    for name, sample in samples.items():
        if team in (None, name) and (trips := trips_of(sample)):
            replay = Replay(candidate, name, Experience(sample), everyone, probed)
            teams.append(replay.of_team(trips))
    return {
        "policy": candidate.hash,
        "since": round(period.since, 3),
        "until": round(now, 3),
        "teams": teams,
        "notes": [_NOT_KNOWN_FROM_RECORDS],
    }
