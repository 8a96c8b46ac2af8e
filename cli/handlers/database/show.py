"""Runs `show`."""

from collections.abc import Sequence
from dataclasses import dataclass

from warptune.cli.terminal.output import Output, warn
from warptune.cli.views import entries, spreadsheet, trials
from warptune.cli.views.filters import Filter, opened
from warptune.storage.db.schema import RUNS, TRIALS, WRONG
from warptune.storage.queries.selection import Selection, current_operations


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    """The filters and output format of `show`."""

    operation: str | None
    device: str | None
    where: Sequence[str]
    format: str  # table, json or csv


def show_selected(name: str, query: Query) -> None:
    output = Output()
    with opened(name) as db:
        selection = Selection(db)
        wanted = Filter(db, query.operation, query.device, query.where)
        selected = selection.entries(wanted.keeps if wanted.is_set else None)
        if query.format == "json":
            output.array(entry.to_json() for entry in selected)
        elif query.format == "csv":
            names = list(dict.fromkeys(field for entry in selected for field in entry.geometry))
            output.lines(spreadsheet.lines((entry.to_json() for entry in selected), spreadsheet.ENTRY_COLUMNS, names))
        else:
            output.lines(entries.selected(selected, selection.fields, output.width if output.is_terminal else None))
        if not selected:
            fitting = " that fit" if wanted.is_set else ""
            warn(f"note: {name} has no selected configs{fitting}. `show --trials` lists what was tried.")


def show_sections(name: str, query: Query) -> None:
    from warptune.orchestrator.recording.summary import breakdowns

    output = Output()
    with opened(name) as db:
        wanted = Filter(db, query.operation, query.device, query.where)
        found = list(breakdowns(db, Selection(db).entries(wanted.keeps if wanted.is_set else None)))
        if query.format == "json":
            output.array(program.to_json() for program in found)
        else:
            output.lines(entries.program_lines(found, output.width))
        if not found:
            warn(f"note: no selected config in {name} has sections. They come from wt.Command solvers.")


def show_trials(name: str, query: Query) -> None:
    output = Output()
    with opened(name) as db:
        operations = current_operations(db)
        wanted = Filter(db, query.operation, query.device, query.where)
        found = (one for one in db.trials(query.operation) if wanted.keeps(one.operation, one.device, one.geometry))
        documents = (trials.to_json(trial, operations) for trial in found)
        if query.format == "json":
            output.array(documents)
        elif query.format == "csv":
            output.lines(spreadsheet.lines(documents, spreadsheet.TRIAL_COLUMNS, list(wanted.fields)))
        else:
            output.lines(trials.lines(found, operations))
        db.report_lost((RUNS, WRONG, TRIALS))
