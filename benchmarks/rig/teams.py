"""Seeded simulated teams, whose latency and loss are known under every policy.

A team has one to four kinds of request, each with a label. For each kind, a lever is harmless
(a loss of up to 0.5%), doubtful (2% to 7%) or harmful (8% to 40%), and a stronger setting never
loses less than a milder one. Losses add up, and an answer that is cut off is wrong.
"""

import itertools
import math
import random
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

TEAMS = 20
NOTHING_TO_GAIN = (0, 10)  # every lever harms the first, and the second has nothing slow

FIXED_MS, PREFILL_MS, DECODE_MS, SMALL_SPEED_UP = 150, 0.2, 12, 3
THINKING = {None: 1, "medium": 0.5, "low": 0.15, "none": 0}  # of what it is at `high`
_TERSE = 0.55  # of an answer's length
_CACHEABLE = 0.95
_DRAWS = 2000  # requests from which a kind's true figures are worked out


class Settings(NamedTuple):
    prefix: bool = False
    effort: str | None = None
    terse: bool = False
    cap: int | None = None
    route: str | None = None  # `simple` or `all`


class Draw(NamedTuple):
    """What one request is like, before any lever."""

    input: int
    thinking: int
    output: int
    is_simple: bool
    jitter: float


class Served(NamedTuple):
    prefill_ms: float
    reasoning_ms: float
    decode_ms: float
    output: int
    thinking: int
    is_changed: bool
    is_cut_off: bool
    loss: float  # the chance that the answer is worse than the untuned one

    @property
    def total_ms(self) -> float:
        return self.prefill_ms + self.reasoning_ms + self.decode_ms


@dataclass(frozen=True)
class Kind:
    label: str
    share: float
    input: int
    is_volatile: bool  # its prompt is cached once the prefix lever is on
    thinking: int
    output: int
    runaway: float  # the share of answers that are 15 times as long
    simple: float  # the share that the built-in router sends small
    noise: float  # the chance of a win, and of a loss, between two equally good answers
    losses: dict[str, float]

    def draw(self, chance: random.Random) -> Draw:
        def near(middle: float, spread: float) -> int:
            return round(middle * chance.lognormvariate(0, spread))

        output = near(self.output, 0.4) * (15 if chance.random() < self.runaway else 1) + 2
        tokens = near(self.input, 0.25), near(self.thinking, 0.4), output
        return Draw(*tokens, chance.random() < self.simple, chance.lognormvariate(0, 0.15))

    def serve(self, draw: Draw, settings: Settings) -> Served:
        is_small = settings.route == "all" or (settings.route == "simple" and draw.is_simple)
        is_cached = settings.prefix and self.is_volatile
        effort = settings.effort if self.thinking else None
        acted = ["prefix"] * is_cached + ["terse"] * settings.terse + [effort] * bool(effort)
        acted += ["simple" if draw.is_simple else "hard"] * is_small
        output = round(draw.output * (_TERSE if settings.terse else 1))
        is_cut_off = output > (settings.cap or math.inf)
        output, thinking = min(output, settings.cap or output), draw.thinking * THINKING[effort]
        pace = draw.jitter / (SMALL_SPEED_UP if is_small else 1)
        fresh = draw.input * (1 - _CACHEABLE * is_cached)
        return Served(
            FIXED_MS * draw.jitter + fresh * PREFILL_MS * pace,
            thinking * DECODE_MS * pace,
            output * DECODE_MS * pace,
            output,
            round(thinking),
            bool(acted or settings.cap),
            is_cut_off,
            1 if is_cut_off else min(1, sum(self.losses[name] for name in acted)),
        )

    def truth(self, settings: Settings) -> tuple[float, float]:
        """The mean total time, and the loss."""
        served = [self.serve(draw, settings) for draw in self._draws]
        return fmean(s.total_ms for s in served), fmean(s.loss for s in served)

    def choices(self) -> list[Settings]:
        lengths = sorted(draw.output for draw in self._draws)
        caps = [None, *(lengths[int(_DRAWS * kept)] for kept in (0.96, 0.98, 0.99))]
        prefixes, efforts = {False, self.is_volatile}, THINKING if self.thinking else [None]
        ways = prefixes, efforts, (False, True), caps, (None, "simple", "all")
        return list(itertools.starmap(Settings, itertools.product(*ways)))

    @cached_property
    def _draws(self) -> list[Draw]:
        chance = random.Random(self.label)
        return [self.draw(chance) for _ in range(_DRAWS)]


def team(seed: int) -> list[Kind]:
    chance = random.Random(seed)

    def loss() -> float:
        ranges = (0, 0.005), (0.02, 0.07), (0.08, 0.4)
        return chance.uniform(*chance.choices(ranges, (50, 15, 35))[0])

    weights = [chance.uniform(1, 4) for _ in range(chance.randint(1, 4))]
    kinds = []
    for number, weight in enumerate(weights):
        losses = {"prefix": loss(), "terse": loss()}
        losses |= zip(("medium", "low", "none"), sorted(loss() for _ in range(3)), strict=True)
        losses |= zip(("simple", "hard"), sorted(loss() for _ in range(2)), strict=True)
        kinds.append(
            Kind(
                label=f"kind-{number}",
                share=weight / sum(weights),
                input=chance.choice((200, 800, 3000, 6000)),
                is_volatile=chance.random() < 0.5,
                thinking=chance.choice((0, 0, 200, 800)),
                output=chance.choice((20, 80, 250, 600)),
                runaway=chance.choice((0, 0, 0.01)),
                simple=chance.choice((0, 0.2, 0.6)),
                noise=chance.choice((0, 0.01, 0.04)),
                losses=losses,
            )
        )
    harmful = dict.fromkeys(kinds[0].losses, 0.3)
    if seed == NOTHING_TO_GAIN[0]:
        return [Kind("kind-0", 1, 3000, True, 200, 250, 0, 0.6, 0.01, harmful)]
    if seed == NOTHING_TO_GAIN[1]:
        return [
            Kind("kind-0", 1, 20, False, 0, 0, 0, 0, 0, dict.fromkeys(harmful, 0.0) | {"hard": 0.3})
        ]
    return kinds


def outcome(kinds: list[Kind], settings: list[Settings]) -> tuple[float, float]:
    """The share of the team's waiting that these settings save, and their loss."""
    before = sum(kind.share * kind.truth(Settings())[0] for kind in kinds)
    truths = [(kind.share, *kind.truth(own)) for kind, own in zip(kinds, settings, strict=True)]
    return 1 - sum(w * ms for w, ms, _ in truths) / before, sum(w * lost for w, _, lost in truths)


def best_gain(kinds: list[Kind], max_loss: float) -> float:
    """Of any policy, which may spend the whole loss on one kind, and needs no proof."""
    frontier = [(0.0, 0.0)]  # of loss and time
    for kind in kinds:
        truths = [kind.truth(settings) for settings in kind.choices()]
        sums = sorted(
            (lost + kind.share * more, ms + kind.share * its_ms)
            for lost, ms in frontier
            for its_ms, more in truths
        )
        frontier = []
        for lost, ms in sums:
            if lost <= max_loss and (not frontier or ms < frontier[-1][1]):
                frontier.append((lost, ms))
    return 1 - frontier[-1][1] / sum(kind.share * kind.truth(Settings())[0] for kind in kinds)
