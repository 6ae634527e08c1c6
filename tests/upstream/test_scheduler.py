"""The scheduler's decisions on an injected clock, with no I/O."""

import asyncio
import functools
import random

import pytest

from gateway.policy.profiles import built_in_profile
from gateway.records.timeline import Moments
from gateway.upstream.queue import Priority
from gateway.upstream.schedule.engine import Slots
from gateway.upstream.schedule.prompt_cache import PromptCache
from gateway.upstream.schedule.scheduler import UNLIMITED, Scheduler
from gateway.upstream.schedule.ticket import AGEING, ScheduledTicket, Work
from gateway.wire.chat.request import ChatRequest
from gateway.wire.prefill import hashed_prompt
from gateway.wire.usage import Usage
from tests.support.engine import document
from tests.support.policies import user
from tests.upstream.test_queues_and_limits import Clock

PREFILL_S = 0.001


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        async def call():
            test(*arguments, **options)

        asyncio.run(call())

    return run


def prompt_of(text, team="a"):
    return hashed_prompt(ChatRequest({"messages": [user(text)]}), team)


class Server:
    def __init__(self, kind="llamacpp", slots=1):
        self.clock, self.profile = Clock(), built_in_profile(kind, "m")
        self.scheduler = Scheduler("b", "b", self.profile, self.clock)
        self.scheduler.is_on = True
        self.scheduler.configure(slots, 1000)

    def enter(self, text, team="a", priority=Priority.INTERACTIVE, slice_tokens=None):
        work = Work(prompt_of(text, team), team, 1, True, slice_tokens)
        self.scheduler.enter(ticket := ScheduledTicket(self.scheduler, team, priority, work))
        return ticket

    def wait(self, seconds):
        self.clock.now += seconds
        self.scheduler.grant()

    def reply(self):
        return ChatRequest({}).reply(self.profile, reassemble=False, limit=None)

    def answer(self, ticket, cached=0):
        assert ticket.is_granted
        tokens = ticket.work.prompt.size // 4
        self.clock.now += (tokens - cached) * PREFILL_S + 0.01
        moments = Moments(ticket.granted_at, ticket.granted_at)
        moments.first_token = moments.ended = self.clock.now
        reply = self.reply()
        reply.ended, reply.usage = True, Usage(tokens, cached, 1)
        ticket.first_token(moments)
        ticket.ended(moments, reply)
        ticket.release()


@on_a_loop
def test_waiting_raises_a_rank_so_that_endless_short_requests_starve_nothing():
    server = Server()
    running, long = server.enter("First"), server.enter(document("d", 1000))
    while not long.is_granted:
        following = server.enter("Short")
        server.answer(running)
        running = following
    assert long.granted_at - long.arrived == pytest.approx(AGEING * long.prefill_s, rel=0.2)


@on_a_loop
def test_teams_get_equal_work_and_not_equal_turns():
    server = Server()
    server.answer(server.enter(document("w", 400)))
    waiting = [server.enter(document(f"d{n}", 400), "a") for n in range(4)]
    waiting += [server.enter(document(f"q{n}", 100), "b") for n in range(16)]
    served = ""
    while len(served) < 11:
        (ticket,) = server.scheduler.running
        server.answer(ticket)
        served += ticket.team
    assert served.count("a") in (2, 3)


@on_a_loop
def test_the_last_slot_is_kept_for_short_requests_while_they_are_likely():
    server = Server(slots=2)
    for _ in range(4):
        server.answer(server.enter("Short"))
    first, second = server.enter(document("d")), server.enter(document("e"))
    first.decode_s = 100
    first.first_token(Moments())
    server.wait(0.1)
    assert (second.is_granted, server.enter("Short").is_granted) == (False, True)


@on_a_loop
def test_conversations_that_fit_the_cache_go_on_and_the_rest_take_turns():
    server = Server("vllm", UNLIMITED)
    cache, texts = server.scheduler.cache, [document(name, 2000) for name in "abc"]
    for depth, was_hit in [(16_000, True), (24_000, False), (24_000, False)]:
        cache.record_outcome(depth, was_hit=was_hit)
    for text in (*map(document, "vwxyz"), texts[0], texts[1]):
        server.answer(server.enter(text))
    for text in texts[:2]:
        server.wait(0.5)
        server.answer(server.enter(text), cached=1990)
    third = server.enter(texts[2])
    server.answer(server.enter(texts[0]), cached=1990)
    assert not third.is_granted
    server.wait(third.rank - server.clock.now)
    assert third.is_granted


@on_a_loop
def test_a_side_call_waits_for_idle_time_and_gives_way():
    server, stopped = Server(slots=2), []
    client = server.enter("Client")
    side = server.enter(document("s"), priority=Priority.SIDE)
    server.answer(client)
    assert not side.is_granted  # the client may be about to send its next request
    server.wait(0.3)
    side.give_way = lambda: stopped.append(side)
    assert side.is_granted
    server.enter("Client")
    assert stopped == [side]


@on_a_loop
def test_a_side_call_does_not_evict_the_prefix_that_clients_keep_using():
    server, shared = Server("ollama"), document("s", 400)
    for question in ("One?", "Two?"):
        server.answer(server.enter(shared + question))
        server.wait(2)
    other = server.enter(document("j", 100), priority=Priority.SIDE)
    server.answer(server.enter(shared + "Three?", priority=Priority.SIDE))
    server.wait(3)
    assert not other.is_granted
    server.wait(4)
    assert other.is_granted


