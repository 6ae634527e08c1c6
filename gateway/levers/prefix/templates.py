"""Learning a team's templates, and matching a prompt against them to find its slots.

What recurs in a template's prompts is its skeleton, and each gap in that is a slot. Only hashes and
lengths are kept here, and the hashes are seeded with the team.
"""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gateway.levers.prefix.sentences import (
    FULL_STOPS,
    PIECE_MARK,
    Sentence,
    are_alike,
    label_of,
    likeness_of,
    sentences_of,
    split_as_known,
    terms_of,
    words_of,
)
from gateway.levers.prefix.slots import HANDFUL, ChangeRate, Slot, SlotFacts
from gateway.levers.prefix.volatile import VolatileSpan
from gateway.runtime.lru import LRU
from gateway.wire.fingerprint import digest

Skeleton = dict[int, int]  # each sentence's length, by its hash

EDGE = 0  # a slot's neighbour at the start or end of a piece
AFTER_OPENING = 1  # a slot's neighbour where the first line, itself a slot, touches the next slot

_MOST_TEMPLATES = 256
_MOST_SLOTS = 96
_MOST_CONVERSATIONS = 256
_SURELY_SHARED = 1000  # characters
_MATURE = 16  # requests
_LARGE_LOSS = 400  # characters

_MOST_SENTENCES = 10_000  # comparing more would stall other streams
_MOST_GAPS = 32
_MOST_BETWEEN_ENTRIES = 1000  # characters
_ENDINGS = ("\n", *(stop + " " * stop.isascii() for stop in FULL_STOPS))


class TemplateSnapshot(msgspec.Struct, array_like=True):
    """A template as other workers and later runs get it."""

    team: str
    opening: frozenset[int] | None
    skeleton: Skeleton
    slots: list[SlotFacts]


@dataclass(slots=True, eq=False)
class Template:
    opening: frozenset[int] | None  # the words of its first sentence; None if that may be anything
    skeleton: Skeleton
    slots: list[Slot] = field(default_factory=list)
    name: int = field(default_factory=lambda: random.getrandbits(63))
    requests: int = 0
    revision: int = 0  # rises with whatever could change how a prompt is rearranged
    is_unshared: bool = False
    _turns: LRU[int, dict[Slot, int]] | None = None  # the last values, by conversation

    @property
    def size(self) -> int:
        return sum(self.skeleton.values())

    def opens_like(self, opening: frozenset[int] | None) -> bool:
        return self.opening is None or opening is None or are_alike(self.opening, opening)

    def shared_with(self, other: Skeleton) -> int:
        return sum(map(other.__getitem__, other.keys() & self.skeleton.keys()))

    def narrow_to(self, other: Skeleton) -> None:
        """Drop from the skeleton what another prompt of this template lacks."""
        if not self.skeleton.keys() <= other.keys():
            self.skeleton = {key: size for key, size in self.skeleton.items() if key in other}
            self.revise()

    def snapshot(self, team: str) -> TemplateSnapshot:
        return TemplateSnapshot(
            team, self.opening, self.skeleton, [slot.facts for slot in self.slots]
        )

    def revise(self) -> None:
        self.revision += 1
        self.is_unshared = True

    def slots_between(self, bounds: list[tuple[int, int]]) -> list[Slot]:
        """The slot between each pair of sentences. A slot that has grown keeps what it learned."""
        exact = {(slot.facts.before, slot.facts.after): slot for slot in self.slots}
        taken = {exact[pair] for pair in bounds if pair in exact}
        spare = sorted((s for s in self.slots if s not in taken), key=lambda slot: not slot.moves)
        for before, after in bounds:
            if (before, after) in exact:
                continue
            near = (s for s in spare if s.facts.before == before or s.facts.after == after)
            slot = next(near, None)
            if slot is None:
                self.slots.append(slot := Slot(SlotFacts(before, after)))
            elif self._has_lost_neighbour(slot):
                slot.facts.before, slot.facts.after = before, after
            exact[before, after] = slot
        self.slots = [slot for slot in self.slots if not self._has_lost_neighbour(slot)][
            -_MOST_SLOTS:
        ]
        return [exact[pair] for pair in bounds]

    def observe(self, texts: dict[Slot, str], conversation: int | None, seed: int) -> None:
        """Count one prompt's values. `conversation` is given from its second turn on."""
        self.requests += 1
        self.is_unshared |= self.requests == 2  # one that never comes again is not worth sharing
        learned, values = False, {}
        for slot, text in texts.items():
            values[slot] = value = digest(text, seed)
            learned |= slot.observe(text, value, seed)
        if conversation is not None:
            self._turns = turns = self._turns or LRU(_MOST_CONVERSATIONS)
            for slot, value in (turns.get(conversation) or {}).items():
                learned |= slot.observe_turn(has_changed=values.get(slot) != value)
            turns.put(conversation, values)
        if learned:
            users = [len(s.facts.values) for s in texts if s.facts.rate is ChangeRate.PER_USER]
            for slot in texts:
                slot.has_company = users.count(len(slot.facts.values)) > 1
            self.revise()

    def _has_lost_neighbour(self, slot: Slot) -> bool:
        bounds = (slot.facts.before, slot.facts.after)
        return any(key > AFTER_OPENING and key not in self.skeleton for key in bounds)


