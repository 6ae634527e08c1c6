"""Applying the prefix lever to a request, and putting the moved text in its new place."""

from typing import Final

from gateway.levers.prefix.layout import MovedText, SplitPrompt
from gateway.levers.prefix.lifetime import ask_for_longer_cache
from gateway.levers.prefix.lifting import LEAST_GAIN, cache_traits
from gateway.levers.prefix.markers import name_cache, place_markers, prefix_reaches
from gateway.levers.prefix.splitter import ConversationKeys, Splitter, hold
from gateway.levers.prefix.tool_order import ToolOrder
from gateway.plan import SKIPPED, Plan
from gateway.policy.compiled import Model
from gateway.policy.levers import Prefix
from gateway.policy.patterns import SlowPatternError, reset_pattern_budget
from gateway.runtime.offload import on_loop
from gateway.wire.content import is_text_part
from gateway.wire.conversation import SYSTEM_ROLES, Conversation
from gateway.wire.fingerprint import billing_line
from gateway.wire.jsoncodec import Json

_EARLY: Final = "the end of the system text"
_LATE: Final = "a system message after the history"
_IN_TURN: Final = "the user's last turn"
_HELD: Final = "a clock or the order of a list was held as in the last turn"
_HISTORY_LOST: Final = (
    "the system text has changed since the last turn, so the history is read again"
)

# About two million tokens. Copying more would stall other streams.
_LONGEST_SYSTEM_TEXT: Final = 8_000_000
_LONG_TURN: Final = 1000  # characters
_SMALL_MINIMUM: Final = 64  # in tokens; any move worth making reaches a cache minimum this low


class PrefixLever:
    def __init__(self) -> None:
        self.splitter = Splitter()
        # Backends found to take a late system message, where the policy does not say.
        self.late_system_backends: set[str] = set()
        self._tool_order = ToolOrder()

    def apply(self, plan: Plan[Conversation]) -> None:
        """Edit the plan's request. The tag names the biggest change, and the reason lists all."""
        options, request = plan.levers.prefix, plan.request
        if options is None:
            return
        tag, done = None, []
        if request.tools:
            request.body["tools"], changed = self._tool_order.stable(request.tools)
            if changed:
                tag, done = "sorted", ["tools were put in their stable order"]

        split, roles, place = None, None, ""
        if options.move_volatile and (texts := request.system_texts()):
            if (billing := billing_line(texts[0])) and _drop_billing_line(plan, texts):
                tag, texts, billing = "moved", request.system_texts(), ""
                done.append("the billing line, which only Anthropic reads, was left out")
            roles = _roles_of_pieces(request) if len(texts) > 1 else None
            place = self._late_place(plan, options)
            split = self._split(plan, options, texts, billing, done, late=bool(place))
            # A small model answers better from the first system message, so text leaves that only
            # to save a history. OpenAI's cache needs it apart from the first turn on.
            if place and plan.model.profile.cache_markers != "openai":
                place = place if _has_long_history(request) else ""
            if split and place != _IN_TURN and _rewrite_single_message(plan, texts, split, place):
                done += _reasons(split, place)
                tag, split = "moved", None
            elif split and not request.set_system_texts(split.stable):
                why, split = "an unknown field would be lost with the moved text", None
                plan.decide("volatile", SKIPPED, why)
        markers = 0
        if options.markers and plan.model.profile.cache_markers:
            markers = place_markers(plan, _end_of_history(plan, split, late=bool(place)))
        if markers:
            tag = tag or "marked"
            done.append(f"{markers} cache marker{'s' * (markers > 1)} placed")
        if split:
            tag = "moved"
            _insert_moved(plan, split, roles, place, marked=markers > 0)
            done += _reasons(split, place)
        if options.cache_for:
            ask_for_longer_cache(plan, options.cache_for)
        if options.cache_key and (field := name_cache(plan)):
            done.append(f"{field} names the team")
        plan.decide("prefix", tag, "; ".join(done) or "nothing needed to change")

    def _late_place(self, plan: Plan[Conversation], options: Prefix) -> str:
        """Where text can go after the history, if anywhere."""
        if self._takes_late_system(plan.model) and plan.request.can_take_late_system:
            return _LATE
        return _IN_TURN if options.in_user_turn and _can_edit_turn(plan) else ""

    def _takes_late_system(self, model: Model) -> bool:
        profile = model.profile
        if profile.late_system is None:
            return model.backend.name in self.late_system_backends
        return profile.late_system and not profile.binds_thinking

    def _split(
        self,
        plan: Plan[Conversation],
        options: Prefix,
        texts: list[str],
        billing: str,
        done: list[str],
        *,
        late: bool,
    ) -> SplitPrompt | None:
        """Split the system text. A `billing` line stays first, and is no part of the template."""
        request, profile = plan.request, plan.model.profile
        if sum(len(text) for text in texts) > _LONGEST_SYSTEM_TEXT:
            plan.decide("volatile", SKIPPED, "the system text is too long to be rearranged")
            return None
        if billing:
            texts = [texts[0].removeprefix(billing), *texts[1:]]
        items, opening = request.items, request.opening_length()
        conversation = _conversation_keys(request, opening)
        traits = cache_traits(
            # Learning may change a decision in mid-conversation, which would void signed thinking.
            not profile.binds_thinking,
            profile.cache_min_tokens <= _SMALL_MINIMUM or _is_cacheable(plan, texts),
            late,
            late and _has_long_history(request),
            options.markers and profile.cache_markers is not None,
        )

        # A short first turn is not worth remembering, and most requests have no second.
        holds = traits.learns and (conversation[1] is not None or _is_long_turn(items, opening))

        def find_split() -> SplitPrompt | None:
            memory = self.splitter.memory_of(plan.team, plan.policy.team_names)
            fit = self.splitter.fit(texts, memory, options, traits, conversation)
            if fit is None:
                return None
            _, layout, values = fit
            if layout.why_not:
                done.append(f"slots stay in place, since {layout.why_not}")
            is_needless = layout.is_already_last and not (late or profile.cache_markers)
            split = None if is_needless else layout.split(values)
            if not holds:
                return split
            split = split or SplitPrompt(texts.copy(), [], "")
            if hold(split, memory, conversation, options, late=late):
                done.append(_HISTORY_LOST)
            return split if split.moved or split.is_held else None

        if options.volatile or options.keep:
            reset_pattern_budget()
        try:
            split = on_loop(find_split) if texts else None
        except SlowPatternError:
            plan.decide("volatile", SKIPPED, "the rule's patterns took too long on this text")
            return None
        if split and billing:
            split.stable[0] = billing + split.stable[0]
        return split


