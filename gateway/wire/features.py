"""What a request uses: JSON output, unknown or unsupported fields, and its size."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Final
from zlib import crc32

from gateway.native.threads import interruptible
from gateway.wire import reasoning
from gateway.wire.content import (
    IMAGE_PARTS,
    PLAIN_PARTS,
    TOKENS_PER_IMAGE,
    TOKENS_PER_TURN,
    estimate_tokens,
    every_string,
    is_bare_message,
)
from gateway.wire.conversation import CACHE_MARKERS, Conversation
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path, objects_in
from gateway.wire.request import LIMIT_FIELDS, Generation, Request
from gateway.wire.tools import BUILT_IN_CALLS, FUNCTION_CALLS, is_function

_SENTENCE_END: Final = re.compile(r"\n|[.:?!] ")
_READ_FOR_MARKS: Final = 600  # characters at each end
_SHORTEST_MARKED: Final = 16
# Where JSON output is asked for: on Chat, Responses and Messages, and in Messages' beta field.
_FORMAT_TYPES: Final = (
    "response_format.type",
    "text.format.type",
    "output_config.format.type",
    "output_format.type",
)
# A bare schema, as llama.cpp and SGLang take it, and vLLM in its two spellings.
_SCHEMAS: Final = (
    "json_schema",
    "guided_json",
    "structured_outputs.json",
    "structured_outputs.json_object",
)
_JSON_ROOTS: Final = frozenset(path.partition(".")[0] for path in (*_FORMAT_TYPES, *_SCHEMAS))


def _names(text: str) -> frozenset[str]:
    return frozenset({*text.split(), *CACHE_MARKERS})


# The fields and kinds that the gateway understands. Providers add more every month, so anything
# that is not listed counts as unknown.
#
# From `reasoning` on, these are what SDKs, compatible servers and proxies add to a reply.
_ITEM_FIELDS: Final = _names(
    """type role content name id status phase refusal annotations audio tool_calls tool_call_id
    function_call call_id arguments input output namespace caller tools
    reasoning reasoning_content reasoning_details thinking_blocks extra_content parsed
    parsed_arguments provider_specific_fields"""
)
_PART_FIELDS: Final = _names(
    """type text refusal annotations citations logprobs parsed parsed_output image_url file_id
    detail source id name input caller tool_use_id content is_error"""
)
_CALL_FIELDS: Final = _names("type id index function custom extra_content provider_specific_fields")
_FUNCTION_FIELDS: Final = _names(
    """type function custom name description parameters input_schema strict format
    eager_input_streaming"""
)
_OPTION_FIELDS: Final = {
    **{name: frozenset(options) for name, options in reasoning.OPTIONS.items()},
    "output_config": _names("effort format"),
    "text": _names("format verbosity"),
    "response_format": _names("type json_schema schema"),
    "tool_choice": _names(
        "type name function custom mode tools allowed_tools disable_parallel_tool_use"
    ),
    "stream_options": _names("include_usage include_obfuscation continuous_usage_stats"),
}

_PLAIN_ITEMS: Final = (None, "message", "additional_tools", *FUNCTION_CALLS)
# These matter only to their own turn, unlike a compaction or tools that were loaded.
_SELF_CONTAINED_ITEMS: Final = (
    *BUILT_IN_CALLS,
    *"""reasoning web_search_call file_search_call code_interpreter_call image_generation_call
    mcp_call mcp_approval_request mcp_approval_response""".split(),
)
_SELF_CONTAINED_PARTS: Final = tuple(
    """thinking redacted_thinking document search_result file input_file input_audio audio_url
    video_url server_tool_use web_search_tool_result web_fetch_tool_result mcp_tool_use
    mcp_tool_result code_execution_tool_result bash_code_execution_tool_result
    text_editor_code_execution_tool_result""".split()
)

_STRAY_LIMITS: Final = frozenset(
    {*LIMIT_FIELDS, "num_predict", "max_length", "max_tokens_to_sample", "maxOutputTokens"}
)
# Objects of options, as the servers' native APIs have them and proxies merge them into the call.
_LIMIT_HOLDERS: Final = frozenset(
    """extra_body options parameters sampling_params generation_config generationConfig""".split()
)
_LIMITS_AND_HOLDERS: Final = _STRAY_LIMITS | _LIMIT_HOLDERS

_INPUT_FIELDS: Final = ("prompt", "suffix", "input", "system", "messages", "tools")
# A long prompt is estimated from this many evenly spaced pieces, of this many characters.
_PIECES: Final = 256
_PIECE_LENGTH: Final = 250


def tier_field(request: Request) -> str:
    """Where the request's API takes the name of a fast tier."""
    return "speed" if request.api == "messages" else "service_tier"


