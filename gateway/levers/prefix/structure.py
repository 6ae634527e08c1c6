"""The structure of a prompt: the blocks that label or enclose each part of it, in any language.

It is read from the skeleton alone, with each slot's value masked. So a heading, a fence or a
closing tag that a user has typed is never taken for the prompt's own.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from gateway.levers.prefix.sentences import FULL_STOPS, PIECE_MARK, label_of, words_of

FILLER = "\1"
BULLET = re.compile(r"[ \t]*+(?:[-*+\u2022]|\d{1,3}[.)]) ")
HEADING = re.compile(r"\s*+(#{1,6}) ")
# A line such as `+++`, `--- BEGIN ---` or `[/context]`.
_MARKER = re.compile(
    r"\s*+(?:([^\w\s\1])\1\1|\[[^\]]{1,40}\]\s*$|[A-Z_ ]{0,30}?\b(?:BEGIN|END|START|STOP)\b)"
)
FENCE = re.compile(r"^[ \t]*+(`{3,20}+|~{3,20}+|\"\"\"|''')(?!.*\1)", re.MULTILINE)

_STEP = re.compile(r"\d{1,3}[.)] ")
_TAG = re.compile(r"<(/?)([^\W\d][\w:.-]{0,60})(?:\s[^<>]{0,300})?(?<!/)>")
_BRACKET = re.compile(r"[\[\]{}]")
_QUOTE = re.compile(r"(?<![\w\"])\"[^\"\n]{1,4000}+\"|\u201c[^\u201c\u201d]{1,4000}+\u201d")
_ENDS = re.compile(r"^\W*/|\b(?:end|stop|ende|fin|fim)\b|\u7ed3\u675f|^\W*$", re.IGNORECASE)
_TITLE = re.compile(
    r"([=~*-])\1\1++ ?\w.{0,40}?\1{3,}"
    r"|\*\*[^*]{1,60}\*\*|\[[^\]/]{1,40}\]|\u3010.{1,40}\u3011|[A-Z][A-Z _]{2,40}"
)
_RULE = re.compile(r"\s*+(?:-{3,}|={3,}|\*{3,})\s*$")
_LONGEST_TITLE = 60
COLONS = (":", "\uff1a")

Span = tuple[int, int]


class BlockKind(Enum):
    WHOLE = auto()  # a fence, a table, JSON or a quotation, which is never taken apart
    STEPS = auto()  # a numbered list
    ELEMENT = auto()  # between XML tags, or lines such as `--- BEGIN ---` and `--- END ---`
    SECTION = auto()  # under a Markdown heading
    INTRODUCED = auto()  # after a line such as `Customer:`
    LIST = auto()  # right after a sentence, which may or may not introduce it
    PARAGRAPH = auto()
    ITEM = auto()  # of a list, with the lines that are indented below it


class PromptBlock(NamedTuple):
    """A span of the prompt that belongs together."""

    kind: BlockKind
    start: int
    end: int
    body: int  # where its label ends
    closer: str = ""


class _Line(NamedTuple):
    start: int
    end: int
    text: str  # without the space around it
    indent: int


def masked(text: str, gaps: list[Span]) -> str:
    """The text with these spans overwritten by `FILLER`, so that all positions stay the same."""
    parts, done = [], 0
    for start, end in gaps:
        parts += [text[done:start], FILLER * (end - start)]
        done = end
    return "".join([*parts, text[done:]])


def introduces(line: str) -> bool:
    """Whether a line announces what follows it, as `Customer:` or `[Context]` does."""
    is_title = _TITLE.fullmatch(line.strip()) and not _ENDS.search(line)
    return bool(is_title) or line.rstrip("*_ \r").endswith(COLONS)


def are_pair(top: str, bottom: str) -> bool:
    """Whether two lines enclose what is between them, as `--- BEGIN ---` and `--- END ---` do."""
    if not (_MARKER.match(top) and _MARKER.match(bottom)) or HEADING.match(top):
        return False
    return top == bottom or bool(_ENDS.search(bottom) and not _ENDS.search(top))


def blocks_of(text: str, mask: str, gaps: list[Span], apart: list[Span]) -> list[PromptBlock]:
    """The blocks in each piece. `mask` is the text with its `gaps` masked.

    No paragraph extends over a span that is `apart`, such as a clock.
    """
    blocks: list[PromptBlock] = []
    start = 0
    for piece in mask.split(PIECE_MARK):
        end = start + len(piece)
        own = [gap for gap in gaps if start <= gap[0] < end]
        fences = list(_fences(text, mask, start, end, own))
        inner = [(fence.start - start, fence.end - start) for fence in fences]
        plain = _Piece(text, masked(piece, inner), start, own)
        blocks += [*fences, *plain.elements(), *plain.marked(), *plain.brackets()]
        blocks += [*plain.quotations(), *plain.sections(), *plain.paragraphs(apart)]
        blocks += [*plain.tables(), *plain.steps(), *plain.items()]
        blocks += [*plain.framed(), *plain.lists()]
        start = end + 1
    return blocks


def _fences(text: str, mask: str, start: int, end: int, gaps: list[Span]) -> Iterator[PromptBlock]:
    marks = list(FENCE.finditer(mask, start, end))
    if len(marks) % 2:  # then one is in a slot, as a fence that names a language may be
        marks += [mark for gap in gaps if (mark := FENCE.match(text, *gap))][:1]
        marks.sort(key=re.Match.start)
    opener = None
    for mark in marks:
        if opener is None:
            opener = mark
        elif mark[1].startswith(opener[1]):
            yield PromptBlock(BlockKind.WHOLE, opener.start(1), mark.end(), opener.end())
            opener = None


class _Piece:
    """Finds the blocks in one piece. Positions in `_mask` are relative to `_offset`."""

    def __init__(self, text: str, mask: str, offset: int, gaps: list[Span]) -> None:
        self._text, self._mask, self._offset, self._gaps = text, mask, offset, gaps
        self._lines: list[_Line] = []
        for line in mask.split("\n"):
            words, indent = line.strip(), len(line) - len(line.lstrip())
            self._lines.append(_Line(offset + indent, offset + indent + len(words), words, indent))
            offset += len(line) + 1

    def elements(self) -> Iterator[PromptBlock]:
        opened: dict[str, list[Span]] = {}
        lone: dict[str, int] = {}
        for tag in _TAG.finditer(self._mask):
            start, end = tag.start() + self._offset, tag.end() + self._offset
            if not tag[1]:
                opened.setdefault(tag[2], []).append((start, end))
            elif opened.get(tag[2]):
                first, body = opened[tag[2]].pop()
                yield PromptBlock(BlockKind.ELEMENT, first, end, body, tag[0])
            elif len(lone) < len(self._gaps):
                lone.setdefault(tag[2], end)
        # An element may have one of its tags in a slot, as `<user id="7">` is.
        for name, end in lone.items():
            holders = (g for g in self._gaps if g[0] < end and f"<{name}" in self._value(g))
            if gap := next(holders, None):
                yield PromptBlock(BlockKind.WHOLE, gap[0], end, gap[0])
        for name, starts in [entry for entry in opened.items() if entry[1]][: len(self._gaps)]:
            start = starts[-1][0]
            holders = (g for g in self._gaps if g[0] > start and f"</{name}>" in self._value(g))
            if (gap := next(holders, None)) and f"<{name}" not in self._value(gap):
                yield PromptBlock(BlockKind.WHOLE, start, gap[1], start)

    def marked(self) -> Iterator[PromptBlock]:
        top = None
        for line in self._lines:
            if not _MARKER.match(line.text) or _RULE.match(line.text):
                continue
            if top and are_pair(top.text, line.text):
                yield PromptBlock(BlockKind.ELEMENT, top.start, line.end, top.end, line.text)
                top = None
            else:
                top = line

    def framed(self) -> Iterator[PromptBlock]:
        """A value between two short lines that are alike, as `MAIL START` and `MAIL STOP` are."""
        lines = list(filter(_has_text, self._lines))
        for top, value, bottom in zip(lines, lines[1:], lines[2:], strict=False):
            if value.text.strip(FILLER) or not (_is_title(top.text) and _is_title(bottom.text)):
                continue
            if top.text == bottom.text or set(words_of(top.text)) & set(words_of(bottom.text)):
                yield PromptBlock(BlockKind.WHOLE, top.start, bottom.end, top.start)

    def lists(self) -> Iterator[PromptBlock]:
        """Each list that has a plain line above it, with that line as its label."""
        above: _Line | None = None
        first = last = above
        for line in [*filter(_has_text, self._lines), _Line(0, 0, "", 0)]:
            is_item = BULLET.match(self._text, line.start, line.end)
            is_apart = last is not None and self._text.count("\n", last.end, line.start) > 1
            if first and not is_apart and (is_item or line.indent > first.indent):
                last = line
                continue
            if above and first and last and (kind := self._kind_of_list(above, first)):
                yield PromptBlock(kind, above.start, last.end, above.end)
            if first:
                above = None
            above, first, last = (above, line, line) if is_item else (line, None, None)

    def _kind_of_list(self, above: _Line, first: _Line) -> BlockKind | None:
        words = above.text
        if FILLER in words[-1:] or introduces(words) or _MARKER.match(words) or words[0] in "#<|":
            return None
        if _is_title(words) and words_of(words):
            return BlockKind.INTRODUCED
        is_close = self._text.count("\n", above.end, first.start) == 1
        return BlockKind.LIST if is_close and words.endswith(FULL_STOPS) else None

    def steps(self) -> Iterator[PromptBlock]:
        first = last = None
        for line in [*filter(_has_text, self._lines), _Line(0, 0, "", 0)]:
            is_step = _STEP.match(self._text, line.start, line.end)
            if is_step or (first and line.indent > first.indent):
                first, last = first or line, line
            elif first and last:
                yield PromptBlock(BlockKind.STEPS, first.start, last.end, first.start)
                first = None

    def brackets(self) -> Iterator[PromptBlock]:
        opened: list[tuple[str, int]] = []
        for bracket in _BRACKET.finditer(self._mask):
            at = bracket.start() + self._offset
            if bracket[0] in "[{":
                opened.append(("]" if bracket[0] == "[" else "}", at))
            elif opened and opened[-1][0] == bracket[0]:
                start = opened.pop()[1]
                yield PromptBlock(BlockKind.WHOLE, start, at + 1, start)

    def quotations(self) -> Iterator[PromptBlock]:
        for quote in _QUOTE.finditer(self._mask):
            start = quote.start() + self._offset
            yield PromptBlock(BlockKind.WHOLE, start, quote.end() + self._offset, start)

    def sections(self) -> Iterator[PromptBlock]:
        opened: list[tuple[int, _Line]] = []
        last = 0
        for line in self._with_underlines_read():
            if heading := HEADING.match(line.text):
                while opened and opened[-1][0] >= len(heading[1]):
                    title = opened.pop()[1]
                    yield PromptBlock(BlockKind.SECTION, title.start, last, title.end)
                opened.append((len(heading[1]), line))
            if not _RULE.match(line.text):
                last = line.end

    def _with_underlines_read(self) -> list[_Line]:
        """The lines with text. An underlined title becomes one line, which begins with `#`."""
        found: list[_Line] = []
        blank = _Line(0, 0, "", 0)
        for before, title, line in zip(
            [blank] * 2 + self._lines, [blank, *self._lines], self._lines, strict=False
        ):
            is_underline = _RULE.match(line.text) and not before.text and words_of(title.text)
            if is_underline and _is_title(title.text):
                found[-1] = title._replace(end=line.end, text="# " if "=" in line.text else "## ")
            elif line.text:
                found.append(line)
        return [*found, _Line(0, 0, "# ", 0)]

    def paragraphs(self, apart: list[Span]) -> Iterator[PromptBlock]:
        """Paragraphs, and what each introduction introduces, even across a blank line."""
        introductions: list[_Line] = []
        first: _Line | None = None
        last = _Line(0, 0, "", 0)
        ends = {end for _, end in apart}
        markers = {block.start for block in self.marked()}
        for line in [*self._lines, _Line(0, 0, "# ", 0)]:
            is_heading = HEADING.match(line.text) or _RULE.match(line.text)
            is_introduction = not (is_heading or line.start in markers) and introduces(line.text)
            is_apart = line.end in ends and line.text
            if first and (is_heading or is_introduction or is_apart or not line.text):
                yield PromptBlock(BlockKind.PARAGRAPH, first.start, last.end, first.start)
                first = None
            while introductions and _ends_introduced(
                introductions[-1], last, line, bool(is_heading)
            ):
                title = introductions.pop()
                yield PromptBlock(BlockKind.INTRODUCED, title.start, last.end, title.end)
            if is_introduction:
                introductions.append(line)
            elif line.text and not (first or is_heading or is_apart):
                first = line
            last = line if line.text else last

    def tables(self) -> Iterator[PromptBlock]:
        first = last = None
        for line in [*self._lines, _Line(0, 0, "", 0)]:
            if line.text.startswith(("|", ">")) or (first and line.text.startswith(FILLER)):
                first, last = first or line, line
            elif first and last:
                yield PromptBlock(BlockKind.WHOLE, first.start, last.end, first.start)
                first = None

    def items(self) -> Iterator[PromptBlock]:
        opened: list[_Line] = []
        last = _Line(0, 0, "", 0)
        for line in [*self._lines, last]:
            while opened and (not line.text or line.indent <= opened[-1].indent):
                if (head := opened.pop()) is not last and self._is_item(head):
                    yield PromptBlock(BlockKind.ITEM, head.start, last.end, head.end)
            if line.text:
                opened.append(last := line)

    def _is_item(self, line: _Line) -> bool:
        words = self._text[line.start : min(line.end, line.start + 80)]
        return bool(BULLET.match(words) or label_of(words))

    def _value(self, gap: Span) -> str:
        return self._text[gap[0] : gap[1]]


def _is_title(line: str) -> bool:
    """Whether a line is short, and no sentence, field, item or Markdown heading."""
    is_other = line.endswith((*FULL_STOPS, *COLONS)) or BULLET.match(line) or HEADING.match(line)
    return len(line) <= _LONGEST_TITLE and not (is_other or FILLER in line or label_of(line))


def _has_text(line: _Line) -> bool:
    return bool(line.text)


def _ends_introduced(introduction: _Line, last: _Line, line: _Line, is_heading: bool) -> bool:
    if last is introduction:  # nothing has been introduced yet
        return is_heading and not _RULE.match(line.text)
    is_sibling = introduces(line.text) and line.indent <= introduction.indent
    return is_heading or is_sibling or not line.text
