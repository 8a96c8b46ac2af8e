"""Runs `show`, which prints tables, JSON or CSV."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

from warptune.cli.handlers.database.opening import opened
from warptune.cli.terminal.layout import INDENT, styled
from warptune.cli.terminal.output import Output, warn, warn_of
from warptune.cli.terminal.text import printable
from warptune.cli.views import entries
from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.db.schema import RUNS, TRIALS, WRONG
from warptune.storage.formats.kernel_tuner.reader import FAILURES
from warptune.storage.queries.filters import Filter, Query
from warptune.storage.queries.marks import mark_notes
from warptune.storage.queries.selection import Operations, Selection, current_operations, is_stale
from warptune.tasks.core.errors import OptionError, suggest
from warptune.tasks.core.formatting import MISSING, choice, count, microjoules, microseconds, short_geometry
from warptune.tasks.core.records import CacheMode, Status, Trial
from warptune.tasks.core.values import as_text, from_key

_DETAIL_LINES = 5
_STATUSES = dict.fromkeys([*map(str, Status), UNTIMED, *FAILURES.values()])  # with those of imports
_NAMES = [field.name for field in fields(Trial)]
_values = lru_cache(maxsize=4096)(from_key)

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


def show_selected(query: Query, format: str) -> None:
    output = Output()
    with opened(query.db) as db:
        selection = Selection(db)
        wanted = Filter(db, query)
        selected = selection.entries(wanted.keeps if wanted.is_set else None)
        if format == "json":
            output.array(entry.to_json() for entry in selected)
        elif format == "csv":
            names = list(dict.fromkeys(field for entry in selected for field in entry.geometry))
            output.lines(csv_lines((entry.to_json() for entry in selected), ENTRY_COLUMNS, names))
        else:
            output.lines(entries.selected(selected, selection.fields, output.width if output.is_terminal else None))
        warn_of(mark_notes(selected), "note")
        if not selected:
            fitting = " that fit" if wanted.is_set else ""
            warn(f"note: {query.db} has no selected configs{fitting}. `show --trials` lists what was tried.")


def show_sections(query: Query, format: str) -> None:
    from warptune.orchestrator.output.summary import breakdowns

    output = Output()
    with opened(query.db) as db:
        wanted = Filter(db, query)
        found = list(breakdowns(db, Selection(db).entries(wanted.keeps if wanted.is_set else None)))
        if format == "json":
            output.array(program.to_json() for program in found)
        else:
            output.lines(entries.program_lines(found, output.width))
        if not found:
            warn(f"note: no selected config in {query.db} has sections. They come from wt.Command solvers.")


def show_trials(query: Query, format: str, statuses: Sequence[str] = ()) -> None:
    if unknown := [status for status in statuses if status not in _STATUSES]:
        raise OptionError(f"--status: unknown value {unknown[0]!r}. {suggest(unknown[0], _STATUSES)}")
    output = Output()
    with opened(query.db) as db:
        operations = current_operations(db)
        wanted = Filter(db, query)
        trials = (one for one in db.trials(query.operation) if not statuses or one.status in statuses)
        found = (one for one in trials if wanted.keeps(one.operation, one.device, one.geometry))
        documents = (_trial_to_json(trial, operations) for trial in found)
        if format == "json":
            output.array(documents)
        elif format == "csv":
            output.lines(csv_lines(documents, TRIAL_COLUMNS, list(wanted.fields)))
        else:
            output.lines(_trial_lines(found, operations))
        db.report_lost((RUNS, WRONG, TRIALS))


def _trial_to_json(trial: Trial, operations: Operations) -> dict[str, Any]:
    document = {name: getattr(trial, name) for name in _NAMES}
    document["recipe"] = json.loads(trial.recipe) if trial.recipe else None
    document.update(geometry=_values(trial.geometry), config=_values(trial.config), stale=_is_stale(trial, operations))
    return document


def _trial_lines(trials: Iterable[Trial], operations: Operations) -> Iterator[str]:
    """Yields the lines of `show --trials` one trial at a time, since there may be millions."""
    yield styled(f"{'status':13}  {'time':>8}  rank  operation, geometry, solver and config", "dim")
    device = None
    for trial in trials:
        if trial.device != device:
            device = trial.device
            yield styled(f"on {device}", "bold")
        yield _trial_line(trial, operations)
        detail = trial.detail.expandtabs().splitlines()
        yield from (INDENT + line for line in detail[:_DETAIL_LINES])
        if len(detail) > _DETAIL_LINES:
            yield f"{INDENT}... and {count(len(detail) - _DETAIL_LINES, 'more line')}, which --json gives"


def _trial_line(trial: Trial, operations: Operations) -> str:
    operation = operations.get((trial.operation, trial.device))
    geometry = short_geometry(_values(trial.geometry), operation.fields if operation else {})
    cache = "" if trial.cache == CacheMode.WARM else f"; {trial.cache}"
    energy = f"; {microjoules(trial.energy_uj)}" if trial.energy_uj else ""
    error = "" if trial.error is None else f"; error {trial.error:.1e}"
    doubt = "; stale" if _is_stale(trial, operations) else "" if trial.checked else "; not checked by warptune"
    return (
        f"{trial.status:13}  {microseconds(trial.time_us):>8}  {MISSING if trial.rank is None else trial.rank:>4}  "
        f"{trial.operation} {geometry}  {choice(trial.solver, _values(trial.config))}{cache}{energy}"
        f"{_resources(trial)}{error}{doubt}"
    )


def _resources(trial: Trial) -> str:
    if trial.registers is None:
        return ""
    return f"; {trial.registers} registers, {trial.spill_bytes or 0:,} B spilled, {trial.shared_bytes or 0:,} B shared"


def _is_stale(trial: Trial, operations: Operations) -> bool:
    return is_stale(operations, trial.operation, trial.device, trial.solver, trial.build)


def csv_lines(documents: Iterable[Mapping[str, Any]], columns: Sequence[str], fields: Sequence[str]) -> Iterator[str]:
    """Yields CSV that is safe in a spreadsheet: `columns` of each document, then the geometry's `fields`."""
    yield _csv_line([*columns, *(f"geometry.{name}" if name in columns else name for name in fields)])
    for document in documents:
        yield _csv_line([*(document[name] for name in columns), *map(document["geometry"].get, fields)])


def _csv_line(values: Iterable[object]) -> str:
    return ",".join(map(_csv_cell, values))


def _csv_cell(value: object) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, int | float):
        return str(value).lower()
    text = printable(as_text(value) if isinstance(value, dict) else str(value))
    text = _FORMULA.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if any(char in text for char in '",; ') else text
