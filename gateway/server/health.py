"""Probes for load balancers and operators."""

from typing import Any

from fastapi import APIRouter

from gateway import __version__
from gateway.server.runtime import CurrentRuntime

router = APIRouter()


@router.api_route("/healthz", methods=["GET", "HEAD"])
async def healthz() -> dict[str, str]:
    return {"status": "ok", "version": __version__}


@router.api_route("/readyz", methods=["GET", "HEAD"])
async def readyz(runtime: CurrentRuntime) -> dict[str, Any]:
    """Stays 200 after a broken edit: every replica reads that file, and all would leave at once."""
    policy, books = runtime.policy, runtime.books
    return {
        "status": "degraded" if policy.problems or books.failure else "ready",
        "policy": policy.current.hash,
        "policy_error": "\n".join(map(str, policy.problems)) or None,
        "store_error": books.failure,
        "records_dropped": books.dropped,
    }
