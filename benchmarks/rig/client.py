"""A streaming client with a stopwatch, and open-loop arrivals."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

import aiohttp

T = TypeVar("T")


@dataclass
class Outcome:
    status: int = 0
    ttft_ms: float | None = None
    text: str = ""
    is_whole: bool = False  # it ended with [DONE]
    error: str | None = None  # the code that the client was given
    usage: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)  # the gateway's closing comment


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


def chat(question: str, **fields: Any) -> dict[str, Any]:
    return {"model": "big", "messages": [{"role": "user", "content": question}], **fields}


async def ask(
    http: aiohttp.ClientSession, url: str, body: dict[str, Any], key: str = "none"
) -> Outcome:
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    outcome, started = Outcome(), perf_counter()
    headers = {"authorization": f"Bearer {key}"}
    async with http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as response:
        outcome.status = response.status
        if response.status != 200:
            outcome.error = str((await response.json())["error"]["code"])
            return outcome
        async for line in response.content:
            if line.startswith(b": gateway-timing "):
                outcome.record = json.loads(line.removeprefix(b": gateway-timing "))
            elif line.startswith(b"data: [DONE]"):
                outcome.is_whole = True
            elif line.startswith(b"data: "):
                chunk = json.loads(line[6:])
                outcome.error = chunk.get("error", {}).get("code")
                outcome.usage = chunk.get("usage") or outcome.usage
                outcome.text += "".join(
                    c["delta"].get("content") or "" for c in chunk.get("choices", ())
                )
                if outcome.text and outcome.ttft_ms is None:
                    outcome.ttft_ms = (perf_counter() - started) * 1000
    return outcome


async def arrivals(
    per_second: float, count: int, send: Callable[[int], Awaitable[T]], seed: int = 1
) -> list[T]:
    """Poisson arrivals that do not wait for answers, as real users do not."""
    chance, due, tasks = random.Random(seed), perf_counter(), []
    for number in range(count):
        due += chance.expovariate(per_second)
        await asyncio.sleep(max(0, due - perf_counter()))
        tasks.append(asyncio.ensure_future(send(number)))
    return await asyncio.gather(*tasks)


def ttfts(outcomes: list[Outcome]) -> list[float]:
    """A request that got no token stays in the tail."""
    return [outcome.ttft_ms or float("inf") for outcome in outcomes]
