"""HTML in which every string is escaped, unless it is already `Markup`."""

import html
from collections.abc import Iterable, Sequence
from typing import Any


class Markup(str):
    """HTML that was built here."""


def tag(name: str, /, *children: Any, **attributes: str) -> Markup:
    """A trailing underscore is dropped from an attribute's name, as in `class_`."""
    pairs = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    if name in ("img", "meta"):
        return Markup(f"<{name}{pairs}>")
    inside = (one if isinstance(one, Markup) else html.escape(str(one)) for one in children)
    return Markup(f"<{name}{pairs}>{''.join(inside)}</{name}>")


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    """The first cell of each row is its heading."""
    top = [tag("thead", tag("tr", *(tag("th", cell) for cell in head)))] if head else []
    body = (tag("tr", tag("th", first), *(tag("td", c) for c in rest)) for first, *rest in rows)
    # The classes keep notebooks from reading dollar signs as mathematics.
    return tag("table", *top, tag("tbody", *body), class_="tex2jax_ignore mathjax_ignore")
