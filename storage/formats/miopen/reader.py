"""Turns MIOpen's perf-db and find-db into trials."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, islice

from warptune.storage.db.perfdb import UNTIMED
from warptune.storage.formats.imported import ForeignFile, Imported, SkipCounter, as_run, microseconds
from warptune.storage.formats.miopen.keys import FIELDS, device_of, parse_dashed_key, parse_key, x_key
from warptune.storage.formats.miopen.records import Item, has_records, sqlite_items, text_items
from warptune.tasks.core.errors import StorageError
from warptune.tasks.core.records import OperationRecord, Status, Trial
from warptune.tasks.core.values import as_key

PERFDB, FINDDB = "miopen-perfdb", "miopen-finddb"  # the formats, and the `build` of their trials
OPERATION = "conv"
FROM_USER = "from_user"  # the key of `Run.options` that marks a user's own perf-db
TIME_UNIT = " ms"  # a find-db trial's `detail` is its time as written, and this

_UNKNOWN_DEVICE = "unnamed AMD GPU"
_ITEMS_THAT_TELL = 1000  # a find-db from a perf-db
_ALGORITHM = "miopenConvolution"
_FIND_VALUES = re.compile(
    r"([+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf|nan)),([0-9]{1,20}),"
    r"(miopenConvolution(?:Fwd|BwdData|BwdWeights)Algo(?:GEMM|Direct|Winograd|ImplicitGEMM|FFT))"
)


def is_miopen(file: ForeignFile) -> bool:
    return file.is_sqlite or has_records(file.text)


def read_miopen(file: ForeignFile) -> Imported:
    """Reads a perf-db or a find-db, which its first items tell apart."""
    path, skips = file.path, SkipCounter(str(file.path), "perf_db row" if file.is_sqlite else "line")
    trimmed = "\n".join(line.rstrip(" \t") for line in file.text.split("\n"))
    items = sqlite_items(file, skips) if file.is_sqlite else text_items(trimmed, skips)
    start = list(islice(items, _ITEMS_THAT_TELL))
    finds = sum(map(_is_find_item, start)) * 2 > len(start)
    named = device_of(path.name, by_backend=finds)
    device = named or _UNKNOWN_DEVICE
    trials = _trials(chain(start, items), device, _find_trial if finds else _perf_trial, skips)
    notes = skips.notes()
    if not trials:
        raise StorageError(" ".join([f"{path} holds no MIOpen record of a convolution that can be read.", *notes]))
    if not named:
        notes.append(
            f"{path}: its name does not say which GPU it is for, so it is filed under {device!r}. "
            f"Name it as MIOpen does, as in gfx90a68{'.HIP.fdb' if finds else '.db'}.txt, to keep GPUs apart."
        )
    if not finds:
        return as_run(
            PERFDB, {"device": device, FROM_USER: bool(re.search(r"\.up?db\b", path.name))}, (), trials, notes
        )
    builds = dict.fromkeys(sorted({trial.solver for trial in trials}), FINDDB)
    operation = OperationRecord(
        name=OPERATION,
        device=device,
        fields=FIELDS,
        solvers=tuple(builds),
        builds=builds,
        default_solver="",
        default_config={},
        imported=True,
    )
    return as_run(FINDDB, {"device": device}, (operation,), trials, notes)


def _trials(
    items: Iterable[Item], device: str, convert: Callable[[Item, str], Trial], skips: SkipCounter
) -> list[Trial]:
    trials: dict[tuple[str, str], Trial] = {}
    for item in items:
        try:
            trial = convert(item, device)
        except ValueError as error:
            skips.add(item.place, str(error))
            continue
        if trials.setdefault((trial.geometry, trial.solver), trial) is not trial:
            skips.add(item.place, "the same problem and solver as an earlier item, in today's form")
    return list(trials.values())


def _is_find_item(item: Item) -> bool:
    return item.id.startswith(_ALGORITHM) or _ALGORITHM in item.values


def _perf_trial(item: Item, device: str) -> Trial:
    if _is_find_item(item):
        raise ValueError("a find-db item in a perf-db")
    return Trial(
        operation=OPERATION,
        device=device,
        geometry=_perf_geometry(item.key),
        solver=sys.intern(item.id),
        build=PERFDB,
        config=as_key({"params": item.values}),
        status=UNTIMED,
        checked=False,
    )


def _find_trial(item: Item, device: str) -> Trial:
    solver, values = item.id, item.values.replace(", ", ",")
    if solver.startswith(_ALGORITHM):  # the legacy form: algorithm:solver,time,workspace,cache name,cache config
        solver, *rest = values.split(",")
        values = ",".join([*rest[:2], item.id]) if solver and ":" not in solver and len(rest) > 2 else ""
    match = _FIND_VALUES.fullmatch(values)
    if not match:
        raise ValueError("an item without a time, workspace and algorithm")
    time_us = microseconds(float(match[1]))
    return Trial(
        operation=OPERATION,
        device=device,
        geometry=_find_geometry(item.key),
        solver=sys.intern(solver),
        build=FINDDB,
        config=_find_config(match[2], match[3]),
        status=Status.OK if time_us else UNTIMED,
        time_us=time_us,
        detail=match[1] + TIME_UNIT,
        checked=False,
    )


@lru_cache(maxsize=4096)
def _find_config(workspace: str, algorithm: str) -> str:
    return as_key({"workspace": int(workspace), "algorithm": algorithm})


@lru_cache(maxsize=1)  # the items of a record come together
def _perf_geometry(key: str) -> str:
    """The geometry of a perf-db key, through today's form, so that both forms of a problem give one."""
    return as_key(parse_key(x_key(parse_key(key))))


@lru_cache(maxsize=1)
def _find_geometry(key: str) -> str:
    return as_key(parse_dashed_key(key))
