"""The route lever: let a small model answer simple requests. In doubt, the large one keeps them.

A switch of model or effort throws the prompt cache away, so a conversation may move from the small
tier to the large one but never back. It goes small only if every turn of the user's is simple,
which any worker can tell from the request alone. The router's memory adds what the request no
longer shows: a hard turn that the client has dropped, or an earlier opt-out.
"""

import contextlib
from collections.abc import Callable
from functools import lru_cache
from typing import Final, NamedTuple, cast

from gateway.levers.effort import lower_effort
from gateway.levers.fit import answer_tokens_on, move, obstacle
from gateway.levers.route import built_in, trained
from gateway.levers.route.built_in import Judgement
from gateway.plan import Plan
from gateway.policy.catalog import CATALOG
from gateway.policy.levers import Route
from gateway.policy.patterns import SlowPatternError, first_match, reset_pattern_budget
from gateway.policy.router_file import TrainedRouter
from gateway.records.record import new_record
from gateway.records.timeline import Timeline
from gateway.runtime.lru import LRU
from gateway.wire import reasoning
from gateway.wire.agent_context import own_words
from gateway.wire.content import is_bare_message
from gateway.wire.conversation import Conversation
from gateway.wire.request import Request

OPT_OUT_HEADER: Final = CATALOG["route"].header

_TOKENS_PER_PASSAGE: Final = 500
# These bound the work of one decision.
_LONGEST_HISTORY: Final = 40  # items
_MOST_LONG_TURNS: Final = 6  # of the user's
_LONG_TURN: Final = 200  # characters
_LONGEST_SEARCH: Final = 4000  # characters of a turn that the operator's patterns read
_END: Final = 150  # characters
_OFFER: Final = 400  # characters at the end of an answer
_REMEMBERED: Final = 10_000


class Turn(NamedTuple):
    words: str  # the user's own
    offer: str  # if they only take up what the assistant said, the end of that

    def with_offer(self) -> str:
        return f"{self.offer}\n{self.words}" if self.offer else self.words


