"""Reads tables with a header: CSV, TSV and their relatives."""

import csv
import itertools
import re
from collections.abc import Iterator

from warptune.storage.shapes.shape import Shape
from warptune.storage.shapes.source import ShapeFile
from warptune.tasks.core.errors import ShapesError

_DELIMITERS = ",\t;| "
_HEADER_WITHIN_LINES = 100
_INDEX_NAMES = ("", "Unnamed: 0")  # what pandas and R call their row numbers
_COMMENT = re.compile(r'[\s"]*#(?![A-Z/0]+[!?]|N/A|NV\b|##+\s*[,;\t|]\s*\w)')  # but not a spreadsheet's error


def read_table(source: ShapeFile) -> Iterator[Shape]:
    lines = source.text.split("\n")
    start, delimiter = _find_header(source, lines)
    _skip_titles(source, lines[:start], delimiter)
    columns = _columns(source, _split(_uncommented(lines[start]), delimiter), start + 1)
    for number, line in enumerate(lines[start + 1 :], start + 2):
        if _COMMENT.match(line):
            source.skip(number, "comment")
            continue
        try:
            cells = _split(line, delimiter)
        except csv.Error as error:
            raise ShapesError(f"{source.at(number)}: cannot be split into cells ({error}). Check its quotes.") from None
        if not any(cell.strip("-:=") for cell in cells):  # empty, or a rule under the header
            continue
        if _is_header(source, cells):  # files joined with `cat`
            columns = _columns(source, cells, number)
            source.skip(number, "another header")
        else:
            yield _row(source, columns, cells, number, delimiter)


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    elif delimiter == "|":
        line = line.strip().removeprefix("|")
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    if line.count('"') % 2:
        raise csv.Error("a quote is not closed")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _uncommented(header: str) -> str:
    """Removes a header's `#`: numpy.savetxt writes it as a comment."""
    return header.lstrip(" ").removeprefix("#")


def _find_header(source: ShapeFile, lines: list[str]) -> tuple[int, str]:
    """The index and delimiter of the first line that is a whole header, or else of the one most like it."""
    best, best_score = (0, ""), (False, False, 0)
    required = {name for name, field in source.fields.items() if field.default is None}
    for (index, line), delimiter in itertools.product(enumerate(lines[:_HEADER_WITHIN_LINES]), _DELIMITERS):
        try:
            cells = _split(_uncommented(line[:10_000]), delimiter)
        except csv.Error:
            continue
        known = {source.known_name(cell) for cell in set(cells)} - {None}
        commented = _uncommented(line) != line.lstrip(" ")
        if known and required <= known and not commented and _is_header(source, cells):
            return index, delimiter
        # A sentence that mentions the fields is a worse guess than a line with a real delimiter.
        score = (len(known) * 2 >= len(cells) or delimiter != " ", not commented, len(known))
        if known and score > best_score:
            best, best_score = (index, delimiter), score
    if not best[1]:
        first = next(line for line in lines if line.strip())
        raise ShapesError(
            f"{source.name}: no header names a field of {source.operation}; the file starts with {first[:60]!r}. "
            f"Give CSV or TSV with a first line such as {','.join(source.fields)}, or JSON."
        )
    return best


def _skip_titles(source: ShapeFile, lines: list[str], delimiter: str) -> None:
    required = sum(field.default is None for field in source.fields.values())
    for number, line in enumerate(lines, 1):
        cells = [cell.strip(' "') for cell in line.split(delimiter)]
        if cells[0].isdigit() and sum(cell.isdigit() for cell in cells) >= required:
            raise ShapesError(
                f"{source.at(number)} looks like a shape, but the first header that fits {source.operation} is at "
                f"line {len(lines) + 1}. Put a header above it, or start the line with #."
            )
        if line.strip(_DELIMITERS):
            source.skip(number, "above the header")


def _is_header(source: ShapeFile, cells: list[str]) -> bool:
    names = (cell for cell in cells if cell not in _INDEX_NAMES)
    return all(not cell[0].isdigit() and source.known_name(cell) for cell in names)


def _columns(source: ShapeFile, cells: list[str], line: int) -> list[str]:
    """A known name for each column, or "" where it has none."""
    cells = ["" if cell in _INDEX_NAMES else cell for cell in cells]
    names = iter(source.known_names(filter(None, cells), source.at(line), "column"))
    columns = [cell and next(names) for cell in cells]
    for name, field in source.fields.items():
        if field.default is None and name not in columns:
            raise ShapesError(f"{source.at(line)}: {source.operation} needs a column {name!r}. Add it.")
    return columns


def _row(source: ShapeFile, columns: list[str], cells: list[str], line: int, delimiter: str) -> Shape:
    where = source.at(line)
    if any(columns[len(cells) :]):
        raise ShapesError(
            f"{where}: no cell for {', '.join(filter(None, columns[len(cells) :]))}: the line has {len(cells)} of the "
            f"header's {len(columns)}. Give every cell (an empty one takes the default), or start the line with #."
        )
    values = {}
    for index, (name, cell) in enumerate(itertools.zip_longest(columns, cells, fillvalue="")):
        if name:
            values[name] = cell
        elif cell and index == 0:
            note = f"{source.name}: ignored the first column, which has no name, as row numbers."
            if note not in source.notes:
                source.notes.append(note)
        elif cell and not cell.startswith("#"):
            raise ShapesError(
                f"{where}: cell {index + 1}, {cell[:60]!r}, has no name in the header. Name it or remove it."
            )
    return source.shape(values, where, delimiter)
