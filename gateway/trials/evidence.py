"""The pairs so far, and the verdict that they bear, given how far the judge can be trusted."""

import msgspec

from gateway.trials import statistics
from gateway.trials.comparison import Compared, Standing, standing, with_check
from gateway.trials.statistics import Scores, State

# A verdict needs fewer conversations than this, so one that is forgotten cannot bring it about.
_CONVERSATIONS_KEPT = 500
_PAIRS_KEPT = 16  # of one conversation
# A pair's outcome as one letter: a win, a tie and a loss of each kind, and one with no opinion.
_PLAIN, _JUDGED, _DOUBTED, _UNJUDGED = "abc", "def", "ghi", "?"


class Evidence(msgspec.Struct):
    """A pair that cannot be relied on counts against whichever verdict is being considered.

    Leaving it out would leave the equal answers, which need no judge, to pass any lever.
    The pairs of one conversation are not independent, so together they count as one: their mean.
    """

    plain: Scores = Scores()  # decided with no judge
    judged: Scores = Scores()
    doubted: Scores = Scores()  # judged while the judge was failing its checks
    unjudged: float = 0  # the answers differed, and the judge gave no opinion
    checks: list[int] = []
    conversations: dict[str, str] = {}  # the outcomes of each, the least recently seen first

    def add(self, compared: Compared, conversation: str | None = None) -> None:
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
    def judge(self) -> Standing:
        return standing(self.checks)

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

    def verdict(self, max_loss: float) -> State:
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
