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
    "context_length_exceeded": 400,
    "invalid_prompt": 400,
    "insufficient_quota": 429,
    "rate_limit_exceeded": 429,
    "server_error": 500,
}
_IDENTIFIER = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)


def openai_envelope(error: GatewayError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if error.status in (401, 403, 429):
        kind = _ANTHROPIC_TYPES[error.status]
    fields = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": {**fields, **error.original, "message": error.message}}


def anthropic_envelope(error: GatewayError) -> Json:
    kind = (
        _ANTHROPIC_TYPES.get(error.status) or _ANTHROPIC_TYPES[400 if error.status < 500 else 500]
    )
    fields = error.original or {"code": error.code}
    return {"type": "error", "error": {"type": kind, **fields, "message": error.message}}


def backend_error(payload: Any, status: int | None = None) -> GatewayError:
    """Read a backend's error, whatever its shape. Without a status, infer one."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict):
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
    return GatewayError(
        status or _infer_status(details.get("code"), names),
        names[0] if names else "backend_error",
        str(message) if message else "The backend reported an error without a message.",
        param=param if isinstance(param, str) else None,
        original=details,
    )


def _infer_status(code: object, names: list[str]) -> int:
    if re.fullmatch("[45][0-9][0-9]", str(code)):
        return int(str(code))
    return next((_STATUS_BY_NAME[name] for name in names if name in _STATUS_BY_NAME), 502)
