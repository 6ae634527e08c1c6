"""Taking an edit of the policy back, and keeping the edits that were made after it.

An edit is remembered twice. Its values say what the policy has to mean again. Its lines give the
very same bytes back, and are used only if the result has that meaning. Of the lines only hashes are
kept, and the few characters that were replaced, since a line may also hold a secret.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml
from msgspec import Struct

from gateway.policy.compiled import Policy
from gateway.policy.editor import EditError, PolicyText
from gateway.policy.file import PolicyFile, meaning_of
from gateway.policy.problems import Location, PolicyError
from gateway.policy.team_rule import hunks, with_names_written
from gateway.policy.yaml_tree import Written


class Hunk(Struct):
    line: int
    hashes: list[str]  # of the lines as the edit left them
    kept: tuple[int, int]  # how many of their characters were there before, at each end
    replaced: str


class _Value(Struct):
    path: tuple[str, ...]  # within the rule or the backend
    before: Any  # as it was written, or None if it was absent
    added: list[str] = []  # if the edit only added these to a list


class Undo(Struct):
    rule: str  # or else the backend
    backend: str | None
    copied_from: str | None  # if the edit made the rule, the one whose requests it took
    values: list[_Value]
    hunks: list[Hunk]
    version: int = 1


def undo_of(file: PolicyFile, edited: PolicyText, rule: str, backend: str | None) -> Undo:
    """What will take back this edit of one rule or one backend."""
    place, copied_from = _place(file.compile(edited), rule, backend), None
    assert place
    before = file.text.get(place) if backend else None
    if not backend:
        rules, index = file.policy.rules, int(place[1])
        before = file.text.get(place) if index < len(rules) - 1 else {}
        copied_from = rules[index].name if rules[index].name != rule else None
    values = [
        value
        for value in _differences((), before, edited.get(place))
        if value.path[0].lower() not in ("name", "match")
    ]
    return Undo(rule, backend, copied_from, values, list(hunks_of(file.text.text, edited.text)))


def undone(file: PolicyFile, undo: Undo) -> PolicyText:
    """Raises EditError if there is nothing left to take back."""
    if (place := _place(file.policy, undo.rule, undo.backend)) is None:
        raise EditError(f"the policy no longer has '{undo.backend or undo.rule}'")
    text = file.text
    for value in undo.values:
        text = _restored(text, (*place, *value.path), value)
    try:
        file.compile(text)
    except PolicyError:  # what was added to a lever since makes no sense without the lever
        for value in (value for value in undo.values if value.before is None):
            text = text.remove((*place, value.path[0]))
    if undo.copied_from and _adds_nothing(
        file.compile(text), text, int(place[1]), undo.copied_from
    ):
        text = text.remove_item(("rules",), int(place[1]))
    if list(meaning_of(file.compile(text))) == list(meaning_of(file.policy)):
        raise EditError("the policy no longer has that change")
    return _as_it_was(file, text, [undo.hunks])


def without_rules(file: PolicyFile, names: Collection[str], edits: list[list[Hunk]]) -> PolicyText:
    """Take out rules that one of these edits added."""
    rules = file.policy.rules
    if not (places := [rule.place for rule in rules[:-1] if rule.name in names]):
        return file.text
    text = with_names_written(file.text, [rule.name for rule in rules], places[0])
    for place in reversed(places):
        text = text.remove_item(("rules",), place)
    return _as_it_was(file, text, edits)


def _as_it_was(file: PolicyFile, text: PolicyText, edits: list[list[Hunk]]) -> PolicyText:
    """The file with the very lines that it had before an edit, if that means the same."""
    wanted = list(meaning_of(file.compile(text)))
    for edit in edits:
        with contextlib.suppress(LookupError, yaml.YAMLError, PolicyError):  # it was edited since
            exact = PolicyText(_without_hunks(file.text.text, edit))
            if list(meaning_of(file.compile(exact))) == wanted:
                return exact
    return text


def _place(policy: Policy, rule: str, backend: str | None) -> Location | None:
    if backend:
        return ("backends", backend) if backend in policy.backends else None
    return next((("rules", r.place) for r in policy.rules[:-1] if r.name == rule), None)


def _adds_nothing(policy: Policy, text: PolicyText, index: int, source: str) -> bool:
    """Whether a rule that the edit made is now just a copy, with nothing of the operator's own."""
    own = policy.rules[index]
    if not {key.lower() for key in text.get(("rules", index))} - {"name", "match"}:
        return source == policy.rules[-1].name
    others = (rule for rule in policy.rules[index + 1 :] if rule.name == source)
    return any(rule.levers.model_dump() == own.levers.model_dump() for rule in others)