class _Overlap(NamedTuple):
    shared: int
    template: Template


class Templates:
    """One team's templates, which together hold at most `room` sentences."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._known: list[Template] = []

    def __iter__(self) -> Iterator[Template]:
        return iter(self._known)

    def learn(
        self, closest: Template | None, opening: frozenset[int] | None, sentences: Skeleton
    ) -> Template:
        """Update or create the template that this prompt was made from, and return it."""
        template = closest or self._merge_siblings(sentences)
        if template is None:
            template = Template(opening, sentences)
            self._make_room(len(sentences))
        else:
            template.narrow_to(sentences)
            self._known.remove(template)
        self._known.append(template)
        return template

    def adopt(self, snapshot: TemplateSnapshot) -> None:
        """Add what another worker has learned. It is not passed on, since all can read it."""
        unshared = {template for template in self._known if template.is_unshared}
        closest = self.closest(snapshot.opening, snapshot.skeleton)
        template = self.learn(closest, snapshot.opening, snapshot.skeleton)
        if snapshot.opening is None:
            template.opening = None
        bounds = [(facts.before, facts.after) for facts in snapshot.slots]
        for slot, facts in zip(template.slots_between(bounds), snapshot.slots, strict=True):
            facts.before, facts.after = slot.facts.before, slot.facts.after
            slot.adopt(facts)
        template.revision += 1
        template.is_unshared = template in unshared

    def closest(self, opening: frozenset[int] | None, sentences: Skeleton) -> Template | None:
        alike = (template for template in self._known if template.opens_like(opening))
        overlaps = (
            overlap for overlap in _overlaps(alike, sentences) if not _would_lose_too_much(overlap)
        )
        best = max(overlaps, key=lambda overlap: overlap.shared, default=None)
        return best.template if best else None

    def _merge_siblings(self, sentences: Skeleton) -> Template | None:
        """Make one template of many prompts that differ only in their opening.

        A few such prompts are a few bots with one handbook. Many are one template that opens with a
        slot.
        """
        if len(self._known) < HANDFUL:
            return None
        plain = (template for template in self._known[-4 * HANDFUL :] if not template.slots)
        siblings = [
            overlap.template
            for overlap in _overlaps(plain, sentences)
            if overlap.template.requests == 1
        ]
        if len(siblings) < HANDFUL:
            return None
        siblings[-1].opening = None
        return siblings[-1]

    def _make_room(self, needed: int) -> None:
        """Evict prompts that were seen only once first, so that a flood displaces no template."""
        known = self._known
        needed += sum(len(template.skeleton) for template in known)
        while known and (len(known) >= _MOST_TEMPLATES or needed > self._room):
            older = known[: max(len(known) - 2 * HANDFUL, 0)]
            dropped = next((t for t in older if t.requests <= 1 and not t.slots), known[0])
            known.remove(dropped)
            dropped.revision += 1
            needed -= len(dropped.skeleton)


def _overlaps(templates: Iterable[Template], sentences: Skeleton) -> Iterator[_Overlap]:
    """The templates that share enough text with a prompt to be its own."""
    for template in templates:
        if not (shared := template.shared_with(sentences)):
            continue
        # A first prompt may be mostly its slots, so less is asked of the second.
        is_enough = shared * (4 if template.requests > 1 else 16) >= template.size
        if shared >= _SURELY_SHARED or is_enough:
            yield _Overlap(shared, template)


def _would_lose_too_much(overlap: _Overlap) -> bool:
    """Whether an odd prompt, such as a draft with half the rules, would ruin a template in use."""
    template = overlap.template
    is_working = template.requests >= _MATURE and any(slot.moves for slot in template.slots)
    return is_working and template.size - overlap.shared > max(_LARGE_LOSS, template.size // 10)


class SlotSpan(NamedTuple):
    """Where a slot's value is in one prompt."""

    start: int
    end: int
    slot: Slot
    terms: list[str]  # the words in it that the slot's other values have too


