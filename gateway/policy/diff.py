"""A change to one team's rule as a diff that the team may read."""

import difflib
import re
from collections.abc import Iterator

from gateway.policy.document import spelling_free
from gateway.policy.editor import PolicyText
from gateway.policy.match import matches_any
from gateway.policy.yaml_tree import Node

_MAY_HOLD_SECRETS = {("headers",), ("url",)}


def diff_for_team(before: PolicyText, after: PolicyText, team: str | None, file: str) -> str:
    """Without lines of context. What else shares a changed line is shown as `...`.

    With no team it is for the operator, who sees `defaults` and every rule, less their secrets.
    """
    old, new = (_lines(policy.text) for policy in (before, after))
    shown_old, shown_new = (_lines(_masked(policy, team)) for policy in (before, after))
    lines = [f"--- {file}", f"+++ {file}"]
    for kind, i, old_end, j, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            lines.append(f"@@ -{_range(i, old_end)} +{_range(j, new_end)} @@")
            lines += [f"-{line}" for line in shown_old[i:old_end]]
            lines += [f"+{line}" for line in shown_new[j:new_end]]
    return "\n".join(lines).encode(errors="replace").decode() + "\n"


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _masked(policy: PolicyText, team: str | None) -> str:
    parts, place = [], 0
    for node in _private(policy.root, team):
        hidden = re.sub(r"\S[^\r\n]*", "...", policy.text[node.start : node.end])
        parts += [policy.text[place : node.start], hidden]
        place = node.end
    return "".join(parts) + policy.text[place:]


def _private(root: Node, team: str | None) -> Iterator[Node]:
    """In the order of the text: all but the team's own rules and the other rules' names."""
    for key, section in root.pairs:
        if team is None and spelling_free((key.value,)) == ("defaults",):
            yield from _secrets(section)
            continue
        if spelling_free((key.value,)) != ("rules",):
            yield section
            continue
        for rule in section.children:
            if team is None or _is_for(rule, team):
                yield from _secrets(rule)
            else:
                yield from (value for name, value in rule.pairs if name.value != "name")


def _is_for(rule: Node, team: str) -> bool:
    named = rule.data()
    for key in ("match", "team"):
        entries = named.items() if isinstance(named, dict) else ()
        named = next((value for name, value in entries if spelling_free((name,)) == (key,)), "*")
    patterns = named if isinstance(named, list) else [named]
    return matches_any(team, tuple(pattern.strip('"') for pattern in patterns))


def _secrets(node: Node) -> Iterator[Node]:
    if node.kind != "mapping":
        if "://" in node.value:
            yield node
        return
    for key, value in node.pairs:
        if spelling_free((key.value,)) in _MAY_HOLD_SECRETS:
            yield value
        else:
            yield from _secrets(value)
