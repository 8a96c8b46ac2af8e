"""Lists of geometries: from files, recognised by content, and from `--shape`."""

from warptune.storage.shapes.ranges import parse_assignments, parse_shape
from warptune.storage.shapes.reading import read_shapes
from warptune.storage.shapes.shape import Shape, ShapeList, combine

__all__ = ["Shape", "ShapeList", "combine", "parse_assignments", "parse_shape", "read_shapes"]
