"""The web pages: the dashboard, and an example chat client."""

import asyncio
import json
import math
from functools import partial
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from gateway.errors import GatewayError
from gateway.policy.compiled import Caller
from gateway.policy.problems import closest
from gateway.records.record import decode_record
from gateway.reports.packing import PackedText
from gateway.reports.states import Commands
from gateway.reports.web.markup import asset
from gateway.reports.web.views import dashboard_view, request_view, search_view, trial_view
from gateway.server.reports import (
    PAGE_HEADERS,
    PRIVATE,
    AskedPeriod,
    PackedResponse,
    in_child_process,
    own_record,
    read_history,
    search,
)
from gateway.server.trials import trial_by_id
from gateway.server.worker import CurrentCaller, CurrentWorker, Worker, team_shown_to

router = APIRouter()

_ASSETS = {"style.css": "text/css", "dashboard.js": "text/javascript", "icon.svg": "image/svg+xml"}
_CHAT_SECURITY_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


@router.get("/dashboard")
async def dashboard() -> Response:
    """The page holds no data. It asks for a key, and sends that in a header."""
    return Response(asset("dashboard.html"), headers=PAGE_HEADERS, media_type="text/html")


@router.get("/dashboard/view")
async def view(
    asked: Request,
    worker: CurrentWorker,
    caller: CurrentCaller,
    period: AskedPeriod,
    team: str | None = None,
    request: str | None = None,
    trial: str | None = None,
    find: str | None = None,
) -> Response:
    everyone = worker.policy.current.team_names
    teams = everyone if caller.is_admin else (caller.team or "",)
    about = {"teams": teams, "is_admin": caller.is_admin}
    try:
        if request:
            record = decode_record(await own_record(worker, caller, request))
            html = PackedText.of([_json(request_view(record, period.time_zone))])
        elif trial:
            html = PackedText.of([_json(await _trial(worker, caller, trial, period.time_zone))])
        elif find:
            given = dict(asked.query_params)
            # `before` pages through the period, and leaves the period itself as it is.
            until = given.get("before") or (None if period.until == math.inf else str(period.until))
            span = {"since": str(max(period.since, 1e8)), "until": until, "week": None}
            found = await search(given | span, worker, caller)
            html = PackedText.of([_json(search_view(found, given, period.time_zone))])
        else:
            now = await worker.present.now_for(caller, team_shown_to(caller, team, "report"))
            unknown_team = await _unknown_team_message(team, teams)
            draw = partial(dashboard_view, unknown_team=unknown_team, now=now)
            html = await read_history(draw, worker, caller, period, team)
    except GatewayError as error:  # the page still offers the caller's own teams
        failure = {"error": {"message": error.message, "code": error.code}}
        return JSONResponse(about | failure, error.status, PRIVATE)
    troubles = _troubles(worker) if caller.is_admin else []
    # The HTML is JSON already, so it is put in as the object's last value.
    start = _json(about | {"troubles": troubles}).removesuffix("}") + ',"html":'
    body = PackedText.of([start]) + html + PackedText.of(["}"])
    return PackedResponse(body, PRIVATE, "application/json")


@router.get("/dashboard/{name}")
async def dashboard_asset(name: str) -> Response:
    if name not in _ASSETS:
        raise GatewayError(404, "route_not_found", "The dashboard has no such file.")
    return Response(asset(name), headers=PAGE_HEADERS, media_type=_ASSETS[name])


@router.get("/chat")
async def chat_page() -> HTMLResponse:
    """An example client, in one file with no build step."""
    page = files("gateway.server").joinpath("chat.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _CHAT_SECURITY_POLICY})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


async def _trial(worker: Worker, caller: Caller, trial_id: str, zone: str) -> str:
    trial = await trial_by_id(worker, caller, trial_id)
    if trial is None:
        raise GatewayError(404, "trial_not_found", "Your team has no trial with this id.")
    trial.command = Commands(worker.policy.path, worker.store.history).for_trial(trial)
    return await in_child_process(
        partial(trial_view, worker.settings.data_dir, trial, zone), worker, caller
    )


async def _unknown_team_message(team: str | None, teams: tuple[str, ...]) -> str | None:
    """What to show for a team that the policy lacks, unless it has requests from before it left."""
    if not team or team in teams:
        return None
    likely = await asyncio.to_thread(closest, team[:256], teams)  # slow among thousands of teams
    return f"There is no team '{team[:256]}'." + (f" Did you mean '{likely}'?" if likely else "")


def _troubles(worker: Worker) -> list[str]:
    policy, found = worker.policy, []
    if policy.problems:
        refused = (
            f"The last edit of the policy was refused, so {policy.current.hash} stays in force."
        )
        found.append("\n".join([refused, *map(str, policy.problems[:10])]))
    if failure := worker.store.failure or worker.pipeline.jobs.failure:
        found.append(f"The store is failing: {failure}")
    return found
