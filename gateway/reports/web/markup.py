"""Building HTML so that text is escaped unless it is known to be markup."""

import html
from collections.abc import Iterable
from importlib.resources import files


class Markup(str):
    """Text that is already HTML."""


Child = str | None | Iterable["Child"]


def joined(*children: Child) -> Markup:
    parts = []
    for child in children:
        if isinstance(child, str):
            parts.append(child if isinstance(child, Markup) else html.escape(child))
        elif child is not None:
            parts.append(joined(*child))
    return Markup("".join(parts))


def tag(name: str, *children: Child, **attributes: object) -> Markup:
    """`tag("p.note", text, aria_label=...)`. Classes follow the name, and None is left out."""
    name, *classes = name.split(".")
    pairs = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def asset(name: str) -> Markup:
    return Markup(files("gateway.reports.web").joinpath(name).read_text(encoding="utf-8"))
