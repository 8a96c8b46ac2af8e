"""Reads a space whose configs were measured earlier: a Parquet table, a perf-db or a Kernel Tuner cache."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from warptune.storage.db.perfdb import UNTIMED, PerfDb
from warptune.storage.fileio import reason
from warptune.storage.formats.imported import open_foreign
from warptune.storage.formats.kernel_tuner.reader import KERNEL_TUNER, parse_cache
from warptune.storage.lookup.resolver import matching_devices
from warptune.storage.queries.history import History
from warptune.storage.queries.selection import current_operations
from warptune.tasks.core.errors import OptionError, StorageError, suggest
from warptune.tasks.core.records import OperationRecord, Status
from warptune.tasks.core.text import is_address
from warptune.tasks.core.values import Scalar, Value, as_key, from_key, value_order
from warptune.tasks.spec.space import Listed, Space

MOST_ROWS = 5_000_000
RECORDED = "recorded"  # the solver and build of a Parquet space
_PARQUET = b"PAR1"
_SCALARS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_string,
    pa.types.is_large_string,
)


class RecordedTrial(NamedTuple):
    """The recorded outcome of one config on one geometry."""

    status: str
    time_us: float | None  # None unless ok
    compile_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedSolver:
    """A solver's space, and the recorded outcomes of its configs."""

    name: str
    build: str
    space: Space  # each parameter's values are sorted, so that the order of a file's rows gives nothing away
    default: int
    readings: Mapping[str, Mapping[int, RecordedTrial]]  # by geometry key and config; a missing one is not valid


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedSpace:
    """The recorded spaces of one operation on one device, which `replay` searches."""

    operation: str
    device: str
    geometries: Mapping[str, dict[str, Scalar]]  # by key
    solvers: Sequence[RecordedSolver]
    notes: Sequence[str] = ()

    def optimum_us(self, geometry: str) -> float | None:
        readings = (reading for solver in self.solvers for reading in solver.readings.get(geometry, {}).values())
        return min((reading.time_us for reading in readings if reading.time_us), default=None)


_Row = tuple[str, str, RecordedTrial]  # the keys of its geometry and config


def read_space(path: str | os.PathLike[str], operation: str | None = None, device: str | None = None) -> RecordedSpace:
    """Reads a recorded space. `operation` and a part of `device`'s name choose among those of a perf-db."""
    if os.path.isdir(path) or is_address(os.fspath(path)) or (not os.path.lexists(path) and "@" in os.fspath(path)):
        return _from_db(PerfDb.open(path), operation, device)
    space = _from_parquet(Path(path)) if _is_parquet(Path(path)) else _from_kernel_tuner(Path(path))
    _choose(path, [(space.operation, space.device)], operation, device)
    return space


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_PARQUET)) == _PARQUET or path.suffix == ".parquet"
    except (OSError, ValueError) as error:
        raise StorageError(
            f"cannot read {path}: {reason(error)}. Give a recorded Parquet space, a perf-db or a Kernel Tuner cache."
        ) from None


