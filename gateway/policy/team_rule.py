"""Setting levers for one team without affecting others, and showing it the change as a diff.

An edit is worked out from the policy as it compiles in this shell, while the gateway may run with
other variables. So an edit that rests on the value of a variable is refused.
"""

import difflib
import glob
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from gateway.policy.compiled import Policy, Rule
from gateway.policy.document import spelling_free
from gateway.policy.editor import PolicyText, variable_error
from gateway.policy.file import PolicyFile
from gateway.policy.match import covers, implies, matches_any
from gateway.policy.problems import Location
from gateway.policy.yaml_tree import Node, is_null, may_expand_to, variables_in

REMOVE: Final = object()
"""As a value in `levers`: take the key out of the rule, which then inherits it from `defaults`."""

_DEFAULTS: Location = ("defaults",)
_MAY_HOLD_SECRETS = {("headers",), ("url",)}
# A new value for each of these keys is also worked out from the other key.
_DERIVED_FROM: dict[Location, Location] = {
    ("max_tokens",): ("max_structured_tokens",),
    ("max_structured_tokens",): ("max_tokens",),
    ("retrieval", "candidates"): ("retrieval", "top_k"),
}


class RuleEdit(NamedTuple):
    text: PolicyText
    rule: str  # the rule that the team's requests fall under after the edit


def set_for_team(
    file: PolicyFile, rule: Rule, team: str | None, levers: dict[str, Any]
) -> RuleEdit:
    """Set levers in a team's rule. If the rule is shared, the team gets a copy just above it.

    With no team, the rule itself changes for all its teams; the last rule stands for `defaults`.
    Raises EditError, or PolicyError if the result would not be valid.
    """
    policy, text = file.policy, file.text
    index = policy.rules.index(rule)
    is_written = index < len(policy.rules) - 1
    at = ("rules", index) if is_written else _DEFAULTS
    has_own_keys = is_written or team is None
    changes = {
        path: value
        for path, value in _changes(levers)
        if value is not REMOVE or (has_own_keys and text.get((*at, *path)) is not None)
    }
    if not changes:
        return RuleEdit(text, rule.name)
    _refuse_variable_levers(text, at, changes)
    _refuse_variable_models(file, changes)
    name, may_differ = rule.name, list[Location]()
    if team is not None:
        _refuse_variable_match(file, index, team)
        if not is_written or _is_shared(file, index, team):
            name = _free_name(policy, f"{team}-{rule.name}" if is_written else team)
            text, at = _with_copy(file, index, name, team), ("rules", index)
            may_differ.append(("rules", name, "match"))
    for path, value in changes.items():
        text = text.remove((*at, *path)) if value is REMOVE else text.set((*at, *path), value)
    changed = [heir.name for heir in policy.rules] if at == _DEFAULTS else [name]
    file.verify(text, {*may_differ, *(("rules", each) for each in changed)})
    return RuleEdit(text, name)


class NarrowRule(NamedTuple):
    """A rule that extends another, for some of one team's requests."""

    name: str
    source: Rule
    match: dict[str, str]
    levers: dict[str, Any]
    above: tuple[str, ...] = ()  # other rules than its source that it has to come before


def with_narrow_rules(
    text: PolicyText, policy: Policy, team: str, added: Sequence[NarrowRule]
) -> PolicyText:
    """Add the rules in their order. `policy` is the compiled `text`. Raises EditError."""
    original, names = text, [rule.name for rule in policy.rules]
    for rule in added:
        place = min(names.index(name) for name in (rule.source.name, *rule.above))
        is_written = rule.source is not policy.rules[-1]
        source = ("rules", rule.source.place) if is_written else _DEFAULTS
        _refuse_variable_levers(original, source, dict(_changes(rule.levers)))
        match = {key: glob.escape(value) for key, value in ({"team": team} | rule.match).items()}
        head = {"name": rule.name} | ({"extends": rule.source.name} if is_written else {})
        text = _with_inserted(text, names, place, head | {"match": match} | rule.levers)
        names.insert(place, rule.name)
    return text


