"""Output limits outside the usual fields, which some server or proxy may let win over those.

The gateway cannot tell whether a backend reads one, so it does not take it for the client's limit
and does not remove it. It only sees to it that none allows more than the cap does.
"""

from typing import Final

from gateway.wire.jsoncodec import Json
from gateway.wire.request import LIMIT_FIELDS

_NAMES: Final = frozenset(
    {*LIMIT_FIELDS, "num_predict", "max_length", "max_tokens_to_sample", "maxOutputTokens"}
)
# Objects of options, as the servers' native APIs have them and proxies merge them into the call.
_HOLDERS: Final = frozenset(
    """extra_body options parameters sampling_params generation_config generationConfig""".split()
)
_WATCHED: Final = _NAMES | _HOLDERS


def with_stray_limits_lowered(body: Json, limit: int) -> Json:
    lowered = body
    for name in [name for name in body if name in _WATCHED]:
        value = body[name]
        if name in _HOLDERS:
            value = with_stray_limits_lowered(value, limit) if isinstance(value, dict) else value
        elif value is not None and not (type(value) is int and 0 < value <= limit):
            value = limit  # 0, -1 and -2 can mean no limit, and a string can be read as a number
        if value is not body[name]:
            lowered = {**lowered, name: value}
    return lowered
