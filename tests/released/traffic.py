"""What a release was asked when its data was recorded, and is asked again by the tests."""

import contextlib
import importlib
import inspect
import io
import json
import time
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from gateway.cli.main import main
from tests.support import events

ASYNC = {"prefer": "respond-async"}
CACHED_QUESTION = "When do you open?"
RETRIEVED_QUESTION = {"role": "user", "content": "How long is the warranty?"}
ROUTED_QUESTIONS = [f"Where is my {thing} today please?" for thing in ("parcel", "visa")]
REPORT = ("report", "--since", "1h")
EVAL = ("eval", "cases.jsonl", "--policy", "policy.yaml", "--timing", "shared", "--format", "json")
PYTHON_NAMES = (
    "gateway.cli.main:main",
    "gateway.server.app:create_app",
    "gateway.observers:Observer.began",
    "gateway.observers:Observer.wants_answer",
    "gateway.observers:Observer.finished",
)
STABLE_TEXT = "You are the assistant of a bicycle shop in Utrecht.\nAnswer only from the handbook."
MANY_RULES = "".join(f"\nOrders of kind {n} ship within a week." for n in range(20))


def prompt_for(customer):
    return f"Customer: {customer}\n{STABLE_TEXT}"


def clock_running_from(moment):
    real, offset = time.time, moment - time.time()
    return mock.patch.object(time, "time", new=lambda: real() + offset)  # noqa: PT008


def clock_stopped_at(moment):
    return mock.patch.object(time, "time", return_value=moment)


def output_of(*arguments):
    """What the `gateway` command prints."""
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out:
        main(list(map(str, arguments)))
    out.flush()
    return out.buffer.getvalue().decode()


def routed_to(question, folder):
    request = folder / "request.json"
    messages = [{"role": "user", "content": question}]
    request.write_text(json.dumps({"model": "big", "messages": messages}))
    options = ("--policy", folder / "policy.yaml", "--team", "routed", "--format", "json")
    return json.loads(output_of("explain", request, *options))["model"]


def metrics_of(gateway, backend):
    """Each metric's type, label names and bucket bounds. The rule needs `cache` and `prefix`."""
    cold = events.USAGE | {"prompt_tokens": 5000, "prompt_tokens_details": {"cached_tokens": 0}}
    words = [events.delta(content="Hello"), 0.05, events.delta(content=" there")]
    backend.will_stream(events.ROLE, *words, *events.ending(usage=cold))
    for _ in range(2):  # a miss in the prompt cache, and then a replay
        gateway.chat("Hi", "You are terse.")
    exposition = gateway.get("/metrics", "key-admin").text
    return {
        family.name: {
            "type": family.type,
            "labels": sorted({name for sample in family.samples for name in sample.labels}),
            "bounds": sorted({s.labels["le"] for s in family.samples if "le" in s.labels}),
        }
        for family in text_string_to_metric_families(exposition)
    }


def parameters_of(name):
    """As `name` for one that is required, and `name=` for one that is not."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return [
        f"{parameter.name}{'' if parameter.default is parameter.empty else '='}"
        for parameter in inspect.signature(found).parameters.values()
    ]
