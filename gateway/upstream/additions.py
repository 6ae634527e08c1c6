"""What the gateway adds to a request for its own purposes: a stream, its usage, and a limit.

None of these may make a request fail, so `retries.addition_to_drop` finds the one that a backend
has refused, and the request is sent again without it. What a chat template has refused is fitted to
it in the same way.
"""

from typing import Final

from gateway.plan import SKIPPED, Plan
from gateway.wire.chat_templates import fitted, is_fit
from gateway.wire.conversation import Conversation
from gateway.wire.features import tier_field
from gateway.wire.jsoncodec import Json
from gateway.wire.request import Generation

# The additions, by the names that they have among a plan's refused edits.
STREAM: Final = "stream"
STREAM_OPTIONS: Final = "stream_options"
SECOND_LIMIT: Final = "max_tokens"  # sent beside `max_completion_tokens`
DEFAULT_LIMIT: Final = "structured_limit"
# The limit for this one prompt. Unlike the others, its refusal says nothing about the next request.
LIMIT: Final = "limit"
FAST_TIER: Final = "fast_tier"  # its refusal is not remembered either


class Additions:
    def __init__(self, plan: Plan[Generation]) -> None:
        refused = plan.refused_edits
        self.plan = plan
        self.streams = plan.request.should_stream(plan.model.profile)
        self.asks_usage = True
        self.sends_limit = True
        self.doubles_limit = plan.limit_is_doubled and SECOND_LIMIT not in refused
        self.refused: str | None = None  # the addition that this attempt saw refused
        self.fits = [name for name in refused if is_fit(name)] if refused else []
        self.is_fast = plan.has_fast_tier
        if STREAM in refused and not plan.request.wants_stream:
            self.streams = False
        # A cap is metered on the stream, so the stream stays even when the edits were taken back.
        if STREAM_OPTIONS in refused or (plan.is_as_sent and plan.limit is None):
            self._drop_stream_options()
        if plan.limit_is_default and DEFAULT_LIMIT in refused and self.streams:
            self.sends_limit = False

    def body(self) -> Json:
        """The request as the backend gets it."""
        plan = self.plan
        request, model = plan.request, plan.model
        if not self.sends_limit:  # the reply's meter enforces it
            request = request.copy()
            request.set_output_limit(None, model.profile)
        body = request.outgoing(model.profile, stream=self.streams)
        if plan.limit_is_doubled and not self.doubles_limit:
            body.pop(SECOND_LIMIT, None)
        if self.streams and not self.asks_usage:
            body.pop(STREAM_OPTIONS, None)
            if plan.is_as_sent and STREAM_OPTIONS in request.body:
                body[STREAM_OPTIONS] = request.body[STREAM_OPTIONS]
        if plan.has_fast_tier and not self.is_fast:
            body.pop(tier_field(request), None)
        if self.fits and isinstance(request, Conversation):
            for fit in self.fits:
                before, body = body, fitted(request, body, fit)
                if body != before:
                    plan.decide("template", fit, f"'{model.name}' takes the request only so")
        if model.backend_name:  # without one, a stored prompt names its own model
            body["model"] = model.backend_name
        return body

    def output_limit(self) -> int | None:
        return self.plan.request.output_limit() if self.sends_limit else None

    def drop(self, addition: str) -> None:
        if addition not in (LIMIT, FAST_TIER):
            self.refused = addition
        if is_fit(addition):
            self.fits.append(addition)
        elif addition == FAST_TIER:
            self.is_fast = False
            self.plan.decide("speed", SKIPPED, "the fast tier was full, or is not on offer")
        elif addition == SECOND_LIMIT:
            self.doubles_limit = False
        elif addition == STREAM_OPTIONS:
            self._drop_stream_options()
        elif addition == STREAM:
            self.streams, self.sends_limit = False, True  # no stream is left to meter
        else:
            self.sends_limit = False

    def _drop_stream_options(self) -> None:
        """A client that does not stream then gets the backend's own JSON, which has the usage."""
        self.asks_usage = False
        self.streams = self.streams and (
            self.plan.request.wants_stream or self.plan.limit is not None
        )
