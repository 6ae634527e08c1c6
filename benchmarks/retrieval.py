"""The folder source: how often its first passage is right, and how fast it is at 100,000."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.rig.client import ask, chat, session, ttfts
from benchmarks.rig.datasets import RETRIEVAL_SETS, rows
from benchmarks.rig.processes import gateway, server
from benchmarks.rig.reranker import reranker
from benchmarks.rig.results import Targets, percentile, print_table

PLAIN_BM25 = {"XQuAD": 0.92, "Product docs": 0.68}
LARGE = 100_000
RERANKED = 10


def policy(folder: str, backend_url: str, rerank_url: str | None = None) -> dict[str, Any]:
    retrieval: dict[str, Any] = {"source": "docs", "timeout": "120s"}
    if rerank_url:
        retrieval |= {"candidates": RERANKED, "rerank": {"backend": "ranker", "timeout": "60s"}}
    return {
        "backends": {"main": {"url": backend_url}, "ranker": {"url": rerank_url or backend_url}},
        "default_backend": "main",
        "sources": {"docs": {"kind": "folder", "path": folder}},
        "rules": [{"match": {"model": "big"}, "retrieval": retrieval}],
    }


async def records(url: str, queries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    async with session() as http:
        return [(await ask(http, url, chat(query["query"]))).record for query in queries]


def quality(
    arguments: argparse.Namespace, backend_url: str, rerank_url: str | None, targets: Targets
) -> None:
    table = []
    for title, name in RETRIEVAL_SETS.items():
        queries = rows(arguments.data / f"retrieval/{name}_queries.jsonl")
        if rerank_url and len(queries) > arguments.sample:
            queries = random.Random(1).sample(queries, arguments.sample)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(arguments.data / f"retrieval/{name}_corpus.jsonl", folder)
            for ranker in dict.fromkeys([None, rerank_url]):
                with gateway(policy(folder, backend_url, ranker)) as proxy:
                    found = asyncio.run(records(proxy.url, queries))
                pairs = list(zip(found, queries, strict=True))
                hits = [
                    sum(bool({*r.get("passages", [])[:k]} & {*q["relevant"]}) for r, q in pairs)
                    / len(pairs)
                    for k in (1, 4)
                ]
                ms = percentile(
                    (r["stages_ms"]["retrieval"] + r["stages_ms"].get("rerank", 0) for r in found),
                    50,
                )
                table.append(
                    [
                        title,
                        len(queries),
                        "yes" if ranker else "no",
                        *(f"{hit:.3f}" for hit in hits),
                        f"{ms:.1f} ms",
                    ]
                )
                if not rerank_url:
                    targets.at_least(f"{title}, hit@1", hits[0], PLAIN_BM25[title])
    print_table(["Set", "Queries", "Rerank", "hit@1", "hit@4", "Time, p50"], table)


async def beside_searches(
    url: str, queries: list[dict[str, Any]]
) -> tuple[list[float], list[float], list[float]]:
    """Search times, and the TTFT of requests that search nothing: alone, and meanwhile."""
    async with session() as http:

        async def bystander(is_over: Any) -> list[float]:
            outcomes = []
            while not is_over():
                outcomes.append(await ask(http, url, chat("Hello", model="other")))
                await asyncio.sleep(0.005)
            return ttfts(outcomes)

        await records(url, queries[:1])  # waits for the index
        deadline = time.monotonic() + 2
        alone = await bystander(lambda: time.monotonic() > deadline)
        searching = asyncio.create_task(records(url, queries))
        meanwhile = await bystander(searching.done)
    return [record["stages_ms"]["retrieval"] for record in searching.result()], alone, meanwhile


def scale(data: Path, backend_url: str, targets: Targets) -> None:
    """Passages of five real sentences each, so that a query's words are common: a hard case."""
    texts = [
        row["text"]
        for name in RETRIEVAL_SETS.values()
        for row in rows(data / f"retrieval/{name}_corpus.jsonl")
    ]
    sentences = [s for text in texts for s in re.split(r"(?<=\.) ", text) if 40 < len(s) < 400]
    queries = [
        q
        for name in RETRIEVAL_SETS.values()
        for q in rows(data / f"retrieval/{name}_queries.jsonl")
    ]
    chance = random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            json.dumps({"id": n, "text": " ".join(chance.sample(sentences, 5))})
            for n in range(LARGE)
        )
        Path(folder, "large.jsonl").write_text("\n".join(lines))
        with gateway(policy(folder, backend_url)) as proxy:
            searches, alone, meanwhile = asyncio.run(beside_searches(proxy.url, queries))
            memory_mb = proxy.memory_mb()
    figures = [
        percentile(searches, 50),
        percentile(searches, 95),
        percentile(alone, 99),
        percentile(meanwhile, 99),
    ]
    print_table(
        [
            "Passages",
            "Search p50",
            "Search p95",
            "Other streams' TTFT p99, alone",
            "Meanwhile",
            "Memory",
        ],
        [[f"{LARGE:,}", *(f"{ms:.1f} ms" for ms in figures), f"{memory_mb:.0f} MB"]],
    )
    targets.at_most("Search p95 over 20 ms", figures[1] / 20, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rerank", metavar="PYTHON", help="a Python with torch and transformers")
    parser.add_argument("--sample", type=int, default=100, help="queries per set when reranking")
    arguments, targets = parser.parse_args(), Targets()
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(
            server([sys.executable, "-m", "benchmarks.rig.instant_backend"], "/")
        )
        ranker = stack.enter_context(reranker(arguments.rerank)) if arguments.rerank else None
        quality(arguments, backend.url, ranker and ranker.url, targets)
        if not ranker:
            scale(arguments.data, backend.url, targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
