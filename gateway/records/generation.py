"""Splitting the time spent at a model into prefill, reasoning and decode."""

from typing import Final

from gateway.records import measures
from gateway.records.record import Record
from gateway.records.timeline import Timeline

# Below this, tokens arrived in one burst and their spacing says nothing about the model.
_SHORTEST_MEASURABLE_S: Final = 0.002
_FEWEST_FOR_A_STEADY_RATE: Final = 5  # visible tokens
# Rough costs in written tokens, for a model whose speed has not been seen.
_CALL_COST: Final = 10
_PROMPT_TOKEN_COST: Final = 0.02


class Moments:
    """When things happened in one call to a backend."""

    def __init__(self, started: float = 0.0, sent: float | None = None) -> None:
        self.started = started
        self.sent = sent  # a connection was ready
        self.answered: float | None = None  # the reply's headers came
        self.first_token: float | None = None  # of any kind
        self.first_answer: float | None = None  # visible text or a tool call
        self.ended: float | None = None


def time_call(timeline: Timeline, moments: Moments, until: float) -> None:
    """Note the stages so far. One that never finished counts until the call stopped."""
    timeline.stage("connect", moments.started, moments.sent or until)
    if moments.sent is None:
        return
    timeline.stage("prefill", moments.sent, moments.first_token or until)
    if moments.first_token and moments.first_answer != moments.first_token and moments.ended:
        timeline.stage("reasoning", moments.first_token, moments.first_answer or moments.ended)
    if moments.first_answer and moments.ended:
        timeline.stage("decode", moments.first_answer, moments.ended)


def time_decoding(timeline: Timeline, moments: Moments) -> None:
    """From the usage, work out the decode rate."""
    record = timeline.record
    if not (moments.sent and moments.first_token and moments.ended and record.output_tokens):
        return
    if record.reasoning_tokens and moments.first_answer:
        tokens, since = record.output_tokens - record.reasoning_tokens, moments.first_answer
    else:
        tokens, since = record.output_tokens, moments.first_token
    if tokens >= 2 and moments.ended - since >= _SHORTEST_MEASURABLE_S:
        # The first token opens the interval.
        record.decode_tps = round((tokens - 1) / (moments.ended - since), 1)


def steady_rate(record: Record) -> float | None:
    """The decode rate, unless it rests on a few tokens that followed the model's reasoning."""
    visible = (record.output_tokens or 0) - (record.reasoning_tokens or 0)
    is_shaky = record.reasoning_tokens and 0 < visible < _FEWEST_FOR_A_STEADY_RATE
    return None if is_shaky else record.decode_tps


def time_hidden_reasoning(timeline: Timeline, moments: Moments, usual_tps: float | None) -> None:
    """Tokens that the usage counts and nobody saw were written during what looked like prefill."""
    record, until = timeline.record, moments.first_token or moments.ended
    hidden = record.reasoning_tokens
    if not (hidden and moments.sent and until) or moments.first_answer != moments.first_token:
        return
    if rate := steady_rate(record) or usual_tps:
        thinking_s = hidden / rate
    else:
        besides = _CALL_COST + (measures.fresh_tokens(record) or 0) * _PROMPT_TOKEN_COST
        if "decode" not in record.stages_ms:  # the answer came whole, so it is in the wait too
            besides += max(0, (record.output_tokens or 0) - hidden)
        thinking_s = (until - moments.sent) * hidden / (hidden + besides)
    thinking_began = max(moments.sent, until - thinking_s)
    timeline.stage("prefill", moments.sent, thinking_began)
    timeline.stage("reasoning", thinking_began, until)
    timeline.mark_estimated("prefill", "reasoning")
