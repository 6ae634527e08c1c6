"""The prefix lever: stable tools first, stable system text next, and what changes after both."""

from typing import Final

from gateway.fairness import on_loop
from gateway.levers.plan import SKIPPED, Plan
from gateway.levers.prefix.choice import LEAST_GAIN, aim_of
from gateway.levers.prefix.markers import name_cache, place_markers, reaches
from gateway.levers.prefix.placement import put_back, put_in_one_step, roles_of_pieces
from gateway.levers.prefix.splitter import Dialogue, Splitter
from gateway.levers.prefix.stencil import Split
from gateway.levers.prefix.tools import ToolOrder
from gateway.policy.compiled import Model
from gateway.policy.levers import Prefix
from gateway.policy.patterns import SlowPatternError, allow_time
from gateway.wire.conversation import Conversation
from gateway.wire.fingerprint import billing_line
from gateway.wire.jsoncodec import encode

# Some two million tokens; copying more would stall other streams.
_LONGEST_SYSTEM_TEXT: Final = 8_000_000
_SMALL_MINIMUM: Final = 64  # tokens. Below this, any move that is worth making reaches the minimum.


class PrefixLever:
    def __init__(self) -> None:
        self.splitter = Splitter()
        # Backends found to take a late system message, where the policy does not say.
        self.late_system_backends: set[str] = set()
        self._tool_order = ToolOrder()

    def apply(self, plan: Plan[Conversation]) -> None:
        options, request = plan.levers.prefix, plan.request
        if options is None:
            return
        tag, done = None, []
        if request.tools:
            request.body["tools"], changed = self._tool_order.stable(request.tools)
            if changed:
                tag, done = "sorted", ["tools were put in their stable order"]

        split, roles = None, None
        late = self._takes_late_system(plan.model) and request.can_take_late_system
        if options.move_volatile and (texts := request.system_texts()):
            if (billing := billing_line(texts[0])) and _drop_billing_line(plan, texts):
                tag, texts, billing = "moved", request.system_texts(), ""
                done.append("the billing line, which only Anthropic reads, was left out")
            roles = roles_of_pieces(request) if len(texts) > 1 else None
            if options.volatile or options.keep:
                allow_time()
            try:
                split = self._split(plan, options, texts, billing, late=late)
            except SlowPatternError:
                plan.decide("volatile", SKIPPED, "the rule's patterns took too long on this text")
            if split and (told := put_in_one_step(plan, texts, split, late=late)):
                tag, done, split = "moved", [*done, told], None
            elif split and not request.set_system_texts(split.stable):
                why, split = "an unknown field would be lost with the moved text", None
                plan.decide("volatile", SKIPPED, why)
        markers = 0
        if options.markers and plan.model.profile.cache_markers:
            markers = place_markers(plan, _end_of_history(plan, split, late=late))
        if markers:
            tag = tag or "marked"
            done.append(f"{markers} cache marker{'s' * (markers > 1)} placed")
        if split:
            tag = "moved"
            done.append(put_back(plan, split, roles, late=late, marked=markers > 0))
        if options.cache_key and (field := name_cache(plan)):
            done.append(f"{field} names the team")
        plan.decide("prefix", tag, "; ".join(done) or "nothing needed to change")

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
        *,
        late: bool,
    ) -> Split | None:
        """A `billing` line stays first, and is no part of the template."""
        request, profile = plan.request, plan.model.profile
        if sum(len(text) for text in texts) > _LONGEST_SYSTEM_TEXT:
            plan.decide("volatile", SKIPPED, "the system text is too long to be rearranged")
            return None
        if billing:
            texts = [texts[0].removeprefix(billing), *texts[1:]]
        items, opening = request.items, request.opening_length()
        dialogue = _dialogue_of(request, opening)
        aim = aim_of(
            # Learning may change a decision in mid-conversation, which would void signed thinking.
            not profile.binds_thinking,
            profile.cache_min_tokens <= _SMALL_MINIMUM or _is_cacheable(plan, texts),
            late,
            late and len(items) > opening + 1 and _has_long_history(request, opening),
            options.markers and profile.cache_markers is not None,
        )

        def find_split() -> Split | None:
            memory = self.splitter.memory_of(plan.team, len(plan.policy.teams))
            fit = self.splitter.fit(texts, memory, options, aim, dialogue)
            return fit[1].split(fit[2]) if fit else None

        split = on_loop(find_split) if texts else None
        if split is None or (split.is_already_last and not (late or profile.cache_markers)):
            return None
        if billing:
            split.stable[0] = billing + split.stable[0]
        return split


def _drop_billing_line(plan: Plan[Conversation], texts: list[str]) -> bool:
    """Anthropic takes that line out of the prompt. Anywhere else it is read, and spoils the cache.

    Moving it would not do, since an agent's history comes after all of its system text.
    """
    if plan.model.profile.reads_billing_line:
        return False
    return plan.request.set_system_texts([texts[0][len(billing_line(texts[0])) :], *texts[1:]])


def _is_cacheable(plan: Plan[Conversation], texts: list[str]) -> bool:
    """Half of the minimum is taken for enough, since the count is an estimate."""
    request, tokens = plan.request, plan.model.profile.cache_min_tokens // 2
    if reaches(texts, tokens):
        return True
    turns = map(request.text_of_item, request.items[request.opening_length() :])
    return reaches([encode(request.tools).decode(), *texts, *turns], tokens)


def _has_long_history(request: Conversation, opening: int) -> bool:
    history = request.items[opening:-1]
    return len(history) > 2 or sum(len(request.text_of_item(i)) for i in history) >= LEAST_GAIN


def _end_of_history(plan: Plan[Conversation], split: Split | None, *, late: bool) -> int | None:
    """The last item that the conversation's next request will repeat, if marking it can pay."""
    request = plan.request
    items, question = request.items, request.question_index()
    changes = split is not None and any(note.is_per_request for note in split.notes)
    if question is None or len(items) <= request.opening_length() + 1 or (changes and not late):
        return None
    adds_text = changes or plan.levers.retrieval
    if not adds_text and plan.model.profile.cache_markers == "openai":
        return None  # it marks the last message by itself
    in_tool_loop = request.role_of(items[-1]) == "tool"
    return question - 1 if adds_text and not in_tool_loop else len(items) - 1


def _dialogue_of(request: Conversation, opening: int) -> Dialogue:
    items = request.items
    first = items[opening].get("content") if opening < len(items) else ""
    key = hash((first if type(first) is str else request.text_of_item(items[opening]))[:256])
    if len(items) <= opening + 1:
        return key, None
    return key, hash((key, request.text_of_item(items[opening + 1])[:256]))
