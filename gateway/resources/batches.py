"""Batches, whose lines the backend runs by itself.

A batch must not get round the team's rules and limits, or reach another team's objects. So the
lines of its input and results are read as those files pass through.
"""

import contextlib
import re

import msgspec

from gateway.core.exchange import Exchange
from gateway.errors import GatewayError, bad_field
from gateway.policy.compiled import Backend, Model, Policy, rule_against_batches
from gateway.resources.outline import Outline
from gateway.resources.owner_index import LinesVerdict
from gateway.resources.ownership import Owners
from gateway.settings import MB
from gateway.wire.content import BACKGROUND_TOKENS, BYTES_PER_TOKEN, TOKENS_PER_IMAGE
from gateway.wire.jsoncodec import Json, decode
from gateway.wire.paths import get_path
from gateway.wire.stored_ids import Named, made_ids, named_ids
from gateway.wire.usage import count_at

_WRITE_NOTHING = ("/v1/embeddings", "/v1/moderations")  # no cap or moderation applies to these
_LIMITS = ("max_output_tokens", "max_completion_tokens", "max_tokens")
_ENCODED = re.compile(rb"[A-Za-z0-9+/=]{256,}")
_MOST_CHOICES = 128
_MOST_NAMED = 10_000
_MOST_MODELS = 50
_LONGEST_RENAMED = 8 * MB  # of a line
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # values stay as written


class BatchLines:
    """What the lines of an input file ask for."""

    def __init__(self, policy: Policy, backend: Backend) -> None:
        self._policy, self._backend = policy, backend
        self.models: set[str] = set()  # as the lines name them
        models = (model for model in policy.models.values() if model.backend is backend)
        self._has_aliases = any(model.name != model.backend_name for model in models)
        self._opening = b""
        self._unsent = bytearray()  # the start of a line
        self.named: set[Named] = set()
        self.generates = False  # some line asks a model to write
        self.fault: str | None = None  # why the file cannot be checked; reading stops there
        self.count = self.input_tokens = self.output_tokens = 0  # the tokens are estimates
        self._line = Outline()
        self._text_size = self._files = 0  # of the present line
        self._number = 1

    @property
    def is_undecided(self) -> bool:
        """Whether `may_rename` has yet to see the start of the file."""
        return self._has_aliases and not self._opening

    @property
    def may_rename(self) -> bool:
        """Any other file is sent on as it comes, with its length."""
        return self._has_aliases and self._opening == b"{"

    def feed(self, data: bytes) -> None:
        self._opening = self._opening or data[:64].lstrip()[:1]
        start = 0
        try:
            while self.fault is None:
                end = data.find(b"\n", start)
                self._take(data[start:] if end < 0 else data[start:end])
                if end < 0:
                    return
                if self._line.contains(b'"'):  # a line with no string names nothing
                    self._add_line(self._line.document())
                self._line, self._number, start = Outline(), self._number + 1, end + 1
                self._text_size = self._files = 0
        except ValueError as error:
            self.fault = f"line {self._number} {error}"
        except RecursionError:
            self.fault = f"line {self._number} is nested too deeply"

    def renamed(self, data: bytes, *, is_last: bool) -> bytes:
        """The whole lines so far, with the backend's name for each model that the policy lists."""
        self._unsent += data
        if b"\n" not in data and not is_last and len(self._unsent) < _LONGEST_RENAMED:
            return b""
        *lines, rest = bytes(self._unsent).split(b"\n")
        is_held = not is_last and len(rest) < _LONGEST_RENAMED
        self._unsent = bytearray(rest * is_held)
        return b"\n".join([*map(self._renamed_line, lines), rest * (not is_held)])

    def _renamed_line(self, line: bytes) -> bytes:
        try:
            fields = _decode_fields(line)
            body = _decode_fields(fields["body"])
            asked = decode(bytes(body["model"]))
        except (ValueError, KeyError, RecursionError):
            return line
        is_request = "custom_id" in fields and isinstance(asked, str) and len(asked) <= 256
        name = self._policy.served_by(self._backend, asked).backend_name if is_request else asked
        if name == asked:
            return line
        renamed = msgspec.json.encode(fields | {"body": body | {"model": name}})
        return renamed + line[len(line.rstrip()) :]

    def _take(self, piece: bytes) -> None:
        self._line.feed(piece)
        self._files += piece.count(b";base64,")
        self._text_size += len(_ENCODED.sub(b"", piece) if self._files else piece)

    def _add_line(self, line: Json) -> None:
        generates = not _writes_nothing(line, "url")
        self.generates |= generates
        self.count += 1
        self.input_tokens += self._text_size // BYTES_PER_TOKEN + self._files * TOKENS_PER_IMAGE
        self.output_tokens += _most_output(line) if generates else 0
        self.named.update(named_ids(line))
        self.models.add(str(get_path(line, "body.model") or "")[:256])
        if len(self.models) > _MOST_MODELS:
            raise ValueError(f"takes the models that the file names past {_MOST_MODELS}")
        if len(self.named) > _MOST_NAMED:
            raise ValueError(f"takes the ids that the file names past {_MOST_NAMED}")