class Router:
    def __init__(self) -> None:
        # All are keyed by hashes, so that no text is kept.
        self._went_small: LRU[int, bool] = LRU(_REMEMBERED)
        self._went_large: LRU[int, bool] = LRU(_REMEMBERED)
        self._judged: LRU[int, Judgement] = LRU(_REMEMBERED)

    def apply(self, plan: Plan[Conversation]) -> None:
        route, request = plan.levers.route, plan.request
        if route is None or (route.simple == plan.model.name and not route.simple_effort):
            return
        items = request.items
        if len(items) > _LONGEST_HISTORY:
            plan.decide("route", None, "the conversation is long")
            return
        asked = _questions_in(request)
        places = list(asked)
        keys = [_turn_key(plan, at, asked) for at in places[-2:]]
        is_simple, reason = self._judge(plan, route, _turns_of(request, asked))
        # The previous call answered the turn before the last, or the last if tools have run since.
        earlier = keys if keys and places[-1] < len(items) - 1 else keys[:-1]
        if is_simple and any(self._went_large.get(key) for key in earlier):
            is_simple, reason = False, "the conversation is already on the large tier"
        was_small = bool(earlier and self._went_small.get(earlier[-1]))
        if is_simple and (why_not := _send_small(plan, route, was_small=was_small)):
            is_simple, reason = False, f"the request is simple, but {why_not}"
        if _asks_to_opt_out(plan) and not route.allow_opt_out:
            reason += "; the rule allows no opt-out"
        plan.is_routed = is_simple
        plan.decide("route", plan.model.name if is_simple else None, reason)
        if keys:
            self._remember(keys[-1], is_small=is_simple)

    def remember_large(self, plan: Plan[Conversation]) -> None:
        """Remember that the large tier answered this turn because the small one was unavailable.

        The thinking that comes back in later turns is then the large tier's.
        """
        asked = Plan(plan.policy, plan.team, plan.levers, *plan.origin)
        if len(asked.request.items) <= _LONGEST_HISTORY and (said := _questions_in(asked.request)):
            self._remember(_turn_key(asked, max(said), said), is_small=False)

    def _remember(self, key: int, *, is_small: bool) -> None:
        (self._went_small if is_small else self._went_large).put(key, True)
        (self._went_large if is_small else self._went_small).pop(key)

    def _judge(self, plan: Plan[Conversation], route: Route, turns: list[Turn]) -> tuple[bool, str]:
        """Whether all of the user's turns are simple, and the reason."""
        if not turns:
            return False, "there is no question to judge"
        if sum(len(turn.words) > _LONG_TURN for turn in turns) > _MOST_LONG_TURNS:
            return False, "the conversation is long"
        if _has_opted_out(plan, route):
            return False, "the client opted out"
        if _asks_for_most_effort(plan.request):
            return False, "the client asked for the highest effort"
        default = route.router.threshold if route.router else built_in.THRESHOLD
        threshold = route.threshold or default
        last = len(turns) - 1
        if route.never or route.always:
            reset_pattern_budget()
        score, why = self._judge_turn(plan.team, route, turns[last], last, is_new=True)
        if score < threshold:
            return False, _with_score(why, score, threshold)
        for at in range(last):
            earlier = self._judge_turn(plan.team, route, turns[at], at, is_new=False)
            if earlier.score < threshold:
                return False, f"it follows turn {at + 1}, which was not simple: {earlier.reason}"
        return True, _with_score(why, score, threshold)

    def _judge_turn(self, team: str, route: Route, turn: Turn, at: int, is_new: bool) -> Judgement:
        text = turn.words
        if route.never and (barred := _barred_by_pattern(route, text)):
            return Judgement(0.0, barred)
        if route.always:
            with contextlib.suppress(SlowPatternError):  # then it is judged like any other
                if number := first_match(route.always, text[:_LONGEST_SEARCH], ignore_case=True):
                    return Judgement(1.0, f"it matches pattern {number} of 'always'")
        router = route.router
        if is_new and len(text) <= 2 * _END:  # remembering it would cost more than it saves
            return _score(turn, router, follows=at > 0)
        # Once a turn has been judged, its length and its ends are enough to know it by.
        key = hash((team, router and router.digest, at > 0, len(text), _ends(text), turn.offer))
        judgement = None if is_new else self._judged.get(key)
        if judgement is None:
            judgement = _score(turn, router, follows=at > 0)
            self._judged.put(key, judgement)
        return judgement


def _score(turn: Turn, router: TrainedRouter | None, *, follows: bool) -> Judgement:
    if router:
        return trained.judge(turn.with_offer(), router)
    own = built_in.judge(turn.words, follows=follows)
    return built_in.weighed_by_offer(own, turn.offer) if turn.offer else own


@lru_cache(maxsize=1024)
def _with_score(why: str, score: float, threshold: float) -> str:
    side = "below" if score < threshold else "at least"
    return f"{why} (score {score:.3g}, {side} {threshold:.3g})"


def _send_small(plan: Plan[Conversation], route: Route, *, was_small: bool = False) -> str | None:
    """Move the plan to the small tier, or leave it as it is and say why it cannot go.

    With `was_small`, that tier has written the conversation's thinking, and can read it again.
    """
    large = plan.model
    request = plan.request
    if was_small and not all(map(is_bare_message, request.items)):
        request = request.without_sealed()
    small = plan.policy.models[route.simple] if route.simple else large
    if small.name == large.name:
        if request.continues_stored_state or request.needs() & {"other", "built_in_tools"}:
            return "it holds state, files or thinking that the router cannot read"
        return None if _lower_effort(plan, route) else f"'{large.name}' cannot think less here"
    added = answer_tokens_on(small, plan)
    if plan.levers.retrieval:
        added += plan.levers.retrieval.top_k * _TOKENS_PER_PASSAGE
    if why_not := obstacle(request, large, small, added, is_listed=False):
        return f"'{small.name}' {why_not}"
    move(plan, small)
    _lower_effort(plan, route)
    return None


def _has_opted_out(plan: Plan[Conversation], route: Route) -> bool:
    return route.allow_opt_out and _asks_to_opt_out(plan)


