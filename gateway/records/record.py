"""What is kept of one request. It holds no prompt or answer text."""

import contextlib
import json
import random
import re
import time
from typing import Annotated, Literal

import msgspec

RECORD_VERSION = 1
# The route and the policy of the placeholder for a stored record that cannot be read.
UNREADABLE = "/gateway/unreadable"

_LONGEST_STAGE_MS = 86_400_000
_ARRIVAL = re.compile(rb'"at": ?(\d{1,10}(?:\.\d+)?)[,}]')
_TEAM = re.compile(rb'"team": ?("(?:[^"\\]|\\.)*")')

_random = random.Random()  # an id is useless without its team's key, so it need not be secret

# What a backend's error was about. Its own words are not kept, since they can quote the prompt.
FAULTS = {
    "unreachable": "cannot be reached",
    "broke_off": "closed the connection before its answer was complete",
    "timeout": "did not answer in time",
    "out_of_memory": "is out of memory",
    "no_credit": "says that the account has no credit left",
    "bad_key": "refuses the gateway's own key for it, so check its `api_key`",
    "rate_limit": "is limiting the gateway's rate",
    "overloaded": "is overloaded or still starting",
    "server_error": "reports an error of its own, which its log will explain",
}

Outcome = Literal["ok", "error", "blocked", "abandoned"]
# Per million tokens of input, cached input, cache writes and output; or `provider/model`.
Price = tuple[float, float, float, float] | str
# Checked as a record is decoded, so that a damaged one cannot overflow a report's arithmetic.
_Measure = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]
_Count = Annotated[int, msgspec.Meta(ge=-(2**48), le=2**48)]


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """A field that is absent from the JSON is unknown. New versions only add fields."""

    version: int
    id: str
    at: float  # arrival, in Unix seconds
    route: str
    policy: str
    team: str | None = None
    key: str | None = None  # the name of the team's key, or the start of its hash
    user: str | None = None  # a hash of the end user's id, if the client gave one
    rule: str | None = None
    label: str | None = None  # the client's own name for this kind of request
    asked_model: str | None = None
    model: str | None = None
    backend: str | None = None
    replica: str | None = None
    server_kind: str | None = None  # the backend's kind, if it is self-hosted
    scheduled: bool = False  # the backend had `schedule`
    streamed: bool = False  # whether the client asked for a stream

    status: int | None = None
    outcome: Outcome | None = None
    error: str | None = None  # a code, never a message: those can quote the prompt
    fault: str | None = None  # what kind of trouble the backend had; see `FAULTS`
    also_refused: _Count = 0  # in an overload, the further requests that got this same reply
    finish_reason: str | None = None
    limit_ignored: bool = False
    structured: bool = False  # the answer was to be JSON, or could have been a tool call
    plain_cap_on_structured: bool = False  # and it ran under `max_tokens`, with no cap of its own

    levers: dict[str, str] = {}
    observed: dict[str, str] = {}  # what the levers would have done, in observe mode
    reasons: dict[str, str] = {}

    stages_ms: dict[str, _Measure] = {}
    starts_ms: dict[str, _Measure] = {}  # since arrival; stages can overlap
    estimated: list[str] = []
    backend_ms: dict[str, float] = {}  # by the backend's own clock
    gateway_ms: _Measure | None = None
    ttft_ms: _Measure | None = None
    total_ms: _Measure | None = None

    input_tokens: _Count | None = None
    cached_tokens: _Count | None = None
    output_tokens: _Count | None = None
    reasoning_tokens: _Count | None = None
    decode_tps: _Measure | None = None
    cache_write_tokens: _Count | None = None  # a part of the input
    long_writes: tuple[str, _Count] | None = None  # a longer cache's lifetime, and its share
    # An estimate of the input and output of a call that ended before its usage came.
    unreported_tokens: tuple[_Count, _Count] | None = None
    tier: str | None = None  # that served it, in the provider's word, unless the standard one
    batch_size: _Count = 0  # for the bill of a provider's batch: the calls that it sums
    trimmed_tokens: _Count = 0
    # The first call's input, cached and output.
    replayed_tokens: tuple[_Count, _Count, _Count] | None = None

    price: Price | None = None
    asked_price: Price | None = None  # where another model answered
    spent_on: str | None = None  # for a call that no client asked for: the lever that made it

    prompt_cache: Literal["cold", "warm", "unknown"] | None = None
    miss_cause: str | None = None  # one of `levers.prefix.diagnosis.CAUSES`
    miss_line: int | None = None  # of the system prompt, where that is what changed
    replayed: bool = False  # answered from the response cache, so it says nothing of a model

    passages: list[str] = []  # ids
    prefetches_used: list[str] = []  # request ids of the prefetches whose work this one reused
    refreshes_used: _Count = 0  # by `keep_warm`, without which its prefix would have expired
    refresh_tokens_used: _Count = 0  # what those cost

    priority: Literal["interactive", "batch"] = "interactive"
    is_long: bool | None = None  # its prefill was predicted to hold up others; None if not queued
    unscheduled_wait_ms: _Measure | None = None  # estimated, had `schedule` been off
    slices: _Count = 0  # calls that read a part of its prompt first; their time is in `prefill`
    wasted_tokens: _Count | None = None  # that the server read twice because of those
    side_call_wait_ms: _Measure | None = None
    attempts: int = 1  # calls to a model, counting failovers and hedges
    hedged: bool = False
    refused_edits: list[str] = []  # by lever tag: left out, because the model refuses them
    refused_by: dict[str, str] = {}  # by edit: the model that refuses it, where that is not `model`
    degraded: list[str] = []  # the steps taken to hold the budget
    budget_ms: _Measure | None = None  # for TTFT
    budget_met: bool | None = None

    app_ms: dict[str, _Measure] = {}  # the application's own spans, which came before arrival
    network_ms: _Measure | None = None  # the part of prefill that the backend does not account for
    concurrency: _Count | None = None  # requests in flight to the same model, this one included
    trace_id: str | None = None
    trial: str | None = None  # the one that it counts towards
    arm: str | None = None  # `on` or `control`

    # What `gateway whatif` needs in place of the text. The last two are noted as time allows.
    asked_limit: int | None = None
    effort: str | None = None  # in force on the request as the client sent it
    looks_simple: bool | None = None  # to the built-in router
    cacheable_share: float | None = None  # of the prompt, were its volatile lines moved
    prefix_edit: str | None = None  # the tag that the prefix lever would give it
    reused_share: float | None = None  # that repeats the last prompt, where only that is cached
    can_trim: bool | None = None  # whether `trim` would shorten it; noted for long prompts only
    # What it chooses a rule by: noted where a rule asked, and all but the last as time allows.
    has_tools: bool | None = None
    wants_json: bool | None = None
    estimated_input: int | None = None
    template: list[str] | None = None  # see `wire.features.template_marks`
    step: str | None = None
    header_matches: dict[str, bool] | None = None  # by `policy.match.Header.digest`