def _from_parquet(path: Path) -> RecordedSpace:
    try:
        with pq.ParquetFile(path) as file:
            metadata, known = file.schema_arrow.metadata or {}, file.schema_arrow.names
            fields, params = (_listed(path, metadata, key, known) for key in ("geometry", "params"))
            if not 0 < file.metadata.num_rows <= MOST_ROWS:
                raise StorageError(f"{path} has {file.metadata.num_rows:,} rows. A space needs 1 to {MOST_ROWS:,}.")
            if known.count("time_us") != 1:
                raise StorageError(f"{path} needs one column named time_us, with each config's time in microseconds.")
            extras = [name for name in ("time_us", "status", "compile_s") if known.count(name) == 1]
            table = file.read([*dict.fromkeys([*fields, *params, *extras])], use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise StorageError(f"cannot read {path} as Parquet: {reason(error)}. Check that the file is whole.") from None
    statuses = table["status"].to_pylist() if "status" in extras else [None] * len(table)
    readings = map(_reading, statuses, _numbers(path, table, "time_us"), _numbers(path, table, "compile_s"))
    rows = list(zip(_keys(path, table, fields), _keys(path, table, params), readings, strict=True))
    return RecordedSpace(
        operation=path.stem,
        device=metadata.get(b"device", b"unnamed device").decode(errors="replace"),
        geometries=_geometries(rows, fields),
        solvers=[_solver(RECORDED, RECORDED, params, rows)],
    )


def _listed(path: Path, metadata: Mapping[bytes, bytes], key: str, columns: Sequence[str]) -> list[str]:
    try:
        names = json.loads(metadata.get(key.encode(), b"[]" if key == "geometry" else b"null"))
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise StorageError(
            f"{path} is not a recorded space: its metadata needs `{key}`, a JSON list of column names. "
            "For a perf-db, give its folder."
        )
    for name in names:
        if columns.count(name) != 1:
            raise StorageError(f"{path}: `{key}` names {name!r}, which is not one column. {suggest(name, columns)}")
    return list(dict.fromkeys(names))


def _keys(path: Path, table: pa.Table, names: Sequence[str]) -> Iterator[str]:
    columns = [_scalars(path, table, name) for name in names]
    key = cache(lambda values: as_key(dict(zip(names, values, strict=True))))
    return map(key, zip(*columns, strict=True) if names else [()] * len(table))


def _scalars(path: Path, table: pa.Table, name: str) -> list[Scalar]:
    kind = table[name].type
    if not any(test(kind.value_type if pa.types.is_dictionary(kind) else kind) for test in _SCALARS):
        raise StorageError(f"{path}: column {name!r} holds {kind}. Use integers, floats, booleans or strings.")
    values: list[Any] = table[name].to_pylist()
    for row, value in enumerate(values, 1):
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            raise StorageError(f"{path}, row {row}: {name!r} is {value}. Give every row a finite value for it.")
    return values


def _numbers(path: Path, table: pa.Table, name: str) -> list[float | None]:
    if name not in table.column_names:
        return [None] * len(table)
    if not any(test(table[name].type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_null)):
        raise StorageError(f"{path}: column {name!r} holds {table[name].type}. Save it as numbers.")
    return [float(value) if value and 0 < value < math.inf else None for value in table[name].to_pylist()]


def _from_kernel_tuner(path: Path) -> RecordedSpace:
    try:
        found = parse_cache(open_foreign(path))
    except StorageError as error:
        raise StorageError(f"{error} `replay` also takes a recorded Parquet space, or a perf-db's folder.") from None
    geometry = as_key(found.geometry)
    results = [result for result in found.results if result.status != "invalid"]  # those broke a restriction
    if not results:
        raise StorageError(f"{path}: every config in it breaks a restriction, so there is nothing to replay.")
    rows = [(geometry, as_key(result.config), _reading(result.status, result.time_us)) for result in results]
    return RecordedSpace(
        operation=found.kernel,
        device=found.device,
        geometries={geometry: found.geometry},
        solvers=[_solver(KERNEL_TUNER, KERNEL_TUNER, list(found.params), rows)],
        notes=found.notes,
    )


def _from_db(db: PerfDb, operation: str | None, device: str | None) -> RecordedSpace:
    records = current_operations(db)
    record = records[_choose(db.path, list(records), operation, device)]
    by_solver = _current_rows(History(db, record.name, record.device, record.cache), record)
    solvers = []
    for name in sorted(by_solver, key=lambda name: (name != record.default_solver, record.solvers.index(name))):
        default = record.default_config if name == record.default_solver else None
        names, rows = record.parameters.get(name, ()), by_solver[name]
        solvers.append(_solver(name, record.builds[name], names, rows, default, name in record.listed))
    if not solvers:
        raise StorageError(f"{db.path} has no trial of {record.name}'s current build on {record.device}. Tune first.")
    geometries = _geometries((row for rows in by_solver.values() for row in rows), list(record.fields))
    return RecordedSpace(
        operation=record.name, device=record.device, geometries=geometries, solvers=solvers, notes=db.damage
    )


def _current_rows(history: History, record: OperationRecord) -> dict[str, list[_Row]]:
    """Each solver's rows: the newest trial of each config of today's build, unless one gave a wrong result."""
    latest: defaultdict[str, dict[tuple[str, str], RecordedTrial]] = defaultdict(dict)
    for geometry in history.geometries():
        for trial in history.past(geometry):
            if record.builds.get(trial.solver) == trial.build:
                earlier = latest[trial.solver].get((geometry, trial.config))
                if not earlier or earlier.status != Status.WRONG_RESULT:
                    latest[trial.solver][geometry, trial.config] = _reading(trial.status, trial.time_us)
    return {solver: [(*place, reading) for place, reading in found.items()] for solver, found in latest.items()}


def _choose(
    path: object, held: Sequence[tuple[str, str]], operation: str | None, device: str | None
) -> tuple[str, str]:
    if not held:
        raise StorageError(f"{path} holds no run. Tune first.")
    names = list(dict.fromkeys(name for name, _ in held))
    name = _only(path, "operation", operation, [name for name in names if operation in (None, name)], names)
    devices = [place for owner, place in held if owner == name]
    return name, _only(path, "device", device, matching_devices(device, devices), devices)


def _only(path: object, flag: str, given: str | None, matching: Sequence[str], known: Sequence[str]) -> str:
    if not matching:
        raise OptionError(f"--{flag}: {path} has no {flag} {given!r}. {suggest(str(given), known)}")
    if len(matching) > 1:
        raise OptionError(f"{path} has several {flag}s. Give --{flag} with one of: {'; '.join(matching)}.")
    return matching[0]


def _reading(status: object, time_us: float | None, compile_s: float | None = None) -> RecordedTrial:
    if status not in (None, Status.OK):
        return RecordedTrial(str(status), None, compile_s or 0.0)
    if time_us is None or not 0 < time_us < math.inf:
        return RecordedTrial(UNTIMED, None, compile_s or 0.0)
    return RecordedTrial(Status.OK, time_us, compile_s or 0.0)


def _geometries(rows: Iterable[_Row], fields: Sequence[str]) -> dict[str, dict[str, Scalar]]:
    return {key: _in_order(from_key(key), fields) for key in dict.fromkeys(geometry for geometry, _, _ in rows)}


def _in_order(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: values[name] for name in (*names, *values) if name in values}


def _solver(
    name: str,
    build: str,
    names: Sequence[str],
    rows: Sequence[_Row],
    default: Mapping[str, Value] | None = None,
    is_listed: bool = False,
) -> RecordedSolver:
    """Builds a solver's space from the configs that have today's parameters. Of repeats, the fastest counts."""
    configs = {key: from_key(key) for key in dict.fromkeys(config for _, config, _ in rows)}
    wanted = max(configs.values(), key=lambda config: (config.keys() == set(names), len(config)))
    fitting = [config for config in configs.values() if config.keys() == wanted.keys()]
    if is_listed and names:
        wanted, fitting = dict.fromkeys(names), [config for config in configs.values() if config.keys() <= set(names)]
    lists = {param: _sorted(one[param] for one in fitting if param in one) for param in _in_order(wanted, names)}
    space = Space(Listed.of(lists, fitting).params)
    indices = {key: index for key, config in configs.items() if (index := space.index(config)) is not None}
    readings: defaultdict[str, dict[int, RecordedTrial]] = defaultdict(dict)
    for geometry, key, reading in rows:
        if key in indices:
            other = readings[geometry].setdefault(indices[key], reading)
            if (reading.time_us or math.inf) < (other.time_us or math.inf):
                readings[geometry][indices[key]] = reading
    first = indices.get(as_key(default or {}), min(indices.values()))
    return RecordedSolver(name=name, build=build, space=space, default=first, readings=dict(readings))


def _sorted(values: Iterable[Value]) -> list[Value]:
    distinct = {repr(value): value for value in values}.values()
    return sorted(distinct, key=lambda value: (value_order(value), repr(value)))
