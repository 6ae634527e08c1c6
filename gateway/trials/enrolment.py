"""A trial's part in the request path: choosing the arm, and counting how the request ended."""

import random
from functools import partial

from gateway.jobs.queue import is_waiting_its_turn
from gateway.lru import LRU
from gateway.policy.compiled import Rule
from gateway.policy.levers import Levers
from gateway.policy.trial_checks import control_of, levers_on_trial
from gateway.proxy.exchange import After, Exchange
from gateway.records import measures
from gateway.trials.answers import Answer
from gateway.trials.arms import CONTROL, ON, draw_for
from gateway.trials.design import UNLISTED
from gateway.trials.ledger import Ledger
from gateway.trials.pairs import Pairs
from gateway.trials.signals import signal_in
from gateway.trials.trial import Trial
from gateway.wire.request import Generation, Request
from gateway.wire.structured import is_structured

_CONVERSATIONS_REMEMBERED = 100_000


class Enrolment:
    def __init__(self, ledger: Ledger, pairs: Pairs) -> None:
        self.ledger = ledger
        self.pairs = pairs
        # By each conversation's draw: the signals that it has been counted for, and where.
        self._counted: LRU[int, tuple[str | None, ...]] = LRU(_CONVERSATIONS_REMEMBERED)

    def levers_for(self, exchange: Exchange, rule: Rule, request: Request) -> Levers:
        """Put the request in an arm, and return that arm's levers."""
        if not (rule.levers.trial and isinstance(request, Generation)):
            return rule.levers
        trial, record = self.ledger.trial_for(rule, exchange.team), exchange.record
        if trial is None and not levers_on_trial(rule.levers):
            return rule.levers
        if trial is None or not (trial.is_live and trial.run):
            record.arm = CONTROL
            why = "the trial has been stopped" if trial and trial.run else "its state is not known"
            exchange.decide("trial", CONTROL, why)
            return trial.design.control if trial else control_of(rule.levers)
        design = trial.design
        if exchange.draw is None:  # a stored conversation brings its own
            exchange.draw = draw_for(request, trial.salt, by_user=design.spec.unit == "user")
        is_on = exchange.draw < trial.draws_on
        record.trial, record.arm = trial.run.id, ON if is_on else CONTROL
        exchange.decide("trial", record.arm, "the conversation was drawn for this arm")
        is_sampled = design.terms.can_pair and random.random() < design.spec.compare.share
        if is_sampled or is_structured(request):
            exchange.keeps_answer = True
        exchange.after(After.OBSERVE, partial(self._finished, trial, request, is_sampled))
        return design.rule.levers if is_on else design.control

    def _finished(
        self, trial: Trial, request: Generation, is_sampled: bool, exchange: Exchange
    ) -> None:
        record, attempt = exchange.record, exchange.attempt
        if not measures.is_request(record) or is_waiting_its_turn(exchange):
            return
        trial.add_record(record)
        if exchange.plan:
            name, models = exchange.plan.origin.model.name, trial.design.models
            name = name if name in models else UNLISTED
            trial.found.models[name] = models.get(name, "")
        reply, answer = attempt.reply if attempt else None, None
        if attempt and record.outcome == "ok" and not request.body.get("background"):
            if attempt.reply.reassemble:
                answer = Answer.of(attempt.reply.document(), request)
            if is_sampled and trial.is_live:
                self.pairs.consider(trial, exchange, attempt)
        elif record.outcome == "ok":
            reply = None  # its answer is made later
        self._count(trial, exchange, signal_in(record, reply, answer))

    def _count(self, trial: Trial, exchange: Exchange, signal: str | None) -> None:
        record, draw = exchange.record, exchange.draw or 0
        counted = self._counted.get(draw)
        if counted is None or counted[0] != record.trial or counted[1] != record.arm:
            trial.arm(record.arm).signals.conversations += 1
            self._counted.put(draw, counted := (record.trial, record.arm))
        if signal and signal not in counted:
            trial.arm(record.arm).signals.note(signal)
            self._counted.put(draw, (*counted, signal))
