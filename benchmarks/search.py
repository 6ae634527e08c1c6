"""How long `GET /gateway/requests` takes among ten million records in SQLite.

The records cover 30 days, 20 teams, 100,000 users and 40 keys. One in 200 has failed.
"""

import argparse
import contextlib
import math
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.rig.processes import gateway
from benchmarks.rig.results import Targets, print_table
from gateway.records.search import user_hash
from gateway.store.sqlite.database import connect
from gateway.store.sqlite.search import summarise_blocks

SPAN_S = 29 * 86400
SEARCHES = {
    "The newest": "",
    "An hour three weeks ago": "since=505h&until=504h",
    "A key that was used once": "key=leaked",
    "A user with one request": "user=ada",
    "A label that no request has": "label=none",
    "Failures": "status=5xx",
    "A status that no request has": "status=418",
    "Slower than all but one": "slower_than=1m",
    "Failures of one key that never failed": "status=5xx&key=key-0",
}
_FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count),
made AS (SELECT n, printf('req_%027x', n) AS id, :start + n * :step AS at, 't' || (n % 20) AS team,
    (n / 20) % 200 = 1 AS failed FROM numbers)
INSERT INTO records (id, at, team, body) SELECT id, at, team, printf(
    '{"version":1,"id":"%s","at":%.3f,"route":"/v1/chat/completions","policy":"p","team":"%s",'
    || '"key":"%s","user":"%s","model":"big","status":%d,"outcome":"%s","total_ms":%d}',
    id, at, team, iif(n = 1000, 'leaked', 'key-' || (n % 40)),
    iif(n = 2000, :ada, printf('%016x', n * 7919 % 100000)), iif(failed, 502, 200),
    iif(failed, 'error', 'ok'), iif(n = 3000, 90000, 200 + n * 31 % 5000)) FROM made
"""


def fill(folder: Path, count: int) -> None:
    with contextlib.closing(connect(folder / "gateway.sqlite3")) as db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("PRAGMA cache_size = -500000")
        span = {"start": time.time() - SPAN_S, "step": SPAN_S / count}
        with db:
            db.execute(_FILL, span | {"count": count, "ada": user_hash("ada")})
            db.execute("UPDATE rolled_up SET seq = ?", [count])  # a search reads no rollup
        summarise_blocks(db, math.inf)
        db.execute("PRAGMA journal_mode = WAL")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    count, targets, rows = parser.parse_args().records, Targets(), []
    policy = {"backends": {"main": {"url": "http://127.0.0.1:9"}}, "teams": {"t0": {"keys": "k"}}}
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder), count)
        with (
            gateway(policy, env={"GATEWAY_DATA_DIR": folder}) as server,
            httpx.Client(headers={"api-key": "k"}, timeout=30, trust_env=False) as client,
        ):
            for name, query in SEARCHES.items():
                reply = client.get(f"{server.url}/gateway/requests?{query}").raise_for_status()
                found, seconds = reply.json()["requests"], reply.elapsed.total_seconds()
                if any(record["team"] != "t0" for record in found):
                    sys.exit("A search showed another team's record.")
                rows.append([name, len(found), f"{seconds:.2f} s"])
                targets.at_most(name, seconds, 1)
    print_table(["Search", "Found", "Time"], rows)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
