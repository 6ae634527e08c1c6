"""A layout: a rewrite that is prepared once for all the prompts that differ only in their values.

Applying it takes a few comparisons and joins, and never looks at single lines. It holds the text
around the values, which stays in this worker's memory and is never stored.
"""

from itertools import pairwise
from time import monotonic
from typing import Final

from gateway.levers.prefix.lifting import Lift, Move
from gateway.levers.prefix.sentences import PIECE_BREAK, PIECE_MARK, line_start
from gateway.levers.prefix.slots import Placeholder
from gateway.levers.prefix.templates import Template

Parts = list[str | int]  # fixed text, and the numbers of the placeholders in between

_ANCHOR_CHARS: Final = 32
_MOST_SPACE: Final = 200


class MovedText:
    """A part of the tail, ready to be sent after the stable text."""

    def __init__(self, text: str, piece: int, is_per_request: bool) -> None:
        self.text = text
        self.piece = piece  # the piece that it came from, which decides its role
        self.is_per_request = is_per_request


class SplitPrompt:
    """One prompt's system text, split into its stable text and its tail."""

    def __init__(self, stable: list[str], moved: list[MovedText], lines: str) -> None:
        self.stable = stable  # what is left of each piece
        self.moved = moved
        self.lines = lines  # the numbers of the tail's lines, for the reason
        self.is_repeated = False  # up to the history, it is what the last turn sent
        self.is_held = False  # and that is not quite what the client wrote this time


