"""Tools in one order and one spelling, however the client's code happened to build them.

The form depends on nothing but the tools, so every worker and replica arrives at the same one.
"""

from typing import Any

from gateway.bounded import LRU
from gateway.settings import MB
from gateway.wire.conversation import CACHE_MARKERS
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path

# The order in which people write these, so that most tools come out as they went in.
_USUAL_KEYS = "type name function description strict parameters input_schema enum items properties"
_KEY_RANK = {key: rank for rank, key in enumerate(_USUAL_KEYS.split())}
# A model writes its fields in the order of `properties`, so that order is meaning.
_ORDERED_MAPS = ("properties", "patternProperties")
_NAMED_SCHEMAS = ("$defs", "definitions", "dependentSchemas")
_LITERALS = ("default", "const", "enum", "example", "examples", "input_examples")


class ToolOrder:
    def __init__(self) -> None:
        self._known: LRU[bytes, tuple[list[Json], bool]] = LRU(8 * MB)

    def stable(self, tools: list[Json]) -> tuple[list[Json], bool]:
        """Return the tools in their stable form, and whether that differs from what was sent."""
        sent = encode(tools)
        known = self._known.get(sent)
        if known is None:
            stable = _sorted_by_name([_with_stable_keys(tool) for tool in tools])
            known = (stable, encode(stable) != sent)
            self._known.put(sent, known, weight=len(sent) * 8)  # objects outweigh their JSON
        return known


def _sorted_by_name(tools: list[Json]) -> list[Json]:
    """A cache marker ends a prefix, so it keeps its place and no tool crosses it."""
    ordered: list[Json] = []
    run: list[Json] = []
    for tool in tools:
        markers = {name: tool[name] for name in CACHE_MARKERS if name in tool}
        run.append({key: value for key, value in tool.items() if key not in markers})
        if markers:
            ordered += sorted(run, key=_sort_key)
            ordered[-1] |= markers
            run = []
    return ordered + sorted(run, key=_sort_key)


def _sort_key(tool: Json) -> tuple[str, bytes]:
    return str(get_path(tool, "function.name") or tool.get("name") or ""), encode(tool)


def _with_stable_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_stable_keys(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    keys = sorted(value, key=lambda key: (_KEY_RANK.get(key, len(_KEY_RANK)), key))
    return {key: _stable_member(key, value[key]) for key in keys}


def _stable_member(key: str, value: Any) -> Any:
    if key in _LITERALS:
        return value
    if isinstance(value, dict) and key in (*_ORDERED_MAPS, *_NAMED_SCHEMAS):
        names = value if key in _ORDERED_MAPS else sorted(value)
        return {name: _with_stable_keys(value[name]) for name in names}
    return _with_stable_keys(value)
