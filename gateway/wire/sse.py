"""Server-sent events: framing only. Works on bytes, so a read may end anywhere."""

from typing import Final

from gateway.errors import GatewayError

KEEP_ALIVE: Final = b": keep-alive\n\n"
_BOM: Final = b"\xef\xbb\xbf"

Event = tuple[bytes, bytes]  # name (empty if it has none) and data


def frame(data: bytes, name: bytes = b"") -> bytes:
    if 10 in data:  # LF
        data = data.replace(b"\n", b"\ndata: ")
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data


class EventParser:
    """Turns a byte stream into events.

    Comments, `id`, `retry` and events without data are dropped: they carry nothing for the
    client, and some of them make OpenAI's Python SDK fail.
    """

    def __init__(self, max_event_size: int) -> None:
        self._max_event_size = max_event_size
        self._unfinished = bytearray()
        self._after_cr = False
        self._at_start = True
        self.has_overflowed = False

    def feed(self, data: bytes) -> list[Event]:
        """Return the events that `data` completes. Call `check_size` once they are handled."""
        if self._after_cr or 13 in data:  # CR
            data = self._with_line_feeds(data)
        unfinished = self._unfinished
        if unfinished:
            # Only new bytes are searched, or a large event would cost its size squared.
            if b"\n\n" not in unfinished[-1:] + data:
                unfinished += data
                return []
            data = bytes(unfinished) + data
            unfinished.clear()
        blocks = data.split(b"\n\n")
        if rest := blocks.pop():
            unfinished += rest
        if self._at_start and blocks:
            self._at_start = False
            blocks[0] = blocks[0].removeprefix(_BOM)
        events = []
        for block in blocks:
            if len(block) > self._max_event_size:
                self.has_overflowed = True
                break
            # 10 is LF, so this is a single line.
            if (block.startswith(b"data: {") and 10 not in block) or block == b"data: [DONE]":
                events.append((b"", block[6:]))
            elif event := _parse_fields(block):
                events.append(event)
        return events

    def may_be_bypassed(self, data: bytes) -> bool:
        """Whether whole events at the start of `data` can be taken without being fed."""
        is_between = not (self._unfinished or self._after_cr)
        return is_between and len(data) <= self._max_event_size

    def check_size(self) -> None:
        # One byte of slack: the first of the two line ends that close an event.
        if self.has_overflowed or len(self._unfinished) > self._max_event_size + 1:
            raise GatewayError(
                502,
                "event_too_large",
                f"The backend sent an event larger than {self._max_event_size} bytes. "
                "The limit is GATEWAY_MAX_EVENT_SIZE.",
            )

    def finish(self) -> list[Event]:
        """Return a last event that lacked its blank line, if its final line was whole."""
        whole = self._unfinished.endswith((b"\n", b"[DONE]"))
        return self.feed(b"\n\n") if whole else []

    def _with_line_feeds(self, data: bytes) -> bytes:
        if not data:
            return data
        completes_crlf = self._after_cr and data.startswith(b"\n")
        self._after_cr = data.endswith(b"\r")
        return data[completes_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _parse_fields(block: bytes) -> Event | None:
    name = b""
    lines = []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    data = b"\n".join(lines)
    return (name, data) if data.strip() else None
