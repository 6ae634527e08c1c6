"""Writing policy files: editing an existing one safely, and drafting a first one."""

import itertools
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.policy.compiled import Policy, key_digest
from gateway.policy.editor import EditError, PolicyText
from gateway.policy.loader import parse_policy, read_policy_file
from gateway.policy.problems import Location, PolicyError, path_of
from gateway.policy.yaml_tree import Written, in_block, in_flow
from gateway.runtime.files import write_whole
from gateway.settings import Settings

# These keep a byte order mark as a character, so that it is written back.
_KEEPING_THE_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-{}", "utf-32": "utf-32-{}"}

_UNSET = re.compile(r"the environment variable \w+ is (not set|empty)")

_COMMENTS = {
    "backends": "The servers that answer. A secret is read from the environment, by its name.",
    "models": "The names that clients ask for.",
    "default_backend": "Where a name goes that is not listed above. With false, it gets a 404.",
    "teams": "Only the hash of each key is here. `gateway key TEAM` adds a key or a team.",
    "admin_keys": "These read every team's reports.",
    "defaults": "For every request.",
    "rules": "The first rule that matches applies.",
}
_SCHEDULE_COMMENT = (
    "`schedule` lets short requests go first on a busy server. It changes no prompt."
)
_HEAD = """\
# A Latency Gateway policy. It times every request, and no lever changes an answer yet.
# `gateway report` says which lever would help, and `gateway apply` turns it on here.
version: 1
"""


class PolicyFile:
    """A policy file as it was when it was opened. Raises PolicyError unless it is valid."""

    def __init__(self, path: Path, settings: Settings, *, needs_variables: bool = True) -> None:
        """Without `needs_variables`, a file whose variables are not set can be edited as text."""
        self.path = path
        self._settings = settings
        self._content = content = read_policy_file(path, settings.max_policy_size)
        try:
            self.policy, self._is_compiled = parse_policy(content, path, settings), True
        except PolicyError as error:
            if needs_variables or not all(_UNSET.search(each.message) for each in error.problems):
                raise
            self._is_compiled = False
        found, order = json.detect_encoding(content), "le" if content[0] == 0xFF else "be"
        self._encoding = _KEEPING_THE_MARK.get(found, found).format(order)
        self.text = PolicyText(content.decode(self._encoding, "surrogateescape"))
        self._compiled = (self.text, self.policy) if self._is_compiled else None

    def is_current(self) -> bool:
        return read_policy_file(self.path, self._settings.max_policy_size) == self._content

    def compile(self, edited: PolicyText) -> Policy:
        if self._compiled is None or self._compiled[0] is not edited:
            policy = parse_policy(self._encoded(edited), self.path, self._settings)
            self._compiled = edited, policy
        return self._compiled[1]

    def verify(self, edited: PolicyText, may_differ: Collection[Location]) -> None:
        """Raises EditError if the edit changes the meaning of any other part of the policy."""
        before, after = (
            [entry for entry in meaning_of(policy) if entry[0] not in may_differ]
            for policy in (self.policy, self.compile(edited))
        )
        for old, new in itertools.zip_longest(before, after):
            if old != new:
                part = path_of((old or new)[0])
                raise EditError(f"The edit would also change {part}, so make it by hand.")

    def save(self, edited: PolicyText) -> None:
        """Write the file atomically, and only if nobody has edited it since it was opened."""
        if self._is_compiled:
            self.compile(edited)
        try:
            write_whole(self.path, [self._encoded(edited)], must_hold=self._content)
        except OSError as error:
            raise EditError(f"{self.path} cannot be written: {error.strerror}") from None

    def _encoded(self, edited: PolicyText) -> bytes:
        return edited.text.encode(self._encoding, "surrogateescape")


def meaning_of(policy: Policy) -> Iterator[tuple[Location, object]]:
    """Each part of a compiled policy, sorted by name except for the rules, whose order matters."""
    for name in sorted(policy.backends):
        yield ("backends", name), policy.backends[name].spec
    for name in sorted(policy.models):
        yield ("models", name), policy.models[name].spec
    yield ("default_backend",), policy.default_backend and policy.default_backend.name
    yield ("sources",), policy.sources
    for name, team in sorted(policy.team_specs.items()):
        yield ("teams", name), team.model_copy(update={"keys": ()})
        yield ("teams", name, "keys"), team.keys
    yield ("admin_keys",), {key for key, caller in policy.callers.items() if caller.is_admin}
    for rule in policy.rules:
        yield ("rules", rule.name, "match"), rule.match
        yield ("rules", rule.name), rule.levers.model_dump()


def new_key() -> tuple[str, str]:
    """A key, and the hash by which a policy knows it."""
    key = f"gw-{secrets.token_hex(24)}"
    return key, f"sha256:{key_digest(key.encode()).hex()}"


def variable(name: str, default: str | None = None) -> Written:
    """A reference to an environment variable, as a policy writes it."""
    return Written(f'"${{{name}:-{default}}}"' if default else f'"${{{name}}}"')


@dataclass
class PolicyDraft:
    """A first policy, as `gateway init` writes it: short, commented, and changing no answer."""

    sections: dict[str, Any]
    team_limits: dict[str, Any] = field(default_factory=dict)
    shared_spend: dict[str, Any] | None = None  # a limit that the teams get equal parts of
    team_models: dict[str, list[str]] = field(default_factory=dict)  # for teams that have a list
    # each with an example value, for `check`
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def text(self, team_hashes: dict[str, str], admin_hash: str) -> str:
        limits, teams = dict(self.team_limits), dict[str, dict[str, Any]]()
        if spend := self.shared_spend:
            limits["spend"] = spend | {"amount": round(spend["amount"] / len(team_hashes), 6)}
        for team, digest in team_hashes.items():
            own = {"keys": [digest], "models": self.team_models.get(team), "limits": limits}
            teams[team] = {key: value for key, value in own.items() if value}
        sections, text = self.sections | {"teams": teams, "admin_keys": [admin_hash]}, _HEAD
        for name, comment in _COMMENTS.items():
            value = sections.get(name)
            if name == "backends" and any("schedule" in b for b in self.sections[name].values()):
                comment += f"\n# {_SCHEDULE_COMMENT}"
            if isinstance(value, str | bool):
                text += f"\n# {comment}\n{name}: {in_flow(value)}\n"
            elif value:
                text += f"\n# {comment}\n{name}:\n" + "".join(f"  {x}\n" for x in in_block(value))
        return text

    def check(self, text: str, path: Path, settings: Settings) -> None:
        """Raises PolicyError. The variables need not be set where the policy is written."""
        parse_policy(text.encode(), path, settings, self.variables)

    def unset_variables(self) -> list[str]:
        return [name for name in self.variables if not os.environ.get(name)]
