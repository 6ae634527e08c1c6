"""Passing a backend's answer to the client, as a stream or as one document."""

from gateway.exchange import Exchange
from gateway.timing.timeline import now
from gateway.upstream.attempt import Attempt
from gateway.upstream.call import Call
from gateway.wire.jsoncodec import encode


async def relay_stream(exchange: Exchange, attempt: Attempt) -> None:
    client, reply = exchange.client, attempt.reply
    if not client.is_streaming:
        await client.start_stream(exchange.stream_headers())
    while not reply.ended:
        if reply.frames:
            await client.write(reply.take_frames())
        await attempt.read()
    if reply.was_cut_off:
        attempt.call.close()
    await exchange.end_stream(reply.take_frames(), reply.last_frame)


async def relay_document(exchange: Exchange, attempt: Attempt) -> None:
    reply = attempt.reply
    while not reply.ended:
        await attempt.read()
    started = now()
    as_sent = (
        None if reply.translated or reply.profile.usage_omits_reasoning else attempt.whole_reply
    )
    body = as_sent or encode(reply.document())
    exchange.timeline.worked(started)
    await exchange.answer_json(200, body)


async def relay_unread(exchange: Exchange, call: Call, max_size: int) -> None:
    """Pass on a reply that no lever reads."""
    if not call.is_stream:
        await exchange.answer_json(call.status, await call.read_whole(max_size))
        return
    await exchange.client.start_stream(exchange.headers())
    while data := await call.read():
        await exchange.client.write(data)
    await exchange.end_stream(b"", b"")
