"""Training a router from the outcomes of both tiers on a set of prompts.

The model is a ridge regression from a prompt's features to the quality that the small tier loses.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse  # type: ignore[import-untyped]
from sklearn.linear_model import Ridge  # type: ignore[import-untyped]

from gateway.lab.rows import LabError, read_rows
from gateway.levers.route import trained
from gateway.levers.route.lever import last_turn
from gateway.levers.route.trained import features
from gateway.policy.router_file import BUCKETS, FORMAT, VERSION, RouterFile, TrainedRouter
from gateway.policy.values import as_boolean
from gateway.wire.agent_context import own_words
from gateway.wire.chat.request import ChatRequest
from gateway.wire.jsoncodec import Json

_TIER_NAMES = {"small": ("small", "weak"), "large": ("large", "strong")}
_Z = 1.645  # one-sided, 95%
FOLDS = 5
_FEWEST_PROMPTS = 50
_PENALTIES = (1, 3, 10, 30)
_SHAPE_SCALE = 0.3  # puts a standardised measure on a par with a prompt's words
_MOST_WEIGHTS = 200_000


# Reading outcomes


class TierOutcome(NamedTuple):
    """How each tier did on one prompt."""

    prompt: str
    small: float  # quality, from 0 to 1
    large: float


def read_outcomes(path: Path) -> list[TierOutcome]:
    kinds: dict[str, int] = {}  # `ok` or `score`, with the first line that uses it

    def convert(row: Json, line: int) -> TierOutcome:
        outcome = TierOutcome(
            _prompt(row), *(_quality(row, tier, kinds, line) for tier in _TIER_NAMES)
        )
        if len(kinds) > 1:
            lines = f"line {kinds['ok']} has true or false and line {kinds['score']} a score"
            raise LabError(f"{path}: {lines}; use one kind of outcome throughout")
        return outcome

    rows = read_rows(path, convert)
    best = max(max(row.small, row.large) for row in rows) or 1.0
    return [TierOutcome(row.prompt, row.small / best, row.large / best) for row in rows]


def _prompt(row: Json) -> str:
    prompt = row.get("prompt")
    if prompt is None and isinstance(messages := row.get("messages"), list):
        turns = [m for m in messages if isinstance(m, dict) and isinstance(m.get("role"), str)]
        prompt = last_turn(ChatRequest({"messages": turns}))
    if not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError("needs a 'prompt' with text, or 'messages' with a user's turn")
    return own_words(prompt) or prompt  # as the router will see it


def _quality(row: Json, tier: str, kinds: dict[str, int], line: int) -> float:
    for kind, read in (("ok", _passed), ("score", _score)):
        for key in (f"{name}_{kind}" for name in _TIER_NAMES[tier]):
            if key in row:
                kinds.setdefault(kind, line)
                return read(key, row[key])
    raise ValueError(f"needs '{tier}_ok' (true or false) or '{tier}_score' (a number)")


def _passed(key: str, value: Any) -> float:
    passed = bool(int(value)) if value in (0, 1, "0", "1") else as_boolean(value)
    if passed is None:
        raise ValueError(f"'{key}' should be true or false, not {value!r:.40}")
    return float(passed)


def _score(key: str, value: Any) -> float:
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not 0 <= score < math.inf:
        raise ValueError(f"'{key}' should be a number from 0 up, such as 7.5, not {value!r:.40}")
    return score


# The trade-off between the share of requests sent small and the quality lost


class CurvePoint(NamedTuple):
    threshold: float
    small_share: float
    loss: float  # as a share of the large tier's quality
    loss_at_most: float  # with 95% confidence


def trade_off(outcomes: Sequence[TierOutcome], scores: Sequence[float]) -> list[CurvePoint]:
    """One point for each distinct score, from sending nothing small to sending everything."""
    count, whole = len(outcomes), sum(outcome.large for outcome in outcomes)
    ranked = sorted(zip(scores, outcomes, strict=True), key=lambda pair: -pair[0])
    points = [CurvePoint(1.0, 0.0, 0.0, 0.0)]
    sent, lost, squares = 0, 0.0, 0.0
    for score, tied in groupby(ranked, key=lambda pair: pair[0]):
        for _, outcome in tied:
            loss = outcome.large - outcome.small
            sent, lost, squares = sent + 1, lost + loss, squares + loss**2
        # The 1 stands for a loss not yet seen: a few lucky rows must not look like certainty.
        reach = _Z * math.sqrt(squares + 1 - lost**2 / count)
        points.append(CurvePoint(score, sent / count, lost / whole, (lost + reach) / whole))
    return points


def choose(points: Sequence[CurvePoint], max_loss: float) -> CurvePoint:
    """The point that sends the most small, among those that surely lose no more than this."""
    allowed = (p for p in points if p.loss_at_most <= max_loss and p.threshold > 0)
    return max(allowed, key=lambda point: point.small_share)


def apgr(points: Sequence[CurvePoint]) -> float | None:
    """The average share of the quality gap recovered, over all shares sent large. Random is 0.5."""
    gap = points[-1].loss
    if gap <= 0:
        return None
    lost = sum((b.small_share - a.small_share) * (a.loss + b.loss) / 2 for a, b in pairwise(points))
    return 1 - lost / gap


# Fitting


@dataclass(frozen=True)
class Training:
    file: RouterFile
    curve: list[CurvePoint]  # on held-out rows
    chosen: CurvePoint


def train(outcomes: Sequence[TierOutcome], max_loss: float, seed: int = 0) -> Training:
    """Choose a threshold by cross-validation, and then fit the router to all the rows."""
    folds = np.array(folds_of(outcomes, seed))
    _check(outcomes)
    table = _FeatureTable(outcomes)
    penalty = min(_PENALTIES, key=lambda penalty: table.held_out_error(folds, penalty))
    # The live router's own code gives the scores, so the threshold means the same when serving.
    routers = [TrainedRouter.of(table.fit(folds != fold, penalty)) for fold in range(FOLDS)]
    scores = [
        trained.judge(outcome.prompt, routers[fold]).score
        for outcome, fold in zip(outcomes, folds, strict=True)
    ]
    curve = trade_off(outcomes, scores)
    chosen = choose(curve, max_loss)
    file = table.fit(folds >= 0, penalty)
    file.threshold = chosen.threshold
    file.training = {
        "rows": len(outcomes),
        "small_quality": sum(outcome.small for outcome in outcomes) / len(outcomes),
        "large_quality": sum(outcome.large for outcome in outcomes) / len(outcomes),
        "penalty": penalty,
        "max_loss": max_loss,
        "held_out": chosen._asdict() | {"apgr": apgr(curve)},
    }
    return Training(file, curve, chosen)


def folds_of(outcomes: Sequence[TierOutcome], seed: int) -> list[int]:
    """Copies of a prompt share a fold, or the held-out rows would not be new to the model."""
    digests = [
        hashlib.sha256(f"{seed} {_plain(outcome.prompt)}".encode(errors="replace")).digest()
        for outcome in outcomes
    ]
    fold = {digest: at % FOLDS for at, digest in enumerate(sorted(set(digests)))}
    return [fold[digest] for digest in digests]


def _plain(prompt: str) -> str:
    return " ".join(prompt.lower().split())


def _check(outcomes: Sequence[TierOutcome]) -> None:
    prompts = len({_plain(outcome.prompt) for outcome in outcomes})
    if prompts < _FEWEST_PROMPTS:
        raise LabError(f"training needs {_FEWEST_PROMPTS} different prompts, and has {prompts}")
    if not any(outcome.large for outcome in outcomes):
        raise LabError("the large tier fails on every row, so there is no quality to keep")
    if len({outcome.large - outcome.small for outcome in outcomes}) == 1:
        raise LabError("the tiers compare the same way on every row, so there is nothing to learn")


class _FeatureTable:
    def __init__(self, outcomes: Sequence[TierOutcome]) -> None:
        buckets, shapes = [], []
        for outcome in outcomes:
            words, pairs, shape = features(outcome.prompt)
            buckets.append(np.array(sorted(words | pairs), dtype=np.int32))
            shapes.append(shape)
        sizes = np.array([len(row) for row in buckets])
        values = np.repeat(np.maximum(sizes, 1) ** -0.5, sizes)
        layout = (values, np.concatenate(buckets), np.concatenate([[0], sizes.cumsum()]))
        self._wording = sparse.csr_matrix(layout, shape=(len(outcomes), BUCKETS))
        self._shapes = np.array(shapes)
        self._losses = np.array([outcome.large - outcome.small for outcome in outcomes])

    def held_out_error(self, folds: Any, penalty: float) -> float:
        error = 0.0
        for fold in range(FOLDS):
            weights, shape_weights, bias = self._solve(folds != fold, penalty)
            held = folds == fold
            predicted = self._wording[held] @ weights + self._shapes[held] @ shape_weights + bias
            error += float(np.square(predicted - self._losses[held]).sum())
        return error

    def fit(self, rows: Any, penalty: float) -> RouterFile:
        weights, shape_weights, bias = self._solve(rows, penalty)
        kept = {int(at): float(f"{weights[at]:.4g}") for at in np.flatnonzero(weights)}
        return RouterFile(FORMAT, VERSION, 1.0, {}, bias, shape_weights.tolist(), kept)

    def _solve(self, rows: Any, penalty: float) -> tuple[Any, Any, float]:
        wording, shapes = self._wording[rows], self._shapes[rows]
        # A word that one prompt alone has teaches nothing, and might identify that prompt.
        counts = wording.getnnz(axis=0)
        common = np.flatnonzero(counts >= 2)
        common = np.sort(common[np.argsort(-counts[common], kind="stable")[:_MOST_WEIGHTS]])
        centre, scale = shapes.mean(axis=0), _SHAPE_SCALE / np.maximum(shapes.std(axis=0), 0.05)
        inputs = sparse.hstack([wording[:, common], (shapes - centre) * scale], format="csr")
        model = Ridge(alpha=penalty).fit(inputs, self._losses[rows])
        weights = np.zeros(BUCKETS)
        weights[common] = model.coef_[: len(common)]
        shape_weights = model.coef_[len(common) :] * scale
        return weights, shape_weights, float(model.intercept_ - centre @ shape_weights)
