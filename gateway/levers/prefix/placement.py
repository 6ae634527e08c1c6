"""Where moved text goes: a user's before the history, and a request's after it if it may."""

from collections.abc import Sized
from itertools import filterfalse, pairwise
from operator import attrgetter
from typing import Final

from gateway.levers.plan import Plan
from gateway.levers.prefix.stencil import Note, Split
from gateway.wire.content import is_text_part
from gateway.wire.conversation import SYSTEM_ROLES, Conversation

_IS_PER_REQUEST: Final = attrgetter("is_per_request")
_EARLY: Final = "the end of the system text"
_LATE: Final = "a system message after the history"


def roles_of_pieces(request: Conversation) -> list[str] | None:
    """The role of each piece of the system text, if some are the developer's."""
    roles: list[str] = []
    for item in filter(request.is_message, request.items[: request.opening_length()]):
        content = item["content"]
        roles += [item["role"]] * (1 if type(content) is str else sum(map(is_text_part, content)))
    if "developer" not in roles:
        return None
    # Text outside the list of turns, such as `instructions`, counts as the developer's.
    return ["developer"] * (len(request.system_texts()) - len(roles)) + roles


def put_back(
    plan: Plan[Conversation], split: Split, roles: list[str] | None, *, late: bool, marked: bool
) -> str:
    """Add the notes to a request that has only its stable text left. Return what was done."""
    request, markers = plan.request, plan.model.profile.cache_markers
    early, last = _by_place(split.notes, late=late)
    for role, text in _by_role(early, roles) if early else ():
        request.append_system(text, apart=markers is not None, role=role)
        plan.moved_text = text
    for role, text in _by_role(last, roles) if last else ():
        # With no breakpoint, OpenAI's cache takes all the opening system messages as one.
        request.add_late_system(text, last=markers == "openai" and not marked, role=role)
        plan.late_texts += (text,)
    return _told(split, early, last)


def put_in_one_step(
    plan: Plan[Conversation], texts: list[str], split: Split, *, late: bool
) -> str | None:
    """The usual case, which is one plain system message and no marker, at half the cost."""
    request = plan.request
    items, notes, content = request.items, split.notes, split.stable[0]
    is_plain = len(texts) == 1 and items and items[0].get("content") is texts[0]
    if not is_plain or plan.model.profile.cache_markers or items[0].get("role") not in SYSTEM_ROLES:
        return None
    if len(notes) > 1:
        early, last = map(_joined, _by_place(notes, late=late))
    elif late and notes[0].is_per_request:
        early, last = "", notes[0].text
    else:
        early, last = notes[0].text, ""
    if early:
        plan.moved_text, content = early, f"{content}\n\n{early}"
    request.set_items([{**items[0], "content": content}, *items[1:]])
    if last:
        request.add_late_system(last, role=items[0]["role"])
        plan.late_texts += (last,)
    return _told(split, early, last)


def _by_place(notes: list[Note], *, late: bool) -> tuple[list[Note], list[Note]]:
    """Those for the end of the system text, and those for after the history."""
    early, last = list(filterfalse(_IS_PER_REQUEST, notes)), list(filter(_IS_PER_REQUEST, notes))
    return (early, last) if late else (early + last, [])


def _told(split: Split, early: Sized, last: Sized) -> str:
    places = f"{_EARLY} and to {_LATE}" if early and last else _EARLY if early else _LATE
    return f"system line {split.lines} moved to {places}"


def _by_role(notes: list[Note], roles: list[str] | None) -> list[tuple[str | None, str]]:
    """Each note keeps its role, so that a developer's text never becomes the system's."""
    if roles is None:
        return [(None, _joined(notes))]
    groups: dict[str, list[Note]] = {}
    for note in notes:
        groups.setdefault(roles[note.piece], []).append(note)
    return [(role, _joined(group)) for role, group in groups.items()]


def _joined(notes: list[Note]) -> str:
    parts = [notes[0].text] if notes else []
    for before, note in pairwise(notes):
        parts += ["\n\n" if before.is_labelled or note.is_labelled else "\n", note.text]
    return "".join(parts)
