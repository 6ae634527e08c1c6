"""The default router, which scores a user's turn by its wording.

A turn scores nothing without evidence that it is simple, such as being a short question. Each doubt
then multiplies that score by its factor. A long turn can be simple only as a passage with a plain
question or task, its "ask", at one end.
"""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from gateway.levers.route import vocabulary
from gateway.levers.route.vocabulary import LISTS_BY_PAIR, LISTS_BY_WORD, WordList

THRESHOLD: Final = 0.5

# The factors of doubts. At the default threshold, a strong doubt outweighs any evidence, and a
# slight one only the weakest.
_DECISIVE: Final = 0.1
_STRONG: Final = 0.5
_SLIGHT: Final = 0.75

_LONGEST_PLAIN: Final = 280  # characters; anything longer is simple only as a passage with an ask
_PLAIN_LENGTH: Final = 20  # words
_LONGEST_REPLY: Final = 48  # characters
_SHORT_WORD: Final = 7  # letters
_LONG_WORD: Final = 11  # letters
_WORD: Final = re.compile(r"[a-z]+\b|\d+(?:[.,:/-]\d+)*|[^\W\d_]+")  # `[a-z]+` is only for speed
_NOTATION: Final = re.compile(r"[`{}=<>^\\|\[\]_∫∑√π≤≥≠²³]|\w\(|[\d)] ?[*+] ?[\d(]|[+#]\+|\b[cC]#")
# a quick test that spares most texts the one above
_SIGN: Final = re.compile(r"[^\w\s.,?!':-]|[_π²³]")
_ACRONYM: Final = re.compile(r"\b[A-Z]{2,6}\b")
_SENTENCE_BREAK: Final = re.compile(r"[.?!]\s+\S|\n\s*\S")
_EASY_SUM: Final = re.compile(
    r"(what('?s| is) )?\d{1,2} ?([-+*/x]|plus|minus|times) ?\d{1,2} ?=? ?\??", re.IGNORECASE
)
_SUBJECTS: Final = (
    (vocabulary.PROGRAMMING, "it is about programming"),
    (vocabulary.MATHEMATICS, "it is about mathematics"),
    (vocabulary.SPECIALIST, "it needs specialist knowledge"),
)

# For passages.
_LONGEST_ASK: Final = 240
_SHORTEST_PASSAGE: Final = 120
_LONGEST_PROBLEM: Final = 1000
_SEARCHED: Final = 1500  # characters at each end of the passage
_EDGE: Final = 160
_LABEL: Final = re.compile(r"\A\W*(?:question|q|query|task)\s*:\s*", re.IGNORECASE)
_ANSWER_CUE: Final = re.compile(r"\n\s*(?:answer|a)\s*:\Z", re.IGNORECASE)
_END_OF_ASK: Final = re.compile(r"[:?\n](?:(?<=\n)|(?=\s))")
_CODE_BYTES: Final = b"{}=<>\\_`^|;"
_CODE_SHARE: Final = 0.012
_MOST_LINES: Final = 40
# lowers letters, and blanks the rest
_LETTERS: Final = bytes(c | 32 if bytes([c]).isalpha() else 32 for c in range(256))
_STEM: Final = 5  # letters, so that "founded" finds "founder"

Doubt = tuple[float, str]  # a factor for the score, and the reason


class Judgement(NamedTuple):
    """What a router says of one turn."""

    score: float  # from 0 to 1; the higher, the safer it is to send to the small model
    reason: str  # never quotes the turn


_NO_EVIDENCE: Final = Judgement(0.0, "nothing shows it to be simple")
_TOO_LONG: Final = Judgement(0.0, "it is long, and not a plain question about a given text")
_EVIDENCE_BY_OPENING: Final = (
    (vocabulary.QUESTION_WORDS, Judgement(0.85, "it is a short factual question")),
    (vocabulary.ERRANDS, Judgement(0.8, "it is a short everyday request")),
    (vocabulary.TEXT_TASKS, Judgement(0.8, "it is a routine task on a short text")),
    (vocabulary.AUXILIARIES, Judgement(0.75, "it is a short yes-or-no question")),
)


