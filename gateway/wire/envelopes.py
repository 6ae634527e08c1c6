"""Error envelopes: reading the many that backends send, writing the two that clients expect."""

import re
from typing import Any

from gateway.errors import GatewayError
from gateway.wire.jsoncodec import Json

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# An error inside a stream has no status line, only a name.
_STATUS_BY_NAME = {name: status for status, name in _ANTHROPIC_TYPES.items()} | {
    "invalid_api_key": 401,
    "conflict_error": 409,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "vector_store_timeout": 504,
}
# Providers keep adding codes for what is wrong with a request, and they name them alike.
_CALLERS_MISTAKE = re.compile(
    r"""^(invalid_(?!response|output)|unsupported_|bad_?request|context_(length|window))
    | ^(empty_|failed_to_download_)?(image|file)(_|$) | ^content_filter | ^data_residency
    | _(policy|policy_violation|too_large|too_long|too_small)$""",
    re.VERBOSE | re.IGNORECASE,
)
_ABOUT_CONTENT = re.compile(r"image|policy|content_filter|data_residency|^invalid_prompt$")
TOO_LONG = "context_length_exceeded"
_ANTHROPICS_TOO_LONG = "prompt is too long"
# As OpenAI, Anthropic, vLLM, SGLang, llama.cpp and Gemini say it.
_SAYS_TOO_LONG = re.compile(
    rf"{TOO_LONG}|{_ANTHROPICS_TOO_LONG}|exceed_context_size|maximum (?:context|model) length"
    r"|(?:exceeds?|longer than).{0,40}context (?:window|length|size|limit)"
    r"|input token count.{0,40}exceeds",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)


class BackendError(GatewayError):
    """An error that the backend reported, as opposed to one that the gateway found."""

    request_id: str | None = None  # which the provider's support asks for


def openai_envelope(error: GatewayError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if error.status in (401, 403, 429):
        kind = _ANTHROPIC_TYPES[error.status]
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": {**fields, **error.original, "message": error.message}, **_trace(error)}


def anthropic_envelope(error: GatewayError) -> Json:
    kind = (
        _ANTHROPIC_TYPES.get(error.status) or _ANTHROPIC_TYPES[400 if error.status < 500 else 500]
    )
    fields = error.original or {"code": error.code}
    details = {"type": kind, **fields, "message": error.message}
    return {"type": "error", "error": details, **_trace(error)}


def backend_error(payload: Any, status: int | None = None) -> GatewayError:
    """Read a backend's error, whatever its shape. Without a status, infer one."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    request_id = None
    if isinstance(payload, dict):
        request_id = payload.get("request_id")
        payload = payload.get("error") or payload
    details: Json = payload if isinstance(payload, dict) else {}
    # An error without a wrapper carries the wrapper's own label: `"type": "error"`.
    details = {name: value for name, value in details.items() if value != "error"}
    message = details.get("message") or details.get("detail") or payload
    # Only a short identifier may stand for the error in records: messages can quote the prompt.
    names = [
        name
        for name in (details.get("code"), details.get("type"))
        if isinstance(name, str) and _IDENTIFIER.fullmatch(name)
    ]
    param = details.get("param")
    error = BackendError(
        status or _infer_status(details, names),
        names[0] if names else "backend_error",
        str(message) if message else "The backend reported an error without a message.",
        param=param if isinstance(param, str) else None,
        original=details,
    )
    error.request_id = request_id if isinstance(request_id, str) else None
    return error


def is_about_content(error: GatewayError) -> bool:
    """Whether the backend refused the prompt's text or images, and not the request's form."""
    return _ABOUT_CONTENT.search(error.code) is not None


def is_too_long(error: GatewayError) -> bool:
    said = f"{error.code} {error.message[:2000]}"
    return error.status in (400, 413, 422, 500) and _SAYS_TOO_LONG.search(said) is not None


def as_too_long(error: GatewayError, *, for_anthropics_client: bool) -> GatewayError:
    """The error in the words by which an agent knows to compact its history.

    Codex and OpenAI's SDKs go by the code. Claude Code reads the message, and its two counts.
    """
    message = error.message
    if for_anthropics_client and _ANTHROPICS_TOO_LONG not in message.lower():
        counts = sorted(map(int, re.findall(r"\b\d{3,9}\b", message.replace(",", ""))[:2]))
        figures = f": {counts[1]} tokens > {counts[0]} maximum" if len(counts) == 2 else ""
        message = f"{_ANTHROPICS_TOO_LONG}{figures}. {message}"
    elif for_anthropics_client or error.original.get("code", error.code) == TOO_LONG:
        return error
    reworded = BackendError(400, TOO_LONG, message, param=error.param, headers=error.headers)
    reworded.request_id = error.request_id if isinstance(error, BackendError) else None
    return reworded


def failed_answer(reason: str, message: str) -> GatewayError:
    """The model could not finish this answer. It does not count against the replica's health."""
    return GatewayError(502, "generation_failed", message, original={"reason": reason})


def _trace(error: GatewayError) -> Json:
    request_id = error.request_id if isinstance(error, BackendError) else None
    return {"request_id": request_id} if request_id else {}


def _infer_status(details: Json, names: list[str]) -> int:
    for field in ("code", "status", "status_code"):
        if re.fullmatch("[45][0-9][0-9]", number := str(details.get(field))):
            return int(number)
    for name in names:  # the code, which says more, and then the type
        if name in _STATUS_BY_NAME:
            return _STATUS_BY_NAME[name]
        if _CALLERS_MISTAKE.search(name):
            return 400
    return 404 if any(name.endswith("_not_found") for name in names) else 502
