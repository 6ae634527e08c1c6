"""What rules can see of a request. Live requests, `explain` and `eval` all choose a rule by it."""

from collections.abc import Mapping
from functools import cached_property

from gateway.errors import bad_field
from gateway.policy.compiled import Rule, first_that_holds
from gateway.policy.match import LABEL_HEADER, Header, as_label, header_text
from gateway.records.record import Record
from gateway.wire.features import (
    estimate_input_tokens,
    offers_tools,
    step_of,
    template_marks,
    wants_json,
)
from gateway.wire.request import Generation, Request

_LABEL_FIELD = "gateway_label"


class RequestFacts:
    """Each fact is worked out only if a rule asks for it, and then once."""

    def __init__(self, request: Request, headers: Mapping[bytes, bytes], label: str | None) -> None:
        self.label = label
        self.api = request.api
        self._request = request
        self._headers = headers
        self._header_matches: dict[str, bool] = {}

    @cached_property
    def template(self) -> list[str]:
        return template_marks(self._request)

    @cached_property
    def step(self) -> str:
        return step_of(self._request)

    @cached_property
    def tools(self) -> bool:
        return offers_tools(self._request)

    @cached_property
    def structured(self) -> bool:
        return isinstance(self._request, Generation) and wants_json(self._request)

    @cached_property
    def input_tokens(self) -> int:
        return estimate_input_tokens(self._request)

    def has_header(self, wanted: Header) -> bool:
        value = self._headers.get(wanted.name)
        holds = value is not None and wanted.accepts(header_text(value))
        self._header_matches[wanted.digest] = holds
        return holds

    def add_to(self, record: Record) -> None:
        """Record the facts that were worked out, so that `gateway whatif` can choose a rule."""
        known = vars(self)
        record.has_tools, record.wants_json = known.get("tools"), known.get("structured")
        record.estimated_input = known.get("input_tokens")
        record.template, record.step = known.get("template"), known.get("step")
        record.header_matches = self._header_matches or None


def choose_rule(
    rules: tuple[Rule, ...], request: Request, headers: Mapping[bytes, bytes], record: Record
) -> Rule:
    """The first of these rules whose conditions hold. The request's label is in its record."""
    facts = RequestFacts(request, headers, record.label)
    rule = first_that_holds(rules, facts)
    facts.add_to(record)
    return rule


def take_label(request: Request, headers: dict[bytes, bytes]) -> str | None:
    """The request's label. One in the body moves to the headers, unless they have their own.

    Backends refuse what is left there: Anthropic knows one key of `metadata`, and OpenAI's Chat
    Completions takes the field only beside `store`. In the headers it goes with a job.
    """
    label = as_label(header_text(headers.get(LABEL_HEADER, b""))) or None
    metadata = request.body.get("metadata")
    if type(metadata) is not dict or _LABEL_FIELD not in metadata:
        return label
    rest = dict(metadata)
    given = rest.pop(_LABEL_FIELD)
    if given is not None and type(given) is not str:
        raise bad_field(f"metadata.{_LABEL_FIELD}", "must be a string")
    if rest:
        request.body["metadata"] = rest
    else:
        del request.body["metadata"]
    if label is None and (label := as_label(given or "") or None):
        headers[LABEL_HEADER] = label.encode()
    return label


def facts_of(request: Request, headers: dict[bytes, bytes]) -> RequestFacts:
    """For a request from a file, whose label has not been taken yet."""
    return RequestFacts(request, headers, take_label(request, headers))
