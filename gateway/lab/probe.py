"""Measuring a model directly, through the gateway's own client but with no lever and no record."""

import asyncio
import contextlib
import math
import random
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import msgspec

from gateway.errors import GatewayError
from gateway.http.pool import Pool
from gateway.policy.addresses import Address
from gateway.policy.compiled import Findings, Model, Policy
from gateway.policy.levers import Levers
from gateway.proxy.planner import Planner
from gateway.records import measures
from gateway.records.record import Record, new_record
from gateway.records.timeline import Timeline, now, time_call, time_decoding, time_hidden_reasoning
from gateway.reports.sample import fit_speed
from gateway.settings import Settings
from gateway.upstream.dispatch import Dispatch
from gateway.upstream.fleet import Fleet
from gateway.upstream.headers import extend_via, forwarded_headers
from gateway.upstream.recognition import kind_of
from gateway.upstream.services import Services
from gateway.wire.chat.request import ChatRequest
from gateway.wire.content import estimate_tokens, text_of
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, objects_in

# Each is one token in the usual vocabularies, and four characters with its space.
_WORDS = """
    the and for you not are all can one out day get has new now old see two way who boy did man put
    say she too use red sun sea car top big run
""".split()
_TASK = "\n\nIgnore the words above. Tell a very long story about a lighthouse keeper."
_TASK_TOKENS = 20
SHORTEST_PROMPT = 32
_CACHING_WORKS = 0.5  # of the prompt cached, or of the cold TTFT
TIMEOUT_S = 10  # for a backend's list of models


@dataclass(frozen=True)
class ProbePlan:
    """The calls that a probe makes: each length, cold and then warm, several times over."""

    lengths: tuple[int, ...]
    output_tokens: int
    repeats: int
    concurrency: int
    decode_only: bool  # short prompts and no warm runs: only the decode rate is wanted
    timeout_s: float

    @property
    def states(self) -> tuple[str, ...]:
        return ("cold",) if self.decode_only else ("cold", "warm")

    @property
    def requests(self) -> int:
        """The number of calls to one model, with the one that warms it up."""
        return len(self.lengths) * self._calls_per_length + 1

    @property
    def input_tokens(self) -> int:
        return sum(self.lengths) * self._calls_per_length + SHORTEST_PROMPT

    @property
    def _calls_per_length(self) -> int:
        return self.repeats * self.concurrency * len(self.states)


class Probe:
    """Measures one model. `on_done` is called after each call, to show progress."""

    def __init__(
        self,
        policy: Policy,
        model: Model,
        settings: Settings,
        trials: ProbePlan,
        on_done: Callable[[], None],
    ) -> None:
        self._policy = policy
        self._model = model
        self._settings = settings
        self._trials = trials
        self._on_done = on_done
        self._chance = random.Random()  # not seeded: a second run must not find the first's prompts
        self._errors: dict[str, int] = {}
        self._streams = False

    async def run(self) -> dict[str, Any]:
        trials, pool = self._trials, Pool(self._settings)
        dispatch = Dispatch(Fleet(self._settings, pool), lambda _: 0)
        records: dict[tuple[int, str], list[Record]] = {}
        seconds: dict[tuple[int, str], float] = {}
        try:
            # It opens a connection and loads the model. If it fails, so would all the rest.
            await self._ask(dispatch, self._prompt(SHORTEST_PROMPT))
            # Lengths alternate, so that a drift in speed is not taken for an effect of length.
            for length in trials.lengths * trials.repeats:
                prompts = [self._prompt(length) for _ in range(trials.concurrency)]
                for key in ((length, state) for state in trials.states):
                    started = now()
                    found = await asyncio.gather(
                        *(self._try(dispatch, prompt) for prompt in prompts)
                    )
                    seconds[key] = seconds.get(key, 0) + now() - started
                    records.setdefault(key, []).extend(filter(None, found))
        finally:
            await pool.close()
        rows = [_row(*key, found, seconds[key]) for key, found in records.items() if found]
        answered = [record for found in records.values() for record in found]
        cold = [r for (_, state), found in records.items() if state == "cold" for r in found]
        # Without cached counts, a warm run would pass for a long prompt that was read quickly.
        told = all(record.cached_tokens is not None for record in answered)
        speed = None if trials.decode_only else fit_speed(answered if told else cold)
        return {
            "model": self._model.name,
            "backend": self._model.backend.name,
            "rows": rows,
            "speed": msgspec.to_builtins(speed),
            "streams": self._streams,
            "caching": _caching(rows),
            "cap_honoured": _honours_cap(answered, trials.output_tokens),
            "tokens_estimated": any("tokens" in record.estimated for record in answered),
            "errors": self._errors,
        }

    def _prompt(self, tokens: int) -> str:
        """A prompt that is random from its first word, so that none of it is cached."""
        return " ".join(self._chance.choices(_WORDS, k=tokens - _TASK_TOKENS)) + _TASK

    async def _try(self, dispatch: Dispatch, prompt: str) -> Record | None:
        try:
            return await self._ask(dispatch, prompt)
        except GatewayError as error:
            cause = error.message[:200]
            self._errors[cause] = self._errors.get(cause, 0) + 1
            return None

    async def _ask(self, dispatch: Dispatch, prompt: str) -> Record:
        model, limit = self._model, self._trials.output_tokens
        body = {
            "model": model.name,
            "messages": [{"role": "user", "content": prompt}],
            "stream": True,
        }
        timeline = Timeline(record := new_record(0, "/v1/chat/completions", self._policy.hash))
        plan = Planner().plan(self._policy, "", Levers(), model, ChatRequest(body), timeline)
        plan.request.set_output_limit(limit, model.profile)
        plan.limit = limit
        forwarded = forwarded_headers({}, extend_via(None, self._settings.instance))
        replica: Address = model.backend.replicas[0]  # always the same, so that its cache is warm
        try:
            attempt = await dispatch.in_background(
                plan, forwarded, self._trials.timeout_s, replica=replica, is_asked_for=True
            )
        except TimeoutError:
            message = f"No whole answer came within {self._trials.timeout_s:g} s (--timeout)."
            raise GatewayError(504, "timeout", message) from None
        finally:
            self._on_done()
        assert attempt
        self._streams = attempt.is_stream
        record.outcome, moments = "ok", attempt.moments
        attempt.record_outcome(record)
        if record.output_tokens is None:
            _estimate_usage(record, prompt, attempt.reply.document())
        time_call(timeline, moments, moments.ended or now())
        time_decoding(timeline, moments)
        time_hidden_reasoning(timeline, moments, None)
        timeline.finish()
        return record


