"""Building HTML so that text is escaped unless it is known to be markup."""

import functools
import html
from collections.abc import Callable, Iterable
from importlib.resources import files

from gateway.reports import content
from gateway.reports.formatting import printable


class Markup(str):
    """Text that is already HTML."""


Child = str | None | Iterable["Child"]


def joined(*children: Child) -> Markup:
    return Markup(_html_of(children))


def _html_of(children: Iterable[Child]) -> str:
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, str):
            parts.append(html.escape(child))
        elif child is not None:
            parts.append(_html_of(child))
    return "".join(parts)


def tag(name: str, /, *children: Child, **attributes: object) -> Markup:
    """`tag("p.note", text, aria_label=...)`. Classes follow the name, and None is left out."""
    name, opening = _opening(name)
    for key, value in attributes.items():
        if value is not None:
            opening += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    return Markup(f"{opening}>{_html_of(children)}</{name}>")


@functools.lru_cache(512)
def _opening(selector: str) -> tuple[str, str]:
    """An element's name, and its start tag as far as the classes."""
    name, *classes = selector.split(".")
    listed = " ".join(classes)
    return name, f'<{name} class="{html.escape(listed)}"' if listed else f"<{name}"


def asset(name: str) -> Markup:
    return Markup(files("gateway.reports.web").joinpath(name).read_text(encoding="utf-8"))


# Links, tables and lists of facts

# Makes a link to another view of the dashboard, or plain text where there is no dashboard.
LinkMaker = Callable[[Child, str, str], Child]


def link(text: Child, parameter: str, value: str) -> Child:
    """A link that sets one parameter. The page's script fills in the address with the others."""
    return tag("a", text, data_set=parameter, data_to=value)


def no_link(text: Child, parameter: str, value: str) -> Child:
    return text


def prose(text: str) -> list[str]:
    """Text in which backticks mark code."""
    pieces = printable(text).split("`")
    return [tag("code", piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def state_badge(state: str) -> Markup:
    return tag(f"span.badge.{state.replace(' ', '-')}", state)


def facts(found: list[tuple[str, str]]) -> Markup:
    return tag("dl.facts", ((tag("dt", name), tag("dd", printable(text))) for name, text in found))


def table(said: content.Table) -> Markup | None:
    rows: list[list[Child]] = [[printable(cell) for cell in row] for row in said.rows]
    return grid(said.title, said.head, rows, said.labels) if rows else None


def grid(title: str, head: list[str], rows: list[list[Child]], labels: int) -> Markup:
    """Each cell carries its heading, since on a phone a row becomes a block of its own."""

    def cells(name: str, row: list[Child] | list[str]) -> Markup:
        kinds = (name + ".label" * (at < labels) for at in range(len(row)))
        return tag("tr", (tag(k, c, data_name=h) for k, c, h in zip(kinds, row, head, strict=True)))

    body = tag("tbody", (cells("td", row) for row in rows))
    drawn = tag("table" + ".wide" * (len(head) > 3), tag("thead", cells("th", head)), body)
    scroller = tag("div.scroll", drawn, tabindex=0, role="group", aria_label=title)
    return tag("div", tag("h3", title), scroller)
