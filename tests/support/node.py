"""Running the scenarios in tests/node."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "node"

needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (FOLDER / "node_modules/openai").exists()),
    reason="needs Node.js, and `npm install` in tests/node",
)


def run_node(gateway, scenario):
    command = ["node", FOLDER / "client.js", f"{gateway.url}/v1", scenario]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=90).stdout
    )
