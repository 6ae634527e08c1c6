"""Guards are the cap and moderation. This compares two rules' guards, and takes the stricter."""

from gateway.policy.levers import Levers, Moderation

CAP_KEYS = ("max_tokens", "max_structured_tokens")

# A threshold takes the place of the checker's own judgement, which is taken to begin here.
_USUAL_THRESHOLD = 0.5


def with_caps_of(levers: Levers, source: Levers) -> Levers:
    return levers.model_copy(update={key: getattr(source, key) for key in CAP_KEYS})


def with_stricter_caps(levers: Levers, other: Levers) -> Levers:
    caps = {"max_tokens": _lower(levers.max_tokens, other.max_tokens)}
    if levers.max_structured_tokens or other.max_structured_tokens:
        caps["max_structured_tokens"] = _lower(levers.structured_cap, other.structured_cap)
    return levers.model_copy(update=caps)


def with_stricter_guards(levers: Levers, other: Levers) -> Levers:
    moderation = _stricter(levers.moderation, other.moderation)
    return with_stricter_caps(levers, other).model_copy(update={"moderation": moderation})


def checks_less(ours: Moderation | None, theirs: Moderation | None) -> bool:
    """Whether some text that `theirs` blocks may get past `ours`."""
    return _stricter(ours, theirs) != ours


def _stricter(ours: Moderation | None, theirs: Moderation | None) -> Moderation | None:
    if ours is None or theirs is None:
        return ours or theirs
    thresholds = {}
    for name in (*ours.thresholds, *theirs.thresholds):
        stricter = min(ours, theirs, key=lambda side: side.thresholds.get(name, _USUAL_THRESHOLD))
        if name in stricter.thresholds:
            thresholds[name] = stricter.thresholds[name]
    return ours.model_copy(
        update={
            # Nobody knows which of two checkers is the stricter, so the other's stays.
            **{key: getattr(theirs, key) for key in ("backend", "kind", "model")},
            "output": ours.output or theirs.output,
            "on_error": "block" if "block" in (ours.on_error, theirs.on_error) else "allow",
            "ignore": tuple(name for name in ours.ignore if name in theirs.ignore),
            "skip": tuple(kind for kind in ours.skip if kind in theirs.skip),
            "thresholds": thresholds,
        }
    )


def _lower(one: int | None, other: int | None) -> int | None:
    return min(filter(None, (one, other)), default=None)