def _drop_billing_line(plan: Plan[Conversation], texts: list[str]) -> bool:
    """Remove Claude Code's billing line, which changes in every request.

    Anthropic takes it out of the prompt, so there it stays. Anywhere else it spoils the cache.
    Moving it would not help, since an agent's history comes after all of its system text.
    """
    if plan.model.profile.reads_billing_line:
        return False
    return plan.request.set_system_texts([texts[0][len(billing_line(texts[0])) :], *texts[1:]])


def _is_cacheable(plan: Plan[Conversation], texts: list[str]) -> bool:
    """Whether the prompt reaches the cache's minimum. Half will do, as the count is an estimate."""
    request, tokens = plan.request, plan.model.profile.cache_min_tokens // 2
    return prefix_reaches(request, texts, request.items[request.opening_length() :], tokens)


def _can_edit_turn(plan: Plan[Conversation]) -> bool:
    """Not where the backend would store the edit, or has bound its thinking to the turn."""
    request = plan.request
    is_stored = request.api == "responses" and not request.can_take_late_system
    return not (is_stored or plan.model.profile.binds_thinking or request.question_index() is None)


def _is_long_turn(items: list[Json], at: int) -> bool:
    content = items[at].get("content") if at < len(items) else ""
    return type(content) is not str or len(content) >= _LONG_TURN


def _has_long_history(request: Conversation) -> bool:
    if len(request.items) < 3:
        return False
    history = request.items[request.opening_length() : -1]
    return len(history) > 2 or sum(len(request.text_of_item(i)) for i in history) >= LEAST_GAIN


def _end_of_history(
    plan: Plan[Conversation], split: SplitPrompt | None, *, late: bool
) -> int | None:
    """The last item that the conversation's next request will repeat, if marking it can pay."""
    request = plan.request
    items = request.items
    changes = split is not None and any(each.is_per_request for each in split.moved)
    is_lost = changes and not late and not (split and split.is_repeated)
    if len(items) <= request.opening_length() + 1 or is_lost:
        return None
    if (question := request.question_index()) is None:
        return None
    adds_text = (changes and late) or plan.levers.retrieval
    if not adds_text and plan.model.profile.cache_markers == "openai":
        return None  # OpenAI marks the last message by itself
    in_tool_loop = request.role_of(items[-1]) == "tool"
    return question - 1 if adds_text and not in_tool_loop else len(items) - 1


