"""The places where a request may be sent, best first: replicas, then fallback models."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from gateway.errors import GatewayError
from gateway.exchange import Exchange
from gateway.levers.plan import Plan
from gateway.phases.load import Load
from gateway.planning import Planner
from gateway.policy.addresses import Address
from gateway.upstream.fleet import Fleet
from gateway.wire.request import Generation


class Target(NamedTuple):
    load: Load
    replica: Address


class Targets:
    def __init__(self, fleet: Fleet, planner: Planner, exchange: Exchange) -> None:
        plan = cast("Plan[Generation]", exchange.plan)
        self.may_repeat = not plan.request.has_side_effects
        self._fleet = fleet
        self._planner = planner
        self._exchange = exchange
        self.first_load = Load(plan, planner.diagnosis).place(fleet)
        self._loads = [self.first_load]
        others = [plan.policy.models[name] for name in plan.levers.fallback or ()]
        if plan.origin and "faster_model" in exchange.record.degraded:
            others.insert(0, plan.origin[0])  # a slow answer is better than none
        self._unplanned = [model for model in dict.fromkeys(others) if model is not plan.model]
        self._tried: dict[str, list[Address]] = {}

    def first(self) -> Target:
        if pinned := self._exchange.pinned_replica:
            return Target(self._loads[0], pinned)
        load, model = self.first_load, self.first_load.plan.model
        if replica := self._fleet.replicas.choose(model, load.keys):
            return Target(load, replica)
        # When all are thought to be out, trying one costs less than a certain failure.
        target = self.next(desperate=True)
        assert target
        return target

    def next(self, *, desperate: bool = True) -> Target | None:
        if self._exchange.pinned_replica:
            return None
        for will_do_if_out in (False, True) if desperate else (False,):
            for load in self._each_load():
                model = load.plan.model
                tried = self._tried.get(model.name, ())
                replica = self._fleet.replicas.choose(
                    model, load.keys, tried, desperate=will_do_if_out
                )
                # After a failure, one that asked to be left alone is left alone.
                if replica and not (
                    will_do_if_out and self._tried and self._is_resting(load, replica)
                ):
                    return Target(load, replica)
        return None

    def for_hedge(self, slow: Load) -> Target | None:
        if target := self.next(desperate=False):
            return target
        # A provider's one URL has many machines behind it.
        replicas = slow.plan.model.backend.replicas
        return Target(slow, replicas[0]) if len(replicas) == 1 else None

    def claim(self, target: Target) -> Address:
        """Take the target's replica, or a better one if it has gone out during a wait."""
        model = target.load.plan.model
        tried, replica = self._tried.setdefault(model.name, []), target.replica
        if model.backend.spec.concurrency and not self._exchange.pinned_replica:
            health = self._fleet.replicas.health(model, replica)
            if not health.is_available(self._fleet.clock()):
                replica = self._fleet.replicas.choose(model, target.load.keys, tried) or replica
        tried.append(replica)
        return replica

    def rule_out(self, load: Load) -> None:
        self._tried[load.plan.model.name] = list(load.plan.model.backend.replicas)

    def _is_resting(self, load: Load, replica: Address) -> bool:
        return not self._fleet.replicas.health(load.plan.model, replica).is_broken

    def _each_load(self) -> Iterator[Load]:
        """Levers are planned afresh for a fallback model, and only once it is needed."""
        yield from tuple(self._loads)
        while self._unplanned:
            first, model = self._loads[0].plan, self._unplanned.pop(0)
            try:
                plan = self._planner.plan_again(first, first.levers, model)
            except GatewayError as unfit:
                first.decide("fallback", None, unfit.message)
                continue
            plan.inherit(first)
            plan.decide("fallback", model.name, f"'{first.model.name}' was out, failed or was slow")
            self._exchange.passages.apply(plan)
            self._loads.append(Load(plan, self._planner.diagnosis).place(self._fleet))
            yield self._loads[-1]
