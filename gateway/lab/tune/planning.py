"""From a team's records to the kinds of request that a search begins with."""

import contextlib
import re
from collections import defaultdict
from statistics import fmean

from gateway.errors import GatewayError
from gateway.lab.tune.candidates import Traffic, candidates_for
from gateway.lab.tune.kinds import Part, parts_of
from gateway.lab.tune.rules import source_digest
from gateway.policy.compiled import Model, Policy, Rule
from gateway.policy.editor import EditError
from gateway.policy.file import PolicyFile
from gateway.records.cost import costs_more_at
from gateway.records.record import Record
from gateway.reports.causes.cause import commonest
from gateway.reports.changes import rule_of
from gateway.reports.sample import RecordSample
from gateway.reports.schema import TunedChange
from gateway.reports.tuning import Kind, Tuning

_LEAST_TEAM_GAIN = 0.01  # a smaller one is not worth its part of the loss and the tokens
_WORDS = {"question": "after a question", "tool_result": "after a tool"}


def add_kinds(tuning: Tuning, file: PolicyFile, records: list[Record], small: Model | None) -> None:
    """`records` are a uniform sample of the team's timed requests."""
    by_rule, rules = defaultdict[Rule, list[Record]](list), dict[str | None, Rule]()
    for name in {record.rule for record in records}:
        with contextlib.suppress(EditError):  # it is gone, or only observes
            rules[name] = rule_of(file, tuning.team, name)
    for record in records:
        if rule := rules.get(record.rule):
            by_rule[rule].append(record)
    usual_ms = fmean(RecordSample(records).times(tuning.goal))
    taken = {rule.name for rule in file.policy.rules}
    for rule, own in by_rule.items():
        if rule.levers.trial:
            why = "left alone, since it has a trial of its own"
            tuning.others.append(TunedChange(f"rule {rule.name}", "none", "on trial", why))
            continue
        parts = parts_of(Part({}, len(own) / len(records), own))
        for part in parts:
            words = [f"rule {rule.name}"] * (len(by_rule) > 1)
            words += [_WORDS[v] if key == "step" else f"{key} {v}" for key, v in part.match.items()]
            words += ["the rest"] * (not part.match and len(parts) > 1)
            title, sample = ", ".join(words) or "all", RecordSample(part.records)
            traffic = _traffic(tuning, title, sample, rule, file.policy, small)
            time_share = part.share * fmean(sample.times(tuning.goal)) / usual_ms
            found = candidates_for(traffic, tuning.goal, tuning.max_loss) if traffic else []
            kind = Kind(
                title=title,
                rule=_rule_name(tuning, part, taken),
                source=rule.name,
                source_digest=source_digest(rule),
                match=part.match,
                share=part.share,
                time_share=time_share,
                waiting=[each for each in found if each.gain * time_share >= _LEAST_TEAM_GAIN],
            )
            tuning.kinds.append(kind)


def _traffic(
    tuning: Tuning,
    title: str,
    sample: RecordSample,
    rule: Rule,
    policy: Policy,
    small: Model | None,
) -> Traffic | None:
    try:
        model = policy.model(commonest(record.asked_model for record in sample.records) or "")
    except GatewayError:
        return None
    if small and not tuning.small and costs_more_at(small.price, sample.records):
        why = f"it costs more; `--small {small.name}` tries it"
        tuning.others.append(TunedChange(title, f"route to {small.name}", "advised", why))
        small = None
    return Traffic(sample, rule.levers, model, small, may_learn=bool(tuning.small))


def _rule_name(tuning: Tuning, part: Part, taken: set[str]) -> str:
    """A trial is known by its rule's name, so a later search must not reuse an earlier one's."""
    words = ["tuned" + str(tuning.round) * (tuning.round > 1), tuning.team, *part.match.values()]
    name = re.sub(r"[^\w.]+", "-", "-".join(word[:40] for word in words)).rstrip("-")
    while name in taken:
        name += "-b"
    taken.add(name)
    return name
