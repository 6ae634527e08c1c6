"""The tools of a Responses request as plain functions, and which tool each function stands for."""

import re
from typing import Any

from gateway.errors import bad_field
from gateway.policy.profiles import Profile
from gateway.wire.jsoncodec import Json
from gateway.wire.tools import BUILT_INS, Tool, input_schema, runs_at_client
from gateway.wire.translate.draft import Draft, function_tool, refuse_unless_ignored
from gateway.wire.translate.fields import function_name, hashed_name, untranslatable

_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DEFAULT_NAMESPACE = "functions"


def flat_name(name: Any, namespace: Any) -> Any:
    """A tool's name as a function. Adding other tools never changes it."""
    if namespace in (None, "", _DEFAULT_NAMESPACE):
        return function_name(name)
    joined = f"{namespace}__{name}"
    return joined if _FUNCTION_NAME.fullmatch(joined) else hashed_name(joined)


class Toolbox:
    """Collects the tools that a request declares, in its `tools` field and among its items."""

    def __init__(self, draft: Draft, profile: Profile) -> None:
        self.by_name: dict[str, Tool] = {}
        self._functions: dict[str, Json] = {}
        self._draft = draft
        self._profile = profile

    def add(self, tools: Any, param: str, namespace: str | None = None) -> list[str]:
        """Declare tools, deferred ones too, and return the names that the model knows them by."""
        names = []
        for index, tool in enumerate(tools):
            kind, place = tool["type"], f"{param}[{index}]"
            if kind == "namespace" and namespace is None:
                members = self.add(tool["tools"], f"{place}.tools", tool["name"])
                if members and tool.get("description"):  # said once, before the first of them
                    first = self._functions[members[0]]["function"]
                    texts = (tool["description"], first.get("description"))
                    first["description"] = "\n\n".join(filter(None, texts))
                names += members
            elif kind in ("function", "custom"):
                schema = input_schema(tool.get("format")) if kind == "custom" else None
                known = Tool(kind, tool["name"], namespace)
                names.append(self._declare(known, tool, schema or tool.get("parameters"), place))
            elif kind in BUILT_INS and runs_at_client(tool):
                built_in = BUILT_INS[kind]
                source = {"description": tool.get("description") or built_in.description}
                schema = tool.get("parameters") or built_in.parameters
                names.append(self._declare(Tool(kind, kind), source, schema, place))
            else:
                refuse_unless_ignored(self._draft, tool, place, "responses", self._profile)
        return names

    def offer(self, choice: Any, parallel: object) -> None:
        """Put the tools in the draft, with the choice among them."""
        functions = self._functions
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            # Few servers know this choice, and leaving the other tools out means the same.
            allowed = {name for tool in choice["tools"] for name in self._named(tool)}
            functions = {name: tool for name, tool in functions.items() if name in allowed}
            choice = choice["mode"]
        elif isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": self._named(choice)[0]}}
        if functions:
            options = {"tool_choice": choice, "parallel_tool_calls": parallel}
            self._draft.body["tools"] = list(functions.values())
            self._draft.body |= {key: value for key, value in options.items() if value is not None}
        elif choice not in (None, "auto", "none"):
            raise bad_field("tool_choice", "requires a call, but there is no tool to call")

    def _declare(self, tool: Tool, source: Json, schema: Json | None, param: str) -> str:
        name: str = flat_name(tool.name, tool.namespace)
        if self.by_name.setdefault(name, tool) != tool:
            raise untranslatable(param, f"a second tool that would be called {name!r:.80}")
        self._functions[name] = function_tool(name, source, schema)
        if source.get("defer_loading") and param.startswith("tools"):
            self._draft.deferred.add(name)
        else:  # a search has found it
            self._draft.deferred.discard(name)
        return name

    def _named(self, wanted: Json) -> list[str]:
        kind = wanted["type"]
        name = wanted["name"] if kind in ("function", "custom", "namespace") else kind
        if (flat := flat_name(name, wanted.get("namespace"))) in self.by_name:
            return [flat]
        known = self.by_name.items()
        if found := [flat for flat, tool in known if name in (tool.name, tool.namespace)]:
            return found
        raise bad_field("tool_choice", f"names {name!r:.80}, which is not among the tools")