def _barred_by_pattern(route: Route, text: str) -> str | None:
    if route.never and len(text) > _LONGEST_SEARCH:
        return "it is too long to be checked against 'never'"
    try:
        number = first_match(route.never, text, ignore_case=True)
    except SlowPatternError:
        return "the patterns of 'never' took too long to rule it out"
    return f"it matches pattern {number} of 'never'" if number else None


def _asks_to_opt_out(plan: Plan[Conversation]) -> bool:
    said = plan.headers.get(OPT_OUT_HEADER)
    return said is not None and said.strip().lower() in (b"off", b"false", b"no")


def _asks_for_most_effort(request: Conversation) -> bool:
    body = request.body
    levels = list(reasoning.levels(body).values()) + reasoning.turn_levels(body)
    is_highest = any(level in ("xhigh", "max") for level in levels)
    return is_highest or reasoning.is_pro(body) or reasoning.is_persistent(body)


def _lower_effort(plan: Plan[Conversation], route: Route) -> bool:
    if route.simple_effort is None:
        return False
    if lowered := lower_effort(plan.request, plan.model.profile, route.simple_effort):
        plan.decide("effort", lowered, f"lowered to {lowered} for a simple request")
    return lowered is not None


def _questions_in(request: Conversation) -> dict[int, str]:
    """The user's own words, by position. Turns that hold only a client's context are left out."""
    questions = {}
    for at, item in enumerate(request.items):
        if request.role_of(item) == "user":
            words = own_words(text := request.text_of_item(item))
            if words or not text or request.image_count([item]):
                questions[at] = words
    return questions


def _turns_of(request: Conversation, questions: dict[int, str]) -> list[Turn]:
    """A reply such as "yes" is as hard as what it agrees to."""
    turns, items = [], request.items
    for at, words in questions.items():
        offer = ""
        if at > 0 and built_in.takes_up_offer(words):
            said = (i for i in reversed(items[:at]) if request.role_of(i) == "assistant")
            offer = next(filter(None, map(request.text_of_item, said)), "").rstrip()[-_OFFER:]
        turns.append(Turn(words, offer))
    return turns


def last_turn(request: Conversation) -> str:
    """The text by which a trained router judges the user's last turn, and so learns from."""
    turns = _turns_of(request, _questions_in(request))
    return turns[-1].with_offer() if turns else ""


def _turn_key(plan: Plan[Conversation], at: int, questions: dict[int, str]) -> int:
    """A hash of a turn and the answer before it, which tells one conversation from another."""
    request = plan.request
    answer = None
    if at > 0 and request.role_of(before := request.items[at - 1]) != "system":
        answer = _ends(request.text_of_item(before))
    return hash((plan.team, plan.model.name, answer, _ends(questions[at])))


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _END else text[:_END] + text[-_END:]


# Shadow calls: planning a request again, for the tier that did not answer it


def route_of(plan: Plan[Request]) -> Route | None:
    """The plan's route settings, including those of a rule that only observes."""
    return (plan.dry_run or plan).levers.route


def plan_other_tier(
    make_plan: Callable[..., Plan[Request]], request: Conversation, served: Plan[Conversation]
) -> Plan[Conversation] | None:
    """Plan the client's `request` for the other tier, unless that cannot or must not see it."""
    route, policy = route_of(served), served.policy
    if route is None or request.continues_stored_state or request.body.get("background"):
        return None
    if request.holds_thinking(-1):  # which only the tier that wrote it can read
        return None
    asked = policy.model(request.model or "")
    levers = served.levers.model_copy(update={"route": None, "stream": None})
    other = Plan(policy, served.team, levers, asked, request, headers=served.headers)
    if not served.is_routed:
        is_small_already = route.simple == asked.name and not route.simple_effort
        if is_small_already or _has_opted_out(served, route) or _is_barred(route, request):
            return None
        if _send_small(other, route) is not None:
            return None
    if request.api == "responses" and not request.body.get("store"):
        other.request.body["store"] = False  # nobody will ever continue from it
    timeline = Timeline(new_record(0, request.path, policy.hash))
    planned = make_plan(policy, served.team, levers, other.model, other.request, timeline)
    return cast("Plan[Conversation]", planned)


def _is_barred(route: Route, request: Conversation) -> bool:
    reset_pattern_budget()
    return any(_barred_by_pattern(route, text) for text in _questions_in(request).values())
