"""Each kind of backend: how `init` comes to know it, the APIs that it has, and what it refuses."""

import json
from typing import NamedTuple

from tests.support.backend import Reply


def results_follow_their_calls(api, body):
    awaited = set()
    for message in body["messages"] if api != "responses" else ():
        blocks = message.get("content") if isinstance(message.get("content"), list) else []
        given = {message.get("tool_call_id"), *(b.get("tool_use_id") for b in blocks)} - {None}
        if (awaited and not given) or given - awaited:
            return f"the calls {awaited} are followed by the results {given}"
        awaited -= given
        awaited |= {call["id"] for call in message.get("tool_calls") or ()}
        awaited |= {block["id"] for block in blocks if block["type"] == "tool_use"}
    return None


def openai_limits(api, body):
    if api != "chat":
        return None
    if "max_tokens" in body:
        return "max_tokens is not supported"
    return "tools need effort none on Chat" if body.get("reasoning_effort") != "none" else None


def anthropic_limits(api, body):
    roles = [message["role"] for message in body["messages"]]
    if roles[0] != "user" or roles[-1] == "assistant":
        return f"the roles are {roles}"
    if json.dumps(body).count('"cache_control"') > 4:
        return "more than four cache markers"
    unions = [t for t in body["tools"] if t["input_schema"].keys() & {"anyOf", "oneOf", "allOf"}]
    return "a union at the root of a schema" if unions else None


def gemini_limits(api, body):
    if unknown := body.keys() & {"store", "prompt_cache_key", "metadata", "verbosity"}:
        return f"unknown names {unknown}"
    firsts = (m["tool_calls"][0] for m in body["messages"] if m.get("tool_calls"))
    return None if all("extra_content" in call for call in firsts) else "no thought signature"


def one_system_message(api, body):
    """As Qwen's template has it."""
    roles = [message["role"] for message in body["messages"]] if api == "chat" else []
    is_late = "developer" in roles or "system" in roles[1:]
    return "System message must be at the beginning." if is_late else None


def stores_nothing(api, body):
    return "nothing is stored" if body.get("previous_response_id") else None


class Kind(NamedTuple):
    model: str
    apis: str
    limits: tuple
    host: str | None = None  # of a hosted provider
    owned_by: str = "someone"

    def objection(self, api, body):
        checks = (results_follow_their_calls, *self.limits)
        return next(filter(None, (check(api, body) for check in checks)), None)

    def imitate(self, backend):
        """Call it once the provider has set its routes."""
        for api, path in (
            ("responses", "/responses"),
            ("messages", "/messages"),
            ("chat", "/completions"),
        ):
            for end in [end for end in backend.routes if path in end and api not in self.apis]:
                backend.routes[end] = Reply(b"Not Found", status=404)
        backend.routes["/models"] = Reply({"data": [{"id": self.model, "owned_by": self.owned_by}]})
        is_ollama = self.owned_by == "library"
        backend.routes["/api/version"] = Reply({"version": "1"}, status=200 if is_ollama else 404)
        for path in ("/slots", "/metrics"):
            backend.routes[path] = Reply({}, status=404)
        backend.takes_sockets = self.host == "api.openai.com"


ALL, LOCAL = "chat responses messages", (one_system_message, stores_nothing)
KINDS = {
    "openai": Kind("gpt-5.5", "chat responses", (openai_limits,), "api.openai.com"),
    "azure": Kind("gpt-5.5", "chat responses", (openai_limits,), "x.openai.azure.com"),
    "anthropic": Kind("claude-sonnet-5-5", "messages", (anthropic_limits,), "api.anthropic.com"),
    "gemini": Kind("gemini-3-flash", "chat", (gemini_limits,), "generativelanguage.googleapis.com"),
    "deepseek": Kind("deepseek-v4", ALL, (stores_nothing,), "api.deepseek.com"),
    "openrouter": Kind("qwen/qwen3", ALL, (stores_nothing,), "openrouter.ai"),
    "vllm": Kind("qwen3", ALL, LOCAL, owned_by="vllm"),
    "sglang": Kind("qwen3", ALL, LOCAL, owned_by="sglang"),
    "llamacpp": Kind("qwen3", ALL, LOCAL, owned_by="llamacpp"),
    "ollama": Kind("qwen3:8b", ALL, LOCAL, owned_by="library"),
    "generic": Kind("qwen3", "chat", LOCAL),
}
