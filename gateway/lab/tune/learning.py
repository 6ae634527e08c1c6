"""Training a router on the pairs of a trial that sent every request to the small model."""

import hashlib
from itertools import pairwise
from pathlib import Path

from gateway.lab.rows import LabError
from gateway.lab.training import TierOutcome, train
from gateway.levers.route.lever import last_turn
from gateway.levers.route.trained import score_of
from gateway.reports.tuning import Candidate
from gateway.runtime.files import write_whole
from gateway.store.texts import TrialPairStore
from gateway.trials.state import TrialRun
from gateway.wire.apis import CONVERSATIONS
from gateway.wire.jsoncodec import encode

# A router that used all of the allowed loss could never be proved to stay within it.
_PARTS_OF_THE_LOSS = (0.65, 0.3)
_LEAST_SHARE = 0.05
_LOWEST_SCORE = score_of(0.3)  # no request goes small that is expected to lose more often


class Learned:
    """A router, and each threshold worth trying. Raises LabError if there is nothing to learn."""

    def __init__(self, data_dir: Path, run: TrialRun, allowed: float) -> None:
        outcomes = [
            TierOutcome(prompt, 1 + pair.score, 1)
            for pair in TrialPairStore(data_dir).scan(run.started_at, run.terms.team)
            if pair.trial == run.id and pair.on.model != pair.control.model
            if pair.api in CONVERSATIONS
            if (prompt := last_turn(CONVERSATIONS[pair.api](pair.request)))
        ]
        training = train(outcomes, allowed)
        self._file = training.file
        # Each threshold lies between two held-out scores, since the final router's differ a little.
        usable = [
            point._replace(threshold=(point.threshold + lower.threshold) / 2)
            for point, lower in pairwise(training.curve)
            if point.threshold >= _LOWEST_SCORE and point.small_share >= _LEAST_SHARE
        ]
        within = ([p for p in usable if p.loss <= allowed * part] for part in _PARTS_OF_THE_LOSS)
        self.points = list(dict.fromkeys(points[-1] for points in within if points))
        if not self.points:
            raise LabError("no router could tell which requests the small model gets right")

    def candidates(self, of_all: Candidate, policy_path: Path) -> list[Candidate]:
        """Writes the router beside the policy. Its name never stands for other weights."""
        self._file.threshold = self.points[0].threshold
        content = encode(self._file) + b"\n"
        name = f"router-{hashlib.sha256(content).hexdigest()[:12]}.json"
        write_whole(policy_path.parent / name, [content])
        small = of_all.keys["route"]["simple"]
        return [
            Candidate(
                "route",
                f"{point.small_share:.0%} to {small}, by a learned router",
                {
                    "route": {
                        "simple": small,
                        "router": name,
                        "threshold": round(point.threshold, 6),
                    }
                },
                round(of_all.gain * point.small_share, 3),
                point.small_share,
            )
            for point in self.points
        ]
