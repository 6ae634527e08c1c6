"""What holding a clock saves, and costs, on a model with no late system message.

Conversations have a clock above their rules. A turn keeps its history if its system text is sent
as the last turn's was. It has the right minute if the model could tell the time from it.
"""

import random
import sys
from datetime import datetime, timedelta
from itertools import pairwise

from benchmarks.rig.results import print_table
from benchmarks.rig.templates import Worker, handbook

CONVERSATIONS, TURNS = 100, 10
PAUSES_S = {"An agent": (2, 15), "A person": (15, 120)}
GRAINS: dict[str, str | bool] = {"`false`": False, "`1m`": "1m", "`5m`": "5m", "`1h`": "1h"}


def shares(grain: str | bool, pauses_s: tuple[int, int]) -> list[str]:
    chance, worker, rules = random.Random(1), Worker(clock_grain=grain), handbook(2000)
    kept, right = [], []
    for number in range(CONVERSATIONS):
        seconds, sent = chance.randrange(80_000), []
        turns = [{"role": "user", "content": f"Question {number}"}]
        for _ in range(TURNS):
            seconds += chance.randint(*pauses_s)
            now = datetime(2026, 3, 4) + timedelta(seconds=seconds)
            system = {"role": "system", "content": f"Current time: {now}\n{rules}"}
            sent.append(worker.sent([system, *turns])[0]["content"])
            right.append(f" {now:%H:%M}:" in sent[-1])
            turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        kept += [one == other for one, other in pairwise(sent)]
    return [f"{sum(each) / len(each):.0%}" for each in (kept, right)]


def main() -> int:
    head = [f"{who}: {what}" for who in PAUSES_S for what in ("history kept", "right minute")]
    table = [
        [name, *(share for pauses in PAUSES_S.values() for share in shares(grain, pauses))]
        for name, grain in GRAINS.items()
    ]
    print_table(["`clock_grain`", *head], table)
    return 0


if __name__ == "__main__":
    sys.exit(main())