# JSON output and tools


def is_structured(request: Generation) -> bool:
    """Whether the answer may be JSON or a tool call.

    Pass the client's own request, since a translation may turn JSON mode into an instruction.
    """
    return wants_json(request) or may_call_tool(request)


def wants_json(request: Generation) -> bool:
    body = request.body
    if not any(name in _JSON_ROOTS for name in body):
        return False
    has_format = any(get_path(body, path) not in (None, "text") for path in _FORMAT_TYPES)
    return has_format or any(get_path(body, path) not in (None, False) for path in _SCHEMAS)


def offers_tools(request: Request) -> bool:
    """Whether it has tools. `tool_choice` is ignored, since it may change from turn to turn."""
    if not isinstance(request, Conversation):
        return False
    return bool(request.all_tools or any(map(request.body.get, ("functions", "mcp_servers"))))


def step_of(request: Request) -> str:
    """`tool_result` if a tool has run since the user last spoke, and otherwise `question`."""
    if isinstance(request, Conversation):
        for item in reversed(request.items[-4:]):
            if (role := request.role_of(item)) != "system":
                return "tool_result" if role == "tool" else "question"
    return "question"


def template_marks(request: Request) -> list[str]:
    """Hashes of the first and last sentences of the instructions, with their digits left out.

    Some sentences hold a user's details, so a template is known by the marks that recur. Policies
    hold these, so how they are made must never change.
    """
    if not isinstance(request, Conversation):
        return []
    texts = request.system_texts() or [request.text_of_item(item) for item in request.items[:1]]
    if not texts:
        return []
    first, last = (
        [plain for plain in map(_plain, _SENTENCE_END.split(end)) if len(plain) >= _SHORTEST_MARKED]
        for end in (texts[0][:_READ_FOR_MARKS], texts[-1][-_READ_FOR_MARKS:])
    )
    return list(dict.fromkeys([f"t{crc32(each) & 0xFFFFFF:06x}" for each in first[:4] + last[-2:]]))


def _plain(sentence: str) -> bytes:
    return sentence.encode(errors="replace").translate(None, b"0123456789").strip()[:80]


def may_call_tool(request: Generation) -> bool:
    if not isinstance(request, Conversation):
        return False
    body = request.body
    if body.get("functions") and body.get("function_call") != "none":
        return True
    choice = body.get("tool_choice")
    if choice and (choice == "none" or get_path(choice, "type") == "none"):
        return False
    # Tools can also be kept at the provider: on a server or in a prompt.
    has_stored_prompt = "prompt" in body and get_path(body, "prompt.id")
    return bool(request.all_tools or body.get("mcp_servers") or has_stored_prompt)


# What the gateway understands, and what it only passes on


def is_understood(item: Json) -> bool:
    """Whether all of this turn is known, so that it is known what dropping it would lose."""
    if is_bare_message(item):
        return True
    kind = item.get("type")
    if kind not in _PLAIN_ITEMS:
        return kind in _SELF_CONTAINED_ITEMS
    return (
        _has_only(item, _ITEM_FIELDS)
        and _knows_parts(item.get("content") or item.get("output"))
        and all(_has_only(call, _CALL_FIELDS) for call in objects_in(item.get("tool_calls")))
    )


def extra_fields(request: Conversation) -> set[str]:
    """The top-level fields that are not the API's own, nor a known way to set a limit or effort."""
    body = reasoning.without_reasoning(request.body)
    names = body.keys() - request.standard_fields - {*LIMIT_FIELDS}
    return {name for name in names if body[name] is not None}


def has_unknown_inside(request: Conversation) -> bool:
    """Whether a turn, a function or an object of options holds something unknown."""
    body = request.body
    functions = [tool for tool in request.all_tools if is_function(tool)]
    return not (
        all(_has_only(body[name], _OPTION_FIELDS[name]) for name in _OPTION_FIELDS.keys() & body)
        and get_path(body, "thinking.type") in reasoning.THINKING_TYPES
        and all(_has_only(tool, _FUNCTION_FIELDS) for tool in interruptible(functions))
        and all(
            _has_only(tool.get("function"), _FUNCTION_FIELDS) for tool in interruptible(functions)
        )
        and _knows_parts(body.get("system"))
        and all(map(is_understood, interruptible(request.items)))
    )


