"""The demo's simulated models, policy and sample traffic."""

import asyncio
import contextlib
import dataclasses
import random
from datetime import datetime
from importlib.resources import files
from pathlib import Path

import httpx

from gateway.lab.simulator import Behaviour, Simulator
from gateway.policy.compiled import Policy
from gateway.policy.loader import parse_policy
from gateway.settings import Settings

KEYS = ("demo-support", "demo-search", "demo-untuned", "demo-billing")
_ON_TRIAL = ("demo-faq", "demo-legal")

_TRAFFIC_S = 3600
_HANDBOOK = "\n".join(
    f"Section {n} of the handbook explains how we handle orders and returns of kind {n}."
    for n in range(1, 61)
)
_QUESTIONS = (
    "What are your opening hours?",
    "Where is my order?",
    "Thanks, that helped!",
    "Compare the two delivery plans and explain the trade-offs for a shop that ships abroad.",
    "Design a returns process for fragile goods, step by step.",
)


def demo_simulator() -> Simulator:
    big = Behaviour(base_ms=90, decode_tps=150, answer_tokens=90, reasoning_tokens=120, jitter=0.2)
    small = Behaviour(base_ms=30, prefill_ms_per_token=0.05, decode_tps=400, jitter=0.2)
    careful = Behaviour(base_ms=150, decode_tps=400, answer_tokens=12, jitter=0.2)
    models = {
        "careful": careful,
        "quick": dataclasses.replace(careful, base_ms=30),
        "careless": dataclasses.replace(careful, base_ms=30, answer_tokens=4),
        "local": Behaviour(base_ms=40, prefill_ms_per_token=0.5, answer_tokens=8, slots=1),
    }
    return Simulator(
        {"big": big, "small": small, **models, "*": small},
        moderation_ms=120,
        search_ms=180,
        rerank_ms=320,
    )


def demo_policy(simulator_url: str, settings: Settings) -> Policy:
    content = files("gateway.lab").joinpath("demo.yaml").read_bytes()
    policy = parse_policy(content, Path("demo.yaml"), settings, {"SIMULATOR": simulator_url})
    return dataclasses.replace(policy, is_open=True)  # so that a first curl needs no key


async def send_sample_traffic(gateway_url: str) -> None:
    async with httpx.AsyncClient(base_url=gateway_url, trust_env=False, timeout=30) as client:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TRAFFIC_S):
                await asyncio.gather(
                    *(_chat_as(key, client) for key in KEYS),
                    *(_ask(client, key, "careful", 0, 0.05) for key in _ON_TRIAL * 2),
                    *(_ask(client, "demo-documents", "local", n, 0.6) for n in (0, 0, 60, 60, 60)),
                )


async def _ask(client: httpx.AsyncClient, key: str, model: str, lines: int, pause_s: float) -> None:
    """Each question is new, and follows so many lines of a document."""
    while True:
        document = "".join(_HANDBOOK.splitlines(keepends=True)[:lines])
        question = f"Case {random.getrandbits(40)}. {document} {random.choice(_QUESTIONS)}"
        messages = [{"role": "user", "content": question}]
        with contextlib.suppress(httpx.TransportError):
            await client.post(
                "/v1/chat/completions",
                headers={"authorization": f"Bearer {key}"},
                json={"model": model, "messages": messages, "stream": True},
            )
        await asyncio.sleep(random.uniform(0, 2 * pause_s))


async def _chat_as(key: str, client: httpx.AsyncClient) -> None:
    chance = random.Random(key)
    headers = {"authorization": f"Bearer {key}"}
    while True:
        if key == "demo-search":  # this application rewrites the question before it asks
            headers["server-timing"] = f"rewrite;dur={chance.uniform(40, 90):.1f}"
        system = f"Current time: {datetime.now().isoformat(timespec='milliseconds')}\n{_HANDBOOK}"
        messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": chance.choice(_QUESTIONS)},
        ]
        with contextlib.suppress(httpx.TransportError):  # the gateway is starting or stopping
            await client.post(
                "/v1/chat/completions",
                headers=headers,
                json={"model": "big", "messages": messages, "stream": key != "demo-billing"},
            )
        await asyncio.sleep(chance.uniform(0.05, 0.3))