def new_record(now: float, route: str, policy_hash: str) -> Record:
    # Ids sort by time, so that the store's index only ever grows at its end.
    request_id = f"req_{int(now * 1000):011x}{_random.getrandbits(64):016x}"
    return Record(RECORD_VERSION, request_id, now, route, policy_hash)


def extra_call(lever: str, cause: Record) -> Record:
    """For a call that a lever makes because of a request, and which its team pays for."""
    record = new_record(time.time(), "/gateway/extra_call", cause.policy)
    record.team, record.rule, record.label = cause.team, cause.rule, cause.label
    record.spent_on = lever
    return record


def drop_impossible_values(record: Record) -> None:
    """A backend's own timings and its finish reason arrive as it wrote them, and may be anything.

    Its token counts are checked in `wire/reply.py`, and its error codes in `wire/envelopes.py`.
    """
    if reported := record.backend_ms:
        record.backend_ms = {s: ms for s, ms in reported.items() if 0 <= ms <= _LONGEST_STAGE_MS}
    if record.finish_reason and not record.finish_reason.isprintable():
        record.finish_reason = None


def encode_record(record: Record) -> bytes:
    drop_impossible_values(record)
    try:
        return _encode(record)
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON can carry and UTF-8 cannot
        text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace")


def read_record(request_id: str, body: bytes) -> Record:
    """A stored record. One that cannot be read gives a placeholder, which reports count."""
    try:
        record = decode_record(body)
        if record.id == request_id and 0 <= record.at < 1e10:
            if record.backend_ms:
                drop_impossible_values(record)
            return record
    except (ValueError, RecursionError):
        pass
    return _placeholder(request_id, body)


def is_readable(record: Record) -> bool:
    return record.policy != UNREADABLE


def _placeholder(request_id: str, body: bytes) -> Record:
    """It has the time and the team of the original, as far as those can be made out."""
    if found := _ARRIVAL.search(body):
        at = float(found[1])
    elif re.fullmatch("req_[0-9a-f]{27}", request_id):
        at = min(time.time(), (int(request_id[4:], 16) >> 64) / 1000)
    else:
        at = time.time()
    record = Record(RECORD_VERSION, request_id, at, UNREADABLE, UNREADABLE)
    if found := _TEAM.search(body):
        with contextlib.suppress(ValueError):
            record.team = msgspec.json.decode(found[1], type=str)
    return record


_encode = msgspec.json.Encoder().encode
decode_record = msgspec.json.Decoder(Record).decode
