"""A geometry with its weight, and lists of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from warptune.tasks.core.values import Scalar

WEIGHT = "weight"
K = TypeVar("K")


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
    ignored: frozenset[str] = frozenset()  # columns and keys that are no field
    renamed: frozenset[str] = frozenset()  # those that `--column` named


def best_fits(found: Mapping[K, ShapeList]) -> dict[K, ShapeList]:
    """Of several operations' readings of one file, those that no other improves on by ignoring fewer columns."""
    return {key: one for key, one in found.items() if not any(other.ignored < one.ignored for other in found.values())}


def combine(lists: Iterable[Iterable[Shape]]) -> list[Shape]:
    """Each geometry once, in the order first seen, with the sum of its weights."""
    combined: dict[frozenset[tuple[str, Scalar]], Shape] = {}
    for shapes in lists:
        for shape in shapes:
            key = frozenset(shape.geometry.items())
            seen = combined.get(key)
            combined[key] = Shape(seen.geometry, seen.weight + shape.weight) if seen else shape
    return list(combined.values())
