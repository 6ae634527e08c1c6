"""Signs that a request is harder than it looks. Each one multiplies the score by its factor."""

import re
from collections.abc import Iterator
from typing import Final

from gateway.levers.route.simplicity import words
from gateway.levers.route.simplicity.judgement import Judgement
from gateway.levers.route.simplicity.wording import Wording

Doubt = tuple[float, str]

# At the default threshold, a strong doubt outweighs any evidence and a slight one only the weakest.
DECISIVE: Final = 0.1
STRONG: Final = 0.5
SLIGHT: Final = 0.75

_PLAIN_LENGTH: Final = 20  # words
_LONG_WORD: Final = 11  # letters
_NOTATION: Final = re.compile(r"[`{}=<>^\\|\[\]_∫∑√π≤≥≠²³]|\w\(|[\d)] ?[*+] ?[\d(]|[+#]\+|\b[cC]#")
_SIGN: Final = re.compile(r"[^\w\s.,?!':-]|[_π²³]")  # much quicker, and most requests have none
_ACRONYM: Final = re.compile(r"\b[A-Z]{2,6}\b")
_SENTENCE_BREAK: Final = re.compile(r"[.?!]\s+\S|\n\s*\S")
_SUBJECTS: Final = (
    (words.PROGRAMMING, "it is about programming"),
    (words.MATHEMATICS, "it is about mathematics"),
    (words.SPECIALIST, "it needs specialist knowledge"),
)


def weighed(evidence: Judgement, doubts: list[Doubt]) -> Judgement:
    """Apply every doubt, and name the strongest."""
    if not doubts:
        return evidence
    factor = 1.0
    for each, _ in doubts:
        factor *= each
    return evidence.doubted(factor, min(doubts)[1])


def about_the_task(wording: Wording) -> Iterator[Doubt]:
    """What is hard even when the facts are supplied."""
    if wording.has(words.REASONING) or wording.has_pair(words.REASONING_PAIRS):
        yield DECISIVE, "it asks for reasoning"
    if wording.has(words.DELIBERATION):
        yield STRONG, "it asks for an explanation or a judgement"
    if _SIGN.search(wording.text) and _NOTATION.search(wording.text):
        yield DECISIVE, "it holds code or mathematical notation"
    if numbers := wording.count_numbers():
        signs = wording.has_pair(words.QUANTITY_PAIRS) + wording.has(words.CONDITIONS)
        signs += wording.has(words.ARITHMETIC)
        if numbers + signs >= 3:
            yield STRONG / 2, "it looks like a calculation"
    if wording.words.count("than") > 1:
        yield STRONG, "it chains comparisons"
    if (extra := len(wording.words) - _PLAIN_LENGTH) > 0:
        yield max(DECISIVE, 1 - extra / 50), "it is long"
    if len(wording.words) > 12 and len(_SENTENCE_BREAK.findall(wording.text)) > 1:
        yield SLIGHT, "it has several parts"
    if _is_foreign(wording):
        yield DECISIVE, "it may not be in English"


def about_the_subject(wording: Wording) -> Iterator[Doubt]:
    """What is hard when the model must know the answer by itself."""
    terms = wording.distinct - {"prime"} if "minister" in wording.distinct else wording.distinct
    for vocabulary, reason in _SUBJECTS:
        if found := len(vocabulary & terms):
            yield STRONG**found, reason
    if found := len(words.AMBIGUOUS & wording.distinct) + len(words.VARIABLES & wording.distinct):
        yield SLIGHT**found, "it may be technical"
    for word in wording.distinct:
        if len(word) > 7 and word.isalpha() and word not in words.FAMILIAR_LONG_WORDS:
            if word.endswith(words.TECHNICAL_ENDINGS):
                yield STRONG, "it uses technical terms"
            elif len(word) >= _LONG_WORD:
                yield SLIGHT, "it uses uncommon words"
    text = wording.text
    is_mixed = not (text[1:].islower() or text.isupper())
    if is_mixed and (acronyms := set(_ACRONYM.findall(text)) - words.FAMILIAR_ACRONYMS):
        yield SLIGHT ** len(acronyms), "it uses uncommon abbreviations"
    if wording.has(words.COMPOSING):
        yield STRONG, "it asks for something to be made"
    if wording.has_pair(words.ADVICE_PAIRS):
        yield STRONG, "it asks for advice"
    if ("how", "does") in wording.pairs or ("how", "would") in wording.pairs:
        yield STRONG, "it asks how something works"


def _is_foreign(wording: Wording) -> bool:
    if len(words.FOREIGN & wording.distinct) > (len(wording.words) > 6):
        return True
    if wording.text.isascii():
        return False
    # One accented name is not another language, but a script without spaces makes long words.
    letters = sum(len(word) for word in wording.words if not word.isascii())
    return letters > 12 or letters * 2 > len(wording.text)
