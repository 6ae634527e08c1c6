"""How many users get a trial's levers: more as the evidence grows, and few while none comes in."""

from msgspec import Struct

from gateway.trials import statistics
from gateway.trials.evidence import Evidence

PROMOTED_SHARE = 0.95
BLOCKED_SHARE = 0.1
MOST_UNPAIRED = 200  # changed requests with no judged pair, after which a trial is blocked

# Under `promote`: the share, once the loss is surely within this much more than `max_loss`.
_STEPS = ((0.5, 0.05), (0.25, 0.15))
# A small `compare.share` must not starve a trial of pairs, so it is raised to these: from half-way
# to being blocked, and while the trial is blocked.
_SAMPLED_WHEN_LATE, _SAMPLED_WHEN_BLOCKED = 0.1, 0.02

# Why a sampled request gave no pair.
NO_LEVER_ACTED, NOT_REPEATABLE, SECOND_BEST = "no_lever_acted", "not_repeatable", "second_best"
BUSY, OUT_OF_TOKENS, OTHER_ARM_FAILED = "busy", "out_of_tokens", "other_arm_failed"
JUDGE_AWAY, JUDGE_SLOW, REPEAT, STORE_AWAY = "judge_away", "judge_slow", "repeat", "store_away"


class Blocker(Struct, frozen=True):
    """Why no evidence is coming in, and what the operator can do, as sentences."""

    cause: str
    remedy: str


ANOTHER_JUDGE = (
    "Set `trial.compare.judge` to a stronger model, to a `url` that checks answers, or to `equal`"
    " if answers should not change at all."
)
_BY_SKIP = {
    NOT_REPEATABLE: Blocker(
        "The requests have effects at the provider or continue what it stores, so they cannot be"
        " sent twice to make a pair.",
        "Set `trial.compare.share: 0%` to go by signals and feedback alone.",
    ),
    SECOND_BEST: Blocker(
        "The requests are answered after a failure, so they do not show what the levers do.",
        "Mend the failing backend or model; `gateway report` names it.",
    ),
    BUSY: Blocker(
        "The backend has no slot to spare for second answers, or they take too long.",
        "Add capacity, or raise the backend's `concurrency`.",
    ),
    OUT_OF_TOKENS: Blocker(
        "The trial has used up its tokens for this hour.",
        "Raise `trial.compare.tokens_per_hour`, or lower `trial.compare.share` so that they last.",
    ),
    OTHER_ARM_FAILED: Blocker(
        "The second calls, which give the other arm's answer, are failing.",
        "Run `gateway check FILE --live`, and mend the model that fails.",
    ),
    JUDGE_SLOW: Blocker(
        "The judge is too slow to keep up.",
        "Speed it up, or set `trial.compare.judge` to a faster one.",
    ),
    REPEAT: Blocker(
        "The requests repeat a few conversations, which are not independent evidence.",
        "Send more varied traffic under this rule. If all conversations open with the same user"
        " message, send a user id and set `trial.unit: user`.",
    ),
    STORE_AWAY: Blocker(
        "The gateway's store cannot be reached, so no pairs are made.",
        "Bring the store back; `/readyz` says what is wrong with it.",
    ),
}
_NO_PAIRS = Blocker(
    f"{MOST_UNPAIRED} changed requests have given no judged pair.",
    "See whether they fail, come from the response cache or wait for a slow judge.",
)
_JUDGE_UNRELIABLE = Blocker(
    "The judge often gives no opinion, or has missed its latest planted pairs.", ANOTHER_JUDGE
)


def earned_share(share: float, evidence: Evidence, max_loss: float) -> float:
    """For a trial that is to be promoted and has not passed yet."""
    at_worst = evidence.at_worst
    steps = (s for s, slack in _STEPS if statistics.is_surely_above(at_worst, -max_loss - slack))
    return max(share, next(steps, 0)) if share and at_worst.pairs else share


def sampled_share(compare_share: float, unpaired: float) -> float:
    """For how many requests the other arm answers too, after so many that gave no pair."""
    if not compare_share or unpaired < MOST_UNPAIRED / 2:
        return compare_share
    is_blocked = unpaired >= MOST_UNPAIRED
    return max(compare_share, _SAMPLED_WHEN_BLOCKED if is_blocked else _SAMPLED_WHEN_LATE)


def failed_judge(checks: list[int]) -> Blocker:
    cause = (
        f"The judge cannot pass answers that differ: of {len(checks)} planted pairs it got"
        f" {checks.count(1)} right, and preferred the bad answer in {checks.count(-1)}."
    )
    return Blocker(cause, ANOTHER_JUDGE)


def silent_judge(trouble: str) -> Blocker:
    cause = f"The judge gives no opinion ({trouble}), so no pairs can be made."
    return Blocker(cause, f"Unless it is only down, it is too weak to judge. {ANOTHER_JUDGE}")


def blocker_among(skipped: dict[str, int]) -> Blocker:
    """The commonest of the causes for which no pair has counted lately."""
    known = {cause: count for cause, count in skipped.items() if cause != NO_LEVER_ACTED}
    if not known:
        return _NO_PAIRS
    return _BY_SKIP.get(max(known, key=known.__getitem__), _JUDGE_UNRELIABLE)
