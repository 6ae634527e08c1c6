"""Which lever shortens the stage where a team's time goes."""

_WORTH_MENTIONING = 0.25
_LEVERS = {
    "prefill": (
        "prefix",
        "Keep the prompt's start cacheable with `prefix: {move_volatile: true}`.",
    ),
    "reasoning": ("effort", "Lower it with `max_effort`."),
    "decode": ("cap", "Shorten answers with `max_tokens` and `brevity`, or `route` simple ones."),
    "retrieval": ("retrieval", "Ask for fewer `candidates`, or shorten its `timeout`."),
    "moderation": ("moderation", "Use a nearer or smaller moderation model."),
}


def advise(spent_ms: dict[str, float]) -> list[dict[str, str]]:
    total = sum(spent_ms.values())
    advice = []
    for stage in sorted(spent_ms, key=spent_ms.__getitem__, reverse=True):
        if stage in _LEVERS and spent_ms[stage] > total * _WORTH_MENTIONING:
            lever, remedy = _LEVERS[stage]
            text = f"{stage.capitalize()} takes {spent_ms[stage] / total:.0%} of the time. {remedy}"
            advice.append({"stage": stage, "lever": lever, "text": text})
    return advice
