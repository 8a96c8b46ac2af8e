"""Runs `list` and `shapes`."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from warptune.cli.terminal.layout import Row, columns, styled, table, wrap
from warptune.cli.terminal.output import Output, warn, warn_of
from warptune.storage.shapes import Overrides, ShapeList, best_fits, read_shapes
from warptune.tasks import builtins
from warptune.tasks.core.errors import OptionError, ShapesError, WarptuneError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.formatting import count
from warptune.tasks.core.values import Value, as_text, value_text
from warptune.tasks.spec.loading import load_spec, named
from warptune.tasks.spec.operation import Operation
from warptune.tasks.spec.solvers import Solver
from warptune.tasks.spec.space import space_of

_MOST_CONFIGS = 50
_MOST_VALUES = 16


def list_operations(spec: str | None, *, as_json: bool) -> None:
    output = Output()
    specs = dict(_built_ins()) if spec is None else {spec: load_spec(spec)}
    if as_json:
        return output.array(
            _document(name, operation) for name, operations in specs.items() for operation in operations
        )
    for name, operations in specs.items():
        if name in builtins.NAMES:
            summary = (importlib.import_module(f"{builtins.__name__}.{name}").__doc__ or "").partition("\n")[0]
            output.lines(styled(line, "bold") for line in wrap(f"{name}: {summary}", output.width))
        for operation in operations:
            if name != operation.name or name not in builtins.NAMES:
                output.lines([styled(operation.name, "bold")])
            output.lines(_lines(operation, output.width, in_detail=spec is not None))
    if spec is None:
        output.lines(wrap("Configs are counted before `valid`. `list NAME` gives the parameters.", output.width))


def _built_ins() -> Iterator[tuple[str, list[Operation]]]:
    for name in builtins.NAMES:
        try:
            yield name, load_spec(name)
        except WarptuneError as error:  # it needs something that is not installed
            warn(f"warning: {name} is left out: {error}")


def _lines(operation: Operation, width: int, *, in_detail: bool) -> Iterator[str]:
    fields = ", ".join(_field(name, field, in_detail) for name, field in operation.fields.items())
    yield from wrap(f"fields: {fields or 'none'}; {count(len(operation.shapes), 'default shape')}", width)
    rows = [
        Row(
            [solver.name, type(solver).__name__, ", ".join(_devices(solver)), f"{space_of(solver).count:,}"],
            list(_parameters(solver)) if in_detail else (),
        )
        for solver in operation.solvers
    ]
    yield from table(["solver", "kind", "runs on", ">configs"], rows, width)
    yield ""


def _field(name: str, field: Field, in_detail: bool) -> str:
    text = name if field.default is None else as_text({name: field.default})
    if not in_detail:
        return text
    return f"{text} ({_listed(field.choices) if field.choices else field.type.__name__})"


def _parameters(solver: Solver) -> Iterator[str]:
    if solver.configs:
        others = [as_text(config) or "no parameters" for config in solver.configs if config != solver.default]
        yield f"{as_text(solver.default) or 'no parameters'} (the default)"
        yield from others[:_MOST_CONFIGS]
        yield from [f"... and {len(others) - _MOST_CONFIGS:,} more, which --json gives"] * (len(others) > _MOST_CONFIGS)
        return
    for name, values in solver.params.items():
        yield f"{as_text({name: solver.default[name]})} of {_listed(values)}"


def _listed(values: Iterable[Value]) -> str:
    texts = [value_text(value) for value in values]
    return " | ".join(texts if len(texts) <= _MOST_VALUES else [*texts[: _MOST_VALUES - 1], "...", texts[-1]])


def _devices(solver: Solver) -> list[str]:
    return [platform.kind for platform in solver.platforms()]


def _document(spec: str, operation: Operation) -> dict[str, Any]:
    return {
        "spec": spec,
        "operation": operation.name,
        "fields": {name: field.to_json() for name, field in operation.fields.items()},
        "shapes": operation.shapes,
        "solvers": [
            {
                "name": solver.name,
                "kind": type(solver).__name__,
                "devices": _devices(solver),
                "params": solver.params,
                **({"configs": solver.configs} if solver.configs else {}),
                "default": solver.default,
                "space": space_of(solver).count,
            }
            for solver in operation.solvers
        ],
    }


def list_shapes(
    spec: str, path: str, operation_name: str | None, renames: Sequence[str], values: Sequence[str], *, as_json: bool
) -> None:
    output, operations = Output(), named(load_spec(spec), operation_name)
    overrides = Overrides.parse(renames, values, (operation.fields for operation in operations))
    operation, found = _read(path, operations, overrides)
    overrides.require_columns([found])
    warn_of(found.notes, "note")
    if as_json:
        output.array(shape.to_json() for shape in found.shapes)
        return
    rows = [[*map(value_text, shape.geometry.values()), str(shape.weight)] for shape in found.shapes]
    header, *lines = columns([f">{name}" for name in (*operation.fields, "weight")], rows)
    total = f"{count(len(rows), 'geometry')} of {operation.name}"
    output.lines([styled(header, "dim"), *lines, styled(total, "bold")])


def _read(path: str, operations: Sequence[Operation], overrides: Overrides) -> tuple[Operation, ShapeList]:
    """Reads a shape file with the operation whose fields fit it. Several may, if they all read it alike."""
    fits, faults = {}, []
    for operation in operations:
        try:
            fits[operation] = read_shapes(path, operation.name, operation.fields, overrides)
        except ShapesError as error:
            faults.append(str(error))
    fitting = list(best_fits(fits).items())
    if not fitting:
        raise ShapesError("\n".join(dict.fromkeys(faults)))
    if any(found.shapes != fitting[0][1].shapes for _, found in fitting):
        names = ", ".join(operation.name for operation, _ in fitting)
        raise OptionError(f"{path} fits several operations: {names}. Choose one with --operation.")
    return fitting[0]
