"""Opens a shape file and hands it to the reader that recognises it."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from warptune.storage.shapes.blas import is_bench_log, is_tunableop, read_bench_log, read_tunableop
from warptune.storage.shapes.deepbench import is_deepbench_header, read_deepbench_header
from warptune.storage.shapes.miopen_driver import is_driver_log, read_driver_log
from warptune.storage.shapes.model_config import is_model_config, read_model_config
from warptune.storage.shapes.objects import is_json, read_objects
from warptune.storage.shapes.ranges import Overrides
from warptune.storage.shapes.source import Shape, ShapeFile, ShapeList, combine
from warptune.storage.shapes.table import read_table
from warptune.tasks.core.errors import ShapesError
from warptune.tasks.core.fields import Field
from warptune.tasks.core.text import read_text

MAX_FILE_BYTES = 64 * 2**20
_CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)  # around text pasted from Markdown

# A format is a test of the file's text and a reader. Text that none recognises is read as a table.
_FORMATS: list[tuple[Callable[[str], bool], Callable[[ShapeFile], Iterator[Shape]]]] = [
    (is_bench_log, read_bench_log),
    (is_driver_log, read_driver_log),
    (is_tunableop, read_tunableop),
    (is_deepbench_header, read_deepbench_header),
    (is_model_config, read_model_config),
    (is_json, read_objects),  # after the logs, whose lines may start with a bracket
]


def read_shapes(
    path: str | Path, operation_name: str, fields: Mapping[str, Field], overrides: Overrides | None = None
) -> ShapeList:
    """The geometries in a file, with repeats counted as weights."""
    overrides = overrides or Overrides()
    source = ShapeFile(str(path), _read(path), operation_name, fields, overrides.columns, overrides.values_for(fields))
    read = next((read for recognises, read in _FORMATS if recognises(source.text)), read_table)
    shapes = combine([read(source)]) if source.text.strip() else []
    if not shapes:
        advice = f"{path} holds no shapes. Add one, with the fields {', '.join(fields)}."
        raise ShapesError("\n".join([advice, *source.all_notes()]))
    return ShapeList(shapes, source.all_notes(), frozenset(source.ignored), frozenset(source.renamed))


def _read(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShapesError(f"{path}: cannot read the shape file: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ShapesError(f"{path} is over {MAX_FILE_BYTES >> 20} MB. Split it, and give --shapes once for each part.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise ShapesError(f"{path} is a workbook, an archive or another binary file. Save it as CSV or JSON.")
    # A stray byte in a title is harmless, and one in a name or value is refused where it stands.
    return _CODE_FENCE.sub("", read_text(data))
