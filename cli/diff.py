"""Runs `diff`, and prints a `Diff` for it and for other commands."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from warptune.cli.layout import columns, styled
from warptune.cli.output import Exit, Output, warn
from warptune.cli.text import MISSING, choice, count, microseconds, printable, short_geometry
from warptune.storage.diffing import Change, Diff, Fields, Kind, diff
from warptune.storage.published import read_published
from warptune.tasks.errors import OptionError, StorageError, suggest
from warptune.tasks.records import Entry

FORMATS = ("table", "markdown", "json")

_HEADERS = ("geometry", "change", ">old", ">new", ">time", "config")
_FAILURES_LISTED = 20


class _Side(NamedTuple):
    entries: list[Entry]
    fields: Fields
    damaged: bool = False


def run(old: str, new: str, format: str, fail_slower: float | None) -> Exit:
    output = Output()
    check_options(format, fail_slower)
    before, after = _read(old), _read(new)
    changes = diff(before.entries, after.entries, after.fields)
    return report(output, changes, format, fail_slower, after.fields, damaged=before.damaged or after.damaged)


def check_options(format: str, fail_slower: float | None) -> None:
    if format not in FORMATS:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, FORMATS)}")
    if fail_slower is not None and not 0 <= fail_slower < math.inf:
        raise OptionError(f"--fail-slower: {fail_slower:g} is not a percentage of 0 or more. Write 5 for 5%.")


def report(
    output: Output, changes: Diff, format: str, fail_slower: float | None, fields: Fields, *, damaged: bool
) -> Exit:
    """Prints `changes`, and gives the exit status. A check that could not be made has not passed."""
    failures = [] if fail_slower is None else changes.slower_than(fail_slower)
    if format == "json":
        output.document(changes.to_json() | {"failed": [change.to_json() for change in failures]})
    elif format == "markdown":
        output.lines(_markdown(changes, fields))
    else:
        output.lines([*table(changes.changes, fields), summary(changes)])
    if failures:
        warn(f"failed: {count(len(failures), 'geometry', 'geometries')} slower by more than {fail_slower:g}%:")
        warn_of(failures, fields)
    elif fail_slower is not None and damaged:
        warn("failed: a perf-db is damaged, so a slowdown could go unseen. `warptune db verify` names the files.")
    elif fail_slower is not None and changes.mean_ratio is None:
        warn(
            "failed: nothing could be compared, so a slowdown could go unseen. "
            "Both sides need a geometry that was timed on the same device, with the same cache mode, and is not stale."
        )
    else:
        return Exit.DONE
    return Exit.UNSOLVED


def table(changes: Sequence[Change], fields: Fields) -> Iterator[str]:
    for title, group in groupby(changes, key=_title):
        header, *lines = columns(_HEADERS, [_cells(change, fields) for change in group])
        yield from (styled(title, "bold"), styled(header, "dim"), *lines, "")


def summary(changes: Diff) -> str:
    counts = ", ".join(f"{amount:,} {_words(kind)}" for kind, amount in changes.counts.items() if amount)
    mean = "" if changes.mean_ratio is None else f" Geometric mean of times: {changes.mean_ratio - 1:+.1%}."
    return f"{counts or 'No geometries'}.{mean}"


def warn_of(changes: Sequence[Change], fields: Fields) -> None:
    for change in changes[:_FAILURES_LISTED]:
        geometry, kind, old, new, percent, config = _cells(change, fields)
        times = f", {old} -> {new} ({percent})" if change.ratio else ""
        warn(printable(f"  {_title(change)}, {geometry}: {kind}{times}; {config}"))
    if len(changes) > _FAILURES_LISTED:
        warn(f"  ... and {len(changes) - _FAILURES_LISTED:,} more, which --json lists")


def _read(name: str) -> _Side:
    if os.path.exists(name) and not os.path.isdir(name):
        published = read_published(name)
        places = {(entry.operation, entry.device) for entry in published.entries}
        return _Side(published.entries, {(one, on): published.operations[one].on(on).fields for one, on in places})
    if not os.path.lexists(name) and "@" not in name:
        raise StorageError(f"there is no perf-db or published file at {name}. Check the path.")
    from warptune.cli.database import opened  # two published files need no Arrow
    from warptune.storage.selection import Selection

    with opened(name) as db:
        selection = Selection(db)
        fields = {key: record.fields for key, record in selection.operations.items()}
        return _Side(selection.entries(), fields, bool(db.problems))


def _markdown(changes: Diff, fields: Fields) -> Iterator[str]:
    yield summary(changes)
    for title, group in groupby(changes.changes, key=_title):
        yield from ("", f"**{_code(title)}**", "", _row(header.removeprefix(">") for header in _HEADERS))
        yield _row("---:" if header.startswith(">") else "---" for header in _HEADERS)
        for change in group:
            geometry, *numbers, config = _cells(change, fields)
            yield _row([_code(geometry), *numbers, _code(config)])


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """A code span, in which users' text makes no link, mention or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def _title(change: Change) -> str:
    return f"{change.entry.operation} on {change.entry.device}"


def _cells(change: Change, fields: Fields) -> list[str]:
    entry, sides = change.entry, (change.old, change.new)
    configs = list(dict.fromkeys(choice(side.solver, side.config) for side in sides if side))
    return [
        short_geometry(entry.geometry, fields.get((entry.operation, entry.device), {})),
        _words(change.kind),
        *(microseconds(side.time_us) if side and side.time_us > 0 else MISSING for side in sides),
        MISSING if change.ratio is None else f"{change.ratio - 1:+.1%}",
        " -> ".join(configs) + (" (rebuilt)" if len(configs) == 1 and change.is_new_winner else ""),
    ]


def _words(kind: Kind) -> str:
    return kind.replace("_", " ")
