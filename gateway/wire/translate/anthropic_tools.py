"""The pieces of a Chat Completions request in Anthropic's form: schemas, content and tools."""

import base64
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, Final
from urllib.parse import unquote_to_bytes

from gateway.errors import bad_field
from gateway.native import allow_thread_switch
from gateway.native.threads import interruptible
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.tools import input_schema

# The keywords of JSON Schema, by how they are treated.
_KEPT: Final = ("type", "required", "title", "description", "default", "$ref")
_DEFINITIONS: Final = ("$defs", "definitions")
_LABELS: Final = ("$schema", "$id", "$comment", "discriminator", "additionalProperties")
_BESIDE_A_UNION: Final = frozenset({"anyOf", "title", "description", "default", *_DEFINITIONS})
_SHAPES: Final = frozenset({"type", "anyOf", "allOf", "$ref", "enum", "const"})
_FORMATS: Final = "date-time time date duration email hostname uri ipv4 ipv6 uuid".split()
# Back references, word boundaries, look-around and long counted repeats.
_HARD_PATTERN: Final = re.compile(r"\\[1-9bBkpP]|\(\?<?[=!]|\{\d*,?\d{3}")
_DEEPEST: Final = 64
_ALSO: Final = "Must also satisfy: "
_COMBINERS: Final = ("anyOf", "oneOf", "allOf")

_DATA_URL: Final = re.compile(r"data:([^;,]{0,200})([^,]{0,200}),", re.IGNORECASE)
# How each kind that Anthropic reads begins, in base64. It refuses a label that does not match.
_SIGNATURES: Final = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "image/webp",
    "JVBERi0": "application/pdf",
}

_MODES: Final = {"auto": "auto", "none": "none", "required": "any"}
_MOST_STRICT_TOOLS: Final = 20


# JSON Schemas. Anthropic can enforce less than OpenAI can, so a constraint that it refuses moves
# into the description, where the model still reads it.


class UnenforceableError(Exception):
    """No schema that Anthropic takes would allow the same answers. The message says why."""


class SchemaBudget:
    """Anthropic limits the optional and union properties of all the schemas in one request."""

    def __init__(self) -> None:
        self._optional, self._unions = 24, 16
        self.loosened: list[str] = []  # the fields with a constraint that will not be enforced

    def loosen(self, field: str) -> None:
        if field not in self.loosened:
            self.loosened.append(field)

    def fit(self, schema: Any, field: str) -> Json:
        """The schema as it can be enforced, if there is still room for it."""
        fitted, optional, unions = _enforceable(schema), self._optional, self._unions
        for node in _nodes(fitted, ("properties", *_DEFINITIONS)):
            required = set(node.get("required", ()))
            for name, inner in node.get("properties", {}).items():
                optional -= name not in required
                unions -= "anyOf" in inner or isinstance(inner.get("type"), list)
        if min(optional, unions) < 0:
            raise UnenforceableError("has too many optional or union properties")
        self._optional, self._unions = optional, unions
        nodes = _nodes(fitted, ("properties", *_DEFINITIONS))
        if any(_ALSO in str(node.get("description")) for node in nodes):
            self.loosen(field)
        return fitted


def _enforceable(schema: Any) -> Json:
    fitted = _fit(schema, 0)
    uses = {"#": set(_references(fitted))}
    for group in _DEFINITIONS:
        for name, inner in fitted.get(group, {}).items():
            uses[f"#/{group}/{name}"] = set(_references(inner))
    if not set().union(*uses.values()) <= uses.keys():
        raise UnenforceableError("refers to something outside its own definitions")
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        raise UnenforceableError("is recursive") from None
    return fitted


