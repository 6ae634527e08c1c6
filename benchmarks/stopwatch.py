"""The gateway's TTFT against a client's stopwatch, and its decode rate against llama-server's."""

import argparse
import http.client
import json
import sys
import time

from benchmarks.rig.processes import Server, gateway, llama_server
from benchmarks.rig.results import Targets, percentile, print_table


def ask(connection: http.client.HTTPConnection, number: int) -> tuple[float, dict, float]:
    """The stopwatch's milliseconds, the gateway's record, and llama-server's own rate."""
    words = " ".join(f"item {number * 31 + n}" for n in range(1 + number % 5 * 8))
    messages = [{"role": "user", "content": f"{words}\nTell a long story about a lighthouse."}]
    body = {"model": "small", "messages": messages, "max_tokens": 48, "ignore_eos": True}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    started, first, record, rate = time.perf_counter(), None, {}, 0.0
    connection.request("POST", "/v1/chat/completions", content.encode())
    for line in connection.getresponse():
        arrived = time.perf_counter()
        if line.startswith(b": gateway-timing "):
            record = json.loads(line.removeprefix(b": gateway-timing "))
        elif line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            if not first and any(choice["delta"].get("content") for choice in chunk["choices"]):
                first = arrived
            rate = chunk.get("timings", {}).get("predicted_per_second", rate)
    return (first - started) * 1000, record, rate


def measure(served: Server, count: int) -> list[tuple[float, dict, float]]:
    connection = http.client.HTTPConnection("127.0.0.1", served.port)
    ask(connection, count)  # opens the connections
    return [ask(connection, number) for number in range(count)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20)
    count = parser.parse_args().requests
    # One thread, so that the client and the gateway have a core to tell the time on.
    with (
        llama_server("small", "-np", 1, "-t", 1) as llama,
        gateway({"backends": {"main": {"kind": "llamacpp", "url": llama.url}}}) as served,
    ):
        calls = measure(served, count)
    gaps = [abs(ms - record["ttft_ms"]) for ms, record, _ in calls]
    rates = [abs(record["decode_tps"] / rate - 1) for _, record, rate in calls]
    firsts = [ms for ms, *_ in calls]
    print_table(
        ["Difference", "Median", "Largest"],
        [
            [
                f"TTFT ({min(firsts):.0f} to {max(firsts):.0f} ms) from the stopwatch",
                *(f"{percentile(gaps, rank):.2f} ms" for rank in (50, 100)),
            ],
            [
                "Decode rate from llama-server's",
                *(f"{percentile(rates, r):.1%}" for r in (50, 100)),
            ],
        ],
    )
    targets = Targets()
    over = sum(gap > max(2, ms * 0.02) for gap, ms in zip(gaps, firsts, strict=True))
    targets.at_most("requests whose TTFT is out by more than 2 ms and 2%", over, 0)
    targets.at_most("the largest error of a decode rate", max(rates), 0.1)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
