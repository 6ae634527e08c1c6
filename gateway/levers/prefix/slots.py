"""Slots: what the values in one gap of a template have shown, and so whether it moves and where."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from gateway.levers.prefix.sentences import terms_of
from gateway.wire.fingerprint import digest

HANDFUL = 5  # a cache holds this many variants of a prompt without trouble
_SETTLES_AFTER = 32  # requests without a new value
_FORGETS_AFTER = 2000  # requests in a row with one value, after which earlier ones count as edits
_RECENT = 32
_LONG = 400  # characters


class Variety(IntEnum):
    """How many values a slot takes.

    Like `ChangeRate` it only ever rises, so workers that merge their facts agree.
    """

    FEW_SO_FAR = 0
    FEW = 1
    MANY = 2


class ChangeRate(IntEnum):
    UNKNOWN = 0
    PER_USER = 1  # its values come again
    PER_REQUEST = 2  # it has changed within conversations


class SlotFacts(msgspec.Struct, array_like=True):
    """What workers share about a slot: hashes and flags, and no text. The order is stored."""

    before: int  # the sentences of the skeleton on either side
    after: int
    epoch: int = 0  # rises when what was learned is dropped
    values: set[int] = set()  # up to one more than a handful
    terms: frozenset[int] = frozenset()  # the words that all of those have, such as a label
    variety: Variety = Variety.FEW_SO_FAR
    reserved: int = 0
    rate: ChangeRate = ChangeRate.UNKNOWN
    is_block: bool = False  # a value has run over several lines
    is_long: bool = False  # a value has been long enough to be worth caching by itself


@dataclass(slots=True, eq=False)
class Slot:
    """The shared facts about a slot, and this worker's own counts, from which it learns them."""

    facts: SlotFacts
    opens_prompt: bool = False
    is_field: bool = False  # it has the form `Label: value`
    has_company: bool = False  # another slot changes with the same users
    _recent: dict[int, None] = field(default_factory=dict)
    _seen: int = 0
    _repeats: int = 0
    _quiet: int = 0  # requests since a new value
    _last: int = 0
    _run: int = 0  # requests in a row with the last value
    _turns: int = 0  # later turns of conversations
    _changed_turns: int = 0

    @property
    def moves(self) -> bool:
        facts = self.facts
        if facts.variety is Variety.FEW_SO_FAR:
            # It became a slot by changing once. That alone may have been an edit.
            return len(facts.values) > 1 and not self._may_be_role
        return facts.variety is Variety.MANY

    @property
    def _may_be_role(self) -> bool:
        """A few first sentences may be the roles of a few bots, which should stay first."""
        facts = self.facts
        is_always_new = facts.is_block and not self._repeats and facts.rate != ChangeRate.PER_USER
        return self.opens_prompt and not (self.has_company or self.is_field or is_always_new)

    @property
    def is_per_request(self) -> bool:
        return self.facts.rate is not ChangeRate.PER_USER

    def observe(self, text: str, value: int, seed: int) -> bool:
        """Count one value, and say whether anything was learned from it."""
        facts, learned = self.facts, False
        self._seen += 1
        self._run, self._last = self._run + 1 if value == self._last else 1, value
        if self._run == _FORGETS_AFTER and facts.variety is Variety.MANY:
            self.facts = SlotFacts(facts.before, facts.after, facts.epoch + 1, {value})
            self.facts.variety = Variety.FEW
            return True
        if facts.variety is not Variety.MANY:
            learned = self._observe_among_few(text, value, seed)
        if facts.rate is ChangeRate.UNKNOWN:
            learned |= self._observe_repeat(value)
        if not facts.is_block and "\n" in text:
            facts.is_block = learned = True
        if not facts.is_long and len(text) >= _LONG:
            facts.is_long = learned = True
        return learned

    def observe_turn(self, *, has_changed: bool) -> bool:
        """Count a later turn of a conversation, which is the best evidence of the change rate."""
        if self._turns >= _RECENT:
            self._turns, self._changed_turns = self._turns // 2, self._changed_turns // 2
        self._turns += 1
        self._changed_turns += has_changed
        if self._changed_turns > 1 and 4 * self._changed_turns >= self._turns:
            return self._raise_rate(ChangeRate.PER_REQUEST)
        return self._turns - self._changed_turns > 1 and self._raise_rate(ChangeRate.PER_USER)

    def adopt(self, theirs: SlotFacts) -> None:
        """Merge in what another worker has learned."""
        ours = self.facts
        if theirs.epoch > ours.epoch:
            self.facts = theirs
        elif theirs.epoch == ours.epoch:
            if theirs.values:
                ours.terms = ours.terms & theirs.terms if ours.values else theirs.terms
            ours.values = set(sorted(ours.values | theirs.values)[: HANDFUL + 1])
            is_many = len(ours.values) > HANDFUL
            ours.variety = Variety.MANY if is_many else max(ours.variety, theirs.variety)
            ours.rate = max(ours.rate, theirs.rate)
            ours.is_block |= theirs.is_block
            ours.is_long |= theirs.is_long

    def _observe_among_few(self, text: str, value: int, seed: int) -> bool:
        facts = self.facts
        before = (len(facts.values), facts.variety)
        self._quiet += 1
        if value not in facts.values:
            self._quiet = 0
            terms = frozenset(digest(term, seed) for term in terms_of(text))
            facts.terms = facts.terms & terms if facts.values else terms
            facts.values.add(value)
        if len(facts.values) > HANDFUL:
            facts.variety = Variety.MANY
        elif self._quiet >= _SETTLES_AFTER:
            facts.variety = Variety.FEW
        return before != (len(facts.values), facts.variety)

    def _observe_repeat(self, value: int) -> bool:
        if value not in self._recent:
            self._recent[value] = None
            if len(self._recent) > _RECENT:
                del self._recent[next(iter(self._recent))]
            return False
        self._repeats += 1
        comes_again = self._repeats > 1 and 3 * self._repeats >= self._seen
        return (comes_again and self._raise_rate(ChangeRate.PER_USER)) or self._repeats == 1

    def _raise_rate(self, rate: ChangeRate) -> bool:
        before, self.facts.rate = self.facts.rate, max(self.facts.rate, rate)
        return rate > before


class Placeholder(NamedTuple):
    """A place in a layout where a value goes."""

    start: int
    end: int
    accepts: Callable[[str], object]  # whether another value there would be treated the same
    slot: Slot | None = None
    is_block: bool = False  # it may hold several lines
