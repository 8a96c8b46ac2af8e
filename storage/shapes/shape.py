"""A geometry with its weight, and lists of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from warptune.tasks.core.values import Scalar


@dataclass(frozen=True, slots=True)
class Shape:
    """A geometry, and its weight in the workload."""

    geometry: dict[str, Scalar]
    weight: int | float = 1  # how often it occurs

    def to_json(self) -> dict[str, Any]:
        return {"geometry": dict(self.geometry), "weight": self.weight}


@dataclass(frozen=True, slots=True)
class ShapeList:
    """The shapes that a file yields, and notes on its other lines."""

    shapes: list[Shape]  # in the order first seen
    notes: list[str]  # what was skipped, and why


def combine(lists: Iterable[Iterable[Shape]]) -> list[Shape]:
    """Each geometry once, in the order first seen, with the sum of its weights."""
    combined: dict[frozenset[tuple[str, Scalar]], Shape] = {}
    for shapes in lists:
        for shape in shapes:
            key = frozenset(shape.geometry.items())
            seen = combined.get(key)
            combined[key] = Shape(seen.geometry, seen.weight + shape.weight) if seen else shape
    return list(combined.values())
