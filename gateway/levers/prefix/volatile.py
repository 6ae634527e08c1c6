"""Finding volatile text, which moves without learning: clocks, ids, and what the rule names.

The result depends on the text alone, so it is the same in every turn and on every worker.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

from gateway.levers.prefix.line_context import LineContext, stands_alone
from gateway.levers.prefix.sentences import PIECE_MARK, sentences_of
from gateway.levers.prefix.slots import Placeholder
from gateway.levers.prefix.structure import HEADING, Span, are_pair, introduces
from gateway.policy.levers import Prefix
from gateway.policy.patterns import first_match

# Patterns for lines that change with each request. A date alone proves nothing: "founded on 4 March
# 2019" never changes. It takes a word such as "today" beside it, or a line that is nothing but a
# timestamp or an id.

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{2,4}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|{_MONTH} +{_DAY}(?:,? \d{{4}})?|{_DAY}[ -](?:of )?{_MONTH}(?:,?[ -]\d{{2,4}})?"
    rf"|{_DAY} (?:de )?[^\W\d]{{3,10}} (?:de )?20\d\d"
)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[ap]\.?m\b\.?)?|\d\d?\s?[ap]m\b"
_EPOCH = r"\b[12]\d{9}(?:\d{3}|\.\d+)?\b|\b20\d{6}t\d{6}z?"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_MOMENT = rf"(?:{_DATE}|{_CLOCK}|{_EPOCH})"
_FULL_TIMESTAMP = rf"(?:{_WEEKDAY},? )?(?:{_DATE})(?:t|,? +(?:at )?)(?:{_CLOCK})|{_EPOCH}"
_LEADS_TO = (
    r"(?: ?\([^)]{1,24}\)| in [\w/ ]{2,24}?)?(?: is| ist| es)?[\W_]{0,6}"
    rf"(?:{_WEEKDAY},? )?(?:the )?"
)

_NOW = (
    r"(?:today(?:['\u2019]s date)?|(?:right )?now|it(?: is|['\u2019]s)(?: now| currently)?"
    r"|currently|the (?:local )?(?:date|time|date and time)(?= is)"
    r"|(?:current|present|local|server|system|request|utc)[ _-]?(?:\w+[ _-])?"
    r"(?:date ?(?:and|&|/) ?time|date[ _-]?time|timestamp|date|time|day)(?:[ _]utc)?"
    r"|timestamp|heute|hoy|aujourd['\u2019]hui)"
)
_COUNTED = r"(?:request|req|trace|span|correlation|session|conversation|thread|run|turn|nonce)"
_STAMP = rf"(?:{_FULL_TIMESTAMP}|{_UUID})(?: ?[a-z]{{1,4}})?(?: ?[+-][\d:]+| \d{{4}})?\W*$"
_NAMED = re.compile(
    rf"\b(?:{_NOW}{_LEADS_TO}{_MOMENT}"
    rf"|(?:{_COUNTED}|call|message)[ _-]?(?:uu)?id(?: is)?[\W_]{{1,5}}[\w.-]*\d)"
)
_NAMED_LINE = re.compile(
    rf"[\W_]*+\b{_COUNTED}(?:[ _](?:number|no|count|counter))?[*_]* ?[:=#][\W_]{{0,4}}"
    rf"(?:{_UUID}|[\w-]*\d[\w-]*(?: of \d+)?)\W*$"
    rf"|[\W_]*+(?:date|time|date[ /]?time|clock|generated(?: at| on)?)[\W_]{{1,5}}{_STAMP}"
)
# These labels also head a meeting or a letter, so they count only at the very top.
_NAMED_AT_TOP = re.compile(rf"[\W_]*+(?:date|time|clock){_LEADS_TO}{_MOMENT}")
_BARE = re.compile(rf"[\W_]*+{_STAMP}")
_BARE_AT_TOP = re.compile(rf"[\W_]*+{_MOMENT}\W*$")
_SUPPOSES = re.compile(r"\b(?:if|when|whenever|unless|until|once|suppose)\b[^.]*\d")
_DIGIT = re.compile(r"\d")

# A clock beyond this line leaves thousands of tokens cached before it. It is learned like any slot.
_HORIZON = 600
_MOST_LINES = 20_000
_MOST_SPANS = 32
_LONGEST_LINE = 240
_LONGEST_STAMP = 60
_LONGEST_SEARCH = 2000
_NO_DIGITS = bytes.maketrans(b"123456789", b"000000000")

_OPENING_TAG = re.compile(r"\s*+<([^\W\d][\w:.-]*)(?:\s[^<>]*)?(?<!/)>")


@dataclass(slots=True)
class VolatileSpan:
    """Volatile lines or a sentence, with any tags or heading that hold nothing else."""

    start: int
    end: int
    placeholders: list[Placeholder]


def is_clock(line: str, at: int) -> bool:
    """Whether the time at this position of a line is the present time."""
    sentence = line[max(at - _LONGEST_STAMP, 0) : at + _LONGEST_STAMP].lower()
    named = _NAMED.search(sentence) or _NAMED_AT_TOP.match(sentence)
    return bool(named and named.end() + len(" at ") >= min(at, _LONGEST_STAMP))


def matches(patterns: Sequence[str], line: str) -> bool:
    return first_match(patterns, line[:_LONGEST_SEARCH]) is not None


class VolatileLines:
    def __init__(self, text: str, options: Prefix) -> None:
        self._text, self._options = text, options
        most = _MOST_LINES if options.volatile or options.keep else _HORIZON
        self._lines = text.split("\n", most)[:most]
        self._context = LineContext(self._lines[:_HORIZON])

    @cached_property
    def kept(self) -> list[Span]:
        """The spans that the rule's `keep` patterns name."""
        spans, at = [], 0
        while self._options.keep and at < len(self._lines):
            end = at + 1
            if matches(self._options.keep, self._lines[at]):
                end = _end_of_block(self._lines, at)
                spans.append(self._span(at, end))
            at = end
        return spans

    def spans(self) -> list[VolatileSpan]:
        """Each volatile line, block or sentence, in order."""
        spans: list[VolatileSpan] = []
        at = 0
        while at < len(self._lines) and len(spans) < _MOST_SPANS:
            line, end, span = self._lines[at], at + 1, None
            if (
                self._options.volatile
                and line.strip(f" \t\r{PIECE_MARK}")
                and self._matches_rule(line)
            ):
                end = _end_of_block(self._lines, at)
                span = self._whole(at, end, self._rule_block_check)
            elif at < _HORIZON:
                span = self._clock(at)
            if span and not any(a < span.end and span.start < b for a, b in self.kept):
                if spans and self._are_adjacent_lines(spans[-1], span):
                    spans[-1].end = span.end
                    spans[-1].placeholders += span.placeholders
                else:
                    spans.append(span)
            at = end
        floors = [0, *(span.end for span in spans)]
        for span, floor in zip(spans, floors, strict=False):
            self._take_wrapper(span, floor)
        return spans

    def _clock(self, at: int) -> VolatileSpan | None:
        line, context = self._lines[at], self._context
        if len(line) > _LONGEST_LINE:
            return self._sentence(at)
        shape = _shape_of(line, at_top=at < 2)
        if shape == "named" and ". " in line and (span := self._sentence(at)):
            return span
        is_lone = shape == "bare" and self._bare_lines == 1 and not context.is_introduced(at)
        if (shape == "named" or is_lone) and context.is_movable(at):
            return self._whole(at, at + 1, self._similarity_check(line.strip("\r"), at_top=at < 2))
        return None

    def _sentence(self, at: int) -> VolatileSpan | None:
        """The sentence with the clock, in a line that has others."""
        line = self._lines[at][:_LONGEST_SEARCH]
        for start, end, _ in sentences_of(line, 0):
            sentence, before, after = line[start:end], line[:start], line[end:]
            if len(sentence) > _LONGEST_LINE or _shape_of(sentence, at_top=False) != "named":
                continue
            is_cut = end == _LONGEST_SEARCH
            if is_cut or not (before + after).strip() or self._context.is_quoted(at):
                return None
            if not (stands_alone(sentence) and stands_alone(before or sentence)):
                return None
            start, end = start + self._starts[at], end + self._starts[at]
            placeholder = Placeholder(start, end, self._similarity_check(sentence, at_top=False))
            return VolatileSpan(start, end, [placeholder])
        return None

    def _whole(self, first: int, stop: int, accepts: Callable[[str], object]) -> VolatileSpan:
        start, end = self._span(first, stop)
        placeholder = Placeholder(start, end, accepts, is_block=stop > first + 1)
        return VolatileSpan(start, end, [placeholder])

    def _similarity_check(self, clock: str, *, at_top: bool) -> Callable[[str], bool]:
        """A test of whether another prompt's value in this place is the same kind of clock."""
        form, shape = _without_digits(clock), _shape_of(clock, at_top=at_top)
        stops, patterns = clock.count(". "), (*self._options.volatile, *self._options.keep)

        def is_like(value: str) -> bool:
            if patterns and matches(patterns, value):
                return False
            if shape == "named" and _without_digits(value) == form:
                return True
            is_plain = len(value) <= _LONGEST_LINE and "\n" not in value and stands_alone(value)
            is_same = is_plain and value.count(". ") == stops
            return is_same and _shape_of(value, at_top=at_top) == shape

        return is_like

    def _matches_rule(self, line: str) -> bool:
        return matches(self._options.volatile, line)

    @cached_property
    def _rule_block_check(self) -> Callable[[str], bool]:
        volatile, keep = self._options.volatile, self._options.keep

        # it outlives this prompt, so it must not hold on to `self`
        def is_named_block(value: str) -> bool:
            lines = value.split("\n")
            is_whole = matches(volatile, lines[0]) and _end_of_block(lines, 0) == len(lines)
            return is_whole and not (keep and any(matches(keep, line) for line in lines))

        return is_named_block

    def _take_wrapper(self, span: VolatileSpan, floor: int) -> None:
        """Take along the tags, heading or label that would be left with nothing in them."""
        text = self._text
        while above := text[max(floor, span.start - _LONGEST_SEARCH) : span.start].rstrip():
            top = above.rpartition("\n")[2]
            rest = text[span.end : span.end + _LONGEST_SEARCH]
            bottom = rest.lstrip().partition("\n")[0].rstrip()
            own_line, _, after = rest.partition("\n")
            start = text.rfind(top, floor, span.start)
            if own_line.strip() or "\n" not in text[start : span.start]:
                return
            tag, is_last = _OPENING_TAG.fullmatch(top), not bottom.strip(PIECE_MARK)
            if (tag and bottom == f"</{tag[1]}>") or are_pair(top.strip(), bottom):
                span.end = text.index(bottom, span.end) + len(bottom)
            elif heading := HEADING.match(top):
                following = HEADING.match(bottom)
                if not (is_last or (following and len(following[1]) <= len(heading[1]))):
                    return
            elif not (introduces(top) and ". " not in top and _ends_paragraph(after)):
                return
            span.start = start

    def _are_adjacent_lines(self, one: VolatileSpan, other: VolatileSpan) -> bool:
        begins_line = not one.start or self._text[one.start - 1] == "\n"
        ends_line = self._text[other.end : other.end + 1] in ("", "\r", "\n")
        is_next = self._text[one.end : other.start] in ("\n", "\r\n")
        return begins_line and ends_line and is_next

    def _span(self, first: int, stop: int) -> Span:
        return self._starts[first], self._starts[stop - 1] + len(self._lines[stop - 1].rstrip("\r"))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((len(line) + 1 for line in self._lines), initial=0))

    @cached_property
    def _bare_lines(self) -> int:
        short = (line for line in self._lines[:_HORIZON] if len(line) <= _LONGEST_STAMP)
        return sum(_shape_of(line, at_top=True) == "bare" for line in short)


