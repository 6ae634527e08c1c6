"""Printing figures, and judging them against targets."""

from collections.abc import Iterable, Sequence


def percentile(values: Iterable[float], rank: float) -> float:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(len(ordered) * rank / 100))]


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, to be pasted into the docs as it is."""
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._judge(f"{what}: {measured:.4g} (at least {target:g})", measured >= target)

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._judge(f"{what}: {measured:.4g} (at most {target:g})", measured <= target)

    def _judge(self, line: str, met: bool) -> None:
        self.missed += not met
        print(f"{'met   ' if met else 'MISSED'} {line}", flush=True)
