"""Finding the parts of a system prompt that change, by their shape or from experience."""

import re
from dataclasses import dataclass, field

from gateway.levers.prefix.layout import Layout, refers_back
from gateway.levers.prefix.memory import Dialogue, Family, LineMemory, frame_of
from gateway.levers.prefix.shapes import is_known_volatile
from gateway.policy.levers import Prefix

# A change beyond this line leaves thousands of tokens cached before it, and looking costs time.
_HORIZON = 600
_LONGEST_LINE = 240
_LONGEST_SEARCH = 2000
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z][a-z]\.)(?<!\b[A-Z][a-z]{2}\.) +(?=[A-Z])")


@dataclass(slots=True)
class Split:
    """A system prompt's pieces without what changes, and what was taken out of them."""

    stable: list[str]
    moved: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    is_already_last: bool = False


def split_volatile(
    texts: list[str], team: str, options: Prefix, memory: LineMemory, dialogue: Dialogue | None
) -> Split | None:
    """With no `dialogue`, nothing learned is used: the result depends on the text alone."""
    pieces = [text.split("\n", _HORIZON) for text in texts]
    lines = pieces[0] if len(pieces) == 1 else [line for piece in pieces for line in piece]
    head = lines[:_HORIZON]
    family = memory.family_of(team, head, (options.volatile, options.keep, dialogue is None))
    if dialogue:
        family.note(dialogue)
    still = family.still
    unsettled = [at for at, digest in enumerate(map(hash, head)) if digest not in still]
    if not unsettled:
        return None
    finder = _Finder(lines, options, memory, family, dialogue)
    for at in unsettled:
        finder.examine(at)
    return finder.split(pieces)


class _Finder:
    def __init__(
        self,
        lines: list[str],
        options: Prefix,
        memory: LineMemory,
        family: Family,
        dialogue: Dialogue | None,
    ) -> None:
        self._lines = lines
        self._head = lines[:_HORIZON]
        self._options = options
        self._memory = memory
        self._family = family
        self._dialogue = dialogue
        self._layout = Layout(lines, _HORIZON)
        self._moved: dict[int, str] = {}
        self._remainders: dict[int, str] = {}  # of paragraphs that lost only a sentence

    def examine(self, at: int) -> None:
        line = self._lines[at]
        if not line.strip() or self._is_kept(line):
            self._family.settle(line)
        elif any(re.search(pattern, line[:_LONGEST_SEARCH]) for pattern in self._options.volatile):
            self._moved[at] = line
        elif len(line) > _LONGEST_LINE:
            self._examine_paragraph(at, line)
        elif is_known_volatile(line, at_top=at < 2):
            self._move(at, explains_itself=True)
        elif self._dialogue is not None and (frame := frame_of(line)):
            if self._memory.varies(self._family, frame, line, self._head, self._dialogue):
                self._move(at, explains_itself=False)
        else:
            self._family.settle(line)

    def split(self, pieces: list[list[str]]) -> Split | None:
        if not self._moved:
            return None
        numbers = sorted(self._moved)
        split = Split([], [self._moved[at].strip("\r") for at in numbers], [n + 1 for n in numbers])
        start = 0
        for piece in pieces:
            kept = list(piece)
            for at in reversed(numbers):
                if 0 <= at - start < len(piece):
                    remainder = [self._remainders[at]] if at in self._remainders else []
                    kept[at - start : at - start + 1] = remainder
            split.stable.append("\n".join(kept) if any(map(str.strip, kept)) else "")
            start += len(piece)
        rest = range(numbers[0], len(self._lines))
        split.is_already_last = not self._remainders and all(
            at in self._moved or not self._lines[at].strip() for at in rest
        )
        return split if any(split.stable) else None

    def _is_kept(self, line: str) -> bool:
        return any(re.search(pattern, line[:_LONGEST_SEARCH]) for pattern in self._options.keep)

    def _move(self, at: int, *, explains_itself: bool) -> None:
        together = self._layout.movable_range(at, explains_itself=explains_itself) or ()
        if not any(self._is_kept(self._lines[other]) for other in together):
            self._moved |= {other: self._lines[other] for other in together}

    def _examine_paragraph(self, at: int, line: str) -> None:
        """In a paragraph on one line, only the sentence with the clock in it moves."""
        *sentences, _ = _SENTENCE_END.split(line[:_LONGEST_SEARCH] + " A")
        for sentence in sentences:
            if len(sentence) <= _LONGEST_LINE and is_known_volatile(sentence, at_top=False):
                before, _, after = line.partition(sentence)
                alone = Layout([sentence], 1).movable_range(0, explains_itself=True)
                if alone and not (self._layout.is_quoted(at) or refers_back(after)):
                    self._moved[at] = sentence
                    self._remainders[at] = before + after.lstrip(" ")
                return
        self._family.settle(line)
