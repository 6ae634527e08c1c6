"""Every rule for sending a request again. These functions only decide, and do no I/O.

After a failure the gateway tries, in this order:

1. the same replica, without a refused addition or fitted to its template (`addition_to_drop`);
2. the request as the client wrote it, without the levers' edits (`should_undo_edits`);
3. the next replica, and then the next model (`should_fail_over`), within a `CallBudget`;
4. under `schedule`, the same server once it has restarted (`should_await_restart`).

`may_resend` guards all four, and also hedges and jobs. Nothing is sent again once the client has
had output, so two answers are never spliced.
"""

import calendar
import re
import time
from email.utils import parsedate_to_datetime
from typing import Final, Protocol

from gateway.errors import GatewayError
from gateway.upstream.additions import (
    DEFAULT_LIMIT,
    FAST_TIER,
    LIMIT,
    SECOND_LIMIT,
    STREAM,
    STREAM_OPTIONS,
    Additions,
)
from gateway.wire.chat_templates import fit_for
from gateway.wire.conversation import Conversation
from gateway.wire.envelopes import is_about_content
from gateway.wire.request import LIMIT_FIELDS, Request

MAX_CALLS: Final = 8  # for one request
RETRY_SHARE: Final = 0.2  # of a team's requests to a backend, as in Envoy's retry budget
NO_SUCH_ROUTE: Final = (404, 405, 501)
RESTART_WAIT_S: Final = 30.0
RESTART_POLL_S: Final = 0.5

# Another replica would fail in the same way.
_NOT_THE_REPLICAS_FAULT: Final = (
    "reply_too_large",
    "event_too_large",
    "loop_detected",
    "generation_failed",
    "malformed_tool_call",
)
_DEAD_REPLICA: Final = ("backend_unreachable", "backend_disconnected", "connect_timeout")
_POLICY_TIMEOUTS: Final = ("first_token_timeout", "idle_timeout", "reply_timeout")
_FAST_TIER_IS_OUT: Final = (403, 429, 529)
_TEMPLATE_FAILED: Final = re.compile(r"jinja|chat.template|TemplateError", re.IGNORECASE)
_LARGE_NUMBER: Final = re.compile(r"\d,?\d{3}")
_MENTIONS_STREAM: Final = re.compile(r"\bstream(ing|ed)?\b", re.IGNORECASE)


class _FailedCall(Protocol):
    @property
    def may_have_worked(self) -> bool: ...


class CallBudget:
    """Extra calls, such as retries or hedges, are earned by ordinary ones.

    This keeps an outage from multiplying the load on a backend.
    """

    def __init__(self, opening: float, most: float) -> None:
        self._saved = opening
        self._most = most

    def earn(self, share: float) -> None:
        self._saved = min(self._saved + share, self._most)

    def spend(self) -> bool:
        if self._saved < 1 - 1e-9:
            return False
        self._saved -= 1
        return True


# Whether a request may be sent twice at all


def may_resend(failed: _FailedCall | None, has_side_effects: bool) -> bool:
    """A request with side effects is repeated only if the backend surely did nothing."""
    return not (has_side_effects and failed and failed.may_have_worked)


def may_send_a_copy(request: Request) -> bool:
    """Whether a request may also be sent before, beside or after the call that answers it."""
    return not request.has_side_effects


# 1. Without one of the gateway's additions


def addition_to_drop(additions: Additions, error: GatewayError) -> str | None:
    """The addition that explains this error, if there is one."""
    request = additions.plan.request
    if additions.is_fast and error.is_backends_status and error.status in _FAST_TIER_IS_OUT:
        return FAST_TIER
    # A provider that refuses a request as the client wrote it has no template to blame.
    is_as_written = request.body == additions.plan.origin.request.body
    may_fit = not (additions.plan.model.profile.strict_fields and is_as_written)
    if may_fit and isinstance(request, Conversation) and error.status in (400, 422, 500):
        fit = fit_for(request, additions.body(), error)
        if fit and fit not in additions.fits:
            return fit
    if not is_refusal(error):
        return None
    if additions.doubles_limit and SECOND_LIMIT in _text_of(error):
        return SECOND_LIMIT
    if additions.sends_limit and _is_default_limit_too_high(additions, error):
        return DEFAULT_LIMIT
    if not additions.streams:
        return None
    if error.param != STREAM and additions.asks_usage and _blames_stream_options(additions, error):
        return STREAM_OPTIONS
    is_our_stream = not additions.plan.request.wants_stream
    if error.param == STREAM or (is_our_stream and _MENTIONS_STREAM.search(error.message)):
        return STREAM
    return LIMIT if additions.sends_limit and _blames_limit(additions, error) else None


