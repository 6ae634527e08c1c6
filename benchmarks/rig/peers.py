"""Other proxies, each installed from PyPI into an environment of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from benchmarks.rig.processes import ROOT, Server, free_port, server

REQUIREMENTS = {"litellm": "litellm[proxy]==1.108.22", "vllm-router": "vllm-router==0.1.17"}
# With these, LiteLLM reads the tables that it ships instead of fetching them.
LITELLM_OFFLINE = {
    f"LITELLM_LOCAL_{name}": "True"
    for name in (
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "MODEL_COST_MAP",
        "POLICY_TEMPLATES",
    )
}


def programs_of(name: str) -> Path:
    """The peer's `bin` folder, installed on first use."""
    environment = Path(os.environ.get("BENCHMARK_PEERS") or ROOT / ".cache/peers", name)
    if not (environment / "bin" / name).exists():
        print(f"Installing {REQUIREMENTS[name]} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", REQUIREMENTS[name]], check=True)
    return environment / "bin"


@contextlib.contextmanager
def litellm(
    backend_url: str, key: str, core: int | None, only: str = "", model: str = "big"
) -> Iterator[Server]:
    """`only` is the one API that the backend speaks, if it has no others."""
    route: dict[str, object] = {
        "model": f"openai/{model}",
        "api_base": f"{backend_url}/v1",
        "api_key": "none",
    }
    if only == "messages":
        route |= {"model": f"anthropic/{model}", "api_base": backend_url}
    elif only == "responses":
        route["model"] = f"openai/responses/{model}"
    elif only:
        route["use_chat_completions_api"] = True
    config = {
        "model_list": [{"model_name": model, "litellm_params": route}],
        "general_settings": {"master_key": key},
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config, file)
        file.flush()
        command = [programs_of("litellm") / "litellm", "--config", file.name, "--host", "127.0.0.1"]
        env = LITELLM_OFFLINE | {"LITELLM_LOG": "ERROR", "LITELLM_TELEMETRY": "False"}
        if only == "chat":
            env["LITELLM_USE_CHAT_COMPLETIONS_URL_FOR_ANTHROPIC_MESSAGES"] = "true"
        with server(command, "/health/liveliness", env=env, core=core) as started:
            yield started


def vllm_router(
    backend_urls: Sequence[str], core: int | None = None, policy: str = "round_robin"
) -> contextlib.AbstractContextManager[Server]:
    options = f"--host 127.0.0.1 --policy {policy} --log-level error --prometheus-host 127.0.0.1"
    command = [programs_of("vllm-router") / "vllm-router", *options.split()]
    command += ["--prometheus-port", str(free_port()), "--worker-urls", *backend_urls]
    return server(command, "/health", core=core)
