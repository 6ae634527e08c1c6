"""What can be taken out of a prompt without changing what it, or the rest, means."""

import re
from functools import cached_property

_LONGEST_BLOCK = 12

_FENCE = re.compile(r"\s*(`{3,}|~{3,}|\"\"\"|''')")
_EXAMPLE_WORDS = r"examples?|samples?|templates?|formats?|e\.g\.|for instance|like this|few.shot"
_EXAMPLE = re.compile(rf"\b(?:{_EXAMPLE_WORDS})(?!\w)", re.IGNORECASE)
_QUOTING_TAG = re.compile(
    r"\s*<(\w*(?:example|sample|template|format|code|pre|table|document|quote|output)\w*)[ >]", re.I
)
_HEADING = re.compile(r"\s*(#{1,6}) ")
_INTRODUCES = re.compile(r"\s*(?:#{1,6} .*|<[\w -]+>|\[[\w ]+\]|.*:[\s*_]*)$")
_LIST_ITEM = re.compile(r"\s*[-*+\u2022] ")
# A table row, a quotation, a numbered step, a line of data or code, or half of a sentence.
_PART_OF_SOMETHING = re.compile(r"\s*(?:[|>{}\"']|\d+[.)] )|.*(?:\|.*\||\S\t|[,;:{(\[\\]\s*$)")
_POINTS_ELSEWHERE = re.compile(r"\b(?:above|below|following|as follows|aforementioned)\b", re.I)
_POINTS_BACK = re.compile(
    r"\s*(?:it|he|she|they|his|her|their|that|otherwise|then|therefore|if so|if not)\b", re.I
)


def refers_back(text: str) -> bool:
    return _POINTS_BACK.match(text) is not None


class Layout:
    """The structure around each line of a prompt, worked out only when it is asked for."""

    def __init__(self, lines: list[str], horizon: int) -> None:
        self._lines = lines
        self._horizon = horizon

    def is_quoted(self, at: int) -> bool:
        """Whether the line is inside a code block, an example or a quoted document."""
        return at > 0 and at in self._quoted

    def movable_range(self, at: int, *, explains_itself: bool) -> range | None:
        """The lines that must move together with this one, or None if it has to stay.

        `Name: Ada` under `Billing contact:` means nothing by itself, so the block moves whole.
        """
        lines = self._lines
        line = lines[at]
        if self.is_quoted(at) or _PART_OF_SOMETHING.match(line) or _POINTS_ELSEWHERE.search(line):
            return None
        if _EXAMPLE.search(line) or self._is_continued(at) or self._continues(at):
            return None
        if explains_itself and not line.startswith(("    ", "\t")):
            return range(at, at + 1)
        block = self._paragraph(at)
        introduced = block.start < at and _INTRODUCES.match(lines[block.start])
        if introduced and not explains_itself and len(block) <= _LONGEST_BLOCK:
            return block if self._is_whole(block) else None
        nested = line.startswith(("    ", "\t")) and not self._all_indented
        listed = _LIST_ITEM.match(line) and self._has_introduction(at)
        if (nested and not (explains_itself and introduced)) or (listed and not explains_itself):
            return None
        return range(at, at + 1)

    def _is_continued(self, at: int) -> bool:
        line, following = self._lines[at], "".join(self._lines[at + 1 : at + 2])
        if not following.strip():
            return False
        return (
            _indent(following) > _indent(line) or refers_back(following) or _wraps(line, following)
        )

    def _continues(self, at: int) -> bool:
        return at > 0 and _wraps(self._lines[at - 1], self._lines[at])

    def _has_introduction(self, at: int) -> bool:
        while at > 0 and _LIST_ITEM.match(self._lines[at]):
            at -= 1
        return _INTRODUCES.match(self._lines[at]) is not None

    def _is_whole(self, block: range) -> bool:
        """Whether a block is self-contained: it closes its tag, or ends its heading's section."""
        first = self._lines[block.start].strip()
        if first.startswith("<"):
            return self._lines[block[-1]].strip().startswith("</")
        following = next((line for line in self._lines[block.stop :][:3] if line.strip()), None)
        return not first.startswith("#") or following is None or bool(_HEADING.match(following))

    def _paragraph(self, at: int) -> range:
        lines, start, stop = self._lines, at, at + 1
        while start > 0 and at - start <= _LONGEST_BLOCK and lines[start - 1].strip():
            start -= 1
        while stop < len(lines) and stop - at <= _LONGEST_BLOCK and lines[stop].strip():
            stop += 1
        return range(start, stop)

    @cached_property
    def _all_indented(self) -> bool:
        """True of a prompt written inside an indented string literal."""
        return all(line[0] in " \t" for line in self._lines[1:20] if line.strip())

    @cached_property
    def _quoted(self) -> set[int]:
        quoted = set()
        closer: re.Pattern[str] | None = None
        has_text = False
        for at, line in enumerate(self._lines[: self._horizon]):
            if closer:
                if line.strip() or has_text:
                    has_text = True
                    if ends := closer.search(line):
                        closer = None
                        if _HEADING.match(line) and ends.start() == 0:
                            closer, has_text = _closer_for(line), False
                quoted.add(at)
            else:
                closer, has_text = _closer_for(line), False
        return quoted


def _closer_for(line: str) -> re.Pattern[str] | None:
    """If the line opens quoted material, what ends it."""
    if fence := _FENCE.match(line):
        return None if line.count(fence[1]) > 1 else re.compile(re.escape(fence[1]))
    if tag := _QUOTING_TAG.match(line):
        return None if f"</{tag[1]}>" in line else re.compile(f"</{tag[1]}>")
    if not (_INTRODUCES.match(line) and _EXAMPLE.search(line)):
        return None
    heading = _HEADING.match(line)
    return re.compile(rf"^\s*#{{1,{len(heading[1])}}} " if heading else r"^\s*$")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _wraps(line: str, following: str) -> bool:
    """Whether one sentence runs over both lines."""
    words = following.split(maxsplit=1)
    is_label = bool(words) and any(sign in words[0] for sign in ":=_")
    unfinished = len(line) > 50 and line.rstrip()[-1:] not in ".!?:>"
    return unfinished and following.lstrip()[:1].islower() and not is_label
