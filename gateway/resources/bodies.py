"""Request bodies that may be large: a form, a recording, or JSON that holds images.

Such a body goes to the backend as it arrives. The ids and text in each piece are checked before it
is sent, so a backend never has the whole of a request that the gateway refuses.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from gateway.core.exchange import Exchange
from gateway.errors import GatewayError, bad_field
from gateway.http.body import ClientLeftError
from gateway.http.cycle import DEPLOYMENT
from gateway.http.pool import Upload
from gateway.resources.batches import BatchLines
from gateway.resources.outline import Outline
from gateway.resources.routes import PROMPTS, ResourceRequest, ResourceRoute, is_moderated_text
from gateway.settings import KB, MB, Settings
from gateway.wire.stored_ids import Named, named_ids

logging.getLogger("python_multipart").setLevel(logging.ERROR)  # the client is told instead

_MOST_PARTS = 1000
_LONGEST_VALUE = 1024  # of a part, which is enough for any id or model's name
_UNENCODED = (b"binary", b"8bit", b"7bit")
_MOST_TEXT = 1024 * 1024  # of all the parts that are kept for moderation
_READABLE_CHARSETS = (b"utf-8", b"utf8", b"us-ascii", b"iso-8859-1")

# A body up to this size is sent whole, so it can use a warm connection and go to a second replica.
_SMALL = 256 * KB
_SMALL_JSON = 1 * MB
_MAY_BE_JSON = (b"text/", b"application/x-www-form-urlencoded")  # as fetch and curl label it

_Check = Callable[[list[Named], list[str]], Awaitable[None]]  # given ids, and text for a model


def is_read_as_json(exchange: Exchange, moderated: ResourceRoute | None) -> bool:
    """Whether the body is JSON that is read whole, as a request to a model is.

    An outline leaves long text out, so JSON for a `moderated` route is read whole at any size.
    """
    client = exchange.client
    content_type = client.headers.get(b"content-type", b"")
    if moderated:
        return _is_json(content_type) or not (_is_form(content_type) or moderated.transcribes)
    is_large = int(client.headers.get(b"content-length", 0)) > _SMALL_JSON
    needs_edit = client.scope.get(DEPLOYMENT) or _is_compressed(exchange)
    return _is_json(content_type) and bool(needs_edit or not is_large)


class StreamedBody:
    def __init__(
        self,
        exchange: Exchange,
        settings: Settings,
        check: _Check,
        rename: Callable[[str], str] | None,
        lines: BatchLines | None,
        moderated: ResourceRoute | None,
    ) -> None:
        """`rename` gives the backend's name for a model, on a route that takes one."""
        headers = exchange.client.headers
        self.content_type = headers.get(b"content-type", b"application/json")
        is_form = _is_form(self.content_type)
        self.form = _Form(self.content_type, lines, moderated) if is_form else None
        self.on_end: Callable[[], None] | None = None  # once the last piece has been taken
        self._exchange = exchange
        self._settings = settings
        self._check = check
        self._rename = rename
        self._is_moderated = moderated is not None
        self._size = int(headers[b"content-length"]) if b"content-length" in headers else None
        self._outline = Outline() if _is_json(self.content_type) else None
        self._batch: BatchLines | None = None  # if its lines may name the policy's models
        self._is_blank = True
        self._received = 0
        self._has_more = True

    async def begin(self) -> bytes | Upload:
        """Read as far as a form's first file, before which most clients put the model."""
        if _is_compressed(self._exchange):
            message = "Only a JSON body can be compressed. Send this one with no Content-Encoding."
            raise GatewayError(415, "unsupported_encoding", message)
        self._check_size(self._size or 0)
        start = await self._next()
        while self._has_more and len(start) < _SMALL and self._wants_more():
            start += await self._next()
        start, size_before = self._with_model_named(start), len(start)
        size = self._size and self._size + len(start) - size_before
        if self.form and self.form.lines and self.form.lines.may_rename:
            self._batch, size = self.form.lines, None
        if not self._has_more:
            return self._to_send(start)
        return Upload(self._pieces(start), size)

    def _wants_more(self) -> bool:
        is_small = self._size is not None and self._size <= _SMALL
        if is_small or self.form is None:
            return is_small
        lines = self.form.lines
        return self.form.fields_before_file is None or (lines is not None and lines.is_undecided)

    async def _pieces(self, piece: bytes) -> AsyncIterator[bytes]:
        while self._has_more:
            yield self._to_send(piece)
            piece = await self._next()
            if self.form and not self._has_more:
                self._check_model(self.form.model)
        yield self._to_send(piece)
        if self.on_end:
            self.on_end()

    def _to_send(self, piece: bytes) -> bytes:
        return self._batch.renamed(piece, is_last=not self._has_more) if self._batch else piece

    async def _next(self) -> bytes:
        timeout_s = self._settings.request_timeout
        try:
            async with asyncio.timeout(timeout_s):
                message = await self._exchange.client.receive()
        except TimeoutError:
            problem = f"The upload stood still for {timeout_s:g} s."
            problem += " The limit is GATEWAY_REQUEST_TIMEOUT."
            close = [(b"connection", b"close")]
            raise GatewayError(408, "request_timeout", problem, headers=close) from None
        if message["type"] != "http.request":
            raise ClientLeftError
        piece = bytes(message.get("body", b""))
        self._received += len(piece)
        self._check_size(self._received)
        self._has_more = bool(message.get("more_body")) and self._received != self._size
        named, texts = self._read(piece), []
        if self.form:
            texts, self.form.texts = self.form.texts, []
        if named or texts:
            await self._check(named, texts)
        return piece

    def _read(self, piece: bytes) -> list[Named]:
        """The ids that this piece completes."""
        if form := self.form:
            form.feed(piece, is_last=not self._has_more)
            named, form.named = form.named, []
            return named
        if self._is_blank and (text := piece.lstrip()):
            self._is_blank = False
            if text.startswith(b"{"):  # some servers read JSON whatever it is labelled
                if self._is_moderated:
                    message = "JSON needs the Content-Type application/json to be moderated."
                    raise GatewayError(415, "unsupported_media_type", message)
                self._outline = self._outline or Outline()
        if self._outline is None:
            return []
        try:
            self._outline.feed(piece)
            if self._has_more:
                return []
            (request := ResourceRequest(self._outline.document())).validate()
            self._check_model(request.model)
            return named_ids(request.body)
        except (ValueError, RecursionError) as error:
            problem = error if isinstance(error, ValueError) else "is nested too deeply"
            raise GatewayError(400, "invalid_json", f"The request body {problem}.") from None

    def _with_model_named(self, start: bytes) -> bytes:
        form = self.form
        if form is None or (wanted := self._model_to_send(form.model)) in (None, form.model):
            return start
        if form.model is None and self._has_more and not form.fields_before_file:
            return start  # its fields follow its file
        assert wanted
        start, form.model = form.with_model(start, wanted), wanted
        self._rename = lambda _: wanted
        return start

    def _check_model(self, given: str | None) -> None:
        """Raise if the model needed renaming, but that part of the body has already been sent."""
        if (wanted := self._model_to_send(given)) not in (None, given):
            where = "come before the file, or " if self.form else ""
            problem = f"must {where}be the backend's own name, '{wanted}', in a body this large"
            raise bad_field("model", problem)

    def _model_to_send(self, given: str | None) -> str | None:
        asked = self._exchange.client.scope.get(DEPLOYMENT) or given
        return self._rename(asked) if self._rename and asked else None

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_upload_size):
            message = f"The upload is larger than {most} bytes."
            message += " The limit is GATEWAY_MAX_UPLOAD_SIZE."
            raise GatewayError(413, "request_too_large", message)


