"""The default router. A turn scores nothing without evidence that it is simple."""

import re
from typing import Final

from gateway.levers.route.simplicity import doubts, words
from gateway.levers.route.simplicity.judgement import NO_EVIDENCE, Judgement
from gateway.levers.route.simplicity.passages import judge_with_passage
from gateway.levers.route.simplicity.wording import Wording

THRESHOLD: Final = 0.5

_LONGEST_PLAIN: Final = 280  # characters; anything longer is simple only as a passage with an ask
_TOO_LONG: Final = Judgement(0.0, "it is long, and not a plain question about a given text")
_EASY_SUM: Final = re.compile(
    r"(what('?s| is) )?\d{1,2} ?([-+*/x]|plus|minus|times) ?\d{1,2} ?=? ?\??", re.IGNORECASE
)


def judge(text: str, *, follows: bool = False) -> Judgement:
    """`follows` says that the turn continues a conversation."""
    if len(text) > _LONGEST_PLAIN:
        return judge_with_passage(text) or _TOO_LONG
    plain = _judge_plain(Wording(text.strip()), follows)
    if plain.score < THRESHOLD and len(text) > _LONGEST_PLAIN // 2:
        return max(plain, judge_with_passage(text) or plain)
    return plain


def _judge_plain(wording: Wording, follows: bool) -> Judgement:
    if wording.has(words.COURTESIES) and wording.distinct <= words.SMALL_TALK:
        return Judgement(0.95, "it is a greeting or an acknowledgement")
    if _EASY_SUM.fullmatch(wording.text):
        return Judgement(0.8, "it is one step of arithmetic on small numbers")
    against = [*doubts.about_the_task(wording), *doubts.about_the_subject(wording)]
    if follows and (wording.has(words.COMPLAINTS) or wording.has_pair(words.COMPLAINT_PAIRS)):
        against.append((doubts.DECISIVE, "the user disputes an answer"))
    if evidence := _evidence(wording, follows):
        return doubts.weighed(evidence, against)
    return Judgement(0.0, min(against)[1]) if against else NO_EVIDENCE


def _evidence(wording: Wording, follows: bool) -> Judgement | None:
    opening, length = wording.opening, len(wording.words)
    if opening in words.QUESTION_WORDS:
        return Judgement(0.85, "it is a short factual question")
    if opening in words.ERRANDS:
        return Judgement(0.8, "it is a short everyday request")
    if opening in words.TEXT_TASKS:
        return Judgement(0.8, "it is a routine task on a short text")
    if opening in words.AUXILIARIES:
        return Judgement(0.75, "it is a short yes-or-no question")
    if wording.has(words.PERSONAL) and length <= 20:
        return Judgement(0.65, "it is a short personal remark or request")
    if wording.has(words.EVERYDAY) and length <= 12:
        return Judgement(0.65, "it is short and on an everyday subject")
    if follows and 0 < length <= 6 and wording.text.isascii():
        is_bare = length <= 2 or wording.words[0] in words.CONTINUATIONS | words.COURTESIES
        return Judgement(0.65, "it is a brief follow-up") if is_bare else None
    return None
