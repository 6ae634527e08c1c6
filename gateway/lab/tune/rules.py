"""The policy that a search's state calls for.

It is always made afresh: the search's rules are taken out of the file, and those that are wanted
now are put in. So an operator's other edits stay, and writing it twice does no harm.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from gateway.lab.tune.kinds import may_overlap
from gateway.policy.catalog import ANSWER_CHANGING
from gateway.policy.compiled import Rule
from gateway.policy.editor import PolicyText
from gateway.policy.file import PolicyFile
from gateway.policy.guards import sections_of
from gateway.policy.match import matches_any
from gateway.policy.team_rule import NarrowRule, with_narrow_rules
from gateway.policy.undo import Hunk, hunks_of, without_rules
from gateway.reports.tuning import Attempt, Kind, Tuning
from gateway.trials.design import digest

ABSENT = ""  # the digest of a rule that is not in the file

# The gateway gives these only while the trial has passed, so they are safe if the search is killed.
_PASSED_SHARES = {"timing": "50%", "kept": "95%"}
_DEFINING_KEYS = {*sections_of(ANSWER_CHANGING.values()), "mode", "trial"}


def source_digest(rule: Rule, team: str) -> str:
    """It changes with the requests that a rule is for, and with the answers that they get."""
    levers = rule.levers.model_dump(mode="json", include=_DEFINING_KEYS, exclude_defaults=True)
    match = rule.match.model_dump(exclude={"team"}, exclude_defaults=True)
    return digest([matches_any(team, rule.match.team), match, levers])


def digests_in(file: PolicyFile, text: PolicyText) -> dict[str, str]:
    rules = file.compile(text).rules[:-1]
    return {rule.name: digest(text.get(("rules", rule.place))) for rule in rules}


def untuned(file: PolicyFile, tuning: Tuning) -> PolicyText:
    return without_rules(file, tuning.written, msgspec.convert(tuning.edits, list[list[Hunk]]))


def tuned(file: PolicyFile, tuning: Tuning, judge: str | None) -> PolicyText:
    """While it is paused, each kind gets the best that it has proved. Raises EditError."""
    text = untuned(file, tuning)
    policy = file.compile(text)
    rules = {rule.name: rule for rule in policy.rules}
    added: list[NarrowRule] = []
    for at, kind in reversed(list(enumerate(tuning.kinds))):
        attempt = kind.best if tuning.is_paused else kind.open or kind.best
        if kind.is_operators or kind.source not in rules:
            continue
        source = rules[kind.source]
        # A kind with no levers still needs its rule, if a later kind's would take its requests.
        if attempt or any(r.source is source and may_overlap(kind.match, r.match) for r in added):
            levers = _levers(attempt, source, judge or kind.judge, tuning.budget) if attempt else {}
            above = _edited_below(kind, tuning.kinds[at + 1 :], rules)
            added.insert(0, NarrowRule(kind.rule, source, kind.match, levers, above))
    return with_narrow_rules(text, policy, tuning.team, added)


def write(
    file: PolicyFile, text: PolicyText, tuning: Tuning, save_state: Callable[[], None]
) -> None:
    """The state is saved first, so that after a crash either file is known as the search's own."""
    ours = [kind.rule for kind in tuning.kinds if not kind.is_operators]
    old, new = digests_in(file, file.text), digests_in(file, text)
    edit = msgspec.to_builtins(list(hunks_of(untuned(file, tuning).text, text.text)))
    tuning.written = {name: [old.get(name, ABSENT), new.get(name, ABSENT)] for name in ours}
    tuning.edits = [edit, *tuning.edits[:2]]
    save_state()
    file.save(text)
    tuning.written, tuning.edits = {name: [new[name]] for name in ours if name in new}, [edit]
    save_state()


def _edited_below(kind: Kind, later: list[Kind], rules: dict[str, Rule]) -> tuple[str, ...]:
    edited = (other for other in later if other.is_operators and other.source == kind.source)
    return tuple(other.rule for other in edited if other.rule in rules)


def _levers(attempt: Attempt, source: Rule, judge: str, budget: int) -> dict[str, Any]:
    """Each key of the trial is written, since `defaults` may have a trial of its own."""
    is_proved = attempt.phase in _PASSED_SHARES
    compare: dict[str, Any] = {"share": "10%" if is_proved else "100%", "judge": judge}
    if attempt.is_open:
        total = max(1, attempt.allowance - attempt.earlier_tokens)
        compare |= {"tokens_per_hour": budget, "total_tokens": total}
    trial: dict[str, Any] = {
        "levers": attempt.levers,
        "share": "0%" if attempt.phase == "pairs" else "10%",
        "passed_share": _PASSED_SHARES.get(attempt.phase, False),
        "promote": False,
        "max_loss": f"{attempt.margin * 100:g}%",
        "compare": compare,
    }
    has = source.levers
    if "max_effort" in attempt.keys and has.max_effort:
        trial["control"] = {"max_effort": has.max_effort}
    levers = attempt.keys | {"trial": trial}
    if "route" in attempt.keys and has.budget and has.faster_model:
        levers["budget"] = {"model": has.faster_model}  # or it would borrow the unproved one
    if attempt.candidate.learns and attempt.phase in ("pairs", "users"):
        levers["capture"] = {"pairs": "all"} | ({} if source.levers.capture else {"share": "0%"})
    return levers
