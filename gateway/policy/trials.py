"""The policy keys of a trial."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from gateway.policy.addresses import Url
from gateway.policy.headers import Headers
from gateway.policy.values import Count, Keyword, Many, Name, Section, Share

EQUAL = "equal"


class JudgeSpec(Section):
    model: Name | None = None
    url: Url | None = None
    headers: Headers = Field(default_factory=dict)

    def overridden_by(self, other: Section) -> Any:
        return other  # a rule's judge is another judge, and must not get this one's headers


def _judge(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        return {"url": value}
    if isinstance(value, str):
        return None if value.strip().lower() == EQUAL else {"model": value}
    return value


def _one_judge(judge: JudgeSpec | None) -> JudgeSpec | None:
    if judge and (judge.model is None) == (judge.url is None):
        raise ValueError("should be a model's name, `equal`, or {url: ...}")
    return judge


def _margin(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("should be above 0% and below 100%: no test can prove a loss of nothing")
    return share


_JUDGE_SCHEMA = {
    "type": ["string", "object"],
    "properties": {
        "model": {"type": "string"},
        "url": {"type": "string"},
        "headers": {"type": "object"},
    },
    "additionalProperties": False,
}


class Compare(Section):
    share: Share = 0.1
    """For how many of the requests that a lever acts on the other arm answers too."""
    judge: Annotated[
        JudgeSpec | None,
        BeforeValidator(_judge),
        AfterValidator(_one_judge),
        WithJsonSchema(_JUDGE_SCHEMA),
    ] = None
    """A listed model, `{url: ...}`, or `equal`, under which an answer that differs has lost."""
    tokens_per_hour: Count = 200_000
    """What one team's second answers and judge may use, input and output together."""


class TrialSpec(Section):
    levers: Many[Keyword[Name]] = ()
    """The levers on trial. By default, each that the rule itself sets and can change an answer."""
    share: Share = 0.05
    """How many conversations get them. The rest are the control, and 0% only compares."""
    unit: Keyword[Literal["conversation", "user"]] = "conversation"
    """`user` keeps each end user in one arm, where the request names one."""
    max_loss: Annotated[Share, AfterValidator(_margin)] = 0.05
    """By how much worse answers may outnumber better ones, as a share of all pairs."""
    compare: Compare = Compare()
    promote: bool = False
    """Raise the share in steps as the pairs come in, and to 95% once the levers have passed."""
