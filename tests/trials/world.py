"""A backend whose two models a test can make better or worse, with a judge that knows."""

import json
import re

from tests.support import events
from tests.support.backend import Reply
from tests.support.gateway import eventually, levers

CHAT = "/chat/completions"


def question(number):
    return f"Where is parcel {number}?"


def right(asked):
    return f"Parcel {re.findall(r'[0-9]+', asked)[-1]} is at the depot."


def honest(body):
    answer = right(body["request"]["messages"][-1]["content"])
    a, b = answer in body["a"], answer in body["b"]
    return {"better": "same" if a == b else "a" if a else "b"}


class World:
    def __init__(self, backend):
        self.backend = backend
        self.small = lambda answer: answer
        self.judge = honest
        self.asked = 0
        backend.routes[CHAT] = self._answer
        backend.routes["/judge"] = self._judge
        backend.routes["/hook"] = Reply({})

    def rule(self, trial="share: 50%", compare="", route=""):
        judge = (
            compare
            if "judge" in compare
            else f"judge: {{url: '{self.backend.url}/judge'}}, {compare}"
        )
        return (
            f"route: {{simple: small, always: [parcel], {route}}},"
            f" trial: {{compare: {{share: 100%, {judge}}}, {trial}}}"
        )

    def ask(self, gateway, **fields):
        self.asked += 1
        return gateway.chat(question(self.asked), **fields)

    def drive(self, gateways, until, most=600):
        """Send new conversations to each gateway in turn, until the trial is as wanted."""
        for _ in range(most // 6):
            for turn in range(6):
                assert self.ask(gateways[turn % len(gateways)]).status_code == 200
            if until(trial := trial_of(gateways[0])):
                return trial
        raise AssertionError(trial)

    def _answer(self, request):
        answer = right(json.dumps(request.json["messages"][-1]["content"]))
        said = self.small(answer) if request.json["model"] == "small-upstream" else answer
        return (
            said if isinstance(said, Reply) else Reply(stream=[b"".join(events.chat_stream(said))])
        )

    def _judge(self, request):
        said = self.judge(request.json)
        return said if isinstance(said, Reply) else Reply(said)


def banana(_):
    return "banana"


def is_off(world, gateway, **fields):
    return all("route" not in levers(world.ask(gateway, **fields)) for _ in range(10))


def trial_of(gateway, key=None):
    (trial,) = gateway.get("/gateway/trials", key).json()["trials"]
    return trial


def arm(response):
    return levers(response).get("trial")


def state_is(state):
    return lambda trial: trial["state"] == state


def edit_policy(gateway, old, new):
    path, before = gateway.settings.policy, gateway.chat("Hello 0").headers["x-gateway-policy"]
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    eventually(lambda: gateway.chat("Hello 0").headers["x-gateway-policy"] != before)
