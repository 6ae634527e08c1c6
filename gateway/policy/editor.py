"""Changing values in a policy's text, and leaving every other character as it is.

Libraries that load and dump YAML keep comments at best: they reformat the whole file. So each edit
is spliced into the text, which is then parsed again to prove that no other value changed and no
comment was lost.
"""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import yaml

from gateway.policy.document import spelling_free
from gateway.policy.problems import Location, path_of
from gateway.policy.yaml_tree import (
    Node,
    comments_in,
    in_block,
    in_flow,
    is_null,
    may_expand_to,
    parse_tree,
    variables_in,
    written,
)

_REST_OF_LINE = re.compile(r"[^\r\n]*")
_COMMENT_LINE = re.compile(r"(?:[ \t]*[\r\n])+( *)#[^\r\n]*")
_UP_TO_NEXT_ENTRY = re.compile(r"(?:\s|#[^\r\n]*+)*,[ \t]*")
_CLOSERS_AND_COMMENT = re.compile(r"((?:[ \t]*[]},])*)([ \t]*#[^\r\n]*)")


class EditError(Exception):
    """The change cannot be made. The message says why, and quotes no value."""


class _Splice(NamedTuple):
    """Text that takes the place of the characters from `start` to `end`."""

    start: int
    end: int
    new: str


