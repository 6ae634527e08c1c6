"""A rule's `match`: its keys, and the conditions that it puts on the request itself."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Protocol, get_args

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from gateway.policy.headers import check_matched_header
from gateway.policy.problems import suggestion
from gateway.policy.profiles import Api
from gateway.policy.values import Count, Keyword, Many, Name, Named, Section

LONGEST_LABEL = 128  # characters
LABEL_HEADER = b"x-gateway-label"

_APIS: tuple[str, ...] = get_args(Api)
# What a backend reads past in a model's name: Ollama's default registry, namespace and tag,
# Gemini's `models/`, and OpenRouter's suffixes, which only choose how the same model is served.
_NAME_PREFIX = re.compile(r"\A(\w+://)?(registry\.ollama\.ai/)?(library/|models/)?")
_NAME_SUFFIX = re.compile(r"(:(latest|local|nitro|floor|online|exacto))*(@sha256[:-]\w+)?\Z")


def matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name == p or (is_glob(p) and fnmatchcase(name, p)) for p in patterns)


@lru_cache(maxsize=4096)
def canonical_name(model: str) -> str:
    """The same for every spelling under which a backend serves one model."""
    return _NAME_SUFFIX.sub("", _NAME_PREFIX.sub("", model.strip().casefold()))


def names_model(model: str, patterns: tuple[str, ...]) -> bool:
    """Like `matches_any`, for a backend's name for a model in any of its spellings."""
    name = canonical_name(model)
    wanted = tuple(p.casefold() if is_glob(p) else canonical_name(p) for p in patterns)
    spellings = (name, model.casefold(), name if ":" in name else f"{name}:latest")
    return any(matches_any(spelling, wanted) for spelling in spellings)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def covers(patterns: tuple[str, ...], other: str) -> bool:
    """Whether everything that `other` matches is matched by one of `patterns`."""
    if is_glob(other):  # only a star can stand for another pattern's wildcard
        patterns = tuple(p for p in patterns if p == other or not ("?" in p or "[" in p))
    return matches_any(other, patterns)


def as_label(text: str) -> str:
    """Tidy a client's label. It only describes a request, so an odd one is never an error."""
    text = unicodedata.normalize("NFC", text.strip()[:LONGEST_LABEL])[:LONGEST_LABEL]
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return text.strip()


def header_text(value: bytes) -> str:
    try:
        return value.decode().strip()
    except UnicodeDecodeError:  # browsers and Node send Latin-1
        return value.decode("latin-1").strip()


def _names_an_api(pattern: str) -> str:
    if not any(matches_any(api, (pattern,)) for api in _APIS):
        raise ValueError(f"is not a known value{suggestion(pattern, _APIS)}")
    return pattern


