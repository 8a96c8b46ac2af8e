"""Entries and trials as CSV that is safe to open in a spreadsheet."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from warptune.cli.terminal.text import printable
from warptune.tasks.core.values import as_text

ENTRY_COLUMNS = (
    *("operation", "device", "geometry", "solver", "config", "time_us", "default_time_us", "noise", "ties"),
    *("confirmed", "checked", "cache", "build", "objective", "energy_uj", "default_energy_uj", "error", "marks"),
)
TRIAL_COLUMNS = (
    *("operation", "device", "geometry", "solver", "config", "status", "time_us", "rank", "host", "stale"),
    *("checked", "cache", "build", "run", "seq", "objective", "energy_uj", "detail"),
    *("registers", "spill_bytes", "shared_bytes", "error"),
)
# With their full-width forms. In many languages, a spreadsheet starts a new cell at a semicolon.
_FORMULA = re.compile('(^|;)(?=[ "]*[-=+@\uff1d\uff0b\uff0d\uff20])')


def lines(documents: Iterable[Mapping[str, Any]], columns: Sequence[str], fields: Sequence[str]) -> Iterator[str]:
    """`columns` of each JSON document, and then one for each of the geometry's `fields`."""
    yield _line([*columns, *(f"geometry.{name}" if name in columns else name for name in fields)])
    for document in documents:
        yield _line([*(document[name] for name in columns), *map(document["geometry"].get, fields)])


def _line(values: Iterable[object]) -> str:
    return ",".join(map(_cell, values))


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float):
        return str(value).lower()
    text = printable(as_text(value) if isinstance(value, dict) else str(value))
    text = _FORMULA.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if any(char in text for char in '",; ') else text
