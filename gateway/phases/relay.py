"""Passing a backend's answer to the client, as a stream or as one document."""

from collections.abc import Awaitable, Callable

from gateway.exchange import Exchange
from gateway.timing.timeline import now
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call

# Returns whether the text so far has been cleared to go, and raises if it never will be.
Screen = Callable[[], Awaitable[bool]]


async def relay_stream(exchange: Exchange, attempt: Attempt, screen: Screen | None) -> None:
    reply = attempt.reply
    while not reply.ended:
        if reply.frames and (screen is None or await screen()):
            await exchange.write(reply.take_frames())
        await attempt.read()
    if reply.was_cut_off:
        attempt.call.close()
    if screen:
        await screen()
    await exchange.end_stream(reply.take_frames(), reply.last_frame)


async def relay_document(exchange: Exchange, attempt: Attempt, screen: Screen | None) -> None:
    if attempt.reply.was_cut_off:
        attempt.call.close()
    if screen:
        await screen()
    started = now()
    body = attempt.document_bytes()
    exchange.timeline.worked(started)
    await exchange.answer_json(200, body)


async def relay_unread(exchange: Exchange, call: Call, max_size: int) -> None:
    """Pass on a reply that no lever reads."""
    if not call.is_stream:
        await exchange.answer_json(call.status, await call.read_whole(max_size))
        return
    await exchange.client.start_stream(exchange.headers())
    while data := await call.read():
        await exchange.write(data)
    await exchange.end_stream(b"", b"")
