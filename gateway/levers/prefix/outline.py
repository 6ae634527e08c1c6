"""A prompt as numbered sentences, with the blocks that hold them and the ties between them.

A slot, or a volatile span, counts as one sentence of no size.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from gateway.levers.prefix.references import continues
from gateway.levers.prefix.sentences import PIECE_MARK, label_of, sentences_of
from gateway.levers.prefix.structure import (
    BULLET,
    COLONS,
    FILLER,
    HEADING,
    BlockKind,
    Span,
    blocks_of,
    masked,
)
from gateway.levers.prefix.templates import SlotSpan, TemplateMatch
from gateway.levers.prefix.volatile import VolatileSpan

# What may tie a sentence to the next: a line, a numbered list, or whatever is never taken apart.
LINE, STEPS, FIRM = 1, 2, 4

_SMALL = (200, 1000)  # the fewest and the most characters that count as a small block
_LONGEST_LABEL = 300
_LED_BY_A_LINE = (BlockKind.INTRODUCED, BlockKind.ITEM)
# Reading more than these would stall other streams.
_LONGEST = 1_000_000  # characters
_MOST_MARKS = 30_000  # line breaks, tags, brackets and quotation marks
_MOST_NESTED = 200_000  # sentences, counted once for each block around them


class TooIntricateError(Exception):
    """The prompt's structure would take too long to read."""


class Block(NamedTuple):
    """A block by the numbers of its sentences."""

    kind: BlockKind
    whole: range
    body: range
    label: str  # empty if it cannot be repeated
    closer: str

    @property
    def edges(self) -> list[int]:
        """The sentences that hold its label or its closing tag."""
        return [*range(self.whole.start, self.body.start), *range(self.body.stop, self.whole.stop)]