def _knows_parts(content: Any) -> bool:
    return all(
        _has_only(part, _PART_FIELDS) and _knows_parts(part.get("content"))
        if part.get("type") in PLAIN_PARTS + IMAGE_PARTS
        else part.get("type") in _SELF_CONTAINED_PARTS
        for part in interruptible(objects_in(content))
    )


def _has_only(holder: Any, fields: frozenset[str]) -> bool:
    """Null fields do not count: SDKs send many when a reply is given back to them."""
    if not isinstance(holder, dict) or fields.issuperset(holder):
        return True
    return all(holder[name] is None for name in holder.keys() - fields)


# Fields that a backend would accept and then silently ignore


def fields_used(request: Request, entries: Sequence[str]) -> list[str]:
    """Those of the entries that the request asks for, as its client would name them.

    A profile lists entries in `lacks` and `ignores`. Each is an API and a dotted path, which runs
    through arrays and may end in a comparison: `responses.tools.type=mcp`, `chat.n!=1`.
    """
    used = []
    for api, path, comparison, operand in map(_parse, entries):
        if api != request.api:
            continue
        values = _values_at(request.body, path.split("."))
        if comparison == "=":
            if operand in values:
                used.append(f"{path}={operand}")
        elif any(_differs(value, operand) for value in values):
            used.append(path)
    return used


def path_of(field: str) -> str:
    return field.partition("=")[0]


@lru_cache(maxsize=1024)
def _parse(entry: str) -> tuple[str, str, str, str | None]:
    field, *rest = re.split("(!?=)", entry, maxsplit=1)
    api, _, path = field.partition(".")
    return (api, path, rest[0], rest[1]) if rest else (api, path, "", None)


def _values_at(value: Any, keys: list[str]) -> Iterator[Any]:
    for each in value if isinstance(value, list) else (value,):
        if not keys:
            yield each
        elif isinstance(each, dict):
            yield from _values_at(each.get(keys[0]), keys[1:])


def _differs(value: Any, harmless: str | None) -> bool:
    """Whether a field asks for anything. An empty object can: `web_search_options: {}` does."""
    if value is None or value is False or value == "":
        return False
    if harmless is None:
        return True
    if isinstance(value, dict):  # such as Anthropic's `tool_choice: {type: auto}`
        value = value.get("type", value)
    return (f"{value:g}" if isinstance(value, float) else str(value)) != harmless


# Output limits outside the usual fields


def with_stray_limits_lowered(body: Json, limit: int) -> Json:
    """Lower each field that some server or proxy might take as a limit above `limit`.

    The gateway cannot tell whether a backend reads such a field, so it neither treats it as the
    client's limit nor removes it.
    """
    lowered = body
    for name in [name for name in body if name in _LIMITS_AND_HOLDERS]:
        value = body[name]
        if name in _LIMIT_HOLDERS:
            value = with_stray_limits_lowered(value, limit) if isinstance(value, dict) else value
        elif value is not None and not (type(value) is int and 0 < value <= limit):
            value = limit  # 0, -1 and -2 can mean no limit, and a string can be read as a number
        if value is not body[name]:
            lowered = {**lowered, name: value}
    return lowered


# The size of the prompt


def estimate_input_tokens(request: Request) -> int:
    """Estimate from the decoded text, so that the JSON's spacing and escapes do not count."""
    body = request.body
    if not isinstance(request, Conversation):
        inputs = [body.get(name) for name in _INPUT_FIELDS]
        return _tokens_in(every_string(inputs)) + _token_ids_in(inputs)
    items = request.items
    texts = every_string([body.get(request.system_field or ""), get_path(body, "prompt")])
    for item in items:
        texts += (item["content"],) if is_bare_message(item) else every_string(item)
    texts += [encode(body[name]).decode() for name in ("tools", "functions") if body.get(name)]
    files = request.image_count()
    return _tokens_in(texts) + TOKENS_PER_TURN * len(items) + TOKENS_PER_IMAGE * files


def _tokens_in(texts: list[str]) -> int:
    text = "".join(texts)
    if len(text) <= _PIECES * _PIECE_LENGTH:
        return estimate_tokens(text)
    starts = range(0, len(text), len(text) // _PIECES)
    sample = "".join(text[start : start + _PIECE_LENGTH] for start in starts)
    return estimate_tokens(sample) * len(text) // len(sample)


def _token_ids_in(value: object) -> int:
    """Completions and embeddings also take a prompt that is tokens already."""
    if not isinstance(value, list) or not value:
        return 0
    return len(value) if type(value[0]) is int else sum(map(_token_ids_in, value))
