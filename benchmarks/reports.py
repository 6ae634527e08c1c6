"""How long a report takes over millions of records, how exact it is, and what streams notice."""

import argparse
import asyncio
import gc
import json
import math
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

import httpx
import uvloop

from benchmarks.rig.history import TEAMS, fill
from benchmarks.rig.instant_backend import CHUNKS
from benchmarks.rig.load import KEY, body, policy
from benchmarks.rig.processes import server
from benchmarks.rig.raw_client import Connection, encode_request
from benchmarks.rig.results import Targets, percentile, print_table

ADMIN = {"authorization": "Bearer admin"}
# Records, the seconds that they cover, the periods asked for, and the seconds allowed.
SIZES = {
    1_000_000: (23 * 3600, ("1d6h", "12h"), 2),
    10_000_000: (29 * 86400, ("30d", "14d"), 5),
}


async def stream_ms(port: int, until: asyncio.Future[object]) -> list[float]:
    """The time of each whole streamed reply, one after another."""
    connection, times = await Connection.open(port), []
    while not until.done():
        request, started = encode_request(body(len(times), 2000), KEY), time.perf_counter()
        await connection.ask(request, CHUNKS)
        times.append((time.perf_counter() - started) * 1000)
        await asyncio.sleep(0.005)
    connection.close()
    return times


async def measure(
    port: int, periods: tuple[str, ...]
) -> tuple[float, list[float], list[float], dict]:
    """The slowest report's seconds, streams without and with reports, and the widest report."""
    seconds, answers = [], {}

    async def ask_for_reports() -> None:
        for since in periods * 3:
            started = time.perf_counter()
            answer = await client.get("/gateway/report", params={"since": since})
            seconds.append(time.perf_counter() - started)
            answers[since] = answer.raise_for_status()

    options = {"headers": ADMIN, "trust_env": False, "timeout": 60}
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **options) as client:
        quiet = await stream_ms(port, asyncio.ensure_future(asyncio.sleep(4)))
        busy = await stream_ms(port, asyncio.ensure_future(ask_for_reports()))
    return max(seconds), quiet, busy, answers[periods[0]].json()


def largest_error(folder: Path, report: dict) -> float:
    """Against one team's exact percentiles, worked out from every one of its records."""
    team = next(team for team in report["teams"] if team["team"] == TEAMS[0])
    figures = {"total_ms": team["total_ms"], "stages_ms.prefill": team["stages_ms"]["prefill"]}
    paths = ", ".join(f"body ->> '$.{path}'" for path in figures)
    db = sqlite3.connect(folder / "gateway.sqlite3")
    sql = f"SELECT {paths} FROM records NOT INDEXED WHERE team = ? AND at >= ?"
    rows = db.execute(sql, (TEAMS[0], report["since"])).fetchall()
    db.close()
    assert len(rows) == team["requests"], (len(rows), team["requests"])
    return max(
        abs(spread[f"p{rank}"] / values[math.ceil(len(values) * rank / 100) - 1] - 1)
        for spread, values in zip(
            figures.values(), map(sorted, zip(*rows, strict=True)), strict=True
        )
        for rank in (50, 95, 99)
    )


def run(folder: Path, count: int, backend_url: str, targets: Targets) -> list[str]:
    covered_s, periods, allowed_s = SIZES[count]
    for done in fill(folder, count, covered_s):
        print(f"\r{done:,} records", end="", file=sys.stderr)
        gc.collect()
    path = folder / "policy.json"
    path.write_text(json.dumps({"version": 1, "admin_keys": "admin", **policy(backend_url)}))
    env = {"GATEWAY_DATA_DIR": str(folder), "GATEWAY_MAX_RECORDS": str(2 * count)}
    command = [sys.executable, "-m", "gateway", "serve", "--policy", path]
    with server(command, "/readyz", env=env) as served:
        seconds, quiet, busy, report = uvloop.run(measure(served.port, periods))
    read, error = sum(team["requests"] for team in report["teams"]), largest_error(folder, report)
    targets.at_least("records in the report", read, count)
    targets.at_most("seconds for the slowest report", seconds, allowed_s)
    targets.at_most("the largest error of a percentile", error, 0.01)
    targets.at_most(
        "a stream's p99, with reports over without", percentile(busy, 99) / percentile(quiet, 99), 2
    )
    streams = (f"{percentile(t, 50):.1f} / {percentile(t, 99):.1f} ms" for t in (quiet, busy))
    return [f"{count:,}", f"{seconds:.2f} s", f"{error:.2%}", *streams]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", choices=SIZES, default=[1_000_000])
    parser.add_argument("--keep", type=Path, help="a folder in which the stores stay for next time")
    arguments = parser.parse_args()
    gc.disable()  # a pause in this client would pass for one in the gateway
    targets = Targets()
    with (
        tempfile.TemporaryDirectory() as scratch,
        server([sys.executable, "-m", "benchmarks.rig.instant_backend"], "/") as backend,
    ):
        folder = arguments.keep or Path(scratch)
        rows = [run(folder / str(n), n, backend.url, targets) for n in arguments.records]
    head = [
        "Records",
        "Slowest of 6 reports",
        "Largest error",
        "Streams p50 / p99",
        "During reports",
    ]
    print_table(head, rows)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
