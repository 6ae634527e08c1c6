"""The text and the files inside a turn or a piece of output, however its API wraps them."""

import re
import string
from collections.abc import Iterator, Mapping
from typing import Any, Final

from gateway.native import allow_thread_switch
from gateway.native.threads import interruptible
from gateway.wire.jsoncodec import Json, encode
from gateway.wire.paths import get_path, objects_in
from gateway.wire.tools import FUNCTION_CALLS

TEXT_PARTS: Final = ("text", "input_text", "output_text")
IMAGE_PARTS: Final = ("image_url", "input_image", "image")
PLAIN_PARTS: Final = (*TEXT_PARTS, "refusal", "tool_use", "tool_result")  # which any model can take

BYTES_PER_TOKEN: Final = 4  # for a guess that does not read the text
BACKGROUND_TOKENS: Final = 4096  # a guess at an answer that is written after its call has ended
TOKENS_PER_TURN: Final = 4  # the chat template's own
TOKENS_PER_IMAGE: Final = 1600  # about the most that a provider charges for one

_BARE_ROLES: Final = ("user", "assistant", "system", "developer")
_TEXT_HOLDERS: Final = ("content", "output", "text")
_FILE_PARTS: Final = (
    *IMAGE_PARTS,
    *"file input_file input_audio computer_screenshot image_generation_call base64".split(),
)
_EDITABLE_PARTS: Final = (*TEXT_PARTS, "tool_result")
_TEXTS_AND_FILES: Final = (*TEXT_PARTS, *_FILE_PARTS, "document", "search_result")
_DATA_URL: Final = re.compile(r"data:[^,]{0,200};base64,")
# Surrogates stay as they are written, since alone they cannot be encoded.
_ESCAPE: Final = re.compile(r"\\u(?![dD][89a-fA-F])([0-9a-fA-F]{4})")
# Fields that hold labels, links or encoded data.
_NOT_WORDS: Final = frozenset(
    """type role id status name detail media_type cache_control prompt_cache_breakpoint url
    image_url audio_url file_url file_data input_audio encrypted_content signature""".split()
)
# Fields whose keys the client or the model chose, so that keys are text too.
_FREE_FORM: Final = frozenset(
    """parameters input_schema output_schema schema json_schema guided_json structured_outputs
    input input_examples arguments variables chat_template_kwargs documents""".split()
)
_SECRETS: Final = frozenset(
    "authorization authorization_token headers api_key domain_secrets server_url".split()
)
# Top-level fields that hold prompt text, other than the turns and tools.
_PROMPT_FIELDS: Final = frozenset(
    """prompt response_format text output_config output_format prediction chat_template grammar
    guided_choice guided_grammar guided_regex context_management compaction""".split()
)
# Top-level fields that no model reads.
_UNREAD_FIELDS: Final = frozenset(
    """model metadata client_metadata user safety_identifier prompt_cache_key cache_salt stop
    stop_sequences mcp_servers""".split()
).union(_SECRETS)
# An image, a signature or sealed reasoning, under whatever name.
_ENCODED: Final = re.compile(r"(?=\D*\d)(data:[^,]{0,100},)?[\w+/=-]{128,}", re.ASCII)

_AT_ONCE: Final = 200_000  # characters that are counted before another thread may run
_WORD_BYTES: Final = (string.ascii_letters + " ").encode()
_ASCII_BYTES: Final = bytes(range(128))

# How much of an object's text `_collect` takes.
_WORDS: Final = 0  # every field but labels, ids and files
_READABLE: Final = 1  # also names and free-form data, but no secrets
_EVERYTHING: Final = 2  # keys too, as is right inside free-form data


def text_of(content: Any) -> str:
    """The text in a message's content, including that of tool results and text documents."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(text for part in interruptible(content) if (text := text_of(part)))
    if not isinstance(content, dict):
        return ""
    if content.get("type") == "text" and "data" in content:
        return text_of([content["data"], content.get("text")])
    return text_of([content[key] for key in ("text", "content", "source") if key in content])


def texts_in(holder: Json) -> list[str]:
    """Each separate text in a turn, down to those inside tool results."""
    texts = []
    for value in map(holder.get, _TEXT_HOLDERS):
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, list):
            texts += [
                text
                for part in interruptible(value)
                if isinstance(part, dict)
                for text in texts_in(part)
            ]
    return texts


def editable_texts(holder: Json) -> list[str]:
    """Those of a turn's texts that are plain text, or a tool's result in plain text."""
    field = _text_field(holder)
    if isinstance(value := holder.get(field), str):
        return [value]
    return [
        text
        for part in interruptible(objects_in(value))
        if _is_editable(part)
        for text in editable_texts(part)
    ]


def with_texts(holder: Json, replacements: Mapping[str, str]) -> Json:
    """A turn with some of the texts that `editable_texts` gave replaced."""
    field = _text_field(holder)
    if isinstance(value := holder.get(field), str):
        return holder | {field: replacements.get(value, value)}
    if not isinstance(value, list):
        return holder
    parts = [
        with_texts(part, replacements) if _is_editable(part) else part
        for part in interruptible(value)
    ]
    return holder | {field: parts}


def _text_field(holder: Json) -> str:
    kind = holder.get("type")
    return "text" if kind in TEXT_PARTS else "output" if kind in FUNCTION_CALLS else "content"


def _is_editable(part: Any) -> bool:
    return get_path(part, "type") in _EDITABLE_PARTS


def is_bare_message(item: Json) -> bool:
    """The commonest turn: a role that every model knows, a string, and nothing else."""
    return len(item) == 2 and type(item.get("content")) is str and item.get("role") in _BARE_ROLES


def is_text_part(part: Json) -> bool:
    return part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def is_text_or_file(part: Json) -> bool:
    return part.get("type") in _TEXTS_AND_FILES


# Every string that a model may read, for moderation and for metering


def every_string(value: Any) -> list[str]:
    """All that a model may read as words.

    A field counts unless it is known not to, so that a new kind of part cannot slip past
    moderation.
    """
    found: list[str] = []
    _collect(value, _WORDS, found)
    return found


def texts_within(value: Any) -> list[str]:
    """The words in a piece of output, whose kind the gateway may never have seen."""
    return [text for text in every_string(value) if text and not _ENCODED.fullmatch(text)]


def words_in(value: Any) -> str:
    return "\n".join(texts_within(value))


def input_text(given: Any) -> str:
    """A tool's input as text. The model chose its keys too, so they are included."""
    return given if type(given) is str else encode(given).decode() if given else ""


