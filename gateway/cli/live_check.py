"""`gateway check --live`: calling each backend and model, to see what it really does."""

import re

from gateway.errors import GatewayError
from gateway.lab.probe import (
    TIMEOUT_S,
    Probe,
    ProbePlan,
    calling,
    model_names,
    with_recognised_kinds,
)
from gateway.policy.compiled import Backend, Findings, Model, Policy
from gateway.policy.profiles import Api
from gateway.reports.formatting import printable
from gateway.settings import Settings
from gateway.upstream.recognition import lacked_apis, may_lack_apis
from gateway.upstream.services import ServiceError, Services

_SHORTEST_PROMPT = 256  # tokens, so that reading it takes longer than the rest of a call
_LIMIT = 16
_CALL_TIMEOUT_S = 120
_WRITES_NO_TEXT = re.compile("rerank|moderation|whisper|tts|transcribe|image|dall-e", re.I)


async def check_live(policy: Policy, settings: Settings) -> bool:
    """Print a line for each backend and model, and return whether all of them answer."""
    results = []
    async with calling(settings) as services:
        policy = await with_recognised_kinds(policy, services)
        for name in list(policy.backends):
            backend = policy.backends[name]
            is_up, served = await _backend(policy, backend, services)
            if is_up and (lacked := await _lacked_apis(policy, backend, services)):
                policy = policy.with_findings({backend.replicas: Findings(None, lacked)})
                backend = policy.backends[backend.name]
            models = [model for model in policy.models.values() if model.backend is backend]
            models = [model for model in models if model.spec.name or not model.is_glob]
            # With none listed, the backend's own first model stands for it.
            models = models or [policy.unlisted_model(backend, name) for name in served[:1]]
            results += [is_up, *[await _model(policy, m, settings, services) for m in models]]
    return all(results)


async def _backend(policy: Policy, backend: Backend, services: Services) -> tuple[bool, list[str]]:
    is_up, served = True, list[str]()
    for replica in backend.replicas:
        try:
            served = await model_names(services, policy.unlisted_model(backend), replica)
            said = f"answers, and lists {len(served)} model{'s' * (len(served) != 1)}"
        except ServiceError as error:
            has_no_list = error.status in (404, 405)
            said = "answers, but lists no models" if has_no_list else f"FAILS: {error}"
            is_up &= has_no_list
        _say(f"backend {backend.name} ({backend.kind}) at {replica}: {said}")
    return is_up, served


async def _lacked_apis(policy: Policy, backend: Backend, services: Services) -> frozenset[Api]:
    server = policy.unlisted_model(backend)
    lacked = await lacked_apis(services, server) if may_lack_apis(server) else []
    if lacked:
        others = ", ".join(api for api in server.profile.apis if api not in lacked)
        _say(
            f"  it lacks {' and '.join(lacked)}, which the gateway translates after a first 404;"
            f" `apis: [{others}]` saves that call"
        )
    return frozenset(lacked)


async def _model(policy: Policy, model: Model, settings: Settings, services: Services) -> bool:
    is_searched_with = any(source.embeddings == model.name for source in policy.sources.values())
    try:
        if is_searched_with or "embed" in model.backend_name.lower():
            asked = {"model": model.backend_name, "input": "Hello"}
            await services.post_to_backend(model, "/embeddings", {}, asked, 3 * TIMEOUT_S)
            said = "answers with embeddings"
        elif _WRITES_NO_TEXT.search(model.backend_name):
            said = "was not called, since by its name it writes no text"
        else:
            said = await _probed(policy, model, settings)
    except (GatewayError, ServiceError) as error:
        _say(f"  model {model.name}: FAILS: {error}")
        return False
    _say(f"  model {model.name}: {said}")
    return True


async def _probed(policy: Policy, model: Model, settings: Settings) -> str:
    length = max(_SHORTEST_PROMPT, model.profile.cache_min_tokens * 5 // 4)
    trials = ProbePlan((length,), _LIMIT, 1, 1, decode_only=False, timeout_s=_CALL_TIMEOUT_S)
    found = await Probe(policy, model, settings, trials, lambda: None).run()
    if found["errors"]:
        raise ServiceError(f"it answers a short prompt, but then: {next(iter(found['errors']))}")
    limit = {True: "honours the limit", False: "IGNORES the limit", None: "never reached the limit"}
    if found["caching"]["works"]:
        caching = "caches"
    elif model.profile.cache_markers == "anthropic":
        caching = "caches only with markers, which `prefix` adds"
    else:
        caching = "did not cache a repeated prompt"
    streaming = "streams" if found["streams"] else "does NOT stream"
    return f"answers, {streaming}, {limit[found['cap_honoured']]}, {caching}"


def _say(line: str) -> None:
    print(printable(line), flush=True)
