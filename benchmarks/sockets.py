"""A tool loop through a slow link, over a WebSocket and over HTTP, and idle sockets' memory.

The backend answers at once, so all of the time is outside the model. The link lies between the
client and the gateway. It delays each direction by half of its round trip, and loses nothing.
"""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
import uvloop

from benchmarks.rig import load
from benchmarks.rig.processes import Server, gateway
from benchmarks.rig.results import Targets, print_table
from benchmarks.translation import RESPONSES, agent_body
from gateway.http.sockets import allow_all_files

STEPS = 30
ROUND_TRIP_S = 0.05
BYTES_PER_S = 10_000_000 / 8
IDLE_SOCKETS = 5000
AUTHORIZATION = {"authorization": f"Bearer {load.KEY}"}

Json = dict[str, Any]


class Link:
    def __init__(self, port: int, one_way_s: float) -> None:
        self.carried = {"up": 0, "down": 0}
        self._port, self._one_way_s = port, one_way_s

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        async with await asyncio.start_server(self._join, "127.0.0.1", 0) as server:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{RESPONSES}"

    async def _join(self, near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        far_in, far_out = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.suppress(asyncio.CancelledError):  # the measurement is over
            await asyncio.gather(
                self._carry("up", near_in, far_out), self._carry("down", far_in, near_out)
            )

    async def _carry(
        self, way: str, source: asyncio.StreamReader, to: asyncio.StreamWriter
    ) -> None:
        loop, free_at = asyncio.get_running_loop(), 0.0
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (piece := await on_the_way.get())[1]:
                await asyncio.sleep(piece[0] - loop.time())
                to.write(piece[1])
            to.close()

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(ConnectionError):
            while data := await source.read(65536):
                self.carried[way] += len(data)
                free_at = max(free_at, loop.time()) + len(data) / BYTES_PER_S
                on_the_way.put_nowait((free_at + self._one_way_s, data))
        on_the_way.put_nowait((0, b""))
        await delivering


def next_input(step: int) -> list[Json]:
    return [{"role": "user", "content": f"    total += prices[{step}] * count\n" * 30}]


async def over_http(session: aiohttp.ClientSession, url: str) -> None:
    body = agent_body(RESPONSES, 0) | {"store": False}
    for step in range(STEPS):
        async with session.post(url, json=body, raise_for_status=True) as reply:
            last = json.loads((await reply.read()).rpartition(b"data: ")[2])
        body["input"] += last["response"]["output"] + next_input(step)


async def over_a_socket(session: aiohttp.ClientSession, url: str, compress: int = 0) -> None:
    async with session.ws_connect(url, compress=compress) as socket:
        await take_steps(socket, agent_body(RESPONSES, 0), STEPS)


async def take_steps(socket: aiohttp.ClientWebSocketResponse, body: Json, steps: int) -> None:
    """As Codex does, it sends its instructions and tools again with every step."""
    event = body | {"type": "response.create", "store": False}
    for step in range(steps):
        await socket.send_json(event)
        while (last := await socket.receive_json())["type"] != "response.completed":
            if last["type"] in ("error", "response.failed"):
                sys.exit(f"Step {step} failed: {last}")
        event |= {"previous_response_id": last["response"]["id"], "input": next_input(step)}


async def compare(proxy: Server, round_trip_s: float, targets: Targets) -> list[list[str]]:
    rows, seconds = [], []
    compressed = partial(over_a_socket, compress=15)  # as Codex and OpenAI's SDK offer
    clients = {"HTTP": over_http, "WebSocket": over_a_socket, "Compressed WebSocket": compressed}
    for name, loop in clients.items():
        times = []
        for _ in range(2):
            link = Link(proxy.port, round_trip_s / 2)
            async with (
                link.listening() as url,
                aiohttp.ClientSession(headers=AUTHORIZATION) as http,
            ):
                started = perf_counter()
                await loop(http, url)
                times.append(perf_counter() - started)
        seconds.append(median(times))
        sizes = [f"{size / 1000:,.0f} KB" for size in link.carried.values()]
        rows.append([f"{round_trip_s * 1000:.0f} ms", name, f"{seconds[-1]:.2f} s", *sizes])
    title = f"Time over HTTP's, with a round trip of {round_trip_s * 1000:.0f} ms"
    targets.at_most(title, seconds[-1] / seconds[0], 0.5)
    return rows


async def idle_kb(proxy: Server) -> float:
    """Each socket has had one answer to a 2 KB prompt, and so holds a conversation."""
    connector, body = aiohttp.TCPConnector(limit=0), {"model": "big", "input": "word " * 400}
    async with aiohttp.ClientSession(headers=AUTHORIZATION, connector=connector) as http:
        before, sockets = proxy.memory_mb(), []
        for _ in range(IDLE_SOCKETS):
            sockets.append(await http.ws_connect(proxy.url + RESPONSES, compress=15))
            await take_steps(sockets[-1], body, 1)
        await proxy.at_rest()
        return (proxy.memory_mb() - before) * 1024 / len(sockets)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    allow_all_files()
    targets = Targets()
    with load.instant_backend() as (backend, core):
        policy = load.policy(backend.url)
        policy["backends"]["main"]["apis"] = "chat"
        with gateway(policy, core=core) as proxy:
            rows = uvloop.run(compare(proxy, ROUND_TRIP_S, targets))
        print_table(["Round trip", "Client", f"{STEPS} steps", "Sent", "Received"], rows)
        with gateway(policy, core=core) as proxy:
            targets.at_most("KB for each idle socket", uvloop.run(idle_kb(proxy)), 100)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
