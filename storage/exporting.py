"""Publishing in another tool's format. The gate compares the files as that tool would read them."""

import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from warptune.storage.atomic import replace_file
from warptune.storage.diffing import Kind, diff
from warptune.storage.foreign import EXPORTS, read_foreign
from warptune.storage.perfdb import PerfDb
from warptune.storage.publishing import Release, is_rollback, present_contents, unreadable
from warptune.tasks.errors import StorageError
from warptune.tasks.records import Entry, Status, Trial
from warptune.tasks.values import as_key, from_key


def prepare_export(
    db: PerfDb,
    path: str | os.PathLike[str],
    format: str,
    *,
    force: bool = False,
    operation: str | None = None,
    device: str | None = None,
    geometry: Mapping[str, str] | None = None,
    solver: str | None = None,
) -> Release:
    """As `publishing.prepare`. A slower winner passes if the new file holds the old one too."""
    path, rollback = Path(path), is_rollback(db)
    data = EXPORTS[format](db, operation=operation, device=device, geometry=geometry, solver=solver).encode()
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        draft = Path(folder, path.name if path.name not in ("", "..") else "draft")  # MIOpen's names give the device
        replace_file(draft, data)
        new = _trials(draft)
    try:
        old = _trials(path) if present_contents(path) else []
    except StorageError as error:
        if not force:
            raise unreadable(path, error) from None
        old = []
    kept = {(trial.geometry, trial.solver, trial.config) for trial in new}
    winners = _winners(new)
    changes = diff(_winners(old), winners)
    objections = tuple(
        change
        for change in changes.changes
        if change.old
        and change.kind in (Kind.REMOVED, Kind.SLOWER)
        and (
            change.new is None
            or (as_key(change.old.geometry), change.old.solver, as_key(change.old.config)) not in kept
        )
    )
    return Release(
        path=path, data=data, entries=len(winners), diff=changes, objections=objections, is_rollback=rollback
    )


def _trials(path: Path) -> list[Trial]:
    return [record for record in read_foreign(path).records if isinstance(record, Trial)]


def _winners(trials: list[Trial]) -> list[Entry]:
    """The fastest of each geometry. Where none has a time, as in MIOpen's perf-db, the time is NaN."""
    best: dict[tuple[str, str, str], Trial] = {}
    for trial in sorted(trials, key=lambda one: (one.status != Status.OK, one.time_us or 0, one.solver, one.config)):
        best.setdefault((trial.operation, trial.device, trial.geometry), trial)
    return [
        Entry(
            operation=trial.operation,
            device=trial.device,
            geometry=from_key(trial.geometry),
            solver=trial.solver,
            build=trial.build,
            config=from_key(trial.config),
            time_us=trial.time_us or math.nan,
            default_time_us=None,
            noise=0.0,
            confirmed=False,
            checked=False,
        )
        for trial in best.values()
    ]
