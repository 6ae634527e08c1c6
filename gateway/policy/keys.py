"""Adding, listing and revoking keys in a policy's text, where its variables may not be set."""

import os
import re
from typing import Any, NamedTuple

import yaml

from gateway.policy.compiled import fingerprint, key_digest, written_digest
from gateway.policy.document import VARIABLE, spelling_free
from gateway.policy.editor import EditError, PolicyText, variable_error
from gateway.policy.problems import Location, suggestion
from gateway.policy.yaml_tree import in_flow, is_null, may_expand_to, variables_in

_ADMINS: Location = ("admin_keys",)


class WrittenKey(NamedTuple):
    name: str | None
    variable: str | None  # that it is read from
    digest: bytes | None  # None if that variable is not set here

    @property
    def shown(self) -> str:
        """Its name in records, as far as that is known here."""
        return self.name or (fingerprint(self.digest) if self.digest else f"${{{self.variable}}}")

    def is_called(self, given: str) -> bool:
        spellings = (self.shown, self.variable, f"${{{self.variable}}}")
        digests = (written_digest(given), key_digest(given.encode(errors="replace")))
        return given in spellings or (self.digest is not None and self.digest in digests)


def teams_in(text: PolicyText) -> list[str]:
    teams = text.get(("teams",))
    return list(teams) if isinstance(teams, dict) else []


def keys_of(text: PolicyText, team: str | None) -> list[WrittenKey]:
    """With no team, the admins' keys."""
    teams = teams_in(text)
    if team and team not in teams:
        if variable := next((name for name in teams if may_expand_to(name, team)), None):
            raise variable_error(("teams",), variables_in(variable)[0])
        raise EditError(f"there is no team '{team}'{suggestion(team, teams)}")
    entries = text.get(_place_of(team))
    entries = entries if isinstance(entries, list) else [] if is_null(entries) else [entries]
    return list(map(_read, entries))


def with_key(text: PolicyText, team: str | None, key_hash: str, name: str | None) -> PolicyText:
    """The team may be new."""
    if name and (team is None or team in teams_in(text)):
        for other in (key for key in keys_of(text, team) if key.name == name):
            raise EditError(f"a key is called '{other.name}' already; choose another name")
    return text.insert(_place_of(team), None, {"name": name, "key": key_hash} if name else key_hash)


def without_key(text: PolicyText, team: str | None, given: str) -> tuple[PolicyText, WrittenKey]:
    """The key goes wherever it stands, since a copy among the admins' keys would still work."""
    keys = keys_of(text, team)
    if not (found := next((key for key in keys if key.is_called(given)), None)):
        unknown = [key.shown for key in keys if key.digest is None]
        hint = f", unless it is in {' or '.join(unknown)}, which is not set here" if unknown else ""
        # What was given is not repeated, since it may be a key.
        raise EditError(f"no key has that name or value{hint}; `--list` shows them")
    for whose in dict.fromkeys((team, None)):
        for index, key in reversed(list(enumerate(keys_of(text, whose)))):
            if key.digest == found.digest if found.digest else key.variable == found.variable:
                text = text.remove_item(_place_of(whose), index)
    return text, found


def _place_of(team: str | None) -> Location:
    return ("teams", team, "keys") if team else _ADMINS


def _read(entry: Any) -> WrittenKey:
    fields = entry if isinstance(entry, dict) else {"key": entry}
    fields = {spelling_free((name,))[0]: value for name, value in fields.items()}
    name, key = (_plain(fields.get(field)) for field in ("name", "key"))
    reference = VARIABLE.search(key)
    is_known = all(os.environ.get(found[2], "").strip() for found in VARIABLE.finditer(key))
    key = re.sub(VARIABLE, lambda found: os.environ.get(found[2], "").strip(), key)
    digest = written_digest(key) or key_digest(key.encode(errors="replace"))
    return WrittenKey(
        name or None, reference[2] if reference else None, digest if is_known else None
    )


def _plain(written: Any) -> str:
    """A scalar's text, without its quotes."""
    text = "" if is_null(written) else in_flow(written)
    return str(yaml.safe_load(text)) if text.startswith(('"', "'")) else text
