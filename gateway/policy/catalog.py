"""The catalog, which lists each lever once, as plain data.

Whatever needs a list of levers reads this one: `eval`, `whatif`, `explain`, the response cache's
key, the headers, and the retry without a refused edit. It applies nothing. The planner and the
pipeline do that, in straight-line code.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar


class _Copyable(Protocol):
    """A section of a policy. It is not imported, so that a report's process needs no pydantic."""

    def model_copy(self, *, update: Mapping[str, Any]) -> Self: ...


S = TypeVar("S", bound=_Copyable)


@dataclass(frozen=True, slots=True)
class Lever:
    name: str
    """What `gateway eval --levers` calls it."""
    keys: tuple[str, ...]
    """The policy keys that switch it on, dotted."""
    tag: str
    """Its name in `x-gateway-levers` and in the record."""
    stage: str | None
    """The stage of the request that it shortens, or adds."""
    changes_answer: bool = False
    """It can change what the model says, so an eval prices it and the cache's key covers it."""
    is_edit: bool = False
    """It edits the request, and is taken back if the backend refuses the result."""
    off: Any = None
    """The value of each key when the lever is off."""
    settings: tuple[str, ...] = ()
    """Policy keys that only tune it."""
    header: bytes = b""
    """The request header by which a client steers it, if there is one."""
    header_place: int | None = None
    """Its fixed place in the header. Other levers follow in the order in which they acted."""
    revision: int = 1
    """It rises when the lever comes to act differently, so that its trials are judged again."""

    def is_on(self, levers: _Copyable) -> bool:
        return any(_read(levers, key) for key in self.keys)

    def is_set_in(self, rule: Mapping[str, Any]) -> bool:
        """Whether a part of a rule, as YAML would give it, switches this lever on or off."""
        return any(_has(rule, key) for key in self.keys)


def _edit(name: str, key: str, tag: str, stage: str, **facts: Any) -> Lever:
    return Lever(name, (key,), tag, stage, is_edit=True, **facts)


_ROWS = (
    _edit(
        "route",
        "route",
        "route",
        "decode",
        changes_answer=True,
        header=b"x-gateway-route",
        header_place=2,
    ),
    _edit("effort", "max_effort", "effort", "reasoning", changes_answer=True, header_place=1),
    # It edits the request too, but a cap is a limit and is never taken back.
    Lever(
        "cap",
        ("max_tokens", "max_structured_tokens"),
        "cap",
        "decode",
        changes_answer=True,
        settings=("reasoning_headroom",),
        header_place=0,
    ),
    _edit("brevity", "brevity", "brevity", "decode", changes_answer=True),
    _edit("verbosity", "verbosity", "verbosity", "decode", changes_answer=True),
    _edit("trim", "trim.max_input_tokens", "trim", "prefill", changes_answer=True),
    _edit("selection", "trim.select", "select", "prefill", changes_answer=True, off=False),
    _edit(
        "moved-lines",
        "prefix.move_volatile",
        "prefix",
        "prefill",
        changes_answer=True,
        off=False,
        revision=2,
    ),
    _edit("retrieval", "retrieval", "retrieval", "retrieval", changes_answer=True),
    _edit("rerank", "retrieval.rerank", "rerank", "rerank", changes_answer=True),
    Lever("budget", ("budget",), "budget", None, changes_answer=True, header=b"x-gateway-budget"),
    _edit("prefix", "prefix", "prefix", "prefill", header_place=3),
    _edit("cache-for", "prefix.cache_for", "cache_for", "prefill"),
    _edit("speed", "speed", "speed", "decode"),
    _edit("parallel-tools", "parallel_tools", "parallel_tools", "decode", off=False),
    _edit("summary", "reasoning_summary", "summary", "reasoning", off=False),
    Lever("keep-warm", ("prefix.keep_warm",), "keep_warm", "prefill"),
    Lever("moderation", ("moderation",), "moderation", "moderation"),
    Lever("cache", ("cache",), "cache", None),
    Lever("prefetch", ("prefetch",), "prefetch", "retrieval"),
    Lever("stream", ("stream",), "stream", None),
    Lever("jobs", ("jobs",), "jobs", None, off=False),
    Lever("hedge", ("hedge",), "hedge", "prefill"),
    Lever("fallback", ("fallback",), "fallback", None),
)

CATALOG = {lever.name: lever for lever in _ROWS}
ANSWER_CHANGING = {name: lever for name, lever in CATALOG.items() if lever.changes_answer}
EDITS = {name: lever for name, lever in CATALOG.items() if lever.is_edit}
# Keys of a rule that say how it is carried out, and are no lever.
OTHER_KEYS = (
    "mode",
    "priority",
    "connect_timeout",
    "first_token_timeout",
    "idle_timeout",
    "timeout",
    "store_responses",
    "capture",
    "trial",
)


def switched_off(levers: S, rows: Iterable[Lever]) -> S:
    """The rule as it would read without these levers."""
    for row in rows:
        for key in row.keys:
            levers = with_key(levers, key, row.off)
    return levers


def with_key(section: S, key: str, value: Any) -> S:
    """A copy with the dotted key set. A key within a section that is off stays unset."""
    name, _, rest = key.partition(".")
    if rest:
        inner = getattr(section, name)
        value = inner and with_key(inner, rest, value)
    return section.model_copy(update={name: value})


def _read(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = getattr(section, name, None)
    return section


def _has(section: object, key: str) -> bool:
    name, _, rest = key.partition(".")
    if not isinstance(section, Mapping) or name not in section:
        return False
    return not rest or _has(section[name], rest)