def _estimate_usage(record: Record, prompt: str, reply: Json) -> None:
    """Estimate the tokens when a backend reports none, or the answer ended before its usage."""
    answer = text_of([choice.get("message") for choice in reply.get("choices", ())])
    record.input_tokens, record.output_tokens = len(prompt.split()), estimate_tokens(answer)
    record.estimated.append("tokens")


def _row(length: int, state: str, records: list[Record], seconds: float) -> dict[str, Any]:
    def middle(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return round(median(known), 3) if known else None

    firsts = [measures.first_token_ms(record) or 0 for record in records]
    reading = [
        (measures.fresh_tokens(r) or length) / r.stages_ms["prefill"] * 1000
        for r in records
        if state == "cold" and r.stages_ms["prefill"]
    ]
    written = sum(record.output_tokens or 0 for record in records)
    return {
        "length": length,
        "cache": state,
        "trials": len(records),
        "input_tokens": middle([record.input_tokens for record in records]),
        "output_tokens": middle([record.output_tokens for record in records]),
        "cached_share": middle(
            [
                r.cached_tokens / r.input_tokens
                for r in records
                if r.input_tokens and r.cached_tokens is not None
            ]
        ),
        "ttft_ms": {"min": min(firsts), "p50": round(median(firsts), 3), "max": max(firsts)},
        "prefill_tps": middle(list(reading)),
        "decode_tps": middle([record.decode_tps for record in records]),
        "throughput_tps": round(written / seconds, 1) if written else None,
    }


def _caching(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Whether caching works, at the longest length: providers cache nothing under 1,000 tokens."""
    by_key = {(row["length"], row["cache"]): row for row in rows}
    lengths = [n for n, state in by_key if state == "warm" and (n, "cold") in by_key]
    if not lengths:
        return None
    cold, warm = (by_key[max(lengths), state] for state in ("cold", "warm"))
    ratio, share = warm["ttft_ms"]["p50"] / max(1e-3, cold["ttft_ms"]["p50"]), warm["cached_share"]
    return {
        "works": ratio < _CACHING_WORKS if share is None else share > _CACHING_WORKS,
        "length": max(lengths),
        "cached_share": share,
        "warm_over_cold_ttft": round(ratio, 3),
    }


def _honours_cap(records: list[Record], limit: int) -> bool | None:
    """Whether the backend obeys the output limit. None if no answer was long enough to tell."""
    counted = [r.output_tokens or 0 for r in records if "tokens" not in r.estimated]
    if any(r.limit_ignored for r in records) or max(counted, default=0) > math.ceil(limit * 1.1):
        return False
    return any(record.finish_reason == "length" for record in records) or None


def completion_ms(row: dict[str, Any], tokens: int) -> float | None:
    """The estimated time for an answer of this many tokens: TTFT + tokens / rate."""
    rate = row["decode_tps"]
    return round(row["ttft_ms"]["p50"] + tokens / rate * 1000, 1) if rate else None


# Asking backends what they are, for `gateway init` and `gateway check --live`


@contextlib.asynccontextmanager
async def calling(settings: Settings) -> AsyncIterator[Services]:
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((pool := Pool(settings)).close)
        yield Services(pool, Dispatch(Fleet(settings, pool), lambda _: 0))


async def with_recognised_kinds(policy: Policy, services: Services) -> Policy:
    found = {}
    for backend in policy.backends.values():
        if backend.kind_is_open:
            kind = await kind_of(services, policy.unlisted_model(backend), backend.replicas[0])
            found[backend.replicas] = Findings(kind)
    return policy.with_findings(found)


async def model_names(services: Services, backend: Model, replica: Address) -> list[str]:
    """The first page of the backend's list of models. Raises ServiceError."""
    page = await services.post_to_backend(backend, "/models", {}, None, TIMEOUT_S, replica=replica)
    names = (entry.get("id") for entry in objects_in(get_path(page, "data")))
    return [name for name in names if isinstance(name, str) and 0 < len(name) <= 256]
