"""The policies that an eval compares, and the order in which a case meets them."""

import dataclasses
from collections.abc import Sequence

from gateway.levers.catalog import ANSWER_CHANGING, switched_off, with_key
from gateway.policy.compiled import Policy, Rule
from gateway.policy.levers import Levers
from gateway.policy.match import Header
from gateway.trials.judge import REPLY_TOKENS

POLICY = "policy"
REPEAT = "repeat"  # the policy again, to show what differs by chance
NO_POLICY = "none"
JUDGE = "judge"  # no lever but the cap that a trial puts on its judge

# A replayed answer would measure nothing, and an eval's requests are not traffic to sample.
_THROUGHOUT = {
    "cache": None,
    "route.shadow": None,
    "capture": None,
    "trial": None,
    "stream": None,
}
_RULE_HEADER = "x-gateway-eval-rule"


def rules_in(variant: str, policy: Policy) -> tuple[Rule, ...]:
    """A case's rule is chosen once, as it is written, and then named by `header_for_rule`.

    Otherwise the mark that `--timing-apart` adds could take it past a rule's `input_tokens`.
    """
    return tuple(
        dataclasses.replace(
            rule,
            levers=levers_in(variant, rule.levers),
            conditions=rule.conditions and (Header(f"headers.{_RULE_HEADER}", (str(rule.place),)),),
        )
        for rule in policy.rules
    )


def header_for_rule(rule: Rule) -> dict[bytes, bytes]:
    return {_RULE_HEADER.encode(): b"%d" % rule.place} if rule.conditions else {}


def levers_in(variant: str, levers: Levers) -> Levers:
    """A variant is one of the four above, or the name of the lever that it has off."""
    if variant == NO_POLICY:
        return Levers()
    if variant == JUDGE:
        return Levers.model_construct(max_tokens=REPLY_TOKENS)
    levers = levers.if_enforced  # a rule that only observes is tried as it would act
    for key, value in _THROUGHOUT.items():
        levers = with_key(levers, key, value)
    lever = ANSWER_CHANGING.get(variant)
    return switched_off(levers, [lever]) if lever else levers


def in_turn(variants: Sequence[str], number: int) -> list[str]:
    """The order for the case with this number, from a Williams design.

    Each variant comes as often before as after each other one, stands as often in each place,
    and follows each other one directly as often.
    """
    count = len(variants)
    zigzag = [(step + 1) // 2 * (1 if step % 2 else -1) for step in range(count)]
    order = [variants[(place + number // 2) % count] for place in zigzag]
    return order[::-1] if number % 2 else order
