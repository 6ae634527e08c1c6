"""Every model API that the gateway serves, by its route.

Embeddings and moderations are defined here. Their replies are passed on as they are.
"""

from gateway.wire.chat.request import ChatRequest, CompletionsRequest
from gateway.wire.conversation import Conversation
from gateway.wire.jsoncodec import Json
from gateway.wire.messages.request import CountTokensRequest, MessagesRequest
from gateway.wire.request import Generation, Request, expect
from gateway.wire.responses.request import CompactRequest, InputTokensRequest, ResponsesRequest


class EmbeddingsRequest(Request):
    api = "embeddings"
    path = "/embeddings"

    def validate(self) -> None:
        super().validate()
        self.require("model")
        expect(self.require("input"), "input", str, list)


class ModerationsRequest(Request):
    api = "moderations"
    path = "/moderations"

    def validate(self) -> None:
        super().validate()
        expect(self.require("input"), "input", str, list)


DIALECTS: dict[str, type[Request]] = {
    f"/v1{dialect.path}": dialect
    for dialect in (
        ChatRequest,
        ResponsesRequest,
        CompactRequest,
        InputTokensRequest,
        MessagesRequest,
        CountTokensRequest,
        CompletionsRequest,
        EmbeddingsRequest,
        ModerationsRequest,
    )
}
GENERATIONS: dict[str, type[Generation]] = {
    dialect.api: dialect for dialect in DIALECTS.values() if issubclass(dialect, Generation)
}
TOKEN_COUNTS = (CountTokensRequest, InputTokensRequest)
CONVERSATIONS = {api: d for api, d in GENERATIONS.items() if issubclass(d, Conversation)}


def guess_api(body: Json) -> str:
    """The API of a body that was read from a file, and so has no route."""
    if "messages" in body:
        return "messages" if "system" in body else "chat"
    return "responses" if "input" in body else "completions" if "prompt" in body else "chat"
