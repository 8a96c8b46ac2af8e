"""Reads `--shape`: `m=64,n=8`, where a value may be a range such as `128..4096*2` or `64..256+64`."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from warptune.storage.shapes.source import Shape
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field, make_geometry

MAX_SHAPES = 100_000

_RANGE = re.compile(r"(-?[0-9]{1,19})\s*\.\.\s*(-?[0-9]{1,19})\s*(?:([*+])\s*([0-9]{1,19}))?")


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
