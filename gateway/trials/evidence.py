"""What a trial's pairs prove, and how many users may therefore get its levers."""

from msgspec import Struct

from gateway.trials import statistics
from gateway.trials.judge import JudgeTrust, PairResult, judge_trust, with_check
from gateway.trials.statistics import Scores, TrialState

# A verdict needs fewer conversations than this, so counting a forgotten one twice cannot cause it.
_CONVERSATIONS_KEPT = 500
_PAIRS_KEPT = 16  # of one conversation
# A pair's outcome as one letter: a win, a tie and a loss of each kind, and one with no opinion.
_PLAIN, _JUDGED, _DOUBTED, _UNJUDGED = "abc", "def", "ghi", "?"

PROMOTED_SHARE = 0.95
BLOCKED_SHARE = 0.1
MAX_UNPAIRED = 200  # changed requests with no judged pair, after which a trial is blocked

# Under `promote`, each (share, slack) is reached once the loss is surely below `max_loss` + slack.
_PROMOTION_STEPS = ((0.5, 0.05), (0.25, 0.15))
# A small `compare.share` must not starve a trial of pairs, so it is raised to at least these.
SAMPLED_WHEN_LATE = 0.1  # once the trial is half-way to being blocked
_SAMPLED_WHEN_BLOCKED = 0.02

# Why a sampled request gave no pair.
NO_LEVER_ACTED, NOT_REPEATABLE, SECOND_BEST = "no_lever_acted", "not_repeatable", "second_best"
BUSY, OUT_OF_TOKENS, OTHER_ARM_FAILED = "busy", "out_of_tokens", "other_arm_failed"
JUDGE_AWAY, JUDGE_SLOW, REPEAT, STORE_AWAY = "judge_away", "judge_slow", "repeat", "store_away"


class PairEvidence(Struct):
    """The scores of a run's pairs, grouped by how far each can be relied on.

    An unreliable pair counts against whichever verdict is being considered. Leaving it out would
    let the equal answers, which need no judge, pass any lever.

    The pairs of one conversation are not independent, so together they count as one: their mean.
    """

    plain: Scores = Scores()  # decided with no judge
    judged: Scores = Scores()
    doubted: Scores = Scores()  # judged while the judge was failing its checks
    unjudged: float = 0  # the answers differed, and the judge gave no opinion
    checks: list[int] = []  # the judge's results on planted pairs
    conversations: dict[str, str] = {}  # the outcomes of each, the least recently seen first

    def add(self, compared: PairResult, conversation: str | None = None) -> None:
        if compared.check is not None:
            self.checks = with_check(self.checks, compared.check)
        if compared.score is None:
            outcome = _UNJUDGED
        else:
            judged = _DOUBTED if self.judge == "failed" else _JUDGED
            outcome = (judged if compared.is_judged else _PLAIN)[1 - compared.score]
        if conversation is None:
            self._count(outcome, 1)
            return
        if earlier := self.conversations.pop(conversation, ""):
            self._count(earlier, -1)
        self.conversations[conversation] = outcomes = (earlier + outcome)[-_PAIRS_KEPT:]
        self._count(outcomes, 1)
        if len(self.conversations) > _CONVERSATIONS_KEPT:
            del self.conversations[next(iter(self.conversations))]

    @property
    def judge(self) -> JudgeTrust:
        return judge_trust(self.checks)

    @property
    def scores(self) -> Scores:
        return self.plain.plus(self.judged).plus(self.doubted)

    @property
    def at_best(self) -> Scores:
        """Any judge may stop a lever, since that only brings back the answers as they were."""
        return self.scores.plus(Scores(wins=self.unjudged))

    @property
    def at_worst(self) -> Scores:
        return self._at_worst(trusts_judge=self.judge == "trusted")

    def interval(self) -> tuple[float, float]:
        return statistics.lower_bound(self.at_worst), statistics.upper_bound(self.at_best)

    def verdict(self, max_loss: float) -> TrialState:
        if statistics.is_surely_below(self.at_best, -max_loss):
            return "stopped"
        return "passed" if statistics.is_surely_above(self.at_worst, -max_loss) else "running"

    def pairs_needed(self, max_loss: float) -> int | None:
        """None where pairs like these would never bring a verdict.

        Unless the judge is failing its checks, the pairs to come are taken to get its opinion.
        """
        if self.judge == "failed":
            like = self.plain.plus(Scores(losses=self.judged.pairs + self.doubted.pairs))
        else:
            like = self.plain.plus(self.judged)
        if like.pairs and (like.gain or 0) > -max_loss:
            so_far = self._at_worst(trusts_judge=self.judge != "failed")
            return statistics.pairs_needed(so_far, max_loss, like)
        if (self.scores.gain or 0) < -max_loss:
            return statistics.pairs_needed(self.at_best, max_loss, self.scores)
        return None

    def _at_worst(self, *, trusts_judge: bool) -> Scores:
        judged = self.judged if trusts_judge else Scores(losses=self.judged.pairs)
        return self.plain.plus(judged).plus(Scores(losses=self.doubted.pairs + self.unjudged))

    def _count(self, outcomes: str, weight: int) -> None:
        """Add the mean of a conversation's outcomes, or with a weight of -1 take it out again."""

        def plus(total: float, letter: str) -> float:
            return round(total + weight * round(outcomes.count(letter) / len(outcomes), 6), 6)

        self.plain = Scores(*map(plus, self.plain, _PLAIN))
        self.judged = Scores(*map(plus, self.judged, _JUDGED))
        self.doubted = Scores(*map(plus, self.doubted, _DOUBTED))
        self.unjudged = plus(self.unjudged, _UNJUDGED)


