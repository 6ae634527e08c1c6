"""Lines that can be told at first sight to change from one request to the next.

A date alone proves nothing: "founded on 4 March 2019" never changes. It takes a word such as
"today" beside it, or a line that is nothing but a timestamp or an id.
"""

import re
from typing import Literal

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
    r"\b(?:today(?:['\u2019]s date)?|(?:right )?now|it(?: is|['\u2019]s)(?: now| currently)?"
    r"|currently|the (?:local )?(?:date|time|date and time)(?= is)"
    r"|(?:current|present|local|server|system|request|utc)[ _-]?(?:\w+[ _-])?"
    r"(?:date ?(?:and|&|/) ?time|date[ _-]?time|timestamp|date|time|day)(?:[ _]utc)?"
    r"|timestamp|heute|hoy|aujourd['\u2019]hui)"
)
_COUNTED = r"\b(?:request|req|trace|span|correlation|session|conversation|thread|run|turn|nonce)"
_STAMP = rf"(?:{_FULL_TIMESTAMP}|{_UUID})(?: ?[a-z]{{1,4}})?(?: ?[+-][\d:]+| \d{{4}})?\W*$"
_NAMED = re.compile(
    rf"{_NOW}{_LEADS_TO}{_MOMENT}"
    rf"|(?:{_COUNTED}|\bcall|\bmessage)[ _-]?(?:uu)?id(?: is)?[\W_]{{1,5}}[\w.-]*\d"
    rf"|^[\W_]*+{_COUNTED}(?:[ _](?:number|no|count|counter))?[*_]* ?[:=#][\W_]{{0,4}}"
    rf"(?:{_UUID}|[\w-]*\d[\w-]*(?: of \d+)?)\W*$"
    rf"|^[\W_]*+(?:date|time|date[ /]?time|clock|generated(?: at| on)?)[\W_]{{1,5}}{_STAMP}"
)
# These labels also head a meeting or a letter, so they count only at the very top.
_NAMED_AT_TOP = re.compile(rf"[\W_]*+(?:date|time|clock){_LEADS_TO}{_MOMENT}")
_BARE = re.compile(rf"[\W_]*+{_STAMP}")
_BARE_AT_TOP = re.compile(rf"[\W_]*+{_MOMENT}\W*$")
_SUPPOSES = re.compile(r"\b(?:if|when|whenever|unless|until|once|suppose)\b[^.]*\d")
_DIGIT = re.compile(r"\d")


def shape_of(text: str, *, at_top: bool) -> Literal["named", "bare"] | None:
    """`named` says what it is. `bare` is a timestamp or id alone, which its place may explain."""
    if not _DIGIT.search(text):
        return None
    lowered = text.lower()
    if _NAMED.search(lowered) or (at_top and _NAMED_AT_TOP.match(lowered)):
        return None if _SUPPOSES.search(lowered) else "named"
    return "bare" if _BARE.match(lowered) or (at_top and _BARE_AT_TOP.match(lowered)) else None
