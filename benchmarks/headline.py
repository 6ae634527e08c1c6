"""XQuAD's questions on real Ollama, each article in the system prompt under a clock.

Each part saves its answers in `--results` as it goes, and carries on from there when run again.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from benchmarks.rig.client import ask
from benchmarks.rig.datasets import rows
from benchmarks.rig.processes import gateway
from benchmarks.rig.results import Targets, percentile, print_table
from gateway.lab.intervals import mean_difference
from tests.support.ollama import running_ollama

PARTS = ("trial", "fixed-clock", "gateway", "direct")  # the last two are timed
DIRECT_CALLS = 40
JUDGE_PORT = 18431  # fixed, since a trial takes another address for another judge
INSTRUCTION = "Answer the question about this article in a few words."
TRIAL = {
    "levers": ["route"],
    "share": "10%",
    "compare": {
        "share": "100%",
        "judge": {"url": f"http://127.0.0.1:{JUDGE_PORT}/"},
        "tokens_per_hour": 10**8,
    },
}


class Question(NamedTuple):
    number: int
    article: str
    text: str
    answer: str

    def request(self, *, clock_runs: bool) -> dict[str, Any]:
        clock = datetime(2026, 3, 4, 9) + timedelta(seconds=71 * self.number * clock_runs)
        system = f"Current time: {clock}\n{INSTRUCTION}\n\n{self.article}"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": self.text}]
        return {"model": "large", "messages": messages, "temperature": 0, "max_tokens": 32}

    def is_answered_by(self, text: str) -> bool:
        return f" {words(self.answer)} " in f" {words(text)} "


def words(text: str) -> str:
    return " ".join(w for w in re.findall(r"\w+", text.lower()) if w not in ("a", "an", "the"))


def questions_in(data: Path, count: int) -> list[Question]:
    """The first in the file, which has each article's questions together."""
    articles: dict[str, list[str]] = {}
    for row in rows(data / "retrieval/xquad_en_corpus.jsonl"):
        articles.setdefault(row["id"].rpartition("/")[0], []).append(row["text"])
    questions = []
    for number, row in enumerate(rows(data / "retrieval/xquad_en_queries.jsonl")[:count]):
        article = "\n\n".join(articles[row["relevant"][0].rpartition("/")[0]])
        questions.append(Question(number, article, row["query"], row["answer"]))
    return questions


def saved(file: Path) -> dict[int, dict[str, Any]]:
    return {row["number"]: row for row in rows(file)} if file.exists() else {}


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())  # a cold prompt is slow


async def answer_each(url: str, questions: Sequence[Question], file: Path) -> AsyncIterator[None]:
    """Yields after each answer that was not saved before."""
    done = saved(file)
    async with session() as http:
        for question in (q for q in questions if q.number not in done):
            started = perf_counter()
            outcome = await ask(http, url, question.request(clock_runs=file.stem != "fixed-clock"))
            total_ms = (perf_counter() - started) * 1000
            if not outcome.is_whole:
                sys.exit(f"No answer to question {question.number}: {outcome.error}")
            row = {
                "number": question.number,
                "text": outcome.text,
                "ttft_ms": outcome.ttft_ms or total_ms,
                "total_ms": total_ms,
                "levers": outcome.record.get("levers", {}),
            }
            with file.open("a") as out:
                print(json.dumps(row), file=out)
            yield


async def answer_all(url: str, questions: Sequence[Question], file: Path) -> None:
    async for _ in answer_each(url, questions, file):
        pass