class PromptLayout:
    """Built from one prompt: `literals` is its fixed text, with `placeholders` in between."""

    def __init__(
        self,
        text: str,
        placeholders: list[Placeholder],
        lift: Lift,
        template: Template | None,
        *,
        takes_late: bool,
    ) -> None:
        moves, self.why_not = lift.moves, lift.why_not
        self.template = template
        self.revision = template.revision if template else 0
        self.placeholders = placeholders
        self.size = len(text)
        self.made_at = monotonic()
        edges = [0, *(at for placeholder in placeholders for at in placeholder[:2]), len(text)]
        self.literals = [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        self.slots = [
            (placeholder.slot, at)
            for at, placeholder in enumerate(placeholders)
            if placeholder.slot
        ]
        late = [move for move in moves if move.is_per_request and takes_late]
        self.moves = moves
        self.moves_per_request = any(move.is_per_request for move in moves)
        self._stable_values = [
            at
            for at, b in enumerate(placeholders)
            if not any(m.start <= b.start < m.end for m in late)
        ]
        self._steps = [
            (
                placeholder.accepts,
                self.literals[at + 1] if at + 1 < len(placeholders) else None,
                # If a value contains the literal before it, the previous value may have been cut
                # short.
                self.literals[at] if at and placeholders[at - 1].is_block else PIECE_MARK,
            )
            for at, placeholder in enumerate(placeholders)
        ]
        self._stable = self._stable_parts(text, moves) if moves else []
        self._moved = self._tail_parts(text, moves) if any(self._stable) else []
        if lift.needs_break and self._moved:
            next(parts for parts in reversed(self._stable) if parts).append("\n\n---")
        is_fixed = all(isinstance(part, str) for parts in self._stable for part in parts)
        self._fixed = [_filled(parts, []) for parts in self._stable] if is_fixed else None
        self._lines = _line_numbers(text, moves)
        ends = [*(move.start for move in moves[1:]), len(text)]
        self.is_already_last = not any(
            move.opener or text[move.end : end].strip(f" \t\r\n{PIECE_MARK}")
            for move, end in zip(moves, ends, strict=False)
        ) and all(a.is_per_request <= b.is_per_request for a, b in pairwise(moves))

    @property
    def is_current(self) -> bool:
        """Whether its template has learned nothing new since it was built."""
        return self.template is None or self.template.revision == self.revision

    def values_in(self, text: str) -> list[str] | None:
        """The text's values, or None if it is not the same prompt with acceptable values."""
        literals = self.literals
        if not self.placeholders:
            return [] if text == literals[0] else None
        start, last = len(literals[0]), len(text) - len(literals[-1])
        if last < start or not (text.startswith(literals[0]) and text.endswith(literals[-1])):
            return None
        values = []
        for accepts, following, ambiguous in self._steps:
            end = last if following is None else _find(text, following, start, last)
            value = text[start:end]
            if end < 0 or PIECE_MARK in value or ambiguous in value:
                return None
            if not accepts(value):
                return None
            values.append(value)
            start = end + len(following or "")
        return values

    def stable_hash(self, values: list[str]) -> int:
        """A hash of the values that a conversation's next turn must repeat to find its cache."""
        return hash(tuple(values[at] for at in self._stable_values))

    def split(self, values: list[str]) -> SplitPrompt | None:
        """The prompt with these values, rearranged. None if nothing in it moves."""
        if not self._moved:
            return None
        stable = self._fixed.copy() if self._fixed else [_filled(p, values) for p in self._stable]
        moved = [MovedText(_filled(parts, values), at, late) for parts, at, late in self._moved]
        return SplitPrompt(stable, moved, self._lines)

    def _stable_parts(self, text: str, moves: list[Move]) -> list[Parts]:
        """What is left in each piece."""
        stable: Parts = []
        done = 0
        for start, end in _cuts(text, moves):
            stable += self._parts(text, done, max(start, done))
            done = end
        pieces: list[Parts] = [[]]
        for part in _merged([*stable, *self._parts(text, done, len(text))]):
            first, *others = part.split(PIECE_BREAK) if isinstance(part, str) else [part]
            pieces[-1].append(first)
            pieces += [[other] for other in others]
        return [[] if _is_blank(piece) else piece for piece in pieces]

    def _tail_parts(self, text: str, moves: list[Move]) -> list[tuple[Parts, int, bool]]:
        """The fields of each `MovedText`: one for each piece, and for how often it changes."""
        groups: dict[tuple[bool, int], Parts] = {}
        for move in moves:
            parts = groups.setdefault(
                (move.is_per_request, text.count(PIECE_MARK, 0, move.start)), []
            )
            start = line_start(text, move.start)
            start = move.start if text[start : move.start].strip() else start  # with its indent
            parts += ["\n" if move.continues_block else "\n\n"] * bool(parts)
            parts += [move.opener, *self._parts(text, start, move.end), move.closer]
        return [(_merged(groups[key]), key[1], key[0]) for key in sorted(groups)]

    def _parts(self, text: str, start: int, end: int) -> Parts:
        parts: Parts = []
        for at, placeholder in enumerate(self.placeholders):
            if start <= placeholder.start < end:
                parts += [text[start : placeholder.start], at]
                start = placeholder.end
        return [*parts, text[start:end]]


def _find(text: str, literal: str, start: int, end: int) -> int:
    """`text.find`, but quick for a long literal, all of which `find` would first have to index."""
    at = text.find(literal[:_ANCHOR_CHARS], start, end)
    if at < 0 or text.startswith(literal, at, end):
        return at
    return text.find(literal, at + 1, end)


def _cuts(text: str, moves: list[Move]) -> list[tuple[int, int]]:
    """The spans to cut, each with the space on one side: the side with fewer line breaks."""
    spans: list[tuple[int, int]] = []
    for move in moves:
        is_next = spans and not text[spans[-1][1] : move.start].strip()
        spans.append((spans.pop()[0] if is_next else move.start, move.end))
    cuts = []
    for start, end in spans:
        head = text[max(start - _MOST_SPACE, 0) : start].rpartition(PIECE_BREAK)[2]
        rest = text[end : end + _MOST_SPACE].partition(PIECE_BREAK)[0]
        before, after = head[len(head.rstrip()) :], rest[: len(rest) - len(rest.lstrip())]
        indent = after.rpartition("\n")[2] if "\n" in after else ""
        if before == head or (after != rest and before.count("\n") > after.count("\n")):
            own_indent = before.rpartition("\n")[2] if before != head else before
            cuts.append((start - len(own_indent), end + len(after) - len(indent)))
        else:
            cuts.append((start - len(before), end + len(after) * (after == rest)))
    return cuts


def _merged(parts: Parts) -> Parts:
    merged: Parts = []
    for part in parts:
        if isinstance(part, str) and merged and isinstance(last := merged[-1], str):
            merged[-1] = last + part
        elif part != "":
            merged.append(part)
    return merged


def _is_blank(parts: Parts) -> bool:
    return all(isinstance(part, str) and not part.strip() for part in parts)


def _filled(parts: Parts, values: list[str]) -> str:
    return "".join([values[part] if isinstance(part, int) else part for part in parts])


def _line_numbers(text: str, moves: list[Move]) -> str:
    def number(at: int) -> int:
        return text.count("\n", 0, at) - text.count(PIECE_MARK, 0, at) + 1

    spans = [(number(move.start), number(move.end)) for move in moves[:20]]
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
