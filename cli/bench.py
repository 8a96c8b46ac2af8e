"""Runs `bench`."""

from typing import Any

from warptune.cli import diff as diff_view
from warptune.cli.database import warn_of
from warptune.cli.observers import observe
from warptune.cli.output import Exit, Output, warn
from warptune.cli.text import short_geometry
from warptune.cli.tune import exit_status
from warptune.orchestrator.results import Unsolved
from warptune.storage.diffing import diff
from warptune.storage.perfdb import PerfDb
from warptune.storage.selection import Selection
from warptune.tasks.records import Entry, RunState
from warptune.tasks.values import as_key
from warptune.tuning import bench

DEFAULT_FAIL_SLOWER = 10.0  # percent, with --against


def run(spec: str, db: str, against: str | None, fail_slower: float | None, format: str, **options: Any) -> Exit:
    """`options` are those of `wt.bench`."""
    output = Output()
    diff_view.check_options(format, fail_slower)
    baseline = PerfDb.open(db if against is None else against if "@" in against else f"{db}@{against}")
    before = Selection(baseline).entries()
    warn_of(baseline.problems)
    with observe() as observer:
        result = bench(spec, db=db, **options, observer=observer, raise_on_interrupt=False)
    if result.state == RunState.INTERRUPTED:
        warn(f"Interrupted. What was re-timed is saved in {db}.")
        return Exit.INTERRUPTED

    fields = {place: record.fields for place, record in Selection(PerfDb.open(db)).operations.items()}
    for lost in result.unsolved:
        warn(f"{lost.operation} {short_geometry(lost.geometry, fields[lost.operation, lost.device])}: {lost.reason}")
    # Other operations and devices were not re-timed, so the comparison says nothing of them.
    timed = {_place(entry) for entry in result.selected} | {_place(lost) for lost in result.unsolved}
    changes = diff([entry for entry in before if _place(entry) in timed], result.selected, fields)
    limit = DEFAULT_FAIL_SLOWER if against and fail_slower is None else fail_slower
    status = diff_view.report(output, changes, format, limit, fields, damaged=bool(baseline.problems))
    return max(status, exit_status(result))


def _place(item: Entry | Unsolved) -> tuple[str, str, str]:
    return item.operation, item.device, as_key(item.geometry)
