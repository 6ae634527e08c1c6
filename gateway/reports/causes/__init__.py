"""The causes of slowness. Each function in `CAUSES` looks for one in a team's requests."""

from gateway.reports.causes import before, reading, waiting, writing

# Where two are about the same segment, the one listed first comes first.
CAUSES = (
    writing.buffered_calls,
    writing.long_answers,
    writing.slow_decoding,
    writing.standard_tier,
    before.backlog,
    waiting.behind_long_requests,
    waiting.model_loads,
    waiting.queueing,
    reading.unstable_prefix,
    reading.long_prompts,
    waiting.stalls,
    writing.reasoning,
    before.rerank,
    before.retrieval,
    before.moderation,
    waiting.network,
    before.application,
)
