"""Splitting a system prompt into its stable text and what changes.

A prompt that matches a known layout is split with a few comparisons. Any other is analysed
sentence by sentence, which updates its template and leaves a layout for the next prompt.
"""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from itertools import count, islice
from time import monotonic
from typing import Final

from mypy_extensions import mypyc_attr

from gateway.levers.prefix.holding import Change, change_between
from gateway.levers.prefix.layout import PromptLayout, SplitPrompt
from gateway.levers.prefix.lifting import CacheTraits, lift
from gateway.levers.prefix.sentences import (
    PIECE_BREAK,
    PIECE_MARK,
    are_alike,
    likeness_of,
    sentences_of,
)
from gateway.levers.prefix.slots import Placeholder
from gateway.levers.prefix.templates import SlotSpan, TemplateMatch, Templates, match_template
from gateway.levers.prefix.volatile import VolatileLines, matches
from gateway.policy.levers import Prefix
from gateway.runtime.lru import LRU, PerTeam
from gateway.wire.fingerprint import digest

# Characters. A longer text is not compared with templates, so only its volatile lines move.
_LONGEST_COMPARED: Final = 500_000
# For all teams, which get equal shares: characters of layouts, and sentences of skeletons.
_ROOM: Final = 32_000_000
_SENTENCES: Final = 800_000
_FEWEST_SHARES: Final = 8
_MOST_SHARES: Final = 128
_CONVERSATIONS: Final = 200_000
_EDGE: Final = 24  # characters by which a layout is looked up
_MOST_TRIED: Final = 12
# How many pins are kept for conversations that begin with the same words. A template goes through
# about ten layouts as it is learned.
_MOST_PINS: Final = 4
_MOST_OLD_PINS: Final = 12
_OLD_PINS_KEPT_S: Final = 3600
TEMPLATE_LIFETIME_S: Final = 30 * 86400  # in memory and in the store


# The next two are plain tuples, since one of each is made for every request.
# A key that is the same in every turn and, from the second turn on, one that fewer others share.
ConversationKeys = tuple[int, int | None]
# A layout's number, the layout, and the prompt's values.
LayoutMatch = tuple[int, PromptLayout, list[str]]


