"""Fitting a request to a server's chat template, once the template has refused it.

What a template takes is the model's own affair, and no list of names could keep up with that. A
fit has a name, by which it is remembered for the next request.
"""

import re
from typing import Final

from gateway.errors import GatewayError
from gateway.policy.profiles import EFFORTS
from gateway.wire import reasoning
from gateway.wire.content import text_of
from gateway.wire.conversation import SYSTEM_ROLES, Conversation
from gateway.wire.jsoncodec import Json
from gateway.wire.paths import with_path

_LATE_SYSTEM: Final = "late_system"
_EFFORT: Final = re.compile(r"effort_([a-z]+)_as_([a-z]+)")
_ABOUT_SYSTEM: Final = re.compile(
    r"system.{0,40}(?:beginning|first|start)|roles must alternate"
    r"|(?:unexpected|unknown|unsupported).{0,20}role",
    re.IGNORECASE,
)
_LEVEL: Final = re.compile(rf"\b(?:{'|'.join(EFFORTS)})\b")
_LISTS_LEVELS: Final = re.compile(
    r"effort.*?(?:supported \w+ are|one of|should be)(.*)", re.I | re.S
)


def fit_for(request: Conversation, body: Json, error: GatewayError) -> str | None:
    """The fit that this error asks for. `body` is the request as it was sent."""
    if not (error.is_backends_status and error.status in (400, 422, 500)):
        return None
    said = f"{error.param} {error.message[:2000]}"
    if listing := _LISTS_LEVELS.search(said):
        known = [level for level in EFFORTS[1:] if level in _LEVEL.findall(listing[1])]
        for sent in reasoning.levels(body).values():
            if known and sent in EFFORTS and sent not in known:
                lower = [level for level in known if EFFORTS.index(level) < EFFORTS.index(sent)]
                return f"effort_{sent}_as_{lower[-1] if lower else known[0]}"
    is_about_system = _ABOUT_SYSTEM.search(said) and fitted(request, body, _LATE_SYSTEM) != body
    return _LATE_SYSTEM if is_about_system else None


def is_fit(name: str) -> bool:
    return name == _LATE_SYSTEM or _EFFORT.fullmatch(name) is not None


def fitted(request: Conversation, body: Json, fit: str) -> Json:
    if effort := _EFFORT.fullmatch(fit):
        for path, level in reasoning.levels(body).items():
            if level == effort[1]:
                body = with_path(body, path, effort[2])
        return body
    return _with_one_system_text(request, body)


def as_system_note(text: str) -> str:
    """System text where only a user's turn can stand."""
    return f"<system>\n{text}\n</system>"


def _with_one_system_text(request: Conversation, body: Json) -> Json:
    """The opening system messages become one, and each later one a note in a user's turn."""
    items, field = body.get(request.items_field), request.system_field
    if not isinstance(items, list):
        return body
    opening, turns = [text_of(body.get(field))] if field else [], []
    for item in items:
        if not (item.get("role") in SYSTEM_ROLES and request.is_message(item)):
            turns.append(item)
        elif turns:
            turns.append({"role": "user", "content": as_system_note(text_of(item["content"]))})
        else:
            opening.append(text_of(item["content"]))
    if turns == items:
        return body
    system = "\n\n".join(filter(None, opening))
    if field:
        return {**body, request.items_field: turns, **({field: system} if system else {})}
    return {
        **body,
        request.items_field: [{"role": "system", "content": system}] * bool(system) + turns,
    }