def _shape_of(text: str, *, at_top: bool) -> Literal["named", "bare"] | None:
    """Whether it is a clock or id with a label (`named`), or one by itself (`bare`)."""
    if not _DIGIT.search(text):
        return None
    lowered = text.lower()
    is_named = _NAMED.search(lowered) or _NAMED_LINE.match(lowered)
    if is_named or (at_top and _NAMED_AT_TOP.match(lowered)):
        return None if _SUPPOSES.search(lowered) else "named"
    return "bare" if _BARE.match(lowered) or (at_top and _BARE_AT_TOP.match(lowered)) else None


def _without_digits(clock: str) -> bytes:
    return clock.encode(errors="replace").translate(_NO_DIGITS)


def _end_of_block(lines: list[str], at: int) -> int:
    """Where the block that a line opens ends. A line that opens none is a block by itself."""
    tag, heading = _OPENING_TAG.match(lines[at]), HEADING.match(lines[at])
    if not (tag or heading or introduces(lines[at])):
        return at + 1
    end, depth = at + 1, 0
    for place in range(at, len(lines)):
        line = lines[place]
        if line == PIECE_MARK:
            break
        if tag:
            depth += line.count(f"<{tag[1]}>") + line.count(f"<{tag[1]} ")
            if (depth := depth - line.count(f"</{tag[1]}>")) <= 0:
                return place + 1
        elif place > at:
            other = HEADING.match(line)
            if other and not (heading and len(other[1]) > len(heading[1])):
                break
            if line.strip():
                end = place + 1
            elif not heading and end > at + 1:
                break
    return end


def _ends_paragraph(after: str) -> bool:
    line = after.partition("\n")[0]
    return not line.strip(f" \t\r{PIECE_MARK}") or introduces(line) or bool(HEADING.match(line))
