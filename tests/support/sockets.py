"""A client of the Responses API over a WebSocket."""

import json

from websockets.sync.client import connect

LAST = ("response.completed", "response.incomplete", "response.failed", "error")


class Socket:
    def __init__(self, gateway, key=None, path="/v1/responses", **options):
        url, headers = gateway.url.replace("http", "ws") + path, {"api-key": key or gateway.key}
        self.ws = connect(url, additional_headers=headers, proxy=None, max_size=None, **options)
        self.ws = self.ws.__enter__()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.ws.close()

    def send(self, **fields):
        self.ws.send(json.dumps({"type": "response.create", "model": "big", **fields}))

    def next(self):
        return json.loads(self.ws.recv(10))

    def events(self):
        """Up to the end of the next response."""
        events = [self.next()]
        while events[-1]["type"] not in LAST:
            events.append(self.next())
        return events

    def ask(self, given="Hello", after=None, **fields):
        """The last event. `after` is that of the response to continue."""
        previous = {"previous_response_id": after["response"]["id"]} if after else {}
        self.send(input=given, **previous, **fields)
        return self.events()[-1]
