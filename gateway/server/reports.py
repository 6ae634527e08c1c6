"""The routes that read records, reports and metrics. A team sees its own, and an admin all."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Receive, Scope, Send

from gateway.errors import GatewayError, bad_field
from gateway.policy.compiled import Caller
from gateway.records.record import decode_record, encode_record
from gateway.reports import requests
from gateway.reports.formats import FORMATS, file_name, report_file
from gateway.reports.packing import PackedList, PackedText
from gateway.reports.reading import PARAMETERS, Period, PeriodError, parse_period
from gateway.reports.summary import ReportSources
from gateway.runtime.fairness import NO_TEAM
from gateway.server.trials import trials_for
from gateway.server.worker import CurrentCaller, CurrentWorker, Worker, team_shown_to
from gateway.telemetry.trial_metrics import trial_metrics

T = TypeVar("T")

router = APIRouter()

PAGE_HEADERS = {
    # Inline styles give the bars their widths. No script runs but the dashboard's own file.
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self';"
    " img-src 'self'; style-src 'self' 'unsafe-inline'; form-action 'none'; base-uri 'none';"
    " frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
PRIVATE = {"cache-control": "no-store"}
_REPORT_PARAMETERS = (*PARAMETERS, "team", "format")


class PackedResponse(Response):
    """Sends its text a piece at a time, so that other requests are served in between."""

    def __init__(self, text: PackedText, headers: dict[str, str], media_type: str) -> None:
        super().__init__(None, 200, headers | {"content-length": str(text.size)}, media_type)
        self._text = text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        unsent = self._text.size
        for piece in self._text.unpacked():
            unsent -= len(piece)
            await send({"type": "http.response.body", "body": piece, "more_body": unsent > 0})
            await asyncio.sleep(0)


async def _period(request: Request) -> Period:
    try:
        return parse_period(*map(request.query_params.get, PARAMETERS))
    except PeriodError as error:
        raise bad_field(error.parameter, error.problem) from None


AskedPeriod = Annotated[Period, Depends(_period)]


@router.get("/gateway/requests")
async def list_requests(request: Request, worker: CurrentWorker, caller: CurrentCaller) -> Response:
    _check_parameters(request, requests.PARAMETERS)
    records, next_until = await search(request.query_params, worker, caller)
    found = [msgspec.Raw(encode_record(record)) for record in records]
    body = msgspec.json.encode({"requests": found, "next_until": next_until})
    return Response(body, headers=PRIVATE, media_type="application/json")


async def search(asked: Mapping[str, str | None], worker: Worker, caller: Caller) -> requests.Found:
    team = team_shown_to(caller, asked.get("team"), "requests")
    try:
        query, limit = requests.parse_search(asked, team)
    except PeriodError as error:
        raise bad_field(error.parameter, error.problem) from None
    find = partial(requests.find_requests, worker.store.history, query, limit)
    return await in_child_process(find, worker, caller)


def _check_parameters(request: Request, known: tuple[str, ...]) -> None:
    for name in (asked := request.query_params):
        if name not in known:
            raise bad_field(name[:64], f"is not one of {', '.join(known)}")
        if len(set(asked.getlist(name))) > 1:
            raise bad_field(name, "is given more than once")


@router.get("/gateway/requests/{request_id}")
async def request_timeline(
    request_id: str, worker: CurrentWorker, caller: CurrentCaller
) -> Response:
    return Response(await own_record(worker, caller, request_id), media_type="application/json")


@router.get("/gateway/report")
async def report(
    request: Request, worker: CurrentWorker, caller: CurrentCaller, period: AskedPeriod
) -> Response:
    asked = request.query_params
    _check_parameters(request, _REPORT_PARAMETERS)
    team, form = asked.get("team"), (asked.get("format") or "json").lower()
    if form not in FORMATS:
        raise bad_field("format", f"must be one of {', '.join(FORMATS)}")
    content = await read_history(partial(report_file, form=form), worker, caller, period, team)
    name = file_name(period, team if caller.is_admin else caller.team, FORMATS[form].extension)
    disposition = "attachment" if form == "csv" else "inline"
    headers = PAGE_HEADERS | PRIVATE | {"content-disposition": f'{disposition}; filename="{name}"'}
    return PackedResponse(content, headers, FORMATS[form].media_type)


@router.get("/metrics")
async def metrics(worker: CurrentWorker, caller: CurrentCaller) -> Response:
    if not caller.is_admin:
        raise GatewayError(403, "admin_key_required", "Only an admin key reads the metrics.")
    text = await worker.metrics.exposition(worker.policy)
    text += await trial_metrics(worker.ledger.runs())
    return Response(text, media_type="text/plain; version=0.0.4")


async def own_record(worker: Worker, caller: Caller, request_id: str) -> bytes:
    found = await worker.store.record(request_id)
    if found is None or not (caller.is_admin or decode_record(found).team == caller.team):
        raise GatewayError(404, "request_not_found", "Your team has no request with this id.")
    return found


async def read_history(
    build: Callable[[ReportSources, Period, str | None], T],
    worker: Worker,
    caller: Caller,
    period: Period,
    team: str | None,
) -> T:
    """Run `build` in a child process, on what the caller is allowed to see."""
    shown = team_shown_to(caller, team, "report")
    trials = await PackedList.of(await trials_for(worker, caller, shown))
    sources = ReportSources(worker.store.history, worker.policy.path, trials)
    return await in_child_process(partial(build, sources, period, shown), worker, caller)


async def in_child_process(work: Callable[[], T], worker: Worker, caller: Caller) -> T:
    """Run `work` in a child process. Teams take turns at these."""
    reader = caller.team or NO_TEAM  # admins share one queue
    if worker.store.has_too_many_readers(reader):
        message = "Too many reports are being made for your key. Try again in a moment."
        raise GatewayError(429, "too_many_reports", message, headers=[(b"retry-after", b"1")])
    return await worker.store.read(work, reader)
