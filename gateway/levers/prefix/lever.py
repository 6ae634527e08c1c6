"""The prefix lever: stable tools first, stable system text next, and what changes after both."""

from gateway.levers.plan import Plan
from gateway.levers.prefix.memory import Dialogue, LineMemory
from gateway.levers.prefix.tools import ToolOrder
from gateway.levers.prefix.volatile import split_volatile
from gateway.policy.levers import Prefix
from gateway.wire.conversation import Conversation


class PrefixLever:
    def __init__(self) -> None:
        self.memory = LineMemory()
        self._tool_order = ToolOrder()

    def apply(self, plan: Plan[Conversation]) -> None:
        options, request = plan.levers.prefix, plan.request
        if options is None:
            return
        plan.decide("prefix", None, "nothing needed to change")
        if request.tools:
            request.body["tools"], changed = self._tool_order.stable(request.tools)
            if changed:
                plan.decide("prefix", "sorted", "tools were put in their stable order")
        if options.move_volatile:
            self._move_volatile(plan, options)

    def _move_volatile(self, plan: Plan[Conversation], options: Prefix) -> None:
        request, profile = plan.request, plan.model.profile
        texts = request.system_texts()
        if not texts:
            return
        # Learning may change a decision in mid-conversation, which would void signed thinking.
        dialogue = None if profile.binds_thinking else _dialogue_of(request)
        split = split_volatile(texts, plan.team, options, self.memory, dialogue)
        late = profile.late_system and not profile.binds_thinking and request.api != "messages"
        if split is None or (split.is_already_last and not late):
            return
        request.set_system_texts(split.stable)
        if late:
            request.add_late_system("\n".join(split.moved))
        else:
            request.append_system("\n".join(split.moved))
        lines = ", ".join(map(str, split.line_numbers[:20]))
        place = "a system message after the history" if late else "the end of the system text"
        plan.decide("prefix", "moved", f"system line {lines} moved to {place}")


def _dialogue_of(request: Conversation) -> Dialogue:
    items, opening = request.items, request.opening_length()
    first = request.text_of_item(items[opening]) if opening < len(items) else ""
    return Dialogue(hash(first[:256]), has_history=len(items) > opening + 1)