class BatchResults:
    """Finds the objects that a batch created, in the replies in its file of results."""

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


async def check_lines(exchange: Exchange, owners: Owners, lines: BatchLines) -> LinesVerdict:
    """The verdict that is stored with an uploaded file, and used if it becomes a batch."""
    if lines.fault:
        return LinesVerdict(lines.fault)
    try:
        await owners.check(exchange, lines.named, only_own=True)
    except GatewayError as error:
        if error.status != 404:
            raise
        return LinesVerdict(f"a line names what is not your team's. {error.message.rstrip('.')}")
    return LinesVerdict(
        generates=lines.generates,
        models=sorted(lines.models),
        count=lines.count,
        input_tokens=lines.input_tokens,
        output_tokens=lines.output_tokens,
    )


async def check_batch(
    exchange: Exchange, owners: Owners, body: Json
) -> tuple[LinesVerdict, list[Model]]:
    """Raise unless the team may create this batch, whose lines no lever can reach.

    Returns what is known of its lines, and the models that they name.
    """
    if not _writes_nothing(body, "endpoint"):
        _refuse_if_rule_applies(exchange)
    file_id = body.get("input_file_id")
    if not isinstance(file_id, str):
        raise bad_field("input_file_id", "must be a string")
    if sum(name.casefold() == "input_file_id" for name in body) > 1:
        raise bad_field("input_file_id", "must be given only once")
    owner = await owners.find_object(exchange.team, Named("file", file_id, "input_file_id"))
    if (lines := owner.lines) is None:
        problem = "must name a file that was posted to /v1/files with the purpose 'batch'"
        raise bad_field("input_file_id", f"{problem}, so that the gateway has read its lines")
    if lines.fault:
        raise bad_field("input_file_id", f"cannot be run as a batch: {lines.fault}")
    policy = exchange.policy
    backend = owner.locate(policy, "file")[0].backend
    models = [policy.served_by(backend, name) for name in lines.models or [""]]
    for model in models:
        if refusal := policy.refusal_of(exchange.team, model):
            raise refusal
    if lines.generates:
        _refuse_if_rule_applies(exchange)
    return lines, models


def _most_output(line: Json) -> int:
    """The tokens that a line may write, or a guess if it sets no limit."""
    body = line.get("body")
    limit = next(filter(None, (count_at(body, name) for name in _LIMITS)), BACKGROUND_TOKENS)
    return limit * min(count_at(body, "n") or 1, _MOST_CHOICES)


def _writes_nothing(fields: Json, name: str) -> bool:
    """Whether the route in this field generates no text, under every spelling of its name."""
    routes = [route for key, route in fields.items() if key.casefold() == name]
    return bool(routes) and all(route in _WRITE_NOTHING for route in routes)


def _refuse_if_rule_applies(exchange: Exchange) -> None:
    if rule := rule_against_batches(exchange.policy.rules, exchange.team):
        message = (
            f"A batch would get round the cap or moderation of your team's rule '{rule.name}'."
            " Send each request with `Prefer: respond-async`, which keeps the rule."
        )
        raise GatewayError(403, "batch_not_allowed", message)