# By values


def _differences(path: tuple[str, ...], before: Any, after: Any) -> Iterator[_Value]:
    is_section = isinstance(after, dict) and path[:1] != ("trial",)
    if is_section and (isinstance(before, dict) or before is None):
        for key in {**(before or {}), **after}:
            yield from _differences((*path, key), (before or {}).get(key), after.get(key))
    elif before != after:
        was = before if isinstance(before, list) else [before]
        added = [str(item) for item in after if item not in was] if isinstance(after, list) else []
        yield _Value(path, _converted(before, str), added)


def _restored(text: PolicyText, path: Location, value: _Value) -> PolicyText:
    now = text.get(path)
    was = value.before if isinstance(value.before, list) else [value.before]
    if value.added and isinstance(now, list) and any(x not in value.added + was for x in now):
        return text.set(path, [item for item in now if item not in value.added])
    if value.before is not None:
        return text.set(path, _converted(value.before, Written))
    # An empty section would turn its lever on, so one that the edit made goes with its last key.
    while len(path) > 3 and isinstance(inner := text.get(path[:-1]), dict) and len(inner) == 1:
        if text.get(path) is None:
            break
        path = path[:-1]
    return text.remove(path)


def _converted(data: Any, kind: type[str]) -> Any:
    if isinstance(data, dict):
        return {str(key): _converted(inner, kind) for key, inner in data.items()}
    if isinstance(data, list):
        return [_converted(inner, kind) for inner in data]
    return None if data is None else kind(str.__str__(data))


# By lines


def _lines(text: str) -> list[str]:
    """Each has the line break before it, since that is how the editor adds lines."""
    return re.split(r"(?=\r\n)|(?<!\r)(?=\n)|(?=\r(?!\n))", text)


def _hashes(lines: list[str]) -> list[str]:
    return [hashlib.sha256(line.encode(errors="replace")).hexdigest()[:12] for line in lines]


def hunks_of(before: str, after: str) -> Iterator[Hunk]:
    old, new = _lines(before), _lines(after)
    for i, old_end, j, new_end in hunks(old, new):
        if j == new_end:  # lines were only removed, so the line above has to mark the place
            i, j = i - 1, j - 1
        was, now = "".join(old[i:old_end]), "".join(new[j:new_end])
        head = _shared_start(was, now)
        tail = _shared_start(was[head:][::-1], now[head:][::-1])
        yield Hunk(j, _hashes(new[j:new_end]), (head, tail), was[head : len(was) - tail])


def _shared_start(one: str, other: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _without_hunks(text: str, found: list[Hunk]) -> str:
    lines = _lines(text)
    hashes = _hashes(lines)
    for hunk in reversed(found):
        size, (head, tail) = len(hunk.hashes), hunk.kept
        places = [at for at in range(len(lines)) if hashes[at : at + size] == hunk.hashes]
        at = sorted(places, key=lambda place: abs(place - hunk.line))[0]
        now = "".join(lines[at : at + size])
        lines[at : at + size] = [now[:head] + hunk.replaced + now[len(now) - tail :]]
        hashes[at : at + size] = [""]
    return "".join(lines)
