"""Runs `diff`, and prints a comparison for `bench` and `publish` too."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from warptune.cli.handlers.database.opening import on_perf_dbs
from warptune.cli.terminal.layout import columns, styled
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.cli.terminal.text import printable
from warptune.cli.views import rates
from warptune.database.comparing import NO_COMMON_DEVICE, DiffResult, Side, diff
from warptune.storage.queries.diff import Change, Diff, Fields, listed
from warptune.tasks.core.formatting import number

_USERS_TEXT = ("geometry", "config", "operation", "dtype")


def run(old: str, new: str, format: str, fail_slower: float | None, across_devices: bool) -> Exit:
    output = Output()
    with on_perf_dbs():
        result = diff(old, new, fail_slower=fail_slower, across_devices=across_devices)
    return report(output, result, format, across_devices)


def report(output: Output, result: DiffResult, format: str, across_devices: bool) -> Exit:
    """Prints the changes, and gives the exit status."""
    old, new = result._old, result._new
    fields, cases = {**old.fields, **new.fields}, list(_cases(result, old, new))
    pairs = list(map(printable, result.notes)) if across_devices else []  # which belong with the table
    if format == "json":
        output.document(result.to_json() | rates.to_json(cases, with_old=True))
    elif format == "markdown":
        output.lines(_markdown(result, fields, new, cases, pairs))
    else:
        output.lines([*table(result.changes, fields, new), *rates.lines(cases, output.width), *pairs, result.sentence])
    if result.notes and not across_devices:
        warn(f"note: {NO_COMMON_DEVICE.format('--across-devices')}")
    if result.passes:
        return Exit.DONE
    warn("\n".join([f"failed: {result.failure}{':' if result.failed else '.'}", *listed(result.failed, fields)]))
    return Exit.FAILED


def table(changes: Sequence[Change], fields: Fields, new: Side | None = None) -> Iterator[str]:
    """Yields a table of changes for each operation and device; with `new`, of its rates too."""
    for title, group in groupby(changes, key=lambda change: change.title):
        header, *lines = columns(*_grid(list(group), fields, new))
        yield from (styled(title, "bold"), styled(header, "dim"), *lines, "")


def _cases(changes: Diff, old: Side, new: Side) -> Iterator[rates.Case]:
    for change in changes.changes:
        if found := new.rates_of(change.new):
            yield rates.Case(change.entry, found, old.rates_of(change.old) if change.ratio else None)


def _grid(changes: Sequence[Change], fields: Fields, new: Side | None) -> tuple[list[str], list[list[str]]]:
    found = [new.rates_of(change.new) if new else None for change in changes]
    units = rates.units_of(found)
    rows = [change.cells(fields) for change in changes]
    for row, one in zip(rows, found, strict=True):
        row[-1:-1] = (number(getattr(one, name, None)) for name in units)
    measure = " or ".join(sorted({change.entry.objective for change in changes}))
    headers = ["geometry", "change", ">old", ">new", f">{measure}", *(f">{rates.UNITS[name]}" for name in units)]
    return [*headers, "config"], rows


def _markdown(changes: Diff, fields: Fields, new: Side, cases: Sequence[rates.Case], notes: list[str]) -> Iterator[str]:
    yield from (changes.sentence, *map(_code, notes))
    for title, group in groupby(changes.changes, key=lambda change: change.title):
        yield from _markdown_table(title, *_grid(list(group), fields, new))
    for title, headers, rows in rates.tables(cases):
        yield from _markdown_table(title, headers, rows)


def _markdown_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield from ("", f"**{_code(title)}**", "", _row(header.removeprefix(">") for header in headers))
    yield _row("---:" if header.startswith(">") else "---" for header in headers)
    for cells in rows:
        yield _row(
            _code(printable(cell)) if header in _USERS_TEXT else cell
            for header, cell in zip(headers, cells, strict=True)
        )


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """A code span, in which users' text makes no link, mention or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""
