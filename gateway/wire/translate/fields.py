"""What every translation does with fields: take them, rename them, or refuse them by name."""

import hashlib
import re
from typing import Any, Final

from gateway.errors import GatewayError
from gateway.wire.jsoncodec import Json

LONGEST_NAME: Final = 64  # of a function, at OpenAI and Gemini


def untranslatable(param: str, what: str = "", advice: str = "") -> GatewayError:
    subject = f"'{param}' is {what}, which" if what else f"'{param}'"
    message = f"{subject} cannot be translated for this model's backend, which speaks another API."
    return GatewayError(400, "unsupported_parameter", f"{message} {advice}".strip(), param=param)


def in_clients_words(error: GatewayError, names: dict[str, str]) -> GatewayError:
    """An error about a draft. `names` has the client's own name for each of Chat's fields."""
    param = error.param or ""
    name = next((ours for chats, ours in names.items() if param.startswith(chats)), param)
    message = error.message.replace(f"'{param}'", f"'{name}'", 1)
    return GatewayError(error.status, error.code, message, param=name)


def present(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}


def function_name(name: Any) -> Any:
    """The name itself, unless it is too long. Adding other tools never changes the result."""
    return hashed_name(name) if type(name) is str and len(name) > LONGEST_NAME else name


def hashed_name(name: str) -> str:
    """A valid name that keeps the end of this one, which says most about the tool."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name[-55:])}_{digest}"
