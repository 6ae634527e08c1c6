"""Finding the parts of a system prompt that change, by their shape or from experience."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from gateway.levers.prefix.layout import Layout, is_field, refers_back, stands_alone
from gateway.levers.prefix.memory import Dialogue, Family, LineMemory, frame_of
from gateway.levers.prefix.precedents import LONGEST_TEXT, Precedent, Precedents, are_named, form_of
from gateway.levers.prefix.shapes import shape_of
from gateway.policy.levers import Prefix

# A change beyond this line leaves thousands of tokens cached before it, and looking costs time.
_HORIZON = 600
_LONGEST_LINE = 240
_LONGEST_STAMP = 60
_LONGEST_SEARCH = 2000
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.) +(?=[A-Z])")


@dataclass(slots=True)
class Split:
    """A system prompt's pieces without what changes, and what was taken out of them."""

    stable: list[str]
    moved: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)
    is_already_last: bool = False


class Splitter:
    def __init__(self, memory: LineMemory) -> None:
        self._memory = memory
        self._precedents = Precedents()

    def split(
        self, texts: list[str], team: str, options: Prefix, dialogue: Dialogue | None
    ) -> Split | None:
        """With no `dialogue`, nothing learned is used: the result depends on the text alone."""
        # An operator's pattern may turn on the very digits that a precedent overlooks.
        is_usual = not (
            options.volatile or options.keep or texts[1:] or len(texts[0]) > LONGEST_TEXT
        )
        context = (team, dialogue is None)
        known = self._precedents.find(context, texts[0]) if is_usual else None
        if (
            known
            and known.generation == self._memory.generation
            and (moved := known.moved_in(texts[0]))
        ):
            if dialogue:
                known.family.note(dialogue)
            return Split([known.stable], moved, known.line_numbers, known.is_already_last)

        pieces = [text.split("\n", _HORIZON) for text in texts]
        lines = pieces[0] if len(pieces) == 1 else [line for piece in pieces for line in piece]
        head = lines[:_HORIZON]
        how = (options.volatile, options.keep, dialogue is None)
        family = self._memory.family_of(team, head, how)
        if dialogue:
            family.note(dialogue)
        still = family.still
        if still.issuperset(digests := list(map(hash, head))):
            return None
        unsettled = [at for at, digest in enumerate(digests) if digest not in still]
        finder = _Finder(lines, options, self._memory, family, dialogue)
        for at in unsettled:
            finder.examine(at, among_many=len(unsettled) > 4)
        split = finder.split(pieces)
        if split and is_usual and (precedent := self._precedent(split, lines, unsettled, family)):
            self._precedents.keep(context, texts[0], precedent)
        return split

    def _precedent(
        self, split: Split, lines: list[str], unsettled: list[int], family: Family
    ) -> Precedent | None:
        """Only where a run of whole lines moved by their shape, and no other line is in doubt."""
        first, end = unsettled[0], unsettled[-1] + 1
        is_run = len(unsettled) == end - first and split.moved == lines[first:end]
        # Prompts whose ids change in their letters would each leave one, and never meet it again.
        if not (is_run and family.repeats(form := form_of("\n".join(split.moved)))):
            return None
        if split.line_numbers[0] != first + 1 or not are_named(split.moved, split.line_numbers):
            return None
        before, after = "\n".join([*lines[:first], ""]), "\n".join(["", *lines[end:]])
        return Precedent(
            family,
            self._memory.generation,
            before,
            form,
            after,
            split.stable[0],
            split.line_numbers,
            split.is_already_last,
        )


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
        self._layout = Layout(self._head)
        self._moved: dict[int, str] = {}
        self._remainders: dict[int, str] = {}  # of paragraphs that lost only a sentence

    def examine(self, at: int, *, among_many: bool) -> None:
        line = self._lines[at]
        if not line.strip() or self._is_kept(line):
            self._family.settle(line)
        elif any(re.search(pattern, line[:_LONGEST_SEARCH]) for pattern in self._options.volatile):
            self._moved[at] = line
        elif len(line) > _LONGEST_LINE:
            if not self._move_sentence(at, line):
                self._family.settle(line)
        elif (shape := shape_of(line, at_top=at < 2)) == "named":
            if not (". " in line and self._move_sentence(at, line)):
                self._move(at, explains_itself=True)
        elif shape == "bare":
            if self._bare_lines == 1 and not self._layout.is_introduced(at):
                self._move(at, explains_itself=True)
        elif (
            self._dialogue and (frame := frame_of(line)) and self._is_alone(frame, line, among_many)
        ):
            if self._memory.varies(self._family, frame, line, self._dialogue) and not self._runs_on(
                at
            ):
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

    def _move_sentence(self, at: int, line: str) -> bool:
        """Take only the sentence with the clock in it, unless the next one leans on it."""
        *sentences, _ = _SENTENCE_END.split(line[:_LONGEST_SEARCH] + " A")
        for sentence in sentences:
            if len(sentence) <= _LONGEST_LINE and shape_of(sentence, at_top=False) == "named":
                before, _, after = line.partition(sentence)
                is_all = not (before + after).strip()
                if is_all or refers_back(after) or self._layout.is_quoted(at):
                    return False
                if not (stands_alone(sentence) and stands_alone(before or sentence)):
                    return False
                self._moved[at] = sentence
                self._remainders[at] = (before + after.lstrip(" ")).rstrip(" ")
                return True
        return False

    def _runs_on(self, at: int) -> bool:
        """A value that spans lines, such as a retrieved passage, must not lose its first line."""
        neighbours = self._head[at + 1 : at + 2]
        if not is_field(self._head[at]):
            neighbours += self._head[max(at - 1, 0) : at]
        return any(
            hash(line) not in self._family.first_lines
            and line.strip()
            and not (is_field(line) or shape_of(line[:_LONGEST_LINE], at_top=False))
            for line in neighbours
        )

    def _is_alone(self, frame: str, line: str, among_many: bool) -> bool:
        """Several lines with one frame are a list or a transcript, where order matters."""
        if among_many:
            return self._frames[frame] == 1
        opening = re.split(r"\d", line[: len(frame)], maxsplit=1)[0]
        alike = (other[:_LONGEST_LINE] for other in self._head if other.startswith(opening))
        return sum(frame_of(other) == frame for other in alike) == 1

    @cached_property
    def _frames(self) -> Counter[str | None]:
        return Counter(frame_of(line[:_LONGEST_LINE]) for line in self._head)

    @cached_property
    def _bare_lines(self) -> int:
        short = (line for line in self._head if len(line) <= _LONGEST_STAMP)
        return sum(shape_of(line, at_top=True) == "bare" for line in short)
