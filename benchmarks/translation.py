"""What a translated request and chunk cost, beside plain ones, with a backend that answers at once.

A plain request is the same conversation in the backend's own API, so both get the same stream.
With --litellm, the translations are compared with LiteLLM's instead.
"""

import argparse
import contextlib
import json
import sys
from statistics import median
from typing import Any, NamedTuple

import uvloop

from benchmarks.rig import load, peers
from benchmarks.rig.comparison import Turns, in_turns
from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.raw_client import encode_request
from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.stream_shapes import SHAPES

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TARGET_OVER_PLAIN = 3
TARGET_OVER_LITELLM = 1 / 10
LITELLM_STREAMS = 20  # few enough that LiteLLM keeps up with them on its core
TOOLS, TOOL_CALLS = 30, 120  # of the large request, which comes to about 200 KB

Json = dict[str, Any]


class Row(NamedTuple):
    title: str
    path: str  # that the client calls
    shape: str  # of the backend's stream


# By the API that the backend speaks.
ROWS = {
    "chat": [
        Row("Responses on Chat", RESPONSES, "plain"),
        Row("Messages on Chat", MESSAGES, "plain"),
    ],
    "messages": [
        Row("Responses on Anthropic", RESPONSES, "messages"),
        Row("Chat on Anthropic", CHAT, "messages"),
    ],
    "responses": [
        Row("Chat on Responses", CHAT, "responses"),
        Row("Messages on Responses", MESSAGES, "responses"),
    ],
}


def agent_body(path: str, number: int) -> Json:
    """A coding agent's request, late in its task."""
    system, task = "You are a careful engineer. " * 200, f"Fix the failure in build {number}."
    turns = [{"role": "user", "content": task}]
    for step in range(TOOL_CALLS):
        turns += _tool_round(path, step)
    tools = [_tool(path, n) for n in range(TOOLS)]
    body = {"model": "big", "stream": True, "tools": tools}
    if path == CHAT:
        return body | {"messages": [{"role": "system", "content": system}, *turns]}
    if path == RESPONSES:
        return body | {"instructions": system, "input": turns}
    return body | {"system": system, "messages": turns, "max_tokens": 1000}


def _tool(path: str, number: int) -> Json:
    fields = {name: {"type": "string", "description": f"The {name}. " * 6} for name in "abcd"}
    schema = {"type": "object", "properties": fields, "required": ["a"]}
    heading = {"name": f"tool_{number}", "description": "Reads a part of the project. " * 15}
    if path == MESSAGES:
        return heading | {"input_schema": schema}
    function = heading | {"parameters": schema}
    return {"type": "function"} | ({"function": function} if path == CHAT else function)


def _tool_round(path: str, step: int) -> list[Json]:
    """The model says something and calls a tool, and the tool's result comes back."""
    call_id, name, said = f"call_{step}", f"tool_{step % TOOLS}", f"Next I will read file {step}."
    given, result = {"a": f"src/part_{step}.py"}, f"    total += prices[{step}] * count\n" * 30
    function = {"name": name, "arguments": json.dumps(given)}
    if path == CHAT:
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": said, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    if path == RESPONSES:
        return [
            {"role": "assistant", "content": [{"type": "output_text", "text": said}]},
            {"type": "function_call", "call_id": call_id, **function},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    use = {"type": "tool_use", "id": call_id, "name": name, "input": given}
    outcome = {"type": "tool_result", "tool_use_id": call_id, "content": result}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
        {"role": "user", "content": [outcome]},
    ]


def policy_for(api: str, backend: Server) -> Json:
    policy = load.policy(backend.url)
    policy["backends"]["main"] |= {"kind": "anthropic"} if api == "messages" else {"apis": api}
    return policy


# Beside plain requests


