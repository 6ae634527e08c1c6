"""APIs whose reply is one JSON document, passed on as it is."""

from gateway.wire.request import Request, expect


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