class _Wording:
    """A short text, whose words are looked up in the vocabulary once for all the tests on it."""

    def __init__(self, text: str, words: list[str]) -> None:
        self.text = text
        self.words = words
        self.numbers = 0  # in digits or in words
        self.longest = 0  # the length of the longest word
        self._lists = 0  # the bits of the lists that hold any of its words or pairs
        self._opening_lists = LISTS_BY_WORD.get(_opening(self.words), 0)
        followers: dict[str, int] | None = None
        for word in self.words:
            lists = LISTS_BY_WORD.get(word, 0)
            if lists & vocabulary.NUMBERS.bit or (not lists and word[0].isdigit()):
                self.numbers += 1
            self._lists |= lists if followers is None else lists | followers.get(word, 0)
            self.longest = max(self.longest, len(word))
            followers = LISTS_BY_PAIR.get(word)

    def has(self, listed: WordList) -> bool:
        return self._lists & listed.bit != 0

    def opens_with(self, listed: WordList) -> bool:
        return self._opening_lists & listed.bit != 0

    def count(self, listed: WordList) -> int:
        """How many different words of the list it has."""
        return len(listed.words.intersection(self.words)) if self.has(listed) else 0


def _wording_of(text: str) -> _Wording:
    return _Wording(text, _WORD.findall(text.lower().replace("'", "").replace("\u2019", "")))


def _opening(words: list[str]) -> str:
    """The word that says what is wanted: `book` in "Hi, could you please book..."."""
    at = 0
    while at < len(words):
        if words[at] in vocabulary.LEAD_INS.words:
            at += 1
        elif words[at] in ("can", "could", "would", "will") and words[at + 1 : at + 2] == ["you"]:
            at += 2
        else:
            return words[at]
    return ""


def judge(text: str, *, follows: bool = False) -> Judgement:
    """Score one turn. `follows` says that it continues a conversation."""
    if len(text) > _LONGEST_PLAIN:
        return _judge_with_passage(text) or _TOO_LONG
    plain = _judge_plain(_wording_of(text.strip()), follows)
    if plain.score < THRESHOLD and len(text) > _LONGEST_PLAIN // 2:
        return max(plain, _judge_with_passage(text) or plain)
    return plain


def takes_up_offer(text: str) -> bool:
    """Whether a turn, such as "yes" or "the second one", gets its task from the last answer."""
    if len(text) > _LONGEST_REPLY:
        return False
    wording = _wording_of(text)
    if wording.opens_with(vocabulary.QUESTION_WORDS):
        return False
    is_closing = wording.has(vocabulary.CLOSINGS) and not wording.has(vocabulary.ASSENTS)
    return not (is_closing and vocabulary.SMALL_TALK.words.issuperset(wording.words))


def weighed_by_offer(own: Judgement, offer: str) -> Judgement:
    """The offer is the model's wording, whose length and long words say nothing."""
    wording = _wording_of(offer)
    is_technical = any(wording.has(subject) for subject, _ in _SUBJECTS)
    has_notation = "`" in offer or (wording.numbers > 1 and "=" in offer)
    is_demanding = wording.has(vocabulary.DELIBERATION) or wording.has(vocabulary.COMPOSING)
    if own.score and (_asks_for_reasoning(wording) or is_technical or has_notation or is_demanding):
        return Judgement(own.score * _DECISIVE, "it replies to an answer about hard work")
    return own


def _judge_plain(wording: _Wording, follows: bool) -> Judgement:
    if wording.has(vocabulary.COURTESIES) and vocabulary.SMALL_TALK.words.issuperset(wording.words):
        return Judgement(0.95, "it is a greeting or an acknowledgement")
    if wording.numbers and _EASY_SUM.fullmatch(wording.text):
        return Judgement(0.8, "it is one step of arithmetic on small numbers")
    doubts = _task_doubts(wording) + _subject_doubts(wording)
    if follows and (wording.has(vocabulary.COMPLAINTS) or wording.has(vocabulary.COMPLAINT_PAIRS)):
        doubts.append((_DECISIVE, "the user disputes an answer"))
    if evidence := _evidence(wording, follows):
        return _weighed(evidence, doubts)
    return Judgement(0.0, min(doubts)[1]) if doubts else _NO_EVIDENCE


def _evidence(wording: _Wording, follows: bool) -> Judgement | None:
    for openings, evidence in _EVIDENCE_BY_OPENING:
        if wording.opens_with(openings):
            return evidence
    length = len(wording.words)
    if wording.has(vocabulary.PERSONAL) and length <= 20:
        return Judgement(0.65, "it is a short personal remark or request")
    if wording.has(vocabulary.EVERYDAY) and length <= 12:
        return Judgement(0.65, "it is short and on an everyday subject")
    if follows and 0 < length <= 6 and wording.text.isascii():
        is_brief = length <= 2 or wording.words[0] in vocabulary.CONTINUATIONS.words
        return Judgement(0.65, "it is a brief follow-up") if is_brief else None
    return None


