"""Settles what MIOpen's files disagree on, and writes its text perf-db and find-db."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from warptune.storage.foreign.choosing import has_values, one_device, only
from warptune.storage.foreign.imported import Skips, by_speed, imports_in
from warptune.storage.foreign.miopen_in import FINDDB, FROM_USER, OPERATION, PERFDB, TIME_UNIT
from warptune.storage.foreign.miopen_keys import dashed_key, x_key
from warptune.storage.foreign.miopen_records import text_items
from warptune.storage.perfdb import PerfDb
from warptune.tasks.errors import StorageError
from warptune.tasks.records import Run, Trial
from warptune.tasks.values import from_key

_Rivals = dict[tuple[str, str], list[Trial]]  # by MIOpen's key and solver, the winner first


def export_miopen(
    format_name: str,
    db: PerfDb,
    *,
    operation: str | None = None,
    device: str | None = None,
    geometry: Mapping[str, object] | None = None,
    solver: str | None = None,
) -> str:
    runs = imports_in(db, format_name)
    if not runs:
        raise StorageError(
            f"{db.path} has no {format_name} records, and MIOpen could not use the results of other solvers. "
            "Add MIOpen's files with `warptune merge` first."
        )
    only(db, "operation", "--operation", [OPERATION] if operation in (None, OPERATION) else [], [OPERATION])
    chosen = one_device(db, (run.options["device"] for run in runs.values()), device)
    winners = {
        (key, name): first
        for (key, name), (first, *_) in _rivals(db, format_name, runs, chosen).items()
        if solver in (None, name) and has_values(first.geometry, geometry)
    }
    if not winners:
        raise StorageError(
            f"no {format_name} record in {db.path} fits --shape and --solver. See `warptune show --trials`."
        )
    records = defaultdict(list)
    for (key, name), trial in sorted(winners.items(), key=lambda pair: (pair[0][0], by_speed(pair[1]))):
        records[key].append(f"{name}:{_values(trial)}")
    text = "".join(f"{key}={';'.join(items)}\n" for key, items in records.items())
    _read_back(db, text, winners)
    return text


def miopen_conflicts(db: PerfDb) -> Iterator[str]:
    for format_name in (PERFDB, FINDDB):
        runs = imports_in(db, format_name)
        for device in sorted({run.options["device"] for run in runs.values()}):
            for (key, solver), trials in sorted(_rivals(db, format_name, runs, device).items()):
                kept, *others = dict.fromkeys(map(_values, trials))
                if others:
                    yield f"{device}, {key}, {solver}: kept {kept!r} over {', '.join(map(repr, others))}"


def _rivals(db: PerfDb, format_name: str, runs: Mapping[str, Run], device: str) -> _Rivals:
    """The faster wins. With no times, a user's file wins, as it does in MIOpen, and then the text that sorts first."""
    key_of = cache(lambda geometry: (x_key if format_name == PERFDB else dashed_key)(from_key(geometry)))
    rivals = defaultdict(list)
    for trial in db.trials(OPERATION, device):
        if trial.run in runs:
            rivals[key_of(trial.geometry), trial.solver].append(trial)
    for trials in rivals.values():
        if len(trials) > 1:
            trials.sort(key=lambda t: (not runs[t.run].options.get(FROM_USER), by_speed(t)[0], _values(t)))
    return rivals


def _values(trial: Trial) -> str:
    config = from_key(trial.config)
    if trial.build == PERFDB:
        return str(config["params"])
    return f"{trial.detail.removesuffix(TIME_UNIT)},{config['workspace']},{config['algorithm']}"


def _read_back(db: PerfDb, text: str, winners: Mapping[tuple[str, str], Trial]) -> None:
    """Looks each record up as MIOpen would: by exact key and solver, where the first of any repeats counts."""
    found = {(item.key, item.id): item.values for item in text_items(text, Skips(""))}
    for (key, solver), trial in winners.items():
        if found.get((key, solver)) != _values(trial):
            raise StorageError(
                f"{db.path}: MIOpen would misread {solver!r} for {key}, whose values are {_values(trial)!r}. "
                "Mend that record in the file that it came from, and merge into a new perf-db."
            )
