"""Who runs a tool: the client, or the provider. A kind that is not listed is the provider's."""

import re
from typing import Final

from gateway.wire.jsoncodec import Json
from gateway.wire.paths import get_path, objects_in

# The Responses items that hold a call, or its result.
FUNCTION_CALLS: Final = (
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
BUILT_IN_CALLS: Final = tuple(
    f"{tool}_call{end}"
    for tool in ("apply_patch", "local_shell", "shell", "computer")
    for end in ("", "_output")
)
# Tools whose schema the provider defines, and whose calls come back to the client.
_OPENAI_CLIENT_TOOLS: Final = ("apply_patch", "local_shell", "computer", "computer_use_preview")
_ANTHROPIC_CLIENT_TOOL: Final = re.compile(
    r"(?:bash|text_editor|memory|wait|computer|computer_toolset|browser_toolset)_\d{8}"
)


def is_function(tool: Json) -> bool:
    """Whether the client itself defines the tool, in the form that every backend knows."""
    kind = tool.get("type")
    if kind is None:  # Anthropic's functions need no type, but nor does `{"google_search": {}}`
        return "name" in tool or "function" in tool
    return kind in ("function", "custom")


def runs_at_client(tool: Json) -> bool:
    if is_function(tool):
        return True
    kind = str(tool.get("type"))
    if kind == "namespace":
        return all(map(runs_at_client, objects_in(tool.get("tools"))))
    if kind == "shell":
        return tool.get("environment") is None or get_path(tool, "environment.type") == "local"
    if kind in ("tool_search", "video_read"):
        return tool.get("execution") == "client"
    return kind in _OPENAI_CLIENT_TOOLS or _ANTHROPIC_CLIENT_TOOL.fullmatch(kind) is not None
