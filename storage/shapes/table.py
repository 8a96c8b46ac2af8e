"""Reads tables with a header: CSV, TSV and their relatives."""

import csv
import itertools
import re
from collections.abc import Iterator

from warptune.storage.shapes.source import Shape, ShapeFile
from warptune.tasks.core.errors import ShapesError

_DELIMITERS = ",\t;| "
_HEADER_WITHIN_LINES = 100
_INDEX_NAMES = ("", "Unnamed: 0")  # what pandas and R call their row numbers
_TOTAL = re.compile(
    r"(?:grand |sub)?totals?:?", re.IGNORECASE
)  # in a column of labels, which hides that it is no shape
_COMMENT = re.compile(r'[\s"]*#(?![A-Z/0]+[!?]|N/A|NV\b|##+\s*[,;\t|]\s*\w)')  # but not a spreadsheet's error


def read_table(source: ShapeFile) -> Iterator[Shape]:
    lines = source.text.split("\n")
    start, delimiter = _find_header(source, lines)
    _skip_titles(source, lines[:start], delimiter)
    header = _split(_uncommented(lines[start]), delimiter)
    columns = _columns(source, header, start + 1)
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
        if cells == header or _is_header(source, cells):  # files joined with `cat`
            columns = _columns(source, cells, number)
            source.skip(number, "another header")
        elif shape := _row(source, columns, cells, number, delimiter):
            yield shape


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
    for (index, line), delimiter in itertools.product(enumerate(lines[:_HEADER_WITHIN_LINES]), _DELIMITERS):
        try:
            cells = _split(_uncommented(line[:10_000]), delimiter)
        except csv.Error:
            continue
        known = {source.known_name(cell) for cell in set(cells)} - {None}
        commented = _uncommented(line) != line.lstrip(" ")
        if known >= set(source.required) and not commented and _is_first_header(source, cells, delimiter, lines, index):
            return index, delimiter
        # A sentence that mentions the fields is a worse guess than a line with a real delimiter.
        score = (len(known) * 2 >= len(cells) or delimiter != " ", not commented, len(known))
        if known and score > best_score:
            best, best_score = (index, delimiter), score
    if not best[1]:
        first = next(line for line in lines if line.strip())
        raise ShapesError(
            f"{source.name}: no header names a field of {source.operation}; the file starts with {first[:60]!r}. "
            f"Give CSV or TSV with a first line such as {','.join(source.fields)}, or JSON. "
            "--column OLD=FIELD renames a column."
        )
    return best


def _skip_titles(source: ShapeFile, lines: list[str], delimiter: str) -> None:
    required = len(source.required)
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
    """Whether a line holds only names, of which either all or the required ones are fields."""
    if any(cell[:1].isdigit() for cell in cells):
        return False
    known = [source.known_name(cell) for cell in cells if cell not in _INDEX_NAMES]
    return any(known) and (all(known) or set(known) >= set(source.required) > set())


def _is_first_header(source: ShapeFile, cells: list[str], delimiter: str, lines: list[str], index: int) -> bool:
    """A title may list the fields among other words, so a header with other columns needs a row as wide below it."""
    if not _is_header(source, cells):
        return False
    is_all_known = all(source.known_name(cell) for cell in cells if cell not in _INDEX_NAMES)
    below = "".join(lines[index + 1 : index + 2])
    return is_all_known or (delimiter != " " and below.count(delimiter) == lines[index].count(delimiter))


def _columns(source: ShapeFile, cells: list[str], line: int) -> list[str | None]:
    """A known name for each column, None if it is ignored, or "" where it has no name."""
    cells = ["" if cell in _INDEX_NAMES else cell for cell in cells]
    names = iter(source.known_names([cell for cell in cells if cell], source.at(line), "column"))
    columns = [cell and next(names) for cell in cells]
    for name in source.required:
        if name not in columns:
            raise ShapesError(
                f"{source.at(line)}: {source.operation} needs a column {name!r}. Add it, "
                f"rename one with --column OLD={name}, or give one value with --set {name}=VALUE."
            )
    return columns


def _row(source: ShapeFile, columns: list[str | None], cells: list[str], line: int, delimiter: str) -> Shape | None:
    where = source.at(line)
    if missing := [name or "an ignored column" for name in columns[len(cells) :] if name != ""]:
        raise ShapesError(
            f"{where}: no cell for {', '.join(dict.fromkeys(missing))}: the line has {len(cells)} of the "
            f"header's {len(columns)}. Give every cell (an empty one takes the default), or start the line with #."
        )
    if not columns[0] and _TOTAL.fullmatch(cells[0]):
        source.skip(line, "a total")
        return None
    values = {}
    for index, (name, cell) in enumerate(itertools.zip_longest(columns, cells, fillvalue="")):
        if name:
            values[name] = cell
        elif name is None:
            continue
        elif cell and index == 0:
            note = f"{source.name}: ignored the first column, which has no name, as row numbers."
            if note not in source.notes:
                source.notes.append(note)
        elif cell and not cell.startswith("#"):
            raise ShapesError(
                f"{where}: cell {index + 1}, {cell[:60]!r}, has no name in the header. Name it or remove it."
            )
    if None in columns and not any(values.values()):
        source.skip(line, "only ignored columns")
        return None
    return source.shape(values, where, delimiter)
