"""Which arm a conversation is in. Every worker finds the same one from the request alone."""

from hashlib import blake2b

from gateway.wire.conversation import Conversation
from gateway.wire.paths import get_path
from gateway.wire.request import Generation
from gateway.wire.responses.request import ResponsesRequest
from gateway.wire.responses.stored import conversation_id

ON, CONTROL = "on", "control"
DRAWS = 2**48

_USER_FIELDS = ("safety_identifier", "user", "metadata.user_id")
_END = 2000  # characters read from each end of a long opening
_MOST_TURNS = 16


def draw_for(request: Generation, salt: bytes, *, by_user: bool) -> int:
    """A number below DRAWS. The lowest get the levers, so a larger share only adds to them."""
    name = (by_user and _user_of(request)) or _conversation_of(request)
    return int.from_bytes(_digest(name, salt))


def conversation_key(request: Generation, *, by_user: bool) -> str:
    """The same for the turns of one conversation, and for repeats of one request.

    With `by_user`, two users' conversations that only open alike are told apart.
    """
    is_continued = isinstance(request, Conversation) and any(
        request.role_of(item) == "assistant" for item in request.items[:_MOST_TURNS]
    )
    user = _user_of(request) if by_user and is_continued else ""
    return _digest(_conversation_of(request), _digest(user, b"")).hex()


def _digest(name: str, salt: bytes) -> bytes:
    if len(name) > 2 * _END:
        name = f"{name[:_END]}{len(name)}{name[-_END:]}"
    return blake2b(salt + name.encode(errors="replace"), digest_size=6).digest()


def _user_of(request: Generation) -> str:
    named = (get_path(request.body, field) for field in _USER_FIELDS)
    return next((name for name in named if isinstance(name, str) and name), "")


def _conversation_of(request: Generation) -> str:
    """What the user said before the first answer. System text is left out, as it has clocks."""
    if isinstance(request, ResponsesRequest) and (stored := conversation_id(request)):
        return stored
    if not isinstance(request, Conversation):
        return "\n".join(request.client_texts())
    opening = ""
    for item in request.items[:_MOST_TURNS]:
        role = request.role_of(item)
        if role == "user":
            opening += request.text_of_item(item)
        elif opening and role != "system":
            break
    return opening