def readable_text(value: Any) -> str:
    """What moderation reads of a turn or a tool: `every_string`, with names and free-form keys."""
    found: list[str] = []
    _collect(value, _READABLE, found)
    return "\n".join(filter(None, found))


def readable_fields(body: Json, read_elsewhere: tuple[str | None, ...]) -> list[str]:
    """The `readable_text` of a request's other fields, such as a schema or a template's variables.

    Of a field that is not known, only phrases are taken, since a single word may be a secret.
    """
    texts = []
    for name, value in body.items():
        if (
            name in _UNREAD_FIELDS
            or name in read_elsewhere
            or not isinstance(value, (str, list, dict))
        ):
            continue
        if name in _FREE_FORM:
            texts.append(readable_text({name: value}))
        elif name not in _PROMPT_FIELDS:
            texts.append("\n".join(filter(_is_phrase, readable_text(value).split("\n"))))
        else:
            texts.append(readable_text(value))
    return [text for text in texts if text]


def _collect(value: Any, reach: int, found: list[str]) -> None:
    if isinstance(value, str):
        if reach != _EVERYTHING or not _DATA_URL.match(value):
            found.append(value)
    elif isinstance(value, list):
        for entry in interruptible(value):
            _collect(entry, reach, found)
    elif isinstance(value, dict):
        for key, inner in value.items():
            if reach == _EVERYTHING:
                found.append(key)
                _collect(inner, reach, found)
            elif reach == _READABLE:
                _collect_readable_field(value, key, inner, found)
            elif _holds_words(value, key):
                _collect(inner, reach, found)


def _collect_readable_field(holder: Json, key: str, value: Any, found: list[str]) -> None:
    if key in _SECRETS:
        return
    is_image = key == "result" and holder.get("type") == "image_generation_call"
    if key in _FREE_FORM:
        _collect(_unescaped(value) if key == "arguments" else value, _EVERYTHING, found)
    elif key == "name" or (_holds_words(holder, key) and not is_image):
        _collect(value, _READABLE, found)
    elif isinstance(value, str) and " " in value:  # a chat template may print an id or a role
        found.append(value)


def _holds_words(holder: Json, key: str) -> bool:
    is_binary = key == "data" and holder.get("type") != "text"
    return not (is_binary or key in _NOT_WORDS or key.endswith("_id"))


def _unescaped(arguments: Any) -> Any:
    """A call's arguments are JSON in a string, whose escapes would hide words from a checker."""
    if not (isinstance(arguments, str) and "\\u" in arguments):
        return arguments
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), arguments)


def _is_phrase(text: str) -> bool:
    return " " in text or not text.isascii()


# Files


def file_sizes(value: Any) -> Iterator[int]:
    """For each image, file or recording, the characters that it takes up in the request."""
    if isinstance(value, list):
        for entry in interruptible(value):
            yield from file_sizes(entry)
    elif isinstance(value, dict):
        if _is_file(value):
            yield _characters(value)
            return
        for key, inner in value.items():
            if not isinstance(inner, str):
                yield from file_sizes(inner)
            elif key not in _TEXT_HOLDERS and _DATA_URL.match(inner):  # in a part of a new kind
                yield len(inner)


def _is_file(part: Json) -> bool:
    if part.get("type") == "document":
        return get_path(part, "source.type") not in ("text", "content")
    return part.get("type") in _FILE_PARTS


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    return len(value) if isinstance(value, str) else 0


# Estimating tokens without a tokenizer


def estimate_tokens(text: str | bytes) -> int:
    """Prose takes a token per 4.5 letters; digits, signs and other scripts take far more."""
    if len(text) <= _AT_ONCE:
        return round(_tokens_in(text))
    tokens = 0.0
    for at in range(0, len(text), _AT_ONCE):
        tokens += _tokens_in(text[at : at + _AT_ONCE])
        allow_thread_switch()
    return round(tokens)


def _tokens_in(text: str | bytes) -> float:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    others = data.translate(None, _WORD_BYTES)
    foreign = len(others.translate(None, _ASCII_BYTES))
    return (len(data) - len(others)) / 4.5 + (len(others) - foreign) * 0.7 + foreign / 3
