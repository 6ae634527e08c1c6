"""/v1/models: the names that a client may ask for."""

from urllib.parse import quote, urlencode

from fastapi import APIRouter, Request

from gateway.errors import GatewayError
from gateway.policy.compiled import Backend
from gateway.server.worker import CurrentCaller, CurrentWorker, Worker
from gateway.upstream.headers import extend_via, forwarded_headers, passed_on
from gateway.wire.jsoncodec import Json, decode

router = APIRouter(prefix="/v1/models")

_TIMEOUT_S = 10
_MAX_PAGES = 100
_UNREADABLE = "unreadable_reply"


@router.get("")
async def list_models(request: Request, worker: CurrentWorker, caller: CurrentCaller) -> Json:
    """The policy's models or, where it lists none, the default backend's own."""
    policy = worker.policy.current
    names = [name for name, model in policy.models.items() if not model.is_glob]
    if names or policy.default_backend is None:
        entries = [_entry(name, request) for name in names]
    else:
        entries = await _backend_models(policy.default_backend, request, worker)
    entries = [entry for entry in entries if policy.allows(caller.team, str(entry.get("id")))]
    return {"object": "list", "data": entries, "has_more": False}


@router.get("/{name:path}")
async def one_model(
    name: str, request: Request, worker: CurrentWorker, caller: CurrentCaller
) -> Json:
    """Any name that a request could use is found, whether or not the list shows it."""
    policy = worker.policy.current
    is_allowed = policy.allows(caller.team, policy.model(name).name if policy.lists(name) else name)
    if is_allowed and policy.lists(name):
        return _entry(name, request)
    if (backend := policy.default_backend if is_allowed else None) and (
        entry := await _backend_model(name, backend, request, worker)
    ):
        return entry
    message = f"The model {name[:256]!r} is not listed."
    raise GatewayError(404, "model_not_found", message, param="model")


def _entry(name: str, request: Request) -> Json:
    if "anthropic-version" in request.headers:
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
        }
    return {"id": name, "object": "model", "created": 0, "owned_by": "latency-gateway"}


async def _backend_model(
    name: str, backend: Backend, request: Request, worker: Worker
) -> Json | None:
    """Only the backend knows its aliases, but some servers have nothing but the list."""
    if name.strip("."):  # a name of dots alone would be another path
        try:
            entry = await _get(f"/models/{quote(name, safe=':')}", "", backend, request, worker)
            if isinstance(entry.get("id"), str):
                return entry
        except GatewayError as error:
            if not (error.is_backends_status or error.code == _UNREADABLE):
                raise
    listed = await _backend_models(backend, request, worker)
    return next((entry for entry in listed if entry.get("id") == name), None)


async def _backend_models(backend: Backend, request: Request, worker: Worker) -> list[Json]:
    entries: list[Json] = []
    query = ""
    for _ in range(_MAX_PAGES):
        page = await _get("/models", query, backend, request, worker)
        try:
            entries += [dict(entry) for entry in page["data"] or ()]  # an empty Ollama says null
            if not (page.get("has_more") and page["data"]):
                return entries
            last_id = page.get("last_id") or entries[-1]["id"]
        except (KeyError, TypeError, ValueError):
            break
        # Anthropic's name for the cursor, and OpenAI's.
        query = urlencode({"after_id" if "type" in entries[-1] else "after": last_id})
    raise _unreadable(backend)


async def _get(path: str, query: str, backend: Backend, request: Request, worker: Worker) -> Json:
    headers, model = dict(request.scope["headers"]), worker.policy.current.unlisted_model(backend)
    via = extend_via(headers.get(b"via"), worker.settings.instance)
    forwarded = passed_on(forwarded_headers(headers, via), headers, model)
    content = await worker.pipeline.dispatch.fetch(
        model, path, forwarded, None, query=query, timeout_s=_TIMEOUT_S
    )
    try:
        return dict(decode(content))
    except (TypeError, ValueError):
        raise _unreadable(backend) from None


def _unreadable(backend: Backend) -> GatewayError:
    message = f"Backend '{backend.name}' did not give a list of models."
    return GatewayError(502, _UNREADABLE, message)