async def cpu_costs(pair: tuple[Server, Server], row: Row, rounds: int) -> dict[str, Turns]:
    """The first gateway gets the plain requests, and the second those to translate."""
    paths = (SHAPES[row.shape].path, row.path)

    async def per_request(supplies: list[list[bytes]], clients: int) -> Turns:
        async def measure(proxy: Server) -> float:
            return (await load.saturate(proxy, supplies[pair.index(proxy)], 0.5, clients))[1]

        for proxy in pair:
            await measure(proxy)  # warm up
        return await in_turns(pair, rounds, measure)

    async def per_chunk(proxy: Server) -> float:
        await proxy.at_rest()
        side = pair.index(proxy)
        streams, request_us = load.FLOWING_STREAMS, median(small[side])
        return await load.cpu_us_per_chunk(proxy, streams, request_us, row.shape, paths[side])

    small = await per_request([load.requests(4000, path=path) for path in paths], load.CLIENTS)
    agents = [[encode_request(agent_body(p, n), load.KEY, p) for n in range(50)] for p in paths]
    large = await per_request(agents, 4)
    chunks = await in_turns(pair, rounds // 2, per_chunk)  # a turn takes three seconds
    return {"2 KB request": small, "200 KB request": large, "chunk": chunks}


def beside_plain(apis: list[str], backend: Server, core: int, rounds: int) -> int:
    table, targets = [], Targets()
    for api in apis:
        policy = policy_for(api, backend)
        with gateway(policy, core=core) as plain, gateway(policy, core=core) as translating:
            for row in ROWS[api]:
                for what, turns in uvloop.run(cpu_costs((plain, translating), row, rounds)).items():
                    table.append([row.title, what, *turns.cells()])
                    ratio = median(turns.ratios)
                    targets.at_most(f"{row.title}, {what} over plain", ratio, TARGET_OVER_PLAIN)
    print_table(["Client and backend", "CPU per", "Plain", "Translated", "Ratio"], table)
    return targets.missed


# Beside LiteLLM


async def one_round(proxy: Server, backend: Server, row: Row) -> tuple[float, float]:
    """The added TTFT in milliseconds, and the CPU for each chunk in microseconds."""
    supply = load.requests(2000, path=row.path)
    direct = await load.median_ttft_ms(backend.port, load.requests(2000, shape=row.shape), 0.3)
    through = await load.median_ttft_ms(proxy.port, supply, 1)
    _, request_us = await load.saturate(proxy, supply, 1, LITELLM_STREAMS)
    await proxy.at_rest()
    chunk_us = await load.cpu_us_per_chunk(proxy, LITELLM_STREAMS, request_us, row.shape, row.path)
    await proxy.at_rest()
    return through - direct, chunk_us


async def median_costs(
    proxies: list[Server], backend: Server, row: Row, rounds: int
) -> list[float]:
    """Both figures of each proxy. They take turns, so that noise does not fall on one."""
    for proxy in proxies:
        await load.saturate(proxy, load.requests(100, path=row.path), 1, 2)  # warm up
    results = [
        [figure for proxy in proxies for figure in await one_round(proxy, backend, row)]
        for _ in range(rounds)
    ]
    return list(map(median, zip(*results, strict=True)))


def beside_litellm(apis: list[str], backend: Server, core: int, rounds: int) -> int:
    table, targets = [], Targets()
    for api in apis:
        policy = policy_for(api, backend) | {"rules": []}  # LiteLLM has no levers to apply
        with contextlib.ExitStack() as stack:
            proxies = [
                stack.enter_context(gateway(policy, core=core)),
                stack.enter_context(peers.litellm(backend.url, load.KEY, core, only=api)),
            ]
            for row in ROWS[api]:
                figures = uvloop.run(median_costs(proxies, backend, row, rounds))
                our_ms, our_us, their_ms, their_us = figures
                ttft = [f"{our_ms:.2f} ms", f"{their_ms:.1f} ms"]
                table.append([row.title, *ttft, f"{our_us:.0f} µs", f"{their_us:,.0f} µs"])
                for what, ratio in (("TTFT", our_ms / their_ms), ("CPU", our_us / their_us)):
                    title = f"{row.title}, {what} over LiteLLM's"
                    targets.at_most(title, ratio, TARGET_OVER_LITELLM)
    print_table(["Client and backend", "Added TTFT", "LiteLLM", "CPU per chunk", "LiteLLM"], table)
    return targets.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--litellm", action="store_true", help="compare with LiteLLM instead")
    arguments = parser.parse_args()
    compare = beside_litellm if arguments.litellm else beside_plain
    with load.instant_backend() as (backend, core):
        return compare(arguments.backends, backend, core, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