def _weighed(evidence: Judgement, doubts: list[Doubt]) -> Judgement:
    """Apply every doubt, and name the strongest."""
    if not doubts:
        return evidence
    factor = 1.0
    for each, _ in doubts:
        factor *= each
    return Judgement(evidence.score * factor, f"{evidence.reason}, but {min(doubts)[1]}")


def _task_doubts(wording: _Wording) -> list[Doubt]:
    """Signs of a task that is hard even when the facts are supplied."""
    doubts: list[Doubt] = []
    words = wording.words
    if _asks_for_reasoning(wording):
        doubts.append((_DECISIVE, "it asks for reasoning"))
    if wording.has(vocabulary.DELIBERATION):
        doubts.append((_STRONG, "it asks for an explanation or a judgement"))
    if _SIGN.search(wording.text) and _NOTATION.search(wording.text):
        doubts.append((_DECISIVE, "it holds code or mathematical notation"))
    if wording.numbers:
        signs = wording.has(vocabulary.QUANTITY_PAIRS) + wording.has(vocabulary.CONDITIONS)
        if wording.numbers + signs + wording.has(vocabulary.ARITHMETIC) >= 3:
            doubts.append((_STRONG / 2, "it looks like a calculation"))
    if words.count("than") > 1:
        doubts.append((_STRONG, "it chains comparisons"))
    if (extra := len(words) - _PLAIN_LENGTH) > 0:
        doubts.append((max(_DECISIVE, 1 - extra / 50), "it is long"))
    if len(words) > 12 and len(_SENTENCE_BREAK.findall(wording.text)) > 1:
        doubts.append((_SLIGHT, "it has several parts"))
    if _is_foreign(wording):
        doubts.append((_DECISIVE, "it may not be in English"))
    return doubts


def _subject_doubts(wording: _Wording) -> list[Doubt]:
    """Signs of a subject that is hard when the model must know the answer by itself."""
    doubts: list[Doubt] = []
    words, text = wording.words, wording.text
    for subject, reason in _SUBJECTS:
        found = wording.count(subject)
        if found and subject is vocabulary.MATHEMATICS and "prime" in words and "minister" in words:
            found -= 1
        if found:
            doubts.append((_STRONG**found, reason))
    if found := wording.count(vocabulary.AMBIGUOUS) + wording.count(vocabulary.VARIABLES):
        doubts.append((_SLIGHT**found, "it may be technical"))
    if wording.longest > _SHORT_WORD:
        doubts += _long_word_doubts(words)
    is_mixed = not (text[1:].islower() or text.isupper())
    if is_mixed and (acronyms := set(_ACRONYM.findall(text)) - vocabulary.FAMILIAR_ACRONYMS):
        doubts.append((_SLIGHT ** len(acronyms), "it uses uncommon abbreviations"))
    if wording.has(vocabulary.COMPOSING):
        doubts.append((_STRONG, "it asks for something to be made"))
    if wording.has(vocabulary.ADVICE_PAIRS):
        doubts.append((_STRONG, "it asks for advice"))
    if wording.has(vocabulary.MECHANISM_PAIRS):
        doubts.append((_STRONG, "it asks how something works"))
    return doubts


def _long_word_doubts(words: list[str]) -> list[Doubt]:
    doubts: list[Doubt] = []
    for word in {word for word in words if len(word) > _SHORT_WORD}:
        if word.isalpha() and word not in vocabulary.FAMILIAR_LONG_WORDS.words:
            if word.endswith(vocabulary.TECHNICAL_ENDINGS):
                doubts.append((_STRONG, "it uses technical terms"))
            elif len(word) >= _LONG_WORD:
                doubts.append((_SLIGHT, "it uses uncommon words"))
    return doubts


def _asks_for_reasoning(wording: _Wording) -> bool:
    return wording.has(vocabulary.REASONING) or wording.has(vocabulary.REASONING_PAIRS)


def _is_foreign(wording: _Wording) -> bool:
    if wording.count(vocabulary.FOREIGN) > (len(wording.words) > 6):
        return True
    if wording.text.isascii():
        return False
    # One accented name is not another language, but a script without spaces makes long words.
    letters = sum(len(word) for word in wording.words if not word.isascii())
    return letters > 12 or letters * 2 > len(wording.text)


