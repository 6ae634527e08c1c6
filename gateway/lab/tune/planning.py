"""From a team's records to the kinds of request that a search begins with."""

import contextlib
import random
import re
from collections import defaultdict
from statistics import fmean

from gateway.errors import GatewayError
from gateway.lab.tune.candidates import Traffic, candidates_for
from gateway.lab.tune.kinds import Part, parts_of
from gateway.lab.tune.rules import source_digest
from gateway.policy.compiled import Model, Policy, Rule
from gateway.policy.levers import EQUAL
from gateway.records.cost import costs_more_at
from gateway.records.record import Record
from gateway.reports.predictor import RecordedFacts
from gateway.reports.sample import RecordSample
from gateway.reports.schema import TunedChange
from gateway.reports.tuning import Kind, Tuning

_LEAST_TEAM_GAIN = 0.01  # a smaller one is not worth its part of the loss and the tokens
_WORDS = {"question": "after a question", "tool_result": "after a tool"}


def add_kinds(tuning: Tuning, policy: Policy, records: list[Record], small: Model | None) -> None:
    """`records` are a uniform sample of the team's timed requests."""
    groups = _by_rule_and_model(policy, tuning.team, records)
    count = sum(map(len, groups.values()))
    waited_ms = sum(len(own) * fmean(_untuned(own).times(tuning.goal)) for own in groups.values())
    taken = {rule.name for rule in policy.rules}
    for (place, name), own in groups.items():
        rule, model = policy.rules[place], policy.model(name)
        where = [f"rule {rule.name}"] * (len({place for place, _ in groups}) > 1)
        where += [f"model {name}"] * (len({name for _, name in groups}) > 1)
        if rule.levers.trial or rule.only_observes:
            why = f"rule {rule.name} {'has a trial' if rule.levers.trial else 'only observes'}"
            tuning.others.append(TunedChange(", ".join(where) or "all", "none", "advised", why))
            continue
        parts = parts_of(Part({}, len(own) / count, own))
        for part in parts:
            words = [_WORDS[v] if key == "step" else f"{key} {v}" for key, v in part.match.items()]
            words += ["the rest"] * (not part.match and len(parts) > 1)
            title, sample = ", ".join(where + words) or "all", _untuned(part.records)
            traffic = _traffic(tuning, title, sample, rule, model, small, policy)
            time_share = min(1, part.share * count * fmean(sample.times(tuning.goal)) / waited_ms)
            found = candidates_for(traffic, tuning.goal, tuning.max_loss)
            kind = Kind(
                title=title,
                rule=_rule_name(tuning, part, taken),
                source=rule.name,
                source_digest=source_digest(rule, tuning.team),
                match={"model": name} | part.match,  # a proof holds for one model
                judge=name if name in policy.models else EQUAL,
                share=part.share,
                time_share=time_share,
                waiting=[each for each in found if each.gain * time_share >= _LEAST_TEAM_GAIN],
            )
            tuning.kinds.append(kind)


def _untuned(records: list[Record]) -> RecordSample:
    """Requests that a trial changed count towards a kind's share, but do not show its speed."""
    return RecordSample([record for record in records if record.arm != "on"] or records)


def _by_rule_and_model(
    policy: Policy, team: str, records: list[Record]
) -> dict[tuple[int, str], list[Record]]:
    """By the place of the rule that each would meet today, which may not be the recorded one."""
    groups, chance = defaultdict(list), random.Random(0)
    for record in records:
        with contextlib.suppress(GatewayError):  # the model is gone
            if (model := policy.model(record.asked_model or "")).name:
                facts = RecordedFacts(record, defaultdict(list), chance)
                groups[policy.rule_for(team, model, facts).place, model.name].append(record)
    return groups


def _traffic(
    tuning: Tuning,
    title: str,
    sample: RecordSample,
    rule: Rule,
    model: Model,
    small: Model | None,
    policy: Policy,
) -> Traffic:
    if small and not tuning.small and small is not model:
        # Unasked, no text goes to another backend, and no more money is spent.
        is_dearer = costs_more_at(small.price, sample.records)
        if is_dearer or small.backend is not model.backend:
            why = f"it {'costs more' if is_dearer else 'is on another backend'}"
            why += f"; `--small {small.name}` tries it"
            tuning.others.append(TunedChange(title, f"route to {small.name}", "advised", why))
            small = None
    may_cap = not policy.passes(tuning.team, "batches")  # which a rule with a cap would forbid
    return Traffic(sample, rule.levers, model, small, bool(tuning.small), may_cap)


def _rule_name(tuning: Tuning, part: Part, taken: set[str]) -> str:
    """A trial is known by its rule's name, so a later search must not reuse an earlier one's."""
    words = ["tuned" + str(tuning.round) * (tuning.round > 1), tuning.team, *part.match.values()]
    plain = re.sub(r"[^\w.]+", "-", "-".join(word[:40] for word in words)).rstrip("-")
    names = (plain + f"-{number}" * (number > 1) for number in range(1, len(taken) + 2))
    taken.add(name := next(name for name in names if name not in taken))
    return name
