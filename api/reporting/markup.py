"""HTML in which everything is text unless it was made here."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from warptune.tasks.core.formatting import count, factor

MISSING = "\N{EN DASH}"
_LONGEST_TEXT = 2000
_LONGEST_CELL = 240


class Html(str):
    """Markup. Joining or formatting it gives a plain `str`, which is escaped like any other."""


def legible(text: str, most: int = _LONGEST_TEXT) -> str:
    """One line of at most `most` characters, with escapes for those that cannot be seen or would reorder others."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[: most + 1])
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(legible(part), quote=False) for part in parts))


def tag(name: str, *content: str, **attributes: str) -> Html:
    """An element with escaped content. `name` may end in a class, as in `p.note`."""
    element, _, kind = name.partition(".")
    given = {"class": kind} | attributes
    pairs = "".join(f' {key.replace("_", "-")}="{escape(legible(value))}"' for key, value in given.items() if value)
    return Html(f"<{element}{pairs}>{join(content)}</{element}>")


def table(headers: Sequence[str], rows: Iterable[Html]) -> Html:
    """A scrolling table. A header that starts with `>` is over numbers."""
    cells = (tag("th.n", header[1:]) if header.startswith(">") else tag("th", header) for header in headers)
    return tag("div.scroll", tag("table", tag("thead", tag("tr", *cells)), tag("tbody", *rows)), tabindex="0")


def row(headers: Sequence[str], *cells: str) -> Html:
    """A table's row. Each cell names its column, for a screen that is too narrow for a table."""
    return tag("tr", *(_cell(header, cell) for header, cell in zip(headers, cells, strict=True)))


def _cell(header: str, content: str) -> Html:
    """A table's cell. A geometry or a config has no spaces, so it may break after each comma."""
    if header.startswith(">"):
        return tag("td.n", content, data_of=header[1:])
    if not isinstance(content, Html):
        content = Html(re.sub(r",(?=[A-Za-z_])", ",<wbr>", join([legible(content, _LONGEST_CELL)])))
    return tag("td", content, data_of=header)


def folded(summary: str, *content: str) -> Html:
    return tag("details", tag("summary", summary), *content)


def note(*content: str) -> Html:
    return tag("p.note", *content)


def with_code(message: str) -> Html:
    """A message that a terminal shows too, with its backticks as markup."""
    parts = re.split(r"`([a-z][a-z -]*)`", message)
    return join(tag("code", part) if place % 2 else part for place, part in enumerate(parts))


def left_out(shown: int, total: int, noun: str, advice: str = "") -> Html:
    """A note on how many items were left out, or nothing if none were."""
    text = f"Left out: {total - shown:,} of {count(total, noun)}. {advice}"
    return tag("p.cut", text.rstrip()) if shown < total else Html()


def times(speedup: float | None) -> str:
    return MISSING if speedup is None else f"{factor(speedup)}\N{MULTIPLICATION SIGN}"


def percent(part: float, whole: float) -> str:
    """A share as a percentage: never 0% for some, nor 100% for not quite all."""
    share = 100 * part / whole if whole else 0
    return "<1%" if 0 < share < 1 else ">99%" if 99 < share < 100 else f"{share:.0f}%"
