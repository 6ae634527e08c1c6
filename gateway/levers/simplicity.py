"""Judging whether a question is simple. Only positive evidence counts."""

import re

_LONGEST_SIMPLE = 240
_HARD = re.compile(
    r"\b(prov(e|ing)|proof|deriv|solve|calculat|comput|implement|debug|refactor|optimi[sz]|design"
    r"|architect|analy[sz]|compar|evaluat|explain|why|step.by.step|trade.?off|algorithm|complexity"
    r"|theorem|integral|equation|probabilit|essay|code|script|function|program|regex|sql|python"
    r"|strateg|plan\b|riddle|puzzle)|[`{}=<>^\\]|\d\D+\d+\D+\d"
)
_SIMPLE_OPENING = re.compile(
    r"\W*(please |can you |could you )?(hi|hello|hey|thanks|thank you|good (morning|evening)"
    r"|bye|what|when|where|who|which|how (do|are|is|many|much|long|old)|is|are|do|does|tell me"
    r"|translate|define|spell|name|say|list|convert)\b"
)


def doubt_about(text: str) -> str | None:
    """Why the text may need a large model, or None if it is plainly simple."""
    if len(text) > _LONGEST_SIMPLE:
        return "the question is long"
    lowered = text.lower()
    if _HARD.search(lowered):
        return "the question has signs of reasoning, mathematics or code"
    return None if _SIMPLE_OPENING.match(lowered) else "nothing shows the question to be simple"
