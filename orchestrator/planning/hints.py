"""What else the db knows that may steer a search: other shapes, builds and devices, and Kernel Tuner's caches."""

import itertools
import re
from collections.abc import Collection, Iterator

from warptune.orchestrator.model.problem import DeviceOperation, distance
from warptune.orchestrator.search.protocol import Candidate, Hint
from warptune.storage.db.perfdb import PerfDb
from warptune.storage.formats.kernel_tuner.reader import KERNEL_TUNER
from warptune.storage.queries.history import History
from warptune.storage.queries.selection import current_operations
from warptune.tasks.core.values import Scalar, from_key

_MOST_HINTS = 100_000
_MOST_DEVICES = 3


def hints_for(device_op: DeviceOperation, db: PerfDb, own: History | None, recalled: Collection[str]) -> list[Hint]:
    """Hints from the db, less the current trials of the geometries that are `recalled` from its `own` history."""
    record, hints = device_op.record, list[Hint]()
    others = [
        other
        for (name, device), other in current_operations(db).items()
        if name == record.name and device != record.device
    ]
    others = [other for other in others if other.builds.keys() & record.builds.keys()][:_MOST_DEVICES]
    for source in (record, *others):
        history = own if source is record else None
        history = history or History(db, source.name, source.device, source.cache, record.objective)
        for key in _nearest_first(device_op, history):
            hints += _of_geometry(device_op, history, key, "" if source is record else source.device, key in recalled)
            if len(hints) >= _MOST_HINTS:
                return hints
    return [*hints, *itertools.islice(_from_caches(device_op, db), _MOST_HINTS - len(hints))]


def _from_caches(device_op: DeviceOperation, db: PerfDb) -> Iterator[Hint]:
    """Hints from Kernel Tuner's caches. They name no solver, so a result counts for each that has its config."""
    record = device_op.record
    for (name, device), source in current_operations(db).items():
        if name == record.name and KERNEL_TUNER in source.builds and device_op.problems:
            history = History(db, name, device, source.cache, record.objective)
            for key in history.geometries():
                geometry = _as_geometry(device_op, str(from_key(key).get("problem_size")))
                for trial, solver in itertools.product(history.past(key), range(device_op.chosen)):
                    config = device_op.builds[solver].space.index_of_key(trial.config)
                    if trial.solver == KERNEL_TUNER and config is not None:
                        yield Hint(geometry, Candidate(solver, config), trial.score, f"{device}{KERNEL_TUNER}")


def _as_geometry(device_op: DeviceOperation, problem_size: str) -> dict[str, Scalar]:
    """The geometry of a cache: its sizes fill the whole-number fields that have no default."""
    names = [name for name, field in device_op.record.fields.items() if field.type is int and field.default is None]
    sizes = zip(names, problem_size.split("x"), strict=False)
    given = {name: int(size) for name, size in sizes if re.fullmatch("[0-9]{1,18}", size)}
    return {**device_op.problems[0].geometry, **given}


def _of_geometry(
    device_op: DeviceOperation, history: History, key: str, other_device: str, is_ours: bool
) -> Iterator[Hint]:
    geometry = from_key(key)
    for trial in reversed(history.past(key)):  # the newest of a config is the one that counts
        candidate = device_op.candidate(trial.solver, trial.config)
        if candidate and candidate.solver < device_op.chosen:
            is_current = not other_device and trial.build == device_op.builds[candidate.solver].id
            if not (is_current and is_ours):
                yield Hint(geometry, candidate, trial.score, "" if is_current else f"{other_device}{trial.build}")


def _nearest_first(device_op: DeviceOperation, history: History) -> list[str]:
    """The history's geometries by distance from a sample of the run's, for when there are too many hints."""
    ours = [problem.geometry for problem in device_op.problems[:: max(1, len(device_op.problems) // 16)]]

    def nearest(key: str) -> float:
        theirs = from_key(key)
        return min((distance(one, theirs) for one in ours), default=0.0)

    return sorted(history.geometries(), key=nearest)