@dataclass(slots=True)
class TemplateMatch:
    """One prompt, divided into its template's skeleton and slots."""

    template: Template
    stable: list[Sentence]
    gaps: list[SlotSpan]
    volatile: list[VolatileSpan]  # those that are no part of a slot's value


class _SentenceOutline(NamedTuple):
    sentences: list[Sentence]
    volatile_at: dict[int, VolatileSpan]  # by their places among the sentences
    opening: Sentence  # the first sentence, clocks aside
    likeness: frozenset[int]  # of the opening
    sizes: Skeleton


def match_template(
    text: str, volatile: list[VolatileSpan], templates: Templates, seed: int, turn_of: int | None
) -> TemplateMatch | None:
    """Find the prompt's template and teach it this prompt. `turn_of` names its conversation."""
    if sum(map(text.count, _ENDINGS)) > _MOST_SENTENCES or text.count(PIECE_MARK) > _MOST_GAPS * 2:
        return None
    found = sentences_of(text, seed)
    if (outline := _outline(text, found, volatile, seed)) is None:
        return None
    known = templates.closest(outline.likeness, outline.sizes)
    if known and not known.skeleton.keys() <= outline.sizes.keys():
        finer = [part for s in found for part in split_as_known(text, s, known.skeleton, seed)]
        if len(finer) > len(found):
            outline = _outline(text, finer, volatile, seed) or outline
    sentences, volatile_at, opening, likeness, sizes = outline
    template = templates.learn(known, likeness, sizes)

    changes = [sentence.digest not in template.skeleton for sentence in sentences]
    for at in volatile_at:  # a clock among changing text is part of that, such as a quoted message
        changes[at] &= any(
            changes[n] for n in (at - 1, at + 1) if _is_text(n, changes, volatile_at)
        )
    runs = _split_after_opening(text, sentences, _runs(sentences, changes), opening)
    slots = template.slots_between(_bounds(sentences, runs))
    spans = [(sentences[run.start].start, sentences[run.stop - 1].end) for run in runs]
    template.observe({s: text[a:b] for s, (a, b) in zip(slots, spans, strict=True)}, turn_of, seed)
    gaps = []
    for slot, (start, end) in zip(slots, spans, strict=True):
        value = text[start:end]
        slot.opens_prompt, slot.is_field = start == opening.start, bool(label_of(value))
        terms = [term for term in terms_of(value) if digest(term, seed) in slot.facts.terms]
        gaps.append(SlotSpan(start, end, slot, terms))
    inside = {at for run in runs for at in run}
    return TemplateMatch(
        template,
        [s for at, s in enumerate(sentences) if not (at in inside or at in volatile_at)],
        gaps,
        [span for at, span in volatile_at.items() if at not in inside],
    )


def _outline(
    text: str, found: list[Sentence], volatile: list[VolatileSpan], seed: int
) -> _SentenceOutline | None:
    sentences, volatile_at = _with_volatile_merged(text, found, volatile, seed)
    own = (s for at, s in enumerate(sentences) if at not in volatile_at and s.digest != EDGE)
    if len(sentences) > _MOST_SENTENCES or (opening := next(own, None)) is None:
        return None
    sizes = {key: end - start for start, end, key in sentences}
    sizes |= {sentences[at].digest: 0 for at in volatile_at} | {EDGE: 0}
    likeness = likeness_of(text[opening.start : opening.end], seed)
    return _SentenceOutline(sentences, volatile_at, opening, likeness, sizes)


