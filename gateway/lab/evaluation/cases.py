"""The cases file: a request on each line, with what is expected of its answer."""

from dataclasses import dataclass
from pathlib import Path

from gateway.errors import GatewayError
from gateway.lab.evaluation import checks
from gateway.lab.evaluation.checks import Checks
from gateway.lab.evaluation.variants import header_for_rule
from gateway.lab.rows import read_rows, with_plain_keys
from gateway.policy.compiled import Policy
from gateway.policy.levers import Levers
from gateway.policy.match import LABEL_HEADER
from gateway.policy.problems import closest, suggestion
from gateway.proxy.matching import facts_of
from gateway.proxy.planner import team_for
from gateway.upstream.headers import headers_that_matter
from gateway.wire.apis import CONVERSATIONS, guess_api
from gateway.wire.chat.request import ChatRequest
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json

_ALIASES = {
    "input": "prompt",
    "query": "prompt",
    "question": "prompt",
    "answer": "reference",
    "expected": "exact",
    "json_schema": "schema",
    "relevant_ids": "relevant",
}
# Left out are those that a cases file is likelier to use for notes of its own.
_PARAMETERS = sorted(ChatRequest.standard_fields - {"messages", "metadata", "user", "prediction"})
_CHECK_GROUPS = ("checks", "expect")
_KEYS = ("id", "prompt", "system", "messages", "request", "api", "team", *_PARAMETERS, *checks.KEYS)


@dataclass(frozen=True)
class Case:
    id: str
    line: int
    team: str
    request: Conversation
    levers: Levers  # of the rule that it matches
    checks: Checks
    headers: dict[bytes, bytes]


def read_cases(path: Path, policy: Policy, model: str | None, team: str | None) -> list[Case]:
    """`model` and `team` are for the cases that name none."""
    lines: dict[str, int] = {}

    def convert(row: Json, line: int) -> Case:
        headers, row = _headers(row, policy), _with_known_keys(row)
        name = str(row.get("id", f"line-{line}"))
        if name in lines:
            raise ValueError(f"line {lines[name]} has the id {name!r:.60} too")
        lines[name] = line
        try:
            request = _request(row, model or _usual_model(policy))
            asked, facts = policy.model(request.model or ""), facts_of(request, headers)
        except GatewayError as error:
            raise ValueError(error.message) from None
        its_team = team_for(policy, row.get("team", team), asked, facts)
        rule = policy.rule_for(its_team, asked, facts)
        kept = headers_that_matter(headers, policy)
        kept.pop("prefer", None)  # a rule may match on it, but an eval waits for its answers
        sent = {key.encode("latin-1"): value.encode("latin-1") for key, value in kept.items()}
        sent |= header_for_rule(rule)
        return Case(name, line, its_team, request, rule.levers.if_enforced, Checks.read(row), sent)

    return read_rows(path, convert)


def _headers(row: Json, policy: Policy) -> dict[bytes, bytes]:
    """Under a policy that matches on neither, `label` and `headers` may be the user's own notes."""
    label, given = row.get("label"), row.get("headers") or {}
    if not (isinstance(given, dict) and all(isinstance(v, str | int) for v in given.values())):
        if policy.matched_headers:
            raise ValueError("""'headers' should be an object, such as {"x-app": "ios"}""")
        given = {}
    if isinstance(label, str | int):
        given = {LABEL_HEADER.decode(): label} | given
    return {
        name.strip().lower().encode(errors="replace"): str(value).encode(errors="replace")
        for name, value in given.items()
    }


def _with_known_keys(row: Json) -> Json:
    """Other keys are the user's own notes, unless they look like a slip that would skip a check."""
    entries = [(key, value, False) for key, value in row.items() if key not in _CHECK_GROUPS]
    for group in (name for name in _CHECK_GROUPS if name in row):
        if not isinstance(row[group], dict):
            raise ValueError(f"""'{group}' should be an object, such as {{"contains": "Paris"}}""")
        entries += [(key, value, True) for key, value in with_plain_keys(row[group]).items()]
    known: Json = {}
    for key, value, is_check in entries:
        name, allowed = _ALIASES.get(key, key), checks.KEYS if is_check else _KEYS
        if name in known:
            raise ValueError(f"gives '{name}' twice, once as '{key}'")
        if name in allowed:
            known[name] = value
        elif is_check or _is_slip(key):
            raise ValueError(f"unknown key {key!r:.60}{suggestion(key, allowed)}")
    return known


def _is_slip(key: str) -> bool:
    meant = closest(key, _KEYS) if len(key) > 3 else None
    return meant is not None and meant[:2] == key[:2] and abs(len(meant) - len(key)) <= 1


def _request(row: Json, model: str | None) -> Conversation:
    body = row.get("request")
    if body is None:
        body = {"messages": _messages(row)}
    elif not isinstance(body, dict):
        raise ValueError("'request' should be a request body, as an object")
    body = {"model": model} | {key: row[key] for key in _PARAMETERS if key in row} | body
    if body["model"] is None:
        raise ValueError("names no model; add 'model', or give --model")
    api = str(row.get("api", guess_api(body)))
    if api not in CONVERSATIONS:
        raise ValueError(f"there is no api {api!r:.60}{suggestion(api, CONVERSATIONS)}")
    # The gateway streams from the backend either way, and times the first token there.
    kept = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    request = CONVERSATIONS[api](kept)
    request.validate()
    return request


def _messages(row: Json) -> list[Json]:
    messages, prompt = row.get("messages"), row.get("prompt")
    if messages is None:
        if not (isinstance(prompt, str) and prompt.strip()):
            raise ValueError("needs a 'prompt' with text, 'messages' or a whole 'request'")
        messages = [{"role": "user", "content": prompt}]
    elif not isinstance(messages, list):
        raise ValueError("'messages' should be a list")
    return (
        [{"role": "system", "content": row["system"]}, *messages] if "system" in row else messages
    )


def _usual_model(policy: Policy) -> str | None:
    """The first listed model that is no rule's small tier."""
    small = {rule.written.route.simple for rule in policy.rules if rule.written.route}
    return next((name for name in policy.models if name not in small), None)
