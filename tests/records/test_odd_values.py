"""No value from a backend breaks a stream, loses a record or makes anything unreadable."""

import itertools
import json
import logging
import math
import os
import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.records.record import decode_record
from gateway.store.choice import history_of
from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import REQUESTS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS = "/v1/completions"
TOO_MANY_DIGITS = "an integer that Python refuses to read"
ODD = [
    *(10**400, -(10**400), TOO_MANY_DIGITS, 2**64, 2**40 - 1, -1, 0, 1e308, -1e308, 5e-324, 1.5),
    *(math.nan, math.inf, -math.inf, True, False, None, "", "12", "\ud83d", "a\x00\r\n\r\nb"),
    *("x" * 100_000, [], [1, "\udc00"], {}, {"a": 10**400}),
]
# The fields that describe an answer. The others are the answer, or say how to read it.
DESCRIBING = {"id", "model", "created", "created_at", "usage", "timings", "metrics", "error"}
DESCRIBING |= {"finish_reason", "stop_reason", "incomplete_details", "sequence_number"}
HEADERS = ("openai-processing-ms", "x-request-id", "retry-after", "retry-after-ms")
HEADERS += ("x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens")
ODD_HEADERS = ("9" * 5000, "1e400", "nan", "-1", "\xff\xfe", "", "Thu, 01 Jan 99999 00:00:00 GMT")
USAGE = events.USAGE | {
    "completion_tokens_details": {"reasoning_tokens": 1},
    "latency_checkpoint": {"engine_ttft_ms": 1},
}
CLOCKS = {
    "usage": USAGE,
    "timings": {"prompt_ms": 1.5, "predicted_ms": 2, "cache_n": 3},
    "metrics": {"queue_time_ms": 1, "time_to_first_token_ms": 1, "generation_time_ms": 1},
}
ERROR = {"error": {"code": "server_error", "type": "api_error", "message": "No", "param": "x"}}


def events_for(path):
    if path.endswith("/messages"):
        stream = events.messages_stream("Hello", " there")
    elif path.endswith("/responses"):
        stream = events.responses_stream("Hello", " there")
    else:
        build = events.chat_stream if path.endswith(CHAT) else events.completions_stream
        stream = [*build("Hello", " there")[:-2], events.chunk([], **CLOCKS)]
    return events.payloads(b"".join(stream).decode())


def document_for(path):
    if path.endswith("/responses"):
        return events.response_object(incomplete_details={"reason": None})
    if path.endswith("/messages"):
        said = {"content": [{"type": "text", "text": "Hello there"}], "stop_reason": "end_turn"}
        return events_for(path)[0]["message"] | said
    answer = {"role": "assistant", "content": "Hello there"}
    said = {"message": answer} if path.endswith(CHAT) else {"text": "Hello there"}
    choice = {"index": 0, "finish_reason": "stop", **said}
    return {"id": "c1", "model": "m", "created": 1, "choices": [choice], **CLOCKS}


def places(value, is_describing=False):
    """Each field that may be made odd, as its object and its name."""
    if isinstance(value, list):
        for item in value:
            yield from places(item, is_describing)
    elif isinstance(value, dict):
        for name, inner in value.items():
            is_ending_early = name in ("finish_reason", "stop_reason") and inner is None
            if (is_describing or name in DESCRIBING) and not is_ending_early:
                yield value, name
            yield from places(inner, is_describing or name in DESCRIBING)


class OddBackend:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.form = self.changes = None

    def __call__(self, request):
        if request.method == "GET" or not request.path.endswith(("ions", "ages", "nses")):
            return Reply({}, status=404)
        chance, path = self.chance, request.path
        made = {"stream": events_for(path), "whole": [document_for(path)], "refusal": [ERROR]}
        made["broken"] = [*made["stream"][:-2], {"type": "error", **ERROR}]
        payloads = json.loads(json.dumps(made[self.form]))
        found, self.changes = list(places(payloads)), []
        for owner, name in chance.sample(found, chance.choice((1, 2, min(6, len(found))))):
            is_ending = name in ("finish_reason", "stop_reason", "error")
            owner[name] = chance.choice([odd for odd in ODD if odd or not is_ending])
            self.changes.append((name, ascii(owner[name])[:30]))
        texts = [json.dumps(p).replace(f'"{TOO_MANY_DIGITS}"', "9" * 5000) for p in payloads]
        headers = {chance.choice(HEADERS): chance.choice(ODD_HEADERS)}
        self.changes += [(name, value[:30]) for name, value in headers.items()]
        if self.form in ("whole", "refusal"):
            status = 200 if self.form == "whole" else chance.choice((400, 422))
            return Reply(texts[0].encode(), status=status, headers=headers)
        frames = [f"data: {text}\n\n".encode() for text in texts]
        return Reply(stream=frames + [events.DONE] * path.endswith("ions"), headers=headers)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.mark.parametrize("seed", range(int(os.environ.get("GATEWAY_TEST_SEEDS", "1"))))
@pytest.mark.parametrize("kind", ["llamacpp", "vllm", "azure", "gemini", "anthropic"])
def test_odd_values_harm_nothing(serve, backend, caplog, kind, seed):
    backend.routes[""] = odd = OddBackend(f"{kind} {seed}")
    levers = "max_tokens: 400, cache: {ttl: 1m}, prefix: true, capture: {share: 100%}"
    gateway, sent, faults = serve(levers, kind=kind, big="price: {input: 1, output: 2}"), 0, []
    paths = [path for path in REQUESTS if path != COMPLETIONS or kind in ("llamacpp", "vllm")]
    forms = ("stream", "stream", "stream", "whole", "whole", "refusal", "broken")
    for path, odd.form, stream, _ in itertools.product(paths, forms, (True, False), range(2)):
        sent += 1
        reply = gateway.post(path, stream=stream, temperature=sent / 1000)  # never from the cache
        stored = gateway.get(f"/gateway/requests/{reply.headers['x-gateway-request-id']}")
        record = decode_record(stored.content) if stored.is_success else None
        is_sound = record and len(stored.content) < 3000 and record.error != "internal_error"
        if odd.form in ("stream", "whole"):
            # An ending that a translation does not know is reported as a failure, on purpose.
            is_translated = not backend.received[-1].path.endswith(path.removeprefix("/v1"))
            is_odd_ending = any(name.endswith("_reason") for name, _ in odd.changes)
            is_told = is_sound and is_translated and is_odd_ending and '"error"' in reply.text
            is_sound = is_told or (is_sound and record.outcome == "ok" and " there" in reply.text)
        if not is_sound:
            faults.append((path, odd.form, stream, odd.changes, record and record.error))
    assert not faults, "\n".join(map(str, faults))

    def report():
        return json.loads(gateway.get("/gateway/report").text, parse_constant=refuse)

    from_records = report()
    history_of(gateway.settings).roll_up()
    for made in (from_records, report()):
        assert (made["teams"][0]["requests"], made["unreadable_rows"]) == (sent, 0)
    metrics = text_string_to_metric_families(gateway.get("/metrics", "key-admin").text)
    assert all(0 <= sample.value < math.inf for family in metrics for sample in family.samples)
    assert [entry for entry in caplog.records if entry.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("status", [429, 503])
def test_an_endless_retry_after_loses_no_record_and_no_later_request(serve, backend, status):
    gateway = serve()
    backend.will_answer(ERROR, status, headers={"retry-after": ODD_HEADERS[0]})
    first, second = (gateway.record(gateway.chat()) for _ in range(2))
    assert (first["status"], second["status"]) == (status, 200)
