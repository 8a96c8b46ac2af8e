"""What the command line says of shapes.

`--shape` gives `m=64,n=8`, where a value may be a range such as `128..4096*2` or `64..256+64`. `--column` says which
field a file's column stands for, and `--set` gives values that hold in every geometry.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from warptune.storage.shapes.source import Shape, ShapeList
from warptune.tasks.core.errors import OptionError, ShapesError, suggest
from warptune.tasks.core.fields import WEIGHT, Field, make_geometry

MAX_SHAPES = 100_000

_RANGE = re.compile(r"(-?[0-9]{1,19})\s*\.\.\s*(-?[0-9]{1,19})\s*(?:([*+])\s*([0-9]{1,19}))?")

Assignments = str | Iterable[str] | Mapping[str, object]


def parse_shape(text: str, fields: Mapping[str, Field], fixed: Mapping[str, object] | None = None) -> list[Shape]:
    """Expands `--shape` into every combination of its values, with the last one written changing fastest.

    `fixed` values replace those written.
    """
    where = f"--shape {text if len(text) <= 80 else text[:77] + '...'}"
    axes: dict[str, Sequence[object]] = {
        name: _range(value, f"{where}: {name}") if ".." in value and _is_number(fields.get(name)) else [value]
        for name, value in parse_assignments(text, where).items()
    }
    axes |= {name: [value] for name, value in (fixed or {}).items()}
    if math.prod(len(axis) for axis in axes.values()) > MAX_SHAPES:
        raise ShapesError(f"{where}: that is over {MAX_SHAPES:,} shapes. Use larger steps, as in 128..4096*2.")
    points = itertools.product(*axes.values())
    return [Shape(make_geometry(fields, dict(zip(axes, point, strict=True)), where)) for point in points]


def parse_assignments(text: str, where: str) -> dict[str, str]:
    """`m=64,n=8` as a dict of texts. Spaces may stand for the commas."""
    values: dict[str, str] = {}
    for part in filter(None, map(str.strip, re.split(r",|(?<=[^\s=])\s+(?=\w+\s*=)", text))):
        name, equals, value = map(str.strip, part.partition("="))
        if not (name and equals and value):
            raise ShapesError(f"{where}: {part[:60]!r} is not name=value. Write it like m=1024,n=64.")
        if name in values:
            raise ShapesError(f"{where}: {name} is given twice. Remove one.")
        values[name] = value
    return values


def _is_number(field: Field | None) -> bool:
    return field is not None and field.type in (int, float)


def _range(text: str, what: str) -> Sequence[object]:
    match = _RANGE.fullmatch(text)
    if not match:
        raise ShapesError(f"{what} is not a range of whole numbers. Write it like 128..4096*2, 64..256+64 or 1..8.")
    first, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    if first > last:
        raise ShapesError(f"{what} ends before it starts. Put the smaller number first.")
    if match[3] != "*":
        if step == 0:
            raise ShapesError(f"{what} needs a step of 1 or more.")
        return range(first, last + 1, step)[: MAX_SHAPES + 1]
    if first < 1 or step < 2:
        raise ShapesError(f"{what} would never grow. Start at 1 or more, and multiply by 2 or more.")
    return list(itertools.takewhile(lambda value: value <= last, (first * step**power for power in itertools.count())))


@dataclass(frozen=True, slots=True)
class Overrides:
    """What the user says of the shapes, beside the shapes themselves."""

    columns: Mapping[str, str] = field(default_factory=dict)  # fields, by column or key; "" ignores one
    values: Mapping[str, object] = field(default_factory=dict)  # by field

    @classmethod
    def parse(cls, columns: Assignments, values: Assignments, operations: Iterable[Mapping[str, Field]]) -> "Overrides":
        """Reads both options, and checks them against the fields of each operation."""
        parsed = cls({old: str(new or "") for old, new in _pairs("--column", columns).items()}, _pairs("--set", values))
        fields = [pair for one in operations for pair in one.items()]
        names = dict(fields)
        for old, new in parsed.columns.items():
            if new not in (*names, WEIGHT, ""):
                raise OptionError(f"--column {old}={new}: there is no field {new!r}. {suggest(new, [*names, WEIGHT])}")
        for name in parsed.values:
            if name not in names:
                raise OptionError(f"--set: there is no field {name!r}. {suggest(name, names)}")
        for name, declared in fields:
            try:
                if name in parsed.values:
                    declared.convert(parsed.values[name])
            except ValueError as error:
                raise OptionError(f"--set: {name} {error}.") from None
        return parsed

    def values_for(self, fields: Mapping[str, Field]) -> dict[str, object]:
        return {name: value for name, value in self.values.items() if name in fields}

    def require_columns(self, found: Iterable[ShapeList]) -> None:
        """Refuses a `--column` that no file had, since its field would take the default unnoticed."""
        renamed = {old for one in found for old in one.renamed}
        for old, new in self.columns.items():
            if old not in renamed:
                raise OptionError(f"--column {old}={new}: no shape file has a column or key {old!r}. Check its name.")


def _pairs(flag: str, given: Assignments) -> dict[str, object]:
    """`a=1,b=2`, or several such texts, as a dict. A column's name may hold spaces, and a value commas."""
    if isinstance(given, Mapping):
        return {str(name): value for name, value in given.items()}
    pairs: dict[str, object] = {}
    for text in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        for part in re.split(r",(?=[^,=]*=)", str(text)):
            name, equals, value = map(str.strip, part.partition("="))
            if not (name and equals) or (flag == "--set" and not value):
                example = "dtype=float16,batch=8" if flag == "--set" else "B=batch"
                raise OptionError(f"{flag}: {part[:60]!r} is not name=value. Write it like {example}.")
            if name in pairs:
                raise OptionError(f"{flag}: {name} is given twice. Remove one.")
            pairs[name] = value
    return pairs