def _fit(schema: Any, depth: int) -> Json:
    allow_thread_switch()
    if depth > _DEEPEST:
        raise UnenforceableError("is nested too deeply")
    if not isinstance(schema, dict):
        raise UnenforceableError("allows a value of any type")
    fitted: Json = {}
    hints: Json = {}
    for key, value in schema.items():
        if key == "properties" or key in _DEFINITIONS:
            fitted[key] = {name: _fit(inner, depth + 1) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf", "allOf"):
            fitted[key.replace("one", "any")] = [_fit(inner, depth + 1) for inner in value]
        elif key == "items":
            fitted[key] = _fit(value, depth + 1)
        elif _is_enforced(key, value):
            fitted[key] = value
        elif key not in _LABELS:
            hints[key] = value
    if "anyOf" in fitted and "properties" not in fitted:
        fitted.pop("type", None)  # each alternative has its own
    _check_shape(fitted, schema.get("additionalProperties"))
    if hints:
        said = (fitted.get("description"), _ALSO + encode(hints).decode())
        fitted["description"] = "\n\n".join(filter(None, said))
    return fitted


def _check_shape(fitted: Json, additional: object) -> None:
    """Close an object, as Anthropic requires, unless its keys were meant to be free."""
    if "properties" in fitted:
        fitted.setdefault("type", "object")
    if _SHAPES.isdisjoint(fitted):
        raise UnenforceableError("allows a value of any type")
    if "anyOf" in fitted and not fitted.keys() <= _BESIDE_A_UNION:
        raise UnenforceableError("has a union beside other keywords")
    parts = fitted.get("allOf", ())
    if len(parts) > 1 and any(
        part.keys() & {"$ref", "anyOf", "allOf", "properties"} for part in parts
    ):
        raise UnenforceableError("combines objects with allOf")
    if "object" in fitted.get("type", ()):
        if isinstance(additional, dict) or not (additional is False or fitted.get("properties")):
            raise UnenforceableError("has an object whose keys are not listed")
        fitted["additionalProperties"] = False


def _is_enforced(key: str, value: Any) -> bool:
    match key:
        case "format":
            return value in _FORMATS
        case "minItems":
            return value in (0, 1)
        case "pattern":
            return not _HARD_PATTERN.search(value)
        case "enum" | "const":
            choices = value if key == "enum" else [value]
            return not any(isinstance(choice, dict | list) for choice in choices)
    return key in _KEPT


def _references(schema: Json) -> Iterator[str]:
    return (node["$ref"] for node in _nodes(schema, ("properties",)) if "$ref" in node)


def _nodes(schema: Json, groups: tuple[str, ...]) -> Iterator[Json]:
    waiting = [schema]
    while waiting:
        allow_thread_switch()
        yield (node := waiting.pop())
        waiting += [inner for group in groups for inner in node.get(group, {}).values()]
        waiting += [*node.get("anyOf", ()), *node.get("allOf", ())]
        waiting += [node["items"]] if "items" in node else []


# The parts of a message, as blocks


def content_blocks(content: Any, param: str) -> list[Json]:
    parts = [text_block(content)] if isinstance(content, str) else content or []
    blocks = [
        _block(part, f"{param}.content[{index}]") for index, part in enumerate(interruptible(parts))
    ]
    # The API refuses blank text.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def cache_marker(source: Json) -> Json:
    return {"cache_control": source["cache_control"]} if source.get("cache_control") else {}


def _block(part: Json, param: str) -> Json:
    match part["type"]:
        case "text" | "refusal" as kind:
            block = text_block(part[kind])
        case "image_url":
            image = part["image_url"]
            block = _attachment(image if isinstance(image, str) else image["url"], "image", param)
        case "file" if part["file"].get("file_data"):
            block = _attachment(part["file"]["file_data"], "document", param)
            if block["type"] == "document" and (name := part["file"].get("filename")):
                block["title"] = name
        case "file":
            raise bad_field(param, "has a file_id, which Anthropic cannot read; send file_data")
        case "input_audio":
            raise bad_field(param, "is input_audio, which Anthropic does not take")
        case _:
            return part
    return block | cache_marker(part)


def _attachment(given: str, kind: str, param: str) -> Json:
    """`given` is a link, a data URL, or bare base64."""
    inline = _DATA_URL.match(given)
    if not inline and "://" in given[:16]:
        return {"type": kind, "source": {"type": "url", "url": given}}
    label, data = (inline[1].lower(), given[inline.end() :]) if inline else ("", given)
    if inline and "base64" not in inline[2].lower():
        data = base64.b64encode(unquote_to_bytes(data.encode(errors="replace"))).decode()
    found = next((name for start, name in _SIGNATURES.items() if data.startswith(start)), None)
    media_type = found or label.replace("/jpg", "/jpeg")
    if media_type in _SIGNATURES.values():
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "image" if "image" in media_type else "document", "source": source}
    if kind == "document" and (text := _as_text(data)):
        return {"type": kind, "source": {"type": "text", "media_type": "text/plain", "data": text}}
    problem = (
        "must be a PDF, UTF-8 text, or a PNG, JPEG, GIF or WebP image for Anthropic to read it"
    )
    raise bad_field(param, problem)


def _as_text(data: str) -> str | None:
    try:
        text = base64.b64decode(data + "==").decode("utf-8-sig")
    except ValueError:
        return None
    return None if "\0" in text else text


# Tools, and the choice among them


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: str  # Anthropic's name for it
    names: tuple[str, ...] = ()  # the forced tool, or those that are allowed

    @property
    def is_forced(self) -> bool:
        return self.mode in ("any", "tool")

    def as_field(self, parallel: object) -> Json:
        field: Json = {"type": self.mode}
        if self.mode == "tool":
            field["name"] = self.names[0]
        if parallel is False and self.mode != "none":
            field["disable_parallel_tool_use"] = True
        return field

    def as_words(self) -> str:
        """The choice as an instruction, for a model that refuses a forced `tool_choice`."""
        which = f"the tool {self.names[0]}" if self.mode == "tool" else "one of your tools"
        return f"Answer by calling {which}."


