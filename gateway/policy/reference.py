"""The reference of every policy key, made from the schema. docs/reference.md is its output."""

import json
from collections.abc import Iterator
from typing import Any

from gateway.policy.levers import Levers
from gateway.policy.profiles import Profile
from gateway.policy.schema import PolicySpec

_HEAD = """\
# Policy reference

This page lists every key of a policy. [The policy](policy.md) explains how they work together, and
`gateway schema --format markdown` writes this page. `NAME` stands for a name that you choose.
"""


def reference() -> str:
    """Levers and facts stand in several sections, and are listed once."""
    schema = PolicySpec.model_json_schema()
    kinds = schema["$defs"]
    facts, levers = (set(model.model_json_schema()["properties"]) for model in (Profile, Levers))
    sections = {
        "Backends, models, teams and rules": _rows("", schema, kinds, facts | levers),
        "Levers, in `defaults` or a rule": _rows("", kinds["Levers"], kinds, set()),
        "Facts, on a backend or a model": _rows("", Profile.model_json_schema(), kinds, set()),
    }
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return _HEAD + "".join(
        f"\n## {title}\n\n{head}{''.join(rows)}" for title, rows in sections.items()
    )


def _rows(prefix: str, section: Any, kinds: Any, shared: set[str]) -> Iterator[str]:
    is_sharing = len(shared & section["properties"].keys()) > len(section["properties"]) / 2
    for name, field in section["properties"].items():
        if is_sharing and name in shared:
            continue
        inner, suffix = _section_in(field, kinds)
        default, choices = field.get("default"), _choices(field)
        is_shown = default not in (None, [], {}) and not inner
        shown = f"`{json.dumps(default).replace(chr(34), '')}`" if is_shown else ""
        shown = "required" if name in section.get("required", ()) else shown
        said = " ".join(field.get("description", "").split()).replace("|", "\\|")
        said += f" One of {', '.join(f'`{choice}`' for choice in choices)}." * bool(choices)
        yield f"| `{prefix}{name}` | {shown} | {said.strip()} |\n"
        if inner:
            yield from _rows(f"{prefix}{name}{suffix}.", inner, kinds, shared)


def _section_in(field: Any, kinds: Any) -> tuple[Any, str]:
    """The section that a key holds, if any, and how the path to its keys goes on."""
    if "$ref" in field:
        found = kinds[field["$ref"].rpartition("/")[2]]
        return (found if "properties" in found else None), ""
    forms = [(form, "") for form in field.get("anyOf", ())]
    forms += [(field.get("items"), "[]"), (field.get("additionalProperties"), ".NAME")]
    for form, suffix in forms:
        if isinstance(form, dict) and (found := _section_in(form, kinds))[0]:
            return found[0], suffix + found[1]
    return None, ""


def _choices(field: Any) -> list[str]:
    inner = [*field.get("anyOf", ()), *filter(None, [field.get("items")])]
    return list(dict.fromkeys([*field.get("enum", ()), *(c for f in inner for c in _choices(f))]))