@pytest.mark.parametrize("seed", range(20))
@on_a_loop
def test_whatever_happens_no_slot_is_exceeded_or_lost_and_every_call_starts(seed):
    chance = random.Random(seed)
    server = Server(chance.choice(["llamacpp", "ollama", "vllm"]), slots := chance.randint(1, 3))
    scheduler, live = server.scheduler, []
    for step in range(5000):
        if step >= 150 and not live:
            break
        if step < 150 and chance.random() < 0.5:
            text = document(chance.choice("abcd"), chance.choice([4, 4, 4, 300, 2000]))
            team, priority = chance.choice("ab"), chance.choice(list(Priority))
            live.append(server.enter(text, team, priority, slice_tokens=100))
        elif live and step < 150 and chance.random() < 0.2:
            live.pop(chance.randrange(len(live))).release()
        elif scheduler.running:
            ticket = chance.choice(list(scheduler.running))
            if ticket.slice_end:
                ticket.slice_was_read(ticket.step_s, server.reply())
                scheduler.end_slice(ticket)
            else:
                server.answer(ticket)
                live.remove(ticket)
        server.wait(chance.random() / 5)
        assert len(scheduler.running) <= slots
    assert (live, scheduler.running, scheduler.waiting) == ([], {}, 0)


def test_a_learned_limit_on_slots_doubles_when_more_calls_prove_to_run():
    slots = Slots()
    for was_late in (True, True, False, True, True):
        slots.record_start(2, was_late=was_late)
    assert slots.learned is None
    slots.record_start(2, was_late=True)
    assert (slots.learned, slots.is_test_due(0, 0)) == (2, True)
    slots.record_start(3, was_late=False)
    assert slots.learned == 6


def test_the_caches_size_is_where_hits_end_and_one_miss_says_nothing():
    cache = PromptCache()
    for depth, was_hit in [(10, True), (20, True), (50, False)]:
        cache.record_outcome(depth, was_hit=was_hit)
    assert cache.capacity == float("inf")
    cache.record_outcome(40, was_hit=False)
    assert cache.capacity == 30


def test_a_reported_limit_is_tested_only_after_a_long_queue():
    slots = Slots()
    slots.reported = 2
    assert [slots.is_test_due(0, full_for_s) for full_for_s in (5, 25)] == [False, True]
    slots.record_start(3, was_late=False)
    assert slots.limit == 6


@on_a_loop
def test_the_wait_in_order_of_arrival_counts_what_came_before_the_speed_was_known():
    server = Server()
    server.answer(server.enter("Short"))
    first, *others = (server.enter(document(name, 1000)) for name in "xyz")
    early = server.enter("Short too", "b")
    assert early.unscheduled_wait_s is None  # since nothing says how long the documents will take
    server.answer(first)
    backlog_s = sum(ticket.work.prompt.size // 4 * PREFILL_S for ticket in others)
    assert server.enter("Short again", "b").unscheduled_wait_s == pytest.approx(backlog_s, rel=0.2)


@on_a_loop
def test_a_refused_prompt_costs_neither_its_team_nor_the_server_any_time():
    server = Server()
    server.answer(server.enter(document("w", 400)))
    server.enter(document("x", 100_000)).release()
    assert server.scheduler.expected_wait_s(is_batch=False) == 0
    running = server.enter("Short", "b")
    others, own = [server.enter("Short", "b") for _ in range(3)], server.enter("Short")
    server.answer(running)
    if others[0].is_granted:
        server.answer(others[0])
    assert (own.is_granted, own.unscheduled_wait_s < 2) == (True, True)


@on_a_loop
def test_a_prompt_that_was_never_sent_leaves_what_the_server_held():
    server, text = Server(), document("d", 400)
    server.answer(server.enter(text))
    server.enter(text + " And more.").release()
    assert server.scheduler.cache.cached_size(prompt_of(text)) == len(text)


@on_a_loop
def test_a_sliced_prompt_whose_real_request_hangs_does_not_hold_others_for_ever():
    server = Server(slots=4)
    for _ in range(4):
        server.answer(server.enter("Short"))
    hung = server.enter(document("d"), slice_tokens=100)
    while hung.slice_end:
        hung.slice_was_read(hung.step_s, server.reply())
        server.scheduler.end_slice(hung)
    other = server.enter(document("e"), "b")
    assert (hung.slices > 1, hung.is_granted, other.is_granted) == (True, True, False)
    server.wait(hung.hung_at - server.clock.now + 0.01)
    assert other.is_granted


@pytest.mark.parametrize(("is_interrupted", "goes_on"), [(True, True), (False, False)])
@on_a_loop
def test_an_early_slice_that_another_call_undid_does_not_end_the_slicing(is_interrupted, goes_on):
    server = Server(slots=2)
    for _ in range(4):
        server.answer(server.enter("Short"))
    long, reply = server.enter(document("d", 2000), slice_tokens=250), server.reply()
    for number in range(2):
        short = server.enter("Short") if is_interrupted and not number else None
        reply.usage = Usage(long.slice_end // 4, 0, 1)
        long.slice_was_read(long.step_s, reply)
        server.scheduler.end_slice(long)
        if short:
            server.answer(short)
    assert (long.slice_end is not None) == goes_on


@on_a_loop
def test_a_follower_waits_no_longer_than_the_cache_could_save():
    server, shared = Server("openai", UNLIMITED), document("s", 800)
    _, follower = server.enter(shared + " One."), server.enter(shared + " Two.")
    assert not follower.is_granted
    server.wait(1.3)  # the first is thinking, unseen
    assert follower.is_granted
