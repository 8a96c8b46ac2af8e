"""Lines of text in columns. Rich's own tables are too slow for a dashboard or a million trials, and cut cells."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warptune.cli.terminal.text import printable
from warptune.tasks.core.formatting import MISSING

GAP = "  "
INDENT = "    "


class Styled(str):
    """A line with a Rich style, which only a terminal sees."""

    style: str


def styled(text: str, style: str) -> Styled:
    line = Styled(printable(text))
    line.style = style
    return line


@dataclass(frozen=True, slots=True)
class Row:
    """A table's row, and the lines to print under it."""

    cells: Sequence[str]
    below: Sequence[str] = ()  # indented lines of any length


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def crop(text: str, width: int) -> str:
    text = printable(text[: 4 * width])
    if width_of(text) <= width:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(0, width - 3)) + "..."[:width]


def wrap(text: str, width: int, indent: str = "", *, whole: bool = True) -> Iterator[str]:
    """Wraps text at spaces; at commas too, unless configs must stay `whole`, to be searched for or copied."""
    line = indent
    for word in re.split("(?<= )" if whole else "(?<=[ ,])", printable(text)):
        needed = width_of(word.rstrip())
        hopeless = len(indent + GAP) + needed > width >= width_of(line)  # too long for the next line too
        if line.strip() and width_of(line) + needed > width and not hopeless:
            yield line.rstrip()
            line = indent + GAP
        line += word
    yield line.rstrip()


def columns(headers: Sequence[str], rows: Sequence[Sequence[str]], gap: str = GAP) -> list[str]:
    """The header line, then a line for each row. A header that starts with `>` aligns its column to the right."""
    grid = [[printable(cell) for cell in row] for row in ([header.removeprefix(">") for header in headers], *rows)]
    widths = [max(map(width_of, column)) for column in zip(*grid, strict=True)]
    right = [header.startswith(">") for header in headers]
    return [gap.join(map(_pad, row, widths, right)).rstrip() for row in grid]


def _pad(cell: str, width: int, right: bool) -> str:
    padding = " " * (width - width_of(cell))
    return padding + cell if right else cell + padding


def table(headers: Sequence[str], rows: Sequence[Row], width: int, *, whole: bool = False) -> Iterator[str]:
    """Yields a table without its empty columns. No cell is cut: if it is too wide, first cells get their own lines."""
    kept = [n for n in range(len(headers)) if n == 0 or any(row.cells[n] not in ("", MISSING) for row in rows)]
    headers, grid = [headers[n] for n in kept], [[row.cells[n] for n in kept] for row in rows]
    lines = columns(headers, grid)
    if max(map(width_of, lines)) > width:
        lines = columns(headers, grid, gap=" ")
    stacked = len(kept) > 1 and max(map(width_of, lines)) > width
    if stacked:
        rest = columns(headers[1:], [cells[1:] for cells in grid])
        indent = INDENT if max(map(width_of, rest)) + len(INDENT) <= width else ""
        lines = [indent + line for line in rest]
    yield styled(lines[0], "dim")
    for row, line in zip(rows, lines[1:], strict=True):
        if stacked:
            yield printable(row.cells[0])
        yield line
        for text in row.below:
            yield from wrap(text, width, INDENT, whole=whole)
