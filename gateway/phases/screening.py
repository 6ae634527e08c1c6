"""Acting on moderation's verdicts, for what goes in and what comes out."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.levers.moderation import BLOCKED, Categories, Check, Moderator
from gateway.timing.timeline import now
from gateway.upstream.services import ServiceError
from gateway.wire.reply import Reply

_CONTEXT_CHARS = 200  # of cleared text that is checked again, so that nothing hides on a seam
_MAX_HELD_FRAMES = 2000


async def enforce(
    check: Check,
    verdict: Awaitable[Categories],
    decide: Callable[[str, str, str], None],
    subject: str,
) -> None:
    """Return if the text may go on, and raise if it may not."""
    lever = "moderation" if subject == "request" else "output"
    try:
        try:
            async with asyncio.timeout(check.options.timeout):
                categories = await verdict
        except TimeoutError:
            raise ServiceError.after(check.options.timeout) from None
    except ServiceError as error:
        decide(lever, error.tag, str(error))
        if check.options.on_error == "block":
            message = f"The {subject} could not be moderated ({error}), so it was not passed on."
            raise GatewayError(503, "moderation_unavailable", message) from None
        return
    if categories:
        decide(lever, "flagged", f"the {subject} was flagged")
        raise GatewayError(
            400, BLOCKED, f"The {subject} was blocked by moderation ({', '.join(categories)})."
        )
    if subject == "request":
        decide(lever, "passed", "nothing was flagged")


class OutputScreen:
    """Holds a reply's frames back until the window of text that they carry has been checked."""

    def __init__(
        self, exchange: Exchange, reply: Reply, moderator: Moderator, check: Check
    ) -> None:
        self._exchange = exchange
        self._reply = reply
        self._moderator = moderator
        self._check = check
        self._cleared: dict[object, str] = {}
        self._has_cleared_answer = False
        self._first_check: float | None = None
        self._waited_s = 0.0

    async def __call__(self) -> bool:
        reply, exchange = self._reply, self._exchange
        assert reply.texts is not None
        new = {channel: text for channel, parts in reply.texts.items() if (text := "".join(parts))}
        if not new:
            return True
        is_due = reply.ended or len(reply.frames) > _MAX_HELD_FRAMES
        if sum(map(len, new.values())) < self._check.options.window and not is_due:
            return False
        reply.texts.clear()
        texts = {channel: self._cleared.get(channel, "") + text for channel, text in new.items()}
        started = now()
        self._first_check = self._first_check or started
        try:
            verdict = self._moderator.judge_output(self._check, "\n\n".join(texts.values()))
            await enforce(self._check, verdict, exchange.decide, "answer")
        finally:
            self._waited_s += now() - started
            exchange.timeline.stage("post", self._first_check, self._first_check + self._waited_s)
        self._cleared |= {channel: text[-_CONTEXT_CHARS:] for channel, text in texts.items()}
        if reply.has_answer and not self._has_cleared_answer:
            exchange.held_until, self._has_cleared_answer = now(), True
        return True
