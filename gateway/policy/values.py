"""The kinds of value that a policy holds, each read as leniently as it can be without guessing."""

import ast
import inspect
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from gateway.policy.patterns import compiled
from gateway.units import parse_duration, parse_share

T = TypeVar("T")


EMPTY = object()  # a key with nothing after its colon


class Unquoted(str):
    """A scalar written without quotes, which may stand for a number or a boolean."""


@dataclass(frozen=True)
class UnknownKey:
    """Put in place of an unknown key's value, so that its error can offer the known keys."""

    known: tuple[str, ...]


def describe_keys(schema: dict[str, Any], section: type[BaseModel]) -> None:
    """Describe each key by its docstring. Pydantic would read them all at every start."""
    for base in reversed([base for base in section.__mro__ if issubclass(base, Section)]):
        for name, text in _docstrings_of(base):
            key = section.model_fields[name].alias or name
            schema["properties"][key]["description"] = text


def _docstrings_of(section: type) -> Iterator[tuple[str, str]]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    for pair in itertools.pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, inspect.cleandoc(text)


class Section(BaseModel):
    """A mapping with fixed keys, which may be written in any letter case."""

    model_config = ConfigDict(extra="forbid", frozen=True, json_schema_extra=describe_keys)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        if data is EMPTY or data is None:
            return {}
        if not isinstance(data, dict):
            return data
        names = tuple(field.alias or name for name, field in cls.model_fields.items())
        known = {name.replace("_", ""): name for name in names}
        fields: dict[str, Any] = {}
        for key, value in data.items():
            name = known.get(re.sub("[-_ ]", "", key).lower())
            if name in fields:
                raise ValueError(f"duplicate key: '{name}' is set twice, in different spellings")
            fields[name or key] = value if name else UnknownKey(names)
        return fields

    def overridden_by(self, other: "Section") -> Self:
        """Take each key that `other` sets and this section has, at every level."""
        changes = {}
        for name in other.model_fields_set & type(self).model_fields.keys():
            below, above = getattr(self, name), getattr(other, name)
            nested = isinstance(below, Section) and isinstance(above, Section)
            changes[name] = below.overridden_by(above) if nested else above
        return self.model_copy(update=changes) if changes else self


def as_boolean(value: object) -> bool | None:
    if isinstance(value, bool):
        return value
    word = value.strip().lower() if isinstance(value, str) else None
    return (
        True if word in ("true", "yes", "on") else False if word in ("false", "no", "off") else None
    )


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _as_tuple(value: object) -> object:
    if value is EMPTY or value is None:
        return ()
    return (value,) if isinstance(value, str) else value


def _as_mapping(value: object) -> object:
    return {} if value is EMPTY or value is None else value


def _off_is_none(value: object) -> object:
    return None if as_boolean(value) is False else value


def _on_is_empty(value: object) -> object:
    return {} if as_boolean(value) is True else _off_is_none(value)


def _ungrouped(value: object) -> object:
    """Remove the separators from `200,000` or `200 000`. `8.000` is refused as ambiguous."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{1,3}(\.\d{3})+", value):
        raise ValueError(f"'{value}' is ambiguous; write the number without separators")
    return re.sub(r"\D", "", value) if re.fullmatch(r"\d{1,3}([,\s]\d{3})+", value) else value


def _typed(value: Any) -> Any:
    """Give the unquoted scalars in free-form YAML the types that they would have in JSON."""
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_typed(inner) for inner in value]
    if not isinstance(value, Unquoted):
        return None if value is EMPTY else value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,99})", value):
        return int(value)
    is_float = re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d{1,2})?", value)
    return float(value) if is_float else str(value)


def _fits_header(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[ -~]+", text := secret.get_secret_value().strip()):
        raise ValueError("should be plain ASCII on one line, without curly quotes")
    return SecretStr(text)


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a valid regular expression: {error.msg}") from None
    compiled(pattern, ignore_case=True)  # so that no request waits for the library to load
    return pattern


def _beside_the_policy(value: object, info: ValidationInfo) -> Path:
    if not (isinstance(value, str) and value.isprintable() and value):
        raise ValueError("should be a path")
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / os.path.expanduser(value)  # noqa: PTH111 (Path's version raises on ~nobody)


class SchemaAlso:
    """Tells editors of a second form that a validator accepts."""

    def __init__(self, other: dict[str, Any] | None) -> None:
        self._other = other  # None stands for one item in place of a list

    def __get_pydantic_json_schema__(self, core: Any, handler: Any) -> dict[str, Any]:
        schema = handler(core)
        return {"anyOf": [*schema.get("anyOf", [schema]), self._other or schema["items"]]}


Keyword = Annotated[T, BeforeValidator(_lower_case)]
Many = Annotated[tuple[T, ...], BeforeValidator(_as_tuple), SchemaAlso(None)]
Listed = Annotated[tuple[T, ...], BeforeValidator(_as_tuple)]
Named = Annotated[dict[str, T], BeforeValidator(_as_mapping)]
# A lever that `false` turns off, and one that `true` also turns on with its defaults.
OrOff = Annotated[T | None, BeforeValidator(_off_is_none), SchemaAlso({"const": False})]
OnOrOff = Annotated[T | None, BeforeValidator(_on_is_empty), SchemaAlso({"type": "boolean"})]

Name = Annotated[str, Field(min_length=1, max_length=256)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_compiles)]
Count = Annotated[int, Field(ge=1, le=2**40), BeforeValidator(_ungrouped)]
Secret = Annotated[SecretStr, AfterValidator(_fits_header), WithJsonSchema({"type": "string"})]
# Relative to the policy file. Only its name counts towards the policy's hash.
LocalPath = Annotated[
    Path,
    PlainValidator(_beside_the_policy),
    PlainSerializer(lambda path: path.name),
    WithJsonSchema({"type": "string"}),
]
FreeForm = Annotated[Named[Any], AfterValidator(_typed)]
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": "string", "examples": ["300ms", "2s"]}),
]
Share = Annotated[
    float,
    BeforeValidator(parse_share),
    WithJsonSchema({"type": ["string", "number"], "examples": ["5%"]}),
]
Version = Annotated[Literal[1], BeforeValidator(lambda v: 1 if v in ("1", "1.0") else v)]
