"""Recognising chunks that differ from an earlier one only in their text, without decoding them.

Most chunks of most streams are like that, and however many arrive together cost about as one.
"""

import msgspec

_decode_texts = msgspec.json.Decoder(list[str]).decode


class PlainChunks:
    __slots__ = ("_head", "_tail", "_tries")

    def __init__(self) -> None:
        self._head = self._tail = b""  # of a whole frame, around its text
        self._tries = 3  # OpenAI pads each chunk differently, so there is nothing to learn there

    def learn(self, data: bytes, text: str) -> None:
        """`data` is a chunk that holds `text` and nothing else of note."""
        if self._tries and b"\n" not in data:
            self._tries -= 1
            head, found, tail = data.partition(b'"%b"' % text.encode(errors="replace"))
            if found and head.rstrip().endswith(b'"content":') and head.count(b'"content"') == 1:
                self._head, self._tail = b'data: %b"' % head, b'"%b\n\n' % tail

    def opening(self, frames: bytes) -> tuple[list[str], int]:
        """The texts of the plain frames that `frames` opens with, and where those frames end."""
        head, tail = self._head, self._tail
        if not (head and frames.startswith(head)) or (end := frames.rfind(tail, len(head))) < 0:
            return [], 0
        written = frames[len(head) : end].split(tail + head)
        try:
            texts = _decode_texts(b'["%b"]' % b'","'.join(written))
        except ValueError:  # there is more than text in one of them
            return [], 0
        return (texts, end + len(tail)) if len(texts) == len(written) else ([], 0)
