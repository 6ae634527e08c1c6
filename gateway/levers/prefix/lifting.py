"""Choosing what is lifted above a prompt's slots, and what stays with them.

The opening that gives the role stays first, and large stable blocks follow it. Each slot keeps its
heading, its neighbours and the sentences that speak of it, in their order. Together these are the
tail. Where a block is divided between the two, each part has the block's label.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

from gateway.levers.prefix import references
from gateway.levers.prefix.outline import FIRM, LINE, STEPS, Block, Outline, TooIntricateError
from gateway.levers.prefix.sentences import FULL_STOPS, label_of, terms_of, words_of
from gateway.levers.prefix.structure import BlockKind, Span, masked
from gateway.levers.prefix.templates import SlotSpan, TemplateMatch
from gateway.levers.prefix.volatile import VolatileSpan

# About fifty tokens, in characters. Any change of order may change an answer, so a smaller gain is
# not worth one.
LEAST_GAIN = 200
_TAIL_SHARE = 1 / 14  # of the stable text, for sentences that only may belong to a slot
_ROLE_WITHIN = 50  # sentences
_MOST_TERMS = 64
_FEW_POINTERS = 3  # a prompt with more is pointing at its own rules
_LOOKED_BEYOND = 60_000  # characters after the last clock, in a prompt where nothing else moves


class CacheTraits(NamedTuple):
    """What the backend's cache could gain from this request."""

    learns: bool  # False where the result must depend on the text alone
    is_cacheable: bool  # long enough for the backend to cache any of it
    takes_late: bool  # text may be sent after the history
    saves_history: bool  # `takes_late`, and there is a history worth keeping cached
    is_marked: bool  # a marker ends the cached part, so that must hold nothing that changes


cache_traits = cache(CacheTraits)  # there are only a few


class Move(NamedTuple):
    """A span of the tail, with the labels and closing tags that are repeated around it."""

    start: int
    end: int
    is_per_request: bool
    opener: str = ""
    closer: str = ""
    continues_block: bool = False  # the span before it has opened the same blocks


class Lift(NamedTuple):
    moves: list[Move]
    why_not: str = ""  # why slots that change were left where they are
    needs_break: bool = False  # a line of dashes must end the stable text's last section


def lift(
    text: str,
    volatile: list[VolatileSpan],
    match: TemplateMatch | None,
    kept: Sequence[Span],
    traits: CacheTraits,
) -> Lift:
    slots = [gap for gap in match.gaps if gap.slot.moves] if match else []
    # Nothing is cached beyond a slot that changes and must stay.
    limit = min([s.start for s in slots if _overlaps(s.start, s.end, kept)], default=len(text))
    why_not = "`keep` holds a slot" if limit < len(text) else ""
    if why_not:
        slots = [slot for slot in slots if slot.end + LEAST_GAIN <= limit]
        volatile = [span for span in volatile if span.end + LEAST_GAIN <= limit]
    try:
        if slots and not traits.is_cacheable:
            why_not = "the prompt is too short for the backend's cache"
        elif slots:
            placement = _Placement(Outline(text, match, slots, volatile), kept)
            frees_enough = placement.lifted_between(slots[0].end, limit) >= LEAST_GAIN
            if frees_enough or (not why_not and _helps_otherwise(placement, slots, limit, traits)):
                has_long = any(s.slot.facts.is_long and not s.slot.is_per_request for s in slots)
                moves = placement.moves(sorts=traits.takes_late or has_long)
                return Lift(moves, needs_break=frees_enough and placement.needs_break())
            why_not = why_not or "too little stable text can be parted from the slots"
        if not volatile:
            return Lift([], why_not)
        outline = Outline(text[: volatile[-1].end + _LOOKED_BEYOND], match, [], volatile)
        return Lift(_Placement(outline, kept).moves(sorts=True), why_not)
    except TooIntricateError:
        return Lift([], "the system text is too intricate to be taken apart")


def _helps_otherwise(
    placement: "_Placement", slots: list[SlotSpan], end: int, traits: CacheTraits
) -> bool:
    """Whether a tail gets a marker its place, or keeps a history or a user's long value cached."""
    if traits.is_marked:
        return placement.lifted_between(0, end) >= LEAST_GAIN
    changing = [gap.start for gap in slots if gap.slot.is_per_request]
    long = [gap.start for gap in slots if gap.slot.facts.is_long and not gap.slot.is_per_request]
    return bool(changing and (traits.saves_history or (long and changing[0] < long[-1])))


