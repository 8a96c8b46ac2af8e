"""Runs `show`, `merge` and `publish`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from warptune.cli import entries, trials
from warptune.cli.output import Output, warn
from warptune.cli.text import count
from warptune.storage import merging, publishing
from warptune.storage.perfdb import PerfDb
from warptune.storage.selection import current_operations, select_with_operations
from warptune.tasks.errors import OptionError, suggest

FORMATS = ("json",)


def show_selected(name: str, *, as_json: bool) -> None:
    output = Output()
    with _opened(name) as db:
        selected, operations = select_with_operations(db)
        if as_json:
            output.array(entry.to_json() for entry in selected)
        else:
            fields = {key: operation.fields for key, operation in operations.items()}
            output.lines(entries.selected(selected, fields, output.width if output.is_terminal else None))
        if not selected:
            warn(f"note: {name} has no selected configs. `show --trials` lists what was tried; `tune` adds to it.")


def show_trials(name: str, *, as_json: bool) -> None:
    output = Output()
    with _opened(name) as db:
        operations = current_operations(db)
        if as_json:
            output.array(trials.to_json(trial, operations) for trial in db.trials())
        else:
            output.lines(trials.lines(db.trials(), operations))


def merge(sources: Sequence[str], target: str, *, as_json: bool) -> None:
    output = Output()
    report = merging.merge(sources, target)
    _warn_of(report.problems)
    if as_json:
        output.document(report.to_json())
        return
    output.lines(
        [
            f"Merged {count(len(sources), 'source')} into {target}.",
            f"  runs:   {report.new_runs:,} new, {report.duplicate_runs:,} already there",
            f"  trials: {report.new_trials:,} new, {report.duplicate_trials:,} already there",
            f"  finals: {report.new_finals:,} new, {report.duplicate_finals:,} already there",
            f"Snapshot: {target}@{report.snapshot}",
        ]
    )


def publish(name: str, path: str, format: str, *, as_json: bool) -> None:
    output = Output()
    if format not in FORMATS:
        raise OptionError(f"--format: unknown value {format!r}. {suggest(format, FORMATS)}")
    with _opened(name) as db:
        written = publishing.publish(db, path)
    if as_json:
        output.document({"path": path, "format": format, "entries": written, "problems": db.problems})
    else:
        output.lines([f"Published {count(written, 'config')} to {path}."])


@contextmanager
def _opened(name: str) -> Iterator[PerfDb]:
    """Damaged files come to light while it is read, so they are named afterwards."""
    db = PerfDb.open(name)
    try:
        yield db
    finally:
        _warn_of(db.problems)


def _warn_of(problems: Sequence[str]) -> None:
    for problem in problems:
        warn(f"warning: {problem}")