def _is_form(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"multipart/")


def _is_json(content_type: bytes) -> bool:
    kind = content_type.partition(b";")[0].strip().lower()
    return not kind or kind.endswith(b"json") or kind.startswith(_MAY_BE_JSON)


def _is_compressed(exchange: Exchange) -> bool:
    encoding = exchange.client.headers.get(b"content-encoding", b"").strip().lower()
    return encoding not in (b"", b"identity")


class _Form:
    """Parses a multipart form as it passes through, without keeping its files."""

    def __init__(
        self, content_type: bytes, lines: BatchLines | None, checked: ResourceRoute | None
    ) -> None:
        """`lines` is given the form's files, unless their purpose is known to be another.

        With a `checked` route, `texts` gets each part that its model reads.
        """
        self.named: list[Named] = []
        self.texts: list[str] = []
        self.model: str | None = None
        self.model_at = slice(0)  # its position in the body
        self.fields_before_file: int | None = None  # None until a file has begun
        self.lines = lines
        self._boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
        self._parts = self._fed = self._value_at = 0
        self._header = [b"", b""]
        self._name, self._value, self._is_file = "", b"", False
        self._has_ended = False
        self._checked = checked
        self._text: list[bytes] | None = None  # of the present part, if it is kept
        self._text_size = 0
        self._forms_charset = self._charset = _charset_in(content_type)
        if not self._boundary:
            raise _invalid("its Content-Type names no boundary")
        try:
            self._parser = MultipartParser(
                self._boundary,
                {
                    "on_part_begin": self._begin_part,
                    "on_header_field": lambda data, start, end: self._add(0, data[start:end]),
                    "on_header_value": lambda data, start, end: self._add(1, data[start:end]),
                    "on_header_end": self._end_header,
                    "on_part_data": self._take,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise _invalid("its boundary is not valid") from None

    def feed(self, data: bytes, *, is_last: bool) -> None:
        try:
            self._parser.write(data)
        except FormParserError:
            raise _invalid("a boundary or a part's header is malformed") from None
        self._fed += len(data)
        if is_last and not self._has_ended:
            raise _invalid("it lacks its closing boundary")

    def with_model(self, start: bytes, model: str) -> bytes:
        """The start of the body, with this as its `model`."""
        if self.model is not None:
            return start[: self.model_at.start] + model.encode() + start[self.model_at.stop :]
        part = b'--%b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n'
        return part % (self._boundary, model.encode()) + start.lstrip(b"\r\n")

    def _begin_part(self) -> None:
        self._name, self._value, self._is_file = "", b"", False
        self._text, self._charset = None, self._forms_charset
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise _invalid(f"it has more than {_MOST_PARTS} parts")

    def _add(self, side: int, text: bytes) -> None:
        self._header[side] += text

    def _end_header(self) -> None:
        (name, value), self._header = self._header, [b"", b""]
        # In each of these cases, a backend could read the part differently from the gateway.
        if name.lower() == b"content-transfer-encoding" and value.lower() not in _UNENCODED:
            raise _invalid("a part has a Content-Transfer-Encoding")
        if name.lower() == b"content-type" and self._charset in _READABLE_CHARSETS:
            self._charset = _charset_in(value, self._charset)
        if name.lower() != b"content-disposition":
            return
        if self._name or re.search(rb"(?i);\s*name\*", value):
            raise _invalid("a part has two names, or an encoded one")
        options = parse_options_header(value)[1]
        self._name = options.get(b"name", b"").decode(errors="replace").casefold()
        self._is_file = b"filename" in options or self._name == "file"
        if self._is_file and self.fields_before_file is None:
            self.fields_before_file = self._parts - 1
        # Some servers read a prompt that is sent as a file.
        field = self._field()
        if (
            self._checked
            and self._checked.is_text(field)
            and (field in PROMPTS or not self._is_file)
        ):
            self._text = []

    def _field(self) -> str:
        """The top-level field: `keywords` for a part that is called `keywords[]`."""
        return self._name.partition("[")[0].strip()

    def _take(self, data: bytes, start: int, end: int) -> None:
        if not self._value:
            self._value_at = self._fed + start
        if (room := _LONGEST_VALUE - len(self._value)) > 0:
            self._value += data[start : min(end, start + room)]
        if self._is_file and self.lines and not self.lines.fault:
            self.lines.feed(data[start:end])
        if self._text is not None:
            self._text.append(data[start:end])
            self._text_size += end - start
            if self._text_size > _MOST_TEXT:
                message = f"The form has over {_MOST_TEXT} bytes of text, too much to moderate."
                raise GatewayError(413, "request_too_large", message)

    def _end_part(self) -> None:
        if self._is_file and self.lines:
            self.lines.feed(b"\n")
        if self._text:
            self._end_text(b"".join(self._text))
        value = self._value.decode(errors="replace")
        if self._name == "model":
            self.model = value
            self.model_at = slice(self._value_at, self._value_at + len(self._value))
        elif self._name == "purpose" and value != "batch":
            self.lines = None
        # SDKs write a nested field as `images[][file_id]`.
        words = [word for word in re.findall(r"\w+", self._name) if not word.isdecimal()]
        if words and value:
            field = {words[-1]: value}
            self.named += named_ids({words[-2]: field} if len(words) > 1 else field)

    def _end_text(self, data: bytes) -> None:
        if self._charset not in _READABLE_CHARSETS:
            raise _invalid("its text must be in UTF-8 to be moderated")
        readings = [data.decode(errors="replace")]
        if self._charset == b"iso-8859-1" and not data.isascii():  # some servers ignore it
            readings.append(data.decode("latin-1"))
        self.texts += [text for text in readings if is_moderated_text(self._field(), text)]

    def _end(self) -> None:
        self._has_ended = True


def _charset_in(content_type: bytes, default: bytes = b"utf-8") -> bytes:
    return parse_options_header(content_type)[1].get(b"charset", default).lower()


def _invalid(problem: str) -> GatewayError:
    return GatewayError(400, "invalid_form", f"The multipart form cannot be read: {problem}.")
