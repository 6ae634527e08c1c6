"""The worked example: what routing between two real models saves and loses.

    python -m benchmarks.eval_routing [OPTIONS OF gateway eval]

The cases and their expected answers are model-labelled.
"""

import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.rig.processes import llama_server
from gateway.cli.main import main as gateway

CASES = Path(__file__).parent / "cases/everyday.jsonl"


def evaluate(policy: dict, cases: Path, *options: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.yaml")
        path.write_text(yaml.safe_dump({"version": 1, **policy}))
        return gateway(["eval", str(cases), "--policy", str(path), *options])


def main() -> int:
    with llama_server("large") as large, llama_server("small") as small:
        policy = {
            "backends": {
                "large": {"kind": "llamacpp", "url": large.url},
                "small": {"kind": "llamacpp", "url": small.url},
            },
            "models": {"big": {"backend": "large"}, "small": {"backend": "small"}},
            "defaults": {"route": {"simple": "small"}},
        }
        return evaluate(policy, CASES, *sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
