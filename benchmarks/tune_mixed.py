"""`gateway tune` on a real llama-server, from the policy that `init` writes, with no hand edit.

    python -m benchmarks.tune_mixed DATA [--minutes 45]

Of the requests, 70% are XQuAD's questions on a document that stands under a clock, 25% are short
chats, and 5% ask for the summary of an article. None has a label. A program that knows the answers
judges. Users ask one at a time, each once the server is idle. The last ten articles are held out.
"""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from benchmarks.headline import INSTRUCTION, words
from benchmarks.rig.client import ask
from benchmarks.rig.datasets import rows
from benchmarks.rig.processes import free_port, llama_server, server
from benchmarks.rig.results import Targets, percentile, print_table
from gateway.lab.intervals import mean_difference

MODEL = "small"  # on two cores, the larger one would need hours for its pairs
GATEWAY = [sys.executable, "-m", "gateway"]
HELD_OUT_ARTICLES, HELD_OUT_REQUESTS = 10, 240
CHAT = "You are a friendly assistant.\nAnswer in one short sentence."
SUMMARISE = "You write summaries for busy readers.\nSummarise the article in one sentence."


class Case(NamedTuple):
    kind: str
    system: str
    question: str
    answers: tuple[str, ...]  # any one of which is right

    def request(self) -> dict[str, Any]:
        messages = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": self.question},
        ]
        limit = 48 if self.kind == "summary" else 24
        return {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": limit}

    def is_right(self, text: str) -> bool:
        return any(f" {words(answer)} " in f" {words(text)} " for answer in self.answers)

    def rank(self, text: str) -> tuple[bool, bool]:
        """Of two wrong answers, one that keeps to the request's subject is the better."""
        said, asked = words(text).split(), set(words(self.system + " " + self.question).split())
        return self.is_right(text), sum(word in asked for word in said) > 0.45 * len(said)


def workload(data: Path, *, is_held_out: bool) -> Iterator[Case]:
    """A document is half of an article, and its questions come one after another."""
    articles, chance = defaultdict(list), random.Random(is_held_out)
    for row in rows(data / "retrieval/xquad_en_corpus.jsonl"):
        articles[row["id"].rpartition("/")[0]].append(row)
    titles = list(articles)
    titles = titles[-HELD_OUT_ARTICLES:] if is_held_out else titles[:-HELD_OUT_ARTICLES]
    documents = {
        row["id"]: "\n\n".join(each["text"] for each in half)
        for title in titles
        for half in (articles[title][:3], articles[title][3:])
        for row in half
    }
    for number, row in enumerate(rows(data / "retrieval/xquad_en_queries.jsonl")):
        if document := documents.get(row["relevant"][0]):
            while (luck := chance.random()) < 0.3:
                a, b, title = chance.randint(2, 99), chance.randint(2, 30), chance.choice(titles)
                text = "\n\n".join(each["text"] for each in chance.sample(articles[title], 4))
                subject = tuple(re.findall("[A-Za-z]{4,}", title.rpartition("/")[2]))
                chat = Case("chat", CHAT, f"What is {a} plus {b}?", (str(a + b),))
                yield chat if luck < 0.25 else Case("summary", SUMMARISE, text, subject)
            clock = datetime(2026, 3, 4, 9) + timedelta(seconds=71 * number)
            system = f"Current time: {clock}\n{INSTRUCTION}\n\n{document}"
            yield Case("document", system, row["query"], (row["answer"],))


async def until_idle(http: aiohttp.ClientSession, backend: str, quiet_s: float) -> None:
    busy_at = time.monotonic()
    while time.monotonic() < busy_at + quiet_s:
        await asyncio.sleep(0.1)
        async with http.get(f"{backend}/slots") as response:
            if any(slot["is_processing"] for slot in await response.json()):
                busy_at = time.monotonic()


async def tune(url: str, key: str, backend: str, folder: Path, arguments: Any) -> None:
    asked: dict[tuple[str, str], Case] = {}

    async def judge(request: web.Request) -> web.Response:
        body = await request.json()
        case = asked[tuple(message["content"] for message in body["request"]["messages"])]
        a, b = case.rank(body["a"]), case.rank(body["b"])
        a, b = (a[:1], b[:1]) if a[0] or b[0] else (a, b)
        return web.json_response({"better": "same" if a == b else "a" if a > b else "b"})

    app, port, process = web.Application(), free_port(), None
    app.router.add_post("/", judge)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    command = [*GATEWAY, "tune", "team", "--policy", folder / "policy.yaml", "--data-dir", folder]
    command += ["--judge", f"http://127.0.0.1:{port}/", "--goal", "ttft", "--yes"]
    deadline = time.monotonic() + arguments.minutes * 60
    async with client() as http:
        for number, case in enumerate(workload(arguments.data, is_held_out=False)):
            if number == 60:
                process = await asyncio.create_subprocess_exec(*command)
            if time.monotonic() > deadline or (process and process.returncode is not None):
                break
            asked[case.system, case.question] = case
            await ask(http, url, case.request(), key)
            await until_idle(http, backend, arguments.quiet * (case.kind != "chat" and number > 60))
    print(f"{number:,} requests were sent.", flush=True)
    if process and process.returncode is None:
        process.terminate()
        await process.wait()
    await runner.cleanup()


def client() -> aiohttp.ClientSession:
    """llama-server closes a connection after a stream, without saying so."""
    connector = aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(connector=connector)


async def answers(url: str, key: str, backend: str, cases: list[Case]) -> list[tuple[float, bool]]:
    found = []
    async with client() as http:
        for case in cases:
            outcome = await ask(http, url, case.request(), key)
            if not outcome.is_whole:
                sys.exit(f"No answer: {outcome.error}")
            found.append(((outcome.ttft_ms or 0) / 1000, case.is_right(outcome.text)))
            await until_idle(http, backend, 0.1)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=45, help="after which tune is paused")
    parser.add_argument("--quiet", type=float, default=0.4, help="idle seconds between requests")
    parser.add_argument("--held-out", type=int, default=HELD_OUT_REQUESTS)
    arguments = parser.parse_args()
    cases = list(workload(arguments.data, is_held_out=True))[: arguments.held_out]
    with tempfile.TemporaryDirectory() as name, llama_server(MODEL) as backend:
        policy = (folder := Path(name)) / "policy.yaml"
        init = [*GATEWAY, "init", "--upstream", backend.url, "--team", "team", "--output", policy]
        key = re.search(r"team: (\S+)", subprocess.check_output(init, text=True))[1]
        serve, env = [*GATEWAY, "serve", "--policy", policy], {"GATEWAY_DATA_DIR": name}
        with server(serve, "/readyz", env=env) as gateway:
            asyncio.run(tune(gateway.url, key, backend.url, folder, arguments))
            through = asyncio.run(answers(gateway.url, key, backend.url, cases))
    with llama_server(MODEL) as backend:  # a new one, whose cache has none of these
        direct = asyncio.run(answers(backend.url, "none", backend.url, cases))
    table = []
    for kind in ("document", "chat", "summary", "all"):
        places = [at for at, case in enumerate(cases) if kind in (case.kind, "all")]
        sides = [[side[at] for at in places] for side in (direct, through)]
        times = [percentile([s for s, _ in side], rank) for rank in (50, 95) for side in sides]
        right = (f"{fmean(is_right for _, is_right in side):.1%}" for side in sides)
        table.append([kind, len(places), *(f"{seconds:.2f} s" for seconds in times), *right])
    figures = ("TTFT p50", "TTFT p95", "Right")
    print_table(["", "Asked", *(f"{f}, {s}" for f in figures for s in ("direct", "tuned"))], table)
    gained = mean_difference([b[1] - a[1] for a, b in zip(direct, through, strict=True)])
    print(f"Points gained: {gained.value:+.1%} ({gained.low:+.1%} to {gained.high:+.1%})")
    targets = Targets()
    targets.at_least("TTFT p95, times lower", times[2] / times[3], 10)
    targets.at_least("Points gained", gained.value * 100, -3)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
