"""A simulated OpenAI-compatible backend, with moderation, search and rerank beside it."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from gateway.errors import GatewayError
from gateway.lab.simulated_model import Behaviour, DroppedError, SimulatedModel
from gateway.settings import MB
from gateway.wire.chat.assembly import ChatAssembly
from gateway.wire.chat.choices import wants_usage
from gateway.wire.chat.request import ChatRequest
from gateway.wire.content import text_of
from gateway.wire.envelopes import openai_envelope
from gateway.wire.jsoncodec import decode_request, encode
from gateway.wire.sse import frame

FLAGGED_WORD = "forbidden"


class Simulator:
    def __init__(
        self,
        behaviours: Mapping[str, Behaviour],
        *,
        moderation_ms: float = 0,
        search_ms: float = 0,
        rerank_ms: float = 0,
        seed: int = 0,
    ) -> None:
        """Each name is a model. The one called `*`, if any, answers to every other name."""
        self._chance = random.Random(seed)
        self.models = {n: SimulatedModel(n, b, self._chance) for n, b in behaviours.items()}
        self.moderation_ms = moderation_ms
        self.search_ms = search_ms
        self.rerank_ms = rerank_ms

    @contextlib.asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[str]:
        """Serve on loopback, and give the server's URL."""
        app = web.Application(client_max_size=64 * MB)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/moderations", self._moderations)
        app.router.add_post("/v1/rerank", self._rerank)
        app.router.add_post("/search", self._search)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/health", self._list_models)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        try:
            request = ChatRequest(decode_request(await http.read(), 128))
            request.validate()
            model = self._model_for(request)
        except GatewayError as error:
            return web.json_response(openai_envelope(error), status=error.status)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        assembly = ChatAssembly("chat.completion")
        try:
            if request.wants_stream:
                await response.prepare(http)
            async with contextlib.aclosing(model.answer(request)) as chunks:
                async for chunk in chunks:
                    if not request.wants_stream:
                        assembly.add(chunk)
                    elif chunk["choices"] or wants_usage(request.body):
                        await response.write(frame(encode(chunk)))
            if not request.wants_stream:
                return web.json_response(assembly.document())
            await response.write_eof(frame(b"[DONE]"))
        except (DroppedError, ConnectionError):
            if http.transport:
                http.transport.close()
        return response

    def _model_for(self, request: ChatRequest) -> SimulatedModel:
        model = self.models.get(request.model or "") or self.models.get("*")
        if model is None:
            message = f"The simulated models are: {', '.join(self.models)}."
            raise GatewayError(404, "model_not_found", message, param="model")
        if self._chance.random() < model.behaviour.error_share:
            raise GatewayError(503, "simulated_fault", "The simulated backend is overloaded.")
        return model

    async def _moderations(self, http: web.Request) -> web.Response:
        given = (await http.json())["input"]
        await asyncio.sleep(self.moderation_ms / 1000)
        flags = [
            FLAGGED_WORD in text_of(t).lower()
            for t in (given if isinstance(given, list) else [given])
        ]
        results = [
            {
                "flagged": flag,
                "categories": {"violence": flag},
                "category_scores": {"violence": float(flag)},
            }
            for flag in flags
        ]
        return web.json_response({"id": "modr-simulated", "model": "simulated", "results": results})

    async def _search(self, http: web.Request) -> web.Response:
        asked = await http.json()
        await asyncio.sleep(self.search_ms / 1000)
        results = [
            {
                "id": f"doc-{n}",
                "text": f"Simulated passage {n} on: {asked['query'][:80]}",
                "score": 1 / n,
            }
            for n in range(1, min(asked["top_k"], 100) + 1)
        ]
        return web.json_response({"results": results})

    async def _rerank(self, http: web.Request) -> web.Response:
        """Keeps the order that it is given."""
        documents = (await http.json())["documents"]
        await asyncio.sleep(self.rerank_ms / 1000)
        results = [{"index": n, "relevance_score": 1 / (n + 1)} for n in range(len(documents))]
        return web.json_response({"results": results})

    async def _list_models(self, http: web.Request) -> web.Response:
        data = [
            {"id": n, "object": "model", "created": 0, "owned_by": "simulator"} for n in self.models
        ]
        return web.json_response({"object": "list", "data": data})
