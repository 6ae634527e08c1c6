"""Every model API that the gateway serves, by its route."""

from gateway.wire.chat.request import ChatRequest
from gateway.wire.completions import CompletionsRequest
from gateway.wire.messages.request import CountTokensRequest, MessagesRequest
from gateway.wire.plain import EmbeddingsRequest, ModerationsRequest
from gateway.wire.request import Request
from gateway.wire.responses.request import ResponsesRequest

DIALECTS: dict[str, type[Request]] = {
    f"/v1{dialect.path}": dialect
    for dialect in (
        ChatRequest,
        ResponsesRequest,
        MessagesRequest,
        CountTokensRequest,
        CompletionsRequest,
        EmbeddingsRequest,
        ModerationsRequest,
    )
}
