"""Whether a volatile line can be taken out of its surroundings without changing their meaning.

It cannot if it is part of an example, a quotation, a table or a longer sentence.
"""

import re
from functools import cached_property

from gateway.levers.prefix.structure import HEADING

_LONGEST_BLOCK = 12
_LOOKED_AT = 300  # characters of a line, for its structure

_FENCE = re.compile(r"\s*+(`{3,}|~{3,}|\"\"\"|''')")
_EXAMPLE = re.compile(
    r"\b(?:examples?|samples?|e\.g\.|for instance|like this|few.shot)(?!\w)", re.I
)
_SHOWS_A_FORM = re.compile(r"\b(?:formats?|templates?)\b.*:[\s*_]*$", re.IGNORECASE)
_QUOTES_OTHERS = re.compile(
    r"\b(?:typed|wrote|said|says|asked|pasted|sent this|passages?|documents?|excerpts?|results?"
    r"|retrieved|sources?|e-?mails?|messages?|transcript|reviews?|quoted?|untrusted|input)\b",
    re.IGNORECASE,
)
_TAG = re.compile(r"\s*+<([A-Za-z][\w-]*)(?: [^<>]*)?(?<!/)>")
# Any other tag may hold someone else's words: an e-mail, a search result, a transcript.
_OWN_WORDS_TAG = re.compile(
    r"(?:system|instruction|rule|guideline|prompt|persona|role|identity|task|env|meta|runtime"
    r"|session|settings|current|date|time|(?:user|customer|account)(?:_?(?:info|profile|context))?$)",
    re.IGNORECASE,
)
_FIELD = re.compile(r"[\W_]*+\w[\w '/()-]{0,40}[*_]*[:=>]")
_INTRODUCES = re.compile(r"\s*+(?:#{1,6} .*|<[\w -]+>|\[[\w ]+\]|.*:[\s*_]*)$")
_LIST_ITEM = re.compile(r"\s*+[-*+\u2022] ")
# A table row, a quotation, a numbered step, a line of data or code, or half of a sentence.
_PART_OF_SOMETHING = re.compile(r"\s*+(?:[|>{}\"']|\d+[.)] |.*(?:\S\t|[,;:{(\[\\]\s*$))")
_POINTS_ELSEWHERE = re.compile(r"\b(?:above|below|following|as follows|aforementioned)\b", re.I)


def stands_alone(text: str) -> bool:
    """Whether a line or sentence, judged by its own words, is complete."""
    return not (
        _PART_OF_SOMETHING.match(text) or _POINTS_ELSEWHERE.search(text) or _EXAMPLE.search(text)
    )


def is_field(line: str) -> bool:
    """Whether the line has the form `Label: value`."""
    return _FIELD.match(line) is not None


class LineContext:
    """The structure around each line of a prompt, worked out only when it is asked for."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def is_quoted(self, at: int) -> bool:
        """Whether the line is inside a code block, an example or quoted material."""
        return at > 0 and at in self._quoted

    def is_introduced(self, at: int) -> bool:
        """Whether the line is what an earlier one announces, alone or as part of a list."""
        lines = self._lines
        before = (
            n for n in range(at - 1, -1, -1) if lines[n].strip() and not _LIST_ITEM.match(lines[n])
        )
        return _INTRODUCES.match(self._line(next(before, at))) is not None

    def is_movable(self, at: int) -> bool:
        """Whether a line that explains itself is no part of something else."""
        line, before, after = self._line(at), self._line(at - 1), self._line(at + 1)
        is_table_row = "|" in line and ("|" in before or "|" in after)
        if is_table_row or self.is_quoted(at) or not stands_alone(line):
            return False
        if self._is_continued(line, after) or _wraps(before, line):
            return False
        is_nested = line.startswith(("    ", "\t")) and not self._all_indented
        top = self._paragraph_start(at)
        return not is_nested or (top < at and _INTRODUCES.match(self._line(top)) is not None)

    def _line(self, at: int) -> str:
        return self._lines[at][:_LOOKED_AT] if 0 <= at < len(self._lines) else ""

    def _is_continued(self, line: str, after: str) -> bool:
        if not after.strip():
            return False
        goes_deeper = _indent(after) > _indent(line) and not (
            _indent(line) == 0 and self._all_indented
        )
        return goes_deeper or _wraps(line, after)

    def _paragraph_start(self, at: int) -> int:
        start = at
        while at - start <= _LONGEST_BLOCK and self._line(start - 1).strip():
            start -= 1
        return start

    @cached_property
    def _all_indented(self) -> bool:
        """True of a prompt written inside an indented string literal."""
        return all(line[0] in " \t" for line in self._lines[1:20] if line.strip())

    @cached_property
    def _quoted(self) -> set[int]:
        quoted = set()
        closer: re.Pattern[str] | None = None
        has_text = False
        for at, line in enumerate(self._lines):
            if closer is None:
                closer, has_text = self._closer_for(at), False
                continue
            quoted.add(at)
            has_text = has_text or bool(line.strip())
            if has_text and closer.search(line):
                closer, has_text = self._closer_for(at) if _is_title(line) else None, False
        return quoted

    def _closer_for(self, at: int) -> re.Pattern[str] | None:
        """If the line opens quoted material, what ends it."""
        line = self._line(at)
        if fence := _FENCE.match(line):
            return None if line.count(fence[1]) > 1 else re.compile(re.escape(fence[1]))
        if tag := _TAG.match(line):
            end = f"</{tag[1]}>"
            is_own = _OWN_WORDS_TAG.match(tag[1]) and not re.search("example|sample", tag[1], re.I)
            return (
                None
                if is_own or end in self._lines[at] or self._holds_fields(at, end)
                else re.compile(end)
            )
        if not line.rstrip(" \r*_").endswith((":", "]")) and "#" not in line[:8]:
            return None
        if not _INTRODUCES.match(line):
            return None
        heading = HEADING.match(line)
        next_section = rf"^\s*+#{{1,{len(heading[1]) if heading else 6}}} "
        if _EXAMPLE.search(line) or _SHOWS_A_FORM.search(line):
            return re.compile(next_section if heading else r"^\s*+$")
        if _QUOTES_OTHERS.search(line) and not _LIST_ITEM.match(self._line(at + 1)):
            # Someone else's words may run over any number of paragraphs.
            return re.compile(next_section if heading else rf"{next_section}|:\s*$|^\0")
        return None

    def _holds_fields(self, at: int, end: str) -> bool:
        """`<context>` is used for a few facts about the request as well as for search results."""
        inside = [self._line(n).strip() for n in range(at + 1, at + _LONGEST_BLOCK)]
        return (
            end == "</context>"
            and end in inside
            and all(map(is_field, inside[: inside.index(end)]))
        )


def _is_title(line: str) -> bool:
    return bool(HEADING.match(line)) or line.rstrip().endswith(":")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _wraps(line: str, following: str) -> bool:
    """Whether one sentence runs over both lines."""
    unfinished = len(line) > 50 and line.rstrip()[-1:] not in ".!?:>"
    return unfinished and following.lstrip()[:1].islower() and not is_field(following)
