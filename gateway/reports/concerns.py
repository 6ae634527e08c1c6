"""What is wrong for a team, whether or not a lever could mend it."""

from gateway.records.timeline import APP
from gateway.reports.formatting import duration, number, percent, stage_name
from gateway.reports.schema import Bar, Concern, Failure, Figures, TeamReport

_FAILING_SHARE = 0.01
_LONG_STAGE_MS = 1000
LEAST_MET_SHARE = 0.95
_ABANDONED_SHARE = 0.05

# What a failure means, by the gateway's error code or, for a backend's own code, by the status.
_MEANINGS: dict[str | int, str] = {
    "backend_unreachable": "The backend could not be reached. Check its address, and that it runs.",
    "connect_timeout": "The backend did not accept a connection in time.",
    "backend_disconnected": "The backend closed the connection before the answer was complete.",
    "incomplete_reply": "The backend's answer stopped before its end.",
    "first_token_timeout": "No token came within the rule's `first_token_timeout`.",
    "idle_timeout": "The answer stalled for longer than the rule's `idle_timeout`.",
    "deadline_exceeded": "The request ran past its deadline.",
    "overloaded": "The gateway, or its queue for the backend, had no room for more requests.",
    "moderation_unavailable": "The moderation service did not answer.",
    "stream_required": "The rule has `stream: require`, and the client did not ask for a stream.",
    "context_length_exceeded": "The prompt is longer than the model or the rule allows.",
    "model_not_found": "The client asked for a model that does not exist.",
    "invalid_api_key": "The key is not known, to the gateway or to the backend.",
    "missing_api_key": "The client sent no key.",
    401: "The backend refused the gateway's key.",
    403: "The key is not allowed to do this.",
    404: "What the request names does not exist.",
    408: "The request took too long to arrive.",
    413: "The request is too large.",
    429: "A rate limit was reached, the team's own or the backend's.",
    503: "The backend was overloaded or unavailable.",
    504: "The backend did not answer in time.",
    529: "The backend was overloaded.",
}
_STAGE_HINTS = {
    "backlog": "Requests wait for the gateway itself, which needs more workers.",
    "queue": "Requests wait for a free slot at the backend.",
    "server_queue": "The server works for other requests first. The time is an estimate.",
    "load": "Ollama has to load the model first. `keep_loaded` keeps it in memory, if it fits.",
    "side_calls": "The gateway's own calls, such as a trial's, held the server when these came.",
    "connect": "Connections to the backend open slowly.",
    "network": "The backend does not account for this time: it is distance, or a wait for a slot.",
    "reasoning": "The model thinks before it answers.",
    "other": "It is time in no stage, such as slow uploads and attempts that failed.",
}
_SHORT_PROMPT = 1000  # tokens


def meaning_of(status: int | None, code: str | None) -> str:
    if known := _MEANINGS.get(code or "") or _MEANINGS.get(status or 0):
        return known
    if status is None:
        return "These are too rare, or too old, for their causes to have been kept."
    return "The request was refused as invalid." if status < 500 else "The backend failed."


def is_failing(team: Figures) -> bool:
    return team.errors > 0 and team.errors >= team.requests * _FAILING_SHARE


def is_failing_now(team: TeamReport) -> bool:
    """At the end of the period, however few of all its calls have failed."""
    return team.errors > 0 and not team.has_recovered and (team.is_in_outage or is_failing(team))


def concerns(team: Figures, failures: list[Failure], bars: dict[str, Bar]) -> list[Concern]:
    """The team's concerns, the gravest first."""
    found = []
    if team.errors:
        title = f"{team.errors:,} of {team.requests:,} calls failed"
        if is_failing(team):
            title = f"{percent(team.errors / team.requests)} of calls failed"
        found.append(Concern("failures", None, title, failures[0].meaning))
    if (met := team.budget.met_share) is not None and met < LEAST_MET_SHARE:
        title = f"{percent(1 - met)} of calls missed their budget"
        found.append(Concern("budget", None, title, "Their first token came too late."))
    if team.abandoned and team.abandoned >= team.requests * _ABANDONED_SHARE:
        title = f"{percent(team.abandoned / team.requests)} of calls were abandoned"
        found.append(Concern("abandoned", None, title, "The client left before the answer ended."))
    return found + _long_stages(team, bars)


def _long_stages(team: Figures, bars: dict[str, Bar]) -> list[Concern]:
    lengths = {}
    for stage, spread in team.stages_ms.items():
        for rank in ("p99", "p95"):  # p95 rests on more requests, so it replaces p99
            if (ms := spread.at(rank) or 0) >= _LONG_STAGE_MS:
                lengths[stage] = (rank == "p95", ms, f"at {rank}")
    # The bars also have time that is in no stage, and waits that the backend reported.
    for bar in bars.values():
        for stage, ms in bar.segments_ms.items():
            if ms >= _LONG_STAGE_MS and stage not in team.stages_ms:
                lengths[stage] = (True, ms, "in slow calls")
    return [
        Concern("stage", stage, f"{_name(stage)} takes {duration(ms)} {where}", _hint(stage, team))
        for stage, (_, ms, where) in sorted(lengths.items(), key=lambda i: i[1], reverse=True)
    ]


def _name(stage: str) -> str:
    if stage.startswith(APP):
        return f"The application's {stage.removeprefix(APP)}"
    return "Other time" if stage == "other" else stage_name(stage).capitalize()


def _hint(stage: str, team: Figures) -> str:
    if stage == "prefill" and (tokens := team.input_tokens.p95) is not None:
        said = f"Prompts have {number(tokens)} tokens at p95."
        if tokens < _SHORT_PROMPT:
            said += " That is short, so look for a busy or slow backend, or a model that must load."
        return said
    if stage == "decode" and team.output_tokens.p95 and team.decode_tps.p50:
        length, rate = number(team.output_tokens.p95), number(team.decode_tps.p50)
        return f"Answers have {length} tokens at p95, written at {rate} tok/s."
    return _STAGE_HINTS.get(stage, "The slowest requests show where it falls.")