# Passages with an ask


def _judge_with_passage(text: str) -> Judgement | None:
    """None if the text is not a passage with an ask at one end."""
    found = []
    for ask, passage, far_edge in _splits(text):
        if len(passage) < _SHORTEST_PASSAGE:
            continue
        wording = _wording_of(_LABEL.sub("", ask))
        if evidence := _passage_evidence(wording, passage):
            doubts = [*_task_doubts(wording), *_passage_doubts(passage, far_edge, wording)]
            found.append(_weighed(evidence, doubts))
    return min(found, default=None)


def _splits(text: str) -> Iterator[tuple[str, str, str]]:
    """Each way to read the text as (ask, passage, the end of the passage furthest from the ask)."""
    if len(text) > 2 * _SEARCHED:
        text = f"{text[:_SEARCHED]} {text[-_SEARCHED:]}"
    text = text.strip()
    if cue := _ANSWER_CUE.search(text, max(0, len(text) - 16)):
        text = text[: cue.start()].rstrip()
    floor = max(0, len(text) - _LONGEST_ASK)
    start = text.rfind("\n", floor) + 1
    if not start and text.endswith("?") and (stop := text.rfind(". ", floor)) > 0:
        start = stop + 2
    if start:
        yield text[start:], text[:start], text[:_EDGE]
    if found := _END_OF_ASK.search(text, 0, _LONGEST_ASK):
        end = found.start() if found[0] == "\n" else found.end()
        yield text[:end], text[end:], text[-_EDGE:]


def _passage_evidence(ask: _Wording, passage: str) -> Judgement | None:
    if ask.opens_with(vocabulary.TEXT_TASKS):
        return Judgement(0.7, "it is a routine task on a given text")
    is_question = "?" in ask.text or ask.opens_with(vocabulary.QUESTION_WORDS)
    is_errand = ask.opens_with(vocabulary.LOOK_UPS) and ask.has(vocabulary.MATERIAL)
    if not (is_errand or (is_question and ask.has(vocabulary.QUESTION_WORDS))):
        return None
    # In a passage too long to search, a question's words may well be in the middle.
    unsearched = len(passage) > 2 * _SEARCHED - _LONGEST_ASK
    if ask.has(vocabulary.MATERIAL) or unsearched or _shares_words(ask, passage):
        return Judgement(0.75, "it looks something up in a given text")
    return None


def _shares_words(ask: _Wording, passage: str) -> bool:
    lowered = passage.lower()
    stems = [word[:_STEM] for word in sorted(set(ask.words) - vocabulary.FILLERS.words)[:12]]
    return bool(stems) and 2 * sum(stem in lowered for stem in stems) >= len(stems)


def _passage_doubts(passage: str, far_edge: str, ask: _Wording) -> Iterator[Doubt]:
    data = passage.encode(errors="replace")
    signs = len(data) - len(data.translate(None, _CODE_BYTES))
    if signs > max(6, _CODE_SHARE * len(data)) or "```" in passage:
        yield _DECISIVE, "the text holds code or formulas"
    if len(data) > 1.3 * len(passage):
        yield _DECISIVE, "the text may not be in English"
    # A word problem is also a passage and a question, but its answer is not in the passage.
    is_apart = passage.endswith("\n") or passage.startswith("\n")
    if not ask.has(vocabulary.MATERIAL):
        if not is_apart and len(passage) < _LONGEST_PROBLEM:
            yield _STRONG, "the question is part of a problem"
        if ask.has(vocabulary.QUANTITY_PAIRS) or ask.has(vocabulary.CONDITIONS):
            yield _STRONG, "the answer may have to be worked out"
    if ask.has(vocabulary.PROGRAMMING) or ask.has(vocabulary.MATHEMATICS):
        yield _STRONG, "the question is technical"
    if ask.has(vocabulary.ADVICE):
        yield _STRONG, "it asks for advice"
    # A second ask would stand at the other end, or open a line.
    openings = [line[:16].partition(" ")[0] for line in passage.split("\n", _MOST_LINES)]
    elsewhere = " ".join([far_edge, *openings]).encode(errors="replace").translate(_LETTERS)
    letters = elsewhere.decode()
    if _asks_for_reasoning(_Wording(letters, letters.split())):
        yield _STRONG, "it may also ask for reasoning"
