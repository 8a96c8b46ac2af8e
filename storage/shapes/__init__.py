"""Lists of geometries: from files, recognised by content, and from `--shape`."""

from warptune.storage.shapes.ranges import Assignments, Overrides, parse_assignments, parse_shape
from warptune.storage.shapes.reading import read_shapes
from warptune.storage.shapes.source import Shape, ShapeList, best_fits, combine

__all__ = [
    "Assignments",
    "Overrides",
    "Shape",
    "ShapeList",
    "best_fits",
    "combine",
    "parse_assignments",
    "parse_shape",
    "read_shapes",
]
