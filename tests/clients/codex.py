"""Running Codex CLI against a gateway."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

CODEX = Path(__file__).parent / "node_modules/.bin/codex"
QUESTION = "Tell me carefully what the weather is in my four cities."
# What Codex sends beyond the SDK's types. It gives every item an id of its own making.
OWN_FIELDS = ("id", "status", "client_metadata", "external_web_access", "search_content_types")
CONFIG = """
model = "{model}"
model_provider = "gateway"
model_reasoning_effort = "high"
developer_instructions = "Current time: 2026-03-04T09:15:07" # a line for the prefix lever to move
{more}

[model_providers.gateway]
name = "Latency Gateway"
base_url = "{url}/v1"
env_key = "TEAM_KEY"
supports_websockets = {websockets}
request_max_retries = 0
stream_max_retries = 0
"""


def is_isolated():
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    return os.environ.get("GATEWAY_TEST_ISOLATED") == "1" and up == ["lo"]


needs_isolation = pytest.mark.skipif(
    not is_isolated(), reason="Codex runs only in the network namespace of scripts/test-clients"
)


def run_codex(gateway, folder, model, websockets=False, timeout_s=90):
    """Its events. It gets an empty environment, a new home, and its own read-only sandbox."""
    home, project = folder / "home", folder / "project"
    (home / ".codex").mkdir(parents=True)
    project.mkdir()
    # Codex offers OpenAI's own web search unasked, which no other backend can run.
    more = "" if model.startswith("gpt") else 'web_search = "disabled"'
    config = CONFIG.format(
        model=model, more=more, url=gateway.url, websockets=json.dumps(websockets)
    )
    (home / ".codex/config.toml").write_text(config)
    path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    command = ["env", "-i", f"HOME={home}", f"PATH={path}", f"TEAM_KEY={gateway.key}", CODEX]
    command += ["exec", "--json", "--skip-git-repo-check", "--sandbox", "read-only", QUESTION]
    done = subprocess.run(
        command, cwd=project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=timeout_s
    )
    return list(map(json.loads, done.stdout.splitlines()))


def final_answer(events):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    errors = [item["message"] for item in items if item["type"] == "error"]
    assert [text for text in errors if not text.startswith("Model metadata for")] == []
    assert events[-1]["type"] == "turn.completed", events[-1]
    return items[-1].get("text")
