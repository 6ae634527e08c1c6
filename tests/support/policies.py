"""Policies for tests, and planning a request against one without a server."""

from pathlib import Path

import yaml

from gateway.policy.loader import parse_policy
from gateway.proxy.planner import Planner
from gateway.records.record import new_record
from gateway.records.timeline import Timeline
from gateway.settings import Settings
from gateway.wire.apis import DIALECTS
from tests.support.gateway import REQUESTS

BACKEND_KEY = "backend-secret-key"


def policy_text(url="http://127.0.0.1:9", levers="", *, kind="generic", big="", small="", extra=""):
    """Two teams and two models. Each argument is YAML, and `extra` replaces whole sections."""

    def section(text):
        return yaml.load(f"{{{text}}}", yaml.CSafeLoader)

    policy = {
        "version": 1,
        "backends": {"main": {"kind": kind, "url": f"{url}/v1", "api_key": BACKEND_KEY}},
        "models": {
            "big": {"backend": "main", "name": "big-upstream"} | section(big),
            "small": {"backend": "main", "name": "small-upstream"} | section(small),
        },
        "teams": {"a": {"keys": ["key-a"]}, "b": {"keys": ["key-b"]}},
        "admin_keys": ["key-admin"],
        "sources": {"search": {"kind": "http", "url": f"{url}/search"}},
        "rules": [{"name": "main-rule", "match": {"team": "a"}} | section(levers)],
    }
    policy |= yaml.load(extra, yaml.CSafeLoader) or {}
    return yaml.dump(policy, Dumper=yaml.CSafeDumper, sort_keys=False)


_SETTINGS = Settings.model_construct()  # the defaults


def parse(text, **environ):
    content = text if isinstance(text, bytes) else text.encode()
    return parse_policy(content, Path("policy.yaml"), _SETTINGS, environ)


class Planning:
    """One planner under one policy, as a worker would have."""

    def __init__(self, levers="", **options):
        self.policy = parse(policy_text(levers=levers, **options))
        self.planner = Planner()

    def plan(self, path="/v1/chat/completions", team="a", **fields):
        request = DIALECTS[path](REQUESTS[path] | fields)
        request.validate()
        model = self.policy.model(request.model)
        levers = self.policy.rule_for(team, model).levers
        timeline = Timeline(new_record(0, path, ""))
        return self.planner.plan(self.policy, team, levers, model, request, timeline)

    def sent(self, path="/v1/chat/completions", **fields):
        """The body that the backend would get."""
        plan = self.plan(path, **fields)
        return plan.request.outgoing(plan.model.profile, stream=False)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def tool(name, **parameters):
    schema = {"type": "object", "properties": parameters}
    return {"type": "function", "function": {"name": name, "parameters": schema}}
