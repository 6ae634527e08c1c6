"""The policy keys of each lever.

A rule may set only some keys of a lever and take the rest from `defaults`, so keys that a lever
cannot do without are optional here and required once the two are merged.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, WithJsonSchema

from gateway.policy.profiles import Effort
from gateway.policy.routing import Route
from gateway.policy.values import (
    Count,
    Duration,
    Keyword,
    Many,
    Name,
    OnOrOff,
    OrOff,
    Pattern,
    Section,
    Share,
    as_boolean,
)
from gateway.units import parse_duration

BREVITY = "Be brief. Give the answer first, and leave out preamble, repetition and closing offers."


def _brevity(value: object) -> object:
    return {True: BREVITY, False: None, None: value}[as_boolean(value)]


def _hedge_delay(value: object) -> float | str:
    word = str(value).strip().lower()
    return word if word in ("p50", "p90", "p95", "p99") else parse_duration(value)


class Prefix(Section):
    move_volatile: bool = False
    """Move lines that change, such as timestamps, to after the stable text."""
    volatile: Many[Pattern] = ()
    """Regular expressions for more lines to move."""
    keep: Many[Pattern] = ()
    """Regular expressions for lines that never move."""


class Trim(Section):
    max_input_tokens: OrOff[Count] = None
    """Drop the oldest turns of a prompt that is longer than this."""
    select: bool = False
    """Keep only the parts of a long new input that bear on the question."""


class Moderation(Section):
    backend: Name | None = None
    """The backend whose /moderations is asked."""
    model: Name | None = None
    """The moderation model; the backend's default if left out."""
    mode: Keyword[Literal["before", "speculative"]] = "before"
    timeout: Duration = 2.0
    on_error: Keyword[Literal["block", "allow"]] = "block"
    """What happens to a request that could not be checked."""


class Retrieval(Section):
    source: Many[Name] = ()
    """Where to search."""
    candidates: Count = 20
    """How many results to ask for."""
    top_k: Count = 4
    """How many passages the model gets."""
    timeout: Duration = 1.0


class Hedge(Section):
    after: Annotated[
        float | str, BeforeValidator(_hedge_delay), WithJsonSchema({"type": "string"})
    ] = "p95"
    budget: Share = 0.05


class Budget(Section):
    ttft: Duration | None = None


class Levers(Section):
    mode: Keyword[Literal["enforce", "observe"]] = "enforce"
    """`observe` records what would change, and changes nothing."""
    max_tokens: OrOff[Count] = None
    """The longest answer, in tokens."""
    reasoning_headroom: OrOff[Count] = None
    """Tokens added to `max_tokens` while a model reasons. By default it follows the effort."""
    brevity: Annotated[
        str | None, BeforeValidator(_brevity), WithJsonSchema({"type": ["boolean", "string"]})
    ] = None
    """An instruction that asks for short answers: `true`, or your own words."""
    max_effort: OrOff[Keyword[Effort]] = None
    """A ceiling on reasoning effort."""
    route: OrOff[Route] = None
    """Send simple requests to a small model."""
    prefix: OnOrOff[Prefix] = None
    """Keep the start of the prompt the same from one request to the next."""
    trim: OrOff[Trim] = None
    moderation: OnOrOff[Moderation] = None
    """Check the client's text before the model answers."""
    retrieval: OnOrOff[Retrieval] = None
    """Give the model passages that bear on the question."""
    stream: OrOff[Keyword[Literal["require", "allow"]]] = None
    """`require` refuses calls that do not stream."""
    first_token_timeout: OrOff[Duration] = None
    fallback: OrOff[Many[Name]] = None
    hedge: OnOrOff[Hedge] = None
    budget: OrOff[Budget] = None