def _by_lower_case(headers: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    lowered = {name.lower(): values for name, values in headers.items()}
    if len(lowered) < len(headers):
        raise ValueError("duplicate key: a header is named twice, in different spellings")
    for name, values in lowered.items():
        check_matched_header(name)
        if not values:
            raise ValueError(f"""'{name}' has no value; "*" matches any""")
    return lowered


def _is_a_mark(text: str) -> str:
    if not re.fullmatch("t[0-9a-f]{6}", text):
        raise ValueError("should be a mark such as t3fa91c, from a record's `template`")
    return text


def _not_empty(values: tuple[str, ...]) -> tuple[str, ...]:
    if not values:
        raise ValueError("has no value")
    return values


_ApiPattern = Annotated[
    Keyword[Name],
    AfterValidator(_names_an_api),
    WithJsonSchema({"type": "string", "examples": list(_APIS)}),
]
# Tidied as a request's label is, or one with a non-breaking space could never match.
_LabelPattern = Annotated[
    str, Field(min_length=1, max_length=LONGEST_LABEL), AfterValidator(as_label)
]


class TokenRange(Section):
    under: Count | None = None
    """Fewer tokens than this."""
    over: Count | None = None
    """This many tokens or more, so that `under` and `over` of one number leave no gap."""

    @model_validator(mode="before")
    @classmethod
    def _is_no_bare_number(cls, data: Any) -> Any:
        return {} if isinstance(data, str) else data  # so that the error says which keys it needs

    @model_validator(mode="after")
    def _holds_a_number(self) -> "TokenRange":
        if not (self.under or self.over):
            raise ValueError("needs 'under' or 'over', as in {under: 2000}")
        if self.under and self.over and self.over >= self.under:
            raise ValueError("can never hold: 'over' should be less than 'under'")
        return self


class Match(Section):
    """All that is given must hold."""

    team: Many[Name] = ("*",)
    """A name, a glob or a list of them."""
    model: Many[Name] = ("*",)
    """A name, a glob or a list of them. The backend's name for a model matches too, in any case."""
    label: Annotated[Many[_LabelPattern], AfterValidator(_not_empty)] = ()
    """The client's `x-gateway-label` or `metadata.gateway_label`: a name, a glob or a list."""
    api: Annotated[Many[_ApiPattern], AfterValidator(_not_empty)] = ()
    """The API that the client speaks, or a list of them."""
    template: Annotated[Keyword[str], AfterValidator(_is_a_mark)] | None = None
    """One of the marks of a prompt's template, as its record lists them under `template`."""
    step: Keyword[Literal["question", "tool_result"]] | None = None
    """Whether the model is to answer the user, or to go on after a tool has run."""
    tools: bool | None = None
    """Whether the request offers the model tools."""
    structured: bool | None = None
    """Whether the request asks for JSON, by a schema or by JSON mode."""
    input_tokens: TokenRange | None = None
    """The size of the prompt as the client sent it, by estimate."""
    headers: Annotated[Named[Many[Name]], AfterValidator(_by_lower_case)] = Field(
        default_factory=dict
    )
    """By header: a value, a glob or a list of them."""

    def meaning(self) -> dict[str, Any]:
        """Its part of the policy's hash. Unused keys are left out, so new keys change no hash."""
        return self.model_dump(exclude_defaults=True) | {"team": self.team, "model": self.model}

    def conditions(self) -> tuple["Condition", ...]:
        """Its conditions on the request itself, the cheapest to test first."""
        found: list[Condition] = []
        if self.label:
            found.append(OneOf("label", self.label))
        if self.api:
            found.append(OneOf("api", tuple(api for api in _APIS if matches_any(api, self.api))))
        found += [Header(f"headers.{name}", values) for name, values in self.headers.items()]
        if self.step:
            found.append(OneOf("step", (self.step,)))
        if self.template:
            found.append(Template("template", self.template))
        for key, wanted in (("structured", self.structured), ("tools", self.tools)):
            if wanted is not None:
                found.append(Flag(key, wanted))
        if size := self.input_tokens:
            found.append(Size("input_tokens", size.over, size.under))
        return tuple(found)


class Facts(Protocol):
    """What a rule can see of a request, under the names of the keys that read it."""

    @property
    def label(self) -> str | None: ...
    @property
    def api(self) -> str: ...
    @property
    def template(self) -> list[str]: ...
    @property
    def step(self) -> str: ...
    @property
    def tools(self) -> bool: ...
    @property
    def structured(self) -> bool: ...
    @property
    def input_tokens(self) -> int: ...

    def has_header(self, wanted: "Header") -> bool: ...


@dataclass(frozen=True)
class OneOf:
    key: str
    patterns: tuple[str, ...]

    def holds(self, facts: Facts) -> bool:
        return self.accepts(getattr(facts, self.key))

    def accepts(self, value: str | None) -> bool:
        return value is not None and matches_any(value, self.patterns)

    def follows_from(self, other: "Condition") -> bool:
        return isinstance(other, OneOf) and all(covers(self.patterns, p) for p in other.patterns)

    def why_not(self, facts: Facts) -> str:
        value = getattr(facts, self.key)
        found = "the request has none" if value is None else f"the request's is '{value}'"
        return f"it wants {self.key} {either(self.patterns)}, and {found}"


class Header(OneOf):
    @cached_property
    def name(self) -> bytes:
        return self.key.removeprefix("headers.").encode()

    @cached_property
    def digest(self) -> str:
        """Its name in a record, which keeps the outcome and not the header's value."""
        return hashlib.sha256(repr((self.key, sorted(self.patterns))).encode()).hexdigest()[:8]

    def holds(self, facts: Facts) -> bool:
        return facts.has_header(self)

    def why_not(self, facts: Facts) -> str:
        # The values are not quoted, since they may have come from the environment.
        return f"the request has no header {self.name.decode()} with a value that it lists"


@dataclass(frozen=True)
class Template:
    key: str
    mark: str

    def holds(self, facts: Facts) -> bool:
        return self.mark in facts.template

    def follows_from(self, other: "Condition") -> bool:
        return other == self

    def why_not(self, facts: Facts) -> str:
        marks = ", ".join(facts.template) or "none"
        return f"it wants the template mark {self.mark}, and the request has {marks}"


@dataclass(frozen=True)
class Flag:
    key: str
    wanted: bool

    def holds(self, facts: Facts) -> bool:
        return getattr(facts, self.key) is self.wanted

    def follows_from(self, other: "Condition") -> bool:
        return other == self

    def why_not(self, facts: Facts) -> str:
        verb = "offer tools" if self.key == "tools" else "ask for JSON"
        if self.wanted:
            return f"it is for requests that {verb}, and this one does not"
        return f"it is for requests that do not {verb}, and this one does"


@dataclass(frozen=True)
class Size:
    key: str
    over: int | None
    under: int | None

    def holds(self, facts: Facts) -> bool:
        tokens = facts.input_tokens
        return tokens >= (self.over or 0) and (self.under is None or tokens < self.under)

    def follows_from(self, other: "Condition") -> bool:
        if not isinstance(other, Size) or (other.over or 0) < (self.over or 0):
            return False
        return self.under is None or (other.under is not None and other.under <= self.under)

    def why_not(self, facts: Facts) -> str:
        limits = (("over", self.over), ("under", self.under))
        wanted = " and ".join(f"{word} {count:,}" for word, count in limits if count)
        return f"it wants input_tokens {wanted}, and the request has about {facts.input_tokens:,}"


Condition = OneOf | Template | Flag | Size


def implies(narrow: tuple[Condition, ...], wide: tuple[Condition, ...]) -> bool:
    """Whether every request that meets all of `narrow` is sure to meet all of `wide`."""
    given = {condition.key: condition for condition in narrow}
    given.setdefault("api", OneOf("api", _APIS))
    return all(c.key in given and c.follows_from(given[c.key]) for c in wide)


def either(patterns: tuple[str, ...]) -> str:
    shown = " or ".join(f"'{pattern}'" for pattern in patterns[:5]) or "from an empty list"
    return f"{shown} or {len(patterns) - 5} more" if len(patterns) > 5 else shown
