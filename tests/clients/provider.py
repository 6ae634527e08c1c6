"""A scripted provider that leads a client through rounds of tool calls, and is strict.

It works out the round from the request alone, so hedged and shadow calls are held to the same
checks. Each fault is noted as well as refused, since a retry can hide a refusal from the client.
"""

import json
from functools import partial

from tests.clients.apis import Call, Chat, Messages, Responses
from tests.clients.sdk_types import type_error
from tests.support.backend import Reply

ROUNDS = (["oslo"], ["rome", "lima"], ["kyiv"])  # what is looked up in each


def answer_of(model):
    return f"It is sunny in all four, says {model}."


def _shell(city):
    # The result has to differ from the command, which some tools repeat in their output.
    return json.dumps({"cmd": f"printf 'sunny in %s' {city}", "login": False})


# The tools that the clients offer, and how a model calls each to get "sunny in <city>".
INPUTS = {
    "weather": lambda city: json.dumps({"city": city}),
    "exec_command": _shell,
    "exec": lambda city: f"text('sunny in ' + '{city}')",
}


class Refusal(Exception):
    pass


class Provider:
    def __init__(self, backend, tool="weather", question="", own_fields=(), wants_reasoning=True):
        """`own_fields` are those that the client sends although the SDK's types lack them."""
        self.wants_reasoning = wants_reasoning
        self.tool, self.question, self.own_fields = tool, question, own_fields
        self._backend = backend
        self.rounds = ROUNDS
        self.objection = lambda api, body: None  # why this kind of backend refuses a request
        self.announcement = None  # what the model says before its calls
        self.prompts = []
        self.faults = []
        for api in (Chat(), Responses(), Messages()):
            for query in ("", "?beta=true"):
                backend.routes[api.path + query] = partial(self._answer, api)

    def assert_levers_acted(self):
        """Those of policy.yaml that act on every request, so that a pass is not an idle one."""
        for prompt in self.prompts:
            assert prompt.effort in ("low", "medium")  # each client asks for high
            assert prompt.limit == 1000 + 2000
            assert "Answer in one sentence." in prompt.text
            assert "passage 5" in prompt.text  # the last to be retrieved, and the first by rerank
        assert len(self._backend.calls("/moderations")) > len(ROUNDS)

    def _answer(self, api, request):
        body = request.json
        if not body:  # the gateway asks whether the route exists
            return Reply({"error": {"message": "The request is empty."}}, status=400)
        if request.method == "WS":
            body = {name: value for name, value in body.items() if name != "type"}
            body["stream"], api.remembers = True, True
        try:
            prompt = self._read(api, body)
            finished = self._rounds_finished(prompt)
        except Refusal as refusal:
            self.faults.append(str(refusal))
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return Reply({"type": "error", "error": error}, status=400)
        self.prompts.append(prompt)
        if finished < len(self.rounds):
            calls = list(map(self._call, self.rounds[finished]))
            reply, stream = api.write(body, prompt, calls, self.announcement)
        else:
            reply, stream = api.write(body, prompt, [], answer_of(prompt.model))
        return Reply(stream=stream) if body.get("stream") else Reply(reply)

    def _call(self, city):
        return Call(f"call_{city}", self.tool, INPUTS[self.tool](city))

    def _read(self, api, body):
        if objection := self.objection(api.name, body):
            raise Refusal(objection)
        if error := type_error(api.name, body, self.own_fields):
            raise Refusal(f"not of the SDK's types: {error}")
        try:
            prompt = api.read(body)
        except KeyError as missing:
            raise Refusal(f"not found: {missing}") from None
        if not prompt.tools.get(self.tool, {}).keys() & {"parameters", "input_schema", "format"}:
            raise Refusal(f"the tool '{self.tool}' did not arrive, only {list(prompt.tools)}")
        if self.question not in prompt.text:
            raise Refusal("the question did not arrive")
        return prompt

    def _rounds_finished(self, prompt):
        """How many there are, if each came back whole."""
        cities, rounds = [], 0
        while len(cities) < len(prompt.calls) and rounds < len(self.rounds):
            cities += self.rounds[rounds]
            rounds += 1
        calls = list(map(self._call, cities))
        if list(map(_canonical, prompt.calls)) != list(map(_canonical, calls)):
            raise Refusal(f"the calls came back as {prompt.calls}")
        if sorted(id for id, _ in prompt.results) != sorted(call.id for call in calls):
            raise Refusal(f"the results do not match the calls: {prompt.results}")
        for id, text in prompt.results:
            if f"sunny in {id.removeprefix('call_')}" not in text:
                raise Refusal(f"the result of {id} is {text!r}")
        if self.wants_reasoning and prompt.next_seal and len(prompt.seals) != rounds:
            raise Refusal(f"the reasoning of {len(prompt.seals)} of {rounds} rounds came back")
        if any(sent != due for sent, due in prompt.seals):
            raise Refusal("the reasoning is from another model or another prompt")
        return rounds


def _canonical(call):
    return call.id, call.name, json.loads(call.input) if call.input[:1] == "{" else call.input