def _conversation_keys(request: Conversation, opening: int) -> ConversationKeys:
    """Name the conversation by its first turn, and also by its first answer once it has one."""
    items = request.items
    first = items[opening].get("content") if opening < len(items) else ""
    key = hash((first if type(first) is str else request.text_of_item(items[opening]))[:256])
    if len(items) <= opening + 1:
        return key, None
    return key, hash((key, request.text_of_item(items[opening + 1])[:256]))


def _roles_of_pieces(request: Conversation) -> list[str] | None:
    """The role of each piece of the system text, if some are the developer's."""
    roles: list[str] = []
    for item in filter(request.is_message, request.items[: request.opening_length()]):
        content = item["content"]
        roles += [item["role"]] * (1 if type(content) is str else sum(map(is_text_part, content)))
    if "developer" not in roles:
        return None
    # Text outside the list of turns, such as `instructions`, counts as the developer's.
    return ["developer"] * (len(request.system_texts()) - len(roles)) + roles


def _insert_moved(
    plan: Plan[Conversation],
    split: SplitPrompt,
    roles: list[str] | None,
    late: str,
    *,
    marked: bool,
) -> None:
    """Add the tail to a request that has only its stable text left. `late` may name a place."""
    request, markers = plan.request, plan.model.profile.cache_markers
    early, last = _by_place(split.moved, late)
    for role, text in _by_role(early, roles) if early else ():
        request.append_system(text, apart=markers is not None, role=role)
        plan.moved_text = text
    if last and late == _IN_TURN:
        request.prepend_to_turn(request.question_index() or 0, _joined(last))
        return
    for role, text in _by_role(last, roles) if last else ():
        # With no breakpoint, OpenAI's cache takes all the opening system messages as one.
        request.add_late_system(text, last=markers == "openai" and not marked, role=role)
        plan.late_texts += (text,)


def _rewrite_single_message(
    plan: Plan[Conversation], texts: list[str], split: SplitPrompt, late: str
) -> bool:
    """A quicker way for the usual case: one plain system message, and no cache marker.

    Return False if the request is not of that kind, and was left alone.
    """
    request = plan.request
    items, content = request.items, split.stable[0]
    is_plain = len(texts) == 1 and items and items[0].get("content") is texts[0]
    if not is_plain or plan.model.profile.cache_markers or items[0].get("role") not in SYSTEM_ROLES:
        return False
    early, last = _by_place(split.moved, late)
    if early:
        plan.moved_text = _joined(early)
        content = f"{content}\n\n{plan.moved_text}"
    request.set_items([{**items[0], "content": content}, *items[1:]])
    if last:
        request.add_late_system(text := _joined(last), role=items[0]["role"])
        plan.late_texts += (text,)
    return True


def _by_place(moved: list[MovedText], late: str) -> tuple[list[MovedText], list[MovedText]]:
    """What goes at the end of the system text, and what goes after the history."""
    if not late:
        return moved, []
    return [m for m in moved if not m.is_per_request], [m for m in moved if m.is_per_request]


def _reasons(split: SplitPrompt, late: str) -> list[str]:
    moved, reasons = split.moved, [_HELD] if split.is_held else []
    if moved:
        place = _EARLY
        if late and moved[-1].is_per_request:
            place = late if moved[0].is_per_request else f"{_EARLY} and to {late}"
        reasons.append(f"system line {split.lines} moved to {place}")
    return reasons


def _by_role(moved: list[MovedText], roles: list[str] | None) -> list[tuple[str | None, str]]:
    """Group the text by its role, so that a developer's text never becomes the system's."""
    if roles is None:
        return [(None, _joined(moved))]
    groups: dict[str, list[MovedText]] = {}
    for each in moved:
        groups.setdefault(roles[each.piece], []).append(each)
    return [(role, _joined(group)) for role, group in groups.items()]


def _joined(moved: list[MovedText]) -> str:
    return moved[0].text if len(moved) == 1 else "\n\n".join([each.text for each in moved])
