"""The lines of a batch's input and results, read as the file goes by."""

import contextlib

from gateway.wire.jsoncodec import Json
from gateway.wire.resources.ids import Named, made_ids, named_ids
from gateway.wire.resources.outline import Outline

WRITE_NOTHING = ("/v1/embeddings", "/v1/moderations")  # no cap or moderation applies to these
_MOST_NAMED = 10_000


class BatchLines:
    """What the lines of an input file ask for."""

    def __init__(self) -> None:
        self.named: set[Named] = set()
        self.generates = False  # some line asks a model to write
        self.fault: str | None = None  # why the lines cannot be vouched for; reading ends there
        self._line = Outline()
        self._number = 1

    def feed(self, data: bytes) -> None:
        start = 0
        try:
            while self.fault is None:
                end = data.find(b"\n", start)
                self._line.feed(data[start:] if end < 0 else data[start:end])
                if end < 0:
                    return
                if self._line.contains(b'"'):  # or it names nothing, and is the backend's to judge
                    self._note(self._line.document())
                self._line, self._number, start = Outline(), self._number + 1, end + 1
        except ValueError as error:
            self.fault = f"line {self._number} {error}"
        except RecursionError:
            self.fault = f"line {self._number} is nested too deeply"

    def _note(self, line: Json) -> None:
        self.generates |= not writes_nothing(line, "url")
        self.named.update(named_ids(line))
        if len(self.named) > _MOST_NAMED:
            raise ValueError(f"takes the ids that the file names past {_MOST_NAMED}")


def writes_nothing(fields: Json, name: str) -> bool:
    """Whether the route in this field generates no text, under every spelling of its name."""
    routes = [route for key, route in fields.items() if key.casefold() == name]
    return bool(routes) and all(route in WRITE_NOTHING for route in routes)


class BatchResults:
    """What the replies in a file of results show to have been made."""

    def __init__(self) -> None:
        self._line: Outline | None = Outline()  # None in a line that cannot be read

    def feed(self, data: bytes) -> list[Named]:
        *endings, rest = data.split(b"\n")
        made: list[Named] = []
        for ending in endings:
            self._add(ending)
            line, self._line = self._line, Outline()
            if line and (line.contains(b'"output"') or line.contains(b'"audio"')):
                with contextlib.suppress(ValueError):
                    made += made_ids(line.document())
        self._add(rest)
        return made

    def _add(self, data: bytes) -> None:
        try:
            if self._line:
                self._line.feed(data)
        except ValueError:
            self._line = None
