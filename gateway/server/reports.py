"""Reading what was recorded: a team sees its own, an admin sees all."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response

from gateway.errors import GatewayError, bad_field
from gateway.reports.summary import build_report
from gateway.server.runtime import CurrentCaller, CurrentRuntime
from gateway.timing.record import decode_record
from gateway.units import parse_duration

router = APIRouter(prefix="/gateway")


@router.get("/requests/{request_id}")
async def request_timeline(
    request_id: str, runtime: CurrentRuntime, caller: CurrentCaller
) -> Response:
    found = await runtime.books.record(request_id)
    if found is None or not (caller.is_admin or decode_record(found).team == caller.team):
        raise GatewayError(404, "request_not_found", "Your team has no request with this id.")
    return Response(found, media_type="application/json")


@router.get("/report")
async def report(
    runtime: CurrentRuntime, caller: CurrentCaller, since: str = "1h", team: str | None = None
) -> dict[str, Any]:
    if not caller.is_admin and team not in (None, "", caller.team):
        raise GatewayError(
            403, "admin_key_required", "Only an admin key reads another team's report."
        )
    try:
        since_s = parse_duration(since)
    except ValueError:
        raise bad_field("since", "must be a duration such as 15m, 1h or 7d") from None
    await runtime.books.flush()
    shown = (team or None) if caller.is_admin else caller.team
    return await asyncio.to_thread(build_report, runtime.books.store, since_s, shown)