def read_choice(given: Any) -> ToolChoice:
    if not isinstance(given, dict):
        return ToolChoice(_mode(given or "auto"))
    if given.get("type") != "allowed_tools":
        return ToolChoice("tool", (_name(given),))
    allowed = given["allowed_tools"]
    mode, names = _mode(allowed["mode"]), tuple(map(_name, allowed["tools"]))
    if mode == "any" and len(names) == 1:
        return ToolChoice("tool", names)
    return ToolChoice(mode if names else "none", names)


def translate_tools(tools: list[Json], choice: ToolChoice, budget: SchemaBudget) -> list[Json]:
    translated, strict = [], 0
    allowed = set(choice.names) if choice.mode != "tool" else set()
    for tool in interruptible(tools):
        if allowed and _name(tool) not in allowed:
            continue  # Anthropic has no other way to hold a model to some of its tools
        if tool.get("type") == "function":
            entry = _function(tool["function"])
            if tool["function"].get("strict") and strict < _MOST_STRICT_TOOLS:
                # A tool that cannot be strict can still be called.
                with contextlib.suppress(UnenforceableError):
                    schema = budget.fit(entry["input_schema"], "tools.strict")
                    entry, strict = entry | {"strict": True, "input_schema": schema}, strict + 1
            if tool["function"].get("strict") and "strict" not in entry:
                budget.loosen("tools.strict")
        elif is_custom(tool):
            entry = _custom(tool["custom"])
        else:
            entry = tool  # one of Anthropic's own tools, written in its form
        translated.append(entry | cache_marker(tool))
    if missing := set(choice.names) - {tool.get("name") for tool in translated}:
        raise bad_field("tool_choice", f"names {min(missing)!r}, which is not among the tools")
    return translated


def is_custom(tool: Json) -> bool:
    """Whether its input is free text. Anthropic calls an ordinary tool `custom`, too."""
    return tool.get("type") == "custom" and "custom" in tool


def _function(function: Json) -> Json:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if not schema.keys().isdisjoint(_COMBINERS):
        schema = _as_one_object(schema)
    if function.get("strict"):
        schema.setdefault("additionalProperties", False)
    return {**_heading(function), "input_schema": schema, **cache_marker(function)}


def _as_one_object(schema: Json) -> Json:
    """Anthropic refuses a union at the root of a tool's schema.

    So the object gets the properties of every alternative, and its description gets the union.
    """
    merged = {key: value for key, value in schema.items() if key not in _COMBINERS}
    choices = {name: [inner] for name, inner in (schema.get("properties") or {}).items()}
    required = list(schema.get("required") or ())
    for combiner in _COMBINERS:
        parts = [_resolved(part, schema) for part in schema.get(combiner) or ()]
        for part in interruptible(parts):
            for name, inner in (part.get("properties") or {}).items():
                if inner not in choices.setdefault(name, []):
                    choices[name].append(inner)
            is_needed = any if combiner == "allOf" else all
            for name in part.get("required") or ():
                if is_needed([name in (other.get("required") or ()) for other in parts]):
                    required.append(name)
    union = {combiner: schema[combiner] for combiner in _COMBINERS if combiner in schema}
    said = (schema.get("description"), _ALSO + encode(union).decode())
    return merged | {
        "type": "object",
        "description": "\n\n".join(filter(None, said)),
        "properties": {n: c[0] if len(c) == 1 else {"anyOf": c} for n, c in choices.items()},
        "required": list(dict.fromkeys(required)),
    }


def _resolved(part: Any, root: Json) -> Json:
    """The definition that a part refers to, or else the part itself."""
    part = part if isinstance(part, dict) else {}
    group, _, name = str(part.get("$ref")).removeprefix("#/").partition("/")
    found = root[group].get(name) if group in _DEFINITIONS and group in root else None
    return found if isinstance(found, dict) else part


def _custom(custom: Json) -> Json:
    schema = input_schema((custom.get("format") or {}).get("grammar"))
    return {**_heading(custom), "input_schema": schema}


def _heading(tool: Json) -> Json:
    description = {"description": tool["description"]} if tool.get("description") else {}
    return {"name": tool["name"], **description}


def _name(tool: Json) -> str:
    return str((tool.get("function") or tool.get("custom") or tool)["name"])


def _mode(given: Any) -> str:
    if given not in _MODES:
        raise bad_field(
            "tool_choice", "must be auto, none, required, a named tool or allowed_tools"
        )
    return _MODES[given]
