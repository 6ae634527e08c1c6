"""Sharing a team's allowed loss and its tokens among its kinds of request.

Both go mostly to the kinds in which the team waits longest, since those have the most to gain.
"""

import math

from gateway.reports.tuning import Attempt, Kind, Tuning

_MOST_FOR_ONE_KIND = 3  # times `max_loss`
_UNSURE_SHARE = 0.05  # the kinds' shares of the requests are known only from a sample
_FOR_ONE_ATTEMPT = 0.7  # of a kind's tokens, while it has more candidates


def allowed_loss(tuning: Tuning, asking: Kind) -> float:
    """Weighted by the kinds' shares of requests, these add up to `max_loss` at most.

    A kind that ends with nothing leaves its part to the others. So a part only ever grows, and an
    earlier proof still holds.
    """

    def weight(kind: Kind) -> float:
        return min(max(math.sqrt(kind.time_share / kind.share), 0.6), 1.6)

    kinds = [k for k in tuning.kinds if k is asking or k.best or k.is_operators or not k.is_done]
    others = [kind for kind in kinds if kind is not asking]
    weighted = sum(kind.share * weight(kind) for kind in kinds)
    at_most = min(weighted + _UNSURE_SHARE, max(map(weight, kinds)))
    fair = tuning.max_loss * min(_MOST_FOR_ONE_KIND, weight(asking) / at_most)
    # A kind that is tried again may find that its part has gone to others.
    taken = sum(k.share * max(a.allowed for a in k.attempts) for k in others if k.attempts)
    return max(0.001, min(fair, (tuning.max_loss - taken) / asking.share))


def allowed_tokens(tuning: Tuning, asking: Kind, attempt: Attempt) -> int:
    """What an open attempt may use in all. It takes nothing that another has been promised."""

    def prize(kind: Kind) -> float:
        tried = kind.open.candidate if kind.open else next(iter(kind.waiting), None)
        return kind.time_share * max(tried.gain, 0.01) if tried else 0

    others = [kind.open for kind in tuning.kinds if kind.open and kind is not asking]
    unspent = tuning.budget - tuning.spent + attempt.tokens
    part = prize(asking) / sum(map(prize, tuning.kinds))
    fair = (unspent + sum(other.tokens for other in others)) * part
    free = unspent - sum(max(0, other.allowance - other.tokens) for other in others)
    return max(0, int(min(fair * (_FOR_ONE_ATTEMPT if asking.waiting else 1), free)))
