"""Runs `bench`."""

import os
from collections.abc import Sequence

from warptune.cli.handlers.database.diff import Side, check_limit, place_of, read_db, read_side, report, rivals
from warptune.cli.handlers.measuring.tune import exit_status
from warptune.cli.terminal.output import Exit, Output, warn
from warptune.cli.terminal.text import short_geometry
from warptune.cli.views import rates
from warptune.cli.views.dashboard import observe
from warptune.orchestrator.model.options import BenchKeywords
from warptune.orchestrator.model.results import Unsolved
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.queries.selection import current_operations
from warptune.tasks.core.errors import OptionError, StorageError
from warptune.tasks.core.records import RunState
from warptune.tasks.core.values import as_key
from warptune.tuning import bench

DEFAULT_FAIL_SLOWER = 10.0  # percent, with --against


def run(
    spec: str,
    operation: str | None,
    keywords: BenchKeywords,
    against: str | None,
    fail_slower: float | None,
    across_devices: bool,
    format: str,
) -> Exit:
    output, db = Output(), os.fspath(keywords["db"])
    check_limit(fail_slower)
    if across_devices and against is None:
        raise OptionError("--across-devices needs the other machine's results. Add --against OTHER_DB.")
    baseline = _baseline(db, against)
    with observe() as observer:
        result = bench(spec, operation=operation, observer=observer, raise_on_interrupt=False, **keywords)
    if result.state == RunState.INTERRUPTED:
        warn(f"Interrupted. What was re-timed is saved in {db}.")
        return Exit.INTERRUPTED

    fields = {place: record.fields for place, record in current_operations(PerfDb.open(db)).items()}
    for lost in result.unsolved:
        warn(f"{lost.operation} {short_geometry(lost.geometry, fields[lost.operation, lost.device])}: {lost.reason}")
    now = Side(result.selected, fields, {place_of(one.entry): one.rates for one in rates.of_winners(result.winners)})
    limit = DEFAULT_FAIL_SLOWER if against and fail_slower is None else fail_slower
    before = _retimed(baseline, now, result.unsolved, across_devices)
    status = report(output, before, now, format, limit, across_devices)
    return max(status, exit_status(result))


def _baseline(db: str, against: str | None) -> Side:
    """Reads what `--against` names. A snapshot or tag of `db` comes before a path of the same name."""
    if against is None:
        return read_db(db)
    if "@" in against or os.sep in against:
        return read_side(against)
    try:
        return read_db(f"{db}@{against}")
    except StorageError:
        if not os.path.exists(against):
            raise
    return read_side(against)


def _retimed(baseline: Side, now: Side, unsolved: Sequence[Unsolved], across_devices: bool) -> Side:
    """The part of the baseline that was re-timed: the comparison says nothing of other operations and devices."""
    timed = {*map(place_of, now.entries), *((lost.operation, lost.device, as_key(lost.geometry)) for lost in unsolved)}
    pairs = rivals(baseline.devices, now.devices) if across_devices else {}
    timed |= {(name, theirs, key) for theirs, ours in pairs.items() for name, device, key in timed if device == ours}
    return baseline.only(timed)