def _changes(section: dict[str, Any]) -> Iterator[tuple[Location, Any]]:
    """Each value to set, by its path. A trial is set whole, unless keys are removed from it."""
    for key, value in section.items():
        leaves = list(_leaves((key,), value))
        is_whole = key == "trial" and all(leaf is not REMOVE for _, leaf in leaves)
        yield from [((key,), value)] if is_whole else leaves


def _leaves(path: Location, value: Any) -> Iterator[tuple[Location, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves((*path, key), inner)
    else:
        yield path, value


def _refuse_variable_levers(text: PolicyText, at: Location, changes: dict[Location, Any]) -> None:
    """Refuse to replace, or rely on, a value that a variable sets. Removing a key is safe."""
    read: list[Location] = [("mode",)]
    is_trial_changed = any(path[0] == "trial" for path in changes)
    if is_trial_changed:
        read.append(("trial", "levers"))
    for changed, value in changes.items():
        if value is REMOVE:
            continue
        _refuse_variable(text, (*at, *changed))
        for path, _ in _leaves(changed, value):
            read.append(path)
            if path[:2] == ("trial", "control"):  # which copies the rule's present values
                read.append(path[2:])
            elif is_trial_changed:  # a trial that ends may hand the control's values back
                read.append(("trial", "control", *path))
            if path in _DERIVED_FROM:
                read.append(_DERIVED_FROM[path])
    for path in read:
        own = text.get((*at, *path))
        _refuse_variable(text, (*at, *path))
        if own is None or isinstance(own, dict):  # a section is merged with that of `defaults`
            _refuse_variable(text, (*_DEFAULTS, *path))


def _refuse_variable_models(file: PolicyFile, changes: dict[Location, Any]) -> None:
    for change in changes.items():
        for _, value in _leaves(*change):
            if isinstance(value, str) and value in file.policy.models:
                _refuse_variable_name(file.text, "models", value)


def _refuse_variable_match(file: PolicyFile, index: int, team: str) -> None:
    """Which rule is the team's must not depend on the environment."""
    text, rules = file.text, file.policy.rules
    _refuse_variable_name(text, "teams", team)
    if index == len(rules) - 1:
        return
    _refuse_variable(text, ("rules", index, "match", "team"))
    # Rules that match the same requests here may match different ones elsewhere.
    requests = rules[index].match.model_dump(exclude={"team"})
    for place, other in enumerate(rules[:-1]):
        if (
            matches_any(team, other.match.team)
            and other.match.model_dump(exclude={"team"}) == requests
            and _written_requests(text, place) != _written_requests(text, index)
        ):
            _refuse_variable(text, ("rules", index, "match"))
            _refuse_variable(text, ("rules", place, "match"))


def _written_requests(text: PolicyText, index: int) -> dict[str, Any]:
    return _without(text.get(("rules", index, "match")), "team")


def _refuse_variable(text: PolicyText, path: Location) -> None:
    """Refuse a variable at `path`, or in place of a section above it, as in `prefix: ${ON}`."""
    for depth in range(1, len(path) + 1):
        value = text.get(path[:depth])
        if isinstance(value, dict) and depth < len(path):
            value = [key for key in value if may_expand_to(key, str(path[depth]))]
        elif isinstance(value, list) and depth < len(path):
            continue
        if names := variables_in(value):
            raise variable_error(path[:depth], names[0])


def _refuse_variable_name(text: PolicyText, section: str, name: str) -> None:
    names = _names_in(text, section)
    for key in () if name in names else names:
        if may_expand_to(key, name):
            raise variable_error((section,), variables_in(key)[0])


def _names_in(text: PolicyText, section: str) -> list[str]:
    entries = text.get((section,))
    return list(entries) if isinstance(entries, dict) else []


def _is_shared(file: PolicyFile, index: int, team: str) -> bool:
    """Whether another team's request can reach the rule, in any environment."""
    text, policy = file.text, file.policy
    rule = policy.rules[index]
    if variables_in(_names_in(text, "teams")):
        return set(rule.match.team) != {glob.escape(team)}

    def is_fixed(place: int) -> bool:
        return not variables_in(text.get(("rules", place, "match")))

    covering = [
        earlier
        for place, earlier in enumerate(policy.rules[:index])
        if all(covers(earlier.match.model, model) for model in rule.match.model)
        and implies(rule.conditions, earlier.conditions)
        and is_fixed(place)
        and (is_fixed(index) or ("*" in earlier.match.model and not earlier.conditions))
    ]
    return any(
        name != team
        and matches_any(name, rule.match.team)
        and not any(matches_any(name, earlier.match.team) for earlier in covering)
        for name in policy.team_names
    )


def _with_copy(file: PolicyFile, index: int, name: str, team: str) -> PolicyText:
    """The copy is made from the rule as it is written, so its variables stay variables."""
    text, rules = file.text, file.policy.rules
    copied = {"name": name}
    if index < len(rules) - 1:
        _refuse_variable(text, ("rules", index, "name"))
        copied |= _without(text.get(("rules", index)), "name")
    text = _with_inserted(text, [rule.name for rule in rules], index, copied)
    return text.set(("rules", index, "match", "team"), glob.escape(team))


def _with_inserted(text: PolicyText, names: list[str], index: int, rule: Any) -> PolicyText:
    return with_names_written(text, names, index).insert(("rules",), index, rule)


def with_names_written(text: PolicyText, names: list[str], start: int) -> PolicyText:
    """Write out the names of the rules from `start` on, which are about to move.

    An unnamed rule is named after its position, and its trial and figures are stored by its name.
    """
    unnamed = (i for i in range(start, len(names) - 1) if is_null(text.get(("rules", i, "name"))))
    return text.set_all({("rules", later, "name"): names[later] for later in unnamed})


def _without(section: Any, key: str) -> dict[str, Any]:
    entries = section.items() if isinstance(section, dict) else ()
    return {name: value for name, value in entries if spelling_free((name,)) != (key,)}


def _free_name(policy: Policy, wanted: str) -> str:
    taken = {rule.name for rule in policy.rules}
    names = itertools.chain([wanted[:240]], (f"{wanted[:240]}-{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)


# The change as a diff that the team may read


def diff_for_team(before: PolicyText, after: PolicyText, team: str | None, file: str) -> str:
    """A unified diff with no context. Whatever the team may not see is shown as `...`.

    With no team it is for the operator, who sees `defaults` and every rule, less their secrets.
    """
    old, new = (_lines(policy.text) for policy in (before, after))
    shown_old, shown_new = (_lines(_masked(policy, team)) for policy in (before, after))
    lines = [f"--- {file}", f"+++ {file}"]
    for i, old_end, j, new_end in hunks(old, new):
        lines.append(f"@@ -{_range(i, old_end)} +{_range(j, new_end)} @@")
        lines += [f"-{line}" for line in shown_old[i:old_end]]
        lines += [f"+{line}" for line in shown_new[j:new_end]]
    return "\n".join(lines).encode(errors="replace").decode() + "\n"


def hunks(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int, int]]:
    """Each run of changed lines, as its start and end in `old` and then in `new`.

    difflib takes quadratic time when changes are many. So, as in a patience diff, lines that occur
    once on each side are matched first, and difflib compares only what lies between them.
    """
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    matched = [(i, places[line]) for i, line in enumerate(old) if line in places]
    i = j = 0
    for old_end, new_end in [*matched, (len(old), len(new))]:
        if new_end < j:  # the line has moved
            continue
        if old[i:old_end] != new[j:new_end]:
            matcher = difflib.SequenceMatcher(None, old[i:old_end], new[j:new_end])
            for kind, a, a_end, b, b_end in matcher.get_opcodes():
                if kind != "equal":
                    yield i + a, i + a_end, j + b, j + b_end
        i, j = old_end + 1, new_end + 1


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
    """The nodes to hide, in order: all but the team's own rules and the other rules' names."""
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
