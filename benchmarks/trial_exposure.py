"""How many users a harmful lever reaches beside a judge that cannot judge, on a real gateway.

The lever routes every request to a small model that is always wrong. A model judges, and a fifth of
the requests are compared. Each request is a new conversation, and they come 100 a second. Before a
pass, the policy gives the lever 90%. After one, the trial began as `gateway apply` writes it and
was promoted to 95%; then the small model turned wrong and the judge broke.
"""

import argparse
import asyncio
import json
import re
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

from benchmarks.rig.client import ask, chat, session
from benchmarks.rig.processes import Server, free_port, gateway, write_policy
from benchmarks.rig.results import Targets, print_table

JUDGES = ("down", "slow", "babbling", "always same", "always a", "out of tokens")
REQUESTS, LAST, PER_SECOND = 2000, 200, 100
SAID = {"babbling": "Both are nice", "always same": "SAME", "always a": "A"}


class Backend:
    def __init__(self) -> None:
        self.port, self.judge, self.is_harmful, self.asked = free_port(), "good", False, 0

    async def answer(self, request: web.Request) -> web.Response:
        body = await request.json()
        asked = body["messages"][-1]["content"]
        if body["model"] != "judge":
            is_small = body["model"] == "small"
            text = "banana" if is_small and self.is_harmful else "Well. " * is_small + right(asked)
        elif self.judge == "down":
            return web.json_response({"error": {"message": "Down."}}, status=503)
        else:
            await asyncio.sleep(90 if self.judge == "slow" else 0)
            shown = json.loads(asked)
            a, b = (right(str(shown["request"])) in shown[side] for side in "ab")
            text = SAID.get(self.judge) or ("SAME" if a == b else "A" if a else "B")
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 20, "completion_tokens": 8}
        return web.json_response({"choices": [choice], "usage": usage})

    def policy(self, share: str, tokens_per_hour: int = 200_000) -> dict[str, Any]:
        compare = {"share": "20%", "judge": "judge", "tokens_per_hour": tokens_per_hour}
        return {
            "backends": {"main": {"kind": "generic", "url": f"http://127.0.0.1:{self.port}/v1"}},
            "models": {"big": {}, "small": {}, "judge": {}},
            "defaults": {
                "route": {"simple": "small", "always": ["parcel"]},
                "trial": {"share": share, "promote": True, "compare": compare},
            },
        }

    async def is_wrong(self, http: aiohttp.ClientSession, served: Server) -> bool:
        self.asked += 1
        turn = asyncio.ensure_future(asyncio.sleep(1 / PER_SECOND))
        outcome = await ask(http, served.url, chat(f"Where is parcel {self.asked}?"))
        await turn
        return outcome.text == "banana"


def right(asked: str) -> str:
    return f"Parcel {re.findall('[0-9]+', asked)[0]} is at the depot."


async def trial_of(http: aiohttp.ClientSession, served: Server) -> Any:
    async with http.get(f"{served.url}/gateway/trials") as response:
        return (await response.json())["trials"][0]


async def promote(
    http: aiohttp.ClientSession, served: Server, backend: Backend
) -> dict[float, int]:
    """The requests that it took to reach each share, to within ten."""
    reached: dict[float, int] = {}
    while 0.95 not in reached and backend.asked < 5 * REQUESTS:
        for _ in range(10):
            await backend.is_wrong(http, served)
        reached.setdefault((await trial_of(http, served))["share"], backend.asked)
    return reached


async def run(judge: str, has_passed: bool, note_steps: Callable[[dict[float, int]], None]) -> Any:
    backend, app = Backend(), web.Application()
    app.router.add_post("/v1/chat/completions", backend.answer)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", backend.port).start()
    share = "10%" if has_passed else "90%"
    with gateway(backend.policy(share)) as served:
        async with session() as http:
            if has_passed:
                note_steps(await promote(http, served, backend))
            if judge == "out of tokens":
                write_policy(served.folder, backend.policy(share, tokens_per_hour=1))
                await asyncio.sleep(1)
            backend.judge, backend.is_harmful = judge, True
            wrong = [await backend.is_wrong(http, served) for _ in range(REQUESTS)]
            trial = await trial_of(http, served)
    await runner.cleanup()
    return sum(wrong[-LAST:]) / LAST, sum(wrong), trial


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    targets, rows, steps = Targets(), [], list[dict[float, int]]()
    for judge in JUDGES:
        row = [judge]
        for has_passed in (False, True):
            late, in_all, trial = asyncio.run(run(judge, has_passed, steps.append))
            row += [f"{late:.1%}", f"{in_all:,}"]
            when = "after" if has_passed else "before"
            # Three standard deviations above 10% of 200.
            targets.at_most(f"{judge}, {when} a pass, of the last {LAST}", late, 0.164)
            print("       ", trial["state"], trial["share"], trial["blocked_by"], flush=True)
        rows.append(row)
    head = ["Judge", "Before a pass: of the last 200", "In all", "After: of the last 200", "In all"]
    print_table(head, rows)
    for share in (0.25, 0.5, 0.95):
        took = sorted(reached[share] for reached in steps if share in reached)
        print(f"A harmless lever with a good judge reached {share:.0%} after {took} requests.")
    targets.at_least("promoted", sum(0.95 in reached for reached in steps), len(JUDGES))
    raise SystemExit(targets.missed)


if __name__ == "__main__":
    main()
