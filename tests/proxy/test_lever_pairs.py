"""Every pair of levers and features, against every fault of a backend.

Each request here would succeed if it were sent straight to the model that it asks for. So it has
to succeed through the gateway too, or be refused by a policy that the error names.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from gateway.policy.catalog import CATALOG
from tests.support import events
from tests.support.backend import HANG_UP, RESET, Reply, usual_reply
from tests.support.gateway import eventually, free_port
from tests.support.jobs import ASYNC
from tests.support.policies import assistant, user

# SMALL stands for the pair's own small model, so that no pair meets a breaker that another opened.
LEVERS = {
    "route": "route: {simple: SMALL}",
    "effort": "max_effort: low",
    "cap": "max_tokens: 50",
    "brevity": "brevity: true",
    "trim": "trim: {max_input_tokens: 300}",
    "selection": "trim: {select: true, max_input_tokens: 300}",
    "moved-lines": "prefix: {move_volatile: true}",
    "retrieval": "retrieval: {source: search}",
    "rerank": "retrieval: {source: search, rerank: {backend: plain}}",
    "budget": "budget: {ttft: 1ms}",
    "prefix": "prefix: {}",
    "keep-warm": "prefix: {keep_warm: true}",
    "cache-for": "prefix: {cache_for: 2h}",
    "speed": "speed: fast",
    "verbosity": "verbosity: low",
    "parallel-tools": "parallel_tools: true",
    "summary": "reasoning_summary: true",
    "moderation": "moderation: {backend: plain, timeout: 20s}",
    "cache": "cache: true",
    "prefetch": "prefetch: true",
    "stream": "stream: require",
    "jobs": "jobs: true",
    "hedge": "hedge: {after: 1ms, budget: 100%}",
    "fallback": "fallback: SMALL",
}
FEATURES = LEVERS | {
    "speculation": "moderation: {backend: plain, mode: speculative, timeout: 20s}",
    "output checks": "moderation: {backend: plain, output: true, timeout: 20s}",
    "shadow": "route: {simple: SMALL, shadow: {share: 100%}}",
    "observe": "mode: observe",
    "timeouts": "first_token_timeout: 20s, idle_timeout: 20s, timeout: 25s",
    "queue": "",
    "replicas": "",
    "limits": "",
}
PAIRS = list(itertools.combinations(FEATURES, 2))

SYSTEM = "You help with parcels.\nCurrent time: 2026-03-04 09:15:07\n" + "Be polite. " * 20
TURNS = [user("Hello " * 300), assistant("Hello."), user("Where is my parcel?")]
REQUESTS = {
    "/v1/chat/completions": {"messages": [{"role": "system", "content": SYSTEM}, *TURNS]},
    "/v1/responses": {"instructions": SYSTEM, "input": TURNS},
    "/v1/messages": {"system": SYSTEM, "messages": TURNS, "max_tokens": 5000},
}
SHAPES = list(itertools.product(REQUESTS, (False, True)))
# What may differ from the client's request even after the edits have been taken back.
CARRIAGE = {"model", "stream", "stream_options", "max_tokens", "max_output_tokens"}


def error(status):
    return Reply({"error": {"message": "No."}}, status=status)


def where(applies, reply):
    return lambda request: reply if applies(request) else usual_reply(request)


def to_small(request):
    return str(request.json.get("model")).startswith("small")


def to_service(name):
    return lambda request: request.path.endswith(name)


def is_edited(request):
    if (written := REQUESTS.get(request.path)) is None:
        return False
    return any(request.json.get(k) != written.get(k) for k in {*request.json, *written} - CARRIAGE)


def has_field(name):
    return lambda request: bool(request.json.get(name))


FAULTS = {
    "none": usual_reply,
    "small is overloaded": where(to_small, error(503)),
    "small is not deployed": where(to_small, error(404)),
    "small refuses": where(to_small, error(400)),
    "small resets": where(to_small, RESET),
    "small hangs up in its stream": where(to_small, Reply(stream=[b": hello\n\n", HANG_UP])),
    "every edit is refused": where(is_edited, error(400)),
    "stream_options is refused": where(has_field("stream_options"), Reply({}, status=422)),
    "moderation is down": where(to_service("/moderations"), error(500)),
    "search is down": where(to_service("/search"), error(500)),
    "rerank is down": where(to_service("/rerank"), error(500)),
}


def meets(pair, fault):
    """To a pair that never calls the part that is at fault, the backend is a healthy one."""
    part = fault.split()[0]
    calls_it = any(part in FEATURES[name].lower() for name in pair)
    return calls_it or part not in ("small", "moderation", "search", "rerank")


def merged(first, second):
    both = first.keys() & second.keys()
    nested = {k: merged(first[k], second[k]) for k in both if isinstance(first[k], dict)}
    return first | second | nested


def policy_for(url, pairs):
    dead = f"http://127.0.0.1:{free_port()}"
    plain = {"kind": "generic", "url": url}
    backends = {"plain": plain, "queue": plain | {"concurrency": 2}}
    backends["replicas"] = plain | {"url": [dead, url]}
    backends["queue-replicas"] = backends["queue"] | backends["replicas"] | {"concurrency": 2}
    models, rules = {}, []
    for number, pair in enumerate(pairs):
        backend = "-".join(name for name in pair if name in backends) or "plain"
        models[f"big{number}"] = {"backend": backend, "reasoning": True, "late_system": True}
        models[f"small{number}"] = {"backend": backend}
        texts = (FEATURES[name].replace("SMALL", f"small{number}") for name in pair)
        levers = merged(*(yaml.load(f"{{{text}}}", yaml.CSafeLoader) for text in texts))
        rules.append({"name": f"rule{number}", "match": {"model": f"big{number}"}, **levers})
    limits = {"requests_per_minute": 100_000, "tokens_per_minute": 10**9, "concurrent": 100}
    teams = {"a": {"keys": ["key-a"]}, "b": {"keys": ["key-b"], "limits": limits}}
    sources = {"search": {"kind": "http", "url": f"{url}/search"}}
    sections = {"backends": backends, "models": models, "teams": teams, "sources": sources}
    return json.dumps({"version": 1, **sections, "rules": rules})


def outcome_of(gateway, number, pair, shape):
    """`ok`, or the code of the error."""
    path, stream = shape
    key = "key-b" if "limits" in pair else "key-a"
    body = REQUESTS[path] | {"model": f"big{number}", "stream": stream}
    headers = {"authorization": f"Bearer {key}"} | (ASYNC if "jobs" in pair else {})
    response = gateway.http.post(path, json=body, headers=headers)
    if response.status_code == 202:

        def ended():
            job = gateway.get(response.headers["location"], key).json()
            return job["finished_at"] and job

        job = eventually(ended, timeout=30)
        return job["error"]["code"] if job["error"] else text_in(json.dumps(job["result"]))
    if response.status_code != 200:
        return gateway.record(response, key)["error"]
    return (stream and events.closing_timing(response.text).get("error")) or text_in(response.text)


def text_in(answer):
    return "ok" if "Hello" in answer and " there" in answer else f"no answer: {answer[-300:]}"


def refusals_by_policy(pair, fault, stream):
    if "observe" in pair:
        return set()
    checks = {"moderation", "speculation", "output checks"} & {*pair}
    if "stream" in pair and not (stream or "jobs" in pair):
        return {"stream_required"}
    return {"moderation_unavailable"} if checks and fault == "moderation is down" else set()


def test_every_lever_of_the_catalog_is_in_the_pairs():
    assert LEVERS.keys() == CATALOG.keys()


@pytest.mark.parametrize("fault", FAULTS)
def test_what_succeeds_direct_succeeds_or_is_refused_by_name(serve, backend, fault):
    backend.routes[""] = lambda r: FAULTS[fault](r) if r.method == "POST" else usual_reply(r)
    pairs = [pair for pair in PAIRS if meets(pair, fault)]
    gateway = serve(text=policy_for(backend.url, pairs))

    def harm(number):
        # The shapes take turns, so that each feature meets each API under each fault.
        pair, shape = pairs[number], SHAPES[(number + list(FAULTS).index(fault)) % len(SHAPES)]
        outcome = outcome_of(gateway, number, pair, shape)
        expected = refusals_by_policy(pair, fault, shape[1]) or {"ok"}
        return None if outcome in expected else (pair, shape, outcome)

    with ThreadPoolExecutor(4) as pool:
        harmed = list(filter(None, pool.map(harm, range(len(pairs)))))
    assert not harmed, "\n".join(map(str, harmed))
