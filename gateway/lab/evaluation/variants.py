"""The policies that an eval compares, and the order in which a case meets them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.policy.levers import Levers
from gateway.policy.values import Section

POLICY = "policy"
REPEAT = "repeat"  # the policy again, to show what differs by chance
NO_POLICY = "none"


class Lever(NamedTuple):
    key: str  # in the policy, dotted
    tag: str  # in the record, where it says that the lever acted
    off: Any = None


LEVERS = {
    "route": Lever("route", "route"),
    "effort": Lever("max_effort", "effort"),
    "cap": Lever("max_tokens", "cap"),
    "brevity": Lever("brevity", "brevity"),
    "trim": Lever("trim.max_input_tokens", "trim"),
    "selection": Lever("trim.select", "select", False),
    "moved-lines": Lever("prefix.move_volatile", "prefix", False),
    "retrieval": Lever("retrieval", "retrieval"),
    "rerank": Lever("retrieval.rerank", "rerank"),
    "budget": Lever("budget", "budget"),
}
# A replayed answer would measure nothing, and an eval's requests are not traffic to sample.
# A rule that only observes is tried as it would act.
_THROUGHOUT = {"cache": None, "route.shadow": None, "stream": None, "mode": "enforce"}


def is_on(lever: str, levers: Levers) -> bool:
    value: Any = levers
    for name in LEVERS[lever].key.split("."):
        value = getattr(value, name, None)
    return bool(value)


def levers_in(variant: str, levers: Levers) -> Levers:
    """A variant is one of the three above, or the name of the lever that it has off."""
    if variant == NO_POLICY:
        return Levers()
    changes = dict(_THROUGHOUT)
    if variant in LEVERS:
        changes[LEVERS[variant].key] = LEVERS[variant].off
    changed: Any = levers
    for key, value in changes.items():
        changed = _with(changed, key, value)
    return changed  # type: ignore[no-any-return]


def in_turn(variants: Sequence[str], number: int) -> list[str]:
    """The order for the case with this number, from a Williams design.

    Each variant comes as often before as after each other one, stands as often in each place,
    and follows each other one directly as often.
    """
    count = len(variants)
    zigzag = [(step + 1) // 2 * (1 if step % 2 else -1) for step in range(count)]
    order = [variants[(place + number // 2) % count] for place in zigzag]
    return order[::-1] if number % 2 else order


def _with(section: Section | None, key: str, value: Any) -> Section | None:
    if section is None:
        return None
    name, _, rest = key.partition(".")
    return section.model_copy(
        update={name: _with(getattr(section, name), rest, value) if rest else value}
    )