class PolicyText:
    """A policy's text with its parsed tree. It is immutable: each edit returns a new one."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.root = parse_tree(text)
        self._data = self.root.data()
        self._is_json = self.root.is_flow and self.root.children[0].is_quoted
        self._newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"

    def get(self, path: Location) -> Any:
        """The value at `path` as it is written, with variables unexpanded, or None."""
        data = self._data
        for key in self._spelt(path):
            data = _inner(data, key)
        return data

    def set(self, path: Location, value: Any) -> "PolicyText":
        return self.set_all({path: value})

    def set_all(self, values: Mapping[Location, Any]) -> "PolicyText":
        """Set many values, each in a different section, and parse the result only once."""
        values = {
            self._to_edit(path): written(value, as_json=self._is_json)
            for path, value in values.items()
        }
        if not values:
            return self
        own = self._unshared(values, whole=True)
        text = own._spliced(*(own._set(path, value) for path, value in values.items()))
        return self._checked(text, values)

    def insert(self, path: Location, index: int | None, item: Any) -> "PolicyText":
        """Add an item to the list at `path`, which may be absent or a single value. None: last."""
        path, item = self._to_edit(path), written(item, as_json=self._is_json)
        old = self.get(path)
        items = old if isinstance(old, list) else [] if is_null(old) else [old]
        index = len(items) if index is None else index
        value = [*items[:index], item, *items[index:]]
        own = self._unshared([path], whole=False)
        reached, _, key, node = own._reach(path)
        if not items:
            return self.set(path, value)
        if reached != path or not (key and node and node.kind == "list"):
            return self.set(path, items).insert(path, index, item)
        return self._checked(own._spliced(own._insert(key, node, index, item)), {path: value})

    def remove(self, path: Location) -> "PolicyText":
        """Take a key out of its section, if it is there. Comments on its lines are kept."""
        path = self._to_edit(path)
        if self.get(path) is None:
            return self
        section = path[:-1]
        rest = {key: value for key, value in self.get(section).items() if key != path[-1]}
        reached, parent, _, _ = self._reach(path)
        if reached != path or not rest:  # the section is an alias, is merged in, or ends up empty
            return self.set(section, rest)
        own, merge = self, (*section, "<<")
        if path[-1] in self._merged_into(parent):
            # Nothing can be taken out of a merge, so the keys that it brings are written out.
            for key in [key for key in rest if _entry(parent, key)[0] is None]:
                own = own.set((*section, key), rest[key])
            own = _read_again(own._remove(merge), path)
        text = own.text if own.get(path) is None else own._remove(path)
        return self._checked(text, {section: rest})

    def remove_item(self, path: Location, index: int) -> "PolicyText":
        """Take an item out of the list at `path`, which may be a single value."""
        path, old = self._to_edit(path), self.get(path)
        rest = [item for at, item in enumerate(old) if at != index] if isinstance(old, list) else []
        own = self._unshared([(*path, index)] if rest else [], whole=True)
        reached, _, _, node = own._reach(path)
        if not (rest and reached == path and node and node.kind == "list"):
            return self.set(path, rest)
        item, last = node.children[index], node.children[-1]
        if not node.is_flow:
            start = own.text.rindex("-", 0, item.start)
        elif item is last:
            start = node.children[-2].end
        else:
            start = item.start
        end = node.children[index + 1].start if node.is_flow and item is not last else item.end
        text = own._spliced(own._replaced(start, end, "", item.column))
        before, after = text[:start], text[start:]
        if not node.is_flow and after.lstrip(" ")[:1] in ("", "\r", "\n"):  # its line is now empty
            text = before.rstrip(" ").removesuffix("\n").removesuffix("\r") + after.lstrip(" ")
        try:
            return self._checked(text, {path: rest})
        except EditError:
            return self.set(path, rest)

    def _checked(self, text: str, values: Mapping[Location, Any]) -> "PolicyText":
        """Parse the edited text. Raises EditError unless exactly these values have changed."""
        first_path, expected = next(iter(values)), self.root.data()
        for path, value in values.items():
            expected = _put(expected, path, value)
        edited = _read_again(text, first_path)
        before, after = ([c[0].rstrip() for c in each._comments] for each in (self, edited))
        if edited._data != expected or before != after:
            raise _unsafe(first_path)
        return edited

    @cached_property
    def _comments(self) -> list[re.Match[str]]:
        return comments_in(self.text, self.root)

    def _to_edit(self, path: Location) -> Location:
        """The path as spelt. Refuses a missing key that a variable in another key could become."""
        data, path = self._data, self._spelt(path)
        for depth, key in enumerate(path):
            if isinstance(data, dict) and isinstance(key, str) and key not in data:
                for other in data:
                    if may_expand_to(other, key):
                        raise variable_error(path[:depth], variables_in(other)[0])
            data = _inner(data, key)
        return path

    def _spelt(self, path: Location) -> Location:
        """The path with each key as the file spells it. Team names must match exactly."""
        data, spelt = self._data, list[str | int]()
        for depth, key in enumerate(path):
            is_team = depth == 1 and spelling_free(path[:1]) == ("teams",)
            if isinstance(data, dict) and not is_team:
                key = next((k for k in data if spelling_free((k,)) == spelling_free((key,))), key)
            data = _inner(data, key)
            spelt.append(key)
        return tuple(spelt)

    def _reach(self, path: Location) -> tuple[Location, Node, Node | None, Node | None]:
        """How far the path is written out, with the last collection, key and value on the way."""
        parent = self.root
        for depth, step in enumerate(path, 1):
            key, node = _entry(parent, step)
            if depth == len(path) or not (node and node.children):
                return path[:depth], parent, key, node
            parent = node
        raise ValueError("the path is empty")

    @staticmethod
    def _merged_into(mapping: Node) -> list[str]:
        merge = _entry(mapping, "<<")[1]
        sources = merge.data() if merge else []
        return [key for s in (sources if isinstance(sources, list) else [sources]) for key in s]

    def _unshared(self, paths: Collection[Location], *, whole: bool) -> "PolicyText":
        """Make sure that no alias changes along with the values at these paths.

        Each anchor on a path moves to its first alias, with a copy of the old value. `whole` says
        that the values will be replaced, so anchors inside them move too.
        """
        shared: dict[Node, None] = {}
        for path in paths:
            on_path = [self._reach(path[:depth])[3] for depth in range(1, len(path) + 1)]
            replaced = on_path[-1].walk() if whole and on_path[-1] else ()
            shared |= {node: None for node in (*on_path, *replaced) if node and node.aliases}
        if not shared:
            return self
        text = self._spliced(*(splice for node in shared for splice in self._move_anchor(node)))
        return _read_again(text, next(iter(paths)))._unshared(paths, whole=whole)

    def _move_anchor(self, node: Node) -> tuple[_Splice, _Splice]:
        alias, mark = node.aliases[0], f"&{node.anchor}"
        start = self.text.index(mark, node.start)
        end = start + len(mark)
        while self.text[end] == " ":
            end += 1
        while self.text[end] in "\r\n" and self.text[start - 1] == " ":
            start -= 1
        copy = f"{mark} {in_flow(node.data())}"
        return _Splice(start, end, ""), _Splice(alias.start, alias.end, copy)

    def _set(self, path: Location, value: Any) -> _Splice:
        reached, parent, key, node = self._reach(path)
        value = _put(deepcopy(self.get(reached)), path[len(reached) :], value)
        flow = in_flow(value, as_json=self._is_json)
        is_section = parent is self.root and not parent.is_flow and not isinstance(value, str)
        section = [f"  {line}" for line in in_block(value)] if is_section else []
        if node is None:
            name, column = in_flow(reached[-1], as_json=self._is_json), parent.children[0].column
            if parent.is_flow:
                return self._in_flow_after(parent, len(parent.children) - 1, f"{name}: {flow}")
            lines = [f"{name}:", *section] if section else [f"{name}: {flow}"]
            return self._lines_after(self._with_its_comments(parent.end, column), column, lines)
        if key and section and is_null(node.data()):
            text = self._spliced(self._lines_after(node.end, key.column, section))
            return _Splice(0, len(self.text), text[: node.start].rstrip(" ") + text[node.end :])
        if key and section and not node.children and node.kind == "list":
            emptied = self._spliced(self._replaced(key.end, node.end, ":", key.column + 2))
            own = _read_again(emptied, path)
            text = own._spliced(own._lines_after(key.end, key.column, section))
            return _Splice(0, len(self.text), text)
        column = (key or node).column
        if key and (node.start == node.end or (node.children and not node.is_flow)):
            return self._replaced(key.end, node.end, f": {flow}", column + 2)
        if node.start == node.end:  # a dash with nothing after it
            flow = f" {flow}"
        return self._replaced(node.start, node.end, flow, column + 2)

    def _insert(self, key: Node, node: Node, index: int, item: Any) -> _Splice:
        """Comments above the next item stay with that item."""
        items, flow = node.children, in_flow(item, as_json=self._is_json)
        if node.is_flow and index:
            return self._in_flow_after(node, index - 1, flow)
        if node.is_flow and self._starts_line(items[0]):
            bracket = self.text.index("[", node.start)
            return self._lines_after(bracket, items[0].column, [f"{flow},"])
        if node.is_flow:
            return _Splice(items[0].start, items[0].start, f"{flow}, ")
        dash = re.search(r"[\r\n]( *)-\s", self.text[key.end : items[0].start + 1])
        column = len(dash[1]) if dash else 0
        after = self._with_its_comments(items[index - 1].end, column) if index else key.end
        return self._lines_after(after, column, in_block([item]))

    def _remove(self, path: Location) -> str:
        return self._unshared([path], whole=True)._text_without(path)

    def _text_without(self, path: Location) -> str:
        _, parent, key, node = self._reach(path)
        assert key
        assert node
        comma = _UP_TO_NEXT_ENTRY.match(self.text, node.end) if parent.is_flow else None
        if parent.is_flow and not comma:  # the last entry, so the comma before it goes too
            return self._spliced(self._replaced(parent.children[-3].end, node.end, "", key.column))
        end = comma.end() if comma else node.end
        text = self._spliced(self._replaced(key.start, end, "", key.column))
        before, after = text[: key.start], text[key.start :].lstrip(" \t")
        if after[:1] not in ("", "\r", "\n"):
            return before + after
        if self._starts_line(key):
            return before.rstrip(" \t").removesuffix("\n").removesuffix("\r") + after
        return before.rstrip(" ") + after if parent.is_flow else before + after.lstrip()

    def _in_flow_after(self, parent: Node, index: int, entry: str) -> _Splice:
        """Add an entry after the child at `index`, which keeps the comment that ends its line."""
        last = parent.children[index]
        first = parent.children[index - 1] if parent.kind == "mapping" else last
        new_line = self._newline + " " * first.column
        tail = _CLOSERS_AND_COMMENT.match(self.text, last.end)
        # After `{a: 1}` or `{a: [1]}` on one line, a comment is about the whole section.
        if tail and (self._starts_line(first) or "}" not in tail[1]):
            return _Splice(last.end, tail.end(), f",{tail[2]}{new_line}{entry}{tail[1]}")
        gap = new_line if self._starts_line(first) else " "
        return _Splice(last.end, last.end, f",{gap}{entry}")

    def _starts_line(self, node: Node) -> bool:
        return not self.text[node.start - node.column : node.start].strip()

    def _with_its_comments(self, end: int, column: int) -> int:
        """Where an entry ends, with the comments below it that are indented beyond `column`."""
        end = self._line_end(end)
        while (below := _COMMENT_LINE.match(self.text, end)) and len(below[1]) > column:
            end = below.end()
        return end

    def _line_end(self, place: int) -> int:
        rest = _REST_OF_LINE.match(self.text, place)
        assert rest
        return rest.end()

    def _lines_after(self, place: int, column: int, lines: list[str]) -> _Splice:
        end = self._line_end(place)
        return _Splice(end, end, "".join(self._newline + " " * column + x for x in lines))

    def _replaced(self, start: int, end: int, new: str, column: int) -> _Splice:
        """Comments on the first line stay there, and later ones get their own lines at `column`."""
        first_line_end, new_line = self._line_end(start), self._newline + " " * column
        if end <= first_line_end:
            return _Splice(start, end, new)
        inside = [comment for comment in self._comments if start <= comment.start() < end]
        for comment in inside:
            gap = "  " if new or self.text[start - 1] != " " else ""
            new += (gap if comment.start() < first_line_end else new_line) + comment[0]
        rest = self.text[end : self._line_end(end)].lstrip()
        if not (rest.startswith("#") or (rest and inside)):
            return _Splice(start, end, new)
        is_line_empty = not (new or self.text[start - column : start].strip(" -"))
        return _Splice(start, self._line_end(end), rest if is_line_empty else new + new_line + rest)

    def _spliced(self, *splices: _Splice) -> str:
        """The text with all the splices made. They must not overlap."""
        parts, place = [], 0
        for start, end, new in sorted(splices):
            parts += [self.text[place:start], new]
            place = end
        return "".join(parts) + self.text[place:]


def variable_error(path: Location, variable: str) -> EditError:
    return EditError(
        f"The policy's {path_of(path) or 'top level'} depends on the variable {variable}, which may"
        " have another value where the gateway runs, so make this change by hand."
    )


def _unsafe(path: Location) -> EditError:
    return EditError(f"{path_of(path)} is laid out in a way that only you can edit safely")


def _read_again(text: str, path: Location) -> PolicyText:
    try:
        return PolicyText(text)
    except (yaml.YAMLError, KeyError):  # the latter for an alias that has lost its anchor
        raise _unsafe(path) from None


def _inner(data: Any, key: str | int) -> Any:
    if isinstance(data, dict):
        return data.get(key)
    return data[key] if isinstance(data, list) and isinstance(key, int) else None


def _entry(parent: Node, step: str | int) -> tuple[Node | None, Node | None]:
    if parent.kind == "list":
        return None, parent.children[int(step)]
    return next((pair for pair in parent.pairs if pair[0].value == step), (None, None))


def _put(data: Any, path: Location, value: Any) -> Any:
    """Store the value in `data`, and return that. A lever that was `true` becomes a section."""
    if not path:
        return value
    step = path[0]
    if isinstance(step, str) and not isinstance(data, dict):
        data = {}
    data[step] = _put(_inner(data, step), path[1:], value)
    return data
