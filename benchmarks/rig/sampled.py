"""The `gateway` command under a sampler: SIGUSR1 starts it, and SIGUSR2 writes down its stacks."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType

from gateway.cli.main import main

_INTERVAL_S = 0.001
_stacks: Counter[tuple[CodeType, ...]] = Counter()


def _sample(_: int, frame: FrameType | None) -> None:
    stack = []
    while frame:
        stack.append(frame.f_code)
        frame = frame.f_back
    _stacks[tuple(stack)] += 1


def _write(*_: object) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    rows = [([f"{c.co_filename}:{c.co_name}" for c in stack], n) for stack, n in _stacks.items()]
    Path(os.environ["GATEWAY_DATA_DIR"], "stacks.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, _sample)
    signal.signal(
        signal.SIGUSR1, lambda *_: signal.setitimer(signal.ITIMER_REAL, *[_INTERVAL_S] * 2)
    )
    signal.signal(signal.SIGUSR2, _write)
    sys.exit(main())
