"""Events that are relayed without being decoded leave a reply just as decoding them would."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.policy.profiles import Profile
from gateway.wire.apis import DIALECTS
from gateway.wire.sse import EventParser
from tests.support import events
from tests.support.gateway import REQUESTS

TRICKY = ['"', "\\", '","', '"obfuscation":"x"', "content", "\n\n", "日本", '"}}\n\ndata: {']
TEXTS = st.lists(st.sampled_from(TRICKY) | st.text("ab ", min_size=1), min_size=4, max_size=30)


def padded(frames):
    return [
        frame.replace(b"}\n\n", b', "obfuscation": "%b"}\n\n' % (b"x" * (number % 7)))
        for number, frame in enumerate(frames)
    ]


def numbered(frames):
    return [
        frame.replace(b"data: {", b'data: {"sequence_number": %d, ' % number, 1)
        for number, frame in enumerate(frames)
    ]


def chat(*deltas):
    return [events.ROLE, *deltas, *events.ending()]


def calls(texts, second_index):
    frames = []
    for index, call_id in ((0, "a"), (second_index, "b")):
        frames.append(events.call(index, call_id, "f"))
        fragments = ({"index": index, "function": {"arguments": text}} for text in texts)
        frames += (events.delta(tool_calls=[fragment]) for fragment in fragments)
    return chat(*frames)


def messages(*blocks):
    return [events.message_start(), *(frame for b in blocks for frame in b), *events.message_end()]


STREAMS = {
    "chat": lambda texts: events.chat_stream(*texts),
    "chat, padded": lambda texts: padded(events.chat_stream(*texts)),
    "chat, thinking": lambda texts: chat(
        *(events.delta(**{name: t}) for name in ("reasoning_content", "content") for t in texts)
    ),
    "chat, calls": lambda texts: calls(texts, 1),
    "chat, calls that share an index": lambda texts: calls(texts, 0),
    "responses": lambda texts: numbered(padded(events.responses_stream(*texts))),
    "messages": lambda texts: messages(
        events.text_block(0, *texts), events.tool_block(1, "a", "f", *texts)
    ),
}


def reply_for(shape, limit):
    api = shape.partition(",")[0]
    path = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    return DIALECTS[path](REQUESTS[path]).reply(Profile(), reassemble=False, limit=limit)


def read(shape, pieces, limit, is_checked, decodes_all=False):
    reply = reply_for(shape, limit)
    reply.texts, parser = {} if is_checked else None, EventParser(1 << 20)
    for piece in pieces:
        if decodes_all:
            reply.read_events(parser.feed(piece))
        elif not reply.ended and reply.read_if_plain(piece):
            reply.frames.append(piece)
        else:
            reply.read_bytes(piece, parser)
    checked = {place: "".join(texts) for place, texts in (reply.texts or {}).items()}
    return reply.take_frames(), reply.last_frame, reply.finish_reason, reply.text_size, checked


@pytest.mark.parametrize("shape", STREAMS)
@settings(max_examples=30)
@given(TEXTS, st.integers(1, 4), st.sampled_from([None, 1, 5000]), st.booleans())
def test_it_changes_nothing(shape, texts, together, limit, is_checked):
    frames = STREAMS[shape](texts * 2)
    pieces = [b"".join(frames[at : at + together]) for at in range(0, len(frames), together)]
    quick = read(shape, pieces, limit, is_checked)
    assert quick == read(shape, pieces, limit, is_checked, decodes_all=True)


@pytest.mark.parametrize("shape", [name for name in STREAMS if "share" not in name])
def test_most_events_are_not_decoded(shape):
    reply, parser, decoded = reply_for(shape, 5000), EventParser(1 << 20), 0
    for frame in STREAMS[shape](["word "] * 100):
        if not reply.read_if_plain(frame):
            reply.read_bytes(frame, parser)
            decoded += 1
    assert reply.ended
    assert decoded < 15