def _overlaps(start: int, end: int, spans: Sequence[Span]) -> bool:
    return any(a < end and start < b for a, b in spans)


class _Place(IntEnum):
    TOP = 0
    PER_USER = 1
    PER_REQUEST = 2


class _Placement:
    """Gives each sentence of an outline its place."""

    def __init__(self, outline: Outline, kept: Sequence[Span]) -> None:
        self._outline = outline
        self._places = [_Place.TOP] * len(outline.spans)
        for at in outline.changes:
            is_per_user = at in outline.slots and not outline.slots[at].slot.is_per_request
            self._places[at] = _Place.PER_USER if is_per_user else _Place.PER_REQUEST
        # What stays at the top, whatever is beside it.
        self._fixed = {at for span in kept for at in outline.within(*span)} - outline.changes
        self._opening = range(0)  # the paragraph with the role
        self._arrange()

    def lifted_between(self, start: int, end: int) -> int:
        outline = self._outline
        numbers = range(bisect_left(outline.starts, start), bisect_left(outline.starts, end))
        return sum(outline.size(range(at, at + 1)) for at in numbers if not self._places[at])

    def moves(self, *, sorts: bool) -> list[Move]:
        """The tail. Unless it `sorts` by how often each part changes, it keeps its order."""
        outline = self._outline
        places, latest = self._places, max(self._places)
        if not sorts:
            places = self._places = [place and latest for place in places]
        moves: list[Move] = []
        last: list[Block] = []
        for run in self._runs():
            place = places[run.start]
            if not place:
                continue
            # A clock says by itself what it is.
            blocks = [] if outline.clocks.issuperset(run) else outline.labelled
            around = [b for b in blocks if run.start in b.body and places[b.whole.start] != place]
            open_at_end = [b for b in around if run[-1] in b.body]
            # The title of the whole prompt labels nothing in particular.
            labels = [block for block in reversed(around) if not outline.is_title(block)]
            closer = "".join(f"\n{block.closer}" for block in open_at_end if block.closer)
            closer += self._shared_sentence(run)
            opener = "".join(f"{block.label}\n" for block in labels if block.label)
            is_late = place is _Place.PER_REQUEST
            goes_on = bool(labels) and labels == last and moves[-1].is_per_request == is_late
            if goes_on:
                moves[-1], opener = moves[-1]._replace(closer=""), ""
            start, end = outline.spans[run.start][0], outline.spans[run[-1]][1]
            moves.append(Move(start, end, is_late, opener, closer, goes_on))
            last = labels
        return moves

    def needs_break(self) -> bool:
        """Whether a slot with no heading would seem to belong to the last section above it."""
        outline = self._outline
        last = max((at for at, place in enumerate(self._places) if not place), default=0)
        labelled = [b for b in outline.labelled if b.kind in (BlockKind.SECTION, BlockKind.ELEMENT)]
        is_open = any(b.kind is BlockKind.SECTION and last in b.body for b in labelled)
        return is_open and not all(any(at in b.whole for b in labelled) for at in outline.slots)

    def _shared_sentence(self, run: range) -> str:
        """A sentence between a slot and a list may speak of either, so both have it."""
        outline = self._outline
        if outline.slots.keys().isdisjoint(run) or (breaks := outline.distance(run[-1])) < 0:
            return ""
        for block in outline.labelled:
            if block.kind is BlockKind.LIST and block.whole.start == run.stop:
                is_shared = not (self._places[run.stop] or references.points_ahead(block.label))
                return ("\n" * breaks or " ") + block.label if is_shared else ""
        return ""

    # Giving each sentence its place

    def _arrange(self) -> None:
        outline = self._outline
        first = min(outline.changes)
        # A first sentence that changes with the user gives the role itself.
        has_role = self._fix_role(range(first)) or self._is_users_sentence(first)
        for at in outline.slots:
            self._take_frame(at)
        if not has_role:
            self._fix_role(range(first, len(outline.spans)))
        earlier: list[_Place] = []
        while earlier != self._places:  # slots that share a frame share the later place
            earlier = self._places.copy()
            for at in outline.clocks:
                self._take(outline.passage(at), self._places[at])
            for at in outline.slots:
                self._take_frame(at)
                self._take_if_small(outline.paragraph(at), self._places[at])
        for run in [run for run in self._runs() if not outline.changes.isdisjoint(run)]:
            self._take_neighbours(run)
        self._take_references()
        if outline.slots:
            self._take_small_gaps()
        self._place_labels()

    def _fix_role(self, among: range) -> bool:
        """Keep the first sentence of prose at the top, since it says who the model is."""
        outline = self._outline
        for at in among[:_ROLE_WITHIN]:
            words, sentence = outline.words(at), outline.run(at, FIRM)
            is_prose = words.endswith(FULL_STOPS) or len(words_of(words)) > 3
            if not is_prose or at in outline.edges or any(self._places[n] for n in sentence):
                continue
            if among.start == at == 0 or not (label_of(words) or references.continues(words)):
                self._fixed.update(sentence)
                self._opening = outline.paragraph(at)
                return True
        return False

    def _is_users_sentence(self, at: int) -> bool:
        words = self._outline.text[slice(*self._outline.spans[at])]
        is_sentence = words.endswith(FULL_STOPS) and not label_of(words)
        return self._places[at] is _Place.PER_USER and is_sentence

    def _take_frame(self, at: int) -> None:
        """Take a slot's line, and the labelled blocks around it that hold little else."""
        outline = self._outline
        place = self._places[at]
        self._take(outline.passage(at), place)
        for block in outline.labelled:
            if at in block.whole and outline.size(block.whole) <= outline.small:
                self._take(block.whole, place)

    def _take_neighbours(self, run: range) -> None:
        outline = self._outline
        place, has_slot = self._places[run.start], not outline.slots.keys().isdisjoint(run)
        before, after = run.start - 1, run.stop
        above = outline.passage(before) if self._is_free(before) else range(0)
        if any(references.points_ahead(outline.words(at)) for at in above):
            self._take_if_small(above, place)
        elif has_slot and above and outline.distance(before) >= 0:
            is_close = outline.distance(before) < 2 and not outline.is_item(before)
            is_alone = outline.size(outline.paragraph(before)) <= outline.small
            has_label = (
                run.start in outline.edges and outline.text[outline.starts[run.start]] != "<"
            )
            if (is_close or is_alone) and not (has_label or before in self._opening):
                self._take_if_small(outline.paragraph(before) if is_alone else above, place)
        if outline.distance(after - 1) < 0:
            return
        if after in outline.edges and references.follows_on(outline.words(after)):
            self._take_pointer(after, place)
        elif self._is_free(after):
            is_close = has_slot or outline.distance(after - 1) < 2
            is_apart = outline.is_item(after) or references.points_ahead(outline.words(after))
            if references.continues(outline.words(after)) or (is_close and not is_apart):
                self._take_with_sequel(after, place)

    def _take_with_sequel(self, at: int, place: _Place) -> None:
        """Take a passage, and what follows it for as long as that would make no sense alone."""
        outline = self._outline
        taken = outline.passage(at)
        rest = range(at, outline.paragraph(at).stop)
        if outline.size(rest) <= outline.small and self._fixed.isdisjoint(rest):
            taken = range(taken.start, max(rest.stop, taken.stop))
        while self._take_if_small(taken, place) and self._is_free(taken.stop):
            if outline.distance(taken[-1]) < 0 or not references.continues(
                outline.words(taken.stop)
            ):
                return
            taken = range(taken.start, outline.passage(taken.stop).stop)

    def _take_references(self) -> None:
        """Take the sentences elsewhere that speak of a slot, the surest first."""
        outline, places = self._outline, self._places
        taken = [span for span, place in zip(outline.spans, places, strict=True) if place]
        rest = masked(references.folded(outline.mask), taken)
        speaks_of: dict[int, int] = {}
        for change, terms in self._terms():
            for at in map(outline.at, references.rare_mentions(terms, rest)):
                speaks_of[at] = max(speaks_of.get(at, change), change, key=places.__getitem__)

        pointers = references.back_pointers(rest, outline.starts[min(outline.changes)])
        for at in map(outline.at, pointers):
            above = [change for change in outline.changes if change < at]
            is_near = outline.size(range(max(above), at)) <= 2 * outline.small
            if at in speaks_of or is_near or (outline.slots and len(pointers) <= _FEW_POINTERS):
                self._take_pointer(at, max(places[change] for change in above))

        spare = self._spare()
        for at, change in islice(speaks_of.items(), _MOST_TERMS if outline.slots else 0):
            is_after = at > change and at not in self._opening
            is_before = at < change and references.points_ahead(outline.words(at))
            if (is_after or is_before) and not places[at] and at not in outline.edges:
                passage = outline.run(at, LINE | STEPS | FIRM)
                if outline.size(passage) <= spare and self._take_if_small(passage, places[change]):
                    spare -= outline.size(passage)

    def _take_pointer(self, at: int, place: _Place) -> None:
        """A sentence that says "above" must stay below, even if its block then has to."""
        outline = self._outline
        if not self._take_if_small(outline.run(at, LINE | FIRM), place):
            self._take(outline.run(at, FIRM), place)
        for block in outline.labelled:
            if at in block.edges and block.kind is not BlockKind.SECTION:
                self._take(block.whole, place)

    def _terms(self) -> Iterator[tuple[int, list[str]]]:
        """For each slot, the words that all of its values have, and those of its label."""
        outline = self._outline
        for at in sorted(outline.changes):
            start, end = outline.spans[at]
            if at in outline.slots:
                terms = outline.slots[at].terms
            else:
                terms = terms_of(label_of(outline.text[start:end]) or "")
            block = next((block for block in outline.labelled if at in block.body), None)
            yield at, [*terms, *terms_of(block.label if block else "")][:_MOST_TERMS]

    def _take_small_gaps(self) -> None:
        """Only large blocks are lifted. What is left between the slots, or after them, stays."""
        outline = self._outline
        first = min(outline.changes)
        gaps = [run for run in self._runs() if run.start > first and not self._places[run.start]]
        spare = self._spare()
        for gap in sorted(gaps, key=outline.size):
            size = outline.size(gap)
            if size < min(max(spare, LEAST_GAIN // 2), LEAST_GAIN) and self._fixed.isdisjoint(gap):
                self._take(gap, max(self._places[gap.start - 1], _Place.PER_USER))
                spare -= size

    def _place_labels(self) -> None:
        """A label goes with the first part of its block. The other parts repeat it."""
        places = self._places
        for block in self._outline.labelled:
            edges, is_section = block.edges, block.kind is BlockKind.SECTION
            can_divide = block.label or is_section or not block.body
            if can_divide and self._outline.changes.isdisjoint(edges):
                place = min((places[at] for at in block.body), default=places[block.whole.start])
                for at in set(edges) - self._fixed:
                    places[at] = place
            elif self._outline.is_title(block) or block.kind is BlockKind.LIST:
                continue
            elif place := max(places[at] for at in block.whole):
                # Its label changes or is long, so it cannot be repeated.
                for at in set(block.whole) - self._fixed:
                    places[at] = place

    def _take(self, numbers: range, place: _Place) -> None:
        """Put sentences in the tail. A long value keeps its place, unless it is tied to them."""
        outline = self._outline
        for at in numbers:
            is_long = at in outline.slots and outline.slots[at].slot.facts.is_long
            if at not in self._fixed and (not is_long or outline.ties[at] or outline.ties[at - 1]):
                self._places[at] = max(self._places[at], place)

    def _take_if_small(self, numbers: range, place: _Place) -> bool:
        if is_small := self._outline.size(numbers) <= self._outline.small:
            self._take(numbers, place)
        return is_small

    def _runs(self) -> Iterator[range]:
        """Runs of sentences with one place, within one piece."""
        start = 0
        for _, run in groupby(zip(self._places, self._outline.pieces, strict=True)):
            yield range(start, start := start + len(list(run)))

    def _is_free(self, at: int) -> bool:
        """Whether a sentence could join the one beside it."""
        outline = self._outline
        if not 0 <= at < len(self._places) or at in outline.edges or at in self._fixed:
            return False
        return not self._places[at] and bool(words_of(outline.words(at)))

    def _spare(self) -> int:
        """How many more stable characters the tail can take without costing much."""
        total = self._outline.total
        in_tail = total - self.lifted_between(0, len(self._outline.text))
        return max(LEAST_GAIN, int(total * _TAIL_SHARE)) - in_tail
