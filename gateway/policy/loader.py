"""Loading a policy: read, validate, compile."""

import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr

from gateway.policy.compiled import Policy
from gateway.policy.compiler import compile_policy
from gateway.policy.document import Document, read_document
from gateway.policy.problems import PolicyError, Problem
from gateway.policy.validation import validate
from gateway.settings import Settings


def read_policy_file(path: Path, max_size: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_size + 1)
    except OSError as error:
        raise PolicyError([Problem(str(path), None, f"cannot be read: {error.strerror}")]) from None
    if len(content) > max_size:
        message = f"is larger than {max_size} bytes; the limit is GATEWAY_MAX_POLICY_SIZE"
        raise PolicyError([Problem(str(path), None, message)])
    return content


def parse_policy(
    content: bytes, path: Path, settings: Settings, environ: Mapping[str, str] = os.environ
) -> Policy:
    document = read_document(str(path), content, environ, settings.max_policy_nodes)
    return compile_policy(validate(document), document)


def load_policy(path: Path, settings: Settings) -> Policy:
    return parse_policy(read_policy_file(path, settings.max_policy_size), path, settings)


def passthrough_policy(upstream: SecretStr, key: SecretStr | None) -> Policy:
    """The policy behind `--upstream`: one backend and no lever, so no answer changes."""
    backend = {"url": upstream.get_secret_value()}
    if key:
        backend["api_key"] = key.get_secret_value()
    document = Document("--upstream", {"version": 1, "backends": {"upstream": backend}})
    return compile_policy(validate(document), document)