# Shares: more users get the levers as the evidence grows, and few while none comes in


def earned_share(share: float, evidence: PairEvidence, max_loss: float) -> float:
    """The share that the evidence so far allows a running trial with `promote`."""
    at_worst = evidence.at_worst
    steps = (
        s
        for s, slack in _PROMOTION_STEPS
        if statistics.is_surely_above(at_worst, -max_loss - slack)
    )
    return max(share, next(steps, 0)) if share and at_worst.pairs else share


def sampled_share(compare_share: float, unpaired: float) -> float:
    """The share of requests that the other arm answers too, after `unpaired` gave no pair."""
    if not compare_share or unpaired < MAX_UNPAIRED / 2:
        return compare_share
    is_blocked = unpaired >= MAX_UNPAIRED
    return max(compare_share, _SAMPLED_WHEN_BLOCKED if is_blocked else SAMPLED_WHEN_LATE)


# Explaining why a trial is blocked


class Blocker(Struct, frozen=True):
    """Why no evidence is coming in, and what the operator can do, as sentences."""

    cause: str
    remedy: str


JUDGE_NEVER_IDLE = "its backend was never idle"

_ANOTHER_JUDGE = (
    "Set `trial.compare.judge` to a stronger model, to a `url` that checks answers, or to `equal`"
    " if answers should not change at all."
)
_BLOCKER_BY_SKIP = {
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
        "The backend is never idle for long enough to give second answers or to judge, and the"
        " gateway's own calls always give way to clients.",
        "Wait for a quieter time, add a replica, or raise the backend's `concurrency`.",
    ),
    OUT_OF_TOKENS: Blocker(
        "The trial has used up its tokens.",
        "Raise `trial.compare.tokens_per_hour`, and `total_tokens` if that is set, or lower"
        " `trial.compare.share` so that they last.",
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
    f"{MAX_UNPAIRED} changed requests have given no judged pair.",
    "See whether they fail, come from the response cache or wait for a slow judge.",
)
_JUDGE_UNRELIABLE = Blocker(
    "The judge often gives no opinion, or has missed its latest planted pairs.", _ANOTHER_JUDGE
)


def failed_judge(checks: list[int]) -> Blocker:
    cause = (
        f"The judge cannot pass answers that differ: of {len(checks)} planted pairs it got"
        f" {checks.count(1)} right, and preferred the bad answer in {checks.count(-1)}."
    )
    return Blocker(cause, _ANOTHER_JUDGE)


def silent_judge(trouble: str) -> Blocker:
    if trouble == JUDGE_NEVER_IDLE:
        return _BLOCKER_BY_SKIP[BUSY]
    cause = f"The judge gives no opinion ({trouble}), so no pairs can be made."
    return Blocker(cause, f"Unless it is only down, it is too weak to judge. {_ANOTHER_JUDGE}")


def commonest_blocker(skipped: dict[str, int]) -> Blocker:
    """Explain the commonest reason why recently sampled requests gave no pair."""
    known = {cause: count for cause, count in skipped.items() if cause != NO_LEVER_ACTED}
    if not known:
        return _NO_PAIRS
    return _BLOCKER_BY_SKIP.get(max(known, key=known.__getitem__), _JUDGE_UNRELIABLE)
