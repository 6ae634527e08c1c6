"""What a case expects of an answer."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import jsonschema
import msgspec
from referencing import Registry
from referencing.exceptions import Unresolvable

from gateway.wire.jsoncodec import Json

KEYS = ("exact", "contains", "regex", "schema", "relevant", "judge", "reference")

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def normalised(answer: str) -> str:
    """Spacing, letter case, typography and a closing full stop do not make another answer."""
    plain = unicodedata.normalize("NFKC", answer).casefold().translate(_STRAIGHT_QUOTES)
    return " ".join(plain.split()).removesuffix(".")


@dataclass(frozen=True)
class Checks:
    as_written: Json
    exact: tuple[str, ...] = ()  # any of them
    contains: tuple[str, ...] = ()  # all of them
    regex: tuple[re.Pattern[str], ...] = ()
    schema: Any = None  # a validator
    relevant: frozenset[str] = frozenset()
    judge: str = ""  # what a judge model should look for
    reference: str = ""  # a good answer, for the judge to compare with

    @classmethod
    def read(cls, row: Json) -> "Checks":
        return cls(
            as_written={key: row[key] for key in KEYS if key in row},
            exact=_texts(row, "exact"),
            contains=_texts(row, "contains"),
            regex=tuple(map(_pattern, _texts(row, "regex"))),
            schema=_validator(row["schema"]) if "schema" in row else None,
            relevant=frozenset(_texts(row, "relevant")),
            judge="\n".join(_texts(row, "judge")),
            reference="\n".join(_texts(row, "reference")),
        )

    def score(self, answer: str, passages: list[str]) -> dict[str, float]:
        """From 0 to 1, for each check that needs no judge."""
        plain, scores = normalised(answer), {}
        if self.exact:
            scores["exact"] = float(plain in map(normalised, self.exact))
        if self.contains:
            scores["contains"] = float(all(normalised(text) in plain for text in self.contains))
        if self.regex:
            scores["regex"] = float(all(pattern.search(answer) for pattern in self.regex))
        if self.schema:
            scores["schema"] = float(self._fits_schema(answer))
        if self.relevant:
            # A piece of a document, `returns.md#2`, counts for the document too.
            given = {*passages, *(re.sub(r"#\d+$", "", passage) for passage in passages)}
            scores["relevant"] = len(self.relevant & given) / len(self.relevant)
        return scores

    def _fits_schema(self, answer: str) -> bool:
        try:
            value = msgspec.json.decode(answer)
        except (ValueError, RecursionError):
            return False
        try:
            return bool(self.schema.is_valid(value))
        except Unresolvable as error:
            raise ValueError(f"'schema' refers to {error.ref!r}, which is not in it") from None


def _texts(row: Json, key: str) -> tuple[str, ...]:
    given = row.get(key, [])
    values = given if isinstance(given, list) else [given]
    if not all(type(value) in (str, int, float) for value in values):
        raise ValueError(f"'{key}' should be a text or a list of texts")
    if (key in row and not values) or not all(str(value).strip() for value in values):
        raise ValueError(f"'{key}' is empty; give it a text or leave it out")
    return tuple(map(str, values))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"'regex' is not a valid regular expression: {error}") from None


def _validator(schema: Any) -> Any:
    if not isinstance(schema, dict):
        raise ValueError("'schema' should be a JSON Schema, as an object")
    kind: Any = jsonschema.Draft202012Validator
    try:
        if isinstance(schema.get("$schema"), str):
            kind = jsonschema.validators.validator_for(schema, default=kind)
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"'schema' is not a valid JSON Schema: {error.message:.200}") from None
    return kind(schema, registry=Registry())  # an empty registry fetches nothing