class Outline:
    def __init__(
        self,
        text: str,
        match: TemplateMatch | None,
        slots: list[SlotSpan],
        volatile: list[VolatileSpan],
    ) -> None:
        """`slots` are those that move. Any other counts as stable text."""
        if len(text) > _LONGEST or sum(map(text.count, '\n<[{"\u201c')) > _MOST_MARKS:
            raise TooIntricateError
        self.text = text
        gaps = [gap for gap in match.gaps if gap.end <= len(text)] if match else []
        clocks = [(span.start, span.end) for span in volatile]
        values = sorted([gap[:2] for gap in gaps] + clocks)
        self.mask = masked(text, values)
        found = match.stable if match else sentences_of(self.mask, 0)
        stable = [(a, b) for a, b, _ in found if b <= len(text) and text[a] != PIECE_MARK]
        self.spans = sorted(values + [(a, b) for a, b in stable if FILLER not in self.mask[a:b]])
        self.starts = [start for start, _ in self.spans]
        self.pieces = list(accumulate(self.distance(at - 1) < 0 for at in range(len(self.spans))))

        self.slots = {self.at(gap.start): gap for gap in slots}
        self.clocks = {self.at(start) for start, _ in clocks}
        self.changes = self.slots.keys() | self.clocks
        sizes = [(b - a) * (at not in self.changes) for at, (a, b) in enumerate(self.spans)]
        self._size_before = list(accumulate(sizes, initial=0))
        self.total = self._size_before[-1]
        self.small = min(max(_SMALL[0], self.total // 20), _SMALL[1])

        self.ties = [self._tie(one, other) for one, other in pairwise(self.spans)] + [0]
        # From the innermost outwards.
        self.blocks = sorted(self._read_blocks(gaps, clocks), key=lambda block: len(block.whole))
        self.labelled = [block for block in self.blocks if block.kind is not BlockKind.PARAGRAPH]
        self.edges = {at for block in self.labelled for at in block.edges}

    def run(self, at: int, ties: int) -> range:
        """The sentences that are joined to this one by any of these ties."""
        first = last = at
        while first and self.ties[first - 1] & ties:
            first -= 1
        while self.ties[last] & ties:
            last += 1
        return range(first, last + 1)

    def passage(self, at: int) -> range:
        """The line around a sentence, or just the sentence if the line is long."""
        line = self.run(at, LINE | STEPS | FIRM)
        return line if self.size(line) <= self.small else self.run(at, STEPS | FIRM)

    def paragraph(self, at: int) -> range:
        found = (b.whole for b in self.blocks if b.kind is BlockKind.PARAGRAPH and at in b.whole)
        numbers = next(found, range(at, at + 1))
        return range(self.passage(numbers.start).start, self.passage(numbers[-1]).stop)

    def distance(self, at: int) -> int:
        """The line breaks after a sentence, or -1 where its piece ends."""
        if not 0 <= at < len(self.spans) - 1:
            return -1
        between = self.text[self.spans[at][1] : self.starts[at + 1]]
        return -1 if PIECE_MARK in between else between.count("\n")

    def is_title(self, block: Block) -> bool:
        """Whether it is a heading over the whole prompt."""
        return block.kind is BlockKind.SECTION and len(block.whole) == len(self.spans)

    def is_item(self, at: int) -> bool:
        return BULLET.match(self.text, self.starts[self.run(at, LINE | FIRM).start]) is not None

    def at(self, position: int) -> int:
        return max(bisect_right(self.starts, position) - 1, 0)

    def within(self, start: int, end: int) -> range:
        return range(self.at(start), bisect_left(self.starts, end))

    def words(self, at: int) -> str:
        start, end = self.spans[at]
        return self.mask[start : min(end, start + _SMALL[1])]

    def size(self, numbers: range) -> int:
        """The characters in these sentences that do not change."""
        return self._size_before[numbers.stop] - self._size_before[numbers.start]

    def _read_blocks(self, slots: list[SlotSpan], clocks: list[Span]) -> Iterator[Block]:
        nested = 0
        mask = masked(self.text, [self._hidden_part(gap) for gap in slots])
        for block in blocks_of(self.text, mask, [gap[:2] for gap in slots], clocks):
            whole = self.within(block.start, block.end)
            if (nested := nested + len(whole)) > _MOST_NESTED:
                raise TooIntricateError
            if len(whole) < 2 or (whole.start in self.clocks and block.kind in _LED_BY_A_LINE):
                continue
            if block.kind in (BlockKind.WHOLE, BlockKind.STEPS):
                for at in whole[:-1]:
                    self.ties[at] |= FIRM if block.kind is BlockKind.WHOLE else STEPS
                continue
            start = block.start
            if block.kind in (BlockKind.INTRODUCED, BlockKind.LIST):  # by its line's last sentence
                whole = range(self.run(self.at(block.body - 1), FIRM).start, whole.stop)
                start = self.starts[whole.start]
            body = range(self.at(block.body - 1) + 1, whole.stop - bool(block.closer))
            label = self.mask[start : block.body]
            is_first = not self._size_before[whole.start]  # then it gives the role
            if block.kind is BlockKind.LIST and (is_first or FILLER in label or continues(label)):
                continue
            is_plain = len(label) <= _LONGEST_LABEL and FILLER not in label
            yield Block(block.kind, whole, body, label * is_plain, block.closer)

    def _hidden_part(self, gap: SlotSpan) -> Span:
        """All of a value, but for the marks of a heading or label that every value has."""
        value = self.text[gap.start : gap.end]
        if not any(term in value.rpartition("\n")[2].lower() for term in gap.terms):
            return gap.start, gap.end
        heading = None if gap.slot.facts.is_block else HEADING.match(value)
        return gap.start + (heading.end() if heading else 0), gap.end - value.endswith(COLONS)

    def _tie(self, one: Span, other: Span) -> int:
        between = self.text[one[1] : other[0]]
        if "\n" not in between:
            return LINE
        last, following = self.text[one[1] - 1], self.text[other[0] : min(other[0] + 80, other[1])]
        is_unfinished = (last.isalnum() or last in ",;") and between.count("\n") == 1
        if not is_unfinished or label_of(following) or following.endswith(COLONS):
            return 0
        # A value may begin with a capital in the middle of a sentence.
        is_cut_short = self.mask[other[0]] == FILLER != self.mask[one[0]] and one[1] - one[0] > 40
        return FIRM if following[0].islower() or (is_cut_short and following[0].isalnum()) else 0
