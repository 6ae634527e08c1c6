"""`gateway demo`, left to run until its trials have their verdicts."""

import subprocess
import time

from tests.support.gateway import eventually
from tests.support.process import gateway_process


def test_the_demo_says_that_it_is_simulated_and_has_traffic_to_report(tmp_path):
    with gateway_process("demo", data_dir=tmp_path, stdout=subprocess.PIPE) as demo:
        assert demo.chat("What is your name?").headers["x-gateway-model"] == "small"
        eventually(lambda: len(demo.report()) == 8, timeout=20)

        def verdicts():
            time.sleep(0.25)
            trials = demo.get("/gateway/trials", "none").json()["trials"]
            return sorted(trial["state"] for trial in trials) == ["passed", "stopped"]

        eventually(verdicts, timeout=90)
        short = demo.report()["simulated-documents"]["by_length"]["short"]
        assert short["scheduled_ttft_ms"]["p95"] < short["estimated_unscheduled_ttft_ms"]["p95"]
        # The search takes 180 ms, but uvloop's timers can fire up to a millisecond early.
        assert demo.report()["simulated-search"]["stages_ms"]["retrieval"]["p50"] > 170
        assert b"simulated" in demo.process.stdout.readline() + demo.process.stdout.readline()