def _is_text(at: int, changes: list[bool], volatile_at: dict[int, VolatileSpan]) -> bool:
    return 0 <= at < len(changes) and at not in volatile_at


def _with_volatile_merged(
    text: str, sentences: list[Sentence], volatile: list[VolatileSpan], seed: int
) -> tuple[list[Sentence], dict[int, VolatileSpan]]:
    """Count each volatile span as one sentence, which is identified by its first word."""
    if PIECE_MARK in text:
        edge = digest(PIECE_MARK, seed)
        sentences = [s._replace(digest=EDGE) if s.digest == edge else s for s in sentences]
    merged: list[Sentence] = []
    volatile_at, done = {}, 0
    for span in volatile:
        merged += sentences[done : bisect_left(sentences, (span.start,))]
        done = bisect_left(sentences, (span.end,))
        word = "".join(words_of(text[span.start : span.end])[:1])
        volatile_at[len(merged)] = span
        merged.append(Sentence(span.start, span.end, digest(f"\0{word * word.isalpha()}", seed)))
    return merged + sentences[done:], volatile_at


def _runs(sentences: list[Sentence], changes: list[bool]) -> list[range]:
    """Runs of changing sentences. What a list repeats between its entries is part of the run."""
    places = [at for at, has_changed in enumerate(changes) if has_changed]
    counts = Counter(sentence.digest for sentence in sentences) if places else Counter()
    runs: list[range] = []
    for at in places:
        between = (sentences[n].digest for n in range(runs[-1].stop if runs else at, at))
        is_near = (
            runs and sentences[at].start - sentences[runs[-1][-1]].end <= _MOST_BETWEEN_ENTRIES
        )
        if is_near and all(key != EDGE and counts[key] > 1 for key in between):
            runs[-1] = range(runs[-1].start, at + 1)
        else:
            runs.append(range(at, at + 1))
    return _joined_where_closest(sentences, runs) if len(runs) > _MOST_GAPS else runs


def _joined_where_closest(sentences: list[Sentence], runs: list[range]) -> list[range]:
    """Join the nearest runs, since so many must be rows of a table or fields of a document."""

    def distance(at: int) -> float:
        between = sentences[runs[at - 1].stop : runs[at].start]
        is_parted = any(sentence.digest == EDGE for sentence in between)
        return float("inf") if is_parted else between[-1].end - between[0].start

    distances = {at: distance(at) for at in range(1, len(runs))}
    widest = sorted(distances, key=distances.__getitem__)[1 - _MOST_GAPS :]
    firsts = sorted({0, *widest, *(at for at in distances if distances[at] == float("inf"))})
    ends = [*firsts[1:], len(runs)]
    return [range(runs[a].start, runs[b - 1].stop) for a, b in zip(firsts, ends, strict=True)]


def _split_after_opening(
    text: str, sentences: list[Sentence], runs: list[range], opening: Sentence
) -> list[range]:
    """Split the bot's role off from a field or paragraph that changes right after it."""
    if not runs or len(runs[0]) < 2 or sentences[runs[0].start] is not opening:
        return runs
    first, second = runs[0].start, sentences[runs[0].start + 1]
    breaks = text.count("\n", opening.end, second.start)
    is_apart = breaks > 1 or (breaks and label_of(text[second.start : second.end]))
    if not is_apart or label_of(text[opening.start : opening.end]):
        return runs
    return [range(first, first + 1), range(first + 1, runs[0].stop), *runs[1:]]


def _bounds(sentences: list[Sentence], runs: list[range]) -> list[tuple[int, int]]:
    """The hashes of the sentences on either side of each run, which identify its slot."""
    starts, stops = {run.start for run in runs}, {run.stop for run in runs}

    def key(at: int, *, is_run: bool) -> int:
        if is_run:
            return AFTER_OPENING
        return sentences[at].digest if 0 <= at < len(sentences) else EDGE

    return [
        (key(run.start - 1, is_run=run.start in stops), key(run.stop, is_run=run.stop in starts))
        for run in runs
    ]