async def run_trial(url: str, questions: Sequence[Question], file: Path) -> None:
    """Users ask one at a time, each once the last one's pair is made, until there is a verdict."""
    by_text = {question.text: question for question in questions}

    async def judge(request: web.Request) -> web.Response:
        body = await request.json()
        question = by_text[body["request"]["messages"][-1]["content"]]
        a, b = (question.is_answered_by(body[side]) for side in "ab")
        return web.json_response({"better": "same" if a == b else "a" if a else "b"})

    async def read() -> tuple[dict[str, Any], int]:
        async with session() as http, http.get(f"{url}/gateway/trials") as response:
            (trial,) = (await response.json())["trials"]
        return trial, trial["pairs"] + trial["quality"]["unjudged"] + sum(trial["skipped"].values())

    app = web.Application()
    app.router.add_post("/", judge)
    await (runner := web.AppRunner(app)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", JUDGE_PORT).start()
        trial, settled = await read()
        async for _ in answer_each(url, questions if trial["state"] == "running" else (), file):
            before = settled
            while settled == before and trial["state"] == "running":
                await asyncio.sleep(0.5)
                trial, settled = await read()
            file.with_suffix(".json").write_text(json.dumps(trial))
            if trial["state"] != "running":
                break
    finally:
        await runner.cleanup()


def run(part: str, ollama: str, questions: list[Question], results: Path) -> None:
    file = results / f"{part}.jsonl"
    if part == "direct":
        questions = random.Random(1).sample(questions, min(DIRECT_CALLS, len(questions)))
    if part in ("direct", "fixed-clock"):
        asyncio.run(answer_all(ollama, questions, file))
        return
    levers: dict[str, Any] = {"prefix": {"move_volatile": True}}
    if part == "trial":
        levers |= {"route": {"simple": "small", "always": ["."]}, "trial": TRIAL}
    policy = {
        "backends": {"local": {"kind": "ollama", "url": f"{ollama}/v1"}},
        "models": {"large": {}, "small": {}},
        "rules": [{"name": "articles", **levers}],
    }
    with gateway(policy, env={"GATEWAY_DATA_DIR": str(results.resolve() / part)}) as server:
        asyncio.run((run_trial if part == "trial" else answer_all)(server.url, questions, file))


def summarise(questions: list[Question], results: Path) -> int:
    trial, fixed, through, direct = (saved(results / f"{part}.jsonl") for part in PARTS)
    targets = Targets()

    def correct(answers: dict[int, dict[str, Any]]) -> dict[int, bool]:
        asked = (q for q in questions if q.number in answers)
        return {q.number: q.is_answered_by(answers[q.number]["text"]) for q in asked}

    def times(answers: dict[int, dict[str, Any]], name: str, rank: int) -> float:
        return percentile((row[name] / 1000 for row in answers.values()), rank)

    print(f"{len(questions)} questions on {len({q.article for q in questions})} articles")
    if direct and through:
        columns = [("ttft_ms", 50), ("ttft_ms", 95), ("ttft_ms", 99), ("total_ms", 50)]
        print_table(
            ["", "Timed", "TTFT p50", "TTFT p95", "TTFT p99", "Total p50"],
            [
                [name, len(answers), *(f"{times(answers, *column):.2f} s" for column in columns)]
                for name, answers in (("Direct", direct), ("Through the gateway", through))
            ],
        )
        ratio = times(direct, "ttft_ms", 95) / times(through, "ttft_ms", 95)
        targets.at_least("TTFT p95, times lower", ratio, 10)
    before, after = correct(fixed), correct(through)
    both = sorted(before.keys() & after.keys())
    if gained := mean_difference([after[number] - before[number] for number in both]):
        shares = (f"{fmean(side[number] for number in both):.1%}" for side in (before, after))
        points = (f"{(end or 0) * 100:+.1f}" for end in (gained.value, gained.low, gained.high))
        print("Correct: {} direct, {} through the gateway".format(*shares))
        print("Points gained: {} (95% interval {} to {})".format(*points))
    targets.at_least("Questions answered both ways", len(both), len(questions))
    if trial:
        seen = json.loads((results / "trial.json").read_text())
        reached = sum(row["levers"].get("trial") == "on" for row in trial.values())
        print(f"Trial: {seen['state']} after {seen['pairs']} pairs. {seen['reason']}")
        print(f"The lever reached {reached} of {len(trial)} requests. {seen['quality']}")
        targets.at_least("The trial is stopped", seen["state"] == "stopped", 1)
    return targets.missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, default=Path(".cache/headline"))
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, only the summary"
    )
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    questions = questions_in(arguments.data, arguments.questions)
    arguments.results.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:  # each has a new Ollama, so none warms another's cache
        models = ("large", "small") if part == "trial" else ("large",)
        with (
            tempfile.TemporaryDirectory() as folder,
            running_ollama(Path(folder), models, arguments.threads) as ollama,
        ):
            run(part, ollama, questions, arguments.results)
    sys.exit(bool(summarise(questions, arguments.results)))


if __name__ == "__main__":
    main()
