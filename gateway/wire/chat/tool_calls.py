"""Repairing streamed tool calls, so that an SDK's accumulator puts each fragment in its place."""

from gateway.wire.jsoncodec import Json


class ToolCallTracker:
    """Follows the tool calls of one choice.

    Gemini sends no `index`; other servers give every call index 0, or repeat the id and name in
    each fragment, which accumulators then concatenate.
    """

    def __init__(self) -> None:
        self.lacked_index = False
        self._calls: dict[int, tuple[object, object]] = {}  # id and name, by index
        self._index_for: dict[object, int] = {}  # by the index that the backend gave

    def repair(self, fragment: Json) -> bool:
        """Mend a fragment in place, and return whether it changed."""
        given, call_id = fragment.get("index"), fragment.get("id")
        kind = "custom" if fragment.get("custom") else "function"
        function = fragment.get(kind) or {}
        name = function.get("name")
        self.lacked_index |= given is None
        index = self._index_for.get(given)
        if index is None or self._is_another_call(index, given, call_id, name):
            is_free = type(given) is int and given not in self._calls
            index = fragment["index"] if is_free else max(self._calls, default=-1) + 1
            self._index_for[given] = index
            self._calls[index] = (call_id, name)
            changed = index != given or not fragment.get("type")
            fragment.update(index=index, type=fragment.get("type") or kind)
            return changed
        first_id, first_name = self._calls[index]
        repeats_id, repeats_name = bool(call_id and first_id), bool(name and name == first_name)
        if repeats_id:
            del fragment["id"]
        if repeats_name:
            del function["name"]
        fragment["index"] = index
        return index != given or repeats_id or repeats_name

    def _is_another_call(self, index: int, given: object, call_id: object, name: object) -> bool:
        if not name:
            return False
        return call_id != self._calls[index][0] if call_id else given is None
