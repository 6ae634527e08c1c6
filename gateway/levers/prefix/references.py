"""Telling whether a sentence speaks of a slot: by the words that they share, or by where it points.

Shared words work in any language. The lists of pointing words only add to what they find.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

_BACK = re.compile(
    r"\b(?:above(?! all\b| \W?\d)|aforementioned|preceding|foregoing|at the top|arriba|acima|sopra"
    r"|anterior(?:es|mente)?|ci-dessus|plus haut|précédente?s?|oben\w*|obig\w*|hierboven"
    r"|bovenstaand\w*|powyż\w*|выше\w*|أعلاه)\b|上述|上面|上記|위의|(?<!\d)(?<!\d.)以上",
    re.IGNORECASE,
)
_AHEAD = re.compile(
    r"\b(?:below(?! \W?\d)|following|follows?(?=[.,:]| come| are| is)|next|at the end|abajo|abaixo"
    r"|rest of this|(?:these|those) (?:things|rules|steps|guidelines|instructions)|of these"
    r"|a continuación|siguientes?|a seguir|ci-dessous|plus bas|suivante?s?|unten\w*|folgend\w*"
    r"|sotto|seguent[ei]|hieronder|poniż\w*|ниже\w*|أدناه)\b|下列|下面|下記|아래|(?<!\d)(?<!\d.)以下",
    re.IGNORECASE,
)
# These point only at what stands right before them.
_JUST_BEFORE = re.compile(
    r"^\W*+(?:it(?!(?: is|'s) (?:\w+ )?(?:important|essential|vital|crucial|critical|your|now))"
    r"|he|she|they|his|her|their|that)\b"
    r"|\b(?:trust|use|prefer|take|treat|from|on|with|by|to|of|against) (?:that|this|it|them)\b"
    r"|\b(?:that|this|these|those) (?:date|time|day|id|value|detail|fact|information)s?\b"
    r"|\b(?:es[aeo]|cette|cela|dies(?:e[mnrs])|da(?:mit|von|ran|nach))\b",
    re.IGNORECASE,
)
_FOLLOWS_ON = re.compile(r"\W*+(?:otherwise|else|then|therefore|if so|if not)\b", re.IGNORECASE)
_MOST_POINTERS = 64
_MOST_MENTIONS = 2  # a word that the stable text uses more often says little


def points_back(text: str) -> bool:
    return _BACK.search(text) is not None


def points_ahead(text: str) -> bool:
    return _AHEAD.search(text) is not None


def follows_on(text: str) -> bool:
    """Whether the text is the second half of a thought, as "Otherwise, refuse." is."""
    return _FOLLOWS_ON.match(text) is not None


def continues(text: str) -> bool:
    """Whether the text needs what stands right before it, as "Trust that." does."""
    if points_back(text) or follows_on(text):
        return True
    return _JUST_BEFORE.search(text) is not None and not points_ahead(text)


def folded(text: str) -> str:
    """In lower case, with every position unchanged."""
    return text.replace("\u0130", "i").lower()


def back_pointers(text: str, start: int) -> list[int]:
    """The positions of words such as "above"."""
    return [found.start() for found in islice(_BACK.finditer(text, start), _MOST_POINTERS)]


def rare_mentions(terms: Iterable[str], text: str) -> Iterator[int]:
    """The positions in a `folded` text of those terms that it seldom uses."""
    for term in terms:
        found = islice(re.finditer(re.escape(term), text), _MOST_MENTIONS + 1)
        if len(places := [each.start() for each in found]) <= _MOST_MENTIONS:
            yield from places
