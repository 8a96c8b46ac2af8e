"""A table that serves as a result's short `repr`, and as its HTML in a notebook."""

import re
import sys
from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import NamedTuple

from warptune.tasks.core.formatting import MISSING, choice, count, microseconds, ratio, remarks, speedup
from warptune.tasks.core.records import Entry
from warptune.tasks.core.text import escape_controls

MOST_TEXT_ROWS, MOST_HTML_ROWS = 5, 25
_MOST_NOTES, _LONGEST_CELL = 5, 200


class Summary(NamedTuple):
    """A result's title and first rows. All of it is plain text, which `text` and `html` escape."""

    title: str
    headers: Sequence[str] = ()  # one that starts with `>` aligns its column to the right
    rows: Iterable[Sequence[object]] = ()  # read only as far as is shown, so it may be a generator
    total: int = 0  # of rows, if there may be more than are shown
    notes: Sequence[str] = ()  # lines below the table

    def text(self) -> str:
        grid, right, below = self._shown(MOST_TEXT_ROWS)
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(_pad, row, widths, right)).rstrip() for row in grid]
        return "\n  ".join([escape_controls(self.title), *lines, *below])

    def html(self) -> str:
        """Sets no colours, so that it follows the notebook's theme."""
        grid, right, below = self._shown(MOST_HTML_ROWS)

        def line(tag: str, row: Sequence[str]) -> str:
            sides = ("right;white-space:nowrap" if is_right else "left" for is_right in right)
            cells = zip(sides, map(as_html, row), strict=True)
            inside = "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in cells)
            return f"<tr>{inside}</tr>"

        body = "".join(line("td", row) for row in grid[1:])
        table = f"<table><thead>{line('th', grid[0])}</thead><tbody>{body}</tbody></table>" if grid else ""
        notes = "".join(f"<div>{as_html(note)}</div>" for note in below)
        return f"<div><div><b>{as_html(escape_controls(self.title))}</b></div>{table}{notes}</div>"

    def _shown(self, most: int) -> tuple[list[list[str]], list[bool], list[str]]:
        """The header and rows without empty columns, each column's alignment, and the lines below."""
        rows = [list(map(_cell, row)) for row in islice(self.rows, most)]
        kept = [n for n in range(len(self.headers)) if any(row[n] not in ("", MISSING) for row in rows)]
        header = [_cell(name.removeprefix(">")) for name in self.headers]
        grid = [[row[n] for n in kept] for row in (header, *rows)] if kept else []
        below = [f"... and {self.total - len(rows):,} more"] if self.total > len(rows) else []
        below += map(_cell, self.notes[:_MOST_NOTES])
        below += [f"... and {count(len(self.notes) - _MOST_NOTES, 'more note')}"] * (len(self.notes) > _MOST_NOTES)
        return grid, [self.headers[n].startswith(">") for n in kept], below


class Summarised:
    """A base for results that print short and draw as a table. A dataclass needs `repr=False` to inherit that."""

    __slots__ = ()

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()


def entries_summary(title: str, entries: Iterable[tuple[Entry, str]], total: int, notes: Sequence[str] = ()) -> Summary:
    """A table of entries, each given with its geometry as text. A device that all rows share goes below."""
    shown = list(islice(entries, MOST_HTML_ROWS))
    devices = {entry.device for entry, _ in shown}
    is_shared = len(devices) == 1 and len(shown) == total
    rows = [
        [
            entry.operation,
            "" if is_shared else entry.device,
            geometry,
            microseconds(entry.time_us),
            ratio(speedup(entry.default_time_us, entry.time_us)),
            choice(entry.solver, entry.config),
            "; ".join(remarks(entry)),
        ]
        for entry, geometry in shown
    ]
    headers = ["operation", "device", "geometry", ">time", ">vs default", "config", "remarks"]
    return Summary(title, headers, rows, total, [f"On {devices.pop()}", *notes] if is_shared else notes)


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython in a terminal is none."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def as_html(text: str) -> str:
    """Escapes text for a notebook, where MathJax would also take what lies between two `$` in one element."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", escape(text))


def _cell(value: object) -> str:
    text = MISSING if value is None else str(value)
    return escape_controls(text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "...")


def _pad(cell: str, width: int, right: bool) -> str:
    return cell.rjust(width) if right else cell.ljust(width)