def _blames_stream_options(additions: Additions, refusal: GatewayError) -> bool:
    if STREAM_OPTIONS not in additions.body():
        return False
    text = _text_of(refusal)
    if STREAM_OPTIONS in text or "include_usage" in text:
        return True
    # A schema validator may name no field at all.
    theirs = additions.plan.request.body.keys() - {"model", STREAM}
    return refusal.status == 422 and not refusal.param and not any(f in text for f in theirs)


def _is_default_limit_too_high(additions: Additions, refusal: GatewayError) -> bool:
    """If so, the backend's own limit is lower, and bounds the answer without a meter."""
    text = _text_of(refusal)
    is_named = any(field in text for field in LIMIT_FIELDS) or _blames_limit(additions, refusal)
    is_default = additions.plan.limit_is_default
    return is_default and is_named and bool(_LARGE_NUMBER.search(refusal.message))


def _blames_limit(additions: Additions, refusal: GatewayError) -> bool:
    """Some models refuse the field, and vLLM refuses a limit that would pass the context's end."""
    plan = additions.plan
    # Messages requires a limit, so its clients send one that suits Claude and not this model.
    is_translated = plan.request.api == "chat" and plan.origin.request.api == "messages"
    # A background response runs on after a hang-up, so no meter could replace its limit.
    if not (plan.limit_is_ours or is_translated) or plan.request.body.get("background"):
        return False
    limit = plan.request.output_limit()
    names_number = "token" in refusal.message and re.search(rf"\b{limit}\b", refusal.message)
    return bool(names_number) or refusal.param in LIMIT_FIELDS


def _text_of(refusal: GatewayError) -> str:
    return f"{refusal.param} {refusal.message} {refusal.original}"


# 2. Without the levers' edits


def should_undo_edits(error: GatewayError, *, had_token: bool, is_asked_model_down: bool) -> bool:
    """Undoing the edits leads back to the model that the client asked for, so that must be up."""
    return is_refusal(error) and not had_token and not is_asked_model_down


def is_refusal(error: GatewayError) -> bool:
    """Whether the backend rejected the request's form, for which an edit may be to blame."""
    # This one accepted the form, and then failed the response because of the client's content.
    is_content_verdict = not error.is_backends_status and is_about_content(error)
    if error.status == 500:  # as llama.cpp reports what a chat template refuses
        return error.is_backends_status and _TEMPLATE_FAILED.search(error.message) is not None
    return error.status in (400, 422) and not is_content_verdict


# 3. On another replica or model


def should_fail_over(error: GatewayError, *, is_substitute: bool) -> bool:
    """Any failure of a model that the gateway chose counts, since the client's own may work."""
    return is_substitute or is_transient(error) or error.code == "malformed_tool_call"


def should_skip_other_replicas(error: GatewayError, *, was_sent: bool) -> bool:
    """They would give the same answer, or they share the queue that was full."""
    return not is_transient(error) or (error.code == "overloaded" and not was_sent)


def draws_on_retry_budget(error: GatewayError, *, was_sent: bool) -> bool:
    """A replica that is gone did no work, so moving its requests cannot start a retry storm."""
    return was_sent and error.code not in _DEAD_REPLICA


def should_await_restart(error: GatewayError, *, was_accepted: bool, is_again: bool) -> bool:
    """Only a request that the server had, or that was queued for it. A new one fails at once.

    A request that is cut off a second time is given up, since it may be what crashes the server.
    """
    if not is_again:
        return was_accepted and is_server_gone(error)
    is_loading = error.status == 503 and error.is_backends_status
    return is_loading or error.code == "backend_unreachable"


def may_lack_route(error: GatewayError) -> bool:
    return error.is_backends_status and error.status in NO_SUCH_ROUTE


def is_server_gone(error: GatewayError) -> bool:
    return error.code in ("backend_unreachable", "backend_disconnected")


def is_transient(error: GatewayError) -> bool:
    """Whether the same request may succeed on another replica, or later."""
    has_such_status = error.status in (408, 429) or error.status >= 500
    return has_such_status and error.code not in _NOT_THE_REPLICAS_FAULT


def is_policy_timeout(error: GatewayError) -> bool:
    """Whether a timeout from the policy ran out. Under another rule the call would have gone on."""
    return error.code in _POLICY_TIMEOUTS and not error.is_backends_status


def retry_after_s(error: GatewayError) -> float | None:
    headers = dict(error.headers)
    for name, unit_s in ((b"retry-after-ms", 0.001), (b"retry-after", 1)):
        text = headers.get(name, b"").decode("latin-1").strip()
        try:
            if text.replace(".", "", 1).isdecimal():
                return float(text) * unit_s
            if text:  # a date with no zone, as in the asctime form, is in GMT
                at = calendar.timegm(parsedate_to_datetime(text).utctimetuple())
                return max(0.0, at - time.time())
        except (ValueError, OverflowError):
            continue
    return None