class TeamPrompts:
    """What is known of one team's prompts, within its share of the room."""

    def __init__(self, team: str, team_count: int) -> None:
        shares = min(max(team_count, _FEWEST_SHARES), _MOST_SHARES)
        self.seed = digest(team)
        self.templates = Templates(_SENTENCES // shares)
        self.most_conversations = _CONVERSATIONS // shares
        self.layouts: LRU[int, PromptLayout] = LRU(_ROOM // shares)  # by number
        # The numbers of the layouts whose text starts or ends with the same characters.
        self.by_edge: LRU[Hashable, list[int]] = LRU(self.most_conversations // 4)
        # For each conversation, the layout that it began with and the hash of its stable values.
        # It is written for every request, so it is a plain table that drops its older half.
        self.pins: dict[int, tuple[tuple[int, int], ...]] = {}
        # What each conversation last sent before its history, and how often that was shuffled.
        self.sent: LRU[int, tuple[list[str], int]] = LRU(_ROOM // shares)
        # The layout that matched last, since most teams send one template again and again.
        self.last: tuple[Hashable, int, PromptLayout] | None = None


@mypyc_attr(allow_interpreted_subclasses=True)
class Splitter:
    def __init__(self) -> None:
        self.teams: PerTeam[TeamPrompts] = PerTeam(idle_s=TEMPLATE_LIFETIME_S)
        self._numbers = count()

    def memory_of(self, team: str, teams: Collection[str]) -> TeamPrompts:
        """`teams` are all those in the policy, which share the room."""
        return self.teams.get_or_create(team, partial(TeamPrompts, team, len(teams)), teams)

    def fit(
        self,
        texts: list[str],
        memory: TeamPrompts,
        options: Prefix,
        traits: CacheTraits,
        conversation: ConversationKeys,
    ) -> LayoutMatch | None:
        """Find or build the layout for the pieces in `texts`, and learn from their values."""
        text = PIECE_BREAK.join(texts)
        context = (len(texts), traits, options.volatile, options.keep)
        if fit := _find_layout(memory, context, text):
            _, layout, values = fit
            if layout.template and (layout.slots or layout.template.requests < 2):
                by_slot = {slot: values[at] for slot, at in layout.slots}
                layout.template.observe(by_slot, conversation[1], memory.seed)
        elif text.count(PIECE_MARK) == len(texts) - 1:
            fit = self._analyse(text, memory, options, traits, conversation[1])
            _store_layout(memory, context, fit[0], fit[1])
        else:
            return None
        return _pinned_layout(memory, conversation, text, fit, traits) if traits.learns else fit

    def _analyse(
        self,
        text: str,
        memory: TeamPrompts,
        options: Prefix,
        traits: CacheTraits,
        later_key: int | None,
    ) -> LayoutMatch:
        """The slow path: work out what moves in a prompt that matches no layout."""
        lines = VolatileLines(text, options)
        volatile, match = lines.spans(), None
        if traits.learns and len(text) <= _LONGEST_COMPARED:
            match = match_template(text, volatile, memory.templates, memory.seed, later_key)
        volatile = match.volatile if match else volatile
        placeholders = [each for span in volatile for each in span.placeholders]
        if match:
            placeholders += [
                _placeholder_for(text, gap, match, memory.seed, options) for gap in match.gaps
            ]
            placeholders.sort(key=lambda each: each.start)
        layout = PromptLayout(
            text,
            placeholders,
            lift(text, volatile, match, lines.kept, traits),
            match.template if match else None,
            takes_late=traits.takes_late,
        )
        return next(self._numbers), layout, [text[each.start : each.end] for each in placeholders]


def hold(
    split: SplitPrompt, memory: TeamPrompts, keys: ConversationKeys, options: Prefix, *, late: bool
) -> bool:
    """Put back what the conversation last sent before its history, if that says the same.

    Return True if it does not, and the history is therefore lost.
    """
    early = [each for each in split.moved if not (late and each.is_per_request)]
    texts = [*split.stable, *[each.text for each in early]]
    first_key, key = keys
    own = None if key is None else memory.sent.get(key)
    last = None if key is None else own or memory.sent.get(first_key)
    shuffles = 0
    if last is not None:
        earlier, shuffles = last
        change = None if earlier == texts else change_between(earlier, texts, options)
        # One new order may be a correction. Two in a row are a shuffle.
        if change is Change.ORDER:
            shuffles = min(shuffles + 1, 2)
        elif shuffles < 2:
            shuffles = 0
        split.is_held = change is Change.CLOCK or (change is Change.ORDER and shuffles > 1)
        split.is_repeated = split.is_held or change is None
        if split.is_held:
            texts, split.stable = earlier, earlier[: len(split.stable)]
            for each, text in zip(early, earlier[len(split.stable) :], strict=True):
                each.text = text
    if not (own and split.is_repeated and own[1] == shuffles):
        weight = sum([len(text) for text in texts]) + 200
        memory.sent.put(first_key if key is None else key, (texts, shuffles), weight)
    return own is not None and not split.is_repeated


def _placeholder_for(
    text: str, gap: SlotSpan, match: TemplateMatch, seed: int, options: Prefix
) -> Placeholder:
    """The placeholder for a slot. It accepts only values that a full analysis would treat alike."""
    facts, keep, first = gap.slot.facts, options.keep, text[gap.start : gap.end]
    is_block, opening = facts.is_block, match.template.opening
    accepts: Callable[[str], bool]
    if not gap.slot.moves:  # a new value may be another bot's, with its own clock
        own = digest(first, seed)

        def accepts(value: str) -> bool:
            return (key := digest(value, seed)) == own or key in facts.values

    else:
        was_kept = _holds_kept(keep, first)
        must_open_alike = opening if gap.slot.opens_prompt else None

        def accepts(value: str) -> bool:
            if (not is_block and "\n" in value) or (keep and _holds_kept(keep, value) != was_kept):
                return False
            return must_open_alike is None or _opens_like(value, must_open_alike, seed)

    return Placeholder(gap.start, gap.end, accepts, gap.slot, is_block)


def _holds_kept(patterns: tuple[str, ...], value: str) -> bool:
    return bool(patterns) and any(matches(patterns, line) for line in value.split("\n"))


def _opens_like(value: str, opening: frozenset[int], seed: int) -> bool:
    first = next(iter(sentences_of(value[:400], seed)), None)
    return bool(first and are_alike(likeness_of(value[first.start : first.end], seed), opening))


def _find_layout(memory: TeamPrompts, context: Hashable, text: str) -> LayoutMatch | None:
    """A layout is indexed by the start of its text, by its end, or else under the empty string."""
    if memory.last and memory.last[0] == context:
        _, number, latest = memory.last
        if latest.is_current and (values := latest.values_in(text)) is not None:
            return number, latest, values
    for edge in (text[:_EDGE], text[-_EDGE:], ""):
        for number in memory.by_edge.get((context, edge)) or ():
            layout = memory.layouts.get(number)
            values = layout.values_in(text) if layout else None
            # An analysis cannot see an empty slot, so an outdated layout does better there.
            if layout and values is not None and (layout.is_current or "" in values):
                memory.last = (context, number, layout)
                return number, layout, values
    return None


def _store_layout(
    memory: TeamPrompts, context: Hashable, number: int, layout: PromptLayout
) -> None:
    memory.last = None
    memory.layouts.put(number, layout, 2 * layout.size + 1000)
    edges = {layout.literals[0][:_EDGE], layout.literals[-1][-_EDGE:]}
    for edge in [edge for edge in edges if len(edge) == _EDGE] or [""]:
        others = ((n, memory.layouts.get(n)) for n in memory.by_edge.get((context, edge)) or ())
        current = [n for n, other in others if other and other.is_current]
        memory.by_edge.put((context, edge), [number, *current[: _MOST_TRIED - 1]])


def _pinned_layout(
    memory: TeamPrompts,
    conversation: ConversationKeys,
    text: str,
    latest: LayoutMatch,
    traits: CacheTraits,
) -> LayoutMatch:
    """Keep a conversation on the layout that it began with, whatever has been learned since.

    The backend has cached it in that form. It changes layout only when that cache is lost anyway,
    because a value before its history has changed.
    """
    key, later_key = conversation
    own = (latest[0], latest[1].stable_hash(latest[2]))
    pins = memory.pins.pop(key, None)
    if len(memory.pins) >= memory.most_conversations:
        memory.pins = dict(islice(memory.pins.items(), memory.most_conversations // 2, None))
    memory.pins[key] = pins or (own,)
    if pins is None or pins == (own,):
        return latest
    older, newest, marks_only_head = [], [], traits.is_marked and not traits.takes_late
    # Many conversations may begin with one greeting, so their old pins expire.
    is_long_over = later_key is None and monotonic() - latest[1].made_at > _OLD_PINS_KEPT_S
    for pin in pins:
        number, stable_hash = pin
        if number == latest[0]:
            newest += [pin] * (pin != own)
        elif not is_long_over and (layout := memory.layouts.get(number)):
            values = layout.values_in(text)
            if values is None or layout.stable_hash(values) != stable_hash:
                older.append(pin)
            # A history that comes after per-request values gets no marker, so it is not cached.
            elif later_key is not None and not (marks_only_head and layout.moves_per_request):
                return number, layout, values
    memory.pins[key] = (*older[-_MOST_OLD_PINS:], *newest[1 - _MOST_PINS :], own)
    return latest
