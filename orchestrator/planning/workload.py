"""Which geometries each of a spec's operations is tuned for."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from warptune.storage.db.perfdb import PerfDb
from warptune.storage.lookup.published import exact_geometry
from warptune.storage.queries.selection import last_finals
from warptune.storage.shapes import (
    Assignments,
    Overrides,
    Shape,
    ShapeList,
    best_fits,
    combine,
    parse_shape,
    read_shapes,
)
from warptune.tasks.core.errors import ShapesError, StorageError
from warptune.tasks.core.fields import weighted_geometry
from warptune.tasks.core.values import as_key, from_key
from warptune.tasks.spec.operation import Operation

Workload = Mapping[Operation, Sequence[Shape]]
ShapeSource = str | os.PathLike[str] | Mapping[str, object]


def make_workload(
    operations: Sequence[Operation], sources: Sequence[ShapeSource], columns: Assignments = (), values: Assignments = ()
) -> tuple[dict[Operation, list[Shape]], list[str]]:
    """Each operation's shapes, and notes: those of every source that fits its fields, or with no source its own.

    `columns` and `values` are those of `--column` and `--set`.
    """
    overrides = Overrides.parse(columns, values, (operation.fields for operation in operations))
    lists: dict[Operation, list[list[Shape]]] = {operation: [] for operation in operations}
    readings: list[ShapeList] = []
    for source in sources:
        fits, misfits = {}, []
        for operation in operations:
            try:
                fits[operation] = _read(source, operation, overrides)
            except ShapesError as error:
                misfits.append(error)
        if not fits:
            raise misfits[0]
        for operation, reading in best_fits(fits).items():
            lists[operation].append(reading.shapes)
            readings.append(reading)
    overrides.require_columns(readings)
    notes = list(dict.fromkeys(note for reading in readings for note in reading.notes))
    for operation in operations if not sources else ():
        own = {as_key(geometry): geometry for geometry in operation.shapes or [{}] * (not operation.fields)}
        for key, geometry in own.items():
            found = _read(geometry, operation, overrides).shapes
            lists[operation].append([Shape(one.geometry, operation.weights.get(key, 1)) for one in found])

    workload = {operation: shapes for operation, found in lists.items() if (shapes := combine(found))}
    if not workload:
        example = ",".join(f"{name}=..." for name, field in operations[0].fields.items() if field.default is None)
        raise ShapesError(f"{operations[0].name} has no shapes to tune. Give --shape {example}, or --shapes FILE.")
    notes += [
        f"{operation.name}: skipped, since it has no shapes." for operation in operations if operation not in workload
    ]
    return workload, notes


def tuned_workload(operations: Sequence[Operation], db: PerfDb) -> dict[Operation, list[Shape]]:
    """The geometries that have had a final, on any device, and still fit their operation's fields."""
    workload = {}
    for operation in operations:
        keys = sorted({key for name, _, key, *_ in last_finals(db) if name == operation.name})
        geometries = (exact_geometry(operation.fields, from_key(key)) for key in keys)
        if shapes := [Shape(geometry) for geometry in geometries if geometry is not None]:
            workload[operation] = shapes
    if not workload:
        names = ", ".join(operation.name for operation in operations)
        raise StorageError(f"{db.path} has no result for {names}. Check --db, or tune first.")
    return workload


def _read(source: ShapeSource, operation: Operation, overrides: Overrides) -> ShapeList:
    fixed = overrides.values_for(operation.fields)
    if isinstance(source, Mapping):
        return ShapeList(
            [Shape(*weighted_geometry(operation.fields, {**source, **fixed}, f"shape {dict(source)}"))], []
        )
    if isinstance(source, str) and ("=" in source or not os.path.exists(source)):
        return ShapeList(parse_shape(source, operation.fields, fixed), [])
    if not isinstance(source, str | os.PathLike):
        raise ShapesError(f"a shape must be a dict, text such as 'm=64,n=8', or the path of a file, not {source!r}.")
    return read_shapes(Path(source), operation.name, operation.fields, overrides)
