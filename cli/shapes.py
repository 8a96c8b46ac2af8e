"""Runs `shapes`."""

from collections.abc import Sequence

from warptune.cli.layout import columns, styled
from warptune.cli.output import Output, warn
from warptune.cli.text import count
from warptune.storage.shapes import ShapeList, read_shapes
from warptune.tasks.errors import OptionError, ShapesError
from warptune.tasks.loading import load_spec, named
from warptune.tasks.spec import Operation
from warptune.tasks.values import value_text


def run(spec: str, path: str, operation_name: str | None, *, as_json: bool) -> None:
    output = Output()
    operation, found = _read(path, named(load_spec(spec), operation_name))
    for note in found.notes:
        warn(f"note: {note}")
    if as_json:
        output.array(shape.to_json() for shape in found.shapes)
        return
    rows = [[*map(value_text, shape.geometry.values()), str(shape.weight)] for shape in found.shapes]
    header, *lines = columns([f">{name}" for name in (*operation.fields, "weight")], rows)
    total = f"{count(len(rows), 'geometry', 'geometries')} of {operation.name}"
    output.lines([styled(header, "dim"), *lines, styled(total, "bold")])


def _read(path: str, operations: Sequence[Operation]) -> tuple[Operation, ShapeList]:
    """With the operation whose fields fit the file. Several may, if they all read it alike."""
    fitting, faults = [], []
    for operation in operations:
        try:
            fitting.append((operation, read_shapes(path, operation.name, operation.fields)))
        except ShapesError as error:
            faults.append(str(error))
    if not fitting:
        raise ShapesError("\n".join(dict.fromkeys(faults)))
    if any(found.shapes != fitting[0][1].shapes for _, found in fitting):
        names = ", ".join(operation.name for operation, _ in fitting)
        raise OptionError(f"{path} fits several operations: {names}. Choose one with --operation.")
    return fitting[0]
