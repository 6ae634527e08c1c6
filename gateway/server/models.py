"""/v1/models: the names that a client may ask for."""

import asyncio

from fastapi import APIRouter, Request

from gateway.errors import GatewayError
from gateway.policy.compiled import Backend
from gateway.server.runtime import CurrentCaller, CurrentRuntime, Runtime
from gateway.upstream.call import Call, forwarded_headers
from gateway.upstream.via import extend_via
from gateway.wire.jsoncodec import Json, decode

router = APIRouter(prefix="/v1/models")

_LISTING_TIMEOUT_S = 10


@router.get("")
async def list_models(request: Request, runtime: CurrentRuntime, _: CurrentCaller) -> Json:
    """The policy's models or, where it lists none, the default backend's own."""
    policy = runtime.policy.current
    if policy.models or policy.default_backend is None:
        entries = [_entry(name, request) for name in policy.models]
    else:
        entries = await _backend_models(policy.default_backend, request, runtime)
    return {"object": "list", "data": entries, "has_more": False}


@router.get("/{name:path}")
async def one_model(
    name: str, request: Request, runtime: CurrentRuntime, caller: CurrentCaller
) -> Json:
    listed = (await list_models(request, runtime, caller))["data"]
    if entry := next((entry for entry in listed if entry.get("id") == name), None):
        return dict(entry)
    raise GatewayError(
        404, "model_not_found", f"The model {name[:256]!r} is not listed.", param="model"
    )


def _entry(name: str, request: Request) -> Json:
    if "anthropic-version" in request.headers:
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": "1970-01-01T00:00:00Z",
        }
    return {"id": name, "object": "model", "created": 0, "owned_by": "latency-gateway"}


async def _backend_models(backend: Backend, request: Request, runtime: Runtime) -> list[Json]:
    headers = dict(request.scope["headers"])
    forwarded = forwarded_headers(
        headers, extend_via(headers.get(b"via"), runtime.settings.instance)
    )
    call = Call(
        runtime.pipeline.fleet.pool,
        runtime.policy.current.unlisted_model(backend),
        backend.replicas[0],
        forwarded,
    )
    try:
        async with asyncio.timeout(_LISTING_TIMEOUT_S):
            await call.open("GET", "/models")
            listing = decode(await call.read_whole(runtime.settings.max_reply_size))
        return [dict(entry) for entry in listing["data"]]
    except (TimeoutError, ValueError, KeyError, TypeError):
        message = f"Backend '{backend.name}' did not give a list of models."
        raise GatewayError(502, "unreadable_reply", message) from None
    finally:
        call.close()
