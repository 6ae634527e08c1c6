"""Which levers a rule has on trial, what its control is, and what can be wrong with that."""

from collections.abc import Iterable, Iterator

from gateway.levers.catalog import ANSWER_CHANGING, CATALOG, Lever, switched_off, with_key
from gateway.policy.guards import with_caps_of
from gateway.policy.levers import Control, Levers
from gateway.policy.problems import suggestion

CAP = CATALOG["cap"]


def with_trial_levers_named(merged: Levers, own: Levers, defaults: Levers | None) -> Levers:
    """Fill in `trial.levers` where it is left out, and drop a trial that has nothing to try.

    They are the levers that `own` sets, and those that `defaults` has on trial already. The cap is
    a guard, so it is one only where it is written beside the trial.
    """
    trial = merged.trial
    if trial and not trial.levers:
        written = own.model_dump(exclude_unset=True)
        written |= own.trial.control.model_dump(exclude_unset=True) if own.trial else {}
        names = {name for name, lever in ANSWER_CHANGING.items() if lever.is_set_in(written)}
        is_cap_a_guard = CAP.name in names and own.trial is None
        names |= {lever.name for lever in levers_on_trial(defaults)} if defaults else set()
        names -= {CAP.name} if is_cap_a_guard else set()
        merged = with_key(merged, "trial.levers", tuple(sorted(names)))
    return merged if levers_on_trial(merged) else merged.model_copy(update={"trial": None})


def levers_on_trial(levers: Levers) -> tuple[Lever, ...]:
    named = levers.trial.levers if levers.trial else ()
    return tuple(row for name, row in CATALOG.items() if name in named and _can_differ(row, levers))


def control_of(levers: Levers, inherited: Levers) -> Levers:
    """The same rule without the levers on trial, or with the values that the trial gives them.

    A cap on trial gives way to the caps of `inherited`.
    """
    tried = levers_on_trial(levers)
    control = switched_off(levers, [lever for lever in tried if not _is_given(lever, levers)])
    if CAP in tried and not _is_given(CAP, levers):
        control = with_caps_of(control, inherited)
    if control.faster_model != levers.faster_model:  # a budget borrows it from the route
        control = with_key(control, "budget.model", levers.faster_model)
    if levers.trial is None:
        return control
    # A control from `defaults` may have values for levers that this rule does not try.
    given = levers.trial.control
    keys = given.model_fields_set & sections_of(tried)
    return control.overridden_by(Control.model_construct(**{k: getattr(given, k) for k in keys}))


def sections_of(levers: Iterable[Lever]) -> set[str]:
    """The keys of a rule that hold these levers."""
    return {key.partition(".")[0] for lever in levers for key in lever.keys}


def _is_given(lever: Lever, levers: Levers) -> bool:
    given = levers.trial.control.model_dump(exclude_unset=True) if levers.trial else {}
    return lever.is_set_in(given)


def _can_differ(lever: Lever, levers: Levers) -> bool:
    return lever.is_on(levers) or _is_given(lever, levers)


def faults_of_trial(written: Levers, merged: Levers, *, is_rule: bool) -> Iterator[str]:
    """A trial in `defaults` is for whichever rules have its levers, so it need have none.

    `merged` has been through `with_trial_levers_named`.
    """
    if written.trial is None:
        return
    for name in written.trial.levers:
        if name not in CATALOG:
            yield f"there is no lever called '{name}'{suggestion(name, CATALOG)}"
        elif name == "moderation":
            yield "moderation cannot be on trial, since the control would go unchecked"
        elif is_rule and CATALOG[name] not in levers_on_trial(merged):
            yield f"the lever '{name}' is not on in this rule; set {CATALOG[name].keys[0]}"
    tried = sections_of(levers_on_trial(merged))
    if not is_rule or merged.mode == "observe":
        return
    for key in sorted(written.trial.control.model_fields_set - tried):
        yield f"the control sets '{key}', whose lever is not on trial"
    if not (tried or written.trial.levers):
        yield "the rule has no lever of its own to try; turn one on, or name it under 'levers'"
