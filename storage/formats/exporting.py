"""Publishing in any format. For another tool's, the gate compares the files as that tool would read them."""

import contextlib
import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from warptune.storage.db.locations import Location, locate
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.fileio import replace_file
from warptune.storage.formats.registry import PUBLISHABLE, read_foreign
from warptune.storage.publish.gate import Release, all_held_back, read_present
from warptune.storage.queries.diff import Change, ChangeKind, Diff, diff
from warptune.storage.queries.marks import is_impossible
from warptune.storage.queries.selection import Contest, Selection
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import Entry, Mark, Status, Trial
from warptune.tasks.core.values import as_key, from_key


def prepare_export(
    db: PerfDb, name: str | os.PathLike[str], format: str, *, force: bool = False, **options: Any
) -> Release:
    """Prepares a release in any format of the table, and writes nothing.

    For a format with no gate of its own, a slower winner passes if the new file holds the old one too.
    """
    prepare, write, path = PUBLISHABLE[format].prepare, PUBLISHABLE[format].write, locate(name)
    if prepare:
        return prepare(db, name, force=force, **options)
    assert write
    holder = TrialHolder(db, path, force)
    if PUBLISHABLE[format].holds_our_trials:
        options["keep"] = holder.keep
    data = write(db, **options).encode()
    held_back = holder.held_back
    new = _as_read(data, path)
    old = read_present(path, force, lambda now: _trials(path) if isinstance(path, Path) else _as_read(now, path))
    changes, objections = _compare(old, new)
    if held_back:  # the old file may hold the very times that are left out now
        objections = tuple(one for one in objections if one.old and not holder.is_left_out(one.old))
    is_rollback = False
    if objections and db.snapshot is not None:  # it is one if all that would be lost is in the perf-db's later rows
        with contextlib.suppress(StorageError):
            is_rollback = not _compare(old, _as_read(write(PerfDb(db.path), **options).encode(), path))[1]
    entries = sum(change.new is not None for change in changes.changes)
    return Release(
        path=path,
        data=data,
        entries=entries,
        diff=changes,
        objections=objections,
        is_rollback=is_rollback,
        held_back=held_back,
    )


class TrialHolder:
    """Holds back trials with an impossible rate, since another tool would select the fastest that it is given."""

    def __init__(self, db: PerfDb, path: Location, force: bool) -> None:
        self._db, self._path, self._force = db, path, force
        self.held_back: list[Entry] = []

    def keep(self, trials: list[Trial]) -> list[Trial]:
        """Takes the trials of one solver and geometry, whose finals know its work."""
        if self._force:
            return trials
        selection, first = Selection(self._db), trials[0]
        contest = Contest(first.operation, first.device, first.geometry, first.cache, first.objective)
        finals = (final for other, own in selection.finals.items() if other.place == contest.place for final in own)
        if (final := max(finals, key=lambda one: (one.checked, one.run, one.seq), default=None)) is None:
            return trials
        marked = [entry for entry in selection.entries(lambda *at: at == contest.place) if is_impossible(entry)]
        held = {as_key(entry.config): entry for entry in marked if entry.solver == first.solver}
        for trial in trials:
            if trial.time_us and (excess := selection.marker.excess(contest.subject, final, trial.time_us)):
                held.setdefault(trial.config, replace(_winners([trial])[0], marks={Mark.IMPOSSIBLE_RATE.value: excess}))
        self.held_back = list(held.values())
        if kept := [trial for trial in trials if trial.config not in held]:
            return kept
        raise all_held_back(self.held_back, self._path)

    def is_left_out(self, entry: Entry) -> bool:
        return any(entry.config == one.config for one in self.held_back)


def _compare(old: list[Trial], new: list[Trial]) -> tuple[Diff, tuple[Change, ...]]:
    """The changes between two files' trials, and those that the gate objects to."""
    changes = diff(_winners(old), _winners(new))
    kept = {(trial.geometry, trial.solver, trial.config) for trial in new}
    return changes, tuple(
        change
        for change in changes.changes
        if change.old
        and change.kind in (ChangeKind.REMOVED, ChangeKind.SLOWER)
        and (
            change.new is None
            or (as_key(change.old.geometry), change.old.solver, as_key(change.old.config)) not in kept
        )
    )


def _as_read(data: bytes, path: Location) -> list[Trial]:
    with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
        draft = Path(folder, path.name if path.name not in ("", "..") else "draft")  # MIOpen's names give the device
        replace_file(draft, data)
        return _trials(draft)


def _trials(path: Path) -> list[Trial]:
    return [record for record in read_foreign(path).records if isinstance(record, Trial)]


def _winners(trials: list[Trial]) -> list[Entry]:
    """The fastest trial of each geometry. Where none has a time, as in MIOpen's perf-db, the time is NaN."""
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
