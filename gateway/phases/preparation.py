"""The work before the model. All of it runs at once, so it costs only its slowest part."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar, cast

from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.levers.moderation import Categories, Check, Moderator, Verdicts
from gateway.levers.passages import Quote, QuoteMemory, answered_key, question_keys, quote_of
from gateway.levers.plan import SKIPPED, Plan
from gateway.levers.retrieval import Found, Search
from gateway.phases.prefetched import Prefetched, query_key
from gateway.phases.screening import OutputScreen, enforce
from gateway.policy.levers import Moderation, Retrieval
from gateway.sources.folders import Folders
from gateway.store.bookkeeper import Bookkeeper
from gateway.store.commons import Commons
from gateway.timing.timeline import Timeline, now
from gateway.upstream.services import ServiceError, Services
from gateway.wire.completions import CompletionsRequest
from gateway.wire.content import text_of
from gateway.wire.conversation import Conversation
from gateway.wire.reply import Reply
from gateway.wire.request import Generation, Request

T = TypeVar("T")

_LONGEST_QUERY = 2000
_MAX_REPLAYED_TURNS = 500


def query_of(request: Request | None) -> str:
    return request.question()[-_LONGEST_QUERY:].strip() if isinstance(request, Conversation) else ""


class Preparation:
    def __init__(self, services: Services, books: Bookkeeper, commons: Commons) -> None:
        self.folders = Folders(services)
        self.prefetched = Prefetched(commons)
        self.moderator = Moderator(services)
        self._services = services
        self._quotes = QuoteMemory(books)

    def start_early(self, exchange: Exchange, ttl_s: float) -> list[str]:
        """Begin, for a prefetch, what its request will wait for. Return the names of the steps."""
        assert exchange.plan
        request = cast("Conversation", exchange.request)
        levers, record, started = exchange.plan.levers, exchange.record, []
        if levers.moderation and (texts := request.client_texts()):
            check = self.check(exchange, levers.moderation)
            judging = self.moderator.verdicts_on(check, texts)
            self.prefetched.start(
                record, _check_key(check, texts), judging, ttl_s, worth_sharing=bool
            )
            started.append("moderation")
        if levers.retrieval and (query := query_of(request)):
            search = self.search(exchange, levers.retrieval, Timeline.unrecorded())
            self.prefetched.start(
                record, query_key(query), search, ttl_s, worth_sharing=lambda f: not f.failures
            )
            started.append("retrieval")
        return started

    def look_ahead(self, exchange: Exchange) -> None:
        """Ask for what a prefetch may have done on another worker."""
        assert exchange.plan
        levers, request = exchange.plan.levers, exchange.request
        if not isinstance(request, Conversation):
            return
        if levers.moderation and (texts := request.client_texts()):
            check = self.check(exchange, levers.moderation)
            self.prefetched.look_ahead(exchange, _check_key(check, texts))
        if levers.retrieval and (query := query_of(request)):
            self.prefetched.look_ahead(exchange, query_key(query))

    async def beside_moderation(self, exchange: Exchange, work: Coroutine[Any, Any, T]) -> T:
        """Do `work` while the request is checked. Neither its result nor its error is released
        before the verdict, and a flag cancels it.
        """
        assert exchange.plan
        if exchange.plan.levers.moderation is None:
            return await work
        await exchange.progress("checking")
        task = exchange.alongside(work)
        try:
            await self.moderate(exchange)
        except BaseException:
            task.cancel()
            await asyncio.wait([task])
            raise
        if exchange.attempt and exchange.attempt.reply.has_answer:
            exchange.held_until = now()
        return await task

    async def moderate(self, exchange: Exchange) -> None:
        assert exchange.plan
        if options := exchange.plan.levers.moderation:
            started, check = now(), self.check(exchange, options)
            try:
                await enforce(check, self._verdict(exchange, check), exchange.decide, "request")
            finally:
                exchange.timeline.stage("moderation", started)

    def screen(self, exchange: Exchange, reply: Reply) -> OutputScreen | None:
        options = exchange.plan.levers.moderation if exchange.plan else None
        if options is None or not options.output:
            return None
        return OutputScreen(exchange, reply, self.moderator, self.check(exchange, options))

    async def retrieve(self, exchange: Exchange) -> None:
        plan, request = exchange.plan, exchange.request
        if plan is None or plan.levers.retrieval is None or not isinstance(request, Conversation):
            return
        if not query_of(request):
            plan.decide("retrieval", SKIPPED, "there is no question to search for")
            return
        keys = question_keys(request, exchange.team, exchange.record.rule or "")
        binds = plan.model.profile.binds_thinking
        in_tool_loop = request.role_of(request.items[-1]) == "tool"
        quotes = exchange.passages.quotes
        for back in range(
            0 if in_tool_loop else 1, min(len(keys), _MAX_REPLAYED_TURNS if binds else 1)
        ):
            if quote := await self._quotes.recall(*keys[back], durable=binds):
                quotes[back] = quote
        if 0 in quotes:
            plan.decide("retrieval", "replayed", "this question's passages were given again")
        elif binds and request.holds_thinking(request.question_index() or 0):
            plan.decide("retrieval", SKIPPED, "new passages would void this turn's signed thinking")
        else:
            await exchange.progress("searching")
            quotes[0] = await self._quote(exchange, plan, plan.levers.retrieval)
            self._quotes.keep(keys[0].asked, quotes[0], durable=binds)
            if binds:
                exchange.keeps_answer = True
                exchange.on_settled(lambda: self._tie_to_answer(exchange, keys[0].asked))
        exchange.record.passages = list(quotes.get(0, Quote()).ids)
        exchange.passages.apply(plan)

    async def rehearse(self, exchange: Exchange, plan: Plan[Request]) -> None:
        """In observe mode nothing waits for moderation or retrieval, so they take no stage."""

        async def moderate(options: Moderation) -> None:
            check = self.check(exchange, options)
            with contextlib.suppress(GatewayError):
                await enforce(check, self._verdict(exchange, check), plan.decide, "request")

        async def retrieve(options: Retrieval) -> None:
            found = await self.search(exchange, options, Timeline.unrecorded())
            _settle_on(found, options, plan)

        levers = plan.levers
        work = [moderate(levers.moderation)] if levers.moderation else []
        work += (
            [retrieve(levers.retrieval)] if levers.retrieval and query_of(exchange.request) else []
        )
        await asyncio.gather(*work)

    def check(self, exchange: Exchange, options: Moderation) -> Check:
        return Check(exchange.policy, exchange.team, options, exchange.forwarded)

    def search(
        self, exchange: Exchange, options: Retrieval, timeline: Timeline
    ) -> Coroutine[Any, Any, Found]:
        search = Search(
            exchange.policy,
            exchange.team,
            options,
            self._services,
            self.folders,
            exchange.forwarded,
            timeline,
        )
        return search.run(query_of(exchange.request))

    def _tie_to_answer(self, exchange: Exchange, asked: str) -> None:
        """Another conversation may ask the same and get other passages. Its answer will differ."""
        if exchange.attempt and exchange.record.outcome == "ok":
            document = exchange.attempt.reply.document()
            said = next((choice["message"] for choice in document.get("choices", ())), document)
            key = answered_key(asked, text_of(said.get("content")))
            self._quotes.keep(key, exchange.passages.quotes[0], durable=True)

    async def _verdict(self, exchange: Exchange, check: Check) -> Categories:
        request = exchange.request
        assert isinstance(request, Generation)
        if isinstance(request, CompletionsRequest) and request.has_token_prompt():
            raise ServiceError("a prompt of token ids cannot be read")
        texts = request.client_texts()
        if texts and exchange.plan and exchange.plan.levers.prefetch:
            early = await self.prefetched.reuse(exchange, _check_key(check, texts), Verdicts)
            self.moderator.adopt(early or {})
        return await self.moderator.judge_input(check, texts)

    async def _quote(self, exchange: Exchange, plan: Plan[Request], options: Retrieval) -> Quote:
        started = now()
        key = query_key(query_of(exchange.request))
        found = await self.prefetched.reuse(exchange, key, Found)
        # A search that failed earlier gets another try, unless this request has waited it out.
        if found and not (found.failures and now() - started < options.timeout / 2):
            exchange.timeline.stage("retrieval", started)
            plan.decide("prefetch", "used", "the search had been started by a prefetch")
        else:
            found = await self.search(exchange, options, exchange.timeline)
        return _settle_on(found, options, plan)


def _check_key(check: Check, texts: list[str]) -> str:
    return f"check {check.key(texts[-1]).hex()}"


def _settle_on(found: Found, options: Retrieval, plan: Plan[Request]) -> Quote:
    quote = quote_of(found.passages, options.top_k, options.max_tokens)
    failures = "; ".join(f"{name}: {error}" for name, error in found.failures.items())
    if not failures:
        plan.decide("retrieval", str(len(quote.ids)), "that many passages were added")
    else:
        plan.decide(
            "retrieval",
            "partial" if quote.ids else next(iter(found.failures.values())).tag,
            failures,
        )
    for lever, (tag, reason) in found.notes.items():
        plan.decide(lever, tag, reason)
    return quote
